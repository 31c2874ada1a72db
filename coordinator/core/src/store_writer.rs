//! Sequences the reads and writes of the store: one at a time, and with no doubt about which
//! writes succeeded.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

use crate::history::MetadataHistory;

/// An idle coordinator learns only by reading that it was replaced, or that the store was restored.
pub(crate) const READ_INTERVAL: Duration = Duration::from_secs(2);
pub(crate) const RETRY_BACKOFF: Duration = Duration::from_millis(250);

/// One compare-and-swap. It may succeed only on the state that was last read or written.
#[derive(Clone, Debug)]
pub struct StoreWrite {
    /// The delta that leads to `state`. `None` means that `state` replaces the store's history.
    pub delta: Option<Delta>,
    pub state: Arc<ClusterState>,
}

#[derive(Debug)]
pub(crate) enum StoreOperation {
    Read,
    Write(StoreWrite),
}

/// What the result of a read or a write has shown.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum StoreOutcome {
    Unchanged,
    /// The pending write has succeeded.
    Written,
    /// The store holds a state that this coordinator did not write.
    ChangedByOther,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InFlight {
    Read,
    Write,
}

#[derive(Debug)]
pub(crate) struct StoreWriter {
    history: MetadataHistory,
    is_reachable: bool,
    /// The write that is retried until it succeeds. There is at most one.
    pending: Option<StoreWrite>,
    /// The images that the history supersedes once the pending replacement has succeeded.
    superseded: Vec<MetadataPosition>,
    /// The last write returned an error, but may have succeeded. Only a read can tell.
    is_write_in_doubt: bool,
    in_flight: Option<InFlight>,
    next_write: Moment,
    next_read: Moment,
}

impl StoreWriter {
    pub(crate) fn new(now: Moment, stored: Arc<ClusterState>) -> StoreWriter {
        StoreWriter {
            history: MetadataHistory::new(stored, Vec::new()),
            is_reachable: true,
            pending: None,
            superseded: Vec::new(),
            is_write_in_doubt: false,
            in_flight: None,
            next_write: now,
            next_read: now + READ_INTERVAL,
        }
    }

    pub(crate) fn history(&self) -> &MetadataHistory {
        &self.history
    }

    pub(crate) fn stored(&self) -> &Arc<ClusterState> {
        self.history.state()
    }

    /// Returns the state as it will be once the pending write has succeeded.
    pub(crate) fn latest(&self) -> &Arc<ClusterState> {
        self.pending.as_ref().map_or(self.stored(), |write| &write.state)
    }

    pub(crate) fn is_reachable(&self) -> bool {
        self.is_reachable
    }

    pub(crate) fn has_pending_write(&self) -> bool {
        self.pending.is_some()
    }

    /// Returns whether the pending write replaces the store's history.
    pub(crate) fn is_replacing(&self) -> bool {
        self.pending.as_ref().is_some_and(|write| write.delta.is_none())
    }

    pub(crate) fn append(&mut self, delta: Delta) {
        let state = self.stored().apply(&delta).expect("the draft has applied the same changes");
        self.set_pending(StoreWrite { delta: Some(delta), state: Arc::new(state) });
    }

    /// Replaces the store's history with the state that a recovery has built.
    pub(crate) fn replace(&mut self, state: ClusterState, superseded: Vec<MetadataPosition>) {
        self.set_pending(StoreWrite { delta: None, state: Arc::new(state) });
        self.superseded = superseded;
    }

    pub(crate) fn poll(&mut self, now: Moment) -> Option<StoreOperation> {
        if self.in_flight.is_some() {
            return None;
        }
        if let Some(write) = &self.pending
            && !self.is_write_in_doubt
            && now >= self.next_write
        {
            self.in_flight = Some(InFlight::Write);
            return Some(StoreOperation::Write(write.clone()));
        }
        if now >= self.next_read {
            self.in_flight = Some(InFlight::Read);
            return Some(StoreOperation::Read);
        }
        None
    }

    pub(crate) fn handle_write(&mut self, now: Moment, has_succeeded: bool) -> StoreOutcome {
        assert_eq!(self.in_flight.take(), Some(InFlight::Write), "each write has one result");
        if has_succeeded {
            return self.complete_write(now);
        }
        self.is_write_in_doubt = true;
        self.next_read = now;
        self.next_write = now + RETRY_BACKOFF;
        StoreOutcome::Unchanged
    }

    /// `position` is `None` if the store could not be read.
    pub(crate) fn handle_read(
        &mut self,
        now: Moment,
        position: Option<MetadataPosition>,
    ) -> StoreOutcome {
        assert_eq!(self.in_flight.take(), Some(InFlight::Read), "each read has one result");
        let Some(position) = position else {
            self.is_reachable = false;
            self.next_read = now + RETRY_BACKOFF;
            return StoreOutcome::Unchanged;
        };
        if self.pending.as_ref().is_some_and(|write| write.state.position() == position) {
            return self.complete_write(now);
        }
        if position != self.stored().position() {
            return StoreOutcome::ChangedByOther;
        }
        // A store that can be read but not written counts as unreachable.
        self.is_reachable = !self.is_write_in_doubt;
        self.is_write_in_doubt = false;
        self.next_read = now + READ_INTERVAL;
        StoreOutcome::Unchanged
    }

    fn set_pending(&mut self, write: StoreWrite) {
        assert!(self.pending.is_none(), "at most one write is pending");
        let before = self.stored();
        let after = &write.state;
        assert!(after.position().term >= before.position().term, "the term never decreases");
        assert!(
            after.last_broker_epoch() >= before.last_broker_epoch(),
            "no broker epoch is handed out twice"
        );
        debug_assert!(epochs_are_monotonic(before, after), "a partition's epochs never decrease");
        self.pending = Some(write);
    }

    fn complete_write(&mut self, now: Moment) -> StoreOutcome {
        let StoreWrite { delta, state } = self.pending.take().expect("a write is pending");
        match delta {
            Some(delta) => self.history.advance(&delta, state),
            None => {
                self.history = MetadataHistory::new(state, std::mem::take(&mut self.superseded))
            }
        }
        self.is_reachable = true;
        self.is_write_in_doubt = false;
        self.next_write = now;
        self.next_read = now + READ_INTERVAL;
        StoreOutcome::Written
    }
}

/// Returns whether no partition that both states have has a lower epoch in `after`.
fn epochs_are_monotonic(before: &ClusterState, after: &ClusterState) -> bool {
    after.topics().all(|topic| {
        let Some(previous) = before.topic(topic.id) else { return true };
        Arc::ptr_eq(previous, topic)
            || previous.partitions.iter().zip(&topic.partitions).all(|(old, new)| {
                new.leader_epoch >= old.leader_epoch && new.partition_epoch >= old.partition_epoch
            })
    })
}
