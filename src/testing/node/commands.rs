//! The commands on data, which clients and scripts share.

use super::keyspace::{Keyspace, Value};
use super::resp::Reply;
use super::{glob, sorted_set};

const UNMODELLED: &str = "ERR the in-memory node does not have";

/// A reply, or the error reply that cut the command short.
pub(super) type Outcome = Result<Reply, Reply>;

/// What a command can see and change.
#[derive(Debug, Default)]
pub(super) struct Store {
    pub keys: Keyspace,
    /// The node's wall clock, in microseconds since 1970.
    pub micros: i64,
    /// Whether writes that take memory are refused.
    pub full: bool,
    /// Whether all writes are refused, as on a replica.
    pub read_only: bool,
    /// A command that the server lacks.
    pub disabled: Option<&'static str>,
    /// Whether it serves a program's own commands and scripts, whose mistakes get error replies.
    pub lenient: bool,
    /// Whether the running script has written. Redis lets such a script finish in full memory.
    pub script_wrote: bool,
    /// The most keys that one `SCAN` looks at, whatever its `COUNT`.
    pub scan_page: usize,
    /// The channels that have a subscriber, once for each.
    pub channels: Vec<Vec<u8>>,
    /// Messages not yet handed to subscribers, with their channels.
    pub published: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Store {
    pub fn millis(&self) -> i64 {
        self.micros / 1000
    }

    /// Runs one command.
    ///
    /// # Panics
    /// On a command of the library's that is not modelled, so that the client cannot mistake it for
    /// a fault.
    pub fn run(&mut self, words: &[&[u8]]) -> Reply {
        match self.dispatch(words) {
            Err(Reply::Error(text)) if !self.lenient && text.starts_with(UNMODELLED) => {
                panic!("{text}")
            }
            Ok(reply) | Err(reply) => reply,
        }
    }

    fn dispatch(&mut self, words: &[&[u8]]) -> Outcome {
        let Some((&name, arguments)) = words.split_first() else { return Err(unmodelled(words)) };
        if self.disabled.is_some_and(|command| command.as_bytes() == name) {
            return Err(Reply::error("ERR Unknown Redis command called from script"));
        }
        let grows = matches!(name, b"SET" | b"SETEX" | b"INCRBY" | b"DECRBY" | b"ZADD");
        let writes = grows
            || matches!(
                name,
                b"DEL" | b"EXPIRE" | b"PEXPIRE" | b"PEXPIREAT" | b"ZREM" | b"ZREMRANGEBYSCORE"
            );
        if writes && self.read_only {
            return Err(Reply::error("READONLY You can't write against a read only replica."));
        }
        if grows && self.full && !self.script_wrote {
            return Err(Reply::error("OOM command not allowed when used memory > 'maxmemory'."));
        }
        self.script_wrote |= writes;

        Ok(match (name, arguments) {
            (b"GET", [key]) => self.string(key)?.map_or(Reply::Null, Reply::bulk),
            (b"MGET", keys @ [_, ..]) => {
                let values = keys.iter().map(|key| self.string(key).ok().flatten());
                Reply::Array(values.map(|value| value.map_or(Reply::Null, Reply::bulk)).collect())
            }
            (b"GETRANGE", [key, start, end]) => {
                let (start, end) = (integer(start)?, integer(end)?);
                Reply::bulk(substring(self.string(key)?.unwrap_or_default(), start, end))
            }
            (b"SET", [key, value, options @ ..]) => self.set(key, value, options)?,
            (b"SETEX", [key, ttl, value]) => self.set(key, value, &[b"EX", ttl])?,
            (b"INCRBY", [key, step]) => self.count(key, integer(step)?, i64::checked_add)?,
            (b"DECRBY", [key, step]) => self.count(key, integer(step)?, i64::checked_sub)?,
            (b"EXPIRE", [key, ttl]) => {
                Reply::Integer(self.expire(key, integer(ttl)?.saturating_mul(1000)).into())
            }
            (b"DEL", keys @ [_, ..]) => {
                Reply::count(keys.iter().filter(|key| self.keys.remove(key)).count())
            }
            (b"EXISTS", keys @ [_, ..]) => {
                Reply::count(keys.iter().filter_map(|key| self.keys.get(key)).count())
            }
            (b"PTTL", [key]) => Reply::Integer(match self.keys.get(key) {
                None => -2,
                Some(entry) => entry.expires.map_or(-1, |last| last - self.millis()),
            }),
            (b"PEXPIRE", [key, ttl]) => Reply::Integer(self.expire(key, integer(ttl)?).into()),
            (b"PEXPIREAT", [key, at]) => {
                Reply::Integer(self.expire(key, integer(at)?.saturating_sub(self.millis())).into())
            }
            (b"SCAN", [cursor, options @ ..]) => self.scan(cursor, options)?,
            (b"TIME", []) => {
                let parts = [self.micros / 1_000_000, self.micros % 1_000_000];
                Reply::Array(parts.map(|part| Reply::bulk(itoa::Buffer::new().format(part))).into())
            }
            (b"PUBLISH", [channel, message]) => {
                self.published.push((channel.to_vec(), message.to_vec()));
                Reply::count(self.channels.iter().filter(|name| name == channel).count())
            }
            ([b'Z', ..], [key, rest @ ..]) => sorted_set::run(&mut self.keys, name, key, rest)?,
            _ => return Err(unmodelled(words)),
        })
    }

    fn string(&self, key: &[u8]) -> Result<Option<&[u8]>, Reply> {
        match self.keys.get(key).map(|entry| &entry.value) {
            None => Ok(None),
            Some(Value::String(bytes)) => Ok(Some(bytes)),
            Some(Value::SortedSet(_)) => Err(wrong_type()),
        }
    }

    fn set(&mut self, key: &[u8], value: &[u8], mut options: &[&[u8]]) -> Outcome {
        let old = self.keys.get(key);
        let (mut allowed, mut expires) = (true, None);
        loop {
            options = match options {
                [] => break,
                [b"NX", rest @ ..] => {
                    allowed = old.is_none();
                    rest
                }
                [b"XX", rest @ ..] => {
                    allowed = old.is_some();
                    rest
                }
                [b"KEEPTTL", rest @ ..] => {
                    expires = old.and_then(|entry| entry.expires);
                    rest
                }
                [unit @ (b"PX" | b"EX"), ttl, rest @ ..] => {
                    let ttl = integer(ttl)?.saturating_mul(if *unit == b"EX" { 1000 } else { 1 });
                    if ttl <= 0 {
                        return Err(Reply::error("ERR invalid expire time in 'set' command"));
                    }
                    expires = Some(self.millis().saturating_add(ttl));
                    rest
                }
                _ => return Err(unmodelled(options)),
            }
        }
        if !allowed {
            return Ok(Reply::Null);
        }
        self.keys.insert(key, Value::String(value.to_vec()), expires);
        Ok(Reply::ok())
    }

    fn count(&mut self, key: &[u8], step: i64, apply: fn(i64, i64) -> Option<i64>) -> Outcome {
        let sum = apply(self.string(key)?.map_or(Ok(0), integer)?, step);
        let sum = sum.ok_or_else(|| Reply::error("ERR increment or decrement would overflow"))?;
        self.set(key, sum.to_string().as_bytes(), &[b"KEEPTTL"])?;
        Ok(Reply::Integer(sum))
    }

    fn expire(&mut self, key: &[u8], ttl: i64) -> bool {
        if ttl <= 0 {
            return self.keys.remove(key);
        }
        let last = self.millis().saturating_add(ttl);
        self.keys.get_mut(key).map(|entry| entry.expires = Some(last)).is_some()
    }

    fn scan(&self, cursor: &[u8], options: &[&[u8]]) -> Outcome {
        let (mut pattern, mut count) = (&b"*"[..], 10);
        for option in options.chunks(2) {
            match option {
                [b"MATCH", value] => pattern = value,
                [b"COUNT", value] => count = integer(value)? as usize,
                _ => return Err(unmodelled(option)),
            }
        }
        let (next, keys) = self.keys.scan(integer(cursor)? as u64, count.min(self.scan_page));
        let keys = keys.into_iter().filter(|key| glob::matches(pattern, key));
        let keys = Reply::Array(keys.map(Reply::bulk).collect());
        Ok(Reply::Array(vec![Reply::bulk(next.to_string()), keys]))
    }
}

/// `GETRANGE`, which unlike `ZRANGE` moves an end that lies before the start of the value onto it.
fn substring(bytes: &[u8], start: i64, end: i64) -> &[u8] {
    if start < 0 && end < 0 && start > end {
        return &[];
    }
    &bytes[index_range(start, end.max(-(bytes.len() as i64)), bytes.len())]
}

/// Turns inclusive indexes, which count from the end if negative, into a range within `length`.
pub(super) fn index_range(start: i64, end: i64, length: usize) -> std::ops::Range<usize> {
    let length = length as i64;
    let absolute = |index: i64| if index < 0 { index + length } else { index };
    let end = absolute(end).saturating_add(1).clamp(0, length);
    absolute(start).clamp(0, end) as usize..end as usize
}

pub(super) fn integer(word: &[u8]) -> Result<i64, Reply> {
    let number = str::from_utf8(word).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| Reply::error("ERR value is not an integer or out of range"))
}

pub(super) fn wrong_type() -> Reply {
    Reply::error("WRONGTYPE Operation against a key holding the wrong kind of value")
}

pub(super) fn unmodelled(words: &[&[u8]]) -> Reply {
    Reply::error(format!("{UNMODELLED} `{}`", words.join(&b' ').escape_ascii()))
}
