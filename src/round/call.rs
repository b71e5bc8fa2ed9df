//! A command whose reply goes to the caller as it is.

use redis::{ToRedisArgs, Value};

use super::command::{Check, Command, Kind, Queue, Recipient, Vote};
use crate::keys::Key;
use crate::transport::{Args, Script, Verb};

/// A script or a plain command, with its keys and arguments. Any reply but an error is a yes.
pub(crate) struct Call {
    pub(super) kind: Kind,
    keys: Vec<Key>,
    args: Vec<Vec<u8>>,
}

impl Call {
    fn new(verb: Verb) -> Self {
        let (queue, check) = (Queue::Ordinary, Check::Read);
        let kind = Kind { verb, queue, rank: u8::MAX, shared: false, check };
        Self { kind, keys: Vec::new(), args: Vec::new() }
    }

    pub fn script(script: &'static Script) -> Self {
        Self::new(Verb::Script(script))
    }

    pub fn plain(name: &'static str) -> Self {
        Self::new(Verb::Plain(name))
    }

    pub fn keys(self, keys: Vec<Key>) -> Self {
        Self { keys, ..self }
    }

    pub fn args(self, args: impl ToRedisArgs) -> Self {
        Self { args: args.to_redis_args(), ..self }
    }

    /// Says how the mark is checked after the call. By default it is read.
    pub fn check(mut self, check: Check) -> Self {
        self.kind.check = check;
        self
    }
}

impl Command for Call {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn keys(&self) -> &[Key] {
        &self.keys
    }

    fn extra_bytes(&self) -> usize {
        self.args.iter().map(|arg| arg.len() + size_of::<Vec<u8>>()).sum()
    }

    fn write(&self, args: &mut Args, _: &Recipient<'_>) {
        args.arg(&self.args);
    }

    fn read(&self, reply: Value, _: usize) -> Result<Vote, Value> {
        // A script that works key by key reports an error in that key's place.
        let parts = reply.as_sequence().unwrap_or(std::slice::from_ref(&reply));
        match parts.iter().find(|part| matches!(part, Value::ServerError(_))) {
            Some(error) => Err(error.clone()),
            None => Ok(Vote::Answer(reply)),
        }
    }
}
