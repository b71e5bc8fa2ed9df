//! One attempt's token for one key.

use std::sync::Arc;

use parking_lot::Mutex;

use super::delivery::{Delivery, Effect, Fate};
use super::voters::Voters;
use crate::keys::Key;
use crate::quorum::NodeSet;

/// One attempt's token for one key, and where it has been put.
pub(crate) struct Token {
    pub key: Key,
    pub text: Box<str>,
    /// The voters when it was drawn. `None` if it is another client's, and so may be anywhere.
    drawn_under: Option<Arc<Voters>>,
    pub(super) delivery: Mutex<Delivery>,
}

impl Token {
    pub fn new(key: Key, text: Box<str>, drawn_under: Option<Arc<Voters>>) -> Arc<Self> {
        Arc::new(Self { key, text, drawn_under, delivery: Mutex::default() })
    }

    /// Another client's token, whose removal each of `nodes` is owed like that of one's own.
    pub fn found_on(nodes: NodeSet, key: Key, text: Box<str>) -> Arc<Self> {
        let token = Self::new(key, text, None);
        nodes.iter().for_each(|node| token.delivery.lock().settle(node, Effect::Keeps, Fate::Yes));
        token
    }

    /// The nodes whose last answer was that they have it.
    pub fn holding(&self) -> NodeSet {
        self.delivery.lock().holding()
    }

    /// The nodes that have said that it is gone, and have not got it since.
    pub fn denying(&self) -> NodeSet {
        self.delivery.lock().denying()
    }

    /// Says that a majority accepted it.
    pub fn grant(&self) {
        self.delivery.lock().grant();
    }

    /// Gives it up. From then on no node is sent it to keep.
    pub fn end(&self) {
        self.delivery.lock().end();
    }

    /// Whether a node that has `stamp` has been a voter ever since the token was drawn.
    pub(super) fn is_undisturbed(&self, node: usize, stamp: u64) -> bool {
        self.drawn_under.as_ref().is_some_and(|voters| voters.count(node, stamp))
    }
}
