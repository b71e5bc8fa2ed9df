//! Child processes that cannot outlive their owner.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// A child process that is killed when this is dropped, or when its owner dies in any way.
#[derive(Debug)]
pub struct Process {
    child: Child,
    _watchdog: Watchdog,
}

impl Process {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> Self {
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let _watchdog = Watchdog::new(&["kill", "-9", &child.id().to_string()]);
        Self { child, _watchdog }
    }

    /// The child, for its pipes and its exit status.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Stops the process with `SIGSTOP`, and returns once it has stopped.
    pub fn freeze(&mut self) {
        if self.signal(libc::SIGSTOP) {
            let states = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
            // SAFETY: all zeroes is a valid `siginfo_t`, and `WNOWAIT` leaves the reaping to `Child`.
            unsafe { libc::waitid(libc::P_PID, self.id(), &mut std::mem::zeroed(), states) };
        }
    }

    /// Lets a frozen process run again.
    pub fn thaw(&mut self) {
        self.signal(libc::SIGCONT);
    }

    /// Sends a signal, unless the process has ended, in which case the answer is `false`.
    pub fn signal(&mut self, signal: i32) -> bool {
        // SAFETY: `kill` takes no pointers, and the id is ours until the child is reaped.
        matches!(self.child.try_wait(), Ok(None))
            && unsafe { libc::kill(self.id() as libc::pid_t, signal) } == 0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        end(&mut self.child);
    }
}

/// Runs a command if this process dies without dropping the watchdog.
///
/// It is a shell that waits for our end of a pipe to close. Unlike `PR_SET_PDEATHSIG`, that works
/// on macOS and does not fire when the thread that started it ends.
#[derive(Debug)]
pub struct Watchdog(Child);

impl Watchdog {
    /// Stands by to run `command`, a program and its arguments.
    pub fn new(command: &[&str]) -> Self {
        let shell = Command::new("sh")
            .args(["-c", r#"read -r _; "$@""#, "watchdog"])
            .args(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of the Ctrl-C that ends its owner.
            .process_group(0)
            .spawn();
        Self(shell.expect("cannot start sh"))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        end(&mut self.0);
    }
}

fn end(child: &mut Child) {
    // Either call fails only if the child is gone already.
    let _ = child.kill();
    let _ = child.wait();
}
