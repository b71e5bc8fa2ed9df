//! Long queues, each shape at one size and at ten times that.

use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use redlock::{Guard, Mode, Redlock};
use redlock_harness::{Nodes, Server};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::measure::{
    RUN, Sample, TTL, client, commands, ms, on_runtime, repeat, spread, table, until_voting,
};

const MODES: [(&str, Mode); 3] =
    [("writers", Mode::Exclusive), ("readers", Mode::Read), ("permits of 4", Mode::Permit(4))];

async fn take(redlock: &Redlock, name: &str, mode: Mode) -> Guard {
    match mode {
        Mode::Read => redlock.read(name, TTL).await.unwrap(),
        Mode::Permit(count) => redlock.semaphore(name, count).acquire(TTL).await.unwrap().into(),
        _ => redlock.lock(name, TTL).await.unwrap(),
    }
}

/// Holds `name` so that nobody gets it in `mode`.
async fn block(redlock: &Redlock, name: &str, mode: Mode) -> Vec<Guard> {
    match mode {
        Mode::Permit(count) => join_all((0..count).map(|_| take(redlock, name, mode))).await,
        _ => vec![take(redlock, name, Mode::Exclusive).await],
    }
}

/// `count` clients that have each taken a lock before. They share the nodes' cores, where a burst from
/// all of them would pass for a silent node, so their node timeout is long.
async fn used_clients(nodes: &Nodes, count: usize) -> Vec<Redlock> {
    let used = async |number: usize| {
        let redlock = Redlock::builder().node_timeout(TTL).build(nodes.urls()).unwrap();
        until_voting(&redlock, nodes.len()).await;
        take(&redlock, &format!("first:{number}"), Mode::Exclusive).await.release().await.unwrap();
        redlock
    };
    stream::iter(0..count).map(used).buffer_unordered(32).collect().await
}

async fn until_queued(node: &Server, name: &str, count: usize) {
    while node.run::<usize>(&["ZCARD", &format!("__redlock:queue:{name}")]) < count {
        sleep(Duration::from_millis(10)).await;
    }
}

/// The commands a second on `node`, once clients have had time to settle.
async fn steady_load(node: &Server, spell: Duration) -> f64 {
    sleep(Duration::from_millis(1500)).await;
    let (began, before) = (Instant::now(), commands(node));
    sleep(spell).await;
    (commands(node) - before) / began.elapsed().as_secs_f64()
}

/// Separate clients queue for one resource, and are then served.
pub fn clients() {
    on_runtime(async {
        table(
            "waiting | clients | commands /s for each, on one node | grants /s | commands a grant",
        );
        for count in [200, 2_000] {
            let nodes = Nodes::start(3);
            let (holder, node) = (client(nodes.urls()).await, &nodes[0]);
            let clients = used_clients(&nodes, count).await;
            println!(
                "| nobody | {count} | {:.1} | | |",
                steady_load(node, 4 * RUN).await / count as f64
            );
            for (what, mode) in MODES {
                let held = block(&holder, what, mode).await;
                let visit = |redlock: &Redlock| {
                    let redlock = redlock.clone();
                    async move { take(&redlock, what, mode).await.release().await.unwrap() }
                };
                let visits: JoinSet<()> = clients.iter().map(visit).collect();
                until_queued(node, what, count).await;
                let waiting = steady_load(node, 4 * RUN).await / count as f64;
                let (began, before) = (Instant::now(), commands(node));
                drop(held);
                visits.join_all().await;
                let rate = count as f64 / began.elapsed().as_secs_f64();
                let cost = (commands(node) - before) / count as f64;
                println!("| {what} | {count} | {waiting:.1} | {rate:.0} | {cost:.0} |");
            }
        }
    });
}

/// One client waits for many names, and locks another meanwhile.
pub fn waits() {
    on_runtime(async {
        table(
            "waits in one client | commands /s for each, on one node | its other locks: p50 | p99 | longest",
        );
        for count in [0, 10_000, 100_000] {
            let nodes = Nodes::start(3);
            let (holder, redlock) = (client(nodes.urls()).await, client(nodes.urls()).await);
            // Long leases keep their renewals out of the count.
            let hold = |name: usize| holder.lock(name.to_string(), 60 * TTL).into_future();
            let held: Vec<_> =
                stream::iter(0..count).map(hold).buffer_unordered(512).collect().await;
            assert!(held.iter().all(Result::is_ok));
            let wait = |name: usize| redlock.lock(name.to_string(), TTL).into_future();
            let mut waits: JoinSet<_> = (0..count).map(wait).collect();
            while nodes[0].run::<usize>(&["DBSIZE"]) < 2 * count {
                sleep(Duration::from_millis(10)).await;
            }
            // It takes in a refresh of the 10,000, and of some of the 100,000.
            let spell = if count == 0 { RUN } else { 28 * RUN };
            let (began, before, mut times) = (Instant::now(), commands(&nodes[0]), Vec::new());
            while began.elapsed() < spell {
                sleep(Duration::from_millis(20)).await;
                let asked = Instant::now();
                let _guard = redlock.lock("other", TTL).await.unwrap();
                times.push(asked.elapsed());
            }
            let load = (commands(&nodes[0]) - before) / began.elapsed().as_secs_f64();
            assert!(waits.try_join_next().is_none(), "a wait has ended");
            let each =
                if count == 0 { String::new() } else { format!("{:.2}", load / count as f64) };
            let longest = ms(*times.iter().max().unwrap());
            let Sample { p50, p99, .. } = Sample::new(times, spell);
            println!("| {count} | {each} | {} | {} | {longest} |", ms(p50), ms(p99));
        }
    });
}

/// Tasks take random sets of names, all at once or one by one in order.
pub fn overlaps() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        table(
            "64 tasks take | in clients | `lock_all` /s | commands a grant | sorted loop /s | commands a grant | ratio",
        );
        for (size, among, clients) in [(5, 100, 1), (50, 1_000, 1), (5, 100, 64), (50, 1_000, 64)] {
            let clients = used_clients(&nodes, clients).await;
            let run = async |at_once: bool| {
                let clients = clients.clone();
                let step = move |task: String| {
                    let task: usize = task.rsplit(':').next().unwrap().parse().unwrap();
                    let redlock = clients[task % clients.len()].clone();
                    let numbers = rand::seq::index::sample(&mut rand::rng(), among, size);
                    let mut names: Vec<_> = numbers.iter().map(|name| name.to_string()).collect();
                    names.sort();
                    async move {
                        let mut guards = Vec::new();
                        for names in names.chunks(if at_once { size } else { 1 }) {
                            guards.push(redlock.lock_all(names, TTL).await.unwrap());
                        }
                        let released = join_all(guards.into_iter().map(Guard::release)).await;
                        assert!(released.iter().all(Result::is_ok));
                    }
                };
                let (began, before) = (Instant::now(), commands(&nodes[0]));
                let rate = repeat(64, step).await.rate;
                [rate, (commands(&nodes[0]) - before) / (rate * began.elapsed().as_secs_f64())]
            };
            let mut runs = Vec::new();
            for _ in 0..3 {
                runs.push([run(true).await, run(false).await].concat());
            }
            let cells = [0, 1, 2, 3].map(|at| spread(runs.iter().map(|run| run[at]), 0, ""));
            let ratio = spread(runs.iter().map(|run| run[0] / run[2]), 2, "x");
            println!(
                "| {size} of {among} names | {} | {} | {ratio} |",
                clients.len(),
                cells.join(" | ")
            );
        }
    });
}

/// More tasks than permits, each of which gives its permit straight back.
pub fn permits() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        table("permits | tasks | in clients | grants /s");
        for (permits, tasks, clients) in [(2, 16, 1), (20, 160, 1), (2, 16, 16)] {
            let clients = used_clients(&nodes, clients).await;
            let (count, mut rates) = (clients.len(), Vec::new());
            let step = move |task: String| {
                let task: usize = task.rsplit(':').next().unwrap().parse().unwrap();
                let request = clients[task % count].semaphore("pool", permits).acquire(TTL);
                async { request.await.unwrap().release().await.unwrap() }
            };
            for _ in 0..3 {
                rates.push(repeat(tasks, step.clone()).await.rate);
            }
            println!("| {permits} | {tasks} | {count} | {} |", spread(rates, 0, ""));
        }
    });
}

/// One task takes and returns the only free permit, while the others are left alone or all renewed once.
pub fn last_permit() {
    on_runtime(async {
        table("permits | the others | grants /s | p50 | p99 | longest");
        for permits in [1_000, 10_000] {
            let nodes = Nodes::start(5);
            let semaphore = client(nodes.urls()).await.semaphore("pool", permits);
            // The last ones are taken one by one, since rivals for them each search far.
            let mut others = Vec::new();
            for (count, at_once) in [(permits - 500, 64), (499, 1)] {
                let more =
                    stream::iter(0..count).map(|_| semaphore.acquire(60 * TTL).into_future());
                others.extend(
                    more.buffer_unordered(at_once).map(Result::unwrap).collect::<Vec<_>>().await,
                );
            }
            // The first search goes through the slots. Later ones find the slot that was freed last.
            semaphore.acquire(TTL).await.unwrap().release().await.unwrap();
            for (what, renewed) in [("left alone", &others[..0]), ("renewed", &others[..])] {
                let (began, mut times) = (Instant::now(), Vec::new());
                let take_turns = async {
                    while began.elapsed() < RUN {
                        let asked = Instant::now();
                        semaphore.acquire(TTL).await.unwrap().release().await.unwrap();
                        times.push(asked.elapsed());
                    }
                    began.elapsed()
                };
                let renewals = join_all(renewed.iter().map(|permit| permit.extend(90 * TTL)));
                let (elapsed, renewals) = tokio::join!(take_turns, renewals);
                renewals.into_iter().for_each(Result::unwrap);
                let longest = ms(*times.iter().max().unwrap());
                println!("| {permits} | {what} | {} | {longest} |", Sample::new(times, elapsed));
            }
        }
    });
}
