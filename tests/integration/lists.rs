//! Clients whose node lists differ, replacing a node, and `reset`.

use redlock::{Error, Problem, Redlock};
use redlock_harness::{Nodes, Port, Server};

use crate::support::*;

#[tokio::test]
async fn other_names_and_another_order_for_the_same_servers_are_fine() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    let marks = || Vec::from_iter(nodes.iter().map(|node| value(node, MARK)));
    let (before, links) = (marks(), Links::to(&nodes));
    let other = connect(Redlock::builder(), links.urls().into_iter().rev().collect()).await;
    refused(other.try_lock("r", HOUR)).await;
    ok(guard.release()).await;
    let _guard = ok(other.try_lock("r", HOUR)).await;
    assert_eq!(marks(), before);
}

#[tokio::test]
async fn a_client_that_lists_a_subset_is_refused_and_disturbs_nobody() {
    let (nodes, redlock) = deployment(5).await;
    for ours in [1, 3, 4] {
        let subset = Redlock::new(&nodes.urls()[..ours]).unwrap();
        let result = within(SECOND + SLACK, subset.lock("r", HOUR)).await;
        assert!(problems(&result).contains(&Problem::OtherSize { ours, theirs: 5 }));
        assert_mentions(
            &result.unwrap_err().to_string(),
            &["the list that the other clients have"],
        );
        assert_eq!(redlock.health().await.voting(), 5);
    }
}

#[tokio::test]
async fn lists_with_one_node_swapped_never_both_hold_a_lock() {
    // The old list is {A, B, C} and the new one {A, B, D}: A and C share no node with B and D.
    let (nodes, spare) = (founded(3).await, Server::start());
    let (old, old_links) = linked(&nodes).await;
    old_links.reach_only(&[0, 2]);
    until_voting(&old, 2).await;
    let _before = ok(old.lock("before", HOUR).fixed()).await;
    old_links.sever();

    let to_a = nodes[0].proxy();
    let new = connect(Redlock::builder(), vec![to_a.url(), nodes[1].url(), spare.url()]).await;
    drop(to_a);
    until_voting(&new, 2).await;
    refused(new.try_lock("before", HOUR)).await;
    let _after = ok(new.try_lock("after", HOUR).fixed()).await;

    old_links.reach_only(&[0, 2]);
    let result = old.try_lock("after", HOUR).await;
    assert!(result.is_err(), "two holders");
    old_links.restore();
    until_voting(&old, 2).await;
    refused(old.try_lock("after", HOUR)).await;
}

fn latest_occupant(node: &Server) -> String {
    let mark: serde_json::Value = serde_json::from_str(&value(node, MARK).unwrap()).unwrap();
    let seats = mark["in"]["seats"].as_array().unwrap();
    seats.iter().max_by_key(|seat| seat[0].as_u64()).unwrap().to_string()
}

#[tokio::test]
async fn a_rolling_deploy_replaces_a_node_with_no_outage() {
    let (nodes, old) = deployment(3).await;
    let spare = Server::start();
    let guard = ok(old.lock("held", 2 * SECOND)).await;
    let new = Redlock::new([nodes[0].url(), nodes[1].url(), spare.url()]).unwrap();
    let work = async |redlock: &Redlock| {
        refused(redlock.try_lock("held", HOUR)).await;
        ok(ok(redlock.lock("free", HOUR)).await.release()).await;
    };
    // The replaced node runs on for longer than a truce, and must not take its seat back.
    tokio::join!(work(&old), work(&new), until_voting(&new, 3));
    let (began, newcomer) = (std::time::Instant::now(), latest_occupant(&nodes[0]));
    while began.elapsed() < 3 * SECOND {
        tokio::join!(work(&old), work(&new));
    }
    until_voting(&new, 3).await;
    assert_eq!(latest_occupant(&nodes[0]), newcomer);
    ok(guard.release()).await;
    drop(old);
    nodes[2].kill();
    until_voting(&new, 3).await;
    nodes[0].kill();
    ok(ok(new.lock("held", HOUR)).await.release()).await;
}

#[tokio::test]
async fn a_list_with_no_majority_of_any_deployment_is_refused_until_reset_joins_them() {
    let (first, second) = (founded(3).await, founded(3).await);
    let urls = [first[0].url(), second[0].url()];
    let mixed = Redlock::new([&urls[..], &[Port::reserve().url()]].concat()).unwrap();
    let result = mixed.try_lock("r", HOUR).await;
    assert!(problems(&result).contains(&Problem::MixedDeployments), "{result:?}");
    // The node that is away may have leases which these two lack.
    assert_error!(mixed.reset().await, Error::NoQuorum { needed: 3, .. });
    ok(mixed.force_reset()).await;
    until_voting(&mixed, 2).await;
}

#[tokio::test]
async fn a_node_of_another_deployment_does_not_halt_a_seated_majority() {
    let (nodes, other) = (founded(3).await, founded(3).await);
    let (redlock, links) = linked(&nodes).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    links[2].retarget(other[0].port());
    until_everywhere(&other[..1], "r").await;
    until_voting(&redlock, 3).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn reset_changes_the_number_of_nodes_and_keeps_the_locks() {
    let (nodes, more) = (Nodes::start(3), Nodes::start(2));
    let (old, links) = linked(&nodes).await;
    let guard = ok(old.lock("r", HOUR).fixed()).await;
    let mut token = ok(guard.fencing_token()).await;
    links.sever();
    for urls in [[nodes.urls(), more.urls()].concat(), more.urls()] {
        let redlock = Redlock::new(&urls).unwrap();
        assert_error!(redlock.reset().await, Error::WouldStrand { .. });
        ok(redlock.force_reset()).await;
        until_voting(&redlock, urls.len()).await;
        refused(redlock.try_lock("r", HOUR)).await;
        let next = ok(ok(redlock.lock("free", HOUR)).await.fencing_token()).await;
        assert!(next > std::mem::replace(&mut token, next));
        redlock.shutdown().await;
    }
    links.restore();
    assert_error!(old.try_lock("free", HOUR).await, Error::NoQuorum { .. });
}

#[tokio::test]
async fn reset_serves_an_operator_who_has_lost_too_many_nodes_for_good() {
    let (nodes, redlock) = deployment(3).await;
    let _guard = ok(redlock.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    nodes[1].restart();
    nodes[2].kill();
    let message = assert_error!(redlock.try_lock("free", HOUR).await, Error::NoQuorum { .. });
    assert_mentions(&message, &["reset"]);
    // Only the operator can know that no lease is on the other two alone.
    assert_error!(redlock.reset().await, Error::NoQuorum { .. });
    ok(redlock.force_reset()).await;
    let _free = ok(redlock.try_lock("free", HOUR)).await;
    refused(redlock.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn reset_changes_nothing_on_healthy_nodes_or_without_a_majority() {
    let (nodes, redlock) = deployment(3).await;
    let (before, dead) = (value(&nodes[0], MARK), [Port::reserve(), Port::reserve()]);
    ok(redlock.reset()).await;
    let cut_off = Redlock::new([nodes[0].url(), dead[0].url(), dead[1].url()]).unwrap();
    assert_error!(cut_off.reset().await, Error::NoQuorum { .. });
    assert_eq!(value(&nodes[0], MARK), before);
}

#[tokio::test]
async fn every_node_can_be_replaced_in_turn_after_it_died() {
    let (nodes, spares) = (Nodes::start(3), Nodes::start(3));
    let holder = client(&nodes).await;
    let guard = ok(holder.lock("r", HOUR).fixed()).await;
    let token = ok(guard.fencing_token()).await;
    let mut urls = nodes.urls();
    for (index, spare) in spares.iter().enumerate() {
        nodes[index].kill();
        urls[index] = spare.url();
        let redlock = Redlock::new(&urls).unwrap();
        refused(redlock.try_lock("r", HOUR)).await;
        until_voting(&redlock, 3).await;
    }
    let redlock = client(&spares).await;
    refused(redlock.try_lock("r", HOUR)).await;
    assert!(ok(ok(redlock.lock("free", HOUR)).await.fencing_token()).await > token);
}
