//! Lock and release under Sentinels and in a Cluster, beside plain nodes and beside rslock.

use redlock::Redlock;
use redlock_harness::{Cluster, Nodes, Sentinels};
use rslock::LockManager;

use crate::cycles::peer_cycles;
use crate::measure::{Runs, client, cycles, on_runtime, table, until_voting};

/// rslock knows nothing of Sentinels, so it is given the primary.
pub fn sentinel() {
    on_runtime(async {
        let group = Sentinels::start();
        compare(group.url(), 1, LockManager::new(vec![group.primary().url()])).await;
    });
}

/// In its cluster mode, rslock puts each lock on one shard. Ours is on three.
pub fn cluster() {
    on_runtime(async {
        let cluster = Cluster::start(3, 1);
        let peer = LockManager::new_cluster(vec![cluster.servers()[0].url()]).unwrap();
        compare(cluster.url(), 3, peer).await;
    });
}

async fn compare(url: String, nodes: usize, peer: LockManager) {
    let (redlock, servers) = (Redlock::new([url]).unwrap(), Nodes::start(nodes));
    let plain = client(servers.urls()).await;
    until_voting(&redlock, nodes).await;
    peer_cycles(&peer, 1).await;
    table("tasks | redlock /s | p50 | p99 | beside as many plain nodes | beside rslock");
    for tasks in [1, 16, 256] {
        let [mut ours, mut theirs, mut bare] = <[Runs; 3]>::default();
        for _ in 0..3 {
            ours.0.push(cycles(&redlock, tasks).await);
            bare.0.push(cycles(&plain, tasks).await);
            theirs.0.push(peer_cycles(&peer, tasks).await);
        }
        println!("| {tasks} | {ours} | {} | {} |", ours.beside(&bare), ours.beside(&theirs));
    }
}
