//! Waiting for a condition instead of a guessed time.

use std::time::{Duration, Instant};

/// How long a condition may take. It is generous because only a failing test uses it up.
pub const PATIENCE: Duration = Duration::from_secs(20);

const POLL: Duration = Duration::from_millis(5);

/// Waits until `condition` holds, and panics with `what` after [`PATIENCE`].
///
/// `eventually("the key is gone", async || node.keys("a").is_empty()).await`
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert_patient(start, what);
        tokio::time::sleep(POLL).await;
    }
}

/// [`eventually`], for code with no runtime.
pub fn eventually_blocking(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert_patient(start, what);
        std::thread::sleep(POLL);
    }
}

fn assert_patient(start: Instant, what: &str) {
    assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
}
