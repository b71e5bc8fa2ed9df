//! Passing a lease to the next task of the same client, with no round.
//!
//! A grant from the nodes starts a *turn*. While that lasts and other tasks wait, a guard that goes
//! leaves its tokens on the nodes, and its lease is *parked*: held, with no guard. The next task makes
//! a lease of its own from those tokens and what is left of their validity. To the nodes it is all one
//! hold, so exclusion needs no new argument. The turn is short, because other clients wait meanwhile.

use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use smallvec::SmallVec;
use tokio::time::timeout;

use super::attempt::Attempt;
use super::held::{Lease, Leases};
use super::request::Request;
use super::state::Phase;
use crate::error::Loss;
use crate::keys::Mode;

impl Request {
    /// Whether its lease may be passed on, and may be one that is.
    pub fn shares_turns(&self) -> bool {
        self.mode != Mode::Read && self.terms.at_least.is_zero() && self.label.is_none()
    }
}

impl Lease {
    /// Says that a task is waiting to have this lease next. `false` if its turn is over.
    pub fn offer(&self, leases: &Leases) -> bool {
        let (mut state, now) = self.look(leases);
        state.wanted = now < self.turn.ends;
        state.wanted
    }

    /// Says that no task will take it, and releases it if it is parked.
    pub fn decline(&self, leases: &Leases) {
        let (mut state, _) = self.look(leases);
        state.wanted = false;
        if state.guards == 0 {
            self.lose(leases, &mut state, Loss::HeldTooLong);
        }
    }

    /// Keeps `barrier` until the release has been sent, so that those behind it find the keys free.
    pub fn drop_at_release(&self, barrier: Box<dyn Send>) {
        self.state.lock().barrier = Some(barrier);
    }

    /// Whether a task may still get it.
    pub fn is_on_offer(&self) -> bool {
        let state = self.state.lock();
        state.wanted && state.phase == Phase::Held
    }

    /// Whether its tokens are those that `request` would put. A permit's slot may be any.
    fn serves(&self, leases: &Leases, request: &Request) -> bool {
        let slots = usize::from(request.mode != Mode::Exclusive);
        let mut tokens = self.parts.iter().skip(slots).map(|part| &part.token).peekable();
        let entry = tokens.peek().and_then(|token| leases.nodes.names.parse(&token.text));
        entry.is_some_and(|entry| entry.mode == request.mode)
            && tokens.map(|token| &token.key).eq(&request.keys)
            && request.shares_turns()
    }

    /// Takes it for `request`, if it is parked.
    fn inherit<'a>(&self, leases: &'a Leases, request: &Request) -> Prospect<'a> {
        let Ok((mut state, now)) = self.held(leases) else { return Prospect::Never };
        let is_alike = state.ttl == request.terms.ttl && self.serves(leases, request);
        if !is_alike || leases.nodes.epoch() != self.turn.epoch {
            return Prospect::Never;
        }
        if state.guards > 0 {
            let left = self.turn.ends.min(request.deadline()).since(now);
            return if left.is_zero() { Prospect::Never } else { Prospect::Within(left) };
        }
        state.phase = Phase::Released;
        leases.schedule.remove(&mut state.slot);
        let own = leases.nodes.settings.drift.valid_until(now, request.terms.ttl);
        let (parts, valid_until) = (self.parts.clone(), state.valid_until.min(own));
        Prospect::Now(Attempt { nodes: &leases.nodes, parts, valid_until, turn: self.turn })
    }
}

/// When a task can have a lease that is on offer.
enum Prospect<'a> {
    Now(Attempt<'a>),
    /// If its guard goes within this time.
    Within(Duration),
    Never,
}

impl Leases {
    /// Waits until one of `offers` is parked, and takes it for `request`. It gives up as soon as one
    /// of them is of no more use, and declines that.
    pub async fn succeed(&self, offers: &[Arc<Lease>], request: &Request) -> Option<Attempt<'_>> {
        loop {
            let changes: SmallVec<[_; 1]> =
                offers.iter().map(|lease| lease.changed.notified()).collect();
            let mut soonest = None;
            for lease in offers {
                match lease.inherit(self, request) {
                    Prospect::Now(won) => return Some(won),
                    Prospect::Within(left) => soonest = Some(left.min(soonest.unwrap_or(left))),
                    Prospect::Never => {
                        lease.decline(self);
                        return None;
                    }
                }
            }
            let _ = timeout(soonest?, select_all(changes.into_iter().map(Box::pin))).await;
        }
    }
}
