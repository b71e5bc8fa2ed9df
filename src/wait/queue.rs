//! Waiting in the queues on the nodes, which serve clients in order of arrival.

use std::pin::pin;
use std::time::Duration;

use tokio::time::sleep;

use super::claims::Claims;
use super::line::{News, Place};
use super::lookout::Lookout;
use super::obstacle::{Obstacle, held, positions};
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::lease::{Approach, Attempt, Leases, Request, Setback, attempt};
use crate::membership::View;
use crate::round::{Outcome, Retry};
use crate::time::Moment;

/// How old the news may be from which a waiter that gives up names the holder.
const RECENT: Duration = Duration::from_millis(300);

/// The first in a line, who waits on the nodes for all of it.
pub(super) struct Leader<'c, 'w> {
    leases: &'c Leases,
    request: &'w Request,
    place: &'w Place<'w>,
    claims: Claims<'w>,
    retry: Retry<'c>,
    polls: Backoff,
    /// The positions of the keys that the last attempt did not get.
    refused: Vec<usize>,
}

impl<'c: 'w, 'w> Leader<'c, 'w> {
    pub fn new(
        leases: &'c Leases,
        request: &'w Request,
        place: &'w Place<'w>,
        refused: Vec<usize>,
    ) -> Self {
        Self {
            leases,
            request,
            place,
            claims: Claims::new(leases, request),
            retry: leases.nodes.retry(request.deadline()),
            polls: Backoff::new(leases.nodes.settings.backoff),
            refused,
        }
    }

    /// Waits until the keys are granted, or the deadline passes.
    pub async fn run(mut self) -> Result<Attempt<'c>> {
        let nodes = &self.leases.nodes;
        let mut failed = None;
        loop {
            let mut view = nodes.view();
            if !view.has_majority() {
                failed = None;
                view = nodes.majority(self.outage_ends()).await?;
            }
            let (failed_again, tasks) =
                (failed.is_some() && self.claims.refusals > 1, self.place.tasks());
            let reserved = match self.claims.refresh(&view, tasks, failed.take()).await {
                None => true,
                Some(Setback::Blocked(mut blocked)) => {
                    // On the other keys, its own tokens may still have been in the way.
                    blocked.sort_by_key(|(at, _)| self.refused.binary_search(at).is_err());
                    self.await_reservations(&view, tasks, &blocked).await?
                }
                Some(Setback::Outage(error)) => {
                    self.ride_out(error).await?;
                    false
                }
            };
            if failed_again {
                self.retry.deadline = self.request.deadline();
                self.retry.pause().await;
            }
            if !reserved {
                continue;
            }
            self.claims.spend();
            let (view, approach) =
                (nodes.view(), Approach::InTurn { tickets: &self.claims.tickets });
            let (tokens, setback) = attempt(self.leases, &view, self.request, approach).await?;
            match setback {
                None => {
                    let was_behind =
                        self.claims.tickets.iter().flatten().any(|own| own.ahead() > 0);
                    self.place.crowded().set(&self.request.keys, was_behind);
                    self.claims.used();
                    return Ok(tokens);
                }
                Some(Setback::Outage(error)) => {
                    drop(tokens);
                    self.ride_out(error).await?;
                }
                Some(Setback::Blocked(blocked)) => {
                    self.note(&blocked)?;
                    self.check_deadline(&blocked)?;
                    self.refused = positions(&blocked);
                    self.claims.refused();
                    failed = Some(tokens);
                }
            }
        }
    }

    /// Sleeps until every key is reserved, which it then reports, or until it is time to refresh.
    async fn await_reservations(
        &mut self,
        view: &View,
        tasks: usize,
        blocked: &[(usize, Outcome)],
    ) -> Result<bool> {
        let (Self { leases, request, place, .. }, obstacle) = (&*self, self.note(blocked)?);
        let (nodes, deadline) = (&leases.nodes, request.deadline());
        let refused = |(position, _): &(usize, _)| self.claims.tickets[*position].clone();
        let tickets = blocked.iter().filter_map(refused).collect();
        let lookout = Lookout { leases, request, view, place, tasks, tickets, obstacle };
        let (refreshed, claims) = (nodes.now(), &mut self.claims);
        {
            let mut watch = pin!(lookout.watch(&mut self.polls));
            // A node that has just joined has no ticket yet, and one that has left wakes nobody.
            let mut changed = pin!(nodes.changed(view));
            while !claims.suffice(view) && nodes.now() < deadline {
                // Both queue for one lane, where a place that is given to either must be taken up.
                let next = tokio::select! {
                    biased;
                    next = claims.tend(view) => next.min(deadline),
                    () = &mut watch => return Ok(false),
                };
                tokio::select! {
                    biased;
                    () = claims.wake.notified() => {}
                    () = &mut changed => return Ok(false),
                    () = &mut watch => return Ok(false),
                    () = sleep(next.since(nodes.now())), if next != Moment::NEVER => {}
                }
            }
        }
        let reserved = claims.suffice(view);
        if !reserved && nodes.now() < refreshed + RECENT {
            self.check_deadline(blocked)?;
        }
        Ok(reserved)
    }

    /// Finds who is in the way, and tells the line.
    fn note(&self, blocked: &[(usize, Outcome)]) -> Result<Option<Obstacle>> {
        let obstacle = Obstacle::find(&self.leases.nodes, self.request, blocked)?;
        let holder = obstacle.as_ref().and_then(|obstacle| obstacle.holder.clone());
        self.place.with_news(|news| *news = News { holder, outage: None });
        Ok(obstacle)
    }

    fn check_deadline(&self, blocked: &[(usize, Outcome)]) -> Result<()> {
        if self.leases.nodes.now() < self.request.deadline() {
            return Ok(());
        }
        let position = blocked.first().map_or(0, |(position, _)| *position);
        Err(held(
            &self.leases.nodes,
            self.request,
            position,
            self.place.with_news(|news| news.holder.clone()),
        ))
    }

    /// When to give up on the nodes. The line shares one outage, so that those behind the leader do
    /// not each sit it out again.
    fn outage_ends(&self) -> Moment {
        let nodes = &self.leases.nodes;
        let since = self.place.with_news(|news| *news.outage.get_or_insert_with(|| nodes.now()));
        self.request.deadline().min(since.max(self.request.arrival) + nodes.settings.outage_timeout)
    }

    async fn ride_out(&mut self, error: Error) -> Result<()> {
        self.retry.deadline = self.outage_ends();
        self.retry.after(error).await
    }
}
