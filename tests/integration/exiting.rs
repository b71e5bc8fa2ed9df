//! Programs that end without `shutdown`.

use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use redlock::Redlock;
use redlock_harness::Nodes;

use crate::support::*;

const NODES: &str = "REDLOCK_TEST_EXITING_NODES";

/// Runs `program` in a process of its own, which then ends. It has slow links, so a release that was
/// not waited for would be behind. Gives the nodes, except in that process.
fn run(program: impl FnOnce(&str)) -> Option<Nodes> {
    if let Ok(urls) = std::env::var(NODES) {
        program(&urls);
        return None;
    }
    let nodes = Nodes::start(3);
    let links = Links::to(&nodes);
    links.delay(ms(5));
    let output = again(&links.urls()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    Some(nodes)
}

fn again(urls: &[String]) -> Command {
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env(NODES, urls.join(","));
    again
}

fn names() -> impl Iterator<Item = String> {
    (0..300).map(|number| format!("dropped:{number}"))
}

#[track_caller]
fn assert_released(nodes: &Nodes) {
    let left: Vec<_> = nodes.iter().map(|node| node.keys("dropped:*").len()).collect();
    assert_eq!(left, [0; 3]);
    let drew_a_token = nodes.iter().filter(|node| value(node, "__redlock:fence").is_some());
    assert!(drew_a_token.count() >= 2, "the program never held its lock");
}

#[test]
fn an_async_main_that_just_returns_releases_its_locks() {
    #[tokio::main(flavor = "current_thread")]
    async fn program(urls: &str) {
        let redlock = connect(patient(), urls.split(',').map(String::from).collect()).await;
        let guard = ok(redlock.lock_all(names(), HOUR)).await;
        ok(guard.fencing_token()).await;
    }
    run(program).iter().for_each(assert_released);
}

#[test]
fn so_does_a_blocking_one_whose_client_is_a_static() {
    static CLIENT: OnceLock<redlock::blocking::Redlock> = OnceLock::new();
    let program = |urls: &str| {
        let client = redlock::blocking::Redlock::with_builder(patient(), [urls]).unwrap();
        let guard = CLIENT.get_or_init(|| client).lock_all(names(), HOUR).wait().unwrap();
        guard.fencing_token().unwrap();
    };
    run(program).iter().for_each(assert_released);
}

#[test]
fn a_call_of_exit_releases_dropped_guards_and_not_those_still_in_use() {
    #[tokio::main(flavor = "current_thread")]
    async fn program(urls: &str) {
        let redlock = connect(patient(), urls.split(',').map(String::from).collect()).await;
        let _in_use = ok(redlock.lock("in use", HOUR)).await;
        ok(ok(redlock.lock_all(names(), HOUR)).await.fencing_token()).await;
        std::process::exit(0);
    }
    let Some(nodes) = run(program) else { return };
    assert_released(&nodes);
    assert!(copies(&nodes, "in use") >= 2);
}

#[test]
fn a_frozen_node_does_not_keep_a_process_from_ending() {
    if let Ok(urls) = std::env::var(NODES) {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let redlock: Redlock = patient().build([urls]).unwrap();
        let _guard = runtime.block_on(ok(redlock.lock("dropped:0", HOUR)));
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let nodes = Nodes::start(3);
    let mut program = again(&nodes.urls())
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    redlock_harness::eventually_blocking("it holds", || copies(&nodes, "dropped:0") == 3);
    nodes[2].freeze();
    let began = Instant::now();
    assert!(program.wait().unwrap().success());
    assert!(began.elapsed() < Duration::from_secs(1) + 2 * SLACK);
    assert_eq!(copies(&nodes[..2], "dropped:0"), 0);
}
