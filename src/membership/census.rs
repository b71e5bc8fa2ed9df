//! Which deployment the marks add up to: how many seats it has, and which listed nodes are for them.

use std::cmp::Reverse;

use super::annex::Layout;
use super::mark::Roster;
use super::seen::{History, Seen, Standing};
use crate::error::Problem;
use crate::quorum::{NodeSet, majority};
use crate::time::Moment;
use crate::transport::Link;

/// What a client carries from one view to the next.
#[derive(Default)]
pub(super) struct Memory {
    nodes: Vec<History>,
    /// The layout under which a majority last voted, and the members at that time.
    layout: Option<Layout>,
    members: NodeSet,
}

impl Memory {
    /// Judges each node by itself, and counts a server that is listed twice only once.
    pub fn judge<'a>(
        &mut self,
        links: impl ExactSizeIterator<Item = (&'a str, Link)>,
        now: Moment,
    ) -> Vec<Seen> {
        self.nodes.resize_with(links.len(), History::default);
        let mut nodes: Vec<Seen> = Vec::new();
        for ((address, link), history) in links.zip(&mut self.nodes) {
            let mut seen = Seen::new(address, link, history, now);
            if let Some(first) = nodes.iter().find(|first| first.is_same_server(&seen)) {
                seen.standing = Standing::Absent(Problem::Duplicate(first.address.clone()));
            }
            nodes.push(seen);
        }
        nodes
    }

    pub fn remember(&mut self, layout: &Layout, members: NodeSet) {
        (self.layout, self.members) = (Some(layout.clone()), members);
    }

    /// Whether this client has ever seen a majority vote.
    pub fn is_established(&self) -> bool {
        self.layout.is_some()
    }
}

pub(super) struct Census {
    pub layout: Layout,
    /// The merged rosters of the deployments of that size; the one with the most members first.
    pub rosters: Vec<Roster>,
    pub members: NodeSet,
    /// Whether some member that answers could as well be a spare.
    pub has_guess: bool,
    pub conflict: Option<Problem>,
}

impl Census {
    pub fn of(nodes: &[Seen], memory: &Memory) -> Self {
        let mut rosters = merge_rosters(nodes, memory.layout.as_ref());
        let ours = nodes.len();
        let layout = seated_layout(nodes, &rosters, memory)
            .unwrap_or_else(|| unseated_layout(nodes, memory));
        let suits = suits_the_list(nodes, &layout, memory);
        if layout.size > ours || !suits && most_answer(nodes) {
            return Self {
                conflict: Some(Problem::OtherSize { ours, theirs: layout.size }),
                layout: Layout { size: ours, resize: None, ..layout },
                rosters: Vec::new(),
                members: (0..ours).collect(),
                has_guess: false,
            };
        }
        rosters.retain(|roster| suits && roster.seats.len() == layout.size);
        let (members, has_guess) = choose_members(nodes, &layout, rosters.first(), memory);
        Self { layout, rosters, members, has_guess, conflict: None }
    }
}

fn most_answer(nodes: &[Seen]) -> bool {
    let answering = nodes.iter().filter(|seen| !matches!(seen.standing, Standing::Absent(_)));
    answering.count() >= majority(nodes.len())
}

/// Whether a majority of the list is marked for `layout`.
fn most_fit(nodes: &[Seen], layout: &Layout) -> bool {
    nodes.iter().filter(|seen| seen.fits(layout)).count() >= majority(nodes.len())
}

/// How many of `nodes` have a seat under `roster`.
pub(super) fn members(nodes: &[Seen], roster: &Roster) -> usize {
    nodes.iter().filter_map(|seen| seen.seat_in(roster)).count()
}

/// The rosters of the deployments that are not known to be replaced, the best seated first.
///
/// A `reset` replaces a deployment once it has admitted a node, so that one which is interrupted
/// leaves the old deployment at work. A resize does so with its first mark, and is then finished by
/// whoever sees it.
pub(super) fn merge_rosters(nodes: &[Seen], known: Option<&Layout>) -> Vec<Roster> {
    let binding = |seen: &Seen| seen.layout().filter(|own| seen.is_in() || own.resize.is_some());
    let layouts = nodes.iter().filter_map(binding).chain(known.cloned());
    let replaced: Vec<u64> = layouts.flat_map(|layout| layout.replaces).collect();
    let mut rosters: Vec<Roster> = Vec::new();
    for roster in nodes.iter().filter_map(Seen::roster) {
        match rosters.iter_mut().find(|merged| merged.is_of(roster)) {
            Some(merged) => merged.merge(roster),
            None => rosters.push(roster.clone()),
        }
    }
    rosters.retain(|roster| !replaced.contains(&roster.deployment));
    rosters.sort_by_key(|roster| Reverse((members(nodes, roster), roster.deployment)));
    if let Some(leading) = rosters.first_mut()
        && let Some(roster) = without_one_stray(nodes, leading)
    {
        *leading = roster;
    }
    rosters
}

/// The roster that seats a majority if one node is set aside, where `merged` seats none.
///
/// A replaced node can keep a bid that was abandoned and yet outranks the one that won, which
/// unseats a good node for the clients that list both. To ignore a node is always safe, since it
/// might as well be out of reach.
fn without_one_stray(nodes: &[Seen], merged: &Roster) -> Option<Roster> {
    let needed = majority(merged.seats.len());
    if members(nodes, merged) >= needed {
        return None;
    }
    (0..nodes.len()).find_map(|aside| {
        let others = nodes.iter().enumerate().filter(|&(index, _)| index != aside);
        let mut rosters =
            others.filter_map(|(_, seen)| seen.roster()).filter(|own| own.is_of(merged));
        let mut roster = rosters.next()?.clone();
        rosters.for_each(|other| roster.merge(other));
        let is_stray = nodes[aside].seat_in(&roster).is_none();
        (is_stray && members(nodes, &roster) >= needed).then_some(roster)
    })
}

/// The layout of a deployment that has a majority seated, which outvotes every other mark.
fn seated_layout(nodes: &[Seen], rosters: &[Roster], memory: &Memory) -> Option<Layout> {
    rosters.iter().find_map(|roster| {
        let seated = nodes.iter().filter(|seen| seen.seat_in(roster).is_some());
        let layout = seated.filter_map(Seen::layout).max_by_key(|layout| layout.era)?;
        let has_majority = members(nodes, roster) >= majority(layout.size);
        (has_majority && suits_the_list(nodes, &layout, memory)).then_some(layout)
    })
}

/// Whether this list may be used with `layout`.
///
/// A list with spares can hold the whole of a small deployment that is only a leftover beside the
/// real one. So a majority of the list must have answered once, and not have spoken against it.
fn suits_the_list(nodes: &[Seen], layout: &Layout, memory: &Memory) -> bool {
    if layout.size >= nodes.len() {
        return layout.size == nodes.len();
    }
    let known = memory.layout.as_ref();
    let mut others = nodes.iter().filter_map(Seen::known_layout).chain(known.cloned());
    let unopposed = others.all(|other| other.size == layout.size || other.era < layout.era);
    known.is_some_and(|known| (known.size, known.era) == (layout.size, layout.era))
        || most_fit(nodes, layout)
        || most_answer(nodes) && unopposed
}

/// The layout while no majority is seated. The latest era counts.
///
/// Where its marks differ in size, a client keeps the size that it has worked with, unless a node is
/// in under another. It otherwise follows a majority of the list, or assumes that its list is wrong.
fn unseated_layout(nodes: &[Seen], memory: &Memory) -> Layout {
    let mut known: Vec<Layout> = nodes.iter().filter_map(Seen::known_layout).collect();
    known.extend(memory.layout.clone());
    if known.is_empty() {
        known.extend(nodes.iter().filter_map(Seen::layout));
    }
    let era = known.iter().map(|layout| layout.era).max().unwrap_or(0);
    known.retain(|layout| layout.era == era);
    // One node that shows a resize under way is enough, unless this client has seen that one end.
    if let Some(own) = &memory.layout {
        let has_ended = |layout: &&mut Layout| (layout.era, layout.size) == (own.era, own.size);
        known.iter_mut().filter(has_ended).for_each(|layout| layout.resize = None);
    }
    known.sort_by_key(|layout| layout.resize.is_none());
    let is_own = |layout: &&Layout| {
        let same_era = |other: &Layout| other.era == era;
        let mut in_use = nodes.iter().filter(|seen| seen.is_in()).filter_map(Seen::layout);
        memory.layout.as_ref().is_some_and(|own| same_era(own) && own.size == layout.size)
            && in_use.all(|other| !same_era(&other) || other.size == layout.size)
    };
    let chosen = (known.iter().find(is_own))
        .or_else(|| known.iter().find(|layout| most_fit(nodes, layout)))
        .or_else(|| known.iter().find(|layout| layout.size != nodes.len()))
        .or(known.first());
    chosen.cloned().unwrap_or(Layout { size: nodes.len(), ..Layout::default() })
}

/// The listed nodes that are most likely meant for the seats, and whether that took a guess.
///
/// Beside a seated majority a wrong guess is a swap, and so safe. Without one, guesses could add up to
/// a second deployment on the spares. So a node that is away is then not passed over for a guess.
fn choose_members(
    nodes: &[Seen],
    layout: &Layout,
    leading: Option<&Roster>,
    memory: &Memory,
) -> (NodeSet, bool) {
    let unchanged = memory.layout.as_ref().is_some_and(|known| known.era == layout.era);
    let is_seated = leading.is_some_and(|roster| members(nodes, roster) >= majority(layout.size));
    let likelihood = |&index: &usize| {
        let seen = &nodes[index];
        let chosen = layout.resize.as_ref().is_some_and(|resize| {
            resize.members.iter().any(|&nonce| seen.has_had(nonce))
                || resize.addresses.contains(&seen.address)
        });
        Reverse([
            leading.is_some_and(|roster| seen.seat_in(roster).is_some()),
            chosen,
            leading.is_some_and(|own| own.seats.iter().any(|seat| seat.address == seen.address)),
            seen.fits(layout) && !seen.is_marked_spare(),
            unchanged && memory.members.contains(index),
            !is_seated && seen.sighting.is_none(),
            !seen.is_marked_spare(),
        ])
    };
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(likelihood);
    let (members, spares) = order.split_at(layout.size.min(order.len()));
    let is_tied = members.last().map(likelihood) == spares.first().map(likelihood);
    let has_guess = is_tied && members.last().is_some_and(|&last| nodes[last].sighting.is_some());
    (members.iter().copied().collect(), has_guess)
}
