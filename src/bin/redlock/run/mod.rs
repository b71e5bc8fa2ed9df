//! `run`: a command that never outlives its lock.
//!
//! ```text
//! redlock          takes, renews and releases the lock, and tells the warden how long it is valid
//! └─ warden        has a session of its own, and ends all below it before that moment
//!    └─ command    stays in redlock's process group, so terminals and pipelines work as usual
//! ```
//!
//! The warden needs nothing from `redlock` to act, so stopping or killing `redlock` is safe. If the
//! warden is killed, `redlock` does its job.

mod channel;
mod family;
mod launcher;
mod link;
mod warden;

use std::convert::Infallible;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use nix::sys::signal::Signal;
use redlock::limits::{MAX_LABEL_BYTES, check_duration, check_hold};
use redlock::{Error, Guard, KeyState, Loss, Redlock};

use crate::args::{Client, Job};
use crate::exit::{self, Failure, Outcome};
use crate::handle::LEAST_TTL;
use crate::output::{brief, say};
use crate::waiting::{self, is_this_process};
use crate::words;
use channel::{End, Order, Report, now};
use link::Link;

/// The most time that a command gets between SIGTERM and the end of its lock.
const LONGEST_GRACE: Duration = Duration::from_secs(10);
/// How long the lease may outlast `--hold-at-most`. The command is ended by that limit, and the lock
/// is released only once it is gone, which on a busy machine can take a moment longer.
const KILL_ALLOWANCE: Duration = Duration::from_secs(2);

/// Acts as the warden or the launcher, if this process was started as one.
pub fn inner_process() -> Option<Outcome> {
    let mut args = std::env::args_os().skip(1);
    match args.next()?.to_str()? {
        warden::ROLE => Some(crate::block_on(warden::main(args))),
        launcher::ROLE => Some(launcher::main(args)),
        _ => None,
    }
}

pub async fn run(client: Client, job: &Job) -> Outcome {
    let (wanted, at_least) = (&job.wanted, job.hold_at_least.unwrap_or_default());
    check_hold(("--hold-at-least", at_least), ("--hold-at-most", job.hold_at_most))?;
    if let Some(cooldown) = job.cooldown.filter(|span| !span.is_zero()) {
        check_duration("--cooldown", cooldown, LEAST_TTL)?;
    }
    let redlock = client.waiting_for(wanted)?.or("--label", &program_name(job))?.connect()?;
    let mut link = Link::start(&job.command)?;
    let outcome = tokio::select! {
        biased;
        // Signals go to the command's process from the start, so this is how Ctrl-C ends the wait.
        end = link.end() => end,
        grant = acquire(&redlock, job) => match grant {
            Ok((guard, token)) => hold(&redlock, job, &mut link, guard, token).await,
            Err(error) => Err(waiting::refused(&redlock, wanted, error).await),
        },
        failure = waiting::accompany(&redlock, wanted) => Err(failure),
    };
    link.close();
    redlock.shutdown().await;
    Ok(mirror(outcome?))
}

/// The default label. A pid says little in a container, and arguments may be secret.
fn program_name(job: &Job) -> String {
    let name = Path::new(&job.command[0]).file_name().unwrap_or_default().to_string_lossy();
    name.chars().take(MAX_LABEL_BYTES / 4).collect()
}

async fn acquire(redlock: &Redlock, job: &Job) -> Result<(Guard, u64), Error> {
    let guard = waiting::request(redlock, &job.wanted, job.ttl)
        .hold_at_least(job.hold_at_least.unwrap_or_default())
        .hold_at_most(job.hold_at_most.unwrap_or(Duration::MAX).saturating_add(KILL_ALLOWANCE))
        .await?;
    let token = guard.fencing_token().await?;
    Ok((guard, token))
}

/// Runs the command under `guard`, and releases once it and all that it started are gone.
async fn hold(
    redlock: &Redlock,
    job: &Job,
    link: &mut Link,
    guard: Guard,
    token: u64,
) -> Result<End, Failure> {
    // Renewal begins with two thirds of the TTL left, so it has a third to succeed in.
    let at_most = job.hold_at_most.unwrap_or(Duration::MAX);
    let grace = LONGEST_GRACE.min(job.ttl / 3).min(at_most / 10);
    let limit = now().saturating_add(at_most);
    link.orders.send(Order::Start { token, grace, valid_until: valid_until(&guard, limit) });
    let cause = || match guard.validity() {
        _ if now() + grace >= limit => "--hold-at-most is reached".into(),
        Duration::ZERO => "the lock is lost".into(),
        left => format!("the lock was not renewed in time, and has {} left", brief(left)),
    };
    let mut upkeep = Box::pin(keep_informed(redlock, job, link.orders.clone(), &guard, limit));
    let end = loop {
        let report = tokio::select! {
            biased;
            report = link.report() => report,
            never = &mut upkeep => match never {},
        };
        match report {
            Ok(Report::Terminating) => say(format!("{}; sent the command SIGTERM", cause())),
            Ok(Report::Leftovers) => say("ending the processes that the command left running"),
            Ok(Report::Ended(end)) => break Ok(end),
            Err(failure) => break Err(failure),
        }
    };
    drop(upkeep);
    let end = end?;
    if let (End::Exited(0), Some(cooldown)) = (end, job.cooldown.filter(|span| !span.is_zero())) {
        return cool_down(guard, cooldown).await;
    }
    match (end, guard.release().await) {
        (End::Cut, Err(error @ Error::Lost { .. }))
        | (_, Err(error @ Error::Lost { reason: Loss::Gone, .. })) => Err(error.into()),
        (end, Err(error @ Error::NoQuorum { .. })) => {
            say(format!("the lock is left to expire: {}", words::error(&error)));
            Ok(end)
        }
        // The warden saw the command end in time, even if the lease ran out after that.
        (end, _) => Ok(end),
    }
}

/// Leaves the lock on the nodes, after a command that has succeeded.
async fn cool_down(guard: Guard, cooldown: Duration) -> Result<End, Failure> {
    let warn = |_: &Error| say("the command succeeded, but there is no cooldown".to_owned());
    guard.detach(cooldown).await.inspect_err(warn)?;
    Ok(End::Exited(0))
}

/// The clock is read first, so that a stall in between can only make the result too early.
fn valid_until(guard: &Guard, limit: Duration) -> Duration {
    limit.min(now() + guard.validity())
}

/// Tells the warden of each renewal, and of a loss.
async fn keep_informed(
    redlock: &Redlock,
    job: &Job,
    orders: link::Orders,
    guard: &Guard,
    limit: Duration,
) -> Infallible {
    let period = (job.ttl / 16).min(Duration::from_secs(1));
    while tokio::time::timeout(period, guard.lost()).await.is_err() {
        let until = valid_until(guard, limit);
        if !guard.validity().is_zero() {
            orders.send(Order::ValidUntil(until));
        }
    }
    // A lease that was broken safely keeps others out for the validity that it had.
    let broken =
        matches!(guard.extend(job.ttl).await, Err(Error::Lost { reason: Loss::Broken, .. }));
    if broken {
        orders.send(Order::Terminate);
    }
    if !broken || !still_on_nodes(redlock, job).await {
        orders.send(Order::ValidUntil(Duration::ZERO));
    }
    std::future::pending().await
}

async fn still_on_nodes(redlock: &Redlock, job: &Job) -> bool {
    let ours = |key: &KeyState| matches!(key, KeyState::Locked { holders, .. } if holders.iter().any(is_this_process));
    for resource in &job.wanted.resources {
        if !redlock.status(resource).await.is_ok_and(|status| status.majority_has(ours)) {
            return false;
        }
    }
    true
}

/// Ends as the command did.
fn mirror(end: End) -> ExitCode {
    match end {
        End::Exited(status) => status.into(),
        End::Signalled(signal) => {
            // A shell stops its script on Ctrl-C only if the child died of it. The first process
            // of a container cannot.
            if signal == Signal::SIGINT as u8 && std::process::id() != 1 {
                let _ = signal_hook::low_level::emulate_default_handler(signal.into());
            }
            (128 + signal).into()
        }
        End::Cut => {
            Failure::new(exit::LOST, "the command was ended before its lock ran out").report()
        }
    }
}
