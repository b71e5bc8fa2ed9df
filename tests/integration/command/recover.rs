//! `repair`, `forget` and `resize`, and what `doctor` says of their occasions.

use redlock_harness::Server;
use serde_json::json;

use super::*;
use crate::support::restart_together;
use crate::support::{copies, fill, on_all, value};

/// Runs a job under `prefix` that keeps its lock for 23 hours, and has every node vote there.
fn daily_job(nodes: &Nodes, prefix: &str) {
    script(nodes, &format!("--prefix {prefix} --hold-at-least 23h daily"), "true")
        .finish()
        .is(0, "");
    redlock(nodes, &format!("repair --only --prefix {prefix}")).finish().is(0, "nodes vote");
}

/// The URLs by which the user of [`with_locker`] reaches `nodes`.
fn as_locker(nodes: &Nodes) -> Vec<String> {
    let url = |node: &Server| format!("redis://locker:secret@127.0.0.1:{}", node.port());
    nodes.iter().map(url).collect()
}

/// Nodes that have, through restarts too, the ACL user from the manual of release 0.1.
fn with_locker(count: usize) -> Nodes {
    let user = "--user locker on >secret ~app:* resetchannels &app:__redlock:wake:* +info +time +eval \
        +evalsha +get +mget +getrange +set +del +exists +pttl +pexpire +pexpireat +scan +zadd +zrem \
        +zscore +zcard +zrank +zrange +zremrangebyscore +subscribe +publish";
    Server::builder().args(user.split(' ')).start_many(count)
}

#[test]
fn the_restart_runbook_keeps_a_daily_job_under_another_prefix_from_running_again() {
    let nodes = Nodes::start(3);
    for prefix in ["jobs:", "a*[b"] {
        daily_job(&nodes, prefix);
    }
    for node in nodes.iter() {
        node.restart();
        fill(node, 10_000);
        redlock(&nodes, "doctor")
            .finish()
            .is(1, "prefix \"jobs:\": 2 of 3")
            .is(1, "redlock repair");
        assert_eq!(json(&nodes, "doctor")["other_prefixes"][1]["healthy"], false);
        let repair =
            redlock(&nodes, "repair").finish().is(0, "prefix \"jobs:\": 3 of 3 nodes vote");
        assert_eq!(repair.err, "", "a progress bar needs a terminal");
        redlock(&nodes, "doctor").finish().is(0, "");
    }
    for prefix in ["jobs:", "a*[b"] {
        script(&nodes, &format!("--prefix {prefix} -n daily"), "true").finish().is(75, "held");
    }
    assert_eq!(copies(&nodes, "__redlock:mark"), 0, "an unused prefix was set up");
}

#[test]
fn repair_fails_while_a_node_is_away_or_refused() {
    let nodes = Nodes::start(3);
    redlock(&nodes, "repair").finish().is(0, "nothing to repair");
    daily_job(&nodes, "jobs:");
    nodes[0].run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    redlock(&nodes, "repair").finish().is(1, "OOM");
    nodes[0].run::<()>(&["ACL", "SETUSER", "default", "-info"]);
    redlock(&nodes, "repair").finish().is(1, "was not searched");
    nodes[0].kill();
    redlock(&nodes, "repair -w 200ms").finish().is(1, "not done");
}

#[test]
fn repair_leaves_alone_a_prefix_that_is_used_with_another_list() {
    let nodes = Nodes::start(5);
    let list = |chosen: &[usize]| Vec::from_iter(chosen.iter().map(|&n| nodes[n].url())).join(",");
    for (prefix, chosen) in
        [("two:", &[0, 1, 3][..]), ("one:", &[0, 3, 4]), ("short:", &[0, 3]), ("ours:", &[0, 1, 2])]
    {
        let words = format!("repair --only --prefix {prefix} --nodes {}", list(chosen));
        redlock(&nodes, &words).finish().is(0, "");
    }
    let ours = format!("--nodes {}", list(&[0, 1, 2]));
    let theirs = || {
        ["two:", "one:", "short:"].map(|prefix| copies(&nodes, &format!("{prefix}__redlock:mark")))
    };
    redlock(&nodes, &format!("doctor {ours}")).finish().is(0, "another list");
    assert_eq!(
        json(&nodes, &format!("doctor {ours}"))["other_prefixes"][0]["access"],
        "other_list"
    );
    for _ in 0..2 {
        let out =
            redlock(&nodes, &format!("repair {ours}")).finish().is(1, "\"ours:\": 3 of 3").out;
        assert_eq!(out.matches("another list").count(), 3, "{out}");
        assert_eq!(theirs(), [3, 3, 2]);
        nodes[0].restart_from(&nodes[0].snapshot());
    }
    let skips = "--skip two: --skip one: --skip short:";
    redlock(&nodes, &format!("repair {ours} {skips}")).finish().is(0, "3 of 3");
}

#[test]
fn a_user_limited_to_one_prefix_repairs_it_and_is_told_of_the_others() {
    let nodes = with_locker(3);
    for prefix in ["app:", "other:"] {
        daily_job(&nodes, prefix);
    }
    nodes[0].restart();
    let locker = format!("--prefix app: --nodes {}", as_locker(&nodes).join(","));
    let repair = redlock(&nodes, &format!("repair {locker}")).finish();
    repair.is(1, "\"app:\": 3 of 3").is(1, "\"other:\" was left alone: this ACL user");
    assert!(value(&nodes[0], "app:daily").is_some());
    redlock(&nodes, &format!("repair {locker} --skip other:")).finish().is(0, "");
    redlock(&nodes, &format!("doctor {locker}")).finish().is(0, "\"other:\" was not checked");
}

#[test]
fn doctor_names_rubbish_under_any_prefix_and_nothing_else() {
    let nodes = Nodes::start(1);
    daily_job(&nodes, "jobs:");
    script(&nodes, "--hold-at-least 1h x__redlock:mark x__redlock:roll", "true").finish().is(0, "");
    on_all(&nodes, &["MSET", "data__redlock:queue:a", "1", "a:__redlock:token", "1"]);
    redlock(&nodes, "doctor").finish().is(0, "");
    assert_eq!(json(&nodes, "doctor")["other_prefixes"].as_array().unwrap().len(), 1);
    for key in ["jobs:__redlock:queue:a", "__redlock:slot:0:a", "jobs:__redlock:set:a"] {
        on_all(&nodes, &["SET", key, "rubbish"]);
        redlock(&nodes, "doctor").finish().is(1, key);
        redlock(&nodes, "doctor --only").finish().is(0, "");
        on_all(&nodes, &["DEL", key]);
    }
}

/// All of it runs as the ACL user of release 0.1, who must never be refused anything.
#[test]
fn a_stalled_holder_is_named_and_forgotten_and_the_nodes_resized_under_the_old_acl() {
    let nodes = with_locker(3);
    let urls = as_locker(&nodes);
    let on = |count: usize| format!("--prefix app: --nodes {}", urls[..count].join(","));
    let command = |words: &str, count| redlock(&nodes, &format!("{words} {}", on(count))).finish();
    let doctor = || json(&nodes, &format!("doctor {}", on(3)));
    let assert_no_denials = || {
        for node in nodes.iter() {
            assert_eq!(node.run::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
        }
    };
    let short = holder(&nodes, &format!("{} --label short a", on(2)));
    command("repair", 3).is(0, "is a spare");
    assert!(value(&nodes[2], "app:__redlock:annex").is_some_and(|annex| annex.contains("spare")));
    let witness = holder(&nodes, &format!("{} watcher", on(3)));
    command("doctor", 3).is(0, "2 of 2 nodes can vote");
    assert_eq!(doctor()["nodes"][2]["state"], "spare");
    assert!(!command("resize", 3).is(75, "short").err.contains("--force"));
    short.finish().is(0, "");
    command("resize", 3).is(0, "3 of 3 nodes vote");

    let mut stalled = holder(&nodes, &format!("{} --ttl 1h --label stalled a", on(3)));
    let knows = |node: &Server| node.keys("app:__redlock:witness:*").len() == 2;
    eventually_blocking("both are witnesses", || nodes.iter().all(knows));
    assert_no_denials();
    stalled.signal(Signal::SIGSTOP);
    restart_together(&nodes);
    eventually_blocking("it is awaited", || doctor()["awaited"][0]["holder"]["label"] == "stalled");
    let report = doctor();
    assert_eq!(
        (&report["recovering"], &report["nodes"][0]["state"]),
        (&json!(true), &json!("recovering"))
    );
    let id = report["awaited"][0]["client"].as_str().unwrap();
    command("doctor", 3).is(1, &format!("redlock forget {id}"));
    command("forget nobody", 3).is(2, "hexadecimal");
    command("forget 1234", 3).is(2, "no recovery is waiting");
    stalled.signal(Signal::SIGKILL);
    command(&format!("forget {id},"), 3).is(0, "stalled");
    command("repair", 3).is(0, "3 of 3 nodes vote");
    script(&nodes, &format!("{} -n a", on(3)), "true").finish().is(0, "");
    script(&nodes, &format!("{} -n watcher", on(3)), "true").finish().is(75, "held");

    nodes[0].flush();
    command("repair", 3).is(0, "3 of 3 nodes vote");
    command("resize", 2).is(0, "2 of 2 nodes vote");
    witness.finish().is(0, "");
    assert_no_denials();
}
