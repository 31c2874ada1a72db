//! Rolling and removing segments.

use std::time::Duration;

use millrace_cluster::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{Disk, Fault, Log, LogConfig, LogError, SyncDepth};

use crate::fixture::*;

/// A segment of 68 bytes for each timestamp.
fn segments(log: &mut Log, timestamps: &[i64]) {
    for &timestamp in timestamps {
        log.append(checked(&records(&[timestamp], 0)), LeaderEpoch(0), Timestamp(50)).unwrap();
    }
}

/// The start after retention at time 100.
fn start_after(timestamps: &[i64], age_ms: Option<u64>, bytes: Option<u64>, below: i64) -> i64 {
    let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
    segments(&mut log, timestamps);
    let age = age_ms.map(Duration::from_millis);
    if let Some(job) = log.plan_retention(age, bytes, Offset(below), Timestamp(100)) {
        job.run().unwrap();
    }
    let start = log.start_offset().0;
    for base in 0..timestamps.len() as i64 {
        assert_eq!(disk.size_bytes(&file(DIR, base, "log")).ok(), (base >= start).then_some(68));
    }
    start
}

#[test]
fn by_age_it_stops_at_the_first_segment_that_is_young_enough() {
    assert_eq!(start_after(&[10, 20, 30], None, None, 3), 0);
    assert_eq!(start_after(&[10, 20, 30], Some(80), None, 3), 1);
    assert_eq!(start_after(&[10, 20, 30], Some(79), None, 3), 2);
    assert_eq!(start_after(&[10, 500, 30], Some(0), None, 3), 1);
    assert_eq!(start_after(&[10, 20, 30], Some(0), None, 3), 3);
}

#[test]
fn records_without_a_timestamp_age_from_their_arrival() {
    assert_eq!(start_after(&[-1], Some(50), None, 1), 0);
    assert_eq!(start_after(&[-1], Some(49), None, 1), 1);
}

#[test]
fn by_size_it_never_leaves_less_than_the_limit() {
    assert_eq!(start_after(&[10, 20, 30], None, Some(137), 3), 0);
    assert_eq!(start_after(&[10, 20, 30], None, Some(136), 3), 1);
    assert_eq!(start_after(&[10, 20, 30], None, Some(1), 3), 2);
    assert_eq!(start_after(&[10, 20, 30], None, Some(0), 3), 3);
    assert_eq!(start_after(&[500, 20, 99], Some(10), Some(136), 3), 2);
}

#[test]
fn nothing_goes_from_the_given_offset_on() {
    assert_eq!(start_after(&[10, 20, 30], Some(0), Some(0), 2), 2);
}

#[test]
fn the_end_the_epoch_and_the_producers_outlive_every_record() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let batch = checked(records(&[1, 2], 0).producer(7, 0, 0));
    log.append(batch.clone(), LeaderEpoch(4), NOW).unwrap();
    log.plan_retention(Some(Duration::ZERO), None, END, NOW).unwrap().run().unwrap();
    disk.crash(0);

    let mut log = reopen(&disk).unwrap();
    assert_eq!((log.start_offset(), log.end_offset(), log.size_bytes()), (Offset(2), Offset(2), 0));
    assert_eq!(log.last_epoch(), Some(LeaderEpoch(4)));
    let retry = log.append(batch, LeaderEpoch(5), NOW).unwrap();
    assert_eq!((retry.base, retry.max_timestamp, retry.bytes), (Offset(0), Timestamp(2), None));
}

#[test]
fn a_full_disk_gives_up_indexes_first_and_the_job_is_planned_again() {
    let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
    fill(&mut log, 2, 40_000);
    sync(&mut log, SyncDepth::Checkpoint).unwrap();
    disk.inject(Fault::Full, 0);
    let result = log.plan_retention(None, Some(1), END, NOW).unwrap().run();
    assert!(matches!(result, Err(LogError::Write(_))));
    assert!(disk.size_bytes(&file(DIR, 0, "index")).is_err());
    assert!(disk.size_bytes(&file(DIR, 1, "index")).is_ok());

    disk.heal();
    log.plan_retention(None, None, END, NOW).unwrap().run().unwrap();
    assert!(disk.size_bytes(&file(DIR, 0, "log")).is_err());
    assert!(log.plan_retention(None, None, END, NOW).is_none());
}

#[test]
fn a_segment_rolls_by_age_and_then_wants_a_checkpoint() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    log.set_config(LogConfig { segment_age: Duration::from_millis(10), ..config(ONE_SEGMENT) });
    for (now_ms, rolled) in [(100, false), (110, false), (111, true)] {
        log.append(checked(&records(&[0], 0)), LeaderEpoch(0), Timestamp(now_ms)).unwrap();
        assert_eq!(log.wants_checkpoint(), rolled);
    }
    assert_eq!(disk.size_bytes(&file(DIR, 2, "log")).unwrap(), 68);
    sync(&mut log, SyncDepth::Checkpoint).unwrap();
    assert!(!log.wants_checkpoint());
}
