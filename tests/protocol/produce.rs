//! Produce: acknowledgements, and where a batch may go.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::ProduceRequest;
use uuid::Uuid;

use crate::negotiation::api_versions_request;
use crate::rig::{Cluster, batch, creatable, eventually, fresh_name, to_result, versions};

#[test]
fn every_version_appends_from_offset_0() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut sent = Vec::new();
    for version in versions::<ProduceRequest>() {
        let value = version.to_string();
        let request = partition.produce_request(batch(&[&value, &value]));
        let response = partition.produce_response(version, &request);
        assert_eq!(
            (to_result(response.error_code), response.base_offset),
            (Ok(()), sent.len() as i64)
        );
        assert_eq!(response.log_append_time_ms, -1);
        assert_eq!(response.log_start_offset, if version >= 5 { 0 } else { -1 });
        sent.extend([value.clone(), value]);
        // With `acks=all`, acknowledged means committed.
        assert_eq!(partition.contents(), sent);
    }
}

#[test]
fn acks_1_is_acknowledged_and_then_committed() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = partition.produce_request(batch(&["a"])).with_acks(1);
    assert_eq!(partition.produce_in(9, &request), Ok(0));
    eventually("it is committed", || (partition.contents() == ["a"]).then_some(()));
}

#[test]
fn acks_0_gets_no_bytes_back() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = partition.produce_request(batch(&["a"])).with_acks(0);
    partition.connection.send(&request);
    assert_eq!(to_result(partition.connection.call(&api_versions_request()).error_code), Ok(()));
    assert_eq!(partition.produce(batch(&["b"])), Ok(1));
    assert_eq!(partition.contents(), ["a", "b"]);
}

#[test]
fn acks_0_closes_the_connection_on_an_error() {
    let cluster = Cluster::any();
    let partition = cluster.partition();
    let good = partition.produce_request(batch(&["a"])).with_acks(0);
    let bad = partition.produce_request("not a batch").with_acks(0);
    for (broker, request) in [(partition.replicas[1], good), (partition.leader, bad)] {
        let mut connection = cluster.connect_to(broker);
        connection.send(&request);
        assert!(connection.is_closed(), "{request:?}");
    }
}

#[test]
fn other_values_of_acks_are_rejected() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    for acks in [2, -2] {
        let request = partition.produce_request(batch(&["a"])).with_acks(acks);
        assert_eq!(partition.produce_in(9, &request), Err(InvalidRequiredAcks));
    }
    assert_eq!(partition.produce(batch(&["b"])), Ok(0));
}

#[test]
fn only_the_leader_of_a_known_partition_appends() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.connection = cluster.connect_to(partition.replicas[1]);
    assert_eq!(partition.produce(batch(&["a"])), Err(NotLeaderOrFollower));

    partition.connection = cluster.connect_to(partition.leader);
    for index in [1, -1] {
        partition.index = index;
        assert_eq!(partition.produce(batch(&["a"])), Err(UnknownTopicOrPartition));
    }
    partition.index = 0;
    (partition.topic.name, partition.topic.id) = (fresh_name(), Uuid::new_v4());
    let request = partition.produce_request(batch(&["a"]));
    assert_eq!(partition.produce_in(12, &request), Err(UnknownTopicOrPartition));
    assert_eq!(partition.produce_in(13, &request), Err(UnknownTopicId));
}

#[test]
fn a_broker_without_a_replica_sends_clients_elsewhere() {
    let cluster = Cluster::any();
    let topic = cluster.topic(creatable(&fresh_name(), &[]).with_replication_factor(1));
    let mut partition = cluster.open(&topic, 0);
    assert_eq!(partition.produce(batch(&["a"])), Ok(0));
    partition.connection = cluster.connect_to(((partition.leader.0 + 1) % 3).into());
    assert_eq!(partition.produce(batch(&["b"])), Err(NotLeaderOrFollower));
    assert_eq!(partition.reads_in_epoch(-1), [Err(NotLeaderOrFollower); 3]);
}

#[test]
fn each_partition_of_a_request_has_its_own_outcome() {
    let cluster = Cluster::any();
    let [mut first, mut second, mut third] = cluster.partitions_with_one_leader();
    third.produce(batch(&["earlier"])).unwrap();
    let mut corrupt = batch(&["b"]);
    corrupt[62] ^= 1;
    let mut request = first.produce_request(batch(&["a"]));
    for mut other in [second.produce_request(corrupt), third.produce_request(batch(&["c"]))] {
        request.topic_data[0].partition_data.append(&mut other.topic_data[0].partition_data);
    }

    let responses = first.connection.call(&request).responses.remove(0).partition_responses;
    let responses = [first.index, second.index, third.index].map(|index| {
        let response = responses.iter().find(|response| response.index == index).unwrap();
        (to_result(response.error_code), response.base_offset)
    });
    assert_eq!(responses, [(Ok(()), 0), (Err(CorruptMessage), -1), (Ok(()), 1)]);
    assert_eq!(first.contents(), ["a"]);
    assert_eq!(second.contents(), [""; 0]);
    assert_eq!(third.contents(), ["earlier", "c"]);
}

#[test]
fn an_unknown_outcome_is_a_timeout() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    for offset in 0..20 {
        // With no time to replicate, either response is possible. The batch is appended in both
        // cases.
        let request = partition.produce_request(batch(&["a"])).with_timeout_ms(0);
        let response = partition.produce_response(9, &request);
        match to_result(response.error_code) {
            Ok(()) => assert_eq!(response.base_offset, offset),
            Err(error) => assert_eq!(error, RequestTimedOut),
        }
    }
    assert_eq!(partition.produce(batch(&["b"])), Ok(20));
}
