//! Who holds a resource, who waits for it, and what each node has.

use std::collections::HashSet;
use std::time::Duration;

use crate::error::{Problem, Result};
use crate::holder::Holder;
use crate::keys::{Entry, Form, Key, Mode, key};
use crate::lease::{Origin, Ticket, TokenId};
use crate::membership::{Answers, Copies, Found, Nodes, copies};
use crate::quorum::{NodeSet, could_be_lease, majority};

/// A lease, as the nodes have it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeaseInfo {
    /// Who has it.
    pub holder: Holder,
    /// How it shares the resource.
    pub mode: Mode,
    /// The longest time that it has left on any node.
    pub time_left: Duration,
    /// How many nodes have it.
    pub nodes: usize,
    /// The time since it was granted, through any detaching and resuming, by the nodes' clocks. It is
    /// unknown for a client of release 0.1, and while no node votes.
    pub held_for: Option<Duration>,
    /// Whether an operator has broken it, so that it cannot be renewed or resumed.
    pub broken: bool,
    /// Whether it waits under a [`Handle`](crate::Handle). Its holder is then the process that
    /// detached it, which may have exited.
    pub detached: bool,
}

/// What one node has for a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyState {
    /// No lease.
    Free,
    /// This library's leases, or what a failed attempt left.
    Locked {
        /// Whose they are.
        holders: Vec<Holder>,
        /// The longest time that one has left.
        time_left: Duration,
    },
    /// A string with a TTL that this library did not write: perhaps another library's lock.
    Foreign {
        /// The key's TTL.
        time_left: Duration,
    },
    /// Something that is nobody's lock.
    Data,
    /// The node did not say.
    Unknown(Problem),
}

/// One node's part of a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeView {
    /// The node's address, without credentials.
    pub address: String,
    /// What it has.
    pub state: KeyState,
}

/// The state of a resource.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The resource's name.
    pub resource: String,
    /// The leases that a majority has, or could have given the nodes that did not answer.
    pub leases: Vec<LeaseInfo>,
    /// The clients that wait, first in line first. A client's tasks queue behind one place.
    pub waiters: Vec<Holder>,
    /// How many tasks wait, in all of those clients. A client reports a change within about a second,
    /// and one of release 0.1 counts as one task.
    pub waiting_tasks: usize,
    /// What each node has, spares aside.
    pub nodes: Vec<NodeView>,
}

/// What a resource is, all nodes taken together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceState {
    /// It has no lease, and a majority of nodes has nothing else in the way.
    Free,
    /// This library has a lease on it.
    Held,
    /// Another library may hold it: its key is a string with a TTL that this one did not write.
    Foreign,
    /// Its key holds something that is nobody's lock.
    Data,
}

impl Status {
    /// Sums up what the nodes have.
    pub fn state(&self) -> ResourceState {
        if !self.leases.is_empty() {
            ResourceState::Held
        } else if self.majority_has(|key| matches!(key, KeyState::Free | KeyState::Locked { .. })) {
            ResourceState::Free
        } else if self.nodes.iter().any(|node| node.state == KeyState::Data) {
            ResourceState::Data
        } else {
            ResourceState::Foreign
        }
    }

    /// Whether `wanted` is true of what a majority of nodes has.
    pub fn majority_has(&self, wanted: impl Fn(&KeyState) -> bool) -> bool {
        self.nodes.iter().filter(|node| wanted(&node.state)).count() >= majority(self.nodes.len())
    }
}

/// What the nodes that answered have on the key at `index`.
pub(super) fn column(
    answers: &Answers<Vec<Vec<Found>>>,
    index: usize,
) -> impl Iterator<Item = (usize, &[Found])> {
    answers
        .iter()
        .enumerate()
        .filter_map(move |(node, page)| Some((node, &page.as_ref().ok()?[index][..])))
}

/// What it takes, beside the nodes' answers, to describe resources.
pub(super) struct Reading<'a> {
    nodes: &'a Nodes,
    /// Unix milliseconds on the nodes' clocks, if those are known.
    now: Option<u64>,
    /// The ids of the tokens that some node has a tombstone for.
    broken: HashSet<String>,
    under_repair: NodeSet,
}

impl<'a> Reading<'a> {
    pub async fn new(nodes: &'a Nodes) -> Result<Self> {
        let tombstones = nodes.read(&[nodes.names.own_key("broken")]).await?;
        Ok(Self::without_tombstones(nodes).with_tombstones(&tombstones, 0))
    }

    /// One that takes no lease for broken.
    pub fn without_tombstones(nodes: &'a Nodes) -> Self {
        let view = nodes.view();
        let now = (!view.voters().is_empty()).then(|| nodes.node_time(&view, nodes.now()) / 1000);
        Self { nodes, now, broken: HashSet::new(), under_repair: view.under_repair() }
    }

    fn with_tombstones(self, answers: &Answers<Vec<Vec<Found>>>, index: usize) -> Self {
        let tombstones = copies(column(answers, index)).into_keys();
        let ids = tombstones.filter_map(|text| Some(self.nodes.names.parse(text)?.id.to_owned()));
        Self { broken: ids.collect(), ..self }
    }

    pub fn describe_all(&self, keys: &[Key], answers: &Answers<Vec<Vec<Found>>>) -> Vec<Status> {
        keys.iter().enumerate().map(|(index, key)| self.describe(key, answers, index)).collect()
    }

    /// The status of `key`, which is at `index` in each of `answers`.
    pub fn describe(&self, key: &Key, answers: &Answers<Vec<Vec<Found>>>, index: usize) -> Status {
        let members = self.nodes.addresses().zip(answers);
        let members = members.filter(|(_, answer)| !matches!(answer, Err(Problem::Spare)));
        let views = members.map(|(address, answer)| NodeView {
            address: address.to_owned(),
            state: match answer {
                Ok(page) => self.key_state(&page[index]),
                Err(problem) => KeyState::Unknown(problem.clone()),
            },
        });
        let nodes: Vec<NodeView> = views.collect();
        let unread = nodes.iter().filter(|node| matches!(node.state, KeyState::Unknown(_))).count();
        // A node that awaits its repair may have had the token too.
        let forgetful = self.under_repair.iter().filter(|&at| answers[at].is_ok());
        let forgetful: NodeSet = forgetful.collect();
        let mut tokens = copies(column(answers, index));
        tokens
            .retain(|_, copies| could_be_lease((copies.on | forgetful).len(), unread, nodes.len()));
        let mut leases: Vec<_> =
            tokens.into_iter().filter_map(|(text, copies)| self.lease(text, copies)).collect();
        // A lease that is changing hands has two tokens for a moment.
        if let [first, second] = &leases[..]
            && (first.mode, first.held_for) == (Mode::Exclusive, second.held_for)
            && first.detached != second.detached
        {
            leases.retain(|lease| !lease.detached);
        }
        let queues = column(answers, index).map(|(_, found)| self.queue(found));
        let (waiters, waiting_tasks) = queues.max_by_key(|(all, _)| all.len()).unwrap_or_default();
        let resource = self.nodes.names.resource(key);
        Status { resource, leases, waiters, waiting_tasks, nodes }
    }

    fn lease(&self, text: &str, copies: Copies) -> Option<LeaseInfo> {
        let entry = self.nodes.names.parse(text).filter(|entry| entry.form == Form::Token)?;
        let id = TokenId::parse(entry.id);
        let held_for = id.zip(self.now).map(|(id, now)| now.saturating_sub(id.since));
        Some(LeaseInfo {
            holder: entry.holder()?,
            mode: entry.mode,
            time_left: copies.left,
            nodes: copies.on.len(),
            held_for: held_for.map(Duration::from_millis),
            broken: self.broken.contains(entry.id),
            detached: id.is_some_and(|id| id.origin == Origin::Detached),
        })
    }

    fn key_state(&self, found: &[Found]) -> KeyState {
        let tokens = || self.entries(Form::Token, found);
        match (found.first(), tokens().map(|(_, left)| left).max()) {
            (Some(Found::Data), _) => KeyState::Data,
            (Some(&Found::Foreign(time_left)), _) => KeyState::Foreign { time_left },
            (_, Some(time_left)) => {
                // Most keys have one holder, and a list has many keys.
                let mut holders = Vec::with_capacity(1);
                holders.extend(tokens().filter_map(|(entry, _)| entry.holder()));
                KeyState::Locked { holders, time_left }
            }
            (_, None) => KeyState::Free,
        }
    }

    /// The clients in one node's queue, and how many tasks they stand for.
    fn queue(&self, found: &[Found]) -> (Vec<Holder>, usize) {
        let tickets = || self.entries(Form::Ticket, found).map(|(entry, _)| entry);
        let tasks = tickets().map(|ticket| Ticket::tasks_in(ticket.id).unwrap_or(1));
        let clients = tickets().filter_map(|ticket| ticket.holder());
        (clients.collect(), tasks.fold(0, usize::saturating_add))
    }

    /// The entries of one form, each with the time that it has left.
    fn entries<'f>(
        &self,
        form: Form,
        found: &'f [Found],
    ) -> impl Iterator<Item = (Entry<'f>, Duration)> {
        found.iter().filter_map(move |found| {
            let Found::Entry(text, left) = found else { return None };
            Some((self.nodes.names.parse(text).filter(|entry| entry.form == form)?, *left))
        })
    }
}

pub(crate) async fn status(nodes: &Nodes, resource: &str) -> Result<Status> {
    let keys = [key(&nodes.names.prefix, resource)?, nodes.names.own_key("broken")];
    let before = nodes.require_no_awaited().await;
    let answers = nodes.read(&keys).await?;
    let reading = Reading::without_tombstones(nodes).with_tombstones(&answers, 1);
    let status = reading.describe(&keys[0], &answers, 0);
    if status.leases.is_empty() {
        before?;
        nodes.require_no_awaited().await?;
    }
    Ok(status)
}
