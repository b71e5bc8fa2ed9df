//! One run: start, inflict faults, let things settle, stop, and judge.

use std::time::Duration;

use redlock_harness::{PATIENCE, Server};

use super::client::Brief;
use super::clients::{CLIENTS, Client, WORKERS};
use super::failover::{self, Topology};
use super::faults::{Fleet, Kind, Schedule};
use super::injector::Injector;
use super::log::Log;
use super::node;
use super::report::Progress;
use super::usage::{self, Trend};
use super::wipe::wipe_all;
use crate::check::{Expect, Fairness, Figures, Violation, check};
use crate::history::{History, What};
use crate::workload::{Mix, RESOURCES};

const SHORT_TTL: Duration = Duration::from_millis(300);
const LONG_TTL: Duration = Duration::from_secs(2);
/// A killed client's lease and its place in the queue must lapse before others are sure to go on.
const RECOVERY: Duration = Duration::from_secs(LONG_TTL.as_secs() + 2);
/// When all nodes are first wiped, and how long the other faults go on before each further time.
const FIRST_WIPE: Duration = Duration::from_millis(500);
const WIPE_EVERY: Duration = Duration::from_secs(12);
/// Sustained load that takes fewer locks a second than this shows nothing.
const LEAST_CYCLES: usize = 200;

/// How hard the clients work, and what that is meant to show.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Every kind of fault, for the promises about locks.
    Contended,
    /// A lower rate and no client killed, for slow leaks.
    Soak,
    /// One client also locks at full speed while nodes turn slow, for queues that grow.
    Load,
    /// Failovers of one Sentinel group.
    Sentinel,
    /// Failovers and resharding of a Cluster.
    Cluster,
}

#[derive(Clone, Copy)]
pub struct Run {
    pub nodes: usize,
    pub duration: Duration,
    pub seed: u64,
    pub pace: Pace,
}

pub struct Outcome {
    pub run: Run,
    pub history: History,
    pub violations: Vec<Violation>,
    pub figures: Figures,
    /// Empty unless the run is a soak.
    pub trends: Vec<Trend>,
    /// The most that a client's memory rose, in KiB.
    pub growth: Option<u64>,
    /// The locks that sustained load took, which the history leaves out.
    pub cycles: usize,
}

impl Run {
    /// Heads its column, and names its files.
    pub fn name(self) -> String {
        match self.pace {
            Pace::Load => "under load".into(),
            Pace::Sentinel => "Sentinel".into(),
            Pace::Cluster => "Cluster".into(),
            _ => format!("{} nodes", self.nodes),
        }
    }

    pub fn on(self, fleet: &mut impl Fleet) -> Outcome {
        let (links, nodes) =
            ((0..CLIENTS).map(|client| fleet.links(client)).collect(), fleet.nodes());
        self.play(links, &nodes, |clients, log| self.inflict_faults(fleet, clients, log))
    }

    pub fn through_failovers(self, servers: &impl Topology) -> Outcome {
        self.play(vec![vec![servers.url()]; CLIENTS], &[], |clients, log| {
            failover::inflict(self, servers, clients, log);
            log.note(What::Calm);
            std::thread::sleep(RECOVERY);
        })
    }

    /// Runs each client on its `links` through `faults`, and then looks for leftovers on `nodes`.
    fn play(
        self,
        links: Vec<Vec<String>>,
        nodes: &[String],
        faults: impl FnOnce(&mut [Client], &Log),
    ) -> Outcome {
        let (store, log) = (Server::start(), Log::start());
        let brief = |(client, nodes)| Brief {
            client,
            workers: 0..WORKERS,
            nodes,
            store: store.url(),
            mix: self.mix(),
            load: self.pace == Pace::Load && client == 0,
            seed: self.seed,
            clock: log.clock,
        };
        let start = |client| Client::start(brief(client), log.clone());
        let mut clients: Vec<_> = links.into_iter().enumerate().map(start).collect();
        faults(&mut clients, &log);
        clients.iter_mut().for_each(Client::stop);
        clients.into_iter().for_each(Client::join);
        take_stock(nodes, &store, &log);
        self.judge(&log)
    }

    fn mix(self) -> Mix {
        Mix {
            alike: 0.0,
            resources: RESOURCES.len(),
            short_ttl: SHORT_TTL,
            long_ttl: LONG_TTL,
            hold: Duration::from_millis(5),
            think: Duration::from_millis(if self.pace == Pace::Soak { 300 } else { 10 }),
            lingering: 0.015,
            habit: None,
        }
    }

    fn inflict_faults(self, fleet: &mut impl Fleet, clients: &mut [Client], log: &Log) {
        // Until first contact every node is as good as unrepaired, which leaves no room for more.
        let nodes = fleet.nodes();
        if !log.wait(PATIENCE, || nodes.iter().all(|url| node::is_admitted(url))) {
            log.note(What::Unexpected("the new nodes were not admitted".into()));
        }
        let mut kinds = [fleet.kinds(), &[Kind::FreezeClient]].concat();
        if self.pace != Pace::Soak {
            kinds.push(Kind::KillClient);
        }
        let mut schedule = Schedule::new(self.seed, self.nodes, kinds);
        let mut injector = Injector::new(fleet, clients, log);
        let mut progress = Progress::new(self);
        let (mut end, mut next_wipe) = (log.now() + self.duration, log.now() + FIRST_WIPE);
        while log.now() < end {
            if self.pace == Pace::Contended && log.now() >= next_wipe {
                let began = log.now();
                wipe_all(&mut injector, &nodes, log);
                (end, next_wipe) = (end + (log.now() - began), log.now() + WIPE_EVERY);
            }
            let step = if self.pace == Pace::Load { schedule.slow_step() } else { schedule.step() };
            injector.begin(&step);
            log.wait(step.pause, || {
                injector.heal(log.now());
                injector.roll_on();
                injector.change_speeds();
                false
            });
            progress.show(log, end.saturating_sub(log.now()), injector.count);
        }
        progress.finish();
        injector.heal(Duration::MAX);
        log.note(What::Calm);
        let recovered = log.now() + RECOVERY;
        if !log.wait(RECOVERY, || injector.heal(Duration::MAX)) {
            log.note(What::Unexpected("a node was not repaired in time".into()));
        }
        std::thread::sleep(recovered.saturating_sub(log.now()));
    }

    fn judge(self, log: &Log) -> Outcome {
        let growth = check_memory(log);
        let trends = if self.pace == Pace::Soak { self.check_usage(log) } else { Vec::new() };
        let (loaded, cycles) = (self.pace == Pace::Load, log.records().cycles);
        if loaded && cycles < LEAST_CYCLES * self.duration.as_secs() as usize {
            log.note(What::Unexpected(format!("the sustained load took only {cycles} locks")));
        }
        let history = History::new(std::mem::take(&mut log.records().events));
        let seconds = self.duration.as_secs() as usize;
        let expect = Expect {
            exclusion: true,
            clients: (0..CLIENTS).collect(),
            recovery: RECOVERY,
            fairness: Some(Fairness {
                settle: Duration::from_secs(1),
                grace: Duration::from_millis(50),
                overtakes: CLIENTS * WORKERS,
            }),
            min_grants: 100 + 10 * seconds,
            min_faults: 1 + seconds
                / if matches!(self.pace, Pace::Contended | Pace::Soak) { 2 } else { 4 },
        };
        Outcome {
            run: self,
            violations: check(&history, &expect),
            figures: Figures::new(&history, self.nodes, CLIENTS),
            history,
            trends,
            growth,
            cycles,
        }
    }

    fn check_usage(self, log: &Log) -> Vec<Trend> {
        let samples = std::mem::take(&mut log.records().usage);
        let trends = |client| usage::trends(&samples, client, self.duration);
        let Some(trends) = (0..CLIENTS).map(trends).collect::<Option<Vec<_>>>() else {
            let why = "too few samples of usage: a soak needs Linux and ten seconds or more";
            log.note(What::Unexpected(why.into()));
            return Vec::new();
        };
        let trends: Vec<_> = trends.into_iter().flatten().collect();
        for trend in trends.iter().filter(|trend| trend.grew()) {
            let Trend { early, late, .. } = trend;
            let (client, name) = (trend.client, trend.name);
            let what = format!("client {client} grew from {early} to {late}: {name}");
            log.note(What::Unexpected(what));
        }
        trends
    }
}

/// The rule on memory, which every run has. Gives the most that a client grew, on Linux.
fn check_memory(log: &Log) -> Option<u64> {
    let growth = |client| Some((usage::growth(&log.records().usage, client)?, client));
    let (most, client) = (0..CLIENTS).filter_map(growth).max()?;
    if most > usage::MOST_GROWTH {
        log.note(What::Unexpected(format!("the memory of client {client} grew by {most} KiB")));
    }
    Some(most)
}

/// Records the counters, and any key that outlasts the longest lease.
fn take_stock(nodes: &[String], store: &Server, log: &Log) {
    for resource in RESOURCES {
        let value = store.run::<Option<u64>>(&["GET", resource]).unwrap_or(0);
        let resource = resource.into();
        log.note(What::Counter { resource, value });
    }
    let clean = || nodes.iter().all(|url| node::passing_keys(url).is_empty());
    log.wait(LONG_TTL + SHORT_TTL, clean);
    for (node, url) in nodes.iter().enumerate() {
        for key in node::passing_keys(url) {
            log.note(What::Leftover { node, key });
        }
    }
}
