//! DeleteRecords: raises the log start offsets of partitions that this broker leads.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::MIN_ADMIN_TIMEOUT;
use millrace_ids::{Moment, Offset};
use millrace_metadata::Topic;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::is_internal_topic;
use millrace_replica::ReplicaError;
use tokio::sync::oneshot;

use super::handlers::TopicHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;
use crate::handlers::timeouts::from_millis;

/// As the requested offset, this deletes all records below the high watermark.
const HIGH_WATERMARK: i64 = -1;

struct PendingDeletion {
    log_start_offset: Offset,
    completed: oneshot::Receiver<Result<(), ReplicaError>>,
}

/// A topic's name, and each requested partition's index with its deletion.
type TopicDeletions = (TopicName, Vec<(i32, Result<PendingDeletion, ApiError>)>);

impl TopicHandlers {
    pub(crate) async fn delete_records(
        &self,
        call: Call<'_>,
        request: DeleteRecordsRequest,
    ) -> DeleteRecordsResponse {
        let mut topics = Vec::new();
        // A request may name a partition any number of times, but the audit log names it once.
        let mut audited = BTreeSet::new();
        for (name, deletions) in self.start_deletions(call.caller, request) {
            let mut partitions = Vec::new();
            for (index, deletion) in deletions {
                let result = wait_for_deletion(deletion).await;
                if result.is_ok() && audited.insert((name.clone(), index)) {
                    call.caller.audit_change(
                        &result,
                        format_args!("deleted records of partition {index} of {:?}", name.as_str()),
                    );
                }
                let (error_code, _) = code_and_message(&result);
                partitions.push(
                    DeleteRecordsPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(error_code)
                        .with_low_watermark(result.map_or(-1, |offset| offset.0)),
                );
            }
            topics.push(
                DeleteRecordsTopicResult::default().with_name(name).with_partitions(partitions),
            );
        }
        DeleteRecordsResponse::default().with_topics(topics)
    }

    /// Starts all deletions before any is awaited, so that they run concurrently.
    fn start_deletions(
        &self,
        caller: &Caller,
        request: DeleteRecordsRequest,
    ) -> Vec<TopicDeletions> {
        let image = self.metadata.image();
        let deadline = self.clock.now() + from_millis(request.timeout_ms).max(MIN_ADMIN_TIMEOUT);
        let topics = request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()).map(
            |requested| {
                let authorization = caller.authorize_topic(Operation::Delete, &requested.name);
                let topic =
                    authorization.and_then(|()| lookup::topic_by_name(&image, &requested.name));
                let deletions = requested.partitions.iter().map(|partition| {
                    (partition.partition_index, self.start_deletion(topic, partition, deadline))
                });
                (requested.name, deletions.collect())
            },
        );
        topics.collect()
    }

    fn start_deletion(
        &self,
        topic: Result<&Topic, Code>,
        requested: &DeleteRecordsPartition,
        deadline: Moment,
    ) -> Result<PendingDeletion, ApiError> {
        if is_internal_topic(&topic?.name) {
            return Err(Code::InvalidTopicException.into());
        }
        let below = (requested.offset != HIGH_WATERMARK).then_some(Offset(requested.offset));
        lookup::replica(&self.replicas, topic, requested.partition_index)?.with(|replica| {
            replica.serving(None)?;
            if !replica.view().settings.has_delete_policy {
                return Err(Code::PolicyViolation.into());
            }
            let (waiter, completed) = oneshot::channel();
            let log_start_offset =
                replica.handle_delete_records(below, waiter, deadline, self.clock.now())?;
            Ok(PendingDeletion { log_start_offset, completed })
        })
    }
}

/// Returns the new log start offset.
async fn wait_for_deletion(
    deletion: Result<PendingDeletion, ApiError>,
) -> Result<Offset, ApiError> {
    let PendingDeletion { log_start_offset, completed } = deletion?;
    completed.await.unwrap_or(Err(ReplicaError::NotLeader))?;
    Ok(log_start_offset)
}
