//! A request for a lock, and its modifiers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::BoxFuture;
use smallvec::SmallVec;
use tracing::Instrument;

use super::Client;
use crate::error::{Error, Result, require};
use crate::lease::{Claims, Guard, Terms, Wish};
use crate::limits::{MAX_NAMES, MAX_PENDING};
use crate::token::{Key, Mode};
use crate::wait::obtain;

/// A checked request, as the code for each kind of lock gets it.
pub(super) struct Order {
    pub client: Arc<Client>,
    pub keys: SmallVec<[Key; 1]>,
    pub mode: Mode,
    pub terms: Terms,
    /// How long to wait for a holder.
    pub patience: Duration,
}

impl Order {
    pub fn wish(&self) -> Wish<'_> {
        let arrival = self.client.engine.cluster.shared.now();
        Wish { keys: &self.keys, mode: self.mode, terms: &self.terms, arrival }
    }

    pub async fn claims(&self, wish: &Wish<'_>) -> Result<Claims<'_>> {
        let Client { engine, lines, .. } = &*self.client;
        obtain(&engine.cluster, lines, wish, wish.arrival.saturating_add(self.patience)).await
    }

    pub fn guard(&self, claims: Claims<'_>) -> Guard {
        Guard::new(self.client.engine.clone(), claims, &self.terms)
    }

    /// Carries out the order in the plain way.
    pub async fn plain(&self) -> Result<Guard> {
        Ok(self.guard(self.claims(&self.wish()).await?))
    }
}

/// How one kind of lock carries out an order.
type Recipe<T> = Box<dyn FnOnce(Order) -> BoxFuture<'static, Result<T>> + Send + Sync>;

/// A request for a lock. Chain modifiers onto it, then await it.
///
/// # Errors
/// - [`Error::Held`] if it does not wait, or has waited its time, and someone has the resource.
/// - [`Error::NoQuorum`] if too few nodes vote: after about a second if it does not wait for a
///   holder, and otherwise after the [outage timeout](crate::Builder::outage_timeout).
/// - [`Error::TooSlow`] if the rounds keep outlasting the TTL.
/// - [`Error::NotALock`], [`Error::Invalid`] or [`Error::Overloaded`], at once.
///
/// # Cancel safety
/// Dropping the future leaves the queue and releases whatever the nodes had granted.
#[must_use = "a request does nothing until it is awaited"]
pub struct Acquire<T = Guard> {
    order: Result<Order>,
    recipe: Recipe<T>,
}

impl<T: 'static> Acquire<T> {
    pub(super) fn with_recipe<F: Future<Output = Result<T>> + Send + 'static>(
        client: &Arc<Client>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        mode: Mode,
        ttl: Duration,
        recipe: impl FnOnce(Order) -> F + Send + Sync + 'static,
    ) -> Self {
        let order = keys(client, names).map(|keys| Order {
            client: client.clone(),
            keys,
            mode,
            terms: Terms::new(ttl),
            patience: Duration::MAX,
        });
        Self { order, recipe: Box::new(|order| Box::pin(checked(order, recipe))) }
    }

    fn change(mut self, change: impl FnOnce(&mut Order)) -> Self {
        self.order.iter_mut().zip([change]).for_each(|(order, change)| change(order));
        self
    }

    /// Turns renewal off: the lease ends after its TTL, unless it is [extended](Guard::extend).
    pub fn fixed(self) -> Self {
        self.change(|order| order.terms.renew = false)
    }

    /// Gives up with [`Error::Held`] after waiting this long for a holder. A round that has begun
    /// is allowed to finish.
    pub fn wait_at_most(self, limit: Duration) -> Self {
        self.change(|order| order.patience = limit)
    }

    /// Ends the lease this long after the grant, whatever renews or extends it. That frees the
    /// resource from a holder that hangs.
    pub fn hold_at_most(self, limit: Duration) -> Self {
        self.change(|order| order.terms.at_most = Some(limit))
    }

    /// Leaves the key in place until this long after the grant, even if the guard goes sooner. A
    /// quick cron job then does not run again on a host that starts a moment later.
    pub fn hold_at_least(self, minimum: Duration) -> Self {
        self.change(|order| order.terms.at_least = minimum)
    }
}

impl Acquire {
    pub(crate) fn new(
        client: &Arc<Client>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        mode: Mode,
        ttl: Duration,
    ) -> Self {
        Self::with_recipe(client, names, mode, ttl, async |order| order.plain().await)
    }

    /// Takes the lock, runs `work` and releases. If the lock is lost first, `work` is cancelled.
    ///
    /// # Errors
    /// Those of awaiting the request, and [`Error::Lost`] if the lock did not last until `work`
    /// ended. Nodes that are away at the release are no error: the work was done under the lock.
    pub async fn run<R>(self, work: impl AsyncFnOnce(&Guard) -> R) -> Result<R> {
        let guard = self.await?;
        let result = tokio::select! {
            biased;
            () = guard.lost() => None,
            result = work(&guard) => Some(result),
        };
        let Some(result) = result else { return Err(guard.into_loss()) };
        match guard.release().await {
            Ok(()) | Err(Error::NoQuorum { .. }) => Ok(result),
            Err(error) => Err(error),
        }
    }
}

impl<T: Send + 'static> IntoFuture for Acquire<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        match self.order {
            Ok(order) => (self.recipe)(order),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }
}

impl<T> fmt::Debug for Acquire<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = self.order.as_ref().map(|order| (&order.keys, order.mode, order.terms));
        f.debug_tuple("Acquire").field(&order).finish()
    }
}

/// The keys for `names`, sorted and without repeats.
fn keys(
    client: &Client,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<SmallVec<[Key; 1]>> {
    let to_key = |name: &str| client.engine.cluster.shared.names.key(name);
    let mut keys = names
        .into_iter()
        .take(MAX_NAMES + 1)
        .map(|name| to_key(name.as_ref()))
        .collect::<Result<SmallVec<_>>>()?;
    require!((1..=MAX_NAMES).contains(&keys.len()), "lock_all takes from 1 to {MAX_NAMES} names");
    keys.sort_unstable();
    keys.dedup();
    Ok(keys)
}

/// What every acquisition goes through, whatever its kind.
async fn checked<T, F: Future<Output = Result<T>>>(
    mut order: Order,
    recipe: impl FnOnce(Order) -> F,
) -> Result<T> {
    let client = order.client.clone();
    let shared = &client.engine.cluster.shared;
    order.terms.settle(&shared.settings.drift)?;
    require!(!shared.settings.read_only, "a read-only client cannot take locks");
    client.engine.start()?;
    let others = client.pending.fetch_add(1, Ordering::Relaxed);
    scopeguard::defer! { client.pending.fetch_sub(1, Ordering::Relaxed); }
    let began = shared.now();
    let span = tracing::debug_span!("acquire", key = ?order.keys[0], mode = ?order.mode, ttl = ?order.terms.ttl);
    let result = if others < MAX_PENDING {
        recipe(order).instrument(span.clone()).await
    } else {
        Err(Error::Overloaded)
    };
    let waited = || shared.now().saturating_sub(began);
    span.in_scope(|| crate::telemetry::acquired(result.as_ref().err(), waited));
    result
}
