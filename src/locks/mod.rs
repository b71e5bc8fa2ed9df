//! The kinds of lock, and the request that they all start from.

mod acquire;
mod owner;
mod resume;
mod semaphore;
mod shared;

pub use acquire::Acquire;
pub(crate) use acquire::release_after_work;
pub use owner::Owner;
pub use semaphore::{Permit, Semaphore};
pub(crate) use shared::Shared;
