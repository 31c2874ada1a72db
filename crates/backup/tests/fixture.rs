//! Cluster states for the tests.

use millrace_ids::*;
use millrace_metadata::object_storage::AttachedBucket;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_metadata::*;

pub(crate) const CLUSTER: ClusterId = ClusterId(7);
pub(crate) const DATA: PartitionId = PartitionId { topic: TopicId(1), index: 0 };
pub(crate) const TRANSACTIONS: PartitionId = PartitionId { topic: TopicId(2), index: 0 };

pub(crate) fn apply(state: &ClusterState, changes: Vec<Change>) -> ClusterState {
    state.apply(&Delta::new(state.position(), Term(1), Incarnation(1), changes)).unwrap()
}

pub(crate) fn create(id: PartitionId, name: &str) -> Change {
    let partitions = vec![Partition { leader: Some(BrokerId(0)), ..Partition::default() }];
    Change::CreateTopic(Topic {
        id: id.topic,
        name: name.into(),
        config: Config::new(),
        owner: None,
        mirror_origin: None,
        partitions,
    })
}

pub(crate) fn attach(generation: u64, source_generation: Option<u64>) -> Change {
    Change::SetBucket(Some(AttachedBucket {
        generation,
        source_generation,
        ..AttachedBucket::default()
    }))
}

/// Returns a cluster that has [`DATA`] and [`TRANSACTIONS`], and no bucket.
pub(crate) fn cluster() -> ClusterState {
    let bootstrap = Change::Bootstrap { id: CLUSTER, format: FormatLevel::NEWEST };
    apply(
        &ClusterState::default(),
        vec![bootstrap, create(DATA, "data"), create(TRANSACTIONS, TRANSACTIONS_TOPIC)],
    )
}
