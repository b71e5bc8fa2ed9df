//! The command that puts a ticket in a node's queue, or keeps it there.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use crate::keys::Key;
use crate::lease::{Leases, Ticket, read_vote};
use crate::membership::View;
use crate::round::{Check, Command, Effect, Kind, Queue, Recipient, Round, Token, Vote};
use crate::time::millis;
use crate::transport::{Args, Script, Verb, script};

static WAIT: Script =
    script!("../lua/prelude.lua", "../lua/tickets.lua", "../lua/queue.lua", "wait.lua");

/// How long a queue lasts after a ticket in it was refreshed.
pub(super) const QUEUE_LIFE: Duration = Duration::from_secs(60);

/// Puts `ticket` to the voters. A yes means that the node keeps the key for it.
pub(super) async fn refresh(leases: &Leases, view: &View, ticket: &Arc<Ticket>) -> Round {
    let pass = leases.tickets.lane.enter(&ticket.token.key).await;
    let command = Refresh { ticket: ticket.clone(), sign: Ticket::sign_of_life(view) };
    leases.nodes.round(view, command, pass)
}

struct Refresh {
    ticket: Arc<Ticket>,
    sign: (&'static str, u64),
}

impl Command for Refresh {
    fn kind(&self) -> Kind {
        // It shares a queue with releases, and goes first, so that a release finds the ticket.
        let verb = Verb::Script(&WAIT);
        Kind { verb, queue: Queue::Cleanup, rank: 0, shared: true, check: Check::None }
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.ticket.token.key)
    }

    fn token(&self) -> Option<(&Token, Effect)> {
        Some((&self.ticket.token, Effect::Puts))
    }

    /// A client that only waits counts as idle. Its heartbeats would cost more than the wait.
    fn is_lively(&self) -> bool {
        false
    }

    fn write(&self, args: &mut Args, _: &Recipient<'_>) {
        let Self { ticket, sign } = self;
        args.arg(&*ticket.token.text).arg(ticket.arrival).arg(millis(QUEUE_LIFE)).arg(sign);
    }

    fn read(&self, mut reply: Value, node: usize) -> Result<Vote, Value> {
        let mut ahead = 0;
        if let Value::Array(refusal) = &mut reply
            && let [_, _, _, Value::Int(count)] = refusal[..]
        {
            ahead = u32::try_from(count).unwrap_or_default();
            refusal.pop();
        }
        let vote = read_vote(reply)?;
        match vote {
            Vote::Yes(_) => self.ticket.set_reserved(node),
            _ => self.ticket.set_queued(node, ahead),
        }
        Ok(vote)
    }
}
