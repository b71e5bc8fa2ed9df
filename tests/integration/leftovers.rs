//! What another list leaves behind: replaced nodes that still run, stale clients and stray marks.

use redlock::{Error, Problem, Redlock};
use redlock_harness::{Nodes, Server, eventually};

use crate::support::*;

/// The URLs of these of `servers`.
fn list(servers: &[Server], members: &[usize]) -> Vec<String> {
    members.iter().map(|&member| servers[member].url()).collect()
}

/// Runs a client until all nodes of its list vote, and then ends it.
async fn roll_out(servers: &[Server], members: &[usize]) {
    drop(connect(Redlock::builder(), list(servers, members)).await);
    until_no_clients(servers).await;
}

/// Asserts that a client gets no lock, though it tries for longer than a seat takes to change hands.
async fn assert_shut_out(stale: &Redlock) -> Result<redlock::Guard, Error> {
    let start = std::time::Instant::now();
    loop {
        let result = stale.try_lock("r", HOUR).await;
        assert_error!(result, Error::NoQuorum { .. });
        if start.elapsed() > 3 * SECOND {
            return result;
        }
        tokio::time::sleep(ms(50)).await;
    }
}

#[tokio::test]
async fn a_client_that_missed_two_swaps_is_refused_and_disturbs_nobody() {
    let servers = Nodes::start(5);
    roll_out(&servers, &[0, 1, 2]).await;
    roll_out(&servers, &[3, 1, 2]).await;
    let current = connect(Redlock::builder(), list(&servers, &[3, 4, 2])).await;
    let guard = ok(current.lock("r", 2 * SECOND)).await;
    let marks = || Vec::from_iter(servers[2..].iter().map(|node| value(node, MARK)));
    let before = marks();

    let stale = Redlock::new(list(&servers, &[0, 1, 2])).unwrap();
    let result = assert_shut_out(&stale).await;
    assert!(problems(&result).contains(&Problem::Superseded), "{result:?}");
    assert_eq!(marks(), before);
    assert_eq!(current.health().await.voting(), 3);
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_replaced_node_and_a_restarted_one_found_no_rival_deployment() {
    let servers = Nodes::start(4);
    roll_out(&servers, &[0, 1, 2]).await;
    roll_out(&servers, &[1, 2, 3]).await;
    let _guard = stranded_lease(&servers[1..], &[0, 2], "r").await;
    servers[1].restart();

    let stale = Redlock::new(list(&servers, &[0, 1, 2])).unwrap();
    let _ = assert_shut_out(&stale).await;
    drop(stale);
    let current = connect(Redlock::builder(), list(&servers, &[1, 2, 3])).await;
    refused(current.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn a_replaced_node_that_is_wiped_gets_no_seat_until_an_operator_brings_it_back() {
    let servers = Nodes::start(4);
    roll_out(&servers, &[0, 1, 2]).await;
    roll_out(&servers, &[3, 1, 2]).await;
    // Every node that saw the swap forgets it, one at a time.
    for node in 1..4 {
        servers[node].restart();
        roll_out(&servers, &[3, 1, 2]).await;
    }
    servers[0].restart();
    let before = value(&servers[1], MARK);
    let stale = Redlock::new(list(&servers, &[0, 1, 2])).unwrap();
    ok(ok(stale.lock("free", HOUR)).await.release()).await;
    let is_barred = async || stale.health().await.nodes[0].problem == Some(Problem::Displaced);
    eventually("the replaced node is turned away", is_barred).await;
    assert_eq!(value(&servers[1], MARK), before);

    ok(stale.resize()).await;
    until_voting(&stale, 3).await;
}

/// Asserts that a new client of all `nodes` locks at once, and that the first gets the lease on "r".
async fn assert_outvoted_and_repaired(nodes: &Nodes, urls: Vec<String>) {
    let redlock = Redlock::new(urls).unwrap();
    redlock.health().await;
    ok(ok(redlock.try_lock("free", HOUR)).await.release()).await;
    until_voting(&redlock, nodes.len()).await;
    assert_eq!(copies(nodes, "r"), nodes.len());
}

#[tokio::test]
async fn a_snapshot_from_before_the_number_of_nodes_changed_is_outvoted_and_repaired() {
    let nodes = Nodes::start(5);
    roll_out(&nodes, &[0, 1, 2]).await;
    let snapshot = nodes[0].snapshot();
    let redlock = Redlock::new(nodes.urls()).unwrap();
    ok(redlock.reset()).await;
    until_voting(&redlock, 5).await;
    let guard = ok(redlock.lock("r", 2 * SECOND)).await;
    until_everywhere(&nodes, "r").await;
    nodes[0].restart_from(&snapshot);
    assert_outvoted_and_repaired(&nodes, nodes.urls()).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_node_that_missed_a_reset_is_outvoted_and_repaired() {
    let nodes = Nodes::start(5);
    roll_out(&nodes, &[0, 1, 2]).await;
    let links = Links::to(&nodes);
    links.reach_only(&[1, 2, 3, 4]);
    let redlock = Redlock::new(links.urls()).unwrap();
    ok(redlock.reset()).await;
    until_voting(&redlock, 4).await;
    let _guard = ok(redlock.lock("r", HOUR)).await;
    until_everywhere(&nodes[1..], "r").await;
    assert_outvoted_and_repaired(&nodes, nodes.urls()).await;
}

#[tokio::test]
async fn a_node_that_missed_a_founding_under_other_names_is_repaired() {
    let nodes = founded(3).await;
    nodes[2].freeze();
    nodes[..2].iter().for_each(Server::restart);
    let urls = Vec::from_iter(nodes.urls().iter().map(|url| url.replace("127.0.0.1", "localhost")));
    let redlock = Redlock::new(&urls).unwrap();
    let _guard = ok(redlock.lock("r", HOUR)).await;
    nodes[2].thaw();
    assert_outvoted_and_repaired(&nodes, urls).await;
}

#[tokio::test]
async fn both_of_two_nodes_can_be_replaced_in_turn_under_a_lease() {
    let servers = Nodes::start(4);
    let _guard = stranded_lease(&servers[..2], &[0, 1], "r").await;
    for (gone, members) in [(0, [2, 1]), (1, [2, 3])] {
        servers[gone].kill();
        let redlock = connect(Redlock::builder(), list(&servers, &members)).await;
        refused(redlock.try_lock("r", HOUR)).await;
        ok(ok(redlock.lock("free", HOUR)).await.release()).await;
    }
}

#[tokio::test]
async fn two_lists_of_two_nodes_exclude_each_other_and_the_one_that_stays_works() {
    let servers = Nodes::start(3);
    let old = connect(Redlock::builder(), list(&servers, &[0, 1])).await;
    let guard = ok(old.lock("r", HOUR).fixed()).await;
    let new = Redlock::new(list(&servers, &[0, 2])).unwrap();
    let start = std::time::Instant::now();
    while start.elapsed() < 3 * SECOND {
        assert!(new.try_lock("r", HOUR).await.is_err(), "two holders");
        let both = tokio::join!(old.try_lock("other", SECOND), new.try_lock("other", SECOND));
        assert!(both.0.is_err() || both.1.is_err(), "two holders");
    }
    servers[1].kill();
    until_voting(&new, 2).await;
    refused(new.try_lock("r", HOUR)).await;
    ok(ok(new.lock("free", HOUR)).await.release()).await;
    drop(guard);
}
