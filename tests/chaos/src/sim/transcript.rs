//! What the nodes were asked and what they answered.

use std::fmt;
use std::time::Duration;

use super::clock::Millis;
use super::network::Route;
use super::node::Reply;

/// One command, as a node ran it.
#[derive(Debug, Clone, PartialEq)]
pub struct Exchange {
    /// True time since the run began.
    pub at: Duration,
    /// Who sent it.
    pub client: usize,
    /// Who ran it.
    pub node: usize,
    /// The command and its arguments.
    pub words: Vec<Vec<u8>>,
    /// The answer.
    pub reply: Reply,
}

impl Exchange {
    pub(super) fn new(
        at: Millis,
        Route { client, node }: Route,
        words: &[&[u8]],
        reply: Reply,
    ) -> Self {
        let words = words.iter().map(|word| word.to_vec()).collect();
        Self { at: Duration::from_millis(at), client, node, words, reply }
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, client, node, words, reply } = self;
        write!(f, "{:>11.6} s    c{client} > n{node} ", at.as_secs_f64())?;
        for (index, word) in words.iter().enumerate() {
            match (&words[0][..], index) {
                (b"EVAL", 1) => write!(f, " {:.8}", super::node::digest(word))?,
                (b"EVALSHA", 1) => write!(f, " {}", word[..8].escape_ascii())?,
                _ => write!(f, " {}", word.escape_ascii())?,
            }
        }
        write!(f, "  => {reply}")
    }
}
