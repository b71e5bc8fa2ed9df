//! Locks with no Redis, for the tests of a program that uses them.
//!
//! [`Redlock::in_memory`](crate::Redlock::in_memory) gives the real client. Its three nodes are in this
//! process, and run the library's real scripts. [`Nodes`] lets a test cause each outcome:
//!
//! ```
//! use std::time::Duration;
//! use redlock::{Error, Redlock, testing::Nodes};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> redlock::Result<()> {
//! let (redlock, ttl) = (Redlock::in_memory(), Duration::from_secs(10));
//! let nodes = Nodes::of(&redlock)?;
//!
//! let rival = nodes.hold("cart:7").await?;
//! assert!(matches!(redlock.try_lock("cart:7", ttl).await, Err(Error::Held { .. })));
//! rival.release().await?;
//!
//! let guard = redlock.lock("cart:7", ttl).await?;
//! nodes.lose("cart:7").await;
//! assert!(matches!(guard.release().await, Err(Error::Lost { .. })));
//!
//! nodes.remove_quorum();
//! assert!(matches!(redlock.try_lock("cart:7", ttl).await, Err(Error::NoQuorum { .. })));
//! # Ok(()) }
//! ```
//!
//! # Time
//!
//! Nodes that are made inside a Tokio runtime keep its clock, and their clients run on it and end with
//! it. Under `#[tokio::test(start_paused = true)]` a wait costs only the work that clients do meanwhile.
//! Leases are renewed during a `sleep`, so one of hours takes many seconds. To them `tokio::time::advance`
//! is a stall, as is blocking the runtime's only thread.
//!
//! Nodes that are made outside a runtime, and those of [`blocking`], keep real time, and each of their
//! clients has its own thread.

pub mod blocking;
mod clock;
mod network;
#[doc(hidden)]
pub mod node;
mod nodes;
mod world;

pub use nodes::Nodes;
