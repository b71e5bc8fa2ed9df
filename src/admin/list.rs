//! The status of every locked resource.
//!
//! The scan reads each lock as it finds it, and most locks need no more: one token, the same on every
//! node, and no queue. Nodes are scanned at their own pace, so the others are read again, together.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::status::{Reading, Status};
use crate::error::{Result, require};
use crate::keys::{Form, Key};
use crate::limits::MAX_NAME_BYTES;
use crate::membership::{Answers, Found, Glance, Nodes, READ_PAGE};

/// How far [`Redlock::list_matching`](crate::Redlock::list_matching) has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ListProgress {
    /// Roughly how much of the nodes' keys it has gone through, from 0 to 1.
    pub fraction: f64,
    /// Roughly how many locks it has found.
    pub found: usize,
}

/// What the scans have found on one key.
struct Sighting {
    /// Empty unless every node that had the key had this value.
    value: String,
    /// The time left on each node that had it.
    left: SmallVec<[Option<Duration>; 5]>,
}

impl Sighting {
    /// Whether it is one token, which every node that was scanned has.
    fn is_settled(&self, nodes: &Nodes, scanned: &Answers<()>) -> bool {
        scanned.iter().zip(&self.left).all(|(scan, left)| scan.is_err() || left.is_some())
            && nodes.names.parse(&self.value).is_some_and(|entry| entry.form == Form::Token)
    }

    /// What a read of a settled key would give on `node`.
    fn found_on(&self, node: usize) -> Vec<Found> {
        vec![Found::Entry(self.value.clone(), self.left[node].unwrap_or_default())]
    }
}

pub(crate) async fn list(
    nodes: &Nodes,
    pattern: &str,
    progress: impl FnMut(ListProgress),
) -> Result<Vec<Status>> {
    require!(pattern.len() <= MAX_NAME_BYTES, "a pattern must be at most {MAX_NAME_BYTES} bytes");
    nodes.require_no_awaited().await?;
    let (mut sightings, scanned) = scan(nodes, pattern, progress).await?;
    sightings.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    let (settled, others): (Vec<_>, Vec<_>) =
        sightings.into_iter().partition(|(_, sighting)| sighting.is_settled(nodes, &scanned));

    let (reading, mut all) = (Reading::new(nodes).await?, Vec::with_capacity(settled.len()));
    for page in settled.chunks(READ_PAGE) {
        let on_node = |node| page.iter().map(|(_, sighting)| sighting.found_on(node)).collect();
        let answers = scanned.iter().enumerate();
        let answers = answers.map(|(node, scan)| scan.clone().map(|()| on_node(node))).collect();
        all.extend(reading.describe_all(&keys(page), &answers));
    }
    for page in others.chunks(READ_PAGE).map(keys) {
        all.extend(reading.describe_all(&page, &nodes.read(&page).await?));
    }
    nodes.require_no_awaited().await?;
    all.retain(|status| !status.leases.is_empty());
    // This sort only merges the two runs.
    all.sort_by(|a, b| a.resource.cmp(&b.resource));
    Ok(all)
}

fn keys(page: &[(Key, Sighting)]) -> Vec<Key> {
    page.iter().map(|(key, _)| key.clone()).collect()
}

/// The resources that some node has a lock on, and which nodes were gone through.
async fn scan(
    nodes: &Nodes,
    pattern: &str,
    progress: impl FnMut(ListProgress),
) -> Result<(Vec<(Key, Sighting)>, Answers<()>)> {
    let count = nodes.all().len();
    let state = Mutex::new((HashMap::<Key, Sighting>::new(), 0.0, progress));
    let on_step = |node: usize, fraction: f64, page: Vec<Glance>| {
        let (sightings, furthest, progress) = &mut *state.lock();
        for Glance { key, value, left } in page {
            if key.starts_with(&nodes.names.own) {
                continue;
            }
            let first = || Sighting { value: value.clone(), left: smallvec![None; count] };
            let sighting = sightings.entry(key).or_insert_with(first);
            sighting.left[node] = Some(left);
            if sighting.value != value {
                sighting.value.clear();
            }
        }
        *furthest = fraction.max(*furthest);
        progress(ListProgress { fraction: *furthest, found: sightings.len() });
    };
    let scanned = nodes.glance(pattern, &on_step).await?;
    Ok((state.into_inner().0.into_iter().collect(), scanned))
}
