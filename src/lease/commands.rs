//! What a lease asks of nodes: each step's script, its arguments, and the reading of its reply.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use super::ticket::Ticket;
use crate::keys::Key;
use crate::round::{Blocker, Check, Command, Effect, Kind, Queue, Recipient, Token, Vote};
use crate::time::{Moment, millis};
use crate::transport::{Args, Script, Verb, script};

/// A script that admits to a key: what comes before the prelude, if anything, and the rest.
macro_rules! admitting {
    ($rest:literal $(, after $first:literal)?) => {
        script!($($first,)? "../lua/prelude.lua", "../lua/tickets.lua", "../lua/queue.lua", $rest)
    };
}

static ACQUIRE: Script = admitting!("lua/acquire.lua", after "lua/acquire_reserved.lua");
static FILL: Script = admitting!("lua/fill.lua");
static RENEW: Script = script!("../lua/prelude.lua", "lua/renew.lua");
static FENCE: Script = script!("../lua/prelude.lua", "../lua/counter.lua", "lua/fence.lua");
static RELEASE: Script = admitting!("lua/release.lua", after "lua/release_lone.lua");
static LINGER: Script = script!("../lua/prelude.lua", "../lua/tickets.lua", "lua/linger.lua");
static LEAVE: Script = admitting!("lua/leave.lua");

/// One step in the life of a token.
pub(super) enum Step {
    /// Plain `SET NX PX`.
    Set {
        ttl: Duration,
    },
    /// Takes the key if the token fits and nobody who came before `arrival` is waiting.
    Acquire {
        ttl: Duration,
        arrival: u64,
        ticket: Option<Arc<Ticket>>,
    },
    /// Puts a valid lease's token where it is missing.
    Fill {
        ttl: Duration,
    },
    Renew {
        ttl: Duration,
    },
    /// Raises the fencing counter to `proposal` if that is fit, and otherwise to a number of the
    /// node's own.
    Draw {
        proposal: u64,
    },
    /// Raises the fencing counter to at least `number`.
    Store {
        number: u64,
    },
    Release,
    /// A release that leaves the token in place until then.
    Linger {
        until: Moment,
    },
}

impl Step {
    pub fn of(self, token: &Arc<Token>) -> impl Command + use<> {
        TokenCommand { token: token.clone(), step: self }
    }
}

struct TokenCommand {
    token: Arc<Token>,
    step: Step,
}

impl Command for TokenCommand {
    fn kind(&self) -> Kind {
        let (script, queue, rank, check) = match self.step {
            Step::Set { .. } => (None, Queue::Ordinary, 0, Check::Unchanged),
            Step::Acquire { .. } => (Some(&ACQUIRE), Queue::Ordinary, 1, Check::Unchanged),
            Step::Fill { .. } => (Some(&FILL), Queue::Fill, 0, Check::Unchanged),
            Step::Renew { .. } => (Some(&RENEW), Queue::Renewal, 0, Check::Unchanged),
            Step::Draw { .. } | Step::Store { .. } => {
                (Some(&FENCE), Queue::Fence, 0, Check::Unchanged)
            }
            Step::Release => (Some(&RELEASE), Queue::Cleanup, 2, Check::None),
            Step::Linger { .. } => (Some(&LINGER), Queue::Cleanup, 3, Check::None),
        };
        let verb = script.map_or(Verb::Plain("SET"), Verb::Script);
        Kind { verb, queue, rank, shared: script.is_some(), check }
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.token.key)
    }

    fn token(&self) -> Option<(&Token, Effect)> {
        let effect = match self.step {
            Step::Set { .. } | Step::Acquire { .. } | Step::Fill { .. } => Effect::Puts,
            Step::Renew { .. } | Step::Draw { .. } | Step::Store { .. } => Effect::Keeps,
            Step::Release | Step::Linger { .. } => Effect::Removes,
        };
        Some((&self.token, effect))
    }

    fn write(&self, args: &mut Args, to: &Recipient<'_>) {
        let token = &*self.token.text;
        match &self.step {
            Step::Set { ttl } => args.word(token).word("NX").word("PX").arg(millis(*ttl)),
            Step::Acquire { ttl, arrival, ticket } => {
                let ticket = ticket.as_ref().map_or("", |ticket| &ticket.token.text);
                args.arg(token).arg(millis(*ttl)).arg(arrival).arg(ticket)
            }
            Step::Fill { ttl } | Step::Renew { ttl } => args.arg(token).arg(millis(*ttl)),
            Step::Draw { proposal } => args.arg(token).arg(proposal).arg(to.seat).arg(to.seats + 1),
            Step::Store { number } => args.arg(token).arg(number).arg(0).arg(0),
            Step::Release => args.join(token),
            Step::Linger { until } => args.arg(token).arg(millis(until.since(to.settings.now()))),
        };
    }

    fn read(&self, reply: Value, node: usize) -> Result<Vote, Value> {
        let vote = read_vote(reply)?;
        if let (Step::Acquire { ticket: Some(ticket), .. }, Vote::Yes(_)) = (&self.step, &vote) {
            ticket.set_exchanged(node);
        }
        Ok(vote)
    }
}

/// Takes a ticket out of its queue. Like a release, it is sent until the node confirms it.
pub(super) struct Leave(pub Arc<Token>);

impl Command for Leave {
    fn kind(&self) -> Kind {
        let verb = Verb::Script(&LEAVE);
        Kind { verb, queue: Queue::Cleanup, rank: 1, shared: true, check: Check::None }
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.0.key)
    }

    fn token(&self) -> Option<(&Token, Effect)> {
        Some((&self.0, Effect::Removes))
    }

    fn write(&self, args: &mut Args, _: &Recipient<'_>) {
        args.arg(&*self.0.text);
    }

    fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
        read_vote(reply)
    }
}

/// Reads what `SET`, or a script that starts with the prelude, replied for one key.
#[inline]
pub(crate) fn read_vote(reply: Value) -> Result<Vote, Value> {
    Ok(match &reply {
        Value::Okay | Value::Int(1) => Vote::Yes(0),
        Value::Nil | Value::Int(0) => Vote::No(None),
        Value::Int(-1) => Vote::No(Some(Blocker::Broken)),
        Value::BulkString(_) => Vote::Yes(redis::from_redis_value_ref(&reply).map_err(|_| reply)?),
        Value::Array(parts) => {
            let [Value::BulkString(value), Value::Int(ms), Value::Int(checksum)] = &parts[..]
            else {
                return Err(reply);
            };
            Vote::No(Some(u64::try_from(*ms).map_or(Blocker::Data, |ms| Blocker::Entry {
                value: String::from_utf8_lossy(value).into_owned(),
                left: Duration::from_millis(ms),
                checksum: *checksum,
            })))
        }
        _ => return Err(reply),
    })
}
