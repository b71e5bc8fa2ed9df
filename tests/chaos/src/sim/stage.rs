//! What all the parts of one run share.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::clock::{Epoch, Millis};
use super::network::Network;
use super::premise::Premise;
use super::scenario::{Dice, Scenario};
use crate::history::{Event, What};
use crate::workload::{Shelf, StoreError, Stored};

pub(super) struct Stage {
    pub scenario: Scenario,
    pub epoch: Epoch,
    pub network: Arc<Mutex<Network>>,
    pub events: Mutex<Vec<Event>>,
    /// The labels that an operator has had forgotten, and when.
    pub forgotten: Mutex<Vec<(String, Millis)>>,
    pub shelf: Shelf,
    counters: Mutex<BTreeMap<String, Counter>>,
    stopping: AtomicBool,
}

/// A value in the store that the locks protect, and the highest token that has touched it.
#[derive(Default)]
struct Counter {
    value: u64,
    token: u64,
}

impl Stage {
    pub fn new(scenario: Scenario, dice: Dice) -> Self {
        let epoch = Epoch::begin();
        let clients = scenario.client_clocks.len();
        let network = Network::new(&scenario.node_clocks, clients, scenario.latency, epoch, dice);
        Self {
            shelf: Shelf::new(scenario.premise == Premise::Kept),
            scenario,
            epoch,
            network: Arc::new(Mutex::new(network)),
            events: Mutex::default(),
            forgotten: Mutex::default(),
            counters: Mutex::default(),
            stopping: AtomicBool::new(false),
        }
    }

    pub fn record(&self, event: Event) {
        self.events.lock().push(event);
    }

    pub fn note(&self, what: What) {
        self.record(Event { at: self.epoch.elapsed(), what });
    }

    /// Whether each of `clients` has been granted a lock at `since` or later.
    pub fn served_all_since(&self, clients: &[usize], since: Duration) -> bool {
        let events = self.events.lock();
        let recent = events.iter().rev().take_while(|event| event.at >= since);
        clients.iter().all(|&client| {
            let to_client =
                |what: &What| matches!(what, What::Granted { hold, .. } if hold.client == client);
            recent.clone().any(|event| to_client(&event.what))
        })
    }

    pub fn has_granted(&self) -> bool {
        self.last_granted().is_some()
    }

    pub fn has_granted_since(&self, since: Millis) -> bool {
        let (events, since) = (self.events.lock(), Duration::from_millis(since));
        let mut recent = events.iter().rev().take_while(|event| event.at >= since);
        recent.any(|event| matches!(event.what, What::Granted { .. }))
    }

    /// The client that was last granted a lock.
    pub fn last_granted(&self) -> Option<usize> {
        self.events.lock().iter().rev().find_map(|event| match event.what {
            What::Granted { hold, .. } => Some(hold.client),
            _ => None,
        })
    }

    pub fn stop_workers(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Reads a counter, after writing `new` if given, unless it has seen a higher token.
    pub fn fenced(&self, key: &str, token: u64, new: Option<u64>) -> Stored<u64> {
        let mut counters = self.counters.lock();
        let counter = counters.entry(key.into()).or_default();
        if token < counter.token {
            return Err(StoreError::Stale);
        }
        *counter = Counter { value: new.unwrap_or(counter.value), token };
        Ok(counter.value)
    }

    pub fn note_counters(&self) {
        for (resource, counter) in self.counters.lock().iter() {
            self.note(What::Counter { resource: resource.clone(), value: counter.value });
        }
    }
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
