//! Reentrant locks.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::acquire::Acquire;
use super::shared::{Client, Shared};
use crate::error::{Error, Result, require};
use crate::fork::PerProcess;
use crate::keys::{Key, Mode};
use crate::lease::{Guard, Handle, Lease, Request};

/// An owner's dealings with one resource.
#[derive(Default)]
struct Resource {
    lease: Mutex<Weak<Lease>>,
    granted: Notify,
    /// Calls that do not wait take turns, or they would report one another as the holder.
    trying: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Resources {
    by_key: HashMap<Key, Arc<Resource>>,
    /// The size at which unused resources are next cleared out.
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
    shared: Arc<Shared>,
    resources: Arc<PerProcess<Mutex<Resources>>>,
}

impl Owner {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, resources: Arc::default() }
    }

    /// Like [`Redlock::lock`](crate::Redlock::lock), but succeeds at once if this owner holds the
    /// resource. Re-entry can lengthen the lease and never shortens it; a `hold_at_most` given on
    /// re-entry limits only the new guard.
    pub fn lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        let owner = self.clone();
        Acquire::of_kind(
            &self.shared,
            [resource],
            Mode::Exclusive,
            ttl,
            async move |client, request| {
                owner.resource(&request.keys[0]).enter(&client, &request).await
            },
        )
    }

    /// Like [`lock`](Self::lock), but never waits for another holder.
    pub fn try_lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.lock(resource, ttl).wait_at_most(Duration::ZERO)
    }

    /// Like [`Redlock::resume`](crate::Redlock::resume), for an exclusive lock on one resource, which
    /// this owner can then take again.
    pub fn resume(&self, handle: &Handle, ttl: Duration) -> Acquire {
        let owner = self.clone();
        Acquire::resume(&self.shared, (handle, check_handle(handle)), ttl, move |guard, request| {
            owner.resource(&request.keys[0]).share(&guard);
            guard
        })
    }

    fn resource(&self, key: &Key) -> Arc<Resource> {
        let Resources { by_key, sweep_at } =
            &mut *self.resources.get_or_init(Mutex::default).lock();
        if by_key.len() >= *sweep_at {
            by_key.retain(|_, resource| {
                Arc::strong_count(resource) > 1 || resource.lease.lock().strong_count() > 0
            });
            *sweep_at = 2 * by_key.len() + 16;
        }
        by_key.entry(key.clone()).or_default().clone()
    }
}

impl Resource {
    async fn enter(&self, client: &Client, request: &Request) -> Result<Guard> {
        loop {
            let granted = self.granted.notified();
            let lease = self.lease.lock().upgrade();
            if let Some(lease) = lease {
                match Guard::reenter(client.engine.clone(), lease, &request.terms).await {
                    Err(Error::Lost { .. }) => {}
                    result => return result,
                }
            }
            tokio::select! {
                biased;
                () = granted => {}
                result = self.acquire(client, request) => return result,
            }
        }
    }

    async fn acquire(&self, client: &Client, request: &Request) -> Result<Guard> {
        let _turn = if request.patience.is_zero() { Some(self.trying.lock().await) } else { None };
        let guard = client.lock(request).await?;
        self.share(&guard);
        Ok(guard)
    }

    /// Lets the owner's other calls enter the lease of `guard`.
    fn share(&self, guard: &Guard) {
        *self.lease.lock() = Arc::downgrade(guard.lease());
        self.granted.notify_waiters();
    }
}

fn check_handle(handle: &Handle) -> Result<()> {
    require!(
        handle.mode() == Mode::Exclusive && handle.resources().len() == 1,
        "an owner can resume only an exclusive lock on one resource, not {handle:?}"
    );
    Ok(())
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
