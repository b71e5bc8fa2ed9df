//! Many seeds, on several threads, and their totals.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Kind, Premise, Run, Simulation};
use crate::check::{Rule, Violation};
use crate::history::{Mode, What};

/// The least that an average run must have, or the campaign shows nothing.
const LEAST_GRANTS: u64 = 10;
const LEAST_FAULTS: u64 = 5;

/// A range of seeds to run.
#[derive(Debug, Clone)]
pub struct Campaign {
    /// The seeds.
    pub seeds: Range<u64>,
    /// Which conditions of the promise hold.
    pub premise: Premise,
    /// How many runs go on at once.
    pub threads: usize,
    /// The rules whose violation ends the campaign; all of them if empty.
    pub rules: Vec<Rule>,
    /// Seeds that lack any of these kinds of fault are skipped.
    pub faults: Vec<Kind>,
}

/// What the runs did together.
#[derive(Debug, Clone, Default)]
pub struct Totals {
    /// Runs.
    pub seeds: u64,
    /// Guards given.
    pub grants: u64,
    /// Faults of each kind.
    pub faults: BTreeMap<String, u64>,
    /// Other things that happened, by name.
    pub sightings: BTreeMap<String, u64>,
    /// Simulated time.
    pub simulated: Duration,
    /// The lowest seed that broke a rule.
    pub failed: Option<u64>,
}

impl Campaign {
    /// Runs the seeds in order, up to the first that fails. Calls `progress` after each.
    pub fn run(&self, progress: impl Fn(&Totals) + Sync) -> Totals {
        self.run_until(progress, |_, _| true)
    }

    /// The same, up to the first seed for whose gravest violation `stops` holds.
    pub fn run_until(
        &self,
        progress: impl Fn(&Totals) + Sync,
        stops: impl Fn(u64, &Violation) -> bool + Sync,
    ) -> Totals {
        let (next, totals) = (AtomicU64::new(self.seeds.start), Mutex::new(Totals::default()));
        let work = || {
            loop {
                let seed = next.fetch_add(1, Ordering::Relaxed);
                if seed >= totals.lock().failed.unwrap_or(self.seeds.end) {
                    return;
                }
                let simulation = Simulation::new(seed, self.premise);
                if !simulation.has(&self.faults) {
                    continue;
                }
                let run = simulation.run();
                let mut totals = totals.lock();
                totals.add(&run);
                let gravest = run.violations.iter().find(|broken| self.counts(broken.rule));
                if gravest.is_some_and(|broken| stops(seed, broken)) {
                    totals.failed = Some(totals.failed.map_or(seed, |other| other.min(seed)));
                }
                progress(&totals);
            }
        };
        thread::scope(|scope| (0..self.threads).for_each(|_| drop(scope.spawn(work))));
        totals.into_inner()
    }

    /// Whether a violation of `rule` ends the campaign.
    pub fn counts(&self, rule: Rule) -> bool {
        self.rules.is_empty() || self.rules.contains(&rule)
    }
}

impl Totals {
    /// Whether there were too few grants or faults for the lack of violations to mean anything.
    pub fn is_too_quiet(&self) -> bool {
        let seeds = self.seeds.max(1);
        self.grants < seeds * LEAST_GRANTS
            || self.faults.values().sum::<u64>() < seeds * LEAST_FAULTS
    }

    fn add(&mut self, run: &Run) {
        self.seeds += 1;
        self.simulated += run.history.end();
        for fault in &run.history.faults {
            *self.faults.entry(fault.kind.clone()).or_default() += 1;
        }
        let mut saw = |name: &str, times| *self.sightings.entry(name.into()).or_default() += times;
        run.ambushes.iter().for_each(|step| saw(&format!("ambushes after {step}"), 1));
        run.excuses.iter().for_each(|excuse| saw(excuse, 1));
        saw("runs with an excuse", (!run.excuses.is_empty()).into());
        saw("recoveries", run.recoveries as u64);
        saw("clients forgotten", run.forgotten as u64);
        saw("runs halted by a stale list", run.stranded.into());
        saw("runs paused by a stale list", run.unseated.into());
        for (hold, grant) in run.history.grants() {
            self.grants += 1;
            let kind = match hold.request.mode {
                Mode::Read => "grants to readers",
                Mode::Permit(_) => "grants of permits",
                Mode::Exclusive if grant.lease != hold.id => "grants by re-entry",
                Mode::Exclusive if hold.request.resources.len() > 1 => {
                    "grants of several resources"
                }
                Mode::Exclusive => "grants of one lock",
            };
            saw(kind, 1);
        }
        for event in &run.history.events {
            match event.what {
                What::Renewed(..) => saw("renewals", 1),
                What::Lost(_) => saw("losses", 1),
                What::Fenced { .. } => saw("fencing tokens", 1),
                What::Stale(_) => saw("stale tokens refused", 1),
                _ => {}
            }
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, count: u64| writeln!(f, "{name:<40}{count:>12}");
        row("seeds", self.seeds)?;
        row("simulated seconds", self.simulated.as_secs())?;
        row("grants", self.grants)?;
        self.sightings.iter().try_for_each(|(name, &count)| row(name, count))?;
        row("faults", self.faults.values().sum())?;
        self.faults.iter().try_for_each(|(kind, &count)| row(&format!("  {kind}"), count))
    }
}
