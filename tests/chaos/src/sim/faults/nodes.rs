//! Faults of one server, and how a server starts and stops.

use std::time::Duration;

use rand::RngExt;
use rand::seq::SliceRandom;

use super::replicas::Replica;
use super::{Kind, postpone};
use crate::history::Target;
use crate::sim::clock::Millis;
use crate::sim::director::{Cue, Director};
use crate::sim::marks::OWN;
use crate::sim::network::Route;
use crate::sim::node::{Keyspace, Node};
use crate::sim::premise::{Doubt, majority};
use crate::sim::scenario::pick;

/// The most by which clocks are set back in one run. Keys last that much longer, and so does the run.
const MOST_SETBACK: Millis = 4_000;

/// The commands that a server may lack, each as often as it is likely.
const DISABLED: [&str; 6] = ["SCAN", "SCAN", "ZADD", "PTTL", "PEXPIRE", "DEL"];

/// The library's own keys that get rubbish, each as often as it is likely.
const SPOILED_KEYS: [&str; 12] = [
    "fence",
    "fence",
    "fence",
    "mark",
    "annex",
    "repair",
    "repairer",
    "waiting",
    "broken",
    "queue:alpha-0",
    "freed:pool-0",
    "slot:0:pool-0",
];

/// What the director knows of a server, from one run of it to the next.
#[derive(Debug)]
pub struct Machine {
    pub doubt: Option<Doubt>,
    /// Whether it has been given rubbish, or has had a command disabled.
    pub is_spoiled: bool,
    pub(super) replica: Option<Replica>,
    snapshot: Keyspace,
    /// How many more times it may evict. A third would rightly keep it out for longer than a run.
    evictions_left: u8,
    disabled: Option<&'static str>,
    /// Whether it has been stopped for good.
    is_retired: bool,
}

impl Machine {
    pub fn new() -> Self {
        Self {
            doubt: Some(Doubt::NEW),
            is_spoiled: false,
            replica: None,
            snapshot: Keyspace::default(),
            evictions_left: 2,
            disabled: None,
            is_retired: false,
        }
    }
}

impl Director {
    /// Starts a server on `keys`.
    pub fn start_node(&mut self, node: usize, keys: Keyspace) {
        let micros = self.stage.network.lock().servers[node].clock.read(self.now()).as_micros();
        let run_id: u128 = self.dice.random();
        let mut server = Node::start(run_id, keys, micros as i64);
        server.can_evict = run_id.is_multiple_of(2);
        self.install(node, server);
        if self.stage.scenario.replicated {
            self.attach(node);
        }
    }

    /// Makes `server` the one that answers at the address of `node`.
    pub fn install(&mut self, node: usize, mut server: Node) {
        let machine = &self.machines[node];
        server.limit_scans(self.stage.scenario.scan_page);
        machine.disabled.into_iter().for_each(|command| server.disable(command));
        self.stage.network.lock().servers[node].node = (!machine.is_retired).then_some(server);
        self.watch_recovery();
    }

    /// Ends a server's process, and says when the next one may be there.
    pub(super) fn stop_node(&mut self, node: usize) -> Millis {
        self.stage.network.lock().stop(node);
        self.machines[node].replica = None;
        let away = self.fault_length() / pick(&mut self.dice, &[1, 50]);
        self.now() + away.min(self.stage.scenario.longest_outage)
    }

    pub(super) fn retire(&mut self, node: usize) {
        self.stop_node(node);
        self.machines[node].is_retired = true;
    }

    pub fn take_snapshot(&mut self, node: usize) {
        if let Some(keys) = self.on_node(node, |node| node.snapshot()) {
            self.machines[node].snapshot = keys;
        }
    }

    /// Whether a node is up, and takes writes.
    pub fn is_serving(&self, node: usize) -> bool {
        let is_frozen = self.stage.network.lock().servers[node].frozen_until > self.now();
        !is_frozen && self.on_node(node, |node| node.takes_writes()) == Some(true)
    }

    pub(super) fn is_up(&self, node: usize) -> bool {
        self.on_node(node, |_| ()).is_some()
    }

    pub(super) fn wipe(&mut self, kind: Kind, node: usize) {
        if !self.may_lose(node) || !self.is_up(node) {
            return;
        }
        let evicts = self.machines[node].evictions_left > 0
            && self.on_node(node, |node| node.can_evict) == Some(true);
        let name = match kind {
            Kind::Flush if evicts => {
                self.machines[node].evictions_left -= 1;
                self.on_node(node, |node| node.evict());
                "eviction"
            }
            Kind::Flush => {
                self.on_node(node, |node| node.flush());
                "flush"
            }
            Kind::Restart => {
                self.restart_node(node, Keyspace::default());
                "restart"
            }
            _ => {
                self.restart_node(node, self.machines[node].snapshot.clone());
                "restart from a snapshot"
            }
        };
        self.doubt(name, node, true);
        self.aim_at_repair();
    }

    /// Wipes a majority or more, and often has `client` miss the pause that follows.
    pub(super) fn black_out(&mut self, client: usize) {
        let mut nodes =
            self.lists.seats_and_plan().max_by_key(|list| list.len()).unwrap_or_default().to_vec();
        nodes.shuffle(&mut self.dice);
        if self.dice.random_ratio(1, 3) {
            nodes.truncate(majority(&nodes));
        }
        let client = if self.may_disturb(client) { client } else { 0 };
        if self.may_disturb(client) {
            let until = self.now() + pick(&mut self.dice, &[500, 1_000, 2_500, 4_000]);
            match self.dice.random_range(0..5) {
                0 => self.stall(client, until),
                1 => self.isolate(client, until),
                2 => self.restart_client(client, until),
                _ => {}
            }
        }
        // Machines can come back with the wrong time.
        if self.dice.random_ratio(1, 10) {
            self.set_all_clocks_back();
        }
        let ways =
            pick::<&[Kind]>(&mut self.dice, &[&[Kind::Restart], &[Kind::Flush], &Kind::WIPING]);
        let spread = pick(&mut self.dice, &[0, 0, 5, 50]);
        for node in nodes {
            let (at, way) =
                (self.now() + self.dice.random_range(0..=spread), pick(&mut self.dice, ways));
            self.cue(at, Cue::Strike(way, Route { client, node }));
        }
        self.lasts("blackout", Target::Client(self.clients.len()), self.now());
    }

    fn restart_node(&mut self, node: usize, keys: Keyspace) {
        let back = self.stop_node(node);
        self.cue(back, Cue::StartNode(node, keys));
    }

    /// Has a node lack a command from the start, so that it may be among the founders.
    pub fn disable_from_the_start(&mut self, node: usize) {
        self.machines[node].disabled = Some(pick(&mut self.dice, &DISABLED));
        self.machines[node].is_spoiled = true;
        self.lasts("command disabled", Target::Node(node), self.now());
    }

    pub(super) fn spoil(&mut self, node: usize) {
        if !self.may_spoil(node) || !self.is_up(node) {
            return;
        }
        self.machines[node].is_spoiled = true;
        let name = if self.dice.random_ratio(1, 4) {
            self.machines[node].disabled = Some(pick(&mut self.dice, &DISABLED));
            self.take_snapshot(node);
            self.restart_node(node, self.machines[node].snapshot.clone());
            "command disabled"
        } else {
            let key = [OWN, pick(&mut self.dice, &SPOILED_KEYS)].concat();
            let text = pick(&mut self.dice, &[Some("abc"), Some("{}"), Some(""), None]);
            self.on_node(node, |node| node.plant_rubbish(&key, text));
            "rubbish"
        };
        self.lasts(name, Target::Node(node), self.now());
    }

    pub(super) fn freeze(&mut self, node: usize, until: Millis) {
        if self.may_take_away() {
            postpone(&mut self.stage.network.lock().servers[node].frozen_until, until);
            self.lasts("freeze", Target::Node(node), until);
        }
    }

    pub(super) fn flush_scripts(&mut self, node: usize) {
        self.on_node(node, |node| node.flush_scripts());
        self.lasts("script flush", Target::Node(node), self.now());
    }

    pub(super) fn fill_memory(&mut self, node: usize, until: Millis) {
        if self.may_take_away() {
            self.on_node(node, |node| node.set_memory_full(true));
            self.cue(until, Cue::FreeMemory(node));
            self.lasts("full memory", Target::Node(node), until);
        }
    }

    pub(super) fn jump_clock(&mut self, node: usize) {
        let jump = Duration::from_millis(pick(&mut self.dice, &[50, 2_000, 86_400_000]));
        let mut network = self.stage.network.lock();
        let origin = &mut network.servers[node].clock.origin;
        *origin = if self.dice.random() { *origin + jump } else { *origin - jump };
        drop(network);
        self.lasts("clock jump", Target::Node(node), self.now());
    }

    pub(super) fn set_clock_back(&mut self, node: usize) {
        let step = pick(&mut self.dice, &[50, 500, 1_000]);
        // A founding waits for the slowest node, so only a shared time source can hurry it.
        let is_shared = !self.stage.scenario.restart_delay.is_zero() && self.dice.random();
        self.step_clocks_back((!is_shared).then_some(node), step);
    }

    pub fn set_all_clocks_back(&mut self) {
        self.step_clocks_back(None, MOST_SETBACK);
    }

    /// Sets back the clock of one node, or of all. That only makes keys last longer, so it breaks no
    /// condition.
    fn step_clocks_back(&mut self, only: Option<usize>, step: Millis) {
        if self.setback + step <= MOST_SETBACK {
            self.setback += step;
            for (number, server) in self.stage.network.lock().servers.iter_mut().enumerate() {
                if only.is_none_or(|node| node == number) {
                    server.clock.origin -= Duration::from_millis(step);
                }
            }
            self.lasts("clock set back", Target::Node(only.unwrap_or(0)), self.now());
        }
    }
}
