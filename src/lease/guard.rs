//! The guard that every kind of lock gives.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::terms::check_ttl;
use super::{Claims, Engine, Lease, Terms};
use crate::error::{Error, Loss, Result};
use crate::settings::BRIEFLY;

/// How long before the end of validity [`Guard::lost`] gives the lease up. Tokio's timers are up to
/// two milliseconds late.
const TIMER_SLACK: Duration = Duration::from_millis(3);

/// A lease and what its guards share. Dropping it releases the lease.
pub(crate) struct Grant {
    engine: Arc<Engine>,
    lease: Arc<Lease>,
    fence: OnceCell<u64>,
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.lease.release(&self.engine);
    }
}

/// Proof of a lock, for as long as [`validity`](Self::validity) is above zero.
///
/// Dropping it releases the lock in the background, on any thread and without blocking. It keeps
/// working after the [`Redlock`](crate::Redlock) that made it is dropped.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    grant: Arc<Grant>,
    /// Present while this guard wants its lease renewed.
    _renewer: Option<Renewer>,
    /// This guard's own `hold_at_most`, if it re-entered a lease.
    cap: Mutex<Duration>,
}

/// One of the `renewers` of a lease.
struct Renewer(Arc<Lease>);

impl Drop for Renewer {
    fn drop(&mut self) {
        self.0.state.lock().renewers -= 1;
    }
}

impl Guard {
    pub(crate) fn new(engine: Arc<Engine>, claims: Claims<'_>, terms: &Terms) -> Self {
        let lease = Lease::new(&engine, claims, terms);
        let renewer = terms.renew.then(|| Renewer(lease.clone()));
        Self {
            grant: Arc::new(Grant { engine, lease, fence: OnceCell::new() }),
            _renewer: renewer,
            cap: Mutex::new(Duration::MAX),
        }
    }

    pub(crate) fn grant(&self) -> &Arc<Grant> {
        &self.grant
    }

    /// Another guard on a lease, which `terms` can lengthen and never shorten.
    pub(crate) async fn reenter(grant: Arc<Grant>, terms: &Terms) -> Result<Self> {
        let Grant { engine, lease, .. } = &*grant;
        let (covered, now) = {
            let (mut state, now) = lease.held(engine)?;
            let covered = terms.at_least.is_zero() && state.renewers > 0 && state.ttl >= terms.ttl;
            state.linger_until = state.linger_until.max(now + terms.at_least);
            if terms.renew {
                state.ttl = state.ttl.max(terms.ttl);
                state.renewers += 1;
                engine.schedule.plan(lease, &mut state);
            }
            (covered && terms.renew, now)
        };
        let renewer = terms.renew.then(|| Renewer(lease.clone()));
        let guard = Self {
            grant,
            _renewer: renewer,
            cap: Mutex::new(now.saturating_add(terms.at_most.unwrap_or(Duration::MAX))),
        };
        if !covered {
            guard.extend(terms.ttl.max(terms.at_least)).await?;
        }
        Ok(guard)
    }

    /// The validity left, or why there is none.
    fn left(&self) -> Result<Duration> {
        let Grant { engine, lease, .. } = &*self.grant;
        let (state, now) = lease.held(engine)?;
        let cap = *self.cap.lock();
        if now >= cap {
            return Err(lease.error(engine, Loss::HeldTooLong));
        }
        Ok(state.end().min(cap) - now)
    }

    /// Why the lock was lost, once [`Self::lost`] has resolved.
    pub(crate) fn into_loss(self) -> Error {
        self.left()
            .err()
            .unwrap_or_else(|| self.grant.lease.error(&self.grant.engine, Loss::HeldTooLong))
    }

    /// How long the lock is certain to stay this guard's, even if no node is ever heard from again.
    ///
    /// It counts down, rises with each renewal, and is zero for good once the lock is lost. It
    /// reads the clock, so it is right straight after a stall or a suspend.
    pub fn validity(&self) -> Duration {
        self.left().unwrap_or_default()
    }

    /// Makes the lease last at least `ttl` from now. It never shortens it, and never goes past
    /// `hold_at_most`.
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease has ended. [`NoQuorum`](Error::NoQuorum)
    /// after about a second without a majority; the old validity then stands.
    ///
    /// # Cancel safety
    /// Cancelling leaves the old validity in place.
    pub async fn extend(&self, ttl: Duration) -> Result<()> {
        let Grant { engine, lease, .. } = &*self.grant;
        check_ttl(ttl, &engine.cluster.shared.settings.drift)?;
        self.left()?;
        engine.start()?;
        lease.renew(engine, ttl, engine.cluster.shared.now() + BRIEFLY).await
    }

    /// Resolves when the lock is lost, and no later than the end of its validity.
    ///
    /// # Cancel safety
    /// It can be cancelled and called again at will.
    pub async fn lost(&self) {
        let Grant { engine, lease, .. } = &*self.grant;
        let has_timers = engine.start().is_ok();
        loop {
            let ended = lease.ended.notified();
            let Ok(left) = self.left() else { return };
            if !has_timers {
                ended.await;
            } else if left > TIMER_SLACK {
                let _ = tokio::time::timeout(left - TIMER_SLACK, ended).await;
            } else {
                let (mut state, now) = lease.look(engine);
                if state.end() <= now + TIMER_SLACK {
                    let reason = state.reason_at_end();
                    return lease.lose(engine, &mut state, reason);
                }
                let mut cap = self.cap.lock();
                if *cap <= now + TIMER_SLACK {
                    *cap = Duration::ZERO;
                    return;
                }
            }
        }
    }

    /// A number higher than that of every earlier holder of the resource, for a store to check.
    /// See [`store`](crate::store).
    ///
    /// The first call takes two rounds. Later calls on the same lease give the same number at once,
    /// even after it is lost: it is the store that must refuse it then.
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease ended before it had a number, or
    /// [`NoQuorum`](Error::NoQuorum).
    ///
    /// # Cancel safety
    /// Cancelling at most skips a number.
    pub async fn fencing_token(&self) -> Result<u64> {
        let Grant { engine, lease, fence } = &*self.grant;
        let draw = async || {
            engine.start()?;
            lease.fence(engine).await
        };
        fence.get_or_try_init(draw).await.copied()
    }

    /// Releases the lock, and waits until a majority has confirmed it. A lock that an
    /// [`Owner`](crate::Owner) re-entered is released with its last guard.
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease had already ended, so that someone else may have
    /// held the lock meanwhile. [`NoQuorum`](Error::NoQuorum) after about a second without
    /// a majority; the nodes are then sent the release when they return.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping the guard.
    pub async fn release(self) -> Result<()> {
        let left = self.left();
        let Some(grant) = Arc::into_inner(self.grant) else { return left.map(drop) };
        let Grant { engine, lease, .. } = &grant;
        engine.start()?;
        match lease.release(engine) {
            Some(release) => lease.confirm(engine, release).await.and(left.map(drop)),
            None => left.map(drop),
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resource = self.grant.lease.resource(&self.grant.engine);
        f.debug_struct("Guard")
            .field("resource", &resource)
            .field("validity", &self.validity())
            .finish()
    }
}
