//! Reaching secured nodes: passwords, ACL users, database numbers and Unix sockets.

use std::time::Duration;

use redlock::{Builder, Error, Problem, Redlock};
use redlock_harness::{Nodes, Server, eventually};

use crate::support::{HOUR, assert_error, connect, copies, until_gone, until_voting};

/// The words of the ACL line in the manual.
fn documented_acl() -> Vec<&'static str> {
    let manual = include_str!("../../docs/operations.md");
    manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap().split(' ').collect()
}

fn app() -> Builder {
    Redlock::builder().prefix("app:")
}

fn locker(node: &Server) -> String {
    format!("redis://locker:secret@127.0.0.1:{}", node.port())
}

/// Nodes with the manual's user, changed by `rules`, and that user's URLs.
fn restricted(count: usize, rules: &[&str]) -> (Nodes, Vec<String>) {
    let nodes = Nodes::start(count);
    nodes.iter().for_each(|node| node.run(&[&documented_acl(), rules].concat()));
    let urls = nodes.iter().map(locker).collect();
    (nodes, urls)
}

/// Has `second` wait for a lock that `first` holds, and get it.
async fn hand_over(first: &Redlock, second: &Redlock) {
    let held = first.lock("turn", HOUR).await.unwrap();
    let waiter = tokio::spawn(second.lock("turn", HOUR).into_future());
    let queued = async || first.status("turn").await.unwrap().waiters.len() == 1;
    eventually("the waiter is queued", queued).await;
    held.release().await.unwrap();
    waiter.await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn the_documented_acl_allows_every_feature() {
    let (nodes, urls) = restricted(3, &[]);
    let (redlock, other) = (connect(app(), urls.clone()).await, connect(app(), urls).await);
    assert!(redlock.health().await.nodes.iter().all(|node| node.wakes_waiters));

    hand_over(&redlock, &other).await;
    let guard = redlock.lock_all(["a", "b"], HOUR).await.unwrap();
    guard.fencing_token().await.unwrap();
    guard.extend(2 * HOUR).await.unwrap();
    let readers = [redlock.read("c", HOUR).await.unwrap(), other.read("c", HOUR).await.unwrap()];
    let permit = redlock.semaphore("d", 2).acquire(HOUR).await.unwrap();
    redlock.lock("e", HOUR).hold_at_least(HOUR / 2).await.unwrap().release().await.unwrap();
    let impatient = other.lock("a", HOUR).wait_at_most(Duration::from_millis(50));
    assert_error!(impatient.await, Error::Held { .. });

    nodes[0].flush();
    eventually("the node is repaired", async || copies(&nodes, "app:c") == 3).await;
    until_voting(&redlock, 3).await;
    assert_eq!(other.list().await.unwrap().len(), 5);
    other.break_lock_now("e").await.unwrap();
    for guard in readers.into_iter().chain([guard]) {
        guard.release().await.unwrap();
    }
    permit.release().await.unwrap();

    for node in nodes.iter() {
        let denials: Vec<redis::Value> = node.run(&["ACL", "LOG"]);
        assert_eq!(denials, []);
        assert_eq!(node.keys("*"), node.keys("app:*"));
    }
}

#[tokio::test]
async fn each_command_of_the_documented_acl_is_missed_and_named() {
    let node = Server::start();
    for command in documented_acl().iter().filter_map(|word| word.strip_prefix('+')) {
        node.run::<()>(&[documented_acl(), vec![&format!("-{command}")]].concat());
        let redlock = app().build([locker(&node)]).unwrap();
        if matches!(command, "subscribe" | "publish") {
            until_voting(&redlock, 1).await;
            assert!(!redlock.health().await.nodes[0].wakes_waiters, "without {command}");
        } else {
            let message = assert_error!(redlock.ready().await, Error::NoQuorum { .. });
            let mut words = message.split(|c: char| !c.is_alphabetic());
            assert!(words.any(|word| word.eq_ignore_ascii_case(command)), "{command}: {message}");
            assert!(message.contains("permission"), "{command}: {message}");
        }
    }
}

#[tokio::test]
async fn waiting_works_without_channels() {
    let (_nodes, urls) = restricted(3, &["resetchannels"]);
    let (first, second) = (connect(app(), urls.clone()).await, connect(app(), urls).await);
    assert!(first.health().await.nodes.iter().all(|node| !node.wakes_waiters));
    hand_over(&first, &second).await;
}

#[tokio::test]
async fn a_prefix_outside_the_acl_is_an_error_about_keys() {
    let (_nodes, urls) = restricted(1, &[]);
    let redlock = Redlock::builder().prefix("other:").build(urls).unwrap();
    let message = assert_error!(redlock.lock("a", HOUR).await, Error::NoQuorum { .. });
    assert!(message.contains("permission") && message.contains("keys other:"), "{message}");
}

#[tokio::test]
async fn a_wrong_or_missing_password_names_the_node_and_never_the_password() {
    let password = "p@ss/w,rd";
    let node = Server::builder().args(["--requirepass", password]).start();
    let address = format!("127.0.0.1:{}", node.port());
    for login in ["", ":hunter2@", "nobody:hunter2@"] {
        let builder = Redlock::builder().outage_timeout(HOUR);
        let redlock = builder.build([format!("redis://{login}{address}")]).unwrap();
        let result = redlock.lock("a", HOUR).await;
        let message = assert_error!(result, Error::NoQuorum { problems, .. }
            if problems[0].problem == Problem::Authentication);
        assert!(message.contains(&address), "{message}");
        let all = format!("{message} {result:?} {redlock:?} {:?}", redlock.health().await);
        assert!(!all.contains("hunter2"), "{all}");
    }
    let redlock = Redlock::new([format!("redis://:p%40ss%2Fw%2Crd@{address}")]).unwrap();
    redlock.lock("a", HOUR).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_database_number_keeps_every_key_in_that_database() {
    let (nodes, urls) = restricted(1, &["+select"]);
    let redlock = connect(app(), vec![format!("{}/3", urls[0])]).await;
    let guard = redlock.lock("a", HOUR).await.unwrap();
    guard.fencing_token().await.unwrap();
    let keyspace: String = nodes[0].run(&["INFO", "keyspace"]);
    assert!(keyspace.contains("db3:") && !keyspace.contains("db0:"), "{keyspace}");

    let beyond = app().build([format!("{}/99", urls[0])]).unwrap();
    let message = assert_error!(beyond.try_lock("a", HOUR).await, Error::NoQuorum { .. });
    assert!(message.contains("DB index"), "{message}");
}

#[tokio::test]
async fn unix_sockets_and_tcp_reach_the_same_locks() {
    let nodes = Server::builder().args(["--unixsocket", "redis.sock"]).start_many(3);
    nodes.iter().for_each(|node| node.run(&documented_acl()));
    let socket = |node: &Server| {
        format!("unix://{}/redis.sock?user=locker&pass=secret", node.dir().display())
    };
    let by_socket = connect(app(), nodes.iter().map(socket).collect()).await;
    let by_tcp = connect(app(), nodes.urls()).await;

    hand_over(&by_socket, &by_tcp).await;
    until_gone(&nodes, "app:turn").await;
    let clients: String = nodes[0].run(&["CLIENT", "LIST"]);
    assert!(clients.lines().any(|line| line.contains("redis.sock") && line.contains("locker")));
    assert!(!format!("{by_socket:?}").contains("secret"));
}
