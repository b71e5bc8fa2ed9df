//! Reentrant locks.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::acquire::Order;
use super::{Acquire, Client};
use crate::error::{Error, Result};
use crate::lease::{Grant, Guard};
use crate::token::{Key, Mode};

/// An owner's dealings with one resource.
#[derive(Default)]
struct Tenure {
    grant: Mutex<Weak<Grant>>,
    granted: Notify,
    /// Calls that do not wait take turns, or they would report one another as the holder.
    trying: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Tenures {
    by_key: HashMap<Key, Arc<Tenure>>,
    /// The size at which unused tenures are next cleared out.
    sweep_at: usize,
}

/// An identity that can take a lock again while it holds it. Its clones are the same owner.
///
/// All guards of one owner on one resource share a lease and a fencing token. The lock is released
/// when the last of them goes, and a loss reaches all of them. After a loss the next call takes
/// the lock afresh.
///
/// ```no_run
/// # async fn example(redlock: redlock::Redlock, ttl: std::time::Duration) -> redlock::Result<()> {
/// let owner = redlock.owner();
/// let outer = owner.lock("account:7", ttl).await?;
/// let inner = owner.lock("account:7", ttl).await?; // at once
/// drop(outer); // still held
/// inner.release().await
/// # }
/// ```
#[derive(Clone)]
pub struct Owner {
    client: Arc<Client>,
    tenures: Arc<Mutex<Tenures>>,
}

impl Owner {
    pub(crate) fn new(client: Arc<Client>) -> Self {
        Self { client, tenures: Arc::default() }
    }

    /// Like [`Redlock::lock`](crate::Redlock::lock), but succeeds at once if this owner holds the
    /// resource. Re-entry can lengthen the lease and never shortens it; a `hold_at_most` given on
    /// re-entry limits only the new guard.
    pub fn lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        let owner = self.clone();
        Acquire::with_recipe(&self.client, [resource], Mode::Exclusive, ttl, async move |order| {
            owner.tenure(&order.keys[0]).enter(&order).await
        })
    }

    /// Like [`lock`](Self::lock), but never waits for another holder.
    pub fn try_lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.lock(resource, ttl).wait_at_most(Duration::ZERO)
    }

    fn tenure(&self, key: &Key) -> Arc<Tenure> {
        let Tenures { by_key, sweep_at } = &mut *self.tenures.lock();
        if by_key.len() >= *sweep_at {
            by_key.retain(|_, tenure| {
                Arc::strong_count(tenure) > 1 || tenure.grant.lock().strong_count() > 0
            });
            *sweep_at = 2 * by_key.len() + 16;
        }
        by_key.entry(key.clone()).or_default().clone()
    }
}

impl Tenure {
    async fn enter(&self, order: &Order) -> Result<Guard> {
        loop {
            let granted = self.granted.notified();
            let grant = self.grant.lock().upgrade();
            if let Some(grant) = grant {
                match Guard::reenter(grant, &order.terms).await {
                    Err(Error::Lost { .. }) => {}
                    result => return result,
                }
            }
            tokio::select! {
                biased;
                () = granted => {}
                result = self.acquire(order) => return result,
            }
        }
    }

    async fn acquire(&self, order: &Order) -> Result<Guard> {
        let wish = order.wish();
        let _turn = if order.patience.is_zero() { Some(self.trying.lock().await) } else { None };
        let guard = order.guard(order.claims(&wish).await?);
        *self.grant.lock() = Arc::downgrade(guard.grant());
        self.granted.notify_waiters();
        Ok(guard)
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
