//! A leader that copies another cluster's partition.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, MIRRORED_PRODUCER_BIT, MirroredBatches};
use millrace_replica::{Acks, MirrorFetch, ReplicaError};

use crate::cluster::TestCluster;

fn mirrored() -> TestCluster {
    let mut cluster = TestCluster::new(&[]);
    cluster.view.is_mirrored = true;
    cluster.publish_view();
    cluster
}

/// Builds a batch of one record, which is transactional if it has a producer.
fn source_batch(offset: i64, producer: Option<i64>) -> Bytes {
    let mut builder = BatchBuilder::new();
    producer.map(|id| builder.producer(id, 0, 0).transactional());
    builder.record(Timestamp(1), None, Some(b"x")).build_at(Offset(offset), LeaderEpoch(99))
}

fn copy(
    cluster: &mut TestCluster,
    index: usize,
    (start, end): (i64, i64),
    batches: &[Bytes],
) -> Result<(), ReplicaError> {
    let fetch = MirrorFetch {
        fetch_offset: cluster.replicas[index].log().unwrap().end_offset(),
        batches: MirroredBatches::check(&batches.concat()).unwrap(),
        source_start_offset: Offset(start),
        source_end_offset: Offset(end),
    };
    cluster.replicas[index].handle_mirror_fetch(fetch, cluster.now, Timestamp(0))?;
    cluster.run_until_idle();
    cluster.replicas[index].handle_source_start(Offset(start), cluster.now)?;
    cluster.run_until_idle();
    Ok(())
}

/// Returns the log start offset, the last stable offset and the log end offset, and asserts that
/// all replicas agree on them.
fn offsets(cluster: &TestCluster) -> [i64; 3] {
    let offsets_of = |index: usize| {
        let log = cluster.replicas[index].log().unwrap();
        [log.log_start_offset(), log.last_stable_offset(log.end_offset()), log.end_offset()]
            .map(|offset| offset.0)
    };
    assert_eq!([offsets_of(1), offsets_of(2)], [offsets_of(0); 2]);
    offsets_of(0)
}

#[test]
fn gaps_and_the_start_reach_the_followers_under_our_epochs() {
    let mut cluster = mirrored();
    copy(&mut cluster, 0, (100, 201), &[source_batch(103, None), source_batch(110, None)]).unwrap();
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    assert!(matches!(
        copy(&mut cluster, 1, (100, 201), &[source_batch(110, None)]),
        Err(ReplicaError::MirrorFetchOutdated)
    ));
    copy(&mut cluster, 1, (100, 201), &[source_batch(200, None)]).unwrap();
    assert_eq!((offsets(&cluster), cluster.high_watermark(1)), ([100, 201, 201], 201));
    let epochs = Vec::from_iter(cluster.replicas[2].log().unwrap().epoch_ends());
    assert_eq!(epochs, [(LeaderEpoch(1), Offset(201)), (LeaderEpoch(0), Offset(111))]);
}

#[test]
fn an_old_leader_truncates_the_offsets_that_the_new_leader_skipped() {
    let mut cluster = mirrored();
    copy(&mut cluster, 0, (0, 1), &[source_batch(0, None)]).unwrap();
    cluster.isolated.insert(0);
    copy(&mut cluster, 0, (0, 2), &[source_batch(1, Some(7))]).unwrap();
    cluster.set_leader_and_isr(1, &[1, 2]);
    copy(&mut cluster, 1, (20, 21), &[source_batch(20, None)]).unwrap();
    cluster.heal();
    assert_eq!(offsets(&cluster), [20, 21, 21]);
}

#[test]
fn a_source_without_records_still_sets_the_next_offset() {
    let mut cluster = mirrored();
    // The source has records, but the fetch's size limit kept them out of this response.
    copy(&mut cluster, 0, (30, 50), &[]).unwrap();
    assert_eq!(offsets(&cluster), [0, 0, 0]);
    copy(&mut cluster, 0, (50, 50), &[]).unwrap();
    assert_eq!(offsets(&cluster), [50, 50, 50]);
    assert!(matches!(cluster.produce(0, "a"), Err(ReplicaError::Mirrored)));
    cluster.view.is_mirrored = false;
    cluster.publish_view();
    assert_eq!(cluster.produce(0, "a").unwrap(), 50);
    assert!(matches!(
        copy(&mut cluster, 0, (50, 60), &[source_batch(51, None)]),
        Err(ReplicaError::MirrorFetchOutdated)
    ));
}

#[test]
fn a_transaction_whose_marker_the_source_deleted_blocks_no_consumer() {
    let mut cluster = mirrored();
    copy(&mut cluster, 0, (0, 2), &[source_batch(0, Some(7)), source_batch(1, Some(8))]).unwrap();
    let one_slot = copy(&mut cluster, 0, (3, 4), &[source_batch(3, None)]);
    assert!(matches!(one_slot, Err(ReplicaError::MarkersLost)));
    assert_eq!(offsets(&cluster), [0, 0, 2]);
    copy(&mut cluster, 0, (9, 10), &[source_batch(9, None)]).unwrap();
    assert_eq!(offsets(&cluster), [9, 10, 10]);
}

#[test]
fn each_leader_after_the_promotion_ends_what_the_source_left_open_and_nothing_else() {
    let mut cluster = mirrored();
    copy(&mut cluster, 0, (0, 1), &[source_batch(0, Some(7))]).unwrap();
    assert!(cluster.replicas[0].handle_promoted(cluster.now, Timestamp(0)).is_err());
    cluster.view.is_mirrored = false;
    cluster.publish_view();
    // The first leader's marker is lost with it.
    cluster.isolated.insert(0);
    assert_eq!(cluster.replicas[0].handle_promoted(cluster.now, Timestamp(0)).unwrap(), 1);
    cluster.set_leader_and_isr(1, &[1, 2]);
    let mut same_producer_id = BatchBuilder::new();
    same_producer_id.producer(7, 0, 0).transactional();
    assert_eq!(cluster.produce_as(1, Acks::None, same_producer_id, "a").unwrap(), 1);
    for expected in [1, 0] {
        assert_eq!(
            cluster.replicas[1].handle_promoted(cluster.now, Timestamp(0)).unwrap(),
            expected
        );
    }
    let log = cluster.replicas[1].log().unwrap();
    let aborted = log
        .aborted_between(Offset(0), Offset(3))
        .unwrap()
        .into_iter()
        .map(|aborted| aborted.producer_id);
    assert_eq!(Vec::from_iter(aborted), [7 | MIRRORED_PRODUCER_BIT]);
    assert_eq!(log.last_stable_offset(Offset(3)), Offset(1));
}
