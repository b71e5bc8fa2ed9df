//! Where this client last had to queue behind others. Its next try there would most likely be refused,
//! so it goes straight to the queue. A wrong guess costs a round.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxBuildHasher;

use crate::keys::Key;

/// The most keys that a guess is made for. Tickets for more cost far more than a vain try.
const MOST_KEYS: usize = 64;

#[derive(Default)]
pub(super) struct Crowded([AtomicU64; 32]);

impl Crowded {
    /// Sets of keys seldom repeat, so all those of one size count as one.
    fn place(&self, keys: &[Key]) -> (&AtomicU64, u64) {
        let id = match keys {
            [key] => FxBuildHasher.hash_one(key),
            _ => keys.len() as u64,
        };
        (&self.0[id as usize % self.0.len()], id)
    }

    pub fn has(&self, keys: &[Key]) -> bool {
        let (place, id) = self.place(keys);
        place.load(Ordering::Relaxed) == id
    }

    pub fn set(&self, keys: &[Key], is_crowded: bool) {
        let (place, id) = self.place(keys);
        place.store(if is_crowded && keys.len() <= MOST_KEYS { id } else { 0 }, Ordering::Relaxed);
    }
}
