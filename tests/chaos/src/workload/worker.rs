//! One task of a client: it asks for one lock after another.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use redlock::{Acquire, Error, Loss, Redlock};
use tokio::time::{Instant, sleep, timeout};

use super::holding::{Grip, Holding};
use super::plan::{Fence, Kind, Plan};
use super::shelf::Parcel;
use super::{Mix, PERMITS, World, note};
use crate::history::{HoldId, Refusal, What};

/// One task of one client.
pub struct Worker<'a, W> {
    world: &'a W,
    redlock: &'a Redlock,
    last: HoldId,
    suffix: String,
}

impl<'a, W: World> Worker<'a, W> {
    /// Task number `worker` of `client`. No two tasks of a run may have the same pair of numbers.
    pub fn new(world: &'a W, redlock: &'a Redlock, client: usize, worker: usize) -> Self {
        let last = HoldId { client, worker, serial: 0 };
        Self { world, redlock, last, suffix: String::new() }
    }

    /// Makes it use the resources and the semaphore of `team`, which no other team touches.
    pub fn in_team(self, team: usize) -> Self {
        let suffix = super::in_team("", team);
        Self { suffix, ..self }
    }

    /// Works until the world says to stop. `seed` is the run's: each task draws its own choices.
    pub async fn run(mut self, mix: &Mix, seed: u64) {
        let mut key = [0; 32];
        let parts = [seed, self.last.client as u64, self.last.worker as u64];
        key[..24].copy_from_slice(parts.map(u64::to_le_bytes).as_flattened());
        let mut rng = StdRng::from_seed(key);
        while !self.world.stopping() {
            let mut plan = Plan::draw(&mut rng, mix, &self.suffix);
            // Otherwise every task soon queues behind one stalled holder, and the rounds stop.
            if self.last.worker % 3 == 2 && plan.waits {
                plan.wait_at_most = Some(mix.hold * 2);
            }
            let holding = match self.world.shelf().find(&self.suffix, plan.resumes_any) {
                Some(parcel) => {
                    (plan.kind, plan.names, plan.waits) =
                        (parcel.kind, parcel.names.clone(), false);
                    self.resume(&plan, &parcel).await
                }
                None => self.acquire(&plan).await,
            };
            if let Some(mut holding) = holding {
                holding.work(&plan).await;
                match plan.detach {
                    Some(ttl) => holding.detach(&plan, ttl, self.next_id()).await,
                    None => holding.end(plan.drops).await,
                }
            }
            sleep(plan.think).await;
        }
    }

    fn next_id(&mut self) -> HoldId {
        self.last.serial += 1;
        self.last
    }

    /// Resumes a handle, which other tasks may be trying too or may have used.
    async fn resume(&mut self, plan: &Plan, parcel: &Parcel) -> Option<Holding<'a, W>> {
        let (world, redlock, handle) = (self.world, self.redlock, &parcel.handle);
        let is_durable = world.shelf().is_durable;
        parcel.fate.lock().callers += 1;
        if is_durable {
            note(world, What::Released(parcel.hold));
        }
        let on_loss = |id, reason| {
            parcel.fate.lock().is_settled = true;
            if is_durable && parcel.is_lost_early(reason, world.now()) {
                note(world, What::Unexpected(format!("{id} finds a sound handle lost: {reason}")));
            }
            true
        };
        let grip = if plan.kind == Kind::Permit {
            let call = redlock.semaphore(&plan.names[0], PERMITS).resume(handle, plan.ttl);
            Grip::Permit(self.ask_or_lose(plan, call, on_loss).await.ok()?)
        } else {
            let call = redlock.resume(handle, plan.ttl);
            Grip::Guard(self.ask_or_lose(plan, call, on_loss).await.ok()?)
        };
        let (holding, mut fate) = (self.begin(plan, grip, None), parcel.fate.lock());
        fate.is_settled = true;
        if let Some(earlier) = fate.resumed_by.replace(holding.id).filter(|_| is_durable) {
            holding.complain(&format!("resumed the same handle as {earlier}"));
        }
        Some(holding)
    }

    async fn acquire(&mut self, plan: &Plan) -> Option<Holding<'a, W>> {
        let (redlock, name, ttl) = (self.redlock, &plan.names[0], plan.ttl);
        let call = match (plan.kind, plan.waits) {
            (Kind::Lock, true) => redlock.lock(name, ttl),
            (Kind::Lock, false) => redlock.try_lock(name, ttl),
            (Kind::Read, true) => redlock.read(name, ttl),
            (Kind::Read, false) => redlock.try_read(name, ttl),
            (Kind::All, true) => redlock.lock_all(&plan.names, ttl),
            (Kind::All, false) => redlock.try_lock_all(&plan.names, ttl),
            (Kind::ReadAll, true) => redlock.read_all(&plan.names, ttl),
            (Kind::ReadAll, false) => {
                redlock.read_all(&plan.names, ttl).wait_at_most(Duration::ZERO)
            }
            (Kind::Reentrant, _) => return self.acquire_twice(plan).await,
            (Kind::Permit, _) => return self.acquire_permit(plan).await,
        };
        let guard = self.ask(plan, call).await.ok()?;
        Some(self.begin(plan, Grip::Guard(guard), None))
    }

    async fn acquire_permit(&mut self, plan: &Plan) -> Option<Holding<'a, W>> {
        let pool = self.redlock.semaphore(&plan.names[0], PERMITS);
        let call = match plan.waits {
            true => pool.acquire(plan.ttl),
            false => pool.try_acquire(plan.ttl),
        };
        let permit = self.ask(plan, call).await.ok()?;
        Some(self.begin(plan, Grip::Permit(permit), None))
    }

    /// Takes a lock, re-enters it, lets go of one guard and returns the other.
    async fn acquire_twice(&mut self, plan: &Plan) -> Option<Holding<'a, W>> {
        let owner = self.redlock.owner();
        let enter = || match plan.waits {
            true => owner.lock(&plan.names[0], plan.ttl),
            false => owner.try_lock(&plan.names[0], plan.ttl),
        };
        let guard = self.ask(plan, enter()).await.ok()?;
        let mut outer = self.begin(plan, Grip::Guard(guard), None);
        let again = self.ask(plan, enter()).await;
        // Once the outer guard is lost, there is no telling which lease the inner one has.
        if !outer.observe() {
            if again.is_ok() {
                note(self.world, What::Refused(self.last, Refusal::Cancelled));
            }
            return Some(outer);
        }
        let mut inner = match again {
            Ok(guard) => self.begin(plan, Grip::Guard(guard), Some(outer.id)),
            Err(refusal) => {
                if refusal == Refusal::Held {
                    outer.complain("was refused its own lock");
                }
                return Some(outer);
            }
        };
        if plan.fence == Fence::Early {
            outer.fence().await;
            inner.fence().await;
        }
        if plan.outer_first {
            std::mem::swap(&mut outer, &mut inner);
        }
        inner.end(plan.drops).await;
        Some(outer)
    }

    async fn ask<T: Send + 'static>(
        &mut self,
        plan: &Plan,
        call: Acquire<T>,
    ) -> Result<T, Refusal> {
        self.ask_or_lose(plan, call, |_, _| false).await
    }

    /// Makes a call, which may fail with `Lost` if `may_lose` says so.
    async fn ask_or_lose<T: Send + 'static>(
        &mut self,
        plan: &Plan,
        call: Acquire<T>,
        may_lose: impl Fn(HoldId, Loss) -> bool,
    ) -> Result<T, Refusal> {
        let id = self.next_id();
        note(self.world, What::Asked(id, plan.request()));
        // The client's clock may run a little fast.
        let deadline = plan.wait_at_most.map(|limit| Instant::now() + limit.mul_f64(0.99));
        let call = plan.modify(call);
        let answer = match plan.cancel_after {
            Some(patience) => timeout(patience, call).await.ok(),
            None => Some(call.await),
        };
        let refusal = match answer {
            Some(Ok(guard)) => return Ok(guard),
            None => Refusal::Cancelled,
            Some(Err(Error::Held { .. })) => Refusal::Held,
            Some(Err(Error::Lost { reason, .. })) if may_lose(id, reason) => Refusal::Held,
            Some(Err(error @ (Error::NoQuorum { .. } | Error::TooSlow { .. }))) => {
                note(self.world, What::Failed(id, error.to_string()));
                match deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    true => Refusal::OutOfTime,
                    false => Refusal::Unavailable,
                }
            }
            Some(Err(error)) => {
                note(self.world, What::Unexpected(format!("{id} asks: {error}")));
                Refusal::Unavailable
            }
        };
        note(self.world, What::Refused(id, refusal));
        Err(refusal)
    }

    fn begin(&self, plan: &Plan, grip: Grip, reenters: Option<HoldId>) -> Holding<'a, W> {
        Holding::begin(self.world, self.last, plan, grip, reenters)
    }
}
