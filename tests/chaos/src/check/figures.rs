//! The numbers that describe a run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::history::{History, Refusal, Target, What};

/// What a run did and how well the service held up.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Figures {
    /// Faults of each kind.
    pub faults: BTreeMap<String, usize>,
    /// Guards given.
    pub grants: usize,
    /// Guards whose holders saw them lost.
    pub losses: usize,
    /// Increments that the store acknowledged.
    pub writes: usize,
    /// Reads and writes that the store refused for a stale token.
    pub stale: usize,
    /// Calls that ran to their end while their client was well and a majority was up for it.
    pub calls: usize,
    /// Those of `calls` that got neither a guard nor `Held`.
    pub failed_calls: usize,
    /// Those of `failed_calls` that the caller's own deadline cut short.
    pub hurried_calls: usize,
    /// The longest time with a majority up for some client, and no grant to any.
    pub longest_stall: Duration,
}

impl Figures {
    /// The figures of a run with this many nodes and clients.
    pub fn new(history: &History, nodes: usize, clients: usize) -> Self {
        let grants = history.grants();
        let mut figures = Self {
            grants: grants.len(),
            losses: grants.iter().filter(|(_, g)| g.lost.is_some()).count(),
            ..Self::default()
        };
        for event in &history.events {
            match &event.what {
                What::Fault { kind, .. } => *figures.faults.entry(kind.clone()).or_default() += 1,
                What::Wrote { .. } => figures.writes += 1,
                What::Stale(_) => figures.stale += 1,
                _ => {}
            }
        }
        let served: Vec<_> = (0..clients).map(|c| served(history, nodes, c)).collect();
        for hold in &history.holds {
            let refusal = hold.refused.map(|(_, why)| why);
            if let Some(answered) = hold.answered()
                && let Some(span) = span_at(&served[hold.id.client], hold.asked)
                && answered <= span.end
                && refusal != Some(Refusal::Cancelled)
            {
                figures.calls += 1;
                figures.failed_calls += usize::from(refusal.is_some_and(|r| r != Refusal::Held));
                figures.hurried_calls += usize::from(refusal == Some(Refusal::OutOfTime));
            }
        }
        for pair in grants.windows(2) {
            let (from, to) = (pair[0].1.from, pair[1].1.from);
            for spans in &served {
                let later = &spans[spans.partition_point(|span| span.end <= from)..];
                for span in later.iter().take_while(|span| span.start < to) {
                    let stall = span.end.min(to) - span.start.max(from);
                    figures.longest_stall = figures.longest_stall.max(stall);
                }
            }
        }
        figures
    }

    /// The share of calls that got an answer while a majority was up.
    pub fn availability(&self) -> f64 {
        1.0 - self.failed_calls as f64 / self.calls as f64
    }
}

fn span_at(spans: &[Range<Duration>], at: Duration) -> Option<&Range<Duration>> {
    let span = spans.get(spans.partition_point(|span| span.end <= at));
    span.filter(|span| span.contains(&at))
}

/// The times when `client` has no fault itself, and none on a majority of its nodes and links.
fn served(history: &History, nodes: usize, client: usize) -> Vec<Range<Duration>> {
    let edges = history.faults.iter().flat_map(|f| [f.from, f.to]);
    let edges: BTreeSet<_> = edges.chain([Duration::ZERO, Duration::MAX]).collect();
    let mut faults = history.faults.iter().peekable();
    let mut active = Vec::new();
    let mut spans: Vec<Range<Duration>> = Vec::new();
    for (&from, &to) in edges.iter().zip(edges.iter().skip(1)) {
        active.extend(std::iter::from_fn(|| faults.next_if(|f| f.from <= from)));
        active.retain(|fault| fault.to > from);
        let struck = |target| active.iter().any(|fault| fault.on == target);
        let up = (0..nodes)
            .filter(|&node| !struck(Target::Node(node)) && !struck(Target::Link { client, node }));
        if up.count() > nodes / 2 && !struck(Target::Client(client)) {
            match spans.last_mut() {
                Some(last) if last.end == from => last.end = to,
                _ => spans.push(from..to),
            }
        }
    }
    spans
}
