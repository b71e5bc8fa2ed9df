//! One node's queues, as callers fill them and as its connection empties them.

use std::sync::Arc;
use std::task::{Context, Waker};

use parking_lot::Mutex;
use redis::{FromRedisValue, Value};

use super::ballot::{Ballot, Round};
use super::batch::{Batch, Leftovers};
use super::call::Call;
use super::command::{Check, Queue};
use super::delivery::Debt;
use super::op::Op;
use super::outbox::Outbox;
use super::owed::Owed;
use super::voters::Voters;
use crate::error::Problem;
use crate::quorum::NodeSet;
use crate::transport::{Backlog, Encoder, Endpoint, Shape, Traffic, convert};

/// One node of the client's list.
pub(crate) struct Node {
    pub endpoint: Endpoint,
    outbox: Mutex<Outbox>,
    owed: Mutex<Owed>,
}

impl Node {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, outbox: Mutex::default(), owed: Mutex::default() }
    }

    /// The node's position in the list.
    pub fn index(&self) -> usize {
        self.endpoint.index
    }

    pub fn address(&self) -> &str {
        &self.endpoint.target.address
    }

    /// What goes before every key on this node. It is added as keys are sent, but not to patterns.
    pub fn hash_tag(&self) -> &'static str {
        self.endpoint.target.hash_tag()
    }

    /// Runs `call` on this node, whether or not it votes. With a `stamp`, it fails unless the node
    /// still has that one afterwards.
    pub async fn call<T: FromRedisValue>(
        &self,
        call: Call,
        stamp: Option<u64>,
    ) -> Result<T, Problem> {
        self.start(call, stamp, false).answer().await
    }

    /// Sends `call` at once, as a [`Queue::Vital`] command and with no reading of the mark.
    pub fn post(&self, mut call: Call) {
        call.kind.queue = Queue::Vital;
        self.start(call.check(Check::None), None, true);
    }

    /// Waits for the clean-ups queued so far, and reads the mark afresh.
    pub async fn sync(&self, stamp: Option<u64>) -> Result<(), Problem> {
        let mut call = Call::plain("TIME");
        call.kind.queue = Queue::Cleanup;
        self.start(call, stamp, true).answer().await
    }

    fn start(&self, mut call: Call, stamp: Option<u64>, essential: bool) -> Round {
        if stamp.is_some() {
            call.kind.check = Check::Unchanged;
        }
        let mut voters = Voters::none(1, self.index() + 1);
        voters.add(self.index(), 0, stamp.unwrap_or_default());
        let ballot = Ballot::new(call, Arc::new(voters), NodeSet::only(self.index()), None);
        let waker = self.push(Op { ballot: ballot.clone(), debt: Debt::Once, essential });
        waker.into_iter().for_each(Waker::wake);
        Round(ballot)
    }

    /// Queues `op`, and gives the waker of a connection that was waiting for it. The node is sure
    /// to vote on it, if only with a failure.
    #[must_use]
    #[inline]
    pub(super) fn push(&self, op: Op) -> Option<Waker> {
        let mut outbox = self.outbox.lock();
        let Err(refused) = outbox.push(op) else { return outbox.waiting.take() };
        drop(outbox);
        self.fail_all([refused], &Problem::Backlog);
        None
    }

    fn fail_all(&self, ops: impl IntoIterator<Item = Op>, problem: &Problem) {
        self.owe(ops.into_iter().filter_map(|op| op.fail(self.index(), problem)));
    }

    fn owe(&self, ops: impl IntoIterator<Item = Op>) {
        ops.into_iter().for_each(|op| self.owed.lock().push(self.index(), op));
    }
}

impl Round {
    /// Waits for the answer to a call to one node.
    async fn answer<T: FromRedisValue>(self) -> Result<T, Problem> {
        let mut votes = self.outcome().await.votes;
        match votes.answers.pop() {
            Some((_, answer)) => convert(answer),
            None => Err(votes.problems.pop().map_or(Problem::Changed, |(_, problem)| problem)),
        }
    }
}

/// A node as its connection sees it.
pub(super) struct Served<'a> {
    pub node: &'a Node,
    pub on_message: &'a (dyn Fn(usize, &[u8]) + Sync),
}

impl Traffic for Served<'_> {
    type Batch = Batch;

    fn backlog(&self, cx: &Context<'_>) -> Backlog {
        let mut outbox = self.node.outbox.lock();
        let backlog = outbox.backlog();
        if backlog.commands == 0 {
            outbox.waiting.get_or_insert_with(|| cx.waker().clone());
        }
        backlog
    }

    fn write(&self, encoder: &mut Encoder, stamp: u64) -> (Batch, Shape) {
        let (node, ops) = (self.node.index(), self.node.outbox.lock().take());
        let batch = Batch::of(ops, node, stamp);
        let shape = batch.write(encoder, node, &self.node.endpoint.transport.settings);
        (batch, shape)
    }

    fn answer(&self, batch: Batch, replies: Vec<Value>, stamp: u64) {
        let Leftovers { again, owed } = batch.answer(replies, self.node.index(), stamp);
        if !again.is_empty() {
            self.node.outbox.lock().push_front(again);
        }
        self.node.owe(owed);
    }

    fn fail(&self, batch: Batch, problem: &Problem) {
        self.node.fail_all(batch.into_ops(), problem);
    }

    fn refuse(&self, problem: &Problem, encoder: Option<&mut Encoder>) -> usize {
        let (node, mut ops) = (self.node.index(), self.node.outbox.lock().take());
        let mut replies = 0;
        if let Some(encoder) = encoder {
            let batch = Batch::of_all(ops.extract_if(.., |op| op.undoes(node)).collect());
            replies = batch.write(encoder, node, &self.node.endpoint.transport.settings).replies;
            self.fail(batch, problem);
        }
        self.node.fail_all(ops, problem);
        replies
    }

    fn resend(&self) {
        if !self.node.outbox.lock().lags_in_cleanup() {
            let owed = self.node.owed.lock().take();
            self.node.outbox.lock().push_front(owed);
        }
    }

    fn message(&self, message: &[u8]) {
        (self.on_message)(self.node.index(), message);
    }
}
