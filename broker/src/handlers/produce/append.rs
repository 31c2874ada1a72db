//! Checks one batch, and appends it to its partition's log.

use std::sync::Arc;

use bytes::BytesMut;
use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::memory::MemoryBudgets;
use millrace_broker_runtime::replica::LocalReplica;
use millrace_broker_runtime::storage::{DiskIo, FreeSpace};
use millrace_broker_runtime::{ApiError, BrokerClock};
use millrace_ids::{Moment, Timestamp};
use millrace_kafka_wire::batch::{
    BatchError, BatchHeader, BatchLimits, CheckedBatch, Codec, MAX_DECOMPRESSED_BYTES,
};
use millrace_log::AppendError;
use millrace_metadata::settings::TopicSettings;
use millrace_replica::{Acks, Produce, ReplicaError};
use tokio::sync::oneshot;

use super::pending::{AppendResult, AppendedBatch};
use super::verification::{Verification, outside_transaction_error, producer_of};

const FIRST_VERSION_WITH_ZSTD: i16 = 7;

pub(super) struct Appender {
    pub(super) clock: Arc<BrokerClock>,
    pub(super) memory: MemoryBudgets,
    pub(super) disk: Arc<DiskIo>,
    pub(super) free_space: Arc<FreeSpace>,
}

/// What the batches of one request have in common.
pub(super) struct RequestParameters {
    pub(super) version: i16,
    pub(super) acks: i16,
    pub(super) now: Moment,
    pub(super) timestamp: Timestamp,
    pub(super) deadline: Moment,
    /// A frame that is too large for the broker's memory has come without its records.
    pub(super) frame_bytes: usize,
}

/// One partition's records, and what the request and the connection know about them.
pub(super) struct IncomingBatch {
    pub(super) records: Option<BytesMut>,
    /// If the log does not know the producer, the batch must have the sequence number 0.
    pub(super) requires_first_sequence: bool,
    /// This is present if the batch is part of the request's transaction.
    pub(super) verification: Option<Verification>,
    /// The memory that decompressing the batch may take.
    pub(super) decompression_bytes: usize,
}

impl Appender {
    pub(super) fn append(
        &self,
        replica: &Arc<LocalReplica>,
        request: &RequestParameters,
        incoming: IncomingBatch,
    ) -> AppendResult {
        let (waiter, ack) = oneshot::channel();
        let acks = match request.acks {
            0 => Acks::None,
            1 => Acks::Leader(waiter),
            -1 => Acks::All(waiter),
            other => {
                return Err(ApiError::new(Code::InvalidRequiredAcks, format!("acks is {other}")));
            }
        };
        self.check_request_size(request.frame_bytes)?;
        let Some(records) = incoming.records else {
            return Err(ApiError::new(Code::InvalidRecord, "the records are null"));
        };
        let (settings, log_start_offset) = replica.with(|replica| {
            let log_start_offset = replica.serving(None)?.log.log_start_offset();
            if replica.view().is_read_only {
                return Err(ReplicaError::ReadOnly);
            }
            Ok::<_, ReplicaError>((replica.view().settings, log_start_offset))
        })?;
        // This is most of the work, so it runs outside the replica's lock.
        let batch = self.check_batch(records, &settings, request, incoming.decompression_bytes)?;

        let header = batch.header();
        let transactional_producer = header.is_transactional().then(|| producer_of(header));
        let guard = match incoming.verification {
            Some(verification) => verification?,
            None if transactional_producer.is_some() => return Err(outside_transaction_error()),
            None => None,
        };
        let BatchHeader { producer_id, base_sequence, size_bytes, record_count, .. } = *header;
        if !self.free_space.try_take(size_bytes) {
            return Err(ApiError::new(Code::KafkaStorageError, "the broker's volume is full"));
        }
        let produce = Produce { batch, acks, deadline: request.deadline };
        let appended = replica.with(|replica| {
            if let Some(producer) = transactional_producer {
                replica.serving(None)?.check_verification_guard(
                    guard,
                    producer.id,
                    producer.epoch,
                )?;
            }
            if incoming.requires_first_sequence
                && base_sequence != 0
                && !replica.serving(None)?.log.knows_producer(producer_id)
            {
                let error = AppendError::OutOfOrderSequence {
                    producer_id,
                    expected: 0,
                    received: base_sequence,
                };
                return Err(ReplicaError::from(error));
            }
            let append = || replica.handle_produce(produce, request.now, request.timestamp);
            self.disk.append(size_bytes, append)
        })?;

        let stored_bytes = appended.bytes.map_or(0, |bytes| bytes.len());
        if stored_bytes > 0 {
            replica.traffic().produced_records.add(record_count as u64);
            replica.traffic().produced_bytes.add(stored_bytes as u64);
        }
        Ok(AppendedBatch {
            base_offset: appended.base_offset,
            log_start_offset,
            log_append_time: settings.log_append_time.then_some(appended.max_timestamp),
            stored_bytes,
            ack: Some(ack),
        })
    }

    fn check_request_size(&self, size_bytes: usize) -> Result<(), ApiError> {
        let max_bytes = self.memory.max_request_bytes();
        if size_bytes <= max_bytes {
            return Ok(());
        }
        let message = format!(
            "the request has {size_bytes} bytes, and the broker's memory limit allows {max_bytes}"
        );
        Err(ApiError::new(Code::MessageTooLarge, message))
    }

    /// Validates the batch, and recompresses it if the topic asks for another codec.
    fn check_batch(
        &self,
        records: BytesMut,
        settings: &TopicSettings,
        request: &RequestParameters,
        decompression_bytes: usize,
    ) -> Result<CheckedBatch, ApiError> {
        // A batch that declares a larger window than there is memory may still be too small to fill it.
        let memory_bytes = self.memory.max_decompression_bytes();
        let max_decompressed_bytes = match decompression_bytes > memory_bytes {
            true => memory_bytes.min(MAX_DECOMPRESSED_BYTES),
            false => MAX_DECOMPRESSED_BYTES,
        };
        let limits = BatchLimits {
            max_batch_bytes: settings.max_message_bytes,
            max_decompressed_bytes,
            now: request.timestamp,
            timestamp_before_max_ms: settings.timestamp_before_max_ms,
            timestamp_after_max_ms: settings.timestamp_after_max_ms,
            log_append_time: settings.log_append_time,
            require_keys: settings.compaction.is_some(),
            allow_zstd: request.version >= FIRST_VERSION_WITH_ZSTD,
        };
        let batch = match CheckedBatch::check(records, &limits) {
            // A producer gives up a batch with an invalid timestamp, and this clock may be the wrong one.
            Err(BatchError::InvalidRecords(invalid))
                if invalid.has_invalid_timestamp() && self.clock.is_unconfirmed() =>
            {
                let message = "the broker does not know the cluster's time yet";
                return Err(ApiError::new(Code::NotEnoughReplicas, message));
            }
            checked => checked?,
        };
        if batch.header().codec != Codec::None && batch.largest_key_bytes() > memory_bytes {
            let message =
                format!("the broker's memory limit allows a compressed key {memory_bytes} bytes");
            return Err(ApiError::new(Code::MessageTooLarge, message));
        }
        let Some(codec) = settings.codec_id.and_then(Codec::from_id) else { return Ok(batch) };
        let max_bytes = settings.max_message_bytes.min(self.memory.max_request_bytes());
        Ok(batch.recompress(codec, max_bytes)?)
    }
}
