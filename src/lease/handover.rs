//! Passing a lease to the next task of the same client, with no round.
//!
//! A grant from the nodes starts a *turn*. While that lasts and other tasks wait, a guard that goes
//! leaves its tokens on the nodes, and its lease is *parked*: held, with no guard. The next task makes
//! a lease of its own from those tokens and what is left of their validity. To the nodes it is all one
//! hold, so exclusion needs no new argument. The turn is short, because other clients wait meanwhile.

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
        self.mode == Mode::Exclusive && self.terms.at_least.is_zero() && self.label.is_none()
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

    /// Waits until this lease is parked and takes it for `request`, unless its turn ends first.
    pub async fn succeed<'a>(&self, leases: &'a Leases, request: &Request) -> Option<Attempt<'a>> {
        let same_keys = self.parts.iter().map(|part| &part.token.key).eq(&request.keys);
        let until = self.turn.ends.min(request.deadline());
        while same_keys && request.shares_turns() {
            let changed = self.changed.notified();
            let left = {
                let Ok((mut state, now)) = self.held(leases) else { break };
                if state.ttl != request.terms.ttl || leases.nodes.epoch() != self.turn.epoch {
                    break;
                }
                if state.guards == 0 {
                    state.phase = Phase::Released;
                    leases.schedule.remove(&mut state.slot);
                    let own = leases.nodes.settings.drift.valid_until(now, request.terms.ttl);
                    let (parts, valid_until) = (self.parts.clone(), state.valid_until.min(own));
                    return Some(Attempt {
                        nodes: &leases.nodes,
                        parts,
                        valid_until,
                        turn: self.turn,
                    });
                }
                until.since(now)
            };
            if left.is_zero() || timeout(left, changed).await.is_err() {
                break;
            }
        }
        self.decline(leases);
        None
    }
}
