//! A client's sign of life: one key on each node, which stands for all of its tickets.

use std::time::Duration;

use redis::Value;
use tokio::time::sleep;

use super::{Ticket, Tickets, client_id};
use crate::keys::Key;
use crate::lease::read_vote;
use crate::membership::{Nodes, View};
use crate::round::{Check, Command, Kind, Queue, Recipient, Vote};
use crate::time::millis;
use crate::transport::{Args, Verb};

/// How often it is given. One that comes late costs little: a node that drops a ticket says so.
const PERIOD: Duration = Duration::from_millis(1500);
/// How long it lasts: the most that any number of silent waiters delay the others.
const LIFE: Duration = Duration::from_secs(2);

impl Ticket {
    /// The value of the sign of life, and its milliseconds. A client that listens for wake-ups is
    /// known to be gone as soon as its connection closes.
    pub fn sign_of_life(view: &View) -> (&'static str, u64) {
        (if view.notifies() { "listens" } else { "polls" }, millis(LIFE))
    }
}

impl Tickets {
    /// Gives signs of life while there are tickets, for as long as the client lives. The first is
    /// given by the script that queues a ticket.
    pub(in crate::lease) async fn pulse(&self, nodes: &Nodes) {
        let key = nodes.names.own_key(&format!("alive:{}", client_id(nodes)));
        loop {
            self.first.notified().await;
            loop {
                sleep(PERIOD).await;
                if self.count() == 0 {
                    break;
                }
                let view = nodes.view();
                let pulse = Pulse { key: key.clone(), sign: Ticket::sign_of_life(&view) };
                nodes.send(&view, pulse, view.voters());
            }
        }
    }
}

struct Pulse {
    key: Key,
    sign: (&'static str, u64),
}

impl Command for Pulse {
    fn kind(&self) -> Kind {
        let verb = Verb::Plain("SET");
        Kind { verb, queue: Queue::Renewal, rank: u8::MAX, shared: false, check: Check::None }
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.key)
    }

    fn write(&self, args: &mut Args, _: &Recipient<'_>) {
        args.arg(self.sign.0).arg("PX").arg(self.sign.1);
    }

    fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
        read_vote(reply)
    }
}
