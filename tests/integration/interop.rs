//! This library and rslock exclude each other, so a fleet can move from one to the other.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::future::join_all;
use redlock::Error;
use redlock_harness::Nodes;
use rslock::LockManager;
use tokio::time::sleep;

use crate::support::*;

fn rslock(nodes: &Nodes) -> LockManager {
    let mut manager = LockManager::new(nodes.urls());
    manager.set_retry(2, ms(5));
    manager
}

#[tokio::test]
async fn rslock_cannot_take_what_we_hold_in_any_mode() {
    let (nodes, redlock) = deployment(3).await;
    let theirs = rslock(&nodes);
    let guards = (
        ok(redlock.lock("lock", HOUR)).await,
        ok(redlock.read("read", HOUR)).await,
        ok(redlock.read("read", HOUR)).await,
        ok(redlock.semaphore("semaphore", 2).acquire(HOUR)).await,
    );
    for name in ["lock", "read", "semaphore"] {
        assert!(theirs.lock(name, HOUR).await.is_err(), "{name}");
    }
    drop(guards);
    redlock.shutdown().await;
    for name in ["lock", "read", "semaphore"] {
        theirs.lock(name, HOUR).await.unwrap();
    }
}

#[tokio::test]
async fn we_cannot_take_what_rslock_holds_and_get_it_soon_after_its_release() {
    let (nodes, redlock) = deployment(3).await;
    let theirs = rslock(&nodes);
    let lock = theirs.lock("r", HOUR).await.unwrap();
    assert_error!(redlock.try_lock("r", HOUR).await, Error::Held { holder: None, .. });
    refused(redlock.try_read("r", HOUR)).await;
    refused(redlock.semaphore("r", 2).try_acquire(HOUR)).await;
    let waiter = spawn(redlock.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    // Long enough for the poll to have slowed down.
    sleep(SECOND).await;
    theirs.extend(&lock, HOUR).await.unwrap();
    assert!(!waiter.is_finished());
    theirs.unlock(&lock).await;
    let _guard = within(ms(500) + SLACK, waiter).await.unwrap();
}

#[tokio::test]
async fn a_mixed_fleet_is_never_inside_together() {
    let (nodes, redlock) = deployment(5).await;
    let (theirs, inside) = (rslock(&nodes), AtomicUsize::new(0));
    let work = async || {
        assert_eq!(inside.fetch_add(1, SeqCst), 0);
        sleep(ms(2)).await;
        inside.fetch_sub(1, SeqCst);
    };
    let worker = async |moved: bool| {
        for _ in 0..15 {
            if moved {
                ok(redlock.with_lock("r", HOUR, async |_| work().await)).await;
            } else {
                let lock = loop {
                    if let Ok(lock) = theirs.lock("r", HOUR).await {
                        break lock;
                    }
                };
                work().await;
                theirs.unlock(&lock).await;
            }
            sleep(ms(5)).await;
        }
    };
    within(redlock_harness::PATIENCE, join_all([true, false, true, false].map(worker))).await;
}
