//! Looks for another server behind a node that has fallen silent.
//!
//! A machine can vanish without closing its connections, and its name can then lead to an empty
//! server. A holder or a witness has only the pause of a recovery to get there. One that sat out a long
//! node timeout on the dead connection would be too late, and the lock could go to another.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::FRESH;
use super::recheck::has_run;
use crate::error::Problem;
use crate::settings::NODE_TIMEOUT;
use crate::transport::handshake::log_in;
use crate::transport::link::{BEAT, Endpoint};

impl Endpoint {
    /// Runs beside a wait for the node. From `after` on it makes new connections, and if one reaches
    /// another server than the last, it has the node connected anew.
    pub async fn seek_successor(&self, after: Duration) -> Infallible {
        sleep(after).await;
        // A connection that leads nowhere must not hold up the next.
        while timeout(FRESH, self.has_successor()).await != Ok(Ok(true)) {
            sleep(BEAT).await;
        }
        *self.run.lock() = None;
        self.shun(Problem::Moved);
        std::future::pending().await
    }

    /// Whether a silent server may be waited for so long that a successor must be sought meanwhile.
    pub(in crate::transport) fn is_patient(&self) -> bool {
        self.transport.settings.node_timeout > NODE_TIMEOUT
    }

    async fn has_successor(&self) -> Result<bool, Problem> {
        let Some(run) = self.run.lock().clone() else { return Ok(false) };
        let address = self.locate().await?;
        let (mut connection, _) = log_in(&self.transport, &self.target, &address, None).await?;
        Ok(!has_run(&mut connection, &run).await?)
    }
}
