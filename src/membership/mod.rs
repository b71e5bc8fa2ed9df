//! The nodes together: which of them may vote, and repair.
//!
//! Each connection publishes a node's mark. A [`View`] is a pure function of those, and says whose
//! votes count. `plan` is a pure function of a view, and says what would make more nodes vote;
//! `repair` and `founding` carry that out, and `enrol` says whom a founding
//! must wait for. `resize`, `reset` and `health` serve operators, and `survey`, `scan` and `search` only
//! read. The modules above reach the nodes only through [`Nodes`].

mod annex;
mod calls;
mod census;
mod copy;
mod crowd;
mod enrol;
mod founding;
mod health;
mod mark;
mod nodes;
mod plan;
mod repair;
mod reset;
mod resize;
mod retired;
mod scan;
mod search;
mod seats;
mod seen;
mod survey;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use calls::{Found, READ_PAGE};
pub(crate) use enrol::Epoch;
pub use health::{Health, NodeHealth, NodeState};
pub(crate) use nodes::Nodes;
pub(crate) use scan::Glance;
pub(crate) use search::Search;
pub(crate) use survey::{Answers, Copies, copies};
pub(crate) use view::View;
