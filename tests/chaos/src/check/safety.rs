//! What must never happen.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Expect, Findings, Rule};
use crate::history::{Grant, History, Hold, HoldId, Mode, What};

type Held<'a> = (&'a Hold, &'a Grant);

pub(super) fn check(history: &History, expect: &Expect, found: &mut Findings) {
    for (resource, grants) in history.grants_by_resource() {
        if expect.exclusion {
            exclusion(resource, &grants, found);
        }
        fencing(resource, &grants, expect, found);
    }
    for held in history.grants() {
        one_guard(held, found);
    }
    counters(history, found);
    for event in &history.events {
        if let What::Unexpected(what) = &event.what {
            found.add(Rule::Unexpected, event.at, &[], what.clone());
        }
    }
}

fn exclusion(resource: &str, grants: &[Held<'_>], found: &mut Findings) {
    let mut valid: Vec<Held<'_>> = Vec::new();
    for &(hold, grant) in grants.iter().filter(|(_, grant)| grant.from < grant.to) {
        valid.retain(|(_, earlier)| earlier.to > grant.from);
        for &(rival, earlier) in &valid {
            let may_share = match (hold.request.mode, rival.request.mode) {
                (Mode::Read, Mode::Read) => true,
                (Mode::Permit(_), Mode::Permit(_)) => grant.slot != earlier.slot,
                _ => grant.lease == earlier.lease,
            };
            if !may_share {
                let overlap = grant.to.min(earlier.to) - grant.from;
                let (first, second) = (rival.id, hold.id);
                let message = format!("{first} and {second} both held {resource} for {overlap:?}");
                found.add(Rule::Exclusion, grant.from, &[first, second], message);
            }
        }
        valid.push((hold, grant));
    }
}

fn one_guard((hold, grant): Held<'_>, found: &mut Findings) {
    let id = hold.id;
    if let Mode::Permit(permits) = hold.request.mode
        && grant.slot.is_none_or(|slot| slot >= permits)
    {
        let message = format!("{id} has slot {:?} of {permits}", grant.slot);
        found.add(Rule::Slot, grant.from, &[id], message);
    }
    if grant.revived {
        let message = format!("{id} had validity again after its loss");
        found.add(Rule::Revival, grant.to, &[id], message);
    }
}

/// A lease's fencing token.
#[derive(Clone, Copy)]
struct Fence {
    token: u64,
    hold: HoldId,
    granted: Duration,
    /// From this time on, every new lease must get a higher token.
    binding: Duration,
}

fn fencing(resource: &str, grants: &[Held<'_>], expect: &Expect, found: &mut Findings) {
    // Each slot of a semaphore is a lock with a series of its own.
    let mut series = BTreeMap::<_, BTreeMap<HoldId, Fence>>::new();
    for (hold, grant) in grants {
        for &(at, token) in &grant.tokens {
            let leases = series.entry(grant.slot).or_default();
            let first = leases.entry(grant.lease).or_insert(Fence {
                token,
                hold: hold.id,
                granted: grant.from,
                // Leases that may overlap have no order until one has its token.
                binding: if expect.exclusion { grant.from } else { at },
            });
            if first.token != token {
                let message = format!("one lease had the tokens {} and {token}", first.token);
                found.add(Rule::Fencing, at, &[first.hold, hold.id], message);
            }
        }
    }
    for leases in series.into_values() {
        rising(resource, leases.into_values().collect(), found);
    }
}

fn rising(resource: &str, mut fences: Vec<Fence>, found: &mut Findings) {
    // In order of token, no lease may begin after one with a higher token became binding.
    fences.sort_by_key(|fence| (fence.token, fence.granted));
    let mut latest: Option<&Fence> = None;
    for (index, fence) in fences.iter().enumerate() {
        let twin = fences[..index].last().filter(|f| f.token == fence.token);
        if let Some(other) = twin.or(latest.filter(|lower| lower.granted > fence.binding)) {
            let mut pair = [fence, other];
            pair.sort_by_key(|fence| fence.granted);
            let [old, new] = pair;
            let message = format!("{resource} gave token {} after {}", new.token, old.token);
            found.add(Rule::Fencing, new.granted, &[old.hold, new.hold], message);
        }
        if latest.is_none_or(|lower| lower.granted < fence.granted) {
            latest = Some(fence);
        }
    }
}

/// Every increment reads the one before, so acknowledged values never repeat and the counter ends
/// at or above all of them. It can be higher, since a write may land without an acknowledgement.
fn counters(history: &History, found: &mut Findings) {
    let mut written = BTreeMap::<&str, BTreeMap<u64, HoldId>>::new();
    for event in &history.events {
        match &event.what {
            What::Wrote { hold, resource, value } => {
                if let Some(earlier) = written.entry(resource).or_default().insert(*value, *hold) {
                    let message = format!("{resource} was counted up to {value} twice");
                    found.add(Rule::LostUpdate, event.at, &[earlier, *hold], message);
                }
            }
            What::Counter { resource, value } => {
                let highest = written.get(&**resource).and_then(|w| w.last_key_value());
                if let Some((highest, hold)) = highest.filter(|(highest, _)| *highest > value) {
                    let message = format!("{resource} reached {highest} but ended at {value}");
                    found.add(Rule::LostUpdate, event.at, &[*hold], message);
                }
            }
            _ => {}
        }
    }
}
