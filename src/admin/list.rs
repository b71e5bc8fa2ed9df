//! The status of every locked resource.
//!
//! The scan reads each lock as it finds it, and most locks need no more: one token, the same on every
//! node, and no queue. Nodes are scanned at their own pace, so the others are read again, together.

use parking_lot::Mutex;

use super::status::{PAGE, Reading, Status};
use crate::error::{Result, require};
use crate::keys::{Form, Key};
use crate::limits::MAX_NAME_BYTES;
use crate::membership::{Answers, Found, Glance, Nodes};

/// How far [`Redlock::list_matching`](crate::Redlock::list_matching) has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ListProgress {
    /// Roughly how much of the nodes' keys it has gone through, from 0 to 1.
    pub fraction: f64,
    /// Roughly how many locks it has found.
    pub found: usize,
}

pub(crate) async fn list(
    nodes: &Nodes,
    pattern: &str,
    progress: impl FnMut(ListProgress),
) -> Result<Vec<Status>> {
    require!(pattern.len() <= MAX_NAME_BYTES, "a pattern must be at most {MAX_NAME_BYTES} bytes");
    let progress = Mutex::new((ListProgress::default(), progress));
    let on_step = |fraction: f64, found: usize| {
        let (furthest, report) = &mut *progress.lock();
        (furthest.fraction, furthest.found) =
            (furthest.fraction.max(fraction), furthest.found.max(found));
        report(*furthest);
    };
    let scans = nodes.glance(pattern, &on_step).await?;
    let (keys, answers, unsettled) = settle(nodes, scans);

    let reading = Reading::new(nodes).await?;
    let mut all = reading.describe_all(&keys, &answers);
    for page in unsettled.chunks(PAGE) {
        all.extend(reading.describe_all(page, &nodes.read(page).await?));
    }
    all.retain(|status| !status.leases.is_empty());
    if !unsettled.is_empty() {
        all.sort_by(|a, b| a.resource.cmp(&b.resource));
    }
    Ok(all)
}

/// Splits the keys, in order, into those that the scans settle, with what each node has on them, and
/// the others.
fn settle(
    nodes: &Nodes,
    mut scans: Answers<Vec<Glance>>,
) -> (Vec<Key>, Answers<Vec<Vec<Found>>>, Vec<Key>) {
    let names = &nodes.names;
    let mut answers: Answers<Vec<Vec<Found>>> =
        scans.iter().map(|scan| scan.as_ref().map(|_| Vec::new()).map_err(Clone::clone)).collect();
    let mut scans: Vec<&mut Vec<Glance>> = scans.iter_mut().flatten().collect();
    for scan in &mut scans {
        scan.retain(|glance| !glance.key.starts_with(&names.own));
        // The first key comes last, to be taken off the end. A scan may give a key twice.
        scan.sort_unstable_by(|a, b| b.key.cmp(&a.key));
        scan.dedup_by(|a, b| a.key == b.key);
    }
    let (mut settled, mut unsettled, mut seen) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(key) = scans.iter().filter_map(|scan| Some(&scan.last()?.key)).min().cloned() {
        seen.extend(scans.iter_mut().filter_map(|scan| scan.pop_if(|last| last.key == key)));
        let value = &seen[0].value;
        let is_token = names.parse(value).is_some_and(|entry| entry.form == Form::Token);
        if is_token && seen.len() == scans.len() && seen.iter().all(|other| other.value == *value) {
            for (page, glance) in answers.iter_mut().flatten().zip(seen.drain(..)) {
                page.push(vec![Found::Entry(glance.value, glance.left)]);
            }
            settled.push(key);
        } else {
            seen.clear();
            unsettled.push(key);
        }
    }
    (settled, answers, unsettled)
}
