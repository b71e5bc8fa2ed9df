//! Nodes that can evict keys.

use redlock::{NodeState, Problem, Redlock};
use redlock_harness::{Nodes, Server, eventually};
use tokio::task::JoinSet;

use crate::support::*;

fn evicting(count: usize) -> Nodes {
    let args = ["--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"];
    Server::builder().args(args).start_many(count)
}

/// Has a node evict every key with a TTL, and then run `after`, with nothing in between.
fn evict_and(node: &Server, after: &[&[&str]]) {
    let set = |name, value| ["CONFIG", "SET", name, value];
    let mut commands = redis::pipe();
    commands.cmd("SET").arg(["cached", "1", "EX", "3600"].as_slice());
    let limit = [set("maxmemory-policy", "volatile-lru"), set("maxmemory", "1")];
    let (wait, lift): (&[&str], _) = (&["PING"], set("maxmemory", "1gb"));
    for command in [&limit[0], &limit[1], wait, wait, &lift].iter().chain(after) {
        commands.cmd(command[0]).arg(&command[1..]);
    }
    commands.exec(&mut node.connect().unwrap()).unwrap();
}

/// Has a node evict every key with a TTL. It stays able to evict.
pub fn evict(node: &Server) {
    evict_and(node, &[]);
}

const RESET: &[&str] = &["CONFIG", "RESETSTAT"];

fn keep_evicting(nodes: &Nodes, which: &[usize]) -> JoinSet<()> {
    let evictor = |&node: &usize| {
        let mut connection = nodes[node].connect().unwrap();
        nodes[node].run::<()>(&["CONFIG", "SET", "maxmemory", "8mb"]);
        async move {
            for number in 0.. {
                let mut set = redis::cmd("SET");
                set.arg(format!("cached:{number}")).arg(vec![0_u8; 1 << 20]).arg("EX").arg(3600);
                let _ = set.exec(&mut connection);
                tokio::time::sleep(ms(if number < 10 { 0 } else { 50 })).await;
            }
        }
    };
    which.iter().map(evictor).collect()
}

fn nonce(node: &Server) -> serde_json::Value {
    let mark: serde_json::Value = serde_json::from_str(&value(node, MARK).unwrap()).unwrap();
    mark["nonce"].clone()
}

#[tokio::test]
async fn nodes_that_can_evict_vote_by_default_without_config() {
    let nodes = evicting(3);
    on_all(&nodes, &["ACL", "SETUSER", "default", "-config"]);
    let redlock = client(&nodes).await;
    let before = nonce(&nodes[0]);
    for _ in 0..200 {
        ok(ok(redlock.try_lock("r", HOUR)).await.release()).await;
    }
    assert_eq!(nonce(&nodes[0]), before);
    assert_eq!(redlock.health().await.nodes[0].eviction_policy.as_deref(), Some("volatile-lru"));
}

/// The only node evicts a held lock while a rival keeps asking for it.
async fn assert_busy_rival_is_kept_out(nodes: &Nodes, after: &[&[&str]]) {
    let [holder, rival] = [client(nodes).await, client(nodes).await];
    let guard = ok(holder.lock("r", HOUR)).await;
    refused(rival.try_lock("r", HOUR)).await;
    let before = nonce(&nodes[0]);
    evict_and(&nodes[0], after);
    refused(rival.try_lock("r", HOUR)).await;
    assert_ne!(nonce(&nodes[0]), before);
    ok(guard.release()).await;
}

#[tokio::test]
async fn an_eviction_is_seen_before_the_next_vote_counts() {
    assert_busy_rival_is_kept_out(&evicting(1), &[]).await;
}

#[tokio::test]
async fn an_eviction_is_seen_though_the_statistics_are_reset() {
    assert_busy_rival_is_kept_out(&evicting(1), &[RESET]).await;
}

#[tokio::test]
async fn an_eviction_is_seen_at_once_on_a_node_that_had_only_a_memory_limit() {
    let nodes = Server::builder().args(["--maxmemory", "1gb"]).start_many(1);
    assert_busy_rival_is_kept_out(&nodes, &[]).await;
}

#[tokio::test]
async fn a_reset_hides_no_eviction_on_a_node_that_had_only_a_memory_limit() {
    let nodes = Server::builder().args(["--maxmemory", "1gb"]).start_many(1);
    assert_busy_rival_is_kept_out(&nodes, &[RESET]).await;
}

#[tokio::test]
async fn eviction_that_is_switched_on_under_an_open_connection_is_seen() {
    for after in [&[][..], &[RESET]] {
        let (nodes, rival) = deployment(3).await;
        let _lease = stranded_lease(&nodes, &[0, 1], "r").await;
        ok(ok(rival.lock("other", HOUR)).await.release()).await;
        evict_and(&nodes[1], after);
        tokio::time::sleep(ms(25)).await;
        refused(rival.try_lock("r", HOUR)).await;
        until_everywhere(&nodes[..2], "r").await;
    }
}

#[tokio::test]
async fn a_reset_of_statistics_is_seen_though_no_client_was_connected() {
    let nodes = evicting(3);
    let busy = client(&nodes).await;
    // The counters of the first contact would be passed again soon after the reset.
    fill(&nodes[1], 20_000);
    let recorded = async || {
        ok(ok(busy.lock("other", HOUR)).await.release()).await;
        let annex = value(&nodes[1], "__redlock:annex").unwrap();
        let annex: serde_json::Value = annex.split_once(' ').unwrap().1.parse().unwrap();
        annex["counters"]["commands"].as_u64() > Some(20_000)
    };
    eventually("the annex has the counters", recorded).await;
    busy.shutdown().await;
    drop(busy);
    until_no_clients(&nodes).await;
    let _lease = stranded_lease(&nodes, &[0, 1], "r").await;
    evict_and(&nodes[1], &[RESET, &["CONFIG", "SET", "maxmemory", "0"]]);
    fill(&nodes[1], 5_000);
    (0..100).for_each(|_| nodes[1].run(&["PING"]));
    refused(Redlock::new(nodes.urls()).unwrap().try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn a_reset_of_statistics_costs_a_node_that_cannot_evict_nothing() {
    let (nodes, redlock) = deployment(1).await;
    let before = nonce(&nodes[0]);
    nodes[0].run::<()>(RESET);
    until_voting(&redlock, 1).await;
    ok(ok(client(&nodes).await.lock("r", HOUR)).await.release()).await;
    assert_eq!(nonce(&nodes[0]), before);
}

#[tokio::test]
async fn a_node_that_keeps_evicting_holds_up_no_founding_and_stays_out_until_it_stops() {
    let nodes = evicting(3);
    let evictors = keep_evicting(&nodes, &[0]);
    let redlock = Redlock::new(nodes.urls()).unwrap();
    let _guard = ok(redlock.lock("r", HOUR)).await;
    let problem = until_state(&redlock, 0, NodeState::Refused).await;
    assert_eq!(problem, Some(Problem::Evicts("volatile-lru".into())));
    let out = nonce(&nodes[0]);
    tokio::time::sleep(SECOND).await;
    assert_eq!(nonce(&nodes[0]), out);

    drop(evictors);
    nodes[0].run::<()>(&["CONFIG", "SET", "maxmemory", "1gb"]);
    until_voting(&redlock, 3).await;
    assert_eq!(copies(&nodes, "r"), 3);
}

#[tokio::test]
async fn a_majority_that_keeps_evicting_is_an_error_with_the_fix_unless_the_user_opts_out() {
    let nodes = evicting(1);
    let redlock = client(&nodes).await;
    let _evictors = keep_evicting(&nodes, &[0]);
    until_state(&redlock, 0, NodeState::Refused).await;
    let message = within(SLACK, redlock.lock("r", HOUR)).await.unwrap_err().to_string();
    assert_mentions(&message, &["keeps evicting", "raise maxmemory", "noeviction"]);
    let reckless = connect(fresh().allow_eviction(), nodes.urls()).await;
    let _guard = ok(reckless.lock("r", HOUR)).await;
}
