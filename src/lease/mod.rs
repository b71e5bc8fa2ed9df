//! Acquire, renew, fence and release, written once for every kind of lock.

mod attempt;
mod engine;
mod guard;
mod rounds;
mod terms;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::Notify;

pub(crate) use attempt::{Approach, Claims, Setback, Wish, attempt};
pub(crate) use engine::Engine;
pub(crate) use guard::Grant;
pub use guard::Guard;
pub(crate) use terms::Terms;

use crate::error::{Error, Loss, Result};
use attempt::Part;
use engine::Core;

/// The right to some keys for a time. Its keys are renewed together and lost together.
struct Lease {
    parts: SmallVec<[Part; 1]>,
    granted: Duration,
    state: Mutex<State>,
    /// Notified when the phase leaves `Held`.
    ended: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Held,
    Lost(Loss),
    Released,
}

/// All moments are on the client's clock.
struct State {
    phase: Phase,
    /// Only ever rises, and only while it is still in the future.
    valid_until: Duration,
    /// What a renewal asks for.
    ttl: Duration,
    /// How many guards want renewal.
    renewers: usize,
    /// From `hold_at_most`.
    cap: Duration,
    /// From `hold_at_least`.
    linger_until: Duration,
    chores: upkeep::Chores,
}

impl State {
    fn end(&self) -> Duration {
        self.valid_until.min(self.cap)
    }

    fn reason_at_end(&self) -> Loss {
        if self.cap <= self.valid_until { Loss::HeldTooLong } else { Loss::Expired }
    }
}

impl Lease {
    fn new(core: &Core, mut claims: Claims<'_>, terms: &Terms) -> Arc<Self> {
        let granted = core.cluster.shared.now();
        let state = State {
            phase: Phase::Held,
            valid_until: claims.valid_until,
            ttl: terms.ttl,
            renewers: usize::from(terms.renew),
            cap: granted.saturating_add(terms.at_most.unwrap_or(Duration::MAX)),
            linger_until: granted + terms.at_least,
            chores: upkeep::Chores::default(),
        };
        let parts = std::mem::take(&mut claims.parts);
        let lease =
            Arc::new(Self { parts, granted, state: Mutex::new(state), ended: Notify::new() });
        core.schedule.plan(&lease, &mut lease.state.lock());
        lease
    }

    /// The state, brought up to the present moment, and that moment. The clock is read under the
    /// lock, so once anyone has seen the lease over, no renewal can be recorded.
    fn look(&self, core: &Core) -> (MutexGuard<'_, State>, Duration) {
        let mut state = self.state.lock();
        let now = core.cluster.shared.now();
        if now >= state.end() {
            let reason = state.reason_at_end();
            self.lose(core, &mut state, reason);
        }
        (state, now)
    }

    /// Like [`Self::look`], for a lease that must still be held.
    fn held(&self, core: &Core) -> Result<(MutexGuard<'_, State>, Duration)> {
        let (state, now) = self.look(core);
        match state.phase {
            Phase::Held => Ok((state, now)),
            Phase::Lost(reason) => Err(self.error(core, reason)),
            Phase::Released => Err(self.error(core, Loss::Gone)),
        }
    }

    fn lose(&self, core: &Core, state: &mut State, reason: Loss) {
        if state.phase != Phase::Held {
            return;
        }
        state.phase = Phase::Lost(reason);
        self.ended.notify_waiters();
        core.schedule.cancel(state);
        if reason == Loss::HeldTooLong {
            self.let_go(core, &core.cluster.view(), None);
        }
        // Running out is how a fixed lease is meant to end.
        if reason != Loss::Expired || state.renewers > 0 {
            tracing::warn!(resource = ?self.resource(core), %reason, "lock is lost");
        }
        crate::telemetry::lost(reason);
    }

    fn resource(&self, core: &Core) -> String {
        let names = &core.cluster.shared.names;
        let key =
            self.parts.iter().map(|part| &part.claim.key).find(|key| !key.starts_with(&names.own));
        key.map(|key| names.resource(key)).unwrap_or_default()
    }

    fn error(&self, core: &Core, reason: Loss) -> Error {
        Error::Lost { resource: self.resource(core), reason }
    }
}
