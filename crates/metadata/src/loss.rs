//! The cluster's record of lost data, and of the truncations that unclean leader elections caused.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, MetadataSequence, Offset, PartitionId};

use crate::ClusterState;

pub use crate::proto::{Loss, LostRange};

/// The cluster state keeps this many truncations of each partition. Older ones are merged.
const MAX_TRUNCATIONS: usize = 16;

/// Records that a leader was elected whose log may lack committed records, so that their offsets
/// are reused. In the transaction state topic, it also marks the end of records that were lost to
/// corruption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UncleanTruncation {
    /// The first leader epoch in which the offsets are reused.
    pub leader_epoch: LeaderEpoch,
    /// The log end offset of the elected replica.
    pub offset: Offset,
    /// The delta that recorded the truncation.
    pub sequence: MetadataSequence,
}

/// The truncations of each partition that has any. Within a list, offsets increase and leader
/// epochs never decrease.
pub type UncleanTruncations = BTreeMap<PartitionId, Vec<UncleanTruncation>>;

impl ClusterState {
    /// Returns the losses that no administrator has acknowledged, the oldest first.
    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    /// Returns all truncations. A truncation stays after its loss is acknowledged, and is removed
    /// with its topic.
    pub fn truncations(&self) -> &Arc<UncleanTruncations> {
        &self.truncations
    }

    /// Returns the offset at which a consumer must resume so that it skips no record, if it had
    /// reached `offset` while the partition was in `leader_epoch`.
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
        // The new truncation rewinds a consumer at least as far as those at or above its offset.
        truncations.retain(|earlier| earlier.offset < truncation.offset);
        truncations.push(truncation);
        if truncations.len() > MAX_TRUNCATIONS {
            // Merge the two oldest. A consumer from between them then repeats records, but skips
            // none.
            let oldest = truncations.remove(0);
            truncations[0].offset = oldest.offset;
        }
    }
}
