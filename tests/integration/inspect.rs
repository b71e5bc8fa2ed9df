//! What operators use: `status`, `list`, `break_lock` and read-only clients.

use std::time::{Duration, Instant};

use futures::StreamExt;
use redlock::{Error, Holder, KeyState, Loss, Mode, Redlock, Status};
use redlock_harness::{Nodes, PATIENCE, eventually};

use crate::support::*;

async fn labelled(nodes: &Nodes, label: &str) -> Redlock {
    connect(Redlock::builder().label(label), nodes.urls()).await
}

fn observer(nodes: &Nodes) -> Redlock {
    Redlock::builder().read_only().build(nodes.urls()).unwrap()
}

fn labels<'a>(holders: impl IntoIterator<Item = &'a Holder>) -> Vec<&'a str> {
    holders.into_iter().map(|holder| holder.label.as_deref().unwrap()).collect()
}

#[tokio::test]
async fn status_shows_the_holder_the_waiters_in_order_and_each_node() {
    let (nodes, redlock) = deployment(3).await;
    let _guard = labelled(&nodes, "holder").await.lock("a", HOUR).await.unwrap();
    for (before, label) in ["first", "second"].into_iter().enumerate() {
        tokio::spawn(labelled(&nodes, label).await.lock("a", HOUR).into_future());
        let queued = async || redlock.status("a").await.unwrap().waiters.len() > before;
        eventually("the waiter is queued", queued).await;
    }
    nodes[2].kill();

    let status = redlock.status("a").await.unwrap();
    let [lease] = &status.leases[..] else { panic!("{status:?}") };
    assert_eq!(labels([&lease.holder]), ["holder"]);
    assert_eq!(
        (lease.holder.pid, lease.mode, lease.nodes),
        (std::process::id(), Mode::Exclusive, 2)
    );
    assert!((HOUR / 2..HOUR).contains(&lease.time_left));
    assert_eq!(labels(&status.waiters), ["first", "second"]);
    assert!(matches!(status.nodes[0].state, KeyState::Locked { .. }));
    assert!(matches!(status.nodes[2].state, KeyState::Unknown(_)));

    nodes[1].kill();
    assert_error!(redlock.status("a").await, Error::NoQuorum { .. });
    assert_error!(redlock.list().await, Error::NoQuorum { .. });
}

#[tokio::test]
async fn list_has_every_kind_of_lease_under_the_prefix_and_nothing_else() {
    let (nodes, unprefixed) = deployment(3).await;
    let redlock = connect(Redlock::builder().prefix("[app]*"), nodes.urls()).await;
    for node in nodes.iter() {
        node.run::<()>(&["SET", "[app]*data", "1"]);
        node.run::<()>(&["SET", "[app]*foreign", "1", "EX", "3600"]);
    }
    let _other = unprefixed.lock("[app]*nested", HOUR).await.unwrap();
    let names: Vec<_> = (0..1000).map(|number| format!("x{number:04}")).collect();
    let _many = redlock.lock_all(&names, HOUR).await.unwrap();
    let _readers = [redlock.read("a", HOUR).await.unwrap(), redlock.read("a", HOUR).await.unwrap()];
    let _permit = redlock.semaphore("b", 3).acquire(HOUR).await.unwrap();

    let all = redlock.list().await.unwrap();
    let listed: Vec<_> = all.iter().map(|status| status.resource.clone()).collect();
    assert_eq!(listed, [vec!["a".into(), "b".into()], names].concat());
    let modes = |index: usize| all[index].leases.iter().map(|lease| lease.mode).collect::<Vec<_>>();
    assert_eq!(modes(0), [Mode::Read; 2]);
    assert_eq!(modes(1), [Mode::Permit(3)]);
}

#[tokio::test]
async fn a_read_only_client_changes_nothing_even_on_a_node_that_needs_repair() {
    let nodes = Nodes::start(3);
    let holder = redlock::blocking::Redlock::new(nodes.urls()).unwrap();
    eventually("all nodes vote", async || holder.health().voting() == 3).await;
    let guard = holder.lock("a", HOUR).hold_at_least(HOUR).wait().unwrap();
    until_everywhere(&nodes, "a").await;
    drop((guard, holder));
    // It is still a lease if the node that forgets was one of a bare majority.
    on_all(&nodes[2..], &["DEL", "a"]);
    nodes[0].restart();
    let changes = || {
        let info = nodes.iter().map(|node| node.run::<redis::InfoDict>(&["INFO", "persistence"]));
        info.map(|info| info.get::<u64>("rdb_changes_since_last_save").unwrap()).collect::<Vec<_>>()
    };
    let before = changes();

    let observer = observer(&nodes);
    until_voting(&observer, 2).await;
    assert_eq!(observer.status("a").await.unwrap().leases.len(), 1);
    assert_eq!(observer.list().await.unwrap().len(), 1);
    assert_error!(observer.try_lock("b", HOUR).await, Error::Invalid(_));
    assert_error!(observer.break_lock("a").await, Error::Invalid(_));
    assert_error!(observer.reset().await, Error::Invalid(_));
    assert_eq!(changes(), before);
}

#[tokio::test]
async fn a_broken_lease_cannot_be_renewed_and_keeps_others_out_until_it_is_let_go() {
    let (nodes, operator) = deployment(3).await;
    let guard = labelled(&nodes, "stuck").await.lock("a", HOUR).await.unwrap();

    let broken = operator.break_lock("a").await.unwrap();
    assert_eq!(labels(broken.leases.iter().map(|lease| &lease.holder)), ["stuck"]);
    assert!(broken.free_in >= guard.validity());
    assert_error!(operator.try_lock("a", HOUR).await, Error::Held { .. });
    assert_error!(guard.extend(HOUR).await, Error::Lost { reason: Loss::Broken, .. });
    assert_error!(operator.try_lock("a", HOUR).await, Error::Held { .. });

    drop(guard);
    operator.lock("a", HOUR).await.unwrap().extend(HOUR).await.unwrap();
}

#[tokio::test]
async fn a_broken_lease_frees_its_resource_though_the_holder_never_lets_go() {
    let (nodes, operator) = deployment(3).await;
    let guard = client(&nodes).await.lock("a", Duration::from_secs(2)).await.unwrap();
    operator.break_lock("a").await.unwrap();
    let _next = operator.lock("a", HOUR).await.unwrap();
    assert_error!(guard.release().await, Error::Lost { reason: Loss::Broken, .. });
}

#[tokio::test]
async fn a_lease_stays_broken_after_every_node_has_restarted() {
    let (nodes, operator) = deployment(3).await;
    let guard = client(&nodes).await.lock("a", HOUR).await.unwrap();
    operator.break_lock("a").await.unwrap();
    for node in nodes.iter() {
        node.restart();
        until_voting(&operator, 3).await;
    }
    assert_error!(guard.extend(HOUR).await, Error::Lost { reason: Loss::Broken, .. });
}

#[tokio::test]
async fn breaking_now_frees_the_resource_of_all_its_readers() {
    let (nodes, operator) = deployment(3).await;
    let redlock = client(&nodes).await;
    let readers = [redlock.read("a", HOUR).await.unwrap(), redlock.read("a", HOUR).await.unwrap()];
    let broken = operator.break_lock_now("a").await.unwrap();
    assert_eq!((broken.leases.len(), broken.free_in), (2, Duration::ZERO));
    let _writer = operator.try_lock("a", HOUR).await.unwrap();
    for reader in readers {
        assert_error!(reader.extend(HOUR).await, Error::Lost { .. });
    }
}

#[tokio::test]
async fn breaking_a_permit_now_frees_its_slot() {
    let (nodes, operator) = deployment(3).await;
    let _stuck = client(&nodes).await.semaphore("a", 1).acquire(HOUR).await.unwrap();
    operator.break_lock_now("a").await.unwrap();
    operator.semaphore("a", 1).try_acquire(HOUR).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn breaking_never_touches_a_key_that_is_not_our_lock() {
    let (nodes, operator) = deployment(3).await;
    for node in nodes.iter() {
        node.run::<()>(&["SET", "data", "1"]);
        node.run::<()>(&["SET", "foreign", "1", "EX", "3600"]);
        node.run::<()>(&["HSET", "hash", "field", "1"]);
        node.run::<()>(&["EXPIRE", "hash", "3600"]);
    }
    for key in ["data", "foreign", "hash"] {
        assert_error!(operator.break_lock(key).await, Error::NotALock { .. });
        assert_error!(operator.break_lock_now(key).await, Error::NotALock { .. });
        assert_eq!(copies(&nodes, key), 3);
    }
    assert!(operator.break_lock_now("free").await.unwrap().leases.is_empty());
}

#[tokio::test]
async fn a_lease_shows_its_own_label_its_age_and_whether_it_is_detached_or_broken() {
    let (nodes, operator) = deployment(3).await;
    let redlock = labelled(&nodes, "client").await;
    let look = async || {
        let [lease] = <[_; 1]>::try_from(ok(operator.status("a")).await.leases).unwrap();
        let listed = ok(operator.list_matching("a", |_| {})).await.remove(0).leases.remove(0);
        assert_eq!((listed.detached, listed.broken), (lease.detached, lease.broken));
        lease
    };
    let began = Instant::now();
    let guard = ok(redlock.lock("a", HOUR).label("request 7")).await;
    tokio::time::sleep(ms(300)).await;
    let lease = look().await;
    assert_eq!((labels([&lease.holder]), lease.detached), (vec!["request 7"], false));

    let handle = ok(guard.detach(HOUR)).await;
    let lease = look().await;
    assert_eq!((labels([&lease.holder]), lease.detached), (vec!["request 7"], true));
    let _guard = ok(redlock.resume(&handle, HOUR)).await;
    let lease = look().await;
    assert_eq!((labels([&lease.holder]), lease.detached), (vec!["client"], false));
    // The nodes' clocks are known to within a round trip.
    assert!((ms(200)..began.elapsed() + ms(100)).contains(&lease.held_for.unwrap()), "{lease:?}");
    assert!(!lease.broken);
    ok(operator.break_lock("a")).await;
    assert!(look().await.broken);
    assert_error!(redlock.lock("b", HOUR).label("x".repeat(129)).await, Error::Invalid(_));
}

#[tokio::test]
async fn a_lease_that_passes_between_tasks_has_the_label_of_the_one_that_holds_it() {
    let (nodes, redlock) = deployment(1).await;
    let task = async |number: usize| {
        let label = format!("task {number}");
        let _guard = ok(redlock.lock("a", HOUR).label(&label)).await;
        assert!(value(&nodes[0], "a").unwrap().ends_with(&label));
    };
    futures::future::join_all((0..20).map(task)).await;
}

#[tokio::test]
async fn list_takes_a_pattern_reports_progress_and_settles_what_nodes_disagree_on() {
    let (nodes, _) = deployment(3).await;
    let redlock = connect(fresh().prefix("[app]"), nodes.urls()).await;
    let names: Vec<_> = (0..2000).map(|number| format!("job:{number:04}")).collect();
    let _guards = (ok(redlock.lock_all(&names, HOUR)).await, ok(redlock.lock("other", HOUR)).await);
    until_everywhere(&nodes, "[app]job:1999").await;
    on_all(&nodes[..1], &["DEL", "[app]job:0001"]);
    on_all(&nodes[..2], &["DEL", "[app]job:0002"]);

    let mut steps = Vec::new();
    let all = ok(redlock.list_matching("job:000[0-3]", |at| steps.push(at.fraction))).await;
    let listed = all.iter().map(|status| (&*status.resource, status.leases[0].nodes));
    assert_eq!(Vec::from_iter(listed), [("job:0000", 3), ("job:0001", 2), ("job:0003", 3)]);
    assert!(steps.is_sorted() && steps[0] > 0.05 && steps[0] < 0.5, "{steps:?}");
    assert_eq!(steps.last(), Some(&1.0));
}

#[tokio::test]
async fn a_watch_gives_each_change_of_holder_and_nothing_else() {
    let (nodes, redlock) = deployment(3).await;
    let mut watch = observer(&nodes).watch("leader");
    assert_eq!(ok(watch.changed()).await, []);
    let first = ok(redlock.lock("leader", SECOND).label("a:80")).await;
    assert_eq!(labels(&ok(watch.changed()).await), ["a:80"]);

    let second = spawn(redlock.lock("leader", HOUR).label("b:80"));
    nodes[0].kill();
    assert!(tokio::time::timeout(ms(600), watch.changed()).await.is_err());
    drop(first);
    let _second = second.await.unwrap();
    let mut holders = within(PATIENCE, watch.next()).await.unwrap().unwrap();
    if holders.is_empty() {
        holders = ok(watch.changed()).await;
    }
    assert_eq!(labels(&holders), ["b:80"]);
    assert_error!(redlock.watch("").changed().await, Error::Invalid(_));
}

#[test]
fn a_watch_reports_an_outage_and_goes_on_after_it() {
    let nodes = Nodes::start(1);
    let builder = fresh().outage_timeout(ms(100)).label("leader");
    let redlock = redlock::blocking::Redlock::with_builder(builder, nodes.urls()).unwrap();
    let _guard = redlock.lock("a", HOUR).wait().unwrap();
    let mut watch = redlock.watch("a");
    assert_eq!(labels(&watch.next().unwrap().unwrap()), ["leader"]);
    nodes[0].freeze();
    assert_error!(watch.next().unwrap(), Error::NoQuorum { .. });
    nodes[0].thaw();
    assert_eq!(labels(&watch.take(50).find_map(Result::ok).unwrap()), ["leader"]);
}

#[tokio::test]
async fn status_and_list_count_the_tasks_that_wait() {
    let (nodes, redlock) = deployment(3).await;
    let (_guard, other) = (ok(redlock.lock("a", HOUR)).await, client(&nodes).await);
    let wait = |client: &Redlock| tokio::spawn(client.lock("a", HOUR).label("waits").into_future());
    let tasks = [&redlock, &other, &other, &other].map(wait);
    let counts = |status: &Status| (status.waiters.len(), status.waiting_tasks);
    eventually("four wait", async || counts(&ok(redlock.status("a")).await) == (2, 4)).await;
    tasks[3].abort();
    eventually("three wait", async || counts(&ok(redlock.list()).await[0]) == (2, 3)).await;
    assert_eq!(labels(&ok(redlock.status("a")).await.waiters), ["waits"; 2]);
}
