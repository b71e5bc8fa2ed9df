//! The faults: what each one does, and how it ends.
//!
//! | module | strikes |
//! |---|---|
//! | `links` | the network |
//! | `nodes` | a server, its data and its clock |
//! | `power` | most servers or all at once, and a client with them |
//! | `pauses` | a recovery, so that its leader may not hear of a holder |
//! | `replicas` | a server, by way of replication |
//! | `rollouts` | the clients' lists of nodes |
//! | `resizes` | the number of nodes |
//! | `splits` | the network, during a resize |
//! | `remnants` | old seats, which miss the end of a resize and return after a loss |
//! | `operator` | with the library's own tools: `break_lock`, `forget` and `reset` |
//! | `ambush` | with the others, right after a chosen command |

mod ambush;
mod links;
mod nodes;
mod operator;
mod pauses;
mod power;
mod remnants;
mod replicas;
mod resizes;
mod rollouts;
mod splits;

use rand::RngExt;

use super::clock::Millis;
use super::director::Director;
use super::network::Route;
use super::process::{Stall, Tasks};
use super::scenario::pick;
use crate::history::Target;
pub(super) use ambush::Trap;
pub(super) use links::{SLIGHT_DELAY, UNREACHABLE};
pub(super) use nodes::Machine;
pub(super) use operator::Operator;
pub(super) use resizes::Resize;

/// A kind of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs, reason = "most names say it all")]
pub enum Kind {
    Restart,
    RestartFromSnapshot,
    Flush,
    /// A majority of the nodes, or all of them, forget together.
    Blackout,
    /// All nodes restart empty while a client is silent.
    PowerCut,
    /// All nodes restart empty, and a holder that another client knows of misses the pause.
    Absence,
    /// A majority restarts empty, and the other nodes miss the founding and keep their marks.
    Straggler,
    /// All servers vanish under a running holder, and new connections reach empty ones.
    Vanish,
    /// The same under a stalled holder, whose witness is idle.
    IdleWitness,
    /// All nodes restart empty, and nobody can reach them for most of the pause.
    LostPause,
    /// A majority restarts empty, and only a distant node knows of a stalled holder.
    DistantNode,
    /// All nodes restart empty. A holder reports on half of them, and those restart again.
    HalfReported,
    /// All nodes restart empty, and a holder's first lookups or connects hang.
    Hang,
    /// Old seats are cut off once a resize has closed them, and return after a loss.
    ClosedSeats,
    /// Half of the old seats are cut off just before a resize closes them, and return after a loss.
    OpenSeats,
    Freeze,
    ScriptFlush,
    FullMemory,
    /// Rubbish in one of the library's keys, or a command disabled.
    Spoil,
    ClockJump,
    ClockBack,
    /// A replica attaches or leaves.
    Replica,
    Demote,
    Failover,
    Cut,
    Partition,
    /// Of three nodes, two clients share only one, which then forgets.
    Pivot,
    /// A pivot in the middle of a round, whose last vote comes after the repair.
    HoldUp,
    Delay,
    /// All links of the first client are slow until the storm ends.
    Lag,
    Disconnect,
    StallClient,
    KillClient,
    /// A client is cut off from every node.
    Isolate,
    CleanExit,
    Resize,
    /// A resize that meets a split of the network.
    Split,
    Forget,
    Swap,
    StaleList,
    /// Several swaps, after which a client gets an earlier list.
    Relapse,
    ShortList,
    Rename,
    Break,
    Reset,
    /// Waits for a command of a round, and strikes right after it.
    Ambush,
}

impl Kind {
    /// The ways to forget that need no replica.
    pub const WIPING: [Self; 3] = [Self::Flush, Self::Restart, Self::RestartFromSnapshot];

    /// The kinds that any run may have.
    pub const COMMON: [Self; 13] = [
        Self::Restart,
        Self::RestartFromSnapshot,
        Self::Flush,
        Self::Freeze,
        Self::ScriptFlush,
        Self::FullMemory,
        Self::Cut,
        Self::Partition,
        Self::Delay,
        Self::Disconnect,
        Self::StallClient,
        Self::KillClient,
        Self::Ambush,
    ];

    fn loses_data(self) -> bool {
        Self::WIPING.contains(&self)
            || matches!(self, Self::Blackout | Self::Demote | Self::Failover)
    }

    /// Whether it strikes a client or its links.
    fn disturbs_client(self) -> bool {
        use Kind::*;
        matches!(self, Cut | Isolate | Delay | Disconnect | StallClient | KillClient)
    }
}

impl Director {
    /// Begins a fault on the client, the node or the link of `route`, unless it would go beyond
    /// what the library promises to survive.
    pub(super) fn strike(&mut self, kind: Kind, route: Route) {
        let Route { client, node } = route;
        let until = self.now() + self.fault_length();
        self.note_repairs();
        match kind {
            _ if kind.disturbs_client() && !self.may_disturb(client) => {}
            Kind::Blackout => self.black_out(client),
            Kind::PowerCut => self.cut_power(route),
            Kind::Absence => self.cut_power_behind_a_holder(),
            Kind::Straggler => self.cut_power_to_a_majority(client),
            Kind::Vanish => self.vanish_under_a_holder(),
            Kind::IdleWitness => self.vanish_under_a_witness(),
            Kind::LostPause => self.lose_the_pause(),
            Kind::DistantNode => self.leave_a_distant_node(),
            Kind::HalfReported => self.lose_half_with_the_reports(),
            Kind::Hang => self.hang_a_holder(),
            Kind::ClosedSeats => self.leave_closed_seats(),
            Kind::OpenSeats => self.leave_open_seats(),
            Kind::Restart | Kind::RestartFromSnapshot | Kind::Flush => self.wipe(kind, node),
            Kind::Freeze => self.freeze(node, until),
            Kind::ScriptFlush => self.flush_scripts(node),
            Kind::FullMemory => self.fill_memory(node, until),
            Kind::Spoil => self.spoil(node),
            Kind::ClockJump => self.jump_clock(node),
            Kind::ClockBack => self.set_clock_back(node),
            Kind::Replica => self.attach_or_detach(node),
            Kind::Demote => self.demote(route),
            Kind::Failover => self.fail_over(node),
            Kind::Cut => {
                let directions =
                    pick(&mut self.dice, &[[true, false], [false, true], [true, true]]);
                self.cut(route, directions, until);
            }
            Kind::Partition => self.partition(until),
            Kind::Pivot => self.pivot(),
            Kind::HoldUp => self.hold_up_rounds(),
            Kind::Delay => self.delay(route, until),
            Kind::Lag => self.lag(0),
            Kind::Disconnect => self.disconnect(route, until),
            Kind::StallClient => self.stall(client, until),
            Kind::KillClient => {
                let back = self.now() + self.fault_length() / 4;
                self.restart_client(client, back);
            }
            Kind::Isolate => self.isolate(client, until),
            // The others stay, so that someone has heard of the exit.
            Kind::CleanExit => self.replace_client(0),
            Kind::Resize => self.resize(None),
            Kind::Split => {
                use splits::Split::*;
                let split = pick(&mut self.dice, &[BeforeTheCall, AtTheFirstMark, Afterwards]);
                self.resize(Some(split));
            }
            Kind::Forget => self.forget_awaited(),
            Kind::Swap => self.swap(client),
            Kind::StaleList => self.give_stale_list(client),
            Kind::Relapse => self.relapse(route),
            Kind::ShortList => self.give_short_list(client),
            Kind::Rename => self.rename(client),
            Kind::Break => self.break_lock(),
            Kind::Reset => self.reset(),
            Kind::Ambush => self.aim_at_round(),
        }
    }

    /// From a few milliseconds to the scenario's longest, each order of size about as likely.
    pub(super) fn fault_length(&mut self) -> Millis {
        let most = self.stage.scenario.longest_fault >> pick(&mut self.dice, &[0, 0, 2, 4]);
        self.dice.random_range(1..=most)
    }

    fn stall(&mut self, client: usize, until: Millis) {
        let stops = pick(&mut self.dice, &[Tasks::All, Tasks::All, Tasks::One, Tasks::Callers]);
        let after_polls = self.dice.random_range(0..if stops == Tasks::Callers { 2 } else { 8 });
        self.stall_as(client, Stall { after_polls, until, stops });
    }

    /// The client that was last granted a lock.
    fn holder(&self) -> usize {
        self.stage.last_granted().unwrap_or(0)
    }

    /// Replaces the process of the client after `holder` with one that knows nothing, and gives
    /// that client. It starts once nodes that restart now are back.
    fn fresh_rival(&mut self, holder: usize) -> usize {
        let rival = (holder + 1) % self.clients.len();
        self.restart_client(rival, self.now() + self.stage.scenario.longest_outage);
        rival
    }

    fn stall_now(&mut self, client: usize, until: Millis) {
        self.stall_as(client, Stall { after_polls: 0, until, stops: Tasks::All });
    }

    fn stall_as(&mut self, client: usize, stall: Stall) {
        if let Some(process) = &self.clients[client].process {
            process.stall(stall);
        }
        self.lasts("stall", Target::Client(client), stall.until);
    }
}

fn postpone(end: &mut Millis, until: Millis) {
    *end = until.max(*end);
}
