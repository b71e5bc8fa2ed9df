//! Faults of the network.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::{Kind, postpone};
use crate::history::Target;
use crate::sim::clock::Millis;
use crate::sim::director::{Cue, Director};
use crate::sim::network::Route;
use crate::sim::premise::majority;
use crate::sim::scenario::pick;

impl Director {
    /// Holds back what is sent to the node, to the client, or both.
    pub fn cut(&mut self, route: Route, directions: [bool; 2], until: Millis) {
        let Route { client, node } = route;
        for direction in (0..2).filter(|&direction| directions[direction]) {
            let mut network = self.stage.network.lock();
            postpone(&mut network.links[client][node].cut_until[direction], until);
        }
        let name = if directions == [true; 2] { "cut" } else { "one-way cut" };
        self.lasts(name, Target::Link { client, node }, until);
    }

    pub(super) fn isolate(&mut self, client: usize, until: Millis) {
        for node in self.clients[client].list.clone() {
            self.cut(Route { client, node }, [true; 2], until);
        }
    }

    /// Leaves each client a bare majority of its own. One may be spared, so that repairs go on.
    pub fn partition(&mut self, until: Millis) {
        let spared = self.dice.random_range(0..=self.clients.len());
        for client in 0..self.clients.len() {
            if client == spared || !self.may_disturb(client) {
                continue;
            }
            let mut nodes = self.clients[client].list.clone();
            nodes.shuffle(&mut self.dice);
            for &node in &nodes[majority(&nodes)..] {
                self.cut(Route { client, node }, [true; 2], until);
            }
        }
    }

    /// Leaves the first two clients only the middle one of three nodes in common, and has that forget
    /// a few times. Any other client can repair it.
    pub(super) fn pivot(&mut self) {
        let now = self.now();
        for (client, node) in [(0, 2), (1, 0)] {
            self.cut(Route { client, node }, [true; 2], now + 1_000);
        }
        for after in [250, 500, 750] {
            let ways = [Kind::Demote, Kind::Restart, Kind::RestartFromSnapshot];
            let way = pick(&mut self.dice, &ways);
            self.cue(now + after, Cue::Strike(way, Route { client: 0, node: 1 }));
        }
    }

    /// The same for the first and the third client. Each time, what the first sends to its other node
    /// is held up from well before the loss until after the repair, so that one round outlasts both.
    pub(super) fn hold_up_rounds(&mut self) {
        let now = self.now();
        for (client, node) in [(0, 2), (2, 0)] {
            self.cut(Route { client, node }, [true; 2], now + 2_000);
        }
        for at in (now + 200..now + 2_000).step_by(400) {
            let way = pick(&mut self.dice, &[Kind::Restart, Kind::RestartFromSnapshot]);
            self.cue(at, Cue::HoldUp(Route { client: 0, node: 0 }, at + 250));
            self.cue(at + 80, Cue::Strike(way, Route { client: 0, node: 1 }));
        }
    }

    pub(super) fn delay(&mut self, route: Route, until: Millis) {
        self.slow_link(route, (until - self.now()) / 4, until);
    }

    /// Makes a client's rounds take longer than a turn, but far less than a TTL.
    pub(super) fn lag(&mut self, client: usize) {
        for node in self.clients[client].list.clone() {
            self.slow_link(Route { client, node }, 30, self.stage.scenario.storm);
        }
    }

    fn slow_link(&mut self, Route { client, node }: Route, slowness: Millis, until: Millis) {
        let mut network = self.stage.network.lock();
        let link = &mut network.links[client][node];
        (link.slow_until, link.slowness) = (until, slowness);
        drop(network);
        self.lasts("delay", Target::Link { client, node }, until);
    }

    /// Breaks the connections on `route`. What was sent may still arrive, at `until`.
    pub(super) fn disconnect(&mut self, route: Route, until: Millis) {
        let Route { client, node } = route;
        let late = self.dice.random_bool(0.7).then_some(until);
        self.stage.network.lock().reset(|other| other == route, late);
        let name = if late.is_some() { "disconnect with late data" } else { "disconnect" };
        self.lasts(name, Target::Link { client, node }, late.unwrap_or(self.now()));
    }
}
