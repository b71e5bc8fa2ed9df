//! What every client does, in real processes and in the simulation alike: take every kind of lock
//! in every way, and record what its guards claim.
//!
//! Its choices come from its seed and it waits only on tokio's timers, so a simulated run replays.

mod holding;
mod plan;
mod shelf;
mod worker;

use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use shelf::Shelf;
pub use worker::Worker;

use crate::history::{Event, What};

/// The resources that are locked and read. Each has a counter of the same name in the store.
pub const RESOURCES: [&str; 3] = ["alpha", "beta", "gamma"];
/// The semaphore.
pub const POOL: &str = "pool";
/// The semaphore's size.
pub const PERMITS: usize = 2;

/// Whether `key` stays on a node when no lock is in use. A used handle's receipt does for a minute.
pub fn is_permanent(key: &str) -> bool {
    let names = ["mark", "annex", "fence", "register", "roll", "lingering", "waiting"];
    key.strip_prefix("__redlock:").is_some_and(|name| {
        names.contains(&name) || name.starts_with("witness:") || name.starts_with("used:")
    })
}

/// A client's surroundings.
pub trait World {
    /// True time since the run began, the same for every client.
    fn now(&self) -> Duration;

    /// The true time that passes while this client's clock advances by `span`, rounded down.
    fn true_span(&self, span: Duration) -> Duration {
        span
    }

    /// Adds to the history, in a way that outlasts this client being killed straight afterwards.
    fn record(&self, event: Event);

    /// Where detached locks are left, for this client or for all.
    fn shelf(&self) -> &Shelf;

    /// Whether to stop asking for locks.
    fn stopping(&self) -> bool;

    /// `redlock::store::fenced_get` on a counter, which starts at 0.
    fn fenced_get(&self, key: &str, token: u64) -> impl Future<Output = Stored<u64>> + Send;

    /// `redlock::store::fenced_set` on a counter.
    fn fenced_set(
        &self,
        key: &str,
        value: u64,
        token: u64,
    ) -> impl Future<Output = Stored<()>> + Send;
}

/// The store's answer.
pub type Stored<T> = Result<T, StoreError>;

/// Why the store did not acknowledge.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreError {
    /// It has seen a higher token.
    Stale,
    /// No answer came, so the write may or may not have happened.
    Unknown,
}

/// The shape of the load.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mix {
    /// How many of [`RESOURCES`] are in use.
    pub resources: usize,
    /// The share of requests that are plain, waiting locks with the short TTL, whatever else is drawn.
    pub alike: f64,
    /// The TTL of most leases, and of all that are held past their first expiry.
    pub short_ttl: Duration,
    /// The TTL of the others, and the longest that any key should last once its client stops.
    pub long_ttl: Duration,
    /// The longest usual hold.
    pub hold: Duration,
    /// The longest pause between two requests.
    pub think: Duration,
    /// The share of holds that go on for up to two short TTLs, to be renewed or to expire.
    pub lingering: f64,
    /// What the tasks do far more often than usual.
    pub habit: Option<Habit>,
}

/// Something that tasks can do most of the time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Habit {
    /// They try the latest handle, though it has been used.
    RetryHandles,
    /// They read.
    Read,
}

/// The name by which `team` knows a resource.
pub(crate) fn in_team(name: &str, team: usize) -> String {
    format!("{name}-{team}")
}

/// Records that `what` happens now.
pub(crate) fn note(world: &impl World, what: What) {
    let at = world.now();
    world.record(Event { at, what });
}
