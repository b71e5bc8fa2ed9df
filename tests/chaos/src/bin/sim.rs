//! `make sim`: many simulated runs, or one of them in detail.

use std::io::IsTerminal;
use std::num::NonZero;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use clap::Parser;
use redlock_chaos::check::{Rule, Violation};
use redlock_chaos::sim::campaign::{Campaign, Totals};
use redlock_chaos::sim::canary::repository;
use redlock_chaos::sim::{Kind, Premise, Run, Simulation};
use redlock_chaos::timeline;

// Lua and the client allocate so much that the system's allocator takes a quarter of the time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the real client against simulated nodes, under faults. One seed gives one run, exactly.
#[derive(Parser)]
struct Options {
    /// How many seeds to run.
    #[arg(long, default_value_t = 2_000)]
    seeds: u64,
    /// The kind of run [default: `kept`, then a tenth as many seeds of each other kind].
    #[arg(long)]
    premise: Option<Premise>,
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many runs go on at once [default: one for each core].
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Stops only for this rule.
    #[arg(long)]
    rule: Vec<Rule>,
    /// Runs only the seeds that have this kind of fault.
    #[arg(long)]
    with: Vec<Kind>,
    /// Goes on after a violation, and prints one line for each seed that has any.
    #[arg(long)]
    keep_going: bool,
    /// Prints every event, command and reply of each run.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let threads = options.threads.or(std::thread::available_parallelism().ok());
    let plan = match options.premise {
        Some(premise) => vec![(premise, options.seeds)],
        None => vec![
            (Premise::Kept, options.seeds),
            (Premise::BrokenClocks, options.seeds / 10),
            (Premise::MajorityLoss, options.seeds / 10),
            (Premise::RestartDelay, options.seeds / 10),
            (Premise::Failover, options.seeds / 50),
        ],
    };
    let mut all_pass = true;
    for (premise, count) in plan {
        let campaign = Campaign {
            seeds: options.from..options.from.saturating_add(count),
            premise,
            threads: threads.map_or(1, NonZero::get),
            rules: options.rule.clone(),
            faults: options.with.clone(),
        };
        if options.trace {
            for seed in campaign.seeds.clone() {
                trace(&Simulation { seed, premise, transcribe: true }.run());
            }
        }
        if options.keep_going {
            all_pass &= list_failures(&campaign) == 0;
        } else if count > 0 && !passes(&campaign, count) {
            return ExitCode::FAILURE;
        }
    }
    if all_pass { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints the gravest violation of each seed that has one and the totals, and says how many do.
fn list_failures(campaign: &Campaign) -> usize {
    let failures = AtomicUsize::new(0);
    let list = |seed, broken: &Violation| {
        println!("{} {seed}: {:?}: {}", campaign.premise, broken.rule, broken.message);
        failures.fetch_add(1, Ordering::Relaxed);
        false
    };
    let totals = campaign.run_until(|_| {}, list);
    println!("{:?}, seeds {:?}\n{totals}", campaign.premise, campaign.seeds);
    failures.into_inner()
}

fn passes(campaign: &Campaign, count: u64) -> bool {
    println!("{:?}, seeds {:?}", campaign.premise, campaign.seeds);
    let began = Instant::now();
    let (step, end) = if std::io::stderr().is_terminal() { (20, '\r') } else { (5_000, '\n') };
    let totals = campaign.run(|&Totals { seeds, grants, .. }| {
        if seeds % step == 0 {
            eprint!("{seeds} of {count} seeds, {grants} grants{end}");
        }
    });
    println!("{totals}");
    match totals.failed {
        Some(seed) => explain(campaign, seed),
        None if count > 10 && totals.is_too_quiet() => println!("FAILED: too few grants or faults"),
        None => {
            println!("no violations, in {:.0?}\n", began.elapsed());
            return true;
        }
    }
    false
}

fn explain(campaign: &Campaign, seed: u64) {
    let Run { history, mut violations, scenario, .. } =
        Simulation::new(seed, campaign.premise).run();
    violations.retain(|broken| campaign.counts(broken.rule));
    let gravest = violations.first().expect("a seed fails the same way each time");
    println!("FAILED: seed {seed}\n{scenario}\n\n{}", gravest.explain(&history));
    let picture =
        timeline::draw(&history, gravest.window(&history), &gravest.message, &gravest.holds);
    let directory = repository().join("target/sim");
    let path = directory.join(format!("seed-{seed}.svg"));
    match std::fs::create_dir_all(directory).and_then(|()| std::fs::write(&path, picture)) {
        Ok(()) => println!("timeline: {}", path.display()),
        Err(error) => println!("no timeline: {}: {error}", path.display()),
    }
    let premise = campaign.premise;
    println!("replay:   make sim ARGS='--premise {premise} --from {seed} --seeds 1 --trace'");
}

fn trace(run: &Run) {
    let commands = run.transcript.iter().map(|exchange| (exchange.at, exchange.to_string()));
    let events = run.history.events.iter().map(|event| (event.at, event.to_string()));
    let mut lines: Vec<_> = commands.chain(events).collect();
    lines.sort_by_key(|(at, _)| *at);
    println!("{}", run.scenario);
    lines.iter().for_each(|(_, line)| println!("{line}"));
}
