//! Moves ordered commands, replies and pushes between a client and each node. It has never heard
//! of locks: what it sends comes from a [`Traffic`], a batch at a time.
//!
//! [`keep_connected`] finds a node's server, greets it, and runs a session until the connection
//! fails. The session publishes what it knows of the node as a [`Link`]: the server's [`Facts`],
//! the bytes of two watched keys (the mark and its annex), and a *stamp* that changes whenever any
//! of those do, or the connection does. Every batch is answered together with the stamp that held
//! after it ran, so the modules above can tell whether the node was still the one that they knew.

mod connection;
mod decode;
mod dial;
mod encode;
mod eviction;
mod facts;
mod finding;
mod freshness;
mod handshake;
mod heartbeat;
mod hedge;
mod landing;
mod link;
mod login;
mod pacing;
mod reconnect;
mod script;
mod session;
mod target;
mod traffic;
mod url;

pub(crate) use decode::{convert, unexpected};
pub(crate) use encode::{Args, Encoder, Verb};
pub(crate) use eviction::{Counters, Evictions};
pub(crate) use facts::Facts;
pub(crate) use finding::Directory;
pub(crate) use landing::is_script_missing;
pub(crate) use link::{BEAT, Endpoint, Link, Setup, Sighting, Transport};
pub(crate) use reconnect::keep_connected;
pub(crate) use script::{Script, script};
pub(crate) use target::Target;
pub(crate) use traffic::{BATCH_BYTES, BATCH_COMMANDS, Backlog, Shape, Traffic};
pub(crate) use url::targets;
