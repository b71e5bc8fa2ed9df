//! `break`, `forget`, `resize` and `reset`, which change the nodes.

use std::io::{IsTerminal, stdin};

use redlock::{Broken, ClientId, Error, Redlock, ResourceState};

use crate::args::Client;
use crate::exit::{self, Failure, Outcome};
use crate::output::{brief, join, print_lines, say};
use crate::prefixes;

pub async fn break_lock(client: &Client, resource: &str, now: bool) -> Outcome {
    let observer = client.observer()?;
    // Any other client would set the nodes up under a prefix that is only a mistake.
    let is_unused = prefixes::is_unused(&observer.health().await)
        && observer.status(resource).await?.state() == ResourceState::Free;
    let broken = match is_unused {
        true => Ok(None),
        false => break_leases(&client.connect()?, resource, now).await,
    };
    if matches!(broken, Ok(None) | Err(Error::NotALock { .. })) {
        prefixes::suggest(&observer, client.prefix()).await;
    }
    let Some(broken) = broken? else {
        return print_lines([format!("{resource:?} is not held; there is nothing to break.")]);
    };
    let holders = join(broken.leases.iter().map(|lease| &lease.holder));
    print_lines([format!("Broke the lease of {holders} on {resource:?}."), outlook(&broken, now)])
}

/// What was broken, if anything was held.
async fn break_leases(
    redlock: &Redlock,
    resource: &str,
    now: bool,
) -> Result<Option<Broken>, Error> {
    let broken = match now {
        true => redlock.break_lock_now(resource).await,
        false => redlock.break_lock(resource).await,
    };
    redlock.shutdown().await;
    Ok(Some(broken?).filter(|broken| !broken.leases.is_empty()))
}

fn outlook(broken: &Broken, now: bool) -> String {
    if !now {
        return format!(
            "It cannot be renewed, and is gone within {}. If its work has surely stopped, \
             break --now frees it at once.",
            brief(broken.free_in)
        );
    }
    let left = broken.leases.iter().map(|lease| lease.time_left).max().unwrap_or_default();
    say(format!(
        "warning: a holder that is still running may act for up to {} more, \
         so there can be two holders until then",
        brief(left)
    ));
    "The resource is free now.".into()
}

pub async fn forget(redlock: &Redlock, client: ClientId) -> Outcome {
    let holder = redlock.forget(client).await?;
    redlock.shutdown().await;
    print_lines([format!("The recovery no longer waits for client {client}, {holder}.")])
}

pub async fn resize(redlock: &Redlock) -> Outcome {
    match redlock.resize().await {
        // The command's usual words for this offer --force, which only `reset` has.
        Err(error @ Error::WouldStrand { .. }) => return Err(Failure::new(exit::HELD, error)),
        other => other?,
    }
    let health = redlock.repair().await?;
    redlock.shutdown().await;
    print_lines([format!("{} of {} nodes vote.", health.voting(), health.nodes.len())])
}

pub async fn reset(client: &Client, confirmed: bool, force: bool) -> Outcome {
    if !confirmed {
        confirm(&client.observer()?).await?;
    }
    let redlock = client.connect()?;
    if force {
        redlock.force_reset().await?
    } else {
        redlock.reset().await?
    }
    let health = redlock.health().await;
    print_lines([format!("{} of {} nodes vote.", health.voting(), health.nodes.len())])
}

async fn confirm(observer: &Redlock) -> Result<(), Failure> {
    if !stdin().is_terminal() {
        return Err(Failure::usage("reset asks for confirmation; without a terminal, give --yes"));
    }
    let health = observer.health().await;
    let nodes = join(health.nodes.iter().map(|node| &node.address));
    say(format!("this makes a new deployment of {nodes}, unless a majority of them votes already"));
    say("stop every client that has another list first, or a lock can have two holders");
    say("type yes to go on");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::new(exit::PROBLEM, "nothing was changed")),
    }
}
