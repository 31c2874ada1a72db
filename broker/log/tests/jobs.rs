//! The disk operations that each job makes, and jobs that become stale or fail.

use millrace_disk::{Disk, DiskCounts, InjectedFault};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{FlushDepth, Log, LogError, TimestampQuery};

use crate::fixture::*;

#[test]
fn an_empty_log_leaves_no_trace() {
    let (disk, _) = memory_log(ONE_SEGMENT);
    let mut log = reopen(&disk).unwrap();
    log.append_replicated(&[], NOW).unwrap();
    log.truncate(Offset(0)).unwrap();
    log.truncate_fully_and_start_at(Offset(0)).unwrap();
    assert!(log.plan_flush(FlushDepth::Checkpoint).is_none());
    assert!(log.plan_retention(None, Some(0), END, NOW).is_none());
    assert_eq!(disk.list("/".as_ref()).unwrap(), [""; 0]);
}

#[test]
fn a_destroyed_log_stays_gone() {
    for seed in 0..20 {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        Log::destroy(&*disk, DIR.as_ref()).unwrap();
        fill(&mut log, 1, 10);
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        Log::destroy(&*disk, DIR.as_ref()).unwrap();
        disk.crash(seed);
        assert_eq!(disk.list("/topic".as_ref()).unwrap(), [""; 0]);
    }
}

#[test]
fn an_append_is_one_write_and_no_fsync_even_when_it_rolls() {
    let (disk, mut log) = memory_log(100_000);
    fill(&mut log, 50, 10_000);
    assert_eq!(disk.counts(), DiskCounts { writes: 50, fsyncs: 0, read_bytes: 0 });
}

#[test]
fn flushing_records_takes_one_fsync_once_the_directory_entries_are_durable() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    for fsyncs in [4, 5, 6] {
        fill(&mut log, 2, 40_000);
        flush(&mut log, FlushDepth::Records).unwrap();
        assert_eq!((disk.counts().fsyncs, log.flushed_offset()), (fsyncs, log.end_offset()));
    }
}

#[test]
fn a_flush_covers_only_the_records_from_before_it_was_planned() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 2, 0);
    let job = log.plan_flush(FlushDepth::Records).unwrap();
    fill(&mut log, 1, 0);
    log.finish_flush(job.run().unwrap());
    assert_eq!(log.flushed_offset(), Offset(2));
}

#[test]
fn opening_reads_only_the_checkpoint_and_what_follows_it() {
    let (disk, mut log) = memory_log(200_000);
    fill(&mut log, 50, 10_000);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let checkpoint_bytes = disk.size_bytes(CHECKPOINT.as_ref()).unwrap();
    for tail in [0, 2] {
        let tail_bytes = fill(&mut log, tail, 100).concat().len() as u64;
        let before = disk.counts();
        log = reopen(&disk).unwrap();
        let read_bytes = before.read_bytes + checkpoint_bytes + tail_bytes;
        assert_eq!(disk.counts(), DiskCounts { read_bytes, ..before });
        assert_eq!(
            (log.flushed_offset(), log.end_offset()),
            (Offset(50), Offset(50 + tail as i64))
        );
    }
}

#[test]
fn the_index_keeps_reads_and_searches_short_in_a_long_segment() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let batches = fill(&mut log, 1_000, 9_000);
    assert_eq!(
        disk.counts().writes,
        1_002,
        "the index is written twice, and its rest is in memory"
    );
    for offset in (0..1_000).step_by(37) {
        let before = disk.counts().read_bytes;
        assert_eq!(read_one(&log, offset).unwrap(), batches[offset as usize]);
        let found =
            log.plan_search(TimestampQuery::AtOrAfter(Timestamp(offset)), END).run().unwrap();
        assert_eq!(found.unwrap().offset, Offset(offset));
        assert!(disk.counts().read_bytes - before < 400_000);
    }
}

#[test]
fn a_read_takes_as_many_batches_as_fit() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    let batches = fill(&mut log, 10, 10);
    let size_bytes = batches[0].len();
    for (below, max_bytes, end) in [(9, 3 * size_bytes, 5), (9, 3 * size_bytes - 1, 4), (6, 999, 6)]
    {
        let outcome = log.plan_read(Offset(2), Offset(below), max_bytes, false).run().unwrap();
        assert_eq!(
            (outcome.end_offset.0, outcome.bytes.to_vec()),
            (end, batches[2..end as usize].concat())
        );
    }
}

#[test]
fn reads_and_searches_are_stale_after_their_records_were_removed() {
    let changes: [fn(Log) -> Option<Log>; 4] = [
        |mut log| {
            log.truncate(Offset(0)).unwrap();
            fill(&mut log, 3, 10);
            Some(log)
        },
        |mut log| log.truncate_fully_and_start_at(Offset(0)).map(|()| log).ok(),
        |mut log| log.plan_retention(None, Some(1), END, NOW)?.run().map(|()| log).ok(),
        |_| None,
    ];
    for change in changes {
        let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
        fill(&mut log, 3, 10);
        let read = log.plan_read(Offset(0), END, 999, true);
        let search = log.plan_search(TimestampQuery::AtOrAfter(Timestamp(0)), END);
        let _log = change(log);
        assert!(matches!(read.run(), Err(LogError::Stale)));
        assert!(matches!(search.run(), Err(LogError::Stale)));
    }
}

#[test]
fn retention_spares_the_reads_after_the_new_start() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let batches = fill(&mut log, 3, 10);
    let read = log.plan_read(Offset(2), END, 999, true);
    log.plan_retention(None, Some(1), END, NOW).unwrap().run().unwrap();
    assert_eq!(read.run().unwrap().bytes, batches[2]);
    assert!(matches!(read_one(&log, 1), Err(LogError::Stale)));
}

#[test]
fn a_failed_fsync_is_never_retried() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 1, 10);
    disk.inject(InjectedFault::Fsync, 0);
    assert!(flush(&mut log, FlushDepth::Records).unwrap_err().is_fatal());
    disk.clear_fault();
    assert!(flush(&mut log, FlushDepth::Records).unwrap_err().is_fatal());
    assert!(log.append_replicated(&[], NOW).unwrap_err().is_fatal());
    assert_eq!((disk.counts().fsyncs, log.flushed_offset()), (1, Offset(0)));
}

#[test]
fn bad_replicated_batches_change_nothing() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 2, 10);
    let before = contents(&*disk, DIR);
    let at = |base_offset, epoch| {
        records(&[0], 10).build_at(Offset(base_offset), LeaderEpoch(epoch)).to_vec()
    };
    let mut flipped = at(3, 1);
    flipped[70] ^= 1;
    let cases = [
        (vec![at(1, 1)], "before the end at 2"),
        (vec![at(2, 0)], "epoch 0, below 1"),
        (vec![at(2, 1), at(2, 1)], "before the end at 3"),
        (vec![at(2, 3), at(3, 2)], "epoch 2, below 3"),
        (vec![at(2, 1), flipped], ""),
        (vec![at(2, 1), at(3, 1)[..70].to_vec()], ""),
        (vec![at(2, 1), vec![0]], ""),
        (vec![at(i64::MAX, 1)], ""),
    ];
    for (batches, cause) in cases {
        let error = log.append_replicated(&batches.concat(), NOW).unwrap_err();
        assert!(matches!(&error, LogError::BadBatches(text) if text.contains(cause)), "{error}");
        assert_eq!((log.end_offset(), log.last_epoch()), (Offset(2), Some(LeaderEpoch(1))));
        assert_eq!(contents(&*disk, DIR), before);
    }
}
