//! From a request to granted keys: retrying, queueing and waking. Exclusion never rests on any of it.
//!
//! [`obtain()`] is the way in. Tasks of one client stand in a `line` in memory. The first of a line
//! takes tickets in the `queue` on the nodes, and makes an attempt when a release has reserved the
//! keys for it. Its `claims` are those tickets, and its `lookout` notices what no release announces.
//! Requests for several keys also wait for each other at the `gate`.

mod claims;
mod crowded;
mod gate;
mod line;
mod lookout;
mod obstacle;
mod obtain;
mod queue;
mod refresh;

pub(crate) use line::Lines;
pub(crate) use obtain::obtain;
