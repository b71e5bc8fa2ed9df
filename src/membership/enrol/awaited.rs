//! The clients that a recovery is waiting for, and an operator's way to end that wait.

use std::time::Duration;

use futures::future::try_join_all;

use super::register::{Enrolled, Settled, Version};
use super::sets::Set;
use crate::error::{Error, Problem, Result, require};
use crate::holder::{Awaited, ClientId, Holder};
use crate::membership::nodes::Nodes;
use crate::membership::view::View;
use crate::quorum::NodeSet;
use crate::round::Call;
use crate::settings::BRIEFLY;
use crate::time::Moment;

/// How many reports one call reads.
const PAGE: usize = 2_000;
/// For how long errors name the same clients, so that failing calls do not load the nodes.
const FRESH: Duration = Duration::from_secs(1);

impl Nodes {
    /// The clients that may have a lease which the nodes of a founding under `view` lack.
    pub(in crate::membership) async fn find_awaited(
        &self,
        view: &View,
    ) -> Result<Vec<Enrolled>, Problem> {
        // A spare may be a member for other clients.
        let registers = view.reachable().iter().map(async |node| {
            let clock = self.nodes[node].clock(view.nodes[node].stamp()).await?;
            self.remember(self.read_set(node, Set::Register, clock).await?);
            Ok(())
        });
        try_join_all(registers).await?;
        let reports =
            try_join_all(view.usable().iter().map(|node| self.reports(view, node))).await?;
        let register = &self.enrolments.witness.lock().register;
        Ok(register.awaited(self.now(), &reports, view.majority()))
    }

    /// Adds the enrolments that `nodes` have to this client's copy, which outlasts their going away.
    pub(in crate::membership) async fn recall(&self, nodes: NodeSet) -> Result<(), Problem> {
        let reads = nodes.iter().map(async |node| {
            self.remember(self.read_set(node, Set::Register, self.clock_of(node)).await?);
            Ok(())
        });
        try_join_all(reads).await.map(drop)
    }

    /// The other clients that any node or this client's copy has an enrolment of.
    pub(in crate::membership) async fn others_enrolled(
        &self,
        view: &View,
    ) -> Result<Vec<Holder>, Problem> {
        self.recall(view.reachable()).await?;
        let all = self.enrolments.witness.lock().register.enrolled(self.now());
        let others = all.iter().filter(|client| client.version.client != self.id);
        Ok(others.map(|client| Holder::parse(&client.holder).unwrap_or_default()).collect())
    }

    async fn reports(&self, view: &View, node: usize) -> Result<Settled, Problem> {
        let (seen, mut reports) = (&view.nodes[node], Vec::<String>::new());
        loop {
            let (key, from) = (vec![self.names.own_key("reports")], reports.len());
            let call = Call::plain("ZRANGE").keys(key).args((from, from + PAGE - 1));
            reports.extend(self.nodes[node].call::<Vec<String>>(call, Some(seen.stamp())).await?);
            if reports.len() < from + PAGE {
                break;
            }
        }
        let nonce = format!("{}:", seen.nonce());
        let version = |report: &String| Some(Version::parse(report.strip_prefix(&nonce)?)?.0);
        Ok(reports.iter().filter_map(version).collect())
    }

    /// Finds out whom a recovery is waiting for now that its pause is over, so that errors can say.
    pub(in crate::membership) async fn look_up_awaited(&self, view: &View) {
        let _reading = self.enrolments.awaited.reading.lock().await;
        if self.is_past_pause(view)
            && self.awaited(view).is_none()
            && let Ok(clients) = self.find_awaited(view).await
        {
            self.note_awaited(clients);
        }
    }

    /// Fails while a recovery is waiting for some client, whose locks the nodes may not show.
    /// A reader asks both before and after its read, since a recovery can begin or end during that.
    pub async fn require_no_awaited(&self) -> Result<()> {
        self.settled().await;
        let mut retry = self.retry(self.now() + BRIEFLY);
        loop {
            let view = self.view();
            if !(view.must_found() && view.must_recover()) {
                return Ok(());
            }
            match self.find_awaited(&view).await {
                Ok(clients) if clients.is_empty() => return Ok(()),
                Ok(clients) => {
                    self.note_awaited(clients);
                    return Err(self.no_quorum(&view, &[]));
                }
                Err(_) => retry.after(self.no_quorum(&view, &[])).await?,
            }
        }
    }

    fn note_awaited(&self, clients: Vec<Enrolled>) {
        let (cache, now) = (&self.enrolments.awaited, self.now());
        let describe = |Enrolled { version, holder, until }| {
            let (client, time_left) = (ClientId(version.client), Moment::since(until, now));
            Awaited { client, holder: Holder::parse(&holder).unwrap_or_default(), time_left }
        };
        *cache.found.lock() = Some((now, clients.into_iter().map(describe).collect()));
    }

    /// What [`Self::look_up_awaited`] has lately found.
    pub(in crate::membership) fn awaited(&self, view: &View) -> Option<Vec<Awaited>> {
        let found = self.enrolments.awaited.found.lock();
        let (at, clients) = found.as_ref().filter(|_| view.must_found())?;
        (self.now() < *at + FRESH).then(|| clients.clone())
    }

    /// Withdraws the enrolment of a client that a recovery is waiting for.
    pub async fn forget(&self, ClientId(client): ClientId) -> Result<Holder> {
        require!(!self.settings.read_only, "a read-only client cannot forget another");
        self.settled().await;
        let mut retry = self.retry(self.now() + self.settings.outage_timeout);
        loop {
            let view = self.view();
            let failure = match self.withdraw(&view, client).await {
                Ok(Some(holder)) => return Ok(holder),
                Ok(None) if view.has_majority() || view.must_found() => {
                    let id = ClientId(client);
                    return Err(Error::Invalid(format!("no recovery is waiting for client {id}")));
                }
                _ => self.no_quorum(&view, &[]),
            };
            retry.after(failure).await?;
        }
    }

    async fn withdraw(&self, view: &View, client: u64) -> Result<Option<Holder>, Problem> {
        if !view.must_found() {
            return Ok(None);
        }
        let mut awaited = self.find_awaited(view).await?.into_iter();
        let Some(found) = awaited.find(|found| found.version.client == client) else {
            return Ok(None);
        };
        let life = self.settings.drift.ttl_for(found.until.since(self.now())) + FRESH;
        let change = [(found.version.withdrawal(), Some(life))];
        let write = |node: usize| {
            self.nodes[node].call::<()>(self.change(Set::Register, &change, true), None)
        };
        try_join_all(view.usable().iter().map(write)).await?;
        Ok(Some(Holder::parse(&found.holder).unwrap_or_default()))
    }
}
