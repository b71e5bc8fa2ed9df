//! Changing the number of nodes while locks are held.

use futures::future::join_all;
use redlock::{Error, NodeState, Problem, Redlock};
use redlock_harness::{Direction, Nodes, Server, eventually};

use crate::support::*;

/// A client that lists `urls`, of which `seats` vote and the rest are marked as spares.
async fn with_spares(urls: Vec<String>, seats: usize) -> Redlock {
    let redlock = Redlock::new(&urls).unwrap();
    until_voting(&redlock, seats).await;
    eventually("the spares are marked", async || {
        redlock.health().await.nodes.iter().all(|node| !node.blank)
    })
    .await;
    redlock
}

#[tokio::test]
async fn a_deployment_grows_and_shrinks_with_no_lease_lost_and_no_call_failed() {
    let nodes = Nodes::start(5);
    let urls = |count| nodes.urls()[..count].to_vec();
    drop(connect(fresh(), urls(1)).await);
    until_no_clients(&nodes).await;
    let (holder, worker) = (with_spares(urls(5), 1).await, with_spares(urls(5), 1).await);
    let guards = [ok(holder.lock("a", 2 * SECOND)).await, ok(holder.lock("b", HOUR).fixed()).await];
    let work = async {
        let mut token = 0;
        loop {
            refused(worker.try_lock("a", HOUR)).await;
            refused(worker.try_lock("b", HOUR)).await;
            let guard = ok(worker.try_lock("free", HOUR)).await;
            let next = ok(guard.fencing_token()).await;
            assert!(next > std::mem::replace(&mut token, next));
            ok(guard.release()).await;
        }
    };
    let resize = async {
        for count in [3, 5, 3, 2, 1] {
            ok(Redlock::new(urls(count)).unwrap().resize()).await;
            until_voting(&holder, count).await;
            let health = worker.health().await;
            assert_eq!(health.majority, count / 2 + 1);
        }
    };
    tokio::select! {
        _ = work => {}
        () = resize => {}
    }
    for guard in guards {
        ok(guard.release()).await;
    }
}

#[tokio::test]
async fn spares_count_towards_no_vote_loss_or_founding() {
    let (nodes, spares) = (founded(3).await, Nodes::start(2));
    let redlock = with_spares([spares.urls(), nodes.urls()].concat(), 3).await;
    assert_eq!(until_state(&redlock, 0, NodeState::Spare).await, Some(Problem::Spare));
    let guard = ok(redlock.lock("r", HOUR)).await;
    assert_eq!(redlock.status("r").await.unwrap().leases.len(), 1);
    spares.iter().chain(&nodes[..1]).for_each(Server::restart);
    until_everywhere(&nodes, "r").await;
    until_voting(&redlock, 3).await;
    assert_eq!(copies(&spares, "r"), 0);
    nodes[1..].iter().for_each(Server::kill);
    assert_error!(redlock.try_lock("free", HOUR).await, Error::NoQuorum { needed: 2, .. });
    drop(guard);
}

#[tokio::test]
async fn resize_names_a_running_client_that_lacks_the_new_nodes() {
    let (nodes, more) = (Nodes::start(3), Nodes::start(2));
    let behind = connect(fresh().label("behind"), nodes.urls()).await;
    let longer = with_spares([nodes.urls(), more.urls()].concat(), 3).await;
    let message = assert_error!(longer.resize().await, Error::WouldStrand { .. });
    assert_mentions(&message, &["behind"]);
    ok(ok(behind.try_lock("r", HOUR)).await.release()).await;
    drop(behind);
    eventually("it has gone", async || connections(&nodes[0]).len() == 1).await;
    ok(longer.resize()).await;
    ok(longer.resize()).await;
    until_voting(&longer, 5).await;
}

#[tokio::test]
async fn resize_refuses_to_drop_most_nodes_or_to_go_on_without_one() {
    let (nodes, more) = (founded(3).await, Nodes::start(1));
    let result = Redlock::new([nodes[0].url()]).unwrap().resize().await;
    assert_mentions(&assert_error!(result, Error::Invalid(_)), &["at least 2 of the 3"]);
    more[0].kill();
    let longer = Redlock::new([nodes.urls(), more.urls()].concat()).unwrap();
    assert_error!(longer.resize().await, Error::NoQuorum { needed: 4, .. });
    until_voting(&longer, 3).await;
}

#[tokio::test]
async fn a_resize_that_is_interrupted_at_its_first_mark_is_finished_by_another_client() {
    let (nodes, more) = (founded(3).await, Nodes::start(2));
    let all: Vec<&Server> = nodes.iter().chain(more.iter()).collect();
    let holder = with_spares(all.iter().map(|node| node.url()).collect(), 3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let links: Vec<_> = all.iter().map(|node| node.proxy()).collect();
    let operator = patient().build(links.iter().map(|link| link.url())).unwrap();
    until_voting(&operator, 3).await;
    links[1..].iter().for_each(|link| link.delay(ms(400)));
    let marked = || value(&nodes[0], MARK).is_some_and(|mark| mark.contains(r#""nodes":5"#));
    tokio::select! {
        result = operator.resize() => panic!("it was not interrupted: {result:?}"),
        () = eventually("one node is marked", async || marked()) => drop(links),
    }
    until_voting(&holder, 5).await;
    refused(holder.try_lock("r", HOUR)).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_longer_list_joins_the_deployment_though_its_spares_answer_first() {
    let (nodes, spares) = (founded(1).await, Nodes::start(2));
    let old = client(&nodes).await;
    let guard = ok(old.lock("r", HOUR)).await;
    let link = nodes[0].proxy();
    link.cut(Direction::Both);
    let urls = [vec![link.url()], spares.urls()].concat();
    let longer = Redlock::builder().node_timeout(HOUR).build(urls).unwrap();
    until_everywhere(&spares, MARK).await;
    link.heal();
    refused(longer.try_lock("r", HOUR)).await;
    until_state(&longer, 2, NodeState::Spare).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn locks_that_are_released_during_a_resize_do_not_come_back() {
    let nodes = Nodes::start(5);
    drop(connect(fresh(), nodes.urls()[..3].to_vec()).await);
    until_no_clients(&nodes).await;
    let links = Links::to(&nodes);
    let holder = with_spares(links.urls(), 3).await;
    let guards = join_all((0..300).map(|n| ok(holder.lock(format!("r{n}"), HOUR)))).await;
    links.delay(ms(2));
    let release = async {
        for guard in guards {
            drop(guard);
            tokio::time::sleep(ms(1)).await;
        }
    };
    tokio::join!(ok(holder.resize()), release);
    until_clean(&nodes).await;
}

#[tokio::test]
async fn a_single_node_is_replaced_by_growing_and_shrinking() {
    let (old, new) = (founded(1).await, Nodes::start(1));
    let holder = with_spares([old.urls(), new.urls()].concat(), 1).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    ok(holder.resize()).await;
    until_voting(&holder, 2).await;
    let moved = Redlock::new(new.urls()).unwrap();
    ok(moved.resize()).await;
    // A client with the longer list follows only while most of that list answers.
    until_voting(&holder, 1).await;
    old[0].kill();
    refused(moved.try_lock("r", HOUR)).await;
    ok(guard.release()).await;
}
