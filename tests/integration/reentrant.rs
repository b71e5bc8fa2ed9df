//! An owner can take a lock again while it holds it.

use futures::future::join_all;
use redlock::Error;
use redlock_harness::{PATIENCE, Server};
use tokio::time::{sleep, timeout};

use crate::support::*;

#[tokio::test]
async fn an_owner_and_its_clones_re_enter_at_once_with_the_same_token() {
    let (nodes, redlock) = deployment(3).await;
    let owner = redlock.owner();
    let outer = ok(owner.lock("r", HOUR)).await;
    let token = ok(outer.fencing_token()).await;
    let _waiter = spawn(redlock.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    nodes.iter().for_each(Server::freeze);
    for request in [owner.lock("r", HOUR), owner.clone().try_lock("r", HOUR)] {
        assert_eq!(ok(ok(request).await.fencing_token()).await, token);
    }
}

#[tokio::test]
async fn other_owners_and_plain_locks_of_the_same_client_are_excluded() {
    let (_nodes, redlock) = deployment(3).await;
    let owner = redlock.owner();
    let _guard = ok(owner.lock("a", HOUR)).await;
    refused(redlock.owner().try_lock("a", HOUR)).await;
    refused(redlock.try_lock("a", HOUR)).await;
    let _plain = ok(redlock.lock("b", HOUR)).await;
    refused(owner.try_lock("b", HOUR)).await;
    refused(owner.lock("b", HOUR).wait_at_most(ms(50))).await;
}

#[tokio::test]
async fn the_lock_is_released_with_its_last_guard_in_any_order() {
    let (nodes, redlock) = deployment(3).await;
    let (owner, mut newest) = (redlock.owner(), 0);
    for last in 0..3 {
        let mut guards = join_all((0..3).map(|_| ok(owner.lock("r", HOUR)))).await;
        let last = guards.remove(last);
        ok(guards.remove(0).release()).await;
        drop(guards);
        refused(redlock.try_lock("r", HOUR)).await;
        let token = ok(last.fencing_token()).await;
        assert!(token > std::mem::replace(&mut newest, token));
        ok(last.release()).await;
        until_clean(&nodes).await;
    }
}

#[tokio::test]
async fn re_entry_can_lengthen_the_lease_and_never_shortens_it() {
    let (nodes, redlock) = deployment(1).await;
    let owner = redlock.owner();
    let outer = ok(owner.lock("r", HOUR).fixed()).await;
    for request in [owner.lock("r", 3 * HOUR), owner.lock("r", SECOND).fixed()] {
        drop(ok(request).await);
        assert!(outer.validity().min(time_left(&nodes[0], "r")) > 2 * HOUR);
    }
    let brief = ok(owner.lock("r", HOUR).hold_at_most(ms(100))).await;
    within(PATIENCE, brief.lost()).await;
    assert!(brief.validity().is_zero());
    assert!(outer.validity() > 2 * HOUR);
}

#[tokio::test]
async fn a_lease_is_renewed_for_as_long_as_one_of_its_guards_wants_that() {
    let (_nodes, redlock) = deployment(3).await;
    let owner = redlock.owner();
    let fixed = ok(owner.lock("r", SECOND).fixed()).await;
    let renewed = ok(owner.lock("r", SECOND)).await;
    assert!(timeout(ms(1300), fixed.lost()).await.is_err());
    drop(renewed);
    within(SECOND + SLACK, fixed.lost()).await;
}

#[tokio::test]
async fn a_loss_reaches_every_guard_and_the_next_call_starts_afresh() {
    let (nodes, redlock) = deployment(1).await;
    let owner = redlock.owner();
    let (outer, inner) = (ok(owner.lock("r", HOUR)).await, ok(owner.lock("r", HOUR)).await);
    let token = ok(outer.fencing_token()).await;
    on_all(&nodes, &["DEL", "r"]);
    let noticed = async { tokio::join!(outer.lost(), inner.extend(HOUR)).1 };
    assert_error!(within(PATIENCE, noticed).await, Error::Lost { .. });

    let fresh = ok(owner.lock("r", HOUR)).await;
    assert!(ok(fresh.fencing_token()).await > token);
    assert_error!(outer.release().await, Error::Lost { .. });
    assert_error!(inner.release().await, Error::Lost { .. });
    ok(fresh.release()).await;
}

#[tokio::test]
async fn calls_of_one_owner_that_start_together_all_get_in() {
    let (nodes, redlock) = deployment(3).await;
    let owner = redlock.owner();
    let tried = join_all((0..10).map(|_| ok(owner.try_lock("r", HOUR)))).await;

    let next = redlock.owner();
    let waiters = Vec::from_iter((0..10).map(|_| spawn(next.lock("r", HOUR))));
    until_queued(&nodes, "r", 1).await;
    // The others do not depend on the one that waits on the nodes.
    waiters[0].abort();
    sleep(ms(10)).await;
    drop(tried);
    assert_eq!(join_all(waiters).await.iter().flatten().count(), 9);
    until_clean(&nodes).await;
}

#[tokio::test]
async fn a_reentrant_lock_survives_a_rolling_restart() {
    let (nodes, redlock) = deployment(3).await;
    let owner = redlock.owner();
    let outer = ok(owner.lock("r", HOUR).fixed()).await;
    restart_in_turn(&nodes, &redlock).await;
    drop(ok(owner.try_lock("r", HOUR)).await);
    ok(outer.release()).await;
}
