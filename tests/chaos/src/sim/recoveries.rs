//! What a majority's loss excuses, and by when it must be over.
//!
//! This follows "When a majority loses its data" in docs/guarantees.md. It goes by the faults, by
//! the lives of the processes and by what the nodes have, and never by what a client concluded.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::clock::Millis;
use super::director::{Cue, Director};
use super::faults::{SLIGHT_DELAY, UNREACHABLE};
use super::marks::holders_on_record;
use super::premise::majority;
use super::process::{End, Life};
use crate::check::{Rule, Violation};
use crate::history::{Fault, History, Hold, HoldId, Target};

/// How often the nodes are looked at during a recovery.
const LOOK: Millis = 50;
/// For how long after the nodes' return an unknown holder is waited for.
const PAUSE: Millis = 2_000;
/// How long a client needs to connect again and be heard.
const RECONNECT: Millis = 700;
/// How long a node must have answered before a recovery ends, for what it has to count.
const ANSWERING: Millis = 1_000;
/// Running clients know of a holder within this time.
const KNOWN: Millis = 2_000;
/// A holder that is back hears within this time that its lock has gone to another.
const TOLD: Millis = 1_500;
/// Locking resumes within this time of the nodes' return.
pub(super) const RESUME: Millis = 3_000;
/// How long after its longest TTL a dead client is waited for, at most.
pub(super) const ENROLMENT: Millis = 7_000;

/// A time in which a majority was new, or had lost its data.
#[derive(Debug, Default)]
pub(super) struct Recovery {
    from: Millis,
    to: Option<Millis>,
    /// The nodes that had a seat, and during a resize those that were to have one.
    lists: Vec<Vec<usize>>,
    /// Since when a node has served without a break, and had a lease or the enrolment of a label.
    on_record: BTreeMap<(usize, String), Millis>,
}

/// A node's loss of its data.
#[derive(Debug)]
pub(super) struct Wipe {
    pub node: usize,
    pub at: Millis,
    /// When it served again.
    pub back: Option<Millis>,
}

impl Director {
    /// Notes which nodes are back, and whether a recovery has begun or ended.
    pub fn watch_recovery(&mut self) {
        let now = self.now();
        for index in 0..self.wipes.len() {
            let Wipe { node, back, .. } = self.wipes[index];
            self.wipes[index].back = back.or_else(|| self.is_master(node).then_some(now));
        }
        let under_way = self.recoveries.pop_if(|last| last.to.is_none());
        if !self.has_lost_majority() {
            return self
                .recoveries
                .extend(under_way.map(|last| Recovery { to: Some(now), ..last }));
        }
        let mut recovery = under_way.unwrap_or_else(|| {
            self.cue(now + LOOK, Cue::WatchRecovery);
            Recovery { from: now, ..Recovery::default() }
        });
        for list in self.lists.seats_and_plan() {
            if !recovery.lists.iter().any(|known| known == list) {
                recovery.lists.push(list.to_vec());
            }
        }
        let before = std::mem::take(&mut recovery.on_record);
        for &node in self.lists.current().iter().filter(|&&node| self.is_serving(node)) {
            for label in self.on_node(node, |node| holders_on_record(node)).unwrap_or_default() {
                let key = (node, label);
                recovery.on_record.insert(key.clone(), before.get(&key).copied().unwrap_or(now));
            }
        }
        self.recoveries.push(recovery);
    }

    /// Looks at the nodes, and does so again soon unless the recovery is over.
    pub fn keep_watching_recovery(&mut self) {
        self.note_repairs();
        if self.is_recovering() {
            self.cue(self.now() + LOOK, Cue::WatchRecovery);
        }
    }

    pub fn is_recovering(&self) -> bool {
        self.recoveries.last().is_some_and(|last| last.to.is_none())
    }
}

/// A finished run, as the promise sees it.
pub(super) struct Hindsight<'a> {
    history: &'a History,
    director: &'a Director,
    lives: Vec<Life>,
}

impl<'a> Hindsight<'a> {
    pub fn new(history: &'a History, director: &'a Director) -> Self {
        let lives = director.processes.iter().map(|process| process.life()).collect();
        Self { history, director, lives }
    }

    /// Why the promise allows these two holders, if it does.
    pub fn excuse_for_overlap(&self, overlap: &Violation) -> Option<&'static str> {
        let [first, second] = [0, 1].map(|index| self.hold(overlap.holds[index]));
        let end = [first, second].map(|hold| hold.grant.as_ref().map(|grant| ms(grant.to)));
        let both_held = ms(overlap.at)..end[0].min(end[1])?;
        // A holder that is back must hear of its loss, fixed lease or not.
        let hears = |span: Range<Millis>| {
            self.director.recoveries.iter().all(|recovery| !meet(&self.span(recovery), &span))
                && self.history.faults.iter().all(|fault| !self.is_on_nodes(fault, &span))
                && [first, second].iter().all(|hold| self.is_undisturbed(self.life(hold), &span))
        };
        if stretches(both_held, TOLD).any(hears) {
            return None;
        }
        // A holder that was stalled with the votes in hand gets its guard after the other.
        [(first, second), (second, first)].into_iter().find_map(|(holder, other)| {
            self.between(holder, other).find_map(|recovery| self.excuse(holder, recovery))
        })
    }

    /// Whether a fencing token rested on the clocks alone, since its client was away for a recovery.
    pub fn token_was_forgotten(&self, broken: &Violation) -> bool {
        let higher = self.hold(broken.holds[0]);
        let since = ms(higher.asked)..ms(broken.at);
        self.director.recoveries.iter().any(|recovery| {
            meet(&self.span(recovery), &since) && self.missed(self.life(higher), recovery)
        })
    }

    /// The recoveries that took longer than they may.
    pub fn late_recoveries(&self) -> Vec<Violation> {
        let scenario = &self.director.stage.scenario;
        let allowed = RESUME + ms(scenario.restart_delay) + self.director.setback;
        let late = |recovery: &Recovery| {
            let span = self.span(recovery);
            let free = self.last_obstacle(&span);
            (span.end > free + allowed).then(|| Violation {
                rule: Rule::Recovery,
                at: Duration::from_millis(span.end),
                message: format!("a recovery went on for {} ms with no cause", span.end - free),
                holds: Vec::new(),
            })
        };
        self.director.recoveries.iter().filter_map(late).collect()
    }

    /// Whether a process was gone by the end of the last recovery, and had not left cleanly.
    pub fn anyone_vanished(&self) -> bool {
        let end = self.director.recoveries.last().map_or(0, |last| self.span(last).end);
        let is_gone = |life: &&Life| life.end.is_some_and(|(at, _)| at < end);
        self.lives.iter().filter(is_gone).any(|life| !self.left_cleanly(life))
    }

    /// The last time at which a fault, or a client that was silent, could hold up a recovery.
    fn last_obstacle(&self, span: &Range<Millis>) -> Millis {
        let wipes = self.director.wipes.iter().filter(|wipe| wipe.at < span.end);
        let returns = wipes.map(|wipe| wipe.back.unwrap_or(span.end));
        let faults = self.history.faults.iter().filter(|fault| ms(fault.from) < span.end);
        let faults =
            faults.map(|fault| ms(if self.is_wipe(fault) { fault.from } else { fault.to }));
        let enrolment = ms(self.director.stage.scenario.mix.long_ttl) + ENROLMENT;
        // An operator's command that began during the recovery cannot have got a lease.
        let may_hold = |life: &&Life| life.is_worker || life.start < span.start;
        let gone = self.lives.iter().filter(may_hold).filter_map(|life| {
            let (at, _) = life.end.filter(|&(at, _)| at < span.end && !self.left_cleanly(life))?;
            let forgotten = self.forgotten(life, span).last();
            Some(forgotten.unwrap_or((at + enrolment).saturating_sub(RESUME - PAUSE)))
        });
        let starts = self.lives.iter().map(|life| life.start).filter(|&start| start < span.end);
        returns.chain(faults).chain(gone).chain(starts).fold(span.start, Millis::max)
    }

    /// Whether a process exited by itself while the nodes were up, and nothing hid that afterwards.
    /// An old copy of the data does, unless a client that heard of the exit is still running.
    fn left_cleanly(&self, life: &Life) -> bool {
        let Some((at, End::Exited)) = life.end else { return false };
        let exit = at.saturating_sub(RECONNECT)..at + LOOK;
        let heard = |other: &Life| {
            other.start + KNOWN <= at
                && other.end.is_none_or(|(end, _)| {
                    end >= self.director.recoveries.last().map_or(0, |last| self.span(last).end)
                })
        };
        self.director.stage.scenario.spares_every_client()
            && self.history.faults.iter().all(|fault| !self.is_on_nodes(fault, &exit))
            && self.lives.iter().any(heard)
    }

    /// The recoveries that came after `holder` asked, and before `other` was granted.
    fn between(&self, holder: &Hold, other: &Hold) -> impl Iterator<Item = &'a Recovery> {
        let (asked, granted) = (ms(self.lease_of(holder).asked), other.answered().map_or(0, ms));
        self.director.recoveries.iter().filter(move |recovery| {
            // During a resize a spare can stand in, and locking then resumes before the list is whole.
            let stand_in = recovery.lists.len() > 1 && recovery.from + PAUSE <= granted;
            recovery.to.is_some_and(|to| asked < to && (to <= granted + LOOK || stand_in))
        })
    }

    fn excuse(&self, holder: &Hold, recovery: &Recovery) -> Option<&'static str> {
        let life = self.life(holder);
        if self.forgotten(life, &self.span(recovery)).next().is_some() {
            return Some("overlaps after forget");
        }
        if self.reached_only_spares(recovery) {
            return Some("overlaps on spares alone");
        }
        let is_known = self.is_on_record(life, recovery) || self.is_witnessed(holder, recovery);
        (self.missed(life, recovery) && !is_known).then_some("overlaps with an unknown holder")
    }

    /// Whether a client was cut off from all of one list for a pause, while a majority of another was
    /// nodes beyond the first. Those look like a new deployment.
    fn reached_only_spares(&self, recovery: &Recovery) -> bool {
        let [old, new] = &recovery.lists[..] else { return false };
        let is_cut = |client, node, pause: &Range<Millis>| {
            let mut faults = self.history.faults.iter();
            faults.any(|fault| {
                fault.on == Target::Link { client, node } && meet(&lasting(fault), pause)
            })
        };
        let is_cut_off = |pause: Range<Millis>| {
            let running = self.lives.iter().filter(|life| life.overlaps(&pause));
            running
                .into_iter()
                .any(|life| old.iter().all(|&node| is_cut(life.client, node, &pause)))
        };
        new.iter().filter(|node| !old.contains(node)).count() >= majority(new)
            && stretches(self.span(recovery), PAUSE).any(is_cut_off)
    }

    /// Whether a process was stalled, cut off or dead for the pause after some node's return.
    fn missed(&self, life: &Life, recovery: &Recovery) -> bool {
        let span = self.span(recovery);
        let returns = self.director.wipes.iter().filter_map(|wipe| wipe.back);
        let returns = returns.filter(|back| span.contains(back)).chain([span.start]);
        let mut returns = returns.map(|back| self.lasting_return(back, recovery));
        let is_heard = |stretch: Range<Millis>| {
            let reaches = |node: &&usize| self.reaches(life.client, **node, &stretch);
            life.runs_throughout(&stretch)
                && (recovery.lists.iter())
                    .all(|list| list.iter().filter(reaches).count() >= majority(list))
        };
        returns.any(|back| !stretches(back..back + PAUSE, RECONNECT).any(is_heard))
    }

    /// When nodes that returned at `back` were there to stay. A return does not count if nobody could
    /// reach any of them before a client had time to connect.
    fn lasting_return(&self, back: Millis, recovery: &Recovery) -> Millis {
        let away_until = |&node: &usize| {
            let is_it = |fault: &&Fault| {
                fault.kind == UNREACHABLE
                    && fault.on == Target::Node(node)
                    && (back..back + RECONNECT).contains(&ms(fault.from))
            };
            self.history.faults.iter().find(is_it).map_or(back, |fault| ms(fault.to))
        };
        recovery.lists.iter().flatten().map(away_until).min().unwrap_or(back)
    }

    /// Whether a node that answered everyone had a lease or the enrolment of a process.
    fn is_on_record(&self, life: &Life, recovery: &Recovery) -> bool {
        let end = self.span(recovery).end;
        let last = end.saturating_sub(ANSWERING)..end;
        let answers = |node| {
            let running = self.lives.iter().filter(|other| other.overlaps(&last));
            running.into_iter().all(|other| self.hears(other.client, node, &last))
                && recovery.lists.iter().all(|list| list.contains(&node))
        };
        (recovery.on_record.iter()).any(|((node, label), &since)| {
            *label == life.label && since <= last.start && answers(*node)
        })
    }

    /// Whether another client ran undisturbed, from when it had time to learn of `holder` until the
    /// recovery was over.
    fn is_witnessed(&self, holder: &Hold, recovery: &Recovery) -> bool {
        let (life, span) = (self.life(holder), self.span(recovery));
        let granted = self.lease_of(holder).answered().map_or(0, ms);
        // The holder may have been silent since before the loss, and is then known from that time.
        let wipes = self.director.wipes.iter().map(|wipe| wipe.at);
        let first_wipe = wipes.filter(|&at| at >= granted).min().unwrap_or(span.start);
        let learning = first_wipe.saturating_sub(KNOWN)..first_wipe;
        let is_steady = |&node: &usize| self.reaches(life.client, node, &(granted..first_wipe));
        let saw = |other: &Life| {
            let answers = |&node: &usize| self.reaches(other.client, node, &learning);
            other.label != life.label
                && other.is_worker
                && self.is_undisturbed(other, &(learning.start..span.end))
                && recovery.lists[0].iter().all(answers)
        };
        first_wipe >= granted + KNOWN
            && recovery.lists[0].iter().any(is_steady)
            && self.lives.iter().any(saw)
    }

    /// The times within `span` at which an operator had a process forgotten.
    fn forgotten(&self, life: &Life, span: &Range<Millis>) -> impl Iterator<Item = Millis> {
        let all = self.director.stage.forgotten.lock();
        let own = all.iter().filter(|(label, at)| *label == life.label && span.contains(at));
        own.map(|(_, at)| *at).collect::<Vec<_>>().into_iter()
    }

    /// Whether a process runs throughout `span`, and no fault is on its links.
    fn is_undisturbed(&self, life: &Life, span: &Range<Millis>) -> bool {
        let is_on_links = |fault: &Fault| {
            matches!(fault.on, Target::Link { client, .. } if client == life.client)
                && meet(&lasting(fault), span)
        };
        life.runs_throughout(span) && !self.history.faults.iter().any(is_on_links)
    }

    /// Whether a node serves, and nothing is wrong with a client's link to it, throughout `span`.
    fn reaches(&self, client: usize, node: usize, span: &Range<Millis>) -> bool {
        self.reaches_despite(|_| false, client, node, span)
    }

    /// The same, but the link may be slow, so long as the node answers in time.
    fn hears(&self, client: usize, node: usize, span: &Range<Millis>) -> bool {
        self.reaches_despite(|fault| fault.kind == SLIGHT_DELAY, client, node, span)
    }

    fn reaches_despite(
        &self,
        is_harmless: fn(&Fault) -> bool,
        client: usize,
        node: usize,
        span: &Range<Millis>,
    ) -> bool {
        let is_in_the_way = |fault: &Fault| {
            let is_there = fault.on == Target::Link { client, node }
                || fault.on == Target::Node(node) && !self.is_wipe(fault);
            is_there && !is_harmless(fault) && meet(&lasting(fault), span)
        };
        let is_down = |wipe: &Wipe| {
            wipe.node == node && wipe.at < span.end && wipe.back.is_none_or(|at| at > span.start)
        };
        !self.history.faults.iter().any(is_in_the_way) && !self.director.wipes.iter().any(is_down)
    }

    fn is_on_nodes(&self, fault: &Fault, span: &Range<Millis>) -> bool {
        matches!(fault.on, Target::Node(_)) && meet(&lasting(fault), span)
    }

    /// Whether a fault is a loss of data, which the history has lasting until the node votes again.
    fn is_wipe(&self, fault: &Fault) -> bool {
        let is_it = |wipe: &Wipe| fault.on == Target::Node(wipe.node) && wipe.at == ms(fault.from);
        self.director.wipes.iter().any(is_it) && !["freeze", "full memory"].contains(&&*fault.kind)
    }

    fn span(&self, recovery: &Recovery) -> Range<Millis> {
        recovery.from..recovery.to.unwrap_or(self.director.now())
    }

    fn hold(&self, id: HoldId) -> &'a Hold {
        self.history.holds.iter().find(|hold| hold.id == id).expect("a violation names real holds")
    }

    /// The hold that took the lease of `hold`.
    fn lease_of(&self, hold: &Hold) -> &'a Hold {
        self.hold(hold.grant.as_ref().map_or(hold.id, |grant| grant.lease))
    }

    fn life(&self, hold: &Hold) -> &Life {
        let mut lives = self.lives.iter().filter(|life| life.client == hold.id.client);
        let number = hold.id.worker / self.director.stage.scenario.workers;
        lives.nth(number).expect("every task is of a process")
    }
}

fn ms(time: Duration) -> Millis {
    time.as_millis() as Millis
}

/// The time of a fault, which is never empty.
fn lasting(fault: &Fault) -> Range<Millis> {
    ms(fault.from)..ms(fault.to) + 1
}

pub(super) fn meet(one: &Range<Millis>, other: &Range<Millis>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Stretches of `length` within `span`, a little apart.
fn stretches(span: Range<Millis>, length: Millis) -> impl Iterator<Item = Range<Millis>> {
    let starts = span.start..(span.end + 1).saturating_sub(length);
    starts.step_by(LOOK as usize).map(move |start| start..start + length)
}
