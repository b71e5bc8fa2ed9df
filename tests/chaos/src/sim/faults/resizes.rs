//! A change in the number of nodes, made as docs/operations.md says, and run again until it is done.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::RngExt;
use rand::seq::SliceRandom;
use redlock::Error;

use super::splits::{SPLIT, Split};
use crate::history::{Target, What};
use crate::sim::clock::Millis;
use crate::sim::director::{Cue, Director};
use crate::sim::premise::{Doubt, Premise, majority};
use crate::sim::scenario::{MOST_NODES, pick};

/// How often the operator looks how far it has come.
const LOOK: Millis = 25;
/// How long after the storm a resize may take. Clients finish their work before they restart.
const PATIENCE: Millis = 120_000;

/// How long the clients need to restart with a longer list, and to mark its spares.
const ROLLOUT: Millis = 800;
/// How long an operator may leave a resize that was interrupted.
const ABSENCE: Millis = 6_000;

/// A resize under way.
pub struct Resize {
    from: Vec<usize>,
    to: Vec<usize>,
    /// Whether the last call succeeded.
    succeeded: Arc<AtomicBool>,
    /// Whether every client had the new list when that call began.
    was_rolled_out: bool,
    is_rolling_out: bool,
    /// The operator does nothing before this time.
    resumes: Millis,
    /// The split that is still to come.
    split: Option<Split>,
}

impl Director {
    /// Begins to grow, or to shrink by up to half.
    pub(super) fn resize(&mut self, split: Option<Split>) {
        if self.resize.is_some() || !self.operator.is_idle() || self.established.is_empty() {
            return;
        }
        let from = self.lists.current().to_vec();
        let mut to = from.clone();
        to.shuffle(&mut self.dice);
        to.extend((0..self.machines.len()).filter(|node| !from.contains(node)));
        // Only many new nodes can be taken for a deployment, or make the old ones a minority.
        let most = MOST_NODES.min(from.len() + 3);
        let least =
            if split.is_some() && self.dice.random() { most } else { from.len().div_ceil(2) };
        to.truncate(self.dice.random_range(least..=most));
        to.shuffle(&mut self.dice);
        if to.len() != from.len() {
            self.resize_to(to, split);
        }
    }

    pub(super) fn resize_to(&mut self, to: Vec<usize>, split: Option<Split>) {
        let from = self.lists.current().to_vec();
        let (name, grows) = if to.len() > from.len() { ("grow", true) } else { ("shrink", false) };
        self.lasts(name, Target::Client(self.clients.len()), self.now());
        self.lists.plan(Some(to.clone()));
        let mut resumes = self.now();
        match split {
            Some(Split::BeforeTheCall) => {
                self.cue(self.now() + ROLLOUT, Cue::SplitOffSpares);
                resumes += ROLLOUT + SPLIT;
            }
            Some(Split::Afterwards) => from.iter().for_each(|&node| self.take_snapshot(node)),
            _ => {}
        }
        let (succeeded, was_rolled_out, is_rolling_out) = (Arc::default(), false, grows);
        self.resize =
            Some(Resize { from, to, succeeded, was_rolled_out, is_rolling_out, resumes, split });
        if grows {
            self.roll_out_plan();
        }
        self.go_on_resizing();
    }

    /// Takes the next step, if the last is over.
    pub fn go_on_resizing(&mut self) {
        self.note_repairs();
        let Some(mut resize) = self.resize.take() else { return };
        let (scenario, now) = (&self.stage.scenario, self.now());
        // After a clock has jumped, a lock or an enrolment can last for a day, and hold it up.
        if scenario.premise == Premise::BrokenClocks && now > scenario.storm + ABSENCE {
            return;
        }
        if now > scenario.storm + PATIENCE {
            return self.stage.note(What::Unexpected("a resize never finished".into()));
        }
        let succeeded = resize.succeeded.load(Ordering::Relaxed);
        let mut running = self.processes.iter().filter(|process| process.is_running_workload());
        let is_rolled_out = running.all(|process| process.list == resize.to)
            && self.clients.iter().all(|client| client.list == resize.to);
        if !self.operator.is_idle() || self.now() < resize.resumes {
        } else if succeeded && resize.was_rolled_out && self.lists.current() == resize.to {
            if resize.split == Some(Split::Afterwards) {
                self.split_off_old_nodes(resize.from);
            }
            return self.lists.plan(None);
        } else if succeeded && !resize.is_rolling_out {
            resize.is_rolling_out = true;
            self.roll_out_plan();
        } else if self.is_recovering() && self.has_outgrown(&resize.to) && self.dice.random() {
            // The nodes lost their data before a shrink was rolled out, and are back at the old size.
            self.operate(&resize.from, async |redlock| {
                let _ = redlock.ready().await;
                Ok(())
            });
        } else if is_rolled_out || !resize.is_rolling_out || self.dice.random_ratio(1, 40) {
            // Now and then it is too early, and must be refused.
            (resize.succeeded, resize.was_rolled_out) = (Arc::default(), is_rolled_out);
            self.call_resize(&resize);
        }
        self.resize = Some(resize);
        self.cue(self.now() + LOOK, Cue::GoOnResizing);
    }

    fn call_resize(&mut self, resize: &Resize) {
        let succeeded = resize.succeeded.clone();
        self.operate(&resize.to, async move |redlock| match redlock.resize().await {
            Ok(()) => {
                succeeded.store(true, Ordering::Relaxed);
                Ok(())
            }
            Err(Error::WouldStrand { .. } | Error::NoQuorum { .. }) => Ok(()),
            Err(error) => Err(format!("resize: {error}")),
        });
        if resize.split == Some(Split::AtTheFirstMark) {
            self.aim_at_first_mark();
        } else if self.dice.random_ratio(2, 3) {
            self.aim_at_resize();
        }
    }

    /// Kills the operator's process, whose last command `node` has just run. What else it has sent
    /// may still arrive.
    pub(super) fn interrupt_resize(&mut self, node: usize) {
        let (client, now) = (self.clients.len(), self.now());
        let Some(resize) = &mut self.resize else { return };
        let splits = resize.split.take_if(|split| *split == Split::AtTheFirstMark).is_some();
        if splits || self.dice.random_ratio(1, 8) {
            resize.resumes = now + ABSENCE;
        }
        let late = now + pick(&mut self.dice, &[0, 20, 200]);
        let late = self.dice.random_ratio(1, 4).then_some(late);
        self.stage.network.lock().reset(|route| route.client == client, late);
        self.operator.dismiss();
        self.lasts("resize interrupted", Target::Client(client), now);
        if splits {
            self.split_off_spares(Some(node));
        }
    }

    fn roll_out_plan(&mut self) {
        for client in 0..self.clients.len() {
            let at = self.now() + pick(&mut self.dice, &[0, 10, 100, 400]);
            self.cue(at, Cue::Redeploy(client));
        }
    }

    /// Restarts a client with the list that a resize leads to.
    pub fn redeploy(&mut self, client: usize) {
        if let Some(resize) = &self.resize {
            self.clients[client].list = resize.to.clone();
            match self.may_disturb(client) && self.dice.random_ratio(1, 3) {
                true => self.restart_client(client, self.now()),
                false => self.replace_client(client),
            }
        }
    }

    /// Whether a node of `list` is marked for a longer one.
    fn has_outgrown(&self, list: &[usize]) -> bool {
        list.iter().filter_map(|&node| self.mark(node)).any(|mark| mark.nodes > list.len())
    }

    /// Whether some node of the new list is marked for its size.
    pub fn has_resize_begun(&self) -> bool {
        self.resize.as_ref().is_some_and(|Resize { to, .. }| {
            to.iter().any(|&node| self.mark(node).is_some_and(|mark| mark.nodes == to.len()))
        })
    }

    /// Makes the list that has the seats the current one. After a majority's loss in the middle of
    /// a resize, that can be the old one again.
    pub fn follow_resize(&mut self) {
        let Some(Resize { from, to, .. }) = &self.resize else { return };
        // After a loss in the middle of a shrink, a node that is to go can be among the founders.
        let seated = |list: &[usize]| {
            let marks = (0..self.machines.len()).filter_map(|node| self.mark_if_admitted(node));
            let fitting = marks.filter(|mark| mark.nodes == list.len());
            let ids: Vec<u64> = fitting.filter_map(|mark| mark.deployment()).collect();
            let has_most = |id| ids.iter().filter(|other| *other == id).count() >= majority(list);
            ids.iter().any(|id| !self.established.contains(id) && has_most(id))
        };
        let other = if self.lists.current() == to { from } else { to }.clone();
        if seated(&other) {
            for node in self.lists.current().iter().filter(|node| !other.contains(node)) {
                let doubt = Doubt::spare(self.mark(*node));
                self.machines[*node].doubt.get_or_insert(doubt);
            }
            self.lists.resize_to(other);
        }
    }
}
