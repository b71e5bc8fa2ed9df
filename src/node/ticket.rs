//! A waiter's place in the queue of one key, and the wake-ups that nodes send for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;
use crate::quorum::NodeSet;
use crate::token::{Form, Key, Mode};

/// A waiter's place in the queue of one key.
pub(crate) struct Ticket {
    pub key: Key,
    pub(super) text: Box<str>,
    /// Microseconds on the nodes' clocks. Every node orders tickets by this.
    pub(super) arrival: u64,
    id: u128,
    reserved: AtomicU64,
    wake: Arc<Notify>,
}

impl Ticket {
    /// How long a ticket lasts unless it is refreshed: the most that a dead waiter delays others.
    pub const LIFE: Duration = Duration::from_millis(900);

    /// Makes a ticket that notifies `wake` of each reservation, until [`Tickets::forget`].
    pub fn issue(
        shared: &Shared,
        key: Key,
        mode: Mode,
        arrival: u64,
        wake: Arc<Notify>,
    ) -> Arc<Self> {
        // The upper half of the id tells a node on which channel to publish.
        let id = u128::from(shared.id) << 64 | shared.settings.env.random() >> 64;
        let text = shared.names.entry(mode, Form::Ticket, id);
        let ticket = Arc::new(Self { key, text, arrival, id, reserved: AtomicU64::new(0), wake });
        shared.tickets.0.lock().insert(id, ticket.clone());
        ticket
    }

    /// The nodes that last said they keep the key for this ticket.
    pub fn reserved(&self) -> NodeSet {
        NodeSet(self.reserved.load(Ordering::Acquire))
    }

    pub(super) fn set_reserved(&self, node: usize, reserved: bool) {
        if reserved {
            self.reserved.fetch_or(NodeSet::only(node).0, Ordering::AcqRel);
            self.wake.notify_one();
        } else {
            self.reserved.fetch_and(!NodeSet::only(node).0, Ordering::AcqRel);
        }
    }

    /// Forgets the reservations, which an attempt is about to use up.
    pub fn spend(&self) {
        self.reserved.store(0, Ordering::Release);
    }
}

/// The tickets of one client that are waiting for a wake-up.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<u128, Arc<Ticket>>>);

impl Tickets {
    pub fn forget(&self, ticket: &Ticket) {
        self.0.lock().remove(&ticket.id);
    }

    /// Delivers a message that `node` published.
    pub(super) fn wake(&self, node: usize, message: &[u8]) {
        let id = uuid::Uuid::try_parse_ascii(message).unwrap_or_default().as_u128();
        if let Some(ticket) = self.0.lock().get(&id) {
            ticket.set_reserved(node, true);
        }
    }
}
