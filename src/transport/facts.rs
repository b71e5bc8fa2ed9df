//! What a server says about itself in `INFO`, and whether that lets it vote.

use std::sync::Arc;

use parking_lot::Mutex;
use redis::Value;

use super::decode::unexpected;
use super::eviction::{Counters, Evictions, Record};
use crate::error::Problem;
use crate::settings::Settings;

/// What a server says about itself. A change gives the node a new stamp.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Facts {
    /// Its `run_id`, which every start changes. Unknown without `INFO`.
    pub run: Option<String>,
    /// Its `master_replid`, which changes when it is promoted, and when it gains its first replica
    /// or has long been without.
    pub replication: Option<String>,
    /// Whether it has been promoted since it last gained a first replica.
    pub promoted: bool,
    /// Unknown without `INFO`, and where eviction is allowed. Its counters are the latest, but their
    /// ordinary rise is no change.
    pub evictions: Option<Evictions>,
    /// Whether it can wake waiters.
    pub notifies: bool,
    /// Its epoch in a Cluster, which rises when it is given a slot; else zero.
    pub epoch: u64,
}

/// The fields of `INFO` that matter. A reply with one section has only some of them.
#[derive(Default)]
struct Fields<'a> {
    run: Option<&'a str>,
    role: Option<&'a str>,
    replication: Option<&'a str>,
    earlier_replication: Option<&'a str>,
    replicas: Option<&'a str>,
    backlog: Option<&'a str>,
    memory_limit: Option<&'a str>,
    policy: Option<&'a str>,
    evicted: Option<&'a str>,
    commands: Option<&'a str>,
    connections: Option<&'a str>,
    epoch: Option<&'a str>,
    silent_replicas: u32,
}

impl<'a> Fields<'a> {
    fn of(reply: &'a Value) -> Self {
        let mut fields = Self::default();
        let Value::BulkString(text) = reply else { return fields };
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', text).chain([text.len()]) {
            let line = text[std::mem::replace(&mut start, end + 1)..end].trim_ascii_end();
            let Some(colon) = memchr::memchr(b':', line) else { continue };
            // Only the values that matter are read as text. Paths need not be UTF-8.
            let value = || str::from_utf8(&line[colon + 1..]).ok();
            let field = match &line[..colon] {
                b"run_id" => &mut fields.run,
                b"role" => &mut fields.role,
                b"master_replid" => &mut fields.replication,
                b"master_replid2" => &mut fields.earlier_replication,
                b"connected_slaves" => &mut fields.replicas,
                b"repl_backlog_active" => &mut fields.backlog,
                b"maxmemory" => &mut fields.memory_limit,
                b"maxmemory_policy" => &mut fields.policy,
                b"evicted_keys" => &mut fields.evicted,
                b"total_commands_processed" => &mut fields.commands,
                b"total_connections_received" => &mut fields.connections,
                b"cluster_my_epoch" => &mut fields.epoch,
                name => {
                    let is_replica = name.starts_with(b"slave");
                    fields.silent_replicas +=
                        u32::from(is_replica && value().is_some_and(is_silent));
                    continue;
                }
            };
            *field = value();
        }
        fields
    }
}

/// Whether a replica's line shows that it has missed an acknowledgement. It sends one each second,
/// and `lag` counts the turns of the second since the last. A replica that is cut off stays
/// connected for `repl-timeout`, which is a minute.
fn is_silent(replica: &str) -> bool {
    number(replica.split(',').find_map(|field| field.strip_prefix("lag="))) > Some(1)
}

fn is_nonzero(field: Option<&str>) -> bool {
    field.is_some_and(|digits| digits.contains(|digit| digit != '0'))
}

fn number(field: Option<&str>) -> Option<u64> {
    field?.parse().ok()
}

/// What one connection knows of its server.
#[derive(Default)]
pub(super) struct Server {
    pub facts: Facts,
    /// Whether it has had a replica, or has been one, so that a failover is to be expected.
    pub replicates: bool,
    /// Whether it has a memory limit or an eviction policy, so that it is at most one setting away
    /// from evicting.
    may_evict: bool,
    /// Its `maxmemory-policy`, if it has both.
    policy: Option<String>,
    record: Arc<Mutex<Record>>,
    /// Its evictions when they last counted as a change.
    told: Evictions,
    /// How many replicas it has, and how many of those have stopped answering.
    pub replicas: u32,
    pub silent_replicas: u32,
}

impl Server {
    /// `record` is the node's, and outlasts the connection.
    pub fn new(record: Arc<Mutex<Record>>) -> Self {
        Self { record, ..Self::default() }
    }

    /// Whether it can forget at any moment, so that `INFO` must follow every batch.
    pub fn is_volatile(&self) -> bool {
        self.replicates || self.may_evict && self.facts.evictions.is_some()
    }

    /// How many resets of its statistics this client has seen.
    pub fn resets(&self) -> u64 {
        self.facts.evictions.as_ref().map_or(0, |evictions| evictions.resets)
    }

    /// The sections of `INFO` that show whether the server forgot without restarting. Each is a
    /// command of its own, since Redis 6.2 takes one at a time.
    pub fn sections(&self) -> &'static [&'static str] {
        match (&self.facts.replication, &self.facts.evictions) {
            (Some(_), Some(_)) => &["replication", "stats"],
            (Some(_), None) => &["replication"],
            (None, Some(_)) => &["stats"],
            (None, None) => &[],
        }
    }

    /// Takes in the reply to a whole `INFO`, and says whether the facts changed. With
    /// `allow_missing_info`, what is missing is taken on trust, and the rest is still checked.
    pub fn read_all(&mut self, reply: &Value, settings: &Settings) -> Result<bool, Problem> {
        if matches!(reply, Value::ServerError(error) if !matches!(error.code(), "NOPERM" | "ERR")) {
            return Err(unexpected(reply));
        }
        let fields = Fields::of(reply);
        let can_evict = self.read_limits(&fields);
        if !settings.allow_missing_info {
            match (reply, fields.run, fields.evicted) {
                (Value::ServerError(_), ..) => return Err(Problem::NoInfo),
                (_, None, _) => return Err(Problem::MissingInfo("run_id".into())),
                (.., None) if can_evict && !settings.allow_eviction => {
                    return Err(Problem::MissingInfo("evicted_keys".into()));
                }
                _ => {}
            }
        }
        let facts = &mut self.facts;
        let mut changed = facts.run.as_deref() != fields.run;
        facts.run = fields.run.map(str::to_owned);
        if fields.replication.is_none() {
            changed |= facts.replication.take().is_some();
        }
        if fields.evicted.is_none() {
            changed |= facts.evictions.take().is_some();
        }
        Ok(self.update(&fields, settings)? || changed)
    }

    /// Takes in the settings for memory, and says whether they let the server evict. One that is
    /// not shown is taken to.
    fn read_limits(&mut self, fields: &Fields<'_>) -> bool {
        let policy = Some(fields.policy.unwrap_or("unknown")).filter(|&name| name != "noeviction");
        let is_limited = fields.memory_limit != Some("0");
        self.may_evict = is_limited || policy.is_some();
        self.policy = policy.filter(|_| is_limited).map(|name| name.escape_debug().to_string());
        self.policy.is_some()
    }

    /// Takes in the reply for one of the [sections](Self::sections), for `INFO memory` or for
    /// `CLUSTER INFO`, and says whether the facts changed.
    pub fn read_section(&mut self, reply: &Value, settings: &Settings) -> Result<bool, Problem> {
        match reply {
            Value::BulkString(_) => {
                let fields = Fields::of(reply);
                if fields.memory_limit.is_some() {
                    self.read_limits(&fields);
                }
                self.update(&fields, settings)
            }
            _ => Err(match unexpected(reply) {
                Problem::Permission(_) => Problem::NoInfo,
                other => other,
            }),
        }
    }

    fn update(&mut self, fields: &Fields<'_>, settings: &Settings) -> Result<bool, Problem> {
        if fields.role.is_some_and(|role| role != "master") {
            return Err(Problem::Replica);
        }
        let (facts, mut changed) = (&mut self.facts, false);
        if let Some(id) = fields.replication {
            let promoted = is_nonzero(fields.earlier_replication);
            if (facts.replication.as_deref(), facts.promoted) != (Some(id), promoted) {
                (facts.replication, facts.promoted, changed) = (Some(id.into()), promoted, true);
            }
            self.replicates |=
                promoted || is_nonzero(fields.replicas) || is_nonzero(fields.backlog);
            self.replicas = fields.replicas.and_then(|count| count.parse().ok()).unwrap_or(0);
            self.silent_replicas = fields.silent_replicas;
        }
        if let Some(epoch) = fields.epoch.and_then(|epoch| epoch.parse().ok()) {
            changed |= std::mem::replace(&mut facts.epoch, epoch) != epoch;
        }
        if let Some(count) = number(fields.evicted).filter(|_| !settings.allow_eviction) {
            let [commands, connections] =
                [fields.commands, fields.connections].map(|field| number(field).unwrap_or(0));
            let (mut record, now) = (self.record.lock(), settings.now());
            let counters = Counters { commands, connections };
            let evictions = record.read(count, counters, self.policy.as_deref(), now);
            if let Some(policy) = self.policy.as_ref().filter(|_| record.keeps_evicting(now)) {
                return Err(Problem::Evicts(policy.clone()));
            }
            if facts.evictions.is_none() || evictions.is_news(&self.told) {
                (self.told, changed) = (evictions.clone(), true);
            }
            facts.evictions = Some(evictions);
        }
        Ok(changed)
    }
}
