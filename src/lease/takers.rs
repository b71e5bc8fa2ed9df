//! Warns a task that waits for a lock which it took itself.
//!
//! That cannot be an error, since the task may have handed the guard to another. Locking only notes the
//! taker on the lease. The leases are searched once somebody has waited a while, and all who wait share
//! one search.

use std::collections::HashSet;
use std::convert::Infallible;
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task;

use super::held::{Lease, Leases};
use crate::keys::Key;
use crate::time::Moment;

/// The wait after which a task is first suspected. Each further look comes after twice as long.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// How long one search is used. It is shorter, so what it found was true during the wait.
const FRESH: Duration = Duration::from_millis(500);

/// Who asked for a lock.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Taker {
    Task(task::Id),
    /// One that is in `block_on`, or in a blocking call.
    Thread(ThreadId),
}

impl Taker {
    pub fn current() -> Self {
        task::try_id().map_or_else(|| Self::Thread(thread::current().id()), Self::Task)
    }
}

impl Lease {
    /// Notes that the present task took it.
    pub fn note_taker(&self) {
        self.state.lock().taker = Some(Taker::current());
    }

    /// Who took it, while it has a guard.
    fn taker(&self) -> Option<Taker> {
        let state = self.state.lock();
        state.taker.filter(|_| state.guards > 0)
    }
}

/// The keys that each taker had at the last search, and until when that is used.
#[derive(Default)]
pub(super) struct Takers(Mutex<(HashSet<(Taker, Key)>, Moment)>);

impl Leases {
    /// Runs beside a wait for `keys`, and warns once if the waiting task has one of them.
    pub async fn watch_for_own(&self, keys: &[Key]) -> Infallible {
        let mut pause = FIRST_LOOK;
        loop {
            tokio::time::sleep(pause).await;
            pause = pause.saturating_mul(2);
            if let Some(key) = self.own(keys) {
                tracing::warn!(
                    resource = ?self.nodes.names.resource(key),
                    "this task is waiting for a lock that it took itself, and hangs unless that guard \
                     is dropped elsewhere; drop it first, or take both through one Redlock::owner"
                );
                return std::future::pending().await;
            }
        }
    }

    fn own<'a>(&self, keys: &'a [Key]) -> Option<&'a Key> {
        let ((taken, until), now) = (&mut *self.takers.0.lock(), self.nodes.now());
        if now >= *until {
            *taken = HashSet::new();
            for lease in self.live() {
                let Some(taker) = lease.taker() else { continue };
                taken.extend(lease.parts.iter().map(|part| (taker, part.token.key.clone())));
            }
            *until = now + FRESH;
        }
        // Taking it out keeps many futures of one task from flooding the log.
        let taker = Taker::current();
        keys.iter().find(|&key| taken.remove(&(taker, key.clone())))
    }
}
