//! What replicas ask of the coordinator, gathered into few calls and repeated until it is heard.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use millrace_ids::{MetadataSequence, Offset, PartitionId};
use millrace_rpc::proto::alter_partition_request::{IsrChange, Replica};
use millrace_rpc::proto::{
    AlterPartitionRequest, ReportFailedReplicasRequest, ReportLostRecordsRequest, StoredResponse,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::{Response, Status};

use super::Client;
use super::membership::{CALL_TIMEOUT, RETRY_PAUSE};
use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Reports {
    pub(crate) proposals: Pending,
    pub(crate) failures: Pending,
}

#[derive(Debug, Default)]
pub(crate) struct Pending {
    partitions: Mutex<BTreeSet<PartitionId>>,
    added: Notify,
}

impl Pending {
    pub(crate) fn insert(&self, partition: PartitionId) {
        self.partitions.lock().insert(partition);
        self.added.notify_one();
    }

    async fn take(&self) -> BTreeSet<PartitionId> {
        self.added.notified().await;
        mem::take(&mut self.partitions.lock())
    }

    async fn retry(&self, partitions: impl IntoIterator<Item = PartitionId>) {
        sleep(RETRY_PAUSE).await;
        partitions.into_iter().for_each(|partition| self.insert(partition));
    }
}

pub(crate) async fn send_proposals(node: Arc<Node>) {
    let pending = &node.reports.proposals;
    let open_proposal =
        |id| node.replica(id)?.with(&node, |replica| replica.pending_isr_change().cloned());
    loop {
        let partitions = pending.take().await.into_iter();
        let open: Vec<_> = partitions.filter_map(|id| Some((id, open_proposal(id)?))).collect();
        if open.is_empty() {
            continue;
        }
        let proposals = open.iter().map(|(id, proposal)| IsrChange {
            partition: Some((*id).into()),
            leader_epoch: proposal.leader_epoch.0,
            partition_epoch: proposal.partition_epoch.0,
            isr: (proposal.isr.iter())
                .map(|(broker, epoch)| Replica { broker: broker.0, broker_epoch: epoch.0 })
                .collect(),
        });
        let from = node.member(&node.state());
        let request = AlterPartitionRequest { from, isr_changes: proposals.collect() };
        let propose = |mut client: Client| {
            let request = request.clone();
            async move { client.propose_in_sync(request).await }
        };
        if from.is_some() {
            is_in_effect(&node, node.coordinators.call(CALL_TIMEOUT, propose).await).await;
        }
        let unanswered: Vec<_> = (open.into_iter())
            .filter_map(|(id, sent)| (open_proposal(id)? == sent).then_some(id))
            .collect();
        if !unanswered.is_empty() {
            pending.retry(unanswered).await;
        }
    }
}

pub(crate) async fn send_failures(node: Arc<Node>) {
    let pending = &node.reports.failures;
    loop {
        let failed = pending.take().await;
        if failed.is_empty() {
            continue;
        }
        let from = node.member(&node.state());
        let partitions = failed.iter().map(|&id| id.into()).collect();
        let request = ReportFailedReplicasRequest { from, partitions };
        let report = |mut client: Client| {
            let request = request.clone();
            async move { client.report_failed_replicas(request).await }
        };
        if from.is_none()
            || !is_in_effect(&node, node.coordinators.call(CALL_TIMEOUT, report).await).await
        {
            pending.retry(failed).await;
            continue;
        }
        // A disk that fails every rebuild at once must not have the state rewritten in a tight loop.
        sleep(RETRY_PAUSE * 10).await;
        for hosted in failed.into_iter().filter_map(|id| node.replica(id)) {
            hosted.with(&node, |replica| replica.handle_failure_stored(node.clock.now()));
        }
    }
}

/// Reports that no replica has a sound copy of the offsets from `start` up to `end`. Returns whether
/// the coordinator has taken the report. Repeating it is harmless.
pub(crate) async fn report_lost_records(
    node: &Node,
    partition: PartitionId,
    start: Offset,
    end: Offset,
) -> bool {
    let request = ReportLostRecordsRequest {
        from: node.member(&node.state()),
        partition: Some(partition.into()),
        start_offset: start.0,
        end_offset: end.0,
    };
    let report = |mut client: Client| async move { client.report_lost_records(request).await };
    is_in_effect(node, node.coordinators.call(CALL_TIMEOUT, report).await).await
}

/// Waits a while for the state to show what the coordinator made of a call.
pub(crate) async fn is_in_effect(
    node: &Node,
    answer: Result<Response<StoredResponse>, Status>,
) -> bool {
    match answer.map(Response::into_inner) {
        Ok(StoredResponse { sequence }) => {
            timeout(CALL_TIMEOUT, node.await_sequence(MetadataSequence(sequence))).await.is_ok()
        }
        Err(status) => {
            tracing::debug!(%status, "the coordinator took no report");
            false
        }
    }
}
