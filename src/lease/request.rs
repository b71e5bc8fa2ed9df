//! What a caller asks for.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::error::{Result, require};
use crate::keys::{Key, Mode};
use crate::limits::{MAX_TTL, check_hold};
use crate::quorum::Drift;
use crate::time::Moment;

/// `at_most` counts from the grant and a TTL from before the round. This covers the difference.
const ROUND_MARGIN: Duration = Duration::from_millis(250);

/// A request for a lock.
#[derive(Debug)]
pub(crate) struct Request {
    /// Sorted, and without repeats.
    pub keys: SmallVec<[Key; 1]>,
    pub mode: Mode,
    pub terms: Terms,
    /// What its tokens have in place of the client's label.
    pub label: Option<Arc<str>>,
    /// When the caller began to wait, and how long it waits for a holder.
    pub arrival: Moment,
    pub patience: Duration,
}

impl Request {
    pub fn deadline(&self) -> Moment {
        self.arrival + self.patience
    }
}

/// What a caller asks of a lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub ttl: Duration,
    pub renew: bool,
    pub at_most: Option<Duration>,
    pub at_least: Duration,
}

impl Terms {
    pub fn new(ttl: Duration) -> Self {
        Self { ttl, renew: true, at_most: None, at_least: Duration::ZERO }
    }

    /// When `hold_at_most` ends a hold that `began` then.
    pub(super) fn cap(&self, began: Moment) -> Moment {
        self.at_most.map_or(Moment::NEVER, |most| began + most)
    }

    /// Checks the terms, and shortens a TTL that would let the key of a frozen holder far outlast
    /// `at_most`.
    pub fn settle(&mut self, drift: &Drift) -> Result<()> {
        check_ttl(self.ttl, drift)?;
        check_hold(("hold_at_least", self.at_least), ("hold_at_most", self.at_most))?;
        if let Some(most) = self.at_most {
            self.ttl = drift.at_most(self.ttl, most.saturating_add(ROUND_MARGIN));
        }
        Ok(())
    }
}

pub(super) fn check_ttl(ttl: Duration, drift: &Drift) -> Result<()> {
    require!(ttl <= MAX_TTL, "the TTL must be at most 365 days, not {ttl:?}");
    require!(
        ttl > drift.allowance(ttl),
        "the TTL must be longer than the drift allowance ({}% of it plus {:?}), not {ttl:?}",
        drift.factor * 100.0,
        drift.fixed
    );
    Ok(())
}
