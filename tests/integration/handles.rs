//! Passing a lock to another process: `detach` and `resume`.

use std::fmt::Debug;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::FutureExt;
use futures::future::join_all;
use redlock::{Error, Guard, Handle, Loss, Redlock, Result};
use redlock_harness::{Direction, Nodes, PATIENCE, eventually};

use crate::support::*;

/// Detaches for an hour, and gives the handle as another process would read it.
async fn detached(guard: Guard) -> Handle {
    ok(guard.detach(HOUR)).await.to_string().parse().unwrap()
}

#[track_caller]
fn assert_lost<T: Debug>(result: Result<T>, expected: Loss) {
    assert_error!(result, Error::Lost { reason, .. } if *reason == expected);
}

#[tokio::test]
async fn a_detached_lock_outlives_its_client_and_renews_itself_once_resumed() {
    let (nodes, first) = deployment(3).await;
    let guard = ok(first.lock("a", SECOND)).await;
    let earlier = ok(guard.fencing_token()).await;
    let handle = detached(guard).await;
    first.shutdown().await;
    drop(first);
    until_no_clients(&nodes).await;
    assert!(nodes.iter().all(|node| time_left(node, "a") > HOUR / 2));
    assert_eq!(passing_keys(&nodes[0]), ["a"]);

    let second = client(&nodes).await;
    refused(second.try_lock("a", HOUR)).await;
    let guard = ok(second.resume(&handle, SECOND).label("worker")).await;
    assert_eq!((guard.resources(), guard.loss()), (vec!["a".to_owned()], None));
    assert!(ok(guard.fencing_token()).await > earlier);
    let short = async || nodes.iter().all(|node| time_left(node, "a") < 2 * SECOND);
    eventually("a crash would cost only the new TTL", short).await;
    tokio::time::sleep(SECOND + ms(100)).await;
    let held = second.try_lock("a", HOUR).await;
    assert_mentions(&assert_error!(held, Error::Held { .. }), &["worker"]);
    ok(guard.release()).await;
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn a_waiter_gets_in_neither_at_the_detach_nor_at_the_resume() {
    let (nodes, redlock) = deployment(3).await;
    // The second is in line before the first is granted, so the lease could pass straight to it.
    let mut calls = [(); 2].map(|()| redlock.lock("a", HOUR).into_future());
    let early = calls.each_mut().map(|call| call.now_or_never());
    let ([first, second], [granted, _]) = (calls, early);
    let waiter = tokio::spawn(second);
    let mut guard = match granted {
        Some(guard) => guard.unwrap(),
        None => ok(first).await,
    };
    for _ in 0..5 {
        let handle = detached(guard).await;
        // A node that saw the ticket before the first token has reserved the key for it.
        eventually("it waits", async || copies(&nodes, "__redlock:queue:a") >= 2).await;
        guard = ok(redlock.resume(&handle, HOUR)).await;
    }
    assert!(!waiter.is_finished());
    ok(guard.release()).await;
    drop(within(PATIENCE, waiter).await.unwrap().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn of_callers_that_resume_one_handle_exactly_one_succeeds() {
    let (nodes, redlock) = deployment(3).await;
    let rivals = clients(&nodes, 4).await;
    for round in 0..12 {
        if round == 8 {
            nodes[0].kill();
        }
        let guard = match round % 4 {
            0 => ok(redlock.lock("a", HOUR)).await,
            1 => ok(redlock.read("a", HOUR)).await,
            2 => ok(redlock.lock_all(["a", "b", "c"], HOUR)).await,
            _ => ok(redlock.read_all(["a", "b"], HOUR)).await,
        };
        let handle = detached(guard).await;
        let resume = |rival: &Redlock| tokio::spawn(rival.resume(&handle, HOUR).into_future());
        let results = within(PATIENCE, join_all(rivals.iter().chain(&rivals).map(resume))).await;
        let (mut won, lost): (Vec<_>, Vec<_>) =
            results.into_iter().map(|joined| joined.unwrap()).partition(Result::is_ok);
        assert_eq!(won.len(), 1, "round {round}: {lost:?}");
        lost.into_iter().for_each(|result| assert_lost(result, Loss::Resumed));
        refused(redlock.try_lock("a", HOUR)).await;
        ok(won.remove(0).unwrap().release()).await;
    }
}

#[tokio::test]
async fn an_expired_broken_or_used_handle_is_lost_and_touches_no_successor() {
    let (nodes, redlock) = deployment(3).await;
    let expired = ok(ok(redlock.lock("expired", HOUR)).await.detach(ms(50))).await;
    let broken = detached(ok(redlock.lock("broken", HOUR)).await).await;
    ok(redlock.break_lock("broken")).await;
    assert_lost(redlock.resume(&broken, HOUR).await, Loss::Broken);
    refused(redlock.try_lock("broken", HOUR)).await;
    ok(redlock.break_lock_now("broken")).await;
    let used = detached(ok(redlock.lock("used", HOUR)).await).await;
    drop(ok(redlock.resume(&used, HOUR)).await);

    for (handle, why) in [(expired, Loss::Expired), (broken, Loss::Broken), (used, Loss::Resumed)] {
        let name = &handle.resources()[0];
        let successor = ok(redlock.lock(name, HOUR)).await;
        until_everywhere(&nodes, name).await;
        let values = || Vec::from_iter(nodes.iter().map(|node| value(node, name)));
        let before = values();
        assert_lost(redlock.resume(&handle, SECOND).await, why);
        assert_eq!(values(), before);
        ok(successor.release()).await;
    }
}

/// A reader's handle in the format that docs/keys.md gives, whose token `nodes` have for an hour.
fn handle_that_ends(nodes: &Nodes, end: SystemTime) -> Handle {
    let (id, before) = ("D1a2b3c4d5e600000000000000000001", "A1a2b3c4d5e600000000000000000002");
    on_all(nodes, &["SET", "a", &format!("rlk1:0:r:{id}:7@web-1/"), "EX", "3600"]);
    let end = end.duration_since(UNIX_EPOCH).unwrap().as_millis();
    let json = format!(
        r#"{{"p":"","r":["a"],"k":"r","i":"{id}","h":"7@web-1/","o":["{before}"],"e":{end}}}"#
    );
    let sum = crc16::State::<crc16::XMODEM>::calculate(json.as_bytes()).to_be_bytes();
    format!("rlh1.{}", URL_SAFE_NO_PAD.encode([json.as_bytes(), &sum].concat())).parse().unwrap()
}

/// Runs `call` until one of its requests makes `reached` true, and stops it before the replies.
async fn run_until<F: Future<Output: Debug> + Unpin>(
    call: &mut F,
    links: &Links,
    reached: impl Fn() -> bool,
) {
    eventually("the call gets that far", async || {
        links.cut(Direction::Replies);
        let reached = reached();
        if !reached && let Some(result) = (&mut *call).now_or_never() {
            panic!("it ended early: {result:?}");
        }
        links.heal();
        reached
    })
    .await;
}

#[tokio::test]
async fn a_handle_is_refused_after_its_end_whatever_the_nodes_have() {
    let (nodes, redlock) = deployment(1).await;
    let handle = handle_that_ends(&nodes, SystemTime::now() - 6 * SECOND);
    assert_lost(redlock.resume(&handle, HOUR).await, Loss::Expired);
}

#[tokio::test]
async fn a_caller_that_stalls_past_the_handles_end_does_not_trust_its_receipt() {
    let nodes = founded(1).await;
    let (far, links) = distant(&nodes).await;
    // It is refused in two seconds.
    let handle = handle_that_ends(&nodes, SystemTime::now() - 3 * SECOND);
    let overdue = tokio::time::sleep(2 * SECOND + ms(300));
    let mut call = far.resume(&handle, HOUR).into_future();
    run_until(&mut call, &links, || copies(&nodes, "__redlock:set:a") > 0).await;
    overdue.await;
    assert_lost(within(PATIENCE, call).await, Loss::Expired);
}

#[tokio::test]
async fn a_resume_that_fails_at_its_receipt_leaves_the_handle_whole() {
    let (nodes, redlock) = deployment(1).await;
    let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
    let links = Links::to(&nodes);
    let far = connect(fresh().outage_timeout(SECOND), links.urls()).await;
    let mut call = far.resume(&handle, HOUR).hold_at_least(HOUR).into_future();
    run_until(&mut call, &links, || copies(&nodes, "__redlock:set:a") > 0).await;
    // Replies come in order, so after this one the call has that for its new token.
    drop(ok(far.lock("b", HOUR)).await);
    links.cut(Direction::Replies);
    assert_error!(within(PATIENCE, call).await, Error::NoQuorum { .. });
    links.heal();
    ok(ok(far.resume(&handle, HOUR)).await.release()).await;
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn hold_at_least_binds_only_a_resume_that_gives_a_guard() {
    let (nodes, redlock) = deployment(1).await;
    let (far, links) = distant(&nodes).await;
    let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
    let resume = |handle| far.resume(handle, HOUR).hold_at_least(HOUR).into_future();
    let is_resumed = || value(&nodes[0], "a").is_some_and(|token| token.contains(":x:C"));
    run_until(&mut resume(&handle), &links, is_resumed).await;
    until_gone(&nodes, "a").await;

    let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
    ok(ok(resume(&handle)).await.release()).await;
    assert!(time_left(&nodes[0], "a") > HOUR / 2);
}

#[tokio::test]
async fn hold_at_least_does_not_bind_a_cancelled_reentry() {
    let nodes = founded(1).await;
    let (far, links) = distant(&nodes).await;
    let owner = far.owner();
    let outer = ok(owner.lock("a", HOUR)).await;
    let mut inner = owner.lock("a", HOUR).hold_at_least(4 * HOUR).into_future();
    run_until(&mut inner, &links, || time_left(&nodes[0], "a") > 2 * HOUR).await;
    drop(inner);
    ok(outer.release()).await;
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn a_cancelled_detach_keeps_to_hold_at_least() {
    let nodes = founded(1).await;
    let (far, links) = distant(&nodes).await;
    let guard = ok(far.lock("a", HOUR).hold_at_least(HOUR)).await;
    let is_detached = || value(&nodes[0], "a").is_some_and(|token| token.contains(":x:D"));
    run_until(&mut Box::pin(guard.detach(4 * HOUR)), &links, is_detached).await;
    eventually("it is cut short", async || time_left(&nodes[0], "a") < 2 * HOUR).await;
    assert!(time_left(&nodes[0], "a") > HOUR / 2);
}

#[tokio::test]
async fn a_missed_release_of_the_detached_lease_does_not_block_its_handle() {
    let (nodes, redlock) = deployment(3).await;
    let (first, links) = linked(&nodes).await;
    let guard = ok(first.lock_all(["a", "b"], HOUR)).await;
    until_everywhere(&nodes, "a").await;
    until_everywhere(&nodes, "b").await;
    links.reach_only(&[0, 1]);
    let handle = detached(guard).await;
    links.sever();
    nodes[1].restart();
    eventually("the node is in", async || is_in(&nodes[1])).await;
    assert_eq!(copies(&nodes[1..2], "__redlock:set:b"), 1, "the repair copies both tokens");
    let guard = ok(redlock.resume(&handle, HOUR)).await;
    ok(guard.fencing_token()).await;
}

#[tokio::test]
async fn a_lease_that_is_lost_cannot_be_detached() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("a", HOUR)).await;
    ok(redlock.break_lock("a")).await;
    assert_lost(guard.detach(HOUR).await, Loss::Broken);
    let guard = ok(redlock.lock("a", ms(100)).fixed()).await;
    guard.lost().await;
    assert_eq!(guard.loss(), Some(Loss::Expired));
    assert_lost(guard.detach(HOUR).await, Loss::Expired);
    let guard = ok(redlock.lock("a", HOUR)).await;
    assert_error!(guard.detach(ms(0)).await, Error::Invalid(_));
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn a_permit_keeps_its_slot_and_a_reader_its_company() {
    let (nodes, redlock) = deployment(3).await;
    let (pool, other) = (redlock.semaphore("pool", 2), client(&nodes).await);
    let (permit, _second) = (ok(pool.acquire(HOUR)).await, ok(pool.acquire(HOUR)).await);
    let (slot, handle) = (permit.slot(), ok(permit.detach(HOUR)).await);
    refused(pool.try_acquire(HOUR)).await;
    assert_error!(other.semaphore("pool", 3).resume(&handle, HOUR).await, Error::Invalid(_));
    assert_error!(other.owner().resume(&handle, HOUR).await, Error::Invalid(_));
    let permit = ok(other.semaphore("pool", 2).resume(&handle, HOUR)).await;
    assert_eq!((permit.slot(), permit.resources()), (slot, vec!["pool".to_owned()]));
    refused(pool.try_acquire(HOUR)).await;
    ok(permit.release()).await;
    assert_eq!(ok(pool.acquire(HOUR)).await.slot(), slot);

    let stays = ok(redlock.read("a", HOUR)).await;
    let handle = detached(ok(redlock.read("a", HOUR)).await).await;
    ok(ok(other.resume(&handle, HOUR)).await.release()).await;
    refused(other.try_lock("a", HOUR)).await;
    ok(stays.release()).await;
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn an_owner_detaches_its_last_guard_and_can_reenter_what_it_resumes() {
    let (_nodes, redlock) = deployment(3).await;
    let (first, second) = (redlock.owner(), redlock.owner());
    let (outer, inner) = (ok(first.lock("a", HOUR)).await, ok(first.lock("a", HOUR)).await);
    assert_mentions(&assert_error!(inner.detach(HOUR).await, Error::Invalid(_)), &["other guards"]);
    let mut detaching = Box::pin(detached(outer));
    let early = (&mut detaching).now_or_never();
    refused(first.try_lock("a", HOUR)).await;
    let handle = if let Some(handle) = early { handle } else { detaching.await };

    let outer = ok(second.resume(&handle, HOUR)).await;
    let inner = ok(second.try_lock("a", HOUR)).await;
    assert_eq!(ok(outer.fencing_token()).await, ok(inner.fencing_token()).await);
}

#[tokio::test]
async fn hold_at_least_lengthens_a_detached_lock_and_does_not_block_its_resumer() {
    let (nodes, redlock) = deployment(1).await;
    let guard = ok(redlock.lock("a", SECOND).hold_at_least(HOUR)).await;
    let handle = ok(guard.detach(SECOND)).await;
    assert!(time_left(&nodes[0], "a") > HOUR / 2);
    drop(ok(redlock.resume(&handle, HOUR)).await);
}

#[tokio::test]
async fn a_handle_of_another_prefix_names_it() {
    let (nodes, redlock) = deployment(1).await;
    let jobs = connect(fresh().prefix("jobs:"), nodes.urls()).await;
    let handle = detached(ok(jobs.lock("a", HOUR)).await).await;
    let result = redlock.resume(&handle, HOUR).await;
    assert_mentions(&assert_error!(result, Error::Invalid(_)), &["\"jobs:\""]);
    drop(ok(jobs.resume(&handle, HOUR)).await);
}

#[tokio::test]
async fn a_handle_survives_the_repair_of_every_node_and_stays_used() {
    let (nodes, redlock) = deployment(3).await;
    let handle = detached(ok(redlock.read_all(["a", "b"], HOUR)).await).await;
    restart_in_turn(&nodes, &redlock).await;
    refused(redlock.try_lock("b", HOUR)).await;
    let _guard = ok(redlock.resume(&handle, HOUR)).await;
    restart_in_turn(&nodes, &redlock).await;
    assert_lost(redlock.resume(&handle, HOUR).await, Loss::Resumed);
}

/// Resumes `handle` out of reach of the third node, which keeps its token. `then` gets the guard.
async fn resume_without_the_third<T>(
    nodes: &Nodes,
    handle: &Handle,
    then: impl AsyncFnOnce(Guard) -> T,
) -> T {
    until_everywhere(nodes, "a").await;
    let links = Links::to(nodes);
    links.reach_only(&[0, 1]);
    let resumer = Redlock::new(links.urls()).unwrap();
    let result = then(ok(resumer.resume(handle, HOUR)).await).await;
    resumer.shutdown().await;
    result
}

#[tokio::test]
async fn a_used_handle_stays_used_when_a_repair_gives_its_token_a_majority_again() {
    let (nodes, redlock) = deployment(3).await;
    let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
    resume_without_the_third(&nodes, &handle, async |guard| ok(guard.release()).await).await;
    nodes[1].restart();
    eventually("the node is in", async || is_in(&nodes[1])).await;
    assert_eq!(copies(&nodes, "a"), 2);
    assert_lost(redlock.resume(&handle, HOUR).await, Loss::Resumed);
}

#[tokio::test]
async fn such_a_token_does_not_keep_the_next_handle_from_being_resumed() {
    let (nodes, redlock) = deployment(3).await;
    let first = detached(ok(redlock.lock("a", HOUR)).await).await;
    let second = resume_without_the_third(&nodes, &first, detached).await;
    nodes[1].restart();
    eventually("the node is in", async || is_in(&nodes[1])).await;
    let guard = ok(redlock.resume(&second, HOUR)).await;
    ok(guard.fencing_token()).await;
}

#[tokio::test]
async fn a_detached_lock_survives_a_majoritys_loss_on_the_one_node_that_has_it() {
    let (nodes, redlock) = deployment(3).await;
    let handle = ok(ok(redlock.semaphore("a", 1).acquire(HOUR)).await.detach(HOUR)).await;
    redlock.shutdown().await;
    drop(redlock);
    until_no_clients(&nodes).await;
    nodes[..2].iter().for_each(|node| node.restart());
    let redlock = Redlock::new(nodes.urls()).unwrap();
    refused(redlock.try_lock("a", HOUR)).await;
    drop(ok(redlock.resume(&handle, HOUR)).await);
}

#[tokio::test]
async fn a_handle_that_a_snapshot_brings_back_is_not_resumed_beside_a_holder() {
    let (nodes, redlock) = deployment(1).await;
    let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
    let snapshot = nodes[0].snapshot();
    let guard = ok(redlock.resume(&handle, HOUR)).await;
    nodes[0].restart_from(&snapshot);
    let again = within(PATIENCE, Redlock::new(nodes.urls()).unwrap().resume(&handle, HOUR)).await;
    assert_lost(again, Loss::Gone);
    ok(guard.extend(HOUR)).await;
}

#[tokio::test]
async fn a_cancelled_detach_releases_the_lock() {
    let nodes = founded(3).await;
    let (redlock, links) = distant(&nodes).await;
    let guard = ok(redlock.lock("a", HOUR)).await;
    links.cut(Direction::Replies);
    let beside = async || copies(&nodes, "__redlock:set:a") == 3;
    tokio::select! {
        result = guard.detach(HOUR) => panic!("{result:?}"),
        () = eventually("the handle's token is there", beside) => {}
    }
    links.heal();
    until_gone(&nodes, "a").await;
}

#[tokio::test]
async fn a_cancelled_resume_leaves_the_handle_whole_or_the_resource_free() {
    let (nodes, redlock) = deployment(3).await;
    let (far, _links) = distant(&nodes).await;
    // Each of its four rounds takes 5 ms.
    for after in (0..30).step_by(2) {
        let handle = detached(ok(redlock.lock("a", HOUR)).await).await;
        drop(tokio::time::timeout(ms(after), far.resume(&handle, HOUR)).await);
        far.shutdown().await;
        match within(PATIENCE, redlock.resume(&handle, HOUR)).await {
            Ok(guard) => ok(guard.release()).await,
            lost => assert_lost(lost, Loss::Resumed),
        }
        until_gone(&nodes, "a").await;
    }
}

#[tokio::test]
async fn the_most_names_pass_in_one_handle() {
    let (nodes, redlock) = deployment(1).await;
    let names = (0..redlock::limits::MAX_NAMES).map(|number| format!("n{number}"));
    let handle = detached(ok(redlock.lock_all(names, HOUR)).await).await;
    ok(ok(redlock.resume(&handle, HOUR)).await.release()).await;
    assert_eq!(nodes[0].keys("n*"), [""; 0]);
}

#[test]
fn the_blocking_api_passes_locks_and_permits() {
    let nodes = Nodes::start(1);
    let open = || redlock::blocking::Redlock::with_builder(fresh(), nodes.urls()).unwrap();
    let lock = open().lock("a", HOUR).label("first").wait().unwrap().detach(HOUR).unwrap();
    let permit = open().semaphore("b", 1).acquire(HOUR).wait().unwrap().detach(HOUR).unwrap();
    let redlock = open();
    let guard = redlock.owner().resume(&lock, HOUR).wait().unwrap();
    assert_eq!((guard.resources(), guard.loss()), (vec!["a".to_owned()], None));
    assert_eq!(redlock.semaphore("b", 1).resume(&permit, HOUR).wait().unwrap().slot(), 0);
    assert_lost(redlock.resume(&lock, HOUR).wait(), Loss::Resumed);
}

#[tokio::test]
async fn a_lease_that_is_put_back_in_a_resize_leaves_its_handles_token_and_no_other() {
    let (nodes, spare) = (founded(1).await, Nodes::start(1));
    let redlock = Redlock::new([nodes.urls(), spare.urls()].concat()).unwrap();
    let guard = ok(redlock.lock_all(["passing", "stale"], HOUR)).await;
    // Such a token has the lease's time, after a first digit of its own.
    let own = value(&nodes[0], "passing").unwrap().replace(":x:A", ":x:D");
    let other = format!("rlk1:0:x:D{:031}:1@a/", 0);
    on_all(&nodes, &["SET", "passing", &own, "KEEPTTL"]);
    on_all(&nodes, &["SET", "stale", &other, "KEEPTTL"]);
    // Other keys make the resize last until the holder has put its lease back.
    fill(&nodes[0], 50_000);
    ok(redlock.resize()).await;
    ok(guard.fencing_token()).await;
    ok(guard.release()).await;
    refused(redlock.try_lock("passing", HOUR)).await;
    let _free = ok(redlock.try_lock("stale", HOUR)).await;
}
