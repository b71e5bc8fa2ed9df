//! The one way to ask nodes for something, and the one way to try again.
//!
//! A feature defines a [`Command`]: its script, its arguments and the reading of its reply.
//! [`Fanout::send`] wraps it in a ballot and queues that for each node. The client's task takes
//! batches from each node's queues, and casts each reply as a vote. The caller's [`Round`] resolves
//! as soon as the verdict is certain, while the other nodes' votes go on.
//!
//! A command that puts, keeps or removes a [`Token`] says so in its [`Effect`]. From that alone the
//! pure state machine in `delivery` decides what need not be sent, and what must be sent again.

mod ballot;
mod batch;
mod call;
mod command;
mod delivery;
mod fanout;
mod lane;
mod node;
mod op;
mod outbox;
mod owed;
mod retry;
mod token;
mod voters;

pub(crate) use ballot::{Outcome, Round};
pub(crate) use call::Call;
pub(crate) use command::{Blocker, Check, Command, Kind, Queue, Recipient, Vote};
pub(crate) use delivery::Effect;
pub(crate) use fanout::Fanout;
pub(crate) use lane::{Lane, Pass};
pub(crate) use node::Node;
pub(crate) use retry::Retry;
pub(crate) use token::Token;
pub(crate) use voters::Voters;
