//! Inflicts faults and ends them, never leaving a majority of nodes unrepaired unless told to.

use std::time::Duration;

use super::clients::Client;
use super::faults::{Fleet, Kind, Step, Strike};
use super::log::Log;
use super::node;
use crate::history::{Target, What};

pub struct Injector<'a, F> {
    fleet: &'a mut F,
    clients: &'a mut [Client],
    log: &'a Log,
    nodes: Vec<String>,
    active: Vec<Active>,
    /// The rest of a rolling restart, waiting for the repair of the nodes before.
    rolling: Vec<Strike>,
    pub count: u64,
    /// When a client was last killed.
    pub last_death: Option<Duration>,
}

struct Active {
    id: u64,
    strike: Strike,
    phase: Phase,
}

enum Phase {
    Until(Duration),
    /// The node is back, and counts as faulty until the clients have repaired it.
    Repair,
}

impl<'a, F: Fleet> Injector<'a, F> {
    pub fn new(fleet: &'a mut F, clients: &'a mut [Client], log: &'a Log) -> Self {
        Self {
            nodes: fleet.nodes(),
            fleet,
            clients,
            log,
            active: Vec::new(),
            rolling: Vec::new(),
            count: 0,
            last_death: None,
        }
    }

    /// Inflicts those of the step's faults that are allowed now.
    pub fn begin(&mut self, step: &Step) {
        if !self.is_struck(Target::Node(step.save)) {
            self.fleet.save(step.save);
        }
        let left = self.inflict_allowed(step.strikes.clone());
        if left.iter().any(|strike| strike.kind.forgets()) {
            self.rolling = left;
        }
    }

    /// Carries on with a rolling restart, as far as is allowed now.
    pub fn roll_on(&mut self) {
        let rolling = std::mem::take(&mut self.rolling);
        self.rolling = self.inflict_allowed(rolling);
    }

    /// Kills every node, and then starts them all again empty. No other fault may be active.
    pub fn restart_all(&mut self) {
        let (kind, lasts) = (Kind::Kill, Duration::ZERO);
        for node in 0..self.nodes.len() {
            self.inflict(Strike { kind, on: Target::Node(node), lasts, severity: 0.0 });
        }
        self.heal(Duration::MAX);
    }

    /// Gives each slow node the speed that it has at this time, which is another every half second.
    pub fn change_speeds(&mut self) {
        // Multiples of the golden ratio's fraction are spread evenly, and no neighbours are close.
        let shift = 0.618 * (2.0 * self.log.now().as_secs_f64()).floor();
        for Active { strike, .. } in self.active.iter().filter(|f| f.strike.kind == Kind::Slow) {
            self.fleet.strike(Strike { severity: (strike.severity + shift).fract(), ..*strike });
        }
    }

    /// Ends the faults that are due by `time`, and says whether every fault is over.
    pub fn heal(&mut self, time: Duration) -> bool {
        self.active.retain_mut(|fault| {
            let Strike { kind, on, .. } = fault.strike;
            match (&fault.phase, on) {
                (&Phase::Until(due), _) if due > time => return true,
                (Phase::Until(_), Target::Client(client)) => self.clients[client].heal(),
                (Phase::Until(_), _) => self.fleet.heal(fault.strike),
                (Phase::Repair, _) => {}
            }
            fault.phase = Phase::Repair;
            let unrepaired = match on {
                Target::Node(node) if kind.forgets() => !node::is_admitted(&self.nodes[node]),
                _ => false,
            };
            if !unrepaired {
                self.log.note(What::Healed(fault.id));
            }
            unrepaired
        });
        self.active.is_empty()
    }

    fn is_struck(&self, target: Target) -> bool {
        self.active.iter().any(|fault| fault.strike.on == target)
    }

    /// One fault a target. A majority may be away, but only a minority may have lost data or its seat.
    fn allows(&self, strike: Strike) -> bool {
        let unrepaired = self.active.iter().filter(|f| f.strike.kind.forgets());
        let room = (self.nodes.len() / 2).saturating_sub(unrepaired.count());
        let has_room = || room > 0 && node::displaced(&self.nodes) < room;
        !self.is_struck(strike.on) && (!strike.kind.forgets() || has_room())
    }

    /// Returns the others.
    fn inflict_allowed(&mut self, mut strikes: Vec<Strike>) -> Vec<Strike> {
        strikes.retain(|&strike| {
            let allowed = self.allows(strike);
            if allowed {
                self.inflict(strike);
            }
            !allowed
        });
        strikes
    }

    fn inflict(&mut self, strike: Strike) {
        self.count += 1;
        let (id, kind, on) = (self.count, strike.kind.name().into(), strike.on);
        self.log.note(What::Fault { id, kind, on });
        match on {
            Target::Client(client) => self.clients[client].strike(strike.kind),
            _ => self.fleet.strike(strike),
        }
        if strike.kind == Kind::KillClient {
            self.last_death = Some(self.log.now());
        }
        let phase = Phase::Until(self.log.now() + strike.lasts);
        self.active.push(Active { id, strike, phase });
    }
}
