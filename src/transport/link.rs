//! What a client knows of its nodes, which the connections publish and everyone else reads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ConnectionAddr, Value};
use tokio::sync::Notify;

use super::decode::unexpected;
use super::eviction::Record;
use super::facts::Facts;
use super::finding::{Directory, Replicas};
use super::script::Script;
use super::target::Target;
use crate::error::Problem;
use crate::settings::Settings;
use crate::time::Moment;

/// How long the nodes are watched closely after a sign that the client is in use.
const ALERT: Duration = Duration::from_secs(1);

/// The period of a client's routine work. Waking a thread costs more than any of that work, so all of
/// it falls on the same beat.
pub(crate) const BEAT: Duration = Duration::from_millis(250);

/// What the client last knew of a node.
#[derive(Clone, Debug)]
pub(crate) enum Link {
    Down(Problem),
    Up(Sighting),
}

/// A node's mark and settings, as read on its present connection.
#[derive(Clone, Debug)]
pub(crate) struct Sighting {
    pub facts: Facts,
    /// Empty if the node has no mark.
    pub mark: Arc<[u8]>,
    /// Empty if the node has no annex.
    pub annex: Arc<[u8]>,
    /// Above zero, and never repeats for a node. An answer given under another does not count.
    pub stamp: u64,
    /// The stamp since which only the mark and the annex have changed.
    pub steady_since: u64,
    /// Its slot, in a Cluster. One server may have several, and each is a node.
    pub slot: Option<u16>,
    /// How many migrations of that slot this client has seen begin and not move it. One that is
    /// given up leaves the mark behind, and not the keys that had gone.
    pub aborted: u64,
}

/// What round trips have shown about a node.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub latency: Option<Duration>,
    /// The shortest of them all, which no stall has lengthened.
    pub distance: Option<Duration>,
    /// When the node was connected, or last gave a reply so late that it may have been away.
    pub prompt_since: Moment,
    /// Microseconds from the client's clock to the node's wall clock.
    pub offset: Option<i64>,
}

/// The names that every connection uses.
#[derive(Clone)]
pub(crate) struct Setup {
    /// What is put before every key as it is sent.
    pub hash_tag: &'static str,
    /// A key that never exists.
    pub absent: String,
    /// What the library's own keys start with, and a tag. Every script gets them first.
    pub script_args: [String; 2],
    /// The keys of the mark and its annex.
    pub watched: [String; 2],
    /// The channel whose messages go to the [`Traffic`](super::Traffic).
    pub own_channel: String,
    /// The channel on which any message means that the watched keys have changed.
    pub change_channel: String,
    /// Replies with the commands that the ACL denies, and those that the server lacks.
    pub probe: &'static Script,
}

impl Setup {
    /// The names on a node whose keys start with `hash_tag`. A Cluster gives every message to all of
    /// its servers, so the channels need it too.
    fn under(&self, hash_tag: &'static str) -> Self {
        let mut setup = Self { hash_tag, ..self.clone() };
        for name in [&mut setup.script_args[0], &mut setup.own_channel, &mut setup.change_channel] {
            name.insert_str(0, hash_tag);
        }
        setup
    }
}

/// What the connections of one client share.
pub(crate) struct Transport {
    pub settings: Arc<Settings>,
    pub(super) setup: Setup,
    links: Mutex<Vec<Link>>,
    /// Rises with each change of `links`, under their lock. Every round reads it.
    version: AtomicU64,
    changed: Notify,
    alert_until: Mutex<Moment>,
    began: Moment,
}

impl Transport {
    pub fn new(settings: Arc<Settings>, setup: Setup, nodes: usize) -> Self {
        Self {
            began: settings.now(),
            settings,
            setup,
            links: Mutex::new(vec![Link::Down(Problem::Connecting); nodes]),
            version: AtomicU64::new(0),
            changed: Notify::new(),
            alert_until: Mutex::default(),
        }
    }

    /// The time until a whole number of periods have passed since the client's start. It is from a
    /// quarter of `period` to one and a quarter.
    pub fn until_beat(&self, period: Duration) -> Duration {
        let age = Moment::ORIGIN + self.settings.now().since(self.began);
        ((age + period / 4).floor(period) + period).since(age)
    }

    /// Rises whenever a link changes.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    /// Every node's link at one moment, and the version of that moment.
    pub fn links(&self) -> (u64, Vec<Link>) {
        let links = self.links.lock();
        (self.version(), links.clone())
    }

    /// Resolves once `version` is out of date.
    pub async fn changed(&self, version: u64) {
        let changed = self.changed.notified();
        if self.version() == version {
            changed.await;
        }
    }

    /// Has the nodes watched closely for the next second. An idle client hardly looks at them.
    pub fn stay_alert(&self, now: Moment) {
        *self.alert_until.lock() = now + ALERT;
    }

    pub(super) fn is_alert(&self, now: Moment) -> bool {
        now < *self.alert_until.lock()
    }
}

/// One node, across all of its connections.
pub(crate) struct Endpoint {
    pub index: usize,
    pub target: Target,
    pub transport: Arc<Transport>,
    pub(super) evictions: Arc<Mutex<Record>>,
    pub(super) replicas: Mutex<Replicas>,
    /// The `run_id` of the last server, until another is known to have taken its place.
    pub(super) run: Mutex<Option<String>>,
    pub(super) is_witness: AtomicBool,
    pub(super) setup: Setup,
    pub(super) directory: Option<Arc<Directory>>,
    /// The server that the directory last gave.
    located: Mutex<Option<ConnectionAddr>>,
    timing: Mutex<Timing>,
    /// How many stamps have been given out.
    stamps: Mutex<u64>,
    /// Why the connection must end.
    shunned: Mutex<Option<Problem>>,
    shunning: Notify,
}

impl Endpoint {
    pub fn new(
        index: usize,
        target: Target,
        directory: Option<Arc<Directory>>,
        transport: Arc<Transport>,
    ) -> Self {
        let (evictions, located, timing, stamps, shunned, shunning) = Default::default();
        let setup = transport.setup.under(target.hash_tag());
        Self {
            index,
            target,
            transport,
            evictions,
            replicas: Mutex::default(),
            run: Mutex::default(),
            is_witness: AtomicBool::default(),
            setup,
            directory,
            located,
            timing,
            stamps,
            shunned,
            shunning,
        }
    }

    /// The address of the node's present server.
    pub(super) async fn locate(&self) -> Result<ConnectionAddr, Problem> {
        let Some(directory) = &self.directory else { return Ok(self.target.listed()[0].clone()) };
        let server = directory.locate(&self.target).await;
        *self.located.lock() = server.clone().ok();
        server
    }

    /// Where a Sentinel group's or a Cluster's node was last found.
    pub fn server(&self) -> Option<ConnectionAddr> {
        self.located.lock().clone()
    }

    pub fn timing(&self) -> Timing {
        *self.timing.lock()
    }

    /// Drops the present connection, so that the node counts as absent for a while.
    pub fn shun(&self, problem: Problem) {
        *self.shunned.lock() = Some(problem);
        self.shunning.notify_waiters();
    }

    /// Resolves at the next call of [`Self::shun`].
    pub(super) async fn shunned(&self) -> Problem {
        self.shunning.notified().await;
        self.shunned.lock().take().unwrap_or(Problem::Changed)
    }

    pub(super) fn next_stamp(&self) -> u64 {
        let mut stamps = self.stamps.lock();
        *stamps += 1;
        *stamps
    }

    pub(super) fn publish(&self, link: Link) {
        let mut all = self.transport.links.lock();
        let current = &mut all[self.index];
        if matches!((&*current, &link), (Link::Down(old), Link::Down(new)) if old == new) {
            return;
        }
        *current = link;
        self.transport.version.fetch_add(1, Ordering::SeqCst);
        drop(all);
        self.transport.changed.notify_waiters();
    }

    /// Notes that the node answers, and may not have until `now`.
    pub(super) fn note_return(&self, now: Moment) {
        self.timing.lock().prompt_since = now;
    }

    /// Learns the latency and the clock offset from the reply to a `TIME` that left at `sent`.
    pub(super) fn observe(&self, sent: Moment, reply: &Value) -> Result<(), Problem> {
        let (seconds, micros): (u32, u32) =
            redis::from_redis_value_ref(reply).map_err(|_| unexpected(reply))?;
        let now = self.transport.settings.now().max(sent);
        let offset = |at: Moment| i64::from(seconds) * 1_000_000 + i64::from(micros) - at.micros();
        let (least, most) = (offset(now), offset(sent));
        let mut timing = self.timing.lock();
        // Each round trip bounds the offset, so the estimate only improves.
        timing.offset = Some(timing.offset.unwrap_or(least.midpoint(most)).clamp(least, most));
        let latency = *timing.latency.insert(now.since(sent));
        timing.distance = Some(timing.distance.unwrap_or(latency).min(latency));
        Ok(())
    }
}
