//! Makes a deployment of nodes that are out: new ones, or those of a deployment that has lost its
//! majority. Every write is conditional on a mark, so any number of clients may be at it.

use std::collections::BTreeMap;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::future::{join_all, try_join, try_join_all};
use futures::{FutureExt, TryFutureExt};
use tokio::time::{sleep, timeout};

use super::copy::{Copy, Keep};
use super::mark::Cause;
use super::nodes::Nodes;
use super::plan::{DEFERENCE, cause_for_founding, founding, of_majority, pause_left};
use super::repair::StepResult;
use super::seen::Seen;
use super::view::View;
use crate::error::Problem;
use crate::settings::PAUSE;
use crate::transport::BEAT;

/// How long a founding waits for nodes that have not yet answered, beyond a few round trips.
const STRAGGLERS: Duration = Duration::from_millis(40);
/// How often the leader of a recovery looks whether it can end.
const LOOK: Duration = Duration::from_millis(100);
/// How much of the pause some leader must have spent in touch with the nodes. A pause in which nobody
/// could reach them gave holders no chance.
const ATTENDANCE: Duration = Duration::from_millis(1_250);
/// The most that one look adds to that, beyond its round trips. The nodes may have been away during
/// a longer gap.
const LONGEST_GAP: Duration = Duration::from_millis(400);
/// How long a running client may take to connect to a node that can be reached again: two of its tries.
const RECONNECTING: Duration = BEAT.saturating_mul(2);
/// The least time for which a leader scans, even if the pause was over before it began.
const LEAST_SCAN: Duration = Duration::from_millis(500);

impl Nodes {
    pub(super) async fn found(&self, view: &View) -> StepResult {
        if !view.connecting().is_empty() {
            let grace = STRAGGLERS + 4 * self.slowest(view.answering());
            if timeout(grace, self.changed(view)).await.is_ok() {
                return Ok(());
            }
        }
        let group = view.usable();
        let cause = |node: usize| Some((node, cause_for_founding(view, &view.nodes[node])?));
        let unready: Vec<(usize, Cause)> = group.iter().filter_map(cause).collect();
        if !unready.is_empty() {
            self.second_look(view).await?;
            let marks = unready.iter().map(|&(node, cause)| self.mark_out(view, node, cause, None));
            return join_all(marks).await.into_iter().collect();
        }

        let (sources, keep) = (view.answering(), Keep::Everything);
        let copy = Copy { all: self, view, sources, targets: group, keep };
        let progress = copy.take_lead().await?;
        self.second_look(view).await?;
        if view.must_recover() {
            let mut scan = pin!(copy.scan(progress).shared());
            let failure = scan.clone().and_then(|()| pending());
            let least = timeout(LEAST_SCAN, &mut scan);
            tokio::select! {
                biased;
                failure = failure => failure?,
                (ready, _) = async { tokio::join!(self.await_holders(view, &copy), least) } => ready?,
            }
        } else {
            copy.scan(progress).await?;
        }
        copy.finish().await?;
        let (nodes, roster) = founding(view, group);
        self.admit(view, &nodes, &roster).await?;
        if view.must_recover() && view.established {
            tracing::warn!(
                "a majority of nodes lost data, and the holders have put their locks back"
            );
        }
        Ok(())
    }

    /// Reads the marks again, which shows that the nodes all had them at one moment. Gives their
    /// ages, by the nodes' own clocks.
    async fn second_look(&self, view: &View) -> Result<BTreeMap<usize, Duration>, Problem> {
        let looks = view.answering().iter().map(async |node| {
            let seen = &view.nodes[node];
            let clock = self.nodes[node].clock(seen.stamp()).await?;
            Ok((node, seen.age(clock, self.now())))
        });
        Ok(try_join_all(looks).await?.into_iter().collect())
    }

    /// Waits until the pause is over, and every client that may hold a lease has put it back.
    async fn await_holders(&self, view: &View, copy: &Copy<'_>) -> StepResult {
        let mut last_look = self.now();
        // A node that knows of a holder may be away again by the end of the pause.
        self.recall(view.reachable() - view.select(Seen::is_empty)).await?;
        while self.view().version == view.version {
            let in_touch = self.now().since(std::mem::replace(&mut last_look, self.now()));
            let (ages, attended) =
                try_join(self.second_look(view), self.attend(view, in_touch)).await?;
            let left = self.pause_left(view, |node| ages.get(&node).copied().unwrap_or_default());
            let unattended = self.pause(view).min(ATTENDANCE).saturating_sub(attended);
            let left = left.max(unattended).max(self.contact_left(view));
            if left.is_zero()
                && self.find_awaited(view).await?.is_empty()
                && self.contact_left(view).is_zero()
            {
                return Ok(());
            }
            sleep(if left.is_zero() { LOOK } else { left.min(LOOK) }).await;
            copy.keep_lead().await?;
        }
        Err(Problem::Changed)
    }

    /// Adds `more` to the time for which leaders have been in touch with the nodes, and gives that of a
    /// majority.
    async fn attend(&self, view: &View, more: Duration) -> Result<Duration, Problem> {
        let more = more.min(LONGEST_GAP + 2 * self.distance());
        let totals = view.usable().iter().map(async |node| {
            self.written(view, node, self.nodes[node].attend(view.mark(node), more)).await
        });
        Ok(of_majority(view, try_join_all(totals).await?))
    }

    /// How much longer a majority must answer this client promptly before it may end a pause.
    ///
    /// The nodes may have been unreachable until just now, and the holders then need a moment to
    /// connect. Or the pause ended before this client began, and a node that has yet to give its first
    /// answer may be the only one that knows of a holder.
    pub(super) fn contact_left(&self, view: &View) -> Duration {
        let (pause, now) = (self.pause(view), self.now());
        let needed = if view.awaits_contact() { pause } else { pause.min(RECONNECTING) };
        let prompt_for = |node: usize| now.since(self.nodes[node].endpoint.timing().prompt_since);
        needed.saturating_sub(of_majority(view, view.usable().iter().map(prompt_for).collect()))
    }

    fn pause(&self, view: &View) -> Duration {
        let empty = view.select(Seen::is_empty);
        let new = self.settings.assume_new && !view.established && empty == view.answering();
        let pause = if new { Duration::ZERO } else { PAUSE };
        if view.has_guess { pause + DEFERENCE } else { pause }
    }

    fn pause_left(&self, view: &View, age: impl Fn(usize) -> Duration) -> Duration {
        pause_left(view, self.pause(view), self.settings.restart_delay, age)
    }

    /// Whether a recovery is under way that only a client can be holding up.
    pub(super) fn is_past_pause(&self, view: &View) -> bool {
        let recovering = view.must_found() && view.must_recover();
        recovering && self.pause_left(view, |node| self.age(view, node)).is_zero()
    }
}
