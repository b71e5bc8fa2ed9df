//! True time, which is tokio's paused clock, and the machines' own clocks.

use std::time::Duration;

use tokio::time::Instant;

/// True time since the run began, in the whole milliseconds by which tokio's clock moves.
pub(super) type Millis = u64;

const MILLION: u128 = 1_000_000;

/// The start of a run.
#[derive(Debug, Clone, Copy)]
pub(super) struct Epoch(Instant);

impl Epoch {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    pub fn elapsed(self) -> Duration {
        self.0.elapsed()
    }

    pub fn now(self) -> Millis {
        self.elapsed().as_millis() as Millis
    }

    pub fn instant(self, at: Millis) -> Instant {
        self.0 + Duration::from_millis(at)
    }
}

/// A machine's clock.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clock {
    /// What it showed when the run began.
    pub origin: Duration,
    /// The microseconds that it counts in a true second.
    pub rate: u64,
}

impl Clock {
    pub fn read(self, now: Millis) -> Duration {
        self.origin + Duration::from_nanos(now * self.rate)
    }

    /// The true time that passes while this clock advances by `span`, rounded down.
    pub fn true_span(self, span: Duration) -> Duration {
        Duration::from_nanos((span.as_nanos() * MILLION / u128::from(self.rate)) as u64)
    }
}
