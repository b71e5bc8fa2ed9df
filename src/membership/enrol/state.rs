//! What a client keeps of its own enrolment and of others'.

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::register::Register;
use crate::holder::Awaited;
use crate::quorum::NodeSet;
use crate::time::Moment;

#[derive(Default)]
pub(in crate::membership) struct Enrolments {
    pub(super) own: Mutex<Own>,
    /// Notified when the present version is used or replaced.
    pub(super) outdated: Notify,
    pub(super) witness: Mutex<Witness>,
    pub(super) awaited: Cache,
}

/// The time between two listings of a client's leases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Epoch(pub(super) u64);

/// This client's own enrolment.
#[derive(Default)]
pub(super) struct Own {
    /// The present version, and its end.
    pub number: u64,
    pub until: Moment,
    /// When it last changed in a way that witnesses must hear of.
    pub announced: Moment,
    /// The end of the longest earlier version.
    pub withdrawn: Moment,
    /// The last version that the nodes are known to have been sent, with all that came before it.
    pub drained: u64,
    pub epoch: Epoch,
    /// The latest validity asked for in this epoch, and since the last review.
    pub asked: Moment,
    pub lately: Moment,
    /// Whether a deployment may have given validity under the present version.
    pub used: bool,
    /// The nodes that have a report under the present version, or are about to.
    pub reported: NodeSet,
    /// The highest fencing token that this client has had, and the last that it proposed.
    pub fence: u64,
    pub proposed: u64,
    /// The latest view for which the nodes were told, and the life that each was then in.
    pub told: Option<u64>,
    pub lives: Vec<(u64, u64)>,
}

/// This client's copy of the register.
#[derive(Default)]
pub(super) struct Witness {
    pub register: Register,
    /// The nodes on which this client has a place.
    pub places: NodeSet,
}

/// The clients that were last found to be awaited, and when.
#[derive(Default)]
pub(super) struct Cache {
    pub found: Mutex<Option<(Moment, Vec<Awaited>)>>,
    pub reading: tokio::sync::Mutex<()>,
}
