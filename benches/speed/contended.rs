//! Separate clients on one resource, beside rslock. Each holds for 1 ms and then thinks for 5 ms.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::join_all;
use redlock::Redlock;
use redlock_harness::Nodes;
use rslock::LockManager;
use tokio::time::sleep;

use crate::chart;
use crate::measure::{
    RUN, Runs, Sample, TTL, client, median, ms, on_runtime, repeat, spread, table,
};

#[derive(Clone)]
enum Client {
    Ours(Redlock),
    Peer(LockManager),
}

#[derive(Default)]
struct Log {
    waits: Vec<Duration>,
    held: Duration,
    released: Option<Instant>,
    /// From a release to the grant of a client that was already waiting.
    hand_overs: Vec<Duration>,
}

async fn hold(log: &Mutex<Log>, asked: Instant) {
    let granted = Instant::now();
    sleep(Duration::from_millis(1)).await;
    let (mut log, now) = (log.lock().unwrap(), Instant::now());
    log.waits.push(granted - asked);
    log.held += now - granted;
    let before = log.released.replace(now);
    log.hand_overs
        .extend(before.filter(|&released| released > asked).map(|released| granted - released));
}

/// The waits, the share of the time that the lock was held, and the median hand-over.
async fn contend(clients: &[Client]) -> (Sample, f64, Duration) {
    let (log, began) = (Arc::new(Mutex::new(Log::default())), Instant::now());
    let task = |client: Client| {
        let log = log.clone();
        tokio::spawn(async move {
            while began.elapsed() < 3 * RUN {
                let asked = Instant::now();
                match &client {
                    Client::Ours(redlock) => {
                        let guard = redlock.lock("hot", TTL).await.unwrap();
                        hold(&log, asked).await;
                        guard.release().await.unwrap();
                    }
                    Client::Peer(peer) => {
                        let lock = peer.acquire_no_guard("hot", TTL).await.unwrap();
                        hold(&log, asked).await;
                        peer.unlock(&lock).await;
                    }
                }
                sleep(Duration::from_millis(5)).await;
            }
        })
    };
    join_all(clients.iter().cloned().map(task)).await.into_iter().for_each(Result::unwrap);
    let (elapsed, log) = (began.elapsed(), std::mem::take(&mut *log.lock().unwrap()));
    let hand_over = if log.hand_overs.is_empty() { Duration::ZERO } else { median(log.hand_overs) };
    (Sample::new(log.waits, elapsed), log.held.div_duration_f64(elapsed), hand_over)
}

pub fn run() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        table(
            "clients | library | grants /s | p50 wait | p99 wait | lock held | median hand-over | grants beside rslock",
        );
        for count in [2, 8, 32] {
            let ours = join_all((0..count).map(|_| client(nodes.urls()))).await;
            let ours: Vec<_> = ours.into_iter().map(Client::Ours).collect();
            let theirs: Vec<_> =
                (0..count).map(|_| Client::Peer(LockManager::new(nodes.urls()))).collect();
            let (mut our_runs, mut their_runs) = (vec![], vec![]);
            for _ in 0..3 {
                our_runs.push(contend(&ours).await);
                their_runs.push(contend(&theirs).await);
            }
            let waits = |runs: &[(Sample, _, _)]| Runs(runs.iter().map(|run| run.0).collect());
            let (our_waits, their_waits) = (waits(&our_runs), waits(&their_runs));
            let ratio = our_waits.beside(&their_waits);
            for (library, runs, ratio) in
                [("redlock", our_runs, &*ratio), ("rslock", their_runs, "")]
            {
                let held = spread(runs.iter().map(|run| 100.0 * run.1), 0, "%");
                let (waits, hand_over) = (waits(&runs), ms(median(runs.iter().map(|run| run.2))));
                println!("| {count} | {library} | {waits} | {held} | {hand_over} | {ratio} |");
            }
            if count == 8 {
                let title = "One resource, 8 clients that each hold it for 2 ms".into();
                let group = chart::Group::new(title, our_waits.rate(), their_waits.rate(), None);
                chart::save("contended", &[group]);
            }
        }
    });
}

/// Tasks of one client on one name, beside one task alone and beside rslock.
pub fn hot() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let redlock = client(nodes.urls()).await;
        let run = async |tasks, fenced: bool| {
            let redlock = redlock.clone();
            let step = move |_| {
                let request = redlock.lock("hot", TTL);
                async move {
                    let guard = request.await.unwrap();
                    if fenced {
                        guard.fencing_token().await.unwrap();
                    }
                    guard.release().await.unwrap();
                }
            };
            repeat(tasks, step).await
        };
        let peer = LockManager::new(nodes.urls());
        let peer_step = move |_| {
            let peer = peer.clone();
            async move { peer.unlock(&peer.acquire_no_guard("hot", TTL).await.unwrap()).await }
        };
        table("tasks | fencing token | grants /s | p50 | p99 | beside one task | rslock /s");
        for (tasks, fenced) in [(64, false), (640, false), (64, true)] {
            let [mut alone, mut crowd, mut theirs] = <[Runs; 3]>::default();
            for _ in 0..3 {
                alone.0.push(run(1, fenced).await);
                crowd.0.push(run(tasks, fenced).await);
                if !fenced {
                    theirs.0.push(repeat(tasks, peer_step.clone()).await);
                }
            }
            let (token, rates) = if fenced { ("yes", "".into()) } else { ("no", theirs.rates()) };
            println!("| {tasks} | {token} | {crowd} | {} | {rates} |", crowd.beside(&alone));
            if (tasks, fenced) == (64, false) {
                let title = "One resource, 64 tasks of one client".into();
                chart::save("hot", &[chart::Group::new(title, crowd.rate(), theirs.rate(), None)]);
            }
        }
    });
}
