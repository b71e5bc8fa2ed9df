//! The same for tests of programs that use [`redlock::blocking`](crate::blocking). These nodes keep
//! real time.

use super::clock::Clock;
use super::nodes::HOLD_TTL;
use crate::blocking::{Guard, Redlock};
use crate::{Builder, Result};

impl Redlock {
    /// A client with default settings, on three new nodes in this process. [`Nodes::of`] gives the
    /// test control of them.
    pub fn in_memory() -> Self {
        Nodes::new().client()
    }
}

/// The blocking form of [`super::Nodes`].
#[derive(Clone, Debug)]
pub struct Nodes(super::Nodes);

impl Nodes {
    /// See [`super::Nodes::new`].
    pub fn new() -> Self {
        Self(super::Nodes::on(Clock::System, Builder::default()))
    }

    /// See [`super::Nodes::with_builder`].
    pub fn with_builder(builder: Builder) -> Result<Self> {
        builder.check()?;
        Ok(Self(super::Nodes::on(Clock::System, builder)))
    }

    /// See [`super::Nodes::of`].
    pub fn of(redlock: &Redlock) -> Result<Self> {
        super::Nodes::of(&redlock.inner).map(Self)
    }

    /// See [`super::Nodes::client`].
    pub fn client(&self) -> Redlock {
        Redlock::around(self.0.client())
    }

    /// Blocks on [`super::Nodes::hold`].
    pub fn hold(&self, resource: impl AsRef<str>) -> Result<Guard> {
        self.client().lock(resource, HOLD_TTL).wait()
    }

    /// Blocks on [`super::Nodes::lose`].
    pub fn lose(&self, resource: impl AsRef<str>) -> bool {
        futures::executor::block_on(tokio::task::coop::unconstrained(self.0.lose(resource)))
    }

    /// See [`super::Nodes::remove_quorum`].
    pub fn remove_quorum(&self) {
        self.0.remove_quorum();
    }

    /// See [`super::Nodes::restore_quorum`].
    pub fn restore_quorum(&self) {
        self.0.restore_quorum();
    }
}

impl Default for Nodes {
    fn default() -> Self {
        Self::new()
    }
}
