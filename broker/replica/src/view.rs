//! What a replica is told about the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::BrokerId;
use millrace_log::LogConfig;
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{BrokerRegistration, Partition};

/// The parts of the cluster state that concern one partition.
#[derive(Clone, Debug)]
pub struct PartitionView {
    pub partition: Partition,
    pub settings: TopicSettings,
    pub brokers: Brokers,
    /// While this is set, only [`handle_mirror_fetch`](crate::Replica::handle_mirror_fetch) may append to the leader's log.
    pub is_mirrored: bool,
}

pub type Brokers = Arc<BTreeMap<BrokerId, BrokerRegistration>>;

impl PartitionView {
    pub fn log_config(&self) -> LogConfig {
        let TopicSettings { segment_bytes, segment_age, compaction, .. } = self.settings;
        // The active segment is never compacted, so it must roll within `max.compaction.lag.ms`.
        let segment_age =
            compaction.map_or(segment_age, |compaction| segment_age.min(compaction.max_lag));
        LogConfig { segment_bytes, segment_age }
    }
}
