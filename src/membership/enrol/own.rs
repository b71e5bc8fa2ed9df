//! This client's own enrolment. It keeps one rule: a node whose vote gives this client validity
//! already has an enrolment that outlasts that validity.
//!
//! The enrolment is a vital command, so it reaches each node before the request, and if it fails no
//! later vote counts. Whenever the client draws conclusions from the leases that it has, it first
//! starts a new [`Epoch`]. A round that began in an earlier one then gives no validity.

use std::time::Duration;

use super::register::Version;
use super::sets::{Change, Set};
use super::state::{Epoch, Own};
use crate::error::Problem;
use crate::membership::nodes::Nodes;
use crate::membership::view::View;
use crate::quorum::NodeSet;
use crate::round::Call;
use crate::time::Moment;
use crate::transport::{Script, script};

static REPORT: Script = script!("../../lua/full.lua", "report.lua");

/// How far an enrolment is put beyond the validity that it must cover.
const MARGIN: Duration = Duration::from_secs(5);
/// How much of that may be used up before it is lengthened again.
const SLACK: Duration = Duration::from_millis(1_900);
/// By how much an enrolment must be too long before a running client withdraws it.
const EXCESS: Duration = Duration::from_secs(30);
/// For how long a change is published again on each node that begins a new life. After that, a witness
/// has read it, or is about to.
const FRESH_NEWS: Duration = Duration::from_secs(1);

impl Nodes {
    /// Enrols this client until `valid_until` at least, ahead of a round under `view`.
    pub fn cover(&self, view: &View, valid_until: Moment) -> Epoch {
        let own = &mut *self.enrolments.own.lock();
        own.asked = own.asked.max(valid_until);
        own.lately = own.lately.max(valid_until);
        if !own.used && view.has_majority() {
            own.used = true;
            self.enrolments.outdated.notify_waiters();
        }
        self.lengthen(own, valid_until);
        self.greet(own, view);
        own.epoch
    }

    pub fn epoch(&self) -> Epoch {
        self.enrolments.own.lock().epoch
    }

    /// Voids the rounds in flight. The leases that exist after this call are all that there will be,
    /// until a round begins in the new epoch.
    pub fn next_epoch(&self) -> Epoch {
        let own = &mut *self.enrolments.own.lock();
        (own.epoch, own.asked) = (Epoch(own.epoch.0 + 1), Moment::ORIGIN);
        own.epoch
    }

    /// Keeps the enrolment beyond `needed`. Says whether it is far longer than it need be.
    pub fn review_enrolment(&self, needed: Moment) -> bool {
        let own = &mut *self.enrolments.own.lock();
        self.lengthen(own, needed);
        let lately = std::mem::take(&mut own.lately);
        own.until > needed.max(lately).max(self.now()) + EXCESS
    }

    /// Replaces the enrolment with one that covers `needed`, which the caller found in `epoch`.
    pub fn shorten_enrolment(&self, needed: Moment, epoch: Epoch) {
        let own = &mut *self.enrolments.own.lock();
        let needed = needed.max(own.asked);
        let until = if needed > self.now() { needed + MARGIN } else { Moment::ORIGIN };
        if own.epoch == epoch && until < own.until {
            self.next_version(own, until);
        }
    }

    /// Waits until the nodes that answer have had the present version, and the releases before it.
    pub async fn drain_enrolment(&self) {
        let number = self.enrolments.own.lock().number;
        self.drain().await;
        self.enrolments.own.lock().drained = number;
    }

    /// Whether the nodes need hear no more of this client. It is enrolled before it puts anything on them.
    pub fn has_left(&self) -> bool {
        let own = self.enrolments.own.lock();
        own.until <= self.now() && own.drained == own.number
    }

    /// Starts a version that nobody has withdrawn and that has no report, if the present one may
    /// have either from before this client's last lease. Gives its number.
    pub fn refresh_version(&self) -> u64 {
        let own = &mut *self.enrolments.own.lock();
        if own.used {
            self.next_version(own, own.until);
        }
        own.number
    }

    /// Says that the leases are about to be listed for a report on `node`, under the version `number`.
    pub fn begin_report(&self, node: usize, number: u64) {
        let own = &mut *self.enrolments.own.lock();
        if own.number == number {
            own.reported = own.reported | NodeSet::only(node);
        }
    }

    /// Says whether a renewal that began under the version `number`, during a founding, may count.
    ///
    /// A report vouches for the validity of the leases. If a node that has one is not among those that
    /// `renewed`, it would go on vouching for too little, and could stand in for them after a further
    /// loss. So the version is withdrawn, which voids its reports, and the renewal must be made again.
    pub fn reports_allow(&self, number: u64, renewed: NodeSet) -> bool {
        let own = &mut *self.enrolments.own.lock();
        if own.number == number && !(own.reported - renewed).is_empty() {
            self.next_version(own, own.until);
        }
        own.number == number
    }

    /// Resolves once [`Self::refresh_version`] would no longer give `number`.
    pub async fn version_outdated(&self, number: u64) {
        let outdated = self.enrolments.outdated.notified();
        let stands = |own: &Own| own.number == number && !own.used;
        if stands(&self.enrolments.own.lock()) {
            outdated.await;
        }
    }

    /// Puts the highest fencing token back on a node that is out, and then says there that every
    /// lease of the version `number` is back.
    pub async fn report(&self, view: &View, node: usize, number: u64) -> Result<(), Problem> {
        let (seen, version) = (&view.nodes[node], Version { client: self.id, number });
        let (fence, until) = {
            let own = self.enrolments.own.lock();
            (own.fence, own.until)
        };
        if fence > 0 {
            self.nodes[node].restore(seen.bytes(), fence, &[]).await?;
        }
        if until <= self.now() {
            return Ok(());
        }
        let report = format!("{}:{}", seen.nonce(), version.withdrawal());
        let call = Call::script(&REPORT).args((seen.bytes(), report));
        self.nodes[node].call(call, Some(seen.stamp())).await
    }

    /// Tells the nodes of this client as they come and change, for as long as it lives.
    pub async fn stay_enrolled(&self) {
        loop {
            let view = self.view();
            self.greet(&mut self.enrolments.own.lock(), &view);
            self.changed(&view).await;
        }
    }

    /// Enrols on the nodes that are in a new life in `view`, since they may have lost everything.
    fn greet(&self, own: &mut Own, view: &View) {
        if own.told.is_some_and(|told| told >= view.version) {
            return;
        }
        own.told = Some(view.version);
        own.lives.resize(view.nodes.len(), (0, 0));
        let is_new = |&node: &usize| {
            let life = view.nodes[node].life();
            std::mem::replace(&mut own.lives[node], life) != life
        };
        let new: NodeSet = view.reachable().iter().filter(is_new).collect();
        // A change of mark has every client do this at once, so the witnesses are told only of what
        // they may have missed through it.
        self.post(&self.records(own), new, self.now() < own.announced + FRESH_NEWS);
        new.iter().for_each(|node| self.join_roll(node));
    }

    fn lengthen(&self, own: &mut Own, valid_until: Moment) {
        if valid_until + (MARGIN - SLACK) <= own.until || valid_until <= self.now() {
            return;
        }
        let news = valid_until > own.until;
        own.until = valid_until + MARGIN;
        if news {
            own.announced = self.now();
        }
        let mut records = self.records(own);
        records.truncate(1);
        self.post(&records, self.all(), news);
    }

    fn next_version(&self, own: &mut Own, until: Moment) {
        own.withdrawn = own.withdrawn.max(own.until);
        (own.number, own.until, own.used) = (own.number + 1, until, false);
        (own.announced, own.reported) = (self.now(), NodeSet::default());
        self.enrolments.outdated.notify_waiters();
        self.post(&self.records(own), self.all(), true);
    }

    /// What a node should have of this client: its enrolment first, unless that has ended.
    fn records(&self, own: &Own) -> Vec<Change> {
        let (now, drift) = (self.now(), &self.settings.drift);
        let version = |back| Version { client: self.id, number: own.number.saturating_sub(back) };
        let mut records = Vec::new();
        if own.until > now {
            let life = drift.ttl_for(own.until.since(now));
            records.push((version(0).enrolment(self.names.holder()), Some(life)));
        }
        if own.withdrawn > now {
            // Copies of the old version may have gained a little on their way.
            let life = drift.ttl_for(drift.ttl_for(own.withdrawn.since(now)) + MARGIN);
            records.push((version(2).withdrawal(), None));
            records.push((version(1).withdrawal(), Some(life)));
            records.push((version(1).enrolment(self.names.holder()), None));
        }
        records
    }

    fn post(&self, records: &[Change], nodes: NodeSet, news: bool) {
        for node in nodes.iter().filter(|_| !records.is_empty()) {
            self.nodes[node].post(self.change(Set::Register, records, news));
        }
    }
}
