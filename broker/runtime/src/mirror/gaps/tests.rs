//! A copy follows a source that is written to and compacted between any two reads.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    BatchBuilder, BatchHeader, MirroredBatches, Record, TransactionMarker, rewrite,
};
use millrace_metadata::mirror::Problem;
use parking_lot::Mutex;

use super::keys::{Chunk, ChunkReader, KEY_OVERHEAD_BYTES, KeyedRecord, decode};
use super::plan::{Plan, Progress, has_gaps};
use super::planner::{OpenTransaction, PlanError, Planner};

const BATCHES_PER_READ: usize = 3;

/// A xorshift generator, so that a seed gives the same run each time.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 8) as usize % limit
    }
}

#[derive(Default)]
struct Log(Vec<(BatchHeader, Bytes)>);

/// The transactions of a log.
#[derive(Default)]
struct Transactions {
    /// The first offset of each open transaction, by producer.
    open: BTreeMap<i64, Offset>,
    /// The first offset, the producer and the offset of the marker.
    aborted: Vec<(Offset, i64, Offset)>,
}

fn marker(producer_id: i64, commits: bool) -> TransactionMarker {
    TransactionMarker { producer_id, producer_epoch: 0, is_commit: commits, coordinator_epoch: 0 }
}

impl Log {
    fn end(&self) -> Offset {
        self.0.last().map_or(Offset(0), |(header, _)| header.end_offset())
    }

    fn push(&mut self, batch: Bytes) {
        let header = BatchHeader::parse(&batch).unwrap();
        assert!(header.base_offset >= self.end());
        self.0.push((header, batch));
    }

    /// Each record is a key, and whether it has a value.
    fn write(&mut self, producer: Option<i64>, records: &[(u8, bool)]) {
        let mut builder = BatchBuilder::new();
        if let Some(producer) = producer {
            builder.producer(producer, 0, 0).transactional();
        }
        for &(key, has_value) in records {
            builder.record(Timestamp(1), Some(&[key]), has_value.then_some(b"value"));
        }
        self.push(builder.build_at(self.end(), LeaderEpoch(0)));
    }

    fn end_transaction(&mut self, producer: i64, commits: bool) {
        self.push(
            marker(producer, commits)
                .to_batch(Timestamp(1))
                .assign_offsets(self.end(), LeaderEpoch(0)),
        );
    }

    fn transactions(&self) -> Transactions {
        let mut found = Transactions::default();
        for (header, batch) in self.0.iter().filter(|(header, _)| header.is_transactional()) {
            let (producer, offset) = (header.producer_id, header.base_offset);
            if !header.is_control() {
                found.open.entry(producer).or_insert(offset);
            } else if let Some(first) = found.open.remove(&producer)
                && TransactionMarker::read(header, batch).is_some_and(|marker| !marker.is_commit)
            {
                found.aborted.push((first, producer, offset));
            }
        }
        found
    }

    fn stable_offset(&self) -> Offset {
        self.transactions().open.into_values().min().unwrap_or(self.end())
    }

    fn batches_from(&self, from: Offset) -> impl Iterator<Item = &(BatchHeader, Bytes)> {
        self.0.iter().filter(move |(header, _)| header.end_offset() > from)
    }

    fn chunk(&self, from: Offset, readable_end: Offset, count: usize) -> Chunk {
        let readable =
            self.batches_from(from).filter(|(header, _)| header.end_offset() <= readable_end);
        let bytes = Vec::from_iter(readable.take(count).flat_map(|(_, batch)| batch.to_vec()));
        let aborted = self.transactions().aborted.into_iter().filter(|&(.., end)| end >= from);
        let aborted = aborted.map(|(first, producer, _)| (first, producer)).collect();
        Chunk { batches: decode(&bytes, aborted).unwrap(), log_start: Offset(0), readable_end }
    }

    /// The last committed record of each key.
    fn last_records(&self) -> BTreeMap<Box<[u8]>, KeyedRecord> {
        let batches = self.chunk(Offset(0), self.stable_offset(), usize::MAX).batches;
        batches
            .into_iter()
            .flat_map(|batch| batch.records)
            .map(|record| (record.key.clone(), record))
            .collect()
    }

    /// What a consumer ends up with: the keys that have a value, and that value's offset.
    fn table(&self) -> Vec<(u8, i64)> {
        let values = self.last_records().into_values().filter(|record| !record.is_tombstone);
        values.map(|record| (record.key[0], record.offset.0)).collect()
    }

    /// Compacts as Kafka does. Tombstones and markers below `horizon` may go. Returns the next horizon.
    fn compact(&mut self, horizon: Offset, mut keeps_empty: impl FnMut() -> bool) -> Offset {
        let (last_records, below, end) = (self.last_records(), self.stable_offset(), self.end());
        let is_kept = |record: &Record<'_>| {
            let last = last_records.get(record.key.unwrap());
            last.is_some_and(|last| {
                last.offset == record.offset && !(last.is_tombstone && last.offset < horizon)
            })
        };
        let mut needs_marker = BTreeSet::new();
        for (header, batch) in std::mem::take(&mut self.0) {
            let mut keeps_marker = header.base_offset >= horizon;
            if header.is_control() {
                keeps_marker |= needs_marker.remove(&header.producer_id);
            } else if header.is_transactional() {
                needs_marker.insert(header.producer_id);
            }
            let keep = |record: &Record<'_>| match header.is_control() {
                _ if header.base_offset >= below => true,
                true => keeps_marker,
                false => is_kept(record),
            };
            let left = rewrite(&batch, header.codec, keep).unwrap().freeze();
            let is_empty = BatchHeader::parse(&left).unwrap().record_count == 0;
            if !is_empty || header.end_offset() == end || keeps_empty() {
                self.push(left);
            }
        }
        below
    }

    fn compact_fully(&mut self) {
        for _ in 0..3 {
            self.compact(self.end(), || false);
        }
    }
}

impl ChunkReader for Log {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        Ok(self.chunk(from, self.end(), BATCHES_PER_READ))
    }
}

struct Source {
    log: Log,
    random: Random,
    horizon: Offset,
    producer_count: usize,
    /// How many more steps the source takes, one at each read.
    steps_left: usize,
}

impl Source {
    fn idle(log: Log) -> Mutex<Source> {
        let (random, horizon) = (Random(1), Offset(0));
        Mutex::new(Source { log, random, horizon, producer_count: 0, steps_left: 0 })
    }

    fn step(&mut self) {
        let Source { log, random, .. } = self;
        let Some(left) = self.steps_left.checked_sub(1) else { return };
        self.steps_left = left;
        let producer =
            random.below(self.producer_count + 1).checked_sub(1).map(|index| index as i64);
        let open = log.transactions().open;
        match (random.below(8), producer) {
            _ if left == 0 => {
                open.into_keys().for_each(|producer| log.end_transaction(producer, true))
            }
            (0, _) => self.horizon = log.compact(self.horizon, || random.below(4) == 0),
            (1..4, Some(producer)) if open.contains_key(&producer) => {
                log.end_transaction(producer, random.below(2) == 0)
            }
            _ => {
                let count = 1 + random.below(3);
                let records = (0..count).map(|_| (random.below(16) as u8, random.below(3) > 0));
                log.write(producer, &Vec::from_iter(records));
            }
        }
    }
}

impl ChunkReader for Mutex<Source> {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        let mut source = self.lock();
        source.step();
        Ok(source.log.chunk(from, source.log.stable_offset(), BATCHES_PER_READ))
    }
}

async fn plan(source: &Mutex<Source>, copy: &Log, max_bytes: usize) -> Result<Plan, PlanError> {
    let open = copy.transactions().open.into_iter().map(|(producer, first)| OpenTransaction {
        first_offset: first,
        abort_marker: marker(producer, false),
        timestamp: Timestamp(1),
    });
    let (source_start, copy_end) = (Offset(0), copy.end());
    Planner { source, copy, source_start, copy_end, max_bytes }.plan(open.collect()).await
}

/// Copies as a leader does, until the source is idle and all is copied. `interrupt` says when
/// another leader takes over. Returns how many lost tombstones the plans had.
async fn catch_up(
    source: &Mutex<Source>,
    copy: &mut Log,
    max_bytes: usize,
    mut interrupt: impl FnMut(&mut Source) -> bool,
) -> Result<usize, PlanError> {
    let (mut planned, mut lost_count) = (None::<(Plan, Progress)>, 0);
    for _ in 0..10_000 {
        let (after, mut batches) = (copy.end(), MirroredBatches::default());
        {
            let mut source = source.lock();
            if source.steps_left == 0 && after == source.log.end() {
                return Ok(lost_count);
            }
            let is_interrupted = interrupt(&mut source);
            planned.take_if(|(plan, progress)| {
                is_interrupted || progress.is_exhausted || after >= plan.end
            });
            source.step();
            let fetched = source.log.batches_from(after).take(BATCHES_PER_READ);
            fetched.for_each(|(_, batch)| batches.push_checked(batch));
        }
        if has_gaps(after, &batches) {
            let Some((plan, progress)) = &mut planned else {
                let plan = match plan(source, copy, max_bytes).await {
                    // A gap reaches up to a transaction that is still open.
                    Err(PlanError::Unreadable(_)) => continue,
                    planned => planned?,
                };
                lost_count += plan.lost_tombstones.len();
                planned = Some((plan, Progress::default()));
                continue;
            };
            (batches, *progress) = plan.apply(*progress, after, &batches).unwrap();
        }
        batches.iter().for_each(|(_, batch)| copy.push(Bytes::copy_from_slice(batch)));
    }
    panic!("the copy does not catch up");
}

/// Returns the copy as it is now. The source then continues as `later` says, and is compacted.
fn lagging(mut log: Log, later: impl FnOnce(&mut Log)) -> (Mutex<Source>, Log) {
    let copy = Log(log.0.clone());
    later(&mut log);
    log.compact_fully();
    (Source::idle(log), copy)
}

#[tokio::test]
async fn a_copy_ends_up_with_the_keys_of_a_source_that_compacts_at_any_moment() {
    let (mut lost_count, mut stopped) = (0, Vec::new());
    for seed in 1..=200_u64 {
        let random = Random(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let (log, horizon, producer_count) = (Log::default(), Offset(0), seed as usize % 3);
        let source = Mutex::new(Source { log, random, horizon, producer_count, steps_left: 200 });
        let max_bytes = if seed % 2 == 0 { 1 << 20 } else { 6 * KEY_OVERHEAD_BYTES };
        let pause = |source: &mut Source| {
            if source.random.below(12) == 0 {
                (0..40).for_each(|_| source.step());
            }
            source.random.below(10) == 0
        };
        let mut copy = Log::default();
        let outcome = catch_up(&source, &mut copy, max_bytes, pause).await;
        let Ok(count) = outcome else {
            stopped.push(producer_count);
            continue;
        };
        lost_count += count;
        assert_eq!(copy.stable_offset(), copy.end(), "seed {seed}");
        assert_eq!(copy.table(), source.lock().log.table(), "seed {seed}");
    }
    // In one run, two transactions are open and a single free offset may have held either marker.
    assert_eq!(stopped, [2]);
    assert!(lost_count > 100, "only {lost_count} tombstones were lost");
}

#[tokio::test]
async fn more_deletions_than_fit_in_memory_take_exactly_the_offsets_that_they_left() {
    let mut log = Log::default();
    log.write(None, &Vec::from_iter((0..100).map(|key| (key, true))));
    let (source, mut copy) = lagging(log, |log| {
        log.write(None, &Vec::from_iter((1..98).map(|key| (key, false))));
        log.write(None, &[(98, false), (200, true), (99, false)]);
    });
    catch_up(&source, &mut copy, 10 * KEY_OVERHEAD_BYTES, |_| false).await.unwrap();
    assert_eq!(copy.table(), [(0, 0), (200, 198)]);
}

#[tokio::test]
async fn an_aborted_transaction_whose_marker_is_gone_neither_commits_nor_deletes() {
    let mut log = Log::default();
    log.write(None, &[(1, true), (2, true)]);
    log.write(Some(7), &[(1, true), (2, false), (3, true)]);
    let (source, mut copy) = lagging(log, |log| {
        log.end_transaction(7, false);
        log.write(Some(7), &[(4, true)]);
        log.end_transaction(7, true);
    });
    assert_eq!(catch_up(&source, &mut copy, 1 << 20, |_| false).await, Ok(0));
    assert_eq!(copy.table(), [(1, 0), (2, 1), (4, 6)]);
}

#[tokio::test]
async fn a_copy_that_passed_its_gaps_unfilled_is_told_apart_from_one_that_agrees() {
    let mut log = Log::default();
    log.write(None, &[(1, true), (2, true)]);
    let (source, mut copy) = lagging(log, |log| {
        log.write(None, &[(1, false), (2, false), (3, true)]);
        log.write(None, &[(4, true), (4, true)]);
    });
    copy.push(source.lock().log.0[0].1.clone());
    assert_eq!(
        catch_up(&source, &mut copy, 1 << 20, |_| false).await,
        Err(PlanError::TooFewFreeOffsets)
    );
}
