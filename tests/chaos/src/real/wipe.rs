//! The loss of every node at once, in the middle of the workload.
//!
//! The workload's leases are no longer than a recovery's pause, so they show that the pause is kept
//! and that tokens keep rising. A long lease of the run's own shows that holders put theirs back.

use std::time::Duration;

use redlock::blocking::Redlock;
use redlock::{Error, Result};
use redlock_harness::PATIENCE;

use super::faults::Fleet;
use super::injector::Injector;
use super::log::Log;
use crate::history::What;

/// The promised 3 s, and one more for a busy machine.
const RESUMES: Duration = Duration::from_secs(4);
/// How long after its death a client may be waited for: its longest lease, and 7 s.
const MOURNED: Duration = Duration::from_secs(11);
const LONG: Duration = Duration::from_secs(600);

/// Ends the other faults, so that every holder is running or dead, and restarts all nodes empty.
pub fn wipe_all(injector: &mut Injector<impl Fleet>, nodes: &[String], log: &Log) {
    let complain = |what: &str| log.note(What::Unexpected(format!("wiping all nodes: {what}")));
    if !log.wait(PATIENCE, || injector.heal(Duration::MAX)) {
        return complain("the nodes were not repaired beforehand");
    }
    if let Err(error) = wipe_under_a_lease(injector, nodes, log, complain) {
        complain(&error.to_string());
    }
}

fn wipe_under_a_lease(
    injector: &mut Injector<impl Fleet>,
    nodes: &[String],
    log: &Log,
    complain: impl Fn(&str),
) -> Result<()> {
    let holder = Redlock::new(nodes)?;
    let kept = holder.lock("wipe:kept", LONG).fixed().wait()?;
    let token = kept.fencing_token()?;
    injector.restart_all();
    let mourned = injector.last_death.map_or(Duration::ZERO, |death| death + MOURNED);
    let due = mourned.max(log.now() + RESUMES);

    let rival = Redlock::new(nodes)?;
    let mut next = rival.try_lock("wipe:next", LONG).wait();
    while matches!(next, Err(Error::NoQuorum { .. })) && log.now() < due {
        next = rival.try_lock("wipe:next", LONG).wait();
    }
    let (next, late) = (next?, log.now().saturating_sub(due));
    injector.heal(Duration::MAX);
    if !late.is_zero() {
        complain(&format!("locking resumed {late:?} late"));
    }
    if next.fencing_token()? <= token {
        complain("the fencing token did not rise");
    }
    match rival.try_lock("wipe:kept", LONG).wait() {
        Ok(_) => complain("a held lock was granted again"),
        Err(Error::Held { .. }) => {}
        Err(error) => return Err(error),
    }
    // A client that exits cannot release on a node that it has yet to reach again, and later repairs
    // could spread that copy of a long lease.
    let reaches_all = |client: &Redlock| client.health().voting() == nodes.len();
    let is_whole = || injector.heal(Duration::MAX) && reaches_all(&holder) && reaches_all(&rival);
    if !log.wait(PATIENCE, is_whole) {
        complain("the nodes were not repaired afterwards");
    }
    kept.release()?;
    next.release()
}
