//! The names of keys, and the text of tokens and tickets. `docs/keys.md` describes the format.

use std::borrow::Cow;
use std::sync::Arc;

use crate::error::{Result, require};
use crate::holder::Holder;
use crate::limits::MAX_NAME_BYTES;

/// What the library's own keys start with, after the prefix.
pub(crate) const RESERVED: &str = "__redlock:";

/// A key on the nodes.
pub(crate) type Key = Arc<str>;

/// How a lease shares its resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// With nobody.
    Exclusive,
    /// With any number of readers.
    Read,
    /// With the other permits of a semaphore of this size.
    Permit(usize),
}

impl Mode {
    /// How many leases of this mode fit on a resource.
    pub(crate) fn capacity(self) -> usize {
        match self {
            Self::Exclusive => 1,
            Self::Read => usize::MAX,
            Self::Permit(permits) => permits,
        }
    }
}

/// Whether an entry of a key is a lease's token, or a waiter's ticket that reserves the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Token,
    Ticket,
}

/// A token or a ticket, taken apart.
pub(crate) struct Entry<'a> {
    pub mode: Mode,
    pub form: Form,
    pub id: &'a str,
    pub holder: &'a str,
}

impl Entry<'_> {
    pub fn holder(&self) -> Option<Holder> {
        Holder::parse(self.holder)
    }
}

/// The key for a resource.
pub(crate) fn key(prefix: &str, resource: &str) -> Result<Key> {
    require!(
        (1..=MAX_NAME_BYTES).contains(&resource.len()),
        "a resource name must not be empty or longer than {MAX_NAME_BYTES} bytes; this one has {}",
        resource.len()
    );
    require!(!resource.starts_with(RESERVED), "names that start with {RESERVED:?} are reserved");
    Ok(if prefix.is_empty() { resource.into() } else { [prefix, resource].concat().into() })
}

/// Makes and reads the keys and tokens of one prefix.
pub(crate) struct Names {
    pub prefix: String,
    /// What the library's own keys start with.
    pub own: String,
    /// What tokens start with. It has the prefix's length, so that where prefixes nest, each
    /// deployment takes the other's keys for foreign ones and leaves them alone.
    pub tag: String,
    holder: String,
}

impl Names {
    pub fn new(prefix: String, label: &str) -> Self {
        let host = gethostname::gethostname().to_string_lossy().replace('/', "-");
        Self {
            own: format!("{prefix}{RESERVED}"),
            tag: format!("rlk1:{}:", prefix.len()),
            holder: format!("{}@{host}/{label}", std::process::id()),
            prefix,
        }
    }

    /// This process, as tokens name it.
    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// The same, with `label` in place of the client's.
    pub fn holder_with(&self, label: Option<&str>) -> Cow<'_, str> {
        let Some(label) = label else { return Cow::Borrowed(&self.holder) };
        let (process, _) = self.holder.split_once('/').unwrap_or_default();
        Cow::Owned(format!("{process}/{label}"))
    }

    /// The name of the resource behind a key.
    pub fn resource(&self, key: &str) -> String {
        key.strip_prefix(&self.prefix).unwrap_or(key).to_owned()
    }

    /// One of the library's own keys.
    pub fn own_key(&self, name: &str) -> Key {
        [&self.own, name].concat().into()
    }

    /// The key of a semaphore's slot.
    pub fn slot_key(&self, semaphore: &str, slot: usize) -> Key {
        self.own_key(&format!("slot:{slot}:{semaphore}"))
    }

    /// The number of the slot, if `key` is one.
    pub fn slot_of(&self, key: &str) -> Option<usize> {
        key.strip_prefix(&self.own)?.strip_prefix("slot:")?.split_once(':')?.0.parse().ok()
    }

    /// The text of any token or ticket.
    pub fn text(&self, mode: Mode, form: Form, id: &str, holder: &str) -> Box<str> {
        let permits;
        let mode = match mode {
            Mode::Exclusive => "x",
            Mode::Read => "r",
            Mode::Permit(count) => {
                permits = format!("s{count}");
                &permits
            }
        };
        let form = if form == Form::Token { ":" } else { "?" };
        [&self.tag, mode, form, id, ":", holder].concat().into()
    }

    /// The entry that forbids renewing the token `id`. It has a reader's form, so that any number
    /// share one key and repair copies them like leases. A handle's receipt has the same form.
    pub fn tombstone(&self, id: &str) -> Box<str> {
        format!("{}r:{id}:", self.tag).into()
    }

    /// Takes an entry apart, if it is one of this prefix.
    pub fn parse<'a>(&self, entry: &'a str) -> Option<Entry<'a>> {
        let entry = entry.strip_prefix(&self.tag)?;
        let (mode, rest) = entry.split_at(entry.find([':', '?'])?);
        let mode = match mode {
            "x" => Mode::Exclusive,
            "r" => Mode::Read,
            _ => Mode::Permit(mode.strip_prefix('s')?.parse().ok()?),
        };
        let form = if rest.starts_with(':') { Form::Token } else { Form::Ticket };
        let (id, holder) = rest[1..].split_once(':')?;
        Some(Entry { mode, form, id, holder })
    }
}

/// The `SCAN` pattern for the keys that start with `start`.
pub(crate) fn starting_with(start: &str) -> String {
    let mut pattern = String::new();
    for character in start.chars() {
        pattern.extend("\\*?[]".contains(character).then_some('\\'));
        pattern.push(character);
    }
    pattern + "*"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_entry_reads_back_and_any_text_that_parses_means_what_it_says() {
        use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
        let rng = &mut StdRng::seed_from_u64(17);
        let pieces = ["rlk1:", "0:", "x", "r", "s", "7", ":", "?", "*", "@", "/", "é", "\n", "A1"];
        let text = |rng: &mut StdRng| -> String {
            (0..rng.random_range(0..8)).map(|_| *pieces.choose(rng).unwrap()).collect()
        };
        for _ in 0..5_000 {
            let (label, id) = (text(rng), format!("{:032x}", rng.random::<u128>()));
            let names = Names::new(text(rng), &label);
            let modes = [Mode::Exclusive, Mode::Read, Mode::Permit(rng.random_range(1..10_000))];
            let (mode, form) = (modes[rng.random_range(0..3)], Form::Token);
            let form = if rng.random() { form } else { Form::Ticket };
            let written = names.text(mode, form, &id, names.holder());
            let entry = names.parse(&written).unwrap();
            assert_eq!((entry.mode, entry.form, entry.id), (mode, form, &*id));
            assert_eq!(entry.holder().unwrap().label.unwrap_or_default(), label);

            let other = names.tag.clone() + &text(rng);
            if let Some(Entry { mode, form, id, holder }) = names.parse(&other) {
                let (again, parts) = (names.text(mode, form, id, holder), (mode, form, id, holder));
                let read = names.parse(&again).map(|e| (e.mode, e.form, e.id, e.holder));
                assert_eq!(read, Some(parts), "{other:?}");
            }
        }
    }

    #[test]
    fn an_entry_reads_back_whatever_the_label_holds() {
        let label = "a/b@c:d?\n\u{1b}é";
        let names = Names::new("app:".into(), label);
        for mode in [Mode::Exclusive, Mode::Read, Mode::Permit(12)] {
            for form in [Form::Token, Form::Ticket] {
                let text = names.text(mode, form, &format!("{:032x}", 255), names.holder());
                let entry = names.parse(&text).unwrap();
                assert_eq!((entry.mode, entry.form), (mode, form));
                assert_eq!(entry.id, format!("{:032x}", 255));
                let holder = entry.holder().unwrap();
                assert_eq!(holder.label.as_deref(), Some(label));
                assert!(!holder.to_string().contains(char::is_control));
                assert!(Names::new(String::new(), "").parse(&text).is_none());
            }
        }
    }
}
