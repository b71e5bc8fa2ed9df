//! Judges a history.

mod fencing;
mod figures;
mod progress;
mod safety;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

pub use figures::Figures;

use crate::history::{History, HoldId, What};

/// What a run must show.
#[derive(Debug, Clone)]
pub struct Expect {
    /// Whether the run kept the assumptions of mutual exclusion. One that breaks the clock bound
    /// does not, and then only the fencing tokens and the counters must hold.
    pub exclusion: bool,
    /// The clients that are owed a lock once faults stop.
    pub clients: Vec<usize>,
    /// Each of them gets one within this time.
    pub recovery: Duration,
    /// How fair waiting must be once faults stop, if that is checked.
    pub fairness: Option<Fairness>,
    /// A run with fewer grants shows nothing.
    pub min_grants: usize,
    /// A run with fewer faults shows nothing.
    pub min_faults: usize,
}

/// The bound on being passed in the queue for one resource.
#[derive(Debug, Clone)]
pub struct Fairness {
    /// Waiters count from this long after the faults stop, when the clients have reconnected.
    pub settle: Duration,
    /// Requests closer together than this arrived at the same time.
    pub grace: Duration,
    /// How many later arrivals may be served before a waiter, besides those in another client's turn.
    pub overtakes: usize,
}

/// The promises that are checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Rule {
    /// Guards that exclude each other never have validity at the same moment.
    Exclusion,
    /// A permit has one of its semaphore's slots. With `Exclusion`, that makes at most k permits.
    Slot,
    /// A lost guard stays lost.
    Revival,
    /// A fencing token is above all that came before it, and one lease has one token.
    Fencing,
    /// The fenced counter loses no acknowledged update.
    LostUpdate,
    /// Nothing happens that no fault excuses.
    Unexpected,
    /// A client that no fault strikes keeps its locks, and with nothing else wrong no call fails.
    Disturbed,
    /// Once faults stop, every client gets a lock.
    Recovery,
    /// No key outlives its TTL.
    Leftover,
    /// Waiters are served in order of arrival.
    Fairness,
    /// The run had enough grants and faults to mean something.
    TooQuiet,
}

/// A broken promise.
#[derive(Debug, Clone)]
pub struct Violation {
    /// Which one.
    pub rule: Rule,
    /// When it was broken.
    pub at: Duration,
    /// How.
    pub message: String,
    /// The holds that show it.
    pub holds: Vec<HoldId>,
}

/// Every broken promise in `history`, the gravest rule first and then by time.
pub fn check(history: &History, expect: &Expect) -> Vec<Violation> {
    let mut found = Findings::default();
    safety::check(history, expect, &mut found);
    fencing::check(history, expect, &mut found);
    progress::check(history, expect, &mut found);
    found.0.sort_by_key(|broken| (broken.rule, broken.at));
    found.0
}

#[derive(Default)]
struct Findings(Vec<Violation>);

impl Findings {
    fn add(&mut self, rule: Rule, at: Duration, holds: &[HoldId], message: String) {
        self.0.push(Violation { rule, at, message, holds: holds.to_vec() });
    }
}

impl Violation {
    /// The time worth looking at: from a little before the first of its holds to a little after.
    pub fn window(&self, history: &History) -> Range<Duration> {
        let first = history.holds.iter().find(|h| self.holds.contains(&h.id));
        let from = first.map_or(self.at, |hold| hold.asked.min(self.at));
        let margin = ((self.at - from) / 2).max(Duration::from_millis(200));
        from.saturating_sub(margin)..self.at + margin
    }

    /// The violation and the few events that matter: those of its holds, and the faults nearby.
    pub fn explain(&self, history: &History) -> String {
        const MOST_FAULTS: usize = 8;
        let mut text = format!("{:?}: {}\n", self.rule, self.message);
        let ours = |what: &What| what.hold().is_some_and(|id| self.holds.contains(&id));
        let events: Vec<_> = history.events.iter().filter(|e| ours(&e.what)).collect();
        for (index, event) in events.iter().enumerate() {
            // Of a series of renewals only the last matters.
            let mut later = events[index + 1..].iter().map(|later| &later.what);
            let superseded = matches!(event.what, What::Renewed(..))
                && matches!(
                    later.find(|what| what.hold() == event.what.hold()),
                    Some(What::Renewed(..))
                );
            if !superseded {
                let _ = writeln!(text, "  {event}");
            }
        }
        let from = self.window(history).start;
        let mut faults: Vec<_> = history.faults.iter().collect();
        faults.retain(|fault| fault.from <= self.at && fault.to >= from);
        for fault in &faults[faults.len().saturating_sub(MOST_FAULTS)..] {
            let (from, to) = (fault.from.as_secs_f64(), fault.to.as_secs_f64());
            let (on, kind) = (fault.on, &fault.kind);
            let _ = writeln!(text, "  {from:>11.6} s  {on}: {kind}, until {to:.6} s");
        }
        text
    }
}
