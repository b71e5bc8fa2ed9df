//! The queue inside one client. Only the first in line for a resource talks to the nodes.

use std::collections::BTreeMap;
use std::collections::hash_map;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::crowded::Crowded;
use super::gate::{Entry, Gate};
use crate::holder::Holder;
use crate::keys::{Key, Mode};
use crate::lease::{Lease, Leases, Request};
use crate::time::Moment;

/// The most leases that a line keeps on offer. Further permits go back to the nodes.
const OFFERS: usize = 32;

/// What a waiter may do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Move {
    /// Try once, because there may be room.
    Chance,
    /// Queue on the nodes, for everyone in this line.
    Lead,
    /// Take a permit that is on offer, while the leader gets another from the nodes.
    Inherit,
}

struct Waiter {
    mode: Mode,
    /// A neighbour has got in, so it may try too.
    has_chance: bool,
    waker: Option<Waker>,
}

/// What the line's leaders have found out, for those behind them.
#[derive(Default)]
pub(super) struct News {
    pub holder: Option<Holder>,
    /// Since when the nodes have been away.
    pub outage: Option<Moment>,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<u64, Waiter>,
    joined: u64,
    /// Waiters below this number have had a chance since the leader began.
    offered: u64,
    /// Someone has had to wait, so newcomers go to the back.
    blocked: bool,
    news: News,
    /// The leases of tasks from this line that may be passed on.
    offers: Offers,
}

pub(super) type Offers = SmallVec<[Arc<Lease>; 2]>;

impl Line {
    /// Adds a waiter. Gives its number, and whether it may try at once.
    fn join(&mut self, mode: Mode) -> (u64, bool) {
        let alike = self.waiters.values().next_back().is_none_or(|last| last.mode == mode);
        self.blocked |= !alike || self.waiters.len() >= mode.capacity();
        let number = self.joined;
        self.joined += 1;
        self.waiters.insert(number, Waiter { mode, has_chance: false, waker: None });
        (number, !self.blocked)
    }

    /// Puts `lease` on offer, if it can be, and says whether it is.
    fn offer(&mut self, leases: &Leases, lease: &Arc<Lease>) -> bool {
        self.offers.retain(|lease| lease.is_on_offer());
        let is_offered = self.offers.len() < OFFERS && lease.offer(leases);
        self.offers.extend(is_offered.then(|| lease.clone()));
        is_offered
    }

    /// Who gets the leases on offer. That is the first in line, unless the nodes may have further
    /// permits: if it were served from here each time, it would never get to fetch those.
    fn heir(&mut self) -> Option<u64> {
        self.offers.retain(|lease| lease.is_on_offer());
        if self.offers.is_empty() {
            return None;
        }
        let mut waiters = self.waiters.iter();
        let (first, Waiter { mode, .. }) = waiters.next()?;
        let fetches = matches!(mode, Mode::Permit(permits) if self.offers.len() < *permits);
        Some(*waiters.next().filter(|_| fetches).map_or(first, |(second, _)| second))
    }

    /// The wakers of those who may have something new to do: the first and the heir.
    fn front_wakers(&mut self) -> [Option<Waker>; 2] {
        [self.waiters.keys().next().copied(), self.heir()]
            .map(|number| self.waiters.get_mut(&number?)?.waker.take())
    }

    fn outlook(&mut self, number: u64) -> Outlook {
        let offers = if self.heir() == Some(number) { self.offers.clone() } else { Offers::new() };
        Outlook { offers, is_first: self.waiters.keys().next() == Some(&number) }
    }
}

/// A line, or only the mode of its first task. Most tasks stay alone, and never pay for the rest.
struct LazyLine {
    first: Mode,
    line: Option<Box<Line>>,
}

impl LazyLine {
    fn get(&mut self) -> &mut Line {
        self.line.get_or_insert_with(|| {
            let mut line = Box::<Line>::default();
            line.join(self.first);
            line
        })
    }
}

/// What a waiter can hope for from its own client.
pub(super) struct Outlook {
    /// The leases that it may get with no round.
    pub offers: Offers,
    pub is_first: bool,
}

/// All of a client's lines, by a keyed hash of their resources. Lines serve only fairness and
/// economy, so even a collision could not make two holders: a lease that is passed on is checked
/// against the keys of the request.
#[derive(Default)]
pub(crate) struct Lines {
    hasher: RandomState,
    lines: Mutex<FxHashMap<u64, LazyLine>>,
    gate: Gate,
    crowded: Crowded,
}

impl Lines {
    /// Lets the line for `keys`, if there is one, have `lease` once its guard goes. A line is locked
    /// before a lease.
    pub fn offer(&self, leases: &Leases, keys: &[Key], lease: &Arc<Lease>) {
        let (id, mut lines) = (self.hasher.hash_one(keys), self.lines.lock());
        let Some(line) = lines.get_mut(&id).map(LazyLine::get) else { return };
        if line.offer(leases, lease) {
            let wakers = line.front_wakers();
            drop(lines);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }

    /// Takes a place in the line for `keys`, and says whether its task may try at once.
    pub(super) fn join<'a>(
        &'a self,
        leases: &'a Leases,
        keys: &[Key],
        mode: Mode,
    ) -> (Place<'a>, bool) {
        let id = self.hasher.hash_one(keys);
        let (number, has_chance) = match self.lines.lock().entry(id) {
            hash_map::Entry::Occupied(line) => line.into_mut().get().join(mode),
            hash_map::Entry::Vacant(none) => {
                none.insert(LazyLine { first: mode, line: None });
                (0, true)
            }
        };
        let (granted, inherited, entry, bequest) = Default::default();
        (Place { lines: self, leases, id, number, granted, inherited, entry, bequest }, has_chance)
    }
}

/// A place in a line. Dropping it leaves the line.
pub(crate) struct Place<'a> {
    lines: &'a Lines,
    leases: &'a Leases,
    id: u64,
    number: u64,
    pub(super) granted: bool,
    /// It was granted a lease from this line, which shows no room on the nodes.
    pub(super) inherited: bool,
    entry: Option<Box<Entry>>,
    /// The lease that it leaves on offer.
    bequest: Option<Arc<Lease>>,
}

impl Place<'_> {
    fn with_line<T>(&self, work: impl FnOnce(&mut Line) -> T) -> T {
        let mut lines = self.lines.lines.lock();
        // A line lasts as long as any of its places.
        work(lines.entry(self.id).or_insert(LazyLine { first: Mode::Exclusive, line: None }).get())
    }

    pub(super) fn outlook(&self) -> Outlook {
        self.with_line(|line| line.outlook(self.number))
    }

    /// Resolves once there is a new offer for this waiter, or it has become the first.
    pub(super) async fn better_than(&self, known: &Outlook) {
        let is_known = |lease: &Arc<Lease>| known.offers.iter().any(|old| Arc::ptr_eq(old, lease));
        poll_fn(|cx| {
            self.with_line(|line| {
                let Outlook { offers, is_first } = line.outlook(self.number);
                if is_first != known.is_first || !offers.last().is_none_or(is_known) {
                    return Poll::Ready(());
                }
                if let Some(waiter) = line.waiters.get_mut(&self.number) {
                    waiter.waker = Some(cx.waker().clone());
                }
                Poll::Pending
            })
        })
        .await;
    }

    /// Waits at the gate, if `request` is one of those that do.
    pub(super) async fn pass_gate(&mut self, request: &Request) {
        if request.keys.len() > 1 && request.mode == Mode::Exclusive {
            let pass = Box::pin(self.lines.gate.pass(&self.leases.nodes.settings, request));
            self.entry = Some(Box::new(pass.await));
        }
    }

    /// Leaves the line with the `lease` for `request`, which the next in line may have afterwards.
    pub fn leave_with(mut self, request: &Request, lease: &Arc<Lease>) {
        if let Some(entry) = self.entry.take() {
            lease.drop_at_release(entry);
        }
        self.bequest = request.shares_turns().then(|| lease.clone());
    }

    pub(super) fn crowded(&self) -> &Crowded {
        &self.lines.crowded
    }

    /// How many tasks are in the line.
    pub(super) fn tasks(&self) -> usize {
        self.with_line(|line| line.waiters.len())
    }

    pub(super) fn with_news<T>(&self, work: impl FnOnce(&mut News) -> T) -> T {
        self.with_line(|line| work(&mut line.news))
    }

    /// Waits for something to do. Asking again after a chance means that it failed.
    pub(super) async fn next_move(&self) -> Move {
        poll_fn(|cx| {
            self.with_line(|line| {
                let first = line.waiters.keys().next() == Some(&self.number);
                let is_heir = !first && line.heir() == Some(self.number);
                let Some(waiter) = line.waiters.get_mut(&self.number) else {
                    return Poll::Ready(Move::Lead);
                };
                if std::mem::take(&mut waiter.has_chance) {
                    return Poll::Ready(Move::Chance);
                }
                line.blocked = true;
                if first {
                    line.offered = self.number + 1;
                    return Poll::Ready(Move::Lead);
                }
                if is_heir {
                    return Poll::Ready(Move::Inherit);
                }
                waiter.waker = Some(cx.waker().clone());
                Poll::Pending
            })
        })
        .await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.lines.lock();
        let hash_map::Entry::Occupied(mut found) = lines.entry(self.id) else { return };
        let Some(line) = found.get_mut().line.as_mut().filter(|line| line.waiters.len() > 1) else {
            let unwanted = found.remove().line.map(|line| line.offers);
            drop(lines);
            return unwanted.into_iter().flatten().for_each(|lease| lease.decline(self.leases));
        };
        let Some(Waiter { mode, .. }) = line.waiters.remove(&self.number) else { return };
        if let Some(lease) = &self.bequest {
            line.offer(self.leases, lease);
        }
        if self.granted {
            line.news = News::default();
        }
        let mut wakers = Vec::new();
        if self.granted && !self.inherited && mode.capacity() > 1 {
            // Each success lets two neighbours try, so a run of n readers gets in in log n rounds,
            // and a full semaphore sees at most two vain tries for each grant.
            let neighbours = line.waiters.range_mut(line.offered..).take(2);
            for (&number, waiter) in neighbours.take_while(|(_, waiter)| waiter.mode == mode) {
                (waiter.has_chance, line.offered) = (true, number + 1);
                wakers.extend(waiter.waker.take());
            }
        }
        wakers.extend(line.front_wakers().into_iter().flatten());
        drop(lines);
        wakers.into_iter().for_each(Waker::wake);
    }
}
