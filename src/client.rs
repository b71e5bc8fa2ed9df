//! The client.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::admin::{
    self, Broken, Freeing, ListProgress, Prefixes, RepairProgress, Status, Survey, Watch, Watcher,
};
use crate::error::{Result, require};
use crate::holder::{ClientId, Holder};
use crate::keys::Mode;
use crate::lease::{Guard, Handle, Leases};
use crate::locks::{Acquire, Owner, Semaphore, Shared};
use crate::membership::{Health, Nodes};

/// A client of N independent Redis masters. Clones are cheap and share connections.
///
/// Its connections, renewals and repairs run on one thread of its own, so blocking work or an idle
/// runtime costs no lease. The thread ends when the last clone and the last guard are gone. Calls
/// may come from any Tokio runtime that has timers.
///
/// In a forked child it starts afresh, with its own thread, connections and identity.
#[derive(Clone)]
pub struct Redlock {
    pub(crate) shared: Arc<Shared>,
}

impl Redlock {
    fn leases(&self) -> Result<&Leases> {
        let engine = self.shared.engine();
        engine.enter()?;
        Ok(engine)
    }

    fn nodes(&self) -> Result<&Nodes> {
        Ok(&self.leases()?.nodes)
    }

    fn prefixes(&self) -> Result<Prefixes<'_>> {
        Ok(Prefixes { nodes: self.nodes()?, targets: &self.shared.targets })
    }

    /// Waits until a majority of nodes votes. Locking does this by itself; call it to fail early.
    ///
    /// # Errors
    /// [`NoQuorum`](crate::Error::NoQuorum) after the [outage timeout](crate::Builder::outage_timeout), or
    /// as soon as it is clear that a setting is wrong.
    pub async fn ready(&self) -> Result<()> {
        let nodes = self.nodes()?;
        nodes.majority(nodes.now() + nodes.settings.outage_timeout).await.map(drop)
    }

    /// Locks `resource`, waiting in order of arrival while it is held. The lease renews itself, so
    /// `ttl` is how long a crashed holder keeps others out. See [`Acquire`] for modifiers and errors.
    ///
    /// A task that already has `resource` waits for itself, and is warned of that through `tracing`
    /// after a second. An [`owner`](Self::owner) can take a lock again.
    pub fn lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.lock_all([resource], ttl)
    }

    /// Like [`lock`](Self::lock), but fails with [`Held`](crate::Error::Held) in place of waiting.
    /// Of callers that start at the same instant, one wins.
    pub fn try_lock(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.try_lock_all([resource], ttl)
    }

    /// Runs `work` under the lock, and cancels it if the lock is lost. To add modifiers, use
    /// [`Acquire::run`].
    ///
    /// ```no_run
    /// # async fn example(redlock: redlock::Redlock, ttl: std::time::Duration) -> redlock::Result<()> {
    /// let token = redlock.with_lock("report", ttl, async |guard| guard.fencing_token().await).await??;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`Acquire::run`].
    pub async fn with_lock<R>(
        &self,
        resource: impl AsRef<str>,
        ttl: Duration,
        work: impl AsyncFnOnce(&Guard) -> R,
    ) -> Result<R> {
        self.lock(resource, ttl).run(work).await
    }

    /// Locks all of `resources` or none, with one guard. They may come in any order and may repeat;
    /// callers with opposite orders do not deadlock.
    pub fn lock_all(
        &self,
        resources: impl IntoIterator<Item = impl AsRef<str>>,
        ttl: Duration,
    ) -> Acquire {
        Acquire::new(&self.shared, resources, Mode::Exclusive, ttl)
    }

    /// Like [`lock_all`](Self::lock_all), but never waits for a holder.
    pub fn try_lock_all(
        &self,
        resources: impl IntoIterator<Item = impl AsRef<str>>,
        ttl: Duration,
    ) -> Acquire {
        self.lock_all(resources, ttl).wait_at_most(Duration::ZERO)
    }

    /// Shares `resource` with other readers, and excludes [`lock`](Self::lock).
    ///
    /// A waiting writer holds back new readers, so a task that already reads must not wait to read
    /// the same resource again.
    pub fn read(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.read_all([resource], ttl)
    }

    /// Like [`read`](Self::read), for all of `resources` or none.
    pub fn read_all(
        &self,
        resources: impl IntoIterator<Item = impl AsRef<str>>,
        ttl: Duration,
    ) -> Acquire {
        Acquire::new(&self.shared, resources, Mode::Read, ttl)
    }

    /// Like [`read`](Self::read), but fails with [`Held`](crate::Error::Held) if a writer holds the
    /// resource or is waiting for it.
    pub fn try_read(&self, resource: impl AsRef<str>, ttl: Duration) -> Acquire {
        self.read(resource, ttl).wait_at_most(Duration::ZERO)
    }

    /// Takes up a lock of any kind that was [detached](Guard::detach), in this process or another. The
    /// resource is never free in between. The lease renews itself, takes the modifiers of
    /// [`Acquire`], and gets a new, higher fencing token.
    ///
    /// Of callers that resume one handle, at most one succeeds. To keep a permit's slot or an owner's
    /// right to re-enter, use [`Semaphore::resume`] or [`Owner::resume`].
    ///
    /// # Errors
    /// [`Lost`](crate::Error::Lost) if the handle has expired, was broken or has been used; whoever
    /// holds the resource by then is not affected. [`Invalid`](crate::Error::Invalid) if it is of
    /// another prefix. Otherwise those of [`Acquire`], after which the handle is worth another try.
    ///
    /// # Cancel safety
    /// Cancelling either leaves the handle as it was, or uses it up and releases the lock.
    pub fn resume(&self, handle: &Handle, ttl: Duration) -> Acquire {
        Acquire::resume(&self.shared, (handle, Ok(())), ttl, |guard, _| guard)
    }

    /// Like [`try_read`](Self::try_read), for all of `resources` or none.
    pub fn try_read_all(
        &self,
        resources: impl IntoIterator<Item = impl AsRef<str>>,
        ttl: Duration,
    ) -> Acquire {
        self.read_all(resources, ttl).wait_at_most(Duration::ZERO)
    }

    /// A new identity for reentrant locks.
    pub fn owner(&self) -> Owner {
        Owner::new(self.shared.clone())
    }

    /// The semaphore `name`, which has `permits` permits. Its name is a resource like any other:
    /// [`lock`](Self::lock) on it excludes all permits.
    pub fn semaphore(&self, name: impl AsRef<str>, permits: usize) -> Semaphore {
        Semaphore::new(self.shared.clone(), name.as_ref(), permits)
    }

    /// Each node's state, the reason for it, and its latency.
    pub async fn health(&self) -> Health {
        match self.nodes() {
            Ok(nodes) => nodes.health().await,
            Err(_) => self.shared.engine().nodes.last_health(),
        }
    }

    /// The [`health`](Self::health) of the nodes under every prefix that they are used under, and
    /// any rubbish in the library's own keys. It scans the nodes a page at a time, and changes nothing.
    ///
    /// # Errors
    /// [`Thread`](crate::Error::Thread). What is wrong with a node is in the result.
    pub async fn survey(&self) -> Result<Survey> {
        self.prefixes()?.survey().await
    }

    /// Waits until every node votes under this client's prefix; see [`Health::all_vote`]. A repair
    /// may take as long as it needs. Anything else gets the [outage timeout](crate::Builder::outage_timeout).
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) on a read-only client. What is wrong with a node is in the result.
    pub async fn repair(&self) -> Result<Health> {
        require!(!self.shared.settings.read_only, "a read-only client cannot repair its prefix");
        Ok(self.nodes()?.repaired().await)
    }

    /// Finds every prefix on the nodes, and [repairs](Self::repair) all but those in `skip`; see
    /// [`Survey::all_vote`]. It leaves alone those that it has no [`Access`](crate::Access) to.
    /// `progress` is called after the search, and after each prefix.
    ///
    /// It works through clients of its own. So a [read-only](crate::Builder::read_only) client can
    /// call it, and then does not set the nodes up under a prefix that nobody uses.
    ///
    /// # Errors
    /// [`Thread`](crate::Error::Thread). What is wrong with a node is in the result.
    ///
    /// # Cancel safety
    /// Any client goes on from where it stopped.
    pub async fn repair_all(
        &self,
        skip: &[&str],
        progress: impl FnMut(RepairProgress),
    ) -> Result<Survey> {
        self.prefixes()?.repair(skip, progress).await
    }

    /// Who holds `resource`, who waits for it, and what each node has. It changes nothing.
    ///
    /// # Errors
    /// [`NoQuorum`](crate::Error::NoQuorum) unless a majority answers, and while a recovery waits for
    /// a client that may hold it.
    pub async fn status(&self, resource: impl AsRef<str>) -> Result<Status> {
        admin::status(self.nodes()?, resource.as_ref()).await
    }

    /// The status of every resource that this library has locked under the prefix, by name. It
    /// scans the nodes a page at a time, and changes nothing.
    ///
    /// # Errors
    /// [`NoQuorum`](crate::Error::NoQuorum) unless a majority answers, and while a recovery waits for
    /// a client, whose locks the nodes may not show.
    pub async fn list(&self) -> Result<Vec<Status>> {
        self.list_matching("*", |_| {}).await
    }

    /// Like [`list`](Self::list), for the names that match `pattern`, which is a glob as Redis has
    /// them: `*`, `?`, `[a-z]`, and `\` before a character that is meant as it is. `progress` is called
    /// after each step of the scan.
    ///
    /// # Errors
    /// [`NoQuorum`](crate::Error::NoQuorum) unless a majority answers.
    pub async fn list_matching(
        &self,
        pattern: impl AsRef<str>,
        progress: impl FnMut(ListProgress),
    ) -> Result<Vec<Status>> {
        admin::list(self.nodes()?, pattern.as_ref(), progress).await
    }

    /// Follows who holds `resource`, as followers do to find their leader. It changes nothing.
    ///
    /// It looks four times a second, so it can miss a shorter hold. What it says is news and no proof:
    /// only a guard is that.
    ///
    /// ```no_run
    /// # async fn example(redlock: redlock::Redlock) -> redlock::Result<()> {
    /// let mut leaders = redlock.watch("leader");
    /// loop {
    ///     let holders = leaders.changed().await?;
    ///     println!("now at {:?}", holders.first().map(|leader| &leader.label));
    /// }
    /// # }
    /// ```
    pub fn watch(&self, resource: impl AsRef<str>) -> Watch {
        let start = (self.clone(), Watcher::new(resource.as_ref()));
        Watch(Box::pin(futures::stream::unfold(start, |(client, mut watcher)| async {
            let holders = async { watcher.next(client.nodes()?).await }.await;
            Some((holders, (client, watcher)))
        })))
    }

    /// Ends the leases on `resource` safely. Their renewal is refused from now on, and the resource
    /// is free once their validity has run out or their holders have let go.
    ///
    /// # Errors
    /// [`NotALock`](crate::Error::NotALock) if the key is not one of this library's locks, or
    /// [`NoQuorum`](crate::Error::NoQuorum).
    pub async fn break_lock(&self, resource: impl AsRef<str>) -> Result<Broken> {
        admin::break_leases(self.leases()?, resource.as_ref(), Freeing::AtExpiry).await
    }

    /// Like [`break_lock`](Self::break_lock), but frees the resource at once. **A holder that is
    /// still running takes the lock for its own until its next renewal**, and may pass it to another
    /// of its tasks, so there can be two.
    ///
    /// # Errors
    /// As for [`break_lock`](Self::break_lock).
    pub async fn break_lock_now(&self, resource: impl AsRef<str>) -> Result<Broken> {
        admin::break_leases(self.leases()?, resource.as_ref(), Freeing::Now).await
    }

    /// Ends a recovery's wait for a client that is known to be dead, and says which process that was.
    /// **If it is only stalled or cut off, its locks can then have a second holder.**
    /// [`Problem::Awaiting`](crate::Problem::Awaiting) and [`Health::awaited`] give the id.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if no recovery is waiting for it, or
    /// [`NoQuorum`](crate::Error::NoQuorum).
    pub async fn forget(&self, client: ClientId) -> Result<Holder> {
        self.nodes()?.forget(client).await
    }

    /// Makes the listed nodes the whole deployment, with no lease lost and no call failed.
    ///
    /// To grow, first give every client the longer list. To shrink, call it with the shorter list,
    /// and give the clients that afterwards. It also brings back a listed node that was replaced.
    ///
    /// # Errors
    /// [`WouldStrand`](crate::Error::WouldStrand) while clients are running that lack one of these
    /// nodes. [`Invalid`](crate::Error::Invalid) if the list has under half of the present nodes.
    /// [`NoQuorum`](crate::Error::NoQuorum) unless every listed node answers.
    ///
    /// # Cancel safety
    /// It has then either changed nothing, or is finished by any client.
    pub async fn resize(&self) -> Result<()> {
        self.nodes()?.resize().await
    }

    /// Makes the listed nodes that answer a new deployment, keeping the locks that they have. It is
    /// for after losing too many for good. It does nothing if this is the deployment's list and a
    /// majority votes.
    ///
    /// Stop the clients that have the old list first, and the nodes that the new list leaves out.
    ///
    /// # Errors
    /// [`WouldStrand`](crate::Error::WouldStrand) while the nodes show locks or clients of a
    /// deployment that has other nodes than these. [`NoQuorum`](crate::Error::NoQuorum) unless a
    /// majority of the listed nodes answers, if one that is away may have the only copy of a lease, or
    /// while a recovery waits for a holder.
    pub async fn reset(&self) -> Result<()> {
        let nodes = self.nodes()?;
        nodes.refuse_to_strand().await?;
        nodes.reset().await
    }

    /// Like [`reset`](Self::reset), whoever is using the nodes. Clients with the old list stop
    /// working. **A lease that lives only on nodes outside this list is forgotten**, and can then
    /// have a second holder.
    ///
    /// # Errors
    /// [`NoQuorum`](crate::Error::NoQuorum) unless a majority of the listed nodes answers.
    pub async fn force_reset(&self) -> Result<()> {
        self.nodes()?.reset().await
    }

    /// Waits until the releases of guards dropped so far have reached the nodes that answer. The
    /// client stays usable.
    ///
    /// A return from `main` or a call of `exit` does the same, for up to a second. Call this before
    /// `exec` or any other end, or those locks stay until their TTL, and a recovery in that time
    /// waits for this client.
    pub async fn shutdown(&self) {
        if let Ok(leases) = self.leases() {
            leases.leave().await;
        }
    }
}

impl fmt::Debug for Redlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.shared.targets.iter().map(|target| &target.address).collect();
        f.debug_struct("Redlock").field("nodes", &nodes).finish_non_exhaustive()
    }
}
