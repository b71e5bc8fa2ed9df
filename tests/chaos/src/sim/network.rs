//! The servers, and the connections that carry bytes to and from them.
//!
//! A connection behaves as TCP does: bytes arrive in order or not at all, in any pieces, after any
//! delay, and what was sent before a close still arrives.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::task::Waker;

use rand::RngExt;

use super::clock::{Clock, Epoch, Millis};
use super::node::{ConnectionId, Node, Reply, take_command};
use super::scenario::Dice;
use super::transcript::Exchange;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Direction {
    ToNode,
    ToClient,
}

/// A machine that runs a node, unless it is down.
pub(super) struct Server {
    pub node: Option<Node>,
    pub clock: Clock,
    pub frozen_until: Millis,
    /// Whether its next stop leaves its connections silent for good.
    pub vanishes: bool,
}

/// The path between one client and one server.
#[derive(Debug, Clone, Default)]
pub(super) struct Link {
    /// For each direction, the time before which nothing gets through.
    pub cut_until: [Millis; 2],
    /// Whether every attempt to connect fails at once.
    pub is_refused: bool,
    pub slow_until: Millis,
    /// The most that a slow link adds to a delivery.
    pub slowness: Millis,
}

/// The two ends of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Route {
    pub client: usize,
    pub node: usize,
}

enum Packet {
    Data(Vec<u8>),
    Close,
}

/// One direction of a connection.
#[derive(Default)]
pub(super) struct Pipe {
    in_flight: VecDeque<Packet>,
    held_until: Millis,
    /// Bytes that have arrived and are not yet consumed.
    pub arrived: Vec<u8>,
    /// Whether the receiver knows that nothing more will arrive.
    pub closed: bool,
}

pub(super) struct Connection {
    route: Route,
    pub pipes: [Pipe; 2],
    pub reader: Option<Waker>,
    /// Its server's machine has died, which the client learns only by writing.
    is_orphan: bool,
}

/// Watches each command and its reply, to stop a node right after one.
pub(super) type Tripwire = fn(&[&[u8]], &Reply) -> bool;

/// Why a connection was not opened.
pub(super) enum NotOpened {
    Refused,
    CutUntil(Millis),
}

pub(super) struct Network {
    pub servers: Vec<Server>,
    /// The server to which new connections to [`NAME`](super::process::NAME) go.
    pub named: usize,
    /// By client, then by node.
    pub links: Vec<Vec<Link>>,
    pub connections: Vec<Connection>,
    /// The wire, and how many commands that match it are still to pass.
    pub tripwire: Option<(Tripwire, u32)>,
    pub transcript: Option<Vec<Exchange>>,
    /// The driver, to be woken by a delivery that is due before this time.
    pub driver: Option<(Waker, Millis)>,
    /// One entry for each packet in flight. The random number orders those of one millisecond.
    due: BinaryHeap<Reverse<(Millis, u32, ConnectionId, Direction)>>,
    latency: Millis,
    epoch: Epoch,
    dice: Dice,
}

impl Server {
    /// The node, if it is up, with its clock set to `now`.
    pub fn node_at(&mut self, now: Millis) -> Option<&mut Node> {
        let node = self.node.as_mut()?;
        node.set_clock(self.clock.read(now).as_micros() as i64);
        Some(node)
    }
}

impl Network {
    /// A network whose deliveries normally take up to `latency`. Its servers are down.
    pub fn new(
        clocks: &[Clock],
        clients: usize,
        latency: Millis,
        epoch: Epoch,
        dice: Dice,
    ) -> Self {
        let server = |&clock| Server { node: None, clock, frozen_until: 0, vanishes: false };
        Self {
            servers: clocks.iter().map(server).collect(),
            named: 0,
            links: vec![vec![Link::default(); clocks.len()]; clients],
            connections: Vec::new(),
            tripwire: None,
            transcript: None,
            driver: None,
            due: BinaryHeap::new(),
            latency,
            epoch,
            dice,
        }
    }

    pub fn open(&mut self, route: Route) -> Result<ConnectionId, NotOpened> {
        let [out, back] = self.links[route.client][route.node].cut_until;
        if out.max(back) > self.epoch.now() {
            return Err(NotOpened::CutUntil(out.max(back)));
        }
        if self.servers[route.node].node.is_none()
            || self.links[route.client][route.node].is_refused
        {
            return Err(NotOpened::Refused);
        }
        let (pipes, reader, is_orphan) = Default::default();
        self.connections.push(Connection { route, pipes, reader, is_orphan });
        Ok(self.connections.len() - 1)
    }

    /// Sends bytes to the node, now and then in two pieces, between which anything may happen.
    pub fn write(&mut self, id: ConnectionId, bytes: &[u8]) {
        if self.connections[id].is_orphan {
            return self.send(id, Direction::ToClient, Packet::Close);
        }
        let mut rest = bytes;
        if self.dice.random_ratio(1, 16) {
            // Counted in commands, because lengths depend on the process id and the host name.
            for _ in 0..self.dice.random_range(0..4) {
                take_command(&mut rest);
            }
            rest = rest.get(3..).unwrap_or_default();
            let first = &bytes[..bytes.len() - rest.len()];
            self.send(id, Direction::ToNode, Packet::Data(first.to_vec()));
        }
        self.send(id, Direction::ToNode, Packet::Data(rest.to_vec()));
    }

    /// Closes the client's end. What it has sent still arrives.
    pub fn hang_up(&mut self, id: ConnectionId) {
        if !self.connections[id].pipes[Direction::ToClient as usize].closed {
            self.close(id, Direction::ToClient);
            self.send(id, Direction::ToNode, Packet::Close);
        }
    }

    /// Breaks a client's connections. What it has sent arrives at `late`, or else never.
    pub fn reset(&mut self, affects: impl Fn(Route) -> bool, late: Option<Millis>) {
        for id in self.connections_on(affects) {
            self.hang_up(id);
            match late {
                Some(at) => self.connections[id].pipes[Direction::ToNode as usize].held_until = at,
                None => self.close(id, Direction::ToNode),
            }
        }
    }

    /// Ends a server's process. Replies that it has sent still arrive. Now and then its machine dies
    /// too, and so closes no connection.
    pub fn stop(&mut self, node: usize) {
        let with_machine = self.dice.random_ratio(1, 3);
        let vanishes = std::mem::take(&mut self.servers[node].vanishes);
        for id in self.connections_on(|route| route.node == node) {
            self.close(id, Direction::ToNode);
            if vanishes {
                continue;
            }
            if with_machine
                && self.connections[id].pipes[Direction::ToNode as usize].in_flight.is_empty()
            {
                self.connections[id].is_orphan = true;
            } else {
                self.send(id, Direction::ToClient, Packet::Close);
            }
        }
        self.servers[node].node = None;
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.due.peek().map(|Reverse((at, ..))| *at)
    }

    /// Delivers what is due. Stops early, and says where, if a command trips the wire.
    pub fn deliver(&mut self, now: Millis) -> Option<Route> {
        while self.next_due().is_some_and(|at| at <= now) {
            let Reverse((.., id, direction)) = self.due.pop()?;
            let Connection { route, pipes, reader, .. } = &mut self.connections[id];
            let (route, pipe) = (*route, &mut pipes[direction as usize]);
            let mut opens = self.links[route.client][route.node].cut_until[direction as usize];
            if direction == Direction::ToNode {
                opens = opens.max(pipe.held_until).max(self.servers[route.node].frozen_until);
            }
            if opens > now {
                self.schedule(id, direction, opens);
                continue;
            }
            match pipe.in_flight.pop_front() {
                _ if pipe.closed => {}
                None => {}
                Some(Packet::Close) => self.close(id, direction),
                Some(Packet::Data(bytes)) => {
                    pipe.arrived.extend(bytes);
                    if direction == Direction::ToClient {
                        reader.take().into_iter().for_each(Waker::wake);
                    } else if self.serve(id, now) {
                        return Some(route);
                    }
                }
            }
        }
        None
    }

    /// Runs the commands that have arrived, up to one that trips the wire. Says whether one did.
    fn serve(&mut self, id: ConnectionId, now: Millis) -> bool {
        let Connection { route, pipes: [pipe, _], .. } = &mut self.connections[id];
        let node = self.servers[route.node].node_at(now);
        let node = node.expect("a server that stops closes its connections");
        let (mut input, mut replies, mut tripped) =
            (&pipe.arrived[..], Vec::with_capacity(256), false);
        while !tripped && let Some(words) = take_command(&mut input) {
            let reply = node.execute(id, &words);
            reply.encode(&mut replies);
            if let Some((wire, to_pass)) = &mut self.tripwire
                && wire(&words, &reply)
            {
                tripped = *to_pass == 0;
                *to_pass = to_pass.saturating_sub(1);
            }
            if let Some(transcript) = &mut self.transcript {
                transcript.push(Exchange::new(now, *route, &words, reply));
            }
        }
        let consumed = pipe.arrived.len() - input.len();
        pipe.arrived.drain(..consumed);
        let messages = node.take_messages();
        if tripped {
            self.tripwire = None;
            // An empty packet resumes the rest of the batch.
            pipe.in_flight.push_front(Packet::Data(Vec::new()));
            self.schedule(id, Direction::ToNode, now);
        }
        self.send(id, Direction::ToClient, Packet::Data(replies));
        for (subscriber, message) in messages {
            let mut bytes = Vec::with_capacity(256);
            message.encode(&mut bytes);
            self.send(subscriber, Direction::ToClient, Packet::Data(bytes));
        }
        tripped
    }

    fn connections_on(&self, affects: impl Fn(Route) -> bool) -> Vec<ConnectionId> {
        (0..self.connections.len()).filter(|&id| affects(self.connections[id].route)).collect()
    }

    /// Tells the receiver in `direction` that nothing more will arrive.
    fn close(&mut self, id: ConnectionId, direction: Direction) {
        let connection = &mut self.connections[id];
        connection.pipes[direction as usize].closed = true;
        if direction == Direction::ToClient {
            connection.reader.take().into_iter().for_each(Waker::wake);
        } else if let Some(node) = &mut self.servers[connection.route.node].node {
            node.disconnect(id);
        }
    }

    fn send(&mut self, id: ConnectionId, direction: Direction, packet: Packet) {
        let Connection { route, pipes, .. } = &mut self.connections[id];
        let pipe = &mut pipes[direction as usize];
        if pipe.closed {
            return;
        }
        pipe.in_flight.push_back(packet);
        let mut at = self.epoch.now();
        let link = &self.links[route.client][route.node];
        if at < link.slow_until {
            at = link.slow_until.min(at + self.dice.random_range(0..=link.slowness));
        }
        self.schedule(id, direction, at);
    }

    fn schedule(&mut self, id: ConnectionId, direction: Direction, earliest: Millis) {
        let at = earliest + self.dice.random_range(0..=self.latency);
        self.due.push(Reverse((at, self.dice.random(), id, direction)));
        if let Some((driver, _)) = self.driver.take_if(|(_, asleep_until)| at < *asleep_until) {
            driver.wake();
        }
    }
}
