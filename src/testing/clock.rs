//! Whose time the nodes and their clients keep.

use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::environment::Environment;
use crate::system::System;

/// A clock, and the place where tasks run whose timers follow it.
#[derive(Clone)]
pub(super) enum Clock {
    /// A runtime's, from a moment on. It may be paused.
    Runtime(Handle, Instant),
    /// The machine's. Each client has its own thread.
    System,
}

impl Clock {
    /// That of the present runtime, if there is one.
    pub fn current() -> Self {
        Handle::try_current().map_or(Self::System, |runtime| Self::Runtime(runtime, Instant::now()))
    }

    pub fn now(&self) -> Duration {
        match self {
            Self::Runtime(runtime, origin) => {
                // A guard may be on another thread, where Tokio would give the real time.
                let _clock = runtime.enter();
                // The client takes zero for "long ago", as it is on a machine that has booted.
                origin.elapsed() + Duration::from_secs(3600)
            }
            Self::System => System::default().now(),
        }
    }

    pub fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<Handle> {
        match self {
            Self::Runtime(runtime, _) => {
                runtime.spawn(task);
                Ok(runtime.clone())
            }
            Self::System => System::default().spawn(task),
        }
    }
}
