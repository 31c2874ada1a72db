//! What a client finds after the whole cluster has stopped and started again.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::MetadataRequest;

use crate::rig::{Cluster, Stop, batch, creatable, fresh_name, now, outcome, sequenced, timed};

#[test]
fn producers_are_remembered_across_a_clean_stop() {
    producers_are_remembered(Stop::Terminate);
}

#[test]
fn producers_are_remembered_across_a_kill() {
    producers_are_remembered(Stop::Kill);
}

fn producers_are_remembered(how: Stop) {
    let mut cluster = Cluster::own();
    let (mut partition, id) = (cluster.partition(), cluster.producer_id());
    let nth = |n: i32| sequenced((id, 1, n), &[&n.to_string()]);
    for n in 0..6 {
        partition.produce(nth(n)).unwrap();
    }

    cluster.restart(how);
    let mut partition = cluster.open(&partition.topic, 0);
    for n in 1..6 {
        assert_eq!(partition.produce(nth(n)), Ok(n.into()));
    }
    assert_eq!(partition.produce(nth(0)), Err(OutOfOrderSequenceNumber));
    let mut shared = partition.produce_request(nth(7));
    let batches = &mut shared.topic_data[0].partition_data;
    batches.push(batches[0].clone().with_index(99));
    assert_eq!(partition.produce_in(12, &shared), Err(OutOfOrderSequenceNumber));
    // Alone in its request, the batch before it may be on its way back. But not for ever.
    for _ in 0..10 {
        assert_eq!(partition.produce(nth(7)), Err(NotEnoughReplicas));
    }
    assert_eq!(partition.produce(nth(7)), Err(OutOfOrderSequenceNumber));
    assert_eq!(partition.produce(sequenced((id, 0, 6), &["old"])), Err(InvalidProducerEpoch));
    // The last leader may have failed as many as five.
    assert_eq!(partition.produce(nth(6)), Ok(6));
    for n in 7..11 {
        assert_eq!(partition.produce(nth(n + 1)), Err(NotEnoughReplicas));
        assert_eq!(partition.produce(nth(n)), Ok(n.into()));
    }
    assert_eq!(partition.produce(nth(12)), Err(OutOfOrderSequenceNumber));
    assert_eq!(partition.contents().concat(), "012345678910");
    assert_ne!(cluster.producer_id(), id);
}

#[test]
fn ids_settings_and_deletions_last() {
    let mut cluster = Cluster::own();
    let cluster_id = cluster.connect().ask(&MetadataRequest::default()).cluster_id;
    let kept = cluster.topic(creatable(&fresh_name(), &[("max.message.bytes", "100")]));
    let deleted = cluster.topic(creatable(&fresh_name(), &[]));
    cluster.delete(&deleted.name);

    cluster.restart(Stop::Kill);
    let mut partition = cluster.open(&kept, 0);
    assert_eq!(cluster.connect().ask(&MetadataRequest::default()).cluster_id, cluster_id);
    assert_eq!(cluster.describe(&kept.name).topic_id, kept.id);
    assert_eq!(partition.produce(batch(&[&"x".repeat(100)])), Err(MessageTooLarge));
    assert_eq!(outcome(cluster.describe(&deleted.name).error_code), Err(UnknownTopicOrPartition));
}

#[test]
fn a_new_leader_epoch_fences_the_old_and_knows_where_it_ended() {
    let mut cluster = Cluster::own();
    let mut partition = cluster.partition();
    let (old, t) = (partition.leader_epoch, now().0);
    partition.produce(timed(&[t, t + 1]).build()).unwrap();

    cluster.restart(Stop::Terminate);
    let mut partition = cluster.open(&partition.topic, 0);
    let new = partition.leader_epoch;
    assert!(new > old);
    assert_eq!(partition.reads_in_epoch(old), [Err(FencedLeaderEpoch); 3]);
    assert_eq!(partition.end_of_epoch(4, old, new), Ok((old, 2)));
    assert_eq!(partition.end_of_epoch(4, new, new), Ok((new, 2)));

    partition.produce(timed(&[t + 2]).build()).unwrap();
    assert_eq!(partition.end_of_epoch(4, old, new), Ok((old, 2)));
    assert_eq!(partition.end_of_epoch(4, new - 1, new).map(|(_, end)| end), Ok(2));
    assert_eq!(partition.end_of_epoch(4, new, new), Ok((new, 3)));
    for (target, expected) in [(t + 1, (1, old)), (t + 2, (2, new))] {
        let request = partition.list_offsets_request(target);
        let found = partition.connection.ask(&request).topics.remove(0).partitions.remove(0);
        assert_eq!((found.offset, found.leader_epoch), expected);
    }
}
