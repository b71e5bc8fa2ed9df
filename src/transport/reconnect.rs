//! Keeps one node connected.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::finding::Confirmation;
use super::handshake;
use super::link::{BEAT, Endpoint, Link};
use super::session::Session;
use super::traffic::Traffic;
use crate::backoff::jitter;
use crate::error::Problem;
use crate::settings::NODE_TIMEOUT;
use crate::time::Moment;

/// The periods of the attempts to connect. The last goes on for good. Attempts fall on the client's
/// beat, so that its thread wakes once for all the nodes that are away, and clients differ in phase.
const RECONNECT: [Duration; 4] =
    [Duration::ZERO, Duration::from_micros(15_625), Duration::from_micros(62_500), BEAT];
/// The pause before trying a node again that was refused for its settings, or gave errors.
const REFUSED_PAUSE: Duration = Duration::from_millis(600);
/// If replacing a broken connection takes longer, as with a slow name, calls wait as for the first.
const PROMPT: Duration = Duration::from_millis(250);

/// Connects, serves `traffic` until the connection fails, and starts over. It never returns.
pub(crate) async fn keep_connected(endpoint: &Endpoint, traffic: &impl Traffic) {
    match &endpoint.directory {
        Some(directory) => drop(tokio::join!(biased; directory.run(), serve(endpoint, traffic))),
        None => serve(endpoint, traffic).await,
    }
}

async fn serve(endpoint: &Endpoint, traffic: &impl Traffic) {
    let (settings, node) = (&endpoint.transport.settings, &endpoint.target.address);
    let mut periods = RECONNECT.into_iter();
    let (mut problem, mut pause) = (Problem::Connecting, Duration::ZERO);
    let (mut migrating_from, mut aborted) = (None, 0);
    // Until when a replica is taken for a failover that the name or the Sentinels have yet to follow.
    let mut failing_over =
        if endpoint.directory.is_some() { Moment::NEVER } else { Moment::ORIGIN };
    let (mut just_broke, mut has_failed) = (false, false);
    loop {
        let attempt = async {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let mut connecting = pin!(async {
                let (dialled, address) = (settings.now(), endpoint.locate().await?);
                let has_stayed = migrating_from.as_ref() == Some(&address);
                if problem == Problem::Migrating && !settings.read_only && has_stayed {
                    // If this fails, the greeting says why.
                    let _ = handshake::disown(endpoint, &address).await;
                }
                let was_slow = matches!(problem, Problem::Timeout | Problem::Distant(_));
                Ok((handshake::connect(endpoint, &address, was_slow).await?, address, dialled))
            });
            if just_broke {
                if let Ok(outcome) = timeout(PROMPT, &mut connecting).await {
                    return outcome;
                }
                endpoint.publish(Link::Down(Problem::Connecting));
            }
            // With the default timeout, a greeting that gets no answer is given up soon enough.
            let is_patient = settings.node_timeout > NODE_TIMEOUT;
            tokio::select! {
                biased;
                outcome = connecting => outcome,
                problem = endpoint.shunned(), if is_patient => Err(problem),
                never = endpoint.seek_successor(NODE_TIMEOUT), if is_patient => match never {},
            }
        };
        let outcome = refusing(traffic, &problem, attempt).await;
        let has_served = outcome.is_ok();
        let latest = match outcome {
            Ok((greeted, address, dialled)) => {
                if has_failed {
                    tracing::info!(node, "node is usable again");
                }
                let began = settings.now();
                aborted += u64::from(migrating_from.take().as_ref() == Some(&address));
                let confirmation = Confirmation::new(endpoint, address, &greeted.server, dialled);
                let problem =
                    Session::new(endpoint, traffic, greeted, &confirmation, aborted).run().await;
                failing_over = failing_over.max(settings.now() + settings.outage_timeout);
                if settings.now().since(began) > BEAT {
                    periods = RECONNECT.into_iter();
                }
                problem
            }
            Err(Problem::Replica) if settings.now() < failing_over => Problem::Moved,
            Err(problem) => problem,
        };
        if latest == Problem::Migrating {
            migrating_from = endpoint.server();
        }
        if latest != problem || has_served {
            tracing::warn!(node, problem = %latest, "node is unusable");
        }
        (problem, has_failed) = (latest, true);
        just_broke = has_served && matches!(problem, Problem::Unreachable(_));
        endpoint.publish(Link::Down(problem.clone()));
        let refused = problem.needs_operator()
            || matches!(problem, Problem::Reply(_) | Problem::Oversized | Problem::Credentials(_));
        pause = match refused {
            true => jitter(&*settings.env, REFUSED_PAUSE),
            false => endpoint.transport.until_beat(periods.next().unwrap_or(BEAT)),
        };
    }
}

/// Runs `work`, and meanwhile fails whatever is queued for the node.
async fn refusing<T>(traffic: &impl Traffic, why: &Problem, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|cx| {
        while traffic.backlog(cx).commands > 0 {
            traffic.refuse(why, None);
        }
        work.as_mut().poll(cx)
    })
    .await
}
