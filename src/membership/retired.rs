//! The addresses of nodes that have been replaced.
//!
//! A replaced node that is wiped looks like a new one, and a client with an old list would swap it
//! back in. So the nodes that stay remember its address, in their annexes.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

/// How many addresses are remembered.
const REMEMBERED: usize = 16;

/// The latest word on each address, the newest first. Copies can be merged in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Retired(Vec<Entry>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Entry {
    serial: u64,
    /// Whether the address has been let in again.
    back: bool,
    address: String,
}

impl Retired {
    pub fn contains(&self, address: &str) -> bool {
        self.0.iter().any(|entry| entry.address == address && !entry.back)
    }

    pub fn retire(&mut self, address: &str) {
        if !self.contains(address) {
            self.record(address, false);
        }
    }

    pub fn reinstate(&mut self, address: &str) {
        if self.contains(address) {
            self.record(address, true);
        }
    }

    fn record(&mut self, address: &str, back: bool) {
        let serial = self.0.first().map_or(0, |newest| newest.serial).saturating_add(1);
        self.merge(&Self(vec![Entry { serial, back, address: address.to_owned() }]));
    }

    pub fn merge(&mut self, other: &Self) {
        let mut all = std::mem::take(&mut self.0);
        all.extend_from_slice(&other.0);
        all.sort_by_key(|entry| Reverse(entry.clone()));
        for entry in all {
            let is_latest = self.0.iter().all(|later| later.address != entry.address);
            if is_latest && self.0.len() < REMEMBERED {
                self.0.push(entry);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_word_on_an_address_wins_in_either_order() {
        let mut gone = Retired::default();
        gone.retire("a");
        let mut back = gone.clone();
        back.reinstate("a");
        let mut gone_again = back.clone();
        gone_again.retire("a");
        for (earlier, later) in [(&gone, &back), (&back, &gone_again)] {
            for (mut one, other) in [(earlier.clone(), later), (later.clone(), earlier)] {
                one.merge(other);
                assert_eq!(&one, later);
            }
        }
        assert!(gone.contains("a") && !back.contains("a") && gone_again.contains("a"));
    }

    #[test]
    fn the_oldest_address_is_forgotten_first() {
        let mut retired = Retired::default();
        (0..=REMEMBERED).for_each(|number| retired.retire(&number.to_string()));
        assert!(!retired.contains("0") && retired.contains("1"));
    }
}
