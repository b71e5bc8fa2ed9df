//! Tracing and metrics. Subscribers and recorders are global, so each test has its own process.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use redlock::{Error, Redlock};
use redlock_harness::{Nodes, eventually};
use tracing::Level;

use crate::support::{HOUR, assert_error, connect, deployment, in_own_process, until_voting};

static LOG: Mutex<String> = Mutex::new(String::new());

struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn start_log() {
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(Level::DEBUG)
        .with_writer(|| Log)
        .init();
}

/// The lines of the log that have all of `words`.
fn logged(words: &[&str]) -> Vec<String> {
    let log = LOG.lock();
    let lines = log.lines().filter(|line| words.iter().all(|word| line.contains(word)));
    lines.map(String::from).collect()
}

#[tokio::test]
async fn nothing_is_logged_above_debug_while_all_is_well() {
    if !in_own_process() {
        return;
    }
    let nodes = Nodes::start(3);
    start_log();
    // A node that a loaded machine holds up is not all being well.
    let redlock = connect(Redlock::builder().node_timeout(HOUR), nodes.urls()).await;
    let guard = redlock.lock("a", HOUR).await.unwrap();
    assert_error!(redlock.try_lock("a", HOUR).await, Error::Held { .. });
    guard.extend(HOUR).await.unwrap();
    guard.fencing_token().await.unwrap();
    guard.release().await.unwrap();
    redlock.lock("b", Duration::from_millis(500)).fixed().await.unwrap().lost().await;
    redlock.shutdown().await;

    assert!(logged(&[]).iter().all(|line| line.contains(" DEBUG ")), "{:?}", logged(&[]));
    assert_eq!(logged(&["acquire{key=\"a\"", "lock is granted"]).len(), 1);
    assert_eq!(logged(&["acquire{key=\"a\"", "lock is refused", "is held"]).len(), 1);
}

#[tokio::test]
async fn an_outage_a_repair_and_a_loss_are_logged() {
    if !in_own_process() {
        return;
    }
    let (nodes, redlock) = deployment(3).await;
    let port = format!(":{}", nodes[0].port());
    start_log();
    nodes[0].kill();
    eventually("a warning names the node", async || !logged(&["WARN", &port]).is_empty()).await;
    nodes[0].restart();
    until_voting(&redlock, 3).await;
    assert!(!logged(&["INFO", &port, "usable again"]).is_empty());
    eventually("the repair is logged", async || !logged(&[&port, "repaired"]).is_empty()).await;

    let guard = redlock.lock("a", HOUR).await.unwrap();
    redlock.break_lock("a").await.unwrap();
    assert_error!(guard.extend(HOUR).await, Error::Lost { .. });
    assert_eq!(logged(&["WARN", "lock is lost", "\"a\""]).len(), 1);
}

#[cfg(feature = "testing")]
#[tokio::test(start_paused = true)]
async fn a_task_that_waits_for_its_own_lock_is_warned_once_and_no_other_is() {
    use tokio::time::{sleep, timeout};
    if !in_own_process() {
        return;
    }
    start_log();
    let (redlock, second) = (Redlock::in_memory(), Duration::from_secs(1));
    let warned = |resource: &str| logged(&["WARN", "took itself", "owner", resource]).len();

    let _outer = redlock.lock("twice", HOUR).await.unwrap();
    let _other = tokio::spawn(redlock.lock("twice", HOUR).into_future());
    sleep(10 * second).await;
    assert_eq!(warned("twice"), 0);
    let mut inner = redlock.lock_all(["a", "twice"], HOUR).into_future();
    for wait in [second * 11 / 10, 20 * second] {
        assert!(timeout(wait, &mut inner).await.is_err());
        assert_eq!(warned("twice"), 1);
    }

    let client = redlock.clone();
    tokio::spawn(
        async move { tokio::join!(client.read("joined", HOUR), client.lock("joined", HOUR)) },
    );
    let theirs = tokio::spawn(redlock.lock("theirs", HOUR).into_future()).await.unwrap();
    assert!(timeout(10 * second, redlock.lock("theirs", HOUR)).await.is_err() && theirs.is_ok());
    assert_eq!((warned("joined"), warned("theirs")), (1, 0));
}

#[cfg(feature = "simulation")]
mod long_hold {
    use std::sync::Arc;
    use std::time::Instant;

    use futures::future::BoxFuture;
    use redis::ConnectionAddr;
    use redlock::environment::{Environment, Stream};

    use super::*;

    /// The real machine, with a clock that can be put forward.
    struct Hurried(Instant, Mutex<Duration>);

    impl Environment for Hurried {
        fn now(&self) -> Duration {
            self.0.elapsed() + *self.1.lock()
        }

        fn random(&self) -> u128 {
            rand::random()
        }

        fn connect(&self, to: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
            let stream = tokio::net::TcpStream::connect(to.to_string());
            Box::pin(async { Ok(Box::new(stream.await?) as Box<dyn Stream>) })
        }

        fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<tokio::runtime::Handle> {
            tokio::spawn(task);
            Ok(tokio::runtime::Handle::current())
        }
    }

    #[tokio::test]
    async fn a_hold_of_over_ten_ttls_is_warned_of_once() {
        if !in_own_process() {
            return;
        }
        let (nodes, clock) = (Nodes::start(1), Arc::new(Hurried(Instant::now(), Mutex::default())));
        let redlock = connect(Redlock::builder().environment(clock.clone()), nodes.urls()).await;
        start_log();
        let guard = redlock.lock("a", HOUR).await.unwrap();
        for tenths in (9..=126).step_by(9) {
            *clock.1.lock() += HOUR * 9 / 10;
            eventually("the lease is renewed", async || guard.validity() > HOUR / 2).await;
            let warnings = logged(&["WARN", "unusually long", "\"a\""]);
            assert_eq!(warnings.len(), usize::from(tenths > 100), "after {tenths} tenths");
        }
    }
}

#[cfg(feature = "metrics")]
mod measured {
    use std::collections::{BTreeMap, BTreeSet};
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

    use super::*;

    /// Keeps each series under a name such as `redlock_losses_total reason=broken`.
    #[derive(Default)]
    struct Recorder(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

    /// A histogram that keeps the sum, in microseconds.
    struct Sum(Arc<AtomicU64>);

    impl metrics::HistogramFn for Sum {
        fn record(&self, seconds: f64) {
            self.0.fetch_add((seconds * 1e6) as u64, SeqCst);
        }
    }

    impl Recorder {
        fn series(&self, key: &Key) -> Arc<AtomicU64> {
            let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
            let name = format!("{}{}", key.name(), labels.collect::<String>());
            self.0.lock().entry(name).or_default().clone()
        }

        fn get(&self, name: &str) -> Option<u64> {
            Some(self.0.lock().get(name)?.load(SeqCst))
        }
    }

    impl metrics::Recorder for Recorder {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            Counter::from_arc(self.series(key))
        }

        fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::from_arc(self.series(key))
        }

        fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::from_arc(Arc::new(Sum(self.series(key))))
        }
    }

    #[tokio::test]
    async fn the_documented_metrics_are_recorded_and_name_no_resource() {
        if !in_own_process() {
            return;
        }
        let recorder = Arc::new(Recorder::default());
        metrics::set_global_recorder(recorder.clone()).unwrap();
        let (nodes, redlock) = deployment(3).await;
        let guard = redlock.lock("stock", HOUR).await.unwrap();
        let impatient = redlock.lock("stock", HOUR).wait_at_most(Duration::from_millis(50));
        assert_error!(impatient.await, Error::Held { .. });
        redlock.break_lock("stock").await.unwrap();
        assert_error!(guard.extend(HOUR).await, Error::Lost { .. });
        drop(guard);

        let voting = format!("redlock_node_voting node=127.0.0.1:{}", nodes[0].port());
        let voting = || recorder.get(&voting).map(f64::from_bits);
        nodes[0].kill();
        eventually("the gauge falls", async || voting() == Some(0.0)).await;
        nodes[0].restart();
        eventually("the gauge rises", async || voting() == Some(1.0)).await;
        eventually("it is counted", async || recorder.get("redlock_repairs_total").is_some()).await;
        nodes[..2].iter().for_each(|node| node.kill());
        assert_error!(redlock.try_lock("stock", HOUR).await, Error::NoQuorum { .. });

        for outcome in ["granted", "held", "no_quorum"] {
            let name = format!("redlock_acquisitions_total outcome={outcome}");
            assert_eq!(recorder.get(&name), Some(1), "{name}");
        }
        assert_eq!(recorder.get("redlock_losses_total reason=broken"), Some(1));
        assert!(recorder.get("redlock_wait_seconds outcome=held") >= Some(50_000));
        assert!(recorder.get("redlock_hold_seconds") >= Some(50_000));

        let all = recorder.0.lock();
        assert!(all.keys().all(|series| !series.contains("stock")));
        let recorded: BTreeSet<_> = all.keys().filter_map(|name| name.split(' ').next()).collect();
        let rows = include_str!("../../docs/guide.md").lines();
        let rows = rows.filter(|row| row.starts_with("| `redlock_"));
        assert_eq!(recorded, rows.filter_map(|row| row.split('`').nth(1)).collect());
    }
}
