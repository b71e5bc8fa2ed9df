//! `acquire` and `release`: a lock that lasts from one process to another.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use redlock::limits::check_duration;
use redlock::{Error, Handle, Redlock};
use serde_json::json;

use crate::args::{Client, Detached};
use crate::exit::{self, Failure, Outcome};
use crate::waiting;

/// The TTL of the guard that each has for a moment. If it is killed then, the lock lasts this long.
const PASSING_TTL: Duration = Duration::from_secs(10);
/// The shortest time for which the command detaches a lock.
pub const LEAST_TTL: Duration = Duration::from_millis(10);

pub async fn acquire(client: Client, options: &Detached) -> Outcome {
    check_duration("--ttl", options.ttl, LEAST_TTL)?;
    let redlock = client.waiting_for(&options.wanted)?.connect()?;
    let outcome = acquire_with(&redlock, options).await;
    redlock.shutdown().await;
    outcome
}

async fn acquire_with(redlock: &Redlock, Detached { ttl, wanted, format }: &Detached) -> Outcome {
    let grant = tokio::select! {
        biased;
        grant = waiting::request(redlock, wanted, PASSING_TTL) => grant,
        failure = waiting::accompany(redlock, wanted) => return Err(failure),
    };
    let guard = match grant {
        Ok(guard) => guard,
        Err(error) => return Err(waiting::refused(redlock, wanted, error).await),
    };
    let token = if format.json { Some(guard.fencing_token().await?) } else { None };
    let handle = guard.detach(*ttl).await?;
    let line = match token {
        Some(token) => json!({ "handle": handle, "fencing_token": token }).to_string(),
        None => handle.to_string(),
    };
    if let Err(error) = writeln!(io::stdout(), "{line}") {
        // Nobody has the handle, so nobody else could free the lock.
        free(redlock, &handle).await?;
        let message = format!("the lock is released, since its handle cannot be printed: {error}");
        return Err(Failure::new(exit::SYSTEM, message));
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn release(client: Client, text: &str) -> Outcome {
    let handle: Handle = match text {
        "-" => io::read_to_string(io::stdin())?.parse()?,
        text => text.parse()?,
    };
    let redlock = client.or("--prefix", handle.prefix())?.connect()?;
    let freed = free(&redlock, &handle).await;
    redlock.shutdown().await;
    Ok(freed.map(|()| ExitCode::SUCCESS)?)
}

async fn free(redlock: &Redlock, handle: &Handle) -> Result<(), Error> {
    redlock.resume(handle, PASSING_TTL).await?.release().await
}
