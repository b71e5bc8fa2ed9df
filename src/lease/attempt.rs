//! One try at getting keys: a round for each, and the clean-up if any of them fails.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use smallvec::SmallVec;

use super::commands::Step;
use super::held::{Leases, Part};
use super::request::Request;
use super::state::Turn;
use super::ticket::Ticket;
use crate::error::{Error, Result};
use crate::keys::{Key, Mode};
use crate::membership::{Nodes, View};
use crate::quorum::Verdict;
use crate::round::{Outcome, Round, Token};
use crate::time::Moment;

/// How an attempt asks.
#[derive(Clone, Copy)]
pub(crate) enum Approach<'a> {
    /// `SET NX PX`, if the mode allows. It is the fastest, but a refusal does not say who holds.
    Plain,
    /// Through the script. `tickets` is empty, or has a place for each key.
    InTurn { tickets: &'a [Option<Arc<Ticket>>] },
}

/// Tokens that have been sent to the nodes. Unless they become a lease, dropping this releases them.
pub(crate) struct Attempt<'a> {
    pub(super) nodes: &'a Nodes,
    pub(super) parts: SmallVec<[Part; 1]>,
    pub valid_until: Moment,
    /// It has the epoch in which the first round began.
    pub(super) turn: Turn,
}

impl<'a> Attempt<'a> {
    /// One that has no validity yet.
    pub(super) fn pending(nodes: &'a Nodes, parts: SmallVec<[Part; 1]>) -> Self {
        Self { nodes, parts, valid_until: Moment::ORIGIN, turn: Turn::default() }
    }

    /// The slot of a semaphore that it has, if any.
    pub fn slot(&self) -> Option<usize> {
        self.nodes.names.slot_of(&self.parts.first()?.token.key)
    }

    /// Whether it came through the nodes' queue.
    pub fn has_waited(&self) -> bool {
        self.parts.iter().any(|part| part.ticket.is_some())
    }

    /// Adds the keys of a later successful attempt, with which the turn begins. They come first, and so
    /// are released first.
    pub fn prepend(&mut self, mut other: Self) {
        self.parts.insert_many(0, std::mem::take(&mut other.parts));
        self.valid_until = self.valid_until.min(other.valid_until);
        self.turn.ends = other.turn.ends;
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        for Part { token, .. } in self.parts.drain(..) {
            token.end();
            self.nodes.send(&self.nodes.view(), Step::Release.of(&token), self.nodes.all());
        }
    }
}

/// Why an attempt failed.
pub(crate) enum Setback {
    /// For the position of each key that others stood in the way of, the round's outcome.
    Blocked(Vec<(usize, Outcome)>),
    /// The nodes were away, or too slow.
    Outage(Error),
}

impl Setback {
    /// Awaits a round for each key, given with its position. `None` if all of them were won.
    pub async fn of(
        nodes: &Nodes,
        view: &View,
        rounds: impl IntoIterator<Item = (usize, Round)>,
    ) -> Option<Self> {
        let mut blocked = Vec::new();
        for (position, round) in rounds {
            let outcome = round.outcome().await;
            match outcome.verdict {
                Verdict::Won => {}
                Verdict::Refused | Verdict::Split => blocked.push((position, outcome)),
                Verdict::NoQuorum => {
                    return Some(Self::Outage(nodes.no_quorum(view, &outcome.votes.problems)));
                }
            }
        }
        (!blocked.is_empty()).then_some(Self::Blocked(blocked))
    }
}

/// Asks the voters of `view` for every key, each under a new token. The attempt comes back on a
/// setback too, so that the caller decides what the nodes are sent before the clean-up.
///
/// # Errors
/// [`Error::Overloaded`] if the client cannot renew another lease.
pub(crate) async fn attempt<'a>(
    leases: &'a Leases,
    view: &View,
    request: &Request,
    approach: Approach<'_>,
) -> Result<(Attempt<'a>, Option<Setback>)> {
    let (nodes, terms) = (&leases.nodes, &request.terms);
    // The key of a job that crashes early must last until `hold_at_least` too.
    let ttl = terms.ttl.max(terms.at_least);
    let mut attempt = Attempt::pending(nodes, SmallVec::new());
    let (mut rounds, mut sent, mut arrival) = (SmallVec::<[_; 1]>::new(), Moment::ORIGIN, None);
    for (position, key) in request.keys.iter().enumerate() {
        let pass = leases.acquiring.enter(key).await;
        if position == 0 {
            if leases.overloaded.load(Ordering::Relaxed) {
                return Err(Error::Overloaded);
            }
            sent = nodes.now();
            attempt.turn.epoch = nodes.cover(view, sent + terms.ttl);
        }
        let token = view.new_token(key.clone(), leases.draw_token(view, request, sent));
        let ticket = match approach {
            Approach::Plain => None,
            Approach::InTurn { tickets } => tickets.get(position).cloned().flatten(),
        };
        let step = if matches!((approach, request.mode), (Approach::Plain, Mode::Exclusive)) {
            Step::Set { ttl }
        } else {
            let arrival = *arrival.get_or_insert_with(|| nodes.node_time(view, request.arrival));
            Step::Acquire { ttl, arrival, ticket: ticket.clone() }
        };
        rounds.push((position, nodes.round(view, step.of(&token), pass)));
        attempt.parts.push(Part { token, ticket });
    }
    if let Some(setback) = Setback::of(nodes, view, rounds).await {
        return Ok((attempt, Some(setback)));
    }
    attempt.parts.iter().for_each(|part| part.token.grant());
    attempt.valid_until = nodes.settings.drift.valid_until(sent, terms.ttl);
    let now = nodes.now();
    attempt.turn = Turn::begin(now, terms.ttl, attempt.turn.epoch);
    let too_slow = (now >= attempt.valid_until).then(|| {
        let resource = nodes.names.resource(&request.keys[0]);
        Setback::Outage(Error::TooSlow { resource, ttl: terms.ttl, elapsed: now.since(sent) })
    });
    Ok((attempt, too_slow))
}

/// For an operator, who acts on entries that are no lease of this client.
impl Leases {
    /// Puts the entry `text` on `key` for `ttl`, beside any that it fits with.
    pub async fn put_entry(&self, view: &View, key: Key, text: Box<str>, ttl: Duration) -> Round {
        let pass = self.acquiring.enter(&key).await;
        let step = Step::Acquire { ttl, arrival: 0, ticket: None };
        self.nodes.round(view, step.of(&Token::new(key, text, None)), pass)
    }

    /// Removes the entry `text` from `key`, as its holder's release would.
    pub async fn remove_entry(&self, view: &View, key: Key, text: Box<str>) -> Round {
        let pass = self.acquiring.enter(&key).await;
        let token = Token::new(key, text, None);
        token.end();
        self.nodes.round(view, Step::Release.of(&token), pass)
    }
}
