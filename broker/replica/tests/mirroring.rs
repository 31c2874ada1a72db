//! A leader that copies another cluster's partition.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, MIRRORED_PRODUCER_BIT, MirroredBatches};
use millrace_replica::{Acks, MirrorFetch, ReplicaError};

use crate::trio::Trio;

fn mirrored() -> Trio {
    let mut trio = Trio::new(&[]);
    trio.view.is_mirrored = true;
    trio.publish();
    trio
}

/// One record, in a transaction if it has a producer.
fn theirs(offset: i64, producer: Option<i64>) -> Bytes {
    let mut builder = BatchBuilder::new();
    producer.map(|id| builder.producer(id, 0, 0).transactional());
    builder.record(Timestamp(1), None, Some(b"x")).build_at(Offset(offset), LeaderEpoch(99))
}

fn copy(
    trio: &mut Trio,
    n: usize,
    (start, end): (i64, i64),
    batches: &[Bytes],
) -> Result<(), ReplicaError> {
    let copied = MirrorFetch {
        fetch_offset: trio.replicas[n].log().unwrap().end_offset(),
        batches: MirroredBatches::check(&batches.concat()).unwrap(),
        source_start_offset: Offset(start),
        source_end_offset: Offset(end),
    };
    trio.replicas[n].handle_mirror_fetch(copied, trio.now, Timestamp(0))?;
    trio.settle();
    trio.replicas[n].handle_source_start(Offset(start), trio.now)?;
    trio.settle();
    Ok(())
}

/// Each replica's floor, stable offset and end, if they agree.
fn extent(trio: &Trio) -> [i64; 3] {
    let of = |n: usize| {
        let log = trio.replicas[n].log().unwrap();
        [log.log_start_offset(), log.last_stable_offset(log.end_offset()), log.end_offset()]
            .map(|it| it.0)
    };
    assert_eq!([of(1), of(2)], [of(0); 2]);
    of(0)
}

#[test]
fn gaps_and_the_start_reach_the_followers_under_our_epochs() {
    let mut trio = mirrored();
    copy(&mut trio, 0, (100, 201), &[theirs(103, None), theirs(110, None)]).unwrap();
    trio.decide(1, &[0, 1, 2]);
    assert!(matches!(
        copy(&mut trio, 1, (100, 201), &[theirs(110, None)]),
        Err(ReplicaError::MirrorFetchOutdated)
    ));
    copy(&mut trio, 1, (100, 201), &[theirs(200, None)]).unwrap();
    assert_eq!((extent(&trio), trio.high_watermark(1)), ([100, 201, 201], 201));
    let epochs = Vec::from_iter(trio.replicas[2].log().unwrap().epoch_ends());
    assert_eq!(epochs, [(LeaderEpoch(1), Offset(201)), (LeaderEpoch(0), Offset(111))]);
}

#[test]
fn an_old_leader_drops_what_the_new_one_has_passed_over() {
    let mut trio = mirrored();
    copy(&mut trio, 0, (0, 1), &[theirs(0, None)]).unwrap();
    trio.cut_off.insert(0);
    copy(&mut trio, 0, (0, 2), &[theirs(1, Some(7))]).unwrap();
    trio.decide(1, &[1, 2]);
    copy(&mut trio, 1, (20, 21), &[theirs(20, None)]).unwrap();
    trio.heal();
    assert_eq!(extent(&trio), [20, 21, 21]);
}

#[test]
fn a_source_without_records_still_sets_the_next_offset() {
    let mut trio = mirrored();
    // Only the limit in bytes kept its batches out of this answer.
    copy(&mut trio, 0, (30, 50), &[]).unwrap();
    assert_eq!(extent(&trio), [0, 0, 0]);
    copy(&mut trio, 0, (50, 50), &[]).unwrap();
    assert_eq!(extent(&trio), [50, 50, 50]);
    assert!(matches!(trio.produce(0, "a"), Err(ReplicaError::Mirrored)));
    trio.view.is_mirrored = false;
    trio.publish();
    assert_eq!(trio.produce(0, "a").unwrap(), 50);
    assert!(matches!(
        copy(&mut trio, 0, (50, 60), &[theirs(51, None)]),
        Err(ReplicaError::MirrorFetchOutdated)
    ));
}

#[test]
fn a_transaction_whose_marker_the_source_deleted_holds_no_reader_up() {
    let mut trio = mirrored();
    copy(&mut trio, 0, (0, 2), &[theirs(0, Some(7)), theirs(1, Some(8))]).unwrap();
    let one_slot = copy(&mut trio, 0, (3, 4), &[theirs(3, None)]);
    assert!(matches!(one_slot, Err(ReplicaError::MarkersLost)));
    assert_eq!(extent(&trio), [0, 0, 2]);
    copy(&mut trio, 0, (9, 10), &[theirs(9, None)]).unwrap();
    assert_eq!(extent(&trio), [9, 10, 10]);
}

#[test]
fn each_leader_after_the_promotion_ends_what_the_source_left_open_and_nothing_else() {
    let mut trio = mirrored();
    copy(&mut trio, 0, (0, 1), &[theirs(0, Some(7))]).unwrap();
    assert!(trio.replicas[0].handle_promoted(trio.now, Timestamp(0)).is_err());
    trio.view.is_mirrored = false;
    trio.publish();
    // The first leader's marker is lost with it.
    trio.cut_off.insert(0);
    assert_eq!(trio.replicas[0].handle_promoted(trio.now, Timestamp(0)).unwrap(), 1);
    trio.decide(1, &[1, 2]);
    let mut namesake = BatchBuilder::new();
    namesake.producer(7, 0, 0).transactional();
    assert_eq!(trio.produce_as(1, Acks::None, namesake, "a").unwrap(), 1);
    for expected in [1, 0] {
        assert_eq!(trio.replicas[1].handle_promoted(trio.now, Timestamp(0)).unwrap(), expected);
    }
    let log = trio.replicas[1].log().unwrap();
    let aborted =
        log.aborted_between(Offset(0), Offset(3)).unwrap().into_iter().map(|it| it.producer_id);
    assert_eq!(Vec::from_iter(aborted), [7 | MIRRORED_PRODUCER_BIT]);
    assert_eq!(log.last_stable_offset(Offset(3)), Offset(1));
}
