//! The tickets of one request, and what it does with reservations that it cannot use yet.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::refresh::refresh;
use crate::lease::{Attempt, Leases, Request, Setback, Ticket};
use crate::membership::View;
use crate::time::Moment;

/// How often a reservation that is not enough for an attempt is prolonged.
const PROLONG: Duration = Duration::from_millis(400);
/// How long a waiter for several keys first keeps some reserved while it gets no more. It then stands
/// aside, since others may want them, and the holder that it waits for may be among those.
const PATIENCE: Duration = Duration::from_millis(200);

/// A request's tickets. They have one time of arrival, so waiters are ordered alike on every key.
/// Dropping this leaves the queues.
pub(super) struct Claims<'a> {
    leases: &'a Leases,
    request: &'a Request,
    /// A place for each key.
    pub tickets: Vec<Option<Arc<Ticket>>>,
    arrival: Option<u64>,
    /// How many tasks the tickets say wait in this place.
    tasks: usize,
    pub wake: Arc<Notify>,
    /// How many attempts others have stood in the way of.
    pub refusals: usize,
    prolong_at: Moment,
    partial: Partial,
    patience: Duration,
}

/// Where a waiter for several keys stands.
#[derive(Clone, Copy)]
enum Partial {
    /// It has had this many keys reserved since then.
    Keeping(usize, Moment),
    /// It passes each reservation on, and makes its attempt when the last comes.
    Aside,
}

impl<'a> Claims<'a> {
    pub fn new(leases: &'a Leases, request: &'a Request) -> Self {
        Self {
            leases,
            request,
            tickets: vec![None; request.keys.len()],
            arrival: None,
            tasks: 0,
            wake: Arc::default(),
            refusals: 0,
            prolong_at: Moment::NEVER,
            partial: Partial::Keeping(0, Moment::NEVER),
            patience: PATIENCE,
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<Ticket>> {
        self.tickets.iter().flatten()
    }

    /// Makes sure of a ticket for each key that it waits for, which speaks for `tasks` tasks. Gives
    /// the tickets that those replace.
    fn take(&mut self, view: &View, tasks: usize) -> Vec<Arc<Ticket>> {
        let (Leases { nodes, tickets, .. }, request) = (self.leases, self.request);
        let arrival = *self.arrival.get_or_insert_with(|| nodes.node_time(view, request.arrival));
        let outdated = std::mem::replace(&mut self.tasks, tasks) != tasks;
        let (keeping, mut old) = (matches!(self.partial, Partial::Keeping(..)), Vec::new());
        for (position, place) in self.tickets.iter_mut().enumerate() {
            if place.as_ref().map_or(keeping, |_| outdated) {
                let wake = self.wake.clone();
                let ticket = tickets.issue(nodes, (request, position), arrival, tasks, wake);
                old.extend(place.replace(ticket));
            }
        }
        old
    }

    /// Puts the tickets in the queues, or keeps them there. The tokens of a failed attempt go only
    /// after that, so that their keys pass to this waiter if it is still first.
    pub async fn refresh(
        &mut self,
        view: &View,
        tasks: usize,
        failed: Option<Attempt<'_>>,
    ) -> Option<Setback> {
        let (leases, mut rounds) = (self.leases, Vec::new());
        let replaced = scopeguard::guard(self.take(view, tasks), |replaced| {
            replaced.into_iter().for_each(|ticket| leases.leave_queue(view, ticket));
        });
        for (position, ticket) in self.tickets.iter().enumerate() {
            let Some(ticket) = ticket else { continue };
            rounds.push((position, refresh(leases, view, ticket).await));
        }
        drop((replaced, failed));
        let reserved = async {
            while !self.suffice(view) {
                self.wake.notified().await;
            }
        };
        tokio::select! {
            biased;
            setback = Setback::of(&leases.nodes, view, rounds) => setback,
            () = reserved => None,
        }
    }

    /// Whether it is time for an attempt. A release goes to all nodes at once, so an attempt sent at
    /// the first wake-up follows it everywhere. Once that has failed, it takes a majority.
    pub fn suffice(&self, view: &View) -> bool {
        let enough = if self.refusals == 0 { 1 } else { view.majority() };
        self.iter().all(|ticket| (ticket.reserved() & view.voters()).len() >= enough)
    }

    /// Prolongs or passes on the reservations that do not suffice, and says when to do so again.
    pub async fn tend(&mut self, view: &View) -> Moment {
        let now = self.leases.nodes.now();
        let aside_at = self.stand_aside(view, now);
        let has_any = |ticket: &&Arc<Ticket>| !ticket.reserved().is_empty();
        if now >= self.prolong_at {
            self.prolong_at = Moment::NEVER;
            for ticket in self.iter().filter(has_any) {
                refresh(self.leases, view, ticket).await;
            }
        }
        if self.iter().any(|ticket| has_any(&ticket)) {
            self.prolong_at = self.prolong_at.min(now + PROLONG);
        }
        aside_at.min(self.prolong_at)
    }

    /// Passes on the reserved keys if it is time for that, and otherwise says when it will be.
    fn stand_aside(&mut self, view: &View, now: Moment) -> Moment {
        let reserved = self.iter().filter(|ticket| ticket.is_reserved(view)).count();
        if let Partial::Keeping(before, since) = &mut self.partial {
            if reserved > std::mem::replace(before, reserved) {
                *since = now;
            }
            if reserved == 0 {
                return Moment::NEVER;
            } else if now < *since + self.patience {
                return *since + self.patience;
            }
            self.partial = Partial::Aside;
        }
        self.leave_where(|ticket| ticket.is_reserved(view));
        Moment::NEVER
    }

    /// Forgets the reservations, which an attempt is about to use up.
    pub fn spend(&self) {
        self.iter().for_each(|ticket| ticket.spend());
    }

    /// Says that an attempt was refused. A waiter that stood aside has then been passed, and is
    /// twice as patient from now on, so that it cannot starve.
    pub fn refused(&mut self) {
        self.refusals += 1;
        let before = std::mem::replace(&mut self.partial, Partial::Keeping(0, Moment::NEVER));
        if matches!(before, Partial::Aside) {
            self.patience = self.patience.saturating_mul(2);
        }
    }

    /// Hands the tickets over to the lease that they led to.
    pub fn used(mut self) {
        self.tickets.drain(..).flatten().for_each(|ticket| self.leases.tickets.forget(&ticket));
    }

    fn leave_where(&mut self, wanted: impl Fn(&Ticket) -> bool) {
        let view = self.leases.nodes.view();
        for place in &mut self.tickets {
            if let Some(ticket) = place.take_if(|ticket| wanted(ticket)) {
                self.leases.leave_queue(&view, ticket);
            }
        }
    }
}

impl Drop for Claims<'_> {
    fn drop(&mut self) {
        self.leave_where(|_| true);
    }
}
