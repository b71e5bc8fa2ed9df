//! Finding the prefixes that the nodes are used under, and telling whether one is used with this list.

use std::collections::BTreeSet;

use futures::future::join_all;
use tokio::time::timeout;

use super::nodes::Nodes;
use super::scan::Scan;
use super::seen::{Seen, Standing};
use super::view::View;
use crate::error::{NodeProblem, Problem};
use crate::keys::RESERVED;
use crate::time::Moment;

/// What the nodes have of this library's own keys.
#[derive(Default)]
pub(crate) struct Search {
    /// Those that have a mark on some node.
    pub prefixes: BTreeSet<String>,
    /// The keys that hold something else than they should, each with its prefix.
    pub rubbish: Vec<(String, NodeProblem)>,
    /// The nodes that could not be gone through.
    pub unsearched: Vec<NodeProblem>,
}

impl View {
    /// Whether the marks suggest that the deployment has other nodes than these. A client with this
    /// list would then swap its own nodes in, which nobody has asked for.
    fn suggests_another_list(&self) -> bool {
        let is_blank = |seen: &Seen| seen.sighting.is_some() && seen.mark.is_none();
        if self.conflict.is_some() {
            return true;
        }
        if self.rosters.is_empty() {
            return self.nodes.iter().any(is_blank);
        }
        // The rosters of earlier deployments say nothing once a majority votes.
        let rosters = if self.has_majority() { &self.rosters[..1] } else { &self.rosters[..] };
        rosters.iter().any(|roster| {
            let named =
                self.select(|seen| roster.seats.iter().any(|seat| seat.address == seen.address));
            let strangers = self.select(is_blank) - named;
            let untaken = roster.seats.iter().filter(|seat| seat.nonce == 0).count();
            self.seats_elsewhere(roster) > 0 || !named.is_empty() && strangers.len() > untaken
        })
    }
}

impl Nodes {
    /// Whether this prefix seems to be used with another list than this client's.
    pub fn has_other_list(&self) -> bool {
        self.view().suggests_another_list()
    }

    /// Waits until `deadline` for the nodes that are away, unless only an operator can help them.
    pub async fn await_all(&self, deadline: Moment) {
        let is_away = |seen: &Seen| matches!(&seen.standing, Standing::Absent(problem) if !problem.needs_operator());
        let all_back = self.until(|view| !view.nodes.iter().any(is_away));
        let _ = timeout(deadline.since(self.now()), all_back).await;
    }

    /// Goes through the keys of every node that answers, changing nothing.
    pub async fn search(&self) -> Search {
        self.first_contact().await;
        let view = self.view();
        let scans = join_all(self.all().iter().map(|node| self.own_keys(&view, node))).await;
        let mut search = Search::default();
        for (node, scan) in self.nodes.iter().zip(scans) {
            let of_node = |problem| NodeProblem { address: node.address().to_owned(), problem };
            search.unsearched.extend(scan.as_ref().err().cloned().map(of_node));
            for (key, is_rubbish) in scan.into_iter().flatten() {
                match key.strip_prefix(node.hash_tag()).and_then(|key| key.split_once(RESERVED)) {
                    Some((prefix, _)) if is_rubbish => {
                        search.rubbish.push((prefix.to_owned(), of_node(Problem::Rubbish(key))));
                    }
                    Some((prefix, _)) => drop(search.prefixes.insert(prefix.to_owned())),
                    None => {}
                }
            }
        }
        search
    }

    async fn own_keys(
        &self,
        view: &View,
        node: usize,
    ) -> Result<BTreeSet<(String, bool)>, Problem> {
        if let Standing::Absent(problem) = &view.nodes[node].standing {
            return Err(problem.clone());
        }
        let (mut scan, mut keys) = (Scan::new(&self.nodes[node], 0), BTreeSet::new());
        while !scan.is_done() {
            let page = scan.own_keys().await?.into_iter();
            keys.extend(
                page.filter_map(|(key, rubbish)| Some((String::from_utf8(key).ok()?, rubbish))),
            );
        }
        Ok(keys)
    }
}
