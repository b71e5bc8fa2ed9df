//! `redlock`'s side of the warden.

use std::ffi::OsString;
use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use super::channel::{self, End, Inbox, Order, Report};
use super::{family, warden};
use crate::exit::{self, Failure};
use crate::waiting::{ENCLOSING, enclosing};

const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// The way to give the warden orders.
#[derive(Clone)]
pub struct Orders {
    pipe: Arc<PipeWriter>,
    warden: Pid,
}

impl Orders {
    pub fn send(&self, order: Order) {
        // In case someone has stopped it. Its id stays ours until the link is closed.
        let _ = kill(self.warden, Signal::SIGCONT);
        channel::send(&*self.pipe, &order);
    }
}

/// A running warden.
pub struct Link {
    pub orders: Orders,
    reports: Inbox,
}

impl Link {
    /// Starts a warden for `command`, and passes this process's signals on to it.
    pub fn start(command: &[OsString]) -> io::Result<Self> {
        family::adopt_orphans()?;
        let ((their_orders, orders), (reports, their_reports)) = (io::pipe()?, io::pipe()?);
        let pipes = [their_orders.as_fd(), their_reports.as_fd()];
        let mut warden = channel::in_role(warden::ROLE, &pipes, command)?;
        let warden = Pid::from_raw(warden.env(ENCLOSING, enclosing()).spawn()?.id() as i32);
        let orders = Orders { pipe: Arc::new(orders), warden };

        // Only now, or the command would not inherit a signal that is ignored, as under nohup.
        let mut signals = SignalsInfo::<WithOrigin>::new(PASSED_ON)?;
        let pipe = orders.pipe.clone();
        std::thread::Builder::new().spawn(move || {
            for origin in &mut signals {
                let sent = origin.process.is_some() || matches!(origin.cause, Cause::Sent(_));
                let from_terminal = !sent && matches!(origin.signal, SIGINT | SIGQUIT);
                channel::send(&*pipe, &Order::Signal { number: origin.signal, from_terminal });
            }
        })?;
        Ok(Self { orders, reports: Inbox::new(reports)? })
    }

    /// The warden's next report. It is safe to cancel.
    pub async fn report(&mut self) -> Result<Report, Failure> {
        self.reports.next().await.ok_or_else(|| {
            family::kill_all();
            Failure::new(
                exit::SYSTEM,
                "the process that watches the command died; so did the command",
            )
        })
    }

    /// Waits until the command and all that it started are gone.
    pub async fn end(&mut self) -> Result<End, Failure> {
        loop {
            if let Report::Ended(end) = self.report().await? {
                return Ok(end);
            }
        }
    }

    /// Ends the command's process if it is still waiting for its start, and reaps the warden.
    pub fn close(self) {
        channel::send(&*self.orders.pipe, &Order::ValidUntil(Duration::ZERO));
        let _ = nix::sys::wait::waitpid(self.orders.warden, None);
    }
}
