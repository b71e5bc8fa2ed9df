//! For operators: seeing, listing and watching locks, breaking a lease, and work on every prefix.

mod breaking;
mod list;
mod prefixes;
mod status;
mod watch;

pub use breaking::Broken;
pub(crate) use breaking::{Freeing, break_leases};
pub use list::ListProgress;
pub(crate) use list::list;
pub(crate) use prefixes::Prefixes;
pub use prefixes::{Access, PrefixHealth, RepairProgress, Survey};
pub(crate) use status::status;
pub use status::{KeyState, LeaseInfo, NodeView, ResourceState, Status};
pub use watch::Watch;
pub(crate) use watch::Watcher;
