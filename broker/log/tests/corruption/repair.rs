//! Isolating corrupt ranges, and either repairing them from other logs or declaring them lost.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::{Disk, DiskSpace, FsyncOutcome, InjectedFault, MemoryDisk};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch, Records, TransactionMarker, batches};
use millrace_log::*;
use millrace_metadata::settings::CompactionSettings;
use parking_lot::Mutex;

use crate::fixture::*;

/// The size of a batch that [`fill`] writes with a value of four bytes.
pub(super) const BATCH_BYTES: u64 = 72;

/// Repairs all known corruption, and returns the offsets that no peer had.
pub(crate) fn repair(log: &mut Log, peers: &[&Log]) -> Vec<(i64, i64)> {
    repair_with(log, |wanted| {
        let copies = Vec::from_iter(peers.iter().map(|peer| peer.plan_copy(wanted).run().unwrap()));
        let intact = copies.iter().find_map(|copy| match copy.clone() {
            RangeCopy::Intact { batches, end } => Some(RepairPatch::Copied { batches, end }),
            _ => None,
        });
        intact.unwrap_or(RepairPatch::Lost {
            end: copies.iter().map(RangeCopy::end).fold(wanted.end, Offset::min),
        })
    })
}

pub(crate) fn repair_alone(log: &mut Log) -> Vec<(i64, i64)> {
    repair(log, &[])
}

pub(super) fn repair_with(
    log: &mut Log,
    decide: impl Fn(RepairRange) -> RepairPatch,
) -> Vec<(i64, i64)> {
    let mut losses = Vec::new();
    for _ in 0..5 {
        losses.extend(run_round(log, &decide));
        flush(log, FlushDepth::Checkpoint).unwrap();
        if !log.needs_repair() {
            return losses;
        }
    }
    panic!("the repair does not end: {:?}", log.corrupt_ranges());
}

fn run_round(log: &mut Log, decide: &impl Fn(RepairRange) -> RepairPatch) -> Vec<(i64, i64)> {
    let (mut from, mut losses) = (Offset(0), Vec::new());
    while let Some(mut job) = log.plan_repair(from) {
        from = job.next();
        match job.start(u64::MAX) {
            // A replay has found more corruption, which the next round repairs.
            Err(LogError::CorruptRange { .. }) => continue,
            started => started.unwrap(),
        }
        while let Some(wanted) = job.wanted_range() {
            job.apply(decide(wanted)).unwrap();
        }
        losses.extend(job.losses().iter().map(|lost| (lost.start.0, lost.end.0)));
        log.finish_repair(job).unwrap();
    }
    losses
}

/// Scrubs the log and returns its corrupt ranges.
pub(super) fn isolate(log: &mut Log) -> Vec<(i64, i64)> {
    let mut next = Some(Offset(0));
    while let Some(from) = next {
        next = log.plan_scrub(from, 1000).run().unwrap().next;
    }
    assert_eq!(run_round(log, &|_| RepairPatch::Undecided), []);
    log.corrupt_ranges().into_iter().map(|range| (range.start.0, range.end.0)).collect()
}

pub(super) fn filled(count: usize, value_bytes: usize) -> (Arc<MemoryDisk>, Log) {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, count, value_bytes);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    (disk, log)
}

pub(super) fn flip_batch(disk: &MemoryDisk, offset: u64) {
    disk.flip_bit(&file(DIR, 0, "log"), 8 * (offset * BATCH_BYTES + 68)).unwrap();
}

fn offsets(log: &Log) -> Vec<i64> {
    let (bytes, mut offsets) = (read_all(log).unwrap(), Vec::new());
    for (_, batch) in batches(&bytes).flatten().filter(|(header, _)| !header.is_control()) {
        let mut records = Records::stored(batch).unwrap();
        while let Some(record) = records.next_record().unwrap() {
            offsets.push(record.offset.0);
        }
    }
    offsets
}

#[test]
fn any_flipped_bit_costs_one_batch_and_a_peer_restores_the_same_bytes() {
    let (peer_disk, peer) = filled(4, 4);
    for bit in 0..8 * 4 * BATCH_BYTES {
        let (disk, mut log) = filled(4, 4);
        disk.flip_bit(&file(DIR, 0, "log"), bit).unwrap();
        let hit = (bit / 8 / BATCH_BYTES) as i64;
        assert_eq!(isolate(&mut log), [(hit, hit + 1)], "bit {bit}");
        for offset in 0..4 {
            let expected = read_one(&peer, offset).ok().filter(|_| offset != hit);
            assert_eq!(read_one(&log, offset).ok(), expected, "bit {bit}");
        }
        assert_eq!(repair(&mut log, &[&peer]), []);
        assert_eq!(contents(&*disk, DIR), contents(&*peer_disk, DIR), "bit {bit}");
    }
}

#[test]
fn a_flipped_length_that_leads_to_a_later_batch_still_costs_one() {
    // Each batch has 128 bytes, so setting that bit of the length skips exactly one.
    let (disk, mut log) = filled(5, 59);
    assert_eq!(log.size_bytes(), 5 * 128);
    disk.flip_bit(&file(DIR, 0, "log"), 8 * (128 + 11) + 7).unwrap();
    assert_eq!(isolate(&mut log), [(1, 2)]);
}

#[test]
fn a_batch_inside_a_record_is_not_taken_for_the_next() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let inner = records(&[9], 4).build_at(Offset(1), LeaderEpoch(1));
    let mut outer = BatchBuilder::new();
    outer.record(Timestamp(0), None, Some(&inner)).record(Timestamp(0), None, Some(&[7; 99]));
    log.append(checked(&outer), LeaderEpoch(1), NOW).unwrap();
    fill(&mut log, 2, 4);
    disk.flip_bit(&file(DIR, 0, "log"), 8 * 16).unwrap();
    assert_eq!(isolate(&mut log), [(0, 2)]);
}

#[test]
fn only_what_every_log_lacks_is_lost_and_it_stays_skipped() {
    let [(disk, mut log), (other_disk, mut other)] = [0; 2].map(|_| filled(9, 4));
    (2..6).for_each(|offset| flip_batch(&disk, offset));
    [4, 8].into_iter().for_each(|offset| flip_batch(&other_disk, offset));
    assert_eq!((isolate(&mut log), isolate(&mut other)), (vec![(2, 6)], vec![(4, 5), (8, 9)]));

    assert_eq!(repair(&mut log, &[&other]), [(4, 5)]);
    assert_eq!(repair(&mut other, &[&log]), []);
    drop(log);
    let mut log = reopen(&disk).unwrap();
    assert_eq!(isolate(&mut log), []);
    assert_eq!([offsets(&log), offsets(&other)], [[0, 1, 2, 3, 5, 6, 7, 8]; 2]);
}

#[test]
fn records_of_another_leader_epoch_are_not_used_for_a_repair() {
    let (disk, mut log) = filled(3, 4);
    let (_, mut diverged) = filled(1, 4);
    diverged.append(checked(&records(&[1], 4)), LeaderEpoch(2), NOW).unwrap();
    flip_batch(&disk, 1);
    isolate(&mut log);
    assert_eq!(repair(&mut log, &[&diverged]), [(1, 2)]);
}

/// A disk on which every read that touches a range of the first segment fails.
#[derive(Debug)]
struct BadBlocks(Arc<MemoryDisk>, Mutex<Range<u64>>);

impl Disk for BadBlocks {
    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        let bad = self.1.lock().clone();
        let is_hit = position < bad.end && position + size_bytes as u64 > bad.start;
        if is_hit && path == file(DIR, 0, "log") {
            return Err(rustix::io::Errno::IO.into());
        }
        self.0.read(path, position, size_bytes)
    }
    fn create(&self, path: &Path) -> io::Result<()> {
        self.0.create(path)
    }
    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(path, position, bytes)
    }
    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        self.0.size_bytes(path)
    }
    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        self.0.resize(path, size_bytes)
    }
    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        self.0.fsync(path)
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.rename(from, to)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.remove(path)
    }
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.create_dir(dir)
    }
    fn is_dir(&self, path: &Path) -> bool {
        self.0.is_dir(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.list(dir)
    }
    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.fsync_dir(dir)
    }
    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.remove_dir(dir)
    }
    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.remove_empty_dir(dir)
    }
    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        self.0.space(dir)
    }
}

#[test]
fn an_unreadable_block_costs_its_batches_and_only_while_it_is_unreadable() {
    let (_, peer) = filled(200, 4);
    for is_lasting in [true, false] {
        let disk = Arc::new(BadBlocks(filled(200, 4).0, Mutex::new(4096..8192)));
        let mut log = Log::open(disk.clone(), DIR.into(), config(ONE_SEGMENT)).unwrap();
        assert_eq!(isolate(&mut log), [(4096 / 72, 8192 / 72 + 1)]);
        assert_eq!(read_one(&log, 114).unwrap(), read_one(&peer, 114).unwrap());
        if is_lasting {
            assert_eq!(repair(&mut log, &[&peer]), []);
        } else {
            *disk.1.lock() = 0..0;
            assert_eq!(repair_alone(&mut log), []);
        }
        assert_eq!(read_all(&log).unwrap(), read_all(&peer).unwrap());
    }
}

pub(super) fn append_data(log: &mut Log, producer_id: i64, sequence: i32) {
    let mut batch = records(&[5], 20);
    log.append(
        checked(batch.producer(producer_id, 0, sequence).transactional()),
        LeaderEpoch(1),
        NOW,
    )
    .unwrap();
}

fn append_marker(log: &mut Log, producer_id: i64, is_commit: bool) {
    let marker =
        TransactionMarker { producer_id, producer_epoch: 0, is_commit, coordinator_epoch: 3 };
    log.append(marker.to_batch(NOW), LeaderEpoch(1), NOW).unwrap();
}

/// Appends committed and aborted transactions, and returns each batch's position in the segment.
fn fill_with_transactions(log: &mut Log) -> Vec<u64> {
    let steps =
        [(1, None), (2, None), (2, Some(true)), (2, None), (1, Some(true)), (2, Some(false))];
    let steps = steps.into_iter().chain([(1, None), (1, Some(false)), (2, None), (2, Some(true))]);
    let mut sequences = [0; 3];
    let positions = steps.map(|(id, outcome)| {
        let position = log.size_bytes();
        match outcome {
            Some(is_commit) => append_marker(log, id, is_commit),
            None => {
                append_data(log, id, sequences[id as usize]);
                sequences[id as usize] += 1;
            }
        }
        position
    });
    positions.collect()
}

/// Returns the offsets that a `read_committed` consumer receives.
fn committed(log: &Log) -> Vec<i64> {
    let end = log.end_offset();
    assert_eq!(log.last_stable_offset(end), end, "a transaction is left open");
    let (mut aborted, bytes) =
        (log.aborted_between(Offset(0), end).unwrap(), read_all(log).unwrap());
    let mut delivered = Vec::new();
    for (header, batch) in batches(&bytes).flatten() {
        let covers_batch = |transaction: &AbortedTxn| {
            transaction.producer_id == header.producer_id
                && transaction.first_offset <= header.base_offset
        };
        if TransactionMarker::read(&header, batch).is_some_and(|marker| !marker.is_commit) {
            aborted.retain(|transaction| !covers_batch(transaction));
        } else if !header.is_control()
            && header.record_count > 0
            && !aborted.iter().any(covers_batch)
        {
            delivered.push(header.base_offset.0);
        }
    }
    delivered
}

#[test]
fn a_lost_batch_changes_the_outcome_of_no_transaction() {
    for (hit, is_checkpointed) in (0..10).flat_map(|hit| [(hit, true), (hit, false)]) {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let positions = fill_with_transactions(&mut log);
        flush(&mut log, if is_checkpointed { FlushDepth::Checkpoint } else { FlushDepth::Records })
            .unwrap();
        disk.flip_bit(&file(DIR, 0, "log"), 8 * (positions[hit as usize] + 50)).unwrap();
        let mut log = reopen(&disk).unwrap();
        isolate(&mut log);
        assert_eq!(repair_alone(&mut log), [(hit, hit + 1)]);

        let (_, mut follower) = memory_log(ONE_SEGMENT);
        follower.append_replicated(&read_all(&log).unwrap(), NOW).unwrap();
        let expected = Vec::from_iter([0, 1, 8].into_iter().filter(|&offset| offset != hit));
        assert_eq!([committed(&log), committed(&follower)], [expected.clone(), expected], "{hit}");
    }
}

#[test]
fn garbage_after_the_checkpoint_is_repaired_and_the_producers_are_replayed() {
    let (_, mut peer) = memory_log(ONE_SEGMENT);
    fill_with_transactions(&mut peer);
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let positions = fill_with_transactions(&mut log);
    disk.write(&file(DIR, 0, "log"), positions[3] + 45, b"garbage").unwrap();
    let mut log = reopen(&disk).unwrap();
    flush(&mut log, FlushDepth::Checkpoint).unwrap();

    let mut log = reopen(&disk).unwrap();
    assert_eq!(log.end_offset(), peer.end_offset());
    assert!(
        log.check_producer_state_complete().is_err(),
        "the need for a replay outlasts a restart"
    );
    assert_eq!(repair(&mut log, &[&peer]), []);
    for log in [log, reopen(&disk).unwrap()] {
        log.check_producer_state_complete().unwrap();
        assert_eq!(committed(&log), committed(&peer));
    }
}

#[test]
fn a_truncation_skips_a_corrupt_range_or_ends_before_it() {
    let (_, mut peer) = memory_log(ONE_SEGMENT);
    fill_with_transactions(&mut peer);
    for (to, end) in [(3, 3), (6, 6)] {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let positions = fill_with_transactions(&mut log);
        disk.flip_bit(&file(DIR, 0, "log"), 8 * (positions[3] + 50)).unwrap();
        isolate(&mut log);
        log.truncate(Offset(to)).unwrap();
        assert_eq!(log.end_offset(), Offset(end));
        let rest = peer.plan_read(Offset(end), END, usize::MAX, true).run().unwrap();
        log.append_replicated(&rest.bytes, NOW).unwrap();
        assert_eq!(repair(&mut log, &[&peer]), []);
        assert_eq!(committed(&log), committed(&peer));
    }
}

fn put(log: &mut Log, key: &str, value: Option<&str>) {
    let mut batch = BatchBuilder::new();
    batch.record(NOW, Some(key.as_bytes()), value.map(str::as_bytes));
    log.append(CheckedBatch::from_builder(&batch), LeaderEpoch(1), NOW).unwrap();
}

fn keyed() -> (Arc<MemoryDisk>, Log) {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let pairs =
        [("a", Some("1")), ("b", Some("1")), ("c", Some("1")), ("b", None), ("d", Some("1"))];
    pairs.into_iter().for_each(|(key, value)| put(&mut log, key, value));
    log.set_config(config(ONE_BATCH_PER_SEGMENT));
    put(&mut log, "e", Some("1"));
    (disk, log)
}

fn compact(log: &mut Log, tombstones_below: Offset, now: Timestamp) {
    let settings = CompactionSettings {
        min_dirty_ratio: 0.0,
        min_lag: Duration::ZERO,
        max_lag: Duration::MAX,
        delete_retention: Duration::ZERO,
    };
    let parameters = CompactionParameters {
        settings,
        retention_age: None,
        below: END,
        tombstones_below,
        max_keys: 99,
        space: SpaceLimits::NONE,
    };
    flush(log, FlushDepth::Checkpoint).unwrap();
    let mut next = log.plan_compaction(parameters, now).unwrap();
    while let Some(job) = next {
        next = log.finish_compaction(job.run(u64::MAX).unwrap(), now);
        flush(log, FlushDepth::Checkpoint).unwrap();
    }
}

#[test]
fn logs_that_are_compacted_differently_repair_each_other_and_revive_no_key() {
    let [(disk, mut compacted), (whole_disk, mut whole)] = [0; 2].map(|_| keyed());
    compact(&mut compacted, Offset(0), NOW);
    assert_eq!(offsets(&compacted), [0, 2, 3, 4, 5]);

    disk.flip_bit(&file(DIR, 0, "1.log"), 8 * (70 + 68)).unwrap();
    assert_eq!(isolate(&mut compacted), [(1, 3)]);
    assert_eq!(repair(&mut compacted, &[&whole]), []);
    assert_eq!(offsets(&compacted), [0, 1, 2, 3, 4, 5]);
    for days in 1..4 {
        compact(&mut compacted, END, Timestamp(NOW.0 + days * 86_400_000));
        assert!(!offsets(&compacted).contains(&1), "the deleted key is back");
    }

    whole_disk.flip_bit(&file(DIR, 0, "log"), 8 * (70 + 68)).unwrap();
    assert_eq!(isolate(&mut whole), [(1, 2)]);
    assert_eq!(repair(&mut whole, &[&compacted]), []);
    assert_eq!(offsets(&whole), [0, 2, 3, 4, 5]);
}

#[test]
fn a_rebuilt_checkpoint_takes_the_version_that_compaction_finished() {
    let (disk, mut log) = keyed();
    let (name, original) = contents(&*disk, DIR).remove(0);
    compact(&mut log, Offset(0), NOW);
    let restore = |name: &str, bytes: &[u8]| {
        let path = Path::new(DIR).join(name);
        disk.create(&path).and_then(|()| disk.write(&path, 0, bytes)).unwrap();
    };
    restore(&name, &original);
    restore("00000000000000000000.2.log", &original[..70]);
    disk.flip_bit(CHECKPOINT.as_ref(), 99).unwrap();
    assert_eq!(offsets(&reopen(&disk).unwrap()), [0, 2, 3, 4, 5]);
}

#[test]
fn the_scrubber_causes_a_corrupt_checkpoint_index_and_snapshot_to_be_rebuilt() {
    let (disk, mut log) = memory_log(50_000);
    for sequence in 0..3 {
        let batch = checked(records(&[5], 40_000).producer(7, 0, sequence));
        log.append(batch, LeaderEpoch(1), NOW).unwrap();
    }
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let intact = contents(&*disk, DIR);
    let paths = [CHECKPOINT.into(), file(DIR, 1, "index"), file(DIR, 2, "producers")];
    paths.iter().for_each(|path| disk.flip_bit(path, 99).unwrap());
    assert_eq!(isolate(&mut log), []);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();

    // A replayed producer has no time of arrival, so the snapshot's bytes differ.
    let is_snapshot = |(name, _): &(String, Vec<u8>)| name.ends_with("2.producers");
    for (before, after) in intact.iter().zip(contents(&*disk, DIR)) {
        assert!(is_snapshot(before) || *before == after, "{}", before.0);
    }
    disk.remove(CHECKPOINT.as_ref()).unwrap();
    [0, 1].into_iter().for_each(|base_offset| disk.remove(&file(DIR, base_offset, "log")).unwrap());
    assert_eq!(reopen(&disk).unwrap().producer(7).unwrap().oldest_end_offset, Offset(1));
}

#[test]
fn a_crash_at_any_point_of_a_repair_keeps_every_intact_batch() {
    for (calls, seed) in (0..40).flat_map(|calls| (0..8).map(move |seed| (calls, seed))) {
        let (disk, mut log) = filled(5, 4);
        flip_batch(&disk, 2);
        isolate(&mut log);
        disk.inject(InjectedFault::Halt, calls);
        let mut attempt = || {
            let Some(mut job) = log.plan_repair(Offset(0)) else { return Ok(()) };
            job.start(u64::MAX)?;
            job.apply(RepairPatch::Lost { end: Offset(3) })?;
            log.finish_repair(job)?;
            flush(&mut log, FlushDepth::Checkpoint)
        };
        _ = attempt().and_then(|()| attempt());
        disk.clear_fault();
        disk.crash(seed);
        let mut log = reopen(&disk).unwrap();
        isolate(&mut log);
        repair_alone(&mut log);
        assert_eq!(offsets(&log), [0, 1, 3, 4], "after {calls} calls");
    }
}

#[test]
fn a_log_that_is_truncated_into_a_missing_segment_takes_appends() {
    let (disk, mut log) = memory_log(2 * BATCH_BYTES);
    fill(&mut log, 6, 4);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    disk.remove(&file(DIR, 2, "log")).unwrap();
    assert_eq!(isolate(&mut log), [(2, 4)]);
    log.truncate(Offset(3)).unwrap();
    fill(&mut log, 1, 4);
    assert_eq!((offsets(&log), log.needs_repair()), (vec![0, 1, 2], false));
}

#[test]
fn a_compacted_segment_needs_no_free_space_for_a_copy_of_the_same_batch() {
    let [(disk, mut log), (peer_disk, mut peer)] = [0; 2].map(|_| keyed());
    [&mut log, &mut peer].into_iter().for_each(|log| compact(log, Offset(0), NOW));
    for byte in [0, 70 + 7, 70 + 18, 70 + 68] {
        disk.flip_bit(&file(DIR, 0, "1.log"), 8 * byte).unwrap();
        assert_eq!(isolate(&mut log).len(), 1);
        assert_eq!(repair(&mut log, &[&peer]), []);
        assert_eq!(read_all(&log).unwrap(), read_all(&peer).unwrap());
        assert_eq!(disk.list(DIR.as_ref()).ok(), peer_disk.list(DIR.as_ref()).ok(), "byte {byte}");
    }
}

#[test]
fn an_interrupted_repair_leaves_no_file() {
    let (disk, mut log) = filled(4, 4);
    flip_batch(&disk, 1);
    isolate(&mut log);
    log.roll_at_size(0).unwrap();
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let before = disk.list(DIR.as_ref()).unwrap();
    let mut job = log.plan_repair(Offset(0)).unwrap();
    job.start(u64::MAX).unwrap();
    job.apply(RepairPatch::Lost { end: Offset(2) }).unwrap();
    assert_ne!(disk.list(DIR.as_ref()).unwrap(), before);

    log.interrupt_compaction();
    assert!(matches!(log.finish_repair(job), Err(LogError::Stale)));
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    assert_eq!(disk.list(DIR.as_ref()).unwrap(), before);
}

#[test]
fn a_flipped_bit_before_a_new_epoch_costs_one_batch_of_a_compacted_segment() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    for (key, epoch) in [("a", 1), ("a", 1), ("b", 1), ("c", 2), ("d", 2), ("e", 2)] {
        if key == "e" {
            log.set_config(config(ONE_BATCH_PER_SEGMENT));
        }
        let mut batch = BatchBuilder::new();
        batch.record(NOW, Some(key.as_bytes()), Some(b"value"));
        log.append(CheckedBatch::from_builder(&batch), LeaderEpoch(epoch), NOW).unwrap();
    }
    compact(&mut log, Offset(0), NOW);
    let path = file(DIR, 0, "1.log");
    let stored = disk.read(&path, 0, disk.size_bytes(&path).unwrap() as usize).unwrap();
    let before = batches(&stored).flatten().filter(|(header, _)| header.base_offset <= Offset(2));
    let end_of_epoch: usize = before.map(|(header, _)| header.size_bytes).sum();
    disk.flip_bit(&path, 8 * (end_of_epoch as u64 - 30)).unwrap();
    assert_eq!(isolate(&mut log), [(2, 3)]);
}

#[test]
fn zeros_in_a_record_do_not_make_two_flipped_batches_a_torn_write() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let mut batch = BatchBuilder::new();
    batch.record(NOW, None, Some(&[&[0; 20][..], b"end"].concat()));
    (0..3).for_each(|_| _ = log.append(checked(&batch), LeaderEpoch(1), NOW).unwrap());
    for position in [0, log.size_bytes() / 3] {
        disk.flip_bit(&file(DIR, 0, "log"), 8 * (position + 30)).unwrap();
    }
    assert_eq!(reopen(&disk).unwrap().end_offset(), Offset(3));
}

#[test]
fn flipped_bits_in_adjacent_batches_after_the_checkpoint_truncate_nothing() {
    let (_, mut peer) = memory_log(ONE_SEGMENT);
    let count = fill_with_transactions(&mut peer).len();
    for first in 0..count - 2 {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let positions = fill_with_transactions(&mut log);
        for position in &positions[first..first + 2] {
            disk.flip_bit(&file(DIR, 0, "log"), 8 * (position + 30)).unwrap();
        }
        let mut log = reopen(&disk).unwrap();
        assert_eq!(log.end_offset(), peer.end_offset(), "batch {first}");
        assert_eq!(repair(&mut log, &[&peer]), []);
        assert_eq!(committed(&log), committed(&peer));
    }
}
