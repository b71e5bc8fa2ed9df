//! What has been written to a connection, and what becomes of its replies: they are checked against
//! the mark and the server's facts, held if those are not fresh, and delivered in order.

use std::collections::VecDeque;

use redis::Value;

use super::connection::{Watched, read_watched};
use super::decode::unexpected;
use super::facts::Server;
use super::freshness::{Freshness, Info};
use super::link::{Endpoint, Link, Sighting};
use super::traffic::{Shape, Traffic};
use crate::error::Problem;
use crate::time::Moment;

/// One write: a batch or `TIME`, and then perhaps the watched keys and `INFO`, in that order.
pub(super) struct Flight<B> {
    /// `None` once it has failed, and for what the session sends by itself.
    pub batch: Option<B>,
    pub shape: Shape,
    pub is_heartbeat: bool,
    pub info: Info,
    /// How many replies `info` gets.
    pub info_replies: usize,
    pub sent: Moment,
    /// How many ticks it has gone unanswered.
    pub ticks: u32,
}

impl<B> Flight<B> {
    pub fn replies(&self) -> usize {
        self.shape.replies + usize::from(self.shape.checked) + self.info_replies
    }
}

/// Something that has been received and not yet delivered.
enum Held<B> {
    Replies(B, Vec<Value>),
    Message(Vec<u8>),
}

pub(super) struct Landing<'a, T: Traffic> {
    endpoint: &'a Endpoint,
    traffic: &'a T,
    pub server: Server,
    pub freshness: Freshness,
    pub watched: Watched,
    pub stamp: u64,
    /// See [`Sighting::aborted`].
    pub aborted: u64,
    /// The node has been silent for too long, and has not yet caught up.
    pub stalled: bool,
    /// Something has happened that needs a new stamp: to the watched keys, or to anything else.
    is_marked_anew: bool,
    changed: bool,
    /// See [`Sighting::steady_since`].
    steady_since: u64,
    /// Nothing is delivered or published until the next `INFO` has been answered.
    pub awaits_info: bool,
    /// That must have the settings for memory, since a reset of the statistics hides an eviction only
    /// on a server that can evict.
    pub awaits_limits: bool,
    held: VecDeque<Held<T::Batch>>,
}

impl<'a, T: Traffic> Landing<'a, T> {
    pub fn new(
        endpoint: &'a Endpoint,
        traffic: &'a T,
        server: Server,
        watched: Watched,
        greeted: Moment,
    ) -> Self {
        Self {
            endpoint,
            traffic,
            server,
            freshness: Freshness::new(greeted),
            watched,
            stamp: 0,
            aborted: 0,
            stalled: false,
            is_marked_anew: false,
            changed: false,
            steady_since: 0,
            awaits_info: false,
            awaits_limits: false,
            held: VecDeque::new(),
        }
    }

    /// Takes in a flight's replies, which arrived `now`. After an error, the batch is still in it.
    pub fn land(
        &mut self,
        flight: &mut Flight<T::Batch>,
        mut replies: Vec<Value>,
        now: Moment,
    ) -> Result<(), Problem> {
        debug_assert_eq!(replies.len(), flight.replies());
        let settings = &self.endpoint.transport.settings;
        let resets = self.server.resets();
        for (index, reply) in replies.drain(replies.len() - flight.info_replies..).enumerate() {
            self.changed |= match flight.info {
                Info::Whole if index == 0 => self.server.read_all(&reply, settings)?,
                _ => self.server.read_section(&reply, settings)?,
            };
        }
        if flight.shape.checked {
            let news = read_watched(&replies.pop().unwrap_or_default(), &self.watched)?;
            let covered = !self.server.is_volatile() && self.freshness.covers(now);
            // Beside stale facts, a new mark would make the node look as if it had forgotten.
            self.awaits_info |= news.is_some() || flight.batch.is_some() && !covered;
            if let Some(watched) = news {
                (self.watched, self.is_marked_anew) = (watched, true);
            }
        }
        if flight.info != Info::None {
            self.freshness.answered(flight.sent);
        }
        self.awaits_info &= flight.info == Info::None && !self.server.sections().is_empty();
        self.awaits_limits |= self.server.resets() != resets;
        self.awaits_limits &= !matches!(flight.info, Info::Limits | Info::Whole);
        self.awaits_info |= self.awaits_limits;
        // A batch that does not read the mark can be the only sign of a migration.
        let refusals = replies.iter().filter(|reply| matches!(reply, Value::ServerError(_)));
        if refusals.map(unexpected).any(|problem| problem == Problem::Migrating) {
            return Err(Problem::Migrating);
        }
        for reply in &replies[..flight.shape.vital] {
            match reply {
                _ if is_script_missing(reply) => self.changed = true,
                Value::ServerError(_) => return Err(unexpected(reply)),
                _ => {}
            }
        }
        if let (true, [time]) = (flight.is_heartbeat, &replies[..]) {
            self.endpoint.observe(flight.sent, time)?;
        }
        self.held.extend(flight.batch.take().map(|batch| Held::Replies(batch, replies)));
        Ok(())
    }

    /// Takes in a message. It is delivered after the replies that came before it, or an earlier
    /// refusal could undo a wake-up.
    pub fn message(&mut self, message: Vec<u8>) {
        self.held.push_back(Held::Message(message));
    }

    /// Whether anything is waiting to be delivered.
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Publishes what has changed and then delivers what is held, unless that must wait for `INFO`.
    pub fn deliver(&mut self) {
        if self.awaits_info {
            return;
        }
        if self.changed {
            self.announce();
        } else if self.is_marked_anew {
            self.stamp = self.endpoint.next_stamp();
            self.publish();
        }
        for held in self.held.drain(..) {
            match held {
                Held::Replies(batch, replies) => self.traffic.answer(batch, replies, self.stamp),
                Held::Message(message) => self.traffic.message(&message),
            }
        }
    }

    /// Publishes the node under a new stamp, which voids the votes of rounds already begun.
    pub fn announce(&mut self) {
        self.stamp = self.endpoint.next_stamp();
        self.steady_since = self.stamp;
        self.publish();
    }

    fn publish(&mut self) {
        (self.changed, self.is_marked_anew) = (false, false);
        if !self.stalled {
            let (facts, [mark, annex]) = (self.server.facts.clone(), self.watched.clone());
            let slot = self.endpoint.target.slot().map(|slot| slot.number);
            let Self { stamp, steady_since, aborted, .. } = *self;
            let sighting = Sighting { facts, mark, annex, stamp, steady_since, slot, aborted };
            self.endpoint.publish(Link::Up(sighting));
        }
    }

    /// Fails the batches whose replies are held.
    pub fn fail(&mut self, problem: &Problem) {
        for held in self.held.drain(..) {
            if let Held::Replies(batch, _) = held {
                self.traffic.fail(batch, problem);
            }
        }
    }
}

/// Whether a script did not run because the node had dropped it.
pub(crate) fn is_script_missing(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT")
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Arc;
    use std::task::Context;
    use std::time::Duration;

    use super::super::{Backlog, Encoder, Script, Setup, Transport, targets};
    use super::*;
    use crate::settings::Settings;

    /// Keeps each answered batch with its stamp.
    #[derive(Default)]
    struct Answers(RefCell<Vec<(char, u64)>>);

    impl Traffic for Answers {
        type Batch = char;

        fn backlog(&self, _: &Context<'_>) -> Backlog {
            Backlog::default()
        }
        fn write(&self, _: &mut Encoder, _: u64) -> (char, Shape) {
            unreachable!("nothing is queued")
        }
        fn answer(&self, batch: char, _: Vec<Value>, stamp: u64) {
            self.0.borrow_mut().push((batch, stamp));
        }
        fn fail(&self, _: char, _: &Problem) {}
        fn refuse(&self, _: &Problem, _: Option<&mut Encoder>) -> usize {
            0
        }
        fn resend(&self) {}
        fn message(&self, _: &[u8]) {}
    }

    /// A batch of one command: its name, when it lands, its reply, the mark, and the text of `INFO`.
    type Landed<'a> = (char, u64, &'a str, &'a str, Option<&'a str>);

    const PLAIN: &str = "role:master\r\nmaster_replid:a\r\n";
    const REPLICATING: &str = "role:master\r\nmaster_replid:a\r\nconnected_slaves:1\r\n";
    const PROMOTED: &str = "role:master\r\nmaster_replid:b\r\nmaster_replid2:a\r\n";

    /// What is delivered of `flights`, on a connection that began with the mark "m" and stamp 1.
    fn delivered(greeting: &str, flights: &[Landed<'_>]) -> Result<Vec<(char, u64)>, Problem> {
        static PROBE: Script = Script::new("");
        let text = |text: &str| Value::BulkString(text.into());
        let (script_args, watched, own_channel, change_channel) = Default::default();
        let (hash_tag, absent) = ("", String::new());
        let setup = Setup {
            hash_tag,
            absent,
            script_args,
            watched,
            own_channel,
            change_channel,
            probe: &PROBE,
        };
        let settings = Arc::new(Settings::default());
        let target = targets(["redis://a"], &settings).unwrap().remove(0);
        let endpoint =
            Endpoint::new(0, target, None, Transport::new(settings.clone(), setup, 1).into());
        let (mut server, answers) = (Server::default(), Answers::default());
        server.read_section(&text(greeting), &settings)?;
        let watched = [Arc::from(*b"m"), Arc::default()];
        let mut landing = Landing::new(&endpoint, &answers, server, watched, Moment::ORIGIN);
        landing.announce();
        for &(name, at, reply, mark, info) in flights {
            let now = Moment::ORIGIN + Duration::from_millis(at);
            let mut flight = Flight {
                batch: Some(name),
                shape: Shape { replies: 1, vital: 1, checked: true, ..Shape::default() },
                is_heartbeat: false,
                info: info.map_or(Info::None, |_| Info::Sections),
                info_replies: info.iter().count(),
                sent: now,
                ticks: 0,
            };
            let reply = redis::parse_redis_value(format!("{reply}\r\n").as_bytes()).unwrap();
            let replies = [reply, Value::Array(vec![text(mark), Value::Nil])];
            landing.land(&mut flight, replies.into_iter().chain(info.map(text)).collect(), now)?;
            landing.deliver();
        }
        Ok(answers.0.take())
    }

    #[test]
    fn a_vote_counts_under_its_stamp_only_once_info_shows_that_nothing_changed() {
        let vote = |at, info| ('a', at, "+OK", "m", info);
        let later = |info| ('b', 9, "+OK", "m", Some(info));
        for (greeting, flights, expected) in [
            (PLAIN, vec![vote(5, None)], vec![('a', 1)]),
            (PLAIN, vec![vote(6, None)], vec![]),
            (PLAIN, vec![vote(6, None), later(PLAIN)], vec![('a', 1), ('b', 1)]),
            (PLAIN, vec![vote(6, None), later(PROMOTED)], vec![('a', 2), ('b', 2)]),
            (PLAIN, vec![vote(1, Some(PROMOTED))], vec![('a', 2)]),
            (REPLICATING, vec![vote(1, None)], vec![]),
            (REPLICATING, vec![vote(1, Some(REPLICATING))], vec![('a', 1)]),
            // A new mark is not published beside facts that are older.
            (PLAIN, vec![('a', 1, "+OK", "n", None)], vec![]),
            (PLAIN, vec![('a', 1, "+OK", "n", Some(PLAIN))], vec![('a', 2)]),
        ] {
            assert_eq!(delivered(greeting, &flights), Ok(expected), "{flights:?}");
        }
        assert_eq!(delivered(PLAIN, &[vote(6, None), later("role:slave")]), Err(Problem::Replica));
    }

    #[test]
    fn no_vote_counts_after_a_vital_command_that_did_not_run() {
        let vital = |reply| delivered(PLAIN, &[('a', 1, reply, "m", None)]);
        assert_eq!(vital("-NOSCRIPT gone"), Ok(vec![('a', 2)]));
        assert_eq!(vital("-OOM full"), Err(Problem::Reply("OOM full".into())));
    }
}
