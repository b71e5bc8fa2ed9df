//! The one background task of a client, which runs on a thread of its own.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::held::Leases;
use crate::error::{Error, Result};
use crate::fork::Origin;
use crate::membership::Nodes;

/// Owns the background task. When the last client and guard are gone, so is this; the task then
/// sends what is still queued, and ends.
pub(crate) struct Engine {
    leases: Arc<Leases>,
    origin: Origin,
    /// The runtime of the task, once that has been started.
    runtime: OnceLock<Handle>,
    starting: Mutex<()>,
    closed: Arc<Notify>,
    finished: Arc<OnceLock<()>>,
}

impl Engine {
    pub fn new(nodes: Nodes) -> Self {
        let (origin, runtime, starting, closed, finished) = Default::default();
        Self { leases: Arc::new(Leases::new(nodes)), origin, runtime, starting, closed, finished }
    }

    /// Whether it is the copy of a parent process's, which has no task here and must be left alone.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Starts the task if it is not running yet, and gives its runtime.
    pub fn start(&self) -> Result<&Handle> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime);
        }
        let _starting = self.starting.lock();
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime);
        }
        let (leases, closed) = (self.leases.clone(), self.closed.clone());
        let finished = self.finished.clone();
        let task = async move {
            scopeguard::defer! { let _ = finished.set(()); }
            run(&leases, &closed).await;
        };
        let spawned = self.nodes.settings.env.spawn(task.boxed());
        let runtime = spawned.map_err(|error| Error::Thread(Arc::new(error)))?;
        if self.nodes.settings.env.is_machine() {
            super::exit::register(&self.leases, &runtime);
        }
        Ok(self.runtime.get_or_init(|| runtime))
    }

    /// Readies the engine for a call, whose timers need the caller to be in a runtime.
    pub fn enter(&self) -> Result<()> {
        self.start()?;
        Handle::try_current().map(drop).map_err(|_| Error::NoRuntime)
    }

    /// What is set when the task has ended. `None` if it never started.
    pub fn finished(&self) -> Option<Arc<OnceLock<()>>> {
        self.runtime.get().map(|_| self.finished.clone())
    }
}

impl Deref for Engine {
    type Target = Leases;

    fn deref(&self) -> &Leases {
        &self.leases
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.closed.notify_one();
        }
    }
}

/// Runs all of the client's jobs, until the only one that ends has done so.
async fn run(leases: &Leases, closed: &Notify) {
    let nodes = &leases.nodes;
    let on_message = |node, message: &[u8]| leases.wake(node, message);
    let mut jobs = FuturesUnordered::new();
    jobs.push(nodes.run(&on_message).boxed());
    if !nodes.settings.read_only {
        jobs.push(nodes.supervise().boxed());
        jobs.push(nodes.stay_enrolled().boxed());
        jobs.push(nodes.witness().boxed());
        jobs.push(leases.keep_enrolled().boxed());
        jobs.push(leases.reclaim().boxed());
        jobs.push(leases.tickets.pulse(nodes).boxed());
    }
    #[cfg(feature = "metrics")]
    jobs.push(nodes.report_health().boxed());
    jobs.push(leases.keep().boxed());
    jobs.push(leases.follow_voters().boxed());
    jobs.push(closed.notified().then(|()| leases.leave()).boxed());
    jobs.next().await;
}
