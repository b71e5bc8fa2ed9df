//! Whole runs.

use std::thread;

use redlock_chaos::sim::campaign::{Campaign, Totals};
use redlock_chaos::sim::{Premise, Simulation};

fn clean_campaign(seeds: u64, premise: Premise) -> Totals {
    let campaign = Campaign { seeds: 0..seeds, premise, threads: 2, rules: Vec::new() };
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
    assert_eq!(totals.faults.len(), 14, "a kind of fault never struck:\n{totals}");
    for kind in ["aimed ambushes", "grants to readers", "grants of permits", "losses"] {
        assert!(totals.sightings.get(kind) > Some(&0), "no {kind}:\n{totals}");
    }
}

#[test]
fn fencing_holds_when_clocks_are_broken() {
    let totals = clean_campaign(20, Premise::BrokenClocks);
    assert!(totals.faults["clock jump"] > 0 && totals.sightings["fencing tokens"] > 0);
}

#[test]
fn locking_resumes_after_a_majority_forgets() {
    clean_campaign(20, Premise::MajorityLoss);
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
        let run = Simulation { seed, premise: Premise::Kept, transcribe: true }.run();
        (run.history.events, run.transcript)
    };
    let mut previous = None;
    for seed in 0..8 {
        let first = record(seed);
        // A new thread has other hash keys, a new Lua state and other random numbers in tokio.
        let again = thread::spawn(move || record(seed)).join().unwrap();
        assert!(first == again, "seed {seed} ran differently the second time");
        assert!(previous.as_ref() != Some(&first), "seed {seed} ran like the one before");
        previous = Some(first);
    }
}
