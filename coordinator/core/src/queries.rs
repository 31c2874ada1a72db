//! Questions about the cluster state that many decisions ask.

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{
    BrokerStatus, ClusterSpec, ClusterState, MetadataPosition, Partition, Topic,
};

/// Returns every partition of every topic.
pub(crate) fn partitions(
    state: &ClusterState,
) -> impl Iterator<Item = (&Topic, PartitionId, &Partition)> {
    state.topics().flat_map(|topic| {
        topic.partitions_by_id().map(move |(id, partition)| (&**topic, id, partition))
    })
}

/// Returns the cluster's members, which are the brokers that take new replicas: the declared
/// number of registered brokers, lowest ids first. Any other broker is being scaled away.
pub(crate) fn members(state: &ClusterState) -> impl Iterator<Item = BrokerId> {
    let ClusterSpec { broker_count, has_ordinals, .. } = *state.spec();
    let ids = state.brokers().map(|broker| broker.id).take(broker_count as usize);
    ids.filter(move |id| !has_ordinals || id.0.unsigned_abs() < broker_count)
}

pub(crate) fn is_live(state: &ClusterState, broker: BrokerId) -> bool {
    state.broker(broker).is_some_and(|broker| broker.status == BrokerStatus::Live)
}

/// Returns the partition's effective `min.insync.replicas`.
pub(crate) fn min_isr(state: &ClusterState, topic: &Topic, partition: &Partition) -> usize {
    TopicSettings::resolve(&state.spec().config, &topic.config, partition.replication_factor())
        .min_isr
}

/// Names a partition in a message for a person.
pub(crate) fn partition_label(topic: &Topic, id: PartitionId) -> String {
    format!("partition {} of {:?}", id.index, topic.name)
}

/// Returns whether a metadata image belongs to the lost cluster from which this one was restored.
pub(crate) fn predates_restore(state: &ClusterState, image: MetadataPosition) -> bool {
    image.term.0 < state.restore_state().first_term
}
