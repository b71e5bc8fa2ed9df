//! The process that ends the command in time, whatever becomes of `redlock`. It never talks to a
//! node or writes to the terminal, so nothing can hold it up.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeWriter};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::WaitStatus;
use nix::unistd::{Pid, getpgid, getpgrp, setsid};
use tokio::signal::unix::{SignalKind, signal};

use super::channel::{self, End, Inbox, Order, Report, adopt, now};
use super::{family, launcher};
use crate::exit::Outcome;

pub const ROLE: &str = "--warden";

/// How long what the command left running has to end by itself, as a `tee` of its output does.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// The most time that is set aside for SIGKILL to take effect.
const KILLING: Duration = Duration::from_millis(250);
/// The longest sleep. Timers stop during suspend, so this bounds how late the command ends after one.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Warden {
    reports: File,
    command: Pid,
    /// The process group of `redlock`, where the command began.
    group: Pid,
    /// The launcher waits on this for its fencing token.
    gate: Option<PipeWriter>,
    grace: Duration,
    valid_until: Duration,
    /// When everything was sent SIGTERM.
    terminated: Option<Duration>,
    /// How and when the command itself ended.
    ended: Option<(End, Duration)>,
    /// The command was still running when it was sent SIGTERM.
    cut: bool,
}

pub async fn main(mut args: impl Iterator<Item = OsString>) -> Outcome {
    let mut orders = Inbox::new(adopt(args.next(), File::options().read(true))?)?;
    let reports = adopt(args.next(), File::options().write(true))?;
    let mut child_ended = signal(SignalKind::child())?;
    let mut warden = Warden::new(reports, &args.collect::<Vec<_>>())?;
    let end = loop {
        let next = match warden.check() {
            Continue(next) => next,
            Break(end) => break end,
        };
        tokio::select! {
            biased;
            // If `redlock` is dead, so is the command.
            order = orders.next() => warden.obey(order.unwrap_or(Order::ValidUntil(Duration::ZERO))),
            _ = child_ended.recv() => {}
            () = tokio::time::sleep(next.saturating_sub(now()).min(LONGEST_SLEEP)) => {}
        }
    };
    channel::send(&warden.reports, &Report::Ended(end));
    Ok(ExitCode::SUCCESS)
}

impl Warden {
    fn new(reports: File, command: &[OsString]) -> io::Result<Self> {
        family::adopt_orphans()?;
        let (their_gate, gate) = io::pipe()?;
        let command =
            channel::in_role(launcher::ROLE, &[their_gate.as_fd()], command)?.spawn()?.id();
        let group = getpgrp();
        // Out of reach of Ctrl-Z, of signals to the job, and of a service manager's SIGTERM to all.
        let mut signals = SigSet::all();
        signals.remove(Signal::SIGCHLD);
        signals.thread_block()?;
        setsid()?;
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_name(c"lock-warden")?;
        Ok(Self {
            reports,
            command: Pid::from_raw(command as i32),
            group,
            gate: Some(gate),
            grace: Duration::ZERO,
            valid_until: Duration::MAX,
            terminated: None,
            ended: None,
            cut: false,
        })
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start { token, grace, valid_until } => {
                (self.grace, self.valid_until) = (grace, valid_until);
                if now() + grace < valid_until {
                    self.gate.take().into_iter().for_each(|gate| channel::send(gate, &token));
                }
            }
            Order::ValidUntil(moment) => self.valid_until = moment,
            Order::Terminate => self.terminate(),
            Order::Signal { number, from_terminal } => {
                let has_it = from_terminal && getpgid(Some(self.command)) == Ok(self.group);
                if !has_it && let Ok(signal) = Signal::try_from(number) {
                    self.signal_command(signal);
                }
            }
        }
    }

    /// Does what is due. The result is when to look again, or the end once no process is left.
    fn check(&mut self) -> ControlFlow<End, Duration> {
        let any_left = family::reap(|status| match status {
            WaitStatus::Exited(pid, code) if pid == self.command => {
                self.ended = Some((End::Exited(code as u8), now()));
            }
            WaitStatus::Signaled(pid, signal, _) if pid == self.command => {
                self.ended = Some((End::Signalled(signal as u8), now()));
            }
            _ => {}
        });
        let killing = KILLING.min(self.grace / 4);
        let last_moment = self.valid_until.saturating_sub(killing);
        let grace_ends = self.terminated.map_or(Duration::MAX, |since| since + self.grace);
        let (now, kill_at) = (now(), last_moment.min(grace_ends));
        if !any_left || now >= kill_at {
            if any_left {
                self.signal_command(Signal::SIGKILL);
                family::kill_all();
            }
            return Break(match self.ended {
                _ if self.cut || now >= last_moment => End::Cut,
                Some((end, _)) => end,
                None => End::Exited(crate::exit::SYSTEM),
            });
        }
        let stragglers = self.ended.map_or(Duration::MAX, |(_, since)| since + STRAGGLERS);
        let terminate_at = self.valid_until.saturating_sub(self.grace).min(stragglers);
        if now >= terminate_at {
            self.terminate();
        }
        Continue(if self.terminated.is_some() { kill_at } else { terminate_at })
    }

    fn terminate(&mut self) {
        if self.terminated.is_none() {
            self.terminated = Some(now());
            self.cut = self.ended.is_none();
            // A stopped process cannot clean up.
            family::signal(&[Signal::SIGTERM, Signal::SIGCONT]);
            let report = if self.cut { Report::Terminating } else { Report::Leftovers };
            channel::send(&self.reports, &report);
        }
    }

    fn signal_command(&self, signal: Signal) {
        // Once it is reaped, its id may be someone else's.
        if self.ended.is_none() {
            let _ = kill(self.command, signal);
        }
    }
}
