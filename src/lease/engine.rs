//! What clients and guards share, and the one background task that serves them.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::Notify;

use super::upkeep::Schedule;
use crate::cluster::Cluster;
use crate::error::{Error, Result};

/// The nodes, and the schedule of the leases held on them.
pub(crate) struct Core {
    pub cluster: Cluster,
    pub(super) schedule: Schedule,
    running: AtomicBool,
    closed: Notify,
}

/// Owns the background task. When the last client and guard are gone, so is this; the task then
/// sends what is still queued, and ends.
pub(crate) struct Engine(Arc<Core>);

impl Engine {
    pub fn new(cluster: Cluster) -> Self {
        let (running, closed) = (AtomicBool::new(false), Notify::new());
        Self(Arc::new(Core { cluster, schedule: Schedule::default(), running, closed }))
    }

    /// Starts the task on the present runtime if it is not running: the client may have been made
    /// outside any runtime, or have outlived one.
    pub fn start(&self) -> Result<()> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::NoRuntime);
        }
        if !self.running.load(Ordering::Acquire) && !self.running.swap(true, Ordering::AcqRel) {
            self.cluster.shared.settings.env.spawn(task(self.0.clone()));
        }
        Ok(())
    }
}

impl Deref for Engine {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.0
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.closed.notify_one();
    }
}

/// All jobs share one task, so that a round wakes one thread and not one for each node.
fn task(core: Arc<Core>) -> BoxFuture<'static, ()> {
    let jobs: FuturesUnordered<_> =
        core.cluster.nodes.iter().map(|node| node.run().boxed()).collect();
    let job = |work: for<'a> fn(&'a Core) -> BoxFuture<'a, ()>| {
        let core = core.clone();
        jobs.push(async move { work(&core).await }.boxed());
    };
    if !core.cluster.shared.settings.read_only {
        job(|core| core.cluster.supervise().boxed());
    }
    #[cfg(feature = "metrics")]
    job(|core| core.cluster.report_health().boxed());
    job(|core| core.keep_leases().boxed());
    job(|core| core.recheck_after_loss().boxed());
    job(|core| core.closed.notified().then(|()| core.cluster.drain()).boxed());
    // The jobs go first, or their clean-up could stop the nodes of a task started in the meantime.
    let mut jobs = scopeguard::guard(jobs, move |jobs| {
        drop(jobs);
        core.running.store(false, Ordering::Release);
    });
    async move {
        jobs.next().await;
    }
    .boxed()
}
