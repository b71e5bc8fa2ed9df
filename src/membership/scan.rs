//! Going through a node's keys in steps that each keep it busy for a few milliseconds.
//!
//! Each step needs the cursor of the last, so a distant node is scanned in as few as that allows.
//! What a key costs depends on whether it has the prefix and a TTL. Keys come in the order of their
//! hashes, so one step is a fair sample of the next, and gives its size.

use std::time::Duration;

use redis::FromRedisValue;

use crate::error::Problem;
use crate::keys::{Key, starting_with};
use crate::round::{Call, Node};
use crate::transport::{Script, script};

static LOCKS: Script = script!("../lua/prelude.lua", "lua/scan.lua");
static GLANCE: Script = script!("../lua/prelude.lua", "../lua/tickets.lua", "lua/glance.lua");
static OWN_KEYS: Script = script!("lua/own_keys.lua");

/// The work of one step, in keys that are only passed over.
const BUDGET: u64 = 6_000;
/// From this round trip on a step does twice that work, or the scan would mostly be waiting.
const DISTANT: Duration = Duration::from_millis(1);
/// What a script's call for one key adds to that, and what a key that is found adds.
const CALL: u64 = 1;
const FOUND: u64 = 12;
/// The keys in the first step, which is within the budget even if all are locks.
const FIRST: u64 = BUDGET / (1 + 2 * CALL + FOUND);

/// A lock, as a scan has found it.
pub(crate) struct Glance {
    pub key: Key,
    /// Empty if the key has a queue.
    pub value: String,
    pub left: Duration,
}

/// A scan of one node.
pub(super) struct Scan<'a> {
    node: &'a Node,
    cursor: u64,
    count: u64,
    done: bool,
}

impl<'a> Scan<'a> {
    /// Goes on from `cursor`, which is zero at the start.
    pub fn new(node: &'a Node, cursor: u64) -> Self {
        Self { node, cursor, count: FIRST, done: false }
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Where the next step begins, or zero after the last.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Takes a step, and gives the locks under `prefix` that it finds.
    pub async fn locks(&mut self, prefix: &str, stamp: u64) -> Result<Vec<Key>, Problem> {
        let tag = self.node.hash_tag();
        let pattern = starting_with(&[tag, prefix].concat());
        let call = Call::script(&LOCKS).args((self.cursor, self.count, pattern));
        let keys: Vec<Vec<u8>> = self.step(call, Some(stamp)).await?;
        let names = keys.iter().filter_map(|key| str::from_utf8(key).ok()?.strip_prefix(tag));
        Ok(names.map(Key::from).collect())
    }

    /// Roughly how much is done. A cursor counts through the table with its bits reversed.
    pub fn fraction(&self) -> f64 {
        if self.done { 1.0 } else { self.cursor.reverse_bits() as f64 / u64::MAX as f64 }
    }

    /// Like [`Self::locks`], with what each holds, for the resources that match the glob `names`.
    pub async fn glance(
        &mut self,
        prefix: &str,
        names: &str,
        stamp: u64,
    ) -> Result<Vec<Glance>, Problem> {
        let tag = self.node.hash_tag();
        let mut pattern = starting_with(&[tag, prefix].concat());
        pattern.replace_range(pattern.len() - 1.., names);
        let call = Call::script(&GLANCE).args((self.cursor, self.count, pattern));
        let found: Vec<(Vec<u8>, Vec<u8>, u64)> = self.step(call, Some(stamp)).await?;
        let glances = found.into_iter().filter_map(|(key, value, left)| {
            let key = str::from_utf8(&key).ok()?.strip_prefix(tag)?.into();
            let value = String::from_utf8(value).unwrap_or_default();
            Some(Glance { key, value, left: Duration::from_millis(left) })
        });
        Ok(glances.collect())
    }

    /// Takes a step, and gives the marks of any prefix and the keys of ours that hold rubbish. Each
    /// comes with its hash tag, and with whether it does.
    pub async fn own_keys(&mut self) -> Result<Vec<(Vec<u8>, bool)>, Problem> {
        let args = (self.cursor, self.count, self.node.hash_tag());
        self.step(Call::script(&OWN_KEYS).args(args), None).await
    }

    async fn step<T: FromRedisValue>(
        &mut self,
        call: Call,
        stamp: Option<u64>,
    ) -> Result<Vec<T>, Problem> {
        let (cursor, calls, found): (u64, u32, Vec<T>) = self.node.call(call, stamp).await?;
        let is_distant = self.node.endpoint.timing().distance >= Some(DISTANT);
        let budget = if is_distant { 2 * BUDGET } else { BUDGET };
        self.count = next_count(budget, self.count, calls.into(), found.len() as u64);
        (self.cursor, self.done) = (cursor, cursor == 0);
        Ok(found)
    }
}

/// How many keys to look at after a step that looked at `count`.
fn next_count(budget: u64, count: u64, calls: u64, found: u64) -> u64 {
    (budget * count / (count + CALL * calls + FOUND * found)).max(FIRST)
}

#[test]
fn steps_are_long_where_keys_are_cheap() {
    let other_prefix = next_count(BUDGET, 1000, 0, 0);
    let lasting = next_count(BUDGET, 1000, 1000, 0);
    let expiring = next_count(BUDGET, 1000, 2000, 0);
    let locks = next_count(BUDGET, 1000, 2000, 1000);
    assert!(other_prefix == BUDGET && other_prefix > lasting && lasting > expiring);
    assert!(expiring > locks && locks == FIRST);
}
