//! What the three processes say to each other, and the pipes that carry it.

use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::time::ClockId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe::Receiver;

/// From `redlock` to the warden. Moments are on the clock of [`now`].
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start the command. It is to get SIGTERM when only `grace` is left.
    Start { token: u64, grace: Duration, valid_until: Duration },
    /// The lock was renewed, or lost.
    ValidUntil(Duration),
    /// Begin the grace now.
    Terminate,
    /// Pass on a signal. One from the terminal has already reached the whole process group.
    Signal { number: i32, from_terminal: bool },
}

/// From the warden to `redlock`.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command was sent SIGTERM.
    Terminating,
    /// The command has ended, and what it left running was sent SIGTERM.
    Leftovers,
    /// The command and all that it started are gone.
    Ended(End),
}

/// How the command ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum End {
    Exited(u8),
    Signalled(u8),
    /// The end of its lock cut it short.
    Cut,
}

/// A clock that all processes share, and that runs during suspend.
pub fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::CLOCK_MONOTONIC;
    clock.now().expect("the system has a monotonic clock").into()
}

/// Sends a message in one write, so threads can share a pipe. A reader that is gone is noticed on
/// the pipe that goes the other way.
pub fn send(mut pipe: impl Write, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = pipe.write_all((line + "\n").as_bytes());
    }
}

/// The reading end of a pipe.
pub struct Inbox(Lines<BufReader<Receiver>>);

impl Inbox {
    pub fn new(pipe: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self(BufReader::new(Receiver::from_owned_fd(pipe.into())?).lines()))
    }

    /// The next message, or `None` once the writer is gone. It is safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}

/// The way to start this program again in another role, with the numbers of `pipes` before `command`.
pub fn in_role(role: &str, pipes: &[BorrowedFd<'_>], command: &[OsString]) -> io::Result<Command> {
    let mut process = Command::new(std::env::current_exe()?);
    // Under this name it is not hit by whatever stops or kills every "redlock".
    process.arg0("lock").arg(role);
    for pipe in pipes {
        fcntl(pipe.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))?;
        process.arg(pipe.as_raw_fd().to_string());
    }
    process.args(command);
    Ok(process)
}

/// Takes over a pipe from [`in_role`], so that the command does not inherit it.
pub fn adopt(number: Option<OsString>, access: &OpenOptions) -> io::Result<File> {
    let number: Option<RawFd> = number.and_then(|text| text.to_str()?.parse().ok());
    let number = number.ok_or(io::ErrorKind::InvalidInput)?;
    let pipe = access.open(format!("/dev/fd/{number}"))?;
    nix::unistd::close(number)?;
    Ok(pipe)
}
