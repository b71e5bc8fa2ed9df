//! Keeps the client's enrolment in step with its leases, and withdraws it at the end.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::held::{Lease, Leases};
use crate::membership::Epoch;
use crate::time::Moment;

/// How often the enrolment is held against the leases.
const REVIEW: Duration = Duration::from_secs(2);

impl Leases {
    /// Voids the rounds in flight, and so gives every lease that has validity or can still gain it
    /// from an earlier round.
    pub(super) fn list(&self) -> (Epoch, Vec<Arc<Lease>>) {
        let epoch = self.nodes.next_epoch();
        (epoch, self.live())
    }

    /// Until when the enrolment must last for `leases`, if each were renewed now.
    fn needed_for(&self, leases: &[Arc<Lease>]) -> Moment {
        let now = self.nodes.now();
        leases.iter().map(|lease| lease.state.lock().reach(now)).max().unwrap_or_default()
    }

    /// Keeps the enrolment ahead of the leases, and not far longer, for as long as the client lives.
    pub(super) async fn keep_enrolled(&self) {
        loop {
            sleep(REVIEW).await;
            let too_long = self.nodes.review_enrolment(self.needed_for(&self.live()));
            // During a founding, a new version would need a new report.
            if too_long && self.nodes.view().has_majority() {
                let (epoch, leases) = self.list();
                self.nodes.shorten_enrolment(self.needed_for(&leases), epoch);
            }
        }
    }

    /// Withdraws the enrolment unless a lease is held, and waits until the nodes that answer have had
    /// that and the releases before it.
    pub async fn leave(&self) {
        self.live().iter().for_each(|lease| lease.decline(self));
        if self.live().is_empty()
            && let (epoch, leases) = self.list()
            && leases.is_empty()
        {
            self.nodes.shorten_enrolment(Moment::ORIGIN, epoch);
        }
        self.nodes.stop_witnessing();
        self.nodes.drain_enrolment().await;
    }
}
