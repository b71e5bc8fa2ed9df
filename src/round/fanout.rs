//! Puts one command to many nodes.

use std::ops::Deref;
use std::sync::Arc;
use std::task::Waker;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use smallvec::SmallVec;

use super::ballot::{Ballot, Round};
use super::command::Command;
use super::delivery::{Debt, Effect};
use super::lane::Pass;
use super::node::{Node, Served};
use super::op::Op;
use super::voters::Voters;
use crate::quorum::NodeSet;
use crate::transport::{Directory, Endpoint, Target, Transport, keep_connected};

/// The nodes of a client's list, in its order.
pub(crate) struct Fanout {
    nodes: Vec<Node>,
}

impl Fanout {
    pub fn new(transport: &Arc<Transport>, targets: Vec<Target>) -> Self {
        let directories = Directory::for_each(&targets, transport);
        let node = |(index, (target, directory))| {
            Node::new(Endpoint::new(index, target, directory, transport.clone()))
        };
        let nodes = targets.into_iter().zip(directories).enumerate().map(node).collect();
        Self { nodes }
    }

    /// Puts `command` to `nodes`. Only the `voters` among them count.
    pub fn send(
        &self,
        command: impl Command,
        voters: &Arc<Voters>,
        nodes: NodeSet,
        pass: Option<Pass>,
    ) -> Round {
        let essential = match command.token() {
            Some((token, Effect::Removes)) => token.delivery.lock().sent(),
            _ => NodeSet::default(),
        };
        let ballot = Ballot::new(command, voters.clone(), nodes, pass);
        let mut wakers = SmallVec::<[Waker; 5]>::new();
        for node in nodes.iter() {
            // A node that is out may be getting a copy of the very token that is being removed.
            let debt = if voters.nodes.contains(node) { Debt::Once } else { Debt::Twice };
            let essential = essential.contains(node);
            if let Some(waker) =
                self.nodes[node].push(Op { ballot: ballot.clone(), debt, essential })
            {
                wakers.push(waker);
            }
        }
        // Waking last lets the client's task find the command in every queue.
        wakers.into_iter().for_each(Waker::wake);
        Round(ballot)
    }

    /// Keeps the nodes connected and serves their queues. It never returns.
    pub async fn run(&self, on_message: &(dyn Fn(usize, &[u8]) + Sync)) {
        let serve = |node| async move {
            let served = Served { node, on_message };
            keep_connected(&node.endpoint, &served).await;
        };
        self.nodes.iter().map(serve).collect::<FuturesUnordered<_>>().next().await;
    }
}

impl Deref for Fanout {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}
