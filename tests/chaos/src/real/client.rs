//! A client's process. It reports on its standard output, and stops when its input closes.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::AsyncConnectionConfig;
use redis::aio::MultiplexedConnection;
use redlock::{Error, Redlock, store};
use serde::{Deserialize, Serialize};

use super::load;
use super::log::{Clock, Report};
use super::usage::Usage;
use crate::history::Event;
use crate::workload::{Mix, Shelf, StoreError, Stored, Worker, World};

/// The environment variable that carries a [`Brief`].
pub const BRIEF: &str = "REDLOCK_CHAOS_CLIENT";

static STOPPING: AtomicBool = AtomicBool::new(false);

/// All that a client needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Brief {
    pub client: usize,
    pub workers: Range<usize>,
    pub nodes: Vec<String>,
    pub store: String,
    pub mix: Mix,
    /// Whether it also carries the sustained load.
    pub load: bool,
    pub seed: u64,
    pub clock: Clock,
}

impl Brief {
    pub fn received() -> Option<Self> {
        let json = std::env::var(BRIEF).ok()?;
        Some(serde_json::from_str(&json).expect("a bad brief"))
    }
}

pub fn main(brief: Brief) {
    // A panic in the library's background task would otherwise go unnoticed.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(101);
    }));
    std::thread::spawn(|| {
        io::stdin().lines().for_each(drop);
        STOPPING.store(true, Ordering::Relaxed);
    });
    // Half of the clients run the library's task on another thread than the workers.
    let mut runtime = match brief.client % 2 {
        0 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.worker_threads(1).enable_all().build();
    runtime.expect("no runtime").block_on(work(brief));
}

async fn work(brief: Brief) {
    let Brief { client, clock, .. } = brief;
    let redlock = Redlock::new(brief.nodes).expect("bad node URLs");
    // The store never fails, but a frozen client would see its timeouts pass.
    let patient =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let store = redis::Client::open(brief.store).expect("a bad store URL");
    let store = store.get_multiplexed_async_connection_with_config(&patient);
    let store = store.await.expect("cannot reach the store");
    let world = Real { clock, store, shelf: Shelf::default() };
    tokio::spawn(async move {
        loop {
            if let Some(usage) = Usage::measure(client, clock.now()) {
                send(&Report::Usage(usage));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    });
    let work = |worker| Worker::new(&world, &redlock, client, worker).run(&brief.mix, brief.seed);
    let load = async {
        if brief.load {
            send(&Report::Cycles(load::sustain(&world, &redlock, brief.mix.long_ttl).await));
        }
    };
    futures::future::join(futures::future::join_all(brief.workers.map(work)), load).await;
    redlock.shutdown().await;
}

/// One short write, so a kill never leaves half a line.
fn send(report: &Report) {
    let line = serde_json::to_string(report).expect("a report has only plain data") + "\n";
    io::stdout().write_all(line.as_bytes()).expect("the run has gone");
}

struct Real {
    shelf: Shelf,
    clock: Clock,
    store: MultiplexedConnection,
}

impl World for Real {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn record(&self, event: Event) {
        send(&Report::Event(event));
    }

    fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    fn stopping(&self) -> bool {
        STOPPING.load(Ordering::Relaxed)
    }

    async fn fenced_get(&self, key: &str, token: u64) -> Stored<u64> {
        let value = store::fenced_get(&mut self.store.clone(), key, token).await;
        Ok(value.map_err(stale)?.unwrap_or(0))
    }

    async fn fenced_set(&self, key: &str, value: u64, token: u64) -> Stored<()> {
        let stored = store::fenced_set(&mut self.store.clone(), key, value, token).await;
        stored.map_err(stale)
    }
}

fn stale(error: Error) -> StoreError {
    assert!(matches!(error, Error::Stale { .. }), "{error}");
    StoreError::Stale
}
