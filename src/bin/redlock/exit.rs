//! Exit statuses, which follow `sysexits.h` and the shell.

use std::fmt::Display;
use std::process::ExitCode;

use redlock::Error;

use crate::output::say;
use crate::words;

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
    message: Option<String>,
}

impl Failure {
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: Some(message.to_string()) }
    }

    pub fn silent(status: u8) -> Self {
        Self { status, message: None }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    pub fn report(self) -> ExitCode {
        self.message.into_iter().for_each(say);
        self.status.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Held { .. } | Error::WouldStrand { .. } => HELD,
            Error::NoQuorum { .. } | Error::TooSlow { .. } => NO_QUORUM,
            Error::Lost { .. } => LOST,
            Error::NotALock { .. } => NOT_A_LOCK,
            Error::Invalid(_) => USAGE,
            _ => SYSTEM,
        };
        Self::new(status, words::error(&error))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(SYSTEM, error)
    }
}
