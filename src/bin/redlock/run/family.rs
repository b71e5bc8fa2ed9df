//! Finding, signalling and reaping everything that descends from this process.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid};

/// On Linux, makes orphans our children, so that nothing escapes by forking twice or by starting a
/// session. Having no children then means having no descendants.
pub fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    Ok(())
}

/// Reaps the children that have ended, and says whether any is left.
pub fn reap(mut ended: impl FnMut(WaitStatus)) -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Ok(status) => ended(status),
            Err(Errno::ECHILD) => return false,
            // The child is reaped even if nix has no name for the signal that ended it.
            Err(_) => {}
        }
    }
}

/// Sends each of `signals` to every descendant.
pub fn signal(signals: &[Signal]) {
    for pid in descendants() {
        for &signal in signals {
            let _ = kill(pid, signal);
        }
    }
}

/// Kills every descendant, and returns when none is left. One may fork while it is being killed.
pub fn kill_all() {
    let mut pause = Duration::from_micros(250);
    while reap(drop) {
        signal(&[Signal::SIGKILL]);
        std::thread::sleep(pause);
        // What lasts is out of reach, such as another user's process, and can only be waited for.
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

/// Parents come before their children.
fn descendants() -> Vec<Pid> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for (pid, parent) in if cfg!(target_os = "linux") { from_proc() } else { from_ps() } {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = children.remove(&getpid().as_raw()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found.into_iter().map(Pid::from_raw).collect()
}

/// Every process and its parent.
fn from_proc() -> Vec<(i32, i32)> {
    let process = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // "pid (name) state parent ...", where the name can hold any bytes.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        Some((pid, fields.split_whitespace().nth(1)?.parse().ok()?))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process).collect()
}

fn from_ps() -> Vec<(i32, i32)> {
    let ps = Command::new("/bin/ps").args(["-A", "-o", "pid=", "-o", "ppid="]).output();
    let table = ps.map(|output| output.stdout).unwrap_or_default();
    let process = |line: &str| {
        let (pid, parent) = line.trim().split_once(' ')?;
        Some((pid.parse().ok()?, parent.trim().parse().ok()?))
    };
    String::from_utf8_lossy(&table).lines().filter_map(process).collect()
}
