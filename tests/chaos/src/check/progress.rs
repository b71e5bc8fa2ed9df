//! What must happen once the faults stop.

use std::time::Duration;

use super::{Expect, Fairness, Findings, Rule};
use crate::history::{History, Hold, Mode, What};

/// For how long after a grant a client may pass the lease among its own tasks, and a millisecond
/// each for its clock and for ours.
const TURN: Duration = Duration::from_millis(12);

pub(super) fn check(history: &History, expect: &Expect, found: &mut Findings) {
    let mut too_quiet = |message| found.add(Rule::TooQuiet, history.end(), &[], message);
    for (what, count, least) in [
        ("grants", history.grants().len(), expect.min_grants),
        ("faults", history.faults.len(), expect.min_faults),
    ] {
        if count < least {
            too_quiet(format!("only {count} {what}, and a run needs {least}"));
        }
    }
    let Some(calm) = history.calm else {
        return too_quiet("the faults never stopped, so progress is unchecked".into());
    };
    recovery(history, calm, expect, found);
    if let Some(bound) = &expect.fairness {
        fairness(history, calm + bound.settle, bound, found);
    }
    for event in &history.events {
        if let What::Leftover { node, key } = &event.what {
            let message = format!("node {node} has {key:?} after every TTL has passed");
            found.add(Rule::Leftover, event.at, &[], message);
        }
    }
}

fn recovery(history: &History, calm: Duration, expect: &Expect, found: &mut Findings) {
    let bound = expect.recovery;
    let in_time = |at| (calm..=calm + bound).contains(&at);
    for &client in &expect.clients {
        let holds = history.holds.iter().filter(|h| h.id.client == client);
        let mut grants = holds.clone().filter_map(|hold| hold.grant.as_ref());
        if !grants.any(|grant| in_time(grant.from)) {
            let asked = holds.filter(|hold| hold.asked <= calm + bound);
            let last: Vec<_> = asked.rev().take(3).map(|hold| hold.id).collect();
            let message = format!("client {client} got no lock within {bound:?} of the last fault");
            found.add(Rule::Recovery, calm + bound, &last, message);
        }
    }
}

fn fairness(history: &History, from: Duration, bound: &Fairness, found: &mut Findings) {
    // A request for several resources has no one place in line, and a `try_` call has none at all.
    let mut queued: Vec<&Hold> = history.holds.iter().collect();
    queued.retain(|h| h.asked >= from && h.request.waits && h.request.resources.len() == 1);
    for (index, waiter) in queued.iter().enumerate() {
        let served = waiter.answered().unwrap_or(history.end());
        let came_later = |rival: &Hold| rival.asked > waiter.asked + bound.grace;
        let overtakes = |rival: &&&Hold| {
            let modes = (waiter.request.mode, rival.request.mode);
            came_later(rival)
                && rival.request.resources == waiter.request.resources
                && modes != (Mode::Read, Mode::Read)
                && (rival.grant.as_ref()).is_some_and(|g| g.from < served && g.lease == rival.id)
                && (rival.id.client == waiter.id.client
                    || !history.holds.iter().any(|h| !came_later(h) && is_in_turn_of(h, rival)))
        };
        let later = queued[index + 1..].iter();
        let mut ahead: Vec<&Hold> =
            (later.take_while(|rival| rival.asked < served)).filter(overtakes).copied().collect();
        // Two that the nodes admit together race for the slots, and the winner's whole turn can pass
        // before the other has one. That is one change of order.
        if matches!(waiter.request.mode, Mode::Permit(_)) {
            ahead.sort_by_key(|rival| rival.answered());
            ahead.dedup_by(|rival, first| {
                rival.id.client != waiter.id.client && is_in_turn_of(first, rival)
            });
        }
        if ahead.len() > bound.overtakes {
            let (id, count) = (waiter.id, ahead.len());
            let message = format!("{count} later arrivals were served before {id}");
            found.add(Rule::Fairness, served, &[id, ahead[0].id], message);
        }
    }
}

/// Whether `hold` was granted in the turn that its client got through `first`.
fn is_in_turn_of(first: &Hold, hold: &Hold) -> bool {
    let (Some(began), Some(grant)) = (&first.grant, &hold.grant) else { return false };
    first.id.client == hold.id.client
        && first.request.resources == hold.request.resources
        && (began.from..=began.from + TURN).contains(&grant.from)
}
