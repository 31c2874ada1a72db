//! OffsetForLeaderEpoch, and fencing by leader epoch (KIP-320). `restart` has more than one epoch.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::OffsetForLeaderEpochRequest;

use crate::rig::{Cluster, batch, fresh_name, versions};

#[test]
fn every_version_ends_the_current_epoch_at_the_end_of_the_log() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let epoch = partition.leader_epoch;
    for (end, version) in (0..).zip(versions::<OffsetForLeaderEpochRequest>()) {
        assert_eq!(partition.end_of_epoch(version, epoch, epoch), Ok((epoch, end)));
        partition.produce(batch(&["a"])).unwrap();
    }
}

#[test]
fn an_epoch_that_has_not_begun_has_no_end() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    for epoch in [partition.leader_epoch + 1, -1] {
        assert_eq!(partition.end_of_epoch(4, epoch, -1), Ok((-1, -1)), "epoch {epoch}");
    }
}

#[test]
fn a_client_ahead_of_the_leader_is_told_so() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let epoch = partition.leader_epoch;
    assert_eq!(partition.reads_in_epoch(epoch + 1), [Err(UnknownLeaderEpoch); 3]);
    assert_eq!(partition.reads_in_epoch(epoch), [Ok(()); 3]);
    assert_eq!(partition.reads_in_epoch(-1), [Ok(()); 3]);
}

#[test]
fn only_the_leader_of_a_known_partition_responds() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    partition.connection = cluster.connect_to(partition.replicas[1]);
    assert_eq!(partition.end_of_epoch(4, 0, -1), Err(NotLeaderOrFollower));
    partition.topic.name = fresh_name();
    assert_eq!(partition.end_of_epoch(4, 0, -1), Err(UnknownTopicOrPartition));
}
