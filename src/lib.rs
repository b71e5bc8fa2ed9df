//! A distributed lock over Redis masters, Sentinel groups or a Cluster, which stays safe when nodes
//! restart or fail over.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! # async fn example() -> redlock::Result<()> {
//! let redlock = redlock::Redlock::new(["redis://a", "redis://b", "redis://c"])?;
//! let guard = redlock.lock("stock:42", Duration::from_secs(10)).await?;
//! // Nobody else has "stock:42" while guard.validity() is above zero.
//! guard.release().await?;
//! # Ok(()) }
//! ```
//!
//! Start at [`Redlock`]. [`Acquire`] has the modifiers that every kind of lock takes, [`Guard`] is
//! what they all give, and [`store`] makes a stalled holder's writes harmless.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `tls` | `rediss://` nodes, through rustls |
//! | `metrics` | counters, histograms and gauges, through the `metrics` crate |
//! | `cli` | the `redlock` command |
//! | `testing` | `Redlock::in_memory()`, for tests with no Redis. It builds Lua 5.1 with the C compiler |
//!
//! # The source
//!
//! Each module uses only those below it. `docs/architecture.md` follows one lock through them.
//!
//! | module | its job |
//! |---|---|
//! | `bin/redlock`, `blocking`, `testing` | the command, the API for threads, and nodes in memory |
//! | `builder`, `config`, `client`, `store`, `serialize` | the public API |
//! | `locks` | the kinds of lock |
//! | `wait`, `admin` | queueing and waking; status, list, watch, break, and work on every prefix |
//! | `lease` | acquire, renew, fence, release, detach and resume, the guard, and the client's task |
//! | `membership` | who may vote; repair, recovery and resizing |
//! | `round` | the fan-out, the retry rule, and what each node has of a token and is owed |
//! | `transport` | finding servers, connections, pipelining, pacing and bounds |
//! | `backoff`, `telemetry`, `settings`, `credentials`, `tls`, `system`, `environment`, `fork` | the client's surroundings |
//! | `quorum`, `keys`, `limits`, `error`, `holder`, `time` | arithmetic, formats and plain data |
#![forbid(unsafe_code)]

mod admin;
mod backoff;
pub mod blocking;
mod builder;
mod client;
pub mod config;
mod credentials;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod environment;
#[cfg(not(feature = "simulation"))]
mod environment;
mod error;
mod fork;
mod holder;
mod keys;
mod lease;
pub mod limits;
mod locks;
mod membership;
mod quorum;
mod round;
mod serialize;
mod settings;
pub mod store;
mod system;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
#[cfg(feature = "tls")]
mod tls;
mod transport;
mod wait;

pub use admin::{
    Access, Broken, KeyState, LeaseInfo, ListProgress, NodeView, PrefixHealth, RepairProgress,
    ResourceState, Status, Survey, Watch,
};
pub use builder::Builder;
pub use client::Redlock;
pub use config::Config;
pub use credentials::Credentials;
pub use error::{Error, Loss, NodeProblem, Problem, Result};
pub use holder::{Awaited, ClientId, Holder};
pub use keys::Mode;
pub use lease::{Guard, Handle};
pub use locks::{Acquire, Owner, Permit, Semaphore};
pub use membership::{Health, NodeHealth, NodeState};
/// The version of the `redis` crate that [`store`] and [`Error::Store`] use.
pub use redis;
#[cfg(feature = "tls")]
pub use tls::Tls;
/// The version of rustls that [`Tls::config`] takes.
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;

/// Has the tests compile the examples in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/migrating.md")]
    struct Migrating;
    #[doc = include_str!("../docs/operations.md")]
    struct Operations;
}
