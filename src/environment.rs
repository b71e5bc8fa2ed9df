//! The one seam through which a client gets time, randomness, byte streams and its task, so that a
//! simulator can run the real code. Sleeps go to Tokio, whose clock can be paused.

use std::any::Any;
use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use redis::ConnectionAddr;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;

/// A byte stream to a node.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Everything that a client takes from the world around it.
pub trait Environment: Any + Send + Sync {
    /// The time since some fixed moment. It never steps, and it runs during suspend.
    fn now(&self) -> Duration;
    /// Unpredictable bits, which a forked process does not repeat.
    fn random(&self) -> u128;
    /// The addresses of a host, in the order in which to try them.
    fn resolve(&self, host: &str) -> BoxFuture<'static, io::Result<Vec<String>>> {
        Box::pin(std::future::ready(Ok(vec![host.to_owned()])))
    }
    /// Opens a plain stream; the client adds TLS itself.
    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>>;
    /// Runs the client's one background task, and gives the runtime that has its timers.
    fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<Handle>;
    /// Whether it is the real machine, whose nodes outlast this process and must hear of its exit.
    fn is_machine(&self) -> bool {
        false
    }
}
