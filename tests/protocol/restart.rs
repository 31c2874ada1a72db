//! What a client finds after the whole cluster has stopped and started again.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::MetadataRequest;

use crate::rig::{Cluster, Stop, batch, creatable, fresh_name, now, sequenced, timed, to_result};

#[test]
fn producers_are_remembered_across_a_clean_stop() {
    producers_are_remembered(Stop::Terminate);
}

#[test]
fn producers_are_remembered_across_a_kill() {
    producers_are_remembered(Stop::Kill);
}

fn producers_are_remembered(how: Stop) {
    let mut cluster = Cluster::start();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let nth_batch = |n: i32| sequenced((id, 1, n), &[&n.to_string()]);
    for n in 0..6 {
        partition.produce(nth_batch(n)).unwrap();
    }

    cluster.restart(how);
    let mut partition = cluster.open(&partition.topic, 0);
    for n in 1..6 {
        assert_eq!(partition.produce(nth_batch(n)), Ok(n.into()));
    }
    assert_eq!(partition.produce(nth_batch(0)), Err(OutOfOrderSequenceNumber));
    let mut shared = partition.produce_request(nth_batch(7));
    let batches = &mut shared.topic_data[0].partition_data;
    batches.push(batches[0].clone().with_index(99));
    assert_eq!(partition.produce_in(12, &shared), Err(OutOfOrderSequenceNumber));
    // For a batch that is alone in its request, the producer may still be retrying the batch before
    // it. The error is therefore retriable, but only a limited number of times.
    for _ in 0..10 {
        assert_eq!(partition.produce(nth_batch(7)), Err(NotEnoughReplicas));
    }
    assert_eq!(partition.produce(nth_batch(7)), Err(OutOfOrderSequenceNumber));
    assert_eq!(partition.produce(sequenced((id, 0, 6), &["old"])), Err(InvalidProducerEpoch));
    // The previous leader may have failed as many as five batches.
    assert_eq!(partition.produce(nth_batch(6)), Ok(6));
    for n in 7..11 {
        assert_eq!(partition.produce(nth_batch(n + 1)), Err(NotEnoughReplicas));
        assert_eq!(partition.produce(nth_batch(n)), Ok(n.into()));
    }
    assert_eq!(partition.produce(nth_batch(12)), Err(OutOfOrderSequenceNumber));
    assert_eq!(partition.contents().concat(), "012345678910");
    assert_ne!(cluster.producer_id(), id);
}

#[test]
fn ids_settings_and_deletions_survive_a_restart() {
    let mut cluster = Cluster::start();
    let cluster_id = cluster.connect().call(&MetadataRequest::default()).cluster_id;
    let kept = cluster.topic(creatable(&fresh_name(), &[("max.message.bytes", "100")]));
    let deleted = cluster.topic(creatable(&fresh_name(), &[]));
    cluster.delete(&deleted.name);

    cluster.restart(Stop::Kill);
    let mut partition = cluster.open(&kept, 0);
    assert_eq!(cluster.connect().call(&MetadataRequest::default()).cluster_id, cluster_id);
    assert_eq!(cluster.describe(&kept.name).topic_id, kept.id);
    assert_eq!(partition.produce(batch(&[&"x".repeat(100)])), Err(MessageTooLarge));
    assert_eq!(to_result(cluster.describe(&deleted.name).error_code), Err(UnknownTopicOrPartition));
}

#[test]
fn a_new_leader_epoch_fences_the_old_and_knows_where_it_ended() {
    let mut cluster = Cluster::start();
    let mut partition = cluster.partition();
    let old = partition.leader_epoch;
    let time = now().0;
    partition.produce(timed(&[time, time + 1]).build()).unwrap();

    cluster.restart(Stop::Terminate);
    let mut partition = cluster.open(&partition.topic, 0);
    let new = partition.leader_epoch;
    assert!(new > old);
    assert_eq!(partition.reads_in_epoch(old), [Err(FencedLeaderEpoch); 3]);
    assert_eq!(partition.end_of_epoch(4, old, new), Ok((old, 2)));
    assert_eq!(partition.end_of_epoch(4, new, new), Ok((new, 2)));

    partition.produce(timed(&[time + 2]).build()).unwrap();
    assert_eq!(partition.end_of_epoch(4, old, new), Ok((old, 2)));
    assert_eq!(partition.end_of_epoch(4, new - 1, new).map(|(_, end)| end), Ok(2));
    assert_eq!(partition.end_of_epoch(4, new, new), Ok((new, 3)));
    for (target, expected) in [(time + 1, (1, old)), (time + 2, (2, new))] {
        let request = partition.list_offsets_request(target);
        let found = partition.connection.call(&request).topics.remove(0).partitions.remove(0);
        assert_eq!((found.offset, found.leader_epoch), expected);
    }
}
