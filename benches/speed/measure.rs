//! Timing loops, and the figures made from them.

use std::fmt;
use std::time::{Duration, Instant};

use redlock::Redlock;
use redlock_harness::{Proxy, Server};
use tokio::task::JoinSet;

/// The TTL of every lock, unless a section says otherwise.
pub const TTL: Duration = Duration::from_secs(10);
/// How long one run lasts.
pub const RUN: Duration = Duration::from_secs(1);
/// The same, in sections with many rows.
pub const SHORT_RUN: Duration = Duration::from_millis(300);
/// How many runs a headline figure is the median of. Others have three.
pub const RUNS: usize = 5;

/// Runs a section on Tokio's default runtime, as a task.
pub fn on_runtime(section: impl Future<Output = ()> + Send + 'static) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(runtime.spawn(section)).unwrap();
}

/// A client with default settings, on which every node votes.
pub async fn client(urls: Vec<String>) -> Redlock {
    let redlock = Redlock::new(&urls).unwrap();
    until_voting(&redlock, urls.len()).await;
    redlock
}

pub async fn until_voting(redlock: &Redlock, nodes: usize) {
    while redlock.health().await.voting() != nodes {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// The result of one run.
#[derive(Clone, Copy)]
pub struct Sample {
    pub rate: f64,
    pub p50: Duration,
    pub p99: Duration,
}

impl Sample {
    pub fn new(mut times: Vec<Duration>, elapsed: Duration) -> Self {
        times.sort_unstable();
        let percentile = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        Self {
            rate: times.len() as f64 / elapsed.as_secs_f64(),
            p50: percentile(50),
            p99: percentile(99),
        }
    }
}

/// Several runs of one contender. Contenders take turns, so runs with the same index are a pair.
#[derive(Default)]
pub struct Runs(pub Vec<Sample>);

impl Runs {
    pub fn rate(&self) -> f64 {
        median(self.0.iter().map(|run| run.rate))
    }

    pub fn rates(&self) -> String {
        spread(self.0.iter().map(|run| run.rate), 0, "")
    }

    /// The ratio of the rates in each pair.
    pub fn beside(&self, other: &Self) -> String {
        spread(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours.rate / theirs.rate), 2, "x")
    }
}

/// Three table cells: the rate with its spread, and the medians of p50 and p99.
impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (p50, p99) = (self.0.iter().map(|run| run.p50), self.0.iter().map(|run| run.p99));
        write!(f, "{} | {} | {}", self.rates(), ms(median(p50)), ms(median(p99)))
    }
}

/// Three table cells: the rate, p50 and p99.
impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0} | {} | {}", self.rate, ms(self.p50), ms(self.p99))
    }
}

pub fn median<T: PartialOrd>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).unwrap());
    values.swap_remove(values.len() / 2)
}

/// The median of `values`, and in brackets the least and the most, to so many `decimals`.
pub fn spread(values: impl IntoIterator<Item = f64>, decimals: usize, unit: &str) -> String {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let [least, middle, most] = [0, values.len() / 2, values.len() - 1].map(|rank| values[rank]);
    format!("{middle:.decimals$}{unit} ({least:.decimals$} to {most:.decimals$})")
}

/// The median time of a `PING` over `link`.
pub fn ping(link: &Proxy) -> Duration {
    let mut connection = redis::Client::open(link.url()).unwrap().get_connection().unwrap();
    median((0..200).map(|_| {
        let began = Instant::now();
        redis::cmd("PING").exec(&mut connection).unwrap();
        began.elapsed()
    }))
}

/// The commands that a node has run, in scripts too.
pub fn commands(node: &Server) -> f64 {
    node.run::<redis::InfoDict>(&["INFO", "stats"]).get("total_commands_processed").unwrap()
}

/// The processor time that `nodes` have used.
pub fn node_time(nodes: &[Server]) -> Duration {
    let seconds = |node: &Server| {
        let info: redis::InfoDict = node.run(&["INFO", "cpu"]);
        ["used_cpu_sys", "used_cpu_user"].map(|field| info.get::<f64>(field).unwrap())
    };
    Duration::from_secs_f64(nodes.iter().flat_map(seconds).sum())
}

pub fn ms(duration: Duration) -> String {
    let ms = duration.as_secs_f64() * 1e3;
    if ms < 10.0 { format!("{ms:.2} ms") } else { format!("{ms:.0} ms") }
}

/// Prints the head of a table.
pub fn table(columns: &str) {
    println!("| {columns} |\n{}|", "|---".repeat(columns.split('|').count()));
}

/// Has `tasks` tasks repeat `step` for one run, each with a resource name of its own.
pub async fn repeat<F>(tasks: usize, step: impl Fn(String) -> F + Clone + Send + 'static) -> Sample
where
    F: Future<Output = ()> + Send,
{
    repeat_for(RUN, tasks, step).await
}

pub async fn repeat_for<F>(
    span: Duration,
    tasks: usize,
    step: impl Fn(String) -> F + Clone + Send + 'static,
) -> Sample
where
    F: Future<Output = ()> + Send,
{
    let (began, run) = (Instant::now(), rand::random::<u32>());
    let task = |task| {
        let (step, name) = (step.clone(), format!("bench:{run:08x}:{task}"));
        async move {
            let (mut times, mut from) = (Vec::new(), Instant::now());
            while times.is_empty() || from < began + span {
                step(name.clone()).await;
                let now = Instant::now();
                times.push(now - std::mem::replace(&mut from, now));
            }
            times
        }
    };
    let times = (0..tasks).map(task).collect::<JoinSet<_>>().join_all().await;
    let elapsed = began.elapsed();
    Sample::new(times.into_iter().flatten().collect(), elapsed)
}

/// Like [`repeat_for`], on threads.
pub fn repeat_on_threads(span: Duration, threads: usize, step: impl Fn(&str) + Sync) -> Sample {
    let (began, run, step) = (Instant::now(), rand::random::<u32>(), &step);
    let work = |thread: usize| {
        let (name, mut times) = (format!("bench:{run:08x}:{thread}"), Vec::new());
        while times.is_empty() || began.elapsed() < span {
            let from = Instant::now();
            step(&name);
            times.push(from.elapsed());
        }
        times
    };
    let times = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    Sample::new(times, began.elapsed())
}

/// One run of lock and awaited release.
pub async fn cycles(redlock: &Redlock, tasks: usize) -> Sample {
    cycles_for(RUN, redlock, tasks).await
}

pub async fn cycles_for(span: Duration, redlock: &Redlock, tasks: usize) -> Sample {
    let redlock = redlock.clone();
    let step = move |name| {
        let request = redlock.lock(name, TTL);
        async { request.await.unwrap().release().await.unwrap() }
    };
    repeat_for(span, tasks, step).await
}

/// This process's resident memory, in bytes.
pub fn resident() -> usize {
    memory_stats::memory_stats().unwrap().physical_mem
}
