//! The queue inside one client. Only the first in line for a resource talks to the nodes.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::holder::Holder;
use crate::keys::{Key, Mode};
use crate::lease::{Lease, Leases};
use crate::time::Moment;

/// What a waiter may do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Move {
    /// Try once, because there may be room.
    Chance,
    /// Queue on the nodes, for everyone in this line.
    Lead,
}

struct Waiter {
    mode: Mode,
    /// It is trying, or is about to.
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
    /// The lease that the first in line may get with no round.
    predecessor: Option<Arc<Lease>>,
}

/// All of a client's lines, by a keyed hash of their resources. Lines serve only fairness and
/// economy, so even a collision could not make two holders: a lease that is passed on is checked
/// against the keys of the request.
#[derive(Default)]
pub(crate) struct Lines {
    hasher: RandomState,
    lines: Mutex<HashMap<u64, Line>>,
}

impl Lines {
    pub(super) fn join<'a>(&'a self, leases: &'a Leases, keys: &[Key], mode: Mode) -> Place<'a> {
        let id = self.hasher.hash_one(keys);
        let mut lines = self.lines.lock();
        let line = lines.entry(id).or_default();
        let alike = line.waiters.values().next_back().is_none_or(|last| last.mode == mode);
        line.blocked |= !alike || line.waiters.len() >= mode.capacity();
        let number = line.joined;
        line.joined += 1;
        line.waiters.insert(number, Waiter { mode, has_chance: !line.blocked, waker: None });
        Place { lines: self, leases, id, number, granted: false }
    }
}

/// A place in a line. Dropping it leaves the line.
pub(crate) struct Place<'a> {
    lines: &'a Lines,
    leases: &'a Leases,
    id: u64,
    number: u64,
    pub(super) granted: bool,
}

impl Place<'_> {
    fn with_line<T>(&self, work: impl FnOnce(&mut Line) -> T) -> T {
        work(self.lines.lines.lock().entry(self.id).or_default())
    }

    /// The lease of the task that was last granted from this line, if that may be passed on.
    pub(super) fn predecessor(&self) -> Option<Arc<Lease>> {
        self.with_line(|line| line.predecessor.clone())
    }

    /// Leaves the line with `lease`, which the next in line may have afterwards.
    pub fn leave_with(self, lease: &Arc<Lease>) {
        if self.with_line(|line| line.waiters.len() > 1) && lease.offer(self.leases) {
            self.with_line(|line| line.predecessor = Some(lease.clone()));
        }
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
        let Some(line) = lines.get_mut(&self.id) else { return };
        let Some(Waiter { mode, .. }) = line.waiters.remove(&self.number) else { return };
        if line.waiters.is_empty() {
            let unwanted = lines.remove(&self.id).and_then(|line| line.predecessor);
            drop(lines);
            return unwanted.into_iter().for_each(|lease| lease.decline(self.leases));
        }
        if self.granted {
            line.news = News::default();
        }
        let mut wakers = Vec::new();
        if self.granted && mode.capacity() > 1 {
            // Each success lets two neighbours try, so a run of n readers gets in in log n rounds,
            // and a full semaphore sees at most two vain tries for each grant.
            let neighbours = line.waiters.range_mut(line.offered..).take(2);
            for (&number, waiter) in neighbours.take_while(|(_, waiter)| waiter.mode == mode) {
                (waiter.has_chance, line.offered) = (true, number + 1);
                wakers.extend(waiter.waker.take());
            }
        }
        wakers.extend(line.waiters.values_mut().next().and_then(|first| first.waker.take()));
        drop(lines);
        wakers.into_iter().for_each(Waker::wake);
    }
}
