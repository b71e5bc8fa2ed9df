//! Leaving a lease on the nodes under a handle's token, which no guard holds and nobody renews.

use std::time::Duration;

use super::attempt::Attempt;
use super::handle::{Contents, Handle, Kind};
use super::held::{Lease, Leases, Part};
use super::id::{Origin, TokenId};
use super::passing::{Succeed, Way};
use crate::error::{Error, Loss, Result, require};
use crate::keys::{Form, Mode};
use crate::membership::View;
use crate::quorum::Verdict;
use crate::time::Moment;

/// A handle whose tokens are on a majority. Unless it is kept, dropping this releases them,
/// as dropping the guard would have released the lease's.
pub(super) struct Detached<'a> {
    handle: Handle,
    tokens: Attempt<'a>,
    /// The end of the lease's `hold_at_least`, which these tokens have taken over.
    pub linger_until: Moment,
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        let nodes = self.tokens.nodes;
        if self.linger_until > nodes.now() {
            for part in self.tokens.parts.drain(..) {
                part.let_go(nodes, &nodes.view(), Some(self.linger_until));
            }
        }
    }
}

impl Detached<'_> {
    pub fn keep(mut self) -> Handle {
        self.tokens.parts.clear();
        self.handle.clone()
    }
}

impl Lease {
    /// Puts a handle's tokens beside this lease's, for `ttl` or what `hold_at_least` still asks.
    /// From then on the lease's own release leaves nothing behind.
    pub(super) async fn detach<'a>(
        &self,
        leases: &'a Leases,
        ttl: Duration,
    ) -> Result<Detached<'a>> {
        let nodes = &leases.nodes;
        let linger_until = self.begin_detaching(leases)?;
        let (mut handle, view) = (self.new_handle(leases)?, nodes.view());
        let part = |(key, mode)| {
            let text = nodes.names.text(mode, Form::Token, &handle.0.id, &handle.0.holder);
            let token = view.new_token(key, text);
            // It may be sent several times, and repair may copy it.
            token.grant();
            Part { token, ticket: None }
        };
        let parts = handle.keys(&nodes.names)?.into_iter().map(part).collect();
        let tokens = Attempt::pending(nodes, parts);

        let mut retry = nodes.retry(nodes.outage_deadline());
        loop {
            let end = self.held(leases)?.0.end();
            let view = nodes.majority(retry.deadline.min(end)).await?;
            // A recovery can outlast the lease.
            drop(self.held(leases)?);
            let (epoch, until) = (nodes.epoch(), linger_until.max(nodes.now() + ttl));
            let failure = self.put_beside(leases, &view, &tokens, until).await?;
            {
                let (mut state, _) = self.held(leases)?;
                // Putting this lease back after a recovery removes whatever stands beside it.
                if failure.is_none() && nodes.epoch() == epoch {
                    state.linger_until = Moment::ORIGIN;
                    handle.0.ends = nodes.node_time(&view, until) / 1000;
                    return Ok(Detached { handle, tokens, linger_until });
                }
            }
            if let Some(failure) = failure {
                retry.after(failure).await?;
            }
        }
    }

    /// Keeps further guards and other tasks from getting the lease. Gives the end of `hold_at_least`.
    fn begin_detaching(&self, leases: &Leases) -> Result<Moment> {
        let (mut state, _) = self.held(leases)?;
        require!(
            state.guards == 1,
            "{:?} has other guards of the same owner, which keep it; detach the last one",
            self.resource(leases)
        );
        state.detaching = true;
        Ok(state.linger_until)
    }

    /// A handle for this lease, with no end yet.
    fn new_handle(&self, leases: &Leases) -> Result<Handle> {
        let nodes = &leases.nodes;
        // A permit's slot comes first, and its semaphore last.
        let entry = self.parts.last().and_then(|part| nodes.names.parse(&part.token.text));
        let entry = entry.ok_or_else(|| self.error(leases, Loss::Gone))?;
        let kind = match (entry.mode, nodes.names.slot_of(&self.parts[0].token.key)) {
            (Mode::Permit(permits), Some(slot)) => Kind::Permit(permits, slot),
            (Mode::Read, _) => Kind::Read,
            _ => Kind::Exclusive,
        };
        let since = TokenId::parse(entry.id).map_or(0, |id| id.since);
        let id = TokenId::new(Origin::Detached, since, nodes.settings.env.random());
        let id_of = |part: &Part| Some(nodes.names.parse(&part.token.text)?.id.to_owned());
        let predecessors: Option<_> = self.parts.iter().map(id_of).collect();
        Ok(Handle(Box::new(Contents {
            prefix: nodes.names.prefix.clone(),
            resources: self.resources(leases).collect(),
            kind,
            id: id.encode(&mut [0; 32]).into(),
            holder: entry.holder.into(),
            predecessors: predecessors.ok_or_else(|| self.error(leases, Loss::Gone))?,
            ends: 0,
        })))
    }

    /// One try at putting `tokens` on the voters of `view`. Gives the reason if another is needed.
    async fn put_beside(
        &self,
        leases: &Leases,
        view: &View,
        tokens: &Attempt<'_>,
        until: Moment,
    ) -> Result<Option<Error>> {
        let (nodes, mut rounds) = (&leases.nodes, Vec::new());
        for (old, new) in self.parts.iter().zip(&tokens.parts) {
            let (old, new) = (old.token.clone(), new.token.clone());
            let pass = leases.acquiring.enter(&new.key).await;
            // No client will put it back in a recovery.
            rounds.push(nodes.list_lingering(&new.key, until.since(nodes.now())));
            rounds.push(nodes.round(view, Succeed { old, new, way: Way::Detach { until } }, pass));
        }
        let mut failure = None;
        for round in rounds {
            let outcome = round.outcome().await;
            self.heed(leases, &outcome, true)?;
            if outcome.verdict != Verdict::Won {
                failure.get_or_insert_with(|| nodes.no_quorum(view, &outcome.votes.problems));
            }
        }
        Ok(failure)
    }
}
