//! Semaphores. A permit is one lease on two keys.
//!
//! The semaphore's own key admits k entries on each node, and has the queue. That alone is not
//! safe, since different majorities can admit more than k in all. So each permit also locks one of
//! k slots, and those are what bound the count.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::acquire::Order;
use super::{Acquire, Client};
use crate::backoff::Backoff;
use crate::error::{Error, Result, require};
use crate::lease::{Approach, Claims, Guard, Setback, Wish, attempt};
use crate::limits::MAX_PERMITS;
use crate::settings::BRIEFLY;
use crate::token::Mode;

/// How many times a caller tries for a slot while some are free, even if rounds are slow. Each try
/// settles most of the rivals that pick at the same time.
const PICKS: usize = 16;

/// Lets a fixed number of holders in at once. [`Redlock::semaphore`](crate::Redlock::semaphore)
/// makes one.
#[derive(Clone)]
pub struct Semaphore {
    client: Arc<Client>,
    name: String,
    permits: usize,
}

impl Semaphore {
    pub(crate) fn new(client: Arc<Client>, name: &str, permits: usize) -> Self {
        Self { client, name: name.to_owned(), permits }
    }

    /// Takes a permit, waiting in order of arrival while all are in use.
    ///
    /// # Errors
    /// Those of [`Acquire`], and [`Error::PermitsMismatch`] while callers that gave another number
    /// hold permits.
    pub fn acquire(&self, ttl: Duration) -> Acquire<Permit> {
        let (name, permits) = (self.name.clone(), self.permits);
        Acquire::with_recipe(
            &self.client,
            [&self.name],
            Mode::Permit(permits),
            ttl,
            async move |order| take_permit(&order, &name, permits).await,
        )
    }

    /// Like [`acquire`](Self::acquire), but fails with [`Error::Held`] if all permits are in use.
    pub fn try_acquire(&self, ttl: Duration) -> Acquire<Permit> {
        self.acquire(ttl).wait_at_most(Duration::ZERO)
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("name", &self.name)
            .field("permits", &self.permits)
            .finish()
    }
}

/// A [`Guard`] on one of a semaphore's slots.
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
pub struct Permit {
    guard: Guard,
    slot: usize,
}

impl Permit {
    /// Which permit this is, counting from zero. No other valid permit has the same slot.
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Gives the permit back.
    ///
    /// # Errors
    /// As for [`Guard::release`].
    pub async fn release(self) -> Result<()> {
        self.guard.release().await
    }

    pub(crate) fn into_guard(self) -> Guard {
        self.guard
    }
}

impl Deref for Permit {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

async fn take_permit(order: &Order, name: &str, permits: usize) -> Result<Permit> {
    require!(
        (1..=MAX_PERMITS).contains(&permits),
        "a semaphore has from 1 to {MAX_PERMITS} permits, not {permits}"
    );
    let (shared, wish) = (&order.client.engine.cluster.shared, order.wish());
    let mut outage = None;
    loop {
        let mut claims = order.claims(&wish).await?;
        // Most of the validity must be left for the caller.
        let now = shared.now();
        let latest = now + claims.valid_until.saturating_sub(now) / 2;
        let error = match take_slot(order, name, permits, latest).await {
            Ok((slot, on_slot)) if shared.now() < claims.valid_until => {
                claims.prepend(on_slot);
                return Ok(Permit { guard: order.guard(claims), slot });
            }
            Ok(_) => Error::TooSlow {
                resource: name.to_owned(),
                ttl: order.terms.ttl,
                elapsed: shared.now() - now,
            },
            Err(error) => error,
        };
        outage = (!matches!(error, Error::Held { .. })).then(|| outage.unwrap_or(now));
        let outage_ends =
            outage.map_or(Duration::MAX, |since| since + shared.settings.outage_timeout);
        if shared.now() >= wish.arrival.saturating_add(order.patience).min(outage_ends) {
            return Err(error);
        }
    }
}

/// Locks a free slot. It tries one at random, and after that asks the nodes which are free.
async fn take_slot<'a>(
    order: &'a Order,
    name: &str,
    permits: usize,
    latest: Duration,
) -> Result<(usize, Claims<'a>)> {
    let cluster = &order.client.engine.cluster;
    let env = &*cluster.shared.settings.env;
    let pick = |count: usize| (env.random() % count.max(1) as u128) as usize;
    let mut backoff = Backoff::new(cluster.shared.settings.backoff);
    let (until, mut tries) = (latest.min(env.now() + BRIEFLY / 2), 0);
    loop {
        let view = cluster.majority(until).await?;
        let free = match tries {
            0 => Ok(vec![pick(permits)]),
            _ => cluster.vacant(&view, name, permits, pick(permits)).await,
        };
        // A round spoiled by a node's restart is tried again like a miss: the caller never sees it.
        let mut outage = free.as_ref().err().cloned();
        let free = free.unwrap_or_default();
        if let Some(&slot) = free.get(pick(free.len())) {
            let keys = [cluster.shared.names.slot_key(name, slot)];
            let wish = Wish { keys: &keys, mode: Mode::Exclusive, ..order.wish() };
            match attempt(cluster, &view, &wish, Approach::Plain).await {
                (claims, None) => return Ok((slot, claims)),
                (_, Some(Setback::Outage(error))) => outage = Some(error),
                (_, Some(Setback::Blocked(_))) => {}
            }
        }
        let outraced = outage.is_none() && !free.is_empty() && tries < PICKS;
        if tries > 0 && env.now() >= if outraced { latest } else { until } {
            return Err(outage.unwrap_or(Error::Held { resource: name.to_owned(), holder: None }));
        }
        // The first few misses are only bad luck among rivals that pick at the same time.
        if tries > 2 || free.is_empty() {
            backoff.pause(env, until).await;
        }
        tries += 1;
    }
}
