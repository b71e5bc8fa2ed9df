//! What goes wrong in everyday use, and what the command says about it.

use std::time::Duration;

use super::*;
use crate::support::{HOUR, copies, passing_keys, time_left};

impl Running {
    fn expect_error(&self, text: &str) {
        eventually_blocking(&format!("it says {text:?}"), || self.err.text().contains(text));
    }
}

#[test]
fn a_wait_with_a_limit_outlasts_the_outage_timeout() {
    let nodes = Nodes::start(1);
    script(&nodes, "a", "true").finish().is(0, "");
    nodes[0].freeze();
    let patient = script(&nodes, "-w 120 a", "echo ran");
    script(&nodes, "-w 120 --outage-timeout 1 a", "true").finish().is(69, "no quorum");
    patient.expect_error("waiting for the nodes");
    std::thread::sleep(Duration::from_millis(4_500));
    nodes[0].thaw();
    patient.finish().is(0, "ran");
}

#[test]
fn the_help_and_break_say_that_hold_at_least_outlasts_a_killed_run() {
    let nodes = Nodes::start(1);
    let mut killed = holder(&nodes, "--ttl 2s --hold-at-least 23h a");
    killed.signal(Signal::SIGKILL);
    assert!(time_left(&nodes[0], "a") > 22 * HOUR);
    redlock(&nodes, "run --help").finish().is(0, "or this process is killed");
    redlock(&nodes, "break a").finish().is(0, "gone within 22h").is(0, "break --now");
    redlock(&nodes, "status a").finish().is(0, "exclusive, broken");
    redlock(&nodes, "break --now a").finish().is(0, "free now");
    assert_eq!(copies(&nodes, "a"), 0);
}

#[test]
fn a_command_without_the_prefix_in_use_names_the_prefixes_that_are() {
    let nodes = Nodes::start(1);
    let _holder = holder(&nodes, "--prefix app: a");
    let hint = r#"the nodes have "app:"; choose one with --prefix"#;
    for (words, status) in [
        ("status a", 0),
        ("status app:a", 0),
        ("list", 0),
        ("doctor", 0),
        ("doctor --only", 0),
        ("break a", 0),
    ] {
        redlock(&nodes, words).finish().is(status, hint);
    }
    assert_eq!(nodes[0].keys("__redlock:*"), [""; 0], "it has set up the wrong prefix");
    redlock(&nodes, "break app:a").finish().is(65, hint);
    assert_eq!(redlock(&nodes, "status --prefix app: b").finish().is(0, "is free").err, "");
    assert_eq!(passing_keys(&nodes[0]), ["app:a"]);
}

#[test]
fn a_run_with_no_terminal_logs_whom_it_waits_for_unless_it_is_quiet() {
    let nodes = Nodes::start(1);
    let first = holder(&nodes, "a");
    let quiet = [script(&nodes, "-q a", "true"), script(&nodes, "-E 0 a", "true")];
    let waiter = script(&nodes, "a", "true");
    waiter.expect_error("waiting for \"a\", which is held by pid ");
    first.finish();
    // The program's name tells apart holders that are all pid 1.
    assert_eq!(waiter.finish().is(0, "(\"sh\")").err.lines().count(), 1);
    quiet.into_iter().for_each(|run| assert_eq!(run.finish().is(0, "").err, ""));
}

#[test]
fn a_run_within_a_run_does_not_wait_for_itself() {
    let nodes = Nodes::start(1);
    let nested = |outer: &str, inner: &str| {
        redlock(&nodes, &format!("run {outer} -- {REDLOCK} {inner}")).finish()
    };
    nested("a", "run a -- echo ran").is(2, "would never end");
    nested("a", &format!("run b -- {REDLOCK} run -q -s c a -- echo ran")).is(2, "would never end");
    nested("-s a", "acquire -w 1h a").is(2, "would never end");
    nested("-s a", "run -s a -- echo ran").is(0, "ran");
    nested("a", "run --prefix other: a -- echo ran").is(0, "ran");
}

#[test]
fn list_takes_a_pattern_and_filters() {
    let nodes = Nodes::start(3);
    let _old = holder(&nodes, "job:1");
    let age = || json(&nodes, "status job:1")["leases"][0]["held_for_ms"].as_u64().unwrap();
    let _waiter = script(&nodes, "job:1", "true");
    eventually_blocking("it has aged", || age() >= 1000);
    let _young = holder(&nodes, "job:2 other");
    let names = |words: &str| {
        let all = json(&nodes, words.trim_end()).as_array().unwrap().clone();
        Vec::from_iter(all.iter().map(|status| status["resource"].as_str().unwrap().to_owned()))
    };
    assert_eq!(names(&format!("list --older-than {}ms", age() - 200)), ["job:1"]);
    assert_eq!(names("list"), ["job:1", "job:2", "other"]);
    assert_eq!(names("list job:*"), ["job:1", "job:2"]);
    assert_eq!(names("list --contended"), ["job:1"]);
    redlock(&nodes, "list ").finish().is(0, "other");
    redlock(&nodes, "list job").finish().is(0, "No lock matches").is(0, "'*job*'");
}

#[test]
fn list_can_go_on_watching_until_its_reader_leaves() {
    let nodes = Nodes::start(1);
    let mut watch = redlock(&nodes, "list --watch");
    watch.expect("Nothing is locked");
    let _holder = holder(&nodes, "--label first a");
    watch.expect("(\"first\")");
    let piped = format!("{REDLOCK} list --watch --json | head -1");
    Running::start(with_nodes(&nodes.urls(), "sh").args(["-c", &piped])).finish().is(0, "first");
}
