//! Who may hold a lease: what a founding needs to know when the leases themselves are gone.
//!
//! Each client keeps its own enrolment on every node (`own`), a few keep a copy of everyone's
//! (`witness`), and `register` is the pure logic of merging copies and finding who is still awaited.
//! The `roll` says who is connected, for operators' tools.

mod awaited;
mod fence;
mod own;
mod register;
mod roll;
mod sets;
mod state;
mod witness;

pub(super) use sets::Set;
pub(super) use state::Enrolments;
pub(crate) use state::Epoch;
