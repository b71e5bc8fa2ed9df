//! Hand-over, fairness and the cost of waiting.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use futures::future::join_all;
use redlock::{Guard, Mode, Permit, Redlock};
use redlock_harness::{Direction, Nodes, PATIENCE, Server, eventually};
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
        // Their places outlast the sign of life that they came with.
        sleep(2 * SECOND).await;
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
async fn ten_thousand_waiting_tasks_cost_the_nodes_what_one_does_and_seldom_wake() {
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
    let most = 10 + start.elapsed().as_secs() as usize * 2;
    assert!(scripts(&nodes[0]) <= most, "{} scripts", scripts(&nodes[0]));
    assert!(calls(&nodes[0], "set") <= most);
    // Each looks whether it waits for itself after 1 s, 3 s, 7 s and so on.
    let each = 1 + (start.elapsed().as_secs() + 1).ilog2() as usize;
    assert!((10_000..10_000 * each + 20 * most).contains(&polls.get()), "{polls:?} polls");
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
    let _next = within(ms(1100) + SLACK, waiter).await.unwrap();
}

#[tokio::test]
async fn exclusion_does_not_depend_on_the_queue_or_on_messages() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let waiter = spawn(client(&nodes).await.lock("r", HOUR));
    for _ in 0..3 {
        until_queued(&nodes, "r", 1).await;
        let tickets: Vec<String> = nodes[0].run(&["ZRANGE", "__redlock:queue:r", "0", "0"]);
        let client = &tickets[0].rsplit_once('?').unwrap().1[..16];
        let message = [tickets[0].as_bytes(), b"\xffr"].concat();
        on_all(&nodes, &["DEL", "__redlock:queue:r"]);
        for node in nodes.iter() {
            let channel = format!("__redlock:wake:{client}");
            let publish = redis::Cmd::publish(channel, &message);
            assert_eq!(publish.query::<usize>(&mut node.connect().unwrap()).unwrap(), 1);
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

const MODES: [Mode; 3] = [Mode::Exclusive, Mode::Read, Mode::Permit(2)];

/// Takes `name` in any mode, and lets go at once.
async fn visit(redlock: Redlock, name: String, mode: Mode) {
    match mode {
        Mode::Read => ok(ok(redlock.read(name, HOUR)).await.release()).await,
        Mode::Permit(k) => ok(ok(redlock.semaphore(name, k).acquire(HOUR)).await.release()).await,
        _ => ok(ok(redlock.lock(name, HOUR)).await.release()).await,
    }
}

/// Holds `name` so that nobody gets it in `mode`.
async fn block(redlock: &Redlock, name: &str, mode: Mode) -> (Option<Guard>, Vec<Permit>) {
    let Mode::Permit(k) = mode else { return (Some(ok(redlock.lock(name, HOUR)).await), vec![]) };
    (None, join_all((0..k).map(|_| ok(redlock.semaphore(name, k).acquire(HOUR)))).await)
}

/// The commands since `CONFIG RESETSTAT`, in scripts too, less those with which a client keeps an eye on the node.
fn work(node: &Server) -> usize {
    let stats: redis::InfoDict = node.run(&["INFO", "stats"]);
    // The test's own connections each send `CLIENT SETINFO`, which only some servers count.
    let own = ["info", "time", "mget", "client", "client|setinfo"];
    let watching: usize = own.iter().map(|name| calls(node, name)).sum();
    stats.get::<usize>("total_commands_processed").unwrap().saturating_sub(watching)
}

#[tokio::test]
async fn a_wait_costs_a_node_at_most_two_commands_a_second() {
    let (nodes, holder) = deployment(1).await;
    let (redlock, mut held) = (client(&nodes).await, Vec::new());
    for (number, mode) in MODES.into_iter().cycle().take(30).enumerate() {
        let name = format!("r{number}");
        held.push(block(&holder, &name, mode).await);
        tokio::spawn(visit(redlock.clone(), name.clone(), mode));
        until_queued(&nodes, &name, 1).await;
    }
    let start = Instant::now();
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    eventually("each has looked twice", async || calls(&nodes[0], "pttl") >= 60).await;
    let each = work(&nodes[0]) as f64 / 30.0 / start.elapsed().as_secs_f64();
    assert!(each <= 2.0, "{each} commands a second");
}

#[tokio::test]
async fn a_grant_costs_no_more_in_a_long_queue() {
    let (nodes, holder) = deployment(1).await;
    let clients = clients(&nodes, 50).await;
    // A client's first lock brings its enrolment.
    join_all(clients.iter().map(|redlock| visit(redlock.clone(), "first".into(), Mode::Read)))
        .await;
    for mode in MODES {
        let cost = async |count: usize| {
            let held = block(&holder, "r", mode).await;
            on_all(&nodes, &["CONFIG", "RESETSTAT"]);
            let visits = clients[..count].iter().map(|one| visit(one.clone(), "r".into(), mode));
            tokio::join!(join_all(visits), async {
                until_queued(&nodes, "r", count).await;
                drop(held);
            });
            work(&nodes[0]) / count
        };
        let (short, long) = (cost(5).await, cost(50).await);
        assert!(long <= 2 * short, "{mode:?}: {short} commands a grant, and then {long}");
        assert!(long <= if mode == Mode::Exclusive { 28 } else { 90 }, "{mode:?}: {long}");
    }
}

#[tokio::test]
async fn any_number_of_silent_waiters_delay_the_others_by_two_seconds() {
    let (nodes, holder) = deployment(1).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let doomed = join_all((0..6).map(|_| linked(&nodes))).await;
    let _tasks = Vec::from_iter(doomed.iter().map(|(redlock, _)| spawn(redlock.lock("r", HOUR))));
    until_queued(&nodes, "r", 6).await;
    doomed.iter().for_each(|(_, links)| links.cut(Direction::Both));
    let survivor = spawn(holder.read("r", HOUR));
    until_queued(&nodes, "r", 7).await;
    ok(guard.release()).await;
    drop(within(2 * SECOND + SLACK, survivor).await.unwrap());
}

#[tokio::test]
async fn a_waiter_that_is_never_polled_delays_the_others_by_a_second() {
    let (nodes, holder) = deployment(1).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let mut idle = client(&nodes).await.lock("r", HOUR).into_future();
    tokio::select! {
        result = &mut idle => panic!("{result:?}"),
        () = until_queued(&nodes, "r", 1) => {}
    }
    ok(guard.release()).await;
    drop(within(SECOND + SLACK, ok(holder.lock("r", HOUR))).await);
    drop(ok(idle).await);
}

#[tokio::test]
async fn a_killed_writer_does_not_keep_readers_from_joining_a_reader() {
    let (nodes, redlock) = deployment(1).await;
    let _reader = ok(redlock.read("r", HOUR)).await;
    let (doomed, links) = linked(&nodes).await;
    let _writer = spawn(doomed.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    let second = spawn(redlock.read("r", HOUR));
    until_queued(&nodes, "r", 2).await;
    links.sever();
    drop(within(SECOND + SLACK, second).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn no_ticket_is_left_when_a_burst_ends() {
    let nodes = Nodes::start(3);
    let clients = clients(&nodes, 4).await;
    let request = |(number, redlock): (usize, &Redlock)| {
        let visit = visit(redlock.clone(), "r".into(), MODES[number % 2]);
        // One in three is cancelled, at any step.
        let limit = if number % 3 == 0 { ms(number as u64 / 4) } else { PATIENCE };
        tokio::spawn(tokio::time::timeout(limit, visit))
    };
    join_all(clients.iter().cycle().take(200).enumerate().map(request)).await;
    join_all(clients.iter().map(Redlock::shutdown)).await;
    assert!(ok(clients[0].status("r")).await.waiters.is_empty());
    assert_eq!(copies(&nodes, "__redlock:queue:r") + copies(&nodes, "r"), 0);
}

#[tokio::test]
async fn a_node_that_was_away_when_a_wait_ended_loses_the_ticket_on_its_return() {
    let (nodes, holder) = deployment(3).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    let (redlock, links) = linked(&nodes).await;
    let waiter = spawn(redlock.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    links.reach_only(&[0, 1]);
    until_voting(&redlock, 2).await;
    waiter.abort();
    until_queued(&nodes[..2], "r", 0).await;
    links.restore();
    within(5 * SECOND, until_queued(&nodes, "r", 0)).await;
}

#[tokio::test]
async fn a_node_that_gets_the_token_by_filling_in_loses_the_ticket_too() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let redlock = client(&nodes).await;
    let waiter = spawn(redlock.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    // On one node the key goes to an older ticket, which a fill then sends back to the queue.
    let client = "0".repeat(32);
    let older = format!("rlk1:0:x?1.1.1?{client}:1@host/");
    on_all(&nodes[..1], &["SET", "r", &older, "EX", "3600"]);
    ok(guard.release()).await;
    let guard = waiter.await.unwrap();
    eventually("it is filled in", async || {
        ok(guard.extend(HOUR)).await;
        value(&nodes[0], "r").is_some_and(|entry| entry != older)
    })
    .await;
    ok(guard.release()).await;
    redlock.shutdown().await;
    assert_eq!(copies(&nodes, "r") + copies(&nodes, "__redlock:queue:r"), 0);
}

#[tokio::test]
async fn tickets_that_a_snapshot_brings_back_delay_nobody() {
    let (nodes, holder) = deployment(1).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    let waiter = spawn(client(&nodes).await.lock("r", HOUR));
    until_queued(&nodes, "r", 1).await;
    let ticket = nodes[0].run::<Vec<String>>(&["ZRANGE", "__redlock:queue:r", "0", "0"]).remove(0);
    for serial in 100..120 {
        let old = ticket.replacen("?1.", &format!("?{serial}."), 1);
        on_all(&nodes, &["ZADD", "__redlock:queue:r", "1", &old]);
    }
    until_queued(&nodes, "r", 21).await;
    ok(guard.release()).await;
    drop(within(SECOND + SLACK, waiter).await.unwrap());
}

#[test]
fn a_hand_over_grants_no_key_that_holds_an_empty_string_to_a_request_in_its_batch() {
    let node = Server::start();
    node.run::<()>(&["MSET", "reserved", "ticket", "empty", ""]);
    let script = include_str!("../../src/lease/lua/acquire_reserved.lua");
    let call = |keys: &[&str], requests: &[&str]| -> Option<i64> {
        let count = keys.len().to_string();
        node.run(&[&["EVAL", script, &count], keys, &["own:", "tag"], requests].concat())
    };
    let (woken, other) = (["first", "1000", "0", "ticket"], ["second", "1000", "0", ""]);
    assert_eq!(call(&["reserved", "empty"], &[woken, other].concat()), None);
    assert_eq!(value(&node, "empty").as_deref(), Some(""));
    assert_eq!(call(&["reserved"], &woken), Some(1));
}
