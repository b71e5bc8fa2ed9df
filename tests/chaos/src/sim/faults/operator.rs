//! An operator, who runs the library's own tools from a machine that no fault strikes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::RngExt;
use rand::seq::SliceRandom;
use redlock::{Awaited, Error, Problem, Redlock};

use crate::history::{Target, What};
use crate::sim::clock::Millis;
use crate::sim::director::{Cue, Director};
use crate::sim::marks::tokens;
use crate::sim::premise::Premise;
use crate::sim::process::Process;
use crate::sim::scenario::{MOST_NODES, pick};
use crate::workload::{POOL, RESOURCES, in_team};

/// How often the director looks whether a `reset` is over.
const LOOK: Millis = 5;
/// The TTL of the lock with which the operator finds out what is wrong.
const PROBE: Duration = Duration::from_millis(100);

/// Runs one command at a time.
#[derive(Default)]
pub struct Operator {
    process: Option<Arc<Process>>,
    reset: Option<Reset>,
}

/// A `reset` under way.
struct Reset {
    list: Vec<usize>,
    /// The locks that it would strand, each with its node.
    locks: Vec<(usize, Vec<u8>)>,
    was_forced: Arc<AtomicBool>,
}

impl Operator {
    pub fn is_resetting(&self) -> bool {
        self.reset.is_some()
    }

    /// Ends the command that is running.
    pub fn dismiss(&mut self) {
        self.process.take().into_iter().for_each(|process| process.kill());
    }

    pub(super) fn is_idle(&self) -> bool {
        self.process.as_ref().is_none_or(|process| process.is_done())
    }
}

impl Director {
    pub(super) fn break_lock(&mut self) {
        if self.operator.is_resetting() || !self.operator.is_idle() {
            return;
        }
        let scenario = &self.stage.scenario;
        let names = [&RESOURCES[..scenario.mix.resources], &[POOL]].concat();
        let name = in_team(pick(&mut self.dice, &names), self.dice.random_range(0..scenario.teams));
        let list = self.lists.current().to_vec();
        self.operate(&list, async move |redlock| match redlock.break_lock(&name).await {
            Ok(_) | Err(Error::NoQuorum { .. }) => Ok(()),
            Err(error) => Err(format!("break_lock: {error}")),
        });
        self.lasts("break", Target::Client(self.clients.len()), self.now());
    }

    /// Has those forgotten whom an error names as awaited, dead or not.
    pub fn forget_awaited(&mut self) {
        if !self.is_recovering() || !self.operator.is_idle() || self.resize.is_some() {
            return;
        }
        let (stage, list) = (self.stage.clone(), self.lists.current().to_vec());
        self.operate(&list, async move |redlock| {
            let Err(Error::NoQuorum { problems, .. }) = redlock.try_lock("probe", PROBE).await
            else {
                return Ok(());
            };
            let awaited = problems.into_iter().find_map(|node| match node.problem {
                Problem::Awaiting(clients) => Some(clients),
                _ => None,
            });
            for Awaited { client, holder, .. } in awaited.unwrap_or_default() {
                let label = holder.label.unwrap_or_default();
                stage.forgotten.lock().push((label, stage.epoch.now()));
                match redlock.forget(client).await {
                    Ok(_) | Err(Error::Invalid(_) | Error::NoQuorum { .. }) => {}
                    Err(error) => return Err(format!("forget: {error}")),
                }
            }
            Ok(())
        });
    }

    /// Changes the number of nodes, with one of them out of reach or not, and with the clients
    /// stopped or not.
    pub(super) fn reset(&mut self) {
        let old = self.lists.current().to_vec();
        let mut list = old.clone();
        list.shuffle(&mut self.dice);
        list.extend(self.lists.spares());
        list.truncate(self.dice.random_range(1..=MOST_NODES));
        let away = self.dice.random::<bool>().then(|| pick(&mut self.dice, &list));
        let reached: Vec<_> = list.iter().copied().filter(|&node| Some(node) != away).collect();
        if list.len() == old.len() || !self.may_reset(&list, &reached) {
            return;
        }
        self.retire_replaced();
        let stops_clients = self.dice.random();
        for client in 0..self.clients.len() {
            if stops_clients || self.lists.is_too_short(&self.clients[client].list) {
                self.stop_client(client);
            }
        }
        self.keep_operator_from(away);
        // Only a shorter list is sure to strand anyone.
        let locks = self.locks_on(if list.len() < old.len() { &reached } else { &[] });

        let was_forced = Arc::new(AtomicBool::new(false));
        let forced = was_forced.clone();
        // After a clock has jumped, a dead client can be waited for all day.
        let may_fail = self.stage.scenario.premise == Premise::BrokenClocks;
        self.operate(&list, async move |redlock| {
            let attempt = async || match redlock.reset().await {
                Err(Error::WouldStrand { .. }) => {
                    forced.store(true, Ordering::Relaxed);
                    redlock.force_reset().await
                }
                Err(Error::NoQuorum { .. }) if away.is_some() => {
                    forced.store(true, Ordering::Relaxed);
                    redlock.force_reset().await
                }
                other => other,
            };
            let mut reset = attempt().await;
            // Repairs by the old clients can spoil its look at the nodes.
            if let Err(Error::NoQuorum { .. }) = reset {
                reset = attempt().await;
            }
            match reset {
                Err(Error::NoQuorum { .. }) if may_fail => Ok(()),
                other => other.map_err(|error| format!("reset: {error}")),
            }
        });
        self.operator.reset = Some(Reset { list, locks, was_forced });
        self.lasts("reset", Target::Client(self.clients.len()), self.now());
        self.await_reset();
    }

    /// Rolls out the new list if the `reset` is over, or else looks again soon.
    pub fn await_reset(&mut self) {
        let is_over = self.operator.is_idle();
        let Some(Reset { list, locks, was_forced }) = self.operator.reset.take_if(|_| is_over)
        else {
            return self.cue(self.now() + LOOK, Cue::AwaitReset);
        };
        let stayed = self.locks_on(&list).iter().any(|lock| locks.contains(lock));
        if !was_forced.load(Ordering::Relaxed) && stayed {
            self.stage.note(What::Unexpected("reset did not refuse to strand a lease".into()));
        }
        self.keep_operator_from(None);
        self.doubt_those_left_out(&list);
        self.lists.change_to(list);
        for client in 0..self.clients.len() {
            if client == 0 || self.clients[client].is_stopped {
                self.update(client);
            }
        }
        self.roll_out();
    }

    fn locks_on(&self, nodes: &[usize]) -> Vec<(usize, Vec<u8>)> {
        let locks = |&node: &usize| {
            let tokens = self.on_node(node, |node| tokens(node)).unwrap_or_default();
            tokens.into_iter().map(move |token| (node, token))
        };
        nodes.iter().flat_map(locks).collect()
    }

    fn keep_operator_from(&mut self, away: Option<usize>) {
        let links = &mut self.stage.network.lock().links[self.clients.len()];
        for (node, link) in links.iter_mut().enumerate() {
            link.is_refused = Some(node) == away;
        }
    }

    /// Runs `command` in a new process. An error is one that no fault excuses.
    pub(super) fn operate<F: Future<Output = Result<(), String>> + Send + 'static>(
        &mut self,
        list: &[usize],
        command: impl FnOnce(Redlock) -> F,
    ) {
        self.operator.dismiss();
        let (stage, process) = (self.stage.clone(), self.new_process(self.clients.len(), list));
        let command = command(process.build_client(self.naming));
        process.work(async move {
            if let Err(complaint) = command.await {
                stage.note(What::Unexpected(complaint));
            }
        });
        self.operator.process = Some(process);
    }
}
