//! The topics that the clients use.

use std::fmt::{self, Display};

use millrace_ids::PartitionId;
use millrace_metadata::ClusterState;
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Partition {
    pub(crate) topic: &'static str,
    pub(crate) index: i32,
}

/// This topic keeps every record that is not deleted on request.
pub(crate) const LEDGERS: [Partition; 2] =
    [only("ledger"), Partition { topic: "ledger", index: 1 }];
/// This topic is compacted.
pub(crate) const TABLE: Partition = only("table");
pub(crate) const OFFSETS: Partition = only(OFFSETS_TOPIC);
pub(crate) const TRANSACTIONS: Partition = only(TRANSACTIONS_TOPIC);
/// The partitions that producers write to throughout a run.
pub(crate) const WRITTEN: [Partition; 3] = [LEDGERS[0], LEDGERS[1], TABLE];
/// The partitions that exist throughout a run.
pub(crate) const PERMANENT: [Partition; 5] = [LEDGERS[0], LEDGERS[1], TABLE, OFFSETS, TRANSACTIONS];
/// These topics are created and deleted during a run.
pub(crate) const SCRATCH: [Partition; 3] = [only("scratch0"), only("scratch1"), only("scratch2")];
/// This topic gets a record whose timestamp is older than the topic's retention.
pub(crate) const BACKFILL: Partition = only("backfill");
/// This topic fills the volumes.
pub(crate) const BULK: Partition = only("bulk");

const fn only(topic: &'static str) -> Partition {
    Partition { topic, index: 0 }
}

impl Partition {
    pub(crate) fn id(self, state: &ClusterState) -> Option<PartitionId> {
        Some(PartitionId { topic: state.topic_by_name(self.topic)?.id, index: self.index })
    }
}

impl Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}
