//! Copies live leases and the fencing counter to nodes that are out, a page at a time.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex as AsyncMutex, mpsc};

use super::calls::{Found, Lead, READ_PAGE, Write};
use super::enrol::Set;
use super::nodes::Nodes;
use super::scan::Scan;
use super::survey::{Copies, copies};
use super::view::View;
use crate::error::Problem;
use crate::keys::Key;
use crate::quorum::{NodeSet, blocking_set, could_be_lease};
use crate::time::Moment;

/// How long a client leads a repair after its last page, beyond a few round trips.
const LEAD: Duration = Duration::from_millis(200);
/// The longest lead. The last round trip measured may have spanned a whole partition.
const LONGEST_LEAD: Duration = Duration::from_secs(1);
/// The longest that a client which does not lead waits to ask again.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// The most entries in one write.
const WRITES: usize = 200;
/// How many pages a scan may be ahead of the copying.
const PAGES_AHEAD: usize = 8;

/// Which tokens the targets end up with.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Keep {
    /// Those whose copies, with the nodes that were not read, make a majority; and no others.
    PossibleLeases,
    /// All that any node has, because too much was lost to tell.
    Everything,
}

/// How far a copy has come. It is saved on the first target, for the next client to take up.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    keep: Keep,
    /// The nonces of the targets.
    targets: Vec<u64>,
    /// For the nonce of each node whose scan has begun, the cursor; zero once it is complete.
    cursors: BTreeMap<u64, u64>,
}

/// One copy. Every read is void unless its node still has the stamp that it has in `view`.
pub(super) struct Copy<'a> {
    pub all: &'a Nodes,
    pub view: &'a View,
    pub sources: NodeSet,
    pub targets: NodeSet,
    pub keep: Keep,
}

impl Copy<'_> {
    /// Becomes the client that does this copy, and gives how far others have come. If another leads,
    /// it waits for its own turn to ask again, and fails.
    pub async fn take_lead(&self) -> Result<Progress, Problem> {
        let saved = match self.lead(&[]).await {
            Ok(Lead::Ours(saved)) => serde_json::from_slice::<Progress>(&saved).ok(),
            Ok(Lead::Taken { clients }) => {
                self.all.note_crowd(clients);
                self.all.yield_to_crowd(self.view, LONGEST_WAIT).await;
                return Err(Problem::Repairing);
            }
            Err(Problem::Timeout) => {
                self.all.yield_after_timeout(self.view).await;
                return Err(Problem::Timeout);
            }
            Err(problem) => return Err(problem),
        };
        let mut targets: Vec<u64> =
            self.targets.iter().map(|node| self.view.nodes[node].nonce()).collect();
        targets.sort_unstable();
        let saved = saved.filter(|saved| saved.keep == self.keep && saved.targets == targets);
        Ok(saved.unwrap_or(Progress { keep: self.keep, targets, cursors: BTreeMap::new() }))
    }

    /// Fails if another client has taken the lead.
    pub async fn keep_lead(&self) -> Result<(), Problem> {
        self.take_lead().await.map(drop)
    }

    /// Copies the locks that a scan finds.
    pub async fn scan(&self, progress: Progress) -> Result<(), Problem> {
        let sources = self.sources_to_scan(&progress);
        let (progress, copied) = (Mutex::new(progress), AsyncMutex::default());
        // A scan of the target clears out what an old snapshot has left there.
        let nodes = sources.into_iter().chain((self.targets - self.sources).iter());
        try_join_all(nodes.map(|node| self.scan_node(node, &progress, &copied))).await?;
        Ok(())
    }

    /// Copies what needs no scan: the enrolments, the keys that outlive their client, the
    /// tombstones and the fencing counter.
    pub async fn finish(&self) -> Result<(), Problem> {
        let (nodes, seen) = (&self.all.nodes, &self.view.nodes);
        let (_, lingering) =
            try_join(self.copy_set(Set::Register), self.copy_set(Set::Lingering)).await?;
        if self.keep == Keep::Everything {
            let keys = lingering.into_keys().map(Key::from);
            let keys: Vec<Key> = keys.chain([self.all.names.own_key("broken")]).collect();
            for page in keys.chunks(WRITES) {
                self.copy_page(page, false).await?;
            }
        }
        // This last read also shows that no source forgot anything while it was being scanned.
        let counters = (self.sources | self.targets)
            .iter()
            .map(|node| self.read(node, nodes[node].fence(seen[node].stamp())));
        let fence = try_join_all(counters).await?.into_iter().max().unwrap_or(0);
        try_join_all(self.targets.iter().map(|node| self.restore(node, fence, &[]))).await?;
        Ok(())
    }

    async fn restore(
        &self,
        node: usize,
        fence: u64,
        writes: &[&Write],
    ) -> Result<Vec<bool>, Problem> {
        let made = self.all.nodes[node].restore(self.view.mark(node), fence, writes);
        self.all.written(self.view, node, made).await
    }

    /// Gives the targets the union of the sources' `set`, and returns it.
    async fn copy_set(&self, set: Set) -> Result<BTreeMap<String, Moment>, Problem> {
        let reads = self.sources.iter().map(async |node| {
            let clock = self.all.nodes[node].clock(self.view.stamp(node)).await?;
            self.all.read_set(node, set, clock).await
        });
        let mut union = BTreeMap::new();
        for (member, end) in try_join_all(reads).await?.into_iter().flatten() {
            union.entry(member).and_modify(|known| *known = end.max(*known)).or_insert(end);
        }
        let members = Vec::from_iter(union.clone());
        let writes = self.targets.iter().map(async |node| {
            self.all.written(self.view, node, self.all.write_set(node, set, &members)).await
        });
        try_join_all(writes).await?;
        Ok(union)
    }

    /// Awaits a read. A node that is out for its rubbish gives what it still can.
    async fn read<T: Default>(
        &self,
        node: usize,
        answer: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        match self.all.screen(self.view, node, answer).await {
            Err(Problem::Rubbish(_)) if !self.view.usable().contains(node) => Ok(T::default()),
            answer => answer,
        }
    }

    /// The sources whose keys must be gone through.
    fn sources_to_scan(&self, progress: &Progress) -> Vec<usize> {
        let seen = &self.view.nodes;
        let mut order: Vec<usize> = self.sources.iter().collect();
        if self.keep == Keep::Everything {
            let alone = order.len() == 1;
            // A slot whose migration was aborted has lost its mark, but may still have locks.
            let is_slot = |node: usize| !self.all.nodes[node].hash_tag().is_empty();
            order.retain(|&node| !alone && (is_slot(node) || !seen[node].is_empty()));
            return order;
        }
        let work_left = |&node: &usize| {
            let cursor = progress.cursors.get(&seen[node].nonce());
            (cursor != Some(&0), cursor.is_none(), self.all.nodes[node].endpoint.timing().latency)
        };
        order.sort_by_cached_key(work_left);
        order.truncate(blocking_set(self.view.size()));
        order
    }

    /// Goes through one node's keys, from where the last client stopped. The scan runs ahead while
    /// earlier pages are copied, so that each of its steps costs one round trip.
    async fn scan_node(
        &self,
        node: usize,
        progress: &Mutex<Progress>,
        copied: &AsyncMutex<HashSet<Key>>,
    ) -> Result<(), Problem> {
        let seen = &self.view.nodes[node];
        let cursor = progress.lock().cursors.get(&seen.nonce()).copied();
        if cursor == Some(0) {
            return Ok(());
        }
        let (sender, mut receiver) = mpsc::channel(PAGES_AHEAD);
        let find = async move {
            let mut scan = Scan::new(&self.all.nodes[node], cursor.unwrap_or(0));
            while !scan.is_done() {
                let keys = scan.locks(&self.all.names.prefix, seen.stamp()).await?;
                sender.send((keys, scan.cursor())).await.map_err(|_| Problem::Changed)?;
            }
            Ok(())
        };
        let copy = async {
            let mut pages = Vec::new();
            while receiver.recv_many(&mut pages, PAGES_AHEAD).await > 0 {
                let (keys, cursors): (Vec<Vec<Key>>, Vec<u64>) = pages.drain(..).unzip();
                for keys in keys.concat().chunks(READ_PAGE) {
                    self.copy_found(node, keys, copied).await?;
                }
                progress.lock().cursors.extend(cursors.last().map(|&last| (seen.nonce(), last)));
                let saved = serde_json::to_vec(&*progress.lock()).unwrap_or_default();
                // Losing the lead is no reason to stop, or distant clients could take it from each
                // other for ever.
                self.lead(&saved).await?;
            }
            Ok(())
        };
        try_join(find, copy).await.map(drop)
    }

    /// Deals with those of the `keys` found on `node` that are not yet `copied`.
    async fn copy_found(
        &self,
        node: usize,
        keys: &[Key],
        copied: &AsyncMutex<HashSet<Key>>,
    ) -> Result<(), Problem> {
        // One scan at a time. Two that copied a released token in opposite directions would each
        // find it still at its origin afterwards, and it would stay for its TTL.
        let mut copied = copied.lock().await;
        let keys: Vec<Key> = keys.iter().filter(|&key| !copied.contains(key)).cloned().collect();
        let on_source = self.sources.contains(node);
        if on_source {
            self.copy_page(&keys, false).await?;
        }
        // This also removes the copies of leases that were released while they were on their way.
        if self.keep == Keep::PossibleLeases {
            self.copy_page(&keys, true).await?;
        }
        if on_source {
            copied.extend(keys);
        }
        Ok(())
    }

    /// Takes or keeps the lead, and saves `progress`.
    async fn lead(&self, progress: &[u8]) -> Result<Lead, Problem> {
        let first = self
            .targets
            .iter()
            .min_by_key(|&node| self.view.nodes[node].nonce())
            .ok_or(Problem::Changed)?;
        let life = LONGEST_LEAD.min(LEAD + 8 * self.all.slowest(self.sources | self.targets));
        let lead = self.all.nodes[first].lead(self.all.id, self.view.mark(first), life, progress);
        self.all.written(self.view, first, lead).await
    }

    /// Brings the targets' entries for `keys` in line. A `second_look` only removes.
    async fn copy_page(&self, keys: &[Key], second_look: bool) -> Result<(), Problem> {
        if keys.is_empty() {
            return Ok(());
        }
        let began = self.all.now();
        let from = if second_look { self.sources | self.targets } else { self.sources };
        let mut writes = Vec::new();
        for (key, entry, copies) in self.entries(keys, from).await? {
            let count = (copies.on & self.sources).len();
            let keep = self.keep == Keep::Everything
                || could_be_lease(count, self.view.size() - self.sources.len(), self.view.size());
            if keep != second_look {
                writes.push((
                    copies.longest,
                    Write { key, entry, life: keep.then_some(copies.left) },
                ));
            }
        }
        self.write(&writes, second_look).await?;
        if self.keep == Keep::Everything && !writes.is_empty() {
            self.undo_released(keys, writes, began).await?;
        }
        Ok(())
    }

    /// Removes the copies of tokens that were released while they were being copied, which would
    /// otherwise stay for their TTL. Such a token has gone, long before its time, from the node that
    /// it was copied from.
    async fn undo_released(
        &self,
        keys: &[Key],
        mut writes: Vec<(usize, Write)>,
        began: Moment,
    ) -> Result<(), Problem> {
        let origins = writes.iter().map(|(origin, _)| *origin).collect();
        let left = self.entries(keys, origins).await?;
        let left: BTreeMap<_, _> =
            left.iter().map(|(key, entry, copies)| ((key, entry), copies.on)).collect();
        let elapsed = self.all.now().since(began);
        writes.retain_mut(|(origin, Write { key, entry, life })| {
            let stays = left.get(&(key, entry)).is_some_and(|on| on.contains(*origin));
            !stays && life.take().is_some_and(|life| life > 2 * elapsed)
        });
        self.write(&writes, true).await
    }

    /// Each entry that the nodes `from` have on `keys`.
    async fn entries(
        &self,
        keys: &[Key],
        from: NodeSet,
    ) -> Result<Vec<(Key, String, Copies)>, Problem> {
        let reads = from.iter().map(async |node| {
            let page = self.all.nodes[node].read(keys, false, self.view.stamp(node));
            Ok((node, self.read(node, page).await?))
        });
        let pages: Vec<(usize, Vec<Vec<Found>>)> = try_join_all(reads).await?;
        let of_key = |(index, key): (usize, &Key)| {
            let found =
                pages.iter().filter_map(|(node, page)| Some((*node, &page.get(index)?[..])));
            let entries = copies(found).into_iter();
            entries
                .map(|(entry, copies)| (key.clone(), entry.to_owned(), copies))
                .collect::<Vec<_>>()
        };
        Ok(keys.iter().enumerate().flat_map(of_key).collect())
    }

    /// Makes `writes` on the targets. Only `removals` go to the node that an entry was read from.
    async fn write(&self, writes: &[(usize, Write)], removals: bool) -> Result<(), Problem> {
        let write = async |node: usize| {
            let due = writes.iter().filter(|(origin, _)| removals || *origin != node);
            for page in Vec::from_iter(due.map(|(_, write)| write)).chunks(WRITES) {
                let made = self.restore(node, 0, page).await?;
                // A foreign value is never overwritten. The lease may need this node for its majority,
                // now or once a shorter copy has expired, so it stays out until one of the two is gone.
                if self.keep == Keep::PossibleLeases && made.contains(&false) {
                    return Err(Problem::Repairing);
                }
            }
            Ok(())
        };
        try_join_all(self.targets.iter().map(write)).await.map(drop)
    }
}
