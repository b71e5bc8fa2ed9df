//! When a reply must be followed by `INFO` before it counts.
//!
//! A server that is demoted, resyncs and is promoted again has lost its data, yet it keeps its
//! `run_id` and its connections, and may get its old mark back. Only `INFO replication` shows it.
//! Likewise only `INFO stats` shows an eviction. On a server that replicates, or has a memory limit
//! or an eviction policy, both follow every batch. Any other server needs longer than [`WINDOW`] to
//! go through a full resync, so a reply counts if it arrives within that time of the sending of an
//! earlier `INFO`. A later reply is held until the next `INFO` has been answered.

use std::time::Duration;

use crate::time::Moment;

const WINDOW: Duration = Duration::from_millis(5);
/// How often the whole of `INFO` is read in place of some sections, to see changed settings.
const WHOLE: Duration = Duration::from_secs(2);
/// How often the settings for memory are read, while replies count without an `INFO` of their own. If
/// the server is set to evict, they must soon stop doing so.
const LIMITS: Duration = Duration::from_millis(20);
/// How often the whole is read while the client is idle. The reply has several kilobytes.
const WHOLE_WHEN_IDLE: Duration = Duration::from_secs(40);

/// How much of `INFO` follows a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Info {
    None,
    Sections,
    /// The sections, after the one with the settings for memory.
    Limits,
    Whole,
}

/// What the replies before an `INFO` need of it.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// Nothing: they are an idle client's heartbeat.
    Idle,
    /// That it is recent when they arrive, after about this long.
    Recent(Duration),
    /// That it follows them.
    Following,
    /// That it follows them, and has the settings for memory.
    Limits,
}

pub(super) struct Freshness {
    /// When the last `INFO` was sent, the last that has been answered, the last that had the
    /// settings for memory, and the last whole one.
    sent: Moment,
    answered: Moment,
    limits: Moment,
    whole: Moment,
}

impl Freshness {
    /// For a connection whose greeting was `sent` at that moment.
    pub fn new(sent: Moment) -> Self {
        Self { sent, answered: sent, limits: sent, whole: sent }
    }

    /// Decides what to send `now`.
    pub fn ask(&mut self, now: Moment, need: Need) -> Info {
        let info = match need {
            Need::Idle if now < self.whole + WHOLE_WHEN_IDLE => Info::None,
            _ if now >= self.whole + WHOLE => Info::Whole,
            Need::Limits => Info::Limits,
            // Twice the round trip leaves room for it to vary.
            Need::Recent(round_trip) if now + 2 * round_trip <= self.sent + WINDOW => {
                if now >= self.limits + LIMITS { Info::Limits } else { Info::None }
            }
            _ => Info::Sections,
        };
        match info {
            Info::None => {}
            Info::Sections => self.sent = now,
            Info::Limits => (self.sent, self.limits) = (now, now),
            Info::Whole => (self.sent, self.limits, self.whole) = (now, now, now),
        }
        info
    }

    /// The `INFO` that was `sent` at that moment has been answered.
    pub fn answered(&mut self, sent: Moment) {
        self.answered = sent;
    }

    /// Whether a reply that arrives `now`, from a server that is not volatile, counts at once.
    pub fn covers(&self, now: Moment) -> bool {
        now <= self.answered + WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn info_is_asked_for_when_a_reply_would_otherwise_be_held() {
        let at = |micros| Moment::ORIGIN + Duration::from_micros(micros);
        let trip = |micros| Need::Recent(Duration::from_micros(micros));
        for (now, need, expected) in [
            (1_000, trip(100), Info::None),
            (1_000, trip(3_000), Info::Sections),
            (1_000, Need::Following, Info::Sections),
            (4_900, trip(100), Info::Sections),
            (20_000, trip(100), Info::Sections),
            (1_000, Need::Limits, Info::Limits),
            (20_000, Need::Following, Info::Sections),
            (2_000_000, Need::Following, Info::Whole),
            (2_000_000, Need::Idle, Info::None),
            (40_000_000, Need::Idle, Info::Whole),
        ] {
            assert_eq!(Freshness::new(at(0)).ask(at(now), need), expected, "at {now}");
        }
    }

    #[test]
    fn no_reply_goes_without_info_while_the_settings_for_memory_are_old() {
        let at = |millis| Moment::ORIGIN + Duration::from_millis(millis);
        let mut freshness = Freshness::new(at(0));
        let asked = [50, 51, 52].map(|now| freshness.ask(at(now), Need::Recent(Duration::ZERO)));
        assert_eq!(asked, [Info::Sections, Info::Limits, Info::None]);
    }

    #[test]
    fn only_an_info_that_was_answered_covers_a_reply_and_only_from_its_sending() {
        let at = |millis| Moment::ORIGIN + Duration::from_millis(millis);
        let mut freshness = Freshness::new(at(0));
        freshness.ask(at(10), Need::Following);
        assert!(!freshness.covers(at(11)));
        freshness.answered(at(10));
        assert!(freshness.covers(at(15)) && !freshness.covers(at(16)));
    }
}
