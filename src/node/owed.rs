//! Releases that a node has yet to confirm.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Ballot;
use super::op::Op;

/// How many releases are kept for tokens that were sent to the node.
const SENT: usize = 128 * 1024;
/// How many are kept for tokens that only a repair could have put there.
const COPIED: usize = 4 * 1024;

/// Releases to send again. Past the bounds the oldest go, and their keys expire by themselves.
#[derive(Default)]
pub(super) struct Owed {
    sent: VecDeque<Op>,
    copied: VecDeque<Op>,
}

impl Owed {
    /// Keeps a release, to be sent again, and with `repeat` twice.
    pub fn push(&mut self, node: usize, ballot: Arc<Ballot>, repeat: bool) {
        let sent = ballot.request.released().is_some_and(|claim| claim.touched(node));
        let (queue, bound) = if sent { (&mut self.sent, SENT) } else { (&mut self.copied, COPIED) };
        if queue.len() == bound {
            queue.pop_front();
        }
        queue.push_back(Op::Vote { ballot, repeat });
    }

    /// Whether it has a release for a token that was sent to the node.
    pub fn has_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    pub fn take(&mut self) -> Vec<Op> {
        let Self { sent, copied } = std::mem::take(self);
        sent.into_iter().chain(copied).collect()
    }
}
