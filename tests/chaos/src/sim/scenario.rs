//! The shape of a run, drawn from its seed.
//!
//! Each run leaves out about half of the kinds of fault, so that the others come often enough to
//! combine, and takes its own timings, so that no one ratio between them hides a bug.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::clock::{Clock, Millis};
use super::faults::Kind;
use super::premise::Premise;
use crate::workload::{Habit, Mix, RESOURCES};

/// The source of every choice. Its output is the same on every platform.
pub(super) type Dice = rand::rngs::Xoshiro256PlusPlus;

/// Clock rates stay within this many millionths of true, so that a fast node and a slow client
/// differ by just under the default allowance of 1%.
const DRIFT: u64 = 4_990;

/// How many seconds apart the nodes' clocks may be, in a run that is checked for progress. A waiter
/// can be passed for that long, because its place in the queue is a time on those clocks.
pub(super) const SKEW: u64 = 3;

/// A day in 2026, in seconds since 1970.
const TODAY: u64 = 1_790_000_000;

/// The longest list.
pub(super) const MOST_NODES: usize = 7;

/// The servers that a run has beyond its first list, if its lists change.
const SPARES: usize = 4;

/// Which clients the faults may strike. The others must keep their locks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    All,
    /// Only the first. Nodes lose their data, but are soon back.
    First,
    /// There are only resizes, clean exits and at most one blackout, so no call may fail either.
    Nobody,
}

#[derive(Debug, Clone)]
pub(super) struct Scenario {
    pub seed: u64,
    pub premise: Premise,
    /// The length of the first list.
    pub nodes: usize,
    /// One for each server, spares included.
    pub node_clocks: Vec<Clock>,
    /// Whether a node has a replica when it starts.
    pub replicated: bool,
    pub clients: usize,
    /// One for each client, and the operator's.
    pub client_clocks: Vec<Clock>,
    /// Tasks in each client.
    pub workers: usize,
    /// Whether only the first client runs them all, and each other client one.
    pub lopsided: bool,
    /// Into how many groups they fall, each with resources of its own.
    pub teams: usize,
    pub mix: Mix,
    pub node_timeout: Option<Duration>,
    pub restart_delay: Duration,
    pub latency: Millis,
    pub scan_page: usize,
    /// Whether the clients that start before the first grant skip the pause for new nodes.
    pub assumes_new: bool,
    pub kinds: Vec<Kind>,
    pub reach: Reach,
    /// Whether a majority forgets within a second of the lead-in, whatever else happens.
    pub blackout: bool,
    /// No fault begins before this time.
    pub lead_in: Millis,
    /// The longest that a node which restarts is away.
    pub longest_outage: Millis,
    /// The longest pause between two faults.
    pub fault_gap: Millis,
    pub longest_fault: Millis,
    /// Whether some clients are cut off from a minority throughout the storm.
    pub standing_partition: bool,
    /// No fault begins after this time.
    pub storm: Millis,
    /// The least time for which the clients carry on after the last fault.
    pub calm: Millis,
}

impl Scenario {
    pub fn draw(seed: u64, premise: Premise, dice: &mut Dice) -> Self {
        let mut scenario = Self::stormy(seed, premise, dice);
        if premise == Premise::Failover {
            super::failover::adapt(&mut scenario);
        } else if let Some(set_up) = scenario.set_piece() {
            set_up(&mut scenario, dice);
        } else if premise.loses_majorities() && dice.random_ratio(1, 10) {
            scenario.await_a_power_cut(Kind::PowerCut, dice);
        } else if premise == Premise::MajorityLoss && dice.random_ratio(5, 6) {
            scenario.slow_down(dice);
        } else if premise == Premise::Kept && scenario.kinds.contains(&Kind::Resize) {
            scenario.single_out_resizes(dice);
        } else if premise == Premise::Kept && scenario.nodes == 3 && dice.random_ratio(1, 12) {
            scenario.await_a_pivot(dice);
        } else if scenario.kinds.contains(&Kind::Swap) && seed.is_multiple_of(16) {
            scenario.keep_one_fault(Kind::Relapse, 200);
            (scenario.storm, scenario.longest_fault) = (1_600, 100);
        }
        scenario
    }

    /// How to set up this run, if its seed is kept for a case that random runs hardly ever come to.
    fn set_piece(&self) -> Option<fn(&mut Self, &mut Dice)> {
        let can_pivot = self.nodes == 3 && self.clients >= 3;
        Some(match (self.premise, self.seed % 100) {
            (Premise::Kept, 20 | 45 | 70 | 95) if can_pivot => Self::await_held_up_rounds,
            (Premise::Kept, 10 | 35 | 85) if can_pivot => Self::await_a_pivot_of_readers,
            (Premise::Kept, 30) => Self::await_late_grants,
            (Premise::Kept, 60) => Self::retry_used_handles,
            (Premise::Kept, 40) => Self::form_long_queues,
            (Premise::MajorityLoss, 30 | 80) => Self::await_an_absence,
            (Premise::MajorityLoss, 40 | 90) => Self::await_a_straggler,
            (Premise::MajorityLoss, 15) => Self::await_vanishing_servers,
            (Premise::MajorityLoss, 25) => Self::await_an_idle_witness,
            (Premise::MajorityLoss, 35) => Self::await_a_lost_pause,
            (Premise::MajorityLoss, 45) => Self::await_a_distant_node,
            (Premise::MajorityLoss, 55) => Self::await_half_of_the_reports,
            (Premise::MajorityLoss, 65) => Self::await_a_hang,
            (Premise::MajorityLoss, 75 | 85) => Self::await_closed_seats,
            (Premise::MajorityLoss, 95) => Self::await_open_seats,
            _ => return None,
        })
    }

    /// A short run in which any fault may strike anything.
    fn stormy(seed: u64, premise: Premise, dice: &mut Dice) -> Self {
        let nodes = pick(dice, &[1, 2, 2, 3, 3, 3, 3, 3, 3, 4, 4, 5, 5, 6, MOST_NODES]);
        let kinds = draw_kinds(dice, premise);
        let lists_change = kinds.contains(&Kind::StaleList);
        let servers =
            nodes + if lists_change || kinds.contains(&Kind::Resize) { SPARES } else { 0 };
        let broken_clocks = premise == Premise::BrokenClocks;
        let skew = pick(dice, &[0, if broken_clocks { 3_600 } else { SKEW }]);
        let node_clocks = (0..servers).map(|_| clock(dice, premise, skew)).collect();
        let clients = pick(dice, &[2, 3, 3, 4]);
        let client_clocks = (0..=clients).map(|_| clock(dice, premise, 3_600)).collect();
        // Wrong clocks make two holders only when leases run out, so those runs have short ones.
        let short_ttl = match premise {
            Premise::BrokenClocks => 80,
            Premise::RestartDelay => 150,
            _ => pick(dice, &[150, 400, 1_000]),
        };
        let delayed = premise == Premise::RestartDelay;
        // A seat changes hands at most every 2 s, and a delayed founding takes time too.
        // A client that assumes new nodes must have seen them founded before a majority forgets.
        let assumes_new = premise != Premise::MajorityLoss && dice.random_ratio(15, 16);
        let long_storm = delayed || !assumes_new || lists_change && dice.random_ratio(1, 4);
        let hold = pick(dice, &[4, 15, 60]).min(short_ttl / 8);
        // Many teams fill batches, and give a repair pages of keys. One team means long queues.
        let crowded = !long_storm && dice.random_ratio(1, 14);
        let few = pick(dice, &[(1, 1), (1, 1), (1, 1), (2, 1), (2, 2), (2, 3)]);
        // Tasks that want one name on like terms pass its lease among themselves.
        let hot = !long_storm && !crowded && dice.random_ratio(1, 40);
        let (workers, teams) = if crowded {
            (8, 24)
        } else if hot {
            (5, 1)
        } else {
            few
        };
        let think = if crowded {
            20
        } else if hot {
            4
        } else {
            pick(dice, &[20, 60, 150])
        };
        let mix = Mix {
            resources: if hot { 1 } else { dice.random_range(1..=RESOURCES.len()) },
            alike: if hot { 0.98 } else { 0.0 },
            short_ttl: Duration::from_millis(short_ttl),
            long_ttl: Duration::from_millis(short_ttl * 3),
            hold: Duration::from_millis(if crowded || hot { 4 } else { hold }),
            think: Duration::from_millis(think),
            lingering: if crowded || hot { 0.01 } else { pick(dice, &[0.01, 0.05, 0.2]) },
            habit: None,
        };
        Self {
            seed,
            premise,
            nodes,
            node_clocks,
            replicated: kinds.contains(&Kind::Demote) && dice.random_ratio(2, 3),
            clients,
            client_clocks,
            workers,
            lopsided: false,
            teams,
            restart_delay: if delayed { mix.long_ttl } else { Duration::ZERO },
            mix,
            node_timeout: pick(dice, &[None, None, Some(150), Some(2_000)])
                .map(Duration::from_millis),
            latency: pick(dice, &[1, 1, 2, 4]),
            scan_page: pick(dice, &[2, 5, 1_000]) * workers,
            assumes_new,
            kinds,
            reach: Reach::All,
            blackout: false,
            lead_in: 0,
            longest_outage: Millis::MAX,
            // Each loss starts the delay again, and frequent ones would leave no lease to protect.
            fault_gap: pick(dice, &[if delayed { 120 } else { 60 }, 200, 500]),
            longest_fault: pick(dice, &[100, short_ttl, short_ttl * 2]),
            standing_partition: dice.random_ratio(1, 3),
            storm: if long_storm {
                2_800
            } else if crowded {
                1_000
            } else {
                800
            },
            calm: if skew == 0 && !crowded && dice.random_ratio(1, if hot { 3 } else { 16 }) {
                2_000
            } else {
                0
            },
        }
    }

    /// Makes leases, holds and faults outlast the pause of a recovery, and gives clients time to
    /// learn of each other first.
    fn slow_down(&mut self, dice: &mut Dice) {
        use Kind::*;
        let short_ttl = pick(dice, &[1_500, 4_000, 4_000, 6_000]);
        self.mix = Mix {
            short_ttl: Duration::from_millis(short_ttl),
            long_ttl: Duration::from_millis(short_ttl * 3 / 2),
            hold: Duration::from_millis(pick(dice, &[60, 200])),
            think: Duration::from_millis(pick(dice, &[150, 400])),
            lingering: pick(dice, &[0.15, 0.4]),
            ..self.mix
        };
        (self.workers, self.teams) = pick(dice, &[(1, 1), (1, 1), (2, 2)]);
        self.assumes_new = dice.random_ratio(7, 8);
        self.lead_in = pick(dice, &[600, 2_500, 3_500]) + if self.assumes_new { 0 } else { 2_200 };
        self.storm = self.lead_in + pick(dice, &[1_000, 3_500, 5_000]);
        self.fault_gap = pick(dice, &[500, 1_500, 3_000]);
        self.longest_fault = pick(dice, &[400, 3_000, 5_000]);
        self.longest_outage = pick(dice, &[100, 1_000]);
        (self.blackout, self.calm) = (dice.random_ratio(5, 6), 0);
        let resizes = self.kinds.iter().copied().filter(|&kind| kind == Resize);
        match dice.random_range(0..4) {
            0 => {
                let kinds = resizes.chain([CleanExit]).collect();
                self.spare_clients(Reach::Nobody, kinds);
            }
            1 => {
                let on_client = [StallClient, KillClient, Isolate, Partition, Disconnect, Forget];
                let kinds = resizes.chain(on_client).chain(Kind::WIPING);
                self.spare_clients(
                    Reach::First,
                    kinds.chain([Blackout, Ambush, Ambush, Ambush]).collect(),
                );
            }
            _ => self.kinds.extend([Blackout, Isolate, CleanExit, Forget, Ambush, Ambush, Ambush]),
        }
    }

    /// Gives some runs little but resizes: with no client disturbed, or with one split of the network.
    fn single_out_resizes(&mut self, dice: &mut Dice) {
        match dice.random_range(0..8) {
            0 | 1 => {
                self.spare_clients(
                    Reach::Nobody,
                    vec![Kind::Resize, Kind::Resize, Kind::CleanExit],
                );
                self.lead_in = 200;
            }
            2 | 3 => {
                self.keep_one_fault(Kind::Split, 200);
                self.nodes = self.nodes.min(pick(dice, &[1, 2, MOST_NODES]));
                self.mix.think = Duration::from_millis(150);
            }
            _ => {}
        }
    }

    /// Has two clients take turns at one lock, whose lease outlasts a recovery by far.
    fn await_a_power_cut(&mut self, kind: Kind, dice: &mut Dice) {
        self.keep_one_fault(kind, 2_500);
        // A setback of the clocks exceeds a `restart_delay` this short by most of a pause.
        let shorter = if self.premise == Premise::RestartDelay { 2_400 } else { 4_500 };
        let [ttl, hold, think] =
            [pick(dice, &[shorter, 9_000]), pick(dice, &[200, 8_000, 8_000]), 400]
                .map(Duration::from_millis);
        self.mix = one_name(ttl, hold, think);
        (self.clients, self.longest_outage) = (2, 100);
        if self.premise == Premise::RestartDelay {
            self.restart_delay = ttl;
        }
    }

    /// Keeps one resource busy with holds that outlast a repair.
    fn await_a_pivot(&mut self, dice: &mut Dice) {
        self.keep_one_fault(Kind::Pivot, 200);
        let [ttl, hold, think] = [1_000, 300, 20].map(Duration::from_millis);
        self.mix = Mix { alike: 0.0, ..one_name(ttl, hold, think) };
        (self.replicated, self.longest_outage, self.workers) = (true, 20, pick(dice, &[1, 3]));
    }

    /// Has several readers on a node when it forgets. The storm outlasts what the cuts strand.
    fn await_a_pivot_of_readers(&mut self, dice: &mut Dice) {
        self.await_a_pivot(dice);
        (self.mix.habit, self.mix.alike) = (Some(Habit::Read), 1.0);
        (self.workers, self.lopsided, self.storm) = (4, true, 5_000);
    }

    /// Has most holds outlast both the time in which a witness learns of them and the pause.
    fn await_an_absence(&mut self, dice: &mut Dice) {
        self.await_a_power_cut(Kind::Absence, dice);
        self.mix.hold = Duration::from_secs(8);
    }

    fn await_a_straggler(&mut self, dice: &mut Dice) {
        self.await_a_power_cut(Kind::Straggler, dice);
    }

    fn await_vanishing_servers(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::Vanish, dice);
        self.node_timeout =
            pick(dice, &[None, Some(2_000), Some(10_000)]).map(Duration::from_millis);
    }

    fn await_an_idle_witness(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::IdleWitness, dice);
        (self.clients, self.node_timeout) = (3, None);
        self.client_clocks.push(clock(dice, self.premise, 3_600));
    }

    fn await_a_lost_pause(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::LostPause, dice);
    }

    fn await_a_distant_node(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::DistantNode, dice);
        self.have_nodes(&[3, 3, 4, 5], dice);
        self.node_timeout = None;
    }

    fn await_half_of_the_reports(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::HalfReported, dice);
        self.have_nodes(&[2, 4, 4, 6], dice);
    }

    fn await_a_hang(&mut self, dice: &mut Dice) {
        self.hold_through(Kind::Hang, dice);
    }

    fn await_closed_seats(&mut self, dice: &mut Dice) {
        self.take_turns_through(Kind::ClosedSeats, dice);
        self.have_nodes(&[1, 3], dice);
    }

    fn await_open_seats(&mut self, dice: &mut Dice) {
        self.take_turns_through(Kind::OpenSeats, dice);
        self.have_nodes(&[2, 4], dice);
    }

    /// Has most holds outlast a fault of several steps, even if they are not renewed.
    fn hold_through(&mut self, kind: Kind, dice: &mut Dice) {
        self.await_a_power_cut(kind, dice);
        let [ttl, hold] = [12, 20].map(Duration::from_secs);
        (self.mix.short_ttl, self.mix.long_ttl, self.mix.hold) = (ttl, ttl, hold);
    }

    /// Has holds short enough for a rollout, and long enough to meet a loss that follows their grant.
    fn take_turns_through(&mut self, kind: Kind, dice: &mut Dice) {
        self.await_a_power_cut(kind, dice);
        let [ttl, hold] = [4_500, 2_000].map(Duration::from_millis);
        (self.mix.short_ttl, self.mix.long_ttl, self.mix.hold) = (ttl, ttl, hold);
    }

    /// Gives the first list one of these lengths, and the run servers to spare.
    fn have_nodes(&mut self, lengths: &[usize], dice: &mut Dice) {
        self.nodes = pick(dice, lengths);
        let clocks = self.node_clocks.iter().copied().cycle();
        self.node_clocks = clocks.take(self.nodes + SPARES).collect();
    }

    /// Has the first and the third client take short turns, and leaves the second free to repair.
    fn await_held_up_rounds(&mut self, _: &mut Dice) {
        self.keep_one_fault(Kind::HoldUp, 200);
        self.want_one_name(2_000, 40);
        (self.teams, self.node_timeout, self.longest_outage) = (2, None, 0);
    }

    /// Has the first client's tasks pass on leases that reached it late, and keep some to their end.
    fn await_late_grants(&mut self, _: &mut Dice) {
        self.keep_one_fault(Kind::Lag, 100);
        self.want_one_name(150, 4);
        (self.workers, self.lopsided, self.latency, self.storm) = (2, true, 1, 6_000);
    }

    /// Has tasks wait behind their own client's for far longer than the check of fairness overlooks.
    fn form_long_queues(&mut self, _: &mut Dice) {
        self.keep_one_fault(Kind::Disconnect, 100);
        self.want_one_name(4_000, 60);
        (self.workers, self.lopsided) = (12, true);
        self.node_clocks.iter_mut().for_each(|clock| clock.origin = Duration::from_secs(TODAY));
        (self.storm, self.longest_fault, self.calm) = (200, 100, 3_000);
    }

    /// Has tasks try used handles, while nodes that missed their release serve for repairs.
    fn retry_used_handles(&mut self, dice: &mut Dice) {
        self.keep_one_fault(Kind::Flush, 100);
        self.have_nodes(&[3], dice);
        self.want_one_name(4_000, 10);
        (self.mix.habit, self.standing_partition) = (Some(Habit::RetryHandles), true);
        (self.storm, self.fault_gap) = (3_000, 200);
    }

    /// Has each team want one lock and one semaphore, on like terms.
    fn want_one_name(&mut self, ttl: Millis, hold: Millis) {
        let [ttl, hold] = [ttl, hold].map(Duration::from_millis);
        self.mix = one_name(ttl, hold, hold);
    }

    /// Leaves one fault, which strikes `at` that time. One task a client can show two holders.
    fn keep_one_fault(&mut self, kind: Kind, at: Millis) {
        (self.kinds, self.lead_in, self.storm) = (vec![kind], at, at + 1_000);
        (self.fault_gap, self.standing_partition) = (Millis::MAX / 2, false);
        (self.workers, self.teams, self.assumes_new, self.calm) = (1, 1, true, 0);
    }

    fn spare_clients(&mut self, reach: Reach, kinds: Vec<Kind>) {
        (self.reach, self.kinds, self.longest_outage) = (reach, kinds, 100);
        self.standing_partition &= reach != Reach::Nobody;
    }

    pub fn spares_every_client(&self) -> bool {
        self.reach == Reach::Nobody
    }

    /// Whether the nodes' clocks are close enough for fencing tokens to rest on them alone.
    pub fn nodes_roughly_agree_on_time(&self) -> bool {
        let seconds = self.node_clocks.iter().map(|clock| clock.origin.as_secs());
        seconds.clone().max().zip(seconds.min()).is_some_and(|(most, least)| most - least < 2)
    }

    /// Whether the nodes show the same time, on which the order of waiters depends.
    pub fn nodes_agree_on_time(&self) -> bool {
        self.node_clocks.iter().all(|clock| clock.origin.as_secs() == TODAY)
    }
}

/// Requests for one name, on like terms.
fn one_name(ttl: Duration, hold: Duration, think: Duration) -> Mix {
    Mix {
        resources: 1,
        alike: 1.0,
        short_ttl: ttl,
        long_ttl: ttl,
        hold,
        think,
        lingering: 0.0,
        habit: None,
    }
}

/// The kinds of fault, each as often as it is likely.
fn draw_kinds(dice: &mut Dice, premise: Premise) -> Vec<Kind> {
    use Kind::*;
    let mut kinds = Kind::COMMON.to_vec();
    kinds.retain(|_| dice.random());
    kinds.extend([Partition, Ambush, pick(dice, &Kind::WIPING)]);
    // Lists that differ are promised nothing at a founding, and a spoiled node would leave them
    // too few voters.
    if !premise.loses_majorities() {
        kinds.extend(pick::<&[Kind]>(
            dice,
            &[
                &[],
                &[],
                &[],
                &[Spoil, Spoil],
                &[Swap, Swap, Swap, StaleList, StaleList],
                &[Swap, Swap, Swap, StaleList, StaleList],
                &[Reset, Reset, Reset, StaleList, RestartFromSnapshot],
                &[Swap, Swap, Reset, Reset, StaleList, ShortList],
                &[ShortList, ShortList],
                &[Resize, Resize, Resize, Resize],
            ],
        ));
    } else if premise == Premise::MajorityLoss && dice.random_ratio(1, 4) {
        kinds.extend([Resize; 4]);
    }
    for rare in [&[Replica, Demote, Demote, Failover][..], &[Rename], &[Break], &[ClockBack]] {
        if dice.random_ratio(1, 5) {
            kinds.extend(rare);
        }
    }
    // The operator does one thing at a time.
    if kinds.contains(&Resize) {
        kinds.retain(|kind| ![Rename, Break].contains(kind));
    }
    match premise {
        Premise::Kept | Premise::Failover => {}
        Premise::BrokenClocks => kinds.extend([ClockJump; 2]),
        Premise::MajorityLoss => kinds.extend(Kind::WIPING.repeat(2)),
        Premise::RestartDelay => kinds.extend([Flush, ClockBack, KillClient, StallClient]),
    }
    kinds
}

pub(super) fn pick<T: Copy>(dice: &mut Dice, choices: &[T]) -> T {
    *choices.choose(dice).expect("there is a choice")
}

/// A clock that is up to `skew` seconds ahead.
fn clock(dice: &mut Dice, premise: Premise, skew: u64) -> Clock {
    let rate = match premise {
        Premise::Kept | Premise::MajorityLoss | Premise::RestartDelay | Premise::Failover => {
            pick(dice, &[1_000_000 - DRIFT, 1_000_000, 1_000_000 + DRIFT])
        }
        Premise::BrokenClocks => pick(dice, &[300_000, 900_000, 1_000_000, 1_100_000, 3_000_000]),
    };
    let seconds = TODAY + dice.random_range(0..=skew);
    Clock { origin: Duration::new(seconds, dice.random_range(0..1_000_000)), rate }
}
