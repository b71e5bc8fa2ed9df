//! The life of one connection: pipelining, heartbeats and silence.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use redis::{PushKind, Value};
use tokio::time::Interval;

use super::connection::Connection;
use super::decode::unexpected;
use super::finding::Confirmation;
use super::freshness::{Info, Need};
use super::handshake::Greeted;
use super::heartbeat::{Heartbeats, Watch};
use super::landing::{Flight, Landing, is_script_missing};
use super::link::{BEAT, Endpoint, Link};
use super::login::Login;
use super::pacing::{Pace, Pacing};
use super::target::unreachable;
use super::traffic::{Shape, Traffic};
use crate::error::Problem;
use crate::settings::NODE_TIMEOUT;
use crate::time::Moment;

/// After this many node timeouts of silence the connection is given up. Until then clean-ups still
/// go down it, so a frozen node runs them as it thaws even if the client is gone.
const GIVE_UP: u32 = 3;
/// It is also given up if replies trickle so slowly that a batch waits this many node timeouts.
const TRICKLE: u32 = 10;
/// And if the server has gone unconfirmed for this many, while the client had use for it.
const UNCONFIRMED: u32 = 2;
/// A gap this long between ticks means that the process was frozen, or the machine suspended.
const ASLEEP: Duration = Duration::from_millis(1500);
/// The most unsent bytes that a silent node's connection may hold.
const UNSENT: usize = 1 << 20;
/// How many reads and writes a session makes before the other nodes get their turn.
const TURN: usize = 8;

pub(super) struct Session<'a, T: Traffic> {
    endpoint: &'a Endpoint,
    traffic: &'a T,
    connection: Connection,
    confirmation: &'a Confirmation<'a>,
    /// For how many ticks the confirmation has been awaited.
    unconfirmed: Option<u32>,
    landing: Landing<'a, T>,
    pacing: Pacing,
    flights: VecDeque<Flight<T::Batch>>,
    /// The replies so far to the first of `flights`, and the messages that came among them.
    replies: Vec<Value>,
    messages: Vec<Vec<u8>>,
    /// The node has said that the watched keys changed, and they are yet to be asked for.
    must_look: bool,
    ticks: Interval,
    /// Ticks in a row with a reply outstanding and none received. Counting ticks, not time, means
    /// that a pause of this process is not blamed on the node.
    silence: u32,
    /// The search for a successor, which the next reply calls off.
    search: Option<BoxFuture<'a, Infallible>>,
    heartbeats: Heartbeats,
    last_tick: Moment,
    /// When the process woke, until the node has answered something that was sent since.
    woke: Option<Moment>,
    next_login: BoxFuture<'a, Login>,
}

impl<'a, T: Traffic> Session<'a, T> {
    pub fn new(
        endpoint: &'a Endpoint,
        traffic: &'a T,
        greeted: Greeted,
        confirmation: &'a Confirmation<'a>,
        aborted: u64,
    ) -> Self {
        let Greeted { connection, server, watched, sent, renew_at } = greeted;
        endpoint.run.lock().clone_from(&server.facts.run);
        endpoint.note_return(endpoint.transport.settings.now());
        let mut landing = Landing::new(endpoint, traffic, server, watched, sent);
        landing.aborted = aborted;
        let timeout = endpoint.transport.settings.node_timeout;
        let ticks = tokio::time::interval(BEAT.min(timeout / 2));
        Self {
            endpoint,
            traffic,
            connection,
            confirmation,
            unconfirmed: None,
            landing,
            pacing: Pacing::default(),
            flights: VecDeque::new(),
            replies: Vec::new(),
            messages: Vec::new(),
            must_look: false,
            ticks,
            silence: 0,
            search: None,
            heartbeats: Heartbeats::default(),
            last_tick: endpoint.transport.settings.now(),
            woke: None,
            next_login: next_login(endpoint, renew_at),
        }
    }

    /// Serves the traffic until the connection fails, and says why it did.
    pub async fn run(mut self) -> Problem {
        self.traffic.resend();
        self.landing.announce();
        let problem = tokio::select! {
            biased;
            problem = self.endpoint.shunned() => problem,
            // This comes first, so that the session finds the confirmation up to date.
            () = self.confirmation.refuted() => Problem::Moved,
            problem = poll_fn(|cx| self.poll(cx).map_or_else(Poll::Ready, |()| Poll::Pending)) => problem,
        };
        // A server that was the primary a moment ago is no mistake in the list.
        let problem = if problem == Problem::Replica { Problem::Moved } else { problem };
        self.fail(&problem);
        problem
    }

    fn now(&self) -> Moment {
        self.endpoint.transport.settings.now()
    }

    /// Whether the server may be written to, and its replies may count.
    fn is_confirmed(&mut self) -> bool {
        let holds = self.confirmation.holds(&self.landing.server);
        self.unconfirmed = (!holds).then(|| self.unconfirmed.unwrap_or(0));
        holds
    }

    /// Does all that can be done now. An error ends the session.
    fn poll(&mut self, cx: &mut Context<'_>) -> Result<(), Problem> {
        self.read(cx)?;
        if self.unconfirmed.is_some() {
            self.is_confirmed();
        }
        if self.landing.holds_any() && self.replies.is_empty() {
            self.deliver();
        }
        while self.ticks.poll_tick(cx).is_ready() {
            // Ticks measure silence, so one that was late skips a beat and does not hurry the next.
            let period = self.ticks.period();
            let next = self.endpoint.transport.until_beat(period);
            self.ticks.reset_after(if next < period * 3 / 4 { next + period } else { next });
            self.tick()?;
            self.renew_login(cx);
        }
        if let Some(search) = &mut self.search {
            let _ = search.poll_unpin(cx);
        }
        self.write(cx);
        let is_asked = |flight: &Flight<_>| flight.info != Info::None;
        if (self.landing.awaits_info || self.must_look) && !self.flights.iter().any(is_asked) {
            self.must_look = false;
            let need = self.need(Need::Following);
            self.launch(None, Shape { checked: true, ..Shape::default() }, false, need);
        }
        match self.connection.poll_flush(cx) {
            Poll::Ready(Err(error)) => Err(unreachable(error)),
            _ => Ok(()),
        }
    }

    /// Logs in anew once the provider has given the next token. A refusal leaves the connection as
    /// it was, which is of use until the server closes it.
    fn renew_login(&mut self, cx: &mut Context<'_>) {
        if let Poll::Ready(login) = self.next_login.poll_unpin(cx) {
            self.connection.encoder.keyless("AUTH", (&login.user, &login.password));
            self.launch(None, Shape { replies: 1, ..Shape::default() }, false, Need::Idle);
            self.next_login = next_login(self.endpoint, login.renew_at);
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) -> Result<(), Problem> {
        for _ in 0..TURN {
            while let Some(reply) = self.connection.decoder.next()? {
                self.receive(reply)?;
            }
            if self.connection.poll_fill(cx).map_err(unreachable)?.is_pending() {
                return Ok(());
            }
        }
        come_back(cx);
        Ok(())
    }

    fn write(&mut self, cx: &mut Context<'_>) {
        while self.landing.stalled && self.traffic.backlog(cx).commands > 0 {
            let encoder = Some(&mut self.connection.encoder).filter(|e| e.out.len() < UNSENT);
            let replies = self.traffic.refuse(&Problem::Timeout, encoder);
            self.launch(None, Shape { replies, ..Shape::default() }, false, Need::Idle);
        }
        if self.landing.stalled {
            return;
        }
        for _ in 0..TURN {
            match self.pacing.next(self.traffic.backlog(cx)) {
                Pace::Wait => return,
                Pace::Yield => break,
                Pace::Write if !self.is_confirmed() => return,
                Pace::Write => {
                    let encoder = &mut self.connection.encoder;
                    let (batch, shape) = self.traffic.write(encoder, self.landing.stamp);
                    let need = self.need(Need::Recent(self.pacing.last_round_trip));
                    self.launch(Some(batch), shape, false, need);
                }
            }
        }
        come_back(cx);
    }

    /// What replies that are asked for now need of `INFO`, where that is at `least` so much.
    fn need(&self, least: Need) -> Need {
        if self.landing.awaits_limits {
            Need::Limits
        } else if self.landing.server.is_volatile() {
            Need::Following
        } else {
            least
        }
    }

    /// Adds the checks that follow what has just been written, and awaits the replies.
    fn launch(&mut self, batch: Option<T::Batch>, shape: Shape, is_heartbeat: bool, need: Need) {
        if shape.replies == 0 && !shape.checked {
            return;
        }
        let (transport, sent, mut info) = (&self.endpoint.transport, self.now(), Info::None);
        if shape.vital > 0 {
            self.confirmation.require_after(sent);
        }
        if shape.lively {
            transport.stay_alert(sent);
        }
        if shape.checked {
            self.connection.ask_watched(&self.endpoint.setup);
            info = self.landing.freshness.ask(sent, need);
        }
        let info_replies = self.ask_info(info);
        self.pacing.wrote(shape.size);
        let flight = Flight { batch, shape, is_heartbeat, info, info_replies, sent, ticks: 0 };
        self.flights.push_back(flight);
    }

    /// Writes the commands for `info`, and says how many they are.
    fn ask_info(&mut self, info: Info) -> usize {
        let (encoder, known) = (&mut self.connection.encoder, self.landing.server.sections());
        let mut commands = 0;
        let mut ask = |name, word: Option<&str>| {
            encoder.keyless(name, word);
            commands += 1;
        };
        match info {
            Info::None => return 0,
            Info::Sections => {}
            // A server that shows none of the sections may refuse `INFO` altogether.
            Info::Limits if known.is_empty() => return 0,
            Info::Limits => ask("INFO", Some("memory")),
            Info::Whole => ask("INFO", None),
        }
        if info != Info::Whole {
            known.iter().for_each(|section| ask("INFO", Some(section)));
        }
        if info != Info::Sections && self.endpoint.target.slot().is_some() {
            ask("CLUSTER", Some("INFO"));
        }
        commands
    }

    fn receive(&mut self, reply: Value) -> Result<(), Problem> {
        if let Value::Push { kind, mut data } = reply {
            if let (PushKind::Message, [Value::BulkString(channel), Value::BulkString(message)]) =
                (kind, &mut data[..])
            {
                if *channel == self.endpoint.setup.change_channel.as_bytes() {
                    self.must_look = true;
                } else {
                    self.messages.push(std::mem::take(message));
                }
            }
        } else {
            (self.silence, self.search) = (0, None);
            let expected = self.flights.front().ok_or_else(|| unexpected(&reply))?.replies();
            if is_script_missing(&reply) {
                self.connection.encoder.forget_scripts();
            }
            self.replies.reserve_exact(expected - self.replies.len());
            self.replies.push(reply);
            if self.replies.len() == expected {
                self.land()?;
            }
        }
        if self.replies.is_empty() {
            self.deliver();
        }
        Ok(())
    }

    /// Handles the first flight, whose replies are all in.
    fn land(&mut self) -> Result<(), Problem> {
        let now = self.now();
        if let Some(flight) = self.flights.front_mut() {
            self.landing.land(flight, std::mem::take(&mut self.replies), now)?;
            self.heartbeats.heard(now, flight.shape.checked);
            self.woke.take_if(|woke| flight.sent >= *woke);
            let round_trip = now.since(flight.sent);
            // A jump either way is the end of a silence. A node that is steadily slow is still there.
            if round_trip.abs_diff(self.pacing.last_round_trip) > NODE_TIMEOUT {
                self.endpoint.note_return(now);
            }
            self.pacing.landed(flight.shape.size, round_trip);
        }
        self.flights.pop_front();
        Ok(())
    }

    fn deliver(&mut self) {
        self.messages.drain(..).for_each(|message| self.landing.message(message));
        if self.landing.holds_any() && !self.is_confirmed() {
            return;
        }
        self.landing.deliver();
        if self.landing.awaits_info {
            return;
        }
        self.connection.decoder.renew_allowance();
        if self.landing.stalled && self.flights.is_empty() {
            self.landing.stalled = false;
            self.endpoint.note_return(self.now());
            self.traffic.resend();
            self.landing.announce();
        }
    }

    fn tick(&mut self) -> Result<(), Problem> {
        self.check_after_sleep()?;
        self.pacing.end_period();
        self.tick_unconfirmed()?;
        self.flights.iter_mut().for_each(|flight| flight.ticks += 1);
        if let Some(oldest) = self.flights.front() {
            let (timeout, tick) =
                (self.endpoint.transport.settings.node_timeout, self.ticks.period());
            let silent_for = tick * self.silence;
            self.silence += 1;
            // Ticks that had no heartbeat must not put off the search for another server.
            let unheard_for = silent_for + tick * self.heartbeats.skipped();
            let is_gone = silent_for >= timeout && unheard_for >= timeout * GIVE_UP;
            if is_gone || tick * oldest.ticks > timeout * TRICKLE {
                return Err(Problem::Timeout);
            }
            if silent_for >= timeout && !self.landing.stalled {
                self.landing.stalled = true;
                self.fail(&Problem::Timeout);
            }
        }
        if !self.landing.stalled && self.silence <= 1 {
            self.traffic.resend();
            self.heartbeat();
        }
        if self.silence > 0 && self.search.is_none() {
            let endpoint = self.endpoint;
            self.search =
                endpoint.search_period().map(|period| endpoint.seek_successor(period).boxed());
        }
        Ok(())
    }

    /// While the process slept, a firewall may have dropped the connection without a word. So the node
    /// gets one tick to answer, and then a new connection, for which calls wait as for the first.
    fn check_after_sleep(&mut self) -> Result<(), Problem> {
        let now = self.now();
        if now.since(std::mem::replace(&mut self.last_tick, now)) > ASLEEP {
            (self.woke, self.must_look) = (Some(now), true);
        } else if self.woke.is_some() {
            return Err(Problem::Connecting);
        }
        Ok(())
    }

    /// Keeps the server confirmed while the client is in use, and gives up on one that is not.
    fn tick_unconfirmed(&mut self) -> Result<(), Problem> {
        let transport = &self.endpoint.transport;
        if self.unconfirmed.is_none() && transport.is_alert(self.now()) {
            self.is_confirmed();
        }
        let Some(ticks) = &mut self.unconfirmed else { return Ok(()) };
        *ticks += 1;
        if self.ticks.period() * *ticks > transport.settings.node_timeout * UNCONFIRMED {
            return Err(self.confirmation.problem());
        }
        Ok(())
    }

    /// Reads the node's clock and mark, if that is due.
    fn heartbeat(&mut self) {
        let now = self.now();
        let Landing { server, watched, .. } = &self.landing;
        let watch = match self.endpoint.transport.is_alert(now) {
            false => Watch::Idle,
            true if server.is_volatile() || !server.facts.notifies => Watch::Close,
            true => Watch::Steady,
        };
        if !self.heartbeats.is_due(now, watch, self.ticks.period(), self.flights.is_empty()) {
            return;
        }
        self.heartbeats.sent(now, watched.iter().map(|value| value.len()).sum());
        let need = if watch == Watch::Idle { Need::Idle } else { Need::Following };
        self.connection.encoder.keyless("TIME", None::<u8>);
        self.launch(None, Shape { replies: 1, checked: true, ..Shape::default() }, true, need);
        self.silence = 1;
    }

    /// Says that the node is down, and fails every batch that has not been answered.
    fn fail(&mut self, problem: &Problem) {
        self.endpoint.publish(Link::Down(problem.clone()));
        self.landing.fail(problem);
        for batch in self.flights.iter_mut().filter_map(|flight| flight.batch.take()) {
            self.traffic.fail(batch, problem);
        }
    }
}

fn next_login(endpoint: &Endpoint, at: Moment) -> BoxFuture<'_, Login> {
    endpoint.target.next_login(&endpoint.transport.settings, at).boxed()
}

/// Has the task of `cx` polled again, after the runtime has looked at its sockets.
fn come_back(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}
