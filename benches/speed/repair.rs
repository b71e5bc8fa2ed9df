//! How long a restarted node takes to vote again, and the longest that repair occupies any node.

use std::time::{Duration, Instant};

use redis::Value;
use redlock_harness::{Nodes, Server};

use crate::measure::{client, ms, on_runtime, table, until_voting};
use crate::scale::hold_many;

fn add_unrelated(node: &Server, keys: usize) {
    let script = "for i = 1, ARGV[1] do redis.call('SET', 'user:' .. i, 'data') end";
    node.run::<()>(&["EVAL", script, "0", &keys.to_string()]);
}

/// How long each of the node's logged commands took.
fn commands(node: &Server) -> Vec<Duration> {
    let log: Vec<Vec<Value>> = node.run(&["SLOWLOG", "GET", "1000000"]);
    log.iter()
        .map(|entry| Duration::from_micros(redis::from_redis_value_ref(&entry[2]).unwrap()))
        .collect()
}

pub fn run() {
    on_runtime(async {
        table(
            "live locks | unrelated keys | votes again after | repair steps over 0.1 ms: p50 | p99 | longest",
        );
        for (locks, unrelated) in
            [(10_000, 0), (100_000, 0), (10_000, 100_000), (10_000, 1_000_000)]
        {
            let nodes = Server::builder()
                .args(["--slowlog-log-slower-than", "100", "--slowlog-max-len", "1000000"])
                .start_many(5);
            let nodes: &Nodes = &nodes;
            nodes[1..].iter().for_each(|node| add_unrelated(node, unrelated));
            let redlock = client(nodes.urls()).await;
            let _guards = hold_many(&redlock, locks, Duration::from_secs(3600)).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            nodes[0].kill();
            until_voting(&redlock, 4).await;
            nodes[1..].iter().for_each(|node| node.run::<()>(&["SLOWLOG", "RESET"]));
            nodes[0].restart();
            let began = Instant::now();
            until_voting(&redlock, 5).await;
            let took = began.elapsed();
            let mut steps: Vec<Duration> = nodes.iter().flat_map(commands).collect();
            steps.sort_unstable();
            assert_eq!(nodes[0].keys("held:*").len(), locks);
            let [p50, p99, longest] =
                [50, 99, 100].map(|percent| ms(steps[(steps.len() - 1) * percent / 100]));
            println!("| {locks} | {unrelated} | {} | {p50} | {p99} | {longest} |", ms(took));
        }
    });
}
