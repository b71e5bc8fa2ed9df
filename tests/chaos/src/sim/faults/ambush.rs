//! Faults aimed at narrow windows: the moment after one node has run a chosen command, while the
//! rest of its round, or of a repair, is still on the way.

use rand::RngExt;

use super::Kind;
use crate::sim::director::{Cue, Director};
use crate::sim::network::{Route, Tripwire};
use crate::sim::node::Reply;
use crate::sim::scenario::pick;

/// A step, the wire that it trips, and among how many of the next such commands one is chosen.
type Step = (&'static str, Tripwire, u32);

const ROUND: [Step; 2] = [("a round", plain_grant, 4), ("a round", lock_script, 4)];
const REPAIR: Step = ("a repair", repair_step, 24);
const REPORT: Step = ("a report", is_report, 2);
const RECOVERY: [Step; 8] = [
    ("marking out", |words, _| writes_mark(words, "\"out\":"), 4),
    ("an enrolment", |words, _| is_script(words) && mentions(words, ":register"), 6),
    ("a reclaim", is_reclaim, 3),
    REPORT,
    ("a look at the register", |words, _| words[0] == b"ZRANGE" && mentions(words, ":register"), 6),
    ("a look at the reports", |words, _| words[0] == b"ZRANGE" && mentions(words, ":reports"), 4),
    ("an admission", is_admission, 3),
    REPAIR,
];
const RESIZE: [Step; 4] = [
    ("a resize's mark", marks_a_resize, 1),
    ("a resize's mark", marks_a_resize, 8),
    ("a look at the roll", |words, _| is_script(words) && words.ends_with(&[b"0", b"999"]), 4),
    RECOVERY[6],
];

/// A step of an aimed fault that waits for a command.
pub struct Trap {
    wire: Tripwire,
    /// Strikes if the time has come, and says whether it has.
    strike: fn(&mut Director, Route) -> bool,
}

impl Director {
    /// Calls `strike` after each command that trips `wire`, until it says that it has struck.
    pub(super) fn set_trap(&mut self, wire: Tripwire, strike: fn(&mut Self, Route) -> bool) {
        self.stage.network.lock().tripwire = Some((wire, 0));
        self.trap = Some(Trap { wire, strike });
    }

    pub fn try_trap(&mut self, route: Route) {
        if let Some(Trap { wire, strike }) = self.trap.take()
            && !strike(self, route)
        {
            self.set_trap(wire, strike);
        }
    }

    pub(super) fn remove_trap(&mut self) {
        (self.trap, self.stage.network.lock().tripwire) = (None, None);
    }

    pub(super) fn aim_at_round(&mut self) {
        // A replica that misses only this round is the hardest to tell from its master.
        self.let_replicas_catch_up();
        self.aim(if self.is_recovering() { &RECOVERY } else { &ROUND });
    }

    /// First contact and a node swap are made of the same steps as a repair.
    pub fn aim_at_repair(&mut self) {
        if self.stage.scenario.kinds.contains(&Kind::Ambush) && self.dice.random() {
            self.aim(if self.is_recovering() { &RECOVERY } else { &[REPAIR] });
        }
    }

    pub(super) fn aim_at_resize(&mut self) {
        let steps = pick::<&[Step]>(&mut self.dice, &[&RESIZE, &RESIZE, &RECOVERY]);
        self.aim(steps);
    }

    pub(super) fn aim_at_first_mark(&mut self) {
        self.aim(&RESIZE[..1]);
    }

    pub(super) fn aim_at_report(&mut self) {
        self.aim(&[REPORT]);
    }

    fn aim(&mut self, steps: &[Step]) {
        if self.trap.is_some() {
            return;
        }
        let (name, wire, among_next) = pick(&mut self.dice, steps);
        let to_pass = self.dice.random_range(0..among_next);
        self.stage.network.lock().tripwire = Some((wire, to_pass));
        self.aimed_at = name;
    }

    /// Holds up the client whose command tripped the wire, and changes things behind its back.
    pub fn spring(&mut self, mut route: Route) {
        if route.client == self.clients.len() {
            if self.resize.is_none() {
                return;
            }
            self.interrupt_resize(route.node);
            route.client = self.any_route().client;
        }
        self.ambushes.push(self.aimed_at);
        let kinds = &self.stage.scenario.kinds;
        let silences = kinds.contains(&Kind::PowerCut)
            || kinds.contains(&Kind::Blackout) && self.dice.random_ratio(1, 8);
        if silences && self.may_disturb(route.client) {
            return self.silence(route.client);
        }
        if !kinds.contains(&Kind::Ambush) {
            return;
        }
        match self.dice.random_range(0..8) {
            0 => self.strike(Kind::KillClient, route),
            1 => self.strike(Kind::StallClient, route),
            2 => self.strike(Kind::Disconnect, route),
            3 => self.strike(Kind::Cut, route),
            _ if !self.may_disturb(route.client) => {}
            _ => {
                for node in self.clients[route.client].list.clone() {
                    if node != route.node && self.dice.random_bool(0.8) {
                        let until = self.now() + self.fault_length();
                        self.cut(Route { node, ..route }, [true, false], until);
                    }
                }
            }
        }
        if self.dice.random_bool(0.7) {
            let victim = if self.dice.random_bool(0.7) { route } else { self.any_route() };
            let at = self.now() + pick(&mut self.dice, &[0, 0, 1, 5]);
            let mut kinds = self.stage.scenario.kinds.clone();
            kinds.retain(|kind| kind.loses_data());
            let kind = pick(&mut self.dice, &kinds);
            self.cue(at, Cue::Strike(kind, victim));
        }
        if self.dice.random() {
            let (at, anywhere) = (self.now() + self.dice.random_range(0..40), self.any_route());
            self.cue(at, Cue::Strike(Kind::Partition, anywhere));
        }
    }
}

fn is_script(words: &[&[u8]]) -> bool {
    words[0].starts_with(b"EVAL")
}

/// Whether an argument has `text` in it. A script's source is no argument.
fn mentions(words: &[&[u8]], text: &str) -> bool {
    let arguments = &words[if is_script(words) { 2 } else { 1 }..];
    arguments.iter().any(|word| str::from_utf8(word).is_ok_and(|word| word.contains(text)))
}

/// Whether it replaces a mark with one that has `text` in it.
fn writes_mark(words: &[&[u8]], text: &str) -> bool {
    is_script(words) && words.len() == 9 && words[2] == b"0" && mentions(&[b"", words[7]], text)
}

pub(super) fn is_admission(words: &[&[u8]], _: &Reply) -> bool {
    writes_mark(words, "\"in\":")
}

pub(super) fn marks_a_resize(words: &[&[u8]], _: &Reply) -> bool {
    is_script(words) && mentions(words, "\"resize\":")
}

pub(super) fn is_reclaim(words: &[&[u8]], reply: &Reply) -> bool {
    lock_script(words, reply) && mentions(words, "\"out\":")
}

/// A script with a mark and one more argument, which has no reply.
fn is_report(words: &[&[u8]], reply: &Reply) -> bool {
    is_script(words) && words.len() == 7 && *reply == Reply::Null && mentions(words, "\"out\":")
}

fn plain_grant(words: &[&[u8]], reply: &Reply) -> bool {
    words[0] == b"SET" && matches!(reply, Reply::Status(_))
}

fn lock_script(words: &[&[u8]], _: &Reply) -> bool {
    is_script(words) && words[2] != b"0"
}

/// A scan, or a script that is given a mark.
fn repair_step(words: &[&[u8]], _: &Reply) -> bool {
    let is_mark = |word: &&[u8]| word.starts_with(b"{");
    is_script(words) && (words[2] == b"0" || words[3..].iter().any(is_mark))
}
