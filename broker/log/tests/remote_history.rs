//! Logs whose oldest records are only in the bucket.

use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{FlushDepth, Log, RemoteHistory};

use crate::fixture::*;

/// Returns the log start offset, the first stored offset and the log end offset.
fn offsets(log: &Log) -> [i64; 3] {
    [log.log_start_offset(), log.first_stored_offset(), log.end_offset()].map(|offset| offset.0)
}

fn evict(log: &mut Log, below: i64) {
    log.evict(Offset(below));
    log.plan_retention(None, None, END, NOW).unwrap().run().unwrap();
}

#[test]
fn eviction_keeps_the_log_start_offset_even_if_the_checkpoint_is_lost() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let batches = fill(&mut log, 5, 10);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    evict(&mut log, 3);
    assert_eq!((offsets(&log), read_all(&log).unwrap()), ([0, 3, 5], batches[3..].concat()));
    assert!(disk.size_bytes(&file(DIR, 2, "log")).is_err());
    drop(log);
    assert_eq!(offsets(&reopen(&disk).unwrap()), [0, 3, 5]);
    disk.remove(CHECKPOINT.as_ref()).unwrap();
    let log = reopen(&disk).unwrap();
    assert_eq!((offsets(&log), log.has_remote_history()), ([0, 3, 5], true));
}

#[test]
fn a_log_that_starts_after_remote_history_knows_the_producers_at_that_offset() {
    let (_, mut leader) = memory_log(ONE_SEGMENT);
    let batch = |sequence| checked(records(&[0], 1).producer(7, 0, sequence));
    for sequence in 0..3 {
        leader.append(batch(sequence), LeaderEpoch(sequence), NOW).unwrap();
    }
    let state = leader.plan_prefix(Offset(2)).run(usize::MAX).unwrap();
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    log.start_after(&RemoteHistory { log_start_offset: Offset(1), end_offset: Offset(2), state })
        .unwrap();
    drop(log);
    let mut log = reopen(&disk).unwrap();
    assert_eq!((offsets(&log), log.producer(7).unwrap().last_sequence), ([1, 2, 2], 1));
    let retried = log.append(batch(1), LeaderEpoch(3), NOW).unwrap();
    assert_eq!((retried.bytes, log.end_offset()), (None, Offset(2)));
    log.append_replicated(&read_one(&leader, 2).unwrap(), NOW).unwrap();
    assert_eq!(log.producer(7).unwrap().last_sequence, 2);
}

#[test]
fn a_segment_expires_only_together_with_the_remote_history() {
    const HOUR_MS: i64 = 3_600_000;
    let expire = |log: &mut Log, hours: i64| {
        let now = Timestamp(NOW.0 + hours * HOUR_MS);
        _ = log.plan_retention(Some(Duration::from_hours(1)), None, END, now);
        offsets(log)
    };
    let (disk, mut leader) = memory_log(ONE_BATCH_PER_SEGMENT);
    for hours in [5, 0, 0, 9] {
        let batch = checked(&records(&[NOW.0 + hours * HOUR_MS], 1));
        leader.append(batch, LeaderEpoch(0), NOW).unwrap();
    }
    let stored = [2, 3].map(|offset| read_one(&leader, offset).unwrap()).concat();
    let start_after = |history| {
        let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
        log.start_after(&history).unwrap();
        stored
            .chunks(stored.len() / 2)
            .for_each(|batch| log.append_replicated(batch, NOW).unwrap());
        log
    };
    let state = leader.plan_prefix(Offset(2)).run(usize::MAX).unwrap();
    let follower =
        start_after(RemoteHistory { log_start_offset: Offset(0), end_offset: Offset(2), state });
    flush(&mut leader, FlushDepth::Checkpoint).unwrap();
    evict(&mut leader, 1);
    evict(&mut leader, 2);
    drop(leader);
    for mut log in [reopen(&disk).unwrap(), follower] {
        assert_eq!([expire(&mut log, 4), expire(&mut log, 7)], [[0, 2, 4], [3, 3, 4]]);
    }

    // Only size can show that a history of unknown age has expired.
    let mut log = start_after(RemoteHistory::without_state(Offset(0)..Offset(2)));
    assert_eq!(expire(&mut log, 100), [0, 2, 4]);
    _ = log.plan_retention(None, Some(1), END, NOW);
    assert_eq!(offsets(&log), [3, 3, 4]);
}
