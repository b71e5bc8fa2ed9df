//! Turns queued operations into commands, and hands each its reply.

use redis::Value;

use super::command::{Check, Queue, Recipient};
use super::delivery::Dispatch;
use super::op::Op;
use crate::settings::Settings;
use crate::transport::{Encoder, Shape, is_script_missing};

/// Operations that were written together.
#[derive(Default)]
pub(super) struct Batch {
    sent: Vec<Op>,
    /// For each reply, how many of `sent` it answers.
    runs: Vec<usize>,
    /// Removals that wait only for the mark.
    spared: Vec<Op>,
}

/// Operations that a batch leaves over.
#[derive(Default)]
pub(super) struct Leftovers {
    /// Those whose script the node had dropped. They did not run.
    pub again: Vec<Op>,
    pub owed: Vec<Op>,
}

impl Batch {
    /// Leaves out of `ops` what there is no reason to send to `node`, which has `stamp`.
    pub fn of(mut ops: Vec<Op>, node: usize, stamp: u64) -> Self {
        let mut spared = Vec::new();
        ops.retain(|op| {
            let dispatch = op.dispatch(node, stamp);
            if dispatch == Dispatch::Spare {
                spared.push(Op { ballot: op.ballot.clone(), ..*op });
            }
            dispatch == Dispatch::Send
        });
        Self { spared, ..Self::of_all(ops) }
    }

    /// Sends all of `ops`.
    pub fn of_all(sent: Vec<Op>) -> Self {
        let shares = |a: &Op, b: &Op| {
            let (a, b) = (a.ballot.kind, b.ballot.kind);
            a.shared && b.shared && a.verb.is_same_script(b.verb)
        };
        Self { runs: sent.chunk_by(shares).map(<[Op]>::len).collect(), sent, spared: Vec::new() }
    }

    pub fn write(&self, encoder: &mut Encoder, node: usize, settings: &Settings) -> Shape {
        let mut rest = &self.sent[..];
        for &length in &self.runs {
            let (run, later) = rest.split_at(length);
            rest = later;
            let keys = run.iter().flat_map(|op| op.ballot.command.keys()).map(|key| &**key);
            encoder.command(run[0].ballot.kind.verb, keys, |args| {
                for Op { ballot, .. } in run {
                    let (seat, seats) = (ballot.voters.seats[node], ballot.voters.size);
                    ballot.command.write(args, &Recipient { seat, seats, settings });
                }
            });
        }
        let mut shape = Shape { replies: self.runs.len(), ..Shape::default() };
        shape.checked = !self.spared.is_empty();
        for (position, Op { ballot, .. }) in self.sent.iter().chain(&self.spared).enumerate() {
            if ballot.kind.queue == Queue::Vital {
                debug_assert!(position == shape.vital && !ballot.kind.shared);
                shape.vital += 1;
            }
            shape.size.commands += 1;
            shape.size.bytes += ballot.bytes;
            shape.checked |= ballot.kind.check != Check::None;
            shape.lively = shape.lively || ballot.command.is_lively();
        }
        shape
    }

    /// Delivers the replies, given the node's stamp after them.
    pub fn answer(self, replies: Vec<Value>, node: usize, stamp: u64) -> Leftovers {
        debug_assert_eq!(replies.len(), self.runs.len());
        let (mut ops, mut left) = (self.sent.into_iter().peekable(), Leftovers::default());
        let mut answer = |op: Op, reply| {
            if let Some(owed) = op.answer(node, reply, stamp) {
                left.owed.push(owed);
            }
        };
        for (reply, length) in replies.into_iter().zip(self.runs) {
            let shared = ops.peek().is_some_and(|op| op.ballot.kind.shared);
            let mut run = ops.by_ref().take(length);
            match reply {
                _ if is_script_missing(&reply) => left.again.extend(run),
                one if !shared => {
                    if let Some(op) = run.next() {
                        answer(op, one);
                    }
                }
                Value::Int(all) => run.for_each(|op| answer(op, Value::Int(all))),
                Value::Array(each) if each.len() == length => {
                    run.zip(each).for_each(|(op, one)| answer(op, one));
                }
                // A list of the wrong length cannot be matched with the keys, so it fails them all.
                Value::Array(_) => run.for_each(|op| answer(op, Value::Boolean(false))),
                all => run.for_each(|op| answer(op, all.clone())),
            }
        }
        left.owed.extend(self.spared.into_iter().filter_map(|op| op.spare(node, stamp)));
        left
    }

    pub fn into_ops(self) -> impl Iterator<Item = Op> {
        self.sent.into_iter().chain(self.spared)
    }
}
