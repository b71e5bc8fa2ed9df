//! What a client is configured with, and the defaults.

use std::sync::Arc;
use std::time::Duration;

use crate::credentials::Provider;
use crate::environment::Environment;
use crate::quorum::Drift;
use crate::system::System;
use crate::time::Moment;

/// How long a call that does not wait for a holder keeps trying to reach a majority.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(900);

/// How long the nodes stay out after a majority has lost its data, so that running holders can
/// say that they are there.
pub(crate) const PAUSE: Duration = Duration::from_secs(2);

/// The default node timeout. Under it a silent server is given up well within the pause.
pub(crate) const NODE_TIMEOUT: Duration = Duration::from_millis(500);

/// A client's settings. [`Builder`](crate::Builder) describes each.
#[derive(Clone)]
pub(crate) struct Settings {
    pub prefix: String,
    pub label: String,
    pub node_timeout: Duration,
    pub connect_timeout: Duration,
    pub outage_timeout: Duration,
    pub drift: Drift,
    pub backoff: (Duration, Duration),
    pub restart_delay: Duration,
    pub allow_eviction: bool,
    pub allow_missing_info: bool,
    pub assume_new: bool,
    pub read_only: bool,
    pub credentials: Option<Provider>,
    #[cfg(feature = "tls")]
    pub tls: crate::tls::Tls,
    pub env: Arc<dyn Environment>,
}

impl Settings {
    /// Reads the client's clock.
    pub fn now(&self) -> Moment {
        Moment::ORIGIN + self.env.now()
    }

    /// How long a first answer from a node is waited for: its name and the credentials may each take
    /// the connect timeout, and the stream, TLS and the greeting two node timeouts each.
    pub fn contact_timeout(&self) -> Duration {
        2 * self.connect_timeout + 6 * self.node_timeout
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            prefix: String::new(),
            label: String::new(),
            node_timeout: NODE_TIMEOUT,
            connect_timeout: Duration::from_secs(5),
            outage_timeout: Duration::from_secs(5),
            drift: Drift::default(),
            backoff: (Duration::from_millis(2), Duration::from_millis(200)),
            restart_delay: Duration::ZERO,
            allow_eviction: false,
            allow_missing_info: false,
            assume_new: false,
            read_only: false,
            credentials: None,
            #[cfg(feature = "tls")]
            tls: crate::tls::Tls::default(),
            env: Arc::new(System::default()),
        }
    }
}
