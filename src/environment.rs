//! The one seam through which a client gets time, randomness, byte streams and its task, so that a
//! simulator can run the real code. Sleeps go to Tokio, whose clock can be paused.

use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use redis::ConnectionAddr;
use tokio::io::{AsyncRead, AsyncWrite};

/// A byte stream to a node.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Everything that a client takes from the world around it.
pub trait Environment: Send + Sync + 'static {
    /// The time since some fixed moment. It never steps, and it runs during suspend.
    fn now(&self) -> Duration;
    /// Unpredictable bits.
    fn random(&self) -> u128;
    /// Opens a plain stream; the client adds TLS itself.
    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>>;
    /// Runs the client's one background task.
    fn spawn(&self, task: BoxFuture<'static, ()>);
}

/// The real machine.
pub(crate) struct System;

impl Environment for System {
    #[cfg(unix)]
    fn now(&self) -> Duration {
        use rustix::time::{ClockId, clock_gettime};
        // `Instant` stops during suspend on Linux and macOS. These clocks do not.
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let time = clock_gettime(ClockId::Boottime);
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let time = clock_gettime(ClockId::Monotonic);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    #[cfg(not(unix))]
    fn now(&self) -> Duration {
        use std::{sync::LazyLock, time::Instant};
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        ORIGIN.elapsed()
    }

    fn random(&self) -> u128 {
        rand::random()
    }

    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        let address = address.clone();
        Box::pin(async move {
            let stream: Box<dyn Stream> = match address {
                ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                    let stream = tokio::net::TcpStream::connect((host.as_str(), port)).await?;
                    stream.set_nodelay(true)?;
                    Box::new(stream)
                }
                #[cfg(unix)]
                ConnectionAddr::Unix(path) => {
                    Box::new(tokio::net::UnixStream::connect(path).await?)
                }
                _ => return Err(io::ErrorKind::Unsupported.into()),
            };
            Ok(stream)
        })
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(task);
        }
    }
}
