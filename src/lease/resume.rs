//! Making a lease of a handle, once.
//!
//! Exclusion rests on the first round alone: a node takes the new token only if the handle's is there
//! and no other is in the way. The second round leaves a receipt, and a node says yes to one receipt
//! at most. That makes one caller succeed even among readers, and keeps the handle used although a
//! repair may copy its token back from a node that missed the release. Only a caller whose receipt has
//! won releases the handle's token, so one that fails earlier can leave the handle as it was.

use std::sync::Arc;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::attempt::Attempt;
use super::engine::Engine;
use super::guard::Guard;
use super::handle::Handle;
use super::held::{Lease, Leases, Part};
use super::id::{Origin, TokenId};
use super::passing::{Spend, Succeed, Way};
use super::request::Request;
use super::state::Turn;
use crate::error::{Error, Loss, Result};
use crate::keys::Form;
use crate::membership::View;
use crate::quorum::{Verdict, blocking_set};
use crate::round::{Blocker, Outcome, Token};
use crate::settings::BRIEFLY;
use crate::time::Moment;

/// How long a receipt outlasts the handle's token. It must be well above [`OVERDUE`].
const RECEIPT_MARGIN: Duration = Duration::from_secs(60);
/// How far past its end a handle is refused whatever the nodes have. A node that got the token late
/// keeps it late, and a repair can make that a majority. This leaves room for clocks that differ.
const OVERDUE: Duration = Duration::from_secs(5);

/// One caller's try at resuming a handle.
pub(crate) struct Resumption<'a> {
    pub engine: &'a Arc<Engine>,
    pub handle: &'a Handle,
    pub request: &'a Request,
}

/// New tokens that a majority has beside the handle's.
pub(crate) struct Heir<'a> {
    won: Attempt<'a>,
    old: Vec<Arc<Token>>,
    /// The longest time that a voter still had the handle's token for.
    life: Duration,
}

impl<'a> Resumption<'a> {
    fn leases(&self) -> &'a Leases {
        self.engine
    }

    fn resource(&self) -> String {
        self.handle.resources()[0].clone()
    }

    fn lost(&self, reason: Loss) -> Error {
        Error::Lost { resource: self.resource(), reason }
    }

    /// Whether the handle's end is over `margin` ago, by the nodes' clocks.
    fn has_ended(&self, view: &View, margin: Duration) -> bool {
        let nodes = &self.leases().nodes;
        nodes.node_time(view, nodes.now() - margin) / 1000 >= self.handle.0.ends
    }

    /// Puts new tokens beside the handle's, which stays as it was. After any error but
    /// [`Error::Lost`], another try may succeed.
    pub async fn inherit(&self, view: &View) -> Result<Heir<'a>> {
        let (leases, Request { terms, label, .. }) = (self.leases(), self.request);
        let (nodes, contents) = (&leases.nodes, &self.handle.0);
        if self.has_ended(view, OVERDUE) {
            return Err(self.lost(Loss::Expired));
        }
        let (since, sent) = (TokenId::parse(&contents.id).map_or(0, |id| id.since), nodes.now());
        // Its turn has ended, so it never passes to another task of this client.
        let turn = Turn { ends: Moment::ORIGIN, epoch: nodes.cover(view, sent + terms.ttl) };
        let valid_until = nodes.settings.drift.valid_until(sent, terms.ttl);
        let won = Attempt { nodes, parts: SmallVec::new(), valid_until, turn };
        let mut heir = Heir { won, old: Vec::new(), life: Duration::ZERO };

        let (ttl, mut rounds) = (terms.ttl.max(terms.at_least), Vec::new());
        let keys = self.handle.keys(&nodes.names)?;
        for ((key, mode), predecessor) in keys.into_iter().zip(&contents.predecessors) {
            let way = Way::Resume { ttl, predecessor: predecessor.clone() };
            let pass = leases.acquiring.enter(&key).await;
            let text = nodes.names.text(mode, Form::Token, &contents.id, &contents.holder);
            let old = Token::found_on(nodes.all(), key.clone(), text);
            let text = leases.token_text(mode, Origin::Resumed, since, label.as_deref());
            let new = view.new_token(key, text);
            heir.old.push(old.clone());
            heir.won.parts.push(Part { token: new.clone(), ticket: None });
            rounds.push(nodes.round(view, Succeed { old, new, way }, pass));
        }
        for round in rounds {
            heir.life = heir.life.max(self.judge(view, round.outcome().await)?);
        }
        heir.won.parts.iter().for_each(|part| part.token.grant());
        if nodes.now() >= valid_until {
            let elapsed = nodes.now().since(sent);
            return Err(Error::TooSlow { resource: self.resource(), ttl: terms.ttl, elapsed });
        }
        Ok(heir)
    }

    /// The time that the handle's token has left on one key, if the new token has won there.
    fn judge(&self, view: &View, Outcome { verdict, votes }: Outcome) -> Result<Duration> {
        let nodes = &self.leases().nodes;
        let lacking = votes.tally.no.len() - votes.blockers.len();
        // A receipt that a majority lacks has not won, and may be one that is being withdrawn.
        if verdict != Verdict::Won && votes.blockers.contains(&Blocker::Spent) {
            Err(self.lost(Loss::Resumed))
        } else if votes.blockers.contains(&Blocker::Broken) {
            Err(self.lost(Loss::Broken))
        } else if verdict == Verdict::Won {
            Ok(Duration::from_millis(votes.numbers.map_or(0, |left| *left.end())))
        } else if lacking >= blocking_set(votes.tally.nodes) {
            // The nodes round the TTL, and their clocks are known only so well.
            let ended = nodes.node_time(view, nodes.now() + BRIEFLY) / 1000 >= self.handle.0.ends;
            Err(self.lost(if ended { Loss::Expired } else { Loss::Gone }))
        } else if let Some(Blocker::Entry { value, .. }) = votes.blockers.first() {
            let holder = nodes.names.parse(value).and_then(|entry| entry.holder());
            Err(Error::Held { resource: self.resource(), holder })
        } else {
            Err(nodes.no_quorum(view, &votes.problems))
        }
    }

    /// Makes `heir` a lease, and uses the handle up. `None` if a recovery may have missed the new
    /// tokens. That leaves the handle as it was, and so does any error but [`Error::Lost`].
    pub async fn commit(&self, heir: Heir<'_>) -> Result<Option<Guard>> {
        let (nodes, terms) = (&self.leases().nodes, &self.request.terms);
        let Some(guard) = Guard::new(self.engine.clone(), heir.won, terms) else { return Ok(None) };
        let undelivered = Undelivered(Some(guard.lease().clone()));
        let view = self.leave_receipt(heir.life + RECEIPT_MARGIN).await?;
        // These are queued before the next wait, so that cancelling leaves no token behind.
        let old = heir.old.into_iter().map(|token| Part { token, ticket: None });
        let releases: Vec<_> = old.map(|part| part.let_go(nodes, &view, None)).collect();
        for round in releases {
            round.verdict().await;
        }
        if let Some(reason) = guard.loss() {
            return Err(self.lost(reason));
        }
        undelivered.deliver();
        Ok(Some(guard))
    }

    /// Leaves this caller's receipt on a majority for `life`, and gives the view in which it won.
    /// Failing or cancelling withdraws the receipt.
    async fn leave_receipt(&self, life: Duration) -> Result<Arc<View>> {
        let nodes = &self.leases().nodes;
        let (mut view, ttl) = (nodes.view(), nodes.settings.drift.ttl_for(life));
        let key = self.handle.own_key(&nodes.names, "used");
        let text = nodes.names.tombstone(&format!("{:032x}", nodes.settings.env.random()));
        let receipt = view.new_token(key, text);
        // It may be sent several times, and even a node that says no keeps it.
        receipt.grant();
        let part = Part { token: receipt.clone(), ticket: None };
        let mut pending = Attempt::pending(nodes, smallvec![part]);
        let spend = Spend { receipt, ttl };
        let mut round = nodes.send(&view, spend.clone(), view.voters());
        nodes.list_lingering(&spend.receipt.key, ttl).verdict().await;

        let mut retry = nodes.retry(nodes.outage_deadline());
        loop {
            let Outcome { verdict, votes } = round.outcome().await;
            match verdict {
                Verdict::Won => break,
                Verdict::Refused => return Err(self.lost(Loss::Resumed)),
                _ => retry.after(nodes.no_quorum(&view, &votes.problems)).await?,
            }
            view = nodes.majority(retry.deadline).await?;
            round = nodes.send(&view, spend.clone(), view.voters());
        }
        // A caller that has stalled may have won only because another's receipt has expired.
        if self.has_ended(&view, OVERDUE) {
            return Err(self.lost(Loss::Expired));
        }
        pending.parts.clear();
        Ok(view)
    }
}

/// A lease whose guard the caller does not have yet. Dropping this before the guard waives
/// `hold_at_least`, which would keep the lock for a job that never began.
struct Undelivered(Option<Arc<Lease>>);

impl Undelivered {
    fn deliver(mut self) {
        self.0 = None;
    }
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        if let Some(lease) = &self.0 {
            lease.state.lock().linger_until = Moment::ORIGIN;
        }
    }
}
