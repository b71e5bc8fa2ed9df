//! A power cut: every node or a majority restarts empty, once, at an awkward time.
//!
//! Random faults come to these cases only once in thousands of runs, since each needs a long lease,
//! a rival that waits for it, and quiet afterwards.

use rand::RngExt;

use super::Kind;
use crate::sim::clock::Millis;
use crate::sim::director::{Cue, Director};
use crate::sim::network::Route;
use crate::sim::premise::majority;
use crate::sim::process::{Stall, Tasks};

/// A little longer than the pause of a recovery.
pub(super) const SILENCE: Millis = 2_600;

impl Director {
    pub(super) fn cut_power(&mut self, route: Route) {
        let (client, now) = (route.client, self.now());
        match self.dice.random_range(0..6) {
            // The rest follows when the ambush is sprung.
            0 => return self.aim_at_round(),
            1 => self.aim_at_report(),
            2 => self.cut_off_unknown(client, now + SILENCE),
            3 => {
                // It is back in time, so the pause must last, even if the clocks are set back.
                // So must a `restart_delay`, under which it may stay away.
                let is_delayed = !self.stage.scenario.restart_delay.is_zero();
                self.cut_off_unknown(client, now + if is_delayed { SILENCE } else { 800 });
                self.cue(now + 300, Cue::AllClocksBack);
            }
            4 => self.lose_the_renewals(client, now),
            _ => {
                self.restart_client(client, now + 100);
                self.cue(now + 300, Cue::Strike(Kind::Forget, route));
            }
        }
        self.restart_every_node(client, now);
    }

    /// Stalls or cuts off whoever was last granted a lock, so that only its witnesses can speak for it.
    pub(super) fn cut_power_behind_a_holder(&mut self) {
        let (holder, now) = (self.holder(), self.now());
        let until = now + SILENCE;
        if self.dice.random() {
            self.isolate(holder, until);
        } else {
            self.stall_now(holder, until);
        }
        self.restart_every_node(holder, now);
    }

    /// Restarts a bare majority. The other nodes are frozen until it has been founded again.
    pub(super) fn cut_power_to_a_majority(&mut self, client: usize) {
        let (nodes, now) = (self.lists.current().to_vec(), self.now());
        let (restarted, frozen) = nodes.split_at(majority(&nodes));
        frozen.iter().for_each(|&node| self.freeze(node, now + 2 * SILENCE));
        self.restart_nodes(client, restarted, now);
    }

    /// Keeps a client from its next step for a whole recovery. In one, it hears no more from the
    /// nodes. Before one, its callers stall with the votes in hand, and the nodes then forget.
    pub(super) fn silence(&mut self, client: usize) {
        let until = self.now() + SILENCE;
        if self.is_recovering() {
            for node in self.clients[client].list.clone() {
                self.cut(Route { client, node }, [false, true], until);
            }
        } else {
            self.stall_as(client, Stall { after_polls: 0, until, stops: Tasks::Callers });
            self.restart_every_node(client, self.now() + 15);
        }
    }

    /// Once a client has reported, it loses a minority and renews on the rest. Just before the pause
    /// ends it is cut off from those too, and as many of them restart again. The others may be hidden
    /// from its rival.
    fn lose_the_renewals(&mut self, client: usize, now: Millis) {
        let nodes = self.lists.current().to_vec();
        let (minority, again, until) = ((nodes.len() - 1) / 2, now + 1_900, now + 3 * SILENCE);
        let hides = self.dice.random();
        for (position, &node) in nodes.iter().enumerate() {
            let route = Route { client, node };
            self.cue(if position < minority { now + 500 } else { again }, Cue::Cut(route, until));
            if (minority..2 * minority).contains(&position) {
                self.cue(again, Cue::Strike(Kind::Restart, route));
            } else if hides && position >= minority && nodes.len() > 2 {
                let rival = (client + 1) % self.clients.len();
                self.cue(now + 500, Cue::Cut(Route { client: rival, node }, until));
            }
        }
    }

    /// Cuts a client off, and kills the others, so that nobody is left who knows of it.
    fn cut_off_unknown(&mut self, client: usize, until: Millis) {
        self.isolate(client, until);
        let others = (0..self.clients.len()).filter(|&other| other != client);
        others.for_each(|other| self.restart_client(other, self.now() + 100));
    }

    pub(super) fn restart_every_node(&mut self, client: usize, at: Millis) {
        let nodes = self.lists.current().to_vec();
        self.restart_nodes(client, &nodes, at);
    }

    pub(super) fn restart_nodes(&mut self, client: usize, nodes: &[usize], at: Millis) {
        for &node in nodes {
            self.cue(at, Cue::Strike(Kind::Restart, Route { client, node }));
        }
    }
}
