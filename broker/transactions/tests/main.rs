//! Transactions over time and across a change of broker. What each request is answered is held to
//! Apache Kafka by `tests/differential`.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use millrace_cluster::{PartitionId, Timestamp, TopicId};
use millrace_transactions::TransactionError::*;
use millrace_transactions::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 2 };
const START: Timestamp = Timestamp(0);
const WEEK: Duration = Duration::from_hours(7 * 24);
const SPARE: i64 = 99;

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
    let (before, mut next) = (shard.get("t").cloned(), Shard::default());
    while let Some(effect) = shard.poll_effect() {
        if let Effect::Store(id, value) = effect {
            next.replay(id.as_bytes(), value.as_deref()).unwrap();
        }
    }
    next.handle_loaded();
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
    shard.handle_timer(Timestamp(999), WEEK, no_id);
    assert_eq!(shard.next_timer(), Timestamp(1000));
    shard.handle_timer(Timestamp(1000), WEEK, no_id);
    let ending = fail_over(&mut shard).unwrap();
    shard.handle_marked(&ending, Timestamp(1000));
    assert_eq!(shard.handle_end("t", producer, true, true, no_id, START), Err(WrongPhase));

    shard.handle_timer(Timestamp(1000 + WEEK.as_millis() as i64), WEEK, no_id);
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
    assert_eq!(shard.replay(b"t", Some(&value[..value.len() - 1])), Err(Malformed));
}
