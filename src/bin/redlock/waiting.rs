//! Asking for a lock as `run` and `acquire` do, and telling the user what is in the way.

use std::io::{IsTerminal, stderr};
use std::time::Duration;

use redlock::{Acquire, Error, Holder, LeaseInfo, Mode, Redlock, ResourceState, Status};
use tokio::time::{Instant, sleep};

use crate::args::Wanted;
use crate::exit::Failure;
use crate::output::{brief, join, say};
use crate::words;

/// The variable in which a command finds the `run`s that it is under, each as `pid@host`.
pub const ENCLOSING: &str = "REDLOCK_ENCLOSING";

const FIRST_LOOK: Duration = Duration::from_millis(200);
const LOOK: Duration = Duration::from_secs(1);
/// The least time between two lines that go to a log.
const LOG_PAUSE: Duration = Duration::from_secs(10);

pub fn request(redlock: &Redlock, wanted: &Wanted, ttl: Duration) -> Acquire {
    let request = if wanted.shared {
        redlock.read_all(&wanted.resources, ttl)
    } else {
        redlock.lock_all(&wanted.resources, ttl)
    };
    request.wait_at_most(wanted.patience().unwrap_or(Duration::MAX))
}

/// cron mails whatever a job prints, and with -E 0 a holder is no news.
fn is_silent(wanted: &Wanted) -> bool {
    wanted.quiet || wanted.conflict_exit_code == 0 && !stderr().is_terminal()
}

fn is_nested() -> bool {
    std::env::var_os(ENCLOSING).is_some()
}

/// The failure for a request that gave `error`.
pub async fn refused(redlock: &Redlock, wanted: &Wanted, error: Error) -> Failure {
    let Error::Held { resource, .. } = &error else { return error.into() };
    if is_silent(wanted) {
        return Failure::silent(wanted.conflict_exit_code);
    }
    // The process that the error names may have exited long ago.
    let leases = redlock.status(resource).await.map(|status| status.leases).unwrap_or_default();
    let left = leases.iter().filter(|lease| lease.detached).map(|lease| lease.time_left).max();
    let detached = left.map(|left| format!(", and is detached with {} left", brief(left)));
    Failure::new(wanted.conflict_exit_code, format!("{error}{}", detached.unwrap_or_default()))
}

/// Says what is in the way whenever that changes. It ends only if waiting can never succeed.
pub async fn accompany(redlock: &Redlock, wanted: &Wanted) -> Failure {
    let (is_silent, at_terminal) = (is_silent(wanted), stderr().is_terminal());
    if wanted.nonblock || is_silent && !is_nested() {
        return std::future::pending().await;
    }
    // A log hears only of waits that are long enough to wonder about.
    let (delay, pause) = if at_terminal { Default::default() } else { (LOOK, LOG_PAUSE) };
    let (mut shown, mut next_line) = (String::new(), Instant::now() + delay);
    sleep(FIRST_LOOK).await;
    loop {
        match look(redlock, wanted).await {
            Err(failure) => return failure,
            Ok(Some(news)) if news != shown && !is_silent && Instant::now() >= next_line => {
                say(&news);
                (shown, next_line) = (news, Instant::now() + pause);
            }
            Ok(_) => {}
        }
        sleep(if at_terminal || shown.is_empty() { LOOK } else { LOG_PAUSE }).await;
    }
}

/// What is being waited for, if anything.
async fn look(redlock: &Redlock, wanted: &Wanted) -> Result<Option<String>, Failure> {
    let mut news = None;
    for resource in &wanted.resources {
        let status = match redlock.status(resource).await {
            Ok(status) => status,
            // Without -w, the request itself fails in a moment with the same reasons.
            Err(error) => {
                let away = format!("waiting for the nodes: {}", words::error(&error));
                return Ok(wanted.wait.and(Some(away)));
            }
        };
        let Some(obstacle) = obstacle(&status, wanted) else { continue };
        if let Some(outer) = status.leases.iter().find(|lease| encloses(lease)) {
            return Err(Failure::usage(format!(
                "{resource:?} is held by the redlock run that started this command, {}, so waiting \
                 for it would never end; take the lock only once",
                outer.holder
            )));
        }
        news.get_or_insert_with(|| format!("waiting for {resource:?}, which {obstacle}"));
        if !is_nested() {
            break;
        }
    }
    Ok(news)
}

fn obstacle(status: &Status, wanted: &Wanted) -> Option<String> {
    let leases = &status.leases;
    match status.state() {
        ResourceState::Free => None,
        state @ (ResourceState::Data | ResourceState::Foreign) => Some(words::state(state).into()),
        _ if leases.iter().all(|lease| is_this_process(&lease.holder)) => None,
        _ if wanted.shared && leases.iter().all(|lease| lease.mode == Mode::Read) => {
            let first = status.waiters.first().filter(|first| !is_this_process(first))?;
            Some(format!("goes next to {first}"))
        }
        _ => Some(format!("is held by {}", join(leases.iter().map(words::holder)))),
    }
}

/// The value of [`ENCLOSING`] for a command that this process runs.
pub fn enclosing() -> String {
    let this = process(std::process::id(), &gethostname::gethostname().to_string_lossy());
    std::env::var(ENCLOSING).map_or(this.clone(), |outer| format!("{outer} {this}"))
}

fn encloses(LeaseInfo { holder, detached, .. }: &LeaseInfo) -> bool {
    let all = std::env::var(ENCLOSING).unwrap_or_default();
    !detached && all.split(' ').any(|outer| outer == process(holder.pid, &holder.host))
}

fn process(pid: u32, host: &str) -> String {
    format!("{pid}@{}", host.replace([' ', '/'], "-"))
}

/// The pid alone does not tell: the first process of every container has the same.
pub fn is_this_process(holder: &Holder) -> bool {
    holder.pid == std::process::id() && *holder.host == gethostname::gethostname()
}
