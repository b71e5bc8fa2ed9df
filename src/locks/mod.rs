//! The kinds of lock, and the request that they all start from.

mod acquire;
mod owner;
mod semaphore;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub use acquire::Acquire;
pub use owner::Owner;
pub use semaphore::{Permit, Semaphore};

use crate::lease::Engine;
use crate::wait::Lines;

/// What the clones of one client share.
pub(crate) struct Client {
    pub engine: Arc<Engine>,
    lines: Lines,
    /// How many acquisitions are under way.
    pending: AtomicUsize,
}

impl Client {
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::new(engine),
            lines: Lines::default(),
            pending: AtomicUsize::new(0),
        })
    }
}
