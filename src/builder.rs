//! Settings for a client.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};

use crate::client::Redlock;
use crate::credentials::Credentials;
use crate::error::{Result, require};
use crate::limits::{MAX_NAME_BYTES, check_duration, check_label};
use crate::locks::Shared;
use crate::quorum::Drift;
use crate::settings::Settings;
use crate::transport::targets;

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const LEAST_NODE_TIMEOUT: Duration = Duration::from_millis(2);

/// Makes a [`Redlock`] with settings other than the defaults.
///
/// ```
/// let redlock = redlock::Redlock::builder()
///     .prefix("shop:")
///     .label("checkout")
///     .build(["redis://a", "redis://b", "redis://c"])?;
/// # Ok::<(), redlock::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
}

impl Redlock {
    /// A client with default settings, for URLs such as `redis://user:password@host:6379/0`,
    /// `rediss://host`, `unix:///run/redis.sock`, `redis+sentinel://s1,s2,s3/mymaster` or
    /// `redis+cluster://a:7000,b:7000`. An item may also be `host:port`, or a whole list with commas
    /// or white space. It never blocks, and needs no runtime yet.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) for a bad URL, or too few or too many nodes.
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::builder().build(urls)
    }

    /// Starts a client with other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Goes before every key that the client touches, its own included. Empty by default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// Is shown, with the host and process id, to whoever asks who holds a lock.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.settings.label = label.into();
        self
    }

    /// How long a node may be silent before it counts as down: 500 ms by default. Each stage of
    /// connecting may take twice as long. No call waits for a silent minority.
    pub fn node_timeout(mut self, timeout: Duration) -> Self {
        self.settings.node_timeout = timeout;
        self
    }

    /// How long a node's name may take to resolve, and the [provider](Self::credentials) to answer:
    /// 5 s each by default. A call waits for that if it needs the node.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// How long a call that waits for holders also waits for a majority: 5 s by default.
    pub fn outage_timeout(mut self, timeout: Duration) -> Self {
        self.settings.outage_timeout = timeout;
        self
    }

    /// What is taken off each lease for clocks that run at different rates: `factor` of its TTL,
    /// plus `fixed`. The default is 0.01 and 2 ms.
    pub fn drift(mut self, factor: f64, fixed: Duration) -> Self {
        self.settings.drift = Drift { factor, fixed };
        self
    }

    /// The pauses between retries double from `min` to `max`, with jitter: 2 ms to 200 ms by
    /// default.
    pub fn backoff(mut self, min: Duration, max: Duration) -> Self {
        self.settings.backoff = (min, max);
        self
    }

    /// When a majority of nodes has lost data at once, grants nothing for this long. That also
    /// covers a stalled holder of which no node and no client knows. Give every client the longest
    /// TTL in use. New nodes look the same as wiped ones, so the first lock on them waits too.
    pub fn restart_delay(mut self, delay: Duration) -> Self {
        self.settings.restart_delay = delay;
        self
    }

    /// Takes empty nodes for new ones when this client first meets them, and so skips the 2 s that
    /// holders are given to put their locks back. It is for tests on fresh servers. A client that
    /// starts just after all nodes were wiped can then be granted a lock that is held.
    pub fn assume_new(mut self) -> Self {
        self.settings.assume_new = true;
        self
    }

    /// Ignores evictions, so that a node votes even while it keeps evicting. An evicted lock can then
    /// give two holders. Nodes that merely can evict do not need this: they vote safely by default.
    pub fn allow_eviction(mut self) -> Self {
        self.settings.allow_eviction = true;
        self
    }

    /// Lets nodes vote that refuse `INFO`. On those, eviction, a restart from a snapshot, a failover,
    /// and one server listed with two database numbers go unnoticed, and each can give two holders.
    pub fn allow_missing_info(mut self) -> Self {
        self.settings.allow_missing_info = true;
        self
    }

    /// Makes a client that changes nothing on any node: it neither locks nor repairs. It is for
    /// [`health`](Redlock::health), [`status`](Redlock::status) and [`list`](Redlock::list). The
    /// one exception is [`repair_all`](Redlock::repair_all).
    pub fn read_only(mut self) -> Self {
        self.settings.read_only = true;
        self
    }

    /// Gets the password from `provider`, in place of the URL. It is given the node's address, and is
    /// asked on every connect, and again before a token [expires](Credentials::expires_in).
    ///
    /// It runs on a thread of the client's, in a Tokio runtime. If it fails, panics or hangs, its last
    /// answer is used while the node accepts that. Its errors are logged and shown in
    /// [`Problem::Credentials`](crate::Problem::Credentials), so they must have no secrets.
    ///
    /// ```
    /// use redlock::{Credentials, Redlock};
    ///
    /// let from_file = |_node| async { std::fs::read_to_string("password").map(Credentials::new) };
    /// let redlock = Redlock::builder().credentials(from_file).build(["redis://locker@a"])?;
    /// # Ok::<(), redlock::Error>(())
    /// ```
    pub fn credentials<F, E>(
        mut self,
        provider: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: fmt::Display,
    {
        let provider = move |node| provider(node).map_err(|error| error.to_string()).boxed();
        self.settings.credentials = Some(Arc::new(provider));
        self
    }

    /// The certificates for `rediss://` nodes.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.settings.tls = tls;
        self
    }

    /// Replaces the clock, randomness, network and task spawner.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub fn environment(mut self, environment: Arc<dyn crate::environment::Environment>) -> Self {
        self.settings.env = environment;
        self
    }

    /// Makes the client. It never blocks. Inside a Tokio runtime it starts connecting in the
    /// background; outside one, the first call does.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) for a bad URL, a bad setting, or too few or many nodes.
    pub fn build(self, urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Redlock> {
        self.check()?;
        let settings = self.settings;
        let targets = targets(urls, &settings)?;
        let shared = Arc::new(Shared::new(settings, targets));
        if tokio::runtime::Handle::try_current().is_ok() {
            // If this fails, so does the first call.
            let _ = shared.engine().start();
        }
        Ok(Redlock { shared })
    }

    /// Checks the settings.
    pub(crate) fn check(&self) -> Result<()> {
        let settings = &self.settings;
        let Settings { prefix, label, drift, backoff, .. } = settings;
        require!(
            prefix.len() <= MAX_NAME_BYTES,
            "the prefix must be at most {MAX_NAME_BYTES} bytes"
        );
        check_label(label)?;
        require!(
            (0.0..=0.5).contains(&drift.factor),
            "the drift factor must be from 0 to 0.5, not {}",
            drift.factor
        );
        for (name, value, least) in [
            ("node_timeout", settings.node_timeout, LEAST_NODE_TIMEOUT),
            ("connect_timeout", settings.connect_timeout, MILLISECOND),
            ("outage_timeout", settings.outage_timeout, Duration::ZERO),
            ("restart_delay", settings.restart_delay, Duration::ZERO),
            ("the fixed part of drift", drift.fixed, Duration::ZERO),
            ("the shortest back-off", backoff.0, MILLISECOND),
            ("the longest back-off", backoff.1, backoff.0),
        ] {
            check_duration(name, value, least)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("prefix", &self.settings.prefix).finish_non_exhaustive()
    }
}
