//! Looks for another server behind a node that has fallen silent.
//!
//! A machine can vanish without closing its connections, and its name can then lead to an empty
//! server. A holder or a witness has only the pause of a recovery to get there. One that sat out a
//! timeout on the dead connection could be too late, and the lock could go to another.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::recheck::has_run;
use crate::error::Problem;
use crate::settings::NODE_TIMEOUT;
use crate::transport::handshake::log_in;
use crate::transport::hedge::hedged;
use crate::transport::link::{BEAT, Endpoint};

impl Endpoint {
    /// Says whether the client is a witness on this node.
    pub fn set_witness(&self, is_witness: bool) {
        self.is_witness.store(is_witness, Ordering::Relaxed);
    }

    /// How often to look for a successor while the node is silent, if its timeouts are not enough.
    /// They are for a client with the default ones that is in use, since that asks often.
    pub(in crate::transport) fn search_period(&self) -> Option<Duration> {
        let transport = &self.transport;
        if !transport.is_alert(transport.settings.now()) {
            return self.is_witness.load(Ordering::Relaxed).then_some(BEAT);
        }
        (transport.settings.node_timeout > NODE_TIMEOUT).then_some(NODE_TIMEOUT)
    }

    /// Runs beside a wait for the node. It makes a new connection every `period`, and if one reaches
    /// another server than the last, it has the node connected anew.
    pub(in crate::transport) async fn seek_successor(&self, period: Duration) -> Infallible {
        let _ = hedged(pending(), period, || self.reach_successor()).await;
        *self.run.lock() = None;
        self.shun(Problem::Moved);
        pending().await
    }

    async fn reach_successor(&self) -> Result<(), Problem> {
        let run = self.run.lock().clone().ok_or(Problem::Connecting)?;
        let address = self.locate().await?;
        let (mut connection, _) = log_in(&self.transport, &self.target, &address, None).await?;
        if has_run(&mut connection, &run).await? { Err(Problem::Timeout) } else { Ok(()) }
    }
}
