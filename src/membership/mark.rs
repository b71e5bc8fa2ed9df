//! The mark: the key on each node that says whether it may vote, and whom it vouches for.

use serde::{Deserialize, Serialize};

use crate::error::Problem;

/// The format of the mark, and of every other key that the library writes.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    format: u32,
    /// How many nodes the deployment has.
    pub nodes: usize,
    /// Names this incarnation of the node. Marking a node out always draws a new one.
    pub nonce: u64,
    /// The server's `run_id` at that time.
    pub run: Option<String>,
    /// How many keys the server had evicted by then.
    pub evicted: u64,
    /// The node's clock at that time, in milliseconds.
    pub since: u64,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    In(Roster),
    Out { cause: Cause, bid: Option<Bid> },
}

/// Why a node is out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    /// It had no mark: it is new, or lost everything.
    Empty,
    /// It restarted, resynced or evicted, so it may have some of its keys.
    Restarted,
    /// It has lost nothing but its seat.
    Displaced,
    /// An operator ran `reset`.
    Reset,
}

/// The seat for which a node is being repaired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bid {
    pub deployment: u64,
    pub seat: usize,
    pub generation: u64,
}

/// Who has each of a deployment's seats. A vote needs a majority of seats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Roster {
    pub deployment: u64,
    pub seats: Vec<Member>,
}

/// A seat's occupant. Of two for one seat, the greater is the later.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u64, u64, String)", into = "(u64, u64, String)")]
pub(super) struct Member {
    /// Zero for a founding member.
    pub generation: u64,
    /// Zero if the seat has never been taken.
    pub nonce: u64,
    /// The address by which some client knew the node, or the one that a vacant seat is meant for.
    /// No vote depends on it.
    pub address: String,
}

impl From<(u64, u64, String)> for Member {
    fn from((generation, nonce, address): (u64, u64, String)) -> Self {
        Self { generation, nonce, address }
    }
}

impl From<Member> for (u64, u64, String) {
    fn from(member: Member) -> Self {
        (member.generation, member.nonce, member.address)
    }
}

impl Roster {
    /// Whether both are versions of one deployment's roster.
    pub fn is_of(&self, other: &Self) -> bool {
        self.deployment == other.deployment && self.seats.len() == other.seats.len()
    }

    pub fn seat_of(&self, nonce: u64) -> Option<usize> {
        self.seats.iter().position(|member| member.nonce == nonce)
    }

    /// Gives `seat` to `member`, unless a later one has it. Rosters only ever move this way, so
    /// they can be merged in any order.
    pub fn seat(&mut self, seat: usize, member: &Member) {
        let rank = |member: &Member| (member.generation, member.nonce);
        if let Some(current) =
            self.seats.get_mut(seat).filter(|current| rank(current) < rank(member))
        {
            current.clone_from(member);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.seats.iter().enumerate().for_each(|(seat, member)| self.seat(seat, member));
    }
}

impl Mark {
    pub fn out(
        nodes: usize,
        nonce: u64,
        facts: &crate::transport::Facts,
        since: u64,
        cause: Cause,
        bid: Option<Bid>,
    ) -> Self {
        let run = facts.run.clone();
        let evicted = facts.evictions.as_ref().map_or(0, |evictions| evictions.count);
        Self { format: FORMAT, nodes, nonce, run, evicted, since, state: State::Out { cause, bid } }
    }

    /// The same incarnation, in under `roster`.
    pub fn admitted(&self, roster: Roster) -> Self {
        Self { state: State::In(roster), ..self.clone() }
    }

    pub fn roster(&self) -> Option<&Roster> {
        match &self.state {
            State::In(roster) => Some(roster),
            State::Out { .. } => None,
        }
    }

    /// Reads a mark. No bytes means no mark.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Problem> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        let Header { format } = serde_json::from_slice(bytes).map_err(|_| Problem::BadMark)?;
        if format > FORMAT {
            return Err(Problem::NewerFormat(format));
        }
        let mark: Self = serde_json::from_slice(bytes).map_err(|_| Problem::BadMark)?;
        let sound = match &mark.state {
            State::In(roster) => roster.seats.len() == mark.nodes,
            State::Out { bid, .. } => bid.is_none_or(|bid| bid.seat < mark.nodes),
        };
        if sound && mark.nonce != 0 { Ok(Some(mark)) } else { Err(Problem::BadMark) }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_of_format_one_read_and_write_unchanged() {
        for stored in [
            r#"{"format":1,"nodes":2,"nonce":18446744073709551615,"run":"ab","evicted":0,"since":5,"in":{"deployment":9,"seats":[[1,18446744073709551615,"a:1"],[0,0,""]]}}"#,
            r#"{"format":1,"nodes":3,"nonce":7,"run":null,"evicted":2,"since":5,"out":{"cause":"restarted","bid":{"deployment":9,"seat":2,"generation":4}}}"#,
            r#"{"format":1,"nodes":3,"nonce":7,"run":"ab","evicted":0,"since":5,"out":{"cause":"empty","bid":null}}"#,
        ] {
            let mark = Mark::parse(stored.as_bytes()).unwrap().unwrap();
            assert_eq!(String::from_utf8(mark.to_bytes()).unwrap(), stored);
        }
    }

    #[test]
    fn rosters_merge_to_the_same_result_in_any_order() {
        use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
        let mut rng = StdRng::seed_from_u64(2);
        for _ in 0..500 {
            let mut member = |_| Member {
                generation: rng.random_range(0..3),
                nonce: rng.random_range(0..4),
                address: String::new(),
            };
            let mut rosters: Vec<Roster> = (0..4)
                .map(|_| Roster { deployment: 1, seats: (0..3).map(&mut member).collect() })
                .collect();
            let latest: Vec<Member> = (0..3)
                .map(|seat| rosters.iter().map(|roster| &roster.seats[seat]).max().unwrap().clone())
                .collect();
            rosters.shuffle(&mut rng);
            let mut merged = rosters.pop().unwrap();
            rosters.iter().for_each(|roster| merged.merge(roster));
            assert_eq!(merged.seats, latest);
        }
    }

    #[test]
    fn any_mark_reads_back_and_a_damaged_one_is_refused_or_sound() {
        use rand::{RngExt, SeedableRng, rngs::StdRng};
        let rng = &mut StdRng::seed_from_u64(17);
        for _ in 0..3_000 {
            let (nodes, deployment) = (rng.random_range(1..10), rng.random());
            let bid =
                Bid { deployment, seat: rng.random_range(0..nodes), generation: rng.random() };
            let (nonce, bid) = (rng.random::<u64>().max(1), rng.random_bool(0.5).then_some(bid));
            let mut mark = Mark::out(nodes, nonce, &Default::default(), 5, Cause::Restarted, bid);
            if rng.random() {
                let member = |_| Member::from((rng.random(), rng.random(), "\"é\\:1".to_owned()));
                mark =
                    mark.admitted(Roster { deployment, seats: (0..nodes).map(member).collect() });
            }
            let mut bytes = mark.to_bytes();
            assert_eq!(Mark::parse(&bytes), Ok(Some(mark)));
            let at = rng.random_range(1..bytes.len());
            assert_eq!(Mark::parse(&bytes[..at]), Err(Problem::BadMark));
            bytes[at.min(rng.random_range(1..80))] = b"0129,]}\""[rng.random_range(0..8)];
            if let Ok(Some(Mark { nodes, state, .. })) = Mark::parse(&bytes) {
                match state {
                    State::In(roster) => assert_eq!(roster.seats.len(), nodes),
                    State::Out { bid, .. } => assert!(bid.is_none_or(|bid| bid.seat < nodes)),
                }
            }
        }
    }

    #[test]
    fn a_newer_format_is_told_from_rubbish() {
        assert_eq!(Mark::parse(br#"{"format":2,"x":[]}"#), Err(Problem::NewerFormat(2)));
        assert_eq!(Mark::parse(b"hello"), Err(Problem::BadMark));
    }
}
