//! Runs the network, starts nodes and clients, and keeps the agenda of faults and their ends.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use rand::{RngExt, SeedableRng};
use tokio::time::sleep_until;

use super::clock::Millis;
use super::faults::{Kind, Machine, Operator, Resize, Trap};
use super::lists::Lists;
use super::network::Route;
use super::node::{Keyspace, Node};
use super::process::Process;
use super::recoveries::{Recovery, Wipe};
use super::scenario::{Dice, pick};
use super::stage::Stage;
use crate::history::{Target, What};

/// Something to do at a later time.
pub(super) enum Cue {
    Strike(Kind, Route),
    /// A fault on whichever client and node there are by then.
    StrikeAnywhere(Kind),
    /// A partition that lasts as long as the storm.
    StandingPartition,
    /// A node saves a snapshot, and some replicas catch up.
    Copy,
    StartNode(usize, Keyspace),
    /// A promoted replica takes over a node's address.
    TakeOver(usize, Box<Node>),
    Resync(usize),
    Promote(usize),
    FreeMemory(usize),
    StartClient(usize),
    /// A client gets the current list.
    Update(usize),
    AwaitReset,
    /// A client gets the list that a resize leads to.
    Redeploy(usize),
    GoOnResizing,
    SplitOffSpares,
    /// A link is cut both ways until then.
    Cut(Route, Millis),
    /// What a client sends on a link waits until then.
    HoldUp(Route, Millis),
    AllClocksBack,
    /// It holds up nothing, and so does not put off the calm.
    WatchRecovery,
    Heal(u64),
    /// The next step of an aimed fault.
    Step(Box<dyn FnOnce(&mut Director)>),
}

pub(super) struct Client {
    /// The servers that its next process will list.
    pub list: Vec<usize>,
    /// Which of their names it uses.
    pub naming: usize,
    pub process: Option<Arc<Process>>,
    /// Whether it stays down until it is given another list.
    pub is_stopped: bool,
    lives: usize,
}

pub(super) struct Director {
    pub stage: Arc<Stage>,
    pub dice: Dice,
    pub clients: Vec<Client>,
    /// One for each server.
    pub machines: Vec<Machine>,
    /// Every process that has been started, the operator's too.
    pub processes: Vec<Arc<Process>>,
    pub operator: Operator,
    pub resize: Option<Resize>,
    pub wipes: Vec<Wipe>,
    pub recoveries: Vec<Recovery>,
    pub lists: Lists,
    /// How often the servers have been given other names.
    pub naming: usize,
    /// By how much the nodes' clocks have been set back, in all.
    pub setback: Millis,
    /// The deployments that have had a majority.
    pub established: Vec<u64>,
    /// Whether the run has ended in a state from which no progress is promised.
    pub is_stranded: bool,
    /// Whether the calm began with a recovery that a contest for seats made necessary.
    pub was_unseated: bool,
    /// The step after which each ambush was sprung.
    pub ambushes: Vec<&'static str>,
    /// The step at which the next is aimed.
    pub aimed_at: &'static str,
    /// What an aimed fault does at the tripwire, in place of an ambush.
    pub trap: Option<Trap>,
    /// By time, then by serial number.
    agenda: BTreeMap<(Millis, u64), Cue>,
    serial: u64,
}

impl Director {
    /// Plans the start of every node and client, and the faults that wait for no command.
    pub fn new(stage: Arc<Stage>, dice: Dice) -> Self {
        let scenario = &stage.scenario;
        let lists = Lists::new(scenario.nodes, scenario.node_clocks.len());
        let client = |_| Client {
            list: lists.current().to_vec(),
            naming: 0,
            process: None,
            is_stopped: false,
            lives: 0,
        };
        let mut director = Self {
            stage: stage.clone(),
            dice,
            clients: (0..scenario.clients).map(client).collect(),
            machines: scenario.node_clocks.iter().map(|_| Machine::new()).collect(),
            processes: Vec::new(),
            operator: Operator::default(),
            resize: None,
            wipes: Vec::new(),
            recoveries: Vec::new(),
            lists,
            naming: 0,
            setback: 0,
            established: Vec::new(),
            is_stranded: false,
            was_unseated: false,
            ambushes: Vec::new(),
            aimed_at: "",
            trap: None,
            agenda: BTreeMap::new(),
            serial: 0,
        };
        director.plan_first_contact();
        if scenario.standing_partition {
            director.cue(scenario.lead_in.max(scenario.storm / 8), Cue::StandingPartition);
        }
        if scenario.blackout {
            let at = scenario.lead_in + director.dice.random_range(0..1_000);
            director.cue(at, Cue::StrikeAnywhere(Kind::Blackout));
        }
        let mut at = scenario.lead_in;
        director.cue(at / 2, Cue::Copy);
        while at < scenario.storm {
            let kind = pick(&mut director.dice, &scenario.kinds);
            director.cue(at, Cue::Copy);
            director.cue(at, Cue::StrikeAnywhere(kind));
            at += director.dice.random_range(0..=scenario.fault_gap);
        }
        director
    }

    fn plan_first_contact(&mut self) {
        for node in 0..self.machines.len() {
            let is_late = self.stage.scenario.lead_in == 0 && self.dice.random_ratio(1, 6);
            let at = if is_late { self.fault_length() } else { 0 };
            self.wipes.push(Wipe { node, at: 0, back: Some(at) });
            self.cue(at, Cue::StartNode(node, Keyspace::default()));
        }
        let scenario = &self.stage.scenario;
        if scenario.kinds.contains(&Kind::Spoil)
            && scenario.nodes >= 3
            && self.dice.random_ratio(1, 4)
        {
            self.disable_from_the_start(0);
        }
        let spread = pick(&mut self.dice, &[0, 10, 100]);
        for client in 0..self.clients.len() {
            let at = self.dice.random_range(0..=spread);
            self.cue(at, Cue::StartClient(client));
        }
        if self.stage.scenario.lead_in == 0 {
            self.aim_at_repair();
        }
        self.watch_recovery();
    }

    pub fn now(&self) -> Millis {
        self.stage.epoch.now()
    }

    pub fn any_route(&mut self) -> Route {
        let client = self.dice.random_range(0..self.clients.len());
        Route { client, node: pick(&mut self.dice, &self.clients[client].list) }
    }

    pub fn cue(&mut self, at: Millis, cue: Cue) {
        self.serial += 1;
        self.agenda.insert((at, self.serial), cue);
    }

    pub fn after(&mut self, delay: Millis, step: impl FnOnce(&mut Self) + 'static) {
        self.cue(self.now() + delay, Cue::Step(Box::new(step)));
    }

    /// When the last fault on the agenda, or its end, is due.
    pub fn last_cue(&self) -> Option<Millis> {
        let mut cues = self.agenda.iter().rev();
        cues.find(|(_, cue)| !matches!(cue, Cue::WatchRecovery)).map(|((at, _), _)| *at)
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
                Some(route) if self.trap.is_some() => self.try_trap(route),
                // A resize waits for its rollout, and so often outlasts the storm.
                Some(route) if now < self.stage.scenario.storm || self.resize.is_some() => {
                    self.spring(route)
                }
                Some(_) => {}
            }
        }
    }

    fn follow(&mut self, cue: Cue) {
        match cue {
            Cue::Strike(kind, route) => self.strike(kind, route),
            Cue::StrikeAnywhere(kind) => {
                let route = self.any_route();
                self.strike(kind, route);
            }
            Cue::StandingPartition => self.partition(self.stage.scenario.storm),
            Cue::Copy => {
                let route = self.any_route();
                self.take_snapshot(route.node);
                self.let_replicas_catch_up();
            }
            Cue::StartNode(node, keys) => self.start_node(node, keys),
            Cue::TakeOver(node, server) => self.install(node, *server),
            Cue::Resync(node) => self.resync(node),
            Cue::Promote(node) => self.promote(node),
            Cue::FreeMemory(node) => drop(self.on_node(node, |node| node.set_memory_full(false))),
            Cue::StartClient(client) => self.start_client(client),
            Cue::Update(client) => self.update(client),
            Cue::AwaitReset => self.await_reset(),
            Cue::Redeploy(client) => self.redeploy(client),
            Cue::GoOnResizing => self.go_on_resizing(),
            Cue::SplitOffSpares => self.split_off_spares(None),
            Cue::Cut(route, until) => self.cut(route, [true; 2], until),
            Cue::HoldUp(route, until) => self.cut(route, [true, false], until),
            Cue::AllClocksBack => self.set_all_clocks_back(),
            Cue::WatchRecovery => self.keep_watching_recovery(),
            Cue::Heal(id) => self.stage.note(What::Healed(id)),
            Cue::Step(step) => step(self),
        }
    }

    /// Acts on a node, unless it is down.
    pub fn on_node<T>(&self, node: usize, act: impl FnOnce(&mut Node) -> T) -> Option<T> {
        self.stage.network.lock().servers[node].node_at(self.now()).map(act)
    }

    fn start_client(&mut self, number: usize) {
        let Client { list, naming, lives, process: None, is_stopped: false } =
            &self.clients[number]
        else {
            return;
        };
        let (naming, lives) = (*naming, *lives);
        let process = self.new_process(number, &list.clone());
        process.start_workers(&process.build_client(naming), lives);
        let client = &mut self.clients[number];
        (client.process, client.lives) = (Some(process), lives + 1);
    }

    /// A process of a client, or of the operator, with no task yet.
    pub fn new_process(&mut self, client: usize, list: &[usize]) -> Arc<Process> {
        let is_unfit = self.lists.is_too_short(list) && self.resize.is_none();
        let dice = Dice::from_rng(&mut self.dice);
        let process = Process::new(&self.stage, self.processes.len(), client, list, is_unfit, dice);
        self.processes.push(process.clone());
        process
    }

    /// Starts another process of a client, while the last one finishes its work and exits.
    pub fn replace_client(&mut self, client: usize) {
        if let Some(process) = self.clients[client].process.take() {
            process.leave();
            self.lasts("clean exit", Target::Client(client), self.now());
        }
        self.start_client(client);
    }

    /// Kills a client's process, if it has one, and starts no other.
    pub fn stop_client(&mut self, number: usize) {
        let client = &mut self.clients[number];
        client.process.take().into_iter().for_each(|process| process.kill());
        client.is_stopped = true;
    }

    /// Kills a client's process, if it has one, and starts another at `back`.
    pub fn restart_client(&mut self, client: usize, back: Millis) {
        if let Some(process) = self.clients[client].process.take() {
            process.kill();
            self.lasts("kill", Target::Client(client), back);
        }
        self.cue(back, Cue::StartClient(client));
    }

    /// Records a fault that begins now and ends at `until`.
    pub fn lasts(&mut self, kind: &str, on: Target, until: Millis) {
        let id = self.begin(kind, on);
        self.cue(until, Cue::Heal(id));
    }

    /// Records a fault that begins now, and gives its id.
    pub fn begin(&mut self, kind: &str, on: Target) -> u64 {
        self.serial += 1;
        self.stage.note(What::Fault { id: self.serial, kind: kind.into(), on });
        self.serial
    }
}
