//! A Produce request between its appends and its response.

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;
use millrace_ids::{Moment, Offset, Timestamp};
use millrace_kafka_wire::request::TopicRef;
use millrace_replica::ReplicaError;
use tokio::sync::oneshot;

/// A request whose batches are appended or rejected, and may still wait for their replicas.
#[derive(Debug)]
pub(crate) struct PendingProduce {
    /// Each topic has the result for each partition index, in the order of the request.
    pub(super) topics: Vec<(TopicRef, Vec<(i32, AppendResult)>)>,
    /// The number of invalid records that the results name.
    pub(super) named_records: usize,
    pub(super) start: Moment,
    pub(crate) throttle_ms: i32,
}

pub(super) type AppendResult = Result<AppendedBatch, ApiError>;

#[derive(Debug)]
pub(super) struct AppendedBatch {
    pub(super) base_offset: Offset,
    pub(super) log_start_offset: Offset,
    pub(super) log_append_time: Option<Timestamp>,
    /// This is 0 for a duplicate.
    pub(super) stored_bytes: usize,
    /// This is `None` once the replicas have acknowledged the batch.
    pub(super) ack: Option<oneshot::Receiver<Result<(), ReplicaError>>>,
}

impl PendingProduce {
    /// Returns the number of partitions and invalid records that the response will list.
    pub(crate) fn entry_count(&self) -> usize {
        let partition_counts = self.topics.iter().map(|(_, partitions)| partitions.len());
        partition_counts.sum::<usize>() + self.named_records
    }

    pub(crate) fn first_error(&self) -> Option<Code> {
        self.errors().next()
    }

    pub(super) fn errors(&self) -> impl Iterator<Item = Code> {
        let results = self.topics.iter().flat_map(|(_, partitions)| partitions);
        results.filter_map(|(_, result)| result.as_ref().err()).map(|error| error.code)
    }

    /// Waits until all results are final, which is by the request's timeout at the latest. Nothing is lost
    /// if the future is dropped.
    pub(crate) async fn wait_for_acks(&mut self) {
        for (_, result) in self.topics.iter_mut().flat_map(|(_, partitions)| partitions) {
            let Ok(appended) = result else { continue };
            let Some(ack) = &mut appended.ack else { continue };
            match ack.await.unwrap_or(Err(ReplicaError::NotLeader)) {
                Ok(()) => appended.ack = None,
                Err(error) => *result = Err(error.into()),
            }
        }
    }
}
