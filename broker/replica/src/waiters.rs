//! Producers that wait for an offset to be reached.

use std::collections::VecDeque;

use millrace_ids::{Moment, Offset};

/// Ordered by offset. Each waiter leaves by its deadline at the latest, which bounds the queue.
#[derive(Debug)]
pub(crate) struct Waiters<W>(VecDeque<Waiter<W>>);

#[derive(Debug)]
struct Waiter<W> {
    end: Offset,
    deadline: Moment,
    handle: W,
}

impl<W> Waiters<W> {
    pub(crate) fn new() -> Self {
        Waiters(VecDeque::new())
    }

    pub(crate) fn push(&mut self, end: Offset, deadline: Moment, handle: W) {
        // Only a duplicate, which waits for its original, goes anywhere but last.
        let at = self.0.iter().rposition(|other| other.end <= end).map_or(0, |before| before + 1);
        self.0.insert(at, Waiter { end, deadline, handle });
    }

    pub(crate) fn take_reached(&mut self, reached: Offset) -> impl Iterator<Item = W> {
        let count = self.0.iter().take_while(|waiter| waiter.end <= reached).count();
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

    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        self.0.iter().map(|waiter| waiter.deadline).min()
    }
}
