//! Transactions over time and across a change of broker. What each request is answered is held to
//! Apache Kafka by `tests/differential`.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use millrace_ids::{Moment, PartitionId, Timestamp, TopicId};
use millrace_metadata::ClusterTime;
use millrace_transactions::TransactionError::*;
use millrace_transactions::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 2 };
const START: TransactionContext = at(0);
const WEEK: Duration = Duration::from_hours(7 * 24);
const SPARE: i64 = 99;

/// When both the monotonic clock and the time of day read `ms`.
const fn at(ms: u64) -> TransactionContext {
    let time = ClusterTime::exactly(Timestamp(ms as i64));
    TransactionContext {
        now: Moment(Duration::from_millis(ms)),
        time,
        admits_new: true,
        free_bytes: usize::MAX,
    }
}

/// When the monotonic clock reads `ms`, and the time of day is between two days.
fn skewed(ms: u64, earliest_day: i64, latest_day: i64) -> TransactionContext {
    let [earliest, latest] = [earliest_day, latest_day].map(|it| Timestamp(it * 86_400_000));
    TransactionContext { time: ClusterTime { earliest, latest }, ..at(ms) }
}

fn no_id() -> Option<i64> {
    panic!("an id is drawn where none is needed")
}

/// With a transaction open for the id `t`, whose timeout is a second.
fn opened() -> (TransactionCoordinator, ProducerIdAndEpoch) {
    let mut shard = TransactionCoordinator::default();
    let producer = shard.handle_init_producer_id("t", None, 1000, || Some(7), START).unwrap();
    shard.handle_add_partitions("t", producer, &[PARTITION], START).unwrap();
    (shard, producer)
}

/// Another broker takes over from the last record, and says which markers it would write.
fn fail_over(shard: &mut TransactionCoordinator) -> Option<PendingMarkers> {
    fail_over_at(shard, START)
}

fn fail_over_at(
    shard: &mut TransactionCoordinator,
    context: TransactionContext,
) -> Option<PendingMarkers> {
    let (before, mut next) = (shard.get("t").cloned(), TransactionCoordinator::default());
    while let Some(effect) = shard.poll_effect() {
        if let Effect::Store(id, value) = effect {
            next.replay(id.as_bytes(), value.as_deref()).unwrap();
        }
    }
    next.handle_loaded(context);
    assert_eq!(next.get("t"), before.as_ref());
    *shard = next;
    let Effect::WriteMarkers(ending) = shard.poll_effect()? else {
        panic!("loading stores nothing")
    };
    Some(ending)
}

#[test]
fn a_decided_transaction_is_finished_by_the_next_broker_before_another_begins() {
    let (mut shard, first) = opened();
    let second = shard.handle_end_transaction("t", first, true, true, no_id, START).unwrap();
    let ending = fail_over(&mut shard).unwrap();
    assert_eq!((ending.is_commit, ending.producer, second.epoch), (true, second, 1));
    assert_eq!(
        shard.handle_add_partitions("t", second, &[PARTITION], START),
        Err(ConcurrentTransactions)
    );
    shard.handle_markers_written(&ending, START);
    assert_eq!(shard.handle_end_transaction("t", first, true, true, no_id, START), Ok(second));

    shard.handle_add_partitions("t", second, &[PARTITION], START).unwrap();
    assert_eq!(
        shard.handle_end_transaction("t", first, true, true, no_id, START),
        Err(ProducerFenced),
        "a late EndTxn"
    );
    shard.handle_markers_written(&ending, START);
    assert_eq!(shard.get("t").unwrap().state_name(), "Ongoing");
}

#[test]
fn a_new_producer_is_admitted_only_once_the_last_ones_transaction_is_aborted() {
    let (mut shard, old) = opened();
    assert_eq!(
        shard.handle_init_producer_id("t", None, 1000, no_id, START),
        Err(ConcurrentTransactions)
    );
    let ending = fail_over(&mut shard).unwrap();
    assert_eq!((ending.is_commit, ending.producer.epoch), (false, 1));
    shard.handle_markers_written(&ending, START);
    assert_eq!(shard.handle_init_producer_id("t", None, 1000, no_id, START).unwrap().epoch, 2);
    assert_eq!(
        shard.handle_init_producer_id("t", Some(old), 1000, no_id, START),
        Err(ProducerFenced)
    );
    assert_eq!(shard.verify_partitions("t", old, &[PARTITION]), [Err(ProducerFenced)]);
}

#[test]
fn a_timeout_outlasts_a_change_of_broker_and_an_idle_id_expires() {
    let (mut shard, producer) = opened();
    assert_eq!(fail_over(&mut shard), None);
    shard.handle_timer(at(999), WEEK, no_id);
    assert_eq!(shard.next_timer(), at(1000).now);
    shard.handle_timer(at(1000), WEEK, no_id);
    let ending = fail_over(&mut shard).unwrap();
    shard.handle_markers_written(&ending, at(1000));
    assert_eq!(
        shard.handle_end_transaction("t", producer, true, true, no_id, START),
        Err(InvalidState)
    );

    shard.handle_timer(at(1000 + WEEK.as_millis() as u64), WEEK, no_id);
    assert_eq!((fail_over(&mut shard), shard.get("t")), (None, None));
}

#[test]
fn a_producer_whose_epochs_run_out_gets_a_new_id() {
    let (mut shard, mut producer) = opened();
    for _ in 0..i16::MAX {
        let last = producer;
        shard.handle_add_partitions("t", last, &[PARTITION], START).unwrap();
        producer =
            shard.handle_end_transaction("t", last, true, true, || Some(SPARE), START).unwrap();
        let ending = fail_over(&mut shard).unwrap();
        assert_eq!(ending.producer, ProducerIdAndEpoch { epoch: last.epoch + 1, ..last });
        shard.handle_markers_written(&ending, START);
        assert_eq!(
            shard.handle_end_transaction("t", last, true, true, || Some(0), START),
            Ok(producer)
        );
    }
    assert_eq!(producer, ProducerIdAndEpoch { id: SPARE, epoch: 0 });
}

/// Stored formats are promised for ever.
#[test]
fn the_record_is_as_documented() {
    let (mut shard, _) = opened();
    let Some(Effect::Store(_, Some(value))) = std::iter::from_fn(|| shard.poll_effect()).last()
    else {
        panic!()
    };
    let expected =
        "01 01 00 00  0000000000000007 0000  ffffffffffffffff ffff  ffffffffffffffff ffff
        000003e8 0000000000000000 0000000000000000  00000000000000000000000000000001 00000002";
    let found: String = value.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(found, String::from_iter(expected.split_whitespace()));
    assert_eq!(shard.replay(b"t", Some(&value[..value.len() - 1])), Err(RecordError::Malformed));
    for (place, error) in [(0, RecordError::UnknownVersion(9)), (1, RecordError::UnknownState(9))] {
        let mut newer = value.clone();
        newer[place] = 9;
        assert_eq!(shard.replay(b"t", Some(&newer)), Err(error));
    }
}

/// The transaction is open until the monotonic clock reads `ms`, whatever the time of day does.
fn assert_times_out(shard: &mut TransactionCoordinator, ms: u64) {
    shard.handle_timer(skewed(ms - 1, 200, 200), WEEK, no_id);
    assert_eq!(shard.get("t").unwrap().state_name(), "Ongoing");
    shard.handle_timer(skewed(ms, 0, 50), WEEK, no_id);
    assert_eq!(shard.get("t").unwrap().state_name(), "PrepareAbort");
}

#[test]
fn no_jump_of_the_time_of_day_moves_a_timeout() {
    let open = || {
        let (mut shard, context) = (TransactionCoordinator::default(), skewed(0, 0, 100));
        let producer = shard.handle_init_producer_id("t", None, 1000, || Some(7), context).unwrap();
        shard.handle_add_partitions("t", producer, &[PARTITION], context).unwrap();
        let other = PartitionId { index: 3, ..PARTITION };
        shard.handle_add_partitions("t", producer, &[other], skewed(500, 0, 150)).unwrap();
        shard
    };
    assert_times_out(&mut open(), 1000);
    // The next broker cannot tell how long the transaction has run, and gives it one more timeout.
    for (earliest_day, latest_day) in [(0, 100), (50, 50), (100, 200)] {
        let mut shard = open();
        fail_over_at(&mut shard, skewed(5000, earliest_day, latest_day));
        assert_times_out(&mut shard, 6000);
    }
    let (mut shard, _) = opened();
    fail_over_at(&mut shard, TransactionContext { now: at(5000).now, ..at(400) });
    assert_times_out(&mut shard, 5600);
}

#[test]
fn an_id_is_stamped_by_the_latest_time_and_expires_by_the_earliest() {
    let mut shard = TransactionCoordinator::default();
    shard.handle_init_producer_id("t", None, 1000, || Some(7), skewed(0, 0, 100)).unwrap();
    let days = [(0, 200), (100, 200), (50, 50), (106, 106), (107, 107)];
    for (hour, (earliest_day, latest_day)) in (1..).zip(days) {
        shard.handle_timer(skewed(hour * 3_600_000, earliest_day, latest_day), WEEK, no_id);
        assert_eq!(shard.get("t").is_some(), earliest_day < 107, "{earliest_day} {latest_day}");
    }
    assert_eq!(shard.size_bytes(), 0);
}

#[test]
fn at_the_bound_a_producer_goes_on_as_before_and_nothing_is_added() {
    let used_up = TransactionContext { admits_new: false, free_bytes: 0, ..START };
    let partitions = Vec::from_iter((0..101).map(|index| PartitionId { index, ..PARTITION }));
    let (mut shard, producer) = opened();
    shard.handle_add_partitions("t", producer, &partitions[..100], START).unwrap();
    shard.handle_end_transaction("t", producer, true, true, no_id, START).unwrap();
    let size_bytes = shard.size_bytes();
    let ending = fail_over_at(&mut shard, used_up).unwrap();
    shard.handle_markers_written(&ending, used_up);

    assert_eq!(shard.handle_init_producer_id("new", None, 1000, no_id, used_up), Err(OverBudget));
    let producer = shard.handle_init_producer_id("t", None, 1000, no_id, used_up).unwrap();
    assert_eq!(shard.handle_add_partitions("t", producer, &partitions[..100], used_up), Ok(()));
    assert_eq!(shard.handle_add_partitions("t", producer, &partitions, used_up), Err(OverBudget));
    assert!(shard.handle_end_transaction("t", producer, true, true, no_id, used_up).is_ok());
    assert_eq!(shard.size_bytes(), size_bytes);
}

#[test]
fn a_partition_waits_for_a_marker_that_will_come_and_commits_only_on_proof() {
    let resolve = |shard: &TransactionCoordinator, partition, producer| {
        shard.resolve_hanging(&[OpenTransaction { partition, producer }])[0]
    };
    for (commits, bumps) in [(true, true), (true, false), (false, true), (false, false)] {
        let (mut shard, producer) = opened();
        let (unknown, unlisted) =
            (ProducerIdAndEpoch { id: 8, epoch: 0 }, PartitionId { index: 3, ..PARTITION });
        assert_eq!(resolve(&shard, PARTITION, producer), Resolution::Wait);
        assert_eq!(resolve(&shard, PARTITION, unknown), Resolution::Abort);
        assert_eq!(resolve(&shard, unlisted, producer), Resolution::Abort);
        shard.handle_end_transaction("t", producer, commits, bumps, no_id, START).unwrap();
        let ending = fail_over(&mut shard).unwrap();
        assert_eq!(resolve(&shard, PARTITION, producer), Resolution::Wait);
        shard.handle_markers_written(&ending, START);
        fail_over(&mut shard);
        let expected = if commits && bumps { Resolution::Commit } else { Resolution::Abort };
        assert_eq!(resolve(&shard, PARTITION, producer), expected);
    }
}

#[test]
fn a_commit_is_not_taken_for_that_of_the_epoch_before() {
    let (mut shard, first) = opened();
    assert_eq!(
        shard.handle_init_producer_id("t", Some(first), 1000, no_id, START),
        Err(ConcurrentTransactions)
    );
    let aborting = fail_over(&mut shard).unwrap();
    shard.handle_markers_written(&aborting, START);
    let second = shard.handle_init_producer_id("t", Some(first), 1000, no_id, START).unwrap();
    shard.handle_add_partitions("t", second, &[PARTITION], START).unwrap();
    shard.handle_end_transaction("t", second, true, false, no_id, START).unwrap();
    let committing = fail_over(&mut shard).unwrap();
    shard.handle_markers_written(&committing, START);
    let aborted = OpenTransaction { partition: PARTITION, producer: first };
    assert_eq!(shard.resolve_hanging(&[aborted]), [Resolution::Abort]);
}

#[test]
fn after_a_loss_a_new_producer_gets_a_new_id_unless_the_last_one_has_confirmed_its_epoch() {
    for is_confirmed in [false, true] {
        let (mut shard, old) = opened();
        shard.replay_truncation();
        if is_confirmed {
            shard.handle_add_partitions("t", old, &[PARTITION], START).unwrap();
        }
        assert_eq!(
            shard.handle_init_producer_id("t", None, 1000, no_id, START),
            Err(ConcurrentTransactions)
        );
        let Some(Effect::WriteMarkers(ending)) = std::iter::from_fn(|| shard.poll_effect()).last()
        else {
            panic!("the open transaction is aborted first")
        };
        shard.handle_markers_written(&ending, START);
        let new = shard.handle_init_producer_id("t", None, 1000, || Some(SPARE), START).unwrap();
        assert_eq!(new.id, if is_confirmed { old.id } else { SPARE });
        assert_eq!(
            shard.handle_init_producer_id("t", Some(old), 1000, no_id, START),
            Err(ProducerFenced)
        );
        assert_eq!(
            shard.handle_init_producer_id("t", None, 1000, no_id, START).unwrap().id,
            new.id
        );
    }
}
