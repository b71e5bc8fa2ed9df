//! Runs the network, starts nodes and clients, and keeps the agenda of faults and their ends.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use rand::{RngExt, SeedableRng};
use tokio::time::sleep_until;

use super::clock::Millis;
use super::faults::Kind;
use super::network::Route;
use super::node::{Keyspace, Node};
use super::process::Process;
use super::scenario::{Dice, Premise, pick};
use super::stage::Stage;
use crate::history::{Target, What};

pub(super) const MARK: &[u8] = b"__redlock:mark";

/// Something to do at a later time.
pub(super) enum Cue {
    Strike(Kind, Route),
    /// A partition that lasts as long as the storm.
    StandingPartition,
    Snapshot(usize),
    StartNode(usize, Keyspace),
    StartClient(usize),
    FreeMemory(usize),
    Heal(u64),
}

pub(super) struct Client {
    /// The servers that its next process will list.
    pub list: Vec<usize>,
    pub process: Option<Arc<Process>>,
    lives: usize,
}

pub(super) struct Director {
    pub stage: Arc<Stage>,
    pub dice: Dice,
    pub clients: Vec<Client>,
    /// Each server's last snapshot.
    pub snapshots: Vec<Keyspace>,
    /// Whether any client has listed the spare server.
    pub swapping: bool,
    pub ambushes: usize,
    /// By time, then by serial number.
    agenda: BTreeMap<(Millis, u64), Cue>,
    /// The faults that last until a node is repaired, with that node.
    forgotten: Vec<(u64, usize)>,
    serial: u64,
}

impl Director {
    /// Plans the start of every node and client, and the faults that wait for no command.
    pub fn new(stage: Arc<Stage>, dice: Dice) -> Self {
        let scenario = &stage.scenario;
        let client = |_| Client { list: (0..scenario.nodes).collect(), process: None, lives: 0 };
        let mut director = Self {
            stage: stage.clone(),
            dice,
            clients: scenario.client_clocks.iter().map(client).collect(),
            snapshots: vec![Keyspace::default(); scenario.nodes + 1],
            swapping: false,
            ambushes: 0,
            agenda: BTreeMap::new(),
            forgotten: Vec::new(),
            serial: 0,
        };
        director.plan_first_contact();
        if scenario.standing_partition {
            director.cue(scenario.storm / 8, Cue::StandingPartition);
        }
        let mut at = 0;
        while at < scenario.storm {
            let (kind, route) = (pick(&mut director.dice, &scenario.kinds), director.any_route());
            director.cue(at, Cue::Snapshot(route.node));
            let route = director.any_route();
            director.cue(at, Cue::Strike(kind, route));
            at += director.dice.random_range(0..=scenario.fault_gap);
        }
        director
    }

    fn plan_first_contact(&mut self) {
        for node in 0..self.snapshots.len() {
            let at = if self.dice.random_ratio(1, 6) { self.fault_length() } else { 0 };
            self.cue(at, Cue::StartNode(node, Keyspace::default()));
        }
        let spread = pick(&mut self.dice, &[0, 10, 100]);
        for client in 0..self.clients.len() {
            let at = self.dice.random_range(0..=spread);
            self.cue(at, Cue::StartClient(client));
        }
        self.aim_at_repair();
    }

    pub fn now(&self) -> Millis {
        self.stage.epoch.now()
    }

    pub fn majority(&self) -> usize {
        self.stage.scenario.nodes / 2 + 1
    }

    pub fn any_route(&mut self) -> Route {
        let client = self.dice.random_range(0..self.clients.len());
        Route { client, node: pick(&mut self.dice, &self.clients[client].list) }
    }

    pub fn cue(&mut self, at: Millis, cue: Cue) {
        self.serial += 1;
        self.agenda.insert((at, self.serial), cue);
    }

    /// When the last thing on the agenda is due.
    pub fn last_cue(&self) -> Option<Millis> {
        self.agenda.last_key_value().map(|((at, _), _)| *at)
    }

    /// Lets the world run until `end`.
    pub async fn run_until(&mut self, end: Millis) {
        let epoch = self.stage.epoch;
        let mut timer = pin!(sleep_until(epoch.instant(end)));
        poll_fn(|context| {
            let now = self.now();
            self.do_what_is_due(now);
            if now >= end {
                return Poll::Ready(());
            }
            let mut network = self.stage.network.lock();
            let next_cue = self.agenda.first_key_value().map(|((at, _), _)| *at);
            let next = network.next_due().into_iter().chain(next_cue).fold(end, Millis::min);
            network.driver = Some((context.waker().clone(), next));
            if timer.deadline() != epoch.instant(next) {
                timer.as_mut().reset(epoch.instant(next));
            }
            if timer.as_mut().poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
        self.note_repairs();
    }

    fn do_what_is_due(&mut self, now: Millis) {
        loop {
            while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= now) {
                let cue = entry.remove();
                self.follow(cue);
            }
            let tripped = self.stage.network.lock().deliver(now);
            match tripped {
                None => return,
                Some(route) if now < self.stage.scenario.storm => self.spring(route),
                Some(_) => {}
            }
        }
    }

    fn follow(&mut self, cue: Cue) {
        match cue {
            Cue::Strike(kind, route) => {
                self.note_repairs();
                self.strike(kind, route);
            }
            Cue::StandingPartition => self.partition(self.stage.scenario.storm),
            Cue::Snapshot(node) => {
                if let Some(keys) = self.on_node(node, |node| node.snapshot()) {
                    self.snapshots[node] = keys;
                }
            }
            Cue::StartNode(node, keys) => {
                let server = &mut self.stage.network.lock().servers[node];
                let micros = server.clock.read(self.now()).as_micros() as i64;
                let node = server.node.insert(Node::start(self.dice.random(), keys, micros));
                node.limit_scans(self.stage.scenario.scan_page);
            }
            Cue::StartClient(number) => {
                let (client, dice) = (&mut self.clients[number], Dice::from_rng(&mut self.dice));
                client.process =
                    Some(Process::start(&self.stage, number, client.lives, &client.list, dice));
                client.lives += 1;
            }
            Cue::FreeMemory(node) => drop(self.on_node(node, |node| node.set_memory_full(false))),
            Cue::Heal(id) => self.stage.note(What::Healed(id)),
        }
    }

    /// Acts on a node, unless it is down.
    pub fn on_node<T>(&self, node: usize, act: impl FnOnce(&mut Node) -> T) -> Option<T> {
        self.stage.network.lock().servers[node].node_at(self.now()).map(act)
    }

    /// Acts on a client's process, unless it has none.
    pub fn on_client(&self, client: usize, act: impl FnOnce(&Process)) {
        self.clients[client].process.as_deref().map(act);
    }

    /// Kills a client's process, if it has one, and starts another at `back`.
    pub fn restart_client(&mut self, client: usize, back: Millis) {
        if let Some(process) = self.clients[client].process.take() {
            process.kill();
            self.lasts("kill", Target::Client(client), back);
            self.cue(back, Cue::StartClient(client));
        }
    }

    /// Whether a node's mark says that this run of it may vote.
    pub fn is_repaired(&self, node: usize) -> bool {
        let admitted = |node: &mut Node| {
            let mark: serde_json::Value = serde_json::from_slice(node.string(MARK)?).ok()?;
            Some(mark["run"] == node.run_id() && mark["in"].is_object())
        };
        self.on_node(node, admitted).flatten() == Some(true)
    }

    /// Whether `node` can lose its data within the run's premise: fewer than a majority unrepaired.
    /// From the start of a swap, node 0 and the spare count as one node that is never repaired.
    pub fn may_lose(&self, node: usize) -> bool {
        let nodes = self.stage.scenario.nodes;
        let sound = |other| !(self.swapping && other == 0) && self.is_repaired(other);
        let others = (0..nodes).filter(|&other| other != node % nodes);
        let sound_others = others.filter(|&other| sound(other)).count();
        nodes - sound_others < self.majority()
            || self.stage.scenario.premise == Premise::MajorityLoss
    }

    /// Records a fault that begins now and ends at `until`.
    pub fn lasts(&mut self, kind: &str, on: Target, until: Millis) {
        let id = self.begin(kind, on);
        self.cue(until, Cue::Heal(id));
    }

    pub fn lasts_until_repaired(&mut self, kind: &str, node: usize) {
        let id = self.begin(kind, Target::Node(node));
        self.forgotten.push((id, node));
    }

    fn begin(&mut self, kind: &str, on: Target) -> u64 {
        self.serial += 1;
        self.stage.note(What::Fault { id: self.serial, kind: kind.into(), on });
        self.serial
    }

    fn note_repairs(&mut self) {
        for (id, node) in std::mem::take(&mut self.forgotten) {
            match self.is_repaired(node) {
                true => self.stage.note(What::Healed(id)),
                false => self.forgotten.push((id, node)),
            }
        }
    }
}
