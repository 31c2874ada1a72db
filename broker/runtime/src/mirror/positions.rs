//! How far each partition of a mirror has been copied. The mirror supervisor asks the partitions' leaders.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_ids::PartitionId;
use millrace_metadata::{BrokerRegistration, BrokerStatus, ClusterState};
pub(super) use millrace_rpc::proto::inspect_mirror_response::Partition as Position;
use millrace_rpc::proto::{InspectMirrorRequest, InspectMirrorResponse};
use millrace_runtime::Runtime;
use tonic::Status;

use super::revision::MirrorRevisions;
use crate::metadata_cache::MetadataCache;
use crate::peers::Peers;
use crate::replica::Replicas;

const CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type Positions = BTreeMap<PartitionId, Position>;

#[derive(Debug)]
pub(crate) struct PositionClient {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) peers: Arc<Peers>,
}

#[derive(Debug)]
pub(crate) struct PositionServer {
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) revisions: Arc<MirrorRevisions>,
}

impl PositionClient {
    /// The result lacks the partitions whose leaders did not respond.
    pub(super) async fn fetch_all(&self, image: &ClusterState, mirror: &str) -> Positions {
        let brokers = image.brokers().filter(|broker| broker.status != BrokerStatus::Dead);
        let responses = join_all(brokers.map(|broker| self.fetch(image, broker, mirror))).await;
        responses.into_iter().flatten().flatten().collect()
    }

    /// Returns the positions of the partitions that `broker` leads according to `image`.
    async fn fetch(
        &self,
        image: &ClusterState,
        broker: &BrokerRegistration,
        mirror: &str,
    ) -> Option<Positions> {
        let mut client = self.peers.client(broker);
        let cluster_id = image.id().map(Into::into);
        let call =
            client.inspect_mirror(InspectMirrorRequest { cluster_id, mirror: mirror.to_owned() });
        let response = self.runtime.timeout(CALL_TIMEOUT, call).await.ok()?.ok()?;
        let led = response.into_inner().partitions.into_iter().filter_map(|position| {
            let id = PartitionId::from(position.partition?);
            (image.partition(id)?.leader == Some(broker.id)).then_some((id, position))
        });
        Some(led.collect())
    }
}

impl PositionServer {
    pub(crate) async fn serve(
        &self,
        request: InspectMirrorRequest,
    ) -> Result<InspectMirrorResponse, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        let image = self.metadata.image();
        let revision = self.revisions.get(&request.mirror);
        let mirrored = image
            .topics_mirrored_by(&request.mirror)
            .flat_map(|(topic, _)| topic.partitions_by_id());
        let mut partitions = Vec::new();
        for replica in Vec::from_iter(mirrored.filter_map(|(id, _)| self.replicas.get(id))) {
            let id = replica.id();
            let source_state =
                revision.as_ref().and_then(|revision| revision.source_states.get(id));
            partitions.extend(replica.with(|replica| {
                let serving = replica.serving(None).ok()?;
                Some(Position {
                    partition: Some(id.into()),
                    log_start_offset: serving.log.log_start_offset().0,
                    last_stable_offset: serving.log.last_stable_offset(serving.high_watermark).0,
                    high_watermark: serving.high_watermark.0,
                    log_end_offset: serving.log.end_offset().0,
                    source_state,
                })
            }));
            tokio::task::consume_budget().await;
        }
        Ok(InspectMirrorResponse { partitions })
    }
}
