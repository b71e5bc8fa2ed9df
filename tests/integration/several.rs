//! One guard for several resources.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use futures::future::join_all;
use redlock::{Error, Redlock};
use redlock_harness::{Direction, Nodes, PATIENCE};
use tokio::time::{sleep, timeout};

use crate::support::*;

#[tokio::test]
async fn names_may_repeat_and_each_excludes_a_plain_lock() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock_all(["b", "a", "b", "c"], HOUR)).await;
    for name in ["a", "b", "c"] {
        refused(redlock.try_lock(name, HOUR)).await;
    }
    ok(guard.release()).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn it_gets_all_or_none_and_names_the_one_that_is_held() {
    let (nodes, redlock) = deployment(3).await;
    let _guard = ok(redlock.lock("b", HOUR)).await;
    let names = ["a", "b", "c"];
    for request in
        [redlock.try_lock_all(names, HOUR), redlock.lock_all(names, HOUR).wait_at_most(ms(100))]
    {
        assert_error!(request.await, Error::Held { resource, .. } if resource == "b");
        redlock.shutdown().await;
        assert_eq!(copies(&nodes, "a") + copies(&nodes, "c"), 0);
    }
}

#[tokio::test]
async fn callers_with_opposite_or_circular_orders_all_finish_and_never_overlap() {
    let nodes = Nodes::start(3);
    let (clients, in_use) = (clients(&nodes, 6).await, RefCell::new(HashSet::new()));
    let wishes: [&[&str]; 6] =
        [&["a", "b"], &["b", "a"], &["b", "c"], &["c", "a"], &["c", "b", "a"], &["b"]];
    let task = async |(redlock, names): (&Redlock, &[&'static str])| {
        for _ in 0..20 {
            let _guard = ok(redlock.lock_all(names, HOUR)).await;
            assert!(names.iter().all(|name| in_use.borrow_mut().insert(*name)));
            sleep(ms(1)).await;
            in_use.borrow_mut().retain(|name| !names.contains(name));
        }
    };
    within(PATIENCE, join_all(clients.iter().zip(wishes).map(task))).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn of_two_that_try_opposite_orders_together_one_wins() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 2).await;
    for round in 0..10 {
        let (a, b) = (format!("a{round}"), format!("b{round}"));
        let (first, second) = tokio::join!(
            clients[0].try_lock_all([&a, &b], HOUR),
            clients[1].try_lock_all([&b, &a], HOUR)
        );
        assert!(first.is_ok() != second.is_ok(), "{first:?} {second:?}");
    }
}

#[tokio::test]
async fn a_holder_of_one_name_can_still_take_another_that_a_waiter_wants() {
    let (nodes, redlock) = deployment(3).await;
    let (a, b) = (ok(redlock.lock("a", HOUR)).await, ok(redlock.lock("b", HOUR)).await);
    let waiter = spawn(client(&nodes).await.lock_all(["a", "b"], HOUR));
    until_queued(&nodes, "b", 1).await;
    ok(b.release()).await;
    drop((ok(redlock.lock("b", HOUR)).await, a));
    let _both = waiter.await.unwrap();
}

#[tokio::test]
async fn loops_on_the_single_names_do_not_starve_it() {
    let (nodes, redlock) = deployment(3).await;
    let (other, done) = (client(&nodes).await, Cell::new(false));
    let hog = async |(name, hold)| {
        while !done.get() {
            let _guard = ok(other.lock(name, HOUR)).await;
            sleep(ms(hold)).await;
        }
    };
    let all = async {
        for _ in 0..5 {
            sleep(ms(10)).await;
            drop(ok(redlock.lock_all(["a", "b", "c"], HOUR)).await);
        }
        done.set(true);
    };
    tokio::join!(join_all([("a", 7), ("b", 11), ("c", 13)].map(hog)), all);
}

#[tokio::test]
async fn a_hundred_free_names_take_one_round() {
    let nodes = founded(3).await;
    let (redlock, links) = distant(&nodes).await;
    // Every name reaches the nodes before any reply can come back.
    links.cut(Direction::Replies);
    let request = spawn(redlock.lock_all((0..100).map(|number| format!("r{number}")), HOUR));
    let sent = async || nodes.iter().all(|node| node.keys("r*").len() == 100);
    redlock_harness::eventually("all names are set", sent).await;
    // And those replies suffice: nothing more gets through.
    links.cut(Direction::Requests);
    let _guard = request.await.unwrap();
}

#[tokio::test]
async fn it_renews_as_one_and_is_lost_if_any_name_is() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock_all(["a", "b"], SECOND)).await;
    assert!(timeout(ms(1300), guard.lost()).await.is_err());
    assert_eq!(copies(&nodes, "a") + copies(&nodes, "b"), 6);
    on_all(&nodes, &["SET", "b", "theirs", "EX", "3600"]);
    within(SECOND + SLACK, guard.lost()).await;
    assert_error!(guard.release().await, Error::Lost { .. });
    until_gone(&nodes, "a").await;
    assert_eq!(copies(&nodes, "b"), 3);
}

#[tokio::test]
async fn it_is_repaired_and_fenced_like_any_lock() {
    let (nodes, redlock) = deployment(3).await;
    let token_of_b = async || ok(ok(redlock.lock("b", HOUR)).await.fencing_token()).await;
    let before = token_of_b().await;
    let guard = ok(redlock.lock_all(["a", "b"], HOUR).fixed()).await;
    restart_in_turn(&nodes, &redlock).await;
    refused(redlock.try_lock("b", HOUR)).await;
    let token = ok(guard.fencing_token()).await;
    ok(guard.release()).await;
    assert!(before < token && token < token_of_b().await);
}

#[tokio::test]
async fn waiters_for_a_name_that_stays_held_do_not_leave_another_idle_in_turn() {
    let (nodes, redlock) = deployment(1).await;
    let _stuck = ok(redlock.lock("stuck", HOUR)).await;
    let wish = |number| redlock.lock_all(["stuck", "free", &format!("own{number}")], HOUR);
    let _waiters = Vec::from_iter((0..20).map(wish).map(spawn));
    until_queued(&nodes, "stuck", 20).await;
    drop(within(ms(500) + SLACK, ok(redlock.lock("free", HOUR))).await);
    within(SLACK, until_gone(&nodes, "own19")).await;
}

/// The `SET`s for each name when 24 tasks of `clients` clients each take ten of fifty names.
async fn sets_for_overlapping_requests(clients: usize) -> usize {
    let nodes = Nodes::start(1);
    let clients = crate::support::clients(&nodes, clients).await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    let task = async |(task, redlock): (usize, &Redlock)| {
        let names = (0..10).map(|step| format!("r{}", (task * 7 + step * 3) % 50));
        ok(ok(redlock.lock_all(names, HOUR)).await.release()).await;
    };
    join_all(clients.iter().cycle().take(24).enumerate().map(task)).await;
    calls(&nodes[0], "set") / 240
}

#[tokio::test]
async fn overlapping_requests_of_one_client_wait_for_each_other_in_memory() {
    let each = sets_for_overlapping_requests(1).await;
    assert!(each <= 2, "{each} SETs a name");
}

#[tokio::test]
async fn overlapping_requests_of_many_clients_do_not_try_again_and_again() {
    // A first try, a reservation with its timer, and the grant make four.
    let each = sets_for_overlapping_requests(24).await;
    assert!(each <= 8, "{each} SETs a name");
}

#[tokio::test]
async fn a_request_does_not_wait_for_one_that_is_stuck_on_another_name() {
    let (nodes, redlock) = deployment(1).await;
    let _stuck = ok(redlock.lock_all(["stuck", "other"], HOUR)).await;
    let _waiter = spawn(redlock.lock_all(["stuck", "a"], HOUR));
    until_queued(&nodes, "stuck", 1).await;
    drop(within(ms(500) + SLACK, ok(redlock.lock_all(["a", "b"], HOUR))).await);
}
