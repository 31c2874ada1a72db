//! Describes a partition's leader and replicas, for Metadata and DescribeTopicPartitions.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages as kafka;
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use millrace_broker_runtime::BrokerRuntime;
use millrace_broker_runtime::coordinator::CoordinatorContact;
use millrace_broker_runtime::replica::Replicas;
use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::{BrokerStatus, ClusterState, Partition};

use crate::auth::Caller;

#[derive(Debug)]
pub(crate) struct PartitionDescriber {
    broker_id: BrokerId,
    contact: Arc<CoordinatorContact>,
    replicas: Arc<Replicas>,
}

impl PartitionDescriber {
    pub(crate) fn new(broker: &BrokerRuntime) -> PartitionDescriber {
        PartitionDescriber {
            broker_id: broker.foundation.metadata.broker_id(),
            contact: broker.foundation.contact.clone(),
            replicas: broker.foundation.replicas.clone(),
        }
    }

    pub(crate) fn describe(
        &self,
        caller: &Caller,
        image: &ClusterState,
        id: PartitionId,
        partition: &Partition,
    ) -> MetadataResponsePartition {
        let has_address = |broker| {
            let Some(broker) = image.broker(broker) else { return false };
            image.advertised_address(broker, caller.listener_name()).is_some()
        };
        let is_offline =
            |broker| image.broker(broker).is_none_or(|broker| broker.status == BrokerStatus::Dead);
        let to_kafka = |broker: BrokerId| kafka::BrokerId(broker.0);
        let leader =
            partition.leader.filter(|&leader| !self.is_isolated(leader, id) && has_address(leader));
        let offline = partition.brokers().filter(|&broker| is_offline(broker));
        MetadataResponsePartition::default()
            .with_error_code(if leader.is_some() { 0 } else { Code::LeaderNotAvailable.code() })
            .with_partition_index(id.index)
            .with_leader_id(leader.map_or(kafka::BrokerId(-1), to_kafka))
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(partition.brokers().map(to_kafka).collect())
            .with_isr_nodes(partition.isr.iter().copied().map(to_kafka).collect())
            .with_offline_replicas(offline.map(to_kafka).collect())
    }

    /// Returns whether the leader is this broker, and has stopped serving because it is cut off from the
    /// cluster. It must not send clients back to itself.
    fn is_isolated(&self, leader: BrokerId, partition: PartitionId) -> bool {
        if leader != self.broker_id || !self.contact.is_declared_lost() {
            return false;
        }
        let Some(replica) = self.replicas.get(partition) else { return false };
        replica.with(|replica| replica.serving(None).is_err())
    }
}
