//! What a server's statistics show of its evictions, across all connections to a node.
//!
//! `evicted_keys` counts evictions, but `CONFIG RESETSTAT` sets it back to zero. That also zeroes
//! counters which otherwise only rise, so a fall in one of those may hide an eviction.
//!
//! An eviction is forgetting, and is repaired like a restart. A server that keeps evicting would
//! never finish its repair, or would have one recovery follow another. So it is refused until it has
//! been calm for a while, and for twice as long after each relapse.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Moment;

/// Evictions that are seen within this time of a burst's first belong to that burst.
const BURST: Duration = Duration::from_millis(250);
/// How many bursts are simply repaired.
const TOLERATED: u32 = 2;
/// How long a server must then go without evicting. After the longer time, its record is clean.
const CALM: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(64));

/// Counters of a server that only `CONFIG RESETSTAT` and a restart lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub commands: u64,
    pub connections: u64,
}

impl Counters {
    /// Whether the statistics were reset since they showed `earlier`.
    pub fn fell_from(self, earlier: Self) -> bool {
        self.commands < earlier.commands || self.connections < earlier.connections
    }

    /// Whether `earlier` is so far behind that it would soon fail to show a reset.
    pub fn outgrew(self, earlier: Self) -> bool {
        self.commands / 2 > earlier.commands
    }
}

/// What is known of a server's evictions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Evictions {
    /// Its `evicted_keys`.
    pub count: u64,
    /// Its `maxmemory-policy`, if it can evict at present.
    pub policy: Option<String>,
    /// Whether this client has ever seen it able to evict.
    pub possible: bool,
    /// How many resets of its statistics this client has seen.
    pub resets: u64,
    pub counters: Counters,
}

#[derive(Default)]
pub(super) struct Record {
    /// `None` until the statistics have been read.
    latest: Option<Evictions>,
    bursts: u32,
    burst_began: Moment,
    last_eviction: Moment,
}

impl Record {
    /// Takes in the statistics that a server with this eviction `policy` shows `now`.
    pub fn read(
        &mut self,
        count: u64,
        counters: Counters,
        policy: Option<&str>,
        now: Moment,
    ) -> Evictions {
        let before = self.latest.take().unwrap_or(Evictions { count, ..Evictions::default() });
        let was_reset = counters.fell_from(before.counters);
        if count > before.count || was_reset && count > 0 {
            self.note_eviction(now);
        }
        let latest = Evictions {
            count,
            policy: policy.map(str::to_owned),
            possible: before.possible || policy.is_some(),
            resets: before.resets + u64::from(was_reset),
            counters,
        };
        self.latest.insert(latest).clone()
    }

    fn note_eviction(&mut self, now: Moment) {
        if now >= self.last_eviction + CALM.1 {
            self.bursts = 0;
        }
        let is_new = self.bursts == 0 || now >= self.burst_began + BURST;
        if is_new && !self.keeps_evicting(now) {
            (self.bursts, self.burst_began) = (self.bursts + 1, now);
        }
        self.last_eviction = now;
    }

    pub fn keeps_evicting(&self, now: Moment) -> bool {
        self.bursts.checked_sub(TOLERATED + 1).is_some_and(|relapses| {
            now < self.last_eviction + CALM.1.min(CALM.0 * 2_u32.saturating_pow(relapses))
        })
    }
}

impl Evictions {
    /// Whether the modules above must hear of this, if the last that they heard was `told`.
    pub(super) fn is_news(&self, told: &Self) -> bool {
        let statistics_moved = self.resets != told.resets || self.counters.outgrew(told.counters);
        self.count != told.count || self.policy != told.policy || self.possible && statistics_moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each of these seconds, whether a server that evicts in it had been let back in.
    fn admitted_before(seconds: impl IntoIterator<Item = u64>) -> Vec<bool> {
        let mut record = Record::default();
        record.read(0, Counters::default(), None, Moment::ORIGIN);
        let evict = |(second, count)| {
            let now = Moment::ORIGIN + Duration::from_secs(second);
            let admitted = !record.keeps_evicting(now);
            record.read(count, Counters::default(), Some("allkeys-lru"), now);
            admitted
        };
        seconds.into_iter().zip(1..).map(evict).collect()
    }

    #[test]
    fn a_server_that_evicts_at_any_steady_pace_ends_up_staying_out() {
        for (period, admissions) in [(1, 3), (3, 4), (11, 6), (60, 8)] {
            let admitted = admitted_before((1..100).map(|turn| turn * period));
            assert_eq!(admitted.iter().filter(|&&is_in| is_in).count(), admissions, "{period}");
        }
    }

    #[test]
    fn a_long_calm_cleans_the_record() {
        assert_eq!(admitted_before([1, 2, 3, 4, 70, 71]), [true, true, true, false, true, true]);
    }
}
