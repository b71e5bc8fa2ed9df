//! Clients and guards across threads, and runtimes that come and go.

use std::thread;

use futures::executor::block_on;
use redlock::{Error, Guard, Owner, Permit, Redlock, Semaphore};
use redlock_harness::{Nodes, PATIENCE, eventually_blocking};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::support::*;

fn current_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn multi_thread() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().unwrap()
}

#[tokio::test]
async fn everything_can_move_to_another_task() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Redlock, Guard, Owner, Semaphore, Permit, Error)>();
    let (_nodes, redlock) = deployment(1).await;
    let task = tokio::spawn(async move {
        let guard = redlock.lock("a", HOUR).await?;
        guard.extend(HOUR).await?;
        guard.release().await?;
        redlock.with_lock("b", HOUR, async |guard| guard.fencing_token().await).await?
    });
    task.await.unwrap().unwrap();
}

#[test]
fn a_client_made_outside_a_runtime_works_once_it_has_one() {
    let nodes = Nodes::start(3);
    let redlock = Redlock::new(nodes.urls()).unwrap();
    assert_error!(block_on(redlock.lock("r", HOUR).into_future()), Error::NoRuntime);
    assert_error!(block_on(redlock.ready()), Error::NoRuntime);
    current_thread().block_on(async { ok(ok(redlock.lock("r", HOUR)).await.release()).await });
}

#[test]
fn a_client_and_its_guards_outlive_their_runtimes() {
    let nodes = Nodes::start(3);
    let redlock = Redlock::new(nodes.urls()).unwrap();
    for runtime in [current_thread, multi_thread].repeat(3) {
        let guard = runtime().block_on(ok(redlock.try_lock("r", HOUR)));
        runtime().block_on(ok(guard.extend(2 * HOUR)));
        runtime().block_on(ok(guard.release()));
    }
}

#[test]
fn holders_and_waiters_carry_on_when_the_runtime_that_made_the_client_ends() {
    let nodes = Nodes::start(3);
    let first = multi_thread();
    let redlock = first.block_on(client(&nodes));
    current_thread().block_on(async {
        let guard = ok(redlock.lock("r", SECOND)).await;
        let waiter = spawn(redlock.lock("r", HOUR));
        until_queued(&nodes, "r", 1).await;
        thread::spawn(move || drop(first)).join().unwrap();
        tokio::time::sleep(ms(1500)).await;
        assert!(!guard.validity().is_zero());
        drop(guard);
        let _next = waiter.await.unwrap();
    });
}

#[tokio::test]
async fn a_guard_keeps_working_after_its_client_is_dropped() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", SECOND)).await;
    drop(redlock);
    assert!(timeout(ms(1500), guard.lost()).await.is_err());
    drop(guard);
    until_no_clients(&nodes).await;
    assert_eq!(copies(&nodes, "r"), 0);
}

#[tokio::test]
async fn a_guard_dropped_on_a_plain_thread_is_released() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    // This blocks the only runtime, so a drop that waited for it would hang.
    let dropper = thread::spawn(move || drop(guard));
    eventually_blocking("the drop returns", || dropper.is_finished());
    dropper.join().unwrap();
    until_clean(&nodes).await;
}

#[test]
fn a_guard_dropped_with_its_runtime_or_after_it_is_released_by_the_next_one() {
    let nodes = Nodes::start(3);
    for runtime in [current_thread(), multi_thread()] {
        let redlock = runtime.block_on(client(&nodes));
        let [inside, outside] =
            ["a", "b"].map(|name| runtime.block_on(ok(redlock.lock(name, HOUR))));
        runtime.spawn(async move { inside.lost().await });
        drop(runtime);
        drop(outside);
        current_thread().block_on(redlock.shutdown());
        assert_eq!(copies(&nodes, "a") + copies(&nodes, "b"), 0);
    }
}

#[test]
fn shutdown_drains_the_releases_of_dropped_guards() {
    let nodes = Nodes::start(3);
    current_thread().block_on(async {
        let redlock = client(&nodes).await;
        let locks = (0..3000).map(|number| ok(redlock.lock(format!("r{number}"), HOUR)));
        drop(futures::future::join_all(locks).await);
        within(PATIENCE, redlock.shutdown()).await;
    });
    assert!(nodes.iter().all(|node| node.keys("r*").is_empty()));
}

#[tokio::test]
async fn shutdown_does_not_hang_on_a_dead_or_frozen_node() {
    let (nodes, redlock) = deployment(5).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    nodes[3].kill();
    nodes[4].freeze();
    drop(guard);
    within(SECOND + SLACK, redlock.shutdown()).await;
    assert_eq!(copies(&nodes[..3], "r"), 0);
}
