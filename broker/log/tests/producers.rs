//! Idempotence, by the rules of KIP-98 and KIP-360.

mod spill;

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{AppendError, FlushDepth, Log};
use millrace_metadata::ClusterTime;

use crate::fixture::*;

const DAY_MS: i64 = 86_400_000;

/// Passes in the time and runs retention, as a broker does every few seconds.
fn tick(log: &mut Log, now_ms: i64) {
    log.handle_cluster_time(ClusterTime::exactly(Timestamp(now_ms)));
    assert!(log.plan_retention(None, None, END, Timestamp(now_ms)).is_none());
}

/// Sends a batch of two records, and describes the outcome.
fn send(log: &mut Log, id: i64, epoch: i16, sequence: i32, now_ms: i64) -> String {
    tick(log, now_ms);
    let batch = checked(records(&[1, 2], 0).producer(id, epoch, sequence));
    match log.append(batch, LeaderEpoch(0), Timestamp(now_ms)) {
        Ok(appended) if appended.bytes.is_some() => format!("new at {}", appended.base_offset),
        Ok(original) => format!("was at {}", original.base_offset),
        Err(AppendError::OutOfOrderSequence { expected, .. }) => format!("expected {expected}"),
        Err(AppendError::StaleProducerEpoch { current, .. }) => format!("fenced by {current}"),
        Err(error) => panic!("{error}"),
    }
}

/// Each line is a producer epoch, a sequence number, the time and the outcome.
#[track_caller]
fn check(script: &[(i16, i32, i64, &str)]) {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    for line @ &(epoch, sequence, now_ms, outcome) in script {
        assert_eq!(send(&mut log, 7, epoch, sequence, now_ms), outcome, "{line:?}");
    }
}

#[test]
fn an_unknown_producer_starts_anywhere_and_then_keeps_order() {
    check(&[
        (0, 40, 0, "new at 0"),
        (0, 43, 0, "expected 42"),
        (0, 41, 0, "expected 42"),
        (0, 42, 0, "new at 2"),
        (0, 40, 0, "was at 0"),
    ]);
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old() {
    check(&[
        (0, 0, 0, "new at 0"),
        (1, 2, 0, "expected 0"),
        (1, 0, 0, "new at 2"),
        (0, 0, 0, "fenced by 1"),
        (0, 2, 0, "fenced by 1"),
    ]);
}

#[test]
fn sequence_numbers_wrap_between_batches_and_inside_one() {
    check(&[(0, i32::MAX - 1, 0, "new at 0"), (0, 1, 0, "expected 0"), (0, 0, 0, "new at 2")]);
    check(&[(0, i32::MAX, 0, "new at 0"), (0, 1, 0, "new at 2"), (0, i32::MAX, 0, "was at 0")]);
}

#[test]
fn a_producer_expires_a_day_after_its_last_append() {
    check(&[
        (0, 0, 0, "new at 0"),
        (0, 2, 10, "new at 2"),
        (0, 0, DAY_MS + 9, "was at 0"),
        (0, 0, DAY_MS + 10, "new at 4"),
    ]);
}

#[test]
fn a_replayed_producer_is_not_as_old_as_its_records() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    send(&mut log, 7, 0, 0, 9 * DAY_MS);
    let mut log = reopen(&disk).unwrap();
    assert_eq!(send(&mut log, 7, 0, 0, 9 * DAY_MS), "was at 0");
    assert_eq!(send(&mut log, 7, 0, 0, 10 * DAY_MS), "new at 2");
}

#[test]
fn no_number_of_producers_makes_the_log_forget_one() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    for id in 0..10_000 {
        send(&mut log, id, 0, 0, 0);
    }
    send(&mut log, 0, 0, 2, 0);
    send(&mut log, 10_000, 0, 0, 0);
    assert_eq!(send(&mut log, 0, 0, 0, 0), "was at 0");
    assert_eq!(send(&mut log, 2, 0, 0, 0), "was at 4");
    assert_eq!(send(&mut log, 1, 0, 0, 0), "was at 2");
}

#[test]
fn a_truncation_skips_a_corrupt_producer_snapshot() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    for sequence in [0, 2, 4, 6] {
        send(&mut log, 7, 0, sequence, 0);
    }
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    disk.flip_bit(&file(DIR, 4, "producers"), 200).unwrap();
    log.truncate(Offset(4)).unwrap();
    assert_eq!(send(&mut log, 7, 0, 2, 0), "was at 2");
    assert_eq!(send(&mut log, 7, 0, 6, 0), "expected 4");
}
