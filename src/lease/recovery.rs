//! A holder's part in recovery: putting its leases back on nodes that are out for a founding.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::held::{Lease, Leases, Part};
use super::state::Phase;
use crate::backoff::Backoff;
use crate::error::{Loss, Problem};
use crate::membership::View;
use crate::quorum::{NodeSet, blocking_set};
use crate::round::Call;
use crate::time::millis;
use crate::transport::{Script, script};

static RECLAIM: Script =
    script!("../lua/prelude.lua", "../lua/rivals.lua", "../lua/full.lua", "lua/reclaim.lua");

/// The bytes of keys and tokens in one call, which is about 400 ordinary ones.
const PAGE_BYTES: usize = 48 * 1024;
/// How many calls a node has under way.
const PAGES: usize = 4;
/// The pauses before a node that did not take every lease is tried again.
const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// One key of a lease, by its position.
type Item = (Arc<Lease>, usize);

impl Leases {
    /// Puts the leases back on each node that is out for a founding, for as long as the client lives.
    pub(super) async fn reclaim(&self) {
        join_all(self.nodes.all().iter().map(|node| self.reclaim_on(node))).await;
    }

    async fn reclaim_on(&self, node: usize) {
        let (nodes, mut reported, mut backoff) = (&self.nodes, None, Backoff::new(RETRY));
        loop {
            let view = nodes.view();
            if view.founders().contains(node) {
                let version = nodes.refresh_version();
                // A node keeps a report for as long as its nonce, through any stall or reconnect. If it
                // misses a renewal meanwhile, there is a new version.
                let due = Some((view.nonce(node), version));
                if reported != due {
                    if let Err(problem) = self.put_back(&view, node, version).await {
                        tracing::debug!(node, %problem, "leases were not all put back");
                        let pause = backoff.next(&*nodes.settings.env);
                        if problem == Problem::Timeout {
                            nodes.yield_after_timeout(&view).await;
                        } else {
                            let _ = timeout(pause, nodes.changed(&view)).await;
                        }
                        continue;
                    }
                    (reported, backoff) = (due, Backoff::new(RETRY));
                }
                // A caller that is late with an old view can still start a version to report.
                tokio::select! {
                    biased;
                    () = nodes.changed(&view) => {}
                    () = nodes.version_outdated(version) => {}
                }
            } else {
                nodes.changed(&view).await;
            }
        }
    }

    /// Puts every lease on `node`, the most urgent first, and then reports there.
    async fn put_back(&self, view: &View, node: usize, version: u64) -> Result<(), Problem> {
        self.nodes.begin_report(node, version);
        let (_, mut leases) = self.list();
        leases.sort_by_cached_key(|lease| lease.state.lock().end());
        let (mut pages, mut page, mut bytes) = (Vec::new(), Vec::new(), 0);
        for lease in &leases {
            for (position, Part { token, .. }) in lease.parts.iter().enumerate() {
                page.push((lease.clone(), position));
                bytes += token.key.len() + token.text.len() + 32;
                if bytes >= PAGE_BYTES {
                    pages.push(std::mem::take(&mut page));
                    bytes = 0;
                }
            }
        }
        pages.push(page);
        let calls = stream::iter(pages).map(|page| self.put_page(view, node, page));
        let results: Vec<_> = calls.buffered(PAGES).collect().await;
        results.into_iter().collect::<Result<(), _>>()?;
        self.nodes.report(view, node, version).await
    }

    /// Fails unless each lease of `page` is on the node afterwards, or has ended.
    async fn put_page(&self, view: &View, node: usize, mut page: Vec<Item>) -> Result<(), Problem> {
        let (nodes, mut keys, mut entries) = (&self.nodes, Vec::new(), Vec::new());
        page.retain(|(lease, position)| {
            let Ok((state, now)) = lease.held(self) else { return false };
            let token = &lease.parts[*position].token;
            let ttl = nodes.settings.drift.ttl_for(state.valid_until.since(now));
            let lingers = state.linger_until.since(now);
            if !lingers.is_zero() {
                nodes.list_lingering(&token.key, lingers);
            }
            keys.push(token.key.clone());
            entries.push((token.text.to_string(), millis(ttl.max(lingers))));
            true
        });
        if page.is_empty() {
            return Ok(());
        }
        let call = Call::script(&RECLAIM).keys(keys).args((view.mark(node), entries));
        let answer: Result<Option<Vec<i64>>, _> = nodes.call(view, node, call).await;
        // A release may have overtaken this call.
        page.iter().for_each(|(lease, position)| lease.release_again(self, *position));
        let replies = answer?.filter(|each| each.len() == page.len()).ok_or(Problem::Changed)?;
        let mut all_back = Ok(());
        for ((lease, _), reply) in page.iter().zip(replies).filter(|(_, reply)| *reply != 1) {
            let (mut state, _) = lease.look(self);
            state.refused_by = state.refused_by | NodeSet::only(node);
            if reply < 0 {
                lease.lose(self, &mut state, Loss::Broken);
            } else if state.refused_by.len() >= blocking_set(view.size()) {
                lease.lose(self, &mut state, Loss::Gone);
            } else if state.phase == Phase::Held {
                all_back = Err(Problem::Repairing);
            }
        }
        all_back
    }
}
