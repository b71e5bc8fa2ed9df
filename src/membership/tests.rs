//! Table and property tests of the view and the plan.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::annex::{Annex, Resize};
use super::census::Memory;
use super::mark::{Bid, Cause, Mark, Member, Roster};
use super::plan::{Step, pause_left, plan};
use super::seen::Standing;
use super::view::View;
use crate::error::Problem;
use crate::time::Moment;
use crate::transport::{Evictions, Facts, Link, Sighting};

/// A server with a one-letter address. Its first nonce is that letter's code.
#[derive(Clone, Debug)]
struct Server {
    name: char,
    mark: Option<Mark>,
    annex: Annex,
    facts: Facts,
    up: bool,
}

fn blank(name: char) -> Server {
    let annex = Annex { nonce: name.into(), ..Annex::default() };
    Server { name, mark: None, annex, facts: Facts::default(), up: true }
}

fn down(name: char) -> Server {
    Server { up: false, ..blank(name) }
}

fn out(name: char, size: usize, cause: Cause, bid: Option<Bid>) -> Server {
    let mark = Mark::out(size, name.into(), &Facts::default(), 0, cause, bid);
    Server { mark: Some(mark), ..blank(name) }
}

/// A member of `deployment`, whose seats it knows as `seats`. A capital took its seat from
/// another, and a dash is a seat never taken.
fn member(name: char, deployment: u64, seats: &str) -> Server {
    let seat = |letter: char| {
        let name = letter.to_ascii_lowercase();
        if letter == '-' {
            return Member::default();
        }
        (u64::from(letter != name), u64::from(name), name.to_string()).into()
    };
    let roster = Roster { deployment, seats: seats.chars().map(seat).collect() };
    let server = out(name, seats.len(), Cause::Empty, None);
    Server { mark: server.mark.as_ref().map(|mark| mark.admitted(roster)), ..server }
}

impl Server {
    fn after_reset_of(mut self, deployment: u64) -> Self {
        (self.annex.era, self.annex.replaces) = (1, vec![deployment]);
        self
    }

    fn link(&self) -> Link {
        if !self.up {
            return Link::Down(Problem::Timeout);
        }
        Link::Up(Sighting {
            slot: None,
            aborted: 0,
            facts: self.facts.clone(),
            mark: self.mark.as_ref().map(Mark::to_bytes).unwrap_or_default().into(),
            annex: [b"0 ", &self.annex.to_bytes()[..]].concat().into(),
            stamp: 1,
            steady_since: 1,
        })
    }
}

/// What a client sees that calls each server by its letter and `suffix`.
fn view_with(servers: &[Server], suffix: &str, memory: &mut Memory) -> View {
    let names: Vec<String> = servers.iter().map(|s| format!("{}{suffix}", s.name)).collect();
    let links = names.iter().zip(servers).map(|(name, server)| (&**name, server.link()));
    View::new(1, links, memory, Moment::ORIGIN)
}

fn view(servers: &[Server]) -> View {
    view_with(servers, "", &mut Memory::default())
}

fn steps(view: &View, age: u64) -> Vec<Step> {
    plan(view, |_| Duration::from_secs(age))
}

/// One of three that has been emptied, and so has a new nonce.
fn lost(name: char) -> Server {
    Server { name, ..out(name.to_ascii_uppercase(), 3, Cause::Empty, None) }
}

#[test]
fn an_abandoned_bid_on_a_replaced_node_unseats_nobody() {
    let servers = [member('a', 7, "aZc"), member('b', 7, "DBc"), member('c', 7, "DBc")];
    assert_eq!(view(&servers).voters().iter().collect::<Vec<_>>(), [1, 2]);
    // What a voter knows always counts.
    let servers = [member('a', 7, "aZc"), member('b', 7, "aBc"), down('c')];
    assert!(!view(&servers).has_majority());
}

#[test]
fn a_list_founds_only_where_no_deployment_can_live_on_outside_it() {
    let cases = [
        ("new nodes", vec![lost('a'), lost('b'), down('c')], true),
        ("a majority restarted", vec![lost('a'), lost('b'), member('c', 7, "abc")], true),
        ("one of three lost, one away", vec![lost('a'), down('b'), member('c', 7, "abc")], false),
        (
            "two replaced",
            vec![member('a', 7, "abc"), member('b', 7, "Dbc"), member('c', 7, "DEc")],
            false,
        ),
        (
            "one replaced and one lost",
            vec![member('a', 7, "abc"), lost('b'), member('c', 7, "Dbc")],
            false,
        ),
        ("one of two replaced", vec![member('a', 7, "ab"), member('b', 7, "Db")], false),
        ("halves of two deployments", vec![member('a', 7, "ab"), member('c', 8, "cd")], false),
    ];
    for (case, servers, founds) in cases {
        for suffix in ["", ".example"] {
            let steps = steps(&view_with(&servers, suffix, &mut Memory::default()), 9);
            let expected = Vec::from_iter(founds.then_some(Step::Found));
            assert_eq!(steps, expected, "{case}, with the suffix {suffix:?}");
        }
    }
}

#[test]
fn replaced_nodes_that_were_also_emptied_do_not_outvote_one_that_names_their_successors() {
    let view = view(&[lost('a'), lost('b'), member('c', 7, "DEc")]);
    assert_eq!(steps(&view, 9), []);
    assert_eq!(view.problem(0, false), Some(Problem::Superseded));
}

#[test]
fn a_seated_majority_outvotes_any_stray_mark() {
    let strays = [
        member('c', 8, "c"),
        member('c', 8, "xyc"),
        member('c', 8, "wxyzc"),
        out('c', 1, Cause::Empty, None),
        out('c', 5, Cause::Reset, None).after_reset_of(7),
    ];
    for stray in strays {
        let view = view(&[member('a', 7, "ab-"), member('b', 7, "ab-"), stray.clone()]);
        assert_eq!(view.voters().len(), 2, "{stray:?}");
        let repairs = matches!(steps(&view, 9)[..], [Step::MarkOut { node: 2, bid: Some(_), .. }]);
        assert!(repairs, "{stray:?}");
    }
}

#[test]
fn a_deployment_that_a_reset_has_replaced_is_never_used_again() {
    let successor = member('c', 8, "cd").after_reset_of(7);
    let view = view(&[member('a', 7, "abc"), member('b', 7, "abc"), successor]);
    assert_eq!((view.deployment(), steps(&view, 9)), (None, vec![]));
}

#[test]
fn a_node_has_forgotten_once_its_server_or_its_history_says_so() {
    let standing = |server: Server, memory: &mut Memory| {
        view_with(&[server], "", memory).nodes.remove(0).standing
    };
    let sound = member('a', 7, "a");
    let changes: [fn(&mut Facts); 3] = [
        |facts| facts.run = Some("new".into()),
        |facts| facts.replication = Some("new".into()),
        |facts| facts.evictions = Some(Evictions { count: 1, ..Evictions::default() }),
    ];
    let forgetful = Standing::Forgetful(Cause::Restarted);
    for change in changes {
        let mut server = sound.clone();
        change(&mut server.facts);
        assert_eq!(standing(server, &mut Memory::default()), forgetful);
    }
    let memory = &mut Memory::default();
    assert_eq!(standing(sound.clone(), memory), Standing::Seated(0));
    standing(Server { name: 'a', ..out('z', 1, Cause::Empty, None) }, memory);
    assert_eq!(standing(sound, memory), forgetful, "an old mark came back");
}

#[test]
fn a_founding_waits_only_if_a_majority_lost_data_and_not_for_one_restless_node() {
    use Cause::{Displaced, Empty, Reset, Restarted};
    let cases = [
        ([Empty, Displaced, Displaced], [0, 0, 0], 60, 0),
        ([Reset, Reset, Empty], [0, 0, 0], 60, 0),
        ([Empty, Restarted, Displaced], [1, 1, 1], 0, 1),
        ([Empty, Empty, Empty], [9, 9, 0], 0, 0),
        ([Empty, Empty, Empty], [9, 0, 0], 0, 2),
        ([Empty, Restarted, Displaced], [9, 5, 0], 60, 55),
    ];
    for (causes, ages, delay, left) in cases {
        let servers: Vec<_> =
            ('a'..).zip(causes).map(|(name, cause)| out(name, 3, cause, None)).collect();
        let [pause, delay, left] = [2, delay, left].map(Duration::from_secs);
        let age = |node: usize| Duration::from_secs(ages[node]);
        assert_eq!(pause_left(&view(&servers), pause, delay, age), left, "{causes:?} {ages:?}");
    }
}

#[test]
fn a_replaced_node_gets_no_seat_but_its_successor_takes_one_back() {
    let replaced = [member('a', 7, "abc"), member('b', 7, "Dbc"), member('c', 7, "Dbc")];
    assert_eq!(steps(&view(&replaced), 9), []);
    let memory = &mut Memory::default();
    view_with(&['a', 'b', 'c'].map(|name| member(name, 7, "abc")), "", memory);
    assert_eq!(steps(&view_with(&replaced, "", memory), 9), []);
    let mut successor = replaced.clone();
    successor[0].annex.retired.retire("d");
    assert_eq!(steps(&view(&successor), 9).len(), 1);
}

#[test]
fn a_retired_node_gets_no_seat_and_founds_nothing_though_it_is_wiped() {
    let retiring = |mut server: Server, addresses: &[&str]| {
        addresses.iter().for_each(|address| server.annex.retired.retire(address));
        server
    };
    let [b, c] = ['b', 'c'].map(|name| retiring(member(name, 7, "Dbc"), &["a"]));
    let stale = view(&[lost('a'), b, c]);
    assert_eq!((steps(&stale, 9), stale.problem(0, false)), (vec![], Some(Problem::Displaced)));

    let mut restarted = retiring(member('c', 7, "DEc"), &["a", "b"]);
    restarted.facts.run = Some("new".into());
    assert!(!view(&[member('a', 7, "abc"), lost('b'), restarted]).must_found());

    let restarted = retiring(out('c', 3, Cause::Restarted, None), &["a"]);
    let one_behind = view(&[lost('a'), lost('b'), restarted]);
    assert_eq!(one_behind.founders().iter().collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn an_address_that_was_retired_under_other_names_keeps_no_node_out() {
    let mut a = member('a', 7, "ab");
    a.annex.retired.retire("b.example");
    let b = Server { name: 'b', ..out('B', 2, Cause::Empty, None) };
    let seen = view_with(&[a, b], ".example", &mut Memory::default());
    assert!(seen.repairable().contains(1));
}

#[test]
fn a_newcomer_leaves_the_seat_of_a_node_that_is_away() {
    let [a, b, c] = ['a', 'b', 'c'].map(|name| member(name, 7, "abcde"));
    let newcomer = out('f', 5, Cause::Empty, None);
    let seen = view(&[a, b, c, down('d'), newcomer]);
    assert_eq!(seen.open_seats(4, &seen.rosters[0]).collect::<Vec<_>>(), [4]);
}

#[test]
fn a_longer_list_has_spares_unless_its_small_deployment_may_be_a_leftover() {
    let sound = [blank('d'), member('a', 7, "abc"), member('b', 7, "abc"), down('c'), blank('e')];
    let seen = view(&sound);
    assert_eq!((seen.members.iter().collect(), seen.majority()), (vec![1, 2, 3], 2));
    assert_eq!((seen.voters().len(), steps(&seen, 9)), (2, vec![]));
    let unsure = [member('a', 7, "abc"), member('b', 7, "abc"), down('c'), down('d'), down('e')];
    assert_eq!(view(&unsure).voters().len(), 0);
    assert_eq!(view(&[member('a', 7, "a"), member('b', 8, "xbc"), down('c')]).voters().len(), 0);
}

#[test]
fn spares_that_were_taken_for_new_nodes_give_way_to_the_deployment() {
    let guessed = |name| {
        let mut server = out(name, 3, Cause::Empty, None);
        server.annex.guess = true;
        server
    };
    let seated = view(&[member('a', 7, "a"), guessed('b'), guessed('c')]);
    assert_eq!(steps(&seated, 0), [Step::MarkSpare { node: 1 }, Step::MarkSpare { node: 2 }]);
    let recovering = view(&[out('a', 1, Cause::Empty, None), guessed('b'), guessed('c')]);
    assert_eq!((recovering.size(), steps(&recovering, 0)), (1, vec![Step::Found]));
}

#[test]
fn a_resize_founds_only_with_most_of_the_old_seats() {
    let resize = Resize {
        from: 3,
        members: vec![97, 98, 99, 100, 101],
        addresses: vec![],
        seated: vec![97, 98, 99],
    };
    let marked = |name, closed| {
        let mut server = out(name, 5, Cause::Displaced, None).after_reset_of(7);
        (server.annex.resize, server.annex.closed) = (Some(resize.clone()), closed);
        server
    };
    let with = |b| [down('a'), b, marked('c', true), marked('d', false), marked('e', false)];
    assert!(!view(&with(down('b'))).must_found());
    let closing = view(&with(member('b', 7, "abc")));
    assert!(closing.must_found() && !closing.can_keep() && !closing.must_recover());
    let keeping = view(&with(marked('b', true)));
    assert!(keeping.can_keep());
    // A founding on the first, the third and a new node that has forgotten would miss this renewal.
    assert!(!keeping.resize_finds([1, 3, 4].into_iter().collect()));
    assert!(keeping.resize_finds([1, 2, 4].into_iter().collect()));
}

/// A node that was cut off once a resize of the first `from` nodes to `size` had closed its seat.
fn closed(name: char, from: usize, size: usize) -> Server {
    let nonces = |count| ('a'..).take(count).map(u64::from).collect();
    let resize = Resize { from, members: nonces(size), addresses: vec![], seated: nonces(from) };
    let mut server = out(name, size, Cause::Displaced, None).after_reset_of(7);
    (server.annex.resize, server.annex.closed) = (Some(resize), true);
    server
}

#[test]
fn a_mark_left_from_a_finished_resize_spares_no_recovery() {
    let intact = || member('e', 8, "--cde").after_reset_of(7);
    for (e, founds, recovers) in
        [(down('e'), false, true), (blank('e'), true, true), (intact(), true, false)]
    {
        let view = view(&[closed('a', 3, 5), closed('b', 3, 5), blank('c'), blank('d'), e]);
        assert_eq!((view.must_found(), view.must_recover()), (founds, recovers));
    }
}

#[test]
fn a_mark_left_from_a_resize_that_the_client_saw_end_holds_up_no_recovery() {
    let memory = &mut Memory::default();
    let [a, c, d, e] = ['a', 'c', 'd', 'e'].map(|name| member(name, 8, "a-cde").after_reset_of(7));
    assert!(view_with(&[a, down('b'), c, d, e], "", memory).has_majority());
    let lost = [blank('a'), closed('b', 3, 5), blank('c'), blank('d'), down('e')];
    let view = view_with(&lost, "", memory);
    assert!(view.must_found() && view.must_recover());
}

#[test]
fn a_resize_leaves_no_half_of_the_old_seats_to_repair_the_other() {
    let spare = || out('c', 3, Cause::Displaced, None).after_reset_of(7);
    assert!(!view(&[closed('a', 2, 3), down('b'), spare()]).must_found());
    assert!(view(&[closed('a', 2, 3), closed('b', 2, 3), down('c')]).must_found());
}

#[test]
fn a_shrink_keeps_the_nodes_that_it_named_though_they_are_away() {
    let addresses = ["a", "d", "e"].map(String::from).into();
    let resize = Resize { from: 5, members: vec![97, 100, 101], addresses, seated: vec![] };
    let mut marked = out('a', 3, Cause::Displaced, None).after_reset_of(7);
    marked.annex.resize = Some(resize);
    let [b, c] = ['b', 'c'].map(|name| member(name, 7, "abcde"));
    let seen = view(&[marked, b, c, down('d'), down('e')]);
    assert_eq!(seen.members.iter().collect::<Vec<_>>(), [0, 3, 4]);
}

#[test]
fn without_a_majority_a_spare_is_not_taken_for_a_member_that_may_yet_show() {
    let marked = out('a', 2, Cause::Empty, None);
    let away = view(&[blank('c'), blank('d'), marked.clone(), down('b')]);
    assert_eq!((away.members.iter().collect(), steps(&away, 9)), (vec![2, 3], vec![]));
    let seated = view(&[member('a', 7, "ab-"), member('b', 7, "ab-"), blank('c'), down('d')]);
    assert!(seated.members.contains(2));
    let unmarked = view(&[blank('c'), blank('d'), marked, blank('b')]);
    assert_eq!((steps(&unmarked, 0).len(), steps(&unmarked, 1).len()), (0, 1));
}

#[test]
fn a_node_keeps_a_truce_with_a_rival_but_not_with_its_own_earlier_incarnation() {
    let after_losing_to = |winner: &str| {
        let bid = Some(Bid { deployment: 7, seat: 2, generation: 1 });
        let mut servers =
            [member('a', 7, "abZ"), member('b', 7, "abZ"), out('c', 3, Cause::Empty, bid)];
        for mark in servers.iter_mut().filter_map(|server| server.mark.as_mut()) {
            if let Some(mut roster) = mark.roster().cloned() {
                roster.seats[2].address = winner.into();
                *mark = mark.admitted(roster);
            }
        }
        steps(&view(&servers), 0)
    };
    assert_eq!(after_losing_to("d"), []);
    let bid = Some(Bid { deployment: 7, seat: 2, generation: 2 });
    assert_eq!(after_losing_to("c"), [Step::MarkOut { node: 2, cause: Cause::Empty, bid }]);
}

fn any_server(rng: &mut StdRng, name: char, size: usize) -> Server {
    let size = if rng.random_bool(0.9) { size } else { rng.random_range(1..=7) };
    let deployment = *[7, 7, 7, 8].choose(rng).unwrap();
    let cause = *[Cause::Empty, Cause::Restarted, Cause::Displaced].choose(rng).unwrap();
    let bid = Bid { deployment, seat: rng.random_range(0..size), generation: 1 };
    let server = match rng.random_range(0..9) {
        0 => down(name),
        1 => blank(name),
        2 | 3 => out(name, size, cause, rng.random_bool(0.5).then_some(bid)),
        _ => {
            let seat = |(own, other)| if rng.random_bool(0.9) { own } else { other };
            member(name, deployment, &('a'..).zip('P'..).take(size).map(seat).collect::<String>())
        }
    };
    if rng.random_bool(0.03) { server.after_reset_of(deployment ^ 15) } else { server }
}

#[test]
fn whatever_the_marks_voters_have_seats_of_their_own_and_no_plan_unseats_a_majority() {
    let mut rng = StdRng::seed_from_u64(3);
    let (mut majorities, mut foundings) = (0, 0);
    for _ in 0..4_000 {
        let size = rng.random_range(1..=7);
        let mut servers: Vec<_> =
            ('a'..).take(size).map(|name| any_server(&mut rng, name, size)).collect();
        let seen = view(&servers);
        let seats = seen.nodes.iter().filter_map(|node| match node.standing {
            Standing::Seated(seat) => Some(seat),
            _ => None,
        });
        let seats: std::collections::BTreeSet<usize> = seats.collect();
        assert_eq!(seats.len(), seen.voters().len(), "{servers:?}");
        majorities += usize::from(seen.has_majority());
        for step in steps(&seen, 9) {
            foundings += usize::from(step == Step::Found);
            match step {
                Step::Found => assert!(!seen.has_majority(), "{servers:?}"),
                Step::MarkOut { node, .. } => assert!(!seen.voters().contains(node), "{servers:?}"),
                Step::Repair { sources, .. } => assert!(2 * sources >= seen.size(), "{servers:?}"),
                _ => {}
            }
        }
        servers.shuffle(&mut rng);
        assert_eq!(view(&servers).deployment(), seen.deployment(), "the order of a list mattered");
    }
    assert!(majorities > 400 && foundings > 40, "{majorities} majorities, {foundings} foundings");
}
