//! `resize`: a planned founding with another number of seats.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;

use super::annex::{Layout, Resize};
use super::census::merge_rosters;
use super::mark::Cause;
use super::nodes::Nodes;
use super::view::View;
use crate::error::{Error, Problem, Result, require};
use crate::holder::Holder;
use crate::quorum::{NodeSet, blocking_set};
use crate::settings::PAUSE;

/// How long a client may take to connect to the rest of its list, once it has reached one node.
const CONNECTING: Duration = Duration::from_millis(500);

impl View {
    /// The layout that makes every listed node a seat, and the nodes that have one now. `None` while
    /// some node must first be marked or repaired.
    fn next_layout(&self) -> Result<Option<(Layout, NodeSet)>> {
        let Some(roster) = merge_rosters(&self.nodes, None).into_iter().next() else {
            return Ok(None);
        };
        let (ours, from) = (self.nodes.len(), roster.seats.len());
        require!(
            ours >= blocking_set(from),
            "a resize must keep at least {} of the {from} nodes; shrink in several steps",
            blocking_set(from)
        );
        let has_seat = |&node: &usize| self.nodes[node].seat_in(&roster).is_some();
        let seated: NodeSet = (0..ours).filter(has_seat).collect();
        let marked = self.nodes.iter().all(|seen| seen.mark.is_some());
        if ours == from || seated.len() < ours.min(from) || !marked {
            return Ok(None);
        }
        let nonces = |nodes: NodeSet| nodes.iter().map(|node| self.nodes[node].nonce()).collect();
        let addresses = self.nodes.iter().map(|seen| seen.address.clone()).collect();
        let (members, seated_nonces) = (nonces((0..ours).collect()), nonces(seated));
        let resize = Resize { from, members, addresses, seated: seated_nonces };
        let layouts = seated.iter().filter_map(|node| self.nodes[node].layout());
        let present = layouts.max_by_key(|layout| layout.era).unwrap_or_default();
        let next = Layout { resize: Some(resize), ..present.next(ours, [roster.deployment]) };
        Ok(Some((next, seated)))
    }
}

impl Nodes {
    /// Makes every listed node a seat, and no other.
    pub async fn resize(&self) -> Result<()> {
        let settings = &self.settings;
        require!(!settings.read_only, "a read-only client cannot resize the deployment");
        self.first_contact().await;
        let (began, ours) = (self.now(), self.nodes.len());
        let mut retry = self.retry(began + settings.outage_timeout.max(2 * PAUSE));
        loop {
            let view = self.view();
            let barred: NodeSet = self.all().iter().filter(|&node| view.is_barred(node)).collect();
            let sized = view.conflict.is_none() && view.size() == ours;
            if sized && barred.is_empty() {
                return self.majority(retry.deadline).await.map(drop);
            }
            let (next, all_answer) = (view.next_layout()?, view.reachable() == self.all());
            if sized && all_answer {
                // To every client it is now a new node, which may be swapped in.
                self.enlist(&view, &view.layout, barred, Cause::Restarted).await;
            } else if let Some((layout, seated)) = next.filter(|_| all_answer)
                && let Ok(holders) = self.lacking_a_node(seated).await
            {
                if holders.is_empty() {
                    // One such mark on an old seat is enough for any client to go on.
                    self.enlist(&view, &layout, seated, Cause::Displaced).await;
                } else if self.now() >= began + CONNECTING {
                    return Err(Error::WouldStrand { holders });
                }
            }
            retry.after(view.lacks_nodes()).await?;
        }
    }

    /// The running clients that have one of the `seated` nodes but not every listed one.
    async fn lacking_a_node(&self, seated: NodeSet) -> Result<Vec<Holder>, Problem> {
        let rolls = try_join_all(self.all().iter().map(|node| self.running_on(node))).await?;
        let clients: BTreeMap<_, _> = seated.iter().flat_map(|node| &rolls[node]).collect();
        let lacks_one = |client: &String| rolls.iter().any(|roll| !roll.contains_key(client));
        let lacking = clients.into_iter().filter(|(client, _)| lacks_one(client));
        Ok(lacking.map(|(_, holder)| holder.clone()).collect())
    }
}
