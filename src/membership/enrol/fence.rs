//! The highest fencing token that this client has had, which it puts back in a recovery and from
//! which it proposes the next.

use super::state::Epoch;
use crate::membership::nodes::Nodes;
use crate::quorum::NodeSet;

impl Nodes {
    /// A fencing token that the nodes are likely to take: their time when it reaches them, or just
    /// above this client's last. Its remainder is one that no node draws.
    pub fn propose_fence(&self) -> u64 {
        let view = self.view();
        let latencies = view.voters().iter().map(|node| self.slowest(NodeSet::only(node)));
        let arrival = self.node_time(&view, self.now() + latencies.min().unwrap_or_default());
        let (own, modulus) = (&mut *self.enrolments.own.lock(), view.size() as u64 + 1);
        // One that the nodes refused for being far ahead must not spoil those after it.
        let last = if own.proposed < own.fence.max(arrival) + 100_000 { own.proposed } else { 0 };
        let least = arrival.max(own.fence.max(last) + 1);
        own.proposed = least + (modulus - 1 - least % modulus);
        own.proposed
    }

    /// Records a fencing token that was drawn in `epoch`, and says whether it may be given out.
    pub fn note_fence(&self, token: u64, epoch: Epoch) -> bool {
        let own = &mut *self.enrolments.own.lock();
        own.fence = own.fence.max(token);
        own.epoch == epoch
    }
}
