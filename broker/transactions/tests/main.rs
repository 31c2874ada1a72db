//! Transactions over time and across a change of broker. What each request is answered is held to
//! Apache Kafka by `tests/differential`.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use millrace_ids::{Moment, PartitionId, Timestamp, TopicId};
use millrace_metadata::ClusterTime;
use millrace_transactions::TransactionError::*;
use millrace_transactions::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 2 };
const START: Context = at(0);
const WEEK: Duration = Duration::from_hours(7 * 24);
const SPARE: i64 = 99;

/// When both the monotonic clock and the time of day read `ms`.
const fn at(ms: u64) -> Context {
    let time = ClusterTime::exactly(Timestamp(ms as i64));
    Context {
        now: Moment(Duration::from_millis(ms)),
        time,
        admits_new: true,
        free_bytes: usize::MAX,
    }
}

/// When the monotonic clock reads `ms`, and the time of day is between two days.
fn skewed(ms: u64, earliest_day: i64, latest_day: i64) -> Context {
    let [earliest, latest] = [earliest_day, latest_day].map(|it| Timestamp(it * 86_400_000));
    Context { time: ClusterTime { earliest, latest }, ..at(ms) }
}

fn no_id() -> Option<i64> {
    panic!("an id is drawn where none is needed")
}

/// With a transaction open for the id `t`, whose timeout is a second.
fn opened() -> (Shard, Producer) {
    let mut shard = Shard::default();
    let producer = shard.handle_init("t", None, 1000, || Some(7), START).unwrap();
    shard.handle_add("t", producer, &[PARTITION], START).unwrap();
    (shard, producer)
}

/// Another broker takes over from the last record, and says which markers it would write.
fn fail_over(shard: &mut Shard) -> Option<Ending> {
    fail_over_at(shard, START)
}

fn fail_over_at(shard: &mut Shard, context: Context) -> Option<Ending> {
    let (before, mut next) = (shard.get("t").cloned(), Shard::default());
    while let Some(effect) = shard.poll_effect() {
        if let Effect::Store(id, value) = effect {
            next.replay(id.as_bytes(), value.as_deref()).unwrap();
        }
    }
    next.handle_loaded(context);
    assert_eq!(next.get("t"), before.as_ref());
    *shard = next;
    let Effect::Mark(ending) = shard.poll_effect()? else { panic!("loading stores nothing") };
    Some(ending)
}

#[test]
fn a_decided_transaction_is_finished_by_the_next_broker_before_another_begins() {
    let (mut shard, first) = opened();
    let second = shard.handle_end("t", first, true, true, no_id, START).unwrap();
    let ending = fail_over(&mut shard).unwrap();
    assert_eq!((ending.commits, ending.producer, second.epoch), (true, second, 1));
    assert_eq!(shard.handle_add("t", second, &[PARTITION], START), Err(StillEnding));
    shard.handle_marked(&ending, START);
    assert_eq!(shard.handle_end("t", first, true, true, no_id, START), Ok(second));

    shard.handle_add("t", second, &[PARTITION], START).unwrap();
    assert_eq!(
        shard.handle_end("t", first, true, true, no_id, START),
        Err(Fenced),
        "a late EndTxn"
    );
    shard.handle_marked(&ending, START);
    assert_eq!(shard.get("t").unwrap().state(), "Ongoing");
}

#[test]
fn a_new_producer_is_admitted_only_once_the_last_ones_transaction_is_aborted() {
    let (mut shard, old) = opened();
    assert_eq!(shard.handle_init("t", None, 1000, no_id, START), Err(StillEnding));
    let ending = fail_over(&mut shard).unwrap();
    assert_eq!((ending.commits, ending.producer.epoch), (false, 1));
    shard.handle_marked(&ending, START);
    assert_eq!(shard.handle_init("t", None, 1000, no_id, START).unwrap().epoch, 2);
    assert_eq!(shard.handle_init("t", Some(old), 1000, no_id, START), Err(Fenced));
    assert_eq!(shard.verify("t", old, &[PARTITION]), [Err(Fenced)]);
}

#[test]
fn a_timeout_outlasts_a_change_of_broker_and_an_idle_id_expires() {
    let (mut shard, producer) = opened();
    assert_eq!(fail_over(&mut shard), None);
    shard.handle_timer(at(999), WEEK, no_id);
    assert_eq!(shard.next_timer(), at(1000).now);
    shard.handle_timer(at(1000), WEEK, no_id);
    let ending = fail_over(&mut shard).unwrap();
    shard.handle_marked(&ending, at(1000));
    assert_eq!(shard.handle_end("t", producer, true, true, no_id, START), Err(WrongPhase));

    shard.handle_timer(at(1000 + WEEK.as_millis() as u64), WEEK, no_id);
    assert_eq!((fail_over(&mut shard), shard.get("t")), (None, None));
}

#[test]
fn a_producer_whose_epochs_run_out_gets_a_new_id() {
    let (mut shard, mut producer) = opened();
    for _ in 0..i16::MAX {
        let last = producer;
        shard.handle_add("t", last, &[PARTITION], START).unwrap();
        producer = shard.handle_end("t", last, true, true, || Some(SPARE), START).unwrap();
        let ending = fail_over(&mut shard).unwrap();
        assert_eq!(ending.producer, Producer { epoch: last.epoch + 1, ..last });
        shard.handle_marked(&ending, START);
        assert_eq!(shard.handle_end("t", last, true, true, || Some(0), START), Ok(producer));
    }
    assert_eq!(producer, Producer { id: SPARE, epoch: 0 });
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
    for (place, error) in [(0, RecordError::UnknownVersion(9)), (1, RecordError::UnknownPhase(9))] {
        let mut newer = value.clone();
        newer[place] = 9;
        assert_eq!(shard.replay(b"t", Some(&newer)), Err(error));
    }
}

/// The transaction is open until the monotonic clock reads `ms`, whatever the time of day does.
fn assert_times_out(shard: &mut Shard, ms: u64) {
    shard.handle_timer(skewed(ms - 1, 200, 200), WEEK, no_id);
    assert_eq!(shard.get("t").unwrap().state(), "Ongoing");
    shard.handle_timer(skewed(ms, 0, 50), WEEK, no_id);
    assert_eq!(shard.get("t").unwrap().state(), "PrepareAbort");
}

#[test]
fn no_jump_of_the_time_of_day_moves_a_timeout() {
    let open = || {
        let (mut shard, context) = (Shard::default(), skewed(0, 0, 100));
        let producer = shard.handle_init("t", None, 1000, || Some(7), context).unwrap();
        shard.handle_add("t", producer, &[PARTITION], context).unwrap();
        let other = PartitionId { index: 3, ..PARTITION };
        shard.handle_add("t", producer, &[other], skewed(500, 0, 150)).unwrap();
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
    fail_over_at(&mut shard, Context { now: at(5000).now, ..at(400) });
    assert_times_out(&mut shard, 5600);
}

#[test]
fn an_id_is_stamped_by_the_latest_time_and_expires_by_the_earliest() {
    let mut shard = Shard::default();
    shard.handle_init("t", None, 1000, || Some(7), skewed(0, 0, 100)).unwrap();
    let days = [(0, 200), (100, 200), (50, 50), (106, 106), (107, 107)];
    for (hour, (earliest_day, latest_day)) in (1..).zip(days) {
        shard.handle_timer(skewed(hour * 3_600_000, earliest_day, latest_day), WEEK, no_id);
        assert_eq!(shard.get("t").is_some(), earliest_day < 107, "{earliest_day} {latest_day}");
    }
    assert_eq!(shard.size_bytes(), 0);
}

#[test]
fn at_the_bound_a_producer_goes_on_as_before_and_nothing_is_added() {
    let used_up = Context { admits_new: false, free_bytes: 0, ..START };
    let partitions = Vec::from_iter((0..101).map(|index| PartitionId { index, ..PARTITION }));
    let (mut shard, producer) = opened();
    shard.handle_add("t", producer, &partitions[..100], START).unwrap();
    shard.handle_end("t", producer, true, true, no_id, START).unwrap();
    let size_bytes = shard.size_bytes();
    let ending = fail_over_at(&mut shard, used_up).unwrap();
    shard.handle_marked(&ending, used_up);

    assert_eq!(shard.handle_init("new", None, 1000, no_id, used_up), Err(OverBudget));
    let producer = shard.handle_init("t", None, 1000, no_id, used_up).unwrap();
    assert_eq!(shard.handle_add("t", producer, &partitions[..100], used_up), Ok(()));
    assert_eq!(shard.handle_add("t", producer, &partitions, used_up), Err(OverBudget));
    assert!(shard.handle_end("t", producer, true, true, no_id, used_up).is_ok());
    assert_eq!(shard.size_bytes(), size_bytes);
}

#[test]
fn a_partition_waits_for_a_marker_that_will_come_and_commits_only_on_proof() {
    let resolve = |shard: &Shard, partition, producer| {
        shard.resolve(&[OpenTransaction { partition, producer }])[0]
    };
    for (commits, bumps) in [(true, true), (true, false), (false, true), (false, false)] {
        let (mut shard, producer) = opened();
        let (unknown, unlisted) =
            (Producer { id: 8, epoch: 0 }, PartitionId { index: 3, ..PARTITION });
        assert_eq!(resolve(&shard, PARTITION, producer), Resolution::Wait);
        assert_eq!(resolve(&shard, PARTITION, unknown), Resolution::Abort);
        assert_eq!(resolve(&shard, unlisted, producer), Resolution::Abort);
        shard.handle_end("t", producer, commits, bumps, no_id, START).unwrap();
        let ending = fail_over(&mut shard).unwrap();
        assert_eq!(resolve(&shard, PARTITION, producer), Resolution::Wait);
        shard.handle_marked(&ending, START);
        fail_over(&mut shard);
        let expected = if commits && bumps { Resolution::Commit } else { Resolution::Abort };
        assert_eq!(resolve(&shard, PARTITION, producer), expected);
    }
}

#[test]
fn a_commit_is_not_taken_for_that_of_the_epoch_before() {
    let (mut shard, first) = opened();
    assert_eq!(shard.handle_init("t", Some(first), 1000, no_id, START), Err(StillEnding));
    let aborting = fail_over(&mut shard).unwrap();
    shard.handle_marked(&aborting, START);
    let second = shard.handle_init("t", Some(first), 1000, no_id, START).unwrap();
    shard.handle_add("t", second, &[PARTITION], START).unwrap();
    shard.handle_end("t", second, true, false, no_id, START).unwrap();
    let committing = fail_over(&mut shard).unwrap();
    shard.handle_marked(&committing, START);
    let aborted = OpenTransaction { partition: PARTITION, producer: first };
    assert_eq!(shard.resolve(&[aborted]), [Resolution::Abort]);
}

#[test]
fn after_a_loss_a_new_producer_gets_a_new_id_unless_the_last_one_has_confirmed_its_epoch() {
    for is_confirmed in [false, true] {
        let (mut shard, old) = opened();
        shard.replay_truncation();
        if is_confirmed {
            shard.handle_add("t", old, &[PARTITION], START).unwrap();
        }
        assert_eq!(shard.handle_init("t", None, 1000, no_id, START), Err(StillEnding));
        let Some(Effect::Mark(ending)) = std::iter::from_fn(|| shard.poll_effect()).last() else {
            panic!("the open transaction is aborted first")
        };
        shard.handle_marked(&ending, START);
        let new = shard.handle_init("t", None, 1000, || Some(SPARE), START).unwrap();
        assert_eq!(new.id, if is_confirmed { old.id } else { SPARE });
        assert_eq!(shard.handle_init("t", Some(old), 1000, no_id, START), Err(Fenced));
        assert_eq!(shard.handle_init("t", None, 1000, no_id, START).unwrap().id, new.id);
    }
}
