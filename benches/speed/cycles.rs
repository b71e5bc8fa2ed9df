//! Lock and release on separate resources, beside rslock: on healthy nodes and on faulty ones.

use redlock::Redlock;
use redlock_harness::{Nodes, Server};
use rslock::LockManager;
use tokio::time::timeout;

use crate::measure::{
    RUN, RUNS, Runs, Sample, TTL, client, cycles, median, on_runtime, repeat, resident, spread,
    table, until_voting,
};
use crate::{chart, floor};

pub async fn peer_cycles(peer: &LockManager, tasks: usize) -> Sample {
    let peer = peer.clone();
    let step = move |name: String| {
        let peer = peer.clone();
        async move { peer.unlock(&peer.acquire_no_guard(name.as_bytes(), TTL).await.unwrap()).await }
    };
    repeat(tasks, step).await
}

async fn dropping(redlock: &Redlock, tasks: usize) -> Sample {
    let client = redlock.clone();
    let step = move |name| {
        let request = client.lock(name, TTL);
        async { drop(request.await.unwrap()) }
    };
    let sample = repeat(tasks, step).await;
    redlock.shutdown().await;
    sample
}

pub fn healthy() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let (redlock, peer) = (client(nodes.urls()).await, LockManager::new(nodes.urls()));
        peer_cycles(&peer, 1).await;
        table(
            "tasks | redlock /s | p50 | p99 | rslock /s | p50 | p99 | ratio | released by drop | raw sockets /s",
        );
        let mut groups = Vec::new();
        for tasks in [1, 16, 256] {
            let ([mut ours, mut theirs, mut dropped], mut raw) = (<[Runs; 3]>::default(), vec![]);
            for _ in 0..RUNS {
                ours.0.push(cycles(&redlock, tasks).await);
                theirs.0.push(peer_cycles(&peer, tasks).await);
                dropped.0.push(dropping(&redlock, tasks).await);
                raw.push(tokio::task::block_in_place(|| floor::rate(&nodes, tasks)));
            }
            let (ratio, by_drop) = (ours.beside(&theirs), dropped.beside(&theirs));
            let floor = spread(raw.clone(), 0, "");
            println!("| {tasks} | {ours} | {theirs} | {ratio} | {by_drop} | {floor} |");
            let title = format!("Lock and release, {tasks} at a time");
            let floor = Some(("raw sockets, no lock", median(raw)));
            groups.push(chart::Group::new(title, ours.rate(), theirs.rate(), floor));
        }
        chart::save("cycles", &groups);
    });
}

/// Each faulty run is paired with a healthy one, and the fault begins as the run does.
pub fn faulty() {
    type Action = fn(&Server);
    let faults: [(&str, Action, Action); 2] =
        [("dead", Server::kill, Server::restart), ("frozen", Server::freeze, Server::thaw)];
    on_runtime(async move {
        let nodes = Nodes::start(5);
        let (redlock, peer) = (client(nodes.urls()).await, LockManager::new(nodes.urls()));
        peer_cycles(&peer, 1).await;
        table("nodes | tasks | redlock /s | p50 | p99 | all healthy /s | rslock /s");
        for (name, start, end) in faults {
            for (count, tasks) in [(1, 1), (2, 256)] {
                let [mut healthy, mut ours, mut theirs] = <[Runs; 3]>::default();
                for _ in 0..3 {
                    healthy.0.push(cycles(&redlock, tasks).await);
                    nodes[..count].iter().for_each(start);
                    ours.0.push(cycles(&redlock, tasks).await);
                    theirs.0.extend(timeout(2 * RUN, peer_cycles(&peer, tasks)).await);
                    nodes[..count].iter().for_each(end);
                    until_voting(&redlock, 5).await;
                }
                let theirs = if theirs.0.len() == 3 { theirs.rates() } else { "stuck".into() };
                println!("| {count} {name} | {tasks} | {ours} | {} | {theirs} |", healthy.rates());
            }
        }
        nodes[..2].iter().for_each(Server::freeze);
        let mut memory = Vec::new();
        for _ in 0..20 {
            cycles(&redlock, 256).await;
            memory.push(resident() >> 20);
        }
        println!(
            "\nResident memory with 2 frozen, at 256 tasks: {} MiB after 5 s, {} MiB after 20 s.",
            memory[4], memory[19]
        );
    });
}
