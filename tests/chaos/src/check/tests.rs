//! Every check can fail, and passes the nearest history that is right.

use super::*;
use crate::history::{Event, Mode, Refusal, Request, Target};
use Mode::{Exclusive, Permit, Read};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn request(resources: &[&str], mode: Mode) -> Request {
    Request { resources: resources.iter().map(|&name| name.into()).collect(), mode, waits: true }
}

/// A history under construction. Times are milliseconds, and the faults stop at 0.
struct Story {
    events: Vec<Event>,
    expect: Expect,
}

impl Story {
    fn new() -> Self {
        let expect = Expect {
            exclusion: true,
            clients: Vec::new(),
            recovery: ms(100),
            fairness: None,
            min_grants: 0,
            min_faults: 0,
        };
        let events = Vec::new();
        let mut story = Self { events, expect };
        story.at(0, What::Calm);
        story
    }

    fn at(&mut self, at: u64, what: What) {
        self.events.push(Event { at: ms(at), what });
    }

    fn ask(&mut self, at: u64, resources: &[&str], mode: Mode) -> HoldId {
        let hold = HoldId { client: 0, worker: 0, serial: self.events.len() as u64 };
        self.at(at, What::Asked(hold, request(resources, mode)));
        hold
    }

    fn grant(&mut self, hold: HoldId, span: Range<u64>, slot: Option<usize>, of: Option<HoldId>) {
        let granted = What::Granted { hold, until: ms(span.end), slot, reenters: of };
        self.at(span.start, granted);
    }

    fn hold(&mut self, span: Range<u64>, resources: &[&str], mode: Mode) -> HoldId {
        let hold = self.ask(span.start, resources, mode);
        self.grant(hold, span, None, None);
        hold
    }

    fn lock(&mut self, span: Range<u64>) -> HoldId {
        self.hold(span, &["a"], Exclusive)
    }

    fn fenced(&mut self, span: Range<u64>, at: u64, token: u64) -> HoldId {
        let hold = self.lock(span);
        self.token(hold, at..at, token);
        hold
    }

    fn token(&mut self, hold: HoldId, call: Range<u64>, token: u64) {
        self.at(call.end, What::Fenced { hold, token, asked: ms(call.start) });
    }

    fn permit(&mut self, span: Range<u64>, slot: usize) {
        let hold = self.ask(span.start, &["pool"], Permit(2));
        self.grant(hold, span, Some(slot), None);
    }

    fn count(&mut self, span: Range<u64>, value: u64) {
        let (hold, resource) = (self.lock(span.clone()), "a".into());
        let wrote = What::Wrote { hold, resource, value };
        self.at(span.end, wrote);
    }

    fn fault(&mut self, span: Range<u64>, on: Target) {
        let (id, kind) = (self.events.len() as u64, "freeze".into());
        self.at(span.start, What::Fault { id, kind, on });
        self.at(span.end, What::Healed(id));
    }

    fn history(&self) -> History {
        History::new(self.events.clone())
    }

    #[track_caller]
    fn breaks(&self, rules: &[Rule]) {
        let found = check(&self.history(), &self.expect);
        let found: Vec<_> = found.iter().map(|broken| broken.rule).collect();
        assert_eq!(found, rules);
    }
}

#[test]
fn guards_may_touch_but_not_overlap() {
    let mut story = Story::new();
    story.lock(0..10);
    story.lock(10..20);
    story.hold(0..20, &["b"], Exclusive);
    story.breaks(&[]);
    story.lock(19..30);
    story.breaks(&[Rule::Exclusion]);
    story.expect.exclusion = false;
    story.breaks(&[]);
}

#[test]
fn a_renewal_lengthens_a_guard_and_a_release_or_loss_ends_it() {
    for end in [What::Released, What::Lost] {
        let mut story = Story::new();
        let first = story.lock(0..10);
        story.lock(20..30);
        story.at(5, What::Renewed(first, ms(25)));
        story.breaks(&[Rule::Exclusion]);
        story.at(15, end(first));
        story.breaks(&[]);
    }
}

#[test]
fn readers_share_with_readers_but_not_with_a_writer() {
    let mut story = Story::new();
    story.hold(0..30, &["a"], Read);
    story.hold(5..10, &["a"], Read);
    story.breaks(&[]);
    story.lock(20..40);
    story.breaks(&[Rule::Exclusion]);
}

#[test]
fn one_permit_too_many_shares_a_slot_or_has_none() {
    for (slot, rule) in [(1, Rule::Exclusion), (2, Rule::Slot)] {
        let mut story = Story::new();
        story.permit(0..10, 0);
        story.permit(0..10, 1);
        story.breaks(&[]);
        story.permit(5..10, slot);
        story.breaks(&[rule]);
    }
}

#[test]
fn a_guard_of_several_resources_excludes_on_each() {
    let mut story = Story::new();
    story.hold(0..10, &["a", "b"], Exclusive);
    story.hold(5..10, &["b", "c"], Exclusive);
    story.breaks(&[Rule::Exclusion]);
}

#[test]
fn a_reentry_shares_its_lease_and_token_and_still_excludes_others() {
    let mut story = Story::new();
    let outer = story.fenced(0..10, 1, 7);
    let inner = story.ask(2, &["a"], Exclusive);
    story.grant(inner, 2..30, None, Some(outer));
    story.token(inner, 3..3, 7);
    story.breaks(&[]);
    story.token(inner, 4..4, 8);
    story.lock(20..40);
    story.breaks(&[Rule::Exclusion, Rule::Fencing]);
}

#[test]
fn a_lost_guard_may_not_revive() {
    let mut story = Story::new();
    let hold = story.lock(0..10);
    story.at(10, What::Lost(hold));
    story.at(11, What::Renewed(hold, ms(20)));
    story.breaks(&[Rule::Revival]);
}

#[test]
fn tokens_must_rise_strictly() {
    for exclusion in [true, false] {
        for (token, rules) in [(8, &[][..]), (7, &[Rule::Fencing; 2]), (6, &[Rule::Fencing; 2])] {
            let mut story = Story::new();
            story.expect.exclusion = exclusion;
            story.fenced(0..10, 1, 7);
            story.fenced(10..20, 11, token);
            story.breaks(rules);
        }
    }
}

#[test]
fn a_token_is_above_those_returned_before_it_was_asked_for_on_any_resource() {
    for mode in [Exclusive, Read] {
        for (asked, rules) in [(5, &[][..]), (6, &[Rule::Fencing])] {
            let mut story = Story::new();
            story.fenced(0..10, 5, 7);
            let other = story.hold(0..10, &["b"], mode);
            story.token(other, asked..8, 6);
            story.breaks(rules);
        }
    }
}

#[test]
fn with_broken_clocks_a_token_binds_only_leases_granted_after_it() {
    let mut story = Story::new();
    story.fenced(0..10, 15, 7);
    story.fenced(10..20, 11, 6);
    story.breaks(&[Rule::Fencing]);
    story.expect.exclusion = false;
    story.breaks(&[]);
}

#[test]
fn a_counter_may_skip_but_not_repeat_or_end_low() {
    let mut story = Story::new();
    story.count(0..10, 1);
    story.count(10..20, 3);
    story.breaks(&[]);
    story.count(20..30, 3);
    story.breaks(&[Rule::LostUpdate]);
    let (resource, value) = ("a".into(), 2);
    story.at(40, What::Counter { resource, value });
    story.breaks(&[Rule::LostUpdate, Rule::LostUpdate]);
}

#[test]
fn every_client_must_get_a_lock_soon_after_the_faults() {
    let mut story = Story::new();
    story.expect.clients = vec![0];
    story.lock(101..110);
    story.breaks(&[Rule::Recovery]);
    story.lock(90..100);
    story.breaks(&[]);
    story.expect.clients = vec![0, 1];
    story.breaks(&[Rule::Recovery]);
}

#[test]
fn leftover_keys_and_unexpected_errors_fail_a_run() {
    let mut story = Story::new();
    let (node, key) = (0, "a".into());
    story.at(1, What::Leftover { node, key });
    story.at(2, What::Unexpected("a client crashed".into()));
    story.breaks(&[Rule::Unexpected, Rule::Leftover]);
}

#[test]
fn a_waiter_may_be_passed_only_so_often() {
    for mode in [Exclusive, Read] {
        let mut story = Story::new();
        story.expect.fairness = Some(Fairness { settle: ms(0), grace: ms(5), overtakes: 1 });
        let waiter = story.ask(0, &["a"], Exclusive);
        story.grant(waiter, 50..60, None, None);
        story.hold(5..10, &["a"], mode);
        story.hold(10..20, &["a"], mode);
        story.hold(20..30, &["b"], mode);
        story.breaks(&[]);
        story.hold(20..30, &["a"], mode);
        story.breaks(&[Rule::Fairness]);
    }
}

#[test]
fn another_client_may_serve_its_later_tasks_only_in_its_turn() {
    for (later, broken) in [(60, &[][..]), (65, &[Rule::Fairness])] {
        let mut story = Story::new();
        story.expect.fairness = Some(Fairness { settle: ms(0), grace: ms(5), overtakes: 0 });
        let waiter = HoldId { client: 1, worker: 0, serial: 0 };
        story.at(0, What::Asked(waiter, request(&["a"], Exclusive)));
        story.grant(waiter, 80..90, None, None);
        let first = story.ask(0, &["a"], Exclusive);
        story.grant(first, 50..51, None, None);
        story.lock(later..70);
        story.breaks(broken);
    }
}

#[test]
fn another_clients_turn_with_a_permit_passes_a_waiter_once() {
    for (second, broken) in [(60, &[][..]), (65, &[Rule::Fairness])] {
        let mut story = Story::new();
        story.expect.fairness = Some(Fairness { settle: ms(0), grace: ms(5), overtakes: 1 });
        let waiter = HoldId { client: 1, worker: 0, serial: 0 };
        story.at(0, What::Asked(waiter, request(&["a"], Mode::Permit(2))));
        story.grant(waiter, 80..90, Some(0), None);
        for at in [50, 55, second] {
            let rival = story.ask(at, &["a"], Mode::Permit(2));
            story.grant(rival, at..at + 1, Some(1), None);
        }
        story.breaks(broken);
    }
}

#[test]
fn a_run_needs_grants_and_faults_and_an_end_to_them() {
    let mut story = Story::new();
    (story.expect.min_grants, story.expect.min_faults) = (1, 1);
    story.breaks(&[Rule::TooQuiet, Rule::TooQuiet]);
    story.lock(0..10);
    story.fault(0..10, Target::Node(0));
    story.breaks(&[]);
    story.events.retain(|event| event.what != What::Calm);
    story.breaks(&[Rule::TooQuiet]);
}

#[test]
fn availability_and_stalls_count_only_while_a_majority_is_up() {
    let mut story = Story::new();
    story.fault(0..100, Target::Node(0));
    story.fault(30..90, Target::Link { client: 0, node: 1 });
    story.lock(5..10);
    story.lock(100..110);
    for (asked, refused) in [(10, 20), (25, 35), (40, 50)] {
        let hold = story.ask(asked, &["a"], Exclusive);
        story.at(refused, What::Refused(hold, Refusal::Unavailable));
    }
    let figures = Figures::new(&story.history(), 3, 1);
    assert_eq!((figures.calls, figures.failed_calls), (3, 1));
    assert_eq!(figures.longest_stall, ms(25));
}

#[test]
fn a_violation_shows_its_holders_and_the_faults_nearby() {
    let mut story = Story::new();
    story.fault(0..10, Target::Node(1));
    let bystander = story.hold(1000..1100, &["b"], Exclusive);
    let culprits = [story.lock(1000..1100), story.lock(1050..1150)];
    story.fault(1010..1020, Target::Node(2));
    let history = story.history();
    let broken = &check(&history, &story.expect)[0];

    let text = broken.explain(&history);
    assert!(culprits.iter().all(|id| text.contains(&format!("{id} "))));
    assert!(!text.contains(&format!("{bystander} ")), "{text}");
    let picture = crate::timeline::draw(&history, broken.window(&history), "", &broken.holds);
    assert_eq!(picture.matches("stroke='red'").count(), 2);
    for shown in [text, picture] {
        assert!(shown.contains("node 2") && !shown.contains("node 1"));
    }
}
