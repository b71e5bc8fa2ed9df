//! The sorted sets whose members each last until their score, and which merge by union.

use std::time::Duration;

use super::register::untorn;
use crate::error::Problem;
use crate::keys::Key;
use crate::membership::nodes::Nodes;
use crate::round::{Call, Check, Round};
use crate::time::{Moment, millis};
use crate::transport::{Script, script};

static ADD: Script = script!("add.lua");

/// How many members one call writes, and how many it reads.
const WRITTEN: usize = 500;
const PAGE: usize = 5_000;
/// How many clients keep a copy of each node's register.
pub(super) const WITNESSES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::membership) enum Set {
    /// See [`super::register`].
    Register,
    /// The keys that may outlive their client, which nobody would put back.
    Lingering,
}

/// A member, and how long it must last at least. `None` removes it.
pub(super) type Change = (String, Option<Duration>);

impl Nodes {
    fn key_of(&self, set: Set) -> Vec<Key> {
        vec![self.names.own_key(match set {
            Set::Register => "register",
            Set::Lingering => "lingering",
        })]
    }

    /// The call that makes `changes`, and if they are `news` tells the witnesses.
    pub(super) fn change(&self, set: Set, changes: &[Change], news: bool) -> Call {
        let changes: Vec<_> =
            changes.iter().map(|(member, life)| (member, life.map_or(0, millis))).collect();
        let witnesses = if news { WITNESSES } else { 0 };
        Call::script(&ADD).keys(self.key_of(set)).args((witnesses, changes)).check(Check::None)
    }

    /// Notes on every node that `key` may be there for `life`, whatever becomes of this client.
    pub fn list_lingering(&self, key: &Key, life: Duration) -> Round {
        let change = [(key.to_string(), Some(self.settings.drift.ttl_for(life)))];
        self.send(&self.view(), self.change(Set::Lingering, &change, false), self.all())
    }

    /// The members of a set on a node whose clock shows `clock` milliseconds, each with its end.
    pub(in crate::membership) async fn read_set(
        &self,
        node: usize,
        set: Set,
        clock: u64,
    ) -> Result<Vec<(String, Moment)>, Problem> {
        let now = self.now();
        let (members, is_whole) = self.read_pages(node, set, clock, now).await?;
        if is_whole || set != Set::Register {
            return Ok(members);
        }
        Ok(untorn(members, self.read_pages(node, set, clock, now).await?.0))
    }

    /// Goes through a set once, and says whether one call had all of it. `clock` was read at `now`.
    async fn read_pages(
        &self,
        node: usize,
        set: Set,
        clock: u64,
        now: Moment,
    ) -> Result<(Vec<(String, Moment)>, bool), Problem> {
        let (mut members, mut from) = (Vec::new(), clock);
        loop {
            // Pages go by score, since a member that is lengthened meanwhile only moves on.
            let range = (from, "+inf", "BYSCORE", "LIMIT", 0, PAGE, "WITHSCORES");
            let call = Call::plain("ZRANGE").keys(self.key_of(set)).args(range).check(Check::None);
            let page: Vec<(Vec<u8>, f64)> = match self.nodes[node].call(call, None).await {
                // The next write replaces rubbish.
                Err(Problem::Reply(text)) if text.starts_with("WRONGTYPE") => Vec::new(),
                page => page?,
            };
            let last = page.get(PAGE - 1).map(|(_, score)| *score as u64);
            members.extend(page.into_iter().filter_map(|(member, score)| {
                let left = Duration::from_millis((score as u64).saturating_sub(clock));
                Some((String::from_utf8(member).ok()?, now + left.min(crate::limits::MAX_TTL * 2)))
            }));
            match last {
                Some(last) if last < u64::MAX => from = last.max(from + 1),
                _ => return Ok((members, from == clock)),
            }
        }
    }

    /// Adds `members`, each with its end, to a set on a node.
    pub(in crate::membership) async fn write_set(
        &self,
        node: usize,
        set: Set,
        members: &[(String, Moment)],
    ) -> Result<(), Problem> {
        for page in members.chunks(WRITTEN) {
            let now = self.now();
            let changes: Vec<Change> =
                page.iter().map(|(member, end)| (member.clone(), Some(end.since(now)))).collect();
            self.nodes[node].call::<()>(self.change(set, &changes, false), None).await?;
        }
        Ok(())
    }
}
