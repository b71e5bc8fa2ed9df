//! Exit statuses, which follow `sysexits.h` and the shell.

use std::fmt::Display;
use std::process::ExitCode;

use redlock::Error;

use crate::args::with_flags;
use crate::output::say;

pub const PROBLEM: u8 = 1;
pub const USAGE: u8 = 2;
pub const NOT_A_LOCK: u8 = 65;
pub const NO_QUORUM: u8 = 69;
pub const LOST: u8 = 70;
pub const SYSTEM: u8 = 71;
pub const HELD: u8 = 75;

pub type Outcome = Result<ExitCode, Failure>;

/// A message for standard error, and the status to exit with.
#[derive(Debug)]
pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    pub fn report(self) -> ExitCode {
        say(self.message);
        self.status.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Held { .. } => Self::new(HELD, error),
            Error::NoQuorum { .. } => Self::new(NO_QUORUM, with_flags(error)),
            Error::TooSlow { .. } => Self::new(NO_QUORUM, error),
            Error::Lost { .. } => Self::new(LOST, error),
            Error::NotALock { .. } => Self::new(NOT_A_LOCK, error),
            Error::Invalid(_) => Self::usage(with_flags(error)),
            _ => Self::new(SYSTEM, error),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(SYSTEM, error)
    }
}
