//! Where Millrace deliberately differs from Kafka. `docs/reference/compatibility.md` lists each
//! case.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::{
    AlterConfigsRequest, ConsumerGroupHeartbeatRequest, CreatePartitionsRequest,
    DeleteTopicsRequest, FindCoordinatorRequest, GroupId, ListOffsetsRequest, MetadataRequest,
    TopicName,
};
use millrace_kafka_wire::batch::{Codec, HEADER_BYTES};
use millrace_kafka_wire::compression::compress;
use millrace_kafka_wire::request::{MAX_ELEMENTS, SUPPORTED_APIS};

use crate::batches::{ATTRIBUTES_AT, compressed_by};
use crate::negotiation::api_versions_request;
use crate::rig::{
    Cluster, Connection, EARLIEST, LATEST, batch, by_name, creatable, eventually, frame,
    fresh_name, now, rewrite, sequenced, timed, to_result,
};

#[test]
fn only_what_is_served_is_advertised() {
    let cluster = Cluster::start();
    let advertised =
        cluster.connect().call(&api_versions_request()).api_keys.into_iter().map(|api| api.api_key);
    assert!(advertised.eq(SUPPORTED_APIS.iter().map(|api| api.key as i16)));
}

#[test]
fn a_client_may_give_its_software_any_name() {
    let cluster = Cluster::start();
    let request = api_versions_request().with_client_software_name("two words".into());
    assert_eq!(to_result(cluster.connect().call(&request).error_code), Ok(()));
}

/// KafkaJS throws on `UNKNOWN_TOPIC_OR_PARTITION`, which Kafka's brokers may give for a moment.
#[test]
fn every_broker_knows_a_topic_as_soon_as_it_is_created() {
    let cluster = Cluster::start();
    let mut brokers: Vec<_> = cluster.addresses().map(Connection::open).collect();
    for round in 0..12 {
        let name = fresh_name();
        let mut responses = Vec::new();
        if round % 2 == 0 {
            assert_eq!(to_result(cluster.create(creatable(&name, &[])).error_code), Ok(()));
        } else {
            responses.push(
                brokers[round % 3].call(&by_name(&name).with_allow_auto_topic_creation(true)),
            );
        }
        responses.extend(brokers.iter_mut().map(|broker| broker.call(&by_name(&name))));
        for topic in responses.iter().map(|response| &response.topics[0]) {
            let known = to_result(topic.error_code);
            assert!(matches!(known, Ok(()) | Err(LeaderNotAvailable)), "round {round}: {known:?}");
            for partition in &topic.partitions {
                let is_leaderless = to_result(partition.error_code) == Err(LeaderNotAvailable);
                assert_eq!(partition.leader_id == -1, is_leaderless, "{partition:?}");
            }
        }
    }
}

#[test]
fn a_batch_that_a_consumer_would_misread_is_rejected_permanently() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition();
    let pair = || batch(&["a", "b"]);
    let in_pieces = |codec, piece_bytes| {
        move |records: &[u8]| {
            let mut out = BytesMut::new();
            records.chunks(piece_bytes).for_each(|piece| compress(codec, piece, &mut out));
            out.to_vec()
        }
    };
    let same_offsets = || rewrite(pair(), HEADER_BYTES + 8 + 3, &[0]);
    let mut cases = vec![
        ("bytes after the batch", [&pair()[..], b"junk"].concat()[..].into()),
        ("repeated offsets", same_offsets()),
        (
            "the same, compressed",
            compressed_by(same_offsets(), Codec::Lz4, in_pieces(Codec::Lz4, 99)),
        ),
        ("two gzip members", compressed_by(pair(), Codec::Gzip, in_pieces(Codec::Gzip, 8))),
    ];
    for &codec in &Codec::ALL[1..] {
        cases.push(("not compressed", rewrite(pair(), ATTRIBUTES_AT, &[0, codec as u8])));
    }
    for (case, bytes) in cases {
        assert_eq!(partition.produce(bytes), Err(InvalidRecord), "{case}");
    }
    let unknown_codec = rewrite(pair(), ATTRIBUTES_AT, &[0, 5]);
    assert_eq!(partition.produce(unknown_codec), Err(UnsupportedCompressionType));
    let mut null = partition.produce_request(pair());
    null.topic_data[0].partition_data[0].records = None;
    assert_eq!(partition.produce_in(9, &null), Err(InvalidRecord));
    assert_eq!(partition.produce(pair()), Ok(0));
}

#[test]
fn the_decompressed_size_of_a_batch_is_capped() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition();
    let zstd = |input: &[u8]| {
        let mut frame = BytesMut::new();
        compress(Codec::Zstd, input, &mut frame);
        frame.to_vec()
    };
    // One record, whose value is 256 MiB of zeros; its last zero says that it has no headers.
    let start = b"\x94\x80\x80\x80\x02\0\0\0\x01\x80\x80\x80\x80\x02";
    let frames = [zstd(start), zstd(&vec![0; 1 << 20]).repeat(256), zstd(&[0])].concat();
    let dense = compressed_by(batch(&["a"]), Codec::Zstd, |_| frames);
    assert_eq!(partition.produce(dense), Err(MessageTooLarge));
    assert_eq!(partition.produce(batch(&["a"])), Ok(0));
}

/// Kafka would accept the second batch from a producer that it does not know, and then reject the
/// first one forever.
#[test]
fn a_producers_second_batch_cannot_overtake_its_rejected_first() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition_with(&[("max.message.bytes", "200")]);
    let id = cluster.producer_id();
    let mut send =
        |sequence, value: &str| partition.produce(sequenced((id, 0, sequence), &[value]));
    assert_eq!(send(0, &"large".repeat(100)), Err(MessageTooLarge));
    assert_eq!(send(1, "second"), Err(OutOfOrderSequenceNumber));
    assert_eq!([send(0, "first"), send(1, "second")], [Ok(0), Ok(1)]);
}

#[test]
fn the_elements_of_a_request_are_capped() {
    let cluster = Cluster::start();
    let count = MAX_ELEMENTS + 1;
    let empty_names = [(count as u32).to_be_bytes().to_vec(), vec![0; 2 * count]].concat();
    let mut broker = cluster.connect();
    broker.send_body::<MetadataRequest>(1, &empty_names);
    assert!(broker.is_closed());
    assert_eq!(to_result(cluster.connect().call(&api_versions_request()).error_code), Ok(()));
}

#[test]
fn a_fetch_session_belongs_to_its_connection() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition();
    let opening = partition.fetch_request(0).with_session_epoch(0);
    let session_id = partition.connection.call(&opening).session_id;
    let next = opening.with_session_id(session_id).with_session_epoch(1);
    let elsewhere = cluster.connect_to(partition.replicas[0]).call(&next);
    assert_eq!(to_result(elsewhere.error_code), Err(FetchSessionIdNotFound));
    assert_eq!(partition.connection.call(&next).session_id, session_id);
}

#[test]
fn the_topic_of_offsets_can_be_neither_deleted_nor_reshaped() {
    let cluster = Cluster::start();
    let mut broker = cluster.connect();
    let name = TopicName("__consumer_offsets".into());
    let created = cluster.create(creatable(&name, &[("cleanup.policy", "delete")]));
    assert_eq!((to_result(created.error_code), created.num_partitions), (Ok(()), 50));

    let deleted =
        broker.call_in(5, &DeleteTopicsRequest::default().with_topic_names(vec![name.clone()]));
    let more = CreatePartitionsTopic::default().with_name(name.clone()).with_count(60);
    let grown = broker
        .call(&CreatePartitionsRequest::default().with_topics(vec![more.with_assignments(None)]));
    let emptied = AlterConfigsResource::default().with_resource_type(2).with_resource_name(name.0);
    let altered = broker.call(&AlterConfigsRequest::default().with_resources(vec![emptied]));
    let codes = [
        deleted.responses[0].error_code,
        grown.results[0].error_code,
        altered.responses[0].error_code,
    ];
    assert_eq!(codes.map(to_result), [Err(PolicyViolation); 3]);
}

#[test]
fn a_transactional_batch_without_a_transactional_id_leaves_no_trace() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let transactional = timed(&[now().0]).producer(id, 0, 0).transactional().build();
    assert!(!partition.produce(transactional).unwrap_err().is_retriable());
    assert_eq!(partition.produce(batch(&["a"])), Ok(0));
}

#[test]
fn list_offsets_v0_finds_the_ends_but_does_not_search_by_time() {
    let cluster = Cluster::start();
    let mut partition = cluster.partition();
    let time = now().0;
    partition.produce(timed(&[time, time, time]).build()).unwrap();
    let name = partition.topic.name.as_bytes();
    // One topic, and in it one partition, number 0.
    let topics =
        [&[0, 0, 0, 1], &(name.len() as u16).to_be_bytes()[..], name, &[0, 0, 0, 1, 0, 0, 0, 0]]
            .concat();
    let found = |offset: i64| [&[0, 0, 0, 0, 0, 1], &offset.to_be_bytes()[..]].concat();
    let rejected = [&UnsupportedVersion.code().to_be_bytes()[..], &[0; 4]].concat();
    for (target, expected) in [(EARLIEST, found(0)), (LATEST, found(3)), (time, rejected)] {
        let body = [&[0xff; 4], &topics[..], &target.to_be_bytes(), &[0, 0, 0, 1]].concat();
        partition.connection.write(&frame::<ListOffsetsRequest>(0, 7, &body));
        assert_eq!(
            partition.connection.read_frame(),
            [&[0, 0, 0, 7], &topics[..], &expected].concat()
        );
    }
}

/// A response that comes at once can make librdkafka hang in `close()`.
#[test]
fn a_leaving_member_waits_for_its_response() {
    let cluster = Cluster::start();
    let join = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId("group".into()))
        .with_member_id("member".into())
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(Vec::new()))
        .with_topic_partitions(Some(Vec::new()));
    let find = FindCoordinatorRequest::default().with_key("group".into());
    let mut connection = eventually("the member has joined", || {
        let found = cluster.connect().call_in(3, &find);
        to_result(found.error_code).ok()?;
        let mut connection = cluster.connect_to(found.node_id);
        to_result(connection.call(&join).error_code).ok().map(|()| connection)
    });
    let start = Instant::now();
    let response = connection.call(&join.with_member_epoch(-1));
    assert_eq!(to_result(response.error_code), Ok(()));
    assert!(start.elapsed() >= Duration::from_millis(25));
}
