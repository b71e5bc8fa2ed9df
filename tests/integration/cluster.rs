//! A Redis Cluster as three nodes.

use redlock::{NodeState, Problem, Redlock};
use redlock_harness::{Cluster, Server, eventually};

use crate::crowd::Crowd;
use crate::support::*;

const SLOTS: [u16; 3] = [2730, 8192, 13653];
const TAGS: [&str; 3] = ["{redlock12021}", "{redlock11636}", "{redlock13790}"];

fn address(server: &Server) -> Option<String> {
    Some(format!("127.0.0.1:{}", server.port()))
}

/// Waits until the crowd has followed each slot to its owner, and carries on there.
async fn follows(crowd: &mut Crowd, cluster: &Cluster) {
    let owners = SLOTS.map(|slot| address(cluster.owner(slot)));
    eventually("the slots are found", async || {
        crowd.holder.health().await.nodes.into_iter().map(|node| node.server).eq(owners.clone())
    })
    .await;
    crowd.carries_on().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_lock_works_with_any_name_and_under_the_documented_acl() {
    let cluster = Cluster::start(3, 0);
    let manual = include_str!("../../docs/operations.md");
    let mut acl = manual.lines().filter(|line| line.starts_with("ACL SETUSER locker"));
    let acl = acl.next_back().unwrap().replace("app:", "}{a}:");
    on_all(cluster.servers(), &acl.split(' ').collect::<Vec<_>>());
    let client = async |seed: &Server| {
        let url = format!("redis+cluster://locker:secret@localhost:{}", seed.port());
        let redlock = fresh().prefix("}{a}:").build([url]).unwrap();
        until_voting(&redlock, 3).await;
        redlock
    };
    let (first, second) =
        (client(&cluster.servers()[0]).await, client(&cluster.servers()[2]).await);
    let health = first.health().await;
    assert!(health.spare() == Some(1) && health.nodes.iter().all(|node| node.wakes_waiters));

    let names = ["plain", "{tag}x", "a{}b", "{"];
    let all = ok(first.lock_all(names, HOUR)).await;
    let token = ok(all.fencing_token()).await;
    let _readers = (ok(first.read("{doc}", HOUR)).await, ok(second.read("{doc}", HOUR)).await);
    let _permit = ok(first.semaphore("{pool}", 1).acquire(HOUR)).await;
    refused(second.semaphore("{pool}", 1).try_acquire(HOUR)).await;
    refused(second.try_lock("{doc}", HOUR)).await;
    for (slot, tag) in SLOTS.into_iter().zip(TAGS) {
        let key = format!("{tag}}}{{a}}:{{tag}}x");
        until_everywhere(std::slice::from_ref(cluster.owner(slot)), &key).await;
    }

    // Repair, listing and breaking go by scans.
    cluster.owner(SLOTS[1]).flush();
    let repaired = std::slice::from_ref(cluster.owner(SLOTS[1]));
    until_everywhere(repaired, &format!("{}}}{{a}}:{{doc}}", TAGS[1])).await;
    let listed: Vec<_> = ok(second.list()).await.into_iter().map(|it| it.resource).collect();
    assert_eq!(listed, ["a{}b", "plain", "{", "{doc}", "{pool}", "{tag}x"]);
    ok(second.break_lock_now("{doc}")).await;
    drop(ok(second.try_lock("{doc}", HOUR)).await);

    let waiter = spawn(second.lock("{", HOUR));
    ok(all.release()).await;
    assert!(ok(waiter.await.unwrap().fencing_token()).await > token);
}

#[tokio::test(flavor = "multi_thread")]
async fn locking_goes_on_through_a_planned_failover_and_the_crash_of_the_seed() {
    let cluster = Cluster::start(3, 1);
    let mut crowd =
        Crowd::start(&format!("{},{}", cluster.url(), address(&cluster.servers()[4]).unwrap()))
            .await;
    cluster.fail_over(SLOTS[1]);
    follows(&mut crowd, &cluster).await;
    cluster.servers()[0].kill();
    drop(ok(crowd.holder.try_lock("meanwhile", HOUR)).await);
    follows(&mut crowd, &cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shard_grows_to_three_and_shrinks_again_under_running_holders() {
    let cluster = Cluster::start_with(Server::builder(), 1, 0, 2);
    let [first, second, third] = cluster.servers() else { panic!() };
    // A primary that loses its last slot may become a replica.
    cluster.migrate(1, second);
    let mut crowd = Crowd::start(&cluster.url()).await;
    assert_eq!(crowd.holder.health().await.spare(), Some(0));

    let migration = cluster.begin_migration(SLOTS[1], second);
    migration.move_key(&format!("{}kept", TAGS[1]));
    assert_eq!(until_state(&crowd.holder, 1, NodeState::Down).await, Some(Problem::Migrating));
    drop(ok(crowd.holder.try_lock("meanwhile", HOUR)).await);
    migration.finish();
    follows(&mut crowd, &cluster).await;
    assert_eq!(crowd.holder.health().await.spare(), Some(0));

    if !cluster.migrate_atomically(SLOTS[2], third) {
        cluster.migrate(SLOTS[2], third);
    }
    follows(&mut crowd, &cluster).await;
    assert_eq!(crowd.holder.health().await.spare(), Some(1));

    cluster.migrate(SLOTS[2], first);
    third.kill();
    follows(&mut crowd, &cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_migration_counts_as_forgetting_if_it_is_aborted_or_undone() {
    let cluster = Cluster::start(3, 0);
    let (home, away) = (cluster.owner(SLOTS[0]), cluster.owner(SLOTS[1]));
    let [mark, lock] = [MARK, "r"].map(|name| format!("{}{name}", TAGS[0]));
    let holder = fresh().build([cluster.url()]).unwrap();
    let guard = ok(holder.lock("r", HOUR).fixed()).await;
    until_everywhere(std::slice::from_ref(home), &lock).await;

    let before = value(home, &mark);
    let migration = cluster.begin_migration(SLOTS[0], away);
    migration.move_key(&lock);
    until_state(&holder, 0, NodeState::Down).await;
    // A client that saw nothing of the migration must not find the old mark afterwards.
    let has_mark = || home.run::<Vec<String>>(&["KEYS", "*:mark"]).contains(&mark);
    redlock_harness::eventually("the mark is deleted", async || !has_mark()).await;
    migration.abort();
    until_voting(&holder, 3).await;
    assert!(value(home, &mark) != before && value(home, &lock).is_some());

    drop((guard, holder));
    until_no_clients(cluster.servers()).await;
    cluster.migrate(SLOTS[0], away);
    cluster.migrate(SLOTS[0], home);
    let observer = Redlock::builder().read_only().build([cluster.url()]).unwrap();
    assert_eq!(observer.health().await.nodes[0].state, NodeState::Repairing);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_that_is_left_on_one_slot_survives_the_deletion_of_every_mark() {
    let cluster = Cluster::start(3, 0);
    until_voting(&fresh().build([cluster.url()]).unwrap(), 3).await;
    until_no_clients(cluster.servers()).await;
    let (lock, token) = (format!("{}r", TAGS[2]), format!("rlk1:0:x:{:032x}:1@host/", 7));
    cluster.owner(SLOTS[2]).run::<()>(&["SET", &lock, &token, "PX", "3600000"]);
    for (slot, tag) in SLOTS.into_iter().zip(TAGS) {
        cluster.owner(slot).run::<()>(&["DEL", &format!("{tag}{MARK}")]);
    }
    refused(Redlock::new([cluster.url()]).unwrap().try_lock("r", HOUR)).await;
}
