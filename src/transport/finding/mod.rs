//! Finds a node's present server, and keeps an old one from counting.
//!
//! A primary does not know that it has been replaced, and may take writes for many seconds more. So
//! the client asks those who decide: a group's Sentinels, or a Cluster's primaries. A [`Directory`]
//! keeps their answers. The client connects to the server that a majority of them names, and its
//! [`Confirmation`] lets commands out and replies in only while a majority has named that server in
//! answer to questions sent within [`FRESH`].
//!
//! The new primary is first written to after a majority has named it. One of that majority is in
//! any majority that named the old one, and was asked before it changed its mind. The old primary
//! therefore stops counting, for every client, within `FRESH` of the first mark on the new one. The
//! new one has forgotten, and if that leaves no majority of nodes it stays out for twice as long.

mod cluster;
mod confirmation;
mod directory;
mod recheck;
mod reports;
mod sentinel;
mod successor;

use std::time::Duration;

use redis::ConnectionAddr;

pub(super) use cluster::{SLOTS, Slot};
pub(super) use confirmation::Confirmation;
pub(crate) use directory::Directory;
pub(super) use recheck::Replicas;
pub(super) use sentinel::{Group, group_name};

/// For how long an answer confirms a server, from the sending of the question.
const FRESH: Duration = Duration::from_secs(1);
const _: () = assert!(2 * FRESH.as_millis() <= crate::settings::PAUSE.as_millis());

/// An address as a URL has it.
pub(super) fn authority(address: &ConnectionAddr) -> String {
    match address {
        ConnectionAddr::Tcp(host, port) if host.contains(':') => format!("[{host}]:{port}"),
        _ => address.to_string(),
    }
}
