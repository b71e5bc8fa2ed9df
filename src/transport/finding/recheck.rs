//! Confirms a primary that no majority watches: one behind a plain address, or a Cluster's only one.
//!
//! A failover takes a replica from the old primary, which then shows it as gone or as silent. From
//! then on, a new connection to an address in the URL must lead to the same server.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::ConnectionAddr;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::reports::Named;
use super::{FRESH, cluster};
use crate::error::Problem;
use crate::time::Moment;
use crate::transport::connection::Connection;
use crate::transport::decode::convert;
use crate::transport::facts::Server;
use crate::transport::handshake::log_in;
use crate::transport::link::Endpoint;

/// The least time between two such connections.
const REST: Duration = Duration::from_millis(100);

/// The replicas that one run of a server has had. It outlasts a connection: a primary drops a silent
/// replica after a while, and then looks whole to a client that connects anew.
#[derive(Default)]
pub(in crate::transport) struct Replicas {
    run: Option<String>,
    /// Zero while it has shown no sign of replicating.
    expected: u32,
}

impl Replicas {
    /// Takes in what `server` shows, and says whether it lacks a replica that it has had.
    fn lacks_one(&mut self, server: &Server) -> bool {
        if self.run != server.facts.run {
            *self = Self { run: server.facts.run.clone(), ..Self::default() };
        }
        self.expected = self.expected.max(server.replicas).max(server.replicates.into());
        server.replicas.saturating_sub(server.silent_replicas) < self.expected
    }
}

struct State {
    /// When the last connection that reached the server was begun.
    reached: Moment,
    /// Why the last new connection confirmed nothing.
    problem: Option<Problem>,
}

pub(super) struct Recheck<'a> {
    endpoint: &'a Endpoint,
    address: ConnectionAddr,
    run: Option<String>,
    state: Mutex<State>,
    wanted: Notify,
}

impl<'a> Recheck<'a> {
    /// For `server`, at `address`, which the URL last `reached` at that moment.
    pub fn new(
        endpoint: &'a Endpoint,
        address: ConnectionAddr,
        server: &Server,
        reached: Moment,
    ) -> Self {
        let state = Mutex::new(State { reached, problem: None });
        Self { endpoint, address, run: server.facts.run.clone(), state, wanted: Notify::new() }
    }

    /// Whether the server may be used now. It has a new connection made when that is due.
    pub fn holds(&self, server: &Server) -> bool {
        if !self.endpoint.replicas.lock().lacks_one(server) {
            return true;
        }
        let transport = &self.endpoint.transport;
        let (now, state) = (transport.settings.now(), self.state.lock());
        let holds = now < state.reached + FRESH;
        if !holds || now >= state.reached + FRESH / 2 && transport.is_alert(now) {
            self.wanted.notify_waiters();
        }
        holds
    }

    pub fn problem(&self) -> Option<Problem> {
        self.state.lock().problem.clone()
    }

    /// Makes new connections as they are wanted, and resolves once one leads to another server.
    pub async fn refuted(&self) {
        let settings = &self.endpoint.transport.settings;
        loop {
            self.wanted.notified().await;
            // The answer may be read long after it was true, if the process stalls.
            let began = settings.now();
            match self.first_answer().await {
                Ok(false) => return,
                Ok(true) => {
                    let slow = "it lacks a replica, and a new connection takes over a second";
                    let is_slow = settings.now() >= began + FRESH;
                    let state = &mut *self.state.lock();
                    state.reached = began;
                    state.problem = is_slow.then(|| Problem::Unconfirmed(slow.into()));
                }
                Err(problem) => self.state.lock().problem = Some(problem),
            }
            sleep(REST).await;
        }
    }

    async fn first_answer(&self) -> Result<bool, Problem> {
        let listed = self.endpoint.target.listed().iter();
        let mut answers: FuturesUnordered<_> = listed.map(|at| self.leads_here(at)).collect();
        let mut failure = Problem::Timeout;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(answer) => return Ok(answer),
                Err(problem) => failure = problem,
            }
        }
        Err(failure)
    }

    /// Whether a new connection to `listed` reaches the same server, or one that redirects to it.
    async fn leads_here(&self, listed: &ConnectionAddr) -> Result<bool, Problem> {
        let Endpoint { transport, target, .. } = self.endpoint;
        let Some(run) = &self.run else { return Ok(true) };
        let (mut connection, _) = log_in(transport, target, listed, None).await?;
        let answer = async {
            if target.slot().is_none() {
                return has_run(&mut connection, run).await;
            }
            let named = cluster::ask(&mut connection, listed, &transport.setup.absent).await?;
            match named.into_iter().next() {
                Some(Named::Server(server)) => Ok(server == self.address),
                Some(Named::Nobody(problem)) => Err(problem),
                _ => has_run(&mut connection, run).await,
            }
        };
        timeout(transport.settings.node_timeout, answer).await.map_err(|_| Problem::Timeout)?
    }
}

pub(super) async fn has_run(connection: &mut Connection, run: &str) -> Result<bool, Problem> {
    let [info] = connection.query([("INFO", &["server"])]).await?;
    Ok(String::from_utf8_lossy(&convert::<Vec<u8>>(info)?).contains(run))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_is_gone_or_silent_is_missed_until_it_is_back_or_the_server_restarts() {
        let mut replicas = Replicas::default();
        for (run, connected, silent, lacks_one) in [
            ("a", 0, 0, false),
            ("a", 2, 0, false),
            ("a", 2, 1, true),
            ("a", 0, 0, true),
            ("a", 1, 0, true),
            ("a", 2, 0, false),
            ("b", 1, 0, false),
        ] {
            let mut server = Server::default();
            server.facts.run = Some(run.into());
            (server.replicas, server.silent_replicas) = (connected, silent);
            assert_eq!(replicas.lacks_one(&server), lacks_one, "{run} {connected} {silent}");
        }
    }
}
