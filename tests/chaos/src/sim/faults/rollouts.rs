//! Faults of configuration: clients that restart with other lists, or other names for the nodes.

use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use super::Kind;
use crate::history::Target;
use crate::sim::director::{Cue, Director};
use crate::sim::network::Route;

impl Director {
    /// Replaces one node with a spare, beginning with the list of `client`.
    pub(super) fn swap(&mut self, client: usize) {
        let mut list = self.lists.current().to_vec();
        let Some(spare) = self.lists.spares().next() else { return };
        let place = self.dice.random_range(0..list.len());
        let replaced = std::mem::replace(&mut list[place], spare);
        if !self.may_swap_to(&list) {
            return;
        }
        // With two nodes, a pair of replaced ones would be a whole deployment.
        if list.len() == 2 {
            self.retire_replaced();
        }
        if self.dice.random_ratio(1, 4) {
            self.retire(replaced);
        }
        self.operator.dismiss();
        self.lists.change_to(list);
        self.lasts("node swap", Target::Node(replaced), self.now());
        self.update(client);
        self.roll_out();
        self.aim_at_repair();
    }

    pub(super) fn retire_replaced(&mut self) {
        self.lists.replaced().into_iter().for_each(|node| self.retire(node));
    }

    pub(super) fn give_stale_list(&mut self, client: usize) {
        if let Some(list) = self.lists.former().choose(&mut self.dice).cloned() {
            self.misconfigure("stale list", client, list);
        }
    }

    pub(super) fn relapse(&mut self, route: Route) {
        for (step, kind) in (0..).zip([Kind::Swap, Kind::Swap, Kind::Swap, Kind::StaleList]) {
            self.cue(self.now() + 200 * step, Cue::Strike(kind, route));
        }
    }

    pub(super) fn give_short_list(&mut self, client: usize) {
        let mut list = self.lists.current().to_vec();
        list.shuffle(&mut self.dice);
        list.truncate(self.dice.random_range(0..list.len()));
        if !list.is_empty() && self.lists.is_too_short(&list) {
            self.misconfigure("short list", client, list);
        }
    }

    /// Gives every server a new name, beginning with the list of `client`.
    pub(super) fn rename(&mut self, client: usize) {
        if self.may_take_away() {
            self.naming += 1;
            self.lasts("other names", Target::Client(client), self.now());
            self.update(client);
            self.roll_out();
        }
    }

    /// Restarts a client with the current list and names, unless it has them.
    pub fn update(&mut self, number: usize) {
        let client = &mut self.clients[number];
        let is_current = client.list == self.lists.current() && client.naming == self.naming;
        if (!is_current || client.is_stopped) && !self.operator.is_resetting() {
            (client.list, client.naming) = (self.lists.current().to_vec(), self.naming);
            client.is_stopped = false;
            self.restart_client(number, self.now());
        }
    }

    /// Updates most clients, each in its own time.
    pub(super) fn roll_out(&mut self) {
        for client in 0..self.clients.len() {
            if self.dice.random_ratio(3, 4) {
                let at = self.now() + self.fault_length();
                self.cue(at, Cue::Update(client));
            }
        }
    }

    /// Restarts a client with a wrong list, which may be put right later. Another client keeps the
    /// current one.
    fn misconfigure(&mut self, name: &str, client: usize, list: Vec<usize>) {
        let is_current = |other: usize| self.clients[other].list == self.lists.current();
        if !self.may_use(&list) || !(0..self.clients.len()).any(|c| c != client && is_current(c)) {
            return;
        }
        self.clients[client].list = list;
        self.lasts(name, Target::Client(client), self.now());
        self.restart_client(client, self.now());
        self.aim_at_repair();
        if self.dice.random() {
            let at = self.now() + self.fault_length();
            self.cue(at, Cue::Update(client));
        }
    }
}
