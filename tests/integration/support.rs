//! What every topic needs: clients, durations and assertions about nodes.

use std::time::Duration;

use redlock::{Builder, Redlock};
use redlock_harness::{Nodes, Server, eventually};

/// A TTL that no test outlasts, so that expiry cannot be what frees a key.
pub const HOUR: Duration = Duration::from_secs(3600);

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

/// `count` new nodes, and a client for which all of them vote.
pub async fn deployment(count: usize) -> (Nodes, Redlock) {
    let nodes = Nodes::start(count);
    let redlock = client(&nodes).await;
    (nodes, redlock)
}

/// A client with default settings, for which all of `nodes` vote.
pub async fn client(nodes: &Nodes) -> Redlock {
    connect(Redlock::builder(), nodes.urls()).await
}

/// A client for which every node at `urls` votes.
pub async fn connect(builder: Builder, urls: Vec<String>) -> Redlock {
    let redlock = builder.build(&urls).unwrap();
    until_voting(&redlock, urls.len()).await;
    redlock
}

/// Waits until exactly `count` nodes vote.
pub async fn until_voting(redlock: &Redlock, count: usize) {
    let what = format!("{count} nodes vote");
    eventually(&what, async || redlock.health().await.voting() == count).await;
}

/// Waits until none of `nodes` has `key`.
pub async fn until_gone(nodes: &[Server], key: &str) {
    let what = format!("{key:?} is gone");
    eventually(&what, async || copies(nodes, key) == 0).await;
}

/// How many of `nodes` have `key`.
pub fn copies(nodes: &[Server], key: &str) -> usize {
    let has = |node: &&Server| node.run(&["EXISTS", key]);
    nodes.iter().filter(has).count()
}
