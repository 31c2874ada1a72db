//! The last stable offset and the aborted transactions, through every kind of change to a log.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{CheckedBatch, TransactionMarker};
use millrace_log::*;

use crate::compaction::{PARAMETERS, compact, keyed, show, write};
use crate::fixture::*;

fn send(log: &mut Log, producer: i64, words: &str) {
    let sequence = log.producer(producer).map_or(0, |state| state.last_sequence + 1);
    let batch =
        CheckedBatch::from_builder(keyed(words).producer(producer, 0, sequence).transactional());
    log.append(batch, LeaderEpoch(1), NOW).unwrap();
}

fn end(log: &mut Log, producer_id: i64, is_commit: bool) {
    let marker =
        TransactionMarker { producer_id, producer_epoch: 0, is_commit, coordinator_epoch: 4 };
    log.append(marker.to_batch(NOW), LeaderEpoch(1), NOW).unwrap();
}

/// Returns the last stable offset, and the first offsets of the aborted transactions in a range.
fn view(log: &Log, from: i64, to: i64) -> (i64, Vec<i64>) {
    let aborted = log.aborted_between(Offset(from), Offset(to)).unwrap();
    (
        log.last_stable_offset(log.end_offset()).0,
        aborted.iter().map(|transaction| transaction.first_offset.0).collect(),
    )
}

#[test]
fn transaction_state_survives_a_restart_a_copy_a_truncation_and_retention() {
    let (disk, mut log) = memory_log(200);
    send(&mut log, 1, "a=1");
    send(&mut log, 2, "b=1");
    end(&mut log, 2, false);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    send(&mut log, 2, "b=2");
    end(&mut log, 1, false);
    assert_eq!(
        [view(&log, 0, 3), view(&log, 0, 1), view(&log, 3, 5)],
        [(3, vec![0, 1]), (3, vec![0]), (3, vec![0])]
    );

    let (_, mut copy) = memory_log(ONE_SEGMENT);
    copy.append_replicated(&read_all(&log).unwrap(), NOW).unwrap();
    drop(log);
    let mut log = reopen(&disk).unwrap();
    for same in [&log, &copy] {
        assert_eq!(
            (view(same, 0, 5), same.producer(2).unwrap().coordinator_epoch),
            ((3, vec![0, 1]), 4)
        );
    }
    log.truncate(Offset(4)).unwrap();
    assert_eq!(view(&log, 0, 5), (0, vec![1]));
    log.plan_retention(None, Some(0), END, NOW).unwrap().run().unwrap();
    end(&mut log, 1, true);
    assert_eq!(view(&log, 4, 5), (4, vec![]));
}

#[test]
fn a_batch_outside_its_producers_open_transaction_is_rejected() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    send(&mut log, 1, "a=1");
    let plain = log.append(checked(keyed("a=2").producer(1, 0, 1)), LeaderEpoch(1), NOW);
    assert!(matches!(plain, Err(AppendError::OutsideTransaction(1))));
}

#[test]
fn compaction_lets_no_open_or_aborted_record_replace_a_committed_one() {
    let (_, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    write(&mut log, &["a=1 b=1"]);
    send(&mut log, 1, "a=x");
    end(&mut log, 1, false);
    send(&mut log, 2, "b=x");
    write(&mut log, &["z=1"]);
    let compact_often = |log: &mut Log, from: i64| {
        log.set_config(config(ONE_SEGMENT));
        compact(log, PARAMETERS, from).unwrap();
        log.set_config(config(ONE_BATCH_PER_SEGMENT));
    };
    compact_often(&mut log, 0);
    let shown = show(&log);
    assert!(shown.starts_with("0:a=1 1:b=1 3:") && shown.ends_with("4:b=x 5:z=1"), "{shown}");
    assert_eq!(view(&log, 0, 4), (4, vec![2]));

    // Once the producers have expired, the emptied batch is removed, and then its marker and its
    // index entry.
    end(&mut log, 2, true);
    assert!(log.plan_retention(None, None, END, millrace_ids::Timestamp(i64::MAX / 2)).is_none());
    for hours in [2, 4, 6] {
        write(&mut log, &["z=1", "z=1"]);
        compact_often(&mut log, hours);
    }
    assert!(show(&log).starts_with("0:a=1 4:b=x 6:"), "{}", show(&log));
    assert!(view(&log, 0, 100).1.is_empty());
}

#[test]
fn a_truncation_keeps_the_fence_against_earlier_coordinators() {
    let (_, mut log) = memory_log(ONE_SEGMENT);
    send(&mut log, 1, "a=1");
    end(&mut log, 1, true);
    send(&mut log, 1, "a=2");
    log.truncate(Offset(2)).unwrap();
    assert_eq!(log.producer(1).unwrap().coordinator_epoch, 4);
}
