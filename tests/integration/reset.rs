//! What `reset` refuses to do.

use redlock::{Error, Redlock};
use redlock_harness::Nodes;

use crate::support::*;

#[tokio::test]
async fn reset_refuses_to_strand_a_running_client_and_changes_nothing() {
    let (nodes, service) = deployment(3).await;
    let marks = || Vec::from_iter(nodes.iter().map(|node| value(node, MARK)));
    let before = marks();
    let operator = Redlock::new(&nodes.urls()[..2]).unwrap();
    assert_error!(operator.reset().await, Error::WouldStrand { .. });
    assert_eq!(marks(), before);
    ok(ok(service.try_lock("r", HOUR)).await.release()).await;
}

#[tokio::test]
async fn reset_names_the_holder_that_it_would_strand_unless_it_is_forced() {
    let nodes = founded(3).await;
    let _guard = stranded_lease(&nodes, &[0, 1, 2], "r").await;
    until_no_clients(&nodes).await;
    let operator = Redlock::new(&nodes.urls()[..2]).unwrap();
    let before = value(&nodes[0], MARK);
    let message = assert_error!(
        operator.reset().await,
        Error::WouldStrand { holders, .. } if holders.len() == 1
    );
    assert_mentions(&message, &[&format!("pid {}", std::process::id())]);
    assert_eq!(value(&nodes[0], MARK), before);
    ok(operator.force_reset()).await;
    refused(operator.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn reset_does_not_end_a_restart_delay_while_a_known_holder_is_silent() {
    let nodes = founded(3).await;
    let (holder, links) = linked(&nodes).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    links.sever();
    restart_together(&nodes[..2]);
    let operator = Redlock::builder().restart_delay(HOUR).build(nodes.urls()).unwrap();
    assert_mentions(&assert_error!(operator.reset().await, Error::NoQuorum { .. }), &["forget"]);
}

#[tokio::test]
async fn reset_does_not_end_a_restart_delay_while_the_one_node_with_data_is_away() {
    let nodes = founded(3).await;
    nodes[2].kill();
    restart_together(&nodes[..2]);
    let operator = Redlock::builder().restart_delay(HOUR).build(nodes.urls()).unwrap();
    assert_error!(operator.reset().await, Error::NoQuorum { .. });
}

#[tokio::test]
async fn reset_names_a_holder_of_which_the_nodes_that_stay_have_only_the_enrolment() {
    let (nodes, new) = (founded(3).await, Nodes::start(2));
    let (holder, links) = linked(&nodes).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    links.sever();
    until_no_clients(&nodes).await;
    on_all(&nodes, &["DEL", "r"]);
    let operator = Redlock::new([new.urls(), vec![nodes[2].url()]].concat()).unwrap();
    assert_error!(operator.reset().await, Error::WouldStrand { .. });
    // Then no node has a roster either.
    drop(operator);
    nodes[2].restart_from(&nodes[2].snapshot());
    let operator = Redlock::new([nodes[2].url()]).unwrap();
    assert_error!(operator.reset().await, Error::WouldStrand { .. });
}
