//! What every topic needs: clients, links, durations and assertions about nodes.

use std::ops::Deref;
use std::panic::Location;
use std::time::Duration;

use redlock::{Acquire, Builder, Error, Guard, NodeState, Problem, Redlock, Result};
use redlock_harness::{Direction, Nodes, PATIENCE, Port, Proxy, Server, eventually};
use tokio::task::JoinHandle;

/// A TTL that no test outlasts, so that expiry cannot be what frees a key.
pub const HOUR: Duration = Duration::from_secs(3600);
/// A TTL that a test can outlast, and that leaves a busy machine time to renew.
pub const SECOND: Duration = Duration::from_secs(1);
/// What a busy machine may add to a time that the library promises.
pub const SLACK: Duration = Duration::from_secs(1);
/// The key of a node's mark, under the empty prefix.
pub const MARK: &str = "__redlock:mark";

/// Asserts that a result is an error that matches a pattern, and gives the error's message.
macro_rules! assert_error {
    ($result:expr, $pattern:pat $(if $condition:expr)?) => {
        match &$result {
            Err(error @ $pattern) $(if $condition)? => error.to_string(),
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_error;

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

/// For a test that needs a process to itself. It runs the calling test again in a new process, and
/// says whether this is that one.
pub fn in_own_process() -> bool {
    const FLAG: &str = "REDLOCK_TEST_IN_OWN_PROCESS";
    if std::env::var_os(FLAG).is_some() {
        return true;
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(FLAG, "1");
    let output = again.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains(" 1 passed"), "{out}{err}");
    print!("{err}");
    false
}

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Awaits `future`, and fails the test if it takes longer than `limit`.
#[track_caller]
pub fn within<F: IntoFuture>(limit: Duration, future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    let future = future.into_future();
    async move {
        let output = tokio::time::timeout(limit, future).await;
        output.unwrap_or_else(|_| panic!("{caller}: not done within {limit:?}"))
    }
}

/// Awaits a call that must succeed, and must not hang.
#[track_caller]
pub fn ok<T>(call: impl IntoFuture<Output = Result<T>>) -> impl Future<Output = T> {
    let (caller, call) = (Location::caller(), within(PATIENCE, call));
    async move {
        let result = call.await;
        result.unwrap_or_else(|error| panic!("{caller}: {error}"))
    }
}

/// Asserts that a request fails because someone has the resource.
#[track_caller]
pub fn refused<T: Send + 'static>(request: Acquire<T>) -> impl Future<Output = ()> {
    let (caller, request) = (Location::caller(), within(PATIENCE, request));
    async move {
        match request.await {
            Err(Error::Held { .. }) => {}
            Err(error) => panic!("{caller}: expected Held, got: {error}"),
            Ok(_) => panic!("{caller}: expected Held, but it was granted"),
        }
    }
}

/// The reasons in what must be a `NoQuorum` error.
#[track_caller]
pub fn problems<T: std::fmt::Debug>(result: &Result<T>) -> Vec<Problem> {
    match result {
        Err(Error::NoQuorum { problems, .. }) => {
            problems.iter().map(|node| node.problem.clone()).collect()
        }
        other => panic!("expected NoQuorum, got {other:?}"),
    }
}

/// Awaits a request that must succeed in a task of its own.
#[track_caller]
pub fn spawn<T: Send + 'static>(request: Acquire<T>) -> JoinHandle<T> {
    tokio::spawn(ok(request))
}

/// `count` new nodes, and a client for which all of them vote.
pub async fn deployment(count: usize) -> (Nodes, Redlock) {
    let nodes = Nodes::start(count);
    let redlock = client(&nodes).await;
    (nodes, redlock)
}

/// `count` nodes that have had their first contact, and on which no client runs.
pub async fn founded(count: usize) -> Nodes {
    let (nodes, redlock) = deployment(count).await;
    drop(redlock);
    until_no_clients(&nodes).await;
    nodes
}

/// A client with default settings, for which all of `nodes` vote.
pub async fn client(nodes: &Nodes) -> Redlock {
    connect(fresh(), nodes.urls()).await
}

/// `count` such clients.
pub async fn clients(nodes: &Nodes, count: usize) -> Vec<Redlock> {
    futures::future::join_all((0..count).map(|_| client(nodes))).await
}

/// A client for which every node at `urls` votes.
pub async fn connect(builder: Builder, urls: Vec<String>) -> Redlock {
    let redlock = builder.build(&urls).unwrap();
    until_voting(&redlock, urls.len()).await;
    redlock
}

/// A client for which all of `nodes` vote, and the links through which it reaches them.
pub async fn linked(nodes: &Nodes) -> (Redlock, Links) {
    let links = Links::to(nodes);
    (connect(fresh(), links.urls()).await, links)
}

/// Like [`linked`], for a [`patient`] client that is far enough away to send a request without
/// waiting for earlier replies. A test can then hold the replies back.
pub async fn distant(nodes: &Nodes) -> (Redlock, Links) {
    let links = Links::to(nodes);
    links.delay(ms(5));
    (connect(patient(), links.urls()).await, links)
}

/// A lease of an hour on just these of `nodes`, whose holder can no longer reach any node.
pub async fn stranded_lease(nodes: &[Server], on: &[usize], resource: &str) -> Guard {
    let links = Links::to(nodes);
    links.reach_only(on);
    let holder = Redlock::new(links.urls()).unwrap();
    let guard = ok(holder.lock(resource, HOUR).fixed()).await;
    links.sever();
    guard
}

/// Restarts `nodes` empty, with a moment in which all of them are down.
pub fn restart_together(nodes: &[Server]) {
    nodes.iter().for_each(Server::kill);
    nodes.iter().for_each(Server::restart);
}

/// Default settings, but for skipping the pause before the first lock on new nodes.
pub fn fresh() -> Builder {
    Redlock::builder().assume_new()
}

/// Settings under which a call that waited for a silent node would outlast any test.
pub fn patient() -> Builder {
    fresh().node_timeout(HOUR)
}

/// One client's network: a proxy to each node.
pub struct Links {
    proxies: Vec<Proxy>,
    ports: Vec<u16>,
    nowhere: Port,
}

impl Links {
    pub fn to(nodes: &[Server]) -> Self {
        Self {
            proxies: nodes.iter().map(Server::proxy).collect(),
            ports: nodes.iter().map(Server::port).collect(),
            nowhere: Port::reserve(),
        }
    }

    pub fn urls(&self) -> Vec<String> {
        self.iter().map(Proxy::url).collect()
    }

    /// Breaks every connection, and from now on lets new ones through only to these nodes.
    pub fn reach_only(&self, reachable: &[usize]) {
        for (node, (proxy, &port)) in self.iter().zip(&self.ports).enumerate() {
            let open = reachable.contains(&node);
            proxy.retarget(if open { port } else { self.nowhere.number() });
        }
    }

    /// To the nodes this is the same as the client being killed.
    pub fn sever(&self) {
        self.reach_only(&[]);
    }

    pub fn restore(&self) {
        self.reach_only(&Vec::from_iter(0..self.len()));
    }

    pub fn cut(&self, direction: Direction) {
        self.iter().for_each(|link| link.cut(direction));
    }

    pub fn heal(&self) {
        self.iter().for_each(Proxy::heal);
    }

    pub fn delay(&self, round_trip: Duration) {
        self.iter().for_each(|link| link.delay(round_trip));
    }
}

impl Deref for Links {
    type Target = [Proxy];

    fn deref(&self) -> &[Proxy] {
        &self.proxies
    }
}

/// Waits until exactly `count` nodes vote.
pub async fn until_voting(redlock: &Redlock, count: usize) {
    let what = format!("{count} nodes vote");
    eventually(&what, async || redlock.health().await.voting() == count).await;
}

/// Waits until `health` gives a node this state, and returns the reason.
pub async fn until_state(redlock: &Redlock, node: usize, state: NodeState) -> Option<Problem> {
    let mut problem = None;
    eventually(&format!("node {node} is {state:?}"), async || {
        let health = redlock.health().await.nodes.remove(node);
        problem = health.problem;
        health.state == state
    })
    .await;
    problem
}

/// Waits until none of `nodes` has `key`.
pub async fn until_gone(nodes: &[Server], key: &str) {
    let what = format!("{key:?} is gone");
    eventually(&what, async || copies(nodes, key) == 0).await;
}

/// Waits until all of `nodes` have `key`.
pub async fn until_everywhere(nodes: &[Server], key: &str) {
    let what = format!("{key:?} is on every node");
    eventually(&what, async || copies(nodes, key) == nodes.len()).await;
}

/// A node's keys, less those that the library keeps under each prefix whether or not it has locks.
pub fn passing_keys(node: &Server) -> Vec<String> {
    let lasting = |key: &str| {
        let own = key.split_once("__redlock:").map(|(_, name)| name);
        own.is_some_and(|name| {
            ["witness:", "alive:", "due:"].iter().any(|start| name.starts_with(start))
                || ["mark", "annex", "fence", "register", "roll", "lingering", "waiting"]
                    .contains(&name)
        })
    };
    node.keys("*").into_iter().filter(|key| !lasting(key)).collect()
}

/// Waits until `nodes` have nothing but the keys that the library keeps for good.
pub async fn until_clean(nodes: &[Server]) {
    let clean = |node| passing_keys(node).is_empty();
    eventually("no key is left", async || nodes.iter().all(clean)).await;
}

/// Waits until exactly `count` clients are in the queue for `resource` on all of `nodes`.
pub async fn until_queued(nodes: &[Server], resource: &str, count: usize) {
    let queue = format!("__redlock:queue:{resource}");
    let full = |node: &Server| node.run::<usize>(&["ZCARD", &queue]) == count;
    let what = format!("{count} wait for {resource:?}");
    eventually(&what, async || nodes.iter().all(full)).await;
}

/// Waits until no client of the library is connected to any of `nodes`.
pub async fn until_no_clients(nodes: &[Server]) {
    let idle = |node| connections(node).is_empty();
    eventually("no client is connected", async || nodes.iter().all(idle)).await;
}

/// The ids of the library's connections to a node. Unlike the harness's, they subscribe.
pub fn connections(node: &Server) -> Vec<String> {
    let list: String = node.run(&["CLIENT", "LIST", "TYPE", "pubsub"]);
    let ids = list.lines().filter_map(|line| line.split(' ').next());
    ids.map(str::to_owned).collect()
}

/// How many of `nodes` have `key`.
pub fn copies(nodes: &[Server], key: &str) -> usize {
    let has = |node: &&Server| node.run(&["EXISTS", key]);
    nodes.iter().filter(has).count()
}

pub fn value(node: &Server, key: &str) -> Option<String> {
    node.run(&["GET", key])
}

/// The time that `key`, which must exist and expire, has left on a node.
#[track_caller]
pub fn time_left(node: &Server, key: &str) -> Duration {
    ms(node.run(&["PTTL", key]))
}

/// Runs a command on each of `nodes`.
#[track_caller]
pub fn on_all(nodes: &[Server], command: &[&str]) {
    for node in nodes {
        node.run::<()>(command);
    }
}

/// Gives a node `count` keys of data, which have nothing to do with locks.
pub fn fill(node: &Server, count: usize) {
    let script = "for i = 1, ARGV[1] do redis.call('SET', 'data:' .. i, i) end";
    node.run(&["EVAL", script, "0", &count.to_string()])
}

/// Whether a node's mark says that it is in.
pub fn is_in(node: &Server) -> bool {
    value(node, MARK).is_some_and(|mark| mark.contains(r#""in":"#))
}

/// How often a node has run `command` since `CONFIG RESETSTAT`, in scripts too.
pub fn calls(node: &Server, command: &str) -> usize {
    let stats: String = node.run(&["INFO", "commandstats"]);
    let rest = stats.split_once(&format!("cmdstat_{command}:calls="));
    rest.and_then(|(_, rest)| rest.split(',').next()?.parse().ok()).unwrap_or(0)
}

/// How many scripts a node has run since `CONFIG RESETSTAT`.
pub fn scripts(node: &Server) -> usize {
    calls(node, "eval") + calls(node, "evalsha")
}

/// Restarts each node in turn with no data, and waits each time until it votes again.
pub async fn restart_in_turn(nodes: &[Server], redlock: &Redlock) {
    for node in nodes {
        node.restart();
        eventually("the node is in", async || is_in(node)).await;
        until_voting(redlock, nodes.len()).await;
    }
}
