//! Requests that wait for an offset to be reached, like Kafka's purgatory.

use std::collections::VecDeque;

use millrace_ids::{Moment, Offset};

/// A queue of waiting requests. Each request leaves by its deadline at the latest, which bounds the
/// queue.
///
/// Invariant: the queue is sorted by offset.
#[derive(Debug)]
pub(crate) struct Waiters<W>(VecDeque<Waiter<W>>);

#[derive(Debug)]
struct Waiter<W> {
    offset: Offset,
    deadline: Moment,
    handle: W,
}

impl<W> Waiters<W> {
    pub(crate) fn new() -> Self {
        Waiters(VecDeque::new())
    }

    pub(crate) fn push(&mut self, offset: Offset, deadline: Moment, handle: W) {
        // A new request almost always goes last. A duplicate batch is an exception, because it
        // waits for the offset of its original.
        let index =
            self.0.iter().rposition(|other| other.offset <= offset).map_or(0, |before| before + 1);
        self.0.insert(index, Waiter { offset, deadline, handle });
    }

    pub(crate) fn take_reached(&mut self, reached: Offset) -> impl Iterator<Item = W> {
        let count = self.0.iter().take_while(|waiter| waiter.offset <= reached).count();
        self.0.drain(..count).map(|waiter| waiter.handle)
    }

    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = W> {
        self.0.drain(..).map(|waiter| waiter.handle)
    }

    pub(crate) fn take_expired(&mut self, now: Moment) -> impl Iterator<Item = W> + use<W> {
        let (expired, kept): (VecDeque<_>, _) =
            self.0.drain(..).partition(|waiter| waiter.deadline <= now);
        self.0 = kept;
        expired.into_iter().map(|waiter| waiter.handle)
    }

    pub(crate) fn is_sorted(&self) -> bool {
        self.0.iter().is_sorted_by_key(|waiter| waiter.offset)
    }

    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        self.0.iter().map(|waiter| waiter.deadline).min()
    }
}
