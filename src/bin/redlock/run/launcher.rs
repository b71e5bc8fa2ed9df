//! The command's process, before it is the command. It starts up while the lock is being taken.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::channel::adopt;
use crate::exit::{self, Failure, Outcome};

pub const ROLE: &str = "--launcher";

const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Waits for a fencing token from the warden, and becomes the command.
pub fn main(mut args: impl Iterator<Item = OsString>) -> Outcome {
    // For when `redlock` and the warden are killed together.
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).map_err(io::Error::from)?;
    let token = io::read_to_string(adopt(args.next(), File::options().read(true))?)?;
    let Some(program) = args.next().filter(|_| !token.is_empty()) else {
        return Ok(exit::SYSTEM.into());
    };
    let error = Command::new(&program).args(args).env("REDLOCK_FENCING_TOKEN", token.trim()).exec();
    let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
    Err(Failure::new(status, format!("cannot run {program:?}: {error}")))
}
