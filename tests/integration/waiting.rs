//! Hand-over, fairness and the cost of waiting.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use futures::future::join_all;
use redlock::Redlock;
use redlock_harness::{Direction, Nodes, PATIENCE, eventually};
use tokio::time::sleep;

use crate::support::*;

/// A waiter that only polled would take about twice this, in the middle of a series.
const PUSHED: Duration = ms(60);

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

#[tokio::test]
async fn a_release_wakes_the_next_waiter_by_push() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 2).await;
    let (mut guard, mut times) = (ok(clients[1].lock("r", HOUR)).await, Vec::new());
    for redlock in clients.iter().cycle().take(15) {
        let waiter = spawn(redlock.lock("r", HOUR));
        sleep(ms(10)).await;
        until_queued(&nodes, "r", 1).await;
        let start = Instant::now();
        drop(guard);
        guard = waiter.await.unwrap();
        times.push(start.elapsed());
    }
    assert!(median(times.clone()) < PUSHED, "{times:?}");
}

#[tokio::test]
async fn a_holders_expiry_is_noticed_as_it_happens() {
    let (nodes, holder) = deployment(3).await;
    let other = client(&nodes).await;
    let lateness = async |number: u64| {
        let (name, ttl) = (format!("r{number}"), ms(400 + 37 * number));
        let guard = ok(holder.lock(&name, ttl).fixed()).await;
        let end = Instant::now() + guard.validity();
        let _next = ok(other.lock(&name, HOUR)).await;
        assert!(guard.validity().is_zero());
        end.elapsed()
    };
    let times = join_all((0..21).map(lateness)).await;
    assert!(median(times.clone()) < PUSHED, "{times:?}");
}

#[tokio::test]
async fn clients_are_served_in_order_of_arrival() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let (clients, served) = (clients(&nodes, 8).await, RefCell::new(Vec::new()));
    let (queued, all) = (Cell::new(0), clients.len());
    let waiter = async |(number, redlock): (usize, &Redlock)| {
        eventually("it is the next to arrive", async || queued.get() == number).await;
        let _guard = ok(redlock.lock("r", HOUR)).await;
        served.borrow_mut().push(number);
    };
    let release = async {
        for count in 1..=all {
            until_queued(&nodes, "r", count).await;
            // Arrivals are told apart by estimates of the nodes' clocks.
            sleep(ms(20)).await;
            queued.set(count);
        }
        // Their places outlast the life of a ticket.
        sleep(SECOND).await;
        drop(guard);
    };
    tokio::join!(join_all(clients.iter().enumerate().map(waiter)), release);
    assert_eq!(served.take(), Vec::from_iter(0..all));
}

#[tokio::test]
async fn tasks_of_one_client_are_served_in_order_of_arrival() {
    let (_nodes, redlock) = deployment(3).await;
    let served = RefCell::new(Vec::new());
    let task = async |number| {
        let _guard = ok(redlock.lock("r", HOUR)).await;
        served.borrow_mut().push(number);
    };
    // Each is woken by push too; polls would take several times as long.
    within(25 * PUSHED + SLACK, join_all((0..25).map(task))).await;
    assert_eq!(served.take(), Vec::from_iter(0..25));
}

#[tokio::test]
async fn a_client_that_locks_again_in_a_tight_loop_starves_nobody() {
    let (nodes, greedy) = deployment(3).await;
    let other = client(&nodes).await;
    for tasks in [1, 20] {
        let (grants, done) = (Cell::new(0), Cell::new(false));
        let hog = async |_| {
            while !done.get() {
                let guard = ok(greedy.lock("r", HOUR)).await;
                grants.set(grants.get() + 1);
                sleep(ms(2)).await;
                drop(guard);
            }
        };
        let modest = async {
            for _ in 0..10 {
                let before = grants.get();
                eventually("the loop runs", async || grants.get() > before).await;
                let before = grants.get();
                let _guard = ok(other.lock("r", HOUR)).await;
                let passed = grants.get() - before;
                assert!(passed <= tasks + 10, "{passed} grants went first");
            }
            done.set(true);
        };
        tokio::join!(join_all((0..tasks).map(hog)), modest);
    }
}

#[tokio::test]
async fn ten_thousand_waiting_tasks_cost_the_nodes_what_one_does_and_never_wake() {
    let (nodes, holder) = deployment(3).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    let redlock = client(&nodes).await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    let (start, polls) = (Instant::now(), Cell::new(0));
    let waiter = |_| {
        let (mut request, polls) = (redlock.lock("r", HOUR).into_future(), &polls);
        tokio::task::unconstrained(std::future::poll_fn(move |cx| {
            polls.set(polls.get() + 1);
            request.as_mut().poll(cx)
        }))
    };
    let mut waiters = futures::stream::FuturesUnordered::from_iter((0..10_000).map(waiter));
    let granted = futures::StreamExt::next(&mut waiters);
    assert!(tokio::time::timeout(ms(1500), granted).await.is_err());
    until_queued(&nodes, "r", 1).await;
    // One waiter asks every 150 to 300 ms.
    let most = 10 + start.elapsed().as_millis() as usize / 100;
    assert!(scripts(&nodes[0]) <= most, "{} scripts", scripts(&nodes[0]));
    assert!(calls(&nodes[0], "set") <= most);
    assert!((10_000..10_000 + 10 * most).contains(&polls.get()), "{polls:?} polls");
}

#[tokio::test]
async fn a_waiter_that_gives_up_or_is_cancelled_leaves_the_queue_at_once() {
    let (nodes, holder) = deployment(3).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    let redlock = client(&nodes).await;
    let assert_left = async || {
        redlock.shutdown().await;
        assert!(ok(holder.status("r")).await.waiters.is_empty());
    };
    refused(redlock.lock("r", HOUR).wait_at_most(ms(50))).await;
    assert_left().await;
    tokio::select! {
        result = redlock.lock("r", HOUR).into_future() => panic!("{result:?}"),
        () = until_queued(&nodes, "r", 1) => {}
    }
    assert_left().await;
}

#[tokio::test]
async fn a_waiter_that_is_cancelled_as_its_turn_comes_passes_it_on() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let redlock = client(&nodes).await;
    let mut first = redlock.lock("r", HOUR).into_future();
    tokio::select! {
        result = &mut first => panic!("{result:?}"),
        () = until_queued(&nodes, "r", 1) => {}
    }
    let behind = [spawn(redlock.lock("r", HOUR)), spawn(holder.lock("r", HOUR))];
    until_queued(&nodes, "r", 2).await;
    ok(guard.release()).await;
    drop(first);
    let served = behind.map(async |waiter| drop(waiter.await.unwrap()));
    within(SLACK, join_all(served)).await;
    until_clean(&nodes).await;
}

#[tokio::test]
async fn waiters_that_are_killed_delay_the_others_by_about_a_second_in_all() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let doomed = join_all((0..4).map(|_| linked(&nodes))).await;
    let _tasks = Vec::from_iter(doomed.iter().map(|(redlock, _)| spawn(redlock.lock("r", HOUR))));
    until_queued(&nodes, "r", 4).await;
    let survivor = spawn(holder.lock("r", HOUR));
    until_queued(&nodes, "r", 5).await;
    doomed.iter().for_each(|(_, links)| links.sever());
    ok(guard.release()).await;
    drop(within(SECOND + SLACK, survivor).await.unwrap());
    until_clean(&nodes).await;
}

#[tokio::test]
async fn a_waiter_that_gets_no_message_still_gets_the_lock() {
    let (nodes, holder) = deployment(3).await;
    let _guard = ok(holder.lock("r", HOUR).fixed()).await;
    let waiter = spawn(client(&nodes).await.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    until_everywhere(&nodes, "r").await;
    // A plain DEL publishes nothing.
    on_all(&nodes, &["DEL", "r"]);
    let _next = within(ms(500) + SLACK, waiter).await.unwrap();
}

#[tokio::test]
async fn exclusion_does_not_depend_on_the_queue_or_on_messages() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let waiter = spawn(client(&nodes).await.lock("r", HOUR));
    for _ in 0..3 {
        until_queued(&nodes, "r", 1).await;
        let tickets: Vec<String> = nodes[0].run(&["ZRANGE", "__redlock:queue:r", "0", "0"]);
        let id = &tickets[0].split_once('?').unwrap().1[..32];
        on_all(&nodes, &["DEL", "__redlock:queue:r"]);
        for node in nodes.iter() {
            let channel = format!("__redlock:wake:{}", &id[..16]);
            assert_eq!(node.run::<usize>(&["PUBLISH", &channel, id]), 1);
        }
    }
    until_queued(&nodes, "r", 1).await;
    assert!(!waiter.is_finished());
    ok(guard.release()).await;
    let _next = waiter.await.unwrap();
}

#[tokio::test]
async fn waiters_carry_on_through_restarts_and_a_frozen_minority() {
    let (nodes, holder) = deployment(5).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let other = connect(patient(), nodes.urls()).await;
    let waiter = spawn(other.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    restart_in_turn(&nodes, &holder).await;
    until_voting(&other, 5).await;
    nodes[..2].iter().for_each(|node| node.freeze());
    assert!(!waiter.is_finished());
    ok(guard.release()).await;
    let _next = within(PATIENCE, waiter).await.unwrap();
}

#[tokio::test]
async fn a_waiter_gets_a_whole_lease_however_long_it_waited() {
    let (nodes, redlock) = deployment(3).await;
    let _holder = ok(redlock.lock("r", SECOND).fixed()).await;
    let guard = ok(redlock.lock("r", HOUR).fixed()).await;
    assert!(guard.validity() > HOUR - HOUR / 100 - SECOND / 2);
    until_everywhere(&nodes, "r").await;
    assert!(nodes.iter().filter(|node| time_left(node, "r") > HOUR / 2).count() >= 2);
}

#[tokio::test]
async fn a_waiter_asks_at_the_first_wake_up() {
    let (nodes, holder) = deployment(5).await;
    let (waiter, links) = distant(&nodes).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    let waiting = spawn(waiter.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    links[1..].iter().for_each(|link| link.cut(Direction::Replies));
    let old = value(&nodes[0], "r");
    ok(guard.release()).await;
    let is_new = |token: Option<String>| token != old && token.is_some_and(|t| t.contains(":x:"));
    eventually("it has asked", async || is_new(value(&nodes[0], "r"))).await;
    assert!(!waiting.is_finished(), "one vote is no grant");
    links.heal();
    ok(within(PATIENCE, waiting).await.unwrap().release()).await;
}
