//! A ballot on its way to one node.

use std::sync::Arc;

use redis::Value;

use super::ballot::Ballot;
use super::command::{Check, Vote};
use super::delivery::{Debt, Dispatch, Effect, Fate};
use crate::error::Problem;
use crate::transport::unexpected;

pub(super) struct Op {
    pub ballot: Arc<Ballot>,
    /// If it removes a token, how many times the node must confirm that.
    pub debt: Debt,
    /// Whether it must be queued even for a node that lags.
    pub essential: bool,
}

impl Op {
    /// Whether it removes a token that was sent to `node`.
    pub fn undoes(&self, node: usize) -> bool {
        matches!(self.ballot.command.token(),
            Some((token, Effect::Removes)) if token.delivery.lock().sent().contains(node))
    }

    /// What to do with it now, on a node that has `stamp`. If it is skipped, it has failed.
    #[inline]
    pub fn dispatch(&self, node: usize, stamp: u64) -> Dispatch {
        let Some((token, effect)) = self.ballot.command.token() else { return Dispatch::Send };
        let undisturbed = token.is_undisturbed(node, stamp);
        let dispatch = token.delivery.lock().dispatch(node, effect, undisturbed);
        if dispatch == Dispatch::Skip {
            self.ballot.cast(node, Err(Problem::Changed));
        }
        dispatch
    }

    /// Casts `reply`, after which the node had `stamp`. Like the two methods that follow, it gives
    /// the operation back if the node is still owed it.
    #[inline]
    pub fn answer(self, node: usize, reply: Value, stamp: u64) -> Option<Self> {
        let Ballot { kind, voters, command, .. } = &*self.ballot;
        let counts = kind.check != Check::Unchanged || voters.count(node, stamp);
        let (fate, vote) = match command.read(reply, node) {
            Err(reply) => (Fate::Failed, Err(unexpected(&reply))),
            Ok(_) if !counts => (Fate::Failed, Err(Problem::Changed)),
            Ok(vote @ Vote::No(_)) => (Fate::No, Ok(vote)),
            Ok(vote) => (Fate::Yes, Ok(vote)),
        };
        self.settle(node, fate, vote)
    }

    /// Votes for a node that was spared a removal, and then had `stamp`.
    pub fn spare(self, node: usize, stamp: u64) -> Option<Self> {
        let token = self.ballot.command.token();
        let undisturbed = token.is_some_and(|(token, _)| token.is_undisturbed(node, stamp));
        self.settle(node, Fate::Spared { undisturbed }, Ok(Vote::No(None)))
    }

    /// Says that no answer will come.
    pub fn fail(self, node: usize, problem: &Problem) -> Option<Self> {
        self.settle(node, Fate::Unanswered, Err(problem.clone()))
    }

    #[inline]
    fn settle(self, node: usize, fate: Fate, vote: Result<Vote, Problem>) -> Option<Self> {
        let mut debt = None;
        match self.ballot.command.token() {
            Some((_, Effect::Removes)) => debt = self.debt.after(fate),
            Some((token, effect)) => token.delivery.lock().settle(node, effect, fate),
            None => {}
        }
        self.ballot.cast(node, vote);
        Some(Self { debt: debt?, ..self })
    }
}
