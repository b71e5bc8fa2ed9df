//! A waiter's place in the queue of one key, and the wake-ups that nodes send for it. A lease
//! takes over the ticket that it waited with, since nodes that did not grant it may still have that.

mod pulse;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::commands::Leave;
use super::held::Leases;
use super::request::Request;
use crate::keys::Form;
use crate::membership::{Nodes, View};
use crate::quorum::NodeSet;
use crate::round::{Lane, Token};

/// A waiter's place in the queue of one key.
pub(crate) struct Ticket {
    /// Its key and its text. It travels as a token does, so every node that may have it is told
    /// when the wait is over.
    pub token: Arc<Token>,
    /// Microseconds on the nodes' clocks. Every node orders tickets by this.
    pub arrival: u64,
    serial: u64,
    standing: Mutex<Standing>,
    wake: Arc<Notify>,
}

/// What the nodes last said of a ticket.
#[derive(Clone, Copy, Default)]
struct Standing {
    reserved: NodeSet,
    /// The nodes that took it in exchange for the latest attempt's token.
    exchanged: NodeSet,
    ahead: u32,
    closed: bool,
}

impl Ticket {
    /// How many tasks wait in the place of the ticket with this `id`. Release 0.1 does not say.
    pub fn tasks_in(id: &str) -> Option<usize> {
        id.split_once('?')?.0.rsplit_once('.')?.1.parse().ok()
    }

    /// The nodes that last said they keep the key for this ticket.
    pub fn reserved(&self) -> NodeSet {
        self.standing.lock().reserved
    }

    /// Whether a majority did.
    pub fn is_reserved(&self, view: &View) -> bool {
        (self.reserved() & view.voters()).len() >= view.majority()
    }

    /// Whether its wait goes on.
    pub fn is_open(&self) -> bool {
        !self.standing.lock().closed
    }

    /// How many tickets were ahead of it when a node last said so.
    pub fn ahead(&self) -> u32 {
        self.standing.lock().ahead
    }

    /// Records that `node` keeps the key for it.
    pub fn set_reserved(&self, node: usize) {
        let mut standing = self.standing.lock();
        standing.reserved = standing.reserved | NodeSet::only(node);
        drop(standing);
        self.wake.notify_one();
    }

    /// Records that `node` has it in the queue, behind `ahead` others.
    pub fn set_queued(&self, node: usize, ahead: u32) {
        let mut standing = self.standing.lock();
        (standing.reserved, standing.ahead) = (standing.reserved - NodeSet::only(node), ahead);
    }

    /// Forgets the reservations, which an attempt is about to use up.
    pub fn spend(&self) {
        let mut standing = self.standing.lock();
        (standing.reserved, standing.exchanged) = Default::default();
    }

    pub(super) fn exchanged(&self) -> NodeSet {
        self.standing.lock().exchanged
    }

    pub(super) fn set_exchanged(&self, node: usize) {
        let mut standing = self.standing.lock();
        standing.exchanged = standing.exchanged | NodeSet::only(node);
    }
}

/// The tickets of one client that are waiting for a wake-up.
pub(crate) struct Tickets {
    /// For the rounds of waiting, so that no number of waits holds up an attempt.
    pub lane: Lane,
    open: Mutex<Open>,
    /// Notified of a ticket that is the only one.
    first: Notify,
}

#[derive(Default)]
struct Open {
    by_serial: BTreeMap<u64, Arc<Ticket>>,
    issued: u64,
    /// The serial of the wait that ended last, for which slow nodes may still send wake-ups.
    last_closed: u64,
}

impl Default for Tickets {
    fn default() -> Self {
        Self { lane: Lane::narrow(), open: Mutex::default(), first: Notify::new() }
    }
}

impl Tickets {
    /// Makes a ticket for one key of `request`, in whose place `tasks` tasks wait. It notifies
    /// `wake` of each reservation, until [`Self::forget`].
    pub fn issue(
        &self,
        nodes: &Nodes,
        (request, position): (&Request, usize),
        arrival: u64,
        tasks: usize,
        wake: Arc<Notify>,
    ) -> Arc<Ticket> {
        let (view, mut open) = (nodes.view(), self.open.lock());
        open.issued += 1;
        let serial = open.issued;
        let id = format!("{serial}.{arrival}.{tasks}?{}", client_id(nodes));
        let holder = nodes.names.holder_with(request.label.as_deref());
        let text = nodes.names.text(request.mode, Form::Ticket, &id, &holder);
        let token = view.new_token(request.keys[position].clone(), text);
        // A node that says no has queued it all the same.
        token.grant();
        let standing = Mutex::default();
        let ticket = Arc::new(Ticket { token, arrival, serial, standing, wake });
        open.by_serial.insert(serial, ticket.clone());
        if open.by_serial.len() == 1 {
            self.first.notify_one();
        }
        ticket
    }

    /// Ends the wait of `ticket`. From then on no node is sent it to queue.
    pub fn forget(&self, ticket: &Ticket) {
        ticket.token.end();
        ticket.standing.lock().closed = true;
        let mut open = self.open.lock();
        open.by_serial.remove(&ticket.serial);
        open.last_closed = ticket.serial;
    }

    pub fn count(&self) -> usize {
        self.open.lock().by_serial.len()
    }
}

impl Leases {
    /// Delivers a message that `node` published: a ticket whose turn has come, the byte 255 and its
    /// resource. An empty one only tests the connection.
    pub(super) fn wake(&self, node: usize, message: &[u8]) {
        let mut parts = message.split(|&byte| byte == 0xff).map(String::from_utf8_lossy);
        let (Some(text), Some(resource)) = (parts.next(), parts.next()) else {
            // The scripts of release 0.1 name only the client, so it may be any of its tickets.
            let open = self.tickets.open.lock();
            let tickets = open.by_serial.values().filter(|_| !message.is_empty());
            return tickets.for_each(|ticket| ticket.set_reserved(node));
        };
        let names = &self.nodes.names;
        let serial = names.parse(&text).and_then(|entry| entry.id.split_once('.')?.0.parse().ok());
        let Some(serial) = serial else { return };
        let ticket = self.tickets.open.lock().by_serial.get(&serial).cloned();
        if let Some(ticket) = ticket {
            ticket.set_reserved(node);
        } else if serial != self.tickets.open.lock().last_closed {
            // A node that was restored from a snapshot can have tickets whose wait is long over.
            let token = Token::new([&names.prefix, &*resource].concat().into(), text.into(), None);
            token.end();
            self.nodes.send(&self.nodes.view(), Leave(token), NodeSet::only(node));
        }
    }
}

/// The id in all of a client's tickets. It names the sign of life, and its upper half the channel.
/// It is doubled because the scripts of release 0.1 expect 32 digits.
fn client_id(nodes: &Nodes) -> String {
    format!("{0:016x}{0:016x}", nodes.id)
}
