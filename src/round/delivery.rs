//! What each node has of one token, and is still owed. It is a pure state machine.
//!
//! A token reaches a node in two ways: this client sends it, or some client's repair copies it.
//! A repair first changes the node's mark. So a node that was never sent the token, and still has
//! the stamp under which the token was drawn, does not have it. We call that node *undisturbed*.
//!
//! The machine keeps two rules:
//! 1. Once a token has ended, no node is sent a command that could put it there.
//! 2. A node that may have an ended token is sent its removal until it confirms.
//!
//! Everything else is economy: a node that lags through a whole hold is sent nothing at all.

use crate::quorum::NodeSet;

/// What a command does to its token on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Puts,
    /// It works only where the token already is.
    Keeps,
    Removes,
}

/// What to do with a command that has reached the front of a node's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dispatch {
    Send,
    Skip,
    /// Only read the mark, which shows whether the node is still undisturbed.
    Spare,
}

/// What became of a command on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Yes,
    No,
    /// The node answered with an error, or under another stamp.
    Failed,
    /// No answer came. The command may have run, or may still be on its way.
    Unanswered,
    /// It was spared, and the mark has been read.
    Spared {
        undisturbed: bool,
    },
}

/// How many more times a node must confirm a removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Debt {
    Once,
    /// A repair's copy, or a `SET` on an old connection, may land just after the first.
    Twice,
}

impl Debt {
    /// What a node that owed this owes once the removal has met with `fate`.
    pub fn after(self, fate: Fate) -> Option<Self> {
        match fate {
            Fate::Unanswered => Some(Self::Twice),
            Fate::Failed | Fate::Spared { undisturbed: false } => Some(Self::Once),
            _ => (self == Self::Twice).then_some(Self::Once),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Delivery {
    /// Whether it became a lease. A repair need not copy any other token, and a copy that it makes
    /// all the same only expires late, so the removal of those is not worth reading a mark for.
    granted: bool,
    ended: bool,
    /// The nodes that were sent the token and did not refuse it, or that said they have it.
    sent: NodeSet,
    /// The nodes whose last answer was that they have it.
    holding: NodeSet,
    /// The nodes that have ever said that it is gone.
    denying: NodeSet,
}

impl Delivery {
    pub fn grant(&mut self) {
        debug_assert!(!self.ended, "a token was granted after its end");
        self.granted = true;
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    pub fn sent(&self) -> NodeSet {
        self.sent
    }

    pub fn holding(&self) -> NodeSet {
        self.holding
    }

    pub fn denying(&self) -> NodeSet {
        self.denying - self.holding
    }

    pub fn dispatch(&mut self, node: usize, effect: Effect, undisturbed: bool) -> Dispatch {
        match effect {
            Effect::Puts | Effect::Keeps if self.ended => Dispatch::Skip,
            Effect::Puts => {
                self.sent = self.sent | NodeSet::only(node);
                Dispatch::Send
            }
            Effect::Keeps => Dispatch::Send,
            Effect::Removes => {
                debug_assert!(self.ended, "a token is removed before its end");
                match (self.sent.contains(node) || !undisturbed, self.granted) {
                    (true, _) => Dispatch::Send,
                    (false, true) => Dispatch::Spare,
                    (false, false) => Dispatch::Skip,
                }
            }
        }
    }

    /// Records what became of a command that puts or keeps the token.
    pub fn settle(&mut self, node: usize, effect: Effect, fate: Fate) {
        debug_assert_ne!(effect, Effect::Removes);
        let only = NodeSet::only(node);
        match (effect, fate) {
            (_, Fate::Yes) => (self.sent, self.holding) = (self.sent | only, self.holding | only),
            // Until the grant each node is asked once, so nothing else can have put it there.
            (Effect::Puts, Fate::No) if !self.granted => self.sent = self.sent - only,
            (Effect::Keeps, Fate::No) => {
                (self.holding, self.denying) = (self.holding - only, self.denying | only);
            }
            (_, Fate::No) => self.holding = self.holding - only,
            _ => {}
        }
        debug_assert!((self.holding - self.sent).is_empty(), "{self:?}");
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::Dispatch::*;
    use super::Effect::*;
    use super::*;

    #[test]
    fn a_removal_is_sent_only_where_the_token_may_be() {
        // Whether it was sent, the answer, whether it was granted, whether the node is undisturbed.
        for (answer, granted, undisturbed, expected) in [
            (None, false, true, Skip),
            (None, true, true, Spare),
            (None, true, false, Send),
            (None, false, false, Send),
            (Some(Fate::Yes), false, true, Send),
            (Some(Fate::No), false, true, Skip),
            (Some(Fate::No), true, true, Spare),
            (Some(Fate::Failed), false, true, Send),
            (Some(Fate::Unanswered), false, true, Send),
        ] {
            let mut delivery = Delivery::default();
            if let Some(fate) = answer {
                assert_eq!(delivery.dispatch(0, Puts, true), Send);
                delivery.settle(0, Puts, fate);
            }
            if granted {
                delivery.grant();
            }
            delivery.end();
            assert_eq!(delivery.dispatch(0, Puts, undisturbed), Skip);
            assert_eq!(delivery.dispatch(0, Keeps, undisturbed), Skip);
            assert_eq!(delivery.dispatch(0, Removes, undisturbed), expected, "{delivery:?}");
        }
    }

    #[test]
    fn a_removal_is_owed_until_it_is_confirmed() {
        for (fate, before, after) in [
            (Fate::Yes, Debt::Once, None),
            (Fate::No, Debt::Once, None),
            (Fate::Yes, Debt::Twice, Some(Debt::Once)),
            (Fate::Failed, Debt::Once, Some(Debt::Once)),
            (Fate::Unanswered, Debt::Once, Some(Debt::Twice)),
            (Fate::Spared { undisturbed: true }, Debt::Once, None),
            (Fate::Spared { undisturbed: false }, Debt::Once, Some(Debt::Once)),
        ] {
            assert_eq!(before.after(fate), after, "{fate:?}");
        }
    }

    /// One node, its queue and its connection, with faults at random.
    #[derive(Default)]
    struct Model {
        delivery: Delivery,
        has_token: bool,
        /// Whether a repair has changed the mark, and whether the client has seen that.
        disturbed: bool,
        seen: bool,
        queued: Vec<(Effect, Debt)>,
        replies: VecDeque<(Effect, Debt, Fate)>,
    }

    impl Model {
        fn send_any(&mut self, rng: &mut StdRng) {
            let (effect, debt) = self.queued.swap_remove(rng.random_range(0..self.queued.len()));
            let dispatch = self.delivery.dispatch(0, effect, !self.seen);
            assert!(!(self.delivery.ended && effect == Puts && dispatch == Send));
            let (runs, answered) = (rng.random_bool(0.8), rng.random_bool(0.8));
            let fate = match (dispatch, effect) {
                (Skip, _) => return,
                _ if !runs => Fate::Failed,
                (Spare, _) => Fate::Spared { undisturbed: !self.disturbed },
                (Send, Removes) if std::mem::take(&mut self.has_token) => Fate::Yes,
                (Send, Puts) if !self.has_token && rng.random() => {
                    self.has_token = true;
                    Fate::Yes
                }
                (Send, Keeps) if self.has_token => Fate::Yes,
                (Send, _) => Fate::No,
            };
            self.replies.push_back((effect, debt, if answered { fate } else { Fate::Unanswered }));
        }

        fn receive(&mut self) {
            let Some((effect, debt, fate)) = self.replies.pop_front() else { return };
            self.seen |= fate == Fate::Spared { undisturbed: false };
            match effect {
                Removes => self.queued.extend(debt.after(fate).map(|debt| (Removes, debt))),
                _ => self.delivery.settle(0, effect, fate),
            }
        }

        fn step(&mut self, rng: &mut StdRng) {
            if rng.random() && !self.queued.is_empty() {
                self.send_any(rng)
            } else {
                self.receive()
            }
        }
    }

    #[test]
    fn no_node_keeps_a_token_whatever_is_lost_reordered_or_copied() {
        let mut rng = StdRng::seed_from_u64(3);
        for seed in 0..20_000 {
            let mut model = Model { queued: vec![(Puts, Debt::Once)], ..Model::default() };
            (0..rng.random_range(0..4)).for_each(|_| model.step(&mut rng));
            if rng.random() {
                model.delivery.grant();
                for _ in 0..rng.random_range(0..8) {
                    match rng.random_range(0..8) {
                        0 => model.queued.push((Puts, Debt::Once)),
                        1 => model.queued.push((Keeps, Debt::Once)),
                        2 => (model.disturbed, model.has_token) = (true, true),
                        3 => model.seen = model.disturbed,
                        _ => model.step(&mut rng),
                    }
                }
            }
            model.delivery.end();
            model.queued.push((Removes, Debt::Once));
            while !model.queued.is_empty() || !model.replies.is_empty() {
                model.step(&mut rng);
            }
            assert!(!model.has_token, "run {seed}: {:?}", model.delivery);
        }
    }
}
