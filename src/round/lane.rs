//! Back-pressure on rounds.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Bounds the rounds of one kind that have no verdict yet, in count and in bytes. Callers enter in
/// order of arrival, one key at a time, so a request for many keys takes turns with small ones.
pub(crate) struct Lane(Arc<Semaphore>);

/// Room for one round. The round gives it back at its verdict.
pub(crate) struct Pass(
    #[expect(dead_code, reason = "it is only dropped")] Option<OwnedSemaphorePermit>,
);

impl Default for Lane {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(Self::BYTES)))
    }
}

impl Lane {
    pub const BYTES: usize = 4 << 20;
    const ROUNDS: usize = 2048;

    /// A lane whose rounds all fit in one batch, so that they never hold up the next.
    pub fn narrow() -> Self {
        Self(Arc::new(Semaphore::new(Self::BYTES / 8)))
    }

    /// How much of a lane a round on `key` takes.
    pub fn weight(key: &str) -> usize {
        (Self::BYTES / Self::ROUNDS).max(key.len() + 1024).min(Self::BYTES / 8)
    }

    /// Waits for room for a round on `key`.
    pub async fn enter(&self, key: &str) -> Pass {
        let weight = Self::weight(key) as u32;
        Pass(match self.0.clone().try_acquire_many_owned(weight) {
            Ok(permit) => Some(permit),
            Err(_) => self.0.clone().acquire_many_owned(weight).await.ok(),
        })
    }
}
