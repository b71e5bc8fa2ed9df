//! A lease passes from task to task within a client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use redlock::{Acquire, Guard, Redlock, Result};

use crate::support::*;

/// Starts `requests` in order, so that the first is granted with the others in line behind it.
async fn line_up<const N: usize>(
    first: Acquire,
    others: [Acquire; N],
) -> (Guard, [BoxFuture<'static, Result<Guard>>; N]) {
    let (mut first, mut others) = (first.into_future(), others.map(IntoFuture::into_future));
    let early = (&mut first).now_or_never();
    others.iter_mut().for_each(|other| assert!(other.now_or_never().is_none()));
    match early {
        Some(guard) => (guard.unwrap(), others),
        None => (ok(first).await, others),
    }
}

/// `tasks` tasks that each take "r" `times` times. Gives the fencing tokens in order of holding.
async fn crowd(redlock: &Redlock, tasks: usize, times: usize, fence: bool) -> Vec<u64> {
    let tokens = Arc::new(std::sync::Mutex::new(Vec::new()));
    let inside = Arc::new(AtomicBool::new(false));
    let task = |_| {
        let (redlock, tokens, inside) = (redlock.clone(), tokens.clone(), inside.clone());
        tokio::spawn(async move {
            for _ in 0..times {
                let guard = ok(redlock.lock("r", HOUR)).await;
                assert!(!inside.swap(true, Ordering::SeqCst), "two holders");
                let token = if fence { ok(guard.fencing_token()).await } else { 0 };
                tokens.lock().unwrap().push(token);
                tokio::task::yield_now().await;
                inside.store(false, Ordering::SeqCst);
                ok(guard.release()).await;
            }
        })
    };
    join_all((0..tasks).map(task)).await.into_iter().for_each(Result::unwrap);
    tokens.lock().unwrap().clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn most_grants_on_a_hot_name_cost_the_nodes_nothing_and_leave_no_key() {
    let (nodes, redlock) = deployment(3).await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    let grants = crowd(&redlock, 32, 100, false).await.len();
    assert!(scripts(&nodes[0]) < grants / 2, "{} scripts", scripts(&nodes[0]));
    until_clean(&nodes).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_guard_has_a_higher_fencing_token() {
    let (_nodes, redlock) = deployment(3).await;
    assert!(crowd(&redlock, 16, 20, true).await.is_sorted_by(|a, b| a < b));
}

#[tokio::test]
async fn a_successor_has_its_own_terms() {
    let (nodes, redlock) = deployment(1).await;
    let lock = |ttl| redlock.lock("r", ttl);
    let others = [lock(HOUR).hold_at_least(2 * HOUR), lock(10 * SECOND).fixed(), lock(HOUR)];
    let (first, [lingering, short, long]) = line_up(lock(HOUR), others).await;
    drop(first);
    let guard = ok(lingering).await;
    assert!(time_left(&nodes[0], "r") > HOUR);
    ok(redlock.break_lock_now("r")).await;
    guard.extend(HOUR).await.unwrap_err();
    drop(guard);
    let guard = ok(short).await;
    assert!(guard.validity() < 10 * SECOND && time_left(&nodes[0], "r") <= 10 * SECOND);
    drop(guard);
    assert!(ok(long).await.validity() > HOUR / 2);
}

#[tokio::test]
async fn a_successor_that_is_cancelled_or_never_polled_keeps_nobody_out() {
    let (nodes, redlock) = deployment(3).await;
    let rival = client(&nodes).await;
    for cancelled in [true, false] {
        let (first, next) = line_up(redlock.lock("r", HOUR), [redlock.lock("r", HOUR)]).await;
        drop(first);
        let _idle = Some(next).filter(|_| !cancelled);
        ok(ok(rival.lock("r", HOUR)).await.release()).await;
    }
}

#[tokio::test]
async fn shutdown_releases_a_lease_that_no_successor_has_taken() {
    let (nodes, redlock) = deployment(1).await;
    let (first, _idle) = line_up(redlock.lock("r", HOUR), [redlock.lock("r", HOUR)]).await;
    drop(first);
    redlock.shutdown().await;
    assert_eq!(copies(&nodes, "r"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_client_lets_another_in() {
    let (nodes, busy) = deployment(3).await;
    let other = client(&nodes).await;
    let visits = async {
        until_everywhere(&nodes[..1], "r").await;
        for _ in 0..10 {
            ok(ok(other.lock("r", HOUR)).await.release()).await;
        }
    };
    tokio::select! {
        _ = crowd(&busy, 16, usize::MAX, false) => unreachable!(),
        () = visits => {}
    }
}

#[tokio::test]
async fn a_fencing_token_takes_one_round() {
    let (nodes, redlock) = deployment(3).await;
    let guards = join_all((0..50).map(|n| ok(redlock.read(format!("r{n}"), HOUR)))).await;
    redlock.health().await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    for guard in &guards {
        ok(guard.fencing_token()).await;
    }
    assert!(scripts(&nodes[0]) < 75, "{} scripts for 50 tokens", scripts(&nodes[0]));
}

#[tokio::test]
async fn permits_pass_on_with_their_slots() {
    let (nodes, redlock) = deployment(1).await;
    on_all(&nodes, &["CONFIG", "RESETSTAT"]);
    let inside = Arc::new([(); 3].map(|()| AtomicBool::new(false)));
    let task = |_| {
        let (semaphore, inside) = (redlock.semaphore("s", 3), inside.clone());
        tokio::spawn(async move {
            for _ in 0..50 {
                let permit = ok(semaphore.acquire(HOUR)).await;
                assert!(!inside[permit.slot()].swap(true, Ordering::SeqCst), "two on one slot");
                tokio::task::yield_now().await;
                inside[permit.slot()].store(false, Ordering::SeqCst);
            }
        })
    };
    join_all((0..16).map(task)).await.into_iter().for_each(Result::unwrap);
    // A permit from the nodes takes two scripts or more.
    assert!(scripts(&nodes[0]) < 800, "{} scripts", scripts(&nodes[0]));
    until_clean(&nodes).await;
}

#[tokio::test]
async fn a_permit_does_not_pass_to_a_lock_on_its_name() {
    let (_nodes, redlock) = deployment(1).await;
    let semaphore = redlock.semaphore("r", 2);
    let _kept = ok(semaphore.acquire(HOUR)).await;
    let permit = async { drop(ok(semaphore.acquire(HOUR)).await) };
    tokio::join!(permit, refused(redlock.lock("r", HOUR).wait_at_most(ms(100))));
}
