//! Settings from a file, the environment or a command line. All three are read by the same code.

mod deserialize;
mod files;
mod value;

use std::ffi::OsStr;
use std::fmt;
use std::time::Duration;

use crate::builder::{Builder, LEAST_NODE_TIMEOUT, MILLISECOND};
use crate::client::Redlock;
use crate::error::{Error, Result};
use files::{File, TlsFiles};
use value::Slot;
pub use value::parse_duration;

/// A client's nodes and settings. It deserializes with serde, as a part of your own configuration.
///
/// | setting | value |
/// |---|---|
/// | `nodes` | what [`Redlock::new`] takes: a list, or one string |
/// | `prefix`, `label` | text |
/// | `password_file` | a file whose first line is the password, read again for every connection |
/// | `node_timeout`, `connect_timeout`, `outage_timeout`, `restart_delay` | [durations](parse_duration) |
/// | `drift_factor`, `drift_fixed`, `backoff_min`, `backoff_max` | a number, and three durations |
/// | `tls_ca`, `tls_cert`, `tls_key`, `tls_server_name` | three PEM files and a name; they need the `tls` feature |
/// | `assume_new`, `allow_eviction`, `allow_missing_info` | `true` or `false`, `yes` or `no`, `on` or `off`, `1` or `0` |
///
/// [`Builder`] describes each. In the environment they are `REDLOCK_NODES`, `REDLOCK_NODE_TIMEOUT`, and
/// so on. An unknown setting in a file is an error. Neither errors nor `Debug` show a password.
///
/// ```
/// #[derive(Debug, serde::Deserialize)]
/// struct Service {
///     locks: redlock::Config,
/// }
///
/// let text = r#"{ "locks": { "nodes": ["a:6379", "b:6379", "c:6379"], "node_timeout": "250ms" } }"#;
/// let service: Service = serde_json::from_str(text)?;
/// let redlock = service.locks.build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Config {
    nodes: Option<Vec<String>>,
    prefix: Option<String>,
    label: Option<String>,
    password_file: Option<File>,
    node_timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
    outage_timeout: Option<Duration>,
    restart_delay: Option<Duration>,
    drift_factor: Option<f64>,
    drift_fixed: Option<Duration>,
    backoff_min: Option<Duration>,
    backoff_max: Option<Duration>,
    tls: TlsFiles,
    assume_new: Option<bool>,
    allow_eviction: Option<bool>,
    allow_missing_info: Option<bool>,
}

impl Redlock {
    /// A client for the nodes in `REDLOCK_NODES`, with the settings in the command's other variables.
    /// [`Config`] lists them.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid), which names the variable.
    pub fn from_env() -> Result<Self> {
        Config::from_env()?.build()
    }
}

impl Config {
    /// The settings in the environment. A variable that is empty counts as unset.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid), which names the variable.
    pub fn from_env() -> Result<Self> {
        Self::default().or_env()
    }

    /// Takes the settings that this lacks from the environment.
    ///
    /// # Errors
    /// As for [`from_env`](Self::from_env).
    pub fn or_env(mut self) -> Result<Self> {
        for (name, slot) in self.slots().into_iter().filter(|(_, slot)| !slot.is_set()) {
            let variable = format!("REDLOCK_{}", name.to_ascii_uppercase());
            if let Some(value) = std::env::var_os(&variable).filter(|value| !slot.is_blank(value)) {
                slot.set(&variable, &value)?;
            }
        }
        Ok(self)
    }

    /// Gives one setting its value, as text. The `name` may be written `node_timeout`, `nodeTimeout` or
    /// `--node-timeout`, and errors use it as it is given.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for an unknown setting or a bad value.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<()> {
        self.slot(name)?.set(name, value.as_ref())
    }

    /// Like [`set`](Self::set), unless the setting has a value already.
    ///
    /// # Errors
    /// As for [`set`](Self::set).
    pub fn or(mut self, name: &str, value: impl AsRef<OsStr>) -> Result<Self> {
        let slot = self.slot(name)?;
        if !slot.is_set() {
            slot.set(name, value.as_ref())?;
        }
        Ok(self)
    }

    /// The nodes, for [`Builder::build`].
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if none is given.
    pub fn nodes(&self) -> Result<&[String]> {
        let names_one = |list: &String| list.contains(|c: char| c != ',' && !c.is_whitespace());
        self.nodes.as_deref().filter(|lists| lists.iter().any(names_one)).ok_or_else(|| {
            let hint = "set REDLOCK_NODES or the setting `nodes`, such as a:6379,b:6379,c:6379";
            Error::Invalid(format!("no nodes are given; {hint}"))
        })
    }

    /// What goes before every key.
    pub fn prefix(&self) -> &str {
        self.prefix.as_deref().unwrap_or_default()
    }

    /// A builder with these settings, to which a program can add its own. It reads the files.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if a file cannot be read.
    pub fn builder(&self) -> Result<Builder> {
        let mut builder = self.tls.apply(Builder::default())?;
        if let Some(file) = &self.password_file {
            builder = file.provide_password(builder)?;
        }
        let settings = &mut builder.settings;
        replace(&mut settings.prefix, &self.prefix);
        replace(&mut settings.label, &self.label);
        replace(&mut settings.node_timeout, &self.node_timeout);
        replace(&mut settings.connect_timeout, &self.connect_timeout);
        replace(&mut settings.outage_timeout, &self.outage_timeout);
        replace(&mut settings.restart_delay, &self.restart_delay);
        replace(&mut settings.drift.factor, &self.drift_factor);
        replace(&mut settings.drift.fixed, &self.drift_fixed);
        replace(&mut settings.backoff.0, &self.backoff_min);
        replace(&mut settings.backoff.1, &self.backoff_max);
        replace(&mut settings.assume_new, &self.assume_new);
        replace(&mut settings.allow_eviction, &self.allow_eviction);
        replace(&mut settings.allow_missing_info, &self.allow_missing_info);
        Ok(builder)
    }

    /// Makes the client.
    ///
    /// # Errors
    /// Those of [`nodes`](Self::nodes), [`builder`](Self::builder) and [`Builder::build`].
    pub fn build(&self) -> Result<Redlock> {
        self.builder()?.build(self.nodes()?)
    }

    fn slots(&mut self) -> [(&'static str, Slot<'_>); 19] {
        [
            ("nodes", Slot::Nodes(&mut self.nodes)),
            ("prefix", Slot::Text(&mut self.prefix)),
            ("label", Slot::Text(&mut self.label)),
            ("password_file", Slot::File(&mut self.password_file)),
            ("node_timeout", Slot::Span(&mut self.node_timeout, LEAST_NODE_TIMEOUT)),
            ("connect_timeout", Slot::Span(&mut self.connect_timeout, MILLISECOND)),
            ("outage_timeout", Slot::Span(&mut self.outage_timeout, Duration::ZERO)),
            ("restart_delay", Slot::Span(&mut self.restart_delay, Duration::ZERO)),
            ("drift_factor", Slot::Number(&mut self.drift_factor)),
            ("drift_fixed", Slot::Span(&mut self.drift_fixed, Duration::ZERO)),
            ("backoff_min", Slot::Span(&mut self.backoff_min, MILLISECOND)),
            ("backoff_max", Slot::Span(&mut self.backoff_max, MILLISECOND)),
            ("tls_ca", Slot::File(&mut self.tls.ca)),
            ("tls_cert", Slot::File(&mut self.tls.cert)),
            ("tls_key", Slot::File(&mut self.tls.key)),
            ("tls_server_name", Slot::Text(&mut self.tls.server_name)),
            ("assume_new", Slot::Switch(&mut self.assume_new)),
            ("allow_eviction", Slot::Switch(&mut self.allow_eviction)),
            ("allow_missing_info", Slot::Switch(&mut self.allow_missing_info)),
        ]
    }

    fn slot(&mut self, name: &str) -> Result<Slot<'_>> {
        let letters = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
        let slots = self.slots();
        let known = slots.each_ref().map(|(known, _)| *known).join(", ");
        let slot = slots.into_iter().find(|(known, _)| letters(known) == letters(name));
        slot.map(|(_, slot)| slot).ok_or_else(|| {
            // A URL may have been put where a name belongs.
            let name = if name.contains([':', '@']) { "a URL".into() } else { format!("{name:?}") };
            Error::Invalid(format!("{name} is not a setting; they are {known}"))
        })
    }
}

fn replace<T: Clone>(default: &mut T, given: &Option<T>) {
    given.iter().for_each(|given| default.clone_from(given));
}

/// Shows the settings that are given. It leaves out the URLs and the files' paths, where a password
/// may be.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Config");
        for (name, slot) in self.clone().slots().iter().filter(|(_, slot)| slot.is_set()) {
            fields.field(name, slot);
        }
        fields.finish()
    }
}
