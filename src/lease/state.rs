//! The state of one lease, and when it needs attention. Nothing here reads a clock.

use std::time::Duration;

use super::request::Terms;
use super::schedule::Slot;
use super::takers::Taker;
use crate::error::Loss;
use crate::membership::Epoch;
use crate::quorum::NodeSet;
use crate::time::Moment;

/// How long after a grant the nodes that lack the key get it. Shorter holds never pay for this.
const FILL_IN_AFTER: Duration = Duration::from_millis(25);
/// Renewals due within the same step of time go together, to share batches.
pub(super) const STEP: Duration = Duration::from_millis(16);

/// The longest turn. It is also the most validity that a successor lacks, so short TTLs get less.
const TURN: Duration = Duration::from_millis(10);

/// The time in which a grant from the nodes may be passed on.
#[derive(Clone, Copy, Default)]
pub(super) struct Turn {
    pub ends: Moment,
    /// That of the grant. A listing may miss a lease that is changing hands, and so ends the turn.
    pub epoch: Epoch,
}

impl Turn {
    pub fn begin(now: Moment, ttl: Duration, epoch: Epoch) -> Self {
        Self { ends: now + TURN.min(ttl / 16), epoch }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Held,
    Lost(Loss),
    Released,
}

pub(super) struct State {
    pub phase: Phase,
    pub granted: Moment,
    /// Only ever rises, and only while it is still in the future.
    pub valid_until: Moment,
    /// What a renewal asks for.
    pub ttl: Duration,
    /// How many guards it has, and how many of those want renewal.
    pub guards: usize,
    pub renewers: usize,
    /// Another task of this client waits to have it next.
    pub wanted: bool,
    /// It is going to a handle, so no other guard or task may have it.
    pub detaching: bool,
    /// What keeps other requests of this client waiting until the release has been sent.
    pub barrier: Option<Box<dyn Send>>,
    /// From `hold_at_most`, or the end of the turn once it is parked.
    pub cap: Moment,
    /// From `hold_at_least`.
    pub linger_until: Moment,
    /// Present for as long as it is held.
    pub slot: Option<Slot>,
    /// The upkeep is busy with it, and will plan its next visit.
    pub visiting: bool,
    pub filled_in: bool,
    /// The nodes may have lost the lease, so they must be asked at that moment.
    pub in_doubt: Option<Moment>,
    /// The nodes that would not take it back in the present recovery.
    pub refused_by: NodeSet,
    pub reported_long: bool,
    pub taker: Option<Taker>,
}

impl State {
    /// The state of a lease with one guard.
    pub fn new(granted: Moment, valid_until: Moment, terms: &Terms) -> Self {
        Self {
            phase: Phase::Held,
            granted,
            valid_until,
            ttl: terms.ttl,
            guards: 1,
            renewers: usize::from(terms.renew),
            wanted: false,
            barrier: None,
            detaching: false,
            cap: terms.cap(granted),
            linger_until: granted + terms.at_least,
            slot: None,
            visiting: false,
            filled_in: false,
            in_doubt: None,
            refused_by: NodeSet::default(),
            reported_long: false,
            taker: None,
        }
    }

    pub fn end(&self) -> Moment {
        self.valid_until.min(self.cap)
    }

    pub fn reason_at_end(&self) -> Loss {
        if self.cap <= self.valid_until { Loss::HeldTooLong } else { Loss::Expired }
    }

    /// When to renew: after a third of the TTL, which leaves two thirds for riding out trouble.
    pub fn renewal(&self) -> Option<Moment> {
        let wanted = self.renewers > 0 && self.valid_until < self.cap;
        wanted.then(|| (self.valid_until - self.ttl * 2 / 3).floor(STEP.min(self.ttl / 32)))
    }

    /// Parks a lease whose last guard has gone, if the next task can have it.
    pub fn park(&mut self, turn: &Turn, now: Moment) -> bool {
        let as_granted = self.linger_until <= now && self.valid_until <= now + self.ttl;
        let sound = self.phase == Phase::Held && self.in_doubt.is_none() && !self.detaching;
        let parks = self.wanted && now < turn.ends && as_granted && sound;
        if parks {
            // The upkeep then releases it, should the next task never run.
            self.cap = turn.ends;
        }
        parks
    }

    /// The latest validity that it could have if it were renewed at `now`.
    pub fn reach(&self, now: Moment) -> Moment {
        let renewed = self.renewal().map(|_| self.cap.min(now + self.ttl));
        self.valid_until.max(renewed.unwrap_or_default())
    }

    /// When the upkeep must next visit.
    pub fn due(&self) -> Moment {
        if self.visiting {
            return Moment::NEVER;
        }
        let fill_in = (!self.filled_in).then(|| self.granted + FILL_IN_AFTER);
        [fill_in, self.in_doubt, self.renewal()].into_iter().flatten().fold(self.end(), Moment::min)
    }
}
