//! What is queued for one node, and what of it makes the next batch.

use std::collections::VecDeque;
use std::task::Waker;

use super::command::Queue;
use super::op::Op;
use crate::transport::{BATCH_BYTES, BATCH_COMMANDS, Backlog};

/// A queue with this much that is not essential refuses more of that. It is twice a
/// [`Lane`](super::Lane), so only a node that is slower than the majority gets there.
const LAGGING: usize = 8 << 20;
/// The same for the number of commands about tokens. Fills come in bursts, and have no such bound.
const LAGGING_TOKENS: usize = 4096;
/// A queue with this much refuses everything. The release of the largest lease is well within it,
/// and releases cannot pile up, since a node is sent no new token until it has had them.
const FULL: usize = 512 << 20;
/// How many operations an empty queue keeps room for.
const KEPT: usize = 2 * BATCH_COMMANDS;

#[derive(Default)]
struct Fifo {
    ops: VecDeque<Op>,
    bytes: usize,
    /// The part of it that is not essential.
    optional: Backlog,
}

impl Fifo {
    fn charge(&mut self, op: &Op) {
        self.bytes += op.ballot.bytes;
        if !op.essential {
            self.optional.commands += 1;
            self.optional.bytes += op.ballot.bytes;
        }
    }

    /// Moves this queue's share of a batch to `batch`.
    fn share(&mut self, batch: &mut Vec<Op>) {
        let (first, bytes) = (batch.len(), self.bytes);
        while batch.len() - first < BATCH_COMMANDS && bytes - self.bytes < BATCH_BYTES {
            let Some(op) = self.ops.pop_front() else {
                debug_assert_eq!(
                    (self.bytes, self.optional.bytes, self.optional.commands),
                    (0, 0, 0)
                );
                self.ops.shrink_to(KEPT);
                break;
            };
            self.bytes -= op.ballot.bytes;
            if !op.essential {
                self.optional.commands -= 1;
                self.optional.bytes -= op.ballot.bytes;
            }
            batch.push(op);
        }
        batch[first..].sort_by_key(|op| op.ballot.kind.rank);
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    /// The connection, if it found nothing here. It keeps one waker for life.
    pub waiting: Option<Waker>,
    vital: Fifo,
    cleanup: Fifo,
    ordinary: Fifo,
    fill: Fifo,
    renewal: Fifo,
    fence: Fifo,
}

impl Outbox {
    fn fifo(&mut self, queue: Queue) -> &mut Fifo {
        match queue {
            Queue::Vital => &mut self.vital,
            Queue::Cleanup => &mut self.cleanup,
            Queue::Ordinary => &mut self.ordinary,
            Queue::Fill => &mut self.fill,
            Queue::Renewal => &mut self.renewal,
            Queue::Fence => &mut self.fence,
        }
    }

    /// Queues `op`, or gives it back if the node is too far behind.
    #[inline]
    pub fn push(&mut self, op: Op) -> Result<(), Op> {
        let fifo = self.fifo(op.ballot.kind.queue);
        let counted = || op.ballot.command.token().is_some() && op.ballot.kind.queue != Queue::Fill;
        let lags =
            fifo.optional.bytes >= LAGGING || fifo.optional.commands >= LAGGING_TOKENS && counted();
        if fifo.bytes >= FULL || lags && !op.essential {
            return Err(op);
        }
        fifo.charge(&op);
        fifo.ops.push_back(op);
        Ok(())
    }

    /// Puts operations that were queued before back at the head of their queues.
    pub fn push_front(&mut self, ops: Vec<Op>) {
        for op in ops.into_iter().rev() {
            let fifo = self.fifo(op.ballot.kind.queue);
            fifo.charge(&op);
            fifo.ops.push_front(op);
        }
    }

    /// Whether the node is so far behind that what it is owed had better wait.
    pub fn lags_in_cleanup(&self) -> bool {
        self.cleanup.ops.len() >= BATCH_COMMANDS || self.cleanup.bytes >= BATCH_BYTES
    }

    pub fn backlog(&self) -> Backlog {
        let Self { vital, cleanup, ordinary, fill, renewal, fence, .. } = self;
        let all = [vital, cleanup, ordinary, fill, renewal, fence];
        Backlog {
            commands: all.iter().map(|fifo| fifo.ops.len()).sum(),
            bytes: all.iter().map(|fifo| fifo.bytes).sum(),
        }
    }

    /// Takes the next batch, in the order in which it is to be sent.
    pub fn take(&mut self) -> Vec<Op> {
        let mut batch = Vec::with_capacity(self.backlog().commands.min(BATCH_COMMANDS));
        self.vital.share(&mut batch);
        if !self.vital.ops.is_empty() {
            return batch;
        }
        self.cleanup.share(&mut batch);
        if self.cleanup.ops.is_empty() {
            self.ordinary.share(&mut batch);
        }
        for fifo in [&mut self.fill, &mut self.renewal, &mut self.fence] {
            fifo.share(&mut batch);
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use redis::Value;

    use super::super::ballot::Ballot;
    use super::super::command::{Check, Command, Kind, Recipient, Vote};
    use super::super::delivery::Debt;
    use super::super::voters::Voters;
    use super::*;
    use crate::keys::Key;
    use crate::quorum::NodeSet;
    use crate::transport::{Args, Verb};

    struct Sized(Queue, usize);

    impl Command for Sized {
        fn kind(&self) -> Kind {
            let verb = Verb::Plain("PING");
            Kind { verb, queue: self.0, rank: 0, shared: false, check: Check::None }
        }

        fn keys(&self) -> &[Key] {
            &[]
        }

        fn extra_bytes(&self) -> usize {
            self.1
        }

        fn write(&self, _: &mut Args, _: &Recipient<'_>) {}

        fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
            Err(reply)
        }
    }

    fn push(outbox: &mut Outbox, queue: Queue, bytes: usize, essential: bool) -> bool {
        let voters = Arc::new(Voters::none(1, 1));
        let ballot = Ballot::new(Sized(queue, bytes), voters, NodeSet::default(), None);
        outbox.push(Op { ballot, debt: Debt::Once, essential }).is_ok()
    }

    /// The queues that the next batch takes from, in its order.
    fn next(outbox: &mut Outbox) -> Vec<Queue> {
        outbox.take().iter().map(|op| op.ballot.kind.queue).collect()
    }

    #[test]
    fn renewals_wait_for_no_backlog_and_nothing_passes_what_it_must_follow() {
        use Queue::*;
        let mut outbox = Outbox::default();
        for queue in [Vital, Vital, Cleanup, Cleanup, Ordinary, Renewal] {
            assert!(push(&mut outbox, queue, BATCH_BYTES, false));
        }
        assert_eq!(next(&mut outbox), [Vital]);
        assert_eq!(next(&mut outbox), [Vital, Cleanup, Renewal]);
        assert_eq!(next(&mut outbox), [Cleanup, Ordinary]);
        assert_eq!(outbox.backlog().bytes, 0);
    }

    #[test]
    fn each_queue_has_its_own_bound_and_essentials_a_wider_one() {
        let mut outbox = Outbox::default();
        assert!(push(&mut outbox, Queue::Cleanup, LAGGING, false));
        assert!(!push(&mut outbox, Queue::Cleanup, 0, false));
        assert!(push(&mut outbox, Queue::Renewal, 0, false));
        assert!(push(&mut outbox, Queue::Cleanup, FULL, true));
        assert!(!push(&mut outbox, Queue::Cleanup, 0, true));
    }
}
