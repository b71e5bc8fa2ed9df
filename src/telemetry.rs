//! Reports of what the client does. Metrics cost nothing without the `metrics` feature, and no label
//! ever holds a resource name.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Duration;

use crate::error::{Error, Loss};

/// An acquisition has ended.
pub(crate) fn acquired(error: Option<&Error>, waited: impl Fn() -> Duration) {
    match error {
        None => tracing::debug!(waited = ?waited(), "lock is granted"),
        Some(error) => tracing::debug!(waited = ?waited(), %error, "lock is refused"),
    }
    #[cfg(feature = "metrics")]
    {
        let outcome = match error {
            None => "granted",
            Some(Error::Held { .. }) => "held",
            Some(Error::NoQuorum { .. }) => "no_quorum",
            Some(_) => "error",
        };
        metrics::counter!("redlock_acquisitions_total", "outcome" => outcome).increment(1);
        metrics::histogram!("redlock_wait_seconds", "outcome" => outcome).record(waited());
    }
}

/// A guard was released or dropped.
pub(crate) fn held(duration: Duration) {
    #[cfg(feature = "metrics")]
    metrics::histogram!("redlock_hold_seconds").record(duration);
}

/// A lease ended while its guard was still there.
pub(crate) fn lost(reason: Loss) {
    #[cfg(feature = "metrics")]
    {
        let reason = match reason {
            Loss::Expired => "expired",
            Loss::HeldTooLong => "held_too_long",
            Loss::Gone => "gone",
            Loss::Broken => "broken",
            Loss::Forked => "forked",
            Loss::Resumed => "resumed",
        };
        metrics::counter!("redlock_losses_total", "reason" => reason).increment(1);
    }
}

/// This client admitted a node after repairing it.
pub(crate) fn repaired() {
    #[cfg(feature = "metrics")]
    metrics::counter!("redlock_repairs_total").increment(1);
}

/// The present state of a node.
#[cfg(feature = "metrics")]
pub(crate) fn node(address: String, voting: bool, latency: Option<Duration>) {
    metrics::gauge!("redlock_node_voting", "node" => address.clone()).set(u8::from(voting));
    if let Some(latency) = latency {
        metrics::gauge!("redlock_node_latency_seconds", "node" => address).set(latency);
    }
}
