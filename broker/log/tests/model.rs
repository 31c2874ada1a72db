//! A model of a log as a plain list of batches, which computes every result from scratch.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;
use millrace_log::{AppendError, Log, LogError, ReadOutcome, TimestampAndOffset, TimestampQuery};

use crate::fixture::{END, NOW, checked, read_all, records};

pub(crate) const PRODUCERS: i64 = 3;

#[derive(Clone, Debug, Default)]
pub(crate) struct Model {
    /// The log was last emptied at this offset.
    pub(crate) origin: Offset,
    /// These are all batches since then, including those that retention has removed.
    pub(crate) batches: Vec<Batch>,
    pub(crate) start: Offset,
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub(crate) header: BatchHeader,
    pub(crate) bytes: Bytes,
    pub(crate) timestamps: Vec<i64>,
}

#[derive(Debug, PartialEq, Eq)]
enum ProbeResult {
    Accepted,
    Duplicate(Offset, Offset),
    Expected(i32),
    Fenced,
}

impl Model {
    pub(crate) fn end(&self) -> Offset {
        self.batches.last().map_or(self.origin, |batch| batch.header.end_offset())
    }

    pub(crate) fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.batches.last().map(|batch| batch.header.leader_epoch)
    }

    pub(crate) fn truncate(&mut self, to: Offset) {
        if to < self.start {
            *self = Model::empty_at(to);
        }
        self.batches.retain(|batch| batch.header.end_offset() <= to);
    }

    pub(crate) fn empty_at(start: Offset) -> Model {
        Model { origin: start, batches: Vec::new(), start }
    }

    /// Returns the producer's epoch and next sequence number.
    pub(crate) fn producer(&self, id: i64) -> Option<(i16, i32)> {
        self.sent_by(id).next().map(|last| (last.producer_epoch, last.last_sequence() + 1))
    }

    /// Returns the headers of the producer's batches, newest first.
    fn sent_by(&self, id: i64) -> impl Iterator<Item = &BatchHeader> {
        self.batches
            .iter()
            .rev()
            .map(|batch| &batch.header)
            .filter(move |header| header.producer_id == id)
    }

    fn between(&self, from: Offset, below: Offset) -> impl Iterator<Item = &Batch> {
        let inside = move |end| from < end && end <= below;
        self.batches.iter().filter(move |batch| inside(batch.header.end_offset()))
    }

    pub(crate) fn assert_matches(&self, log: &mut Log) {
        assert_eq!((log.first_stored_offset(), log.end_offset()), (self.start, self.end()));
        let bytes: Vec<_> = self.between(self.start, END).map(|batch| &batch.bytes[..]).collect();
        let bytes = bytes.concat();
        assert_eq!(log.size_bytes(), bytes.len() as u64);
        assert!(read_all(log).unwrap() == bytes, "the batches differ");
        self.assert_epochs(log);
        (0..PRODUCERS).for_each(|id| self.assert_producer(log, id));
    }

    fn assert_epochs(&self, log: &Log) {
        assert_eq!(log.last_epoch(), self.last_epoch());
        assert_eq!(log.epoch_at(self.end()), None);
        for Batch { header, .. } in self.between(self.start, END) {
            assert_eq!(log.epoch_at(header.base_offset), Some(header.leader_epoch));
            assert_eq!(log.epoch_at(header.last_offset()), Some(header.leader_epoch));
        }
        let oldest =
            self.between(self.origin, self.start).last().map(|batch| batch.header.leader_epoch);
        let headers = self.batches.iter().map(|batch| batch.header);
        let known: Vec<_> = headers.filter(|header| Some(header.leader_epoch) >= oldest).collect();
        for asked in (-1..=self.last_epoch().map_or(0, |last| last.0 + 1)).map(LeaderEpoch) {
            let epochs = known.iter().map(|header| header.leader_epoch);
            let epoch = epochs.filter(|epoch| *epoch <= asked).max();
            let next = known.iter().find(|header| header.leader_epoch > asked);
            let end = next.map_or(self.end(), |header| header.base_offset);
            assert_eq!(log.end_offset_for_epoch(asked), (epoch, end), "the end of epoch {asked}");
        }
    }

    fn assert_producer(&self, log: &mut Log, id: i64) {
        let Some((epoch, next)) = self.producer(id) else {
            return assert_eq!(probe(log, id, 0, 12345, 1), ProbeResult::Accepted);
        };
        assert_eq!(probe(log, id, epoch, next, 1), ProbeResult::Accepted);
        assert_eq!(probe(log, id, epoch, next + 1, 1), ProbeResult::Expected(next));
        for (age, sent) in self.sent_by(id).take(6).enumerate() {
            let expected = match age {
                _ if sent.producer_epoch < epoch => ProbeResult::Fenced,
                0..5 => ProbeResult::Duplicate(sent.base_offset, sent.end_offset()),
                _ => ProbeResult::Expected(next),
            };
            let count = sent.record_count as usize;
            assert_eq!(probe(log, id, sent.producer_epoch, sent.base_sequence, count), expected);
        }
    }

    pub(crate) fn assert_read(&self, log: &Log, from: Offset, below: Offset, max_bytes: usize) {
        for at_least_one in [false, true] {
            let ReadOutcome { bytes, end_offset: end } =
                log.plan_read(from, below, max_bytes, at_least_one).run().unwrap();
            let (mut rest, mut reached) = (&bytes[..], from);
            for (number, batch) in self.between(from, below).enumerate() {
                let size_bytes = bytes.len() - rest.len() + batch.bytes.len();
                let fits = size_bytes <= max_bytes || number == 0 && at_least_one;
                // A segment may end before any batch but the first.
                if !fits || number > 0 && rest.is_empty() {
                    break;
                }
                rest = rest.strip_prefix(&batch.bytes[..]).expect("the next batch is due");
                reached = batch.header.end_offset();
            }
            assert_eq!((rest.len(), end), (0, reached));
        }
    }

    pub(crate) fn assert_search(&self, log: &Log, target: Timestamp, below: Offset) {
        let all: Vec<_> = (self.between(self.start, below))
            .flat_map(|Batch { header, timestamps, .. }| {
                (0..).zip(timestamps).map(|(delta, &timestamp)| TimestampAndOffset {
                    offset: header.base_offset + delta,
                    timestamp: Timestamp(timestamp),
                    leader_epoch: header.leader_epoch,
                })
            })
            .collect();
        let first_from = |least| all.iter().copied().find(|record| record.timestamp >= least);
        let greatest = all.iter().map(|record| record.timestamp).max();
        let search = |search| log.plan_search(search, below).run().unwrap();
        assert_eq!(search(TimestampQuery::AtOrAfter(target)), first_from(target));
        assert_eq!(search(TimestampQuery::MaxTimestamp), greatest.and_then(first_from));
    }
}

/// Tests a sequence number without appending. A batch that passes the producer checks is then
/// rejected for its leader epoch.
fn probe(log: &mut Log, id: i64, epoch: i16, sequence: i32, count: usize) -> ProbeResult {
    let batch = checked(records(&vec![0; count], 0).producer(id, epoch, sequence));
    match log.append(batch, LeaderEpoch(-1), NOW) {
        Ok(original) if original.bytes.is_none() => {
            ProbeResult::Duplicate(original.base_offset, original.end_offset)
        }
        Err(AppendError::OutOfOrderSequence { expected, .. }) => ProbeResult::Expected(expected),
        Err(AppendError::StaleProducerEpoch { .. }) => ProbeResult::Fenced,
        Err(AppendError::Log(LogError::BadBatches(_))) => ProbeResult::Accepted,
        other => panic!("unexpected {other:?}"),
    }
}
