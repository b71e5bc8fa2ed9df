//! The id in a token, which also says since when its lease is held and how the token came to be.
//!
//! It is 32 hexadecimal digits: a capital for the [`Origin`], 11 for the time and 20 at random. So
//! these facts add nothing to its length. Release 0.1 draws all 32 at random, in lower case.

use std::time::Duration;

use parking_lot::Mutex;

use super::held::Leases;
use super::request::Request;
use crate::keys::{Form, Mode};
use crate::membership::View;
use crate::time::Moment;

const RANDOM_BITS: u32 = 80;
const TIME_BITS: u32 = 44;
/// How often the nodes' clocks are set against the client's.
const CLOCK_CHECK: Duration = Duration::from_secs(1);

/// How a token came to be. Each value is the first digit of its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Origin {
    Acquired = b'A',
    Resumed = b'C',
    Detached = b'D',
}

/// The id of a token of this release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenId {
    pub origin: Origin,
    /// When the lease was first asked for, in Unix milliseconds on the nodes' clocks. Detaching and
    /// resuming keep it.
    pub since: u64,
    random: u128,
}

impl TokenId {
    pub fn new(origin: Origin, since: u64, random: u128) -> Self {
        Self { origin, since: since % (1 << TIME_BITS), random: random % (1 << RANDOM_BITS) }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let origin = match text.as_bytes().first()? {
            b'A' => Origin::Acquired,
            b'C' => Origin::Resumed,
            b'D' => Origin::Detached,
            _ => return None,
        };
        let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32)?;
        Some(Self::new(origin, (number >> RANDOM_BITS) as u64, number))
    }

    /// Writes its digits into `buffer`.
    pub fn encode(self, buffer: &mut [u8; 32]) -> &str {
        let number = u128::from(self.since) << RANDOM_BITS | self.random;
        uuid::Uuid::from_u128(number).simple().encode_lower(buffer);
        buffer[0] = self.origin as u8;
        str::from_utf8(buffer).unwrap_or_default()
    }
}

/// A recent moment, and the nodes' time at it in microseconds. It spares each attempt a look at
/// every node's clock.
#[derive(Default)]
pub(super) struct NodeClock(Mutex<Option<(Moment, u64)>>);

impl Leases {
    /// The text of a new token for `request`, which is first `sent` then.
    pub(super) fn draw_token(&self, view: &View, request: &Request, sent: Moment) -> Box<str> {
        let (moment, micros) = {
            let mut known = self.clock.0.lock();
            let recent = known.filter(|&(moment, _)| sent < moment + CLOCK_CHECK);
            *known.insert(recent.unwrap_or_else(|| (sent, self.nodes.node_time(view, sent))))
        };
        let since = micros.saturating_add_signed(sent.micros() - moment.micros()) / 1000;
        self.token_text(request.mode, Origin::Acquired, since, request.label.as_deref())
    }

    /// The text of a new token of this process, with `label` in place of the client's.
    pub(super) fn token_text(
        &self,
        mode: Mode,
        origin: Origin,
        since: u64,
        label: Option<&str>,
    ) -> Box<str> {
        let names = &self.nodes.names;
        let id = TokenId::new(origin, since, self.nodes.settings.env.random());
        names.text(mode, Form::Token, id.encode(&mut [0; 32]), &names.holder_with(label))
    }
}

#[test]
fn an_id_reads_back_and_one_of_release_one_is_told_apart() {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    let rng = &mut StdRng::seed_from_u64(17);
    let edges = [(0, 0), (u64::MAX, u128::MAX)];
    for (since, random) in edges.into_iter().chain((0..1_000).map(|_| rng.random())) {
        for origin in [Origin::Acquired, Origin::Resumed, Origin::Detached] {
            let (id, mut buffer) = (TokenId::new(origin, since, random), [0; 32]);
            let text = id.encode(&mut buffer);
            assert_eq!(TokenId::parse(text), Some(id));
            assert_eq!(TokenId::parse(&text.to_lowercase()), None);
            assert_eq!(TokenId::parse(&text[..since as usize % 32]), None);
        }
    }
}
