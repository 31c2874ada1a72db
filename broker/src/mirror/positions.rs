//! How far each partition of a mirror is, as its leader tells the steward.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_ids::PartitionId;
use millrace_metadata::{BrokerStatus, ClusterState};
use millrace_rpc::MAX_MESSAGE_BYTES;
pub(super) use millrace_rpc::proto::inspect_mirror_response::Partition as Position;
use millrace_rpc::proto::{InspectMirrorRequest, InspectMirrorResponse};
use tonic::Status;

use crate::node::Node;

const CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type Positions = HashMap<PartitionId, Position>;

/// Without the partitions whose leaders did not answer.
pub(super) async fn gather(node: &Node, state: &ClusterState, mirror: &str) -> Positions {
    let calls =
        state.brokers().filter(|it| it.status != BrokerStatus::Dead).map(|broker| async move {
            let mut client =
                node.peers.client(node, broker).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let request = InspectMirrorRequest {
                cluster_id: state.id().map(Into::into),
                mirror: mirror.to_owned(),
            };
            let answer = tokio::time::timeout(CALL_TIMEOUT, client.inspect_mirror(request))
                .await
                .ok()?
                .ok()?;
            let led = answer.into_inner().partitions.into_iter().filter_map(|it| {
                let id = PartitionId::from(it.partition?);
                (state.partition(id)?.leader == Some(broker.id)).then_some((id, it))
            });
            Some(Vec::from_iter(led))
        });
    join_all(calls).await.into_iter().flatten().flatten().collect()
}

pub(crate) async fn serve_inspect(
    node: &Arc<Node>,
    request: InspectMirrorRequest,
) -> Result<InspectMirrorResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    let (state, running) = (node.state(), node.mirrors.get(&request.mirror));
    let held =
        state.topics_mirrored_by(&request.mirror).flat_map(|(topic, _)| topic.partitions_by_id());
    let mut partitions = Vec::new();
    for hosted in Vec::from_iter(held.filter_map(|(id, _)| node.replica(id))) {
        let standing =
            running.as_ref().and_then(|it| it.standings.lock().get(&hosted.id()).cloned());
        partitions.extend(hosted.with(node, |replica| {
            let serving = replica.serving(None).ok()?;
            let committed = serving.high_watermark;
            Some(Position {
                partition: Some(hosted.id().into()),
                log_start_offset: serving.log.log_start_offset().0,
                last_stable_offset: serving.log.last_stable_offset(committed).0,
                high_watermark: committed.0,
                log_end_offset: serving.log.end_offset().0,
                source_state: standing,
            })
        }));
        tokio::task::consume_budget().await;
    }
    Ok(InspectMirrorResponse { partitions })
}
