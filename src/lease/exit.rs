//! Lets the clients of a process that exits send their last releases.
//!
//! Dropping a guard only queues its release, and the client's thread dies with the process. So a hook
//! in the C library's `exit`, which a return from `main` calls too, does what `shutdown` would have.
//! Leases that still have a guard stay, since other threads may be at work until the very end.
//!
//! The exiting thread has lost its thread-locals by then. It only starts the work on each client's own
//! runtime, and waits.

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::runtime::Handle;

use super::held::Leases;
use crate::fork::PerProcess;

/// The longest that an exit is delayed.
const PATIENCE: Duration = Duration::from_secs(1);

type Clients = parking_lot::Mutex<Vec<(Weak<Leases>, Handle)>>;

/// A forked child must not act for its parent's clients.
static CLIENTS: PerProcess<Clients> = PerProcess::new();

/// Has the client of `leases`, whose task runs on `runtime`, leave when the process exits.
pub(super) fn register(leases: &Arc<Leases>, runtime: &Handle) {
    let clients = CLIENTS.get_or_init(|| {
        shutdown_hooks::add_shutdown_hook(leave);
        Clients::default()
    });
    let mut clients = clients.lock();
    clients.retain(|(leases, _)| leases.strong_count() > 0);
    clients.push((Arc::downgrade(leases), runtime.clone()));
}

extern "C" fn leave() {
    let clients = std::mem::take(&mut *CLIENTS.get_or_init(Clients::default).lock());
    let busy = Arc::new((Mutex::new(0_usize), Condvar::new()));
    for (leases, runtime) in clients {
        let Some(leases) = leases.upgrade().filter(|leases| !leases.nodes.has_left()) else {
            continue;
        };
        *busy.0.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        // A client that is ending anyway drops this task, once it has left by itself.
        let done = scopeguard::guard(busy.clone(), |busy| {
            *busy.0.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
            busy.1.notify_one();
        });
        runtime.spawn(async move {
            leases.leave().await;
            drop(done);
        });
    }
    let count = busy.0.lock().unwrap_or_else(PoisonError::into_inner);
    drop(busy.1.wait_timeout_while(count, PATIENCE, |count| *count > 0));
}
