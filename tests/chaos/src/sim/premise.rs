//! The conditions of the promise, and which faults would go beyond them.
//!
//! Every fault that can break a condition asks here first, and nothing else decides that.

use super::director::Director;
use super::marks::Mark;
use super::recoveries::Wipe;
use super::scenario::Reach;
use crate::check::Rule;
use crate::history::{Target, What};

/// Whether a run keeps the two conditions on which mutual exclusion rests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Premise {
    /// Clocks drift up to the allowance, and a majority never forgets. Every rule is checked.
    Kept,
    /// Clocks run at any rate, and those of nodes jump. Only fencing is checked.
    BrokenClocks,
    /// Any number of nodes forget at once. Only a holder that is silent and unknown is excused.
    MajorityLoss,
    /// The same, but every client has `restart_delay`, so no holder is.
    RestartDelay,
    /// The primaries of a Sentinel group or a Cluster change. Exclusion and fencing are checked.
    Failover,
}

impl std::fmt::Display for Premise {
    /// Its name on the command line.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).expect("every premise has a name");
        f.write_str(value.get_name())
    }
}

impl Premise {
    /// Whether any number of nodes may forget at once.
    pub(super) fn loses_majorities(self) -> bool {
        matches!(self, Self::MajorityLoss | Self::RestartDelay)
    }
}

/// Why a node counts as unrepaired. It ends when the node is admitted.
#[derive(Debug, Clone)]
pub(super) struct Doubt {
    /// Whether it may really lack something. A new replication id alone only looks so.
    has_lost: bool,
    /// The nonce of a mark that is still there, and says nothing true about the node.
    stale_nonce: Option<u64>,
    /// The faults that end with the doubt.
    faults: Vec<u64>,
}

impl Doubt {
    /// The doubt about a server that has never been used.
    pub const NEW: Self = Self { has_lost: true, stale_nonce: None, faults: Vec::new() };

    /// The doubt about a server that a resize has left without a seat, and with `mark`.
    pub fn spare(mark: Option<Mark>) -> Self {
        Self { stale_nonce: mark.map(|mark| mark.nonce), ..Self::NEW }
    }
}

/// What may be done.
impl Director {
    /// Whether `node` can lose its data: on each list in use, fewer than a majority may be unrepaired.
    pub fn may_lose(&self, node: usize) -> bool {
        let within = |list: &[usize]| self.meets_condition(list, Some(node));
        self.stage.scenario.premise.loses_majorities()
            || self.may_take_away()
                && self.lists_in_use().all(within)
                && self.lists.planned().filter(|_| self.has_resize_begun()).is_none_or(within)
    }

    /// Whether faults may strike `client` and its links.
    pub fn may_disturb(&self, client: usize) -> bool {
        match self.stage.scenario.reach {
            Reach::All => true,
            Reach::First => client == 0,
            Reach::Nobody => false,
        }
    }

    /// Whether a lease may be on no node that has a seat, or that a resize is giving one.
    pub fn has_lost_majority(&self) -> bool {
        let list = self.lists.current();
        let lacks_old_seats = |planned: &[usize]| {
            let kept: Vec<_> = list.iter().copied().filter(|node| planned.contains(node)).collect();
            2 * (kept.len() - self.unrepaired(&kept, None)) < list.len()
        };
        self.unrepaired(list, None) >= majority(list)
            || self.lists.planned().is_some_and(lacks_old_seats) && self.has_resize_begun()
    }

    /// Whether `node` can get a new replication id. That counts as a loss, but any number of nodes
    /// can have one so long as none has really lost anything.
    pub fn may_unsettle(&self, node: usize) -> bool {
        let is_whole = |&node: &usize| {
            let machine = &self.machines[node];
            !machine.is_spoiled && machine.doubt.as_ref().is_none_or(|doubt| !doubt.has_lost)
        };
        self.may_lose(node)
            || self.may_take_away()
                && self.lists.never_changed()
                && self.resize.is_none()
                && self.lists.current().iter().all(is_whole)
    }

    /// Whether `node` can be put out of use for the rest of the run. Only one is, and a majority
    /// must be left.
    pub fn may_spoil(&self, node: usize) -> bool {
        let list = self.lists.current();
        self.machines.iter().all(|machine| !machine.is_spoiled)
            && list.len() - self.unrepaired(list, Some(node)) >= majority(list)
    }

    /// Whether a node can be kept from serving. A `reset` must reach the nodes that it counted on.
    pub fn may_take_away(&self) -> bool {
        !self.operator.is_resetting()
    }

    /// Whether a client can start with `list`.
    pub fn may_use(&self, list: &[usize]) -> bool {
        self.may_take_away() && self.meets_condition(list, None)
    }

    /// Whether a swap that leads to `list` can begin: the last one is over.
    pub fn may_swap_to(&self, list: &[usize]) -> bool {
        let is_admitted = |node: usize| self.machines[node].doubt.is_none();
        let old_list_holds = list.len() > 2 || self.unrepaired(self.lists.current(), None) == 0;
        self.lists.newcomer().is_none_or(is_admitted) && old_list_holds && self.may_use(list)
    }

    /// Whether a `reset` that reaches only `reached` can make `list` the deployment: they must be a
    /// majority of it, and have at least half of the old seats.
    pub fn may_reset(&self, list: &[usize], reached: &[usize]) -> bool {
        let seats = self.seated().iter().filter(|node| reached.contains(node)).count();
        self.may_take_away()
            && reached.len() >= majority(list)
            && reached.iter().all(|&node| self.is_serving(node))
            && 2 * seats >= self.lists.current().len()
    }

    /// The rules that this run cannot be held to.
    pub fn excused_rules(&self) -> Vec<Rule> {
        let scenario = &self.stage.scenario;
        let clocks_are_sane = scenario.nodes_agree_on_time() && self.setback == 0;
        let mut excused = Vec::new();
        if scenario.premise == Premise::BrokenClocks {
            excused.extend([Rule::Exclusion, Rule::Recovery, Rule::Fairness]);
        }
        if self.is_stranded {
            excused.push(Rule::Recovery);
        }
        // A place in a queue is a time on the nodes' clocks, and is lost with their data.
        if !clocks_are_sane
            || self.recoveries.len() > 1
            || self.lists_in_use().any(|list| list != self.lists.current())
        {
            excused.push(Rule::Fairness);
        }
        excused
    }

    /// The clients that must be served once the faults stop.
    pub fn clients_owed_progress(&self) -> Vec<usize> {
        let current = self.lists.current();
        let one_behind = self.lists.before_last_swap().filter(|_| current.len() >= 3);
        let is_owed = |list: &[usize]| list == current || Some(list) == one_behind;
        (0..self.clients.len()).filter(|&client| is_owed(&self.clients[client].list)).collect()
    }

    /// The nodes that must vote once the faults stop. While lists differ, two nodes compete for a
    /// seat, and only one of them can. Under other names, one that a `reset` left out may not know its own.
    pub fn nodes_owed_repair(&self) -> Vec<usize> {
        let is_contested = |node| {
            self.lists_in_use().any(|list| !self.lists.is_too_short(list) && !list.contains(&node))
        };
        let nodes = self.lists.current().iter().copied();
        let nodes = nodes.filter(|&node| !(self.is_left_out(node) && self.has_namesakes()));
        nodes.filter(|&node| !is_contested(node) && !self.machines[node].is_spoiled).collect()
    }

    /// Whether lists that differ and use other names have left the current one no majority. No
    /// progress is then owed: a replaced node that was wiped is known by nothing but its name.
    pub fn is_usurped(&self) -> bool {
        self.has_namesakes() && self.seated().len() < majority(self.lists.current())
    }

    /// Whether both the list and the names of its servers have changed.
    fn has_namesakes(&self) -> bool {
        self.naming > 0 && !self.lists.never_changed()
    }

    /// Whether `node` still has its mark from before a `reset`.
    fn is_left_out(&self, node: usize) -> bool {
        self.mark(node).is_some_and(|mark| mark.nodes != self.lists.current().len())
    }

    /// Whether clients with other names for the nodes have taken seats from so many nodes that, with those that
    /// lost data, a majority may lack leases. The recovery that follows waits for dead clients.
    pub fn is_unseated(&self) -> bool {
        let lacks_most = |list: &[usize]| {
            let marks = list.iter().filter_map(|&node| self.mark(node));
            marks.filter(Mark::admits_a_loss).count() >= majority(list)
        };
        self.naming > 0 && self.lists_in_use().any(lacks_most)
    }

    /// The nodes of the current list that are admitted, and to which every other gives a seat.
    fn seated(&self) -> Vec<usize> {
        let list = self.lists.current().iter();
        let marks: Vec<_> =
            list.filter_map(|&node| Some((node, self.mark_if_admitted(node)?))).collect();
        let is_seated = |own: &Mark| marks.iter().all(|(_, mark)| mark.seats(own.nonce));
        marks.iter().filter(|(_, own)| is_seated(own)).map(|(node, _)| *node).collect()
    }

    /// During a resize the lists differ only by spares, which count for nothing.
    fn lists_in_use(&self) -> impl Iterator<Item = &[usize]> {
        let clients = self.clients.iter().filter(|_| self.resize.is_none());
        clients.map(|client| &client.list[..]).chain([self.lists.current()])
    }

    /// Condition 2 for `list`, if `victim` lost its data too.
    ///
    /// With an even N it lets exactly half be unrepaired, and the other half then repairs them. That
    /// is too much in two cases. A spoiled node never comes back to make a majority. And the other
    /// half may be nodes that were left behind without being told: the one that a swap replaced in
    /// a pair, or those that a `reset` did not reach.
    fn meets_condition(&self, list: &[usize], victim: Option<usize>) -> bool {
        let (current, unrepaired) = (self.lists.current(), self.unrepaired(list, victim));
        let is_former = self.lists.former().iter().any(|former| former == list) && list != current;
        let is_left_behind =
            is_former && (list.len() == 2 || !self.lists.since_reset().any(|l| l == list));
        match is_left_behind || list.iter().any(|&node| self.machines[node].is_spoiled) {
            true => list.len() - unrepaired >= majority(list),
            false => unrepaired < majority(list),
        }
    }

    fn unrepaired(&self, list: &[usize], victim: Option<usize>) -> usize {
        let counts = |&&node: &&usize| {
            let machine = &self.machines[node];
            machine.doubt.is_some() || machine.is_spoiled || Some(node) == victim
        };
        list.iter().filter(counts).count()
    }
}

/// Which nodes are unrepaired.
impl Director {
    /// Records a fault that lasts until `node` is admitted under a new nonce.
    pub fn doubt(&mut self, kind: &str, node: usize, has_lost: bool) {
        let fault = self.begin(kind, Target::Node(node));
        let stale_nonce = self.mark(node).map(|mark| mark.nonce);
        let doubt = self.machines[node].doubt.get_or_insert(Doubt { has_lost, ..Doubt::NEW });
        doubt.has_lost |= has_lost;
        doubt.stale_nonce = stale_nonce;
        doubt.faults.push(fault);
        self.wipes.push(Wipe { node, at: self.now(), back: None });
        self.watch_recovery();
    }

    /// After a `reset`, each node of its `list` is unrepaired until the new deployment admits it.
    pub fn doubt_those_left_out(&mut self, list: &[usize]) {
        for &node in list {
            if self.mark(node).is_some_and(|mark| mark.nodes == list.len()) {
                self.machines[node].doubt.get_or_insert(Doubt::NEW);
            } else {
                self.doubt("left out of a reset", node, true);
            }
        }
    }

    /// Ends the doubts about the nodes that have been admitted.
    pub fn note_repairs(&mut self) {
        self.follow_resize();
        for node in 0..self.machines.len() {
            if self.machines[node].doubt.is_some()
                && self.mark_if_admitted(node).is_some_and(|mark| self.is_established(&mark))
            {
                let faults = self.machines[node].doubt.take().into_iter().flat_map(|d| d.faults);
                faults.for_each(|id| self.stage.note(What::Healed(id)));
            }
        }
        self.watch_recovery();
    }

    /// Whether the deployment of `mark` has had a majority. Of rival foundings, only one does.
    fn is_established(&mut self, mark: &Mark) -> bool {
        let Some(deployment) = mark.deployment() else { return false };
        if !self.established.contains(&deployment) {
            let marks = (0..self.machines.len()).filter_map(|node| self.mark(node));
            if marks.filter(|other| other.deployment() == Some(deployment)).count()
                <= mark.nodes / 2
            {
                return false;
            }
            self.established.push(deployment);
        }
        true
    }

    /// A node's mark, if it says that the node may vote and was written since the node last forgot.
    pub fn mark_if_admitted(&self, node: usize) -> Option<Mark> {
        let stale = self.machines[node].doubt.as_ref().and_then(|doubt| doubt.stale_nonce);
        self.mark(node).filter(|mark| {
            mark.deployment().is_some() && mark.is_current && Some(mark.nonce) != stale
        })
    }

    pub fn mark(&self, node: usize) -> Option<Mark> {
        self.on_node(node, |node| Mark::read(node)).flatten()
    }
}

/// The size of a majority of `list`.
pub(super) fn majority(list: &[usize]) -> usize {
    list.len() / 2 + 1
}
