//! Produce.

use std::sync::Arc;

use bytes::BytesMut;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceResponse, TopicName};
use millrace_cluster::{Moment, Offset, Timestamp};
use millrace_replica::{Acks, Produce, ReplicaError};
use millrace_wire::batch::{CheckedBatch, Limits};
use millrace_wire::request::{ProduceRequest, TopicRef};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::codes::Failure;
use super::{lookup, millis};
use crate::hosted::Hosted;
use crate::node::Node;

/// What a compressed batch may inflate to. It is checked as a stream, so this bounds time alone.
const MAX_INFLATED_BYTES: usize = 256 << 20;
const FIRST_VERSION_WITH_ZSTD: i16 = 7;

/// A request whose batches are appended or refused, and may still wait for their replicas.
#[derive(Debug)]
pub(super) struct Produced(Vec<(TopicRef, Vec<(i32, Outcome)>)>);

type Outcome = Result<Written, Failure>;

#[derive(Debug)]
struct Written {
    base: Offset,
    log_start: Offset,
    append_time: Option<Timestamp>,
    pending: Option<oneshot::Receiver<Result<(), ReplicaError>>>,
}

/// What the partitions of one request have in common.
struct Terms {
    version: i16,
    acks: i16,
    now: Moment,
    wall: Timestamp,
    deadline: Moment,
}

pub(super) fn append(
    node: &Arc<Node>,
    version: i16,
    request: ProduceRequest,
    frame_bytes: usize,
) -> Produced {
    let (state, now, wall) = (node.state(), node.clock.now(), node.clock.wall());
    let deadline = now + millis(request.timeout_ms);
    let terms = Terms { version, acks: request.acks, now, wall, deadline };
    let mut rest_bytes = frame_bytes;
    let topics = request.topics.into_iter().map(|named| {
        let topic = lookup::topic(&state, &named.topic);
        let partitions = named.partitions.into_iter().map(|partition| {
            let size_bytes = partition.records.as_ref().map_or(0, BytesMut::len);
            let outcome = lookup::replica(node, topic, partition.index)
                .map_err(Failure::from)
                .and_then(|hosted| append_one(node, &hosted, &terms, partition.records))
                .inspect(|_| rest_bytes -= size_bytes);
            (partition.index, outcome)
        });
        (detach(named.topic), partitions.collect())
    });
    let produced = Produced(topics.collect());
    if rest_bytes < frame_bytes {
        node.tails.charge_rest_of_request(rest_bytes);
    }
    produced
}

/// A name as parsed shares the request's buffer, and would keep it until the answer.
fn detach(topic: TopicRef) -> TopicRef {
    match topic {
        TopicRef::Name(name) => TopicRef::Name(TopicName(name.to_string().into())),
        TopicRef::Id(_) => topic,
    }
}

fn append_one(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    terms: &Terms,
    records: Option<BytesMut>,
) -> Outcome {
    let (waiter, pending) = oneshot::channel();
    let acks = match terms.acks {
        0 => Acks::None,
        1 => Acks::Leader(waiter),
        -1 => Acks::All(waiter),
        other => return Err(Failure::new(Code::InvalidRequiredAcks, format!("acks is {other}"))),
    };
    let records =
        records.ok_or_else(|| Failure::new(Code::InvalidRecord, "the records are null"))?;
    let (settings, log_start) = hosted.with(node, |replica| {
        replica.serving(None).map(|serving| (replica.view().settings, serving.log.start_offset()))
    })?;
    let limits = Limits {
        max_batch_bytes: settings.max_message_bytes,
        max_inflated_bytes: MAX_INFLATED_BYTES,
        now: terms.wall,
        timestamp_before_max_ms: settings.timestamp_before_max_ms,
        timestamp_after_max_ms: settings.timestamp_after_max_ms,
        log_append_time: settings.log_append_time,
        require_keys: false,
        allow_zstd: terms.version >= FIRST_VERSION_WITH_ZSTD,
    };
    // Outside the lock: this is most of the work.
    let batch = CheckedBatch::check(records, &limits)?;
    if batch.header().is_transactional() {
        return Err(Failure::new(Code::InvalidTxnState, "transactions are not supported"));
    }
    let produce = Produce { batch, acks, deadline: terms.deadline };
    let appended = hosted.with(node, |replica| {
        node.disk.append(|| replica.handle_produce(produce, terms.now, terms.wall))
    })?;
    let append_time = settings.log_append_time.then_some(appended.max_timestamp);
    Ok(Written { base: appended.base, log_start, append_time, pending: Some(pending) })
}

impl Produced {
    pub(super) fn first_failure(&self) -> Option<Code> {
        let mut outcomes = self.0.iter().flat_map(|(_, partitions)| partitions);
        outcomes.find_map(|(_, outcome)| Some(outcome.as_ref().err()?.code))
    }

    /// Nothing is lost if the future is dropped. Replicas answer by the request's timeout.
    pub(super) async fn await_outcomes(&mut self) {
        for (_, outcome) in self.0.iter_mut().flat_map(|(_, partitions)| partitions) {
            let Ok(written) = outcome else { continue };
            let Some(pending) = &mut written.pending else { continue };
            match pending.await.unwrap_or(Err(ReplicaError::NotLeader)) {
                Ok(()) => written.pending = None,
                Err(error) => *outcome = Err(error.into()),
            }
        }
    }

    pub(super) fn into_response(self) -> ProduceResponse {
        let topics = self.0.into_iter().map(|(named, partitions)| {
            let partitions = partitions.into_iter().map(partition_response).collect();
            let topic = TopicProduceResponse::default().with_partition_responses(partitions);
            match named {
                TopicRef::Name(name) => topic.with_name(name),
                TopicRef::Id(id) => topic.with_topic_id(Uuid::from_u128(id.0)),
            }
        });
        ProduceResponse::default().with_responses(topics.collect())
    }
}

fn partition_response((index, outcome): (i32, Outcome)) -> PartitionProduceResponse {
    let response = PartitionProduceResponse::default().with_index(index);
    match outcome {
        Ok(written) => response
            .with_base_offset(written.base.0)
            .with_log_start_offset(written.log_start.0)
            .with_log_append_time_ms(written.append_time.map_or(-1, |time| time.0)),
        Err(Failure { code, message, record }) => {
            let message = message.map(Into::into);
            let at_fault = record.map(|record| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(record)
                    .with_batch_index_error_message(message.clone())
            });
            response
                .with_error_code(code.code())
                .with_base_offset(-1)
                .with_record_errors(at_fault.into_iter().collect())
                .with_error_message(message)
        }
    }
}
