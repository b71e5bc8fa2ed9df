//! Where a client's requests for several keys wait for each other, if their keys overlap.
//!
//! On the nodes such a request needs a ticket for every key, which costs ten times what its lock does.
//! So it first waits here, until the last earlier request for each of its keys has let go. One of
//! those may be stuck on a key that this one does not want, so it waits only while earlier requests
//! keep finishing.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::keys::Key;
use crate::lease::Request;
use crate::settings::Settings;
use crate::time::Moment;

/// How long a request waits while no earlier one finishes.
const STANDSTILL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Gate(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    entered: u64,
    /// The number of the last request for each key, and a channel that closes when it finishes.
    last: HashMap<Key, (u64, watch::Receiver<()>)>,
    /// Requests that finished lately, and when. Both rise, so the last before any number is the latest.
    finished: VecDeque<(u64, Moment)>,
}

/// Keeps later requests for some keys at the gate, until it is dropped.
pub(super) struct Entry {
    state: Arc<Mutex<State>>,
    settings: Arc<Settings>,
    number: u64,
    keys: Vec<Key>,
    _open: watch::Sender<()>,
}

impl Gate {
    /// Waits until `request` should go to the nodes.
    pub async fn pass(&self, settings: &Arc<Settings>, request: &Request) -> Entry {
        let ((open, closes), mut earlier) = (watch::channel(()), BTreeMap::new());
        let number = {
            let State { entered, last, .. } = &mut *self.0.lock();
            *entered += 1;
            for key in &request.keys {
                earlier.extend(last.insert(key.clone(), (*entered, closes.clone())));
            }
            *entered
        };
        let (state, keys, began) = (self.0.clone(), request.keys.to_vec(), settings.now());
        let entry = Entry { state, settings: settings.clone(), number, keys, _open: open };
        // The newest finishes last, so this seldom wakes for the others.
        for mut closes in earlier.into_values().rev() {
            while closes.has_changed().is_ok() {
                let until = self.progress_before(number).max(began) + STANDSTILL;
                let left = until.min(request.deadline()).since(settings.now());
                if left.is_zero() {
                    return entry;
                }
                let _ = timeout(left, closes.changed()).await;
            }
        }
        entry
    }

    /// When a request that came before `number` last finished, if that was lately.
    fn progress_before(&self, number: u64) -> Moment {
        let finished = &self.0.lock().finished;
        let before = finished.partition_point(|(other, _)| *other < number);
        finished.range(..before).next_back().map_or(Moment::ORIGIN, |(_, when)| *when)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let State { last, finished, .. } = &mut *self.state.lock();
        for key in &self.keys {
            if last.get(key).is_some_and(|(number, _)| *number == self.number) {
                last.remove(key);
            }
        }
        let now = self.settings.now();
        finished.truncate(finished.partition_point(|(other, _)| *other < self.number));
        finished.drain(..finished.partition_point(|(_, when)| *when + STANDSTILL < now));
        finished.push_back((self.number, now));
    }
}
