//! The real machine, as an [`Environment`].

mod baton;
mod lookups;
mod socket;
mod task;

use std::cell::RefCell;
use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};
use redis::ConnectionAddr;
use tokio::runtime::Handle;

use crate::environment::{Environment, Stream};
use crate::fork::{Origin, PerProcess};
use lookups::Lookups;
use socket::Socket;

#[derive(Default)]
pub(crate) struct System {
    lookups: PerProcess<Lookups>,
}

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
        // A forked child would go on with its parent's stream in `rand`'s own generator.
        fn seeded() -> (Origin, StdRng) {
            let rng = StdRng::try_from_rng(&mut SysRng).expect("the system has random numbers");
            (Origin::default(), rng)
        }
        thread_local!(static RNG: RefCell<(Origin, StdRng)> = RefCell::new(seeded()));
        RNG.with_borrow_mut(|rng| {
            if rng.0.is_inherited() {
                *rng = seeded();
            }
            rng.1.random()
        })
    }

    fn resolve(&self, host: &str) -> BoxFuture<'static, io::Result<Vec<String>>> {
        Box::pin(self.lookups.get_or_init(Lookups::default).resolve(host))
    }

    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        let address = address.clone();
        Box::pin(async move {
            let stream: Box<dyn Stream> = match address {
                ConnectionAddr::Tcp(host, port) => {
                    let stream = tokio::net::TcpStream::connect((host.as_str(), port)).await?;
                    stream.set_nodelay(true)?;
                    Box::new(Socket::new(stream))
                }
                #[cfg(unix)]
                ConnectionAddr::Unix(path) => {
                    Box::new(Socket::new(tokio::net::UnixStream::connect(path).await?))
                }
                _ => return Err(io::ErrorKind::Unsupported.into()),
            };
            Ok(stream)
        })
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<Handle> {
        task::spawn(task)
    }

    fn is_machine(&self) -> bool {
        true
    }
}
