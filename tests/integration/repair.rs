//! Nodes that forget do not vote until the live leases are back on them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use redlock::{Error, Guard, NodeState, Problem, Redlock};
use redlock_harness::{Direction, Nodes, PATIENCE, Server, eventually};

use crate::support::*;

/// A fixed one-hour lease on "r" that only nodes 0 to 2 have, and whose holder is cut off.
async fn stranded_lease(nodes: &Nodes) -> Guard {
    let guard = crate::support::stranded_lease(nodes, &[0, 1, 2], "r").await;
    assert_eq!(copies(nodes, "r"), 3);
    guard
}

/// Node 2 has forgotten a stranded lease, so plain Redlock would let nodes 2 to 4 grant it again.
async fn assert_no_second_holder(rival: &Redlock, links: &Links) {
    let result = rival.try_lock("r", HOUR).await;
    assert!(problems(&result).contains(&Problem::AwaitingPeers), "{result:?}");
    until_state(rival, 2, NodeState::Repairing).await;
    links.restore();
    until_voting(rival, 5).await;
    links.reach_only(&[2, 3, 4]);
    until_voting(rival, 3).await;
    refused(rival.try_lock("r", HOUR)).await;
    ok(ok(rival.try_lock("free", HOUR)).await.release()).await;
}

async fn assert_new_rival_is_kept_out(nodes: &Nodes) {
    let links = Links::to(nodes);
    links.reach_only(&[2, 3, 4]);
    assert_no_second_holder(&Redlock::new(links.urls()).unwrap(), &links).await;
}

#[tokio::test]
async fn a_node_that_restarts_empty_makes_no_second_holder() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    nodes[2].restart();
    assert_new_rival_is_kept_out(&nodes).await;
    assert!(time_left(&nodes[2], "r") > HOUR - PATIENCE);
}

#[tokio::test]
async fn a_node_that_restarts_from_an_older_snapshot_makes_no_second_holder() {
    let nodes = founded(5).await;
    let snapshot = nodes[2].snapshot();
    let _lease = stranded_lease(&nodes).await;
    nodes[2].restart_from(&snapshot);
    assert_new_rival_is_kept_out(&nodes).await;
}

#[tokio::test]
async fn a_flushed_node_makes_no_second_holder() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    nodes[2].flush();
    assert_new_rival_is_kept_out(&nodes).await;
}

#[tokio::test]
async fn a_flush_under_a_connected_rival_makes_no_second_holder() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    let links = Links::to(&nodes);
    links.reach_only(&[2, 3, 4]);
    let rival = Redlock::new(links.urls()).unwrap();
    until_voting(&rival, 3).await;
    // The runtime is blocked meanwhile, so the rival's next round is the first to meet the flush.
    nodes[2].flush();
    assert_no_second_holder(&rival, &links).await;
}

#[tokio::test]
async fn another_server_behind_the_same_address_makes_no_second_holder() {
    let nodes = founded(5).await;
    let snapshot = nodes[2].snapshot();
    let _lease = stranded_lease(&nodes).await;
    let (rival, links) = linked(&nodes).await;
    // As after a failover to a replica that lagged.
    let stand_in = Server::start();
    stand_in.restart_from(&snapshot);
    links.reach_only(&[3, 4]);
    links[2].retarget(stand_in.port());
    assert_error!(rival.try_lock("r", HOUR).await, Error::NoQuorum { .. });
    links[0].retarget(nodes[0].port());
    until_voting(&rival, 4).await;
    assert_eq!(value(&stand_in, "r"), value(&nodes[0], "r"));
}

#[tokio::test]
async fn a_node_that_evicted_a_lock_between_two_checks_makes_no_second_holder() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    let set = |name, value| nodes[2].run::<()>(&["CONFIG", "SET", name, value]);
    set("maxmemory-policy", "volatile-lru");
    set("maxmemory", "1");
    until_gone(&nodes[2..], "r").await;
    set("maxmemory", "0");
    assert_new_rival_is_kept_out(&nodes).await;
}

#[tokio::test]
async fn a_vote_from_before_a_restart_does_not_count_after_the_repair() {
    let (nodes, rival) = deployment(3).await;
    let links = Links::to(&nodes);
    links.reach_only(&[0, 1]);
    let slow = patient().build(links.urls()).unwrap();
    until_voting(&slow, 2).await;
    // Node 0 grants and forgets. The same round reaches node 1 only after the repair has read it.
    links[1].cut(Direction::Requests);
    let attempt = tokio::spawn(slow.try_lock("r", HOUR).fixed().into_future());
    until_everywhere(&nodes[..1], "r").await;
    nodes[0].flush();
    eventually("node 0 is repaired", async || is_in(&nodes[0])).await;
    let (other, to_other) = linked(&nodes).await;
    to_other.reach_only(&[0, 2]);
    until_voting(&other, 2).await;
    let _guard = ok(other.try_lock("r", HOUR)).await;
    to_other.sever();
    links.heal();
    let result = within(PATIENCE, attempt).await.unwrap();
    assert!(result.is_err(), "two holders");
    drop(rival);
}

#[tokio::test]
async fn a_failed_attempt_that_is_copied_beside_a_lease_does_not_free_it() {
    // The two tokens tie on the nodes that can be read, and either may sort first.
    for id in ["0", "f"] {
        let nodes = founded(5).await;
        let _lease = stranded_lease(&nodes).await;
        let loser = format!("rlk1:0:x:{}:1@host/", id.repeat(32));
        on_all(&nodes[3..], &["SET", "r", &loser, "PX", "700"]);
        nodes[2].restart();
        let links = Links::to(&nodes);
        links.reach_only(&[1, 2, 3, 4]);
        let rival = Redlock::new(links.urls()).unwrap();
        until_voting(&rival, 4).await;
        until_gone(&nodes[3..], "r").await;
        links.reach_only(&[2, 3, 4]);
        until_voting(&rival, 3).await;
        refused(rival.lock("r", HOUR).wait_at_most(ms(200))).await;
    }
}

#[tokio::test]
async fn an_idle_client_has_a_node_voting_again_within_two_seconds_whatever_the_ttl() {
    let (nodes, _idle) = deployment(3).await;
    let (holder, links) = linked(&nodes).await;
    let _guard = ok(holder.lock("r", 24 * HOUR).fixed()).await;
    links.sever();
    // A flush closes no connection, so it shows only at an idle client's next heartbeat.
    for (forget, unnoticed) in
        [(Server::restart as fn(&Server), ms(0)), (Server::flush, 2 * SECOND)]
    {
        forget(&nodes[0]);
        within(unnoticed + 2 * SECOND, eventually("the node is in", async || is_in(&nodes[0])))
            .await;
        assert!(time_left(&nodes[0], "r") > 23 * HOUR);
    }
}

#[tokio::test]
async fn a_repair_of_many_pages_misses_no_lock() {
    let (nodes, redlock) = deployment(3).await;
    let names = (0..3000).map(|number| format!("r{number}"));
    let _guard = ok(redlock.lock_all(names, HOUR).fixed()).await;
    redlock.shutdown().await;
    nodes[0].restart();
    until_voting(&redlock, 3).await;
    assert_eq!(nodes[0].keys("r*").len(), 3000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_loses_no_lock_and_fails_no_call() {
    let (nodes, redlock) = deployment(5).await;
    let rival = client(&nodes).await;
    let renewed = ok(redlock.lock("renewed", 2 * SECOND)).await;
    let fixed = ok(redlock.lock("fixed", HOUR).fixed()).await;
    let done = std::sync::Arc::new(AtomicBool::new(false));
    let traffic = tokio::spawn({
        let done = done.clone();
        async move {
            while !done.load(SeqCst) {
                refused(rival.try_lock("renewed", HOUR)).await;
                refused(rival.try_lock("fixed", HOUR)).await;
                let guard = ok(rival.try_lock("free", HOUR)).await;
                ok(guard.fencing_token()).await;
                ok(guard.release()).await;
            }
        }
    });
    for _ in 0..3 {
        restart_in_turn(&nodes, &redlock).await;
    }
    done.store(true, SeqCst);
    traffic.await.unwrap();
    ok(renewed.release()).await;
    ok(fixed.release()).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn short_lived_clients_carry_on_one_anothers_repair_and_do_not_wait_for_it() {
    let nodes = founded(3).await;
    nodes[1..].iter().for_each(|node| fill(node, 2400));
    nodes[0].restart();
    let progress = || value(&nodes[0], "__redlock:repair");
    let mut lives = 0;
    while !is_in(&nodes[0]) {
        lives += 1;
        assert!(lives < 40, "the repair starts over each time");
        let (links, before) = (Links::to(&nodes), progress());
        links.delay(ms(10));
        let redlock = Redlock::new(links.urls()).unwrap();
        let _guard = ok(redlock.try_lock(format!("job:{lives}"), HOUR)).await;
        let advanced = async || progress() != before || is_in(&nodes[0]);
        eventually("the repair advances", advanced).await;
    }
    assert!(lives > 1, "the first client waited for the whole repair");
    assert_eq!(nodes[0].keys("job:1"), ["job:1"]);
}

#[tokio::test]
async fn a_call_that_needs_the_restarted_node_waits_for_its_repair() {
    let nodes = founded(2).await;
    nodes[0].restart();
    let redlock = Redlock::new(nodes.urls()).unwrap();
    ok(ok(redlock.try_lock("r", HOUR)).await.release()).await;
}

#[tokio::test]
async fn repair_copies_only_the_locks_of_its_own_prefix_and_touches_no_data() {
    let nodes = Nodes::start(3);
    let redlock = connect(Redlock::builder().prefix("[a]*:"), nodes.urls()).await;
    let _guard = ok(redlock.lock("r", HOUR)).await;
    let token = value(&nodes[1], "[a]*:r").or(value(&nodes[2], "[a]*:r")).unwrap();
    on_all(&nodes[1..], &["SET", "[a]*:string", "data"]);
    on_all(&nodes[1..], &["SET", "[a]*:session", "data", "EX", "3600"]);
    on_all(&nodes[1..], &["HSET", "[a]*:hash", "field", "data"]);
    on_all(&nodes[1..], &["SET", "a:outside", &token, "EX", "3600"]);
    nodes[0].flush();
    on_all(&nodes[..1], &["SET", "[a]*:own", "data", "EX", "3600"]);
    until_voting(&redlock, 3).await;
    assert_eq!(passing_keys(&nodes[0]), ["[a]*:own", "[a]*:r"]);
    assert_eq!(passing_keys(&nodes[1]).len(), 5);
}

#[tokio::test]
async fn a_snapshot_does_not_bring_released_locks_back() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    let snapshot = nodes[0].snapshot();
    ok(guard.release()).await;
    redlock.shutdown().await;
    nodes[0].restart_from(&snapshot);
    until_voting(&redlock, 3).await;
    assert_eq!(copies(&nodes, "r"), 0);
}

#[tokio::test]
async fn locks_released_during_a_repair_leave_no_copy() {
    let nodes = founded(3).await;
    // The holder cannot reach the node under repair, so only the repairer can remove the copies.
    let (holder, to_holder) = linked(&nodes).await;
    let names = (0..1000).map(|number| format!("r{number}"));
    let guard = ok(holder.lock_all(names, HOUR)).await;
    to_holder.reach_only(&[1, 2]);
    let (repairer, links) = distant(&nodes).await;
    links.delay(ms(40));
    nodes[0].restart();
    eventually("the copy has begun", async || !nodes[0].keys("r*").is_empty()).await;
    links.cut(Direction::Both);
    ok(guard.release()).await;
    links.delay(ms(0));
    links.heal();
    until_voting(&repairer, 3).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn a_repairer_that_stalls_does_not_admit_a_node_that_has_forgotten_again() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    on_all(&nodes, &["SET", "__redlock:fence", "1"]);
    let (repairer, links) = distant(&nodes).await;
    links[2].delay(ms(60));
    nodes[2].restart();
    // The counter is the last thing to be copied, so the write that is held up is the admission.
    until_everywhere(&nodes, "__redlock:fence").await;
    links[2].cut(Direction::Requests);
    nodes[2].flush();
    links[2].delay(ms(0));
    links[2].heal();
    eventually("the node is in", async || is_in(&nodes[2])).await;
    until_voting(&repairer, 5).await;
    assert_eq!(value(&nodes[2], "r"), value(&nodes[0], "r"));
}

#[tokio::test]
async fn a_read_only_client_repairs_nothing() {
    let nodes = founded(3).await;
    nodes[0].restart();
    let observer = Redlock::builder().read_only().build(nodes.urls()).unwrap();
    until_state(&observer, 0, NodeState::Repairing).await;
    assert_error!(observer.lock("r", HOUR).await, Error::Invalid(_));
    assert_error!(observer.reset().await, Error::Invalid(_));
    observer.shutdown().await;
    assert!(nodes[0].keys("*").is_empty());
}

#[tokio::test]
async fn the_largest_minority_can_forget_at_once_for_odd_and_even_counts() {
    for (count, forgetful) in [(2, 1), (3, 1), (4, 2), (5, 2)] {
        let nodes = founded(count).await;
        let links = Links::to(&nodes);
        links.reach_only(&Vec::from_iter(0..=count / 2));
        let _guard = ok(Redlock::new(links.urls()).unwrap().lock("r", HOUR).fixed()).await;
        links.sever();
        nodes[..forgetful].iter().for_each(Server::restart);
        let rival = client(&nodes).await;
        refused(rival.try_lock("r", HOUR)).await;
        assert!(copies(&nodes, "r") > count / 2);
    }
}

#[tokio::test]
async fn a_node_stays_out_while_another_librarys_lock_is_where_a_lease_must_go() {
    let nodes = founded(5).await;
    let _lease = stranded_lease(&nodes).await;
    nodes[2].restart();
    on_all(&nodes[2..3], &["SET", "r", "theirs", "EX", "3600"]);
    let redlock = Redlock::new(nodes.urls()).unwrap();
    let tried_again = async || calls(&nodes[2], "evalsha") > 20;
    eventually("the repair has been tried a few times", tried_again).await;
    assert!(!is_in(&nodes[2]));
    assert_eq!(value(&nodes[2], "r").unwrap(), "theirs");
    on_all(&nodes[2..3], &["DEL", "r"]);
    until_voting(&redlock, 5).await;
    assert_eq!(value(&nodes[2], "r"), value(&nodes[0], "r"));
}
