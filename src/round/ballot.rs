//! One command put to some nodes, and the votes that come back.

use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use redis::Value;

use super::command::{Blocker, Command, Kind, OVERHEAD, Vote};
use super::lane::Pass;
use super::voters::Voters;
use crate::error::Problem;
use crate::quorum::{NodeSet, Tally, Verdict};

/// A round's verdict and the votes that led to it.
pub(crate) struct Outcome {
    pub verdict: Verdict,
    pub votes: Votes,
}

#[derive(Default)]
pub(crate) struct Votes {
    pub tally: Tally,
    /// From the lowest to the highest number in the yes votes.
    pub numbers: Option<RangeInclusive<u64>>,
    pub answers: Vec<(usize, Value)>,
    pub blockers: Vec<Blocker>,
    pub problems: Vec<(usize, Problem)>,
}

struct Count {
    votes: Votes,
    /// Kept until the verdict.
    pass: Option<Pass>,
    verdict: Option<Verdict>,
    /// Woken at the verdict and at the last vote.
    waiter: Option<Waker>,
}

pub(super) struct Ballot<C: ?Sized = dyn Command> {
    pub kind: Kind,
    /// What it costs a queue.
    pub bytes: usize,
    pub voters: Arc<Voters>,
    count: Mutex<Count>,
    pub command: C,
}

impl Ballot {
    /// A ballot that counts the voters among `asked`.
    pub fn new(
        command: impl Command,
        voters: Arc<Voters>,
        asked: NodeSet,
        pass: Option<Pass>,
    ) -> Arc<Self> {
        let tally = Tally { nodes: voters.size, pending: asked & voters.nodes, ..Tally::default() };
        let (votes, verdict) = (Votes { tally, ..Votes::default() }, tally.verdict());
        let pass = pass.filter(|_| verdict.is_none());
        let count = Mutex::new(Count { votes, pass, verdict, waiter: None });
        let keys: usize = command.keys().iter().map(|key| key.len()).sum();
        let token = command.token().map_or(0, |(token, _)| token.text.len());
        let (kind, bytes) = (command.kind(), OVERHEAD + keys + token + command.extra_bytes());
        debug_assert!(!kind.shared || command.keys().len() == 1, "a shared script replies by key");
        Arc::new(Ballot { kind, bytes, voters, count, command })
    }

    /// Records a vote, or a failure to give one. Only a node's first counts.
    #[inline]
    pub fn cast(&self, node: usize, vote: Result<Vote, Problem>) {
        let mut count = self.count.lock();
        let (votes, voter) = (&mut count.votes, NodeSet::only(node));
        if !votes.tally.pending.contains(node) {
            return;
        }
        votes.tally.pending = votes.tally.pending - voter;
        match vote {
            Ok(Vote::Yes(number)) => {
                votes.tally.yes = votes.tally.yes | voter;
                let (low, high) =
                    votes.numbers.take().map_or((number, number), RangeInclusive::into_inner);
                votes.numbers = Some(low.min(number)..=high.max(number));
            }
            Ok(Vote::Answer(value)) => {
                votes.tally.yes = votes.tally.yes | voter;
                votes.answers.push((node, value));
            }
            Ok(Vote::No(blocker)) => {
                votes.tally.no = votes.tally.no | voter;
                votes.blockers.extend(blocker);
            }
            Err(problem) => votes.problems.push((node, problem)),
        }
        let tally = votes.tally;
        debug_assert!(count.verdict.is_none() || count.verdict == tally.verdict(), "{tally:?}");
        let is_news = count.verdict.is_none() && {
            count.verdict = tally.verdict();
            count.verdict.is_some()
        };
        if is_news || tally.pending.is_empty() {
            let (pass, waiter) = (count.pass.take(), count.waiter.take());
            drop(count);
            drop(pass);
            waiter.into_iter().for_each(Waker::wake);
        }
    }
}

/// A command on its way to the nodes. It goes on whether or not its one caller awaits the verdict.
pub(crate) struct Round(pub(super) Arc<Ballot>);

impl Round {
    fn until<T>(&self, ready: impl Fn(&mut Count) -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |cx| {
            let count = &mut *self.0.count.lock();
            ready(count).map(Poll::Ready).unwrap_or_else(|| {
                count.waiter = Some(cx.waker().clone());
                Poll::Pending
            })
        })
    }

    /// Waits for the verdict, and takes the votes so far.
    pub fn outcome(&self) -> impl Future<Output = Outcome> {
        self.until(|Count { votes, verdict, .. }| {
            let (verdict, tally) = ((*verdict)?, votes.tally);
            let votes = std::mem::replace(votes, Votes { tally, ..Votes::default() });
            Some(Outcome { verdict, votes })
        })
    }

    /// Waits for the verdict.
    pub fn verdict(&self) -> impl Future<Output = Verdict> {
        self.until(|count| count.verdict)
    }

    /// Waits until every voter that was asked has voted or failed.
    pub fn last_vote(&self) -> impl Future<Output = ()> {
        self.until(|count| count.votes.tally.pending.is_empty().then_some(()))
    }
}
