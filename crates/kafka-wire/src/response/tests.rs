use std::io::IoSlice;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{self, MetadataResponse, ResponseHeader, TopicName, fetch_response};
use kafka_protocol::protocol::Decodable;
use millrace_ids::{BrokerId, LeaderEpoch, Offset, TopicId};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use uuid::Uuid;

use super::*;

fn context(api: ApiKey, version: i16) -> RequestContext {
    RequestContext { api, version, correlation_id: 77, client_id: None }
}

/// Takes one frame from `sent`. The frame must hold exactly the response to [`context`].
fn take<T: Decodable + HeaderVersion>(sent: &mut impl Buf, version: i16) -> T {
    let length = sent.get_u32() as usize;
    let mut frame = sent.copy_to_bytes(length);
    let header = ResponseHeader::decode(&mut frame, T::header_version(version)).unwrap();
    let body = T::decode(&mut frame, version).unwrap();
    assert_eq!((header.correlation_id, frame.len()), (77, 0));
    body
}

fn topic(id: u128, partitions: Vec<FetchedPartition>) -> FetchedTopic {
    FetchedTopic { name: TopicName(format!("topic-{id}").into()), id: TopicId(id), partitions }
}

fn any_bytes() -> impl Strategy<Value = Bytes> {
    let size = prop_oneof![0..200_usize, 2000..2100_usize, Just(70_000)];
    (any::<u8>(), size).prop_map(|(byte, size)| vec![byte; size].into())
}

fn any_fetch() -> impl Strategy<Value = FetchResponse> {
    let error = || option::of(Just(ResponseError::NotLeaderOrFollower));
    let aborted = any::<(i64, i64)>().prop_map(|(producer_id, first)| AbortedTransaction {
        producer_id,
        first_offset: Offset(first),
    });
    let aborted = option::of(vec(aborted, 0..3));
    let partition = (any::<(i32, [i64; 3])>(), error(), aborted, vec(any_bytes(), 0..3)).prop_map(
        |((index, offsets), error, aborted, records)| FetchedPartition {
            index,
            error,
            high_watermark: Offset(offsets[0]),
            last_stable_offset: Offset(offsets[1]),
            log_start_offset: Offset(offsets[2]),
            aborted_transactions: aborted,
            preferred_read_replica: (index % 2 == 0).then_some(BrokerId(2)),
            current_leader: error.map(|_| (BrokerId(1), LeaderEpoch(9))),
            records,
        },
    );
    let topics = (any::<u128>(), vec(partition, 0..3)).prop_map(|(id, all)| topic(id, all));
    (error(), vec(topics, 0..3)).prop_map(|(error, topics)| {
        let endpoint = |rack| Endpoint { broker: BrokerId(1), host: "h".into(), port: 9092, rack };
        let endpoints =
            [None, Some("r".into())].into_iter().take(topics.len()).map(endpoint).collect();
        FetchResponse {
            throttle_time_ms: 0,
            error,
            session_id: 5,
            topics,
            node_endpoints: endpoints,
        }
    })
}

/// What a client should decode.
fn expected(response: &FetchResponse, version: i16) -> messages::FetchResponse {
    let code = |error: Option<ResponseError>| error.map_or(0, |error| error.code());
    let aborted = |aborted: &AbortedTransaction| {
        fetch_response::AbortedTransaction::default()
            .with_producer_id(aborted.producer_id.into())
            .with_first_offset(aborted.first_offset.0)
    };
    let partition = |ours: &FetchedPartition| {
        fetch_response::PartitionData::default()
            .with_partition_index(ours.index)
            .with_error_code(code(ours.error))
            .with_high_watermark(ours.high_watermark.0)
            .with_last_stable_offset(ours.last_stable_offset.0)
            .with_log_start_offset(if version >= 5 { ours.log_start_offset.0 } else { -1 })
            .with_aborted_transactions(
                ours.aborted_transactions.as_ref().map(|list| list.iter().map(aborted).collect()),
            )
            .with_preferred_read_replica(
                ours.preferred_read_replica
                    .filter(|_| version >= 11)
                    .map_or(-1, |broker| broker.0)
                    .into(),
            )
            .with_current_leader(match ours.current_leader.filter(|_| version >= 16) {
                Some(_) => fetch_response::LeaderIdAndEpoch::default()
                    .with_leader_id(1.into())
                    .with_leader_epoch(9),
                None => Default::default(),
            })
            .with_records(Some(ours.records.concat().into()))
    };
    let topics = response.topics.iter().map(|ours| {
        let topic = fetch_response::FetchableTopicResponse::default()
            .with_partitions(ours.partitions.iter().map(partition).collect());
        match version {
            ..13 => topic.with_topic(ours.name.clone()),
            _ => topic.with_topic_id(Uuid::from_u128(ours.id.0)),
        }
    });
    let endpoints = response.node_endpoints.iter().filter(|_| version >= 16).map(|ours| {
        fetch_response::NodeEndpoint::default()
            .with_node_id(1.into())
            .with_host("h".into())
            .with_port(9092)
            .with_rack(ours.rack.clone().map(Into::into))
    });
    messages::FetchResponse::default()
        .with_session_id(if version >= 7 { 5 } else { 0 })
        .with_node_endpoints(endpoints.collect())
        .with_error_code(if version >= 7 { code(response.error) } else { 0 })
        .with_responses(topics.collect())
}

proptest! {
    #[test]
    fn fetch_decodes_at_every_version_between_other_frames(response in any_fetch()) {
        let mut out = OutputBuffer::new();
        for version in 4..=18 {
            encode_fetch(&context(ApiKey::Fetch, version), &response, &mut out).unwrap();
            encode(&context(ApiKey::Metadata, 12), &MetadataResponse::default(), &mut out).unwrap();
        }
        for version in 4..=18 {
            let decoded: messages::FetchResponse = take(&mut out, version);
            prop_assert_eq!(decoded, expected(&response, version));
            prop_assert_eq!(take::<MetadataResponse>(&mut out, 12), MetadataResponse::default());
        }
        prop_assert!(out.is_empty());
    }

    #[test]
    fn output_is_a_queue_of_bytes(steps in vec((any_bytes(), any::<bool>(), 0..40_000_usize), 0..20)) {
        let (mut out, mut model) = (OutputBuffer::new(), BytesMut::new());
        for (bytes, share, sent_bytes) in steps {
            if share { out.push(&bytes) } else { out.tail().put_slice(&bytes) }
            model.put_slice(&bytes);
            let sent_bytes = sent_bytes.min(model.len());
            out.advance(sent_bytes);
            model.advance(sent_bytes);

            let mut slices = [IoSlice::new(&[]); 64];
            let filled = out.chunks_vectored(&mut slices);
            let slices: Vec<&[u8]> = slices[..filled].iter().map(|slice| &**slice).collect();
            prop_assert!(slices.iter().all(|slice| !slice.is_empty()));
            prop_assert_eq!(slices.first().copied().unwrap_or_default(), out.chunk());
            prop_assert_eq!(slices.concat(), &model[..]);
            prop_assert_eq!(out.remaining(), model.len());
        }
    }
}

#[test]
fn large_records_are_shared_and_small_ones_copied() {
    let large = Bytes::from(vec![1; 10_000]);
    let records = vec![Bytes::from("small"), large.clone(), Bytes::from("small")];
    let failed = FetchedPartition::failed(0, ResponseError::OffsetOutOfRange);
    let topics = vec![topic(1, vec![FetchedPartition { error: None, records, ..failed }])];
    let mut out = OutputBuffer::new();
    encode_fetch(
        &context(ApiKey::Fetch, 18),
        &FetchResponse { topics, ..Default::default() },
        &mut out,
    )
    .unwrap();
    let mut slices = [IoSlice::new(&[]); 8];
    assert_eq!(out.chunks_vectored(&mut slices), 3);
    assert_eq!(slices[1].as_ptr(), large.as_ptr());
}

#[test]
fn a_large_buffer_is_not_kept_once_sent() {
    let mut out = OutputBuffer::new();
    out.tail().put_bytes(0, 1 << 20);
    out.advance(1 << 20);
    assert!(!out.tail().try_reclaim(1 << 19));
}

#[test]
fn a_failed_encoding_leaves_nothing_behind() {
    let mut out = BytesMut::from("earlier");
    let too_new = MetadataResponse::default().with_cluster_authorized_operations(1);
    assert!(encode(&context(ApiKey::Metadata, 0), &too_new, &mut out).is_err());
    assert_eq!(out, "earlier");
}

#[test]
fn api_versions_has_the_oldest_header_even_when_flexible() {
    let mut out = BytesMut::new();
    encode(&context(ApiKey::ApiVersions, 0), &api_versions_too_new(), &mut out).unwrap();
    assert_eq!(&out.split()[..], b"\0\0\0\x10\0\0\0\x4d\0\x23\0\0\0\x01\0\x12\0\0\0\x04");
    encode(&context(ApiKey::ApiVersions, 4), &api_versions(), &mut out).unwrap();
    // No error; the number of APIs, plus one; Produce from 0 to 13.
    assert_eq!(out[8..17], [0, 0, SUPPORTED_APIS.len() as u8 + 1, 0, 0, 0, 0, 0, 13]);
}
