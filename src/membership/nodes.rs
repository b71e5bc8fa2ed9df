//! A client's nodes: the present view of them, and rounds under a view.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::calls::PROBE;
use super::census::Memory;
use super::enrol::Enrolments;
use super::view::View;
use crate::error::{Error, NodeProblem, Problem, Result};
use crate::keys::Names;
use crate::quorum::{NodeSet, blocking_set};
use crate::round::{Call, Command, Fanout, Pass, Retry, Round};
use crate::settings::{BRIEFLY, PAUSE, Settings};
use crate::time::Moment;
use crate::transport::{BEAT, Setup, Target, Transport};

/// How long the first round waits for the other nodes once a majority has answered.
const FIRST_ROUND_GRACE: Duration = Duration::from_millis(3);
/// The steps in which a call waits for a majority, so that it can tell when it has overslept.
const NAP: Duration = Duration::from_millis(100);
/// More round trips than first contact and a founding take.
const FOUNDING_TRIPS: u32 = 30;

/// A client's nodes.
pub(crate) struct Nodes {
    pub settings: Arc<Settings>,
    pub names: Names,
    /// Names this client in tickets and as the leader of a repair.
    pub id: u64,
    pub(super) nodes: Fanout,
    pub(super) enrolments: Enrolments,
    transport: Arc<Transport>,
    view: Mutex<(Arc<View>, Memory)>,
    /// Whether a majority has ever been reached. It only saves waiting, and orders nothing else.
    warm: AtomicBool,
    /// How many clients there were when a node last said so.
    pub(super) crowd: AtomicU32,
}

impl Nodes {
    /// Draws the client's identity in this process. Nothing connects until [`Self::run`].
    pub fn new(settings: Arc<Settings>, targets: Vec<Target>) -> Self {
        let names = Names::new(settings.prefix.clone(), &settings.label);
        let (id, own) = (settings.env.random() as u64, &names.own);
        let setup = Setup {
            hash_tag: "",
            absent: format!("{own}probe"),
            script_args: [own.clone(), names.tag.clone()],
            watched: [format!("{own}mark"), format!("{own}annex")],
            own_channel: format!("{own}wake:{id:016x}"),
            change_channel: format!("{own}wake:all"),
            probe: &PROBE,
        };
        let transport = Arc::new(Transport::new(settings.clone(), setup, targets.len()));
        let (nodes, mut memory) = (Fanout::new(&transport, targets), Memory::default());
        let view = Mutex::new((look(&transport, &nodes, &mut memory), memory));
        let (enrolments, warm, crowd) = Default::default();
        Self { settings, names, id, nodes, enrolments, transport, view, warm, crowd }
    }

    /// Keeps the nodes connected and serves their queues. `on_message` gets what a node publishes
    /// for this client.
    pub async fn run(&self, on_message: &(dyn Fn(usize, &[u8]) + Sync)) {
        let deliver = |node, message: &[u8]| {
            self.hear(message).unwrap_or_else(|| on_message(node, message));
        };
        self.nodes.run(&deliver).await;
    }

    pub fn now(&self) -> Moment {
        self.settings.now()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.address())
    }

    /// Has the nodes watched closely for the next second. An idle client hardly looks at them.
    pub fn stay_alert(&self) {
        self.transport.stay_alert(self.now());
    }

    /// The time until the client's routine work is next done.
    pub fn until_beat(&self) -> Duration {
        self.transport.until_beat(BEAT)
    }

    /// When a call that rides out an outage, and begins now, gives up.
    pub fn outage_deadline(&self) -> Moment {
        self.now() + self.settings.outage_timeout.max(BRIEFLY)
    }

    /// Paces the tries of a call that gives up at `deadline`.
    pub fn retry(&self, deadline: Moment) -> Retry<'_> {
        Retry::until(&self.settings, deadline)
    }

    /// The present standing of the nodes.
    pub fn view(&self) -> Arc<View> {
        let (view, memory) = &mut *self.view.lock();
        if view.version != self.transport.version() {
            *view = look(&self.transport, &self.nodes, memory);
        }
        view.clone()
    }

    /// Resolves once `view` is out of date.
    pub async fn changed(&self, view: &View) {
        self.transport.changed(view.version).await;
    }

    /// A view in which a majority votes. It waits for one until `deadline`; longer if this is the
    /// first contact or a repair is under way, since neither is an outage.
    pub async fn majority(&self, deadline: Moment) -> Result<Arc<View>> {
        let view = self.view();
        if view.has_majority() && self.warm.load(Ordering::Relaxed) {
            return Ok(view);
        }
        Box::pin(self.await_view(deadline, View::has_majority)).await
    }

    /// Like [`Self::majority`], for a view under which a lease can be renewed.
    pub async fn keepers(&self, deadline: Moment) -> Result<Arc<View>> {
        let view = self.view();
        if view.can_keep() {
            return Ok(view);
        }
        Box::pin(self.await_view(deadline, View::can_keep)).await
    }

    /// Whether a call would first have to wait for first contact, or for the nodes to be admitted.
    pub fn is_starting(&self) -> bool {
        let view = self.view();
        !view.has_majority() && (view.is_recovering() || !view.established)
    }

    async fn await_view(
        &self,
        mut deadline: Moment,
        serves: fn(&View) -> bool,
    ) -> Result<Arc<View>> {
        let (settings, mut began) = (&self.settings, self.now());
        loop {
            let view = self.view();
            if serves(&view) {
                if self.warm.load(Ordering::Relaxed) {
                    return Ok(view);
                }
                let _ = timeout(
                    FIRST_ROUND_GRACE,
                    self.until(|view| {
                        view.connecting().is_empty() && view.voters() == view.answering()
                    }),
                )
                .await;
                self.warm.store(true, Ordering::Relaxed);
                continue;
            }
            let delayed = !settings.restart_delay.is_zero() && view.majority_lost();
            let recovering = view.is_recovering() && !settings.read_only && !delayed;
            let patience = if recovering {
                settings.outage_timeout.max(2 * PAUSE + FOUNDING_TRIPS * self.distance())
            } else if (view.connecting() | view.answering()).len() >= view.majority()
                && view.awaits_contact()
            {
                settings.contact_timeout()
            } else {
                Duration::ZERO
            };
            let left = deadline.max(began + patience).since(self.now());
            if left.is_zero() || view.is_hopeless() {
                self.look_up_awaited(&view).await;
                return Err(self.no_quorum(&view, &[]));
            }
            self.stay_alert();
            let (nap, asleep) = (left.min(NAP), self.now());
            let _ = timeout(nap, self.changed(&view)).await;
            // Time in which this process did not run says nothing about the nodes.
            let stalled = self.now().since(asleep + nap + NAP);
            (began, deadline) = (began + stalled, deadline + stalled);
            if recovering {
                // Marks are seen to change one at a time, so the next view may look like an outage.
                deadline = deadline.max((self.now() + BRIEFLY).min(began + patience));
            }
        }
    }

    pub(super) async fn until(&self, holds: impl Fn(&View) -> bool) {
        loop {
            let view = self.view();
            if holds(&view) {
                return;
            }
            self.changed(&view).await;
        }
    }

    /// Waits until every listed node, spares too, has answered or failed for the first time.
    pub(super) async fn first_contact(&self) {
        let contact = self.until(|view| !view.awaits_contact());
        let _ = timeout(self.settings.contact_timeout(), contact).await;
    }

    /// Like [`Self::first_contact`], but a silent minority is given only a moment.
    pub(super) async fn settled(&self) {
        if !self.warm.load(Ordering::Relaxed) {
            self.until(|view| {
                view.connecting().is_empty() || view.answering().len() >= view.majority()
            })
            .await;
            let _ = timeout(self.settings.node_timeout / 4, self.first_contact()).await;
            self.warm.store(true, Ordering::Relaxed);
        }
    }

    /// Puts `command` to the voters of `view`. The round keeps `pass` until its verdict.
    pub fn round(&self, view: &View, command: impl Command, pass: Pass) -> Round {
        self.nodes.send(command, &view.voters, view.voters(), Some(pass))
    }

    /// Like [`Self::round`], but during a founding it goes to the nodes that are out for it.
    pub fn keeping_round(&self, view: &View, command: impl Command, pass: Pass) -> Round {
        self.nodes.send(command, &view.keepers, view.keepers.nodes, Some(pass))
    }

    /// Runs `call` on one node, whether or not it votes. It fails if the node has changed since `view`.
    pub async fn call<T: redis::FromRedisValue>(
        &self,
        view: &View,
        node: usize,
        call: Call,
    ) -> Result<T, Problem> {
        self.nodes[node].call(call, Some(view.stamp(node))).await
    }

    /// Whether `nodes` are still as in `view`: each that answers is, and those meet every majority.
    pub async fn are_unchanged(&self, view: &View, nodes: NodeSet) -> bool {
        let looks = nodes.iter().map(|node| self.nodes[node].sync(Some(view.stamp(node))));
        let looks = join_all(looks).await;
        !looks.contains(&Err(Problem::Changed))
            && looks.iter().flatten().count() >= blocking_set(view.size())
    }

    /// Puts `command` to `nodes` with no back-pressure. Only the voters among them count.
    pub fn send(&self, view: &View, command: impl Command, nodes: NodeSet) -> Round {
        self.nodes.send(command, &view.voters, nodes, None)
    }

    pub fn all(&self) -> NodeSet {
        NodeSet::first(self.nodes.len())
    }

    /// A moment on the client's clock, as microseconds on the nodes' clocks. Clients agree on this
    /// whatever their own clocks say.
    pub fn node_time(&self, view: &View, moment: Moment) -> u64 {
        let mut offsets: Vec<i64> = view
            .voters()
            .iter()
            .filter_map(|node| self.nodes[node].endpoint.timing().offset)
            .collect();
        offsets.sort_unstable();
        (moment.micros() as u64)
            .saturating_add_signed(offsets.get(offsets.len() / 2).copied().unwrap_or(0))
    }

    pub(super) fn slowest(&self, nodes: NodeSet) -> Duration {
        nodes
            .iter()
            .filter_map(|node| self.nodes[node].endpoint.timing().latency)
            .max()
            .unwrap_or_default()
    }

    /// The round trip to the farthest node, when nothing holds it up.
    pub(super) fn distance(&self) -> Duration {
        let distances = self.nodes.iter().filter_map(|node| node.endpoint.timing().distance);
        distances.max().unwrap_or_default()
    }

    pub(super) fn problem(&self, view: &View, node: usize) -> Option<Problem> {
        let problem = view.problem(node, !self.settings.restart_delay.is_zero())?;
        let awaited = || self.awaited(view).filter(|clients| !clients.is_empty());
        Some(match problem {
            Problem::Recovering | Problem::RestartDelay => {
                awaited().map_or(problem, Problem::Awaiting)
            }
            other => other,
        })
    }

    /// The error for a round under `view` in which `failures` happened.
    pub fn no_quorum(&self, view: &View, failures: &[(usize, Problem)]) -> Error {
        let problems = self.nodes.iter().filter_map(|node| {
            let failure = failures.iter().find(|(index, _)| *index == node.index());
            let problem = failure
                .map(|(_, problem)| problem.clone())
                .or_else(|| self.problem(view, node.index()))
                .filter(|_| view.members.contains(node.index()))?;
            Some(NodeProblem { address: node.address().to_owned(), problem })
        });
        Error::NoQuorum {
            needed: view.majority(),
            nodes: view.size(),
            problems: problems.collect(),
        }
    }

    /// Waits until every node that answers has had the releases that were queued for it.
    pub async fn drain(&self) {
        let drained = join_all(self.nodes.iter().map(async |node| {
            node.sync(None).await?;
            // Again, because a release whose script was flushed is sent again after the first.
            node.sync(None).await
        }));
        drained.await;
    }
}

fn look(transport: &Transport, nodes: &Fanout, memory: &mut Memory) -> Arc<View> {
    let (version, links) = transport.links();
    let links = nodes.iter().map(|node| node.address()).zip(links);
    Arc::new(View::new(version, links, memory, transport.settings.now()))
}
