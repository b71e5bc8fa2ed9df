//! `redlock::testing`, as the tests of an application use it.

use std::time::Duration;

use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use redlock::store::{compare_and_set, fenced_get, fenced_get_shared, fenced_set, fenced_set_ex};
use redlock::testing::{Nodes, blocking};
use redlock::{Error, Loss, Redlock};
use tokio::time::{Instant, advance, sleep};

use crate::support::{HOUR, SECOND, assert_error, assert_mentions, ms, ok, refused, spawn};

const TTL: Duration = Duration::from_secs(10);

/// Sells one item, and gives how many are left. Paying takes a second.
async fn checkout(redlock: &Redlock, mut store: MultiplexedConnection) -> redlock::Result<u32> {
    let sale = redlock.lock("lock:stock", TTL).wait_at_most(3 * SECOND).run(async |guard| {
        let token = guard.fencing_token().await?;
        let stock: u32 = fenced_get(&mut store, "stock", token).await?.unwrap();
        sleep(SECOND).await;
        fenced_set(&mut store, "stock", stock - 1, token).await?;
        Ok(stock - 1)
    });
    sale.await?
}

#[tokio::test(start_paused = true)]
async fn a_test_reaches_every_outcome_of_a_handler() {
    let redlock = Redlock::in_memory();
    let nodes = Nodes::of(&redlock).unwrap();
    let mut store = ok(nodes.store()).await;
    store.set::<_, _, ()>("stock", 10).await.unwrap();
    let sell = async |redlock| checkout(redlock, ok(nodes.store()).await).await;

    let other = nodes.client();
    let (first, second) = tokio::join!(sell(&redlock), sell(&other));
    assert_eq!(first.unwrap() + second.unwrap(), 9 + 8);

    let rival = ok(nodes.hold("lock:stock")).await;
    assert_error!(sell(&redlock).await, Error::Held { holder: Some(_), .. });
    drop(rival);

    let lose = async {
        sleep(ms(500)).await;
        assert!(nodes.lose("lock:stock").await);
    };
    assert_error!(tokio::join!(sell(&redlock), lose).0, Error::Lost { reason: Loss::Gone, .. });

    nodes.remove_quorum();
    assert_error!(sell(&redlock).await, Error::NoQuorum { .. });
    nodes.restore_quorum();
    assert_eq!(ok(sell(&redlock)).await, 7);

    ok(fenced_get::<u32>(&mut store, "stock", u64::MAX)).await;
    assert_error!(sell(&redlock).await, Error::Stale { .. });
    assert_eq!(store.get::<_, u32>("stock").await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn the_first_lock_does_not_wait_whatever_the_settings_or_the_number_of_clients() {
    let builder = Redlock::builder().prefix("app:").restart_delay(HOUR);
    let no_password = |_| async { Err::<redlock::Credentials, _>("not in a test") };
    for count in [1, 4] {
        let nodes = Nodes::with_builder(builder.clone().credentials(no_password)).unwrap();
        let began = Instant::now();
        let locks = (0..count).map(|number| ok(nodes.client().try_lock(format!("{number}"), TTL)));
        let _guards = futures::future::join_all(locks).await;
        assert!(began.elapsed() <= ms(10), "{count} clients: {:?}", began.elapsed());
        assert!(nodes.lose("0").await && !nodes.lose("0").await);
    }
    assert_error!(Nodes::with_builder(builder.node_timeout(ms(0))), Error::Invalid(_));
}

#[tokio::test(start_paused = true)]
async fn leases_follow_the_paused_clock() {
    let nodes = Nodes::new();
    let (redlock, rival) = (nodes.client(), nodes.client());
    let renewed = ok(redlock.lock("renewed", TTL)).await;
    let _fixed = ok(redlock.lock("fixed", TTL).fixed()).await;
    let began = Instant::now();
    let _next = ok(rival.lock("fixed", TTL)).await;
    assert!((TTL - SECOND..TTL + SECOND).contains(&began.elapsed()));

    sleep(12 * TTL).await;
    refused(rival.try_lock("renewed", TTL)).await;
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| renewed.validity()).join().unwrap());
    assert!(elsewhere == renewed.validity() && !elsewhere.is_zero());

    advance(2 * TTL).await;
    assert_error!(renewed.release().await, Error::Lost { reason: Loss::Expired, .. });
}

#[tokio::test(start_paused = true)]
async fn a_lease_rides_out_a_short_outage_and_not_a_long_one() {
    let nodes = Nodes::new();
    let guard = ok(nodes.client().lock("r", TTL)).await;
    for (outage, survives) in [(TTL / 2, true), (TTL, false)] {
        nodes.remove_quorum();
        sleep(outage).await;
        assert_eq!(nodes.client().health().await.voting(), 1);
        nodes.restore_quorum();
        sleep(TTL).await;
        assert_eq!(!guard.validity().is_zero(), survives);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_kind_of_lease_can_be_lost_and_is_then_free_on_any_thread() {
    let nodes = Nodes::new();
    let redlock = nodes.client();
    let readers = [ok(redlock.read("a", HOUR)).await, ok(nodes.client().read("a", HOUR)).await];
    let both = ok(redlock.lock_all(["b", "c"], HOUR)).await;
    let permit = ok(redlock.semaphore("d", 1).acquire(HOUR)).await;
    let waiter = spawn(nodes.client().semaphore("d", 1).acquire(HOUR));
    let spared = ok(redlock.lock("e", HOUR)).await;
    for resource in ["a", "b", "d"] {
        assert!(nodes.lose(resource).await);
    }
    for guard in [&readers[0], &readers[1], &both, &permit] {
        assert_eq!(guard.validity(), Duration::ZERO);
    }
    let _all = ok(nodes.client().try_lock_all(["a", "b", "c"], HOUR)).await;
    let _next = waiter.await.unwrap();
    ok(spared.release()).await;
}

#[tokio::test(start_paused = true)]
async fn each_test_has_its_own_nodes_and_an_operators_calls_work_on_them() {
    let (redlock, apart) = (Redlock::in_memory(), Redlock::in_memory());
    let guards = [ok(redlock.try_lock("r", TTL)).await, ok(apart.try_lock("r", TTL)).await];
    assert_eq!(ok(redlock.list()).await.len(), 1);
    assert_eq!(ok(redlock.list_matching("[q-s]*", |_| {})).await.len(), 1);
    assert!(ok(redlock.survey()).await.all_vote() && redlock.health().await.all_vote());
    ok(redlock.break_lock("r")).await;
    guards[0].lost().await;
    assert_error!(guards[0].extend(TTL).await, Error::Lost { reason: Loss::Broken, .. });
    ok(guards[1].extend(TTL)).await;
}

#[tokio::test(start_paused = true)]
async fn a_lock_passes_between_clients_while_a_third_watches() {
    let nodes = Nodes::new();
    let mut watch = nodes.client().watch("r");
    let mut labels =
        async || Vec::from_iter(ok(watch.changed()).await.into_iter().map(|holder| holder.label));
    assert_eq!(labels().await, []);
    let guard = ok(nodes.client().lock("r", TTL).label("first")).await;
    assert_eq!(labels().await, [Some("first".into())]);
    let handle = ok(guard.detach(TTL)).await;
    let guard = ok(nodes.client().resume(&handle, TTL).label("second")).await;
    assert_eq!(labels().await, [Some("second".into())]);
    assert!(nodes.lose("r").await && guard.loss() == Some(Loss::Gone));
    assert_eq!(labels().await, []);
}

#[tokio::test(start_paused = true)]
async fn the_store_takes_every_helper_and_answers_a_mistake_with_an_error() {
    let store = &mut ok(Nodes::new().store()).await;
    let large = vec![7_u8; 1 << 20];
    ok(fenced_set_ex(store, "k", &large, HOUR, 1)).await;
    assert_eq!(ok(fenced_get_shared(store, "k", 2)).await, Some(large));
    sleep(25 * HOUR + SECOND).await;
    let keys = ["k", "k:__redlock:token", "k:__redlock:readers"];
    assert_eq!(store.exists::<_, usize>(&keys).await.unwrap(), 0);
    assert!(ok(compare_and_set(store, "k", None, 1)).await);

    for (words, cause) in [
        (&["HSET", "k", "a", "b"][..], "does not have `HSET k a b`"),
        (&["EVAL", "not lua", "0"], "compiling"),
        (&["EVAL", "return missing", "0"], "unknown global"),
        (&["EVAL", "return redis.call()", "0"], "does not have"),
        (&["EVAL", "return 1", "-1"], "Number of keys"),
    ] {
        let error = redis::cmd(words[0]).arg(&words[1..]).exec_async(store).await.unwrap_err();
        assert_mentions(&error.to_string(), &[cause]);
    }
    assert_eq!(redis::cmd("get").arg("k").query_async::<u8>(store).await.unwrap(), 1);
}

#[test]
fn a_blocking_program_has_the_same() {
    let redlock = redlock::blocking::Redlock::in_memory();
    let nodes = blocking::Nodes::of(&redlock).unwrap();
    let rival = nodes.hold("r").unwrap();
    assert_error!(redlock.try_lock("r", TTL).wait(), Error::Held { .. });
    drop(rival);
    let lost = redlock.lock("r", TTL).run(|_| assert!(nodes.lose("r")));
    assert_error!(lost, Error::Lost { .. });
    nodes.remove_quorum();
    assert_error!(redlock.try_lock("r", TTL).wait(), Error::NoQuorum { .. });
    nodes.restore_quorum();
    nodes.client().lock("r", TTL).wait().unwrap().release().unwrap();
}

#[test]
fn a_client_made_outside_a_runtime_serves_any() {
    let redlock = Redlock::in_memory();
    for _ in 0..2 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(ok(redlock.with_lock("r", TTL, async |_| ())));
    }
    let real = Redlock::new(["127.0.0.1:1"]).unwrap();
    assert_error!(Nodes::of(&real), Error::Invalid(_));
}
