//! When to write the next batch. A write costs far more than a command in it, so the aim is full
//! batches, with no delay for a lone request and no timer.

use std::time::Duration;

use super::traffic::{BATCH_BYTES, BATCH_COMMANDS, Backlog};

/// No batch is written while this many bytes are in flight.
const IN_FLIGHT: usize = 2 << 20;
/// A node gets one more batch in flight for each multiple of this in its round trip.
const SPACING: Duration = Duration::from_micros(250);
/// How much of a rise in the round trip may be the client's own load, and not distance. Taking that
/// for distance would make batches smaller, and the load greater.
const QUEUEING: Duration = Duration::from_millis(2);
/// How many times in a row a batch waits for the queue to grow.
const YIELDS: u8 = 4;
/// A batch this large goes without that. The node can work on it while the client fills the next.
const ENOUGH: usize = 64;

/// What to do about the queue.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Write,
    /// Look again in a moment. The callers that the last replies woke are queueing their next
    /// requests.
    Yield,
    /// Wait for a reply, or for something to be queued.
    Wait,
}

#[derive(Default)]
pub(super) struct Pacing {
    pub last_round_trip: Duration,
    /// The shortest round trip of all, of the last period that had any, and of this period.
    nearest: Option<Duration>,
    lately: Duration,
    this_period: Option<Duration>,
    /// The batches in flight, and their bytes.
    batches: usize,
    bytes: usize,
    /// The size of recent batches.
    recent: usize,
    yields: u8,
    /// The length of the queue at the last yield.
    seen: usize,
}

impl Pacing {
    pub fn next(&mut self, queued: Backlog) -> Pace {
        let full = queued.commands >= BATCH_COMMANDS || queued.bytes >= BATCH_BYTES;
        if queued.commands == 0 || self.bytes >= IN_FLIGHT || self.batches >= self.window() && !full
        {
            return Pace::Wait;
        }
        let growing = self.recent > 2 && queued.commands > self.seen;
        if growing && queued.commands < ENOUGH && self.yields < YIELDS {
            (self.yields, self.seen) = (self.yields + 1, queued.commands);
            return Pace::Yield;
        }
        Pace::Write
    }

    /// How many batches may be in flight before the next must be full. With one, the next fills
    /// while the node works. A distant node needs more, or requests would wait a round trip for
    /// their turn.
    fn window(&self) -> usize {
        let distance = self.nearest.unwrap_or_default().max(self.lately.saturating_sub(QUEUEING));
        1 + (distance.as_micros() / SPACING.as_micros()).min(512) as usize
    }

    pub fn wrote(&mut self, size: Backlog) {
        (self.batches, self.bytes) = (self.batches + 1, self.bytes + size.bytes);
        (self.recent, self.yields, self.seen) = (size.commands.max(self.recent / 2), 0, 0);
    }

    pub fn landed(&mut self, size: Backlog, round_trip: Duration) {
        (self.batches, self.bytes) = (self.batches - 1, self.bytes - size.bytes);
        self.last_round_trip = round_trip;
        for least in [&mut self.nearest, &mut self.this_period] {
            *least = Some(least.unwrap_or(round_trip).min(round_trip));
        }
    }

    /// Ends a period of measurement, so that the pace follows a node that slows down or recovers.
    pub fn end_period(&mut self) {
        self.lately = self.this_period.take().unwrap_or(self.lately);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Backlog = Backlog { commands: 1, bytes: 100 };

    /// How many batches of `size` go out before one must be answered, after periods with these
    /// round trips.
    fn in_flight(micros: &[u64], size: Backlog) -> usize {
        let mut pacing = Pacing::default();
        for &round_trip in micros {
            pacing.wrote(ONE);
            pacing.landed(ONE, Duration::from_micros(round_trip));
            pacing.end_period();
        }
        while pacing.next(size) != Pace::Wait {
            pacing.wrote(size);
        }
        pacing.batches
    }

    #[test]
    fn the_window_follows_the_present_round_trip() {
        assert_eq!(in_flight(&[100], ONE), 1);
        assert_eq!(in_flight(&[1_000], ONE), 5);
        assert_eq!(in_flight(&[100, 1_500], ONE), 1);
        assert_eq!(in_flight(&[100, 20_000], ONE), 73);
        assert_eq!(in_flight(&[100, 20_000, 100], ONE), 1);
    }

    #[test]
    fn full_batches_pass_the_window_but_not_the_bound_in_bytes() {
        let full = Backlog { commands: 16, bytes: BATCH_BYTES };
        assert_eq!(in_flight(&[100], full), IN_FLIGHT / BATCH_BYTES);
        assert_eq!(in_flight(&[100_000], full), IN_FLIGHT / BATCH_BYTES);
    }
}
