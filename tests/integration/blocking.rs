//! `redlock::blocking`, from plain threads.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use redlock::blocking::Redlock;
use redlock::{Error, Loss};
use redlock_harness::{Nodes, eventually_blocking};

use crate::support::{HOUR, assert_error, copies};

fn deployment() -> (Nodes, Redlock) {
    let nodes = Nodes::start(3);
    let redlock = Redlock::new(nodes.urls()).unwrap();
    eventually_blocking("all nodes vote", || redlock.health().voting() == 3);
    (nodes, redlock)
}

#[test]
fn threads_of_two_clients_exclude_each_other() {
    let (nodes, first) = deployment();
    let second = Redlock::new(nodes.urls()).unwrap();
    let count = AtomicU32::new(0);
    thread::scope(|scope| {
        for redlock in [&first, &second].repeat(4) {
            scope.spawn(|| {
                for _ in 0..10 {
                    let guard = redlock.lock("a", HOUR).wait().unwrap();
                    let seen = count.load(SeqCst);
                    guard.fencing_token().unwrap();
                    count.store(seen + 1, SeqCst);
                }
            });
        }
    });
    assert_eq!(count.into_inner(), 80);
}

#[test]
fn a_lease_is_renewed_while_its_thread_is_busy_and_its_client_is_gone() {
    let (_nodes, redlock) = deployment();
    let guard = redlock.lock("a", Duration::from_secs(3)).wait().unwrap();
    drop(redlock);
    let mut before = guard.validity();
    eventually_blocking("validity rises", || {
        std::mem::replace(&mut before, guard.validity()) < before
    });
    guard.release().unwrap();
}

#[test]
fn dropping_the_last_guard_leaves_no_key_behind() {
    let (nodes, redlock) = deployment();
    let guard = redlock.lock("a", HOUR).wait().unwrap();
    drop(redlock);
    drop(guard);
    assert_eq!(copies(&nodes, "a"), 0);
}

#[test]
fn every_kind_of_lock_is_there() {
    let (_nodes, redlock) = deployment();
    let both = redlock.lock_all(["a", "b"], HOUR).wait().unwrap();
    assert_error!(redlock.try_lock("b", HOUR).wait(), Error::Held { .. });
    let impatient = redlock.read("a", HOUR).wait_at_most(Duration::from_millis(20));
    assert_error!(impatient.wait(), Error::Held { .. });
    both.extend(2 * HOUR).unwrap();
    assert!(both.validity() > HOUR);
    both.release().unwrap();

    let _readers = [redlock.read_all(["a", "b"], HOUR), redlock.read("b", HOUR)]
        .map(|request| request.wait().unwrap());
    assert_error!(redlock.try_lock_all(["a", "z"], HOUR).wait(), Error::Held { .. });

    redlock.try_read_all(["a", "b"], HOUR).wait().unwrap().release().unwrap();

    let owner = redlock.owner();
    let outer = owner.lock("c", HOUR).wait().unwrap();
    let inner = owner.try_lock("c", HOUR).wait().unwrap();
    assert_eq!(outer.fencing_token().unwrap(), inner.fencing_token().unwrap());

    let semaphore = redlock.semaphore("d", 2);
    let permits = [(); 2].map(|()| semaphore.acquire(HOUR).wait().unwrap());
    assert_eq!(permits[0].slot() + permits[1].slot(), 1);
    assert_error!(semaphore.try_acquire(HOUR).wait(), Error::Held { .. });
    assert_eq!(redlock.list().unwrap().len(), 4);
}

#[test]
fn work_runs_under_a_lock_or_a_permit_and_a_loss_is_reported() {
    let nodes = Nodes::start(1);
    let mut config = redlock::Config::default();
    config.set("nodes", nodes[0].url()).unwrap();
    config.set("assume_new", "yes").unwrap();
    let redlock = Redlock::with_config(&config).unwrap();
    assert_eq!(redlock.with_lock("a", HOUR, |_| copies(&nodes, "a")).unwrap(), 1);
    let permit = || redlock.semaphore("a", 1).try_acquire(HOUR);
    assert_eq!(permit().run(|permit| (permit.slot(), copies(&nodes, "a"))).unwrap(), (0, 1));
    assert_eq!(copies(&nodes, "a"), 0);
    let outlasted = permit().hold_at_most(Duration::from_millis(50)).run(|permit| permit.lost());
    assert_error!(outlasted, Error::Lost { reason: Loss::HeldTooLong, .. });
}

#[test]
fn lost_blocks_until_the_lease_ends() {
    let (_nodes, redlock) = deployment();
    let guard = redlock.lock("a", HOUR).hold_at_most(Duration::from_millis(100)).wait().unwrap();
    guard.lost();
    assert_eq!(guard.validity(), Duration::ZERO);
    assert_error!(guard.release(), Error::Lost { reason: Loss::HeldTooLong, .. });
}

#[tokio::test]
async fn it_does_not_panic_inside_a_runtime() {
    assert_error!(Redlock::new(["http://host"]), Error::Invalid(_));
    let (_nodes, redlock) = deployment();
    redlock.lock("a", HOUR).wait().unwrap().release().unwrap();
}
