//! Looks after all of a client's leases: filling in, renewal and expiry.
//!
//! A lease that falls due gets a *visit*. Only so many run at once, and the rest wait in the order
//! in which they would be lost, so a short lease passes any number of long ones. If visits wait for
//! long, the client has as many leases as it can renew, and refuses new ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::held::{Lease, Leases, Part};
use super::state::STEP;
use crate::quorum::NodeSet;
use crate::round::Lane;
use crate::time::Moment;

/// The weight of the visits that run at once: enough to keep the lane of renewals full.
const ROOM: usize = 2 * Lane::BYTES;
/// A hold is reported once if it outlasts both ten TTLs and this.
const LONG_HOLD: Duration = Duration::from_secs(60);
/// The longest that a client puts off checking its leases after a recovery.
const LONGEST_DOUBT: Duration = Duration::from_secs(1);

/// A lease that waits for its visit.
struct Due {
    lease: Arc<Lease>,
    /// From then on its renewal is late.
    late: Moment,
}

/// The leases that are due, by the moment from which they are visited even if there is no room.
#[derive(Default)]
struct Waiting {
    by_urgency: BTreeMap<(Moment, u64), Due>,
    count: u64,
}

impl Waiting {
    fn add(&mut self, leases: &Leases, lease: Arc<Lease>) {
        let Ok((mut state, _)) = lease.held(leases) else { return };
        state.visiting = true;
        leases.plan(&lease, &mut state);
        // A renewal is due with two thirds of the TTL left.
        let (late, urgent) = (state.end() - state.ttl * 5 / 8, state.end() - state.ttl / 3);
        drop(state);
        self.count += 1;
        self.by_urgency.insert((urgent, self.count), Due { lease, late });
    }

    fn next(&mut self, now: Moment, has_room: bool) -> Option<Arc<Lease>> {
        let first = self.by_urgency.first_entry()?;
        (has_room || first.key().0 <= now).then(|| first.remove().lease)
    }

    fn is_late(&self, now: Moment) -> bool {
        self.by_urgency.values().next().is_some_and(|first| first.late <= now)
    }
}

/// How much of [`ROOM`] a visit takes. No one lease takes much of it.
fn weight(lease: &Lease) -> usize {
    lease.parts.iter().map(|part| Lane::weight(&part.token.key)).sum::<usize>().min(ROOM / 8)
}

impl Leases {
    /// Every lease that is held, whether or not it is being renewed. One that a round has just won
    /// is among them only once its guard has been made.
    pub(super) fn live(&self) -> Vec<Arc<Lease>> {
        self.schedule.all()
    }

    /// Loses every lease on `key` for `reason`, and releases it. Says whether there was any.
    #[cfg(feature = "testing")]
    pub fn give_up(&self, key: &str, reason: crate::error::Loss) -> bool {
        let mut leases = self.live();
        leases.retain(|lease| lease.parts.iter().any(|part| *part.token.key == *key));
        for lease in &leases {
            lease.lose(self, &mut lease.look(self).0, reason);
            lease.let_go(&self.nodes, &self.nodes.view(), None);
        }
        !leases.is_empty()
    }

    /// Visits leases as they fall due, for as long as the client lives.
    pub(super) async fn keep(&self) {
        let (mut waiting, mut visits, mut load) = (Waiting::default(), FuturesUnordered::new(), 0);
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            let now = self.nodes.now();
            // Timers stop during suspend, so looking on every beat bounds how late a visit then is.
            let (due, mut next) = self.schedule.due(now, now + self.nodes.until_beat());
            due.into_iter().for_each(|lease| waiting.add(self, lease));
            while let Some(lease) = waiting.next(now, load < ROOM) {
                load += weight(&lease);
                visits.push(self.visit(lease));
            }
            let behind = waiting.is_late(now) || load > 2 * ROOM;
            self.overloaded.store(behind && self.nodes.view().has_majority(), Ordering::Relaxed);
            let crowded = load >= ROOM;
            if crowded {
                next = Some(next.unwrap_or(Moment::NEVER).min(now + STEP));
            }
            if let Some(next) = next {
                self.nodes.stay_alert();
                timer.as_mut().reset(Instant::now() + next.since(now));
            }
            let idle = visits.is_empty();
            let finish_some = async {
                while let Some(lease) = visits.next().await {
                    load -= weight(&lease);
                    if crowded && load <= ROOM * 3 / 4 {
                        break;
                    }
                }
            };
            tokio::select! {
                biased;
                () = finish_some, if !idle => {}
                () = self.schedule.sooner.notified() => {}
                () = &mut timer, if next.is_some() => {}
            }
        }
    }

    /// Does what is due for a lease, plans its next visit, and gives it back.
    async fn visit(&self, lease: Arc<Lease>) -> Arc<Lease> {
        let (first, ttl) = {
            let Ok((mut state, now)) = lease.held(self) else { return lease.clone() };
            let held_for = now.since(state.granted);
            if held_for > LONG_HOLD.max(10 * state.ttl)
                && !std::mem::replace(&mut state.reported_long, true)
            {
                tracing::warn!(resource = ?lease.resource(self), ?held_for, "lock is held unusually long");
            }
            let renewal = state.renewal().filter(|&due| due <= now).map(|_| state.ttl);
            // A renewal that asks for nothing only checks that the nodes have the token.
            let check = state.in_doubt.take().map(|_| Duration::ZERO);
            (!std::mem::replace(&mut state.filled_in, true), renewal.or(check))
        };
        if first {
            let view = self.nodes.view();
            for part in &lease.parts {
                part.leave_queue(&self.nodes, &view);
                // A round may be about to report the lease lost. Its key must then stay free.
                if (view.voters() - part.token.denying()).len() >= view.majority() {
                    lease.fill_in(self, &view, part);
                }
            }
        }
        if let Some(ttl) = ttl {
            // It fails only by losing the lease, which the guard then reports.
            let _ = lease.renew(self, ttl, Moment::NEVER).await;
        }
        let mut state = lease.state.lock();
        state.visiting = false;
        self.plan(&lease, &mut state);
        drop(state);
        lease
    }

    /// Follows the voters. Nodes that join get the leases that they lack, and after a majority has
    /// lost data every lease is checked, fixed ones too.
    pub(super) async fn follow_voters(&self) {
        let (mut known, mut voters) = (None, NodeSet::default());
        loop {
            let view = self.nodes.view();
            if let Some(deployment) = view.deployment() {
                let refounded = known.replace(deployment).is_some_and(|old| old != deployment);
                let joined = view.voters() - std::mem::replace(&mut voters, view.voters());
                if refounded || !joined.is_empty() {
                    self.revisit(refounded, joined);
                }
            }
            self.nodes.changed(&view).await;
        }
    }

    fn revisit(&self, refounded: bool, joined: NodeSet) {
        let lacking = |part: &Part| !(joined - part.token.holding()).is_empty();
        if refounded {
            // An operator may have had this client forgotten while it was away.
            self.nodes.refresh_version();
        }
        // The checks of a crowd would hold up the first locks.
        let check_at = self.nodes.now() + self.nodes.turn_in_crowd(LONGEST_DOUBT);
        for lease in if refounded { self.list().1 } else { self.live() } {
            if refounded || lease.parts.iter().any(lacking) {
                let mut state = lease.state.lock();
                if refounded {
                    (state.in_doubt, state.refused_by) = (Some(check_at), NodeSet::default());
                } else {
                    state.filled_in = false;
                }
                self.plan(&lease, &mut state);
            }
        }
    }
}
