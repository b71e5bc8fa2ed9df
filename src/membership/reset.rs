//! `reset`: a new deployment on the listed nodes, at an operator's word.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use tokio::time::sleep;

use super::calls::{Found, READ_PAGE};
use super::census::{members, merge_rosters};
use super::mark::Cause;
use super::nodes::Nodes;
use super::seen::Seen;
use super::view::View;
use crate::backoff::jitter;
use crate::error::{Error, Result, require};
use crate::holder::Holder;
use crate::quorum::majority;
use crate::settings::PAUSE;

impl View {
    /// Whether this list is that of a deployment that works.
    fn needs_no_reset(&self) -> bool {
        self.has_majority() && self.size() == self.nodes.len()
    }

    /// Whether the nodes belong to a deployment whose clients cannot have this list.
    fn has_other_list(&self) -> bool {
        let mut marks = self.nodes.iter().filter_map(|seen| seen.mark.as_ref());
        marks.any(|mark| mark.nodes != self.nodes.len())
            || self.rosters.iter().any(|roster| self.seats_elsewhere(roster) > 0)
    }

    /// Whether the nodes that answer may all lack a lease of an earlier deployment.
    fn may_miss_a_lease(&self) -> bool {
        let rosters = merge_rosters(&self.nodes, None);
        rosters.iter().any(|roster| members(&self.nodes, roster) < majority(roster.seats.len()))
    }
}

impl Nodes {
    /// Fails if a reset would break a deployment that someone is using, would drop its leases only
    /// because a listed node is away, or would end a recovery that waits for a holder.
    pub async fn refuse_to_strand(&self) -> Result<()> {
        self.first_contact().await;
        let is_delayed = self.view().majority_lost() && !self.settings.restart_delay.is_zero();
        if is_delayed {
            self.sit_out_pause().await?;
        }
        let view = self.view();
        if view.needs_no_reset() {
            return Ok(());
        }
        if view.reachable() != self.all() && (view.may_miss_a_lease() || is_delayed) {
            return Err(view.lacks_nodes());
        }
        if !view.has_other_list() {
            return if is_delayed { self.require_no_awaited().await } else { Ok(()) };
        }
        let holders = self.users(&view).await?;
        if holders.is_empty() { Ok(()) } else { Err(Error::WouldStrand { holders }) }
    }

    /// Gives running holders their time to enrol. A reset ends `restart_delay`, and the pause with it.
    async fn sit_out_pause(&self) -> Result<()> {
        sleep(PAUSE).await;
        let mut retry = self.retry(self.outage_deadline());
        loop {
            self.drain().await;
            let view = self.view();
            if self.contact_left(&view).is_zero() {
                return Ok(());
            }
            retry.after(view.lacks_nodes()).await?;
        }
    }

    /// The other clients that are connected to any node, and whoever has a token or a ticket there.
    /// If a lease may be on none of the nodes, every enrolled client is taken to have one.
    async fn users(&self, view: &View) -> Result<Vec<Holder>> {
        let rolls = try_join_all(view.reachable().iter().map(|node| self.running_on(node))).await;
        let rolls = rolls.map_err(|_| view.lacks_nodes())?;
        let mut users: BTreeSet<Holder> =
            rolls.into_iter().flat_map(BTreeMap::into_values).collect();
        for page in Vec::from_iter(self.keys().await?).chunks(READ_PAGE) {
            for found in self.read(page).await?.into_iter().flatten().flatten().flatten() {
                if let Found::Entry(text, _) = found {
                    users.extend(self.names.parse(&text).and_then(|entry| entry.holder()));
                }
            }
        }
        if view.may_miss_a_lease() || view.majority_lost() {
            users.extend(self.others_enrolled(view).await.map_err(|_| view.lacks_nodes())?);
        }
        Ok(users.into_iter().collect())
    }

    /// Founds the deployment again on the nodes that answer, keeping what they have.
    pub async fn reset(&self) -> Result<()> {
        let settings = &self.settings;
        require!(!settings.read_only, "a read-only client cannot reset the nodes");
        let deadline = self.now() + settings.outage_timeout;
        self.first_contact().await;
        let mut next = None;
        loop {
            let view = self.view();
            let delayed =
                !settings.restart_delay.is_zero() && view.majority_lost() && !view.is_reset();
            let started = next.is_some() && !view.is_reset() && view.rosters.is_empty();
            let (ours, spoiled) = (self.nodes.len(), view.answering() - view.usable());
            let under_way = view.is_recovering() && view.size() == ours && !delayed && !started;
            if view.needs_no_reset() || under_way {
                return self.majority(deadline).await.map(drop);
            }
            let usable = view.reachable() - spoiled;
            if usable.len() < majority(ours) || self.now() >= deadline {
                return Err(self.no_quorum(&view, &[]));
            }
            let layout = &*next.get_or_insert_with(|| {
                let claims = view.nodes.iter().filter_map(Seen::claim);
                let layouts = view.nodes.iter().filter_map(Seen::layout);
                let latest = layouts.chain([view.layout.clone()]).max_by_key(|layout| layout.era);
                latest.unwrap_or_default().next(ours, claims.map(|claim| claim.deployment))
            });
            let unmarked = usable.iter().filter(|&node| !view.nodes[node].is_reset_for(layout));
            self.enlist(&view, layout, unmarked.collect(), Cause::Reset).await;
            sleep(jitter(&*settings.env, settings.backoff.0)).await;
        }
    }
}
