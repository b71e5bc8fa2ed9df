//! The rounds that a holder runs: renew, fill in, fence and release.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::commands::Step;
use super::held::{Lease, Leases, Part, Rounds};
use super::state::Phase;
use crate::error::{Loss, Result};
use crate::membership::{Epoch, View};
use crate::quorum::{NodeSet, Verdict};
use crate::round::{Lane, Round};
use crate::settings::BRIEFLY;
use crate::time::Moment;

/// A round that a majority accepted for every key.
struct Accepted {
    view: Arc<View>,
    /// No part of it was sent earlier.
    sent: Moment,
    epoch: Epoch,
    /// From the lowest to the highest number in the votes for the first key.
    numbers: RangeInclusive<u64>,
    /// The nodes that said yes for every key.
    nodes: NodeSet,
    /// The version of the enrolment, if this was a renewal during a founding.
    version: Option<u64>,
}

/// A release that has been sent.
pub(super) struct Release {
    view: Arc<View>,
    rounds: Rounds,
    loss: Option<Loss>,
    linger_until: Option<Moment>,
    sent: Moment,
}

impl Lease {
    /// Runs `step` for each key, by its position, until a majority that has the token accepts it, the lease is
    /// lost, or `deadline` passes.
    async fn insist(
        &self,
        leases: &Leases,
        lane: &Lane,
        deadline: Moment,
        step: impl Fn(usize) -> Step,
    ) -> Result<Accepted> {
        let ttl = self.held(leases)?.0.ttl;
        let mut retry = leases.nodes.retry(deadline).pausing_at_most(ttl / 16);
        loop {
            let until = deadline.min(self.held(leases)?.0.end());
            let view = match step(0) {
                Step::Renew { .. } => leases.nodes.keepers(until).await,
                _ => leases.nodes.majority(until).await,
            };
            let result = match view {
                Ok(view) => self.ask(leases, lane, view, &step).await,
                Err(error) => Err(error),
            };
            let Err(failure) = result else { return result };
            drop(self.held(leases)?);
            retry.after(failure).await?;
        }
    }

    async fn ask(
        &self,
        leases: &Leases,
        lane: &Lane,
        view: Arc<View>,
        step: &impl Fn(usize) -> Step,
    ) -> Result<Accepted> {
        let (nodes, mut rounds, mut sent) = (&leases.nodes, Rounds::new(), Moment::ORIGIN);
        let mut epoch = Epoch::default();
        // During a founding only renewals are asked for.
        let version = (!view.has_majority()).then(|| nodes.refresh_version());
        for Part { token, .. } in &self.parts {
            let pass = lane.enter(&token.key).await;
            if rounds.is_empty() {
                sent = self.held(leases)?.1;
                let ttl = if let Step::Renew { ttl } = step(0) { ttl } else { Duration::ZERO };
                epoch = nodes.cover(&view, sent + ttl);
            }
            rounds.push(nodes.keeping_round(&view, step(rounds.len()).of(token), pass));
        }
        if version.is_some() {
            // Such a renewal needs more than a majority, if it can have that.
            join_all(rounds.iter().map(Round::verdict)).await;
            let left = self.held(leases).map(|(state, now)| state.end().since(now))?;
            let _ = timeout(left / 8, join_all(rounds.iter().map(Round::last_vote))).await;
        }
        let (mut numbers, mut failure, mut everywhere) = (None, None, nodes.all());
        for (part, round) in self.parts.iter().zip(rounds) {
            let outcome = round.outcome().await;
            everywhere = everywhere & outcome.votes.tally.yes;
            // During a founding, a node that lacks the token may be about to get it back.
            self.heed(leases, &outcome, view.has_majority())?;
            // Only now that a majority has answered, and not shown the lease gone, is it right to
            // put the token where it is missing. Doing so blindly could hide a loss.
            if outcome.verdict != Verdict::NoQuorum {
                self.fill_in(leases, &view, part);
            }
            if outcome.verdict != Verdict::Won {
                failure.get_or_insert_with(|| nodes.no_quorum(&view, &outcome.votes.problems));
            }
            numbers = numbers.or(outcome.votes.numbers);
        }
        let numbers = numbers.unwrap_or(0..=0);
        failure.map_or(Ok(Accepted { view, sent, epoch, numbers, nodes: everywhere, version }), Err)
    }

    /// Puts the token on the voters that lack it, or a lease on a bare majority would die with one
    /// node. This grants nothing: only a later renewal counts those nodes.
    pub(super) fn fill_in(&self, leases: &Leases, view: &View, part: &Part) {
        let lacking = view.voters() - part.token.holding();
        if lacking.is_empty() {
            return;
        }
        let Ok((state, now)) = self.held(leases) else { return };
        let ttl = leases.nodes.settings.drift.ttl_for(state.valid_until.since(now));
        leases.nodes.send(view, Step::Fill { ttl }.of(&part.token), lacking);
    }

    /// Makes the lease last at least `ttl` from now.
    pub(super) async fn renew(
        &self,
        leases: &Leases,
        ttl: Duration,
        deadline: Moment,
    ) -> Result<()> {
        let drift = &leases.nodes.settings.drift;
        let ttl = self.held(leases).map(|(state, now)| drift.at_most(ttl, state.cap.since(now)))?;
        let renew = |_| Step::Renew { ttl };
        let (nodes, mut retry) = (&leases.nodes, None);
        loop {
            let renewal = self.insist(leases, &leases.renewing, deadline, renew).await?;
            if !self.outlasts_founding(leases, &renewal, &renew).await {
                // Waiting for the founding to begin may have used up the time until `deadline`.
                let start = || nodes.retry(deadline.max(nodes.now() + BRIEFLY));
                let retry = retry.get_or_insert_with(|| start().pausing_at_most(ttl / 16));
                retry.after(nodes.no_quorum(&renewal.view, &[])).await?;
                continue;
            }
            let (mut state, _) = self.held(leases)?;
            // A recovery that has since listed this lease knows only of its old validity.
            if leases.nodes.epoch() == renewal.epoch {
                state.valid_until = state.valid_until.max(drift.valid_until(renewal.sent, ttl));
                return Ok(());
            }
        }
    }

    /// Whether no founding can overlook `renewal`. One that was made during a founding is repeated under
    /// the same view. That shows a majority which still had its data once the first round's votes had
    /// all been cast, so a founding that starts over after a further loss reads the nodes after those.
    async fn outlasts_founding(
        &self,
        leases: &Leases,
        renewal: &Accepted,
        step: &impl Fn(usize) -> Step,
    ) -> bool {
        let Some(version) = renewal.version else { return true };
        if !renewal.view.resize_finds(renewal.nodes) {
            return false;
        }
        let again = Box::pin(self.ask(leases, &leases.renewing, renewal.view.clone(), step)).await;
        again.is_ok_and(|again| leases.nodes.reports_allow(version, again.nodes))
    }

    /// Gets a number that a majority has stored, and that is above the counters which they had.
    /// Any later majority meets that one, and so gives a higher number.
    ///
    /// The client proposes one. A node that cannot take it draws another, and the highest is then
    /// stored in a second round.
    pub(super) async fn draw_fence(&self, leases: &Leases) -> Result<u64> {
        let (nodes, lane) = (&leases.nodes, &leases.fencing);
        let deadline = nodes.outage_deadline();
        let (mut retry, mut proposal) = (nodes.retry(deadline), nodes.propose_fence());
        loop {
            let draw = move |position| match position {
                0 => Step::Draw { proposal },
                _ => Step::Store { number: 0 },
            };
            let drawn = self.insist(leases, lane, deadline, draw).await?;
            let (number, mut view) = (*drawn.numbers.end(), drawn.view.clone());
            // A proposal that only a minority took may be another client's too. Draws never are.
            let mut sound = drawn.numbers == (proposal..=proposal);
            if number != proposal {
                let store = move |_| Step::Store { number };
                view = self.insist(leases, lane, deadline, store).await?.view;
                // A node that was repaired in between might draw the same number for someone else.
                sound = view.version == drawn.view.version;
            }
            drop(self.held(leases)?);
            if sound && nodes.note_fence(number, drawn.epoch) {
                return Ok(number);
            }
            proposal = 0;
            retry.after(nodes.no_quorum(&view, &[])).await?;
        }
    }

    /// Takes one guard away, which was one of the `renewers` or not. With the last, it ends the
    /// lease and sends the release at once, unless it is parked for the next task.
    pub(super) fn drop_guard(self: &Arc<Self>, leases: &Leases, renews: bool) -> Option<Release> {
        let (mut state, now) = self.look(leases);
        state.guards -= 1;
        state.renewers -= usize::from(renews);
        debug_assert!(state.renewers <= state.guards && state.phase != Phase::Released);
        if state.guards > 0 {
            return None;
        }
        let held_for = now.since(state.granted);
        if state.wanted {
            // The successor looks once this lock on the state is given up.
            self.changed.notify_waiters();
        }
        if state.park(&self.turn, now) {
            leases.plan(self, &mut state);
            drop(state);
            crate::telemetry::held(held_for);
            return None;
        }
        let loss = match std::mem::replace(&mut state.phase, Phase::Released) {
            Phase::Lost(reason) => Some(reason),
            _ => None,
        };
        leases.schedule.remove(&mut state.slot);
        let linger_until =
            Some(state.linger_until).filter(|&until| until > now && loss != Some(Loss::Broken));
        let _barrier = state.barrier.take();
        drop(state);
        crate::telemetry::held(held_for);
        let view = leases.nodes.view();
        let rounds = self.let_go(&leases.nodes, &view, linger_until);
        Some(Release { view, rounds, loss, linger_until, sent: now })
    }

    /// Sends the release of one key again, if the lease has been released.
    pub(super) fn release_again(&self, leases: &Leases, position: usize) {
        let (state, now) = self.look(leases);
        if matches!(state.phase, Phase::Released | Phase::Lost(Loss::HeldTooLong)) {
            let until = Some(state.linger_until).filter(|&until| until > now);
            self.parts[position].let_go(&leases.nodes, &leases.nodes.view(), until);
        }
    }

    /// Waits until a majority has confirmed a release.
    pub(super) async fn confirm(&self, leases: &Leases, release: Release) -> Result<()> {
        let Release { mut view, mut rounds, loss, linger_until, sent } = release;
        if let Some(reason) = loss {
            return Err(self.error(leases, reason));
        }
        let nodes = &leases.nodes;
        let (mut retry, mut first) = (nodes.retry(sent + BRIEFLY), true);
        loop {
            let mut failure = None;
            for round in rounds {
                let outcome = round.outcome().await;
                match outcome.verdict {
                    // A later try may find that the first one had worked after all.
                    // And a node that has just been emptied has granted nothing in the meantime.
                    Verdict::Refused
                        if first && nodes.are_unchanged(&view, outcome.votes.tally.no).await =>
                    {
                        return Err(self.error(leases, Loss::Gone));
                    }
                    Verdict::NoQuorum if failure.is_none() => {
                        failure = Some(nodes.no_quorum(&view, &outcome.votes.problems));
                    }
                    _ => {}
                }
            }
            let Some(failure) = failure else { return Ok(()) };
            retry.after(failure).await?;
            view = nodes.majority(retry.deadline).await?;
            (rounds, first) = (self.let_go(nodes, &view, linger_until), false);
        }
    }
}
