//! How long after the nodes' return locking resumes, when a majority of three has lost its data.

use std::time::{Duration, Instant};

use futures::future::join_all;
use redlock::{Error, Guard, Redlock};
use redlock_harness::{Nodes, Server};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::measure::{TTL, client, commands, ms, node_time, on_runtime, table};
use crate::repair::add_unrelated;
use crate::scale::{cpu_time, hold_many};

const COLUMNS: &str =
    "with | locking resumes after | leases lost | clients' CPU | nodes' CPU | commands";

/// All nodes restart empty under a thousand clients that have each taken a lock. First a tenth of
/// them still hold it, and then all.
pub fn clients() {
    table(COLUMNS);
    on_runtime(async {
        for holding in [100, 1_000] {
            let nodes = Nodes::start(3);
            let (rival, mut all, mut guards) = (client(nodes.urls()).await, Vec::new(), Vec::new());
            for number in 0..1_000 {
                let redlock = Redlock::new(nodes.urls()).unwrap();
                guards.push(redlock.lock(format!("held:{number}"), 3 * TTL).await.unwrap());
                guards.truncate(holding);
                all.push(redlock);
            }
            let restart = || restart_together(&nodes, Server::restart);
            let case = format!("1,000 clients, {holding} holding");
            measure(&case, &nodes, &rival, &guards, restart).await;
        }
    });
}

/// One client holds 100,000 leases, and all nodes restart empty.
pub fn leases() {
    table(COLUMNS);
    on_runtime(async {
        let nodes = Nodes::start(3);
        let (holder, rival) = (client(nodes.urls()).await, client(nodes.urls()).await);
        let guards = hold_many(&holder, 100_000, 3 * TTL).await;
        let restart = || restart_together(&nodes, Server::restart);
        measure("100,000 leases", &nodes, &rival, &guards, restart).await;
    });
}

/// Two nodes with 5,000,000 other keys each restart from disk.
pub fn keys() {
    table(COLUMNS);
    on_runtime(async {
        let nodes = Nodes::start(3);
        let (holder, rival) = (client(nodes.urls()).await, client(nodes.urls()).await);
        let snapshot = block_in_place(|| {
            add_unrelated(&nodes[0], 5_000_000);
            nodes[0].snapshot()
        });
        // The leases must outlast the loading.
        let guards = hold_many(&holder, 1_000, 30 * TTL).await;
        let restart = || restart_together(&nodes[..2], |node| node.restart_from(&snapshot));
        measure("5,000,000 other keys", &nodes, &rival, &guards, restart).await;
    });
}

fn restart_together(nodes: &[Server], start: impl Fn(&Server) + Sync) {
    nodes.iter().for_each(Server::kill);
    std::thread::scope(|scope| {
        for node in nodes {
            scope.spawn(|| start(node));
        }
    });
}

async fn measure(case: &str, nodes: &Nodes, rival: &Redlock, guards: &[Guard], restart: impl Fn()) {
    let work = || (cpu_time(), node_time(nodes), nodes.iter().map(commands).sum::<f64>());
    // By now the clients know of one another.
    sleep(Duration::from_secs(3)).await;
    block_in_place(restart);
    let (returned, before) = (Instant::now(), work());
    while let Err(error) = rival.try_lock("free", TTL).await {
        assert!(matches!(error, Error::NoQuorum { .. }), "{error}");
    }
    let (took, after) = (returned.elapsed(), work());

    let mut lost = guards.iter().filter(|guard| guard.validity().is_zero()).count();
    for page in Vec::from_iter(0..guards.len()).chunks(1_000) {
        let tries =
            page.iter().map(|name| rival.try_lock(format!("held:{name}"), TTL).into_future());
        lost += join_all(tries).await.iter().flatten().count();
    }
    let [took, clients, servers] = [took, after.0 - before.0, after.1 - before.1].map(ms);
    println!("| {case} | {took} | {lost} | {clients} | {servers} | {} |", after.2 - before.2);
    assert_eq!(lost, 0);
}
