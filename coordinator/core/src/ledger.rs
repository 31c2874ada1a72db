//! The conversation with the store: one operation at a time, and no doubt about what landed.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

use crate::{Effect, MetadataHistory};

/// A quiet holder learns only by reading that it was replaced, or that the store was restored.
pub(crate) const READ_INTERVAL: Duration = Duration::from_secs(2);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// One conditional write: it may land only on the state last read or written.
#[derive(Clone, Debug)]
pub struct StoreWrite {
    /// The step to `state`. Absent when `state` replaces the store's history.
    pub delta: Option<Delta>,
    pub state: Arc<ClusterState>,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    pub(crate) history: MetadataHistory,
    pub(crate) is_reachable: bool,
    pending: Option<StoreWrite>,
    /// What the history supersedes once the pending replacement has landed.
    superseded: Vec<MetadataPosition>,
    /// A write failed, and may still have landed. Only a read can tell.
    in_doubt: bool,
    is_busy: bool,
    write_due: Moment,
    read_due: Moment,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    None,
    Landed,
    /// The store holds something that this coordinator did not write.
    Overtaken,
}

impl Ledger {
    pub(crate) fn new(now: Moment, stored: Arc<ClusterState>) -> Ledger {
        Ledger {
            history: MetadataHistory::new(stored, Vec::new()),
            is_reachable: true,
            pending: None,
            superseded: Vec::new(),
            in_doubt: false,
            is_busy: false,
            write_due: now,
            read_due: now + READ_INTERVAL,
        }
    }

    pub(crate) fn stored(&self) -> &Arc<ClusterState> {
        self.history.state()
    }

    /// The state once the pending write has landed.
    pub(crate) fn latest(&self) -> &Arc<ClusterState> {
        self.pending.as_ref().map_or(self.stored(), |write| &write.state)
    }

    pub(crate) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub(crate) fn is_replacing(&self) -> bool {
        self.pending.as_ref().is_some_and(|write| write.delta.is_none())
    }

    pub(crate) fn append(&mut self, delta: Delta) {
        assert!(self.pending.is_none(), "one write at a time");
        let state = self.stored().apply(&delta).expect("the draft took these changes");
        self.pending = Some(StoreWrite { delta: Some(delta), state: Arc::new(state) });
    }

    pub(crate) fn replace(&mut self, state: ClusterState, superseded: Vec<MetadataPosition>) {
        assert!(self.pending.is_none(), "one write at a time");
        self.pending = Some(StoreWrite { delta: None, state: Arc::new(state) });
        self.superseded = superseded;
    }

    pub(crate) fn poll(&mut self, now: Moment) -> Option<Effect> {
        let effect = match &self.pending {
            _ if self.is_busy => return None,
            Some(write) if !self.in_doubt && now >= self.write_due => Effect::Write(write.clone()),
            _ if now >= self.read_due => Effect::Read,
            _ => return None,
        };
        self.is_busy = true;
        Some(effect)
    }

    pub(crate) fn handle_write(&mut self, now: Moment, landed: bool) -> Progress {
        self.is_busy = false;
        if landed {
            return self.land(now);
        }
        (self.in_doubt, self.read_due, self.write_due) = (true, now, now + RETRY_PAUSE);
        Progress::None
    }

    pub(crate) fn handle_read(&mut self, now: Moment, found: Option<MetadataPosition>) -> Progress {
        self.is_busy = false;
        let Some(found) = found else {
            (self.is_reachable, self.read_due) = (false, now + RETRY_PAUSE);
            return Progress::None;
        };
        if self.pending.as_ref().is_some_and(|write| write.state.position() == found) {
            return self.land(now);
        }
        if found != self.stored().position() {
            return Progress::Overtaken;
        }
        // A store that can be read and not written is as good as away.
        self.is_reachable = !self.in_doubt;
        (self.in_doubt, self.read_due) = (false, now + READ_INTERVAL);
        Progress::None
    }

    fn land(&mut self, now: Moment) -> Progress {
        let StoreWrite { delta, state } = self.pending.take().expect("a write was pending");
        match delta {
            Some(delta) => self.history.advance(&delta, state),
            None => {
                self.history = MetadataHistory::new(state, std::mem::take(&mut self.superseded))
            }
        }
        (self.is_reachable, self.in_doubt) = (true, false);
        (self.write_due, self.read_due) = (now, now + READ_INTERVAL);
        Progress::Landed
    }
}
