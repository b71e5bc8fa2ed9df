//! Carries out the plan: marks nodes out, repairs them and admits them. Any number of clients may
//! do so at once, stall or die, because every write is conditional on the mark that it was meant for.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::annex::{Annex, Layout};
use super::copy::{Copy, Keep};
use super::mark::{Bid, Cause, Mark, Roster};
use super::nodes::Nodes;
use super::plan::{Step, member, plan};
use super::seen::{Seen, Standing};
use super::view::View;
use crate::backoff::Backoff;
use crate::error::Problem;
use crate::quorum::NodeSet;
use crate::time::Moment;

/// How often the plan is made again while some node does not vote and nothing changes.
const REPLAN: Duration = Duration::from_millis(100);
/// The pauses after steps that failed, mostly because another client got there first.
const RETRY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(60));
/// How often a node with rubbish in our keys is looked at again.
const RESCREEN: Duration = Duration::from_secs(1);
/// The longest that a client leaves an admission to the one that began it.
const LONGEST_ADMISSION: Duration = Duration::from_secs(2);

pub(super) type StepResult = Result<(), Problem>;

impl Nodes {
    /// Repairs nodes for as long as the client lives.
    pub async fn supervise(&self) {
        let settings = &self.settings;
        let mut backoff = Backoff::new(RETRY);
        loop {
            let view = self.view();
            let steps = plan(&view, |node| self.age(&view, node));
            if steps.is_empty() {
                backoff = Backoff::new(RETRY);
                if view.answering() == view.voters() {
                    self.changed(&view).await;
                } else {
                    self.stay_alert();
                    let _ = timeout(REPLAN, self.changed(&view)).await;
                }
            } else if self.advance(&view, steps).await {
                backoff = Backoff::new(RETRY);
            } else {
                backoff.pause(&*settings.env, Moment::NEVER).await;
            }
        }
    }

    /// Takes the first step that works, so that one stuck node does not hold up the others.
    async fn advance(&self, view: &Arc<View>, steps: Vec<Step>) -> bool {
        for step in steps {
            let attempt = match &step {
                Step::MarkOut { node, cause, bid } => {
                    self.mark_out(view, *node, *cause, *bid).await
                }
                Step::Admit { nodes, roster } => self.finish_admitting(view, nodes, roster).await,
                Step::Repair { node, bid, sources } => {
                    self.repair(view, *node, *bid, *sources).await
                }
                Step::Found => self.found(view).await,
                Step::Annotate { node } => self.annotate(view, *node).await,
                Step::MarkSpare { node } => self.mark_spare(view, *node).await,
                Step::Screen { node } => self.rescreen(view, *node).await,
            };
            match attempt {
                Ok(()) => return true,
                Err(problem) => tracing::debug!(?step, %problem, "a step of repair did not finish"),
            }
            if self.view().version != view.version {
                break;
            }
        }
        false
    }

    /// How long ago a node got its nonce.
    pub(super) fn age(&self, view: &View, node: usize) -> Duration {
        view.nodes[node].age(self.clock_of(node), self.now())
    }

    /// A node's wall clock, in milliseconds.
    pub(super) fn clock_of(&self, node: usize) -> u64 {
        let offset = self.nodes[node].endpoint.timing().offset.unwrap_or(0);
        (self.now().micros() + offset).max(0) as u64 / 1000
    }

    /// Replaces a node's mark, and with an `annex` that too.
    async fn swap(
        &self,
        view: &View,
        node: usize,
        mark: &Mark,
        annex: Option<Annex>,
    ) -> StepResult {
        let old = view.nodes[node].sighting.as_ref().ok_or(Problem::Changed)?;
        let annex = annex.map(|annex| annex.to_bytes()).unwrap_or_default();
        let mark = mark.to_bytes();
        let swap = self.nodes[node].swap_mark(old, &mark, &annex);
        self.written(view, node, swap).await?.then_some(()).ok_or(Problem::Changed)
    }

    /// Awaits a write to `node`. One that refuses it, and is not part of a working majority, is set aside
    /// for a while so that the others can go ahead. It may be the only one that knows of a holder.
    pub(super) async fn written<T>(
        &self,
        view: &View,
        node: usize,
        write: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let answer = write.await;
        if let Err(problem @ (Problem::Reply(_) | Problem::Rubbish(_))) = &answer
            && !(view.has_majority() && view.voters().contains(node))
        {
            let _ = self.recall(NodeSet::only(node)).await;
            self.nodes[node].endpoint.shun(problem.clone());
        }
        answer
    }

    pub(super) async fn mark_out(
        &self,
        view: &View,
        node: usize,
        cause: Cause,
        bid: Option<Bid>,
    ) -> StepResult {
        self.mark_out_for(&view.layout, view, node, (cause, bid), Annex::default()).await
    }

    async fn mark_spare(&self, view: &View, node: usize) -> StepResult {
        let notes = Annex { spare: true, ..Annex::default() };
        self.mark_out_for(&view.layout, view, node, (Cause::Displaced, None), notes).await
    }

    /// Marks a node out under a new nonce, for `layout`. Its annex starts from `notes`.
    pub(super) async fn mark_out_for(
        &self,
        layout: &Layout,
        view: &View,
        node: usize,
        (cause, bid): (Cause, Option<Bid>),
        notes: Annex,
    ) -> StepResult {
        let seen = &view.nodes[node];
        let facts = &seen.sighting.as_ref().ok_or(Problem::Changed)?.facts;
        let nonce = (self.settings.env.random() as u64).max(1);
        let mark = Mark::out(layout.size, nonce, facts, self.clock_of(node), cause, bid);
        let closed = cause == Cause::Displaced && seen.is_closed_by(layout);
        let unknown = view.nodes.iter().all(|seen| seen.known_layout().is_none());
        let guess = unknown && !view.established && cause != Cause::Reset;
        let annex = Annex { nonce, closed, guess, ..annex(view, seen, layout, notes) };
        self.swap(view, node, &mark, Some(annex)).await
    }

    /// Marks `nodes` out for `layout`, with the word that this list is the present one.
    pub(super) async fn enlist(&self, view: &View, layout: &Layout, nodes: NodeSet, cause: Cause) {
        let notes = Annex { retired: view.retired_by_operator(), ..Annex::default() };
        let mark = |node| self.mark_out_for(layout, view, node, (cause, None), notes.clone());
        join_all(nodes.iter().map(mark)).await;
    }

    async fn annotate(&self, view: &View, node: usize) -> StepResult {
        let seen = &view.nodes[node];
        let mark = seen.mark.as_ref().ok_or(Problem::Changed)?;
        let notes = seen.annex.clone().unwrap_or_default();
        self.swap(view, node, mark, Some(annex(view, seen, &view.layout, notes))).await
    }

    /// Passes on what a node answered a copy. One that has rubbish in our keys has lost what they
    /// held, and is marked out so that the others can go on without it.
    pub(super) async fn screen<T>(
        &self,
        view: &View,
        node: usize,
        answer: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let answer = answer.await;
        if let Err(Problem::Rubbish(key)) = &answer
            && view.usable().contains(node)
        {
            tracing::warn!(node = view.nodes[node].address, ?key, "one of our keys holds rubbish");
            let out = (Cause::Restarted, None);
            let notes = Annex { rubbish: Some(key.clone()), ..Annex::default() };
            self.mark_out_for(&view.layout, view, node, out, notes).await?;
        }
        answer
    }

    async fn rescreen(&self, view: &View, node: usize) -> StepResult {
        let Standing::Spoiled(key) = &view.nodes[node].standing else { return Ok(()) };
        match self.nodes[node].check(key).await {
            Ok(()) => self.mark_out(view, node, Cause::Restarted, None).await,
            Err(problem) => {
                let _ = timeout(RESCREEN, self.changed(view)).await;
                Err(problem)
            }
        }
    }

    /// Admits the rest of a founding's members, unless their leader does so first.
    async fn finish_admitting(&self, view: &View, nodes: &[usize], roster: &Roster) -> StepResult {
        // Waiting must not cost a lease its renewal.
        if view.can_keep() {
            self.yield_to_crowd(view, LONGEST_ADMISSION).await;
        }
        let now = self.view();
        if nodes.iter().any(|&node| now.mark(node) != view.mark(node)) {
            return Ok(());
        }
        self.admit(view, nodes, roster).await
    }

    pub(super) async fn admit(&self, view: &View, nodes: &[usize], roster: &Roster) -> StepResult {
        for &node in nodes {
            let mark = view.nodes[node].mark.as_ref().ok_or(Problem::Changed)?;
            let annex = view.nodes[node].annex_with(&view.retired);
            if let Err(problem) = self.swap(view, node, &mark.admitted(roster.clone()), annex).await
            {
                // Another client may have admitted it under another name for the same node.
                self.view().nodes[node]
                    .roster()
                    .filter(|own| own.deployment == roster.deployment)
                    .ok_or(problem)?;
            }
        }
        Ok(())
    }

    async fn repair(&self, view: &View, target: usize, bid: Bid, needed: usize) -> StepResult {
        let newcomer = member(&view.nodes[target], bid.generation);
        let retired = view.retired_by_swap(bid.seat);
        // Changing the voters' marks voids every round in flight that counted the seat's last
        // occupant. What they have after that is therefore all that has to be copied.
        let bumps = view.voters().iter().map(async |node| {
            let mark = view.nodes[node].mark.as_ref()?;
            let mut roster = mark.roster()?.clone();
            roster.seat(bid.seat, &newcomer);
            (Some(&roster) != mark.roster()).then_some(())?;
            let annex = view.nodes[node].annex_with(&retired);
            self.swap(view, node, &mark.admitted(roster), annex).await.ok()
        });
        join_all(bumps).await;

        let view = self.view();
        let vouches = |roster: &Roster| {
            roster.deployment == bid.deployment && roster.seat_of(newcomer.nonce) == Some(bid.seat)
        };
        let sources: NodeSet = view
            .voters()
            .iter()
            .filter(|&node| view.nodes[node].roster().is_some_and(vouches))
            .collect();
        let seen = &view.nodes[target];
        let unchanged = matches!(seen.standing, Standing::Out(_)) && seen.nonce() == newcomer.nonce;
        let roster = view
            .rosters
            .first()
            .filter(|roster| unchanged && sources.len() >= needed && vouches(roster));
        let roster = roster.ok_or(Problem::Changed)?;
        let targets = NodeSet::only(target);
        let copy = Copy { all: self, view: &view, sources, targets, keep: Keep::PossibleLeases };
        copy.scan(copy.take_lead().await?).await?;
        copy.finish().await?;
        self.admit(&view, &[target], roster).await?;
        tracing::info!(node = seen.address, "node is repaired and votes");
        crate::telemetry::repaired();
        Ok(())
    }
}

/// The annex for a node as it is now.
fn annex(view: &View, seen: &Seen, layout: &Layout, mut notes: Annex) -> Annex {
    notes.retired.merge(&view.retired);
    let replication = seen.sighting.as_ref().and_then(|up| up.facts.replication.clone());
    Annex {
        nonce: seen.nonce(),
        replication: replication.or(notes.replication.clone()),
        counters: seen.evictions().map(|known| known.counters).unwrap_or_default(),
        evicts: seen.evictions().is_some_and(|known| known.possible),
        epoch: seen.sighting.as_ref().map_or(0, |up| up.facts.epoch),
        era: layout.era,
        replaces: layout.replaces.clone(),
        resize: layout.resize.clone(),
        ..notes
    }
}
