//! A Redis server in memory: the commands that the library uses, and the ways to lose data.
//!
//! It does no I/O and reads no clock. The differential tests hold it against a real server.

mod commands;
mod glob;
mod keyspace;
mod replication;
mod resp;
mod script;
mod sorted_set;
mod topology;

use rustc_hash::FxHashMap;

use commands::{Outcome, Store, integer};
pub use keyspace::Keyspace;
use keyspace::Value;
pub use replication::Replication;
pub use resp::{Reply, take_command};
pub use topology::{SLOTS, Topology};

/// Names a connection to a node.
pub type ConnectionId = usize;

/// The name by which `EVALSHA` knows a script.
pub fn digest(source: &[u8]) -> String {
    redis::Script::new(&String::from_utf8_lossy(source)).get_hash().to_owned()
}

/// One run of one server process.
#[derive(Debug)]
pub struct Node {
    run_id: u128,
    started: i64,
    /// Its role and its replication ids.
    pub replication: Replication,
    /// What it believes of the others, if it is a Sentinel or in a Cluster.
    pub topology: Option<Topology>,
    /// Whether it has a memory limit and the policy `volatile-lru`.
    pub can_evict: bool,
    evicted: usize,
    store: Store,
    scripts: FxHashMap<script::Digest, Vec<u8>>,
    /// The subscriber to each of the store's channels.
    subscribers: Vec<ConnectionId>,
}

impl Node {
    /// Starts a server on `keys`, with its wall clock at `micros` since 1970.
    pub fn start(run_id: u128, mut keys: Keyspace, micros: i64) -> Self {
        keys.expire(micros / 1000);
        Self {
            run_id,
            started: micros,
            replication: Replication::new(!run_id),
            topology: None,
            can_evict: false,
            evicted: 0,
            store: Store { keys, micros, scan_page: usize::MAX, ..Store::default() },
            scripts: FxHashMap::default(),
            subscribers: Vec::new(),
        }
    }

    /// Moves the wall clock, either way, and expires keys by it.
    pub fn set_clock(&mut self, micros: i64) {
        let before = self.store.millis();
        self.store.micros = micros;
        if self.store.millis() != before {
            self.store.keys.expire(self.store.millis());
        }
    }

    /// Makes `SCAN` look at no more than `keys` at once, so that a few keys take several pages.
    pub fn limit_scans(&mut self, keys: usize) {
        self.store.scan_page = keys;
    }

    /// Gives error replies to unknown commands and broken scripts. Otherwise they are taken for bugs
    /// of the library's, and panic.
    pub fn be_lenient(&mut self) {
        self.store.lenient = true;
    }

    /// Refuses writes that take memory, or accepts them again.
    pub fn set_memory_full(&mut self, full: bool) {
        self.store.full = full;
    }

    /// Whether it is a master with memory to spare.
    pub fn takes_writes(&self) -> bool {
        !self.store.full && !self.replication.is_replica()
    }

    /// `rename-command NAME ""`, for a command on data.
    pub fn disable(&mut self, command: &'static str) {
        self.store.disabled = Some(command);
    }

    /// Puts `text` at `key`, or else a sorted set. A script that trips over it gives an error reply.
    pub fn plant_rubbish(&mut self, key: &str, text: Option<&str>) {
        let set = || Value::SortedSet(vec![(1.0, b"rubbish".into())]);
        let value = text.map_or_else(set, |text| Value::String(text.into()));
        self.store.keys.insert(key.as_bytes(), value, None);
        self.store.keys.has_rubbish = true;
    }

    /// What `INFO` gives as `run_id`.
    pub fn run_id(&self) -> String {
        format!("{:040x}", self.run_id)
    }

    /// `SAVE`: the data, to start a later run from.
    pub fn snapshot(&self) -> Keyspace {
        self.store.keys.clone()
    }

    /// A full resync: this server becomes a replica of `master`, and has its data and no other.
    pub fn resync_from(&mut self, master: &Self) {
        self.replication = master.replication.follower();
        self.store.keys = master.snapshot();
        self.store.keys.expire(self.store.millis());
    }

    /// One half of `MIGRATE`: removes the first key that is `wanted`, and gives it.
    pub fn take_key(&mut self, wanted: impl Fn(&[u8]) -> bool) -> Option<Keyspace> {
        let keys = self.store.keys.iter().filter(|(key, _)| wanted(key));
        let (key, entry) = keys.min_by_key(|(key, _)| *key)?;
        let (key, mut taken) = (key.to_vec(), Keyspace::default());
        taken.insert(&key, entry.value.clone(), entry.expires);
        self.store.keys.remove(&key);
        Some(taken)
    }

    /// The other half.
    pub fn add_keys(&mut self, keys: &Keyspace) {
        for (key, entry) in keys.iter() {
            self.store.keys.insert(key, entry.value.clone(), entry.expires);
        }
    }

    /// `FLUSHALL`.
    pub fn flush(&mut self) {
        self.store.keys = Keyspace::default();
    }

    /// Evicts every key that has a TTL, and one of another application's.
    pub fn evict(&mut self) {
        let before = self.keys().count();
        self.store.keys.expire(i64::MAX);
        self.evicted += 1 + before - self.keys().count();
    }

    /// `SCRIPT FLUSH`.
    pub fn flush_scripts(&mut self) {
        self.scripts.clear();
    }

    /// The string at `key`, if there is one.
    pub fn string(&self, key: &[u8]) -> Option<&[u8]> {
        match &self.store.keys.get(key)?.value {
            Value::String(bytes) => Some(bytes),
            Value::SortedSet(_) => None,
        }
    }

    /// The members of the sorted set at `key` whose score is a time that is still to come.
    pub fn unexpired(&self, key: &[u8]) -> Vec<&[u8]> {
        let Some(Value::SortedSet(set)) = self.store.keys.get(key).map(|entry| &entry.value) else {
            return Vec::new();
        };
        let members = set.iter().filter(|(score, _)| *score > self.store.millis() as f64);
        members.map(|(_, member)| &member[..]).collect()
    }

    /// The name of every key, and whether it expires.
    pub fn keys(&self) -> impl Iterator<Item = (&[u8], bool)> {
        self.store.keys.iter().map(|(key, entry)| (key, entry.expires.is_some()))
    }

    /// Runs a command from `connection`.
    pub fn execute(&mut self, connection: ConnectionId, words: &[&[u8]]) -> Reply {
        self.store.script_wrote = false;
        self.store.read_only = self.replication.is_replica();
        let topology = self.topology.as_ref();
        if let Some(reply) = topology.and_then(|own| own.answer(words, &self.store.keys)) {
            return reply;
        }
        match words {
            [b"HELLO", b"3", ..] => Reply::Map(vec![
                ("server", Reply::bulk("redis")),
                ("version", Reply::bulk("7.0.0")),
                ("proto", Reply::Integer(3)),
                ("mode", Reply::bulk(topology.map_or("standalone", Topology::mode))),
                ("role", Reply::bulk(if self.store.read_only { "replica" } else { "master" })),
            ]),
            [b"PING"] => Reply::Status("PONG".into()),
            [b"INFO", sections @ ..] => Reply::bulk(self.info(sections)),
            [b"SUBSCRIBE", channel] => self.subscribe(connection, channel),
            [b"SUBSCRIBE", channels @ ..] if !channels.is_empty() => Reply::Several(
                channels.iter().map(|channel| self.subscribe(connection, channel)).collect(),
            ),
            [b"SCRIPT", b"LOAD", source] => {
                self.load(source).map_or_else(|error| error, Reply::bulk)
            }
            [b"EVAL", source, count, rest @ ..] => {
                let outcome = self.load(source).and_then(|id| self.evaluate(&id, count, rest));
                outcome.unwrap_or_else(|error| error)
            }
            [b"EVALSHA", digest, count, rest @ ..] => {
                self.evaluate(digest, count, rest).unwrap_or_else(|error| error)
            }
            _ => self.store.run(words),
        }
    }

    /// Takes what was published since the last call, as a push for each subscriber.
    pub fn take_messages(&mut self) -> Vec<(ConnectionId, Reply)> {
        let mut pushes = Vec::new();
        for (channel, message) in self.store.published.drain(..) {
            let subscriptions = self.store.channels.iter().zip(&self.subscribers);
            for (_, &connection) in subscriptions.filter(|(name, _)| **name == channel) {
                let parts = [&b"message"[..], &channel, &message].map(Reply::bulk);
                pushes.push((connection, Reply::Push(parts.into())));
            }
        }
        pushes
    }

    /// Forgets a closed connection's subscriptions.
    pub fn disconnect(&mut self, connection: ConnectionId) {
        while let Some(at) = self.subscribers.iter().position(|&other| other == connection) {
            self.subscribers.remove(at);
            self.store.channels.remove(at);
        }
    }

    fn subscribe(&mut self, connection: ConnectionId, channel: &[u8]) -> Reply {
        let mut subscriptions = self.store.channels.iter().zip(&self.subscribers);
        if !subscriptions.any(|(name, &other)| name == channel && other == connection) {
            self.subscribers.push(connection);
            self.store.channels.push(channel.to_vec());
        }
        let count = self.subscribers.iter().filter(|&&other| other == connection).count();
        Reply::Push(vec![Reply::bulk("subscribe"), Reply::bulk(channel), Reply::count(count)])
    }

    fn load(&mut self, source: &[u8]) -> Result<script::Digest, Reply> {
        let digest = script::compile(source).map_err(|error| {
            assert!(self.store.lenient, "a script is malformed: {error}");
            Reply::error(format!("ERR Error compiling script: {error}"))
        })?;
        self.scripts.entry(digest).or_insert_with(|| source.to_vec());
        Ok(digest)
    }

    fn evaluate(&mut self, digest: &[u8], key_count: &[u8], words: &[&[u8]]) -> Outcome {
        let (digest, source) = self
            .scripts
            .get_key_value(digest)
            .ok_or_else(|| Reply::error("NOSCRIPT No matching script. Please use EVAL."))?;
        let (keys, arguments) =
            words.split_at_checked(integer(key_count)? as usize).ok_or_else(|| {
                Reply::error("ERR Number of keys can't be greater than number of args")
            })?;
        Ok(script::run((digest, source), keys, arguments, &mut self.store))
    }

    /// The named sections, or all of them if none is named.
    fn info(&self, wanted: &[&[u8]]) -> String {
        let uptime = (self.store.micros / 1_000_000 - self.started / 1_000_000).max(0);
        let fields = |section| match section {
            "Server" => format!(
                "redis_mode:standalone\r\nrun_id:{}\r\nuptime_in_seconds:{uptime}\r\n",
                self.run_id()
            ),
            "Memory" if self.can_evict => "maxmemory:1\r\nmaxmemory_policy:volatile-lru\r\n".into(),
            "Memory" => {
                format!(
                    "maxmemory:{}\r\nmaxmemory_policy:noeviction\r\n",
                    u8::from(self.store.full)
                )
            }
            "Persistence" => "loading:0\r\n".into(),
            "Stats" => format!("evicted_keys:{}\r\n", self.evicted),
            "Replication" => self.replication.info(),
            _ => "cluster_enabled:0\r\n".into(),
        };
        let is_wanted = |section: &&str| {
            wanted.is_empty()
                || wanted.iter().any(|name| name.eq_ignore_ascii_case(section.as_bytes()))
        };
        let sections = ["Server", "Memory", "Persistence", "Stats", "Replication", "Cluster"];
        let sections = sections.into_iter().filter(is_wanted);
        let texts: Vec<_> = sections.map(|name| format!("# {name}\r\n{}", fields(name))).collect();
        texts.join("\r\n")
    }
}
