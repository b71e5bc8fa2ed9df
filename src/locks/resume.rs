//! Resuming a detached lock.
//!
//! Callers with the same handle first take an ordinary lock on a key of that handle's own, the
//! *claim*. It bears only on progress: without it, rivals could split the votes on their receipts,
//! and none would succeed. Those who come second then find the handle used.

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::acquire::Acquire;
use super::shared::{Client, Shared};
use crate::error::{Error, Result, require};
use crate::keys::Mode;
use crate::lease::{Guard, Handle, Request, Resumption, Terms};
use crate::settings::BRIEFLY;

/// The longest that a caller which dies with the claim holds up the others.
const CLAIM_TTL: Duration = Duration::from_secs(5);

impl<T: 'static> Acquire<T> {
    /// A request to resume `handle`, if it `fits` the caller, whose guard goes through `finish`.
    pub(crate) fn resume(
        shared: &Arc<Shared>,
        (handle, fits): (&Handle, Result<()>),
        ttl: Duration,
        finish: impl FnOnce(Guard, &Request) -> T + Send + Sync + 'static,
    ) -> Self {
        let own = handle.clone();
        let run = async move |client: Arc<Client>, request: Request| {
            Ok(finish(resume(&client, &own, &request).await?, &request))
        };
        let request = Self::of_kind(shared, handle.resources(), handle.mode(), ttl, run);
        request.unless(fits.and_then(|()| check_prefix(shared, handle)))
    }
}

fn check_prefix(shared: &Shared, handle: &Handle) -> Result<()> {
    let (theirs, ours) = (handle.prefix(), &shared.settings.prefix);
    require!(
        theirs == ours,
        "the handle is of the prefix {theirs:?}, and this client has {ours:?}"
    );
    Ok(())
}

async fn resume(client: &Client, handle: &Handle, request: &Request) -> Result<Guard> {
    let resumption = Resumption { engine: &client.engine, handle, request };
    let nodes = &client.engine.nodes;
    let outage = request.patience.min(nodes.settings.outage_timeout).max(BRIEFLY);
    let mut claim = take_claim(client, handle, request).await?;
    let mut retry = nodes.retry(nodes.now() + outage);
    loop {
        let view = nodes.majority(retry.deadline).await?;
        match resumption.inherit(&view).await {
            Ok(heir) if claim.loss().is_some() => {
                drop((heir, claim));
                claim = take_claim(client, handle, request).await?;
            }
            Ok(heir) => {
                if let Some(guard) = resumption.commit(heir).await? {
                    return Ok(guard);
                }
            }
            Err(error @ Error::Lost { .. }) => return Err(error),
            // What a dead caller or a missed release has left goes by itself, as does the handle.
            Err(Error::Held { .. }) if nodes.now() < request.deadline() => {
                retry.deadline = nodes.now() + outage;
                retry.pause().await;
            }
            Err(error) => retry.after(error).await?,
        }
    }
}

async fn take_claim(client: &Client, handle: &Handle, request: &Request) -> Result<Guard> {
    let claim = Request {
        keys: smallvec![handle.own_key(&client.engine.nodes.names, "claim")],
        mode: Mode::Exclusive,
        terms: Terms::new(request.terms.ttl.min(CLAIM_TTL)),
        label: request.label.clone(),
        ..*request
    };
    client.lock(&claim).await.map_err(|mut error| {
        if let Error::Held { resource, .. } | Error::TooSlow { resource, .. } = &mut error {
            resource.clone_from(&handle.resources()[0]);
        }
        error
    })
}
