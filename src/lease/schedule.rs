//! A timer queue that one task serves.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::time::Moment;

/// An item's place: when it is due, and a number to tell ties apart.
pub(super) type Slot = (Moment, u64);

struct Items<T> {
    by_slot: BTreeMap<Slot, T>,
    count: u64,
    /// When the task will next look, if it plans to.
    wakes_at: Option<Moment>,
}

/// Items by when they next need attention. An item stays until it is removed.
pub(super) struct Schedule<T> {
    items: Mutex<Items<T>>,
    /// Notified when an item is due before the task meant to look.
    pub sooner: Notify,
}

impl<T: Clone> Schedule<T> {
    pub fn new() -> Self {
        let items = Items { by_slot: BTreeMap::new(), count: 0, wakes_at: None };
        Self { items: Mutex::new(items), sooner: Notify::new() }
    }

    /// Adds `item`, or moves it from `slot`, in one step.
    pub fn put(&self, slot: &mut Option<Slot>, due: Moment, item: &T) {
        let mut items = self.items.lock();
        let item = slot.and_then(|old| items.by_slot.remove(&old)).unwrap_or_else(|| item.clone());
        items.count += 1;
        let new = *slot.insert((due, items.count));
        items.by_slot.insert(new, item);
        if items.wakes_at.is_none_or(|planned| due < planned) {
            items.wakes_at = Some(due);
            self.sooner.notify_one();
        }
    }

    pub fn remove(&self, slot: &mut Option<Slot>) {
        if let Some(slot) = slot.take() {
            self.items.lock().by_slot.remove(&slot);
        }
    }

    pub fn all(&self) -> Vec<T> {
        self.items.lock().by_slot.values().cloned().collect()
    }

    /// The items that are due, which the caller must move or remove, and when to look again. While
    /// there are any items, that is by `latest`.
    pub fn due(&self, now: Moment, latest: Moment) -> (Vec<T>, Option<Moment>) {
        let Items { by_slot, wakes_at, .. } = &mut *self.items.lock();
        let due = by_slot.range(..=(now, u64::MAX)).map(|(_, item)| item.clone()).collect();
        let next = by_slot.range((Excluded((now, u64::MAX)), Unbounded)).next();
        let next = next.map_or(Moment::NEVER, |((due, _), _)| *due).min(latest);
        // Keeping a plan whose item has gone saves waking up for each of a run of short holds.
        let planned = wakes_at.filter(|&planned| planned > now);
        *wakes_at = planned.into_iter().chain((!by_slot.is_empty()).then_some(next)).min();
        (due, *wakes_at)
    }
}
