//! WriteTxnMarkers, with which Kafka's tool aborts a hanging transaction.
//!
//! Transaction coordinators send their markers over the peer address instead, so this API never commits.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use millrace_broker_runtime::ApiError;
use millrace_kafka_wire::batch::TransactionMarker;
use millrace_metadata::access::Operation;

use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;

const MAX_PARTITIONS_PER_TOPIC: usize = 10_000;

impl TransactionHandlers {
    pub(crate) async fn write_txn_markers(
        &self,
        call: Call<'_>,
        request: WriteTxnMarkersRequest,
    ) -> WriteTxnMarkersResponse {
        let authorization = if call.caller.is_allowed_on_cluster(Operation::ClusterAction) {
            Ok(())
        } else {
            call.caller.authorize_cluster(Operation::Alter)
        };
        let mut markers = Vec::new();
        for requested in &request.markers {
            markers.push(self.abort_transaction(call.caller, authorization, requested).await);
        }
        WriteTxnMarkersResponse::default().with_markers(markers)
    }

    async fn abort_transaction(
        &self,
        caller: &Caller,
        authorization: Result<(), Code>,
        requested: &WritableTxnMarker,
    ) -> WritableTxnMarkerResult {
        let mut topics = Vec::new();
        for topic in &requested.topics {
            let name = topic.name.as_str();
            let indexes: BTreeSet<i32> =
                topic.partition_indexes.iter().copied().take(MAX_PARTITIONS_PER_TOPIC).collect();
            let mut partitions = Vec::new();
            for index in indexes {
                let result = match authorization {
                    Ok(()) => self.write_abort_marker(requested, name, index).await,
                    Err(code) => Err(code.into()),
                };
                let producer_id = requested.producer_id.0;
                caller.audit_change(
                    &result,
                    format_args!("aborted the transaction of producer {producer_id} in partition {index} of {name:?}"),
                );
                let (error_code, _) = code_and_message(&result);
                partitions.push(
                    WritableTxnMarkerPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(error_code),
                );
            }
            topics.push(
                WritableTxnMarkerTopicResult::default()
                    .with_name(topic.name.clone())
                    .with_partitions(partitions),
            );
        }
        WritableTxnMarkerResult::default()
            .with_producer_id(requested.producer_id)
            .with_topics(topics)
    }

    async fn write_abort_marker(
        &self,
        requested: &WritableTxnMarker,
        topic_name: &str,
        index: i32,
    ) -> Result<(), ApiError> {
        let is_commit = requested.transaction_result;
        if is_commit || requested.producer_id.0 < 0 {
            return Err(Code::InvalidRequest.into());
        }
        let image = self.metadata.image();
        let topic = lookup::topic_by_name(&image, topic_name);
        let replica = lookup::replica(&self.replicas, topic, index)
            .map_err(|_| Code::UnknownTopicOrPartition)?;
        let marker = TransactionMarker {
            producer_id: requested.producer_id.0,
            producer_epoch: requested.producer_epoch,
            is_commit,
            coordinator_epoch: requested.coordinator_epoch,
        };
        let bumps_epoch = false;
        self.markers.write(replica.id(), marker, bumps_epoch).await
    }
}
