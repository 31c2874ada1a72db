//! Rolling and removing segments.

use std::time::Duration;

use millrace_disk::{Disk, InjectedFault};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{FlushDepth, Log, LogConfig, LogError};
use millrace_metadata::ClusterTime;

use crate::fixture::*;

/// Appends one segment of 68 bytes for each timestamp.
fn segments(log: &mut Log, timestamps: &[i64]) {
    for &timestamp in timestamps {
        let arrival = Timestamp(if timestamp < 0 { 50 } else { timestamp.min(50) });
        log.append(checked(&records(&[timestamp], 0)), LeaderEpoch(0), arrival).unwrap();
    }
}

/// Returns the first stored offset after retention has run at time 100.
fn start_after(timestamps: &[i64], age_ms: Option<u64>, bytes: Option<u64>, below: i64) -> i64 {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    segments(&mut log, timestamps);
    let age = age_ms.map(Duration::from_millis);
    if let Some(job) = log.plan_retention(age, bytes, Offset(below), Timestamp(100)) {
        job.run().unwrap();
    }
    let start = log.first_stored_offset().0;
    for base_offset in 0..timestamps.len() as i64 {
        assert_eq!(
            disk.size_bytes(&file(DIR, base_offset, "log")).ok(),
            (base_offset >= start).then_some(68)
        );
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

const DAY_MS: i64 = 86_400_000;

fn expires(log: &mut Log, retention_ms: i64, now_ms: i64) -> bool {
    let age = Duration::from_millis(retention_ms as u64);
    log.plan_retention(Some(age), None, END, Timestamp(now_ms)).is_some()
}

#[test]
fn replayed_records_stay_for_five_minutes_or_the_retention_if_that_is_shorter() {
    for (retention_ms, kept_ms) in [(DAY_MS, 300_000), (1000, 1000)] {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        log.append(checked(&records(&[0], 0)), LeaderEpoch(0), Timestamp(10 * DAY_MS)).unwrap();
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        let mut log = reopen(&disk).unwrap();
        assert!(!expires(&mut log, retention_ms, 10 * DAY_MS + kept_ms));
        assert!(expires(&mut log, retention_ms, 10 * DAY_MS + kept_ms + 1));
    }
}

#[test]
fn after_a_crash_the_five_minutes_start_at_the_latest_that_the_time_can_be() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    log.append(checked(&records(&[0], 0)), LeaderEpoch(0), Timestamp(10 * DAY_MS)).unwrap();
    let mut log = reopen(&disk).unwrap();
    assert!(!expires(&mut log, DAY_MS, 20 * DAY_MS), "what has no date does not expire");
    log.handle_cluster_time(ClusterTime { earliest: Timestamp(0), latest: Timestamp(11 * DAY_MS) });
    assert!(!expires(&mut log, DAY_MS, 11 * DAY_MS + 300_000));
    assert!(expires(&mut log, DAY_MS, 11 * DAY_MS + 300_001));
}

#[test]
fn a_clock_that_ran_ahead_does_not_hold_up_retention_once_all_clocks_agree() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    log.append(checked(&records(&[0], 0)), LeaderEpoch(0), Timestamp(900 * DAY_MS)).unwrap();
    log.handle_cluster_time(ClusterTime { earliest: Timestamp(0), latest: Timestamp(1) });
    assert!(!expires(&mut log, DAY_MS, 10 * DAY_MS));
    log.handle_cluster_time(ClusterTime::exactly(Timestamp(10 * DAY_MS)));
    assert!(expires(&mut log, DAY_MS, 10 * DAY_MS + 300_001));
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
fn nothing_is_removed_at_or_after_the_given_offset() {
    assert_eq!(start_after(&[10, 20, 30], Some(0), Some(0), 2), 2);
}

#[test]
fn the_end_the_epoch_and_the_producers_outlive_every_record() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let batch = checked(records(&[1, 2], 0).producer(7, 0, 0));
    log.append(batch.clone(), LeaderEpoch(4), NOW).unwrap();
    let later = Timestamp(NOW.0 + 1);
    log.plan_retention(Some(Duration::ZERO), None, END, later).unwrap().run().unwrap();
    disk.crash(0);

    let mut log = reopen(&disk).unwrap();
    assert_eq!(
        (log.first_stored_offset(), log.end_offset(), log.size_bytes()),
        (Offset(2), Offset(2), 0)
    );
    assert_eq!(log.last_epoch(), Some(LeaderEpoch(4)));
    let retry = log.append(batch, LeaderEpoch(5), NOW).unwrap();
    assert_eq!(
        (retry.base_offset, retry.max_timestamp, retry.bytes),
        (Offset(0), Timestamp(2), None)
    );
}

#[test]
fn on_a_full_disk_indexes_are_removed_first_and_the_job_is_planned_again() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    fill(&mut log, 2, 40_000);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    disk.inject(InjectedFault::Full, 0);
    let result = log.plan_retention(None, Some(1), END, NOW).unwrap().run();
    assert!(matches!(result, Err(LogError::Write(_))));
    assert!(disk.size_bytes(&file(DIR, 0, "index")).is_err());
    assert!(disk.size_bytes(&file(DIR, 1, "index")).is_ok());

    disk.clear_fault();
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
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    assert!(!log.wants_checkpoint());
}
