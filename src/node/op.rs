//! What can be queued for a node, in what order it is sent, and when it need not be.

use std::sync::Arc;

use redis::Value;
use tokio::sync::oneshot;

use super::ballot::{Ballot, Request, Vote};
use super::script::Script;
use crate::error::Problem;
use crate::token::Key;

/// A request to one node alone.
pub(super) struct Call {
    /// With no script, the call only reads the mark, after everything queued before it.
    pub script: Option<Script>,
    pub keys: Vec<Key>,
    pub args: Vec<Vec<u8>>,
    /// The stamp that the node must have when it answers.
    pub stamp: Option<u64>,
    pub reply: oneshot::Sender<Result<Value, Problem>>,
}

/// Something queued for a node.
pub(super) enum Op {
    /// With `repeat`, a release is sent once more, in case a copy or a late `SET` lands after it.
    Vote {
        ballot: Arc<Ballot>,
        repeat: bool,
    },
    Call(Box<Call>),
    /// A release for a node that was never sent the token. Only a repair could have put it there,
    /// so it is not sent either, unless the mark turns out to have changed.
    Spared(Arc<Ballot>),
}

/// The kinds of operation, in the order in which a batch sends them.
///
/// Regrouping keeps what matters of the order on one key: a token is released before the next is
/// set, and a `Set` that its own release overtakes is not sent at all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Wait,
    Leave,
    Release,
    Linger,
    Set,
    Acquire,
    Fill,
    Renew,
    Fence,
    Call,
    Spared,
}

impl Kind {
    /// The script that neighbours of this kind share. Without one, each has its own command.
    pub fn script(self) -> Option<Script> {
        Some(match self {
            Self::Wait => Script::Wait,
            Self::Leave => Script::Leave,
            Self::Release => Script::Release,
            Self::Linger => Script::Linger,
            Self::Acquire => Script::Acquire,
            Self::Fill => Script::Fill,
            Self::Renew => Script::Renew,
            Self::Fence => Script::Fence,
            Self::Set | Self::Call | Self::Spared => return None,
        })
    }

    /// Whether the answer counts only together with the mark, read after it.
    pub fn needs_mark(self) -> bool {
        self >= Self::Set
    }
}

impl Op {
    pub fn request(&self) -> Option<&Request> {
        match self {
            Self::Vote { ballot, .. } => Some(&ballot.request),
            Self::Call(_) | Self::Spared(_) => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self.request() {
            Some(Request::Wait(_)) => Kind::Wait,
            Some(Request::Leave(_)) => Kind::Leave,
            Some(Request::Release { .. }) => Kind::Release,
            Some(Request::Linger { .. }) => Kind::Linger,
            Some(Request::Set { .. }) => Kind::Set,
            Some(Request::Acquire { .. }) => Kind::Acquire,
            Some(Request::Fill { .. }) => Kind::Fill,
            Some(Request::Renew { .. }) => Kind::Renew,
            Some(Request::Fence { .. }) => Kind::Fence,
            None if matches!(self, Self::Spared(_)) => Kind::Spared,
            None => Kind::Call,
        }
    }

    pub fn key(&self) -> &str {
        match self.request() {
            Some(Request::Wait(ticket) | Request::Leave(ticket)) => &ticket.key,
            Some(request) => request.kept().or(request.released()).map_or("", |claim| &claim.key),
            None => "",
        }
    }

    /// Whether this may be refused when a node lags. A clean-up never is.
    pub fn is_optional(&self) -> bool {
        !matches!(self.kind(), Kind::Leave | Kind::Release | Kind::Linger)
    }

    /// Whether this releases a token that was sent to `node`.
    pub fn undoes(&self, node: usize) -> bool {
        self.request().and_then(Request::released).is_some_and(|claim| claim.touched(node))
    }

    /// Votes a failure. Returns the ballot if it is a release, which the node is still owed.
    pub fn fail(self, node: usize, problem: &Problem) -> Option<Arc<Ballot>> {
        match self {
            Self::Vote { ballot, .. } | Self::Spared(ballot) => {
                ballot.cast(node, Vote::Failed(problem.clone()));
                ballot.request.released().is_some().then_some(ballot)
            }
            Self::Call(call) => {
                let _ = call.reply.send(Err(problem.clone()));
                None
            }
        }
    }

    /// What there is still a reason to send to `node`, which has `stamp`.
    pub fn needed(self, node: usize, stamp: u64) -> Option<Self> {
        let Self::Vote { ballot, .. } = &self else { return Some(self) };
        let needed = match &ballot.request {
            Request::Release { claim, .. } if claim.touched(node) => true,
            Request::Release { claim, granted: true } if claim.set_skipped(node, false) => {
                return Some(Self::Spared(ballot.clone()));
            }
            Request::Release { granted, .. } => *granted || !ballot.stamps.voters.contains(node),
            Request::Set { claim, .. } if claim.has_ended() => {
                claim.set_skipped(node, ballot.stamps.stamps[node] == stamp);
                false
            }
            request => !request.kept().is_some_and(|claim| claim.has_ended()),
        };
        if !needed {
            ballot.cast(node, Vote::Failed(Problem::Changed));
        }
        needed.then_some(self)
    }
}
