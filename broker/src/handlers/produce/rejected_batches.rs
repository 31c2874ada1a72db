//! What a rejected batch means for the batches that its producer has pipelined behind it.
//!
//! - A log accepts any sequence number from a producer that it does not know, although it may only have
//!   forgotten the producer. The batch behind a rejected one could therefore overtake the retry.
//! - A batch behind one that got a retriable error is out of order. If librdkafka is told so, it starts a
//!   new epoch, in which it repeats batches that are already stored. So the batch gets the same retriable error.
//! - librdkafka may also send a batch to a new leader just before it retries the batch that the old leader
//!   failed. The new leader has seen no rejection, so it first makes the producer retry.

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;
use millrace_kafka_wire::batch::BatchHeader;
use millrace_kafka_wire::request::TopicRef;
use millrace_replica::ServingReplica;

use crate::handlers::lookup;

const MAX_REJECTIONS: usize = 1024;
/// A producer may have five batches in flight, so this many can be behind one of them.
const MAX_PIPELINED: u8 = 4;
/// This is twice what a producer may have in flight. A gap that outlasts these retries is real.
const MAX_FORCED_RETRIES: u8 = 10;
const EARLY_MESSAGE: &str = "an earlier batch of its producer has not reached this new leader yet";

/// For each producer and partition of one connection, the first rejection since a batch was accepted.
/// The oldest entry comes first.
#[derive(Debug, Default)]
pub(crate) struct RejectedBatches(Vec<Rejection>);

#[derive(Debug)]
struct Rejection {
    batch: IdempotentBatch,
    error: ApiError,
    /// How many later batches have been given this error.
    repeats: u8,
    /// How often an out-of-order batch has been given a retriable error because of a leader change.
    forced_retries: u8,
}

#[derive(Debug)]
pub(super) struct IdempotentBatch {
    key: ProducerPartition,
    epoch: i16,
    sequence: i32,
}

#[derive(Debug, PartialEq, Eq)]
struct ProducerPartition {
    producer_id: i64,
    index: i32,
    topic: TopicRef,
}

impl IdempotentBatch {
    pub(super) fn of(
        header: &BatchHeader,
        topic: &TopicRef,
        index: i32,
    ) -> Option<IdempotentBatch> {
        if !header.has_producer_id() || !lookup::is_retainable(topic) {
            return None;
        }
        let key =
            ProducerPartition { producer_id: header.producer_id, index, topic: topic.clone() };
        Some(IdempotentBatch { key, epoch: header.producer_epoch, sequence: header.base_sequence })
    }

    /// Returns whether the batch is beyond all that the log has from its producer, while the producer's
    /// batches in flight may still include one that an earlier leader failed.
    pub(super) fn skips_leader_change(&self, serving: &ServingReplica<'_>) -> bool {
        serving.log.producer(self.key.producer_id).is_some_and(|known| {
            known.oldest_end_offset <= serving.epoch_start_offset
                && (known.epoch, known.last_sequence) < (self.epoch, self.sequence)
        })
    }
}

impl Rejection {
    fn precedes(&self, batch: &IdempotentBatch) -> bool {
        self.batch.epoch == batch.epoch && self.batch.sequence < batch.sequence
    }
}

impl RejectedBatches {
    /// Returns whether `batch` is behind a rejected batch that is its producer's first, or that will be retried.
    pub(super) fn has_rejected_predecessor(&self, batch: &IdempotentBatch) -> bool {
        let Some(position) = self.position(batch) else { return false };
        let rejection = &self.0[position];
        rejection.precedes(batch)
            && (rejection.batch.sequence == 0 || rejection.error.code.is_retriable())
    }

    /// Records a batch's result, and returns the result to give to the producer. `is_early` says whether
    /// an out-of-order batch [skips a leader change](IdempotentBatch::skips_leader_change).
    pub(super) fn record_result<T>(
        &mut self,
        batch: Option<IdempotentBatch>,
        result: Result<T, ApiError>,
        is_early: impl FnOnce(&IdempotentBatch) -> bool,
    ) -> Result<T, ApiError> {
        let Some(batch) = batch else { return result };
        let earlier = self.position(&batch).map(|position| self.0.remove(position));
        let Err(mut error) = result else { return result };
        let is_out_of_order = error.code == Code::OutOfOrderSequenceNumber;
        let forced_retries = earlier.as_ref().map_or(0, |earlier| earlier.forced_retries);
        // Without room to count the retries, they would never run out.
        let may_force_retry = forced_retries < MAX_FORCED_RETRIES && self.0.len() < MAX_REJECTIONS;
        let rejection = match earlier.filter(|earlier| earlier.precedes(&batch)) {
            _ if is_out_of_order && may_force_retry && is_early(&batch) => {
                error = ApiError::new(Code::NotEnoughReplicas, EARLY_MESSAGE);
                let forced_retries = forced_retries + 1;
                Rejection { batch, error: error.clone(), repeats: 0, forced_retries }
            }
            Some(ahead)
                if is_out_of_order
                    && ahead.error.code.is_retriable()
                    && ahead.repeats < MAX_PIPELINED =>
            {
                error = ahead.error.clone();
                Rejection { repeats: ahead.repeats + 1, ..ahead }
            }
            Some(ahead) => ahead,
            None => {
                // No budget covers what is kept here, and only retriable errors are repeated.
                let error = ApiError { invalid_records: None, ..error.clone() };
                Rejection { batch, error, repeats: 0, forced_retries }
            }
        };
        if self.0.len() == MAX_REJECTIONS {
            self.0.remove(0);
        }
        self.0.push(rejection);
        Err(error)
    }

    fn position(&self, batch: &IdempotentBatch) -> Option<usize> {
        self.0.iter().position(|rejection| rejection.batch.key == batch.key)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::TopicName;
    use millrace_ids::{Timestamp, TopicId};
    use millrace_kafka_wire::batch::BatchBuilder;

    use super::*;

    fn batch_of(producer_id: i64, epoch: i16, sequence: i32) -> IdempotentBatch {
        let key = ProducerPartition { producer_id, index: 0, topic: TopicRef::Id(TopicId(1)) };
        IdempotentBatch { key, epoch, sequence }
    }

    #[test]
    fn batches_behind_one_that_will_be_retried_are_not_called_out_of_order() {
        let mut rejected = RejectedBatches::default();
        let mut record = |sequence, code: Option<Code>| {
            let batch = batch_of(7, 0, sequence);
            let result = code.map_or(Ok(()), |code| Err(code.into()));
            rejected.record_result(Some(batch), result, |_| false).err().map(|error| error.code)
        };
        let (full, gap) = (Some(Code::KafkaStorageError), Some(Code::OutOfOrderSequenceNumber));
        assert_eq!(record(10, full), full);
        assert_eq!(
            [11, 12, 13, 14, 15].map(|sequence| record(sequence, gap)),
            [full, full, full, full, gap]
        );
        assert_eq!(
            [record(10, full), record(11, gap), record(10, None), record(12, gap)],
            [full, full, None, gap]
        );
        let too_large = Some(Code::MessageTooLarge);
        assert_eq!([record(11, too_large), record(12, gap)], [too_large, gap]);
    }

    #[test]
    fn a_gap_is_reported_in_the_end_however_many_producers_share_the_connection() {
        for producers in [1, MAX_REJECTIONS as i64, MAX_REJECTIONS as i64 + 1] {
            let mut rejected = RejectedBatches::default();
            let is_reported = |id| {
                let batch = batch_of(id, 0, 5);
                let gap = Err::<(), _>(Code::OutOfOrderSequenceNumber.into());
                let result = rejected.record_result(Some(batch), gap, |_| true);
                result.is_err_and(|error| error.code == Code::OutOfOrderSequenceNumber)
            };
            assert!(
                (0..=MAX_FORCED_RETRIES).flat_map(|_| 0..producers).any(is_reported),
                "of {producers}"
            );
        }
    }

    #[test]
    fn a_name_that_no_topic_can_have_is_not_kept() {
        let batch = BatchBuilder::new().producer(7, 0, 0).record(Timestamp(0), None, None).build();
        let header = BatchHeader::parse(&batch).unwrap();
        let named = |length| TopicRef::Name(TopicName("t".repeat(length).into()));
        assert_eq!(
            [249, 256].map(|length| IdempotentBatch::of(&header, &named(length), 0).is_some()),
            [true, false]
        );
    }

    #[test]
    fn no_batch_overtakes_one_that_will_be_retried_even_if_the_log_has_forgotten_its_producer() {
        let sent = |epoch, sequence| batch_of(7, epoch, sequence);
        let mut rejected = RejectedBatches::default();
        _ = rejected.record_result::<()>(
            Some(sent(0, 10)),
            Err(Code::NotEnoughReplicas.into()),
            |_| false,
        );
        let behind = [sent(0, 11), sent(0, 10), sent(1, 11)]
            .map(|batch| rejected.has_rejected_predecessor(&batch));
        assert_eq!(behind, [true, false, false]);
    }
}
