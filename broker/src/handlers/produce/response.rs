//! Builds the response to a Produce request.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ProduceResponse;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::{ApiError, MetadataCache};
use millrace_ids::Offset;
use millrace_kafka_wire::batch::{InvalidRecords, RecordFault};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::Endpoint;
use millrace_metadata::ClusterState;
use uuid::Uuid;

use super::pending::{AppendResult, PendingProduce};
use crate::handlers::call::Call;
use crate::handlers::lookup;

const FIRST_VERSION_WITH_LEADERS: i16 = 10;
/// As in Kafka, these errors come with the log start offset. From it a producer can tell whether
/// retention has made the log forget the producer.
const ERRORS_WITH_LOG_START_OFFSET: [Code; 6] = [
    Code::InvalidTxnState,
    Code::InvalidRecord,
    Code::InvalidTimestamp,
    Code::OutOfOrderSequenceNumber,
    Code::InvalidProducerEpoch,
    Code::NotEnoughReplicas,
];

pub(super) fn build_response(
    metadata: &MetadataCache,
    replicas: &Replicas,
    Call { caller, version, .. }: Call<'_>,
    request: PendingProduce,
) -> ProduceResponse {
    let (mut topics, mut leaders) = (Vec::new(), BTreeSet::new());
    for (topic, results) in request.topics.into_iter().filter(|(_, results)| !results.is_empty()) {
        let mut partitions = Vec::with_capacity(results.len());
        for (index, result) in results {
            let error = result.as_ref().err().map(|error| error.code);
            let mut partition = partition_response(result).with_index(index);
            if error.is_some_and(|code| ERRORS_WITH_LOG_START_OFFSET.contains(&code)) {
                let offset = log_start_offset(&metadata.image(), replicas, &topic, index);
                partition.log_start_offset = offset.map_or(-1, |offset| offset.0);
            }
            if error == Some(Code::NotLeaderOrFollower)
                && version >= FIRST_VERSION_WITH_LEADERS
                && let Some((leader, epoch)) = lookup::current_leader(
                    metadata.broker_id(),
                    replicas,
                    &metadata.image(),
                    &topic,
                    index,
                )
            {
                leaders.insert(leader);
                partition.current_leader = LeaderIdAndEpoch::default()
                    .with_leader_id(leader.0.into())
                    .with_leader_epoch(epoch.0);
            }
            partitions.push(partition);
        }
        let response = TopicProduceResponse::default().with_partition_responses(partitions);
        topics.push(match topic {
            TopicRef::Name(name) => response.with_name(name),
            TopicRef::Id(id) => response.with_topic_id(Uuid::from_u128(id.0)),
        });
    }
    let endpoint_of = |leader| lookup::live_endpoint(&metadata.image(), caller, leader);
    ProduceResponse::default()
        .with_responses(topics)
        .with_throttle_time_ms(request.throttle_ms)
        .with_node_endpoints(
            leaders.into_iter().filter_map(endpoint_of).map(node_endpoint).collect(),
        )
}

fn partition_response(result: AppendResult) -> PartitionProduceResponse {
    let response = PartitionProduceResponse::default();
    match result {
        Ok(appended) => response
            .with_base_offset(appended.base_offset.0)
            .with_log_start_offset(appended.log_start_offset.0)
            .with_log_append_time_ms(appended.log_append_time.map_or(-1, |time| time.0)),
        Err(ApiError { code, message, invalid_records }) => response
            .with_error_code(code.code())
            .with_base_offset(-1)
            .with_record_errors(invalid_records.as_deref().map(record_errors).unwrap_or_default())
            .with_error_message(message.map(Into::into)),
    }
}

fn record_errors(invalid: &InvalidRecords) -> Vec<BatchIndexAndErrorMessage> {
    let missing_key = StrBytes::from(invalid.describe(RecordFault::MissingKey));
    let timestamp = StrBytes::from(invalid.describe(RecordFault::Timestamp));
    let record_error = |&(index, fault)| {
        let message = match fault {
            RecordFault::MissingKey => missing_key.clone(),
            RecordFault::Timestamp => timestamp.clone(),
        };
        BatchIndexAndErrorMessage::default()
            .with_batch_index(index)
            .with_batch_index_error_message(Some(message))
    };
    invalid.records().iter().map(record_error).collect()
}

fn log_start_offset(
    image: &ClusterState,
    replicas: &Replicas,
    topic: &TopicRef,
    index: i32,
) -> Option<Offset> {
    let replica = lookup::replica(replicas, lookup::topic(image, topic), index).ok()?;
    replica.with(|replica| Some(replica.log()?.log_start_offset()))
}

fn node_endpoint(endpoint: Endpoint) -> NodeEndpoint {
    NodeEndpoint::default()
        .with_node_id(endpoint.broker.0.into())
        .with_host(endpoint.host.into())
        .with_port(endpoint.port.into())
        .with_rack(endpoint.rack.map(Into::into))
}
