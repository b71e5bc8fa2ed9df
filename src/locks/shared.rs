//! What the clones of one client share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::error::Result;
use crate::fork::PerProcess;
use crate::lease::{Engine, Guard, Request};
use crate::membership::Nodes;
use crate::settings::Settings;
use crate::transport::Target;
use crate::wait::{Lines, obtain};

/// A client's settings, from which each process that uses it makes a [`Client`] of its own.
pub(crate) struct Shared {
    pub settings: Arc<Settings>,
    pub targets: Vec<Target>,
    client: PerProcess<Arc<Client>>,
}

impl Shared {
    pub fn new(settings: Settings, targets: Vec<Target>) -> Self {
        Self { settings: Arc::new(settings), targets, client: PerProcess::default() }
    }

    pub(super) fn client(&self) -> &Arc<Client> {
        self.client.get_or_init(|| {
            let engine = Engine::new(Nodes::new(self.settings.clone(), self.targets.clone()));
            let (lines, pending) = Default::default();
            Arc::new(Client { engine: Arc::new(engine), lines, pending })
        })
    }

    /// This process's engine.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.client().engine
    }
}

/// A client in one process.
pub(super) struct Client {
    pub engine: Arc<Engine>,
    pub lines: Lines,
    /// How many acquisitions are under way.
    pub pending: AtomicUsize,
}

impl Client {
    /// Gets the keys of `request`, and makes them a lease.
    pub async fn lock(&self, request: &Request) -> Result<Guard> {
        loop {
            let (won, place) = obtain(&self.engine, &self.lines, request).await?;
            if let Some(guard) = Guard::new(self.engine.clone(), won, &request.terms) {
                guard.lease().note_taker();
                if let Some(place) = place {
                    place.leave_with(request, guard.lease());
                }
                return Ok(guard);
            }
        }
    }
}
