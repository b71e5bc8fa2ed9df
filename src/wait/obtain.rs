//! Gets the keys of a request, with or without waiting for their holders.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::line::{Lines, Move, Outlook, Place};
use super::obstacle::{Obstacle, held, positions};
use super::queue::Leader;
use crate::error::{Error, Result};
use crate::lease::{Approach, Attempt, Leases, Request, Setback, attempt};
use crate::settings::BRIEFLY;
use crate::time::Moment;

/// A rival's failed attempt is gone within a round or two. A token that stays this long is a
/// holder's, even if too few nodes answer to show its majority.
const STAYS: Duration = Duration::from_millis(100);

/// Gets the keys of `request`, waiting for their holders until its deadline. Those behind it in
/// this client's line go on once the place is dropped.
pub(crate) async fn obtain<'a>(
    leases: &'a Leases,
    lines: &'a Lines,
    request: &Request,
) -> Result<(Attempt<'a>, Option<Place<'a>>)> {
    // What a call that meets nobody does not need is boxed, which keeps its future small.
    if request.patience.is_zero() {
        return Ok((Box::pin(without_waiting(leases, request)).await?, None));
    }
    let ((mut place, has_chance), mut refused) =
        (lines.join(leases, &request.keys, request.mode), Vec::new());
    if has_chance && place.crowded().has(&request.keys) {
        place.pass_gate(request).await;
    } else if has_chance
        && let Some(won) = chance(leases, request, &mut place, &mut refused).await?
    {
        place.granted = true;
        return Ok((won, Some(place)));
    }
    let won = Box::pin(wait(leases, request, &mut place, refused)).await?;
    place.granted = true;
    Ok((won, Some(place)))
}

/// Tries once, with no ticket. It leaves the positions of the keys that were `refused`.
async fn chance<'a>(
    leases: &'a Leases,
    request: &Request,
    place: &mut Place<'_>,
    refused: &mut Vec<usize>,
) -> Result<Option<Attempt<'a>>> {
    place.pass_gate(request).await;
    // A fresh client gets its first contact here; an outage is the leader's business.
    let Ok(view) = leases.nodes.majority(Moment::ORIGIN).await else { return Ok(None) };
    match attempt(leases, &view, request, Approach::Plain).await? {
        (won, None) => return Ok(Some(won)),
        (_, Some(Setback::Blocked(blocked))) => *refused = positions(&blocked),
        (_, Some(Setback::Outage(_))) => {}
    }
    Ok(None)
}

/// Makes the moves that its `place` in the line allows, until one of them gets the keys.
async fn wait<'a>(
    leases: &'a Leases,
    request: &Request,
    place: &mut Place<'_>,
    mut refused: Vec<usize>,
) -> Result<Attempt<'a>> {
    let (nodes, deadline) = (&leases.nodes, request.deadline());
    let mut watch = pin!(leases.watch_for_own(&request.keys));
    let won = loop {
        let next_move = beside(&mut watch, place.next_move());
        let next = if deadline == Moment::NEVER {
            Ok(next_move.await)
        } else {
            timeout(deadline.since(nodes.now()), next_move).await
        };
        match next {
            Ok(Move::Chance) => {
                if let Some(won) = chance(leases, request, place, &mut refused).await? {
                    break won;
                }
            }
            Ok(Move::Inherit) => {
                // The offers may have gone meanwhile. One that is the first by now must then lead,
                // since nobody else would get any from the nodes.
                let outlook = place.outlook();
                if !outlook.offers.is_empty()
                    && let Some(won) =
                        beside(&mut watch, inherit(leases, request, place, outlook)).await
                {
                    place.inherited = true;
                    break won;
                }
            }
            Ok(Move::Lead) => {
                let result = beside(&mut watch, lead(leases, request, place, refused)).await;
                // A short wait that ends in a planned pause must not fare worse than no wait.
                let is_just_over = || (deadline..deadline + BRIEFLY).contains(&nodes.now());
                let won;
                (won, place.inherited) = match result {
                    Err(Error::NoQuorum { .. }) if is_just_over() && nodes.is_starting() => {
                        (without_waiting(leases, request).await?, false)
                    }
                    other => other?,
                };
                break won;
            }
            Err(_) if nodes.is_starting() => break without_waiting(leases, request).await?,
            Err(_) => {
                let view = nodes.view();
                return Err(if view.has_majority() {
                    held(nodes, request, 0, place.with_news(|news| news.holder.clone()))
                } else {
                    nodes.no_quorum(&view, &[])
                });
            }
        }
    };
    Ok(won)
}

/// Awaits `wait`, and polls `watch` only while that is pending.
async fn beside<T>(watch: impl Future<Output = Infallible>, wait: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        outcome = wait => outcome,
        never = watch => match never {},
    }
}

/// Waits as the first in line, for a lease of this client or for the nodes, and says whether it
/// was the former.
async fn lead<'a>(
    leases: &'a Leases,
    request: &Request,
    place: &Place<'_>,
    refused: Vec<usize>,
) -> Result<(Attempt<'a>, bool)> {
    // While this client has all that there is, the nodes have nothing to give.
    while let offers = place.outlook().offers
        && offers.len() >= request.mode.capacity()
    {
        if let Some(won) = leases.succeed(&offers, request).await {
            return Ok((won, true));
        }
    }
    let inherited = async {
        loop {
            if let Some(won) = inherit(leases, request, place, place.outlook()).await {
                return won;
            }
        }
    };
    Box::pin(async {
        tokio::select! {
            biased;
            won = inherited => Ok((won, true)),
            won = Leader::new(leases, request, place, refused).run() => Ok((won?, false)),
        }
    })
    .await
}

/// Waits for a lease that is on offer to `place`, or until its outlook has changed.
async fn inherit<'a>(
    leases: &'a Leases,
    request: &Request,
    place: &Place<'_>,
    outlook: Outlook,
) -> Option<Attempt<'a>> {
    tokio::select! {
        biased;
        won = leases.succeed(&outlook.offers, request), if !outlook.offers.is_empty() => won,
        () = place.better_than(&outlook) => None,
    }
}

/// Tries until it is clear that someone holds a key. A split vote is not that, so of rivals that
/// start together, one wins.
async fn without_waiting<'a>(leases: &'a Leases, request: &Request) -> Result<Attempt<'a>> {
    let nodes = &leases.nodes;
    // A slow first contact or repair must not use up the time for settling a split vote.
    let mut deployment = nodes.majority(request.arrival + BRIEFLY).await?.deployment();
    let mut retry = nodes.retry(nodes.now() + BRIEFLY);
    let mut approach = Approach::Plain;
    let mut suspect: Option<(String, Moment)> = None;
    loop {
        let view = nodes.majority(retry.deadline).await?;
        if std::mem::replace(&mut deployment, view.deployment()) != deployment {
            retry.deadline = nodes.now() + BRIEFLY;
        }
        let (tokens, setback) = attempt(leases, &view, request, approach).await?;
        let Some(setback) = setback else { return Ok(tokens) };
        drop(tokens);
        let now = nodes.now();
        let error = match setback {
            Setback::Outage(error) => error,
            Setback::Blocked(blocked) => match Obstacle::find(nodes, request, &blocked)? {
                None => held(nodes, request, blocked[0].0, None),
                Some(Obstacle { position, value, certain, holder, .. }) => {
                    let earlier = suspect.filter(|(old, _)| *old == value).map(|(_, since)| since);
                    // Rivals for several keys can each win one. Their next tries have new tokens.
                    let certain = certain && (request.keys.len() == 1 || earlier.is_some());
                    let since = earlier.unwrap_or(now);
                    if certain || now >= since + STAYS {
                        return Err(held(nodes, request, position, holder));
                    }
                    suspect = Some((value, since));
                    held(nodes, request, position, holder)
                }
            },
        };
        // A refused `SET` does not say who is in the way, so it never has the last word.
        match std::mem::replace(&mut approach, Approach::InTurn { tickets: &[] }) {
            Approach::Plain => retry.pause().await,
            Approach::InTurn { .. } => retry.after(error).await?,
        }
    }
}
