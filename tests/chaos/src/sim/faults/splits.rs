//! A resize that meets a split of the network, with one client and some nodes on the far side.
//!
//! Other partitions leave every client a majority of its list. Here the far side has too little to
//! be the deployment, but enough to be taken for one.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::Kind;
use crate::history::Target;
use crate::sim::clock::Millis;
use crate::sim::director::Director;
use crate::sim::network::Route;
use crate::sim::premise::majority;

/// Long enough for the far side to wait out the others' enrolments and found a deployment.
pub(super) const SPLIT: Millis = 8_000;

/// When the network splits, and who is then on the far side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// The longer list has been rolled out. The spares.
    BeforeTheCall,
    /// One old node has the mark of the resize, and its caller dies. That node and the spares.
    AtTheFirstMark,
    /// The resize is done. Some old nodes, which restart from a snapshot taken before it.
    Afterwards,
}

impl Director {
    pub fn split_off_spares(&mut self, and: Option<usize>) {
        let planned = self.lists.planned().unwrap_or_default().iter().copied();
        let spares = planned.filter(|node| !self.lists.current().contains(node));
        self.split(&Vec::from_iter(spares.chain(and)));
    }

    pub(super) fn split_off_old_nodes(&mut self, mut old: Vec<usize>) {
        old.shuffle(&mut self.dice);
        old.truncate(majority(&old));
        old.iter().for_each(|&node| self.wipe(Kind::RestartFromSnapshot, node));
        self.split(&old);
    }

    /// Leaves the first client only the `far` nodes, and the other clients only the rest.
    fn split(&mut self, far: &[usize]) {
        let until = self.now() + SPLIT;
        for client in 0..self.clients.len() {
            for node in self.clients[client].list.clone() {
                if far.contains(&node) != (client == 0) {
                    self.cut(Route { client, node }, [true; 2], until);
                }
            }
        }
        if self.dice.random_ratio(2, 3) {
            self.restart_client(0, self.now());
        }
        self.lasts("split", Target::Client(0), self.now());
    }
}
