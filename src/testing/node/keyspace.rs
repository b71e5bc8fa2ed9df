//! A node's data and its expiry.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

/// Members with their scores, ordered by score and then by member.
pub(super) type SortedSet = Vec<(f64, Vec<u8>)>;

#[derive(Debug, Clone)]
pub(super) enum Value {
    String(Vec<u8>),
    SortedSet(SortedSet),
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub value: Value,
    /// The last millisecond, by the node's clock, in which the key exists.
    pub expires: Option<i64>,
}

/// Every key on a node. A clone of it is a snapshot.
#[derive(Debug, Clone, Default)]
pub struct Keyspace {
    entries: FxHashMap<Vec<u8>, Entry>,
    /// Whether one of the library's own keys has been given a value that it never writes.
    pub(super) has_rubbish: bool,
}

impl Keyspace {
    /// Drops what has expired. Doing so whenever the clock moves, and not on access, means that
    /// a clock which steps back revives nothing, as with Redis's active expiry.
    pub(super) fn expire(&mut self, now: i64) {
        self.entries.retain(|_, entry| entry.expires.is_none_or(|last| now <= last));
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub(super) fn get_mut(&mut self, key: &[u8]) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    pub(super) fn insert(&mut self, key: &[u8], value: Value, expires: Option<i64>) {
        self.entries.insert(key.to_vec(), Entry { value, expires });
    }

    pub(super) fn remove(&mut self, key: &[u8]) -> bool {
        self.entries.remove(key).is_some()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &Entry)> {
        self.entries.iter().map(|(key, entry)| (&key[..], entry))
    }

    /// Up to `count` keys from `cursor` on, and the next cursor. The cursor is a position in hash
    /// order, which gives Redis's promise and no more: a key present throughout is returned.
    pub(super) fn scan(&self, cursor: u64, count: usize) -> (u64, Vec<&[u8]>) {
        let mut keys: Vec<_> = self
            .iter()
            .map(|(key, _)| ((FxBuildHasher.hash_one(key) >> 24) + 1, key))
            .filter(|(position, _)| *position >= cursor)
            .collect();
        keys.sort_unstable();
        let next = keys.get(count).map_or(0, |(position, _)| *position);
        let mut page: Vec<_> = keys.into_iter().take(count).map(|(_, key)| key).collect();
        page.sort_unstable();
        (next, page)
    }
}
