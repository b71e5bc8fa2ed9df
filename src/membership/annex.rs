//! The annex: what goes with a node's mark, in a key of its own.
//!
//! Clients of release 0.1 rewrite a mark without the fields that they do not know, and leave this
//! key alone. An annex counts only beside the mark whose nonce it names.

use serde::{Deserialize, Serialize};

use super::retired::Retired;
use crate::quorum::{blocking_set, majority};
use crate::transport::Counters;

/// How many replaced deployments a layout remembers.
const REPLACED: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Annex {
    /// The node's clock, in milliseconds, when this was written. The node puts it before the JSON,
    /// so a client that stalls cannot make a mark look older than it is.
    #[serde(skip)]
    pub since: u64,
    pub nonce: u64,
    /// The server's `master_replid` at that time.
    pub replication: Option<String>,
    /// The server's counters at that time. Lower ones show that its statistics were reset.
    #[serde(skip_serializing_if = "is_default")]
    pub counters: Counters,
    /// Whether the server had been seen able to evict.
    #[serde(skip_serializing_if = "is_default")]
    pub evicts: bool,
    /// The server's epoch in a Cluster at that time.
    #[serde(skip_serializing_if = "is_default")]
    pub epoch: u64,
    /// See [`Layout`].
    #[serde(skip_serializing_if = "is_default")]
    pub era: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resize: Option<Resize>,
    /// Whether the node had a seat when the resize began, and has lost nothing since.
    #[serde(skip_serializing_if = "is_default")]
    pub closed: bool,
    /// Whether the node is listed beyond the seats, in readiness for a resize or after one.
    #[serde(skip_serializing_if = "is_default")]
    pub spare: bool,
    /// Whether its writer had only the length of its own list to go by. Such a mark gives way to any
    /// other: it may be on a spare that answered before the deployment did.
    #[serde(skip_serializing_if = "is_default")]
    pub guess: bool,
    /// The nodes that have been replaced, as far as its writer knew.
    #[serde(skip_serializing_if = "is_default")]
    pub retired: Retired,
    /// One of our keys that holds something else. The node stays out until that is gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rubbish: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A change in the number of seats. Each mark that is written for it has this, so that any client
/// can finish it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Resize {
    /// How many seats there were.
    pub from: usize,
    /// The nonces that the new members had when it began.
    pub members: Vec<u64>,
    /// Their addresses, by which those that are away or have lost their nonce are known.
    pub addresses: Vec<String>,
    /// Those of them that had a seat.
    pub seated: Vec<u64>,
}

impl Resize {
    /// How many old seats must be closed. Half would end the old majority, but the other half could
    /// repair them after a loss. So it takes a majority, unless a shrink keeps only half.
    pub fn seats_to_close(&self) -> usize {
        majority(self.from).min(self.seated.len().max(blocking_set(self.from)))
    }
}

impl Annex {
    /// Reads what a node has stored, or gives `None` for anything else.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (since, json) = str::from_utf8(bytes).ok()?.split_once(' ')?;
        Some(Self { since: since.parse().ok()?, ..serde_json::from_str(json).ok()? })
    }

    /// The part that a client writes.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

/// The shape that an operator has given the nodes. Foundings keep it, and `reset` and `resize`
/// change it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Layout {
    /// How many seats there are.
    pub size: usize,
    /// How many layouts came before. It tells a mark from before a `reset` from one after.
    pub era: u64,
    /// The latest deployments of earlier layouts, none of which may be used again.
    pub replaces: Vec<u64>,
    /// The change that leads to this layout, until it is complete.
    pub resize: Option<Resize>,
}

impl Layout {
    /// The layout of `size` seats that follows this one, and ends `deployments`.
    pub fn next(&self, size: usize, deployments: impl IntoIterator<Item = u64>) -> Self {
        let mut replaces = Vec::new();
        for deployment in deployments.into_iter().chain(self.replaces.iter().copied()) {
            if replaces.len() < REPLACED && !replaces.contains(&deployment) {
                replaces.push(deployment);
            }
        }
        Self { size, era: self.era.saturating_add(1), replaces, resize: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annex_reads_back_and_skips_fields_of_later_releases() {
        let stored = br#"17 {"nonce":7,"replication":"ab","era":1,"replaces":[9],"later":[]}"#;
        let annex = Annex::parse(stored).unwrap();
        assert_eq!((annex.since, annex.nonce, annex.era), (17, 7, 1));
        assert_eq!(Annex::parse(&[b"17 ", &annex.to_bytes()[..]].concat()), Some(annex));
        for rubbish in ["", "abc", "17", "x {}", "17 [1"] {
            assert_eq!(Annex::parse(rubbish.as_bytes()), None, "{rubbish}");
        }
    }
}
