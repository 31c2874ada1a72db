//! OffsetForLeaderEpoch.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::{ApiError, BrokerRuntime, MetadataCache};
use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::request::TopicRef;
use millrace_metadata::Topic;
use millrace_metadata::access::Operation;

use super::call::Call;
use super::lookup;

pub(super) struct LeaderEpochHandler {
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
}

impl LeaderEpochHandler {
    pub(super) fn new(broker: &BrokerRuntime) -> LeaderEpochHandler {
        let foundation = &broker.foundation;
        LeaderEpochHandler {
            metadata: foundation.metadata.clone(),
            replicas: foundation.replicas.clone(),
        }
    }

    pub(super) fn offset_for_leader_epoch(
        &self,
        Call { caller, .. }: Call<'_>,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let image = self.metadata.image();
        let topics = request.topics.into_iter().map(|requested| {
            let name = TopicRef::Name(requested.topic.clone());
            let topic = match caller.is_allowed_on_cluster(Operation::ClusterAction) {
                true => lookup::topic(&image, &name),
                false => lookup::authorized_topic(&image, caller, Operation::Describe, &name),
            };
            let partitions = requested.partitions.iter().map(|partition| {
                let response = EpochEndOffset::default().with_partition(partition.partition);
                match self.end_of_epoch(topic, partition) {
                    Ok(Some((epoch, end))) => {
                        response.with_leader_epoch(epoch.0).with_end_offset(end.0)
                    }
                    Ok(None) => response,
                    Err(error) => response.with_error_code(error.code.code()),
                }
            });
            let partitions = partitions.collect();
            OffsetForLeaderTopicResult::default()
                .with_topic(requested.topic)
                .with_partitions(partitions)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }

    fn end_of_epoch(
        &self,
        topic: Result<&Topic, Code>,
        partition: &OffsetForLeaderPartition,
    ) -> Result<Option<(LeaderEpoch, Offset)>, ApiError> {
        lookup::replica(&self.replicas, topic, partition.partition)?.with(|replica| {
            let serving = replica.serving(lookup::leader_epoch(partition.current_leader_epoch))?;
            Ok(serving.end_offset_for_epoch(LeaderEpoch(partition.leader_epoch)))
        })
    }
}
