//! The commands that pass a lease to a handle, and from a handle to a new lease.
//!
//! Either way the new token is put *beside* the old one, which is released only once a majority has
//! the new. So the key is never free, and a try that fails is undone by an ordinary release.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use super::commands::read_vote;
use crate::keys::Key;
use crate::round::{Blocker, Check, Command, Effect, Kind, Queue, Recipient, Token, Vote};
use crate::time::{Moment, millis};
use crate::transport::{Args, Script, Verb, script};

static DETACH: Script = script!("../lua/prelude.lua", "lua/passing.lua", "lua/detach.lua");
static RESUME: Script = script!("../lua/prelude.lua", "lua/passing.lua", "lua/resume.lua");
static SPEND: Script = script!("../lua/prelude.lua", "lua/spend.lua");

fn kind(script: &'static Script, rank: u8) -> Kind {
    let (verb, queue) = (Verb::Script(script), Queue::Ordinary);
    Kind { verb, queue, rank, shared: true, check: Check::Unchanged }
}

fn read(reply: Value) -> Result<Vote, Value> {
    match reply {
        Value::Int(-2) => Ok(Vote::No(Some(Blocker::Spent))),
        other => read_vote(other),
    }
}

pub(super) enum Way {
    Detach {
        until: Moment,
    },
    /// A yes carries the milliseconds that the handle's token has left.
    Resume {
        ttl: Duration,
        /// The id of the token that was detached, which a node may still have.
        predecessor: String,
    },
}

/// Puts `new` beside `old`.
pub(super) struct Succeed {
    pub old: Arc<Token>,
    pub new: Arc<Token>,
    pub way: Way,
}

impl Command for Succeed {
    fn kind(&self) -> Kind {
        match self.way {
            Way::Detach { .. } => kind(&DETACH, 16),
            Way::Resume { .. } => kind(&RESUME, 17),
        }
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.new.key)
    }

    fn token(&self) -> Option<(&Token, Effect)> {
        Some((&self.new, Effect::Puts))
    }

    fn extra_bytes(&self) -> usize {
        match &self.way {
            Way::Detach { .. } => self.old.text.len(),
            Way::Resume { predecessor, .. } => self.old.text.len() + predecessor.len(),
        }
    }

    fn write(&self, args: &mut Args, to: &Recipient<'_>) {
        args.arg(&*self.old.text).arg(&*self.new.text);
        match &self.way {
            Way::Detach { until } => args.arg(millis(until.since(to.settings.now()))),
            Way::Resume { ttl, predecessor } => args.arg(millis(*ttl)).arg(predecessor.as_str()),
        };
    }

    fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
        read(reply)
    }
}

/// Leaves a receipt on a handle's `used` key. A yes means that the node has no other.
#[derive(Clone)]
pub(super) struct Spend {
    pub receipt: Arc<Token>,
    pub ttl: Duration,
}

impl Command for Spend {
    fn kind(&self) -> Kind {
        kind(&SPEND, 18)
    }

    fn keys(&self) -> &[Key] {
        std::slice::from_ref(&self.receipt.key)
    }

    fn token(&self) -> Option<(&Token, Effect)> {
        Some((&self.receipt, Effect::Puts))
    }

    fn write(&self, args: &mut Args, _: &Recipient<'_>) {
        args.arg(&*self.receipt.text).arg(millis(self.ttl));
    }

    fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
        read(reply)
    }
}
