//! Producers and aborted transactions beyond the memory budget.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use millrace_disk::MemoryDisk;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{CheckedBatch, TransactionMarker};
use millrace_log::*;
use millrace_metadata::ClusterTime;
use parking_lot::Mutex;

use crate::fixture::*;

const BUDGET_BYTES: usize = 32 << 10;
const PRODUCERS: i64 = 6000;

#[derive(Clone, Debug, Default)]
struct MemorySpillFile {
    bytes: Arc<Mutex<Vec<u8>>>,
    is_full: Arc<AtomicBool>,
}

impl SpillFile for MemorySpillFile {
    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        if self.is_full.load(Relaxed) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (mut file, end) = (self.bytes.lock(), position as usize + bytes.len());
        let size_bytes = file.len().max(end);
        file.resize(size_bytes, 0);
        file[position as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        Ok(self.bytes.lock()[position as usize..][..size_bytes].to_vec())
    }

    fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        self.bytes.lock().truncate(size_bytes as usize);
        Ok(())
    }
}

struct Fixture {
    disk: Arc<MemoryDisk>,
    spill_file: MemorySpillFile,
    memory: ProducerStateMemory,
}

impl Fixture {
    fn new() -> Fixture {
        let spill_file = MemorySpillFile::default();
        let memory = ProducerStateMemory::new(BUDGET_BYTES, Box::new(spill_file.clone()));
        Fixture { disk: Arc::new(MemoryDisk::new()), spill_file, memory }
    }

    fn open(&self) -> Log {
        let (disk, memory) = (self.disk.clone(), self.memory.clone());
        Log::open_with_memory(disk, DIR.into(), config(150_000), memory).unwrap()
    }

    #[track_caller]
    fn assert_spilled(&self) {
        assert!(self.memory.used_bytes() <= BUDGET_BYTES, "{}", self.memory.used_bytes());
        assert!(!self.spill_file.bytes.lock().is_empty());
    }
}

/// The ids come from three brokers' ranges, so that most are inserted between others.
fn id_of(number: i64) -> i64 {
    (number % 3) << 40 | (number / 3)
}

/// Returns the batch's offset, and whether it was a duplicate.
fn send(log: &mut Log, number: i64, sequence: i32) -> Result<(i64, bool), AppendError> {
    let batch = CheckedBatch::from_builder(records(&[1], 0).producer(id_of(number), 0, sequence));
    let appended = log.append(batch, LeaderEpoch(0), NOW)?;
    Ok((appended.base_offset.0, appended.bytes.is_none()))
}

fn flood(log: &mut Log) {
    for number in 0..PRODUCERS {
        assert_eq!(send(log, number, 0).unwrap(), (number, false));
    }
}

#[track_caller]
fn assert_remembers(log: &mut Log, count: i64) {
    for number in (0..count).step_by(37).chain([count - 1]) {
        assert_eq!(send(log, number, 0).unwrap(), (number, true));
    }
    assert_eq!(log.producers().count() as i64, count);
}

#[test]
fn spilled_producers_survive_a_restart_a_copy_and_a_truncation() {
    let fixture = Fixture::new();
    let mut log = fixture.open();
    flood(&mut log);
    fixture.assert_spilled();
    assert_eq!(send(&mut log, 5, 1).unwrap(), (PRODUCERS, false));
    assert_remembers(&mut log, PRODUCERS);

    let follower = Fixture::new();
    let mut copy = follower.open();
    copy.append_replicated(&read_all(&log).unwrap(), NOW).unwrap();
    follower.assert_spilled();
    assert_remembers(&mut copy, PRODUCERS);

    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    drop(log);
    assert_eq!((fixture.memory.used_bytes(), fixture.spill_file.bytes.lock().len()), (0, 0));
    let mut log = fixture.open();
    fixture.assert_spilled();
    assert_eq!(send(&mut log, 5, 1).unwrap(), (PRODUCERS, true));
    assert_remembers(&mut log, PRODUCERS);

    log.truncate(Offset(5000)).unwrap();
    fixture.assert_spilled();
    assert_remembers(&mut log, 5000);
}

#[test]
fn expiry_frees_the_memory_and_the_file() {
    let fixture = Fixture::new();
    let mut log = fixture.open();
    flood(&mut log);
    // Reopen without a checkpoint, as after a crash, so that the producers have no time.
    drop(log);
    let mut log = fixture.open();
    let mut count_at = |earliest, latest| {
        let (earliest, latest) = (Timestamp(earliest), Timestamp(latest));
        log.handle_cluster_time(ClusterTime { earliest, latest });
        assert!(log.plan_retention(None, None, END, earliest).is_none());
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        log.producers().count() as i64
    };
    let day_ms = 86_400_000;
    assert_eq!(count_at(0, 9 * day_ms), PRODUCERS);
    assert_eq!(count_at(10 * day_ms - 1, 99 * day_ms), PRODUCERS);
    assert_eq!(count_at(10 * day_ms, 99 * day_ms), 0);
    assert_eq!((fixture.memory.used_bytes(), fixture.spill_file.bytes.lock().len()), (0, 0));
}

#[test]
fn a_full_disk_costs_memory_and_no_producer() {
    let fixture = Fixture::new();
    fixture.spill_file.is_full.store(true, Relaxed);
    let mut log = fixture.open();
    flood(&mut log);
    assert_remembers(&mut log, PRODUCERS);
}

#[test]
fn a_corrupt_spill_file_fails_the_log_and_never_admits_a_duplicate() {
    let fixture = Fixture::new();
    let mut log = fixture.open();
    flood(&mut log);
    fixture.spill_file.bytes.lock().fill(0);
    let mut retries = (0..PRODUCERS).map(|number| send(&mut log, number, 0));
    let first_other = retries.find(|outcome| !matches!(outcome, Ok((_, true))));
    assert!(matches!(first_other, Some(Err(AppendError::Log(error))) if error.is_fatal()));
    assert!(flush(&mut log, FlushDepth::Checkpoint).is_err());
    drop(log);
    assert_remembers(&mut fixture.open(), PRODUCERS);
}

#[test]
fn spilled_aborted_transactions_are_listed_exactly_or_not_at_all() {
    let fixture = Fixture::new();
    let mut log = fixture.open();
    let begin = |log: &mut Log, id, sequence| {
        let batch =
            CheckedBatch::from_builder(records(&[1], 0).producer(id, 0, sequence).transactional());
        log.append(batch, LeaderEpoch(0), NOW).unwrap().base_offset.0
    };
    let end = |log: &mut Log, producer_id, is_commit| {
        let marker =
            TransactionMarker { producer_id, producer_epoch: 0, is_commit, coordinator_epoch: 1 };
        log.append(marker.to_batch(NOW), LeaderEpoch(0), NOW).unwrap().base_offset.0
    };
    // One long transaction spans the first half of many short ones.
    let (long_first, mut expected) = (begin(&mut log, 1, 0), Vec::new());
    for sequence in 0..10_000 {
        let (first, is_commit) = (begin(&mut log, 2, sequence), sequence % 10 == 0);
        let marker = end(&mut log, 2, is_commit);
        expected.extend((!is_commit).then_some((first, marker)));
        if sequence == 5000 {
            expected.insert(0, (long_first, end(&mut log, 1, false)));
        }
    }
    let check = |log: &Log, expected: &[(i64, i64)]| {
        fixture.assert_spilled();
        for (from, to) in [(0, 1), (700, 703), (9000, 11_000), (19_990, 20_002), (0, 20_002)] {
            let listed = log.aborted_between(Offset(from), Offset(to)).unwrap();
            let overlapping =
                expected.iter().filter(|&&(first, marker)| first < to && marker >= from);
            assert!(
                listed
                    .iter()
                    .map(|aborted| aborted.first_offset.0)
                    .eq(overlapping.map(|&(first, _)| first)),
                "{from}"
            );
        }
    };
    check(&log, &expected);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    drop(log);
    let mut log = fixture.open();
    check(&log, &expected);
    log.truncate(Offset(15_000)).unwrap();
    expected.retain(|&(_, marker)| marker < 15_000);
    check(&log, &expected);

    fixture.spill_file.bytes.lock().fill(0);
    assert!(log.aborted_between(Offset(0), END).unwrap_err().is_fatal());
}
