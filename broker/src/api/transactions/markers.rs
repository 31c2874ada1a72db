//! Writing the markers that end a transaction: for its coordinator, and for an administrator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use millrace_ids::{BrokerId, PartitionId};
use millrace_kafka_wire::batch::TransactionMarker;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_rpc::proto::{PartitionErrorCodes, WriteMarkersRequest};
use tonic::Status;

use super::admit_peer;
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::lookup;
use crate::api::peers::{self, Codes};
use crate::node::Node;
use crate::shards::write_marker;

const MAX_TOPIC_PARTITIONS: usize = 10_000;

/// Tries each partition's leader once, and leaves in `unmarked` those that must be tried again.
pub(crate) async fn deliver_markers(
    node: &Arc<Node>,
    marker: TransactionMarker,
    bumps: bool,
    unmarked: &mut BTreeSet<PartitionId>,
) {
    let (state, mut by_leader) = (node.state(), BTreeMap::<BrokerId, Vec<PartitionId>>::new());
    unmarked.retain(|id| !state.is_topic_deleted(id.topic));
    for &id in unmarked.iter() {
        if let Some(leader) = state.partition(id).and_then(|it| it.leader) {
            by_leader.entry(leader).or_default().push(id);
        }
    }
    let (cluster_id, mut calls) = (state.id().map(Into::into), Vec::new());
    for (&leader, partitions) in &by_leader {
        calls.push(async move {
            if leader == node.id {
                return Some(write_all(node, marker, bumps, partitions).await);
            }
            let request = WriteMarkersRequest {
                cluster_id,
                producer_id: marker.producer_id,
                producer_epoch: marker.producer_epoch.into(),
                is_commit: marker.is_commit,
                coordinator_epoch: marker.coordinator_epoch,
                bumps_epoch: bumps,
                partitions: partitions.iter().map(|&it| it.into()).collect(),
            };
            peers::call(node, leader, partitions.len(), |mut it| async move {
                it.write_markers(request).await
            })
            .await
        });
    }
    for (partitions, codes) in by_leader.values().zip(join_all(calls).await) {
        for (id, code) in partitions.iter().zip(codes.unwrap_or_default()) {
            // The producer is in a later epoch only once this transaction has ended there.
            // A mirror's copy has taken nothing of it.
            if matches!(code, Ok(()) | Err(Code::InvalidProducerEpoch | Code::PolicyViolation)) {
                unmarked.remove(id);
            }
        }
    }
}

pub(crate) async fn serve_markers(
    node: &Arc<Node>,
    request: WriteMarkersRequest,
) -> Result<PartitionErrorCodes, Status> {
    let WriteMarkersRequest {
        producer_id,
        is_commit: commits,
        coordinator_epoch,
        bumps_epoch: bumps,
        ..
    } = request;
    let producer_epoch = admit_peer(node, request.cluster_id, request.producer_epoch)?;
    let marker =
        TransactionMarker { producer_id, producer_epoch, is_commit: commits, coordinator_epoch };
    let partitions: Vec<PartitionId> = request.partitions.into_iter().map(Into::into).collect();
    Ok(peers::answer(write_all(node, marker, bumps, &partitions).await))
}

/// WriteTxnMarkers, with which Kafka's tool aborts a transaction that hangs.
pub(in crate::api) async fn abort(
    node: &Arc<Node>,
    caller: &Caller,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let mut response = WriteTxnMarkersResponse::default();
    let admitted = match caller.may_on_cluster(Operation::ClusterAction) {
        true => Ok(()),
        false => caller.on_cluster(Operation::Alter),
    };
    for asked in request.markers {
        let marker = TransactionMarker {
            producer_id: asked.producer_id.0,
            producer_epoch: asked.producer_epoch,
            is_commit: false,
            coordinator_epoch: asked.coordinator_epoch,
        };
        let mut result = WritableTxnMarkerResult::default().with_producer_id(asked.producer_id);
        for topic in asked.topics {
            let mut partitions = Vec::new();
            for index in BTreeSet::from_iter(
                topic.partition_indexes.iter().copied().take(MAX_TOPIC_PARTITIONS),
            ) {
                let state = node.state();
                let written = match lookup::replica(node, lookup::named(&state, &topic.name), index)
                {
                    _ if let Err(code) = admitted => Err(code.into()),
                    _ if asked.transaction_result || marker.producer_id < 0 => {
                        Err(Code::InvalidRequest.into())
                    }
                    Ok(hosted) => write(node, hosted.id(), marker, false).await,
                    Err(_) => Err(Code::UnknownTopicOrPartition.into()),
                };
                caller.note_change(
                    &written,
                    format_args!(
                        "aborted the transaction of producer {} in partition {index} of {:?}",
                        marker.producer_id, &**topic.name
                    ),
                );
                let partition =
                    WritableTxnMarkerPartitionResult::default().with_partition_index(index);
                partitions.push(partition.with_error_code(error_of(&written).0));
            }
            result.topics.push(
                WritableTxnMarkerTopicResult::default()
                    .with_name(topic.name)
                    .with_partitions(partitions),
            );
        }
        response.markers.push(result);
    }
    response
}

async fn write_all(
    node: &Arc<Node>,
    marker: TransactionMarker,
    bumps: bool,
    partitions: &[PartitionId],
) -> Codes {
    let mut writes = Vec::new();
    for &id in partitions {
        writes.push(write(node, id, marker, bumps));
    }
    join_all(writes).await.into_iter().map(|it| it.map_err(|failure| failure.code)).collect()
}

async fn write(
    node: &Arc<Node>,
    id: PartitionId,
    marker: TransactionMarker,
    bumps: bool,
) -> Result<(), Failure> {
    let (state, hosted) = (node.state(), node.replica(id).ok_or(Code::NotLeaderOrFollower)?);
    if state.topic(id.topic).is_some_and(|topic| &*topic.name == TRANSACTIONS_TOPIC) {
        return Err(Code::InvalidTopicException.into());
    }
    Ok(write_marker(node, &hosted, marker, |serving| serving.check_marker(marker, bumps)).await??)
}
