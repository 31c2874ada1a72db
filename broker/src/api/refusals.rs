//! What a refused batch means for those that its producer has pipelined behind it.
//!
//! - A log takes any sequence number from a producer that it does not know, which it may only have
//!   forgotten. So the batch behind a refused one could overtake its retry.
//! - One behind a batch that was refused only for now is out of order. Told so, librdkafka starts a
//!   new epoch, in which it repeats batches that are stored. So it is told the same as that one.
//! - librdkafka may also send a batch to a new leader just before it takes back the one that the old
//!   leader failed. So the new leader, which saw no refusal, first has it try again.

use kafka_protocol::ResponseError as Code;
use millrace_kafka_wire::batch::BatchHeader;
use millrace_kafka_wire::request::TopicRef;
use millrace_replica::ServingReplica;

use super::codes::Failure;
use super::lookup;

const MAX_REFUSALS: usize = 1024;
/// Behind one batch, of the five that a producer may have in flight.
const MAX_PIPELINED: u8 = 4;
/// Twice what a producer may have in flight. A gap that outlasts them is real.
const MAX_EXCUSES: u8 = 10;
const EARLY: &str = "an earlier batch of its producer has not reached this new leader yet";

/// One connection's, for each producer and partition the first since a batch was taken.
#[derive(Debug, Default)]
pub(super) struct Refusals(Vec<Refusal>);

#[derive(Debug)]
struct Refusal {
    batch: Sent,
    failure: Failure,
    repeats: u8,
    excuses: u8,
}

/// An idempotent producer's batch.
#[derive(Debug)]
pub(super) struct Sent {
    flow: (i64, i32, TopicRef),
    epoch: i16,
    sequence: i32,
}

impl Sent {
    pub(super) fn of(header: &BatchHeader, topic: &TopicRef, index: i32) -> Option<Sent> {
        (header.has_producer_id() && lookup::is_small(topic)).then(|| Sent {
            flow: (header.producer_id, index, topic.clone()),
            epoch: header.producer_epoch,
            sequence: header.base_sequence,
        })
    }

    /// Whether it is past all that the log has of its producer, whose batches in flight may still
    /// include one that an earlier leader failed.
    pub(super) fn skips_a_change_of_leader(&self, serving: &ServingReplica<'_>) -> bool {
        serving.log.producer(self.flow.0).is_some_and(|known| {
            known.oldest_end_offset <= serving.epoch_start_offset
                && (known.epoch, known.last_sequence) < (self.epoch, self.sequence)
        })
    }
}

impl Refusal {
    fn precedes(&self, batch: &Sent) -> bool {
        self.batch.epoch == batch.epoch && self.batch.sequence < batch.sequence
    }
}

impl Refusals {
    /// Whether the batch is behind its producer's first, or behind one that will be retried.
    pub(super) fn is_behind_one(&self, batch: &Sent) -> bool {
        self.find(batch).map(|at| &self.0[at]).is_some_and(|it| {
            it.precedes(batch) && (it.batch.sequence == 0 || it.failure.code.is_retriable())
        })
    }

    /// Takes note of a batch's outcome, and returns the one to tell. `is_early` says whether a batch
    /// that is out of order [skips a change of leader](Sent::skips_a_change_of_leader).
    pub(super) fn review<T>(
        &mut self,
        batch: Option<Sent>,
        outcome: Result<T, Failure>,
        is_early: impl FnOnce(&Sent) -> bool,
    ) -> Result<T, Failure> {
        let Some(batch) = batch else { return outcome };
        let earlier = self.find(&batch).map(|at| self.0.remove(at));
        let Err(mut failure) = outcome else { return outcome };
        let is_out_of_order = failure.code == Code::OutOfOrderSequenceNumber;
        let excuses = earlier.as_ref().map_or(0, |it| it.excuses);
        // With no room to count them, they would never run out.
        let has_excuses = excuses < MAX_EXCUSES && self.0.len() < MAX_REFUSALS;
        let ahead = earlier.filter(|it| it.precedes(&batch));
        let refusal = match ahead {
            _ if is_out_of_order && has_excuses && is_early(&batch) => {
                failure = Failure::new(Code::NotEnoughReplicas, EARLY);
                Refusal { batch, failure: failure.clone(), repeats: 0, excuses: excuses + 1 }
            }
            Some(ahead)
                if is_out_of_order
                    && ahead.failure.code.is_retriable()
                    && ahead.repeats < MAX_PIPELINED =>
            {
                failure = ahead.failure.clone();
                Refusal { repeats: ahead.repeats + 1, ..ahead }
            }
            Some(ahead) => ahead,
            None => Refusal { batch, failure: failure.clone(), repeats: 0, excuses },
        };
        self.0.drain(..usize::from(self.0.len() == MAX_REFUSALS));
        self.0.push(refusal);
        Err(failure)
    }

    fn find(&self, batch: &Sent) -> Option<usize> {
        self.0.iter().position(|it| it.batch.flow == batch.flow)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::TopicName;
    use millrace_ids::{Timestamp, TopicId};
    use millrace_kafka_wire::batch::BatchBuilder;

    use super::*;

    #[test]
    fn batches_behind_one_that_will_be_retried_are_not_called_out_of_order() {
        let mut refusals = Refusals::default();
        let mut tell = |sequence, code: Option<Code>| {
            let batch = Sent { flow: (7, 0, TopicRef::Id(TopicId(1))), epoch: 0, sequence };
            let outcome = code.map_or(Ok(()), |code| Err(code.into()));
            refusals.review(Some(batch), outcome, |_| false).err().map(|failure| failure.code)
        };
        let (full, gap) = (Some(Code::KafkaStorageError), Some(Code::OutOfOrderSequenceNumber));
        assert_eq!(tell(10, full), full);
        assert_eq!([11, 12, 13, 14, 15].map(|it| tell(it, gap)), [full, full, full, full, gap]);
        assert_eq!(
            [tell(10, full), tell(11, gap), tell(10, None), tell(12, gap)],
            [full, full, None, gap]
        );
        let too_large = Some(Code::MessageTooLarge);
        assert_eq!([tell(11, too_large), tell(12, gap)], [too_large, gap]);
    }

    #[test]
    fn a_gap_is_told_in_the_end_however_many_producers_share_the_connection() {
        for producers in [1, MAX_REFUSALS as i64, MAX_REFUSALS as i64 + 1] {
            let mut refusals = Refusals::default();
            let is_told = |id| {
                let batch = Sent { flow: (id, 0, TopicRef::Id(TopicId(1))), epoch: 0, sequence: 5 };
                let gap = Err::<(), _>(Code::OutOfOrderSequenceNumber.into());
                let told = refusals.review(Some(batch), gap, |_| true);
                told.is_err_and(|it| it.code == Code::OutOfOrderSequenceNumber)
            };
            assert!((0..=MAX_EXCUSES).flat_map(|_| 0..producers).any(is_told), "of {producers}");
        }
    }

    #[test]
    fn a_name_that_no_topic_can_have_is_not_kept() {
        let batch = BatchBuilder::new().producer(7, 0, 0).record(Timestamp(0), None, None).build();
        let header = BatchHeader::parse(&batch).unwrap();
        let named = |length| TopicRef::Name(TopicName("t".repeat(length).into()));
        assert_eq!([249, 256].map(|it| Sent::of(&header, &named(it), 0).is_some()), [true, false]);
    }

    #[test]
    fn no_batch_overtakes_one_that_will_be_retried_even_if_the_log_has_forgotten_its_producer() {
        let sent =
            |epoch, sequence| Sent { flow: (7, 0, TopicRef::Id(TopicId(1))), epoch, sequence };
        let mut refusals = Refusals::default();
        _ = refusals
            .review::<()>(Some(sent(0, 10)), Err(Code::NotEnoughReplicas.into()), |_| false);
        let behind = [sent(0, 11), sent(0, 10), sent(1, 11)].map(|it| refusals.is_behind_one(&it));
        assert_eq!(behind, [true, false, false]);
    }
}
