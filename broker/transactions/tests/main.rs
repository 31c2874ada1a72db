//! Transactions over time and across a failover. `tests/differential` compares the response to each
//! request with Apache Kafka's.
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

/// Returns the context in which both the monotonic clock and the wall clock read `ms`.
const fn at(ms: u64) -> TransactionContext {
    let time = ClusterTime::exactly(Timestamp(ms as i64));
    TransactionContext {
        now: Moment(Duration::from_millis(ms)),
        time,
        admits_new: true,
        free_bytes: usize::MAX,
        first_producer_id: 0,
    }
}

/// Returns the context in which the monotonic clock reads `ms`, and the wall-clock time is between
/// two days.
fn skewed(ms: u64, earliest_day: i64, latest_day: i64) -> TransactionContext {
    let [earliest, latest] = [earliest_day, latest_day].map(|day| Timestamp(day * 86_400_000));
    TransactionContext { time: ClusterTime { earliest, latest }, ..at(ms) }
}

fn no_id() -> Option<i64> {
    panic!("a producer id was allocated although none is needed")
}

/// Returns a coordinator with an ongoing transaction for the id `t`, whose timeout is one second.
fn with_ongoing_transaction() -> (TransactionCoordinator, ProducerIdAndEpoch) {
    let mut coordinator = TransactionCoordinator::default();
    let producer = coordinator.handle_init_producer_id("t", None, 1000, || Some(7), START).unwrap();
    coordinator.handle_add_partitions("t", producer, &[PARTITION], START).unwrap();
    (coordinator, producer)
}

/// Replaces the coordinator with one that is loaded from its records. Returns the markers that the
/// new one would write.
fn fail_over(coordinator: &mut TransactionCoordinator) -> Option<PendingMarkers> {
    fail_over_at(coordinator, START)
}

fn fail_over_at(
    coordinator: &mut TransactionCoordinator,
    context: TransactionContext,
) -> Option<PendingMarkers> {
    let before = coordinator.get("t").cloned();
    let mut next = TransactionCoordinator::default();
    while let Some(effect) = coordinator.poll_effect() {
        if let Effect::Store(id, value) = effect {
            next.replay(id.as_bytes(), value.as_deref()).unwrap();
        }
    }
    next.handle_loaded(context);
    assert_eq!(next.get("t"), before.as_ref());
    *coordinator = next;
    let Effect::WriteMarkers(markers) = coordinator.poll_effect()? else {
        panic!("loading stores nothing")
    };
    Some(markers)
}

#[test]
fn a_decided_transaction_is_finished_by_the_next_broker_before_another_begins() {
    let (mut coordinator, first) = with_ongoing_transaction();
    let second = coordinator.handle_end_transaction("t", first, true, true, no_id, START).unwrap();
    let markers = fail_over(&mut coordinator).unwrap();
    assert_eq!((markers.is_commit, markers.producer, second.epoch), (true, second, 1));
    assert_eq!(
        coordinator.handle_add_partitions("t", second, &[PARTITION], START),
        Err(ConcurrentTransactions)
    );
    coordinator.handle_markers_written(&markers, START);
    assert_eq!(
        coordinator.handle_end_transaction("t", first, true, true, no_id, START),
        Ok(second)
    );

    coordinator.handle_add_partitions("t", second, &[PARTITION], START).unwrap();
    assert_eq!(
        coordinator.handle_end_transaction("t", first, true, true, no_id, START),
        Err(ProducerFenced),
        "a late EndTxn"
    );
    coordinator.handle_markers_written(&markers, START);
    assert_eq!(coordinator.get("t").unwrap().state_name(), "Ongoing");
}

#[test]
fn a_new_producer_is_admitted_only_after_the_ongoing_transaction_is_aborted() {
    let (mut coordinator, old) = with_ongoing_transaction();
    assert_eq!(
        coordinator.handle_init_producer_id("t", None, 1000, no_id, START),
        Err(ConcurrentTransactions)
    );
    let markers = fail_over(&mut coordinator).unwrap();
    assert_eq!((markers.is_commit, markers.producer.epoch), (false, 1));
    coordinator.handle_markers_written(&markers, START);
    assert_eq!(
        coordinator.handle_init_producer_id("t", None, 1000, no_id, START).unwrap().epoch,
        2
    );
    assert_eq!(
        coordinator.handle_init_producer_id("t", Some(old), 1000, no_id, START),
        Err(ProducerFenced)
    );
    assert_eq!(coordinator.verify_partitions("t", old, &[PARTITION]), [Err(ProducerFenced)]);
}

#[test]
fn a_timeout_survives_a_failover_and_an_idle_id_expires() {
    let (mut coordinator, producer) = with_ongoing_transaction();
    assert_eq!(fail_over(&mut coordinator), None);
    coordinator.handle_timer(at(999), WEEK, no_id);
    assert_eq!(coordinator.next_timer(), at(1000).now);
    coordinator.handle_timer(at(1000), WEEK, no_id);
    let markers = fail_over(&mut coordinator).unwrap();
    coordinator.handle_markers_written(&markers, at(1000));
    assert_eq!(
        coordinator.handle_end_transaction("t", producer, true, true, no_id, START),
        Err(InvalidState)
    );

    coordinator.handle_timer(at(1000 + WEEK.as_millis() as u64), WEEK, no_id);
    assert_eq!((fail_over(&mut coordinator), coordinator.get("t")), (None, None));
}

#[test]
fn a_producer_whose_epochs_run_out_gets_a_new_id() {
    let (mut coordinator, mut producer) = with_ongoing_transaction();
    for _ in 0..i16::MAX {
        let last = producer;
        coordinator.handle_add_partitions("t", last, &[PARTITION], START).unwrap();
        producer = coordinator
            .handle_end_transaction("t", last, true, true, || Some(SPARE), START)
            .unwrap();
        let markers = fail_over(&mut coordinator).unwrap();
        assert_eq!(markers.producer, ProducerIdAndEpoch { epoch: last.epoch + 1, ..last });
        coordinator.handle_markers_written(&markers, START);
        assert_eq!(
            coordinator.handle_end_transaction("t", last, true, true, || Some(0), START),
            Ok(producer)
        );
    }
    assert_eq!(producer, ProducerIdAndEpoch { id: SPARE, epoch: 0 });
}

/// A stored format must never change.
#[test]
fn the_record_is_as_documented() {
    let (mut coordinator, _) = with_ongoing_transaction();
    let Some(Effect::Store(_, Some(value))) =
        std::iter::from_fn(|| coordinator.poll_effect()).last()
    else {
        panic!()
    };
    let expected =
        "01 01 00 00  0000000000000007 0000  ffffffffffffffff ffff  ffffffffffffffff ffff
        000003e8 0000000000000000 0000000000000000  00000000000000000000000000000001 00000002";
    let found: String = value.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(found, String::from_iter(expected.split_whitespace()));
    assert_eq!(
        coordinator.replay(b"t", Some(&value[..value.len() - 1])),
        Err(RecordError::Malformed)
    );
    for (position, error) in
        [(0, RecordError::UnknownVersion(9)), (1, RecordError::UnknownState(9))]
    {
        let mut newer = value.clone();
        newer[position] = 9;
        assert_eq!(coordinator.replay(b"t", Some(&newer)), Err(error));
    }
}

/// Checks that the transaction is ongoing until the monotonic clock reads `ms`, whatever the wall
/// clock does.
fn assert_times_out(coordinator: &mut TransactionCoordinator, ms: u64) {
    coordinator.handle_timer(skewed(ms - 1, 200, 200), WEEK, no_id);
    assert_eq!(coordinator.get("t").unwrap().state_name(), "Ongoing");
    coordinator.handle_timer(skewed(ms, 0, 50), WEEK, no_id);
    assert_eq!(coordinator.get("t").unwrap().state_name(), "PrepareAbort");
}

#[test]
fn no_jump_of_the_wall_clock_moves_a_timeout() {
    let open = || {
        let mut coordinator = TransactionCoordinator::default();
        let context = skewed(0, 0, 100);
        let producer =
            coordinator.handle_init_producer_id("t", None, 1000, || Some(7), context).unwrap();
        coordinator.handle_add_partitions("t", producer, &[PARTITION], context).unwrap();
        let other = PartitionId { index: 3, ..PARTITION };
        coordinator.handle_add_partitions("t", producer, &[other], skewed(500, 0, 150)).unwrap();
        coordinator
    };
    assert_times_out(&mut open(), 1000);
    // The next broker cannot tell how long the transaction has run, and gives it one more timeout.
    for (earliest_day, latest_day) in [(0, 100), (50, 50), (100, 200)] {
        let mut coordinator = open();
        fail_over_at(&mut coordinator, skewed(5000, earliest_day, latest_day));
        assert_times_out(&mut coordinator, 6000);
    }
    let (mut coordinator, _) = with_ongoing_transaction();
    fail_over_at(&mut coordinator, TransactionContext { now: at(5000).now, ..at(400) });
    assert_times_out(&mut coordinator, 5600);
}

#[test]
fn an_id_is_timestamped_with_the_latest_time_and_expires_by_the_earliest() {
    let mut coordinator = TransactionCoordinator::default();
    coordinator.handle_init_producer_id("t", None, 1000, || Some(7), skewed(0, 0, 100)).unwrap();
    let days = [(0, 200), (100, 200), (50, 50), (106, 106), (107, 107)];
    for (hour, (earliest_day, latest_day)) in (1..).zip(days) {
        coordinator.handle_timer(skewed(hour * 3_600_000, earliest_day, latest_day), WEEK, no_id);
        assert_eq!(
            coordinator.get("t").is_some(),
            earliest_day < 107,
            "{earliest_day} {latest_day}"
        );
    }
    assert_eq!(coordinator.size_bytes(), 0);
}

#[test]
fn at_the_memory_limit_a_producer_continues_as_before_and_nothing_is_added() {
    let used_up = TransactionContext { admits_new: false, free_bytes: 0, ..START };
    let partitions = Vec::from_iter((0..101).map(|index| PartitionId { index, ..PARTITION }));
    let (mut coordinator, producer) = with_ongoing_transaction();
    coordinator.handle_add_partitions("t", producer, &partitions[..100], START).unwrap();
    coordinator.handle_end_transaction("t", producer, true, true, no_id, START).unwrap();
    let size_bytes = coordinator.size_bytes();
    let markers = fail_over_at(&mut coordinator, used_up).unwrap();
    coordinator.handle_markers_written(&markers, used_up);

    assert_eq!(
        coordinator.handle_init_producer_id("new", None, 1000, no_id, used_up),
        Err(OverBudget)
    );
    let producer = coordinator.handle_init_producer_id("t", None, 1000, no_id, used_up).unwrap();
    assert_eq!(
        coordinator.handle_add_partitions("t", producer, &partitions[..100], used_up),
        Ok(())
    );
    assert_eq!(
        coordinator.handle_add_partitions("t", producer, &partitions, used_up),
        Err(OverBudget)
    );
    assert!(coordinator.handle_end_transaction("t", producer, true, true, no_id, used_up).is_ok());
    assert_eq!(coordinator.size_bytes(), size_bytes);
}

#[test]
fn a_partition_waits_for_a_marker_that_will_come_and_commits_only_on_proof() {
    let resolve = |coordinator: &TransactionCoordinator, partition, producer| {
        coordinator.resolve_hanging(&[OpenTransaction { partition, producer }])[0]
    };
    for (is_commit, bumps_epoch) in [(true, true), (true, false), (false, true), (false, false)] {
        let (mut coordinator, producer) = with_ongoing_transaction();
        let unknown = ProducerIdAndEpoch { id: 8, epoch: 0 };
        let unlisted = PartitionId { index: 3, ..PARTITION };
        assert_eq!(resolve(&coordinator, PARTITION, producer), Resolution::Wait);
        assert_eq!(resolve(&coordinator, PARTITION, unknown), Resolution::Abort);
        assert_eq!(resolve(&coordinator, unlisted, producer), Resolution::Abort);
        coordinator
            .handle_end_transaction("t", producer, is_commit, bumps_epoch, no_id, START)
            .unwrap();
        let markers = fail_over(&mut coordinator).unwrap();
        assert_eq!(resolve(&coordinator, PARTITION, producer), Resolution::Wait);
        coordinator.handle_markers_written(&markers, START);
        fail_over(&mut coordinator);
        let expected =
            if is_commit && bumps_epoch { Resolution::Commit } else { Resolution::Abort };
        assert_eq!(resolve(&coordinator, PARTITION, producer), expected);
    }
}

#[test]
fn a_commit_does_not_resolve_a_transaction_of_the_previous_epoch() {
    let (mut coordinator, first) = with_ongoing_transaction();
    assert_eq!(
        coordinator.handle_init_producer_id("t", Some(first), 1000, no_id, START),
        Err(ConcurrentTransactions)
    );
    let aborting = fail_over(&mut coordinator).unwrap();
    coordinator.handle_markers_written(&aborting, START);
    let second = coordinator.handle_init_producer_id("t", Some(first), 1000, no_id, START).unwrap();
    coordinator.handle_add_partitions("t", second, &[PARTITION], START).unwrap();
    coordinator.handle_end_transaction("t", second, true, false, no_id, START).unwrap();
    let committing = fail_over(&mut coordinator).unwrap();
    coordinator.handle_markers_written(&committing, START);
    let aborted = OpenTransaction { partition: PARTITION, producer: first };
    assert_eq!(coordinator.resolve_hanging(&[aborted]), [Resolution::Abort]);
}

#[test]
fn the_abort_of_a_transaction_from_before_a_loss_does_not_hide_the_loss_from_the_next_leader() {
    let stored = |coordinator: &mut TransactionCoordinator| {
        let effects = std::iter::from_fn(|| coordinator.poll_effect());
        Vec::from_iter(effects.filter_map(|effect| match effect {
            Effect::Store(_, value) => value,
            Effect::WriteMarkers(_) => None,
        }))
    };
    let (mut coordinator, _) = with_ongoing_transaction();
    let before_loss = stored(&mut coordinator);
    coordinator.handle_timer(at(1000), WEEK, no_id);
    let aborting = fail_over(&mut coordinator).unwrap();
    coordinator.handle_markers_written(&aborting, at(1000));
    let after_loss = stored(&mut coordinator);

    let compacted = Vec::new();
    for before_loss in [before_loss, compacted] {
        let mut next = TransactionCoordinator::default();
        before_loss.iter().for_each(|value| next.replay(b"t", Some(value)).unwrap());
        next.replay_truncation();
        after_loss.iter().for_each(|value| next.replay(b"t", Some(value)).unwrap());
        next.handle_loaded(at(1000));
        let new = next.handle_init_producer_id("t", None, 1000, || Some(SPARE), at(1000));
        assert_eq!(new, Ok(ProducerIdAndEpoch { id: SPARE, epoch: 0 }));
    }
}

#[test]
fn after_a_loss_a_new_producer_gets_a_new_id_unless_the_last_one_has_confirmed_its_epoch() {
    for is_confirmed in [false, true] {
        let (mut coordinator, old) = with_ongoing_transaction();
        coordinator.replay_truncation();
        if is_confirmed {
            coordinator.handle_add_partitions("t", old, &[PARTITION], START).unwrap();
        }
        assert_eq!(
            coordinator.handle_init_producer_id("t", None, 1000, no_id, START),
            Err(ConcurrentTransactions)
        );
        let Some(Effect::WriteMarkers(markers)) =
            std::iter::from_fn(|| coordinator.poll_effect()).last()
        else {
            panic!("the open transaction is aborted first")
        };
        coordinator.handle_markers_written(&markers, START);
        let new =
            coordinator.handle_init_producer_id("t", None, 1000, || Some(SPARE), START).unwrap();
        assert_eq!(new.id, if is_confirmed { old.id } else { SPARE });
        assert_eq!(
            coordinator.handle_init_producer_id("t", Some(old), 1000, no_id, START),
            Err(ProducerFenced)
        );
        assert_eq!(
            coordinator.handle_init_producer_id("t", None, 1000, no_id, START).unwrap().id,
            new.id
        );
    }
}

/// The coordinator asserts its own invariants, so this test fails with a panic if a stored record
/// or a request can violate one.
#[test]
fn no_stored_state_and_no_three_inputs_violate_an_invariant() {
    let epochs = [-1, 0, 5, i16::MAX - 2, i16::MAX - 1, i16::MAX];
    for (state, flags, epoch) in (0..4)
        .flat_map(|state| (0..4).flat_map(move |flags| epochs.map(|epoch| (state, flags, epoch))))
    {
        let (mut source, _) = with_ongoing_transaction();
        let Some(Effect::Store(_, Some(mut record))) =
            std::iter::from_fn(|| source.poll_effect()).last()
        else {
            panic!("the transaction was stored")
        };
        record[1..4].copy_from_slice(&[state, flags & 1, flags >> 1]);
        record[12..14].copy_from_slice(&epoch.to_be_bytes());
        let stored_producer = ProducerIdAndEpoch { id: 7, epoch };
        for inputs in 0..INPUT_KINDS * INPUT_KINDS * INPUT_KINDS {
            let mut coordinator = TransactionCoordinator::default();
            coordinator.replay(b"t", Some(&record)).unwrap();
            if inputs % 2 == 0 {
                coordinator.replay_truncation();
            }
            coordinator.handle_loaded(START);
            let mut log = vec![record.clone()];
            for kind in [inputs, inputs / INPUT_KINDS, inputs / INPUT_KINDS / INPUT_KINDS] {
                apply_input(&mut coordinator, kind % INPUT_KINDS, stored_producer, &mut log);
            }
            let mut loaded = TransactionCoordinator::default();
            for record in &log {
                loaded.replay(b"t", Some(record)).unwrap();
            }
            assert_eq!(loaded.get("t"), coordinator.get("t"), "{record:?} {inputs}");
        }
    }
}

const INPUT_KINDS: usize = 9;

/// Applies one kind of input, and appends the records that it stores to `log`.
fn apply_input(
    coordinator: &mut TransactionCoordinator,
    kind: usize,
    producer: ProducerIdAndEpoch,
    log: &mut Vec<Vec<u8>>,
) {
    let spare = || Some(SPARE);
    match kind {
        0 => _ = coordinator.handle_init_producer_id("t", None, 1000, spare, START),
        1 => _ = coordinator.handle_init_producer_id("t", Some(producer), 500, spare, START),
        2 => _ = coordinator.handle_add_partitions("t", producer, &[PARTITION], START),
        3..=6 => {
            _ = coordinator.handle_end_transaction(
                "t",
                producer,
                kind < 5,
                kind.is_multiple_of(2),
                spare,
                START,
            )
        }
        7 => coordinator.handle_timer(at(2000), WEEK, spare),
        _ => {
            let transaction = coordinator.get("t").unwrap();
            if let TransactionState::Prepare { is_commit, marker_producer, bumps_epoch } =
                transaction.state
            {
                let markers = PendingMarkers {
                    transactional_id: "t".into(),
                    producer: marker_producer,
                    is_commit,
                    bumps_epoch,
                    partitions: transaction.partitions.clone(),
                };
                coordinator.handle_markers_written(&markers, START);
            }
        }
    }
    while let Some(effect) = coordinator.poll_effect() {
        if let Effect::Store(_, Some(record)) = effect {
            log.push(record);
        }
    }
}

#[test]
fn a_restore_aborts_open_transactions_and_fences_their_producers() {
    let (mut coordinator, old) = with_ongoing_transaction();
    let restored = TransactionContext { first_producer_id: 50, ..START };
    assert_eq!(fail_over_at(&mut coordinator, restored), None);
    assert_eq!(
        coordinator.handle_end_transaction("t", old, true, true, no_id, restored),
        Err(ProducerFenced)
    );
    coordinator.handle_timer(restored, WEEK, no_id);
    let markers = fail_over_at(&mut coordinator, restored).unwrap();
    assert!(!markers.is_commit);
    coordinator.handle_markers_written(&markers, restored);
    let new =
        coordinator.handle_init_producer_id("t", None, 1000, || Some(SPARE), restored).unwrap();
    assert_eq!(new.id, SPARE);
    coordinator.handle_add_partitions("t", new, &[PARTITION], restored).unwrap();
}
