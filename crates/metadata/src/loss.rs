//! What the cluster remembers of records that it has lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, MetadataSequence, Offset, PartitionId};

use crate::ClusterState;

pub use crate::proto::{Loss, LostRange};

/// A partition remembers this many truncations separately. Older ones are merged.
const MAX_TRUNCATIONS: usize = 16;

/// A leader was elected whose log may lack committed records, so their offsets are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UncleanTruncation {
    /// The first leader epoch in which the offsets are used again.
    pub leader_epoch: LeaderEpoch,
    /// Where the elected log ended.
    pub offset: Offset,
    /// The delta that recorded it.
    pub sequence: MetadataSequence,
}

/// The truncations of each partition that has any. Leader epochs and offsets both increase.
pub type UncleanTruncations = BTreeMap<PartitionId, Vec<UncleanTruncation>>;

impl ClusterState {
    /// The losses that no administrator has acknowledged, the oldest first.
    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    /// Truncations outlast the acknowledgement of their loss. They go with their topic.
    pub fn truncations(&self) -> &Arc<UncleanTruncations> {
        &self.truncations
    }

    /// Where a consumer must resume so that it skips no record, if it had reached `offset` while
    /// the partition was in `leader_epoch`.
    pub fn resume_offset(
        &self,
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        offset: Offset,
    ) -> Offset {
        let truncations = self.truncations.get(&partition).into_iter().flatten();
        let later = truncations.filter(|truncation| truncation.leader_epoch > leader_epoch);
        later.map(|truncation| truncation.offset).fold(offset, Offset::min)
    }

    pub(crate) fn add_truncation(&mut self, partition: PartitionId, truncation: UncleanTruncation) {
        let truncations = Arc::make_mut(&mut self.truncations).entry(partition).or_default();
        // The new truncation takes a consumer at least as far back as these would.
        truncations.retain(|earlier| earlier.offset < truncation.offset);
        truncations.push(truncation);
        if truncations.len() > MAX_TRUNCATIONS {
            // A consumer from between the two oldest then repeats records, and still skips none.
            let oldest = truncations.remove(0);
            truncations[0].offset = oldest.offset;
        }
    }
}
