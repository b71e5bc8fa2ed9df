//! The faults: what each one does, and how it ends.

use std::time::Duration;

use rand::RngExt;
use rand::seq::SliceRandom;

use super::clock::Millis;
use super::director::{Cue, Director};
use super::network::Route;
use super::node::Keyspace;
use super::process::Stall;
use super::scenario::pick;
use crate::history::Target;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Restart,
    RestartFromSnapshot,
    Flush,
    Swap,
    Freeze,
    ScriptFlush,
    FullMemory,
    Cut,
    Partition,
    Delay,
    Reset,
    StallClient,
    KillClient,
    /// Waits for a command of a round, and strikes right after it.
    Ambush,
    ClockJump,
}

impl Kind {
    pub const FORGETTING: [Self; 3] = [Self::Flush, Self::Restart, Self::RestartFromSnapshot];

    /// The kinds that keep the clock bound.
    pub const ALL: [Self; 14] = [
        Self::Restart,
        Self::RestartFromSnapshot,
        Self::Flush,
        Self::Swap,
        Self::Freeze,
        Self::ScriptFlush,
        Self::FullMemory,
        Self::Cut,
        Self::Partition,
        Self::Delay,
        Self::Reset,
        Self::StallClient,
        Self::KillClient,
        Self::Ambush,
    ];
}

impl Director {
    /// Begins a fault on the client, the node or the link of `route`, unless it would go beyond
    /// what the library promises to survive.
    pub(super) fn strike(&mut self, kind: Kind, route: Route) {
        let Route { client, node } = route;
        let (now, until) = (self.now(), self.now() + self.fault_length());
        match kind {
            Kind::Restart | Kind::RestartFromSnapshot | Kind::Flush => self.forget(kind, node),
            Kind::Swap => self.swap(client),
            Kind::Ambush => self.aim_at_round(),
            Kind::Freeze => {
                postpone(&mut self.stage.network.lock().servers[node].frozen_until, until);
                self.lasts("freeze", Target::Node(node), until);
            }
            Kind::ScriptFlush => {
                self.on_node(node, |node| node.flush_scripts());
                self.lasts("script flush", Target::Node(node), now);
            }
            Kind::FullMemory => {
                self.on_node(node, |node| node.set_memory_full(true));
                self.cue(until, Cue::FreeMemory(node));
                self.lasts("full memory", Target::Node(node), until);
            }
            Kind::Cut => {
                let directions =
                    pick(&mut self.dice, &[[true, false], [false, true], [true, true]]);
                self.cut(route, directions, until);
            }
            Kind::Partition => self.partition(until),
            Kind::Delay => {
                let link = &mut self.stage.network.lock().links[client][node];
                (link.slow_until, link.slowness) = (until, (until - now) / 4);
            }
            Kind::Reset => {
                let late = self.dice.random_bool(0.7).then_some(until);
                self.stage.network.lock().reset(|other| other == route, late);
                let name = if late.is_some() { "reset, data late" } else { "reset" };
                self.lasts(name, Target::Link { client, node }, late.unwrap_or(now));
            }
            Kind::StallClient => {
                let (after_polls, whole_process) =
                    (self.dice.random_range(0..8), self.dice.random());
                self.on_client(client, |process| {
                    process.stall(Stall { after_polls, until, whole_process })
                });
                self.lasts("stall", Target::Client(client), until);
            }
            Kind::KillClient => {
                let back = now + self.fault_length() / 4;
                self.restart_client(client, back);
            }
            Kind::ClockJump => {
                let jump = Duration::from_millis(pick(&mut self.dice, &[50, 2_000, 86_400_000]));
                let mut network = self.stage.network.lock();
                let origin = &mut network.servers[node].clock.origin;
                *origin = if self.dice.random() { *origin + jump } else { *origin - jump };
                drop(network);
                self.lasts("clock jump", Target::Node(node), now);
            }
        }
        if kind == Kind::Delay {
            self.lasts("delay", Target::Link { client, node }, until);
        }
    }

    /// From a few milliseconds to the scenario's longest, each order of size about as likely.
    pub(super) fn fault_length(&mut self) -> Millis {
        let most = self.stage.scenario.longest_fault >> pick(&mut self.dice, &[0, 0, 2, 4]);
        self.dice.random_range(1..=most)
    }

    /// Holds back what is sent to the node, to the client, or both.
    pub(super) fn cut(
        &mut self,
        Route { client, node }: Route,
        directions: [bool; 2],
        until: Millis,
    ) {
        for direction in (0..2).filter(|&direction| directions[direction]) {
            postpone(
                &mut self.stage.network.lock().links[client][node].cut_until[direction],
                until,
            );
        }
        let name = if directions == [true; 2] { "cut" } else { "one-way cut" };
        self.lasts(name, Target::Link { client, node }, until);
    }

    /// Leaves each client a bare majority of its own. One may be spared, so that repairs go on.
    pub(super) fn partition(&mut self, until: Millis) {
        let spared = self.dice.random_range(0..=self.clients.len());
        for client in (0..self.clients.len()).filter(|&client| client != spared) {
            let mut nodes = self.clients[client].list.clone();
            nodes.shuffle(&mut self.dice);
            for &node in &nodes[self.majority()..] {
                self.cut(Route { client, node }, [true; 2], until);
            }
        }
    }

    fn forget(&mut self, kind: Kind, node: usize) {
        if !self.may_lose(node) || self.on_node(node, |_| ()).is_none() {
            return;
        }
        let (name, keys) = match kind {
            Kind::Flush => ("flush", None),
            Kind::Restart => ("restart", Some(Keyspace::default())),
            _ => ("restart from a snapshot", Some(self.snapshots[node].clone())),
        };
        match keys {
            None => drop(self.on_node(node, |node| node.flush())),
            Some(keys) => {
                self.stage.network.lock().stop(node);
                let back = self.now() + self.fault_length() / pick(&mut self.dice, &[1, 50]);
                self.cue(back, Cue::StartNode(node, keys));
            }
        }
        self.lasts_until_repaired(name, node);
        self.aim_at_repair();
    }

    /// Moves a client to a list in which the spare server replaces node 0, or back again.
    fn swap(&mut self, client: usize) {
        if !self.may_lose(0) {
            return;
        }
        self.swapping = true;
        let first = &mut self.clients[client].list[0];
        *first = self.stage.scenario.nodes - *first;
        self.lasts("node swap", Target::Client(client), self.now());
        self.restart_client(client, self.now());
        self.aim_at_repair();
    }
}

fn postpone(end: &mut Millis, until: Millis) {
    *end = until.max(*end);
}
