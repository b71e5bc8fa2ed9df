//! Losses after which the leader of the recovery may not hear of a holder, or of its lease.
//!
//! In each the holder is running or is known, so it must keep its lock.

use rand::RngExt;

use super::ambush::is_reclaim;
use super::links::DISTANCE;
use super::power::SILENCE;
use crate::history::Target;
use crate::sim::clock::Millis;
use crate::sim::director::Director;
use crate::sim::network::Route;
use crate::sim::premise::majority;
use crate::sim::process::Dial;
use crate::sim::scenario::pick;

/// Longer than any of these faults takes to give a rival its chance.
const THROUGHOUT: Millis = 2 * SILENCE;

impl Director {
    pub(super) fn vanish_under_a_holder(&mut self) {
        let holder = self.holder();
        for &node in self.lists.current() {
            self.stage.network.lock().servers[node].vanishes = true;
        }
        self.lasts("servers vanish", Target::Client(self.clients.len()), self.now());
        self.restart_all_but(holder);
    }

    /// Of three clients, the one that is neither stalled nor replaced is the witness.
    pub(super) fn vanish_under_a_witness(&mut self) {
        // A witness looks at fixed intervals from its start.
        let delay = self.dice.random_range(0..2_000);
        self.after(delay, |director| {
            director.stall_now(director.holder(), director.now() + THROUGHOUT);
            director.vanish_under_a_holder();
        });
    }

    pub(super) fn hang_a_holder(&mut self) {
        let (holder, step) = (self.holder(), pick(&mut self.dice, &[Dial::Lookup, Dial::Connect]));
        self.clients[holder].process.iter().for_each(|process| process.hang(step));
        self.lasts("hang", Target::Client(holder), self.now());
        self.restart_all_but(holder);
    }

    /// The rival marks the nodes out, and they are then unreachable until the pause is over by their
    /// clocks. It has them back a moment before the holder does.
    pub(super) fn lose_the_pause(&mut self) {
        let (holder, moment) = (self.holder(), self.dice.random_range(100..600));
        self.isolate(holder, self.now() + SILENCE + moment);
        self.restart_all_but(holder);
        let marked = 300;
        self.after(marked, move |director| {
            let nodes = director.lists.current().to_vec();
            let away = director.shut_off(&nodes);
            director.after(SILENCE - marked, |director| director.bring_back(away));
        });
    }

    /// A bare majority restarts. A rival that reaches no other node sits out most of the pause, and
    /// dies. The next starts over a second later, and the other nodes are slow to answer it.
    pub(super) fn leave_a_distant_node(&mut self) {
        let (holder, nodes, now) = (self.holder(), self.lists.current().to_vec(), self.now());
        let (restarted, distant) = nodes.split_at(majority(&nodes));
        self.stall_now(holder, now + THROUGHOUT);
        self.restart_nodes(holder, restarted, now);
        let (rival, dies, starts) = (self.fresh_rival(holder), 1_900, now + 3_200);
        self.cut_from(rival, distant, now + dies);
        self.after(dies, move |director| director.restart_client(rival, starts));
        for &node in distant {
            self.slow_link(Route { client: rival, node }, DISTANCE, now + THROUGHOUT);
        }
    }

    /// The holder is back once the leader has scanned the nodes, but loses half of them as it begins
    /// to put its lease back. The other half restarts when the recovery could have ended.
    pub(super) fn lose_half_with_the_reports(&mut self) {
        let (holder, now) = (self.holder(), self.now());
        self.isolate(holder, now + 800);
        self.restart_every_node(holder, now);
        self.set_trap(is_reclaim, |director, Route { client, node }| {
            let (mut nodes, now) = (director.lists.current().to_vec(), director.now());
            nodes.sort_by_key(|&other| other != node);
            let (reported, missed) = nodes.split_at(nodes.len() / 2);
            director.cut_from(client, missed, now + THROUGHOUT);
            director.restart_nodes(client, reported, now + SILENCE);
            true
        });
        self.after(SILENCE, Self::remove_trap);
    }

    /// Restarts every node, and a rival of `holder`.
    fn restart_all_but(&mut self, holder: usize) {
        self.restart_every_node(holder, self.now());
        self.fresh_rival(holder);
    }
}
