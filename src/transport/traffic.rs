//! What a connection asks of the module above it.

use std::task::Context;

use redis::Value;

use super::encode::Encoder;
use crate::error::Problem;

/// The most commands that a batch takes from one queue.
pub(crate) const BATCH_COMMANDS: usize = 512;
/// A batch takes no more from a queue once it has this many bytes of it.
pub(crate) const BATCH_BYTES: usize = 256 * 1024;

/// How much is queued for a node.
#[derive(Clone, Copy, Default)]
pub(crate) struct Backlog {
    pub commands: usize,
    pub bytes: usize,
}

/// What a connection must know of a batch that has been written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    /// How many replies it gets.
    pub replies: usize,
    /// How many of the first replies the later ones depend on. If one of those is an error, the
    /// node's stamp changes before any reply is delivered.
    pub vital: usize,
    /// How much it took from the queues.
    pub size: Backlog,
    /// Whether the mark and the server's facts must be checked after it.
    pub checked: bool,
    /// Whether it shows that the client is in use, so that the node must be watched closely.
    pub lively: bool,
}

/// The source of one node's commands, and the destination of its replies. Each batch is given back
/// once, to `answer` or to `fail`, and answers come in the order of writing.
pub(crate) trait Traffic {
    type Batch;

    /// What is queued. If that is nothing, the task of `cx` is woken when there is something.
    fn backlog(&self, cx: &Context<'_>) -> Backlog;

    /// Writes the next batch, for a node that has `stamp`.
    fn write(&self, encoder: &mut Encoder, stamp: u64) -> (Self::Batch, Shape);

    /// Delivers a batch's replies, with the node's stamp after them.
    fn answer(&self, batch: Self::Batch, replies: Vec<Value>, stamp: u64);

    /// Says that a batch gets no replies, whether or not it ran.
    fn fail(&self, batch: Self::Batch, problem: &Problem);

    /// Fails the next batch's worth of what is queued. With an encoder, it first writes what should
    /// reach a silent node if that ever wakes, and says how many replies that would get.
    fn refuse(&self, problem: &Problem, encoder: Option<&mut Encoder>) -> usize;

    /// Queues again what failed earlier and still matters. It is called a few times a second.
    fn resend(&self);

    /// Delivers a message from the client's own channel.
    fn message(&self, message: &[u8]);
}
