//! A test's handle on in-memory nodes.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, ProtocolVersion, RedisConnectionInfo};

use super::clock::Clock;
use super::world::{HOSTS, World};
use crate::error::{Error, Loss, Result};
use crate::keys::key;
use crate::{Builder, Guard, Redlock};

/// The TTL of [`Nodes::hold`].
pub(super) const HOLD_TTL: Duration = Duration::from_secs(30);

impl Redlock {
    /// A client with default settings, on three new nodes in this process. [`Nodes::of`] gives the
    /// test control of them.
    pub fn in_memory() -> Self {
        Nodes::new().client()
    }
}

/// Three nodes in this process. Clones are the same nodes.
#[derive(Clone)]
pub struct Nodes {
    world: Arc<World>,
    /// The settings of its clients, which have been checked.
    builder: Builder,
}

impl Nodes {
    /// New nodes, whose clients have default settings.
    pub fn new() -> Self {
        Self::on(Clock::current(), Builder::default())
    }

    /// New nodes, whose clients have the settings of `builder`, less its credentials and its
    /// `restart_delay`.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for a bad setting.
    pub fn with_builder(builder: Builder) -> Result<Self> {
        builder.check()?;
        Ok(Self::on(Clock::current(), builder))
    }

    pub(super) fn on(clock: Clock, mut builder: Builder) -> Self {
        let world = Arc::new(World::new(clock));
        builder.settings.env = world.clone();
        builder.settings.credentials = None;
        Self { world, builder: builder.assume_new().restart_delay(Duration::ZERO) }
    }

    /// The nodes of an in-memory client.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if it is a client of real nodes.
    pub fn of(redlock: &Redlock) -> Result<Self> {
        let settings = (*redlock.shared.settings).clone();
        let environment: Arc<dyn Any + Send + Sync> = settings.env.clone();
        let real = |_| Error::Invalid("this client is not from Redlock::in_memory".into());
        Ok(Self { world: environment.downcast().map_err(real)?, builder: Builder { settings } })
    }

    /// A further client, as another process would have.
    pub fn client(&self) -> Redlock {
        let redlock = self.builder.clone().build(HOSTS).expect("the settings were checked");
        self.world.add(redlock.shared.engine());
        redlock
    }

    /// Has a further client take `resource`, until the guard is dropped.
    ///
    /// # Errors
    /// Those of [`Redlock::lock`].
    pub async fn hold(&self, resource: impl AsRef<str>) -> Result<Guard> {
        self.client().lock(resource, HOLD_TTL).await
    }

    /// Ends every guard's lease on `resource` with [`Loss::Gone`], and frees it. The holders hear of
    /// that at once. Says whether there was any. For a detached lock, use [`Redlock::break_lock_now`].
    pub async fn lose(&self, resource: impl AsRef<str>) -> bool {
        let Ok(key) = key(&self.builder.settings.prefix, resource.as_ref()) else { return false };
        let mut holders = self.world.engines();
        holders.retain(|engine| engine.give_up(&key, Loss::Gone));
        for engine in &holders {
            engine.nodes.drain().await;
        }
        !holders.is_empty()
    }

    /// Cuts two of the three nodes off. Calls then fail with [`NoQuorum`](Error::NoQuorum) after their
    /// usual wait, and leases run out unless the quorum is [restored](Self::restore_quorum) in time.
    pub fn remove_quorum(&self) {
        self.world.nodes[1..].iter().for_each(|node| node.cut_off());
    }

    /// Brings the nodes back, with their data.
    pub fn restore_quorum(&self) {
        self.world.nodes.iter().for_each(|node| node.restore());
    }

    /// A connection to a further server, for the data that the [`store`](crate::store) helpers guard.
    /// All connections see the same data, whatever happens to the quorum.
    ///
    /// Besides the helpers it takes `GET`, `MGET`, `SET`, `SETEX`, `INCRBY`, `DECRBY`, `DEL`, `EXISTS`,
    /// `EXPIRE`, `PEXPIRE` and `PTTL`. A command that it lacks gives an error which says so.
    ///
    /// # Errors
    /// [`NoRuntime`](Error::NoRuntime) outside Tokio.
    pub async fn store(&self) -> Result<MultiplexedConnection> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let socket = self.world.store.connect().map_err(redis::RedisError::from)?;
        let login = RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3);
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&login, socket, config).await?;
        runtime.spawn(driver);
        Ok(connection)
    }
}

impl Default for Nodes {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nodes").finish_non_exhaustive()
    }
}
