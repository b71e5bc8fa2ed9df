//! The settings that name a file. Errors leave out its path, where someone may have put the password
//! or the key itself.

use std::io;
use std::path::PathBuf;

use crate::builder::Builder;
use crate::credentials::Credentials;
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct File {
    /// The name under which the user gave it.
    pub setting: String,
    pub path: PathBuf,
}

impl File {
    /// Has `builder` take the password from this file, for each connection.
    pub fn provide_password(&self, builder: Builder) -> Result<Builder> {
        let (file, first) = (self.clone(), self.password()?);
        // A pipe, such as the shell makes of <(command), can be read only once.
        let is_file = file.path.is_file();
        Ok(builder.credentials(move |_| {
            std::future::ready(if is_file { file.password() } else { Ok(first.clone()) })
        }))
    }

    fn password(&self) -> Result<Credentials> {
        let text = std::fs::read_to_string(&self.path).map_err(|error| self.unreadable(&error))?;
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
        let read = |file: &File| std::fs::read(&file.path).map_err(|error| file.unreadable(&error));
        let mut tls = crate::Tls::default();
        if let Some(ca) = &self.ca {
            tls = tls.ca(read(ca)?);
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
                tls = tls.client_certificate(read(cert)?, read(key.as_ref().unwrap_or(cert))?);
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
