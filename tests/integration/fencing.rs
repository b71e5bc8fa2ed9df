//! Fencing tokens.

use futures::future::join_all;
use redlock::{Error, Redlock};
use redlock_harness::{Nodes, Server};

use crate::support::*;

/// What a node whose clock ran decades ahead leaves in its counter.
const FUTURE: u64 = 4_000_000_000_000_000;

async fn next_token(redlock: &Redlock) -> u64 {
    let guard = ok(redlock.lock("r", HOUR)).await;
    let token = ok(guard.fencing_token()).await;
    ok(guard.release()).await;
    token
}

fn set_counter(nodes: &[Server], number: u64) {
    on_all(nodes, &["SET", "__redlock:fence", &number.to_string()]);
}

#[tokio::test]
async fn tokens_rise_in_the_order_of_the_holders_across_clients() {
    let nodes = Nodes::start(5);
    let newest = std::cell::Cell::new(0);
    let task = async |redlock: &Redlock| {
        for _ in 0..20 {
            let guard = ok(redlock.lock("r", HOUR)).await;
            let token = ok(guard.fencing_token()).await;
            assert!(token > newest.replace(token));
        }
    };
    join_all(clients(&nodes, 4).await.iter().map(task)).await;
}

#[tokio::test]
async fn a_guard_has_one_token_however_often_it_asks() {
    let (_nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    let (first, second) = tokio::join!(ok(guard.fencing_token()), ok(guard.fencing_token()));
    ok(guard.extend(2 * HOUR)).await;
    assert_eq!([second, ok(guard.fencing_token()).await], [first; 2]);
}

#[tokio::test]
async fn a_reservation_beside_the_token_is_no_rival_but_another_token_is() {
    let (nodes, redlock) = deployment(1).await;
    for (key, other) in [("a", "rlk1:0:x?1.1.1?00:1@host/"), ("b", "rlk1:0:x:00:1@host/")] {
        // A repair leaves a key so, when it copies the token to a node that has something else on it.
        let guard = ok(redlock.lock(key, HOUR)).await;
        let (token, set) = (value(&nodes[0], key).unwrap(), format!("__redlock:set:{key}"));
        on_all(&nodes, &["ZADD", &set, "9999999999999", &token, "9999999999999", other]);
        on_all(&nodes, &["SET", key, "rlk1:0:x*", "KEEPTTL"]);
        if other.contains('?') {
            ok(guard.fencing_token()).await;
        } else {
            assert!(tokio::time::timeout(ms(300), guard.fencing_token()).await.is_err());
        }
    }
}

#[tokio::test]
async fn a_lease_that_has_ended_gets_no_token() {
    let (nodes, redlock) = deployment(1).await;
    let expired = ok(redlock.lock("a", ms(300)).fixed()).await;
    expired.lost().await;
    assert_error!(expired.fencing_token().await, Error::Lost { .. });
    let displaced = ok(redlock.lock("b", HOUR)).await;
    on_all(&nodes, &["SET", "b", "theirs", "EX", "3600"]);
    assert_error!(displaced.fencing_token().await, Error::Lost { .. });
}

#[tokio::test]
async fn tokens_rise_across_shifting_majorities_after_one_clock_ran_ahead() {
    let nodes = Nodes::start(5);
    let (redlock, links) = linked(&nodes).await;
    set_counter(&nodes[..1], FUTURE);
    let mut newest = FUTURE;
    for majority in [[0, 1, 2], [2, 3, 4], [0, 1, 3], [1, 2, 4]] {
        links.reach_only(&majority);
        until_voting(&redlock, 3).await;
        let token = next_token(&redlock).await;
        assert!(token > newest, "{token} came after {newest}");
        newest = token;
    }
}

#[tokio::test]
async fn tokens_rise_across_restarts_of_every_node_after_the_clocks_went_back() {
    let (nodes, redlock) = deployment(3).await;
    set_counter(&nodes, FUTURE);
    let before = next_token(&redlock).await;
    restart_in_turn(&nodes, &redlock).await;
    assert!(next_token(&redlock).await > before);
}

#[tokio::test]
async fn tokens_rise_after_all_nodes_are_wiped() {
    let (nodes, redlock) = deployment(3).await;
    next_token(&redlock).await;
    let before = next_token(&redlock).await;
    drop(redlock);
    nodes.iter().for_each(Server::restart);
    assert!(next_token(&client(&nodes).await).await > before);
}

#[tokio::test]
async fn fencing_keeps_one_key_however_many_resources_ask() {
    let (nodes, redlock) = deployment(1).await;
    for name in ["a", "b", "c"] {
        ok(redlock.with_lock(name, HOUR, async |guard| ok(guard.fencing_token()).await)).await;
    }
    assert_eq!(nodes[0].keys("*fence*"), ["__redlock:fence"]);
    assert_eq!(passing_keys(&nodes[0]), [""; 0]);
}
