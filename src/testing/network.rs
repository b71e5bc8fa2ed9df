//! Servers in this process, and the streams that lead to them. A command runs as it is written, so
//! a server needs no task.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::clock::Clock;
use super::node::{ConnectionId, Keyspace, Node, Reply, take_command};

/// A node, its clock and its connections.
pub(super) struct Server {
    clock: Clock,
    /// The time since 1970 at which the clock read zero.
    epoch: Duration,
    state: Mutex<State>,
}

struct State {
    node: Node,
    is_reachable: bool,
    connections: HashMap<ConnectionId, Connection>,
    next_id: ConnectionId,
}

#[derive(Default)]
struct Connection {
    /// The start of a command that has not arrived in full.
    input: Vec<u8>,
    output: VecDeque<u8>,
    reader: Option<Waker>,
}

impl Server {
    /// An empty server for locks.
    pub fn new(run_id: u128, clock: Clock) -> Arc<Self> {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let node = Node::start(run_id, Keyspace::default(), wall.as_micros() as i64);
        let state = State { node, is_reachable: true, connections: HashMap::new(), next_id: 0 };
        Arc::new(Self { epoch: wall.saturating_sub(clock.now()), clock, state: Mutex::new(state) })
    }

    /// An empty server for a program's own commands.
    pub fn for_data(clock: Clock) -> Arc<Self> {
        let server = Self::new(0, clock);
        server.state.lock().node.be_lenient();
        server
    }

    pub fn connect(self: &Arc<Self>) -> io::Result<Socket> {
        let state = &mut *self.state.lock();
        if !state.is_reachable {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        state.next_id += 1;
        state.connections.insert(state.next_id, Connection::default());
        Ok(Socket { server: self.clone(), id: state.next_id })
    }

    /// Breaks every connection and refuses new ones. The data stays, and goes on expiring.
    pub fn cut_off(&self) {
        let state = &mut *self.state.lock();
        state.is_reachable = false;
        for (id, connection) in state.connections.drain() {
            state.node.disconnect(id);
            connection.reader.into_iter().for_each(Waker::wake);
        }
    }

    pub fn restore(&self) {
        self.state.lock().is_reachable = true;
    }

    /// Runs the commands that `bytes` complete.
    fn receive(&self, id: ConnectionId, bytes: &[u8]) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let connection = state.connections.get_mut(&id).ok_or(io::ErrorKind::ConnectionReset)?;
        let mut input = std::mem::take(&mut connection.input);
        input.extend_from_slice(bytes);
        state.node.set_clock((self.epoch + self.clock.now()).as_micros() as i64);
        let mut rest = &input[..];
        while let Some(mut words) = take_command(&mut rest) {
            let name = words.first().map(|name| name.to_ascii_uppercase()).unwrap_or_default();
            words.splice(..words.len().min(1), [&name[..]]);
            let reply = state.node.execute(id, &words);
            state.send(id, &reply);
            for (subscriber, message) in state.node.take_messages() {
                state.send(subscriber, &message);
            }
        }
        state.connections.entry(id).and_modify(|connection| connection.input = rest.to_vec());
        Ok(())
    }
}

impl State {
    fn send(&mut self, id: ConnectionId, reply: &Reply) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let mut bytes = Vec::new();
        reply.encode(&mut bytes);
        connection.output.extend(bytes);
        connection.reader.take().into_iter().for_each(Waker::wake);
    }
}

/// A client's end of a connection.
pub(super) struct Socket {
    server: Arc<Server>,
    id: ConnectionId,
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.server.state.lock();
        let connection =
            state.connections.get_mut(&self.id).ok_or(io::ErrorKind::ConnectionReset)?;
        if connection.output.is_empty() {
            connection.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let length = io::Read::read(&mut connection.output, buffer.initialize_unfilled())?;
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(self.server.receive(self.id, bytes).map(|()| bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let state = &mut *self.server.state.lock();
        state.connections.remove(&self.id);
        state.node.disconnect(self.id);
    }
}
