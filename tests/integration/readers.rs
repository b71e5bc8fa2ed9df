//! Readers share a resource, and a plain lock is the writer.

use std::cell::Cell;
use std::time::Instant;

use futures::future::join_all;
use redlock::Redlock;
use redlock_harness::{Nodes, PATIENCE};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test]
async fn any_number_of_readers_share_and_the_last_one_lets_the_writer_in() {
    let (nodes, redlock) = deployment(3).await;
    let other = client(&nodes).await;
    let mut readers = join_all((0..500).map(|_| ok(redlock.read("r", HOUR)))).await;
    readers.push(ok(other.try_read("r", HOUR)).await);
    let last = readers.swap_remove(250);
    join_all(readers.into_iter().map(|reader| ok(reader.release()))).await;
    refused(other.try_lock("r", HOUR)).await;
    ok(last.release()).await;
    let writer = ok(other.try_lock("r", HOUR)).await;
    refused(redlock.try_read("r", HOUR)).await;
    ok(writer.release()).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn readers_of_one_batch_each_keep_the_key_for_their_own_time_whatever_comes_between() {
    let (nodes, redlock) = deployment(1).await;
    // The first may expire while the script is still at work on the others.
    let ttl = |number: u32| if number.is_multiple_of(100) { ms(4) } else { HOUR + number * SECOND };
    let read = |number| redlock.try_read("r", ttl(number)).fixed().into_future();
    let mut readers: Vec<_> =
        futures::future::join_all((0..400).map(read)).await.into_iter().flatten().collect();
    readers.retain(|reader| reader.validity() > SECOND);
    assert_eq!(readers.len(), 396);
    let left = || ms(nodes[0].run(&["PTTL", "r"]));
    assert!(left() > HOUR + 390 * SECOND);
    refused(redlock.try_lock("r", HOUR)).await;
    readers.truncate(1);
    redlock_harness::eventually("the key ends with its last reader", async || left() < ttl(2))
        .await;
    drop(readers);
    ok(redlock.lock("r", HOUR)).await.release().await.unwrap();
}

#[tokio::test]
async fn a_crashed_reader_expires_by_itself_while_the_others_go_on() {
    let (nodes, redlock) = deployment(3).await;
    let (doomed, links) = linked(&nodes).await;
    let crashed = ok(doomed.read("r", SECOND)).await;
    let survivor = ok(redlock.read("r", SECOND)).await;
    links.sever();
    within(SECOND + SLACK, crashed.lost()).await;
    refused(redlock.lock("r", HOUR).wait_at_most(ms(500))).await;
    ok(survivor.release()).await;
    let _writer = ok(redlock.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn each_reader_has_its_own_lease() {
    let (nodes, redlock) = deployment(1).await;
    let long = ok(redlock.read("r", HOUR).fixed()).await;
    let short = ok(redlock.read("r", SECOND).fixed()).await;
    assert!(time_left(&nodes[0], "r") > HOUR / 2);
    ok(long.extend(2 * HOUR)).await;
    ok(long.release()).await;
    assert!(time_left(&nodes[0], "r") < 2 * SECOND);
    let _writer = ok(redlock.lock("r", HOUR)).await;
    assert!(short.validity().is_zero());
}

#[tokio::test]
async fn repair_merges_the_readers_of_different_majorities() {
    let nodes = Nodes::start(3);
    let (redlock, links) = linked(&nodes).await;
    let mut readers = Vec::new();
    for majority in [[0, 1], [0, 2]] {
        let (reader, links) = linked(&nodes).await;
        links.reach_only(&majority);
        until_voting(&reader, 2).await;
        readers.push((ok(reader.read("r", HOUR).fixed()).await, links));
    }
    nodes[0].restart();
    until_voting(&redlock, 3).await;
    assert_eq!(nodes[0].run::<usize>(&["ZCARD", "__redlock:set:r"]), 2);
    let (second, _links) = readers.pop().unwrap();
    ok(second.release()).await;
    links.reach_only(&[0, 2]);
    until_voting(&redlock, 2).await;
    refused(redlock.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn a_waiting_writer_holds_back_new_readers_who_all_get_their_turn_after_it() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 4).await;
    let reader = ok(clients[0].read("r", HOUR)).await;
    let writer = spawn(clients[1].lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    refused(clients[0].try_read("r", HOUR)).await;
    let late = [0, 0, 0, 2, 2].map(|client| spawn(clients[client].read("r", HOUR)));
    until_queued(&nodes, "r", 3).await;
    sleep(ms(20)).await;
    let next_writer = spawn(clients[3].lock("r", HOUR));
    until_queued(&nodes, "r", 4).await;

    ok(reader.release()).await;
    let writer = writer.await.unwrap();
    assert!(!late.iter().any(|reader| reader.is_finished()));
    ok(writer.release()).await;
    let readers = join_all(late).await;
    assert!(readers.iter().all(Result::is_ok) && !next_writer.is_finished());
    drop(readers);
    let _writer = next_writer.await.unwrap();
}

#[tokio::test]
async fn readers_go_ahead_once_the_waiting_writer_gives_up() {
    let (nodes, redlock) = deployment(3).await;
    let _first = ok(redlock.read("r", HOUR)).await;
    let writer = spawn(client(&nodes).await.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    let second = spawn(redlock.read("r", HOUR));
    until_queued(&nodes, "r", 2).await;
    writer.abort();
    let _second = within(SLACK, second).await.unwrap();
}

#[tokio::test]
async fn under_constant_demand_neither_side_starves_and_no_reader_overlaps_a_writer() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 3).await;
    let (reading, writing, unserved) = (Cell::new(0), Cell::new(false), Cell::new(12));
    let task = async |(number, redlock): (u64, &Redlock)| {
        let mut grants = 0;
        while unserved.get() > 0 {
            if number < 4 {
                let _guard = ok(redlock.lock("r", HOUR)).await;
                assert!(!writing.replace(true) && reading.get() == 0);
                sleep(ms(1)).await;
                writing.set(false);
            } else {
                let _guard = ok(redlock.read("r", HOUR)).await;
                assert!(!writing.get());
                reading.update(|count| count + 1);
                sleep(ms(number)).await;
                reading.update(|count| count - 1);
            }
            grants += 1;
            unserved.update(|count| count - usize::from(grants == 10));
        }
    };
    within(PATIENCE, join_all((0..12).zip(clients.iter().cycle()).map(task))).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn readers_take_the_same_modifiers() {
    let (_nodes, redlock) = deployment(3).await;
    let start = Instant::now();
    let hung = ok(redlock.read("r", HOUR).hold_at_most(ms(300))).await;
    let quick = ok(redlock.read("r", HOUR).hold_at_least(ms(800))).await;
    ok(quick.release()).await;
    let _writer = ok(redlock.lock("r", HOUR)).await;
    assert!(hung.validity().is_zero() && start.elapsed() >= ms(800));
}

#[tokio::test]
async fn read_all_shares_each_of_its_names() {
    let (nodes, redlock) = deployment(3).await;
    let reader = ok(redlock.read("a", HOUR)).await;
    let both = ok(redlock.read_all(["b", "a"], HOUR)).await;
    ok(reader.release()).await;
    for name in ["a", "b"] {
        drop(ok(redlock.try_read(name, HOUR)).await);
        refused(redlock.try_lock(name, HOUR)).await;
    }
    ok(both.release()).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn try_read_all_shares_all_or_none_and_never_waits() {
    let (_nodes, redlock) = deployment(1).await;
    let (_reader, writer) = (ok(redlock.read("a", HOUR)).await, ok(redlock.lock("c", HOUR)).await);
    refused(redlock.try_read_all(["a", "b", "c"], HOUR)).await;
    ok(ok(redlock.lock("b", HOUR)).await.release()).await;
    ok(writer.release()).await;
    let _all = ok(redlock.try_read_all(["a", "b", "c"], HOUR)).await;
    refused(redlock.try_lock("c", HOUR)).await;
}
