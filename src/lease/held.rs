//! A lease, and what all of a client's leases share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::{Notify, OnceCell};

use super::commands::{Leave, Step};
use super::id::NodeClock;
use super::request::Terms;
use super::schedule::Schedule;
use super::state::{Phase, State, Turn};
use super::takers::Takers;
use super::ticket::{Ticket, Tickets};
use crate::error::{Error, Loss, Result};
use crate::membership::{Nodes, View};
use crate::quorum::Verdict;
use crate::round::{Blocker, Lane, Outcome, Round, Token};
use crate::time::Moment;

pub(super) type Rounds = SmallVec<[Round; 1]>;

/// A client's nodes, and the leases that it holds or waits for on them.
pub(crate) struct Leases {
    pub nodes: Nodes,
    pub tickets: Tickets,
    /// Each kind of round has its own lane, so that no amount of one can starve another.
    pub acquiring: Lane,
    pub(super) renewing: Lane,
    pub(super) fencing: Lane,
    /// Every held lease. A lease is locked before the schedule.
    pub(super) schedule: Schedule<Arc<Lease>>,
    /// Set while renewals are running late. It orders nothing else.
    pub(super) overloaded: AtomicBool,
    pub(super) clock: NodeClock,
    pub(super) takers: Takers,
}

impl Leases {
    pub(super) fn new(nodes: Nodes) -> Self {
        let (tickets, acquiring, renewing, fencing, overloaded, clock, takers) = Default::default();
        let schedule = Schedule::new();
        Self { nodes, tickets, acquiring, renewing, fencing, schedule, overloaded, clock, takers }
    }

    /// Takes `ticket` out of the queue on every node.
    pub fn leave_queue(&self, view: &View, ticket: Arc<Ticket>) {
        self.tickets.forget(&ticket);
        self.nodes.send(view, Leave(ticket.token.clone()), self.nodes.all());
    }

    /// Puts a lease where it now belongs in the schedule.
    pub(super) fn plan(&self, lease: &Arc<Lease>, state: &mut State) {
        if state.phase == Phase::Held {
            let due = state.due();
            self.schedule.put(&mut state.slot, due, lease);
        }
    }
}

/// One key of a lease.
#[derive(Clone)]
pub(super) struct Part {
    pub token: Arc<Token>,
    /// The ticket that it waited with, which nodes that did not grant it may still have.
    pub ticket: Option<Arc<Ticket>>,
}

impl Part {
    /// Tells every node to remove the token, now or at `linger_until`.
    pub fn let_go(&self, nodes: &Nodes, view: &View, linger_until: Option<Moment>) -> Round {
        self.token.end();
        self.leave_queue(nodes, view);
        let step = linger_until.map_or(Step::Release, |until| Step::Linger { until });
        nodes.send(view, step.of(&self.token), nodes.all())
    }

    /// Takes the ticket off the nodes that did not exchange it for the token.
    pub fn leave_queue(&self, nodes: &Nodes, view: &View) {
        if let Some(ticket) = &self.ticket {
            // A node can have the token without that, if it was filled in or copied there.
            let exchanged = ticket.exchanged() & self.token.holding();
            nodes.send(view, Leave(ticket.token.clone()), nodes.all() - exchanged);
        }
    }
}

/// The right to some keys for a time. Its keys are renewed together and lost together.
pub(crate) struct Lease {
    pub(super) parts: SmallVec<[Part; 1]>,
    pub(super) state: Mutex<State>,
    pub(super) fence: OnceCell<u64>,
    pub(super) turn: Turn,
    /// Notified when it is lost, and when a task that waits for it can stop waiting.
    pub(super) changed: Notify,
}

impl Lease {
    pub(super) fn new(
        leases: &Leases,
        parts: SmallVec<[Part; 1]>,
        (valid_until, turn): (Moment, Turn),
        terms: &Terms,
    ) -> Arc<Self> {
        debug_assert!(!parts.is_empty(), "a lease has a key");
        let state = Mutex::new(State::new(leases.nodes.now(), valid_until, terms));
        let (fence, changed) = Default::default();
        let lease = Arc::new(Self { parts, state, fence, turn, changed });
        leases.plan(&lease, &mut lease.state.lock());
        lease
    }

    /// The state, brought up to the present moment, and that moment. The clock is read under the
    /// lock, so once anyone has seen the lease over, no renewal can be recorded.
    pub(super) fn look(&self, leases: &Leases) -> (MutexGuard<'_, State>, Moment) {
        let mut state = self.state.lock();
        let now = leases.nodes.now();
        if now >= state.end() {
            let reason = state.reason_at_end();
            self.lose(leases, &mut state, reason);
        }
        (state, now)
    }

    /// Like [`Self::look`], for a lease that must still be held.
    pub(super) fn held(&self, leases: &Leases) -> Result<(MutexGuard<'_, State>, Moment)> {
        let (state, now) = self.look(leases);
        match state.phase {
            Phase::Held => Ok((state, now)),
            Phase::Lost(reason) => Err(self.error(leases, reason)),
            Phase::Released => Err(self.error(leases, Loss::Gone)),
        }
    }

    pub(super) fn lose(&self, leases: &Leases, state: &mut State, reason: Loss) {
        if state.phase != Phase::Held {
            return;
        }
        state.phase = Phase::Lost(reason);
        self.changed.notify_waiters();
        leases.schedule.remove(&mut state.slot);
        if reason == Loss::HeldTooLong || state.guards == 0 {
            self.let_go(&leases.nodes, &leases.nodes.view(), None);
        }
        if state.guards == 0 {
            // It was parked, so nobody has lost anything.
            state.phase = Phase::Released;
            return;
        }
        // Running out is how a fixed lease is meant to end.
        if reason != Loss::Expired || state.renewers > 0 {
            tracing::warn!(resource = ?self.resource(leases), %reason, "lock is lost");
        }
        crate::telemetry::lost(reason);
    }

    /// Loses the lease if a round on its token met a tombstone, or a refusal that `is_final`.
    pub(super) fn heed(&self, leases: &Leases, outcome: &Outcome, is_final: bool) -> Result<()> {
        let reason = if outcome.votes.blockers.contains(&Blocker::Broken) {
            Loss::Broken
        } else if outcome.verdict == Verdict::Refused && is_final {
            Loss::Gone
        } else {
            return Ok(());
        };
        self.lose(leases, &mut self.look(leases).0, reason);
        Err(self.error(leases, reason))
    }

    /// Tells every node to remove the tokens, now or at `linger_until`.
    pub(super) fn let_go(
        &self,
        nodes: &Nodes,
        view: &View,
        linger_until: Option<Moment>,
    ) -> Rounds {
        let mut rounds = Rounds::new();
        for part in &self.parts {
            rounds.push(part.let_go(nodes, view, linger_until));
        }
        rounds
    }

    /// The names of its resources, in order.
    pub(super) fn resources(&self, leases: &Leases) -> impl Iterator<Item = String> {
        let names = &leases.nodes.names;
        let keys = self.parts.iter().map(|part| &part.token.key);
        keys.filter(|key| !key.starts_with(&names.own)).map(|key| names.resource(key))
    }

    pub(super) fn resource(&self, leases: &Leases) -> String {
        self.resources(leases).next().unwrap_or_default()
    }

    pub(super) fn error(&self, leases: &Leases, reason: Loss) -> Error {
        Error::Lost { resource: self.resource(leases), reason }
    }
}
