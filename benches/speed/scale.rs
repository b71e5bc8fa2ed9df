//! Distant nodes, and many locks held at once.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use redlock::{Guard, Redlock};
use redlock_harness::Nodes;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;

use crate::measure::{Sample, TTL, client, ms, on_runtime, ping, resident, spread, table};

pub fn distance() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let proxies = nodes.proxies();
        proxies
            .iter()
            .zip([1, 1, 5, 50, 100])
            .for_each(|(proxy, ms)| proxy.delay(Duration::from_millis(ms)));
        let redlock = client(proxies.iter().map(|proxy| proxy.url()).collect()).await;
        let round_trip = tokio::task::block_in_place(|| ping(&proxies[2]));
        println!(
            "Nodes 1, 1, 5, 50 and 100 ms away. A PING to the third takes {}.\n",
            ms(round_trip)
        );
        table("tasks | acquires /s | p50 | p99");
        for tasks in [1, 16] {
            let began = Instant::now();
            let acquire = async |name: usize| {
                let asked = Instant::now();
                let guard = redlock.lock(name.to_string(), TTL).await.unwrap();
                let took = asked.elapsed();
                guard.release().await.unwrap();
                took
            };
            let times =
                stream::iter(0..200 * tasks).map(acquire).buffer_unordered(tasks).collect().await;
            println!("| {tasks} | {} |", Sample::new(times, began.elapsed()));
        }
    });
}

/// Locks `count` resources.
pub async fn hold_many(redlock: &Redlock, count: usize, ttl: Duration) -> Vec<Guard> {
    let lock = |name: usize| redlock.lock(format!("held:{name}"), ttl).into_future();
    stream::iter(0..count).map(lock).buffer_unordered(256).map(Result::unwrap).collect().await
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

pub fn holding() {
    const LOCKS: usize = 100_000;
    on_runtime(async {
        let nodes = Nodes::start(5);
        let redlock = client(nodes.urls()).await;
        let empty = resident();
        let guards = hold_many(&redlock, LOCKS, TTL).await;
        let (began, cpu) = (Instant::now(), cpu_time());
        sleep(2 * TTL).await;
        let share = (cpu_time() - cpu).div_duration_f64(began.elapsed());
        let each = (resident() - empty) / LOCKS;
        let mut listings = Vec::new();
        for _ in 0..3 {
            let began = Instant::now();
            assert_eq!(redlock.list().await.unwrap().len(), LOCKS);
            listings.push(began.elapsed().as_secs_f64());
        }
        let lost = guards.iter().filter(|guard| guard.validity().is_zero()).count();
        table("locks held for 20 s, TTL 10 s | lost | client CPU | memory each | `list` of all");
        println!(
            "| {LOCKS} | {lost} | {:.0}% of a core | {each} bytes | {} |",
            100.0 * share,
            spread(listings, 1, " s")
        );
    });
}
