//! When to write the next batch. A write costs far more than an operation in it, so the aim is full
//! batches, with no delay for a lone request and no timer.

use std::pin::pin;
use std::task::Context;
use std::time::Duration;

/// The most operations in a batch.
pub(super) const BATCH: usize = 512;
/// A node gets one more batch in flight for each multiple of this in its round trip.
const SPACING: Duration = Duration::from_micros(250);
/// How many times in a row a batch lets other tasks run first.
const YIELDS: u8 = 4;

#[derive(Default)]
pub(super) struct Pacing {
    /// The shortest round trip seen.
    distance: Option<Duration>,
    /// The size of recent batches.
    recent: usize,
    yields: u8,
    /// The length of the queue at the last yield.
    seen: usize,
}

impl Pacing {
    pub fn measured(&mut self, round_trip: Duration) {
        self.distance = Some(self.distance.unwrap_or(round_trip).min(round_trip));
    }

    /// How many batches may be in flight. With one, the next fills while the node works. A distant
    /// node needs more, or requests would wait a round trip for their turn.
    pub fn window(&self) -> usize {
        1 + (self.distance.unwrap_or_default().as_micros() / SPACING.as_micros()).min(512) as usize
    }

    /// Whether to let other tasks run before writing the `queued` operations; `cx` is then woken.
    /// The callers that one batch of replies woke are each about to queue their next request.
    pub fn holds_back(&mut self, cx: &mut Context<'_>, queued: usize) -> bool {
        let busy =
            self.recent > 2 && queued > self.seen && queued < BATCH / 2 && self.yields < YIELDS;
        if busy {
            (self.yields, self.seen) = (self.yields + 1, queued);
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        busy
    }

    pub fn wrote(&mut self, operations: usize) {
        (self.recent, self.yields, self.seen) = (operations.max(self.recent / 2), 0, 0);
    }
}
