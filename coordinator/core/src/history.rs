//! The stored state, and the deltas that lead to it from a broker's metadata image.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

const MAX_RECENT_DELTAS: usize = 256;
const MAX_RECENT_BYTES: usize = 4 << 20;

/// The metadata that may be sent to brokers, because all of it is stored.
#[derive(Clone, Debug)]
pub struct MetadataHistory {
    state: Arc<ClusterState>,
    /// The latest deltas, each with the position that it follows. The last one leads to `state`.
    recent_deltas: VecDeque<(MetadataPosition, Bytes)>,
    /// The positions of images from a diverged history, which a recovery has already merged.
    superseded: Arc<[MetadataPosition]>,
}

/// What a broker needs in order to reach the stored state.
#[derive(Debug, PartialEq, Eq)]
pub enum CatchUp {
    UpToDate,
    Deltas(Vec<Bytes>),
    Snapshot,
    /// The broker's image has changes that the store lacks, so it must not be overwritten.
    UnknownHistory,
}

impl MetadataHistory {
    pub(crate) fn new(state: Arc<ClusterState>, superseded: Vec<MetadataPosition>) -> Self {
        MetadataHistory { state, recent_deltas: VecDeque::new(), superseded: superseded.into() }
    }

    pub fn state(&self) -> &Arc<ClusterState> {
        &self.state
    }

    /// Returns what a broker whose image is at this position needs. `None` is an empty volume.
    pub fn catch_up(&self, image: Option<MetadataPosition>) -> CatchUp {
        let Some(image) = image else { return CatchUp::Snapshot };
        if image == self.state.position() {
            return CatchUp::UpToDate;
        }
        match self.recent_deltas.iter().position(|(previous, _)| *previous == image) {
            Some(first) => {
                let missing = self.recent_deltas.range(first..);
                CatchUp::Deltas(missing.map(|(_, delta)| delta.clone()).collect())
            }
            None if self.is_unknown(image) => CatchUp::UnknownHistory,
            None => CatchUp::Snapshot,
        }
    }

    /// Returns whether an image at this position has changes that the store lacks.
    pub(crate) fn is_unknown(&self, image: MetadataPosition) -> bool {
        !self.state.descends_from(image) && !self.superseded.contains(&image)
    }

    /// Adds a delta that has been stored, and the state that it leads to.
    pub(crate) fn advance(&mut self, delta: &Delta, after: Arc<ClusterState>) {
        assert!(delta.follows(self.state.position()), "the history has no gap");
        self.recent_deltas.push_back((self.state.position(), delta.encoded().clone()));
        self.state = after;
        let mut bytes: usize = self.recent_deltas.iter().map(|(_, delta)| delta.len()).sum();
        while self.recent_deltas.len() > MAX_RECENT_DELTAS || bytes > MAX_RECENT_BYTES {
            bytes -= self.recent_deltas.pop_front().map_or(0, |(_, delta)| delta.len());
        }
    }
}
