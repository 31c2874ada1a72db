//! The leader's queue for one replication stream.
//!
//! Each entry names a partition that has something to send. The queue also counts the
//! follower's credit, which is the number of bytes that the leader may still send on the stream.

use std::collections::VecDeque;

use millrace_ids::{BrokerEpoch, BrokerId};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// `T` is the type of an entry. A replication session has at most one entry in the queue.
#[derive(Debug)]
pub(crate) struct SendQueue<T> {
    pub(crate) follower: (BrokerId, BrokerEpoch),
    state: Mutex<State<T>>,
    changed: Notify,
}

#[derive(Debug)]
struct State<T> {
    ready: VecDeque<T>,
    /// These entries wait for the throttle, and until `ready` is empty. They are ordered by the number of
    /// unsent records, fewest first: with equal shares, busy partitions might all stay behind for ever.
    throttled: VecDeque<(i64, T)>,
    credit_bytes: i64,
    throttled_credit_bytes: i64,
    is_closed: bool,
}

pub(crate) enum NextSend<T> {
    Ready(T),
    Throttled {
        entry: T,
        credit_bytes: usize,
    },
    /// No entry is waiting, or the follower's credit is used up.
    None,
    Closed,
}

impl<T> SendQueue<T> {
    pub(crate) fn new(follower: (BrokerId, BrokerEpoch)) -> SendQueue<T> {
        SendQueue { follower, state: Mutex::new(State::new(false)), changed: Notify::new() }
    }

    pub(super) fn push(&self, entry: T) {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.ready.push_back(entry);
            self.changed.notify_one();
        }
    }

    pub(crate) fn push_throttled(&self, entry: T, unsent_records: i64) {
        let mut state = self.state.lock();
        if !state.is_closed {
            let index = state.throttled.partition_point(|(other, _)| *other <= unsent_records);
            state.throttled.insert(index, (unsent_records, entry));
        }
    }

    /// Moves a throttled entry to the ready ones, because commits have begun to wait for its follower.
    pub(crate) fn unthrottle(&self, is_wanted: impl Fn(&T) -> bool) {
        let State { ready, throttled, .. } = &mut *self.state.lock();
        if let Some(index) = throttled.iter().position(|(_, entry)| is_wanted(entry)) {
            ready.extend(throttled.remove(index).map(|(_, entry)| entry));
            self.changed.notify_one();
        }
    }

    pub(crate) fn add_credit(&self, bytes: u64, throttled_bytes: u64) {
        let state = &mut *self.state.lock();
        if state.credit_bytes <= 0 || throttled_bytes > 0 {
            self.changed.notify_one();
        }
        state.credit_bytes = state.credit_bytes.saturating_add_unsigned(bytes);
        state.throttled_credit_bytes =
            state.throttled_credit_bytes.saturating_add_unsigned(throttled_bytes);
    }

    pub(crate) fn spend_credit(&self, bytes: usize) {
        self.state.lock().credit_bytes -= bytes as i64;
    }

    pub(crate) fn spend_throttled_credit(&self, bytes: usize) {
        self.state.lock().throttled_credit_bytes -= bytes as i64;
    }

    pub(crate) fn close(&self) {
        *self.state.lock() = State::new(true);
        self.changed.notify_one();
    }

    pub(crate) async fn wait_for_change(&self) {
        self.changed.notified().await;
    }

    /// `is_throttle_open` is called only if a throttled entry could be taken.
    pub(crate) fn next_send(&self, is_throttle_open: impl FnOnce() -> bool) -> NextSend<T> {
        let mut state = self.state.lock();
        let credit_bytes = state.throttled_credit_bytes.max(0) as usize;
        if state.is_closed {
            NextSend::Closed
        } else if state.credit_bytes <= 0 {
            NextSend::None
        } else if let Some(entry) = state.ready.pop_front() {
            NextSend::Ready(entry)
        } else if credit_bytes > 0
            && let Some((_, entry)) = state.throttled.pop_front_if(|_| is_throttle_open())
        {
            NextSend::Throttled { entry, credit_bytes }
        } else {
            NextSend::None
        }
    }
}

impl<T> State<T> {
    fn new(is_closed: bool) -> State<T> {
        let (ready, throttled) = Default::default();
        State { ready, throttled, credit_bytes: 0, throttled_credit_bytes: 0, is_closed }
    }
}
