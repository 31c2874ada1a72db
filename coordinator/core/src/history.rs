//! The stored state, and the way to it from a broker's copy.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

const MAX_RECENT_DELTAS: usize = 256;
const MAX_RECENT_BYTES: usize = 4 << 20;

/// What brokers may be told: everything in it is stored.
#[derive(Clone, Debug)]
pub struct MetadataHistory {
    state: Arc<ClusterState>,
    /// Each delta with the position that it follows. The last leads to `state`.
    recent: VecDeque<(MetadataPosition, Bytes)>,
    /// Copies on another line of history, which a recovery has already weighed.
    superseded: Arc<[MetadataPosition]>,
}

/// What a broker needs in order to reach the state.
#[derive(Debug, PartialEq, Eq)]
pub enum CatchUp {
    UpToDate,
    Deltas(Vec<Bytes>),
    Snapshot,
    /// The copy knows something that the store does not, and must not be overwritten.
    UnknownHistory,
}

impl MetadataHistory {
    pub fn state(&self) -> &Arc<ClusterState> {
        &self.state
    }

    /// `None` is an empty volume.
    pub fn catch_up(&self, copy: Option<MetadataPosition>) -> CatchUp {
        let Some(copy) = copy else { return CatchUp::Snapshot };
        if copy == self.state.position() {
            return CatchUp::UpToDate;
        }
        match self.recent.iter().position(|(previous, _)| *previous == copy) {
            Some(first) => {
                CatchUp::Deltas(self.recent.range(first..).map(|(_, d)| d.clone()).collect())
            }
            None if self.is_foreign(copy) => CatchUp::UnknownHistory,
            None => CatchUp::Snapshot,
        }
    }

    pub(crate) fn new(
        state: Arc<ClusterState>,
        superseded: Vec<MetadataPosition>,
    ) -> MetadataHistory {
        MetadataHistory { state, recent: VecDeque::new(), superseded: superseded.into() }
    }

    pub(crate) fn is_foreign(&self, copy: MetadataPosition) -> bool {
        !self.state.descends_from(copy) && !self.superseded.contains(&copy)
    }

    pub(crate) fn advance(&mut self, delta: &Delta, after: Arc<ClusterState>) {
        self.recent.push_back((self.state.position(), delta.encoded().clone()));
        self.state = after;
        let mut bytes: usize = self.recent.iter().map(|(_, delta)| delta.len()).sum();
        while self.recent.len() > MAX_RECENT_DELTAS || bytes > MAX_RECENT_BYTES {
            bytes -= self.recent.pop_front().map_or(0, |(_, delta)| delta.len());
        }
    }
}
