//! When a connection reads the node's clock and mark without being asked to.
//!
//! A holder must notice a loss of data well within the pause of a recovery. A restart closes its
//! connection, and any client that marks the node announces that. Heartbeats are for the rest: a
//! server that vanishes without a word, a failover, and an announcement that cannot be heard. A
//! thousand holders send them too, so there are no more than that takes.

use std::time::Duration;

use crate::time::Moment;

/// The time between an idle client's heartbeats. It is longer if the watched keys are so long that
/// they would take more than [`IDLE_BYTES`] a second.
const IDLE: Duration = Duration::from_secs(2);
const IDLE_BYTES: u32 = 280;

/// How closely a node must be watched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    /// The client holds nothing and asks for nothing.
    Idle,
    /// On every third tick. The server announces changes, and has no replica to fail over to.
    Steady,
    /// On every tick.
    Close,
}

#[derive(Default)]
pub(super) struct Heartbeats {
    /// When the next is due however the node is watched, to keep its clock known.
    latest: Moment,
    /// When any reply last brought the mark.
    looked: Moment,
    skipped: u32,
}

impl Heartbeats {
    /// Decides on a tick at `now`. `is_quiet` says that no reply is outstanding.
    pub fn is_due(&mut self, now: Moment, watch: Watch, tick: Duration, is_quiet: bool) -> bool {
        let ticks = match watch {
            Watch::Idle => return now >= self.latest,
            Watch::Steady => 3,
            Watch::Close => 1,
        };
        let is_due = now >= self.latest.min(self.looked + tick * ticks - tick / 4);
        if !is_due && is_quiet {
            self.skipped = ticks.min(self.skipped + 1);
        }
        is_due
    }

    /// Records one that asks for watched keys of so many `bytes`.
    pub fn sent(&mut self, now: Moment, bytes: usize) {
        self.latest = now + IDLE.max(Duration::from_secs(bytes as u64) / IDLE_BYTES);
    }

    /// Records a reply, which may have brought the mark.
    pub fn heard(&mut self, now: Moment, with_mark: bool) {
        self.skipped = 0;
        if with_mark {
            self.looked = now;
        }
    }

    /// For how many ticks since its last reply the node was asked nothing, while the client was in use.
    pub fn skipped(&self) -> u32 {
        self.skipped
    }
}
