//! Produce.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::messages::{ApiKey, ProduceResponse};
use millrace_ids::{Moment, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    BatchHeader, BatchLimits, CheckedBatch, Codec, MAX_DECOMPRESSED_BYTES,
    decompression_memory_bytes,
};
use millrace_kafka_wire::compression::THREAD_DECOMPRESSION_BYTES;
use millrace_kafka_wire::request::{ProducePartition, ProduceRequest, ProduceTopic, TopicRef};
use millrace_log::AppendError;
use millrace_metadata::access::{Operation, QuotaType};
use millrace_metadata::settings::is_internal_topic;
use millrace_replica::{Acks, Produce, ReplicaError, ServingReplica, VerificationGuard};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::caller::Caller;
use super::codes::Failure;
use super::refusals::{Refusals, Sent};
use super::transactions::writes::{FIRST_VERSION_THAT_ADDS, producer_of};
use super::{lookup, millis};
use crate::hosted::Hosted;
use crate::metrics::Failing;
use crate::node::Node;

const MAX_TURN: Duration = Duration::from_millis(2);
const STRAY_BATCH: &str = "the batch is transactional, and the request is not, or is another's";
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_LEADERS: i16 = 10;
/// As in Kafka. From it a producer can tell whether retention has made the log forget it.
const TOLD_WITH_LOG_START: [Code; 6] = [
    Code::InvalidTxnState,
    Code::InvalidRecord,
    Code::InvalidTimestamp,
    Code::OutOfOrderSequenceNumber,
    Code::InvalidProducerEpoch,
    Code::NotEnoughReplicas,
];

/// A request whose batches are appended or refused, and may still wait for their replicas.
#[derive(Debug)]
pub(super) struct Produced {
    topics: Vec<(TopicRef, Vec<(i32, Outcome)>)>,
    start: Moment,
    pub(super) throttle_ms: i32,
}

type Outcome = Result<Written, Failure>;

#[derive(Debug)]
struct Written {
    base: Offset,
    log_start: Offset,
    append_time: Option<Timestamp>,
    /// Nothing, for a duplicate.
    stored_bytes: usize,
    pending: Option<oneshot::Receiver<Result<(), ReplicaError>>>,
}

/// What the partitions of one request have in common.
struct Terms {
    version: i16,
    acks: i16,
    now: Moment,
    wall: Timestamp,
    deadline: Moment,
    /// The size of a request that was too large for memory, and so has come without its records.
    oversized_bytes: Option<usize>,
}

/// What is known of one batch from outside it.
struct Admission {
    /// A producer that the log does not know must start at sequence 0.
    must_begin: bool,
    /// Present if the batch is part of the request's transaction.
    pass: Option<Result<Option<VerificationGuard>, Failure>>,
    /// The memory that decompressing it may take.
    working_bytes: usize,
}

pub(super) async fn append(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: ProduceRequest,
    frame_bytes: usize,
    refusals: &mut Refusals,
) -> Produced {
    let start = node.clock.now();
    let admitted = super::transactions::writes::admit(node, caller, version, &request).await;
    let (denied, passes) = (admitted.as_ref().err().copied(), admitted.unwrap_or_default());
    let (state, now, wall) = (node.state(), node.clock.now(), node.clock.wall());
    let has_transaction = request.transactional_id.is_some();
    // As librdkafka sends them. KafkaJS may lose records when only part of a request is retried.
    let is_one_batch = matches!(&request.topics[..], [topic] if topic.partitions.len() == 1);
    let deadline = now + millis(request.timeout_ms);
    let oversized_bytes = (frame_bytes > node.memory.max_request_bytes()).then_some(frame_bytes);
    let terms = Terms { version, acks: request.acks, now, wall, deadline, oversized_bytes };
    let (mut topics, mut stored_bytes, mut last_yield) = (Vec::new(), 0, now);
    for ProduceTopic { topic: named, partitions } in request.topics {
        let topic =
            denied.map_or_else(|| lookup::allowed(&state, caller, Operation::Write, &named), Err);
        let named = lookup::detach(&named);
        let topic = topic.and_then(|it| {
            (!is_internal_topic(&it.name)).then_some(it).ok_or(Code::InvalidTopicException)
        });
        let mut outcomes = Vec::with_capacity(partitions.len());
        for ProducePartition { index, records } in partitions {
            let header = records.as_deref().and_then(|bytes| BatchHeader::parse(bytes).ok());
            let stray = (!has_transaction
                && header.as_ref().is_some_and(BatchHeader::is_transactional))
            .then(stray_batch);
            let working_bytes = header
                .as_ref()
                .zip(records.as_deref())
                .map_or(0, |(header, bytes)| decompression_memory_bytes(header, bytes));
            let decompression = match working_bytes {
                ..=THREAD_DECOMPRESSION_BYTES => None,
                _ => Some(node.pools.decompression.acquire(working_bytes).await),
            };
            let batch = header.and_then(|header| Sent::of(&header, &named, index));
            let outcome = stray
                .map_or_else(|| Ok(lookup::replica(node, topic, index)?), Err)
                .and_then(|hosted| {
                    let pass = passes.get(&hosted.id()).cloned();
                    let must_begin = batch.as_ref().is_some_and(|it| refusals.is_behind_one(it))
                        || (pass.is_some() && version >= FIRST_VERSION_THAT_ADDS);
                    append_one(
                        node,
                        &hosted,
                        &terms,
                        records,
                        Admission { must_begin, pass, working_bytes },
                    )
                });
            drop(decompression);
            let outcome = refusals.review(batch, outcome, |batch| {
                let skips = |it: ServingReplica<'_>| batch.skips_a_change_of_leader(&it);
                is_one_batch
                    && lookup::replica(node, topic, index).is_ok_and(|hosted| {
                        hosted.with(node, |replica| replica.serving(None).is_ok_and(skips))
                    })
            });
            stored_bytes += outcome.as_ref().map_or(0, |written| written.stored_bytes);
            outcomes.push((index, outcome));
            // Batches that inflate a thousandfold must not keep the thread from everything else.
            if node.clock.now().since(last_yield) > MAX_TURN {
                tokio::task::yield_now().await;
                last_yield = node.clock.now();
            }
        }
        topics.push((named, outcomes));
    }
    if stored_bytes > 0 {
        node.tails.charge_rest_of_request(frame_bytes.saturating_sub(stored_bytes));
    }
    Produced { topics, start, throttle_ms: 0 }
}

fn append_one(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    terms: &Terms,
    records: Option<BytesMut>,
    admission: Admission,
) -> Outcome {
    let (waiter, pending) = oneshot::channel();
    let acks = match terms.acks {
        0 => Acks::None,
        1 => Acks::Leader(waiter),
        -1 => Acks::All(waiter),
        other => return Err(Failure::new(Code::InvalidRequiredAcks, format!("acks is {other}"))),
    };
    if let Some(size_bytes) = terms.oversized_bytes {
        let max_bytes = node.memory.max_request_bytes();
        let problem = format!(
            "the request has {size_bytes} bytes, and the broker's memory limit allows {max_bytes}"
        );
        return Err(Failure::new(Code::MessageTooLarge, problem));
    }
    let records =
        records.ok_or_else(|| Failure::new(Code::InvalidRecord, "the records are null"))?;
    let (settings, log_start) = hosted.with(node, |replica| {
        replica
            .serving(None)
            .map(|serving| (replica.view().settings, serving.log.log_start_offset()))
    })?;
    // A batch that asks for more history than there is memory may still be small enough not to use it.
    let max_working_bytes = node.memory.max_working_bytes();
    let max_inflated_bytes = match admission.working_bytes > max_working_bytes {
        true => max_working_bytes.min(MAX_DECOMPRESSED_BYTES),
        false => MAX_DECOMPRESSED_BYTES,
    };
    let limits = BatchLimits {
        max_batch_bytes: settings.max_message_bytes,
        max_decompressed_bytes: max_inflated_bytes,
        now: terms.wall,
        timestamp_before_max_ms: settings.timestamp_before_max_ms,
        timestamp_after_max_ms: settings.timestamp_after_max_ms,
        log_append_time: settings.log_append_time,
        require_keys: settings.compaction.is_some(),
        allow_zstd: terms.version >= FIRST_VERSION_WITH_ZSTD,
    };
    // Outside the lock: this is most of the work.
    let mut batch = CheckedBatch::check(records, &limits)?;
    if batch.header().codec != Codec::None && batch.largest_key_bytes() > max_working_bytes {
        let problem =
            format!("the broker's memory limit allows a compressed key {max_working_bytes} bytes");
        return Err(Failure::new(Code::MessageTooLarge, problem));
    }
    if let Some(codec) = settings.codec_id.and_then(Codec::from_id) {
        batch = batch
            .recompress(codec, settings.max_message_bytes.min(node.memory.max_request_bytes()))?;
    }
    let producer = batch.header().is_transactional().then(|| producer_of(batch.header()));
    let pass = match admission.pass {
        None if producer.is_some() => return Err(stray_batch()),
        pass => pass.transpose()?.flatten(),
    };
    let BatchHeader { producer_id, base_sequence: received, size_bytes, record_count, .. } =
        *batch.header();
    if !node.room.take(size_bytes) {
        return Err(Failure::new(Code::KafkaStorageError, "the broker's volume is full"));
    }
    let produce = Produce { batch, acks, deadline: terms.deadline };
    let appended = hosted.with(node, |replica| {
        if let Some(producer) = producer {
            replica.serving(None)?.check_verification_guard(pass, producer.id, producer.epoch)?;
        }
        if admission.must_begin
            && received != 0
            && !replica.serving(None)?.log.knows_producer(producer_id)
        {
            let early = AppendError::OutOfOrderSequence { producer_id, expected: 0, received };
            return Err(Failure::from(ReplicaError::from(early)));
        }
        Ok(node
            .disk
            .append(size_bytes, || replica.handle_produce(produce, terms.now, terms.wall))?)
    })?;
    let append_time = settings.log_append_time.then_some(appended.max_timestamp);
    let stored_bytes = appended.bytes.map_or(0, |bytes| bytes.len());
    if stored_bytes > 0 {
        hosted.traffic.produced_records.add(record_count as u64);
        hosted.traffic.produced_bytes.add(stored_bytes as u64);
    }
    Ok(Written {
        base: appended.base_offset,
        log_start,
        append_time,
        stored_bytes,
        pending: Some(pending),
    })
}

fn stray_batch() -> Failure {
    Failure::new(Code::TransactionalIdAuthorizationFailed, STRAY_BATCH)
}

impl Produced {
    pub(super) fn partition_count(&self) -> usize {
        self.topics.iter().map(|(_, partitions)| partitions.len()).sum()
    }

    pub(super) fn first_failure(&self) -> Option<Code> {
        let mut outcomes = self.topics.iter().flat_map(|(_, partitions)| partitions);
        outcomes.find_map(|(_, outcome)| Some(outcome.as_ref().err()?.code))
    }

    /// Counts the request, once its outcomes are final.
    pub(super) fn report(&self, node: &Node) {
        let requests = &node.metrics.requests;
        requests.note_answer(ApiKey::Produce, node.clock.now().since(self.start));
        requests.note_throttle(QuotaType::Produce, self.throttle_ms);
        let outcomes = self.topics.iter().flat_map(|(_, partitions)| partitions);
        for failure in outcomes.filter_map(|(_, outcome)| outcome.as_ref().err()) {
            requests.note_code(Failing::Produce, failure.code.code());
        }
    }

    /// Nothing is lost if the future is dropped. Replicas answer by the request's timeout.
    pub(super) async fn await_outcomes(&mut self) {
        for (_, outcome) in self.topics.iter_mut().flat_map(|(_, partitions)| partitions) {
            let Ok(written) = outcome else { continue };
            let Some(pending) = &mut written.pending else { continue };
            match pending.await.unwrap_or(Err(ReplicaError::NotLeader)) {
                Ok(()) => written.pending = None,
                Err(error) => *outcome = Err(error.into()),
            }
        }
    }

    pub(super) fn into_response(
        self,
        node: &Arc<Node>,
        caller: &Caller,
        version: i16,
    ) -> ProduceResponse {
        let mut leaders = BTreeSet::new();
        let topics =
            self.topics.into_iter().filter(|(_, it)| !it.is_empty()).map(|(named, partitions)| {
                let mut partitions: Vec<_> =
                    partitions.into_iter().map(partition_response).collect();
                for partition in partitions.iter_mut().filter(|it| it.error_code != 0) {
                    let (state, is_misdirected) =
                        (node.state(), partition.error_code == Code::NotLeaderOrFollower.code());
                    if TOLD_WITH_LOG_START.iter().any(|code| code.code() == partition.error_code) {
                        let hosted =
                            lookup::replica(node, lookup::topic(&state, &named), partition.index);
                        let floor = hosted
                            .ok()
                            .and_then(|it| it.with(node, |it| Some(it.log()?.log_start_offset())));
                        partition.log_start_offset = floor.map_or(-1, |floor| floor.0);
                    }
                    let leader = lookup::leader(node, &state, &named, partition.index)
                        .filter(|_| is_misdirected);
                    if let Some((leader, epoch)) =
                        leader.filter(|_| version >= FIRST_VERSION_WITH_LEADERS)
                    {
                        leaders.insert(leader);
                        partition.current_leader = LeaderIdAndEpoch::default()
                            .with_leader_id(leader.0.into())
                            .with_leader_epoch(epoch.0);
                    }
                }
                let topic = TopicProduceResponse::default().with_partition_responses(partitions);
                match named {
                    TopicRef::Name(name) => topic.with_name(name),
                    TopicRef::Id(id) => topic.with_topic_id(Uuid::from_u128(id.0)),
                }
            });
        let response = ProduceResponse::default()
            .with_responses(topics.collect())
            .with_throttle_time_ms(self.throttle_ms);
        let endpoints = leaders
            .into_iter()
            .filter_map(|it| lookup::endpoint(&node.state(), caller, it))
            .map(|it| {
                NodeEndpoint::default()
                    .with_node_id(it.broker.0.into())
                    .with_host(it.host.into())
                    .with_port(it.port.into())
                    .with_rack(it.rack.map(Into::into))
            });
        response.with_node_endpoints(endpoints.collect())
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
