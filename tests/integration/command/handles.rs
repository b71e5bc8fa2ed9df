//! `acquire`, `release` and `run --cooldown`.

use super::*;
use crate::support::{HOUR, copies, time_left};

fn acquire(nodes: &Nodes, words: &str) -> String {
    let out = redlock(nodes, &format!("acquire {words}")).finish().is(0, "rlh1.").out;
    out.trim_end().to_owned()
}

#[test]
fn a_lock_lasts_from_acquire_to_release_which_works_once() {
    let nodes = Nodes::start(3);
    let handle = acquire(&nodes, "--label deploy a b");
    assert!(time_left(&nodes[0], "b") > HOUR / 2);
    script(&nodes, "-n b", "true").finish().is(75, "(\"deploy\"), and is detached with 59m");
    assert_eq!(redlock(&nodes, "acquire -n a").finish().is(75, "is held").out, "");
    assert_eq!(json(&nodes, "status a")["leases"][0]["detached"], true);

    let mut next = script(&nodes, "a", "echo holding; cat");
    let released = redlock(&nodes, &format!("release {handle}")).finish().is(0, "");
    assert_eq!(released.out + &released.err, "");
    next.expect("holding");
    redlock(&nodes, &format!("release {handle}")).finish().is(70, "already been used");
    script(&nodes, "-n a", "true").finish().is(75, "is held");
    assert_eq!(copies(&nodes, "b"), 0);
}

#[test]
fn release_takes_a_handle_from_its_input_and_knows_its_prefix() {
    let nodes = Nodes::start(1);
    let printed = json(&nodes, "acquire --prefix ci: -s a");
    assert!(printed["fencing_token"].is_u64());
    let handle = printed["handle"].as_str().unwrap();
    redlock(&nodes, &format!("release --prefix other: {handle}")).finish().is(2, "\"ci:\"");
    let mut release = redlock(&nodes, "release -");
    release.send(&format!("{handle}\r\n"));
    release.finish().is(0, "");
    assert_eq!(copies(&nodes, "ci:a"), 0);
}

#[test]
fn release_says_what_is_wrong_with_a_handle() {
    let nodes = Nodes::start(1);
    let handle = acquire(&nodes, "--ttl 50ms a");
    eventually_blocking("it expires", || copies(&nodes, "a") == 0);
    for (text, status, reason) in [
        (&*handle, 70, "ran out"),
        (&handle[..handle.len() - 4], 2, "cut short"),
        ("a", 2, "not a handle"),
        ("", 2, "empty"),
    ] {
        redlock(&nodes, &format!("release {text}")).finish().is(status, reason);
    }
    redlock(&nodes, "acquire --ttl 0 a").finish().is(2, "--ttl");
}

#[test]
fn a_lock_whose_handle_cannot_be_printed_is_released() {
    let nodes = Nodes::start(1);
    let full = format!("{REDLOCK} acquire a >/dev/full");
    Running::start(with_nodes(&nodes.urls(), "sh").args(["-c", &full])).finish().is(71, "released");
    assert_eq!(copies(&nodes, "a"), 0);
}

#[test]
fn a_cooldown_follows_only_a_command_that_succeeded() {
    let nodes = Nodes::start(3);
    let nightly = |job| script(&nodes, "-n --cooldown 1h --hold-at-most 1m a", job).finish();
    nightly("exit 3").is(3, "");
    nightly("kill -9 $$").is(128 + 9, "");
    nightly("echo ran").is(0, "ran");
    assert_eq!(nightly("echo ran").is(75, "detached").out, "");
    assert!(time_left(&nodes[0], "a") > HOUR / 2);
    redlock(&nodes, "break --now a").finish().is(0, "free now");
    nightly("echo ran").is(0, "ran");
}
