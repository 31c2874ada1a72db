//! Frames: their order, their boundaries, and what a bad one costs.

use bytes::Buf;
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, MetadataRequest, ProduceRequest};

use crate::negotiation::api_versions_request;
use crate::rig::{Cluster, FOREVER_MS, batch, eventually, frame, to_result, values};

#[test]
fn responses_and_appends_keep_their_order_behind_a_parked_fetch() {
    let cluster = Cluster::any();
    let [mut quiet, mut busy, _] = cluster.partitions_with_one_leader();
    let parked = quiet.fetch_request(0).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    let parked = busy.connection.send(&parked);
    let sent: Vec<_> = (0..30).map(|index| index.to_string()).collect();
    let mut pending = Vec::new();
    // A quick acknowledgement must not overtake a slow one, nor a trivial request either of them.
    for (value, acks) in sent.iter().zip([-1, 1, -1].into_iter().cycle()) {
        let request = busy.produce_request(batch(&[value])).with_acks(acks);
        pending
            .push((busy.connection.send(&request), busy.connection.send(&api_versions_request())));
    }

    quiet.produce(batch(&["wake"])).unwrap();
    assert_eq!(values(&busy.connection.receive(parked).responses[0].partitions[0]), ["wake"]);
    for (offset, (produce, trivial)) in (0..).zip(pending) {
        let response = busy.connection.receive(produce);
        assert_eq!(response.responses[0].partition_responses[0].base_offset, offset);
        busy.connection.receive(trivial);
    }
    assert_eq!(busy.contents(), sent);
}

#[test]
fn frames_may_arrive_a_byte_at_a_time_or_many_at_once() {
    let cluster = Cluster::any();
    let mut broker = cluster.connect();
    let frames: Vec<_> = (0..500).map(|id| frame::<ApiVersionsRequest>(0, id, &[])).collect();
    frames[0].chunks(1).for_each(|byte| broker.write(byte));
    broker.write(&frames[1..].concat());
    for id in 0..500 {
        assert_eq!(broker.read_frame().get_i32(), id);
    }
}

#[test]
fn bytes_left_after_a_request_are_ignored() {
    let cluster = Cluster::any();
    let topic = cluster.partition().topic;
    let mut broker = cluster.connect();
    // librdkafka's request for all topics: the null array takes four bytes where one would do.
    let pending = broker.send_body::<MetadataRequest>(12, &[0, 0, 0, 0, 0, 0, 0]);
    assert!(broker.receive(pending).topics.iter().any(|found| found.topic_id == topic.id));
    assert_eq!(to_result(broker.call(&api_versions_request()).error_code), Ok(()));
}

#[test]
fn unknown_tagged_fields_are_ignored() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut produce = partition.produce_request(batch(&["a"]));
    produce.topic_data[0].unknown_tagged_fields.insert(50, "new".into());
    assert_eq!(partition.produce_in(12, &produce), Ok(0));
    let fetch = partition.fetch_request(0).with_unknown_tagged_field(50, "new".into());
    assert_eq!(values(&partition.fetch_with(&fetch)), ["a"]);
}

#[test]
fn a_malformed_frame_costs_only_its_own_connection() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let huge = b"\x7f\xff\xff\xff";
    let cases = [
        ("a negative length", b"\xff\xff\xff\xfe".to_vec()),
        ("a length of 2 GiB", huge.to_vec()),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("an empty frame", vec![0; 4]),
        ("half a header", b"\0\0\0\x03\0\x03\0".to_vec()),
        ("an unknown API", b"\0\0\0\x0a\x27\x0f\0\0\0\0\0\x01\xff\xff".to_vec()),
        ("no body", frame::<FetchRequest>(11, 1, b"")),
        ("a huge array", frame::<MetadataRequest>(1, 1, huge)),
        ("a huge compact array", frame::<MetadataRequest>(12, 1, b"\xff\xff\xff\xff\x07")),
        ("an endless varint", frame::<MetadataRequest>(12, 1, &[0xff; 20])),
        ("a string past the end", frame::<MetadataRequest>(1, 1, b"\0\0\0\x01\x7f\xffabc")),
        (
            "a huge Produce",
            frame::<ProduceRequest>(3, 1, b"\xff\xff\0\x01\0\0\0\0\x7f\xff\xff\xff"),
        ),
    ];
    for (offset, (case, bytes)) in (0..).zip(cases) {
        let mut offender = cluster.connect_to(partition.leader);
        offender.write(&bytes);
        assert!(offender.is_closed(), "{case}");
        assert_eq!(partition.produce(batch(&[case])), Ok(offset), "{case}");
    }
}

#[test]
fn requests_before_a_malformed_frame_get_their_responses() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = partition.produce_request(batch(&["a"]));
    let pending = partition.connection.send(&request);
    partition.connection.send_body::<MetadataRequest>(1, b"\x7f\xff\xff\xff");
    let response = partition.connection.receive(pending);
    assert_eq!(response.responses[0].partition_responses[0].base_offset, 0);
    assert!(partition.connection.is_closed());
}

#[test]
fn a_client_that_stalls_or_leaves_holds_up_no_other() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut stalled = cluster.connect_to(partition.leader);
    stalled.write(&frame::<ProduceRequest>(3, 1, &[0; 100])[..50]);
    let parked = partition.fetch_request(0).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    cluster.connect_to(partition.leader).send(&parked);

    assert_eq!(partition.produce(batch(&["a"])), Ok(0));
    drop(stalled);
    assert_eq!(partition.contents(), ["a"]);
}

#[test]
fn what_a_client_sent_before_it_left_is_appended() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let mut departing = cluster.connect_to(partition.leader);
    for value in ["a", "b", "c"] {
        departing.send(&partition.produce_request(batch(&[value])).with_acks(0));
    }
    drop(departing);
    eventually("all three are committed", || {
        (partition.contents() == ["a", "b", "c"]).then_some(())
    });
}
