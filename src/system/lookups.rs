//! Looking names up. A lookup takes a thread, and goes on after its caller has given up. So only so
//! many run for one name, or a resolver that hangs would use up the threads that other names need.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

/// Enough to go on trying four times a second until a resolver has given up on the first.
const AT_ONCE: usize = 48;

#[derive(Default)]
pub(super) struct Lookups(Mutex<HashMap<String, Arc<Semaphore>>>);

impl Lookups {
    pub fn resolve(&self, host: &str) -> impl Future<Output = io::Result<Vec<String>>> + use<> {
        self.resolve_with(host, |host| Ok((host, 0).to_socket_addrs()?.map(ip).collect()))
    }

    fn resolve_with(
        &self,
        host: &str,
        look_up: fn(&str) -> io::Result<Vec<String>>,
    ) -> impl Future<Output = io::Result<Vec<String>>> + use<> {
        let (host, mut rooms) = (host.to_owned(), self.0.lock());
        rooms.retain(|_, room| Arc::strong_count(room) > 1);
        let room =
            rooms.entry(host.clone()).or_insert_with(|| Semaphore::new(AT_ONCE).into()).clone();
        async move {
            if host.parse::<IpAddr>().is_ok() {
                return Ok(vec![host]);
            }
            let permit = room.acquire_owned().await;
            spawn_blocking(move || {
                let _permit = permit;
                look_up(&host)
            })
            .await?
        }
    }
}

fn ip(address: SocketAddr) -> String {
    match address {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
        _ => address.ip().to_string(),
    }
}

#[tokio::test]
async fn lookups_that_hang_and_are_given_up_hold_up_only_their_own_name() {
    use futures::FutureExt;
    static RESOLVER: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());
    let (lookups, stuck) = (Lookups::default(), RESOLVER.write().await);
    for _ in 0..1_000 {
        let hangs = |_: &str| {
            drop(RESOLVER.blocking_read());
            Ok(Vec::new())
        };
        assert!(lookups.resolve_with("stuck", hangs).now_or_never().is_none());
    }
    let other = lookups.resolve_with("other", |host| Ok(vec![host.into()]));
    let other = tokio::time::timeout(std::time::Duration::from_secs(20), other).await;
    drop(stuck);
    assert_eq!(other.unwrap().unwrap(), ["other"]);
}
