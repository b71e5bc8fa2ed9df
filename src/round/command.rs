//! What a feature defines in order to ask nodes for something.

use std::time::Duration;

use redis::Value;

use super::delivery::Effect;
use super::token::Token;
use crate::keys::Key;
use crate::settings::Settings;
use crate::transport::{Args, Verb};

/// What keeping a command in a queue costs in memory, beyond its keys and arguments.
pub(super) const OVERHEAD: usize = 320;

/// Which of a node's queues a command waits in. Every batch takes from each, so no amount of one
/// kind of work holds up another. The exceptions are stated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Sent before anything that is queued later, and never refused for backlog. If one fails, the
    /// node's stamp changes before any later vote is counted.
    Vital,
    /// Releases and the like. They go before any `Ordinary` command that is queued later, so a key
    /// is released before it is asked for again.
    Cleanup,
    Ordinary,
    Fill,
    Renewal,
    Fence,
}

/// Whether the node's mark is read after a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    None,
    /// It is read, so the client's view is up to date when the reply is delivered.
    Read,
    /// It is read, and the vote counts only if the node still has the stamp of the round.
    Unchanged,
}

/// How a command travels.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub verb: Verb,
    pub queue: Queue,
    /// Within one queue's share of a batch, lower ranks are sent first. It brings commands with the
    /// same script together, and bears only on economy and fairness.
    pub rank: u8,
    /// Whether neighbours share one call of the script, which then replies for each of their keys.
    pub shared: bool,
    pub check: Check,
}

/// The node that a command is being written for.
pub(crate) struct Recipient<'a> {
    pub seat: usize,
    pub seats: usize,
    pub settings: &'a Settings,
}

/// What stood in the way on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Blocker {
    /// The newest entry on the key, or another library's value, and when the first entry expires.
    /// Nodes with the same few entries give the same `checksum`.
    Entry { value: String, left: Duration, checksum: i64 },
    /// Something that is nobody's lock.
    Data,
    /// A tombstone for the caller's token.
    Broken,
    /// A receipt for the caller's handle, which another caller has resumed.
    Spent,
}

/// What a reply means.
pub(crate) enum Vote {
    /// Carries a fencing number, or zero.
    Yes(u64),
    /// A yes with something for the caller to read.
    Answer(Value),
    No(Option<Blocker>),
}

/// A request to nodes.
pub(crate) trait Command: Send + Sync + 'static {
    fn kind(&self) -> Kind;

    fn keys(&self) -> &[Key];

    /// The token that it is about, and what it does to it.
    fn token(&self) -> Option<(&Token, Effect)> {
        None
    }

    /// Whether it shows that the client is in use, and so should watch the nodes closely.
    fn is_lively(&self) -> bool {
        self.kind().shared || self.token().is_some()
    }

    /// Roughly how many bytes its arguments have, beyond the token.
    fn extra_bytes(&self) -> usize {
        0
    }

    fn write(&self, args: &mut Args, to: &Recipient<'_>);

    /// Reads the reply of `node`. One that is no vote, such as an error, is given back.
    fn read(&self, reply: Value, node: usize) -> Result<Vote, Value>;
}
