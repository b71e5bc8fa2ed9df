//! Spacing out what every client does at the same moment, so that a large crowd does not keep the
//! nodes too slow to answer any of it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::timeout;

use super::nodes::Nodes;
use super::seen::Seen;
use super::view::View;

/// How often some client comes back, if all of them yield.
const SPACING: Duration = Duration::from_millis(15);
/// The longest that a client yields after a node was too slow. Its count of the crowd may be old.
const AFTER_TIMEOUT: Duration = Duration::from_secs(1);

impl Nodes {
    /// Records how many clients a node has on its roll.
    pub(super) fn note_crowd(&self, clients: u64) {
        self.crowd.store(clients.min(1 << 16) as u32, Ordering::Relaxed);
    }

    /// Waits after a node was too slow. If every client came back as soon as it did, it would stay so.
    pub async fn yield_after_timeout(&self, view: &View) {
        self.yield_to_crowd(view, AFTER_TIMEOUT).await;
    }

    /// A random time that grows with the number of clients, up to `longest`.
    pub fn turn_in_crowd(&self, longest: Duration) -> Duration {
        let longest = longest.min(2 * SPACING * self.crowd.load(Ordering::Relaxed));
        longest.mul_f64(f64::from(self.settings.env.random() as u16) / f64::from(u16::MAX))
    }

    /// Waits for such a time. A change of mark ends the wait. A node that only comes or goes does not,
    /// since slow ones keep doing so.
    pub(super) async fn yield_to_crowd(&self, view: &View, longest: Duration) {
        let differs = |(old, new): (&Seen, &Seen)| {
            old.sighting.is_some() && new.sighting.is_some() && old.bytes() != new.bytes()
        };
        let marked_anew = self.until(|now| view.nodes.iter().zip(&now.nodes).any(differs));
        let _ = timeout(self.turn_in_crowd(longest), marked_anew).await;
    }
}
