//! ListOffsets.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::ListOffsetsRequest;
use millrace_kafka_wire::batch::Codec;

use crate::rig::{
    Cluster, EARLIEST, LATEST, MAX_TIMESTAMP, batch, fresh_name, now, timed, to_result, versions,
};

const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const NOT_FOUND: (i64, i64) = (-1, -1);

#[test]
fn a_new_partition_starts_and_ends_at_0() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let found = [EARLIEST, LATEST, MAX_TIMESTAMP, 0].map(|target| partition.offset_at(target));
    assert_eq!(found, [(0, -1), (0, -1), NOT_FOUND, NOT_FOUND].map(Ok));
}

#[test]
fn every_version_finds_the_ends_and_a_time() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let time = now().0;
    partition.produce(timed(&[time, time + 1, time + 2]).build()).unwrap();
    for version in versions::<ListOffsetsRequest>() {
        for (target, expected) in
            [(EARLIEST, (0, -1)), (LATEST, (3, -1)), (time + 1, (1, time + 1))]
        {
            let isolation_level = if version >= 2 { version as i8 % 2 } else { 0 };
            let request =
                partition.list_offsets_request(target).with_isolation_level(isolation_level);
            let topic = partition.connection.call_in(version, &request).topics.remove(0);
            let found = &topic.partitions[0];
            assert_eq!((&topic.name, to_result(found.error_code)), (&partition.topic.name, Ok(())));
            assert_eq!((found.offset, found.timestamp), expected);
            let epoch = if version >= 4 { partition.leader_epoch } else { -1 };
            assert_eq!(found.leader_epoch, epoch, "at {target}");
        }
    }
}

#[test]
fn a_search_by_time_finds_the_first_record_at_or_after_it_in_every_codec() {
    let cluster = Cluster::any();
    let time = now().0;
    for codec in Codec::ALL {
        let mut partition = cluster.partition();
        for timestamps in [
            [time + 10, time + 30, time + 20],
            [time + 5, time + 6, time + 7],
            [time + 25, time + 50, time + 50],
        ] {
            partition.produce(timed(&timestamps).codec(codec).build()).unwrap();
        }
        partition.produce(timed(&[time + 50]).codec(codec).build()).unwrap();
        for (target, expected) in [
            (0, (0, time + 10)),
            (time + 6, (0, time + 10)),
            (time + 20, (1, time + 30)),
            (time + 30, (1, time + 30)),
            (time + 31, (7, time + 50)),
            (time + 51, NOT_FOUND),
            (MAX_TIMESTAMP, (7, time + 50)),
        ] {
            assert_eq!(partition.offset_at(target), Ok(expected), "{codec} at {target}");
        }
    }
}

#[test]
fn a_special_timestamp_needs_the_version_that_brought_it() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let time = now().0;
    partition.produce(timed(&[time]).build()).unwrap();
    for (target, version, expected) in
        [(MAX_TIMESTAMP, 7, (0, time)), (EARLIEST_LOCAL, 8, (0, -1)), (LATEST_TIERED, 9, NOT_FOUND)]
    {
        let request = partition.list_offsets_request(target);
        assert_eq!(partition.list_offsets_in(version, &request), Ok(expected), "{target}");
        let too_old = partition.list_offsets_in(version - 1, &request);
        assert_eq!(too_old, Err(UnsupportedVersion), "{target}");
    }
    assert_eq!(partition.offset_at(-99), Err(UnsupportedVersion));
}

#[test]
fn only_the_leader_of_a_known_partition_responds() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    partition.connection = cluster.connect_to(partition.replicas[1]);
    assert_eq!(partition.offset_at(LATEST), Err(NotLeaderOrFollower));
    partition.index = 1;
    assert_eq!(partition.offset_at(LATEST), Err(UnknownTopicOrPartition));
    (partition.topic.name, partition.index) = (fresh_name(), 0);
    assert_eq!(partition.offset_at(LATEST), Err(UnknownTopicOrPartition));
}

#[test]
fn a_partition_requested_twice_is_rejected() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut request = partition.list_offsets_request(LATEST);
    request.topics[0].partitions.extend_from_within(..);
    assert_eq!(partition.list_offsets_in(7, &request), Err(InvalidRequest));
}
