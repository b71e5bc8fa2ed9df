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

/// The name of a delay with which a node still answers in time.
pub const SLIGHT_DELAY: &str = "slight delay";
/// The most that such a delay adds to a delivery, under the default node timeout or a longer one.
pub(super) const DISTANCE: Millis = 200;
/// The name of the fault of a node that runs, and that nobody can reach.
pub const UNREACHABLE: &str = "unreachable";

/// Nodes that nobody can reach, each with the id of its fault.
pub(super) struct Unreachable(Vec<(usize, u64)>);

impl Director {
    /// Breaks every connection to `nodes`, and refuses new ones. What is on the way is lost.
    pub(super) fn shut_off(&mut self, nodes: &[usize]) -> Unreachable {
        self.stage.network.lock().reset(|route| nodes.contains(&route.node), None);
        let shut_off = |&node: &usize| {
            self.refuse_connections(node, true);
            (node, self.begin(UNREACHABLE, Target::Node(node)))
        };
        Unreachable(nodes.iter().map(shut_off).collect())
    }

    pub(super) fn bring_back(&mut self, Unreachable(nodes): Unreachable) {
        for (node, fault) in nodes {
            self.refuse_connections(node, false);
            self.cue(self.now(), Cue::Heal(fault));
        }
    }

    fn refuse_connections(&self, node: usize, is_refused: bool) {
        let links = &mut self.stage.network.lock().links;
        links.iter_mut().for_each(|of_client| of_client[node].is_refused = is_refused);
    }

    pub(super) fn cut_from(&mut self, client: usize, nodes: &[usize], until: Millis) {
        nodes.iter().for_each(|&node| self.cut(Route { client, node }, [true; 2], until));
    }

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
        self.cut_from(client, &self.clients[client].list.clone(), until);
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
    /// again and again. Any other client can repair it.
    pub(super) fn pivot(&mut self) {
        let end = self.stage.scenario.storm;
        for (client, node) in [(0, 2), (1, 0)] {
            self.cut(Route { client, node }, [true; 2], end);
        }
        for at in (self.now() + 250..end).step_by(250) {
            let ways = [Kind::Demote, Kind::Restart, Kind::RestartFromSnapshot];
            let way = pick(&mut self.dice, &ways);
            self.cue(at, Cue::Strike(way, Route { client: 0, node: 1 }));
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

    pub(super) fn slow_link(
        &mut self,
        Route { client, node }: Route,
        slowness: Millis,
        until: Millis,
    ) {
        let mut network = self.stage.network.lock();
        let link = &mut network.links[client][node];
        (link.slow_until, link.slowness) = (until, slowness);
        drop(network);
        let timeout = self.stage.scenario.node_timeout;
        let is_slight = slowness <= DISTANCE
            && timeout.is_none_or(|timeout| u128::from(slowness) * 3 <= timeout.as_millis());
        self.lasts(
            if is_slight { SLIGHT_DELAY } else { "delay" },
            Target::Link { client, node },
            until,
        );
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
