//! Where a node is, and how to open a stream to it.

use std::io;

use redis::{ConnectionInfo, IntoConnectionInfo};

use crate::environment::Stream;
use crate::error::{Error, Problem, Result, require};
use crate::settings::Settings;

/// A node's parsed URL.
pub(crate) struct Target {
    /// Names the node in errors and in marks. It has no credentials.
    pub address: String,
    pub(super) info: ConnectionInfo,
    #[cfg(feature = "tls")]
    tls: Option<crate::tls::Connector>,
}

impl Target {
    /// Parses the URL at `position` in the list. An error never repeats the URL, which may hold a
    /// password in a place where no parser would look for one.
    pub fn parse(position: usize, url: &str, settings: &Settings) -> Result<Self> {
        let number = position + 1;
        let info = url.trim().into_connection_info().map_err(|error| {
            let lacks_tls = !cfg!(feature = "tls") && url.trim().starts_with("rediss:");
            let hint = if lacks_tls { "; rediss:// needs the tls feature" } else { "" };
            Error::Invalid(format!(
                "the URL of node {number} is not valid ({error}); \
                 the form is redis://[user:password@]host[:port][/database]{hint}"
            ))
        })?;
        let login = info.redis_settings();
        require!(
            !url.contains('@')
                || login.username().or(login.password()).is_some()
                || url.contains("unix:"),
            "the URL of node {number} has an @ but no credentials; percent-encode any / ? or # in the password"
        );
        let secure = matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. });
        require!(
            !secure || cfg!(feature = "tls"),
            "node {number} has a rediss:// URL, which needs the tls feature"
        );
        #[cfg(not(feature = "tls"))]
        let _ = settings;
        Ok(Self {
            address: match info.redis_settings().db() {
                0 => info.addr().to_string(),
                database => format!("{}/{database}", info.addr()),
            },
            #[cfg(feature = "tls")]
            tls: settings.tls.connector(info.addr())?,
            info,
        })
    }

    pub(super) async fn open(&self, settings: &Settings) -> Result<Box<dyn Stream>, Problem> {
        settings.env.connect(self.info.addr()).await.map_err(unreachable)
    }

    /// Adds TLS, if the URL asks for it.
    pub(super) async fn secure(&self, stream: Box<dyn Stream>) -> Result<Box<dyn Stream>, Problem> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.secure(stream).await;
        }
        Ok(stream)
    }

    /// Whether the URL asks for TLS.
    pub(super) fn is_secure(&self) -> bool {
        matches!(self.info.addr(), redis::ConnectionAddr::TcpTls { .. })
    }
}

pub(super) fn unreachable(error: io::Error) -> Problem {
    Problem::Unreachable(error.to_string())
}
