//! The Produce handler. It authorizes each topic, and appends the request's batches one after the other.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{ApiKey, ProduceResponse};
use millrace_broker_runtime::replica::{Replicas, TailCache};
use millrace_broker_runtime::{ApiError, BrokerClock, BrokerRuntime, MetadataCache};
use millrace_kafka_wire::batch::{BatchHeader, MAX_NAMED_RECORDS, decompression_memory_bytes};
use millrace_kafka_wire::compression::THREAD_DECOMPRESSION_BYTES;
use millrace_kafka_wire::request::{ProducePartition, ProduceRequest, ProduceTopic, TopicRef};
use millrace_metadata::access::{Operation, QuotaType};
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{ClusterState, Topic};

use super::append::{Appender, IncomingBatch, RequestParameters};
use super::pending::PendingProduce;
use super::rejected_batches::{IdempotentBatch, RejectedBatches};
use super::response::build_response;
use super::verification::{
    FIRST_VERSION_THAT_ADDS_PARTITIONS, ProduceVerifier, outside_transaction_error,
};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::{lookup, timeouts};
use crate::memory::Budget;
use crate::metrics::{ErrorSource, RequestMetrics};

/// Batches that decompress to a thousand times their size must not keep the thread from other tasks.
const YIELD_AFTER: Duration = Duration::from_millis(2);

pub(crate) struct ProduceHandler {
    clock: Arc<BrokerClock>,
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
    tail_cache: Arc<TailCache>,
    decompression_budget: Budget,
    verifier: ProduceVerifier,
    appender: Appender,
    metrics: Arc<RequestMetrics>,
}

impl ProduceHandler {
    pub(crate) fn new(
        broker: &BrokerRuntime,
        decompression_budget: Budget,
        metrics: Arc<RequestMetrics>,
    ) -> ProduceHandler {
        let foundation = &broker.foundation;
        ProduceHandler {
            clock: foundation.clock.clone(),
            metadata: foundation.metadata.clone(),
            replicas: foundation.replicas.clone(),
            tail_cache: foundation.tail_cache.clone(),
            decompression_budget,
            verifier: ProduceVerifier {
                metadata: foundation.metadata.clone(),
                replicas: foundation.replicas.clone(),
                verifier: broker.coordinators.verifier.clone(),
            },
            appender: Appender {
                clock: foundation.clock.clone(),
                memory: foundation.memory,
                disk: foundation.disk.clone(),
                free_space: foundation.free_space.clone(),
            },
            metrics,
        }
    }

    /// Appends or rejects each batch. It does not wait for the replicas.
    pub(crate) async fn append(
        &self,
        call: Call<'_>,
        request: ProduceRequest,
        frame_bytes: usize,
        rejected: &mut RejectedBatches,
    ) -> PendingProduce {
        let start = self.clock.now();
        let verified = self.verifier.verify(call, &request).await;
        let (image, now) = (self.metadata.image(), self.clock.now());
        let parameters = RequestParameters {
            version: call.version,
            acks: request.acks,
            now,
            timestamp: self.clock.timestamp(),
            deadline: now + timeouts::from_millis(request.timeout_ms),
            frame_bytes,
        };
        let has_transaction = request.transactional_id.is_some();
        let adds_partitions = call.version >= FIRST_VERSION_THAT_ADDS_PARTITIONS;
        // librdkafka sends one batch per request. KafkaJS sends several, and may lose records if only
        // a part of its request is retried.
        let is_single_batch = matches!(&request.topics[..], [topic] if topic.partitions.len() == 1);

        let (mut topics, mut stored_bytes, mut last_yield) = (Vec::new(), 0, now);
        let mut named_records = 0;
        for ProduceTopic { topic: requested, partitions } in request.topics {
            let topic = match &verified {
                Ok(_) => writable_topic(&image, call.caller, &requested),
                Err(code) => Err(*code),
            };
            let requested = lookup::detach(&requested);
            let mut results = Vec::with_capacity(partitions.len());
            for ProducePartition { index, records } in partitions {
                let bytes = records.as_deref().unwrap_or_default();
                let header = BatchHeader::parse(bytes).ok();
                let header = header.as_ref();
                let decompression_bytes =
                    header.map_or(0, |header| decompression_memory_bytes(header, bytes));
                let decompression_reservation = match decompression_bytes {
                    ..=THREAD_DECOMPRESSION_BYTES => None,
                    _ => Some(self.decompression_budget.reserve(decompression_bytes).await),
                };
                let batch =
                    header.and_then(|header| IdempotentBatch::of(header, &requested, index));
                let result = match lookup::replica(&self.replicas, topic, index) {
                    _ if !has_transaction && header.is_some_and(BatchHeader::is_transactional) => {
                        Err(outside_transaction_error())
                    }
                    Err(code) => Err(code.into()),
                    Ok(replica) => {
                        let verifications = verified.as_ref().ok();
                        let verification = verifications.and_then(|all| all.get(&replica.id()));
                        let requires_first_sequence = (verification.is_some() && adds_partitions)
                            || batch
                                .as_ref()
                                .is_some_and(|batch| rejected.has_rejected_predecessor(batch));
                        let incoming = IncomingBatch {
                            records,
                            requires_first_sequence,
                            verification: verification.cloned(),
                            decompression_bytes,
                        };
                        self.appender.append(&replica, &parameters, incoming)
                    }
                };
                drop(decompression_reservation);
                let mut result = rejected.record_result(batch, result, |batch| {
                    is_single_batch && self.skips_leader_change(topic, index, batch)
                });
                if let Err(ApiError { invalid_records: Some(invalid), .. }) = &mut result {
                    invalid.truncate(MAX_NAMED_RECORDS.saturating_sub(named_records));
                    named_records += invalid.records().len();
                }
                stored_bytes += result.as_ref().map_or(0, |appended| appended.stored_bytes);
                results.push((index, result));
                if self.clock.now().since(last_yield) > YIELD_AFTER {
                    tokio::task::yield_now().await;
                    last_yield = self.clock.now();
                }
            }
            topics.push((requested, results));
        }
        if stored_bytes > 0 {
            self.tail_cache.charge_rest_of_request(frame_bytes.saturating_sub(stored_bytes));
        }
        PendingProduce { topics, named_records, start, throttle_ms: 0 }
    }

    /// This must be called once for each request, when its results are final.
    pub(crate) fn record_metrics(&self, request: &PendingProduce) {
        self.metrics.record_duration(ApiKey::Produce, self.clock.now().since(request.start));
        self.metrics.record_throttle(QuotaType::Produce, request.throttle_ms);
        for code in request.errors() {
            self.metrics.record_error_code(ErrorSource::Produce, code.code());
        }
    }

    pub(crate) fn respond(&self, call: Call<'_>, request: PendingProduce) -> ProduceResponse {
        build_response(&self.metadata, &self.replicas, call, request)
    }

    fn skips_leader_change(
        &self,
        topic: Result<&Topic, Code>,
        index: i32,
        batch: &IdempotentBatch,
    ) -> bool {
        let Ok(replica) = lookup::replica(&self.replicas, topic, index) else { return false };
        replica.with(|replica| {
            replica.serving(None).is_ok_and(|serving| batch.skips_leader_change(&serving))
        })
    }
}

fn writable_topic<'a>(
    image: &'a ClusterState,
    caller: &Caller,
    requested: &TopicRef,
) -> Result<&'a Topic, Code> {
    let topic = lookup::authorized_topic(image, caller, Operation::Write, requested)?;
    if is_internal_topic(&topic.name) { Err(Code::InvalidTopicException) } else { Ok(topic) }
}
