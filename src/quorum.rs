//! The arithmetic of a vote and of validity. Nothing here knows Redis, Tokio or a clock.

use std::ops::{BitAnd, BitOr, Sub};
use std::time::Duration;

use crate::limits::MAX_NODES;
use crate::time::Moment;

/// The fewest of `nodes` that make a majority.
pub(crate) fn majority(nodes: usize) -> usize {
    nodes / 2 + 1
}

/// The fewest of `nodes` that share a member with every majority.
pub(crate) fn blocking_set(nodes: usize) -> usize {
    nodes + 1 - majority(nodes)
}

/// Whether a token could be on a majority of `nodes`, if it has so many `copies` and nothing is known
/// of `unknown` others.
pub(crate) fn could_be_lease(copies: usize, unknown: usize, nodes: usize) -> bool {
    copies + unknown >= majority(nodes)
}

/// A set of positions in the client's node list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeSet(u64);

const _: () = assert!(MAX_NODES <= u64::BITS as usize);

impl NodeSet {
    /// The first `count` positions.
    pub fn first(count: usize) -> Self {
        Self(u64::MAX.checked_shr(u64::BITS - count as u32).unwrap_or(0))
    }

    pub fn only(node: usize) -> Self {
        debug_assert!(node < MAX_NODES);
        Self(1 << node)
    }

    pub fn contains(self, node: usize) -> bool {
        self.0 >> node & 1 == 1
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lowest = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
            rest &= rest - 1;
            Some(lowest)
        })
    }
}

impl FromIterator<usize> for NodeSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nodes: I) -> Self {
        nodes.into_iter().map(Self::only).fold(Self(0), Self::bitor)
    }
}

impl BitOr for NodeSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for NodeSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for NodeSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// How a round ended. No later vote can change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// A majority said yes.
    Won,
    /// So many said no that every majority includes a no.
    Refused,
    /// A majority answered, but neither side has enough.
    Split,
    /// No majority can answer.
    NoQuorum,
}

/// The votes of one round. A node that is in none of the sets has failed, or was not asked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub nodes: usize,
    pub pending: NodeSet,
    pub yes: NodeSet,
    pub no: NodeSet,
}

impl Tally {
    /// The verdict, as soon as it is certain.
    pub fn verdict(&self) -> Option<Verdict> {
        let (yes, no, pending) = (self.yes.len(), self.no.len(), self.pending.len());
        if yes >= majority(self.nodes) {
            Some(Verdict::Won)
        } else if no >= blocking_set(self.nodes) {
            Some(Verdict::Refused)
        } else if yes + no + pending < majority(self.nodes) {
            (no + pending < blocking_set(self.nodes)).then_some(Verdict::NoQuorum)
        } else {
            (pending == 0).then_some(Verdict::Split)
        }
    }
}

/// How far a node's clock may run ahead of the client's during a lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drift {
    pub factor: f64,
    pub fixed: Duration,
}

impl Default for Drift {
    fn default() -> Self {
        Self { factor: 0.01, fixed: Duration::from_millis(2) }
    }
}

impl Drift {
    pub fn allowance(&self, ttl: Duration) -> Duration {
        ttl.mul_f64(self.factor) + self.fixed
    }

    /// When a lease stops being valid, given when its round was `sent`.
    pub fn valid_until(&self, sent: Moment, ttl: Duration) -> Moment {
        sent + ttl.saturating_sub(self.allowance(ttl))
    }

    /// The TTL that gives `validity`.
    pub fn ttl_for(&self, validity: Duration) -> Duration {
        (validity + self.fixed).div_f64(1.0 - self.factor)
    }

    /// `ttl`, cut down to what gives a little more than `validity`.
    pub fn at_most(&self, ttl: Duration, validity: Duration) -> Duration {
        ttl.min(self.ttl_for(validity.min(ttl)) + Duration::from_millis(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

    #[test]
    fn an_early_verdict_is_the_verdict_of_the_full_count() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let nodes = rng.random_range(1..=9);
            let votes: Vec<Option<bool>> =
                (0..nodes).map(|_| rng.random_bool(0.75).then(|| rng.random())).collect();
            let count = |side| votes.iter().filter(|&&vote| vote == Some(side)).count();
            let expected = match (count(true), count(false)) {
                (yes, _) if 2 * yes > nodes => Verdict::Won,
                (_, no) if 2 * (nodes - no) <= nodes => Verdict::Refused,
                (yes, no) if 2 * (yes + no) > nodes => Verdict::Split,
                _ => Verdict::NoQuorum,
            };
            let mut order: Vec<usize> = (0..nodes).collect();
            order.shuffle(&mut rng);
            let mut tally = Tally { nodes, pending: (0..nodes).collect(), ..Tally::default() };
            for node in order {
                assert!(tally.verdict().is_none_or(|early| early == expected), "{tally:?}");
                let voter = NodeSet::only(node);
                tally.pending = tally.pending - voter;
                match votes[node] {
                    Some(true) => tally.yes = tally.yes | voter,
                    Some(false) => tally.no = tally.no | voter,
                    None => {}
                }
            }
            assert_eq!(tally.verdict(), Some(expected));
        }
    }

    #[test]
    fn validity_is_the_ttl_less_one_percent_and_two_milliseconds() {
        let (drift, ms) = (Drift::default(), Duration::from_millis);
        let sent = Moment::ORIGIN + ms(500);
        assert_eq!(drift.valid_until(sent, ms(10_000)), sent + ms(10_000 - 100 - 2));
        assert_eq!(drift.valid_until(sent, ms(2)), sent);
        assert!(drift.ttl_for(ms(9_898)).abs_diff(ms(10_000)) < Duration::from_micros(1));
    }

    #[test]
    fn a_set_holds_the_last_of_sixty_four_nodes() {
        assert_eq!(NodeSet::from_iter([0, 63]).iter().collect::<Vec<_>>(), [0, 63]);
    }
}
