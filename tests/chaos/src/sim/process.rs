//! A client process: the real library and the shared workload, in surroundings that can stall it
//! at any await or kill it.

use std::future::{pending, poll_fn};
use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::ready;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::RngExt;
use redis::ConnectionAddr;
use redlock::Redlock;
use redlock::environment::{Environment, Stream};
use tokio::task::AbortHandle;
use tokio::time::{sleep, sleep_until};

use super::clock::{Clock, Millis};
use super::network::Route;
use super::recoveries::meet;
use super::scenario::{Dice, Scenario};
use super::socket::Socket;
use super::stage::{Stage, panic_message};
use crate::history::{Event, What};
use crate::workload::{Shelf, Stored, Worker, World};

/// A node's address is this port plus its number. Nothing ever listens there.
pub(super) const FIRST_PORT: u16 = 7000;
/// A host name that follows a failover.
pub(super) const NAME: &str = "primary";

/// A process that is polled this often in one instant is in a busy loop, and would stop time.
const SPIN_LIMIT: u32 = 20_000;

/// A stall that is about to begin, or has begun.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stall {
    /// How many more times the process's tasks run first.
    pub after_polls: u32,
    pub until: Millis,
    pub stops: Tasks,
}

/// Which of a process's tasks a stall stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tasks {
    All,
    /// The one whose turn it is.
    One,
    /// All but the library's own, which has a thread to itself.
    Callers,
}

/// A step in opening a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dial {
    Lookup,
    Connect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Killed,
    /// It dropped its client and guards, and the library's task finished.
    Exited,
}

/// When a process really ran.
#[derive(Debug, Clone)]
pub(super) struct Life {
    pub client: usize,
    /// What the nodes know it by. No other process has the same.
    pub label: String,
    /// Whether it runs the workload, and not a command of the operator.
    pub is_worker: bool,
    pub start: Millis,
    pub end: Option<(Millis, End)>,
    /// The times in which the library's task was stalled.
    stalls: Vec<Range<Millis>>,
}

impl Life {
    pub fn runs_throughout(&self, span: &Range<Millis>) -> bool {
        self.start <= span.start
            && self.end.is_none_or(|(end, _)| end >= span.end)
            && !self.stalls.iter().any(|stall| meet(stall, span))
    }

    pub fn overlaps(&self, span: &Range<Millis>) -> bool {
        meet(&(self.start..self.end.map_or(Millis::MAX, |(end, _)| end)), span)
    }
}

pub(super) struct Process {
    stage: Arc<Stage>,
    client: usize,
    /// The servers that it lists.
    pub list: Vec<usize>,
    /// Whether its list is shorter than the deployment.
    is_unfit: bool,
    clock: Clock,
    state: Mutex<State>,
    me: Weak<Self>,
}

struct State {
    dice: Dice,
    tasks: Vec<AbortHandle>,
    workers: Vec<AbortHandle>,
    stall: Option<Stall>,
    /// The steps that are still to hang, each once.
    hangs: Vec<Dial>,
    /// The last instant in which a task ran, and how many did.
    polls: (Millis, u32),
    life: Life,
    /// Whether its workers stop once they have finished what they are doing.
    is_leaving: bool,
}

impl Process {
    /// The run's `serial`th process, with no task yet. If it `is_unfit`, it must be granted nothing.
    pub fn new(
        stage: &Arc<Stage>,
        serial: usize,
        client: usize,
        list: &[usize],
        is_unfit: bool,
        dice: Dice,
    ) -> Arc<Self> {
        let life = Life {
            client,
            label: format!("c{client}.{serial}"),
            is_worker: client < stage.scenario.clients,
            start: stage.epoch.now(),
            end: None,
            stalls: Vec::new(),
        };
        let state = State {
            dice,
            tasks: Vec::new(),
            workers: Vec::new(),
            stall: None,
            hangs: Vec::new(),
            polls: (0, 0),
            life,
            is_leaving: false,
        };
        Arc::new_cyclic(|me| Self {
            stage: stage.clone(),
            client,
            list: list.to_vec(),
            is_unfit,
            clock: stage.scenario.client_clocks[client],
            state: Mutex::new(state),
            me: me.clone(),
        })
    }

    /// The library's client for its list, whose nodes it knows by their `naming`th names.
    pub fn build_client(self: &Arc<Self>, naming: usize) -> Redlock {
        let scenario = &self.stage.scenario;
        let url = |&node| format!("redis://host{naming}:{}", FIRST_PORT + node as u16);
        let mut builder = Redlock::builder()
            .label(self.life().label)
            .restart_delay(scenario.restart_delay)
            .environment(self.clone());
        if let Some(timeout) = scenario.node_timeout {
            builder = builder.node_timeout(timeout);
        }
        if scenario.assumes_new && !self.stage.has_granted() {
            builder = builder.assume_new();
        }
        builder.build(self.list.iter().map(url)).expect("the settings are valid")
    }

    /// Starts the workload of the client's `life`th process.
    pub fn start_workers(self: &Arc<Self>, redlock: &Redlock, life: usize) {
        let Scenario { workers, lopsided, .. } = self.stage.scenario;
        let running = if lopsided && self.client > 0 { 1 } else { workers };
        for number in life * workers..life * workers + running {
            let (world, redlock) = (self.clone(), redlock.clone());
            self.work(async move {
                let scenario = &world.stage.scenario;
                let team = (world.client * workers + number) % scenario.teams;
                Worker::new(&*world, &redlock, world.client, number)
                    .in_team(team)
                    .run(&scenario.mix, scenario.seed)
                    .await;
            });
        }
    }

    /// Starts a task without whose end the process is not done.
    pub fn work(&self, task: impl Future<Output = ()> + Send + 'static) {
        let worker = self.run(task, false);
        self.state.lock().workers.push(worker);
    }

    pub fn stall(&self, stall: Stall) {
        self.state.lock().stall = Some(stall);
    }

    /// Has `step` never end, as many times as the process has nodes.
    pub fn hang(&self, step: Dial) {
        self.state.lock().hangs = vec![step; self.list.len()];
    }

    fn hangs_at(&self, step: Dial) -> bool {
        self.state.lock().hangs.pop_if(|next| *next == step).is_some()
    }

    /// Ends the process with no chance to clean up. What it has sent still arrives.
    pub fn kill(&self) {
        let mut state = self.state.lock();
        state.life.end.get_or_insert((self.stage.epoch.now(), End::Killed));
        state.tasks.drain(..).for_each(|task| task.abort());
        state.workers.clear();
    }

    /// Has the process finish its work and exit.
    pub fn leave(&self) {
        self.state.lock().is_leaving = true;
    }

    pub fn life(&self) -> Life {
        self.state.lock().life.clone()
    }

    pub fn is_running_workload(&self) -> bool {
        let life = &self.state.lock().life;
        life.is_worker && life.end.is_none()
    }

    /// Whether every worker has stopped.
    pub fn is_done(&self) -> bool {
        self.state.lock().workers.iter().all(AbortHandle::is_finished)
    }

    fn run(
        &self,
        task: impl Future<Output = ()> + Send + 'static,
        is_library: bool,
    ) -> AbortHandle {
        let process = self.me.upgrade().expect("the process exists");
        let handle = tokio::spawn(async move {
            if let Err(panic) =
                AssertUnwindSafe(process.with_stalls(task, is_library)).catch_unwind().await
            {
                let complaint =
                    format!("client {} panicked: {}", process.client, panic_message(&*panic));
                process.stage.note(What::Unexpected(complaint));
            }
            if is_library {
                process
                    .state
                    .lock()
                    .life
                    .end
                    .get_or_insert((process.stage.epoch.now(), End::Exited));
            }
        })
        .abort_handle();
        let mut state = self.state.lock();
        match state.life.end.is_some() {
            true => handle.abort(),
            false => state.tasks.push(handle.clone()),
        }
        handle
    }

    async fn with_stalls(&self, task: impl Future<Output = ()>, is_library: bool) {
        let (mut task, mut stall) = (pin!(task), pin!(None));
        poll_fn(|context| {
            loop {
                if let Some(timer) = stall.as_mut().as_pin_mut() {
                    ready!(Future::poll(timer, context));
                    stall.set(None);
                }
                match self.stalled_until(is_library) {
                    Some(end) => stall.set(Some(sleep_until(self.stage.epoch.instant(end)))),
                    None => return task.as_mut().poll(context),
                }
            }
        })
        .await;
    }

    /// Counts a turn of one of the tasks, and says whether it must wait first.
    fn stalled_until(&self, is_library: bool) -> Option<Millis> {
        let (now, mut state) = (self.stage.epoch.now(), self.state.lock());
        let (instant, polls) = state.polls;
        state.polls = (now, if instant == now { polls + 1 } else { 0 });
        assert!(polls < SPIN_LIMIT, "it is in a busy loop");
        let stall = state.stall.as_mut().filter(|stall| now < stall.until)?;
        if is_library && stall.stops == Tasks::Callers {
            return None;
        }
        if stall.after_polls > 0 {
            stall.after_polls -= 1;
            return None;
        }
        let until = stall.until;
        state.stall.take_if(|stall| stall.stops == Tasks::One);
        if is_library {
            state.life.stalls.push(now..until);
        }
        Some(until)
    }

    /// The way to the store, on which a request can be overtaken and a client can stall.
    async fn travel(&self) {
        let delay = self.state.lock().dice.random_range(0..3);
        sleep(Duration::from_millis(delay)).await;
    }
}

impl Environment for Process {
    fn now(&self) -> Duration {
        self.clock.read(self.stage.epoch.now())
    }

    fn random(&self) -> u128 {
        self.state.lock().dice.random()
    }

    fn resolve(&self, host: &str) -> BoxFuture<'static, io::Result<Vec<String>>> {
        if self.hangs_at(Dial::Lookup) {
            return pending().boxed();
        }
        std::future::ready(Ok(vec![host.to_owned()])).boxed()
    }

    fn connect(&self, address: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        if self.hangs_at(Dial::Connect) {
            return pending().boxed();
        }
        let ConnectionAddr::Tcp(host, port) = address else {
            unreachable!("every node has a TCP address")
        };
        let named = (host == NAME).then(|| self.stage.network.lock().named);
        let node = named.unwrap_or_else(|| usize::from(port - FIRST_PORT));
        let route = Route { client: self.client, node };
        let socket = Socket::connect(self.stage.network.clone(), route, self.stage.epoch);
        Box::pin(async { Ok(Box::new(socket.await?) as Box<dyn Stream>) })
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<tokio::runtime::Handle> {
        self.run(task, true);
        Ok(tokio::runtime::Handle::current())
    }
}

impl World for Process {
    fn now(&self) -> Duration {
        self.stage.epoch.elapsed()
    }

    fn true_span(&self, span: Duration) -> Duration {
        self.clock.true_span(span)
    }

    fn record(&self, event: Event) {
        if let (true, What::Granted { hold, .. }) = (self.is_unfit, &event.what) {
            self.stage.note(What::Unexpected(format!("{hold} is granted with too short a list")));
        }
        self.stage.record(event);
    }

    fn shelf(&self) -> &Shelf {
        &self.stage.shelf
    }

    fn stopping(&self) -> bool {
        self.stage.is_stopping() || self.state.lock().is_leaving
    }

    async fn fenced_get(&self, key: &str, token: u64) -> Stored<u64> {
        self.travel().await;
        self.stage.fenced(key, token, None)
    }

    async fn fenced_set(&self, key: &str, value: u64, token: u64) -> Stored<()> {
        self.travel().await;
        self.stage.fenced(key, token, Some(value)).map(drop)
    }
}
