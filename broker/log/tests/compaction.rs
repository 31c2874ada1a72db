//! Compaction and DeleteRecords.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::{Disk, InjectedFault, MemoryDisk};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    BatchBuilder, CheckedBatch, Codec, Records, TransactionMarker, batches,
};
use millrace_log::*;
use millrace_metadata::settings::CompactionSettings;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixture::*;

const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const PARAMETERS: CompactionParameters = CompactionParameters {
    settings: CompactionSettings {
        min_dirty_ratio: 0.0,
        min_lag: Duration::ZERO,
        max_lag: Duration::MAX,
        delete_retention: HOUR,
    },
    retention_age: None,
    below: END,
    tombstones_below: END,
    max_keys: 1000,
    space: SpaceLimits::NONE,
};

/// Builds a batch from words such as `a=1`, or `a` for a tombstone.
pub(crate) fn keyed(words: &str) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    for word in words.split(' ') {
        let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
        builder.record(NOW, Some(key.as_bytes()), value.map(str::as_bytes));
    }
    builder
}

pub(crate) fn write(log: &mut Log, batches: &[&str]) {
    for words in batches {
        log.append(checked(&keyed(words)), LeaderEpoch(1), NOW).unwrap();
    }
}

fn by_offset(log: &Log) -> BTreeMap<i64, String> {
    let (bytes, mut found) = (read_all(log).unwrap(), BTreeMap::new());
    for batch in batches(&bytes) {
        let mut records = Records::stored(batch.unwrap().1).unwrap();
        while let Some(record) = records.next_record().unwrap() {
            let word =
                [record.key, record.value].into_iter().flatten().collect::<Vec<_>>().join(&b'=');
            found.insert(record.offset.0, String::from_utf8(word).unwrap());
        }
    }
    found
}

pub(crate) fn show(log: &Log) -> String {
    Vec::from_iter(by_offset(log).iter().map(|(offset, word)| format!("{offset}:{word}"))).join(" ")
}

/// Returns the keys and values that a consumer has after reading the whole log.
fn table(log: &Log) -> BTreeMap<String, String> {
    let mut table = BTreeMap::new();
    for word in by_offset(log).values() {
        match word.split_once('=') {
            Some((key, value)) => table.insert(key.to_owned(), value.to_owned()),
            None => table.remove(word),
        };
    }
    table
}

/// Runs a compaction pass if one is due, and returns whether one was.
pub(crate) fn compact(
    log: &mut Log,
    parameters: CompactionParameters,
    hours_on: i64,
) -> Result<bool, LogError> {
    compact_with_free_space(log, parameters, Timestamp(NOW.0 + hours_on * 3_600_001), u64::MAX)
}

fn compact_with_free_space(
    log: &mut Log,
    parameters: CompactionParameters,
    now: Timestamp,
    free_bytes: u64,
) -> Result<bool, LogError> {
    flush(log, FlushDepth::Checkpoint)?;
    let mut next = log.plan_compaction(parameters, now)?;
    let was_due = next.is_some();
    while let Some(job) = next {
        next = log.finish_compaction(job.run(free_bytes)?, now);
        flush(log, FlushDepth::Checkpoint)?;
    }
    Ok(was_due)
}

#[test]
fn the_last_record_of_each_key_stays_at_its_offset_in_one_file() {
    for codec in Codec::ALL {
        let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
        log.append(checked(keyed("a=1 b=1 c=1").codec(codec)), LeaderEpoch(1), NOW).unwrap();
        write(&mut log, &["a=2", "c=2 a=3", "b=2"]);
        log.set_config(config(ONE_SEGMENT));
        assert!(compact(&mut log, PARAMETERS, 0).unwrap());
        assert_eq!(show(&log), "1:b=1 4:c=2 5:a=3 6:b=2", "the open segment is left out");
        let files = contents(&*disk, DIR).into_iter().map(|(name, _)| name);
        assert!(files.eq(["00000000000000000000.1.log", "00000000000000000006.log", "checkpoint"]));
        assert_eq!(show(&reopen(&disk).unwrap()), show(&log));
        assert!(!compact(&mut log, PARAMETERS, 0).unwrap());
    }
}

/// Returns a log whose next pass, two hours on, removes the tombstone at offset 1.
fn log_with_tombstone() -> (Arc<MemoryDisk>, Log) {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1", "a", "b=1", "z=1"]);
    compact(&mut log, PARAMETERS, 0).unwrap();
    assert_eq!((show(&log).as_str(), log.purged_offset()), ("1:a 2:b=1 3:z=1", Offset(0)));
    (disk, log)
}

#[test]
fn the_purged_offset_covers_a_removed_tombstone_after_any_crash_and_without_the_checkpoint() {
    for calls in 0..200 {
        let mut has_finished = false;
        for seed in 0..8 {
            let (disk, mut log) = log_with_tombstone();
            disk.inject(InjectedFault::Halt, calls);
            has_finished = compact(&mut log, PARAMETERS, 2).is_ok();
            drop(log);
            disk.clear_fault();
            disk.crash(seed);
            if seed % 2 == 0 {
                disk.remove(CHECKPOINT.as_ref()).unwrap();
            }
            let log = reopen(&disk).unwrap();
            let has_tombstone = by_offset(&log).contains_key(&1);
            assert!(!(has_finished && has_tombstone));
            assert!(
                has_tombstone || log.purged_offset() == Offset(3),
                "{calls} calls, seed {seed}"
            );
        }
        if has_finished {
            return;
        }
    }
    panic!("the pass never finishes");
}

#[test]
fn no_tombstone_is_removed_while_the_purged_offset_cannot_be_stored() {
    let (disk, mut log) = log_with_tombstone();
    disk.inject(InjectedFault::Full, 0);
    assert!(compact(&mut log, PARAMETERS, 2).is_err_and(|error| !error.is_fatal()));
    assert_eq!((show(&log).as_str(), log.purged_offset()), ("1:a 2:b=1 3:z=1", Offset(0)));
    disk.clear_fault();
    compact(&mut log, PARAMETERS, 2).unwrap();
    assert_eq!((show(&log).as_str(), log.purged_offset()), ("2:b=1 3:z=1", Offset(3)));
}

#[test]
fn a_full_truncation_forgets_the_purged_offset() {
    let (disk, mut log) = log_with_tombstone();
    compact(&mut log, PARAMETERS, 2).unwrap();
    assert!(disk.size_bytes(&file(DIR, 3, "purged")).is_ok());
    log.truncate_fully_and_start_at(Offset(0)).unwrap();
    assert_eq!([log.purged_offset(), reopen(&disk).unwrap().purged_offset()], [Offset(0); 2]);
}

/// Stored formats must stay readable for ever.
#[test]
fn the_sections_of_the_checkpoint_are_as_documented() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1 b=1", "a", "z=1"]);
    log.advance_log_start_offset(Offset(1));
    compact(&mut log, PARAMETERS, 0).unwrap();
    let (_, bytes) = contents(&*disk, DIR).pop().unwrap();
    let found: String = bytes[..bytes.len() - 4].iter().map(|byte| format!("{byte:02x}")).collect();
    let expected = "0005 00000008  0000000000000001
        0006 0000001c  00000001 0000000000000002 0000000000000003 00000000000f4240
        0007 0000000c  00000001 00000000 00000000";
    assert!(found.ends_with(&String::from_iter(expected.split_whitespace())), "{found}");
}

#[test]
fn a_segments_version_never_wraps_to_a_name_in_use() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1 b=1", "a", "z=1"]);
    compact(&mut log, PARAMETERS, 0).unwrap();
    let (_, mut bytes) = contents(&*disk, DIR).pop().unwrap();
    let (covered, crc) = bytes.split_last_chunk_mut().unwrap();
    // This is the start of the second-to-last section's body, which holds the highest segment
    // version.
    let at = covered.len() - 18 - 28;
    covered[at..at + 4].fill(0xff);
    *crc = crc_fast::crc32_iscsi(covered).to_be_bytes();
    disk.write(CHECKPOINT.as_ref(), 0, &bytes).unwrap();
    assert_corrupt(compact(&mut reopen(&disk).unwrap(), PARAMETERS, 9), "log");
}

#[test]
fn a_tombstone_stays_until_delete_retention_has_passed_and_every_replica_has_compacted() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1 b=1", "a", "z=1"]);
    compact(&mut log, PARAMETERS, 5).unwrap();
    assert!(
        !compact(&mut log, PARAMETERS, 5).unwrap(),
        "delete.retention.ms counts from the first pass"
    );
    assert!(
        !compact(&mut log, CompactionParameters { tombstones_below: Offset(2), ..PARAMETERS }, 9)
            .unwrap()
    );
    assert_eq!(show(&log), "1:b=1 2:a 3:z=1");
    assert!(compact(&mut log, PARAMETERS, 9).unwrap());
    assert_eq!(show(&log), "1:b=1 3:z=1");
    assert!(!compact(&mut log, PARAMETERS, 99).unwrap());
}

#[test]
fn an_uncommitted_record_replaces_nothing() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1", "a=2", "a=3", "z=1"]);
    compact(&mut log, CompactionParameters { below: Offset(2), ..PARAMETERS }, 0).unwrap();
    log.truncate(Offset(2)).unwrap();
    assert_eq!(show(&log), "1:a=2");
}

#[test]
fn the_compaction_lags_and_the_dirty_ratio_decide_when_a_pass_is_due() {
    let with = |settings| CompactionParameters { settings, ..PARAMETERS };
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1", "b=1", "c=1", "a=2"]);
    let young = with(CompactionSettings { min_lag: HOUR * 2, ..PARAMETERS.settings });
    assert_eq!([1, 2].map(|hours| compact(&mut log, young, hours).unwrap()), [false, true]);

    write(&mut log, &["z=1"]);
    let lazy =
        with(CompactionSettings { min_dirty_ratio: 0.5, max_lag: HOUR * 4, ..PARAMETERS.settings });
    assert_eq!([3, 4].map(|hours| compact(&mut log, lazy, hours).unwrap()), [false, true]);

    write(&mut log, &["b=2"]);
    log.set_config(LogConfig { segment_bytes: ONE_SEGMENT, segment_age: HOUR });
    (0..2).for_each(|_| _ = compact(&mut log, PARAMETERS, 5).unwrap());
    assert_eq!(show(&log), "2:c=1 3:a=2 4:z=1 5:b=2", "an idle segment is closed by its age");
}

#[test]
fn a_copy_of_a_compacted_log_knows_its_epochs_and_producers() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let sent = checked(keyed("a=2").producer(7, 0, 0));
    write(&mut log, &["a=1"]);
    log.append(checked(&keyed("a=x")), LeaderEpoch(2), NOW).unwrap();
    log.append(sent.clone(), LeaderEpoch(2), NOW).unwrap();
    for words in ["a=3", "z=1"] {
        log.append(checked(&keyed(words)), LeaderEpoch(3), NOW).unwrap();
    }
    log.set_config(config(ONE_SEGMENT));
    compact(&mut log, PARAMETERS, 0).unwrap();

    let (_, mut copy) = memory_log(ONE_SEGMENT);
    copy.append_replicated(&read_all(&log).unwrap(), NOW).unwrap();
    assert_eq!(show(&copy), "3:a=3 4:z=1");
    assert_eq!(copy.end_offset_for_epoch(LeaderEpoch(1)), (Some(LeaderEpoch(1)), Offset(1)));
    let retried = copy.append(sent, LeaderEpoch(3), NOW).unwrap();
    assert_eq!((retried.base_offset, retried.bytes), (Offset(2), None));
}

#[test]
fn interrupted_jobs_are_stale_and_a_full_volume_changes_nothing() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1", "a=2", "z=1"]);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let before = contents(&*disk, DIR);
    let plan = |log: &mut Log| log.plan_compaction(PARAMETERS, NOW).unwrap().unwrap();
    assert!(matches!(plan(&mut log).run(10), Err(LogError::Write(_))));
    let interrupted = plan(&mut log);
    log.interrupt_compaction();
    assert!(matches!(interrupted.run(u64::MAX), Err(LogError::Stale)));
    assert_eq!(contents(&*disk, DIR), before);

    let read = log.plan_read(Offset(0), END, 1000, true);
    compact(&mut log, PARAMETERS, 0).unwrap();
    assert!(matches!(read.run(), Err(LogError::Stale)));
}

#[test]
fn a_step_that_is_interrupted_after_it_has_run_leaves_no_file() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1", "a=2", "z=1"]);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let before = disk.list(DIR.as_ref()).unwrap();
    let step = log.plan_compaction(PARAMETERS, NOW).unwrap().unwrap().run(u64::MAX).unwrap();
    assert_ne!(disk.list(DIR.as_ref()).unwrap(), before);
    log.interrupt_compaction();
    assert!(log.finish_compaction(step, NOW).is_none());
    assert!(log.wants_checkpoint());

    // The next pass runs before the checkpoint, which must not remove what that pass writes.
    let step = log.plan_compaction(PARAMETERS, NOW).unwrap().unwrap().run(u64::MAX).unwrap();
    drop(log.finish_compaction(step, NOW));
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let (names, shown) = (disk.list(DIR.as_ref()).unwrap(), show(&log));
    assert_eq!(show(&reopen(&disk).unwrap()), shown);
    assert_eq!(disk.list(DIR.as_ref()).unwrap(), names, "recovery has found a leftover");
}

#[test]
fn a_crash_at_any_point_loses_no_value_and_revives_none() {
    for calls in 0.. {
        let mut has_finished = false;
        for seed in 0..8 {
            let (disk, mut log) = memory_log(200);
            write(
                &mut log,
                &["a=1 b=1", "c=1", "a=2 d=1", "b", "c=2 e=1", "d", "a=3", "f=1", "z=1"],
            );
            flush(&mut log, FlushDepth::Checkpoint).unwrap();
            let expected = table(&log);
            disk.inject(InjectedFault::Halt, calls);
            has_finished =
                [0, 2].into_iter().all(|hours| compact(&mut log, PARAMETERS, hours).is_ok());
            drop(log);
            disk.clear_fault();
            disk.crash(seed);

            let mut log = reopen(&disk).unwrap();
            assert_eq!(table(&log), expected, "after {calls} calls, with seed {seed}");
            (3..6).for_each(|hours| _ = compact(&mut log, PARAMETERS, hours).unwrap());
            assert_eq!(by_offset(&log).len(), expected.len());
            assert_eq!(table(&log), expected);
        }
        if has_finished {
            return assert!(calls > 20);
        }
    }
}

fn stored_bytes(disk: &MemoryDisk) -> usize {
    contents(disk, DIR).iter().map(|(_, bytes)| bytes.len()).sum()
}

/// Writes `rounds` values of 4,000 bytes for each of `keys` keys.
fn overwrite(log: &mut Log, keys: usize, rounds: usize) {
    for index in 0..keys * rounds {
        write(log, &[&format!("{}={index:04000}", index % keys)]);
    }
}

const LOW_SPACE: CompactionParameters =
    CompactionParameters { space: SpaceLimits { is_low: true, ..SpaceLimits::NONE }, ..PARAMETERS };

#[test]
fn a_segment_whose_live_records_exceed_the_free_space_is_compacted_in_parts() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    overwrite(&mut log, 100, 4);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let (expected, volume_bytes) = (table(&log), stored_bytes(&disk) + 100_000);
    assert!(
        log.plan_compaction(LOW_SPACE, NOW).unwrap().is_none(),
        "the first call only rolls the segment"
    );
    flush(&mut log, FlushDepth::Checkpoint).unwrap();

    let mut next = log.plan_compaction(LOW_SPACE, NOW).unwrap();
    while let Some(job) = next {
        let step = job.run((volume_bytes - stored_bytes(&disk)) as u64 / 2).unwrap();
        assert!(stored_bytes(&disk) < volume_bytes);
        next = log.finish_compaction(step, NOW);
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        assert_eq!(table(&log), expected);
    }
    assert!(stored_bytes(&disk) < 420_000, "{}", stored_bytes(&disk));
    let log = reopen(&disk).unwrap();
    assert_eq!((by_offset(&log).len(), table(&log)), (100, expected));
    assert!(!log.wants_checkpoint(), "an index was mistaken for corrupt");
}

#[test]
fn a_crash_while_a_segment_is_split_loses_no_value_and_revives_none() {
    let run = |log: &mut Log, hours: i64| {
        compact_with_free_space(log, PARAMETERS, Timestamp(NOW.0 + hours * 3_600_001), 200)
    };
    for calls in 0.. {
        let mut has_finished = false;
        for seed in 0..4 {
            let (disk, mut log) = memory_log(ONE_SEGMENT);
            write(&mut log, &["a=1 b=1", "c=1", "a=2 d=1", "b", "c=2 e=1", "d", "a=3", "f=1"]);
            log.roll_at_size(1).unwrap();
            flush(&mut log, FlushDepth::Checkpoint).unwrap();
            let expected = table(&log);
            disk.inject(InjectedFault::Halt, calls);
            has_finished = [0, 2].into_iter().all(|hours| run(&mut log, hours).is_ok());
            drop(log);
            disk.clear_fault();
            disk.crash(seed);

            let mut log = reopen(&disk).unwrap();
            assert_eq!(table(&log), expected, "after {calls} calls, with seed {seed}");
            (3..6).for_each(|hours| _ = run(&mut log, hours).unwrap());
            assert_eq!((by_offset(&log).len(), table(&log)), (expected.len(), expected));
        }
        if has_finished {
            return assert!(calls > 40);
        }
    }
}

#[test]
fn a_truncation_into_a_split_segment_still_knows_its_producers() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    let sent =
        |sequence: i32| checked(keyed(&format!("{}=1", sequence.max(1))).producer(7, 0, sequence));
    (0..8).for_each(|sequence| _ = log.append(sent(sequence), LeaderEpoch(1), NOW).unwrap());
    log.roll_at_size(1).unwrap();
    assert!(compact_with_free_space(&mut log, PARAMETERS, NOW, 300).unwrap());
    log.truncate(Offset(7)).unwrap();
    assert_eq!(log.append(sent(5), LeaderEpoch(1), NOW).unwrap().base_offset, Offset(5));
    assert_eq!(log.append(sent(7), LeaderEpoch(1), NOW).unwrap().base_offset, Offset(7));
}

#[test]
fn a_pass_that_reclaims_little_delays_the_next_by_what_it_wrote() {
    let settings = CompactionSettings { delete_retention: Duration::ZERO, ..PARAMETERS.settings };
    let (_, mut log) = memory_log(ONE_SEGMENT);
    overwrite(&mut log, 900, 1);
    let mut passes = Vec::new();
    for second in 0..12 {
        log.roll_at_size(1).unwrap();
        let now = Timestamp(NOW.0 + second * 1000);
        if compact_with_free_space(
            &mut log,
            CompactionParameters { settings, ..PARAMETERS },
            now,
            u64::MAX,
        )
        .unwrap()
        {
            passes.push(second);
        }
        write(&mut log, &[&second.to_string()]);
    }
    assert_eq!(passes, [0, 1, 5, 9], "rewriting 3.5 MiB takes four seconds to pay for");
    assert!(!by_offset(&log).contains_key(&0) && !by_offset(&log).contains_key(&900));
}

#[test]
fn a_large_segment_is_not_rewritten_to_join_a_small_one() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    overwrite(&mut log, 100, 1);
    for words in ["a=1", "a=2", "z=1"] {
        log.roll_at_size(1).unwrap();
        write(&mut log, &[words]);
    }
    compact(&mut log, PARAMETERS, 0).unwrap();
    assert!(disk.size_bytes(&file(DIR, 0, "log")).is_ok());
    assert!(show(&log).ends_with("99 101:a=2 102:z=1"));
}

#[test]
fn a_marker_stays_while_the_first_snapshot_shows_its_transaction_as_open() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let batch = CheckedBatch::from_builder(keyed("a=1").producer(7, 0, 0).transactional());
    let marker = TransactionMarker {
        producer_id: 7,
        producer_epoch: 0,
        is_commit: true,
        coordinator_epoch: 0,
    };
    for batch in [batch, marker.to_batch(NOW)] {
        log.append(batch, LeaderEpoch(1), NOW).unwrap();
    }
    write(&mut log, &["y=1", "z=1"]);
    log.advance_log_start_offset(Offset(1));
    log.plan_retention(None, None, END, Timestamp(i64::MAX / 2)).unwrap().run().unwrap();
    log.set_config(config(ONE_SEGMENT));
    (0..4).for_each(|round| _ = compact(&mut log, PARAMETERS, round * 2).unwrap());
    assert_eq!(Vec::from_iter(by_offset(&log).into_keys()), [1, 2, 3]);
}

proptest! {
    #[test]
    fn a_small_key_map_gives_the_same_result_in_more_passes(
        written in vec(vec((0..8_u8, any::<bool>()), 1..6), 1..20),
        max_keys in 1..4_usize,
        segment_bytes in 1..900_u64,
        free_bytes in 160..1000_u64,
    ) {
        let (_, mut log) = memory_log(segment_bytes);
        for (index, batch) in written.iter().enumerate() {
            let word = |&(key, has_value): &(u8, bool)| if has_value { format!("{key}={index}") } else { key.to_string() };
            write(&mut log, &[&Vec::from_iter(batch.iter().map(word)).join(" ")]);
        }
        log.set_config(config(ONE_BATCH_PER_SEGMENT));
        write(&mut log, &["z=1"]);
        log.set_config(config(segment_bytes));
        let expected = table(&log);
        for hours in 0..110 {
            let now = Timestamp(NOW.0 + hours * 3_600_001);
            compact_with_free_space(&mut log, CompactionParameters { max_keys, ..PARAMETERS }, now, free_bytes).unwrap();
            prop_assert_eq!(&table(&log), &expected);
        }
        prop_assert_eq!(by_offset(&log).len(), expected.len());
    }
}

#[test]
fn deleted_records_are_hidden_at_once_and_their_segments_go() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    for timestamps in [&[99][..], &[90, 10, 30], &[20]] {
        log.append(checked(&records(timestamps, 1)), LeaderEpoch(1), NOW).unwrap();
    }
    log.advance_log_start_offset(Offset(2));
    let find = |search| log.plan_search(search, END).run().unwrap().unwrap().offset.0;
    assert_eq!(
        [TimestampQuery::AtOrAfter(Timestamp(0)), TimestampQuery::MaxTimestamp].map(find),
        [2, 3]
    );
    assert_eq!((log.log_start_offset(), log.durable_log_start_offset()), (Offset(2), Offset(0)));

    log.plan_retention(None, None, END, NOW).unwrap().run().unwrap();
    disk.crash(0);
    let log = reopen(&disk).unwrap();
    assert_eq!((log.first_stored_offset(), log.log_start_offset()), (Offset(1), Offset(2)));
}
