//! One node, judged by its own mark and by what this client has seen of it before.

use std::collections::VecDeque;
use std::time::Duration;

use super::annex::{Annex, Layout};
use super::mark::{Bid, Cause, Mark, Member, Roster, State};
use super::retired::Retired;
use crate::error::Problem;
use crate::time::Moment;
use crate::transport::{Evictions, Link, Sighting};

/// How many of a node's nonces a client remembers.
const NONCES: usize = 16;

/// Where a node stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// It does not answer, or must not be used.
    Absent(Problem),
    /// It may have lost data, and its mark does not say so yet.
    Forgetful(Cause),
    /// It is marked out.
    Out(Cause),
    /// It is marked out, and cannot be repaired while this key holds rubbish.
    Spoiled(String),
    /// It is marked in, but the leading roster has given its seat away, or never had it.
    Stray,
    /// It is listed beyond the seats, and counts for nothing.
    Spare,
    /// It has been replaced, and counts as away until an operator brings it back.
    Retired,
    /// It votes, from this seat.
    Seated(usize),
}

/// What a client has seen at one place in its list.
#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// The latest first.
    nonces: VecDeque<u64>,
    /// When the latest was first seen.
    pub since: Moment,
    /// How many resets of the server's statistics had been seen by then.
    resets: u64,
    /// How many aborted migrations have been seen, and the nonce that the last one left behind.
    aborted: (u64, u64),
}

impl History {
    /// Records `nonce`. Says whether it has been seen replaced, so that its mark is an old copy.
    fn is_outdated(&mut self, nonce: u64, resets: u64, now: Moment) -> bool {
        if let Some(position) = self.nonces.iter().position(|&known| known == nonce) {
            return position > 0;
        }
        self.nonces.push_front(nonce);
        self.nonces.truncate(NONCES);
        (self.since, self.resets) = (now, resets);
        false
    }

    /// Whether `nonce` is the first since a migration was aborted, and so may lack keys.
    fn is_left_behind(&mut self, nonce: u64, aborted: u64) -> bool {
        if self.aborted.0 != aborted {
            self.aborted = (aborted, nonce);
        }
        self.aborted.1 == nonce
    }
}

/// One node as a [`View`](super::View) has it.
#[derive(Debug)]
pub(super) struct Seen {
    pub address: String,
    pub standing: Standing,
    pub sighting: Option<Sighting>,
    pub mark: Option<Mark>,
    /// Missing if a client of release 0.1 wrote the mark.
    pub annex: Option<Annex>,
    pub history: History,
}

impl Seen {
    /// Judges a node. One that is marked in is a stray until the view has found its seat.
    pub fn new(address: &str, link: Link, history: &mut History, now: Moment) -> Self {
        let mut seen = Self {
            address: address.to_owned(),
            standing: Standing::Stray,
            sighting: None,
            mark: None,
            annex: None,
            history: History::default(),
        };
        seen.standing = match link {
            Link::Down(problem) => Standing::Absent(problem),
            Link::Up(sighting) => {
                let standing = seen.read(&sighting, history, now);
                seen.sighting = Some(sighting);
                standing.unwrap_or_else(Standing::Absent)
            }
        };
        seen.history = history.clone();
        seen
    }

    fn read(
        &mut self,
        sighting: &Sighting,
        history: &mut History,
        now: Moment,
    ) -> Result<Standing, Problem> {
        let Some(mark) = Mark::parse(&sighting.mark)? else {
            return Ok(Standing::Forgetful(Cause::Empty));
        };
        let (facts, mark) = (&sighting.facts, &*self.mark.insert(mark));
        self.annex = Annex::parse(&sighting.annex).filter(|annex| annex.nonce == mark.nonce);
        let restarted = facts.run.is_some() && facts.run != mark.run;
        // A server that follows another and is promoted again keeps its `run_id`, and can get its
        // own mark back without the leases that came later. Promotion gives it a new replication id.
        let resynced = match &self.annex {
            Some(annex) => facts.replication.is_some() && facts.replication != annex.replication,
            // A mark of release 0.1 has no annex.
            None => facts.promoted,
        };
        let evictions = facts.evictions.as_ref();
        let outdated =
            history.is_outdated(mark.nonce, evictions.map_or(0, |known| known.resets), now);
        let evicted = evictions
            .is_some_and(|known| may_have_evicted(known, mark, self.annex.as_ref(), history));
        // A slot can leave a server and come back to it, and the server then has a later epoch.
        let migrated = history.is_left_behind(mark.nonce, sighting.aborted)
            || self.annex.as_ref().is_some_and(|annex| facts.epoch > annex.epoch);
        if outdated || migrated || restarted || resynced || evicted {
            return Ok(Standing::Forgetful(Cause::Restarted));
        }
        let rubbish = self.annex.as_ref().and_then(|annex| annex.rubbish.clone());
        Ok(match (&mark.state, rubbish) {
            (State::In(_), _) => Standing::Stray,
            (State::Out { .. }, Some(key)) => Standing::Spoiled(key),
            (State::Out { cause, .. }, None) => Standing::Out(*cause),
        })
    }

    pub fn evictions(&self) -> Option<&Evictions> {
        self.sighting.as_ref()?.facts.evictions.as_ref()
    }

    /// Whether it has no annex, or one that would soon fail to show a reset of its statistics.
    pub fn needs_annex(&self) -> bool {
        let Some(annex) = &self.annex else { return true };
        let evictions = self.evictions().filter(|known| known.possible);
        evictions.is_some_and(|known| !annex.evicts || known.counters.outgrew(annex.counters))
    }

    /// Its annex with `retired`, if that is news to it. This is written together with a roster, so
    /// that whoever sees a swap also sees who left.
    pub fn annex_with(&self, retired: &Retired) -> Option<Annex> {
        let outdated = self.annex.clone().filter(|annex| annex.retired != *retired)?;
        Some(Annex { retired: retired.clone(), ..outdated })
    }

    pub fn nonce(&self) -> u64 {
        self.mark.as_ref().map_or(0, |mark| mark.nonce)
    }

    /// Whether this client has ever seen `nonce` here.
    pub fn has_had(&self, nonce: u64) -> bool {
        self.history.nonces.contains(&nonce)
    }

    pub fn stamp(&self) -> u64 {
        self.sighting.as_ref().map_or(0, |sighting| sighting.stamp)
    }

    /// Stays the same only while the node is sure to have what this client has sent it. Unlike the stamp
    /// it outlasts an admission or a change of roster, which every client sees at once.
    pub fn life(&self) -> (u64, u64) {
        (self.sighting.as_ref().map_or(0, |sighting| sighting.steady_since), self.nonce())
    }

    /// The mark exactly as the node has it.
    pub fn bytes(&self) -> &[u8] {
        self.sighting.as_ref().map_or(&[], |sighting| &sighting.mark)
    }

    /// Whether it is marked in and has not forgotten.
    pub fn is_in(&self) -> bool {
        matches!(self.standing, Standing::Stray | Standing::Seated(_))
    }

    /// Whether it is new, or may have lost some of what it was given.
    pub fn has_lost_data(&self) -> bool {
        match self.standing {
            Standing::Forgetful(_) | Standing::Spoiled(_) => true,
            Standing::Out(cause) => cause != Cause::Displaced,
            _ => false,
        }
    }

    /// Whether it is out because it was new or had lost everything.
    pub fn is_empty(&self) -> bool {
        self.standing == Standing::Out(Cause::Empty)
    }

    /// The node's roster, if it is in and has not forgotten.
    pub fn roster(&self) -> Option<&Roster> {
        self.mark.as_ref().filter(|_| self.is_in())?.roster()
    }

    /// The node's seat under `roster`.
    pub fn seat_in(&self, roster: &Roster) -> Option<usize> {
        self.roster().filter(|own| own.is_of(roster))?;
        roster.seat_of(self.nonce())
    }

    /// The seat that its mark has or bids for, whether or not it has been beaten to it.
    pub fn claim(&self) -> Option<Bid> {
        match &self.mark.as_ref()?.state {
            State::In(own) => {
                let seat = own.seat_of(self.nonce())?;
                let generation = own.seats[seat].generation;
                Some(Bid { deployment: own.deployment, seat, generation })
            }
            State::Out { bid, .. } => *bid,
        }
    }

    /// The layout for which it was marked.
    pub fn layout(&self) -> Option<Layout> {
        let Annex { era, replaces, resize, .. } = self.annex.clone().unwrap_or_default();
        let mark = self.mark.as_ref()?;
        let resize = resize.filter(|_| mark.roster().is_none());
        Some(Layout { size: mark.nodes, era, replaces, resize })
    }

    /// Whether `occupant` is this node, now or before it forgot.
    pub fn is(&self, occupant: &Member) -> bool {
        self.has_had(occupant.nonce) || self.address == occupant.address
    }

    /// Whether a `reset` has marked it out for `layout`.
    pub fn is_reset_for(&self, layout: &Layout) -> bool {
        let reset = |mark: &Mark| matches!(mark.state, State::Out { cause: Cause::Reset, .. });
        let current = matches!(self.standing, Standing::Out(_) | Standing::Spare);
        current && self.fits(layout) && self.mark.as_ref().is_some_and(reset)
    }

    /// Like [`Self::layout`], unless that is only the guess of a founding that has not got far.
    pub fn known_layout(&self) -> Option<Layout> {
        let guess = self.annex.as_ref().is_some_and(|annex| annex.guess);
        self.layout().filter(|_| !guess || self.mark.as_ref().and_then(Mark::roster).is_some())
    }

    pub fn is_marked_spare(&self) -> bool {
        self.annex.as_ref().is_some_and(|annex| annex.spare)
    }

    /// Whether it has, or had, a seat that the resize to `layout` takes away, and has all its data.
    pub fn is_closed_by(&self, layout: &Layout) -> bool {
        let Some(resize) = &layout.resize else { return false };
        let closed = self.fits(layout) && self.annex.as_ref().is_some_and(|annex| annex.closed);
        match self.standing {
            Standing::Stray | Standing::Seated(_) => resize.seated.contains(&self.nonce()),
            Standing::Out(_) => closed,
            _ => false,
        }
    }

    /// Whether it was marked for `layout`.
    pub fn fits(&self, layout: &Layout) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.nodes == layout.size)
            && self.annex.as_ref().is_none_or(|annex| annex.era == layout.era)
    }

    /// How long it has had its nonce, if its clock shows `clock` milliseconds at `now`. A clock
    /// that was set back shows too little, so what this client has seen for itself counts too.
    pub fn age(&self, clock: u64, now: Moment) -> Duration {
        let Some(mark) = &self.mark else { return Duration::ZERO };
        let since = self.annex.as_ref().map_or(mark.since, |annex| annex.since);
        Duration::from_millis(clock.saturating_sub(since)).max(now.since(self.history.since))
    }

    pub fn is_same_server(&self, other: &Self) -> bool {
        let run = |seen: &Self| seen.sighting.as_ref()?.facts.run.clone();
        let slot = |seen: &Self| seen.sighting.as_ref()?.slot;
        match (run(self), run(other)) {
            (Some(ours), Some(theirs)) => ours == theirs && slot(self) == slot(other),
            _ => self.mark.is_some() && self.nonce() == other.nonce(),
        }
    }
}

/// Whether a server has evicted since it got `mark`, or could have and has reset its statistics.
fn may_have_evicted(
    now: &Evictions,
    mark: &Mark,
    annex: Option<&Annex>,
    history: &History,
) -> bool {
    let could = now.possible || annex.is_some_and(|annex| annex.evicts);
    let was_reset = now.resets != history.resets
        || annex.is_some_and(|annex| now.counters.fell_from(annex.counters));
    now.count != mark.evicted || could && was_reset
}
