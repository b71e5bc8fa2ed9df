//! Old seats that miss the end of a resize, and return when the new deployment has granted a lock
//! and lost data. A client that starts then has only their marks to go by.

use super::ambush::{is_admission, marks_a_resize};
use super::links::Unreachable;
use super::power::SILENCE;
use crate::sim::clock::Millis;
use crate::sim::director::Director;
use crate::sim::premise::majority;

/// How often the director looks whether the new deployment has granted.
const LOOK: Millis = 20;
/// How long the old seats stay away if it does not. The lease of a killed client ends sooner.
const AWAY: Millis = 8_000;
/// How long the holder is cut off after the loss. It is back well within a pause.
const LATE: Millis = 800;

/// Nodes that are away, and what is to happen as they return.
struct Remnant {
    away: Unreachable,
    since: Millis,
    /// The nodes that then restart empty.
    lost: Vec<usize>,
    /// Those that the holder's rival then cannot reach.
    hidden: Vec<usize>,
}

impl Director {
    /// Grows by two nodes. Once a majority of the new seats is in, the others are cut off.
    pub(super) fn leave_closed_seats(&mut self) {
        self.set_trap(is_admission, |director, _| {
            let Some(list) = director.lists.planned() else { return false };
            let is_in = |&node: &usize| {
                director.mark_if_admitted(node).is_some_and(|mark| mark.nodes == list.len())
            };
            let (admitted, rest): (Vec<_>, Vec<_>) = list.iter().copied().partition(is_in);
            let has_majority = admitted.len() >= majority(list);
            if has_majority {
                director.leave_behind(&rest, admitted, Vec::new());
            }
            has_majority
        });
        self.grow_by(2);
    }

    /// Grows by one node. At the first mark, half of the old seats are cut off without theirs.
    pub(super) fn leave_open_seats(&mut self) {
        self.set_trap(marks_a_resize, |director, route| {
            let mut old = director.lists.current().to_vec();
            let has_begun = director.has_resize_begun();
            if has_begun {
                old.sort_by_key(|&node| node != route.node);
                let (closed, open) = old.split_at(old.len() / 2);
                director.leave_behind(open, closed.to_vec(), vec![old.len()]);
            }
            has_begun
        });
        self.grow_by(1);
    }

    fn grow_by(&mut self, more: usize) {
        self.resize_to((0..self.lists.current().len() + more).collect(), None);
    }

    fn leave_behind(&mut self, nodes: &[usize], lost: Vec<usize>, hidden: Vec<usize>) {
        let away = self.shut_off(nodes);
        self.return_after_a_grant(Remnant { away, since: self.now(), lost, hidden });
    }

    fn return_after_a_grant(&mut self, remnant: Remnant) {
        let now = self.now();
        if self.resize.is_none() && self.stage.has_granted_since(now - LOOK) {
            let holder = self.holder();
            self.isolate(holder, now + LATE);
            self.restart_nodes(holder, &remnant.lost, now);
            let rival = self.fresh_rival(holder);
            self.cut_from(rival, &remnant.hidden, now + SILENCE);
        } else if now < remnant.since + AWAY {
            return self.after(LOOK, |director| director.return_after_a_grant(remnant));
        }
        self.bring_back(remnant.away);
    }
}
