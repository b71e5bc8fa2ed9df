//! What happened in a run, on one true clock that all its clients share.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One request for a lock, and the guard that it may get.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HoldId {
    /// The client, which keeps its number when it is killed and started again.
    pub client: usize,
    /// The client's task. Tasks started after a kill have new numbers.
    pub worker: usize,
    /// The task's request.
    pub serial: u64,
}

/// Who may hold a resource at the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// Nobody else.
    Exclusive,
    /// Other readers.
    Read,
    /// Holders of the other slots, of which there are this many in all.
    Permit(usize),
}

/// What a client asked for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// The resources, each named once.
    pub resources: Vec<String>,
    /// The kind of lock.
    pub mode: Mode,
    /// Whether the call queues behind a holder.
    pub waits: bool,
}

/// Why a request ended with no guard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Refusal {
    /// Someone else had the lock.
    Held,
    /// Too few nodes answered, and the library gave up.
    Unavailable,
    /// Too few nodes had answered when the caller's own `wait_at_most` ran out.
    OutOfTime,
    /// The client dropped the future.
    Cancelled,
}

/// What a fault strikes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Target {
    Node(usize),
    Link { client: usize, node: usize },
    Client(usize),
}

/// One thing that happened.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum What {
    /// Recorded before the call.
    Asked(HoldId, Request),
    /// The call gave no guard.
    Refused(HoldId, Refusal),
    /// The call gave a guard that is valid `until` then. It shares the lease that it `reenters`.
    Granted { hold: HoldId, until: Duration, slot: Option<usize>, reenters: Option<HoldId> },
    /// The guard was seen to be valid until this later time.
    Renewed(HoldId, Duration),
    /// The guard was seen to have no validity left.
    Lost(HoldId),
    /// The lease ended before its holder meant it to, for this reason.
    Deprived(HoldId, String),
    /// A call failed for want of nodes, with this error.
    Failed(HoldId, String),
    /// Recorded before the guard is released or dropped.
    Released(HoldId),
    /// The guard gave this fencing token, for which it was `asked` at that time.
    Fenced { hold: HoldId, token: u64, asked: Duration },
    /// The store acknowledged an increment of the resource's counter, to `value`.
    Wrote { hold: HoldId, resource: String, value: u64 },
    /// The store refused the guard's token.
    Stale(HoldId),
    /// Something that no fault excuses, such as an undocumented error or a client's crash.
    Unexpected(String),
    /// A fault of the named kind begins.
    Fault { id: u64, kind: String, on: Target },
    /// The fault with this id is over. For a node that forgot, that is when it votes again.
    Healed(u64),
    /// No fault is in force from here on.
    Calm,
    /// A counter, as read from the store after the last client stopped.
    Counter { resource: String, value: u64 },
    /// A key that is still on a node after the last lease should have expired.
    Leftover { node: usize, key: String },
}

/// One thing that happened, and when.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    /// True time since the run began.
    pub at: Duration,
    /// What happened.
    pub what: What,
}

/// The events of a run in order of time, gathered into holds and faults.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// Every event.
    pub events: Vec<Event>,
    /// Every request, in order of asking.
    pub holds: Vec<Hold>,
    /// Every fault, in order of beginning.
    pub faults: Vec<Fault>,
    /// When the faults stopped.
    pub calm: Option<Duration>,
}

/// All that is known of one request.
#[derive(Debug, Clone)]
pub struct Hold {
    /// Whose it is.
    pub id: HoldId,
    /// What was asked for.
    pub request: Request,
    /// When it was asked for.
    pub asked: Duration,
    /// When and why it was refused.
    pub refused: Option<(Duration, Refusal)>,
    /// The guard that it got.
    pub grant: Option<Grant>,
}

/// All that is known of one guard.
#[derive(Debug, Clone)]
pub struct Grant {
    /// When the client had it.
    pub from: Duration,
    /// The first of its expiry, loss and release. A killed client's guard runs to its expiry.
    pub to: Duration,
    /// The slot, if it is a permit.
    pub slot: Option<usize>,
    /// The hold that took the lease: this one, unless it is a re-entry.
    pub lease: HoldId,
    /// When the client saw that it was lost.
    pub lost: Option<Duration>,
    /// Whether it had validity again after that.
    pub revived: bool,
    /// The fencing tokens that it gave.
    pub tokens: Vec<Token>,
}

/// One answer to a call for a fencing token.
#[derive(Debug, Clone, Copy)]
pub struct Token {
    /// The token.
    pub number: u64,
    /// When the call began.
    pub asked: Duration,
    /// When it returned.
    pub returned: Duration,
}

/// One fault, from beginning to end.
#[derive(Debug, Clone)]
pub struct Fault {
    /// Its kind.
    pub kind: String,
    /// What it struck.
    pub on: Target,
    /// When it began.
    pub from: Duration,
    /// When it was over, or else the end of the run.
    pub to: Duration,
}

impl History {
    /// Sorts and gathers `events`. Those of one instant keep their order.
    ///
    /// # Panics
    /// If a hold is asked for twice, or an event refers to a hold or a fault that never began.
    pub fn new(mut events: Vec<Event>) -> Self {
        events.sort_by_key(|event| event.at);
        let end = events.last().map_or(Duration::ZERO, |event| event.at);
        let mut history = Self::default();
        let (mut holds, mut faults) = (BTreeMap::new(), BTreeMap::new());
        for &Event { at, ref what } in &events {
            match what {
                What::Asked(id, request) => {
                    let earlier = holds.insert(*id, history.holds.len());
                    assert!(earlier.is_none(), "{id} was asked for twice");
                    history.holds.push(Hold {
                        id: *id,
                        request: request.clone(),
                        asked: at,
                        refused: None,
                        grant: None,
                    });
                }
                What::Fault { id, kind, on } => {
                    faults.insert(id, history.faults.len());
                    history.faults.push(Fault { kind: kind.clone(), on: *on, from: at, to: end });
                }
                What::Healed(id) => history.faults[faults[id]].to = at,
                What::Calm => history.calm = Some(at),
                _ => {
                    if let Some(id) = what.hold() {
                        history.holds[holds[&id]].apply(at, what);
                    }
                }
            }
        }
        Self { events, ..history }
    }

    /// The time of the last event.
    pub fn end(&self) -> Duration {
        self.events.last().map_or(Duration::ZERO, |event| event.at)
    }

    /// The requests that got a guard, in order of granting.
    pub fn grants(&self) -> Vec<(&Hold, &Grant)> {
        let holds = self.holds.iter();
        let mut grants: Vec<_> = holds.filter_map(|h| Some((h, h.grant.as_ref()?))).collect();
        grants.sort_by_key(|(_, grant)| grant.from);
        grants
    }

    /// [`grants`](Self::grants), for each resource.
    pub fn grants_by_resource(&self) -> BTreeMap<&str, Vec<(&Hold, &Grant)>> {
        let mut resources = BTreeMap::<_, Vec<_>>::new();
        for (hold, grant) in self.grants() {
            for resource in &hold.request.resources {
                resources.entry(&**resource).or_default().push((hold, grant));
            }
        }
        resources
    }
}

impl Hold {
    /// When the call returned or was cancelled, unless its client was killed first.
    pub fn answered(&self) -> Option<Duration> {
        let granted = self.grant.as_ref().map(|grant| grant.from);
        granted.or(self.refused.map(|(at, _)| at))
    }

    fn apply(&mut self, at: Duration, what: &What) {
        match (what, &mut self.grant) {
            (&What::Refused(_, why), None) => self.refused = Some((at, why)),
            (&What::Granted { hold, until, slot, reenters }, None) => {
                self.grant = Some(Grant {
                    from: at,
                    to: until,
                    slot,
                    lease: reenters.unwrap_or(hold),
                    lost: None,
                    revived: false,
                    tokens: Vec::new(),
                });
            }
            (What::Renewed(..), Some(grant)) if grant.lost.is_some() => grant.revived = true,
            (&What::Renewed(_, until), Some(grant)) => grant.to = grant.to.max(until),
            (What::Lost(_), Some(grant)) => {
                grant.lost.get_or_insert(at);
                grant.to = grant.to.min(at);
            }
            (What::Released(_), Some(grant)) => grant.to = grant.to.min(at),
            (&What::Fenced { token, asked, .. }, Some(grant)) => {
                grant.tokens.push(Token { number: token, asked, returned: at })
            }
            (What::Wrote { .. } | What::Stale(_), Some(_)) => {}
            (What::Deprived(..) | What::Failed(..), _) => {}
            _ => panic!("{what:?} is out of order"),
        }
    }
}

impl What {
    /// The hold that this is about.
    pub fn hold(&self) -> Option<HoldId> {
        match *self {
            Self::Asked(hold, _)
            | Self::Refused(hold, _)
            | Self::Granted { hold, .. }
            | Self::Renewed(hold, _)
            | Self::Lost(hold)
            | Self::Deprived(hold, _)
            | Self::Failed(hold, _)
            | Self::Released(hold)
            | Self::Fenced { hold, .. }
            | Self::Wrote { hold, .. }
            | Self::Stale(hold) => Some(hold),
            _ => None,
        }
    }
}

impl Event {
    /// The event as one line of JSON, with no line end: the format of pipes and history files.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an event has only plain data")
    }
}

impl fmt::Display for HoldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client {}/{}#{}", self.client, self.worker, self.serial)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => write!(f, "node {node}"),
            Self::Link { client, node } => write!(f, "link from client {client} to node {node}"),
            Self::Client(client) => write!(f, "client {client}"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>11.6} s  ", self.at.as_secs_f64())?;
        if let Some(hold) = self.what.hold() {
            write!(f, "{hold} ")?;
        }
        match &self.what {
            What::Asked(_, request) => {
                write!(f, "asks for {:?}, {:?}", request.resources, request.mode)
            }
            What::Refused(_, why) => write!(f, "gets nothing: {why:?}"),
            What::Granted { until, slot, .. } => {
                let slot = slot.map(|n| format!(" slot {n}")).unwrap_or_default();
                write!(f, "is granted{slot} until {:.6} s", until.as_secs_f64())
            }
            What::Renewed(_, until) => write!(f, "is valid until {:.6} s", until.as_secs_f64()),
            What::Lost(_) => write!(f, "sees its loss"),
            What::Deprived(_, error) | What::Failed(_, error) => write!(f, "is told: {error}"),
            What::Released(_) => write!(f, "lets go"),
            What::Fenced { token, .. } => write!(f, "has fencing token {token}"),
            What::Wrote { resource, value, .. } => write!(f, "counts {resource} up to {value}"),
            What::Stale(_) => write!(f, "is refused by the store"),
            What::Unexpected(what) => write!(f, "unexpected: {what}"),
            What::Fault { kind, on, .. } => write!(f, "{on}: {kind}"),
            What::Healed(id) => write!(f, "fault {id} is over"),
            What::Calm => write!(f, "the faults stop"),
            What::Counter { resource, value } => write!(f, "{resource} counts {value} in the end"),
            What::Leftover { node, key } => write!(f, "node {node} still has {key:?}"),
        }
    }
}
