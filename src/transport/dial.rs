//! Opening a stream to a server: its name is resolved each time, and its addresses are raced.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use redis::ConnectionAddr;
use tokio::time::{sleep, timeout};

use super::hedge::hedged;
use super::link::{BEAT, Transport};
use super::target::{Target, unreachable};
use crate::environment::Stream;
use crate::error::Problem;
use crate::settings::Settings;

/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);

/// Opens a stream, with TLS if `target` has it.
pub(super) async fn open_secure(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
) -> Result<Box<dyn Stream>, Problem> {
    let settings = &transport.settings;
    let stream = hedged(open(settings, at), BEAT, || open(settings, at)).await?;
    let secure = target.secure(stream, at, settings);
    // A plain port stays silent when it is sent a TLS greeting.
    let silence = |_| Problem::Handshake("no answer".into());
    timeout(2 * settings.node_timeout, secure).await.map_err(silence)?
}

/// Opens a plain stream to the first of a server's addresses that accepts one.
async fn open(settings: &Settings, server: &ConnectionAddr) -> Result<Box<dyn Stream>, Problem> {
    let connect = async |address: ConnectionAddr| {
        let stream = timeout(2 * settings.node_timeout, settings.env.connect(&address)).await;
        stream.map_err(|_| Problem::Timeout)?.map_err(unreachable)
    };
    let mut untried = resolve(settings, server).await?.into_iter();
    let mut racing = FuturesUnordered::new();
    let mut problem = Problem::Unresolved("it has no address".into());
    loop {
        racing.extend(untried.next().map(&connect));
        tokio::select! {
            biased;
            attempt = racing.next() => match attempt {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(latest)) => problem = latest,
                None => return Err(problem),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

async fn resolve(
    settings: &Settings,
    server: &ConnectionAddr,
) -> Result<Vec<ConnectionAddr>, Problem> {
    let ConnectionAddr::Tcp(host, port) = server else { return Ok(vec![server.clone()]) };
    match timeout(settings.connect_timeout, settings.env.resolve(host)).await {
        Ok(Ok(hosts)) => Ok(hosts.into_iter().map(|ip| ConnectionAddr::Tcp(ip, *port)).collect()),
        Ok(Err(error)) => Err(Problem::Unresolved(error.to_string())),
        Err(_) => Err(Problem::Unresolved("no answer within the connect timeout".into())),
    }
}
