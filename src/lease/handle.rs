//! The handle of a detached lock, and its text.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::id::{Origin, TokenId};
use crate::error::{Error, Result, require};
use crate::keys::{Key, Mode, Names, key};
use crate::limits::{MAX_NAMES, MAX_PERMITS};

/// What the text starts with: a name, and the number of its format.
const START: &str = "rlh1.";

/// Stands for a lock that [`Guard::detach`](crate::Guard::detach) has left on the nodes, until
/// [`Redlock::resume`](crate::Redlock::resume) takes it up.
///
/// It is plain data, and dropping it changes nothing. `Display`, `FromStr` and serde all use one
/// word of letters, digits, `.`, `-` and `_`, which needs no quoting in a shell or a URL. Whoever has
/// that word and can reach the nodes can resume the lock. It has no address or password in it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Handle(pub(super) Box<Contents>);

/// In the text this is a JSON object, with two bytes of CRC-16 after it, in Base64.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Contents {
    #[serde(rename = "p")]
    pub prefix: String,
    /// Sorted, and without repeats.
    #[serde(rename = "r")]
    pub resources: Vec<String>,
    #[serde(rename = "k")]
    pub kind: Kind,
    /// The id and the holder in each of its tokens.
    #[serde(rename = "i")]
    pub id: String,
    #[serde(rename = "h")]
    pub holder: String,
    /// For each key, the id of the token that was detached. No guard holds those any more.
    #[serde(rename = "o")]
    pub predecessors: Vec<String>,
    /// When it expires, in Unix milliseconds on the nodes' clocks.
    #[serde(rename = "e")]
    pub ends: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Kind {
    #[serde(rename = "x")]
    Exclusive,
    #[serde(rename = "r")]
    Read,
    /// The size of the semaphore, and the slot.
    #[serde(rename = "s")]
    Permit(usize, usize),
}

impl Handle {
    /// The resources that it locks, in order. For a permit, that is the semaphore's name.
    pub fn resources(&self) -> &[String] {
        &self.0.resources
    }

    /// How it shares them.
    pub fn mode(&self) -> Mode {
        match self.0.kind {
            Kind::Exclusive => Mode::Exclusive,
            Kind::Read => Mode::Read,
            Kind::Permit(permits, _) => Mode::Permit(permits),
        }
    }

    /// The [prefix](crate::Builder::prefix) that a client must have to resume it.
    pub fn prefix(&self) -> &str {
        &self.0.prefix
    }

    pub(crate) fn slot(&self) -> Option<usize> {
        match self.0.kind {
            Kind::Permit(_, slot) => Some(slot),
            _ => None,
        }
    }

    /// Its keys, in the order of a lease's, each with the mode of its token.
    pub(super) fn keys(&self, names: &Names) -> Result<Vec<(Key, Mode)>> {
        let slot = self.slot().map(|slot| names.slot_key(&self.0.resources[0], slot));
        let mut keys = Vec::from_iter(slot.map(|key| (key, Mode::Exclusive)));
        for resource in self.resources() {
            keys.push((key(&names.prefix, resource)?, self.mode()));
        }
        Ok(keys)
    }

    /// One of the library's own keys that belongs to this handle alone.
    pub(crate) fn own_key(&self, names: &Names, kind: &str) -> Key {
        names.own_key(&format!("{kind}:{}", self.0.id))
    }
}

impl Contents {
    /// Whether `detach` could have made it.
    fn is_sound(&self) -> bool {
        let names = &self.resources;
        let slot_exists = match self.kind {
            Kind::Permit(size, slot) => names.len() == 1 && slot < size && size <= MAX_PERMITS,
            _ => true,
        };
        let keys = names.len() + usize::from(matches!(self.kind, Kind::Permit(..)));
        slot_exists
            && self.predecessors.len() == keys
            && self.predecessors.iter().all(|id| TokenId::parse(id).is_some())
            && (1..=MAX_NAMES).contains(&names.len())
            && names.is_sorted_by(|a, b| a < b)
            && TokenId::parse(&self.id).is_some_and(|id| id.origin == Origin::Detached)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    crc16::State::<crc16::XMODEM>::calculate(bytes).to_be_bytes()
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = serde_json::to_vec(&self.0).map_err(|_| fmt::Error)?;
        bytes.extend(checksum(&bytes));
        write!(f, "{START}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

/// White space and quotes around the word are ignored. Anything but a whole handle gives
/// [`Error::Invalid`].
impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}".contains(c));
        require!(!text.is_empty(), "the handle is empty");
        let Some(word) = text.strip_prefix(START) else {
            return Err(Error::Invalid(format!("this is not a handle, which starts with {START}")));
        };
        let read = || {
            let bytes = URL_SAFE_NO_PAD.decode(word).ok()?;
            let (json, _) =
                bytes.split_last_chunk().filter(|(json, sum)| checksum(json) == **sum)?;
            serde_json::from_slice::<Box<Contents>>(json).ok().filter(|all| all.is_sound())
        };
        let damaged = || Error::Invalid("the handle has been cut short or changed".into());
        read().map(Self).ok_or_else(damaged)
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Leaves out what it takes to resume the lock.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("resources", &self.resources())
            .field("mode", &self.mode())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn any_text(rng: &mut StdRng) -> String {
        let awkward = ['"', '\\', '.', ' ', '\n', '\0', '%', 'é', 'a'];
        let character = |rng: &mut StdRng| match rng.random_bool(0.2) {
            true => rng.random(),
            false => awkward[rng.random_range(0..awkward.len())],
        };
        (0..rng.random_range(1..12)).map(|_| character(rng)).collect()
    }

    fn any_handle(rng: &mut StdRng) -> Handle {
        let size = rng.random_range(1..=MAX_PERMITS);
        let (kind, count) = match rng.random_range(0..3) {
            0 => (Kind::Exclusive, rng.random_range(1..5)),
            1 => (Kind::Read, rng.random_range(1..5)),
            _ => (Kind::Permit(size, rng.random_range(0..size)), 1),
        };
        let names: BTreeSet<String> = (0..count).map(|_| any_text(rng)).collect();
        let id = TokenId::new(Origin::Detached, rng.random(), rng.random());
        let keys = names.len() + usize::from(matches!(kind, Kind::Permit(..)));
        let predecessor = |_| TokenId::new(Origin::Acquired, rng.random(), rng.random());
        let predecessors = (0..keys).map(predecessor).map(|id| id.encode(&mut [0; 32]).into());
        Handle(Box::new(Contents {
            predecessors: predecessors.collect(),
            prefix: any_text(rng),
            resources: names.into_iter().collect(),
            kind,
            id: id.encode(&mut [0; 32]).into(),
            holder: any_text(rng),
            ends: rng.random(),
        }))
    }

    #[test]
    fn any_handle_reads_back_and_none_that_is_cut_or_changed_does() {
        let mut rng = StdRng::seed_from_u64(16);
        for _ in 0..2_000 {
            let handle = any_handle(&mut rng);
            let text = handle.to_string();
            assert!(text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c)), "{text}");
            assert_eq!(format!(" \"{text}\"\r\n").parse::<Handle>().unwrap(), handle);
            let json = serde_json::to_string(&handle).unwrap();
            assert_eq!(json, format!("\"{text}\""));
            assert_eq!(serde_json::from_str::<Handle>(&json).unwrap(), handle);

            let at = rng.random_range(0..text.len());
            assert!(text[..at].parse::<Handle>().is_err(), "{text} cut at {at}");
            let other = char::from(rng.random_range(b'!'..=b'~')).to_string();
            let changed = [&text[..at], &other, &text[at + 1..]].concat();
            assert!(changed == text || changed.parse::<Handle>().is_err(), "{changed}");
            assert!(format!("{START}{}", any_text(&mut rng)).parse::<Handle>().is_err());
        }
    }

    #[test]
    fn a_handle_that_detach_could_not_have_made_is_refused() {
        let changes: [fn(&mut Contents); 6] = [
            |contents| contents.predecessors.clear(),
            |contents| contents.predecessors[0].clear(),
            |contents| contents.resources.clear(),
            |contents| contents.resources = vec!["a".into(), "a".into()],
            |contents| contents.kind = Kind::Permit(2, 2),
            // That of a token which a guard holds.
            |contents| contents.id.replace_range(..1, "A"),
        ];
        for change in changes {
            let mut handle = any_handle(&mut StdRng::seed_from_u64(1));
            change(&mut handle.0);
            assert!(handle.to_string().parse::<Handle>().is_err());
        }
    }
}
