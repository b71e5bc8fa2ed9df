//! Watching for what no message announces: an entry that expires, or a key that somebody deletes.
//!
//! A look is one `PTTL`. A writer needs the whole key, and so looks at that. A reader or a permit may
//! fit while the key lives on, and so looks at a timer that the scripts keep beside it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::line::Place;
use super::obstacle::Obstacle;
use super::refresh::QUEUE_LIFE;
use crate::backoff::{Backoff, jitter};
use crate::keys::{Key, Mode};
use crate::lease::{Leases, Request, Ticket};
use crate::membership::View;
use crate::quorum::Verdict;
use crate::round::{Call, Check};
use crate::transport::convert;

/// The time between looks. With the client's sign of life and the refreshes, that keeps a wait
/// below two commands a second.
const PERIOD: Duration = Duration::from_millis(1100);
/// The time between refreshes, which put right whatever a look cannot see.
const REFRESH: Duration = Duration::from_secs(20);
/// Both are longer for a client with very many tickets: from half of this to all of it, for each.
const PER_TICKET: Duration = Duration::from_millis(1);
/// How much later than an expiry a waiter looks for each ticket ahead of its own, and at most.
/// Otherwise the whole queue would find the key free, and run the script.
const STAGGER: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(200));

/// What one waiter watches between two refreshes.
pub(super) struct Lookout<'w> {
    pub leases: &'w Leases,
    pub request: &'w Request,
    pub view: &'w View,
    pub place: &'w Place<'w>,
    /// How many tasks the tickets say are in that place.
    pub tasks: usize,
    /// The tickets that the nodes have refused.
    pub tickets: Vec<Arc<Ticket>>,
    pub obstacle: Option<Obstacle>,
}

impl Lookout<'_> {
    /// Resolves when the tickets need a refresh. `polls` paces a waiter that expects no wake-up.
    pub async fn watch(self, polls: &mut Backoff) {
        let (nodes, env) = (&self.leases.nodes, &*self.leases.nodes.settings.env);
        let Some(obstacle) = self.obstacle.as_ref().filter(|_| self.view.notifies()) else {
            return sleep(polls.next(env).min(PERIOD / 4)).await;
        };
        let (began, mut left) = (nodes.now(), obstacle.expires_in);
        let stale = began + REFRESH.max(self.crowded_period());
        while let Some(ticket) = self.awaited() {
            let mut period = PERIOD.max(self.crowded_period()).min(stale.since(nodes.now()));
            if obstacle.foreign {
                // Its release wakes nobody, so the looks start out frequent.
                period = period.min(polls.next(env).max(nodes.now().since(began) / 4));
            }
            let stagger = jitter(env, STAGGER.0.saturating_mul(ticket.ahead()).min(STAGGER.1));
            sleep(period.min(left + Duration::from_millis(1) + stagger)).await;
            if nodes.now() >= stale || self.place.tasks() != self.tasks {
                return;
            }
            let key = &self.awaited().unwrap_or(ticket).token.key;
            let Some(time) = self.look(key, obstacle.foreign).await else { return };
            left = time;
        }
    }

    /// The first ticket whose key is not reserved. The others are of no use without it.
    fn awaited(&self) -> Option<&Arc<Ticket>> {
        self.tickets.iter().find(|ticket| ticket.is_open() && !ticket.is_reserved(self.view))
    }

    fn crowded_period(&self) -> Duration {
        let tickets = u32::try_from(self.leases.tickets.count()).unwrap_or(u32::MAX);
        jitter(&*self.leases.nodes.settings.env, (PER_TICKET * tickets).min(QUEUE_LIFE * 5 / 6))
    }

    /// How long nothing can lapse on `key`, if a majority says so.
    async fn look(&self, key: &Key, foreign: bool) -> Option<Duration> {
        let Leases { nodes, tickets, .. } = self.leases;
        let watched = match self.request.mode == Mode::Exclusive || foreign {
            true => key.clone(),
            false => nodes.names.own_key(&format!("due:{}", nodes.names.resource(key))),
        };
        let pass = tickets.lane.enter(&watched).await;
        let call = Call::plain("PTTL").keys(vec![watched]).check(Check::None);
        let outcome = nodes.round(self.view, call, pass).outcome().await;
        let time = |(_, answer)| u64::try_from(convert::<i64>(answer).ok()?).ok();
        let least = outcome.votes.answers.into_iter().map(time).min()??;
        (outcome.verdict == Verdict::Won).then(|| Duration::from_millis(least))
    }
}
