//! A rolling deploy: the last release's command and this one on the same nodes.

use redlock_harness::released_command;

use super::*;
use crate::support::restart_together;
use crate::support::{copies, is_in};

/// `first` sets the nodes up and holds a lock while each restarts. `second` gets it only afterwards.
fn assert_excludes(first: &str, second: &str) {
    let (nodes, script) = (Nodes::start(3), "echo token $REDLOCK_FENCING_TOKEN; cat");
    let token = |holder: &mut Running| holder.expect("token ").parse::<u64>().unwrap();
    let mut holder = script_of(first, &nodes, "--ttl 5s --label first a", script);
    let earlier = token(&mut holder);
    eventually_blocking("every node has the lock", || copies(&nodes, "a") == 3);
    script_of(second, &nodes, "-n a", "true").finish().is(75, "first");

    // Once with the holder as the only client that can repair, and once beside a waiter.
    let restart_in_turn = || {
        for node in nodes.iter() {
            node.restart();
            eventually_blocking("the node is repaired", || is_in(node));
            script_of(second, &nodes, "-n a", "true").finish().is(75, "first");
            for program in [first, second] {
                script_of(program, &nodes, "free", "echo ran").finish().is(0, "ran");
            }
        }
    };
    restart_in_turn();
    let mut waiter = script_of(second, &nodes, "a", script);
    restart_in_turn();
    assert_eq!(waiter.out.text(), "", "two holders");

    holder.finish().is(0, "");
    assert!(token(&mut waiter) > earlier);
    script_of(first, &nodes, "-n a", "true").finish().is(75, "held");
    waiter.finish().is(0, "");
}

#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn a_holder_of_the_last_release_excludes_new_clients_through_restarts() {
    assert_excludes(released_command().to_str().unwrap(), REDLOCK);
}

#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn a_new_holder_excludes_clients_of_the_last_release_through_restarts() {
    assert_excludes(REDLOCK, released_command().to_str().unwrap());
}

/// After every node has restarted, each keeps working and excludes the other. Which locks survive
/// is not promised while a client of the last release is there.
#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn old_and_new_clients_work_and_exclude_each_other_after_all_nodes_restart() {
    let (old, nodes) = (released_command().to_str().unwrap(), Nodes::start(3));
    let hold = |program, words: &str| {
        let mut holder =
            script_of(program, &nodes, words, "echo token $REDLOCK_FENCING_TOKEN; cat");
        (holder.expect("token ").parse::<u64>().unwrap(), holder)
    };
    // Which of the two are running at the restart, and so take part in what follows it.
    for running in [&[old, REDLOCK][..], &[old], &[REDLOCK], &[]] {
        let (mut highest, blocker) = hold(REDLOCK, "--ttl 2s gate");
        let waiters =
            running.iter().map(|&program| script_of(program, &nodes, "--ttl 2s gate", "echo ran"));
        let waiters: Vec<_> = waiters.collect();
        let queued = || json(&nodes, "status gate")["waiters"].as_array().unwrap().len();
        eventually_blocking("they wait", || queued() == running.len());
        restart_together(&nodes);
        for (first, second) in [(old, REDLOCK), (REDLOCK, old)] {
            let (token, holder) = hold(first, "a");
            assert!(token > std::mem::replace(&mut highest, token));
            script_of(second, &nodes, "-n a", "true").finish().is(75, "held");
            holder.finish().is(0, "");
        }
        blocker.finish();
        for waiter in waiters {
            waiter.finish().is(0, "ran");
        }
        redlock(&nodes, "repair").finish().is(0, "3 of 3 nodes vote");
    }
}

#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn old_and_new_waiters_share_one_queue() {
    let (old, nodes) = (released_command().to_str().unwrap(), Nodes::start(3));
    let queued = || json(&nodes, "status a")["waiters"].as_array().unwrap().len();
    let start = |program| script_of(program, &nodes, "--ttl 1h a", "echo inside; cat");
    let (mut holder, mut waiters) = (start(old), Vec::new());
    holder.expect("inside");
    for program in [REDLOCK, old, old, REDLOCK, REDLOCK, old] {
        waiters.push(start(program));
        eventually_blocking("it waits", || queued() == waiters.len());
    }
    for mut next in waiters {
        assert_eq!(next.out.text(), "", "two holders");
        holder.finish().is(0, "");
        next.expect("inside");
        holder = next;
    }
    holder.finish().is(0, "");
}

#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn the_last_release_takes_the_round_trips_that_this_one_is_held_to() {
    assert_eq!(trips::round_trips(released_command().to_str().unwrap()), trips::RELEASED);
}

#[test]
#[ignore = "it builds the last release; run make upgrade"]
fn clients_of_the_last_release_respect_and_repair_a_detached_lock_and_its_receipt() {
    let (old, nodes) = (released_command().to_str().unwrap(), Nodes::start(3));
    let handle = redlock(&nodes, "acquire --label first a").finish().is(0, "rlh1.").out;
    let release = || redlock(&nodes, &format!("release {handle}")).finish();
    let mut repairer = script_of(old, &nodes, "other", "echo holding; cat");
    repairer.expect("holding");
    let restart_in_turn = || {
        for node in nodes.iter() {
            node.restart();
            eventually_blocking("the node is repaired", || is_in(node));
        }
    };
    restart_in_turn();
    script_of(old, &nodes, "-n a", "true").finish().is(75, "first");
    release().is(0, "");
    restart_in_turn();
    release().is(70, "already been used");
    script_of(old, &nodes, "-n a", "echo ran").finish().is(0, "ran");
}
