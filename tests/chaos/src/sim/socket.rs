//! A client's end of a simulated connection.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{sleep, sleep_until};

use super::clock::Epoch;
use super::network::{Direction, Network, NotOpened, Route};
use super::node::ConnectionId;

pub(super) struct Socket {
    network: Arc<Mutex<Network>>,
    id: ConnectionId,
}

impl Socket {
    /// Connects once the link lets packets through in both directions.
    pub async fn connect(
        network: Arc<Mutex<Network>>,
        route: Route,
        epoch: Epoch,
    ) -> io::Result<Self> {
        sleep(Duration::from_millis(1)).await;
        loop {
            let opened = network.lock().open(route);
            match opened {
                Ok(id) => return Ok(Self { network, id }),
                Err(NotOpened::Refused) => return Err(io::ErrorKind::ConnectionRefused.into()),
                Err(NotOpened::CutUntil(at)) => sleep_until(epoch.instant(at)).await,
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let connection = &mut self.network.lock().connections[self.id];
        let pipe = &mut connection.pipes[Direction::ToClient as usize];
        if pipe.arrived.is_empty() && !pipe.closed {
            connection.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let length = pipe.arrived.len().min(buffer.remaining());
        buffer.put_slice(pipe.arrived.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut network = self.network.lock();
        if network.connections[self.id].pipes[Direction::ToClient as usize].closed {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        network.write(self.id, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.network.lock().hang_up(self.id);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.lock().hang_up(self.id);
    }
}
