//! Which nodes may vote, as a pure function of their marks and of what the client has seen before.

use std::sync::Arc;

use super::annex::Layout;
use super::census::{Census, Memory, members};
use super::mark::Roster;
use super::retired::Retired;
use super::seen::{Seen, Standing};
use crate::error::{Error, NodeProblem, Problem};
use crate::keys::Key;
use crate::quorum::{NodeSet, blocking_set, majority};
use crate::round::{Token, Voters};
use crate::time::Moment;
use crate::transport::Link;

/// The standing of every node at one moment. A round counts votes under one view.
pub(crate) struct View {
    /// Two views of one client are the same if this is.
    pub version: u64,
    pub(super) nodes: Vec<Seen>,
    pub(super) layout: Layout,
    /// The listed nodes that have a seat or are meant for one. Any others are spares.
    pub(super) members: NodeSet,
    /// Whether some member that answers could as well be a spare.
    pub(super) has_guess: bool,
    /// The merged rosters of each deployment seen; the one with the most members comes first.
    pub(super) rosters: Vec<Roster>,
    /// The replaced nodes that any listed one knows of.
    pub(super) retired: Retired,
    /// Why this client's list does not fit the nodes. With a conflict, nobody votes.
    pub(super) conflict: Option<Problem>,
    pub(super) voters: Arc<Voters>,
    /// The voters, or during a founding the [`Self::founders`].
    pub(super) keepers: Arc<Voters>,
    /// Whether this client has ever seen a majority vote.
    pub(super) established: bool,
}

impl View {
    pub(super) fn new<'a>(
        version: u64,
        links: impl ExactSizeIterator<Item = (&'a str, Link)>,
        memory: &mut Memory,
        now: Moment,
    ) -> Self {
        let mut nodes = memory.judge(links, now);
        let Census { layout, rosters, members, has_guess, conflict } = Census::of(&nodes, memory);
        let mut voters = Voters::none(layout.size, nodes.len());
        for (index, seen) in nodes.iter_mut().enumerate() {
            if !members.contains(index) {
                if !matches!(seen.standing, Standing::Absent(_)) {
                    seen.standing = Standing::Spare;
                }
            } else if let Some(seat) = rosters.first().and_then(|leading| seen.seat_in(leading)) {
                seen.standing = Standing::Seated(seat);
                voters.add(index, seat, seen.stamp());
            }
        }
        let (voters, established) = (Arc::new(voters), memory.is_established());
        let keepers = voters.clone();
        let mut view = Self {
            version,
            nodes,
            layout,
            members,
            has_guess,
            rosters,
            retired: Retired::default(),
            conflict,
            voters,
            keepers,
            established,
        };
        view.set_retired_aside();
        let founders = view.founders();
        if !founders.is_empty() {
            let mut keepers = Voters::none(view.size(), view.nodes.len());
            founders.iter().for_each(|node| keepers.add(node, 0, view.stamp(node)));
            view.keepers = Arc::new(keepers);
        }
        if view.has_majority() {
            memory.remember(&view.layout, members);
        }
        view
    }

    /// How many seats there are.
    pub fn size(&self) -> usize {
        self.voters.size
    }

    pub fn voters(&self) -> NodeSet {
        self.voters.nodes
    }

    pub fn majority(&self) -> usize {
        majority(self.size())
    }

    /// A token that is first asked for under this view.
    pub fn new_token(&self, key: Key, text: Box<str>) -> Arc<Token> {
        Token::new(key, text, Some(self.voters.clone()))
    }

    pub fn stamp(&self, node: usize) -> u64 {
        self.nodes[node].stamp()
    }

    pub fn nonce(&self, node: usize) -> u64 {
        self.nodes[node].nonce()
    }

    /// A node's mark, exactly as it has it.
    pub fn mark(&self, node: usize) -> &[u8] {
        self.nodes[node].bytes()
    }

    /// Whether a lease can be renewed: by the voters, or during a founding by the nodes that are out.
    pub fn can_keep(&self) -> bool {
        self.keepers.nodes.len() >= self.majority()
    }

    pub fn has_majority(&self) -> bool {
        self.voters().len() >= self.majority()
    }

    /// Changes when a majority has lost data and the deployment is founded again.
    pub fn deployment(&self) -> Option<u64> {
        self.rosters.first().filter(|_| self.has_majority()).map(|roster| roster.deployment)
    }

    /// Whether every voter can wake a waiter.
    pub fn notifies(&self) -> bool {
        let notifies =
            |index: usize| self.nodes[index].sighting.as_ref().is_some_and(|up| up.facts.notifies);
        self.voters().iter().all(notifies)
    }

    /// The members for which `wanted` holds.
    pub(super) fn select(&self, wanted: impl Fn(&Seen) -> bool) -> NodeSet {
        self.members.iter().filter(|&index| wanted(&self.nodes[index])).collect()
    }

    /// The listed nodes that answer, spares included.
    pub(super) fn reachable(&self) -> NodeSet {
        let answers = |&index: &usize| !matches!(self.nodes[index].standing, Standing::Absent(_));
        (0..self.nodes.len()).filter(answers).collect()
    }

    pub(super) fn answering(&self) -> NodeSet {
        self.reachable() & self.select(|seen| seen.standing != Standing::Retired)
    }

    /// The nodes that answer, and that nothing keeps from being given a seat.
    pub(super) fn usable(&self) -> NodeSet {
        self.answering() - self.select(|seen| matches!(seen.standing, Standing::Spoiled(_)))
    }

    pub(super) fn connecting(&self) -> NodeSet {
        self.select(|seen| seen.standing == Standing::Absent(Problem::Connecting))
    }

    /// Whether any listed node has yet to answer or fail. A spare can complete a majority of the list.
    pub(super) fn awaits_contact(&self) -> bool {
        self.nodes.iter().any(|seen| seen.standing == Standing::Absent(Problem::Connecting))
    }

    fn all_answer(&self) -> bool {
        self.answering() == self.members
    }

    /// The usable nodes that have no seat, if enough others have one to repair them.
    ///
    /// Exactly half of the seats meets every majority, but two repairs could then use disjoint
    /// halves and miss each other's new members. So half is enough only while every node answers.
    /// That half may also have been replaced without hearing of it, so it serves only a list that is
    /// at most one swap away.
    pub(super) fn unseated(&self) -> NodeSet {
        let half = self.all_answer()
            && self.voters().len() >= blocking_set(self.size())
            && self.rosters.first().is_some_and(|roster| self.seats_elsewhere(roster) <= 1);
        if self.has_majority() || half { self.usable() - self.voters() } else { NodeSet::default() }
    }

    /// The nodes that a repair could give a seat now. Half of the seats takes no replaced node back.
    pub(super) fn repairable(&self) -> NodeSet {
        let mut occupants = self.rosters.iter().take(1).flat_map(|roster| &roster.seats);
        let usurped = occupants.any(|occupant| self.is_usurper(occupant));
        let is_welcome =
            |&node: &usize| self.has_majority() || usurped || self.nodes[node].has_lost_data();
        self.unseated().iter().filter(is_welcome).collect()
    }

    /// The nodes that may have lost leases which a majority of voters still has in force.
    pub fn under_repair(&self) -> NodeSet {
        if self.has_majority() { self.select(Seen::has_lost_data) } else { NodeSet::default() }
    }

    /// How many voters a repair must read.
    pub(super) fn sources_needed(&self) -> usize {
        self.voters().len().min(self.majority())
    }

    /// Whether a majority is new or has lost data, so that a lease may have vanished.
    pub(super) fn majority_lost(&self) -> bool {
        self.select(Seen::has_lost_data).len() >= self.majority()
    }

    /// Whether an operator has asked for a founding.
    pub(super) fn is_reset(&self) -> bool {
        self.select(|seen| seen.is_reset_for(&self.layout)).len() >= self.majority()
    }

    /// Whether a deployment may be carrying on, or hold leases, on servers outside this list. To
    /// found another would then give two holders.
    fn lives_elsewhere(&self, roster: &Roster) -> bool {
        let elsewhere = self.seats_elsewhere(roster);
        let silent = (self.members - self.answering()).len();
        let intact = elsewhere + members(&self.nodes, roster) + silent;
        elsewhere > 0 && (!self.majority_lost() || intact >= blocking_set(roster.seats.len()))
    }

    /// Whether this client's list is behind the one that the nodes are used with.
    fn is_superseded(&self) -> bool {
        !self.has_majority() && self.rosters.iter().any(|roster| self.lives_elsewhere(roster))
    }

    /// Whether the deployment must be founded, for the first time or again. Short of a majority's
    /// loss, racing repairers can leave too few voters; if every node answers, nothing is missed.
    ///
    /// With spares, a majority of the whole list must answer too. That would show a resize which
    /// this client has missed.
    pub fn must_found(&self) -> bool {
        let stuck = self.conflict.is_none() && !self.has_majority() && self.repairable().is_empty();
        let enough = self.usable().len() >= self.majority()
            && self.reachable().len() >= majority(self.nodes.len());
        let called_for = match &self.layout.resize {
            Some(_) => {
                self.closes_old_seats(self.members) && (self.is_intact() || self.majority_lost())
            }
            None => self.majority_lost(),
        };
        stuck
            && enough
            && ((called_for || self.all_answer()) && !self.is_superseded() || self.is_reset())
    }

    /// Whether the members that answer, and have all their data, meet every majority.
    ///
    /// The marks of a resize do not show that it is unfinished: a node that was cut off in the middle
    /// keeps its own. The new deployment may have granted since, and this shows that those leases
    /// will be found too.
    fn is_intact(&self) -> bool {
        (self.answering() - self.select(Seen::has_lost_data)).len() >= blocking_set(self.size())
    }

    /// Whether `nodes` include enough seats of the deployment before a resize to end it for good,
    /// with all their data.
    fn closes_old_seats(&self, nodes: NodeSet) -> bool {
        let closed = nodes & self.select(|seen| seen.is_closed_by(&self.layout));
        self.layout.resize.as_ref().is_some_and(|resize| closed.len() >= resize.seats_to_close())
    }

    /// Whether a resize that asks no holders is sure to scan one of the nodes that have `renewed` a
    /// lease during it. Such a resize relies on its old seats alone, and the others may forget.
    pub fn resize_finds(&self, renewed: NodeSet) -> bool {
        let Some(resize) = &self.layout.resize else { return true };
        let closed = self.select(|seen| seen.is_closed_by(&self.layout));
        let may_be_closed = closed | (self.members - self.answering());
        let other_seats = resize.seated.len().saturating_sub((closed & renewed).len());
        (may_be_closed - renewed).len().min(other_seats) < resize.seats_to_close()
    }

    /// Whether a founding may find a lease on none of its members, so that it must ask the holders.
    pub(super) fn must_recover(&self) -> bool {
        match self.layout.resize {
            Some(_) => !(self.closes_old_seats(self.members) && self.is_intact()),
            None => self.majority_lost() && !self.is_reset(),
        }
    }

    /// The nodes that are out for a founding. While these are a majority no other deployment can
    /// grant, so a holder puts its leases on them, and renews them there.
    pub fn founders(&self) -> NodeSet {
        let out =
            |seen: &Seen| matches!(seen.standing, Standing::Out(_)) && seen.fits(&self.layout);
        let out = self.select(out);
        let closed =
            self.layout.resize.is_none() || out == self.members || self.closes_old_seats(out);
        if self.must_found() && closed { out } else { NodeSet::default() }
    }

    /// Whether a majority is seated, or needs only to be admitted to finish a founding.
    fn is_being_admitted(&self) -> bool {
        let member = |seen: &Seen, roster: &Roster| match seen.standing {
            Standing::Seated(_) => true,
            Standing::Out(_) => {
                roster.seat_of(seen.nonce()).is_some_and(|seat| roster.seats[seat].generation == 0)
            }
            _ => false,
        };
        self.rosters
            .first()
            .is_some_and(|roster| self.select(|seen| member(seen, roster)).len() >= self.majority())
    }

    /// Whether the client is about to have a majority by its own repairs.
    pub(super) fn is_recovering(&self) -> bool {
        self.conflict.is_none()
            && (!self.repairable().is_empty() || self.must_found() || self.is_being_admitted())
    }

    /// Whether no majority can form until someone changes a setting.
    pub(super) fn is_hopeless(&self) -> bool {
        let refused = self.select(
            |seen| matches!(&seen.standing, Standing::Absent(problem) if problem.needs_operator()),
        );
        self.conflict.is_some() || refused.len() >= blocking_set(self.size())
    }

    /// The error of an operator's tool that needs every listed node.
    pub(super) fn lacks_nodes(&self) -> Error {
        let problem = |seen: &Seen| {
            let problem = match &seen.standing {
                Standing::Absent(problem) => problem.clone(),
                _ if seen.is_in() || seen.is_marked_spare() => return None,
                _ => Problem::Repairing,
            };
            Some(NodeProblem { address: seen.address.clone(), problem })
        };
        let (nodes, problems) = (self.nodes.len(), self.nodes.iter().filter_map(problem).collect());
        Error::NoQuorum { needed: nodes, nodes, problems }
    }

    /// Why a node does not vote. `delayed` says that `restart_delay` is set.
    pub(super) fn problem(&self, index: usize, delayed: bool) -> Option<Problem> {
        // While nodes are away, their return may be all that it takes.
        let no_help_coming = self.all_answer()
            || self.majority_lost()
            || !self.select(|seen| seen.standing == Standing::Stray).is_empty();
        let superseded = no_help_coming && self.is_superseded() && !self.is_recovering();
        Some(match (&self.nodes[index].standing, &self.conflict) {
            (Standing::Seated(_), _) => return None,
            (Standing::Absent(problem), _) | (_, Some(problem)) => problem.clone(),
            (Standing::Spare, _) => Problem::Spare,
            (Standing::Retired, _) if self.has_majority() => Problem::Displaced,
            (Standing::Retired, _) => Problem::Superseded,
            (Standing::Spoiled(key), _) => Problem::Rubbish(key.clone()),
            _ if superseded => match self.rosters.len() {
                1 => Problem::Superseded,
                _ => Problem::MixedDeployments,
            },
            (Standing::Stray, _) if !self.rosters.is_empty() && !self.must_found() => {
                Problem::Displaced
            }
            (Standing::Out(_), _) if self.has_majority() && self.is_barred(index) => {
                Problem::Displaced
            }
            _ if delayed && self.majority_lost() => Problem::RestartDelay,
            _ if self.must_found() && self.must_recover() => Problem::Recovering,
            _ if self.is_recovering() => Problem::Repairing,
            _ => Problem::AwaitingPeers,
        })
    }
}
