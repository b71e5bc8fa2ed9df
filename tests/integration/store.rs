//! The helpers that check fencing tokens in the user's own Redis.

use std::time::Duration;

use futures::future::join_all;
use redis::aio::MultiplexedConnection;
use redlock::store::{compare_and_set, fenced_get, fenced_get_shared, fenced_set, fenced_set_ex};
use redlock::{Error, Redlock};
use redlock_harness::{Nodes, Server};

use crate::support::*;

async fn connection(server: &Server) -> MultiplexedConnection {
    let client = redis::Client::open(server.url()).unwrap();
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

#[tokio::test]
async fn a_holder_that_wakes_after_its_lease_cannot_undo_its_successors_update() {
    let ((_nodes, redlock), server) = (deployment(3).await, Server::start());
    let store = &mut connection(&server).await;
    let stalled = ok(redlock.lock("r", ms(500)).fixed()).await;
    let old = ok(stalled.fencing_token()).await;
    ok(fenced_set(store, "stock", 10, old)).await;

    let successor = ok(redlock.lock("r", HOUR)).await;
    let new = ok(successor.fencing_token()).await;
    assert_eq!(ok(fenced_get(store, "stock", new)).await, Some(10));
    // The successor has only read so far. A write that landed now would be lost under its own.
    assert_error!(
        fenced_set(store, "stock", 9, old).await,
        Error::Stale { token, newest, .. } if (*token, *newest) == (old, new)
    );
    assert_error!(fenced_get::<u32>(store, "stock", old).await, Error::Stale { .. });
    assert_eq!(value(&server, "stock").unwrap(), "10");
    ok(fenced_set(store, "stock", 9, new)).await;
    assert_eq!(value(&server, "stock").unwrap(), "9");
}

#[tokio::test]
async fn the_store_tells_apart_any_two_tokens() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    for (old, new) in [(0, 1), (9, 10), (1 << 53, (1 << 53) + 1), (u64::MAX - 1, u64::MAX)] {
        assert_eq!(ok(fenced_get::<String>(store, &format!("{old}"), old)).await, None);
        ok(fenced_set(store, &format!("{old}"), "new", new)).await;
        assert_error!(fenced_set(store, &format!("{old}"), "old", old).await, Error::Stale { .. });
    }
}

#[tokio::test]
async fn the_store_keeps_any_bytes_and_the_keys_ttl() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    server.run::<()>(&["SET", "k", "first", "EX", "3600"]);
    for bytes in [&b"\xff\0\r\n"[..], b""] {
        ok(fenced_set(store, "k", bytes, 1)).await;
        assert_eq!(ok(fenced_get(store, "k", 1)).await, Some(bytes.to_vec()));
    }
    assert!(ok(compare_and_set(store, "k", Some(""), "last")).await);
    assert!(time_left(&server, "k") > HOUR / 2);
}

const DAY: Duration = Duration::from_secs(24 * 3600);

#[tokio::test]
async fn the_tokens_of_a_value_that_expires_outlast_it_by_a_day() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    let companions = ["k:__redlock:token", "k:__redlock:readers"];
    let go_a_day_after = |ttl: Duration| {
        for key in companions {
            let left = time_left(&server, key);
            assert!(left <= DAY + ttl && left > DAY + ttl - HOUR / 2, "{key}: {left:?}");
        }
    };
    ok(fenced_set(store, "k", "lasting", 1)).await;
    ok(fenced_get_shared::<String>(store, "k", 2)).await;
    ok(fenced_set_ex(store, "k", "passing", HOUR, 3)).await;
    assert!((HOUR / 2..=HOUR).contains(&time_left(&server, "k")));
    go_a_day_after(HOUR);

    // A TTL that was given some other way counts too.
    server.run::<()>(&["EXPIRE", "k", "18000"]);
    ok(fenced_get_shared::<String>(store, "k", 4)).await;
    ok(fenced_set(store, "k", "kept", 5)).await;
    go_a_day_after(5 * HOUR);

    ok(fenced_set_ex(store, "k", "brief", ms(1), 6)).await;
    until_gone(std::slice::from_ref(&server), "k").await;
    assert_error!(fenced_set_ex(store, "k", "late", HOUR, 5).await, Error::Stale { newest: 6, .. });
    assert_eq!(ok(fenced_get::<String>(store, "k", 7)).await, None);
    go_a_day_after(Duration::ZERO);
    assert_error!(fenced_set_ex(store, "k", "v", Duration::ZERO, 8).await, Error::Invalid(_));
}

#[tokio::test]
async fn the_token_of_a_value_that_does_not_expire_stays_for_good() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    let token_lasts = || server.run::<i64>(&["PTTL", "k:__redlock:token"]) == -1;
    ok(fenced_get::<String>(store, "k", 1)).await;
    assert!(token_lasts());
    for end_of_ttl in ["DEL", "PERSIST"] {
        ok(fenced_set_ex(store, "k", "passing", HOUR, 1)).await;
        assert!(!token_lasts());
        server.run::<()>(&[end_of_ttl, "k"]);
        ok(fenced_set(store, "k", "lasting", 1)).await;
        assert!(token_lasts());
    }
}

#[tokio::test]
async fn a_store_key_of_another_type_is_an_error_and_is_left_alone() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    server.run::<()>(&["HSET", "k", "field", "precious"]);
    assert_error!(fenced_get::<String>(store, "k", 1).await, Error::Store(_));
    assert_error!(compare_and_set(store, "k", None, "v").await, Error::Store(_));
    assert_eq!(server.keys("*"), ["k"]);
}

#[tokio::test]
async fn compare_and_set_writes_only_over_the_expected_value() {
    let server = Server::start();
    let store = &mut connection(&server).await;
    for (expected, new, written) in [
        (Some(""), "a", false),
        (None, "b", true),
        (None, "c", false),
        (Some("a"), "d", false),
        (Some("b"), "e", true),
    ] {
        assert_eq!(ok(compare_and_set(store, "k", expected, new)).await, written);
        assert_eq!(value(&server, "k").as_deref() == Some(new), written);
    }
}

#[tokio::test]
async fn compare_and_set_loses_no_update_among_rivals() {
    let server = Server::start();
    let rival = async |_| {
        let (mut store, mut written) = (connection(&server).await, 0);
        while written < 25 {
            let seen: Option<u32> = redis::AsyncCommands::get(&mut store, "k").await.unwrap();
            let next = seen.unwrap_or(0) + 1;
            written += u32::from(ok(compare_and_set(&mut store, "k", seen, next)).await);
        }
    };
    join_all((0..8).map(rival)).await;
    assert_eq!(value(&server, "k").unwrap(), "200");
}

/// What each helper says to `key`.
async fn every_helper(server: &Server, key: &str) -> [redlock::Result<()>; 6] {
    let store = &mut connection(server).await;
    let present: Option<String> = server.try_run(&["GET", key]).unwrap_or_default();
    [
        fenced_set(store, key, "data", 1).await,
        fenced_set_ex(store, key, "data", HOUR, 1).await,
        fenced_get::<String>(store, key, 1).await.map(drop),
        fenced_get_shared::<String>(store, key, 1).await.map(drop),
        compare_and_set(store, key, present.as_deref(), "data").await.map(drop),
        compare_and_set(store, key, None, "data").await.map(drop),
    ]
}

#[tokio::test]
async fn the_key_of_any_kind_of_lock_under_any_prefix_is_refused_and_left_alone() {
    let nodes = Nodes::start(1);
    for prefix in ["", "a rather long prefix:"] {
        let redlock = connect(Redlock::builder().prefix(prefix), nodes.urls()).await;
        let mut guards = vec![ok(redlock.lock("lock", HOUR)).await];
        let mut permits = Vec::new();
        for suffix in ["", "s", "s"] {
            guards.push(ok(redlock.read(format!("reader{suffix}"), HOUR)).await);
            permits.push(ok(redlock.semaphore(format!("permit{suffix}"), 2).acquire(HOUR)).await);
        }
        let ticket = value(&nodes[0], &format!("{prefix}lock")).unwrap().replace(":x:", ":x?");
        on_all(&nodes, &["SET", &format!("{prefix}reserved"), &ticket, "EX", "3600"]);

        for name in ["lock", "reader", "readers", "permit", "permits", "reserved"] {
            let key = format!("{prefix}{name}");
            let before = value(&nodes[0], &key);
            for result in every_helper(&nodes[0], &key).await {
                assert_mentions(&assert_error!(result, Error::IsALock { .. }), &[&key, "prefix"]);
            }
            assert_eq!(value(&nodes[0], &key), before);
        }
    }
    assert!(nodes[0].keys("*:__redlock:token").is_empty());
}

#[tokio::test]
async fn the_librarys_own_keys_are_refused() {
    let server = Server::start();
    for key in [MARK, "app:__redlock:waiting", "__redlock:queue:k", "k:__redlock:token"] {
        for result in every_helper(&server, key).await {
            assert_mentions(&assert_error!(result, Error::Invalid(_)), &["reserved"]);
        }
    }
    assert!(server.keys("*").is_empty());
}

#[tokio::test]
async fn the_text_of_a_lock_is_stored_only_where_it_cannot_pass_for_one() {
    let (nodes, redlock) = deployment(1).await;
    let store = &mut connection(&nodes[0]).await;
    let _guard = ok(redlock.lock("r", HOUR)).await;
    let text = value(&nodes[0], "r").unwrap();
    ok(fenced_set(store, "lasting", &text, 1)).await;
    assert_eq!(ok(fenced_get(store, "lasting", 1)).await, Some(text.clone()));
    assert_error!(fenced_set_ex(store, "new", &text, HOUR, 1).await, Error::IsALock { .. });
    on_all(&nodes, &["SET", "expiring", "old", "EX", "3600"]);
    assert_error!(fenced_set(store, "expiring", &text, 1).await, Error::IsALock { .. });
    let swapped = compare_and_set(store, "expiring", Some("old"), &text).await;
    assert_error!(swapped, Error::IsALock { .. });
}

#[tokio::test]
async fn a_value_outlives_a_lock_of_its_name_that_is_on_other_nodes_or_comes_later() {
    let nodes = Nodes::start(3);
    let (redlock, links) = linked(&nodes).await;
    let store = &mut connection(&nodes[0]).await;
    links.reach_only(&[1, 2]);
    until_voting(&redlock, 2).await;
    let guard = ok(redlock.lock("k", HOUR)).await;
    ok(fenced_set(store, "k", "data", ok(guard.fencing_token()).await)).await;
    links.restore();
    until_voting(&redlock, 3).await;
    ok(guard.extend(2 * HOUR)).await;
    ok(guard.release()).await;

    for later in [redlock.try_lock("k", HOUR), redlock.try_read("k", HOUR)] {
        drop(later.await);
        let _ = redlock.break_lock_now("k").await;
    }
    on_all(&nodes[..1], &["DEL", MARK]);
    until_everywhere(&nodes, MARK).await;
    until_voting(&redlock, 3).await;
    assert_eq!(value(&nodes[0], "k").unwrap(), "data");
    assert_eq!(nodes[0].run::<i64>(&["PTTL", "k"]), -1);
}

#[tokio::test]
async fn readers_do_not_fence_each_other_out_and_still_stop_a_late_writer() {
    let ((_nodes, redlock), server) = (deployment(3).await, Server::start());
    let store = &mut connection(&server).await;
    let late =
        ok(redlock.with_lock("r", HOUR, async |guard| ok(guard.fencing_token()).await)).await;
    ok(fenced_set(store, "k", 1, late)).await;
    let readers = [ok(redlock.read("r", HOUR)).await, ok(redlock.read("r", HOUR)).await];
    let (first, second) =
        (ok(readers[0].fencing_token()).await, ok(readers[1].fencing_token()).await);
    for token in [second, first, second, first] {
        assert_eq!(ok(fenced_get_shared(store, "k", token)).await, Some(1));
        assert_error!(fenced_set(store, "k", 2, late).await, Error::Stale { .. });
    }
}

#[tokio::test]
async fn a_reader_is_stale_exactly_when_a_later_writer_has_been_there() {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    let (server, mut rng) = (Server::start(), StdRng::seed_from_u64(1));
    let store = &mut connection(&server).await;
    for key in (0..40).map(|number| format!("k{number}")) {
        let (mut writer, mut anyone) = (0, 0);
        for step in 0..12 {
            // Readers have the odd tokens and writers the even ones.
            let token: u64 = rng.random_range(step..step + 8);
            let (result, bar) = match token % 4 {
                0 => (fenced_set(store, &key, 1, token).await, anyone),
                2 => (fenced_get::<u8>(store, &key, token).await.map(drop), anyone),
                _ => (fenced_get_shared::<u8>(store, &key, token).await.map(drop), writer),
            };
            if token < bar {
                assert_error!(result, Error::Stale { newest, .. } if *newest == bar);
            } else {
                result.unwrap();
                anyone = anyone.max(token);
                writer = if token.is_multiple_of(2) { token } else { writer };
            }
        }
    }
}

#[tokio::test]
async fn any_key_works_on_a_cluster_and_tokens_under_the_plain_names_are_honoured() {
    // One shard refuses keys of different slots just as several do, and needs no routing client.
    let cluster = redlock_harness::Cluster::start(1, 0);
    let server = &cluster.servers()[0];
    let store = &mut connection(server).await;
    for key in ["stock:42", "{stock}:42", "a}b", "a{b", "{}", "{}{a}", "}{", "", "0", "é\n"] {
        server.run::<()>(&["SET", &format!("{key}:__redlock:token"), "7"]);
        assert_error!(fenced_set(store, key, 1, 6).await, Error::Stale { newest: 7, .. });
        ok(fenced_set(store, key, 1, 8)).await;
        assert_eq!(value(server, key).as_deref(), Some("1"), "{key}");
        assert_error!(fenced_get::<u8>(store, key, 7).await, Error::Stale { newest: 8, .. });
        for reader in [10, 9] {
            assert_eq!(ok(fenced_get_shared(store, key, reader)).await, Some(1));
        }
        assert_error!(fenced_set(store, key, 2, 9).await, Error::Stale { newest: 10, .. });
        assert!(ok(compare_and_set(store, key, Some(1), 2)).await);
        ok(fenced_set_ex(store, key, 3, HOUR, 11)).await;
    }
    assert_eq!(server.keys("stock:42:__redlock:token:{*}").len(), 1);
    assert!(time_left(server, &server.keys("stock:42:__redlock:token:{*}")[0]) > DAY);
}
