//! A flash sale: several processes sell items, each sale a read and a write of the stock under its lock.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use redlock::Redlock;
use redlock::store::{fenced_get, fenced_set};
use redlock_harness::{Nodes, Proxy, Server};
use rslock::LockManager;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::chart;
use crate::measure::{RUN, TTL, client, median, ms, on_runtime, ping, spread, table};

/// The argument that makes this program one of the sellers.
pub const SELLER: &str = "--seller";
const PROCESSES: usize = 4;
const TASKS: usize = 64;
/// Sales count only after this. Until the tasks have gathered at the hottest item, any lock looks fast.
const WARM_UP: Duration = Duration::from_millis(500);
const STOCK: u64 = 1 << 40;

/// What keeps the sales of one item apart.
#[derive(Clone)]
enum Lock {
    Ours(Redlock),
    Peer(LockManager),
    /// A mutex for each item, in the only process that sells. What is left is the store's round trips.
    Memory(Arc<[Mutex<()>]>),
}

impl Lock {
    /// Sells one of `item`, unless the lock does not come within `patience`.
    async fn sell(
        &self,
        store: &mut MultiplexedConnection,
        item: usize,
        patience: Duration,
    ) -> Option<()> {
        let (name, key) = (format!("lock:{item}"), format!("stock:{item}"));
        match self {
            Self::Ours(redlock) => {
                let guard = timeout(patience, redlock.lock(name, TTL)).await.ok()?.unwrap();
                let token = guard.fencing_token().await.unwrap();
                let stock: u64 = fenced_get(store, &key, token).await.unwrap().unwrap();
                fenced_set(store, &key, stock - 1, token).await.unwrap();
                guard.release().await.unwrap();
            }
            Self::Peer(peer) => {
                // It is not cancelled, which could leave its key until the TTL.
                let (until, mut lock) = (Instant::now() + patience, None);
                while lock.is_none() && Instant::now() < until {
                    lock = peer.lock(&*name, TTL).await.ok();
                }
                let lock = lock?;
                sell_unfenced(store, &key).await;
                peer.unlock(&lock).await;
            }
            Self::Memory(mutexes) => {
                let _guard = timeout(patience, mutexes[item].lock()).await.ok()?;
                sell_unfenced(store, &key).await;
            }
        }
        Some(())
    }
}

async fn sell_unfenced(store: &mut MultiplexedConnection, key: &str) {
    let stock: u64 = store.get(key).await.unwrap();
    store.set::<_, _, ()>(key, stock - 1).await.unwrap();
}

/// One process, given the store's URL and the nodes'. For each line `<lock> <tasks> <items>` it sells
/// for one run, and answers with its sales within the run and in all.
pub fn seller(urls: &[String]) {
    let (store, nodes) = (redis::Client::open(&*urls[0]).unwrap(), urls[1..].to_vec());
    on_runtime(async move {
        let store = store.get_multiplexed_async_connection().await.unwrap();
        let (ours, peer) = (client(nodes.clone()).await, LockManager::new(nodes));
        println!("ready");
        while let Some(order) = tokio::task::block_in_place(|| stdin().lines().next()) {
            let order = order.unwrap();
            let [lock, tasks, items] = order.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{order}")
            };
            let items: usize = items.parse().unwrap();
            let lock = match lock {
                "redlock" => Lock::Ours(ours.clone()),
                "rslock" => Lock::Peer(peer.clone()),
                _ => Lock::Memory((0..items).map(|_| Mutex::new(())).collect()),
            };
            let zipf = WeightedIndex::new((1..=items).map(|rank| 1.0 / rank as f64)).unwrap();
            let shared = Arc::new((lock, zipf, AtomicU64::new(0), AtomicU64::new(0)));
            let start = Instant::now() + WARM_UP;
            let end = start + RUN;
            let task = |_| {
                let (shared, mut store) = (shared.clone(), store.clone());
                async move {
                    let (lock, zipf, in_time, all) = &*shared;
                    while let Some(left) = end.checked_duration_since(Instant::now()) {
                        let item = zipf.sample(&mut rand::rng());
                        if lock.sell(&mut store, item, left).await.is_some() {
                            in_time.fetch_add(
                                u64::from((start..=end).contains(&Instant::now())),
                                Relaxed,
                            );
                            all.fetch_add(1, Relaxed);
                        }
                    }
                }
            };
            (0..tasks.parse::<usize>().unwrap()).map(task).collect::<JoinSet<_>>().join_all().await;
            println!("{} {}", shared.2.load(Relaxed), shared.3.load(Relaxed));
        }
        ours.shutdown().await;
    });
}

/// A seller's process, which ends when this is dropped.
struct Seller {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Seller {
    fn start(urls: &[String]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(SELLER).args(urls).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut seller = Self { child, answers };
        assert_eq!(seller.answer(), "ready");
        seller
    }

    fn answer(&mut self) -> String {
        (&mut self.answers).lines().next().expect("a seller has died").unwrap()
    }
}

impl Drop for Seller {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

/// The sales a second in one run. It fails if the stock has not fallen by exactly the sales.
fn rate(sellers: &mut [Seller], store: &Server, lock: &str, items: usize) -> f64 {
    let keys: Vec<_> = (0..items).map(|item| format!("stock:{item}")).collect();
    let mut connection = store.connect().unwrap();
    let full: Vec<_> = keys.iter().map(|key| (key, STOCK)).collect();
    redis::Cmd::mset(&full).exec(&mut connection).unwrap();
    let tasks = PROCESSES * TASKS / sellers.len();
    for seller in &mut *sellers {
        writeln!(seller.child.stdin.as_ref().unwrap(), "{lock} {tasks} {items}").unwrap();
    }
    let (mut in_time, mut all) = (0, 0);
    for answer in sellers.iter_mut().map(Seller::answer) {
        let (within, total) = answer.split_once(' ').unwrap();
        in_time += within.parse::<u64>().unwrap();
        all += total.parse::<u64>().unwrap();
    }
    let left: Vec<u64> = redis::cmd("MGET").arg(&keys).query(&mut connection).unwrap();
    assert_eq!(left.iter().map(|stock| STOCK - stock).sum::<u64>(), all, "{lock} lost an update");
    in_time as f64 / RUN.as_secs_f64()
}

pub fn run() {
    table(
        "items | servers | redlock, fenced: sales /s | rslock, unfenced | the limit | beside rslock | of the limit",
    );
    let (mut groups, mut measured) = (Vec::new(), Duration::ZERO);
    for (place, delay) in [("loopback", None), ("1 ms away", Some(Duration::from_millis(1)))] {
        let servers = Nodes::start(6);
        let proxies = servers.proxies();
        if let Some(round_trip) = delay {
            // A proxy takes time of its own, and its timers are late.
            proxies[0].delay(round_trip);
            let excess = ping(&proxies[0]).saturating_sub(round_trip);
            proxies.iter().for_each(|proxy| proxy.delay(round_trip.saturating_sub(excess)));
            measured = ping(&proxies[0]);
        }
        let urls = delay.map_or(servers.urls(), |_| proxies.iter().map(Proxy::url).collect());
        let (mut sellers, store) = ([(); PROCESSES].map(|()| Seller::start(&urls)), &servers[0]);
        for (what, items) in [("one", 1), ("Zipf of 1,000", 1_000)] {
            let mut three = |_| {
                let [ours, peer] =
                    ["redlock", "rslock"].map(|lock| rate(&mut sellers, store, lock, items));
                [ours, peer, rate(&mut sellers[..1], store, "memory", items)]
            };
            let runs = [(); 3].map(&mut three);
            let [ours, peer, limit] = [0, 1, 2].map(|at| spread(runs.map(|run| run[at]), 0, ""));
            let beside = spread(runs.map(|[ours, peer, _]| ours / peer), 2, "x");
            let share = spread(runs.map(|[ours, _, limit]| 100.0 * ours / limit), 0, "%");
            println!("| {what} | {place} | {ours} | {peer} | {limit} | {beside} | {share} |");
            if items == 1 {
                let [ours, peer, limit] = [0, 1, 2].map(|at| median(runs.map(|run| run[at])));
                let title = format!("A flash sale of one item, 4 processes, {place}");
                groups.push(chart::Group::new(title, ours, peer, Some(("the store alone", limit))));
            }
        }
    }
    println!("\nA PING to a server that is 1 ms away takes {}.", ms(measured));
    chart::save("sale", &groups);
}
