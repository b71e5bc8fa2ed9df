//! Keeps asking a group's Sentinels, or a Cluster's primaries, where the nodes are.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::ConnectionAddr;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::{sleep, timeout};

use super::reports::{Named, Peers, Report, Reports};
use super::sentinel::Group;
use super::{FRESH, SLOTS, cluster};
use crate::backoff::jitter;
use crate::error::Problem;
use crate::settings::NODE_TIMEOUT;
use crate::time::Moment;
use crate::transport::connection::Connection;
use crate::transport::handshake::{Mode, log_in};
use crate::transport::hedge::hedged;
use crate::transport::link::{BEAT, Transport};
use crate::transport::target::{Route, Target};

/// How often an idle client asks. As a witness it must reach a new primary within the pause.
const IDLE: Duration = Duration::from_millis(1_500);
/// How often a server is asked for its peers, while its answers stay the same.
const PEERS: Duration = Duration::from_secs(10);
/// About how long a server that has failed is left alone.
const RETRY: Duration = Duration::from_millis(300);

/// Knows the servers of one Sentinel group's node, or of a Cluster's three.
pub(crate) struct Directory {
    target: Target,
    transport: Arc<Transport>,
    reports: Mutex<Reports>,
    /// Servers that nobody is asking yet.
    new: Mutex<Vec<ConnectionAddr>>,
    /// A server that was last asked before this is asked again at once.
    wanted_since: Mutex<Moment>,
    wanted: Notify,
    started_over: Notify,
    changed: Notify,
}

impl Directory {
    /// The directory of each of `targets` that needs one.
    pub fn for_each(targets: &[Target], transport: &Arc<Transport>) -> Vec<Option<Arc<Self>>> {
        let (new, mut cluster) = (|target| Arc::new(Self::new(target, transport)), None);
        let mut all = Vec::new();
        for target in targets {
            all.push(match target.route {
                Route::Fixed(_) => None,
                Route::Sentinel(..) => Some(new(target)),
                Route::Slot(..) => Some(cluster.get_or_insert_with(|| new(target)).clone()),
            });
        }
        all
    }

    fn new(target: &Target, transport: &Arc<Transport>) -> Self {
        Self {
            reports: Mutex::new(Reports::new(target.listed(), target.slot().is_none())),
            new: Mutex::new(target.listed().to_vec()),
            target: target.clone(),
            transport: transport.clone(),
            wanted_since: Mutex::default(),
            wanted: Notify::new(),
            started_over: Notify::new(),
            changed: Notify::new(),
        }
    }

    /// Keeps the answers up to date. It never returns. A directory that is shared may be run by
    /// each of its nodes.
    pub(in crate::transport) async fn run(&self) -> Infallible {
        let (mut asking, mut started_over) = (FuturesUnordered::new(), None);
        loop {
            let restart =
                started_over.get_or_insert_with(|| Box::pin(self.started_over.notified()));
            let changed = self.changed();
            asking.extend(self.new.lock().drain(..).map(|address| self.keep_asking(address)));
            tokio::select! {
                biased;
                () = restart => (asking, started_over) = (FuturesUnordered::new(), None),
                Some(()) = asking.next() => {}
                () = changed => {}
            }
        }
    }

    /// The server of the node `target`, according to a fresh majority.
    pub(in crate::transport) async fn locate(
        &self,
        target: &Target,
    ) -> Result<ConnectionAddr, Problem> {
        let began = self.now();
        self.refresh(began);
        let found = async {
            loop {
                let changed = self.changed();
                match self.verdict(target) {
                    Some((server, asked)) if self.now() < asked + FRESH => return Some(server),
                    _ if self.reports.lock().are_all_in(began) => return None,
                    _ => changed.await,
                }
            }
        };
        let settings = &self.transport.settings;
        let found = timeout(settings.connect_timeout + 6 * settings.node_timeout, found).await;
        found.ok().flatten().ok_or_else(|| self.problem(target))
    }

    /// The server that a majority names for `target`, and since when they were asked.
    pub(super) fn verdict(&self, target: &Target) -> Option<(ConnectionAddr, Moment)> {
        self.reports.lock().verdict(position(target))
    }

    /// Whether it is a Cluster in which one primary decides everything, its own standing included.
    pub(super) fn has_one_primary(&self) -> bool {
        self.group().is_none() && self.reports.lock().size() <= 1
    }

    /// Forgets all that it has heard, and asks whichever servers the URL now leads to.
    pub(super) fn start_over(&self) {
        let listed = self.target.listed();
        *self.reports.lock() = Reports::new(listed, self.group().is_some());
        *self.new.lock() = listed.to_vec();
        self.started_over.notify_waiters();
    }

    /// Why `target` has no fresh verdict.
    pub(super) fn problem(&self, target: &Target) -> Problem {
        let who = if self.group().is_some() { "the Sentinels" } else { "the Cluster's primaries" };
        self.reports.lock().problem(position(target), who)
    }

    /// Has every server asked again that has not been `since` then.
    pub(super) fn refresh(&self, since: Moment) {
        let wanted = &mut *self.wanted_since.lock();
        if since > *wanted {
            *wanted = since;
            self.wanted.notify_waiters();
        }
    }

    /// Resolves at the next answer or failure.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    fn now(&self) -> Moment {
        self.transport.settings.now()
    }

    fn group(&self) -> Option<&Group> {
        match &self.target.route {
            Route::Sentinel(_, group) => Some(group),
            _ => None,
        }
    }

    /// Asks one server, for as long as it is of use.
    async fn keep_asking(&self, address: ConnectionAddr) {
        while let Err(problem) = self.converse(&address).await {
            self.record(&address, Err(problem));
            sleep(jitter(&*self.transport.settings.env, RETRY)).await;
            if self.reports.lock().dismiss(&address) {
                return;
            }
        }
    }

    /// Asks until that fails or the server is dismissed. If the server is silent, it may have vanished
    /// and been replaced, so the question is also put over a new connection.
    async fn converse(&self, address: &ConnectionAddr) -> Result<(), Problem> {
        let began = self.now();
        let connection =
            &mut hedged(self.open(address), NODE_TIMEOUT, || self.open(address)).await?;
        // A distant server is no silent one. Connecting has taken two round trips or more.
        let overdue = BEAT.max(self.now().since(began).min(NODE_TIMEOUT + BEAT));
        let mut known: Option<(Vec<Named>, Arc<Peers>, Moment)> = None;
        loop {
            let asked = self.now();
            let as_before = async { Ok((self.ask(connection, address).await?, None)) };
            let anew = || async {
                let mut connection = self.open(address).await?;
                Ok((self.ask(&mut connection, address).await?, Some(connection)))
            };
            let (named, new) = self.patiently(hedged(as_before, overdue, anew)).await?;
            if let Some(new) = new {
                (*connection, known) = (new, None);
            }
            let current = known.take().filter(|(old, _, at)| *old == named && asked < *at + PEERS);
            let (peers, at) = match current {
                Some((_, peers, at)) => (peers, at),
                None if self.reports.lock().dismiss(address) => return Ok(()),
                None => {
                    let peers = self.patiently(self.peers(connection, address)).await?;
                    self.new.lock().extend(self.reports.lock().meet(&peers));
                    (Arc::new(peers), asked)
                }
            };
            known = Some((named.clone(), peers.clone(), at));
            self.record(address, Ok(Report { asked, named, peers }));
            let _ = timeout(IDLE, self.wanted_after(asked)).await;
        }
    }

    async fn wanted_after(&self, asked: Moment) {
        loop {
            let wanted = self.wanted.notified();
            if *self.wanted_since.lock() > asked {
                return;
            }
            wanted.await;
        }
    }

    async fn open(&self, address: &ConnectionAddr) -> Result<Connection, Problem> {
        let own = self.group().map(|group| &group.login);
        let misdirected = |text: String| Err(Problem::Misdirected(text));
        match (log_in(&self.transport, &self.target, address, own).await, own) {
            (Ok((connection, Mode::Sentinel)), Some(_))
            | (Ok((connection, Mode::Cluster)), None) => Ok(connection),
            (Ok(_), Some(_)) => misdirected(format!("{address} is not a Sentinel")),
            (Ok(_), None) => misdirected(format!("{address} is not in a Cluster")),
            (Err(Problem::Authentication), Some(_)) => misdirected(
                "its Sentinels refuse the login; they take theirs as \
                 ?sentinel_password=…&sentinel_user=… after the group's name"
                    .into(),
            ),
            (Err(problem), _) => Err(problem),
        }
    }

    async fn ask(&self, to: &mut Connection, at: &ConnectionAddr) -> Result<Vec<Named>, Problem> {
        match self.group() {
            Some(group) => group.ask(to).await,
            None => cluster::ask(to, at, &self.transport.setup.absent).await,
        }
    }

    async fn peers(&self, to: &mut Connection, at: &ConnectionAddr) -> Result<Peers, Problem> {
        match self.group() {
            Some(group) => group.peers(to, at).await,
            None => cluster::peers(to, at).await,
        }
    }

    async fn patiently<T>(
        &self,
        answer: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let patience = 2 * self.transport.settings.node_timeout;
        timeout(patience, answer).await.unwrap_or(Err(Problem::Timeout))
    }

    fn record(&self, address: &ConnectionAddr, report: Result<Report, Problem>) {
        self.reports.lock().record(address, report);
        self.changed.notify_waiters();
    }
}

/// Where `target` comes in each report.
fn position(target: &Target) -> usize {
    SLOTS.iter().position(|slot| slot.tag == target.hash_tag()).unwrap_or(0)
}
