//! Fetch: what it returns, how much, and when.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;
use uuid::Uuid;

use crate::rig::{
    Cluster, FOREVER_MS, Partition, batch, fetch_all, fresh_name, to_result, values, versions,
};

const READ_COMMITTED: i8 = 1;

fn long_polling(request: FetchRequest) -> FetchRequest {
    request.with_min_bytes(1).with_max_wait_ms(FOREVER_MS)
}

fn offsets(data: &PartitionData) -> [i64; 3] {
    [data.log_start_offset, data.last_stable_offset, data.high_watermark]
}

/// The values that each partition returns, joined.
fn fetch_joined_values(partition: &mut Partition, request: &FetchRequest) -> Vec<String> {
    let topic = partition.connection.call(request).responses.remove(0);
    topic.partitions.iter().map(|data| values(data).concat()).collect()
}

#[test]
fn every_version_returns_records_and_offsets() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    assert_eq!(offsets(&partition.fetch(0)), [0, 0, 0]);
    partition.produce(batch(&["a", "b"])).unwrap();
    partition.produce(batch(&["c"])).unwrap();
    for version in versions::<FetchRequest>() {
        let data = partition.fetch_in(version, &partition.fetch_request(0));
        assert_eq!(to_result(data.error_code), Ok(()));
        assert_eq!(values(&data), ["a", "b", "c"]);
        assert_eq!(offsets(&data), [if version >= 5 { 0 } else { -1 }, 3, 3]);
        assert_eq!(data.preferred_read_replica, -1);
    }
}

#[test]
fn an_offset_inside_a_batch_returns_that_whole_batch() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    partition.produce(batch(&["b", "c", "d"])).unwrap();
    let fetched = [1, 2, 3, 4].map(|offset| values(&partition.fetch(offset)).concat());
    assert_eq!(fetched, ["bcd", "bcd", "bcd", ""]);
}

#[test]
fn aborted_transactions_are_listed_only_under_read_committed() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    assert_eq!(partition.fetch(0).aborted_transactions, None);
    let data =
        partition.fetch_with(&partition.fetch_request(0).with_isolation_level(READ_COMMITTED));
    assert_eq!(values(&data), ["a"]);
    assert_eq!(data.aborted_transactions, Some(vec![]));
}

#[test]
fn an_error_comes_at_once_with_empty_records_and_no_offsets() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    let fetch_error = |partition: &mut Partition, version, offset| {
        let data = partition.fetch_in(version, &long_polling(partition.fetch_request(offset)));
        assert_eq!((offsets(&data), data.records.unwrap().len()), ([-1; 3], 0));
        to_result(data.error_code)
    };
    for version in versions::<FetchRequest>() {
        assert_eq!(fetch_error(&mut partition, version, 2), Err(OffsetOutOfRange));
        assert_eq!(fetch_error(&mut partition, version, -1), Err(OffsetOutOfRange));
    }
    partition.connection = cluster.connect_to(partition.replicas[1]);
    assert_eq!(fetch_error(&mut partition, 10, 0), Err(NotLeaderOrFollower));
    partition.index = 1;
    assert_eq!(fetch_error(&mut partition, 13, 0), Err(UnknownTopicOrPartition));
    partition.index = 0;
    (partition.topic.name, partition.topic.id) = (fresh_name(), Uuid::new_v4());
    assert_eq!(fetch_error(&mut partition, 12, 0), Err(UnknownTopicOrPartition));
    assert_eq!(fetch_error(&mut partition, 13, 0), Err(UnknownTopicId));
}

#[test]
fn an_error_in_one_partition_affects_no_other() {
    let cluster = Cluster::any();
    let [bad, mut good, _] = cluster.partitions_with_one_leader();
    good.produce(batch(&["a"])).unwrap();
    let request = fetch_all([(&bad, 5), (&good, 0)]);
    let responses = good.connection.call(&request).responses.remove(0).partitions;
    assert_eq!(to_result(responses[0].error_code), Err(OffsetOutOfRange));
    assert_eq!(values(&responses[1]), ["a"]);
}

#[test]
fn a_partition_returns_what_fits_its_limit_but_at_least_one_batch() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let size_bytes = batch(&["a"]).len() as i32;
    for value in ["a", "b", "c"] {
        partition.produce(batch(&[value])).unwrap();
    }
    let fetched = [0, 1, 2 * size_bytes - 1, 2 * size_bytes, 3 * size_bytes].map(|max_bytes| {
        let mut request = partition.fetch_request(0);
        request.topics[0].partitions[0].partition_max_bytes = max_bytes;
        let data = partition.fetch_with(&request);
        assert!(data.records.as_ref().unwrap().len() as i32 <= max_bytes.max(size_bytes));
        values(&data).concat()
    });
    assert_eq!(fetched, ["a", "a", "a", "ab", "abc"]);
}

#[test]
fn only_the_first_partition_with_records_may_exceed_the_limits() {
    let cluster = Cluster::any();
    let [mut empty, mut first, mut second] = cluster.partitions_with_one_leader();
    let size_bytes = batch(&["a"]).len() as i32;
    for (one, other) in [("a", "x"), ("b", "y")] {
        first.produce(batch(&[one])).unwrap();
        second.produce(batch(&[other])).unwrap();
    }
    let mut request = fetch_all([(&empty, 0), (&first, 0), (&second, 0)]);
    for (max_bytes, expected) in [
        (0, ["", "a", ""]),
        (3 * size_bytes - 1, ["", "ab", ""]),
        (3 * size_bytes, ["", "ab", "x"]),
        (4 * size_bytes, ["", "ab", "xy"]),
    ] {
        request.max_bytes = max_bytes;
        assert_eq!(fetch_joined_values(&mut empty, &request), expected, "within {max_bytes} bytes");
    }
    request.topics[0].partitions.iter_mut().for_each(|wanted| wanted.partition_max_bytes = 1);
    assert_eq!(fetch_joined_values(&mut empty, &request), ["", "a", ""]);
    // The order is the request's, which is how a consumer is fair to its partitions (KIP-74).
    request.topics[0].partitions.reverse();
    assert_eq!(fetch_joined_values(&mut empty, &request), ["x", "", ""]);
}

#[test]
fn many_megabytes_come_back_in_order() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition_with(&[("segment.bytes", "1048576")]);
    let sent: Vec<_> =
        (0..40).map(|index| format!("{index:03}").repeat(index * 3000 + 1)).collect();
    for value in &sent {
        partition.produce(batch(&[value])).unwrap();
    }
    assert!(partition.contents() == sent);
}

#[test]
fn a_parked_fetch_wakes_for_any_of_its_partitions_and_keeps_its_isolation_level() {
    let cluster = Cluster::any();
    let [mut quiet, mut busy, _] = cluster.partitions_with_one_leader();
    let request =
        long_polling(fetch_all([(&quiet, 0), (&busy, 0)])).with_isolation_level(READ_COMMITTED);
    let parked = quiet.connection.send(&request);
    busy.produce(batch(&["a"])).unwrap();
    let responses = quiet.connection.receive(parked).responses.remove(0).partitions;
    assert_eq!((values(&responses[0]).len(), offsets(&responses[0])), (0, [0, 0, 0]));
    assert_eq!((values(&responses[1]).len(), offsets(&responses[1])), (1, [0, 1, 1]));
    assert_eq!(responses[1].aborted_transactions, Some(vec![]));
}

#[test]
fn a_parked_fetch_waits_for_its_minimum_of_bytes() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut consumer = cluster.connect_to(partition.leader);
    let min_bytes = 3 * batch(&["a"]).len() as i32;
    let parked = consumer.send(&long_polling(partition.fetch_request(0)).with_min_bytes(min_bytes));
    for value in ["a", "b", "c"] {
        partition.produce(batch(&[value])).unwrap();
    }
    assert_eq!(values(&consumer.receive(parked).responses[0].partitions[0]), ["a", "b", "c"]);
}

#[test]
fn a_parked_fetch_returns_what_there_is_when_its_time_is_up() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    partition.produce(batch(&["a"])).unwrap();
    for (offset, expected) in [(0, "a"), (1, "")] {
        let request = partition.fetch_request(offset).with_min_bytes(10_000).with_max_wait_ms(300);
        let start = Instant::now();
        let data = partition.fetch_with(&request);
        assert!(start.elapsed() >= Duration::from_millis(290), "it did not wait");
        assert_eq!((to_result(data.error_code), &*values(&data).concat()), (Ok(()), expected));
    }
}

#[test]
fn a_fetch_for_no_bytes_or_no_partitions_does_not_wait() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let data = partition.fetch_with(&long_polling(partition.fetch_request(0)).with_min_bytes(0));
    assert_eq!(to_result(data.error_code), Ok(()));
    assert_eq!(partition.connection.call(&long_polling(FetchRequest::default())).responses, []);
}

#[test]
fn deleting_a_topic_ends_a_parked_fetch() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = long_polling(partition.fetch_request(0));
    let parked = partition.connection.send(&request);
    cluster.delete(&partition.topic.name);
    let ended =
        to_result(partition.connection.receive(parked).responses[0].partitions[0].error_code);
    let expected = [UnknownTopicId, UnknownTopicOrPartition, NotLeaderOrFollower].map(Err);
    assert!(expected.contains(&ended), "{ended:?}");
}

#[test]
fn an_unknown_fetch_session_is_rejected() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = partition.fetch_request(0).with_session_id(12345).with_session_epoch(1);
    let response = partition.connection.call(&request);
    assert_eq!(to_result(response.error_code), Err(FetchSessionIdNotFound));
    assert_eq!(response.responses, []);
}
