//! Writes the markers that end a transaction, on this broker and through the other partition leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use millrace_ids::{BrokerId, PartitionId};
use millrace_kafka_wire::batch::TransactionMarker;
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use millrace_replica::{Acks, Produce, ReplicaError, ServingReplica};
use millrace_rpc::proto::{PartitionErrorCodes, WriteMarkersRequest};
use tokio::sync::oneshot;
use tonic::Status;

use crate::api_error::ApiError;
use crate::clock::BrokerClock;
use crate::coordinator_runtime::Access;
use crate::groups::GroupCoordinators;
use crate::metadata_cache::MetadataCache;
use crate::peers::{PartitionResults, Peers, encode_results};
use crate::replica::{LocalReplica, Replicas};
use crate::storage::DiskIo;

const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct MarkerWriter {
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) groups: Arc<GroupCoordinators>,
}

impl MarkerWriter {
    /// Sends the marker to each partition's leader once, and leaves in `unmarked` the partitions that must be tried again.
    pub(super) async fn send_to_leaders(
        &self,
        marker: TransactionMarker,
        bumps_epoch: bool,
        unmarked: &mut BTreeSet<PartitionId>,
    ) {
        let image = self.metadata.image();
        unmarked.retain(|id| !image.is_topic_deleted(id.topic));
        let mut by_leader = BTreeMap::<BrokerId, Vec<PartitionId>>::new();
        for &id in unmarked.iter() {
            if let Some(leader) = image.partition(id).and_then(|partition| partition.leader) {
                by_leader.entry(leader).or_default().push(id);
            }
        }
        let mut calls = Vec::new();
        for (&leader, partitions) in &by_leader {
            calls.push(self.send_to(leader, marker, bumps_epoch, partitions));
        }
        for (partitions, results) in by_leader.values().zip(join_all(calls).await) {
            for (id, result) in partitions.iter().zip(results.unwrap_or_default()) {
                // The producer has a later epoch in a partition only once this transaction has ended there.
                // A mirrored partition, which responds with a policy violation, has no record of the transaction.
                if matches!(
                    result,
                    Ok(()) | Err(Code::InvalidProducerEpoch | Code::PolicyViolation)
                ) {
                    unmarked.remove(id);
                }
            }
        }
    }

    async fn send_to(
        &self,
        leader: BrokerId,
        marker: TransactionMarker,
        bumps_epoch: bool,
        partitions: &[PartitionId],
    ) -> Option<PartitionResults> {
        if leader == self.metadata.broker_id() {
            return Some(self.write_all(marker, bumps_epoch, partitions).await);
        }
        let request = WriteMarkersRequest {
            cluster_id: self.metadata.image().id().map(Into::into),
            producer_id: marker.producer_id,
            producer_epoch: marker.producer_epoch.into(),
            is_commit: marker.is_commit,
            coordinator_epoch: marker.coordinator_epoch,
            bumps_epoch,
            partitions: partitions.iter().map(|&id| id.into()).collect(),
        };
        self.peers
            .write(leader, partitions.len(), |mut client| async move {
                client.write_markers(request).await
            })
            .await
    }

    pub(crate) async fn serve(
        &self,
        request: WriteMarkersRequest,
    ) -> Result<PartitionErrorCodes, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        let marker = TransactionMarker {
            producer_id: request.producer_id,
            producer_epoch: decode_producer_epoch(request.producer_epoch)?,
            is_commit: request.is_commit,
            coordinator_epoch: request.coordinator_epoch,
        };
        let partitions: Vec<PartitionId> = request.partitions.into_iter().map(Into::into).collect();
        Ok(encode_results(self.write_all(marker, request.bumps_epoch, &partitions).await))
    }

    async fn write_all(
        &self,
        marker: TransactionMarker,
        bumps_epoch: bool,
        partitions: &[PartitionId],
    ) -> PartitionResults {
        let mut writes = Vec::new();
        for &id in partitions {
            writes.push(self.write(id, marker, bumps_epoch));
        }
        join_all(writes)
            .await
            .into_iter()
            .map(|result| result.map_err(|error| error.code))
            .collect()
    }

    /// Appends the marker to a partition that this broker leads, and waits until it is committed.
    pub async fn write(
        &self,
        id: PartitionId,
        marker: TransactionMarker,
        bumps_epoch: bool,
    ) -> Result<(), ApiError> {
        let replica = self.replicas.get(id).ok_or(Code::NotLeaderOrFollower)?;
        if self
            .metadata
            .image()
            .topic(id.topic)
            .is_some_and(|topic| &*topic.name == TRANSACTIONS_TOPIC)
        {
            return Err(Code::InvalidTopicException.into());
        }
        self.write_if(&replica, marker, |serving| serving.check_marker(marker, bumps_epoch)).await
    }

    /// Appends the marker if `check` allows it under the replica's lock, and waits until it is committed.
    pub(super) async fn write_if(
        &self,
        replica: &Arc<LocalReplica>,
        marker: TransactionMarker,
        check: impl FnOnce(ServingReplica<'_>) -> Result<(), ReplicaError>,
    ) -> Result<(), ApiError> {
        let (image, id) = (self.metadata.image(), replica.id());
        let committed = if image.topic(id.topic).is_some_and(|topic| &*topic.name == OFFSETS_TOPIC)
        {
            // The group coordinator must see the marker in its place among the coordinator's own writes.
            let partition = self.groups.for_partition(&image, id).ok_or(ReplicaError::NotLeader)?;
            let append = partition.request("", Access::Any, |coordinator, _| {
                let committed = self.append(replica, marker, check)?;
                coordinator.handle_marker(marker.producer_id, marker.is_commit);
                Ok::<_, ReplicaError>(committed)
            });
            append.await??
        } else {
            self.append(replica, marker, check)?
        };
        Ok(committed.await.unwrap_or(Err(ReplicaError::NotLeader))?)
    }

    fn append(
        &self,
        replica: &Arc<LocalReplica>,
        marker: TransactionMarker,
        check: impl FnOnce(ServingReplica<'_>) -> Result<(), ReplicaError>,
    ) -> Result<oneshot::Receiver<Result<(), ReplicaError>>, ReplicaError> {
        let (now, timestamp) = (self.clock.now(), self.clock.timestamp());
        let (waiter, committed) = oneshot::channel();
        replica.with(|replica| {
            check(replica.serving(None)?)?;
            let batch = marker.to_batch(timestamp);
            let size_bytes = batch.header().size_bytes;
            let produce =
                Produce { batch, acks: Acks::All(waiter), deadline: now + COMMIT_TIMEOUT };
            self.disk.append(size_bytes, || replica.handle_produce(produce, now, timestamp))?;
            Ok(committed)
        })
    }
}

pub(super) fn decode_producer_epoch(epoch: i32) -> Result<i16, Status> {
    epoch.try_into().map_err(|_| Status::invalid_argument("the producer's epoch is out of range"))
}
