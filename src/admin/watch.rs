//! Following who holds a resource.
//!
//! It polls. A grant is a plain `SET`, which tells nobody, and an expiry is no command at all.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::time::sleep;

use super::status::Reading;
use crate::error::{Error, Result};
use crate::holder::Holder;
use crate::keys::key;
use crate::membership::Nodes;

const POLL: Duration = Duration::from_millis(250);

/// The holders of a resource, each time they change. [`Redlock::watch`](crate::Redlock::watch) makes
/// one. It is also a `Stream` of what [`changed`](Self::changed) gives, and never ends.
#[must_use = "a watch does nothing until it is polled"]
pub struct Watch(pub(crate) BoxStream<'static, Result<Vec<Holder>>>);

impl Watch {
    /// The holders, in order: at once on the first call, and after that when they differ from the
    /// last that were given. There are none if the resource is free.
    ///
    /// # Errors
    /// [`NoQuorum`](Error::NoQuorum) each time that the nodes have been away for the
    /// [outage timeout](crate::Builder::outage_timeout). The watch goes on, and the next holders
    /// that it sees count as a change. [`Invalid`](Error::Invalid) for a bad name.
    ///
    /// # Cancel safety
    /// It can be cancelled and called again at will.
    pub async fn changed(&mut self) -> Result<Vec<Holder>> {
        match self.next().await {
            Some(holders) => holders,
            None => std::future::pending().await,
        }
    }
}

impl Stream for Watch {
    type Item = Result<Vec<Holder>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

/// What a watch knows between two changes.
pub(crate) struct Watcher {
    resource: String,
    has_looked: bool,
    /// The holders last given, unless an error has been given since.
    given: Option<Vec<Holder>>,
}

impl Watcher {
    pub fn new(resource: &str) -> Self {
        Self { resource: resource.to_owned(), has_looked: false, given: None }
    }

    pub async fn next(&mut self, nodes: &Nodes) -> Result<Vec<Holder>> {
        let (mut doubtful, mut answered) = (None, nodes.now());
        loop {
            if std::mem::replace(&mut self.has_looked, true) {
                sleep(POLL).await;
            }
            let (holders, is_sure) = match self.look(nodes).await {
                Ok(sighting) => sighting,
                Err(Error::NoQuorum { .. })
                    if nodes.now() < answered + nodes.settings.outage_timeout =>
                {
                    continue;
                }
                Err(error) => {
                    self.given = None;
                    return Err(error);
                }
            };
            answered = nodes.now();
            let seen_twice = doubtful.replace(holders.clone()).as_ref() == Some(&holders);
            if (is_sure || seen_twice) && self.given.as_ref() != Some(&holders) {
                return Ok(self.given.insert(holders).clone());
            }
        }
    }

    /// The holders, and whether that is certain. With a node away, a failed attempt can look like a
    /// lease, and with one under repair a lease can look like a failed attempt.
    async fn look(&self, nodes: &Nodes) -> Result<(Vec<Holder>, bool)> {
        let keys = [key(&nodes.names.prefix, &self.resource)?];
        let answers = nodes.read(&keys).await?;
        let view = nodes.view();
        let leases = Reading::without_tombstones(nodes).describe(&keys[0], &answers, 0).leases;
        let was_held = self.given.as_ref().is_some_and(|holders| !holders.is_empty());
        if was_held && leases.is_empty() && !view.has_majority() {
            // The nodes have lost their data, and the holder may be about to put its lease back.
            return Err(nodes.no_quorum(&view, &[]));
        }
        let is_sure = leases.iter().all(|lease| lease.nodes >= view.majority())
            && (!was_held || view.voters().len() == answers.iter().flatten().count());
        let mut holders: Vec<Holder> = leases.into_iter().map(|lease| lease.holder).collect();
        holders.sort_unstable();
        Ok((holders, is_sure))
    }
}
