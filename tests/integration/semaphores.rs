//! At most k permits, and all k in use.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures::future::join_all;
use redlock::{Error, Permit, Redlock};
use redlock_harness::{Nodes, PATIENCE};
use tokio::time::{sleep, timeout};

use crate::support::*;

fn slots(permits: &[Permit]) -> BTreeSet<usize> {
    permits.iter().map(Permit::slot).collect()
}

#[tokio::test]
async fn all_k_permits_can_be_in_use_each_on_its_own_slot_and_no_more() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 3).await;
    for k in [1, 2, 30] {
        let take = |redlock: &Redlock| ok(redlock.semaphore("s", k).try_acquire(HOUR));
        let mut permits = join_all(clients.iter().cycle().take(k).map(take)).await;
        assert_eq!(slots(&permits), BTreeSet::from_iter(0..k));
        refused(clients[0].semaphore("s", k).try_acquire(HOUR)).await;
        let freed = permits.remove(0);
        let slot = freed.slot();
        ok(freed.release()).await;
        assert_eq!(take(&clients[1]).await.slot(), slot);
        drop(permits);
        until_clean(&nodes).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_ten_hosts_that_try_in_the_same_instant_exactly_k_get_in() {
    let nodes = Nodes::start(5);
    let clients = clients(&nodes, 10).await;
    for round in 0..10 {
        let host = |redlock: &Redlock| {
            tokio::spawn(redlock.semaphore(format!("s{round}"), 3).try_acquire(HOUR).into_future())
        };
        let results = join_all(clients.iter().map(host)).await;
        let permits = Vec::from_iter(results.into_iter().flat_map(Result::unwrap));
        assert_eq!((permits.len(), slots(&permits).len()), (3, 3));
    }
}

#[tokio::test]
async fn shifting_majorities_do_not_admit_more_than_k() {
    // Each node sees only two of the three callers, so counting on each node would let all in.
    let nodes = Nodes::start(3);
    let mut results = Vec::new();
    for majority in [[0, 1], [1, 2], [0, 2]] {
        let (redlock, links) = linked(&nodes).await;
        links.reach_only(&majority);
        until_voting(&redlock, 2).await;
        results.push((redlock.semaphore("s", 2).try_acquire(HOUR).await, links));
    }
    assert!(results[0].0.is_ok() && results[1].0.is_ok(), "{:?}", results[1].0);
    assert_error!(results[2].0, Error::Held { .. });
}

#[tokio::test]
async fn under_constant_demand_slots_are_never_shared_and_everyone_is_served() {
    let nodes = Nodes::start(3);
    let (clients, in_use) = (clients(&nodes, 4).await, RefCell::new(BTreeSet::new()));
    let task = async |redlock: &Redlock| {
        for _ in 0..10 {
            let permit = ok(redlock.semaphore("s", 3).acquire(HOUR)).await;
            assert!(permit.slot() < 3 && in_use.borrow_mut().insert(permit.slot()));
            sleep(ms(2)).await;
            in_use.borrow_mut().remove(&permit.slot());
        }
    };
    within(PATIENCE, join_all(clients.iter().cycle().take(12).map(task))).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn waiters_get_permits_in_order_of_arrival() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 5).await;
    let acquire = |redlock: &Redlock| redlock.semaphore("s", 2).acquire(HOUR);
    let _kept = ok(acquire(&clients[0])).await;
    let (mut permit, mut waiters) = (ok(acquire(&clients[0])).await, Vec::new());
    for redlock in &clients {
        waiters.push(spawn(acquire(redlock)));
        until_queued(&nodes, "s", waiters.len()).await;
        sleep(ms(20)).await;
    }
    for waiter in waiters {
        ok(permit.release()).await;
        permit = waiter.await.unwrap();
    }
}

#[tokio::test]
async fn callers_that_disagree_about_k_get_an_error_until_the_permits_are_back() {
    let (nodes, redlock) = deployment(3).await;
    let permit = ok(redlock.semaphore("s", 2).acquire(HOUR)).await;
    for k in [1, 3] {
        let semaphore = redlock.semaphore("s", k);
        for request in [semaphore.acquire(HOUR), semaphore.try_acquire(HOUR)] {
            assert_error!(
                within(PATIENCE, request).await,
                Error::PermitsMismatch { ours, theirs: 2, .. } if *ours == k
            );
        }
    }
    ok(permit.release()).await;
    until_clean(&nodes).await;
    let _permit = ok(redlock.semaphore("s", 3).try_acquire(HOUR)).await;
}

#[tokio::test]
async fn the_last_of_a_thousand_permits_takes_a_few_rounds() {
    let (nodes, redlock) = deployment(1).await;
    let semaphore = redlock.semaphore("s", 1000);
    let mut permits = join_all((0..999).map(|_| ok(semaphore.acquire(HOUR)))).await;
    redlock.shutdown().await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    permits.push(ok(semaphore.try_acquire(HOUR)).await);
    assert!(scripts(&nodes[0]) + calls(&nodes[0], "set") <= 10);
    assert_eq!(slots(&permits).len(), 1000);
}

#[tokio::test]
async fn a_permit_is_renewed_and_a_crashed_holders_permit_comes_back() {
    let (nodes, redlock) = deployment(3).await;
    let (doomed, links) = linked(&nodes).await;
    let alive = ok(redlock.semaphore("s", 2).acquire(SECOND)).await;
    let crashed = ok(doomed.semaphore("s", 2).acquire(SECOND)).await;
    links.sever();
    let next = ok(redlock.semaphore("s", 2).acquire(HOUR)).await;
    assert!(crashed.validity().is_zero());
    assert_eq!(next.slot(), crashed.slot());
    assert!(timeout(ms(300), alive.lost()).await.is_err());
}

#[tokio::test]
async fn permits_survive_a_rolling_restart() {
    let (nodes, redlock) = deployment(3).await;
    let semaphore = redlock.semaphore("s", 2);
    let permits = join_all([(); 2].map(|()| ok(semaphore.acquire(HOUR).fixed()))).await;
    restart_in_turn(&nodes, &redlock).await;
    refused(semaphore.try_acquire(HOUR)).await;
    join_all(permits.into_iter().map(|permit| ok(permit.release()))).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn an_acquire_that_is_cancelled_in_either_round_leaves_nothing() {
    let nodes = founded(3).await;
    let (redlock, links) = distant(&nodes).await;
    for key in ["s", "__redlock:slot:0:s"] {
        links.delay(ms(100));
        tokio::select! {
            biased;
            () = until_everywhere(&nodes, key) => {}
            result = redlock.semaphore("s", 1).acquire(HOUR).into_future() => drop(result),
        }
        until_clean(&nodes).await;
    }
}

#[tokio::test]
async fn a_lock_on_the_name_and_the_permits_exclude_each_other() {
    let (_nodes, redlock) = deployment(3).await;
    let permit = ok(redlock.semaphore("s", 2).acquire(HOUR)).await;
    refused(redlock.try_lock("s", HOUR)).await;
    ok(permit.release()).await;
    let _guard = ok(redlock.lock("s", HOUR)).await;
    refused(redlock.semaphore("s", 2).try_acquire(HOUR)).await;
}

#[tokio::test]
async fn try_acquire_does_not_give_up_when_one_round_for_a_slot_fails() {
    let (nodes, redlock) = deployment(3).await;
    let all_but_slots = ["resetkeys", "~s", "~__redlock:[^s]*", "~__redlock:set:*"];
    on_all(&nodes, &[&["ACL", "SETUSER", "default"], &all_but_slots[..]].concat());
    let start = std::time::Instant::now();
    let result = redlock.semaphore("s", 1).try_acquire(HOUR).await;
    assert!(matches!(result, Err(Error::NoQuorum { .. })), "{result:?}");
    assert!(start.elapsed() >= ms(300), "it gave up at once");
}

#[tokio::test]
async fn permits_take_the_same_modifiers_and_rising_fencing_tokens() {
    let (_nodes, redlock) = deployment(3).await;
    let (semaphore, start) = (redlock.semaphore("s", 1), std::time::Instant::now());
    let hung = ok(semaphore.acquire(HOUR).hold_at_most(ms(600))).await;
    let token = ok(hung.fencing_token()).await;
    let quick = ok(semaphore.acquire(HOUR).hold_at_least(ms(400))).await;
    assert!(hung.validity().is_zero() && ok(quick.fencing_token()).await > token);
    ok(quick.release()).await;
    let _last = ok(semaphore.acquire(HOUR)).await;
    assert!(start.elapsed() >= SECOND);
    refused(semaphore.acquire(HOUR).wait_at_most(ms(50))).await;
}

#[tokio::test]
async fn a_permit_is_lost_with_its_slot() {
    let (nodes, redlock) = deployment(3).await;
    let permit = ok(redlock.semaphore("s", 1).acquire(SECOND)).await;
    on_all(&nodes, &["SET", "__redlock:slot:0:s", "theirs", "EX", "3600"]);
    within(SECOND + SLACK, permit.lost()).await;
    assert_error!(permit.release().await, Error::Lost { resource, .. } if resource == "s");
}

#[tokio::test]
async fn work_runs_under_a_permit_and_is_cancelled_when_that_is_lost() {
    let (nodes, redlock) = deployment(1).await;
    let semaphore = redlock.semaphore("s", 2);
    let first = ok(semaphore.acquire(HOUR)).await;
    let work = semaphore.acquire(HOUR).run(async |permit| {
        refused(semaphore.try_acquire(HOUR)).await;
        permit.slot()
    });
    assert_eq!(ok(work).await, 1 - first.slot());
    let endless = async |_: &redlock::Permit| std::future::pending::<()>().await;
    let cut = semaphore.try_acquire(HOUR).hold_at_most(ms(50)).run(endless);
    assert_error!(within(redlock_harness::PATIENCE, cut).await, Error::Lost { .. });
    drop(first);
    until_clean(&nodes).await;
}

#[tokio::test]
async fn permits_that_are_renewed_together_share_the_work_on_their_key() {
    let (nodes, redlock) = deployment(1).await;
    let semaphore = redlock.semaphore("s", 1000);
    let permits = join_all((0..200).map(|_| ok(semaphore.acquire(HOUR)))).await;
    redlock.health().await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    join_all(permits.iter().map(|permit| ok(permit.extend(2 * HOUR)))).await;
    assert!(calls(&nodes[0], "pexpireat") <= 2 * scripts(&nodes[0]));
    assert!(time_left(&nodes[0], "s") > HOUR && time_left(&nodes[0], "__redlock:set:s") > HOUR);
}
