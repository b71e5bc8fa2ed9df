//! A request for a lock, and its modifiers.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::BoxFuture;
use smallvec::SmallVec;
use tracing::Instrument;

use super::shared::{Client, Shared};
use crate::error::{Error, Result, require};
use crate::keys::{Key, Mode, key};
use crate::lease::{Guard, Request, Terms};
use crate::limits::{MAX_NAMES, MAX_PENDING, check_label};
use crate::membership::Nodes;
use crate::time::Moment;

/// How one kind of lock carries out a request.
type Run<T> = Box<dyn FnOnce(Arc<Shared>, Request) -> BoxFuture<'static, Result<T>> + Send + Sync>;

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
    shared: Arc<Shared>,
    request: Result<Request>,
    run: Run<T>,
}

impl<T: 'static> Acquire<T> {
    /// A request that `run` carries out, once it has been checked.
    pub(super) fn of_kind<F: Future<Output = Result<T>> + Send + 'static>(
        shared: &Arc<Shared>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        mode: Mode,
        ttl: Duration,
        run: impl FnOnce(Arc<Client>, Request) -> F + Send + Sync + 'static,
    ) -> Self {
        let request = keys(&shared.settings.prefix, names).map(|keys| Request {
            keys,
            mode,
            terms: Terms::new(ttl),
            label: None,
            arrival: Moment::ORIGIN,
            patience: Duration::MAX,
        });
        let run: Run<T> = Box::new(|shared, request| Box::pin(checked(shared, request, run)));
        Self { shared: shared.clone(), request, run }
    }

    fn change(mut self, change: impl FnOnce(&mut Request)) -> Self {
        if let Ok(request) = &mut self.request {
            change(request);
        }
        self
    }

    /// Makes it fail as `check` did, if that failed.
    pub(super) fn unless(self, check: Result<()>) -> Self {
        Self { request: check.and(self.request), ..self }
    }

    /// Shows `label` to whoever asks who holds the lock, in place of the
    /// [client's](crate::Builder::label): a leader's address, say, or the id of a request. It has at
    /// most 128 bytes.
    pub fn label(self, label: impl AsRef<str>) -> Self {
        let label = label.as_ref();
        self.unless(check_label(label)).change(|request| request.label = Some(label.into()))
    }

    /// Turns renewal off: the lease ends after its TTL, unless it is [extended](Guard::extend).
    pub fn fixed(self) -> Self {
        self.change(|request| request.terms.renew = false)
    }

    /// Gives up with [`Error::Held`] after waiting this long for a holder. A round that has begun
    /// is allowed to finish.
    pub fn wait_at_most(self, limit: Duration) -> Self {
        self.change(|request| request.patience = limit)
    }

    /// Ends the lease this long after the grant, whatever renews or extends it. That frees the
    /// resource from a holder that hangs.
    pub fn hold_at_most(self, limit: Duration) -> Self {
        self.change(|request| request.terms.at_most = Some(limit))
    }

    /// Leaves the key in place until this long after the grant, even if the guard goes sooner. A
    /// quick cron job then does not run again on a host that starts a moment later.
    pub fn hold_at_least(self, minimum: Duration) -> Self {
        self.change(|request| request.terms.at_least = minimum)
    }
}

impl Acquire {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        mode: Mode,
        ttl: Duration,
    ) -> Self {
        Self::of_kind(shared, names, mode, ttl, async |client, request| client.lock(&request).await)
    }
}

impl<T: Borrow<Guard> + Into<Guard> + Send + 'static> Acquire<T> {
    /// Takes the lock or permit, runs `work` and releases. If it is lost first, `work` is cancelled.
    ///
    /// Write `work` as `async |guard| { … }`. The compiler refuses `|guard| async { … }`, with
    /// "implementation of `AsyncFnOnce` is not general enough" or "type annotations needed".
    ///
    /// # Errors
    /// Those of awaiting the request, and [`Error::Lost`] if the lock did not last until `work`
    /// ended. Nodes that are away at the release are no error: the work was done under the lock.
    pub async fn run<R>(self, work: impl AsyncFnOnce(&T) -> R) -> Result<R> {
        let held = self.await?;
        let guard: &Guard = held.borrow();
        let result = tokio::select! {
            biased;
            () = guard.lost() => None,
            result = work(&held) => Some(result),
        };
        let guard: Guard = held.into();
        let Some(result) = result else { return Err(guard.into_loss()) };
        release_after_work(guard).await.map(|()| result)
    }
}

/// Releases the lock of work that has ended, and fails if it did not last that long.
pub(crate) async fn release_after_work(guard: Guard) -> Result<()> {
    match guard.release().await {
        Err(Error::NoQuorum { .. }) => Ok(()),
        outcome => outcome,
    }
}

impl<T: Send + 'static> IntoFuture for Acquire<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        match self.request {
            Ok(request) => (self.run)(self.shared, request),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }
}

impl<T> fmt::Debug for Acquire<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let request =
            self.request.as_ref().map(|request| (&request.keys, request.mode, request.terms));
        f.debug_tuple("Acquire").field(&request).finish()
    }
}

/// The keys for `names`, sorted and without repeats.
fn keys(
    prefix: &str,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<SmallVec<[Key; 1]>> {
    let mut keys = SmallVec::new();
    for name in names.into_iter().take(MAX_NAMES + 1) {
        keys.push(key(prefix, name.as_ref())?);
    }
    require!((1..=MAX_NAMES).contains(&keys.len()), "lock_all takes from 1 to {MAX_NAMES} names");
    keys.sort_unstable();
    keys.dedup();
    Ok(keys)
}

/// What every acquisition goes through, whatever its kind.
async fn checked<T, F: Future<Output = Result<T>>>(
    shared: Arc<Shared>,
    mut request: Request,
    run: impl FnOnce(Arc<Client>, Request) -> F,
) -> Result<T> {
    let (settings, client) = (&shared.settings, shared.client());
    request.terms.settle(&settings.drift)?;
    require!(!settings.read_only, "a read-only client cannot take locks");
    client.engine.enter()?;
    let others = client.pending.fetch_add(1, Ordering::Relaxed);
    scopeguard::defer! { client.pending.fetch_sub(1, Ordering::Relaxed); }
    let began = settings.now();
    request.arrival = began;
    let span = tracing::debug_span!("acquire", key = ?request.keys[0], mode = ?request.mode, ttl = ?request.terms.ttl);
    let result = if others < MAX_PENDING {
        let run = async {
            if !request.patience.is_zero() && request.deadline() != Moment::NEVER {
                discount_start(&client.engine.nodes, &mut request).await?;
            }
            run(client.clone(), request).await
        };
        run.instrument(span.clone()).await
    } else {
        Err(Error::Overloaded)
    };
    let waited = || settings.now().since(began);
    span.in_scope(|| crate::telemetry::acquired(result.as_ref().err(), waited));
    result
}

/// Waits out first contact or a founding, and adds that time to a limited wait, which is for holders.
async fn discount_start(nodes: &Nodes, request: &mut Request) -> Result<()> {
    if !nodes.is_starting() {
        return Ok(());
    }
    match nodes.majority(Moment::ORIGIN).await {
        Ok(_) => request.patience += nodes.now().since(request.arrival),
        // An outage is ridden out like any other, for as long as the caller wants.
        Err(_) if nodes.now() < request.deadline() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
