//! DeleteRecords.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use millrace_ids::{Moment, Offset};
use millrace_metadata::Topic;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::is_internal_topic;
use millrace_replica::ReplicaError;
use tokio::sync::oneshot;

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::forward::MIN_TIMEOUT;
use super::{lookup, millis};
use crate::node::Node;

const ALL_COMMITTED: i64 = -1;

type Pending = (Offset, oneshot::Receiver<Result<(), ReplicaError>>);

pub(super) async fn delete(
    node: &Arc<Node>,
    caller: &Caller,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let (state, deadline) =
        (node.state(), node.clock.now() + millis(request.timeout_ms).max(MIN_TIMEOUT));
    let begun = request.topics.into_iter().filter(|it| !it.partitions.is_empty()).map(|asked| {
        let topic =
            caller.on_topic(Operation::Delete, &asked.name).and(lookup::named(&state, &asked.name));
        let partitions = asked
            .partitions
            .iter()
            .map(|it| (it.partition_index, begin(node, topic, it, deadline)));
        (partitions.collect::<Vec<_>>(), asked.name)
    });
    let (mut topics, mut noted) = (Vec::new(), HashSet::new());
    for (partitions, name) in begun.collect::<Vec<_>>() {
        let mut topic = DeleteRecordsTopicResult::default().with_name(name);
        for (index, begun) in partitions {
            let floor = async {
                let (floor, done) = begun?;
                done.await.unwrap_or(Err(ReplicaError::NotLeader))?;
                Ok(floor.0)
            }
            .await;
            // A request may name one partition any number of times.
            if floor.is_ok() && noted.insert((topic.name.clone(), index)) {
                let what =
                    format_args!("deleted records of partition {index} of {:?}", &**topic.name);
                caller.note_change(&floor, what);
            }
            let result = DeleteRecordsPartitionResult::default().with_partition_index(index);
            topic.partitions.push(
                result.with_error_code(error_of(&floor).0).with_low_watermark(floor.unwrap_or(-1)),
            );
        }
        topics.push(topic);
    }
    DeleteRecordsResponse::default().with_topics(topics)
}

fn begin(
    node: &Arc<Node>,
    topic: Result<&Topic, Code>,
    asked: &DeleteRecordsPartition,
    deadline: Moment,
) -> Result<Pending, Failure> {
    if is_internal_topic(&topic?.name) {
        return Err(Code::InvalidTopicException.into());
    }
    lookup::replica(node, topic, asked.partition_index)?.with(node, |replica| {
        replica.serving(None)?;
        if !replica.view().settings.has_delete_policy {
            return Err(Code::PolicyViolation.into());
        }
        let (waiter, done) = oneshot::channel();
        let below = (asked.offset != ALL_COMMITTED).then_some(Offset(asked.offset));
        Ok((replica.handle_delete_records(below, waiter, deadline, node.clock.now())?, done))
    })
}
