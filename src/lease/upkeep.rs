//! One timer queue for all of a client's leases: filling in, renewal and expiry.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::engine::Core;
use super::{Lease, Part, Phase, State};
use crate::quorum::NodeSet;

/// How long after a grant the nodes that lack the key get it. Shorter holds never pay for this.
const FILL_IN_AFTER: Duration = Duration::from_millis(25);
/// The longest sleep. Timers stop during suspend, so this bounds how late a loss is then signalled.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// Renewals due within the same step of time go together, to share batches.
const STEP: Duration = Duration::from_millis(16);
/// A hold is reported once if it outlasts both ten TTLs and this.
const LONG_HOLD: Duration = Duration::from_secs(60);

/// A lease's place in the schedule: when it is due, and a number to tell ties apart.
type Slot = (Duration, u64);

/// What the upkeep knows of a lease.
#[derive(Default)]
pub(super) struct Chores {
    slot: Option<Slot>,
    /// A visit is under way, and will plan the next.
    visiting: bool,
    filled_in: bool,
    /// The nodes may have lost the lease, so they must be asked.
    in_doubt: bool,
    reported_long: bool,
}

#[derive(Default)]
struct Queue {
    leases: BTreeMap<Slot, Arc<Lease>>,
    count: u64,
    /// When the upkeep will next look, if it plans to.
    wakes_at: Option<Duration>,
}

/// Every held lease, by when it next needs attention. A lease is locked before the schedule.
#[derive(Default)]
pub(super) struct Schedule {
    queue: Mutex<Queue>,
    sooner: Notify,
}

impl State {
    /// When to renew: after a third of the TTL, which leaves two thirds for riding out trouble.
    fn renewal(&self) -> Option<Duration> {
        let due = self.valid_until.saturating_sub(self.ttl * 2 / 3);
        let step = STEP.min(self.ttl / 32).as_nanos().max(1);
        let wanted = self.renewers > 0 && self.valid_until < self.cap;
        wanted.then(|| due - Duration::from_nanos((due.as_nanos() % step) as u64))
    }
}

impl Schedule {
    /// Puts a lease where it now belongs in the schedule.
    pub fn plan(&self, lease: &Arc<Lease>, state: &mut State) {
        self.cancel(state);
        if state.phase != Phase::Held || state.chores.visiting {
            return;
        }
        let fill_in = (!state.chores.filled_in).then(|| lease.granted + FILL_IN_AFTER);
        let doubt = state.chores.in_doubt.then_some(Duration::ZERO);
        let due = [fill_in, doubt, state.renewal()]
            .into_iter()
            .flatten()
            .fold(state.end(), Duration::min);
        let mut queue = self.queue.lock();
        queue.count += 1;
        let slot = (due, queue.count);
        state.chores.slot = Some(slot);
        queue.leases.insert(slot, lease.clone());
        if queue.wakes_at.is_none_or(|planned| due < planned) {
            queue.wakes_at = Some(due);
            self.sooner.notify_one();
        }
    }

    pub fn cancel(&self, state: &mut State) {
        if let Some(slot) = state.chores.slot.take() {
            self.queue.lock().leases.remove(&slot);
        }
    }

    /// Takes the leases that are due, and says when to look again.
    fn take_due(&self, now: Duration) -> (Vec<Arc<Lease>>, Option<Duration>) {
        let mut queue = self.queue.lock();
        let later = queue.leases.split_off(&(now, u64::MAX));
        let due = std::mem::replace(&mut queue.leases, later);
        // Keeping a plan whose lease has gone saves waking up for each of a run of short holds.
        let planned = queue.wakes_at.filter(|&planned| planned > now);
        let first = queue.leases.keys().next().map(|&(first, _)| first.min(now + LONGEST_SLEEP));
        queue.wakes_at = planned.into_iter().chain(first).min();
        (due.into_values().collect(), queue.wakes_at)
    }
}

impl Core {
    /// Visits leases as they fall due, for as long as the client lives.
    pub(super) async fn keep_leases(&self) {
        let mut visits = FuturesUnordered::new();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            let now = self.cluster.shared.now();
            let (due, next) = self.schedule.take_due(now);
            visits.extend(due.into_iter().map(|lease| self.visit(Visit { core: self, lease })));
            if let Some(next) = next {
                timer.as_mut().reset(Instant::now() + (next - now));
            }
            tokio::select! {
                biased;
                () = self.schedule.sooner.notified() => {}
                () = &mut timer, if next.is_some() => {}
                () = async { while visits.next().await.is_some() {} }, if !visits.is_empty() => {}
            }
        }
    }

    async fn visit(&self, visit: Visit<'_>) {
        let lease = &visit.lease;
        let (first, ttl) = {
            let Ok((mut state, now)) = lease.held(self) else { return };
            self.schedule.cancel(&mut state);
            state.chores.visiting = true;
            let held_for = now.saturating_sub(lease.granted);
            if held_for > LONG_HOLD.max(10 * state.ttl)
                && !std::mem::replace(&mut state.chores.reported_long, true)
            {
                tracing::warn!(resource = ?lease.resource(self), ?held_for, "lock is held unusually long");
            }
            let renewal = state.renewal().filter(|&due| due <= now).map(|_| state.ttl);
            // A renewal that asks for nothing only checks that the nodes have the token.
            let check = std::mem::take(&mut state.chores.in_doubt).then_some(Duration::ZERO);
            (!std::mem::replace(&mut state.chores.filled_in, true), renewal.or(check))
        };
        if first {
            let view = self.cluster.view();
            for part in &lease.parts {
                lease.leave_queue(self, &view, part);
                lease.fill_in(self, &view, part);
            }
        }
        if let Some(ttl) = ttl {
            // It fails only by losing the lease, which the guard then reports.
            let _ = lease.renew(self, ttl, Duration::MAX).await;
        }
    }

    /// Follows the voters. Nodes that join get the leases that they lack, and after a majority has
    /// lost data every lease is checked, fixed ones too.
    pub(super) async fn follow_voters(&self) {
        let (mut known, mut voters) = (None, NodeSet::default());
        loop {
            let view = self.cluster.view();
            if let Some(deployment) = view.deployment() {
                let refounded = known.replace(deployment) != Some(deployment);
                let joined = view.voters() - std::mem::replace(&mut voters, view.voters());
                if refounded || !joined.is_empty() {
                    self.revisit(refounded, joined);
                }
            }
            self.cluster.changed(&view).await;
        }
    }

    fn revisit(&self, refounded: bool, joined: NodeSet) {
        let lacking = |part: &Part| !(joined - part.claim.holding()).is_empty();
        let affected = |lease: &&Arc<Lease>| refounded || lease.parts.iter().any(lacking);
        let leases: Vec<_> =
            self.schedule.queue.lock().leases.values().filter(affected).cloned().collect();
        for lease in leases {
            let mut state = lease.state.lock();
            if refounded {
                state.chores.in_doubt = true;
            } else {
                state.chores.filled_in = false;
            }
            self.schedule.plan(&lease, &mut state);
        }
    }
}

/// A lease that is out of the schedule. It goes back even if the runtime stops during the visit.
struct Visit<'a> {
    core: &'a Core,
    lease: Arc<Lease>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut state = self.lease.state.lock();
        state.chores.visiting = false;
        self.core.schedule.plan(&self.lease, &mut state);
    }
}
