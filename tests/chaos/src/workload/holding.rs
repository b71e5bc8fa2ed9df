//! A guard in use, with everything that it claims written to the history.

use std::time::Duration;

use redlock::{Error, Guard, Loss, Permit};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::plan::{Fence, Kind, Plan};
use super::shelf::{Fate, Parcel};
use super::{StoreError, World, note};
use crate::history::{Event, HoldId, Request, What};

/// Two readings of one expiry differ by the time between reading the two clocks.
const JITTER: Duration = Duration::from_millis(1);

pub(super) enum Grip {
    Guard(Guard),
    Permit(Permit),
}

pub(super) struct Holding<'a, W> {
    pub id: HoldId,
    world: &'a W,
    grip: Grip,
    /// Whether it is meant to expire.
    is_fixed: bool,
    /// The expiry last recorded, until the guard is seen to be lost.
    until: Option<Duration>,
}

/// A counter's value, and the token under which it was read.
struct Reading {
    token: u64,
    value: u64,
}

impl Grip {
    fn guard(&self) -> &Guard {
        match self {
            Self::Guard(guard) => guard,
            Self::Permit(permit) => permit,
        }
    }

    fn slot(&self) -> Option<usize> {
        match self {
            Self::Guard(_) => None,
            Self::Permit(permit) => Some(permit.slot()),
        }
    }

    /// The time now and the end of validity. The true clock is read first, so a stall between
    /// the two readings can only understate the claim, and never invents an overlap.
    fn claim(&self, world: &impl World) -> (Duration, Option<Duration>) {
        let at = world.now();
        let left = self.guard().validity();
        (at, (!left.is_zero()).then(|| at + world.true_span(left)))
    }
}

impl<'a, W: World> Holding<'a, W> {
    pub fn begin(
        world: &'a W,
        id: HoldId,
        plan: &Plan,
        grip: Grip,
        reenters: Option<HoldId>,
    ) -> Self {
        let (at, until) = grip.claim(world);
        let until = until.unwrap_or(at);
        let what = What::Granted { hold: id, until, slot: grip.slot(), reenters };
        world.record(Event { at, what });
        Self { id, world, grip, is_fixed: plan.fixed, until: Some(until) }
    }

    /// Records any change in the guard's validity, and says whether it has any.
    pub fn observe(&mut self) -> bool {
        let (at, until) = self.grip.claim(self.world);
        let what = match (self.until, until) {
            (Some(_), None) => What::Lost(self.id),
            (known, Some(until)) if known.is_none_or(|known| until > known + JITTER) => {
                What::Renewed(self.id, until)
            }
            _ => return until.is_some(),
        };
        self.until = until;
        self.world.record(Event { at, what });
        until.is_some()
    }

    /// Does the plan's work under the guard, carrying on after a loss as a stalled holder would.
    pub async fn work(&mut self, plan: &Plan) {
        let mut reading = None;
        if plan.fence == Fence::Early {
            reading = self.read_counter(plan).await;
        }
        self.stay(plan.stay / 2, plan.ttl).await;
        if plan.extend {
            self.extend(plan.ttl).await;
        }
        self.stay(plan.stay / 2, plan.ttl).await;
        if plan.fence == Fence::Late {
            reading = self.read_counter(plan).await;
        }
        if let Some(reading) = reading {
            self.write_counter(&plan.names[0], reading).await;
        }
        if !self.observe() {
            self.extend(plan.ttl).await;
        }
    }

    pub async fn fence(&mut self) -> Option<u64> {
        let asked = self.world.now();
        let token = self.grip.guard().fencing_token().await;
        let token = self.tolerate("fencing_token", token)?;
        note(self.world, What::Fenced { hold: self.id, token, asked });
        Some(token)
    }

    pub async fn end(mut self, by_drop: bool) {
        self.observe();
        note(self.world, What::Released(self.id));
        let released = match self.grip {
            _ if by_drop => return,
            Grip::Guard(guard) => guard.release().await,
            Grip::Permit(permit) => permit.release().await,
        };
        tolerate(self.world, self.id, self.is_fixed, "release", released);
    }

    /// Detaches for `ttl`, and shelves the handle. Where handles must last, the time until someone
    /// tries to resume it is claimed as the hold `next`.
    pub async fn detach(mut self, plan: &Plan, ttl: Duration, next: HoldId) {
        self.observe();
        let (world, slot, at) = (self.world, self.grip.slot(), self.world.now());
        world.record(Event { at, what: What::Released(self.id) });
        let handle = match self.grip {
            Grip::Guard(guard) => guard.detach(ttl).await,
            Grip::Permit(permit) => permit.detach(ttl).await,
        };
        let Some(handle) = tolerate(world, self.id, self.is_fixed, "detach", handle) else {
            return;
        };
        let until = at + world.true_span(ttl.mul_f64(0.99) - Duration::from_millis(2));
        if world.shelf().is_durable {
            let request = Request { waits: false, ..plan.request() };
            let granted = What::Granted { hold: next, until, slot, reenters: None };
            world.record(Event { at, what: What::Asked(next, request) });
            world.record(Event { at, what: granted });
        }
        let fate = Fate { is_settled: plan.abandons, ..Fate::default() }.into();
        let (kind, names) = (plan.kind, plan.names.clone());
        world.shelf().put(Parcel { handle, kind, names, hold: next, until, fate });
    }

    async fn stay(&mut self, span: Duration, ttl: Duration) {
        let end = Instant::now() + span;
        while self.observe() && Instant::now() < end {
            let next_look = end.min(Instant::now() + ttl / 8);
            let told = timeout_at(next_look, self.grip.guard().lost()).await;
            if told.is_ok() && self.observe() {
                self.complain("is told of its loss but has validity left");
                break;
            }
        }
        sleep_until(end).await;
    }

    async fn extend(&mut self, ttl: Duration) {
        let was_valid = self.observe();
        let extended = self.grip.guard().extend(ttl).await;
        if self.tolerate("extend", extended).is_some() && !was_valid {
            self.complain("was extended after its loss");
        }
    }

    async fn read_counter(&mut self, plan: &Plan) -> Option<Reading> {
        let token = self.fence().await?;
        // Permits and read locks are held side by side, so they guard no counter.
        if matches!(plan.kind, Kind::Permit | Kind::Read | Kind::ReadAll) {
            return None;
        }
        let value = self.world.fenced_get(&plan.names[0], token).await;
        let value = value.map_err(|error| self.turned_away(error)).ok()?;
        Some(Reading { token, value })
    }

    async fn write_counter(&mut self, resource: &str, Reading { token, value }: Reading) {
        let value = value + 1;
        let wrote = What::Wrote { hold: self.id, resource: resource.into(), value };
        match self.world.fenced_set(resource, value, token).await {
            Ok(()) => note(self.world, wrote),
            Err(error) => self.turned_away(error),
        }
    }

    fn turned_away(&self, error: StoreError) {
        if error == StoreError::Stale {
            note(self.world, What::Stale(self.id));
        }
    }

    fn tolerate<T>(&mut self, call: &str, result: Result<T, Error>) -> Option<T> {
        self.observe();
        tolerate(self.world, self.id, self.is_fixed, call, result)
    }

    pub fn complain(&self, what: &str) {
        note(self.world, What::Unexpected(format!("{} {what}", self.id)));
    }
}

/// Faults excuse a loss and an outage, and no other error.
fn tolerate<T>(
    world: &impl World,
    id: HoldId,
    is_fixed: bool,
    call: &str,
    result: Result<T, Error>,
) -> Option<T> {
    match result {
        Ok(value) => return Some(value),
        Err(Error::Lost { reason: Loss::HeldTooLong, .. }) => {}
        Err(Error::Lost { reason: Loss::Expired, .. }) if is_fixed => {}
        Err(error @ Error::Lost { .. }) => note(world, What::Deprived(id, error.to_string())),
        Err(error @ Error::NoQuorum { .. }) => {
            note(world, What::Failed(id, format!("{call}: {error}")))
        }
        Err(error) => note(world, What::Unexpected(format!("{id} {call}: {error}"))),
    }
    None
}
