//! What repair and inspection ask of one node: the scripts, and the reading of their replies.

use std::time::Duration;

use redis::Value;

use crate::error::Problem;
use crate::keys::Key;
use crate::round::{Call, Node};
use crate::transport::{Script, Sighting, convert, script, unexpected};

pub(super) static PROBE: Script = script!("lua/probe.lua");
static ATTEND: Script = script!("../lua/full.lua", "lua/attend.lua");
static CHECK: Script = script!("../lua/counter.lua", "lua/check.lua");
static COUNTER: Script = script!("../lua/counter.lua", "lua/read_counter.lua");
static LEAD: Script = script!("../lua/full.lua", "lua/lead.lua");
static READ: Script = script!("../lua/prelude.lua", "../lua/tickets.lua", "lua/read.lua");
static RESTORE: Script = script!(
    "../lua/prelude.lua",
    "../lua/counter.lua",
    "../lua/rivals.lua",
    "../lua/full.lua",
    "lua/restore.lua"
);
static SWAP: Script = script!("../lua/full.lua", "lua/swap.lua");

/// The most keys that one call reads.
pub(crate) const READ_PAGE: usize = 400;

/// Something that a node has on a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    /// A token or a waiter's ticket, and the time it has left.
    Entry(String, Duration),
    /// A string with a TTL that this library did not write: perhaps another library's lock.
    Foreign(Duration),
    /// Something that is nobody's lock.
    Data,
}

/// Who leads a node's repair.
pub(super) enum Lead {
    /// With the progress that was saved.
    Ours(Vec<u8>),
    /// With the number of clients on the node's roll.
    Taken { clients: u64 },
}

/// A change to one entry on a node under repair.
pub(super) struct Write {
    pub key: Key,
    pub entry: String,
    /// How long the entry must last at least, or `None` to remove it.
    pub life: Option<Duration>,
}

/// The call that reads `keys`; with `waiters`, their tickets too.
pub(super) fn read_keys(keys: &[Key], waiters: bool) -> Call {
    Call::script(&READ).keys(keys.to_vec()).args(waiters)
}

/// What the answer to [`read_keys`] says is on each of `keys`.
pub(super) fn found_on(keys: &[Key], answer: Value) -> Result<Vec<Vec<Found>>, Problem> {
    let each: Vec<Value> = convert(answer)?;
    let found = |pair: &[Value]| match pair {
        [Value::BulkString(text), Value::Int(ms)] => {
            Ok(match u64::try_from(*ms).map(Duration::from_millis) {
                Err(_) => Found::Data,
                Ok(left) if text.is_empty() => Found::Foreign(left),
                Ok(left) => Found::Entry(String::from_utf8_lossy(text).into_owned(), left),
            })
        }
        _ => Err(unexpected(&Value::Nil)),
    };
    if each.len() != keys.len() {
        return Err(unexpected(&Value::Nil));
    }
    each.iter()
        .map(|key| key.as_sequence().unwrap_or_default().chunks(2).map(found).collect())
        .collect()
}

impl Node {
    /// Reads the mark afresh, and gives the node's clock in milliseconds.
    pub(super) async fn clock(&self, stamp: u64) -> Result<u64, Problem> {
        let (seconds, micros): (u32, u32) = self.call(Call::plain("TIME"), Some(stamp)).await?;
        Ok(u64::from(seconds) * 1000 + u64::from(micros / 1000))
    }

    /// Fails if the node would refuse to store a key, or has rubbish in one of our fixed keys or
    /// in `suspect`.
    pub(super) async fn check(&self, suspect: &str) -> Result<(), Problem> {
        self.call(Call::script(&CHECK).args(suspect), None).await
    }

    /// Replaces the mark, and the annex unless the new one is empty, if both are as in `old`. Says
    /// whether the node now has `mark`.
    pub(super) async fn swap_mark(
        &self,
        old: &Sighting,
        mark: &[u8],
        annex: &[u8],
    ) -> Result<bool, Problem> {
        let args = (&*old.mark, &*old.annex, mark, annex);
        self.call(Call::script(&SWAP).args(args), None).await
    }

    /// Has `client` lead this node's repair for `life`, saving `progress` unless it is empty.
    pub(super) async fn lead(
        &self,
        client: u64,
        mark: &[u8],
        life: Duration,
        progress: &[u8],
    ) -> Result<Lead, Problem> {
        let args = (mark, client, life.as_millis() as u64, progress);
        match self.call(Call::script(&LEAD).args(args), None).await? {
            Value::BulkString(saved) => Ok(Lead::Ours(saved)),
            Value::Int(clients) => Ok(Lead::Taken { clients: clients.unsigned_abs() }),
            _ => Err(Problem::Changed),
        }
    }

    /// Records that a recovery's leader has been in touch for `more` time, and gives the total
    /// under `mark`.
    pub(super) async fn attend(&self, mark: &[u8], more: Duration) -> Result<Duration, Problem> {
        let call = Call::script(&ATTEND).args((mark, more.as_millis() as u64));
        let total: Option<u64> = self.call(call, None).await?;
        total.map(Duration::from_millis).ok_or(Problem::Changed)
    }

    /// What the node has on each key; with `waiters`, their tickets too.
    pub(super) async fn read(
        &self,
        keys: &[Key],
        waiters: bool,
        stamp: u64,
    ) -> Result<Vec<Vec<Found>>, Problem> {
        found_on(keys, self.call(read_keys(keys, waiters), Some(stamp)).await?)
    }

    /// The node's fencing counter.
    pub(super) async fn fence(&self, stamp: u64) -> Result<u64, Problem> {
        self.call(Call::script(&COUNTER), Some(stamp)).await
    }

    /// Applies `writes` and raises the fencing counter to `fence`, if the node still has `mark`.
    /// Says for each write whether it was made, which a foreign value prevents.
    pub(super) async fn restore(
        &self,
        mark: &[u8],
        fence: u64,
        writes: &[&Write],
    ) -> Result<Vec<bool>, Problem> {
        let keys = writes.iter().map(|write| write.key.clone()).collect();
        // The extra millisecond makes up for PTTL rounding down.
        let life = |write: &Write| write.life.map_or(0, |life| life.as_millis() as u64 + 1);
        let entries: Vec<_> =
            writes.iter().map(|write| (write.entry.as_str(), life(write))).collect();
        let made: Option<Vec<bool>> =
            self.call(Call::script(&RESTORE).keys(keys).args((mark, fence, entries)), None).await?;
        made.filter(|made| made.len() == writes.len()).ok_or(Problem::Changed)
    }
}
