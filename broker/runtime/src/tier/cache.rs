//! Shares downloads among readers, within a memory budget.
//!
//! A download belongs to the cache, and so outlives the request that began it. What has been downloaded
//! is not dropped before somebody has used it, unless it lies idle. So more readers than the budget
//! can serve take turns, and do not evict each other's blocks unread.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use millrace_ids::Moment;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::error::TierError;
use crate::supervisor::Supervisor;

/// An item that has waited this long for its reader gives way to one that is needed now.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
const DROPPED_AFTER: Duration = Duration::from_secs(30);
/// A failure is returned for this long before the download is tried again.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
/// Nothing is read ahead for this long after a reader has found no room.
const READ_AHEAD_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct DownloadCache<K, V> {
    supervisor: Supervisor,
    capacity_bytes: usize,
    state: Arc<Mutex<State<K, V>>>,
}

#[derive(Debug)]
struct State<K, V> {
    slots: BTreeMap<K, Slot<V>>,
    /// Invariant: it is the sum of the slots' sizes.
    used_bytes: usize,
    /// These readers wait for room. They are woken when a slot may have become free.
    starved: Waiters,
    read_ahead_resumes_at: Moment,
}

#[derive(Debug)]
struct Slot<V> {
    /// This is `None` while the download runs.
    outcome: Option<Result<V, TierError>>,
    waiters: Waiters,
    size_bytes: usize,
    loaded_at: Moment,
    used_at: Moment,
    is_consumed: bool,
}

#[derive(Debug, Default)]
struct Waiters(Vec<Weak<Notify>>);

/// Who wants an item.
#[derive(Clone, Copy, Debug)]
pub(super) enum Demand<'a> {
    /// This reader is notified when it should ask again.
    Now(&'a Arc<Notify>),
    ReadAhead,
}

impl<K: Ord + Copy + Send + 'static, V: Clone + Send + 'static> DownloadCache<K, V> {
    pub(super) fn new(supervisor: Supervisor, capacity_bytes: usize) -> Self {
        let (slots, used_bytes, starved, read_ahead_resumes_at) = Default::default();
        let state = State { slots, used_bytes, starved, read_ahead_resumes_at };
        DownloadCache { supervisor, capacity_bytes, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.state.lock().used_bytes
    }

    /// Returns an item, or begins its download if there is room for `expected_bytes`. The download
    /// gives the item and its real size.
    pub(super) fn poll<F: Future<Output = Result<(V, usize), TierError>> + Send + 'static>(
        &self,
        key: K,
        expected_bytes: usize,
        demand: Demand<'_>,
        download: impl FnOnce() -> F,
    ) -> Poll<Result<V, TierError>> {
        let now = self.supervisor.runtime().now();
        let mut state = self.state.lock();
        if state.slots.get(&key).is_some_and(|slot| slot.has_old_failure(now)) {
            state.remove(&key);
        }
        // While a reader finds no room, reading ahead must not keep its later blocks from giving way.
        let is_use = matches!(demand, Demand::Now(_)) || now >= state.read_ahead_resumes_at;
        if let Some(slot) = state.slots.get_mut(&key) {
            if is_use {
                slot.used_at = now;
            }
            if slot.outcome.is_none() {
                slot.waiters.add(demand);
            }
            return slot.outcome.clone().map_or(Poll::Pending, Poll::Ready);
        }
        let target_bytes = self.capacity_bytes.saturating_sub(expected_bytes);
        if !state.make_room(target_bytes, demand, now) {
            return Poll::Pending;
        }
        let mut slot = Slot {
            outcome: None,
            waiters: Waiters::default(),
            size_bytes: expected_bytes,
            loaded_at: now,
            used_at: now,
            is_consumed: false,
        };
        slot.waiters.add(demand);
        state.used_bytes += expected_bytes;
        state.slots.insert(key, slot);
        drop(state);
        let (state, runtime, download) =
            (self.state.clone(), self.supervisor.runtime().clone(), download());
        self.supervisor.spawn(async move {
            let outcome = download.await;
            state.lock().complete(&key, outcome, runtime.now());
        });
        Poll::Pending
    }

    /// Lets an item make room for others, because its reader is done with it.
    pub(super) fn mark_consumed(&self, key: K) {
        let mut state = self.state.lock();
        if let Some(slot) = state.slots.get_mut(&key).filter(|slot| !slot.is_consumed) {
            slot.is_consumed = true;
            state.starved.wake();
        }
    }

    /// Drops the items for which `is_outdated` holds, given their keys and ages. Returns whether
    /// there were any.
    pub(super) fn forget(&self, is_outdated: impl Fn(&K, Duration) -> bool) -> bool {
        let now = self.supervisor.runtime().now();
        let mut state = self.state.lock();
        let count = state.slots.len();
        state.remove_if(|key, slot| is_outdated(key, now.since(slot.loaded_at)));
        state.slots.len() < count
    }

    /// Frees the memory of items that nobody reads. Call this every few seconds.
    pub(super) fn drop_idle(&self) {
        let now = self.supervisor.runtime().now();
        let mut state = self.state.lock();
        state.remove_if(|_, slot| now.since(slot.used_at) >= DROPPED_AFTER);
        state.starved.wake();
    }
}

impl<K: Ord + Copy, V> State<K, V> {
    /// Drops items, the least recently used first, and returns whether at most `target_bytes` remain.
    fn make_room(&mut self, target_bytes: usize, demand: Demand<'_>, now: Moment) -> bool {
        let is_needed = matches!(demand, Demand::Now(_));
        if !is_needed && now < self.read_ahead_resumes_at {
            return false;
        }
        while self.used_bytes > target_bytes {
            let droppable = self.slots.iter().filter(|(_, slot)| {
                let is_abandoned = is_needed && now.since(slot.used_at) >= ABANDONED_AFTER;
                slot.outcome.is_some() && (slot.is_consumed || is_abandoned)
            });
            let oldest = droppable.min_by_key(|(_, slot)| (!slot.is_consumed, slot.used_at));
            let Some((&key, _)) = oldest else {
                if is_needed {
                    self.starved.add(demand);
                    self.read_ahead_resumes_at = now + READ_AHEAD_PAUSE;
                }
                return false;
            };
            self.remove(&key);
        }
        true
    }

    fn complete(&mut self, key: &K, outcome: Result<(V, usize), TierError>, now: Moment) {
        let slot = self.slots.get_mut(key).expect("a slot stays until its download has ended");
        let size_bytes = outcome.as_ref().map_or(0, |&(_, size_bytes)| size_bytes);
        self.used_bytes = self.used_bytes - slot.size_bytes + size_bytes;
        slot.size_bytes = size_bytes;
        slot.outcome = Some(outcome.map(|(value, _)| value));
        (slot.loaded_at, slot.used_at) = (now, now);
        slot.waiters.wake();
        self.starved.wake();
    }

    fn remove(&mut self, key: &K) {
        self.used_bytes -= self.slots.remove(key).map_or(0, |slot| slot.size_bytes);
    }

    fn remove_if(&mut self, is_unwanted: impl Fn(&K, &Slot<V>) -> bool) {
        let removed =
            self.slots.extract_if(.., |key, slot| slot.outcome.is_some() && is_unwanted(key, slot));
        self.used_bytes -= removed.map(|(_, slot)| slot.size_bytes).sum::<usize>();
    }
}

impl<V> Slot<V> {
    fn has_old_failure(&self, now: Moment) -> bool {
        matches!(self.outcome, Some(Err(_))) && now.since(self.loaded_at) >= FAILURE_LIFETIME
    }
}

impl Waiters {
    fn add(&mut self, demand: Demand<'_>) {
        let Demand::Now(wake) = demand else { return };
        let wake = Arc::downgrade(wake);
        self.0.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&wake));
        self.0.push(wake);
    }

    fn wake(&mut self) {
        self.0.drain(..).filter_map(|wake| wake.upgrade()).for_each(|wake| wake.notify_one());
    }
}
