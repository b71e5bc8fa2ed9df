//! Acquire, renew, fence and release, written once for every kind of lock.
//!
//! An [`Attempt`] puts new tokens for a [`Request`] to the voters. If a majority accepts each, it
//! becomes a lease, which the caller holds through a [`Guard`]. The [`Engine`] runs the client's
//! task, whose upkeep renews every lease when it is due. A lease goes to another process by
//! way of a [`Handle`].

mod attempt;
mod commands;
mod detach;
mod engine;
mod enrolment;
mod exit;
mod guard;
mod handle;
mod handover;
mod held;
mod id;
mod passing;
mod recovery;
mod request;
mod resume;
mod rounds;
mod schedule;
mod state;
mod takers;
mod ticket;
mod upkeep;

pub(crate) use attempt::{Approach, Attempt, Setback, attempt};
pub(crate) use commands::read_vote;
pub(crate) use engine::Engine;
pub use guard::Guard;
pub use handle::Handle;
pub(crate) use held::{Lease, Leases};
pub(crate) use id::{Origin, TokenId};
pub(crate) use request::{Request, Terms};
pub(crate) use resume::Resumption;
pub(crate) use ticket::Ticket;
