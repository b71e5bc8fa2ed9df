//! The next step towards having every node vote, as a pure function of a view.

use std::time::Duration;

use super::mark::{Bid, Cause, Member, Roster};
use super::seen::{Seen, Standing};
use super::view::View;
use crate::quorum::NodeSet;

/// How long a node that has just lost its seat leaves it to the winner. While clients' lists differ
/// two nodes compete for one seat, and this bounds how often it changes hands.
const TRUCE: Duration = Duration::from_secs(2);
/// How long a bid stands against a client that wants another seat for the node. Clients with
/// different lists would otherwise overwrite each other's bids, and never get to the repair.
const HEAD_START: Duration = Duration::from_millis(200);
/// By how much a swap raises a seat's generation. The replaced node may have bid for that seat
/// several times without being heard, and such a bid must not unseat the newcomer when it surfaces.
const SWAP_LEAD: u64 = 1_000;
/// How long a client that cannot tell members from spares leaves the marking, and then the
/// founding, to clients that can.
pub(super) const DEFERENCE: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Gives a node a new nonce, and marks it out.
    MarkOut { node: usize, cause: Cause, bid: Option<Bid> },
    /// Marks the members of a founding in, in this order, stopping at the first that has changed.
    Admit { nodes: Vec<usize>, roster: Roster },
    /// Copies the live leases to a node from `sources` voters, and gives it its seat.
    Repair { node: usize, bid: Bid, sources: usize },
    /// Merges what the answering nodes have, and admits them all.
    Found,
    /// Brings a voter's annex up to date, so that a later resync or reset of statistics can be seen.
    Annotate { node: usize },
    /// Marks a node that is listed beyond the seats, so that no client takes it for a new one.
    MarkSpare { node: usize },
    /// Looks whether the rubbish on a node is gone.
    Screen { node: usize },
}

/// What can be done now, in order of preference. `age` gives how old a node's nonce is.
pub(super) fn plan(view: &View, age: impl Fn(usize) -> Duration) -> Vec<Step> {
    let answering = view.answering();
    if view.conflict.is_some() || answering.len() < view.majority() {
        return Vec::new();
    }
    let is_news = |node: usize| view.nodes[node].mark.is_some() && age(node) < DEFERENCE;
    if view.has_guess && !view.has_majority() && answering.iter().any(is_news) {
        return Vec::new();
    }
    let mut steps: Vec<Step> = answering
        .iter()
        .filter_map(|node| match view.nodes[node].standing {
            Standing::Forgetful(cause) => Some(Step::MarkOut { node, cause, bid: None }),
            _ => None,
        })
        .collect();
    let candidates = if view.has_majority() { 1 } else { view.rosters.len() };
    steps.extend(view.rosters.iter().take(candidates).find_map(|roster| unfinished(view, roster)));
    if let Some(roster) = view.rosters.first() {
        steps.extend(
            view.repairable().iter().filter_map(|node| seat(view, roster, node, age(node))),
        );
    }
    if view.must_found() && steps.is_empty() {
        steps.push(Step::Found);
    }
    if view.voters().len() == view.size() {
        let unmarked = |&node: &usize| {
            let seen = &view.nodes[node];
            let marked = seen.is_marked_spare() && seen.fits(&view.layout);
            !marked && !is_being_reset(view, seen)
        };
        let spares = view.reachable() - view.members;
        steps.extend(spares.iter().filter(unmarked).map(|node| Step::MarkSpare { node }));
    }
    let bare =
        view.voters() & view.select(|seen| seen.needs_annex() || wrongly_retires(view, seen));
    steps.extend(bare.iter().map(|node| Step::Annotate { node }));
    steps.extend((answering - view.usable()).iter().map(|node| Step::Screen { node }));
    steps
}

/// How much longer the nodes must stay out before a founding that must recover leases.
///
/// Running holders need `pause` to notice and enrol, and can do so once a majority is out. Counting
/// only that majority means that a node which keeps restarting cannot put the founding off for ever.
pub(super) fn pause_left(
    view: &View,
    pause: Duration,
    restart_delay: Duration,
    age: impl Fn(usize) -> Duration,
) -> Duration {
    if !view.must_recover() {
        return Duration::ZERO;
    }
    let out_for = of_majority(view, view.usable().iter().map(&age).collect());
    let lost = view.select(Seen::has_lost_data).iter();
    let delays = lost.map(|node| restart_delay.saturating_sub(age(node)));
    delays.fold(pause.saturating_sub(out_for), Duration::max)
}

/// The longest time that a majority of `times` reaches.
pub(super) fn of_majority(view: &View, mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times.iter().rev().nth(view.majority() - 1).copied().unwrap_or_default()
}

/// The cause for which a founding marks out a node that is not yet out for it, if it must.
///
/// A node that has lost its seat, or was being repaired, may lack leases though it lost no data.
pub(super) fn cause_for_founding(view: &View, seen: &Seen) -> Option<Cause> {
    let whole = matches!(seen.standing, Standing::Seated(_)) || seen.is_closed_by(&view.layout);
    match seen.standing {
        Standing::Out(Cause::Displaced) if seen.claim().is_some() => Some(Cause::Restarted),
        Standing::Out(_) if seen.fits(&view.layout) && !seen.is_marked_spare() => None,
        _ if whole || view.layout.resize.is_some() && !seen.has_lost_data() => {
            Some(Cause::Displaced)
        }
        _ => Some(Cause::Restarted),
    }
}

/// Whether a node's annex has a voter down as replaced, which the view knows to be wrong.
fn wrongly_retires(view: &View, seen: &Seen) -> bool {
    let mut voters = view.voters().iter().map(|node| &view.nodes[node].address);
    seen.annex.as_ref().is_some_and(|annex| {
        voters.any(|voter| annex.retired.contains(voter) && !view.retired.contains(voter))
    })
}

fn is_being_reset(view: &View, seen: &Seen) -> bool {
    seen.annex.as_ref().is_some_and(|annex| annex.era > view.layout.era)
}

/// The roster of a new deployment of `group`. Clients that see the same group make the same one.
pub(super) fn founding(view: &View, group: NodeSet) -> (Vec<usize>, Roster) {
    let mut nodes: Vec<usize> = group.iter().collect();
    // Admitting in one global order means that of several rival groups, one always completes.
    nodes.sort_by_key(|&node| view.nodes[node].nonce());
    let mut seats: Vec<Member> = nodes.iter().map(|&node| member(&view.nodes[node], 0)).collect();
    let deployment = seats.iter().fold(0, |id, member| id ^ member.nonce);
    // The other seats stay vacant, each under the name of the node that it is meant for.
    let vacancy = |node: usize| Member { nonce: 0, ..member(&view.nodes[node], 0) };
    seats.extend((view.members - group).iter().map(vacancy));
    (nodes, Roster { deployment, seats })
}

pub(super) fn member(seen: &Seen, generation: u64) -> Member {
    Member { generation, nonce: seen.nonce(), address: seen.address.clone() }
}

/// Finishes a founding for a client that is slow, or died halfway.
fn unfinished(view: &View, roster: &Roster) -> Option<Step> {
    let mut nodes = Vec::new();
    for member in roster.seats.iter().filter(|member| member.generation == 0) {
        let Some(node) =
            view.answering().iter().find(|&node| view.nodes[node].nonce() == member.nonce)
        else {
            continue;
        };
        let seen = &view.nodes[node];
        if matches!(seen.standing, Standing::Out(_)) && seen.fits(&view.layout) {
            nodes.push(node);
        } else if !view.has_majority()
            && seen.roster().is_some_and(|own| own.deployment != roster.deployment)
        {
            break; // A rival group took this member, and it goes first.
        }
    }
    (!nodes.is_empty()).then(|| Step::Admit { nodes, roster: roster.clone() })
}

/// A node's bid, if no later occupant has beaten it.
fn live_bid(roster: &Roster, seen: &Seen) -> Option<Bid> {
    let bid = seen.claim().filter(|_| matches!(seen.standing, Standing::Out(_)))?;
    let current = roster.seats.get(bid.seat)?;
    let leads = (bid.generation, seen.nonce()) >= (current.generation, current.nonce);
    (bid.deployment == roster.deployment && leads).then_some(bid)
}

/// Whether giving `seat` to a node would only undo what other clients have just done.
fn is_contested(view: &View, roster: &Roster, seen: &Seen, cause: Cause, seat: usize) -> bool {
    match seen.claim() {
        // A node that forgot twice in a row can lose a bid to its own dead incarnation: no rival.
        Some(own) if own.deployment == roster.deployment => {
            let own_ghost = cause != Cause::Displaced && roster.seats[seat].address == seen.address;
            own.seat == seat && !own_ghost
        }
        // Another deployment is repairing it, or has done so.
        Some(other) => other.generation > 0,
        None => is_being_reset(view, seen),
    }
}

/// The next step towards a seat for a node that has none.
fn seat(view: &View, roster: &Roster, node: usize, age: Duration) -> Option<Step> {
    let seen = &view.nodes[node];
    let cause = match seen.standing {
        Standing::Out(Cause::Reset) => Cause::Restarted,
        Standing::Out(cause) => cause,
        Standing::Stray => Cause::Displaced,
        _ => return None,
    };
    let occupied = |seat| view.nodes.iter().any(|other| other.standing == Standing::Seated(seat));
    if let Some(bid) = live_bid(roster, seen).filter(|bid| !occupied(bid.seat)) {
        return Some(Step::Repair { node, bid, sources: view.sources_needed() });
    }
    let promised = |seat: usize| {
        view.answering().iter().map(|other| &view.nodes[other]).any(|other| {
            matches!(other.standing, Standing::Out(_)) && roster.seats[seat].nonce == other.nonce()
                || live_bid(roster, other).is_some_and(|bid| bid.seat == seat)
        })
    };
    if seen.standing != Standing::Stray && roster.seat_of(seen.nonce()).is_some() {
        return None; // A founding member, which needs only to be admitted.
    }
    // Any free seat is safe. The addresses help to avoid that of a node which is merely away.
    let unlikeness = |&seat: &usize| {
        let address = &roster.seats[seat].address;
        let listed = view.nodes.iter().any(|other| other.address == *address);
        (*address != seen.address, listed, roster.seats[seat].nonce != 0)
    };
    let seat =
        view.open_seats(node, roster).filter(|&seat| !promised(seat)).min_by_key(unlikeness)?;
    let is_too_soon = age < HEAD_START && live_bid(roster, seen).is_some();
    if is_too_soon || age < TRUCE && is_contested(view, roster, seen, cause, seat) {
        return None;
    }
    let occupant = &roster.seats[seat];
    let lead = if view.is_stranger(occupant) { SWAP_LEAD } else { 1 };
    let generation = occupant.generation.saturating_add(lead);
    Some(Step::MarkOut {
        node,
        cause,
        bid: Some(Bid { deployment: roster.deployment, seat, generation }),
    })
}
