//! What it costs that `INFO` follows every batch on nodes that can evict, or have replicas.

use redlock_harness::{Nodes, Server};

use crate::measure::{Runs, client, cycles, on_runtime, table};

pub fn run() {
    on_runtime(async {
        let limit = ["--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"];
        let kinds = [
            ("plain", Nodes::start(3)),
            ("can evict", Server::builder().args(limit).start_many(3)),
            ("with replicas", Nodes::start(3)),
        ];
        let replicas = Nodes::start(3);
        replicas.iter().zip(kinds[2].1.iter()).for_each(|(replica, node)| replica.follow(node));
        let clients = kinds.iter().map(|(_, nodes)| client(nodes.urls()));
        let clients = futures::future::join_all(clients).await;

        table("nodes | tasks | locks /s | beside plain");
        for tasks in [1, 256] {
            let mut runs = <[Runs; 3]>::default();
            for _ in 0..3 {
                for (redlock, runs) in clients.iter().zip(&mut runs) {
                    runs.0.push(cycles(redlock, tasks).await);
                }
            }
            for ((kind, _), own) in kinds.iter().zip(&runs).skip(1) {
                println!("| {kind} | {tasks} | {} | {} |", own.rates(), own.beside(&runs[0]));
            }
        }
    });
}
