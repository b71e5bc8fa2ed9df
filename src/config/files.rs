//! The settings that name a file. Errors leave out its path, where someone may have put the password
//! or the key itself.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::builder::Builder;
use crate::credentials::Credentials;
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct File {
    /// The name under which the user gave it.
    pub setting: String,
    path: PathBuf,
    /// What it held, if it is a pipe such as the shell makes of `<(command)`.
    piped: Arc<OnceLock<Vec<u8>>>,
}

impl File {
    pub fn new(setting: &str, path: &OsStr) -> Self {
        Self { setting: setting.into(), path: path.into(), piped: Arc::default() }
    }

    /// Reads a file afresh, and a pipe only once.
    fn read(&self) -> Result<Vec<u8>> {
        if let Some(bytes) = self.piped.get() {
            return Ok(bytes.clone());
        }
        let is_file = self.path.is_file();
        let bytes = std::fs::read(&self.path).map_err(|error| self.unreadable(&error))?;
        Ok(if is_file { bytes } else { self.piped.get_or_init(|| bytes).clone() })
    }

    /// Has `builder` take the password from this file, for each connection.
    pub fn provide_password(&self, builder: Builder) -> Result<Builder> {
        self.password()?;
        let file = self.clone();
        Ok(builder.credentials(move |_| std::future::ready(file.password())))
    }

    fn password(&self) -> Result<Credentials> {
        let text = io::read_to_string(&*self.read()?).map_err(|error| self.unreadable(&error))?;
        let line =
            text.trim_start_matches('\u{feff}').lines().next().filter(|line| !line.is_empty());
        line.map(Credentials::new)
            .ok_or_else(|| Error::Invalid(format!("the {} is empty", self.name())))
    }

    fn unreadable(&self, error: &io::Error) -> Error {
        Error::Invalid(format!("cannot read the {}: {error}", self.name()))
    }

    fn name(&self) -> String {
        let says_file = self.setting.to_ascii_lowercase().ends_with("file");
        format!("{}{}", self.setting, if says_file { "" } else { " file" })
    }
}

#[derive(Clone, Default)]
pub(super) struct TlsFiles {
    pub ca: Option<File>,
    pub cert: Option<File>,
    pub key: Option<File>,
    pub server_name: Option<String>,
}

impl TlsFiles {
    #[cfg(feature = "tls")]
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        let mut tls = crate::Tls::default();
        if let Some(ca) = &self.ca {
            tls = tls.ca(ca.read()?);
        }
        if let Some(name) = &self.server_name {
            tls = tls.server_name(name);
        }
        match (&self.cert, &self.key) {
            (None, None) => {}
            (None, Some(File { setting, .. })) => {
                let cert =
                    setting.replace("key", "cert").replace("Key", "Cert").replace("KEY", "CERT");
                return Err(Error::Invalid(format!("{setting} needs {cert}")));
            }
            (Some(cert), key) => {
                tls = tls.client_certificate(cert.read()?, key.as_ref().unwrap_or(cert).read()?);
            }
        }
        Ok(builder.tls(tls))
    }

    #[cfg(not(feature = "tls"))]
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        let files = [&self.ca, &self.cert, &self.key].into_iter().flatten();
        let server_name = self.server_name.as_ref().map(|_| "tls_server_name");
        match files.map(|file| &*file.setting).chain(server_name).next() {
            Some(setting) => Err(Error::Invalid(format!("{setting} needs the tls feature"))),
            None => Ok(builder),
        }
    }
}
