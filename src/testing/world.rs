//! The surroundings that all clients of one set of in-memory nodes share.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use redis::ConnectionAddr;
use tokio::runtime::Handle;

use super::clock::Clock;
use super::network::Server;
use crate::environment::{Environment, Stream};
use crate::lease::Engine;
use crate::system::System;

/// The nodes' names. They lead only to [`World::nodes`], never to the network.
pub(super) const HOSTS: [&str; 3] = ["memory-1", "memory-2", "memory-3"];

pub(super) struct World {
    clock: Clock,
    pub nodes: [Arc<Server>; HOSTS.len()],
    pub store: Arc<Server>,
    /// Each client, for as long as it or one of its guards lives.
    engines: Mutex<Vec<Weak<Engine>>>,
}

impl World {
    pub fn new(clock: Clock) -> Self {
        Self {
            nodes: HOSTS.map(|_| Server::new(System::default().random(), clock.clone())),
            store: Server::for_data(clock.clone()),
            engines: Mutex::default(),
            clock,
        }
    }

    pub fn add(&self, engine: &Arc<Engine>) {
        let mut engines = self.engines.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(engine));
    }

    pub fn engines(&self) -> Vec<Arc<Engine>> {
        self.engines.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Environment for World {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn random(&self) -> u128 {
        System::default().random()
    }

    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        let is_at = |name: &&str| matches!(address, ConnectionAddr::Tcp(host, _) if host == name);
        let stream = match HOSTS.iter().position(is_at) {
            Some(node) => self.nodes[node].connect().map(|socket| Box::new(socket) as _),
            None => Err(io::ErrorKind::NotFound.into()),
        };
        Box::pin(std::future::ready(stream))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<Handle> {
        self.clock.spawn(task)
    }
}
