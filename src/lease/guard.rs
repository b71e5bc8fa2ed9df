//! The guard that every kind of lock gives.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::attempt::Attempt;
use super::engine::Engine;
use super::handle::Handle;
use super::held::Lease;
use super::request::{Terms, check_ttl};
use super::rounds::Release;
use crate::error::{Error, Loss, Result};
use crate::settings::BRIEFLY;
use crate::time::Moment;

/// How long before the end of validity [`Guard::lost`] gives the lease up. Tokio's timers are up to
/// two milliseconds late.
const TIMER_SLACK: Duration = Duration::from_millis(3);

/// Proof of a lock, for as long as [`validity`](Self::validity) is above zero.
///
/// Dropping it releases the lock in the background, on any thread and without blocking. It keeps
/// working after the [`Redlock`](crate::Redlock) that made it is dropped.
///
/// A forked child does not share the lock: its copy of the guard has no validity, and releases nothing.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    engine: Arc<Engine>,
    lease: Arc<Lease>,
    /// Whether it still counts among the lease's guards, and whether among those that want renewal.
    counted: bool,
    renews: bool,
    /// This guard's own `hold_at_most`, if it re-entered a lease.
    cap: Mutex<Moment>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Guard {
    /// Makes a lease of an attempt that was won, unless a recovery may have missed it. The keys are
    /// then released, and the caller tries again.
    pub(crate) fn new(engine: Arc<Engine>, mut won: Attempt<'_>, terms: &Terms) -> Option<Self> {
        let parts = std::mem::take(&mut won.parts);
        let lease = Lease::new(&engine, parts, (won.valid_until, won.turn), terms);
        let cap = Mutex::new(Moment::NEVER);
        let guard = Self { engine, lease, counted: true, renews: terms.renew, cap };
        // The lease is among the client's by now, so any listing after this check has it.
        if guard.engine.nodes.epoch() != won.turn.epoch {
            guard.lease.state.lock().linger_until = Moment::ORIGIN;
            return None;
        }
        guard.list_lingering(terms);
        Some(guard)
    }

    /// Has the keys copied in a recovery even if this client is gone by then.
    fn list_lingering(&self, terms: &Terms) {
        for part in self.lease.parts.iter().filter(|_| !terms.at_least.is_zero()) {
            self.engine.nodes.list_lingering(&part.token.key, terms.at_least);
        }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    /// Another guard on a lease, which `terms` can lengthen and never shorten.
    pub(crate) async fn reenter(
        engine: Arc<Engine>,
        lease: Arc<Lease>,
        terms: &Terms,
    ) -> Result<Self> {
        let (covered, now) = {
            let (mut state, now) = lease.held(&engine)?;
            // It is parked for another task, or on its way to a handle.
            if state.guards == 0 || state.detaching {
                return Err(lease.error(&engine, Loss::Gone));
            }
            let covered = terms.at_least.is_zero() && state.renewers > 0 && state.ttl >= terms.ttl;
            state.guards += 1;
            if terms.renew {
                state.ttl = state.ttl.max(terms.ttl);
                state.renewers += 1;
                engine.plan(&lease, &mut state);
            }
            (covered && terms.renew, now)
        };
        let cap = Mutex::new(terms.cap(now));
        let guard = Self { engine, lease, counted: true, renews: terms.renew, cap };
        guard.list_lingering(terms);
        if !covered {
            guard.extend(terms.ttl.max(terms.at_least)).await?;
        }
        // Only now, so that a call which fails or is cancelled does not keep the lock.
        let mut state = guard.lease.state.lock();
        state.linger_until = state.linger_until.max(now + terms.at_least);
        drop(state);
        Ok(guard)
    }

    /// Stops counting among the lease's guards. The last one sends the release.
    fn leave(&mut self) -> Option<Release> {
        let counted = std::mem::take(&mut self.counted) && !self.engine.is_inherited();
        counted.then(|| self.lease.drop_guard(&self.engine, self.renews))?
    }

    /// Fails in a forked child, which must not touch the lease's state.
    fn check_process(&self) -> Result<()> {
        if self.engine.is_inherited() {
            return Err(self.lease.error(&self.engine, Loss::Forked));
        }
        Ok(())
    }

    /// The validity left, or why there is none.
    fn left(&self) -> Result<Duration> {
        self.check_process()?;
        let (state, now) = self.lease.held(&self.engine)?;
        let cap = *self.cap.lock();
        if now >= cap {
            return Err(self.lease.error(&self.engine, Loss::HeldTooLong));
        }
        Ok(state.end().min(cap).since(now))
    }

    /// Why the lock was lost, once [`Self::lost`] has resolved.
    pub(crate) fn into_loss(self) -> Error {
        self.left().err().unwrap_or_else(|| self.lease.error(&self.engine, Loss::HeldTooLong))
    }

    /// The resources that it locks, in order. For a permit, that is the semaphore's name.
    pub fn resources(&self) -> Vec<String> {
        self.lease.resources(&self.engine).collect()
    }

    /// Why the lock was lost, or `None` while it has validity.
    pub fn loss(&self) -> Option<Loss> {
        match self.left() {
            Err(Error::Lost { reason, .. }) => Some(reason),
            _ => None,
        }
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
        let Self { engine, lease, .. } = self;
        check_ttl(ttl, &engine.nodes.settings.drift)?;
        self.left()?;
        engine.enter()?;
        lease.renew(engine, ttl, engine.nodes.now() + BRIEFLY).await
    }

    /// Resolves when the lock is lost, and no later than the end of its validity.
    /// [`loss`](Self::loss) then says why.
    ///
    /// # Cancel safety
    /// It can be cancelled and called again at will.
    pub async fn lost(&self) {
        let Self { engine, lease, .. } = self;
        if engine.is_inherited() {
            return;
        }
        let has_timers = tokio::runtime::Handle::try_current().is_ok();
        loop {
            let ended = lease.changed.notified();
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
                    *cap = Moment::ORIGIN;
                    return;
                }
            }
        }
    }

    /// A number higher than that of every earlier holder of the resource, for a store to check.
    /// See [`store`](crate::store).
    ///
    /// The first call usually takes one round. Later calls on the same lease give the same number at once,
    /// even after it is lost: it is the store that must refuse it then.
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease ended before it had a number, or
    /// [`NoQuorum`](Error::NoQuorum).
    ///
    /// # Cancel safety
    /// Cancelling at most skips a number.
    pub async fn fencing_token(&self) -> Result<u64> {
        self.check_process()?;
        let draw = async || {
            self.engine.enter()?;
            self.lease.draw_fence(&self.engine).await
        };
        self.lease.fence.get_or_try_init(draw).await.copied()
    }

    /// Releases the lock, and waits until a majority has confirmed it, unless it passes straight to
    /// another task of this client. A lock that an
    /// [`Owner`](crate::Owner) re-entered is released with its last guard.
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease had already ended, so that someone else may have
    /// held the lock meanwhile. [`NoQuorum`](Error::NoQuorum) after about a second without
    /// a majority; the nodes are then sent the release when they return.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping the guard.
    pub async fn release(mut self) -> Result<()> {
        let left = self.left();
        if let Some(release) = self.leave() {
            self.engine.enter()?;
            self.lease.confirm(&self.engine, release).await?;
        }
        left.map(drop)
    }

    /// Gives up the guard but not the lock, which stays for `ttl` with nobody renewing it. Any
    /// process can [`resume`](crate::Redlock::resume) the handle in that time.
    ///
    /// `ttl` may be shorter or longer than the lease's own. What is left of `hold_at_least`
    /// lengthens it, and `hold_at_most` ends with the guard. If a majority of the nodes loses its
    /// data, a detached lock survives only if some node still has it.
    ///
    /// ```no_run
    /// # async fn example(redlock: redlock::Redlock, ttl: std::time::Duration) -> redlock::Result<()> {
    /// let guard = redlock.lock("order:7", ttl).await?;
    /// let text = guard.detach(ttl * 10).await?.to_string();
    /// // In another process:
    /// let guard = redlock.resume(&text.parse()?, ttl).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Lost`](Error::Lost) if the lease has ended. [`NoQuorum`](Error::NoQuorum) after the
    /// [outage timeout](crate::Builder::outage_timeout). [`Invalid`](Error::Invalid) for a bad `ttl`,
    /// or while its [`Owner`](crate::Owner) has other guards on the lock. The guard is then dropped.
    ///
    /// # Cancel safety
    /// Cancelling is like dropping the guard: it releases the lock, once `hold_at_least` has passed.
    pub async fn detach(mut self, ttl: Duration) -> Result<Handle> {
        let (engine, lease) = (self.engine.clone(), self.lease.clone());
        check_ttl(ttl, &engine.nodes.settings.drift)?;
        self.left()?;
        engine.enter()?;
        let mut detached = lease.detach(&engine, ttl).await?;
        if let Some(release) = self.leave() {
            match lease.confirm(&engine, release).await {
                // The nodes are sent the release when they return.
                Ok(()) | Err(Error::NoQuorum { .. }) => {}
                Err(error) => {
                    if matches!(error, Error::Lost { reason: Loss::Broken | Loss::HeldTooLong, .. })
                    {
                        detached.linger_until = Moment::ORIGIN;
                    }
                    return Err(error);
                }
            }
        }
        Ok(detached.keep())
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resource = self.lease.resource(&self.engine);
        f.debug_struct("Guard")
            .field("resource", &resource)
            .field("validity", &self.validity())
            .finish()
    }
}
