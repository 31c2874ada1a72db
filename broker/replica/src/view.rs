//! What a replica is told about the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::BrokerId;
use millrace_log::LogConfig;
use millrace_metadata::object_storage::Tiering;
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{BrokerRegistration, Partition};

/// A volume is freed by whole segments, so those that can be evicted are kept small. A log has a
/// checkpoint after this many bytes anyway.
const MAX_TIERED_SEGMENT_BYTES: u64 = 256 << 20;

/// The parts of the cluster state that concern one partition.
#[derive(Clone, Debug)]
pub struct PartitionView {
    pub partition: Partition,
    pub settings: TopicSettings,
    pub brokers: Brokers,
    /// While this is set, only [`handle_mirror_fetch`](crate::Replica::handle_mirror_fetch) may append to the leader's log.
    pub is_mirrored: bool,
    pub tiering: Tiering,
    /// This is set in a cluster that serves a backup, and rejects producers.
    pub is_read_only: bool,
}

pub type Brokers = Arc<BTreeMap<BrokerId, BrokerRegistration>>;

impl PartitionView {
    pub fn log_config(&self) -> LogConfig {
        let TopicSettings { segment_bytes, segment_age, compaction, .. } = self.settings;
        // The active segment is never compacted, so it must roll within `max.compaction.lag.ms`.
        let segment_age =
            compaction.map_or(segment_age, |compaction| segment_age.min(compaction.max_lag));
        let max_bytes = if self.may_evict() { MAX_TIERED_SEGMENT_BYTES } else { u64::MAX };
        LogConfig { segment_bytes: segment_bytes.min(max_bytes), segment_age }
    }

    /// Whether a replica may do without the records that the bucket has. Compaction needs all of them.
    pub fn may_evict(&self) -> bool {
        self.tiering == Tiering::Active && self.settings.compaction.is_none()
    }
}
