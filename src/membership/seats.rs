//! Whose seat is whose while clients' lists differ, and which seat a node may be given.
//!
//! Any seat that no listed node votes from is safe to take. These rules only keep a client with an
//! old list from undoing a swap, which would leave the clients with the present list short.

use super::census::members;
use super::mark::{Member, Roster};
use super::retired::Retired;
use super::seen::{Seen, Standing};
use super::view::View;
use crate::quorum::{NodeSet, blocking_set};

impl View {
    /// Finds out which addresses are retired, and has those nodes count as away.
    pub(super) fn set_retired_aside(&mut self) {
        let annexes = self.nodes.iter().filter_map(|seen| seen.annex.as_ref());
        annexes.for_each(|annex| self.retired.merge(&annex.retired));
        if self.voters().len() == self.size() {
            // No swap is under way, so a voter's address can only have been retired by mistake.
            self.voters().iter().for_each(|node| self.retired.reinstate(&self.nodes[node].address));
        }
        if self.rosters.first().is_some_and(|roster| !self.is_named_alike(roster)) {
            return;
        }
        let roster = self.rosters.first().filter(|_| self.has_majority());
        let has_seat = |seen: &Seen| {
            let mut occupants = roster.iter().flat_map(|roster| &roster.seats);
            occupants.any(|occupant| occupant.nonce != 0 && seen.is(occupant))
        };
        let gone = self.select(|seen| self.retired.contains(&seen.address) && !has_seat(seen));
        for node in ((gone & self.reachable()) - self.voters()).iter() {
            self.nodes[node].standing = Standing::Retired;
        }
    }

    /// Whether `roster` has the seated nodes under this client's names for them. If so, an address
    /// that is not on the list is another server, and not another name for a listed one.
    fn is_named_alike(&self, roster: &Roster) -> bool {
        self.nodes.iter().all(|seen| {
            seen.seat_in(roster).is_none_or(|seat| roster.seats[seat].address == seen.address)
        })
    }

    /// Whether `occupant` is a server that this client does not list.
    pub(super) fn is_stranger(&self, occupant: &Member) -> bool {
        !occupant.address.is_empty() && !self.nodes.iter().any(|seen| seen.is(occupant))
    }

    /// How many of a roster's seats are taken by servers that this client does not list.
    ///
    /// A listed node that lost its data has lost its nonce too, so its seat is known by its address.
    /// Where other clients use other names, each such node is taken to explain one seat.
    pub(super) fn seats_elsewhere(&self, roster: &Roster) -> usize {
        let (mut unknown, mut placed) = (0_usize, NodeSet::default());
        for member in roster.seats.iter().filter(|member| member.nonce != 0) {
            let listed = self.select(|seen| {
                seen.has_had(member.nonce) || !seen.is_in() && seen.address == member.address
            });
            unknown += usize::from(listed.is_empty());
            placed = placed | listed;
        }
        let nameless = self.select(|seen| seen.has_lost_data() || seen.sighting.is_none()) - placed;
        if self.is_named_alike(roster) && members(&self.nodes, roster) > 0 {
            unknown
        } else {
            unknown.saturating_sub(nameless.len())
        }
    }

    /// The seats of `roster` that no listed node votes from, and that `node` may take.
    pub(super) fn open_seats(&self, node: usize, roster: &Roster) -> impl Iterator<Item = usize> {
        let (seen, named_alike) = (&self.nodes[node], self.is_named_alike(roster));
        (0..roster.seats.len()).filter(move |&seat| {
            let occupant = &roster.seats[seat];
            let needs_it = |other: &Seen| other.is(occupant) && other.seat_in(roster).is_none();
            let is_kept = || named_alike && self.nodes.iter().any(needs_it);
            self.nodes.iter().all(|other| other.standing != Standing::Seated(seat))
                && (seen.is(occupant) || !is_kept() && self.may_unseat(seen, roster, occupant))
        })
    }

    fn may_unseat(&self, seen: &Seen, roster: &Roster, occupant: &Member) -> bool {
        // Under any name, a node that still has its data shows by its own mark that it was replaced.
        // A listed node that was given its seat by mistake has not replaced it.
        let is_foreign = |member: &Member| member.nonce != 0 && self.is_stranger(member);
        let replaced = seen.claim().filter(|_| !seen.has_lost_data()).is_some_and(|own| {
            own.deployment != roster.deployment || roster.seats.get(own.seat).is_none_or(is_foreign)
        });
        !replaced || !is_foreign(occupant) || self.is_usurper(occupant)
    }

    /// Whether `occupant` has a seat though it has been replaced.
    pub(super) fn is_usurper(&self, occupant: &Member) -> bool {
        self.is_stranger(occupant) && self.retired.contains(&occupant.address)
    }

    /// Whether a node has been replaced, and only an operator can bring it back.
    pub(super) fn is_barred(&self, node: usize) -> bool {
        let is_shut = |roster| self.open_seats(node, roster).next().is_none();
        match self.nodes[node].standing {
            Standing::Retired => self.voters().len() >= blocking_set(self.size()),
            _ => self.unseated().contains(node) && self.rosters.first().is_some_and(is_shut),
        }
    }

    /// What is retired once `seat` has gone to a listed node.
    pub(super) fn retired_by_swap(&self, seat: usize) -> Retired {
        let mut retired = self.retired.clone();
        if let Some(roster) = self.rosters.first().filter(|roster| self.is_named_alike(roster))
            && let Some(occupant) = roster.seats.get(seat).filter(|seat| self.is_stranger(seat))
        {
            retired.retire(&occupant.address);
        }
        retired
    }

    /// What is retired once an operator has made this list the deployment.
    pub(super) fn retired_by_operator(&self) -> Retired {
        let mut retired = self.retired.clone();
        let occupants = self.nodes.iter().filter_map(Seen::roster).flat_map(|own| &own.seats);
        for occupant in occupants.filter(|occupant| self.is_stranger(occupant)) {
            retired.retire(&occupant.address);
        }
        self.nodes.iter().for_each(|seen| retired.reinstate(&seen.address));
        retired
    }
}
