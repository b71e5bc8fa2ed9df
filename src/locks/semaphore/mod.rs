//! Semaphores. A permit is one lease on two keys.
//!
//! The semaphore's own key admits k entries on each node, and has the queue. That alone is not
//! safe, since different majorities can admit more than k in all. So each permit also locks one of
//! k slots, and those are what bound the count.

mod slots;

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::acquire::Acquire;
use super::shared::{Client, Shared};
use crate::error::{Error, Result, require};
use crate::keys::Mode;
use crate::lease::{Guard, Handle, Request};
use crate::limits::MAX_PERMITS;
use crate::time::Moment;
use crate::wait::obtain;
use slots::Slots;

/// Lets a fixed number of holders in at once. [`Redlock::semaphore`](crate::Redlock::semaphore)
/// makes one.
#[derive(Clone)]
pub struct Semaphore {
    shared: Arc<Shared>,
    name: String,
    permits: usize,
}

impl Semaphore {
    pub(crate) fn new(shared: Arc<Shared>, name: &str, permits: usize) -> Self {
        Self { shared, name: name.to_owned(), permits }
    }

    /// Takes a permit, waiting in order of arrival while all are in use.
    ///
    /// # Errors
    /// Those of [`Acquire`], and [`Error::PermitsMismatch`] while callers that gave another number
    /// hold permits.
    pub fn acquire(&self, ttl: Duration) -> Acquire<Permit> {
        let (name, permits) = (self.name.clone(), self.permits);
        Acquire::of_kind(
            &self.shared,
            [&self.name],
            Mode::Permit(permits),
            ttl,
            async move |client, request| take_permit(&client, &request, &name, permits).await,
        )
    }

    /// Like [`acquire`](Self::acquire), but fails with [`Error::Held`] if all permits are in use.
    pub fn try_acquire(&self, ttl: Duration) -> Acquire<Permit> {
        self.acquire(ttl).wait_at_most(Duration::ZERO)
    }

    /// Like [`Redlock::resume`](crate::Redlock::resume), for a permit of this semaphore. It keeps its
    /// slot.
    pub fn resume(&self, handle: &Handle, ttl: Duration) -> Acquire<Permit> {
        let (fits, slot) = (self.check_handle(handle), handle.slot().unwrap_or_default());
        Acquire::resume(&self.shared, (handle, fits), ttl, move |guard, _| Permit { guard, slot })
    }

    fn check_handle(&self, handle: &Handle) -> Result<()> {
        let Self { name, permits, .. } = self;
        require!(
            handle.resources()[0] == *name && handle.mode() == Mode::Permit(*permits),
            "the handle is not that of one of the {permits} permits of {name:?}: it is {handle:?}"
        );
        Ok(())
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

    /// Keeps the permit for `ttl`, for any process to [`resume`](Semaphore::resume).
    ///
    /// # Errors
    /// As for [`Guard::detach`].
    pub async fn detach(self, ttl: Duration) -> Result<Handle> {
        self.guard.detach(ttl).await
    }
}

impl From<Permit> for Guard {
    fn from(permit: Permit) -> Self {
        permit.guard
    }
}

impl Borrow<Guard> for Permit {
    fn borrow(&self) -> &Guard {
        &self.guard
    }
}

impl Deref for Permit {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

async fn take_permit(
    client: &Client,
    request: &Request,
    name: &str,
    permits: usize,
) -> Result<Permit> {
    require!(
        (1..=MAX_PERMITS).contains(&permits),
        "a semaphore has from 1 to {MAX_PERMITS} permits, not {permits}"
    );
    let nodes = &client.engine.nodes;
    let slots = Slots { leases: &client.engine, name, count: permits };
    let mut outage = None;
    loop {
        let (mut won, place) = obtain(&client.engine, &client.lines, request).await?;
        if let Some(slot) = won.slot() {
            let Some(guard) = Guard::new(client.engine.clone(), won, &request.terms) else {
                continue;
            };
            place.into_iter().for_each(|place| place.leave_with(request, guard.lease()));
            return Ok(Permit { guard, slot });
        }
        // The next in line need not wait while this one finds a slot.
        drop(place);
        // Most of the validity must be left for the caller.
        let (now, deployment) = (nodes.now(), nodes.view().deployment());
        let error =
            match slots.take(request, now + won.valid_until.since(now) / 2, won.has_waited()).await
            {
                Ok((slot, on_slot)) if nodes.now() < won.valid_until => {
                    won.prepend(on_slot);
                    let Some(guard) = Guard::new(client.engine.clone(), won, &request.terms) else {
                        continue;
                    };
                    if request.shares_turns() {
                        client.lines.offer(&client.engine, &request.keys, guard.lease());
                    }
                    return Ok(Permit { guard, slot });
                }
                // The pause of a resize or a recovery has used up the validity.
                Ok(_) if nodes.view().deployment() != deployment => continue,
                Ok(_) => Error::TooSlow {
                    resource: name.to_owned(),
                    ttl: request.terms.ttl,
                    elapsed: nodes.now().since(now),
                },
                Err(Error::Overloaded) => return Err(Error::Overloaded),
                Err(error) => error,
            };
        outage = (!matches!(error, Error::Held { .. })).then(|| outage.unwrap_or(now));
        let outage_ends =
            outage.map_or(Moment::NEVER, |since| since + nodes.settings.outage_timeout);
        if nodes.now() >= request.deadline().min(outage_ends) {
            return Err(error);
        }
    }
}
