//! Deterministic simulation: the real client, on simulated time and a simulated network, against
//! simulated nodes that run the real Lua. One seed gives one run, exactly.
//!
//! | module | its job |
//! |---|---|
//! | `scenario` | the shape of a run, from its seed |
//! | `plot` | the phases of a run, and what is checked after them |
//! | `director`, `faults` | when faults strike, and what they do |
//! | `premise` | which faults the promise covers, and what is owed under them |
//! | `recoveries` | what a majority's loss excuses, and by when it must be over |
//! | `failover` | runs of their own, under Sentinels or in a Cluster |
//! | `lists`, `marks` | the lists that the deployment has had, and what the nodes say of it |
//! | `process`, `socket` | a client's surroundings |
//! | `network`, `clock` | links and clocks. The servers are the library's, in `src/testing/node` |
//! | [`campaign`] | many seeds, and their totals |
//! | [`canary`] | planted bugs |

pub mod campaign;
pub mod canary;
mod clock;
mod director;
mod failover;
mod faults;
mod lists;
mod marks;
mod network;
mod plot;
mod premise;
mod process;
mod recoveries;
mod scenario;
mod socket;
mod stage;
mod transcript;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rand::SeedableRng;
pub use redlock::testing::node;
use tokio::runtime::Runtime;

use crate::check::Violation;
use crate::history::{History, What};
use director::Director;
pub use faults::Kind;
pub use premise::Premise;
use scenario::{Dice, Scenario};
use stage::{Stage, panic_message};
pub use transcript::Exchange;

/// One run, named by its seed.
#[derive(Debug, Clone, Copy)]
pub struct Simulation {
    /// Decides everything.
    pub seed: u64,
    /// Which conditions of the promise hold.
    pub premise: Premise,
    /// Whether to keep every command and reply. The run is the same either way.
    pub transcribe: bool,
}

/// What came of a run.
#[derive(Debug)]
pub struct Run {
    /// The nodes, clients, timings and kinds of fault that the seed chose.
    pub scenario: String,
    /// What the clients saw.
    pub history: History,
    /// The broken promises, the gravest first.
    pub violations: Vec<Violation>,
    /// The step after which each ambush was sprung.
    pub ambushes: Vec<&'static str>,
    /// The reason for each overlap, or fencing token out of order, that the promise allows.
    pub excuses: Vec<&'static str>,
    /// How many times a majority lost its data.
    pub recoveries: usize,
    /// How many times an operator had a client forgotten.
    pub forgotten: usize,
    /// Whether stale lists left the current one no majority, so that progress went unchecked.
    pub stranded: bool,
    /// Whether a contest for seats led to a recovery, which was given the time that one takes.
    pub unseated: bool,
    /// Every command that a node ran, if that was asked for.
    pub transcript: Vec<Exchange>,
}

impl Simulation {
    /// The run of `seed`, with no transcript.
    pub fn new(seed: u64, premise: Premise) -> Self {
        Self { seed, premise, transcribe: false }
    }

    /// Whether it can have faults of all these kinds. Far quicker than a run.
    pub fn has(self, kinds: &[Kind]) -> bool {
        let scenario = Scenario::draw(self.seed, self.premise, &mut Dice::seed_from_u64(self.seed));
        kinds.iter().all(|kind| scenario.kinds.contains(kind))
    }

    /// Runs it on this thread, and judges it.
    pub fn run(self) -> Run {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().expect("a runtime starts");
        let _inside = runtime.enter();
        let mut dice = Dice::seed_from_u64(self.seed);
        let scenario = Scenario::draw(self.seed, self.premise, &mut dice);
        let stage = Arc::new(Stage::new(scenario, Dice::from_rng(&mut dice)));
        stage.network.lock().transcript = self.transcribe.then(Vec::new);

        if self.premise == Premise::Failover {
            let run = perform(&runtime, &stage, failover::play(&stage, dice));
            return Run { violations: failover::judge(&run.history), ..run };
        }

        let mut director = Director::new(stage.clone(), dice);
        let run = perform(&runtime, &stage, plot::play(&mut director));
        let (violations, excuses) = plot::judge(&run.history, &director);
        Run {
            violations,
            excuses,
            recoveries: director.recoveries.len().saturating_sub(1),
            ambushes: director.ambushes,
            stranded: director.is_stranded,
            unseated: director.was_unseated,
            ..run
        }
    }
}

/// Plays `plot` to its end, and gives what happened, not yet judged.
fn perform(runtime: &Runtime, stage: &Stage, plot: impl Future<Output = ()>) -> Run {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| runtime.block_on(plot))) {
        stage.note(What::Unexpected(panic_message(&*panic).into()));
    }
    Run {
        scenario: format!("{:?}", stage.scenario),
        history: History::new(std::mem::take(&mut stage.events.lock())),
        violations: Vec::new(),
        ambushes: Vec::new(),
        excuses: Vec::new(),
        recoveries: 0,
        forgotten: stage.forgotten.lock().len(),
        stranded: false,
        unseated: false,
        transcript: stage.network.lock().transcript.take().unwrap_or_default(),
    }
}
