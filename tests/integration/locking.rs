//! Taking and releasing a lock on healthy nodes.

use redlock::Error;

use crate::support::*;

#[tokio::test]
async fn a_lock_excludes_others_until_it_is_released() {
    let (nodes, redlock) = deployment(3).await;
    let rival = client(&nodes).await;
    let guard = redlock.lock("r", HOUR).await.unwrap();
    assert_error!(rival.try_lock("r", HOUR).await, Error::Held { .. });
    guard.release().await.unwrap();
    until_gone(&nodes, "r").await;
    rival.try_lock("r", HOUR).await.unwrap();
}
