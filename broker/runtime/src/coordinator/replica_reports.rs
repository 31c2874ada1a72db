//! Sends the replicas' ISR changes and failures to the coordinator, in batches, until it has stored them.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::PartitionId;
use millrace_replica::IsrChange;
use millrace_rpc::proto::{
    AlterPartitionRequest, ReportFailedReplicasRequest, alter_partition_request,
};
use millrace_runtime::Runtime;

use super::channel::{CoordinatorChannel, CoordinatorClient, RETRY_PAUSE};
use crate::metadata_cache::MetadataCache;
use crate::replica::{PendingPartitions, Replicas};

/// A disk that fails every rebuild at once must not have the metadata rewritten in a tight loop.
const PAUSE_BEFORE_REBUILD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct ReplicaReporter {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) replicas: Arc<Replicas>,
}

impl ReplicaReporter {
    /// This is Kafka's AlterPartition.
    pub(crate) async fn send_isr_changes(self, pending: Arc<PendingPartitions>) {
        loop {
            let partitions = pending.take().await.into_iter();
            let changes: Vec<_> =
                partitions.filter_map(|id| Some((id, self.pending_isr_change(id)?))).collect();
            if changes.is_empty() {
                continue;
            }
            if let from @ Some(_) = self.metadata.identity() {
                let isr_changes =
                    changes.iter().map(|(id, change)| encode_isr_change(*id, change)).collect();
                let request = AlterPartitionRequest { from, isr_changes };
                let call = |mut client: CoordinatorClient, request| async move {
                    client.propose_in_sync(request).await
                };
                self.coordinator.change_metadata(request, call).await;
            }
            let is_still_pending = |(id, sent): &(PartitionId, IsrChange)| {
                self.pending_isr_change(*id).as_ref() == Some(sent)
            };
            let undecided: Vec<_> =
                changes.into_iter().filter(is_still_pending).map(|(id, _)| id).collect();
            if !undecided.is_empty() {
                self.retry(&pending, undecided).await;
            }
        }
    }

    pub(crate) async fn send_failures(self, pending: Arc<PendingPartitions>) {
        loop {
            let failed = pending.take().await;
            let from = self.metadata.identity();
            let request = ReportFailedReplicasRequest {
                from,
                partitions: failed.iter().map(|&id| id.into()).collect(),
            };
            let call = |mut client: CoordinatorClient, request| async move {
                client.report_failed_replicas(request).await
            };
            if from.is_none() || !self.coordinator.change_metadata(request, call).await {
                self.retry(&pending, failed).await;
                continue;
            }
            self.runtime.sleep(PAUSE_BEFORE_REBUILD).await;
            for replica in failed.into_iter().filter_map(|id| self.replicas.get(id)) {
                replica.with(|replica| replica.handle_failure_stored(self.runtime.now()));
            }
        }
    }

    fn pending_isr_change(&self, partition: PartitionId) -> Option<IsrChange> {
        self.replicas.get(partition)?.with(|replica| replica.pending_isr_change().cloned())
    }

    async fn retry(
        &self,
        pending: &PendingPartitions,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) {
        self.runtime.sleep(RETRY_PAUSE).await;
        partitions.into_iter().for_each(|partition| pending.insert(partition));
    }
}

fn encode_isr_change(
    partition: PartitionId,
    change: &IsrChange,
) -> alter_partition_request::IsrChange {
    let isr = change.isr.iter().map(|(broker, epoch)| alter_partition_request::Replica {
        broker: broker.0,
        broker_epoch: epoch.0,
    });
    alter_partition_request::IsrChange {
        partition: Some(partition.into()),
        leader_epoch: change.leader_epoch.0,
        partition_epoch: change.partition_epoch.0,
        isr: isr.collect(),
    }
}
