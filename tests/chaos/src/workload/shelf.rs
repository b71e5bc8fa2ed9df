//! The handles of detached locks, where other tasks and clients can find them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redlock::{Handle, Loss};

use super::plan::Kind;
use crate::history::HoldId;

/// How many handles are kept, used or not.
const KEPT: usize = 8;

/// The latest handles.
#[derive(Default)]
pub struct Shelf {
    /// Whether a majority keeps its data and the clocks are sound. Only then must a handle last, and
    /// stay used.
    pub(super) is_durable: bool,
    parcels: Mutex<VecDeque<Arc<Parcel>>>,
}

/// A handle, and what is known of it.
pub(super) struct Parcel {
    pub handle: Handle,
    pub kind: Kind,
    pub names: Vec<String>,
    /// The hold that stands for the time in which nobody has a guard, and its end.
    pub hold: HoldId,
    pub until: Duration,
    pub fate: Mutex<Fate>,
}

/// What has become of a handle.
#[derive(Default)]
pub(super) struct Fate {
    pub callers: usize,
    pub resumed_by: Option<HoldId>,
    /// It is known to be of no more use, or is meant to expire.
    pub is_settled: bool,
}

impl Shelf {
    /// An empty one, for a run whose handles must last or need not.
    pub fn new(is_durable: bool) -> Self {
        Self { is_durable, ..Self::default() }
    }

    pub(super) fn put(&self, parcel: Parcel) {
        let mut parcels = self.parcels.lock();
        parcels.truncate(KEPT - 1);
        parcels.push_front(Arc::new(parcel));
    }

    /// The newest handle of a team that is still worth resuming, or with `any` simply its newest.
    /// It stays here, so that several callers race for it.
    pub(super) fn find(&self, suffix: &str, any: bool) -> Option<Arc<Parcel>> {
        let parcels = self.parcels.lock();
        let mut ours = parcels.iter().filter(|parcel| parcel.names[0].ends_with(suffix));
        ours.find(|parcel| any || !parcel.fate.lock().is_settled).cloned()
    }
}

impl Parcel {
    /// Whether nothing explains that a caller was refused for `reason` at the time `now`.
    pub fn is_lost_early(&self, reason: Loss, now: Duration) -> bool {
        // The other reasons are those of an operator, and of the new lease.
        matches!(reason, Loss::Gone | Loss::Resumed)
            && now < self.until
            && self.fate.lock().callers == 1
    }
}
