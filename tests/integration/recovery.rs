//! A majority of the nodes, or all of them, lose their data at once.

use std::time::Instant;

use futures::future::join_all;
use redlock::{Awaited, Error, Guard, Loss, Problem, Redlock};
use redlock_harness::{Nodes, Server, eventually};

use crate::support::*;

/// How long the nodes stay out.
const PAUSE: std::time::Duration = ms(2_000);

/// Flushes `nodes` so that no client can repair one from another in between.
fn flush_together(nodes: &[Server]) {
    for node in nodes {
        let mut connection = node.connect().unwrap();
        let mut commands = redis::pipe();
        commands.atomic().cmd("FLUSHALL").cmd("CLIENT").arg(&["PAUSE", "100"]);
        commands.exec(&mut connection).unwrap();
    }
}

/// Waits until every node has a witness other than the holder, and that witness has read it.
async fn until_witnessed(nodes: &[Server], clients: usize) {
    let seated = |node: &Server| node.keys("__redlock:witness:*").len() >= clients;
    eventually("the clients are witnesses", async || nodes.iter().all(seated)).await;
    on_all(nodes, &["CONFIG", "RESETSTAT"]);
    let read = |node| calls(node, "zrange") >= 2 * clients;
    eventually("they have read the register", async || nodes.iter().any(read)).await;
}

/// The clients that a failed request says it is waiting for.
async fn awaited_by(redlock: &Redlock) -> Vec<Awaited> {
    let result = redlock.try_lock("free", HOUR).await;
    match &problems(&result)[0] {
        Problem::Awaiting(clients) => clients.clone(),
        other => panic!("expected Awaiting, got {other:?}"),
    }
}

fn impatient() -> redlock::Builder {
    Redlock::builder().outage_timeout(ms(0))
}

#[tokio::test]
async fn running_holders_keep_every_kind_of_lock_and_hear_nothing() {
    let case = async |count, wipe: fn(&[Server])| {
        let (nodes, holder) = deployment(count).await;
        let rival = client(&nodes).await;
        let guards = [
            ok(holder.lock("renewed", 3 * SECOND)).await,
            ok(holder.lock("fixed", HOUR).fixed()).await,
            ok(holder.lock_all(["one", "two"], HOUR)).await,
            ok(holder.read("read", HOUR)).await,
            ok(holder.owner().lock("owned", HOUR)).await,
        ];
        let permit = ok(holder.semaphore("pool", 1).acquire(HOUR)).await;
        let token = ok(guards[0].fencing_token()).await;
        let waiter = spawn(rival.lock("renewed", HOUR));
        until_queued(&nodes, "renewed", 1).await;

        wipe(&nodes);
        let next = within(PAUSE + SECOND + 2 * SLACK, ok(rival.try_lock("free", HOUR))).await;
        assert!(ok(next.fencing_token()).await > token);
        for name in ["fixed", "one", "two", "read", "owned"] {
            refused(rival.try_lock(name, HOUR)).await;
        }
        refused(rival.semaphore("pool", 1).try_acquire(HOUR)).await;
        assert!(!waiter.is_finished(), "two holders");
        ok(permit.release()).await;
        for guard in guards {
            ok(guard.release()).await;
        }
        ok(waiter.await.unwrap().release()).await;
    };
    tokio::join!(case(1, restart_together), case(3, restart_together), case(3, flush_together));
}

#[tokio::test]
async fn a_lease_shorter_than_the_pause_is_renewed_through_it_and_through_a_second_loss() {
    let (nodes, holder) = deployment(3).await;
    let guard = ok(holder.lock("r", ms(1_500))).await;
    for _ in 0..2 {
        flush_together(&nodes);
        until_everywhere(&nodes, "__redlock:reports").await;
    }
    until_voting(&holder, 3).await;
    refused(client(&nodes).await.try_lock("r", HOUR)).await;
    ok(guard.release()).await;
}

/// Restarts all `nodes` together, with the enrolments that they had.
fn restart_from_disk(nodes: &[Server]) {
    let snapshots: Vec<_> = nodes.iter().map(Server::snapshot).collect();
    nodes.iter().for_each(Server::kill);
    nodes.iter().zip(&snapshots).for_each(|(node, snapshot)| node.restart_from(snapshot));
}

async fn until_reported(nodes: &[Server]) {
    let has_report = |node: &Server| node.run::<bool>(&["EXISTS", "__redlock:reports"]);
    eventually("every node has a report", async || nodes.iter().all(has_report)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_report_on_a_node_that_missed_a_renewal_does_not_end_the_wait_for_its_holder() {
    for reachable in [&[0, 2][..], &[0, 1, 2]] {
        let nodes = Nodes::start(3);
        let links = Links::to(&nodes);
        ok(client(&nodes).await.ready()).await;
        // The delay keeps the holder from ending the recovery by itself.
        let holder = connect(Redlock::builder().restart_delay(HOUR), links.urls()).await;
        let guard = ok(holder.lock("r", HOUR / 2).fixed()).await;
        restart_together(&nodes);
        until_reported(&nodes).await;
        links.reach_only(&[0, 1]);
        ok(guard.extend(HOUR)).await;
        links.sever();
        restart_together(&nodes[..1]);
        let rival_links = Links::to(&nodes);
        rival_links.reach_only(reachable);
        let rival = impatient().build(rival_links.urls()).unwrap();
        assert_eq!(awaited_by(&rival).await.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_expired_on_one_node_during_a_long_recovery_is_put_back_there() {
    let nodes = Nodes::start(3);
    let ((holder, links), (silent, silent_links)) = (linked(&nodes).await, linked(&nodes).await);
    let _awaited = ok(silent.lock("other", HOUR)).await;
    until_everywhere(&nodes, "other").await;
    silent_links.sever();
    let guard = ok(holder.lock("r", 3 * SECOND)).await;
    restart_from_disk(&nodes);
    until_reported(&nodes).await;
    links.reach_only(&[1, 2]);
    eventually("the token expires", async || value(&nodes[0], "r").is_none()).await;
    links.restore();
    until_everywhere(&nodes, "r").await;
    assert!(guard.loss().is_none() && holder.health().await.voting() == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_on_half_of_the_nodes_do_not_end_the_wait_for_their_holder() {
    let nodes = founded(4).await;
    let links = Links::to(&nodes);
    let holder = connect(Redlock::builder().restart_delay(HOUR), links.urls()).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    nodes[3].kill();
    restart_together(&nodes[..3]);
    until_reported(&nodes[..3]).await;
    links.sever();
    on_all(&nodes[2..3], &["DEL", "r", "__redlock:reports"]);
    assert_eq!(awaited_by(&impatient().build(nodes.urls()).unwrap()).await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_starts_after_the_pause_hears_a_distant_node_before_it_ends_the_recovery() {
    let nodes = Nodes::start(3);
    let (holder, links) = linked(&nodes).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    links.sever();
    // The last node keeps the holder's enrolment, and nothing else of it.
    on_all(&nodes, &["DEL", "r"]);
    restart_together(&nodes[..2]);
    let rival_links = Links::to(&nodes);
    rival_links.reach_only(&[0, 1]);
    let first = impatient().restart_delay(HOUR).build(rival_links.urls()).unwrap();
    assert_error!(first.try_lock("r", HOUR).await, Error::NoQuorum { .. });
    until_everywhere(&nodes, MARK).await;
    drop(first);
    tokio::time::sleep(PAUSE).await;
    rival_links.restore();
    rival_links[2].delay(ms(200));
    assert_eq!(awaited_by(&impatient().build(rival_links.urls()).unwrap()).await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_with_a_long_node_timeout_follows_a_server_that_vanishes_silently() {
    let case = async |reconnects: bool| {
        let (old, new) = (Nodes::start(1), Nodes::start(1));
        let link = old[0].proxy();
        let holder = connect(patient(), vec![link.url()]).await;
        let guard = ok(holder.lock("r", HOUR)).await;
        old[0].freeze();
        if reconnects {
            link.reset();
            // Its next greeting goes to the frozen server.
            tokio::time::sleep(ms(400)).await;
        }
        link.redirect(new[0].port());
        refused(Redlock::new(new.urls()).unwrap().try_lock("r", HOUR)).await;
        ok(guard.release()).await;
    };
    tokio::join!(case(false), case(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_in_which_nobody_reached_the_nodes_does_not_count() {
    let nodes = Nodes::start(1);
    let (holder, links) = linked(&nodes).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    links.sever();
    nodes[0].restart();
    let marker_links = Links::to(&nodes);
    let marker = Redlock::builder().build(marker_links.urls()).unwrap();
    tokio::select! {
        _ = marker.ready() => panic!("there was no pause"),
        () = until_everywhere(&nodes, MARK) => marker_links.sever(),
    }
    tokio::time::sleep(PAUSE).await;
    let rival = Redlock::new(nodes.urls()).unwrap();
    let return_late = async {
        tokio::time::sleep(ms(100)).await;
        links.restore();
    };
    tokio::join!(refused(rival.try_lock("r", HOUR)), return_late);
    ok(guard.release()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_refuses_writes_does_not_hold_up_a_recovery() {
    let case = async |is_marked_first: bool| {
        let (nodes, redlock) = deployment(3).await;
        let guard = ok(redlock.lock("r", HOUR)).await;
        ok(guard.fencing_token()).await;
        nodes.iter().for_each(Server::kill);
        nodes[2].restart();
        if !is_marked_first {
            on_all(&nodes[2..], &["CONFIG", "SET", "min-replicas-to-write", "1"]);
        }
        nodes[..2].iter().for_each(Server::restart);
        if is_marked_first {
            until_everywhere(&nodes, MARK).await;
            on_all(&nodes[2..], &["CONFIG", "SET", "min-replicas-to-write", "1"]);
        }
        let _free = ok(redlock.lock("free", HOUR)).await;
        ok(guard.release()).await;
    };
    tokio::join!(case(false), case(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_node_that_alone_knows_of_a_holder_is_heard_and_holds_up_nothing_else() {
    let nodes = Nodes::start(3);
    let (holder, links) = linked(&nodes).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    links.sever();
    on_all(&nodes[2..], &["CONFIG", "SET", "maxmemory", "1"]);
    restart_together(&nodes[..2]);
    let rival = impatient().build(nodes.urls()).unwrap();
    assert_eq!(awaited_by(&rival).await.len(), 1);
    links.restore();
    let _free = ok(rival.lock("free", HOUR)).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_holder_replaces_what_an_old_snapshot_has_on_its_key() {
    let (nodes, holder) = deployment(1).await;
    let earlier = ok(holder.lock("r", HOUR)).await;
    let snapshot = nodes[0].snapshot();
    ok(earlier.release()).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    nodes[0].restart_from(&snapshot);
    ok(guard.fencing_token()).await;
    ok(guard.release()).await;
    let _next = ok(holder.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn a_lease_that_ends_during_the_pause_is_released_without_an_error_and_leaves_no_key() {
    let (nodes, holder) = deployment(3).await;
    let names = || (0..50).map(|number| format!("r{number}"));
    let guards: Vec<Guard> = join_all(names().map(|name| ok(holder.lock(name, HOUR)))).await;
    flush_together(&nodes);
    join_all(guards.into_iter().map(|guard| ok(guard.release()))).await;
    let _all = ok(holder.lock_all(names(), HOUR).wait_at_most(SLACK)).await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_is_waited_for_while_a_node_knows_of_it() {
    let nodes = Nodes::start(3);
    let (holder, links) = linked(&nodes).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    until_everywhere(&nodes, "r").await;
    links.sever();
    restart_together(&nodes[..2]);
    let rival = impatient().build(nodes.urls()).unwrap();
    assert_eq!(awaited_by(&rival).await[0].holder.pid, std::process::id());
    links.restore();
    ok(rival.lock("free", HOUR)).await.release().await.unwrap();
    refused(rival.try_lock("r", HOUR)).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_is_waited_for_while_a_client_knows_of_it_until_it_is_forgotten() {
    let nodes = Nodes::start(3);
    let (holder, links) = linked(&nodes).await;
    let witness = connect(impatient(), nodes.urls()).await;
    let guard = ok(holder.lock("r", HOUR)).await;
    until_witnessed(&nodes, 2).await;
    links.sever();
    restart_together(&nodes);
    let awaited = awaited_by(&witness).await;
    let message = witness.try_lock("r", HOUR).await.unwrap_err().to_string();
    assert_mentions(&message, &["forget", &awaited[0].client.to_string()]);
    assert_eq!(witness.health().await.awaited[0].client, awaited[0].client);
    // The nodes show no lock, but the resource is not free.
    assert_error!(witness.status("r").await, Error::NoQuorum { .. });
    assert_error!(witness.list().await, Error::NoQuorum { .. });

    let operator = Redlock::new(nodes.urls()).unwrap();
    assert_error!(operator.forget("1234".parse().unwrap()).await, Error::Invalid(_));
    ok(operator.forget(awaited[0].client)).await;
    let _next = ok(witness.lock("r", HOUR)).await;
    links.restore();
    within(SECOND + 2 * SLACK, guard.lost()).await;
    assert_error!(guard.release().await, Error::Lost { reason: Loss::Gone, .. });
}

#[tokio::test]
async fn a_holder_that_is_cut_off_is_waited_for_after_all_nodes_restart_from_disk() {
    let nodes = Nodes::start(1);
    let (holder, links) = linked(&nodes).await;
    let _guard = ok(holder.lock("r", HOUR)).await;
    links.sever();
    nodes[0].restart_from(&nodes[0].snapshot());
    assert_eq!(awaited_by(&impatient().build(nodes.urls()).unwrap()).await.len(), 1);
}

#[tokio::test]
async fn a_holder_that_nobody_knew_of_hears_of_its_loss_as_soon_as_it_is_back() {
    let nodes = Nodes::start(3);
    let (holder, links) = linked(&nodes).await;
    let fixed = ok(holder.lock("fixed", HOUR).fixed()).await;
    let renewed = ok(holder.read("renewed", HOUR)).await;
    links.sever();
    restart_together(&nodes);
    let _next = ok(client(&nodes).await.lock("fixed", HOUR)).await;
    links.restore();
    within(SECOND + SLACK, join_all([fixed.lost(), renewed.lost()])).await;
    assert_error!(fixed.release().await, Error::Lost { reason: Loss::Gone, .. });
}

#[tokio::test]
async fn a_client_on_another_host_becomes_a_witness_though_every_place_is_taken() {
    let nodes = founded(1).await;
    for place in 1..=8 {
        let (key, occupant) = (format!("__redlock:witness:{place}"), format!("{place:016x}@other"));
        on_all(&nodes, &["SET", &key, &occupant, "EX", "3600"]);
    }
    let _clients = clients(&nodes, 2).await;
    let others = || {
        let places = (1..=8).filter_map(|n| value(&nodes[0], &format!("__redlock:witness:{n}")));
        places.filter(|occupant| occupant.ends_with("@other")).count()
    };
    eventually("one of them has a place", async || others() == 7).await;
}

#[tokio::test]
async fn a_client_that_exited_cleanly_is_not_waited_for_even_by_its_witness() {
    let (nodes, witness) = deployment(3).await;
    let (job, links) = linked(&nodes).await;
    let guard = ok(job.lock("r", HOUR)).await;
    until_witnessed(&nodes, 2).await;
    drop(guard);
    job.shutdown().await;
    links.sever();
    witness.health().await;
    restart_together(&nodes);
    let _guard = ok(witness.try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn a_client_stops_being_waited_for_soon_after_it_lets_go_of_a_long_lease() {
    let (nodes, redlock) = deployment(1).await;
    ok(ok(redlock.lock("r", HOUR)).await.release()).await;
    let records = || nodes[0].run::<Vec<String>>(&["ZRANGE", "__redlock:register", "0", "-1"]);
    assert!(records()[0].contains('@'), "the first lock did not enrol");
    eventually("it has withdrawn", async || !records().concat().contains('@')).await;
}

#[tokio::test]
async fn the_first_lock_on_new_nodes_is_late_and_no_call_fails_for_that() {
    let nodes = Nodes::start(3);
    let (redlock, start) = (impatient().build(nodes.urls()).unwrap(), Instant::now());
    let briefly = |name| ok(redlock.read(name, HOUR).wait_at_most(ms(10)));
    let pool = redlock.semaphore("pool", 2);
    let _guards = tokio::join!(
        ok(redlock.try_lock("a", HOUR)),
        ok(redlock.lock("b", ms(500)).wait_at_most(ms(10))),
        join_all([briefly("c"), briefly("c"), briefly("c")]),
        ok(pool.try_acquire(HOUR)),
        ok(redlock.ready()),
    );
    assert!(start.elapsed() >= PAUSE);
}

#[tokio::test]
async fn the_first_lock_does_not_fail_on_distant_nodes() {
    let nodes = Nodes::start(1);
    let links = Links::to(&nodes);
    links.delay(ms(300));
    let _guard =
        ok(impatient().node_timeout(SECOND).build(links.urls()).unwrap().try_lock("r", HOUR)).await;
}

#[tokio::test]
async fn short_lived_clients_carry_on_one_pause() {
    let nodes = Nodes::start(1);
    eventually("one of them is granted the lock", async || {
        let redlock = Redlock::new(nodes.urls()).unwrap();
        let patience = tokio::time::timeout(PAUSE / 3, redlock.try_lock("r", HOUR).into_future());
        patience.await.is_ok_and(|result| result.is_ok())
    })
    .await;
}

#[tokio::test]
async fn assume_new_does_not_skip_the_pause_of_a_client_that_has_used_the_nodes() {
    let nodes = Nodes::start(1);
    let redlock = connect(Redlock::builder().assume_new(), nodes.urls()).await;
    let start = Instant::now();
    nodes[0].restart();
    let _guard = ok(redlock.lock("r", HOUR)).await;
    assert!(start.elapsed() >= PAUSE);
}

#[tokio::test]
async fn fencing_tokens_rise_past_the_clock_while_the_client_with_the_highest_runs() {
    let (nodes, redlock) = deployment(3).await;
    on_all(&nodes, &["SET", "__redlock:fence", "4000000000000000"]);
    let token = ok(ok(redlock.lock("a", HOUR)).await.fencing_token()).await;
    restart_together(&nodes);
    let other = Redlock::new(nodes.urls()).unwrap();
    assert!(ok(ok(other.lock("b", HOUR)).await.fencing_token()).await > token);
}

#[tokio::test]
async fn a_lease_and_the_highest_fencing_token_are_put_back_on_a_full_node() {
    let (nodes, new) = (Nodes::start(1), Nodes::start(1));
    let (holder, links) = linked(&nodes).await;
    on_all(&nodes, &["SET", "__redlock:fence", "4000000000000000"]);
    let guard = ok(holder.lock("r", HOUR)).await;
    let token = ok(guard.fencing_token()).await;
    on_all(&new, &["CONFIG", "SET", "maxmemory", "1"]);
    links[0].retarget(new[0].port());
    eventually("the node is in", async || is_in(&new[0])).await;
    assert_eq!(value(&new[0], "__redlock:fence"), Some(token.to_string()));
    ok(guard.release()).await;
}

#[tokio::test]
async fn a_key_that_outlives_its_client_is_copied_from_the_one_node_that_has_it_without_a_scan() {
    let (nodes, job) = deployment(3).await;
    let guard = ok(job.lock("nightly", 6 * SECOND).hold_at_least(HOUR)).await;
    // A node that lags through a short hold is never sent the key.
    until_everywhere(&nodes, "nightly").await;
    ok(guard.release()).await;
    job.shutdown().await;
    drop(job);
    until_no_clients(&nodes).await;
    restart_together(&nodes[..2]);
    // One client completes the scan, so the next does none.
    let first = Redlock::builder().restart_delay(HOUR).build(nodes.urls()).unwrap();
    until_everywhere(&nodes, "nightly").await;
    let scanned = |node| value(node, "__redlock:repair").is_some_and(|text| text.ends_with(":0}}"));
    eventually("the scan is over", async || nodes.iter().any(scanned)).await;
    drop(first);
    until_no_clients(&nodes).await;
    on_all(&nodes[..2], &["DEL", "nightly"]);
    refused(Redlock::new(nodes.urls()).unwrap().try_lock("nightly", HOUR)).await;
    assert_eq!(copies(&nodes, "nightly"), 3);
}

#[tokio::test]
async fn a_client_that_lists_one_node_cannot_found_on_it_after_a_restart() {
    let (nodes, redlock) = deployment(3).await;
    let guard = ok(redlock.lock("r", HOUR)).await;
    let subset = Redlock::new([nodes[0].url()]).unwrap();
    nodes[0].restart();
    let result = subset.lock("r", HOUR).await;
    assert!(problems(&result).contains(&Problem::OtherSize { ours: 1, theirs: 3 }), "{result:?}");
    until_voting(&redlock, 3).await;
    ok(guard.release()).await;
}

#[tokio::test]
async fn many_clients_that_wait_out_a_recovery_do_not_poll() {
    let nodes = Nodes::start(1);
    let all = clients(&nodes, 60).await;
    nodes[0].restart();
    let waits = tokio::spawn(join_all(
        all.iter().enumerate().map(|(n, redlock)| spawn(redlock.lock(format!("r{n}"), HOUR))),
    ));
    eventually("all are back", async || connections(&nodes[0]).len() == all.len()).await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    waits.await.unwrap();
    // Each enrols, asks after the lead once or twice, and locks.
    assert!(scripts(&nodes[0]) < 10 * all.len(), "{} scripts", scripts(&nodes[0]));
}
