//! Whole runs.

use std::thread;

use redlock_chaos::sim::campaign::{Campaign, Totals};
use redlock_chaos::sim::{Kind, Premise, Simulation};

const FAULTS: &str = "restart, restart from a snapshot, flush, eviction, freeze, script flush, full memory, \
    clock set back, replica attaches, replica leaves, demotion, promotion, failover, cut, \
    one-way cut, delay, disconnect, stall, kill, node swap, stale list, short list, other names, \
    break, reset, left out of a reset, grow, shrink";

fn clean_campaign(seeds: u64, premise: Premise) -> Totals {
    clean_campaign_with(seeds, premise, Vec::new())
}

/// Runs only those of the seeds that have `faults`.
fn clean_campaign_with(seeds: u64, premise: Premise, faults: Vec<Kind>) -> Totals {
    let campaign = Campaign { seeds: 0..seeds, premise, threads: 2, rules: Vec::new(), faults };
    let totals = campaign.run(|_| {});
    if let Some(seed) = totals.failed {
        let run = Simulation::new(seed, premise).run();
        panic!("seed {seed}: {}", run.violations[0].explain(&run.history));
    }
    assert!(!totals.is_too_quiet(), "{totals}");
    totals
}

#[test]
fn every_promise_holds_under_every_kind_of_fault() {
    let totals = clean_campaign(80, Premise::Kept);
    for kind in FAULTS.split(", ") {
        assert!(totals.faults.contains_key(kind), "no {kind}:\n{totals}");
    }
    for kind in ["ambushes after a round", "grants to readers", "grants of permits", "losses"] {
        assert!(totals.sightings.get(kind) > Some(&0), "no {kind}:\n{totals}");
    }
}

/// It may strike only in a run with few other losses, and so is too rare for the seeds above.
#[test]
fn every_promise_holds_with_rubbish_on_a_node() {
    let totals = clean_campaign_with(250, Premise::Kept, vec![Kind::Spoil]);
    assert!(totals.faults.contains_key("rubbish"), "{totals}");
}

#[test]
fn fencing_holds_when_clocks_are_broken() {
    let totals = clean_campaign(10, Premise::BrokenClocks);
    assert!(totals.faults["clock jump"] > 0 && totals.sightings["fencing tokens"] > 0);
}

#[test]
fn locks_survive_when_a_majority_forgets() {
    let totals = clean_campaign(24, Premise::MajorityLoss);
    for kind in ["recoveries", "ambushes after a report", "clients forgotten"] {
        assert!(totals.sightings.get(kind) > Some(&0), "no {kind}:\n{totals}");
    }
}

#[test]
fn restart_delay_keeps_exclusion_after_a_majority_forgets() {
    let totals = clean_campaign(6, Premise::RestartDelay);
    assert!(totals.faults.contains_key("clock set back"), "{totals}");
}

#[test]
fn locks_hold_through_failovers_and_migrations() {
    let totals = clean_campaign(4, Premise::Failover);
    for kind in
        ["planned failover", "crash", "island", "silent cut", "migration", "aborted migration"]
    {
        assert!(totals.faults.contains_key(kind), "no {kind}:\n{totals}");
    }
}

#[test]
fn broken_clocks_do_give_two_holders() {
    let overlaps = |seed| {
        let history = Simulation::new(seed, Premise::BrokenClocks).run().history;
        history.grants_by_resource().values().any(|grants| {
            grants.windows(2).any(|pair| {
                let [(first, earlier), (_, later)] = pair else { unreachable!() };
                first.request.mode == redlock_chaos::history::Mode::Exclusive
                    && earlier.lease != later.lease
                    && later.from < earlier.to.min(later.to)
            })
        })
    };
    assert!((0..200).any(overlaps), "the runs with broken clocks test nothing new");
}

#[test]
fn one_seed_replays_exactly_down_to_every_command() {
    let record = |seed| {
        let premise = if seed % 2 == 0 { Premise::Kept } else { Premise::MajorityLoss };
        let run = Simulation { seed, premise, transcribe: true }.run();
        (run.history.events, run.transcript)
    };
    let mut previous = None;
    for seed in 0..4 {
        let first = record(seed);
        // A new thread has other hash keys, a new Lua state and other random numbers in tokio.
        let again = thread::spawn(move || record(seed)).join().unwrap();
        assert!(first == again, "seed {seed} ran differently the second time");
        assert!(previous.as_ref() != Some(&first), "seed {seed} ran like the one before");
        previous = Some(first);
    }
}
