//! The same locks for programs with no runtime.
//!
//! A client's background thread, which talks to the nodes and renews leases, starts with its first
//! call. Calls block the calling thread, so async code should use [`crate::Redlock`].
//!
//! ```no_run
//! let redlock = redlock::blocking::Redlock::new(["redis://a", "redis://b", "redis://c"])?;
//! let guard = redlock.lock("stock:42", std::time::Duration::from_secs(10)).wait()?;
//! guard.release()?;
//! # Ok::<(), redlock::Error>(())
//! ```

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::locks::release_after_work;
use crate::{Broken, Builder, Config, Handle, Health, RepairProgress, Result, Status, Survey};

/// Runs calls for a client and all that it gave out. It goes last of them, and its drop waits until
/// their releases are out, so that a program which simply returns from `main` leaves no key behind.
#[derive(Debug)]
struct Runtime(Option<crate::Redlock>);

impl Runtime {
    fn block_on<T>(&self, future: impl IntoFuture<Output = T>) -> T {
        // The call's timers run on the client's thread. If that cannot start, the call says so.
        let runtime = self.0.as_ref().and_then(|client| client.shared.engine().start().ok());
        let _context = runtime.map(|runtime| runtime.enter());
        // Unlike `Handle::block_on`, this does not panic on a thread of another runtime.
        futures::executor::block_on(tokio::task::coop::unconstrained(future.into_future()))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let finished = self.0.take().and_then(|client| client.shared.engine().finished());
        if let Some(finished) = finished {
            finished.wait();
        }
    }
}

/// Defines methods that block on the async methods of the same name.
macro_rules! blocking {
    ($owner:literal: $($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        #[doc = concat!("Blocks on [`", $owner, "::", stringify!($name), "`](crate::", $owner, "::", stringify!($name), ").")]
        pub fn $name(&self, $($argument: $type),*) -> $output {
            self.runtime.block_on(self.inner.$name($($argument),*))
        }
    )+};
}

/// Defines methods that start a request, as the async methods of the same name do.
macro_rules! requests {
    ($owner:literal: $($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        #[doc = concat!("See [`", $owner, "::", stringify!($name), "`](crate::", $owner, "::", stringify!($name), ").")]
        pub fn $name(&self, $($argument: $type),*) -> $output {
            Acquire { inner: self.inner.$name($($argument),*), runtime: self.runtime.clone() }
        }
    )+};
}

/// The blocking form of [`crate::Redlock`].
#[derive(Clone, Debug)]
pub struct Redlock {
    pub(crate) inner: crate::Redlock,
    runtime: Arc<Runtime>,
}

impl Redlock {
    /// A client with default settings.
    ///
    /// # Errors
    /// As for [`Self::with_builder`].
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::with_builder(Builder::default(), urls)
    }

    /// A client with the settings of `builder`.
    ///
    /// # Errors
    /// As for [`Builder::build`].
    pub fn with_builder(
        builder: Builder,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        builder.build(urls).map(Self::around)
    }

    /// See [`crate::Redlock::from_env`].
    pub fn from_env() -> Result<Self> {
        crate::Redlock::from_env().map(Self::around)
    }

    /// A client with the nodes and settings of `config`.
    ///
    /// # Errors
    /// As for [`Config::build`].
    pub fn with_config(config: &Config) -> Result<Self> {
        config.build().map(Self::around)
    }

    /// `inner` must have no clone, since the last drop waits for its task to end.
    pub(crate) fn around(inner: crate::Redlock) -> Self {
        Self { runtime: Arc::new(Runtime(Some(inner.clone()))), inner }
    }

    /// Runs `work` under the lock. To add modifiers, use `run` on a request.
    ///
    /// # Errors
    /// [`Lost`](crate::Error::Lost) if the lock did not last until `work` ended, or those of the request.
    pub fn with_lock<R>(
        &self,
        resource: impl AsRef<str>,
        ttl: Duration,
        work: impl FnOnce(&Guard) -> R,
    ) -> Result<R> {
        self.lock(resource, ttl).run(work)
    }

    requests! { "Redlock":
        lock(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        try_lock(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        lock_all(resources: impl IntoIterator<Item = impl AsRef<str>>, ttl: Duration) -> Acquire;
        try_lock_all(resources: impl IntoIterator<Item = impl AsRef<str>>, ttl: Duration) -> Acquire;
        read(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        read_all(resources: impl IntoIterator<Item = impl AsRef<str>>, ttl: Duration) -> Acquire;
        try_read(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        try_read_all(resources: impl IntoIterator<Item = impl AsRef<str>>, ttl: Duration) -> Acquire;
        resume(handle: &Handle, ttl: Duration) -> Acquire;
    }

    blocking! { "Redlock":
        ready() -> Result<()>;
        health() -> Health;
        survey() -> Result<Survey>;
        repair() -> Result<Health>;
        repair_all(skip: &[&str], progress: impl FnMut(RepairProgress)) -> Result<Survey>;
        status(resource: impl AsRef<str>) -> Result<Status>;
        list() -> Result<Vec<Status>>;
        list_matching(pattern: impl AsRef<str>, progress: impl FnMut(crate::ListProgress)) -> Result<Vec<Status>>;
        break_lock(resource: impl AsRef<str>) -> Result<Broken>;
        break_lock_now(resource: impl AsRef<str>) -> Result<Broken>;
        forget(client: crate::ClientId) -> Result<crate::Holder>;
        resize() -> Result<()>;
        reset() -> Result<()>;
        force_reset() -> Result<()>;
        shutdown() -> ();
    }

    /// See [`crate::Redlock::watch`].
    pub fn watch(&self, resource: impl AsRef<str>) -> Watch {
        Watch { inner: self.inner.watch(resource), runtime: self.runtime.clone() }
    }

    /// A new identity for reentrant locks.
    pub fn owner(&self) -> Owner {
        Owner { inner: self.inner.owner(), runtime: self.runtime.clone() }
    }

    /// See [`crate::Redlock::semaphore`].
    pub fn semaphore(&self, name: impl AsRef<str>, permits: usize) -> Semaphore {
        Semaphore { inner: self.inner.semaphore(name, permits), runtime: self.runtime.clone() }
    }
}

/// The blocking form of [`crate::Watch`]. Each item is what [`crate::Watch::changed`] gives.
#[derive(Debug)]
#[must_use = "a watch does nothing until it is iterated"]
pub struct Watch {
    inner: crate::Watch,
    runtime: Arc<Runtime>,
}

impl Iterator for Watch {
    type Item = Result<Vec<crate::Holder>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.runtime.block_on(self.inner.changed()))
    }
}

/// The blocking form of [`crate::Owner`].
#[derive(Clone, Debug)]
pub struct Owner {
    inner: crate::Owner,
    runtime: Arc<Runtime>,
}

impl Owner {
    requests! { "Owner":
        lock(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        try_lock(resource: impl AsRef<str>, ttl: Duration) -> Acquire;
        resume(handle: &Handle, ttl: Duration) -> Acquire;
    }
}

/// The blocking form of [`crate::Semaphore`].
#[derive(Clone, Debug)]
pub struct Semaphore {
    inner: crate::Semaphore,
    runtime: Arc<Runtime>,
}

impl Semaphore {
    requests! { "Semaphore":
        acquire(ttl: Duration) -> Acquire<crate::Permit>;
        try_acquire(ttl: Duration) -> Acquire<crate::Permit>;
        resume(handle: &Handle, ttl: Duration) -> Acquire<crate::Permit>;
    }
}

/// The blocking form of [`crate::Acquire`]. Chain modifiers onto it, then call `wait`.
#[derive(Debug)]
#[must_use = "a request does nothing until `wait` is called"]
pub struct Acquire<T = crate::Guard> {
    inner: crate::Acquire<T>,
    runtime: Arc<Runtime>,
}

impl<T: 'static> Acquire<T> {
    /// See [`crate::Acquire::label`].
    pub fn label(self, label: impl AsRef<str>) -> Self {
        Self { inner: self.inner.label(label), ..self }
    }

    /// See [`crate::Acquire::fixed`].
    pub fn fixed(self) -> Self {
        Self { inner: self.inner.fixed(), ..self }
    }

    /// See [`crate::Acquire::wait_at_most`].
    pub fn wait_at_most(self, limit: Duration) -> Self {
        Self { inner: self.inner.wait_at_most(limit), ..self }
    }

    /// See [`crate::Acquire::hold_at_most`].
    pub fn hold_at_most(self, limit: Duration) -> Self {
        Self { inner: self.inner.hold_at_most(limit), ..self }
    }

    /// See [`crate::Acquire::hold_at_least`].
    pub fn hold_at_least(self, minimum: Duration) -> Self {
        Self { inner: self.inner.hold_at_least(minimum), ..self }
    }
}

impl Acquire {
    /// Blocks until the lock is granted.
    ///
    /// # Errors
    /// Those of [`crate::Acquire`].
    pub fn wait(self) -> Result<Guard> {
        Ok(Guard { inner: self.runtime.block_on(self.inner)?, runtime: self.runtime })
    }

    /// Takes the lock, runs `work` and releases. Blocking work cannot be cancelled, so check
    /// [`validity`](Guard::validity) between its steps.
    ///
    /// # Errors
    /// As for [`crate::Acquire::run`].
    pub fn run<R>(self, work: impl FnOnce(&Guard) -> R) -> Result<R> {
        let guard = self.wait()?;
        let result = work(&guard);
        guard.release_after_work().map(|()| result)
    }
}

impl Acquire<crate::Permit> {
    /// Blocks until a permit is granted.
    ///
    /// # Errors
    /// Those of [`crate::Semaphore::acquire`].
    pub fn wait(self) -> Result<Permit> {
        let permit = self.runtime.block_on(self.inner)?;
        Ok(Permit {
            slot: permit.slot(),
            guard: Guard { inner: permit.into(), runtime: self.runtime },
        })
    }

    /// Takes a permit, runs `work` and releases.
    ///
    /// # Errors
    /// As for [`crate::Acquire::run`].
    pub fn run<R>(self, work: impl FnOnce(&Permit) -> R) -> Result<R> {
        let permit = self.wait()?;
        let result = work(&permit);
        permit.guard.release_after_work().map(|()| result)
    }
}

/// The blocking form of [`crate::Guard`]. Dropping it releases the lock in the background.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    inner: crate::Guard,
    runtime: Arc<Runtime>,
}

impl Guard {
    /// See [`crate::Guard::validity`].
    pub fn validity(&self) -> Duration {
        self.inner.validity()
    }

    /// See [`crate::Guard::resources`].
    pub fn resources(&self) -> Vec<String> {
        self.inner.resources()
    }

    /// See [`crate::Guard::loss`].
    pub fn loss(&self) -> Option<crate::Loss> {
        self.inner.loss()
    }

    blocking! { "Guard":
        extend(ttl: Duration) -> Result<()>;
        fencing_token() -> Result<u64>;
        lost() -> ();
    }

    /// Blocks on [`crate::Guard::release`].
    pub fn release(self) -> Result<()> {
        self.runtime.block_on(self.inner.release())
    }

    fn release_after_work(self) -> Result<()> {
        self.runtime.block_on(release_after_work(self.inner))
    }

    /// Blocks on [`crate::Guard::detach`].
    pub fn detach(self, ttl: Duration) -> Result<Handle> {
        self.runtime.block_on(self.inner.detach(ttl))
    }
}

/// The blocking form of [`crate::Permit`].
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
pub struct Permit {
    guard: Guard,
    slot: usize,
}

impl Permit {
    /// See [`crate::Permit::slot`].
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Blocks on [`crate::Permit::release`].
    pub fn release(self) -> Result<()> {
        self.guard.release()
    }

    /// Blocks on [`crate::Permit::detach`].
    pub fn detach(self, ttl: Duration) -> Result<Handle> {
        self.guard.detach(ttl)
    }
}

impl Deref for Permit {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
