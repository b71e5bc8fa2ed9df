//! Trying again without giving up on the first try.
//!
//! A lost packet or a vanished machine leaves a try hanging for its whole timeout. A holder cannot
//! spare that long, since a recovery waits for it only during the pause.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until, timeout};

use crate::error::Problem;
use crate::settings::PAUSE;

/// Gives the outcome of `first`, unless one of the tries that `again` makes succeeds sooner. One of
/// those begins every `period`, and lasts a pause at most.
pub(super) async fn hedged<T, F: Future<Output = Result<T, Problem>>>(
    first: impl Future<Output = Result<T, Problem>>,
    period: Duration,
    again: impl Fn() -> F,
) -> Result<T, Problem> {
    let others = async {
        let (mut tries, mut next) = (FuturesUnordered::new(), Instant::now() + period);
        loop {
            tokio::select! {
                biased;
                Some(outcome) = tries.next() => if let Ok(Ok(success)) = outcome {
                    return success;
                },
                () = sleep_until(next) => {
                    tries.push(timeout(PAUSE, again()));
                    next = Instant::now() + period;
                }
            }
        }
    };
    tokio::select! {
        biased;
        outcome = first => outcome,
        success = others => Ok(success),
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_try_ends_the_wait_only_by_succeeding() {
    let after = async |millis, outcome| {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        outcome
    };
    let (period, failure) = (Duration::from_millis(100), Err(Problem::Timeout));
    for (first, again, expected) in [
        ((9_000, failure.clone()), (700, Ok(2)), Ok(2)),
        ((9_000, Ok(1)), (1, failure.clone()), Ok(1)),
        ((9_000, failure.clone()), (3_000, Ok(2)), failure.clone()),
        ((50, failure.clone()), (0, Ok(2)), failure.clone()),
    ] {
        let outcome = hedged(after(first.0, first.1), period, || after(again.0, again.1.clone()));
        assert_eq!(outcome.await, expected);
    }
}
