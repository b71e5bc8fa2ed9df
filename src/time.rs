//! Moments on the client's clock. A span is a [`Duration`], and the two cannot be mixed up.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of the client's clock. Arithmetic on it saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

fn nanos(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1_000_000_000).saturating_add(span.subsec_nanos().into())
}

impl Moment {
    /// No reading is earlier.
    pub const ORIGIN: Self = Self(0);
    /// No reading is as late.
    pub const NEVER: Self = Self(u64::MAX);

    /// The span from `earlier` to this moment, or zero if that is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The last whole multiple of `step` up to this moment.
    pub fn floor(self, step: Duration) -> Self {
        Self(self.0 - self.0 % nanos(step).max(1))
    }

    /// Microseconds from the origin, to set against another machine's clock.
    pub fn micros(self) -> i64 {
        (self.0 / 1000) as i64
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

/// Whole milliseconds, rounded up and at least one, as a node takes a TTL.
pub(crate) fn millis(span: Duration) -> u64 {
    nanos(span).div_ceil(1_000_000).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_saturates_at_both_ends() {
        let second = Duration::from_secs(1);
        let moment = Moment::ORIGIN + 3 * second;
        assert_eq!(moment + Duration::MAX, Moment::NEVER);
        assert_eq!(moment - Duration::MAX, Moment::ORIGIN);
        assert_eq!(moment.since(moment + second), Duration::ZERO);
        assert_eq!(moment.floor(2 * second), moment - second);
        assert_eq!([0, 1_000_000, 1_000_001].map(|n| millis(Duration::from_nanos(n))), [1, 1, 2]);
    }
}
