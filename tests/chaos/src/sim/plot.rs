//! The phases of a run: a storm of faults, a calm in which everything must recover, and the
//! end of the clients, after which no lock may be left.

use std::time::Duration;

use super::clock::Millis;
use super::director::Director;
use super::faults::Kind;
use super::marks::OWN;
use super::premise::Premise;
use super::recoveries::{ENROLMENT, Hindsight, RESUME};
use super::scenario::SKEW;
use crate::check::{Expect, Fairness, Rule, Violation, check};
use crate::history::{Event, History, Hold, HoldId, Refusal, What};
use crate::workload::is_permanent;

/// How long after the last fault every node must vote again.
const REPAIR: Millis = 2_000;

/// How much longer it may take once lists have differed: a contested node is left alone so long.
const TRUCE: Millis = 2_000;

/// How long a queue outlives its last waiter, at most.
const TICKET: Millis = 60_000;

pub(super) async fn play(director: &mut Director) {
    let stage = director.stage.clone();
    director.run_until(stage.scenario.storm).await;
    while let Some(last) = director.last_cue() {
        director.run_until(last).await;
    }
    stage.note(What::Calm);
    if stage.scenario.kinds.contains(&Kind::Forget) {
        director.forget_awaited();
    }
    if stage.scenario.premise != Premise::BrokenClocks {
        recover(director).await;
        wind_down(director).await;
    }
    stage.note_counters();
}

async fn recover(director: &mut Director) {
    let stage = director.stage.clone();
    let calm = director.now();
    let size = director.lists.current().len();
    let unrepaired = |director: &Director| {
        let is_out = |node| director.mark_if_admitted(node).is_none_or(|mark| mark.nodes != size);
        director.nodes_owed_repair().into_iter().find(|&node| is_out(node))
    };
    let is_repaired = |director: &Director| unrepaired(director).is_none();
    if !wait(director, calm + repair(director), is_repaired).await {
        director.was_unseated = director.is_unseated();
    }
    let (limit, bound) = (repair(director), recovery(director));
    if !wait(director, calm + limit, is_repaired).await {
        director.is_stranded = director.is_usurped();
        if director.is_stranded {
            return;
        }
        let node = unrepaired(director).expect("the wait ended for want of a node");
        stage.note(What::Unexpected(format!(
            "node {node} is not repaired {limit} ms after the last fault"
        )));
    }
    let (clients, since) = (director.clients_owed_progress(), Duration::from_millis(calm));
    if !wait(director, calm + bound, |_| stage.served_all_since(&clients, since)).await {
        director.is_stranded = director.is_usurped();
    }
    director.run_until(calm + stage.scenario.calm).await;
}

async fn wind_down(director: &mut Director) {
    let stage = director.stage.clone();
    stage.stop_workers();
    director.operator.dismiss();
    let done = |director: &Director| director.processes.iter().all(|process| process.is_done());
    if !wait(director, director.now() + recovery(director), done).await {
        return stage.note(What::Unexpected("a call never returned".into()));
    }
    let long_ttl = stage.scenario.mix.long_ttl.as_millis() as Millis;
    let expired = director.now() + (long_ttl.max(TICKET) + director.setback) * 11 / 10;
    wait(director, expired, |director| leftovers(director).is_empty()).await;
    leftovers(director).into_iter().for_each(|leftover| stage.note(leftover));
}

/// Runs until `condition` holds or `deadline` comes, and says whether it holds.
async fn wait(
    director: &mut Director,
    deadline: Millis,
    condition: impl Fn(&Director) -> bool,
) -> bool {
    while !condition(director) {
        if director.now() >= deadline {
            return false;
        }
        director.run_until(deadline.min(director.now() + 50)).await;
    }
    true
}

fn leftovers(director: &Director) -> Vec<What> {
    let on_node = |node: usize| {
        // The clients end with their work, which may be halfway through a repair.
        let abandoned = director.mark_if_admitted(node).is_none();
        let may_stay = |key: &str, expires: bool| {
            is_permanent(key)
                || abandoned && matches!(key.strip_prefix(OWN), Some("repair" | "reports" | "reclaimed" | "attended"))
                // Tombstones outlast their leases by a minute.
                || expires && key.ends_with(":broken")
        };
        director.on_node(node, |server| {
            let keys = server.keys().map(|(key, expires)| (String::from_utf8_lossy(key), expires));
            let keys = keys.filter(|(key, expires)| !may_stay(key, *expires));
            keys.map(|(key, _)| What::Leftover { node, key: key.into() }).collect::<Vec<_>>()
        })
    };
    let nodes = (0..director.machines.len()).filter(|&node| !director.machines[node].is_spoiled);
    nodes.filter_map(on_node).flatten().collect()
}

/// The time within which every node votes. What is timed by a node's clock waits for a setback.
fn repair(director: &Director) -> Millis {
    let truce = if director.lists.never_changed() { 0 } else { TRUCE };
    let scenario = &director.stage.scenario;
    let enrolment = scenario.mix.long_ttl.as_millis() as Millis + ENROLMENT;
    let pause = if scenario.assumes_new { 0 } else { RESUME };
    let recovers = director.recoveries.len() > 1 || director.was_unseated;
    let awaited =
        if scenario.premise.loses_majorities() || recovers { enrolment + RESUME } else { pause };
    REPAIR + truce + awaited + scenario.restart_delay.as_millis() as Millis + director.setback
}

/// The time within which each client gets a lock: the nodes are repaired, a dead client's lease
/// runs out, and every other task has its longest turn.
fn recovery(director: &Director) -> Millis {
    let scenario = &director.stage.scenario;
    let tasks = (scenario.clients * scenario.workers).div_ceil(scenario.teams) as u32;
    repair(director).max(REPAIR + TRUCE)
        + SKEW * 1_000
        + (scenario.mix.long_ttl + scenario.mix.short_ttl * 2 * tasks).as_millis() as Millis
}

/// The broken promises, and the reason for each overlap or the like that the promise allows.
pub(super) fn judge(history: &History, director: &Director) -> (Vec<Violation>, Vec<&'static str>) {
    let excused = director.excused_rules();
    let fairness = Fairness {
        settle: Duration::from_secs(1),
        grace: Duration::from_millis(100),
        overtakes: 2,
    };
    let expect = Expect {
        exclusion: !excused.contains(&Rule::Exclusion),
        clients: director.clients_owed_progress(),
        recovery: Duration::from_millis(recovery(director)),
        fairness: Some(fairness),
        // One run is short. A campaign checks that its runs together were not too quiet.
        min_grants: 0,
        min_faults: 0,
    };
    let mut violations = check(history, &expect);
    let hindsight = Hindsight::new(history, director);
    if director.stage.scenario.premise.loses_majorities() {
        violations.extend(hindsight.late_recoveries());
    }
    violations.extend(disturbances(history, director, &hindsight));
    violations.retain(|broken| !excused.contains(&broken.rule));
    violations.sort_by_key(|broken| (broken.rule, broken.at));

    let scenario = &director.stage.scenario;
    let clocks_suffice = scenario.nodes_roughly_agree_on_time() && director.setback == 0;
    let (mut excuses, mut rivals) = (Vec::new(), Vec::new());
    violations.retain(|broken| {
        let excuse = match broken.rule {
            Rule::Exclusion if scenario.premise == Premise::MajorityLoss => hindsight
                .excuse_for_overlap(broken)
                .inspect(|_| rivals.extend(broken.holds.clone())),
            // Two holders at once have no order, and a later recovery may keep either.
            Rule::Fencing | Rule::Disturbed
                if broken.holds.iter().all(|id| rivals.contains(id)) =>
            {
                return false;
            }
            Rule::Fencing if !clocks_suffice && hindsight.token_was_forgotten(broken) => {
                Some("tokens that fell with the clocks")
            }
            _ => None,
        };
        excuses.extend(excuse);
        excuse.is_none()
    });
    (violations, excuses)
}

/// The losses and failed calls of the clients that the faults spared.
fn disturbances(history: &History, director: &Director, hindsight: &Hindsight) -> Vec<Violation> {
    let scenario = &director.stage.scenario;
    // A resize that meets a blackout can take two pauses, and an exit that meets one is not clean.
    let calls_succeed = scenario.spares_every_client()
        && !(scenario.blackout
            && (scenario.kinds.contains(&Kind::Resize) || hindsight.anyone_vanished()));
    // While the nodes are away, a caller's own limit can run out, or that of a `try_` call.
    let ran_out = |id: &HoldId| {
        let has_run_out = |hold: &Hold| {
            let Some((at, refusal)) = hold.refused else { return false };
            let (asked, at) = (hold.asked.as_millis() as Millis, at.as_millis() as Millis);
            let mut wipes = director.wipes.iter();
            let met_it =
                wipes.any(|wipe| wipe.at <= at && wipe.back.is_none_or(|back| back >= asked));
            refusal == Refusal::OutOfTime || !hold.request.waits && met_it
        };
        scenario.blackout && history.holds.iter().any(|hold| hold.id == *id && has_run_out(hold))
    };
    let disturbance = |event: &Event| {
        let (hold, error) = match &event.what {
            What::Deprived(hold, error) if !director.may_disturb(hold.client) => (hold, error),
            What::Failed(hold, error) if calls_succeed && !ran_out(hold) => (hold, error),
            _ => return None,
        };
        let message = format!("no fault struck {hold}, and it was told: {error}");
        Some(Violation { rule: Rule::Disturbed, at: event.at, message, holds: vec![*hold] })
    };
    history.events.iter().filter_map(disturbance).collect()
}
