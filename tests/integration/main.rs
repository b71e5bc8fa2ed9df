//! The library's promises, each checked through the public API on real servers.

mod crowd;
mod support;

mod cluster;
mod config;
mod connecting;
mod credentials;
mod eviction;
mod exiting;
mod failover;
mod faults;
mod fencing;
mod footprint;
#[cfg(unix)]
mod fork;
mod format;
mod founding;
mod handles;
mod handover;
mod interop;
mod leases;
mod leftovers;
mod limits;
mod lists;
mod load;
mod locking;
mod readers;
mod recovery;
mod reentrant;
mod repair;
mod replicas;
mod reset;
mod resizing;
mod rubbish;
mod runtimes;
mod semaphores;
mod several;
mod store;
mod voters;
mod waiting;

mod access;
mod blocking;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod command;
mod inspect;
mod telemetry;
#[cfg(feature = "testing")]
mod testing;
#[cfg(feature = "tls")]
mod tls;
