//! Finding and locking a free slot of a semaphore.

use std::collections::BTreeMap;
use std::time::Duration;

use smallvec::smallvec;

use crate::error::{Error, Result};
use crate::keys::Mode;
use crate::lease::{Approach, Attempt, Leases, Request, Setback, attempt};
use crate::membership::View;
use crate::round::{Call, Check};
use crate::settings::BRIEFLY;
use crate::time::Moment;
use crate::transport::{Script, convert, script};

static VACANT: Script = script!("../../lua/prelude.lua", "vacant.lua");

/// How many times a caller tries for a slot while some are free, even if rounds are slow. Each try
/// settles most of the rivals that pick at the same time.
const PICKS: usize = 16;

/// The slots of one semaphore.
pub(super) struct Slots<'a> {
    pub leases: &'a Leases,
    pub name: &'a str,
    pub count: usize,
}

impl<'a> Slots<'a> {
    /// Locks a free slot on the terms of `request`, by `latest`. Unless the semaphore `was_full`, it
    /// tries one at random before it asks the nodes which are free.
    pub async fn take(
        &self,
        request: &Request,
        latest: Moment,
        was_full: bool,
    ) -> Result<(usize, Attempt<'a>)> {
        let nodes = &self.leases.nodes;
        let until = latest.min(nodes.now() + BRIEFLY / 2);
        let (mut retry, mut tries) = (nodes.retry(until), 0);
        loop {
            let view = nodes.majority(until).await?;
            let free = match tries {
                0 if !was_full || self.count == 1 => Ok(vec![self.pick(self.count)]),
                _ => self.vacant(&view).await,
            };
            // A round spoiled by a node's restart is tried again like a miss: the caller never sees it.
            let mut outage = free.as_ref().err().cloned();
            let free = free.unwrap_or_default();
            if let Some(&slot) = free.get(self.pick(free.len())) {
                let keys = smallvec![nodes.names.slot_key(self.name, slot)];
                let label = request.label.clone();
                let request = Request { keys, mode: Mode::Exclusive, label, ..*request };
                match attempt(self.leases, &view, &request, Approach::Plain).await? {
                    (won, None) => return Ok((slot, won)),
                    (_, Some(Setback::Outage(error))) => outage = Some(error),
                    (_, Some(Setback::Blocked(_))) => {}
                }
            }
            let outraced = outage.is_none() && !free.is_empty() && tries < PICKS;
            if tries > 0 && nodes.now() >= if outraced { latest } else { until } {
                return Err(
                    outage.unwrap_or(Error::Held { resource: self.name.into(), holder: None })
                );
            }
            // The first few misses are only bad luck among rivals that pick at the same time.
            if tries > 2 || free.is_empty() {
                retry.pause().await;
            }
            tries += 1;
        }
    }

    fn pick(&self, among: usize) -> usize {
        (self.leases.nodes.settings.env.random() % among.max(1) as u128) as usize
    }

    /// The slots that the most nodes report free, looking upwards from one at random.
    async fn vacant(&self, view: &View) -> Result<Vec<usize>> {
        let _pass = self.leases.acquiring.enter(self.name).await;
        let args = (self.name, self.count, self.pick(self.count));
        let call = Call::script(&VACANT).args(args).check(Check::None);
        let answers = self.leases.nodes.gather(view, call, Duration::ZERO, convert::<Vec<usize>>);
        let mut reports = BTreeMap::<usize, usize>::new();
        for slot in answers.await?.into_iter().flatten().flatten().filter(|&slot| slot < self.count)
        {
            *reports.entry(slot).or_default() += 1;
        }
        let most = reports.values().max().copied();
        reports.retain(|_, count| Some(*count) == most);
        Ok(reports.into_keys().collect())
    }
}
