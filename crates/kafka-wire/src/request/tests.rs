use bytes::BufMut;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{self, RequestHeader, TopicName};
use kafka_protocol::protocol::Encodable;
use millrace_ids::TopicId;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRng;
use uuid::Uuid;

use super::apis::LAYOUTS;
use super::lengths::{Field, Kind};
use super::*;
use crate::varint::put_unsigned;

fn frame(api: ApiKey, version: i16, body: &[u8]) -> BytesMut {
    let mut frame = BytesMut::new();
    RequestHeader::default()
        .with_request_api_key(api as i16)
        .with_request_api_version(version)
        .with_correlation_id(77)
        .with_client_id(Some("me".into()))
        .with_unknown_tagged_field(3, "x".into())
        .encode(&mut frame, api.request_header_version(version))
        .unwrap();
    frame.put_slice(body);
    frame
}

fn body_error(api: ApiKey, version: i16, body: &[u8]) -> ParseError {
    match decode(frame(api, version, body)) {
        Err(RequestError::Body { error, .. }) => error,
        other => panic!("expected an error in the body, got {other:?}"),
    }
}

/// Writes random bodies that follow a layout.
struct BodyGenerator<'a> {
    rng: &'a mut TestRng,
    version: i16,
    flexible: bool,
}

impl BodyGenerator<'_> {
    fn below(&mut self, bound: u32) -> u32 {
        self.rng.next_u32() % bound
    }

    fn fields(&mut self, fields: &[Field], out: &mut Vec<u8>) {
        let version = self.version;
        let is_present = |field: &Field| (field.since..=field.until).contains(&version);
        for field in fields.iter().filter(|field| field.tag.is_none() && is_present(field)) {
            self.value(&field.kind, out);
        }
        if !self.flexible {
            return;
        }
        // Low tags that the layout lacks are sent too: `kafka-protocol` must not know them either.
        let mut tagged = Vec::new();
        for tag in 0..6 {
            let mut value = Vec::new();
            match fields.iter().find(|field| field.tag == Some(tag)) {
                Some(field) if is_present(field) => self.value(&field.kind, &mut value),
                None if self.below(3) == 0 => value.push(0xff),
                _ => continue,
            }
            tagged.push((tag, value));
        }
        put_unsigned(out, tagged.len() as u64);
        for (tag, value) in tagged {
            put_unsigned(out, tag.into());
            put_unsigned(out, value.len() as u64);
            out.extend(value);
        }
    }

    fn value(&mut self, kind: &Kind, out: &mut Vec<u8>) {
        match kind {
            Kind::Fixed { size_bytes: 1 } => out.push(self.below(2) as u8),
            Kind::Fixed { size_bytes } => {
                out.extend((0..*size_bytes).map(|_| self.below(255) as u8))
            }
            Kind::String => {
                let length = self.length(200, 2, out);
                out.put_bytes(b's', length);
            }
            Kind::Bytes => {
                let length = self.length(200, 4, out);
                out.put_bytes(0xff, length);
            }
            Kind::Optional(_) if self.below(2) == 0 => out.push(0xff),
            Kind::Optional(fields) => {
                out.push(1);
                self.fields(fields, out);
            }
            Kind::Array(element) => {
                (0..self.length(3, 4, out)).for_each(|_| self.value(&element.kind, out));
            }
            Kind::Struct(fields) => self.fields(fields, out),
        }
    }

    fn length(&mut self, bound: u32, width_bytes: usize, out: &mut Vec<u8>) -> usize {
        let length = u64::from(self.below(bound));
        match self.flexible {
            true => put_unsigned(out, length + 1),
            false => out.put_uint(length, width_bytes),
        }
        length as usize
    }
}

/// A body for every version of every API that has a layout.
fn any_bodies() -> impl Strategy<Value = Vec<(ApiKey, i16, Vec<u8>)>> {
    Just(()).prop_perturb(|(), mut rng| {
        let mut bodies = Vec::new();
        for &(key, layout) in LAYOUTS {
            let api = SUPPORTED_APIS.iter().find(|api| api.key == key).unwrap();
            for version in api.min_version..=api.max_version {
                let flexible = key.request_header_version(version) >= 2;
                let mut body = Vec::new();
                BodyGenerator { rng: &mut rng, version, flexible }.fields(layout, &mut body);
                bodies.push((key, version, body));
            }
        }
        bodies
    })
}

/// A Produce body from `kafka-protocol`'s encoder, and what we should make of it.
fn any_produce() -> impl Strategy<Value = (i16, BytesMut, ProduceRequest)> {
    let partition = (any::<i32>(), option::of(vec(any::<u8>(), 0..200)));
    let topics = vec((any::<u128>(), vec(partition, 0..3)), 0..3);
    (3..=13_i16, any::<(bool, i16, i32)>(), topics).prop_map(|(version, context, topics)| {
        let (transactional, acks, timeout_ms) = context;
        let transactional_id = transactional.then(|| StrBytes::from("t"));
        let mut theirs = messages::ProduceRequest::default()
            .with_transactional_id(transactional_id.clone().map(Into::into))
            .with_acks(acks)
            .with_timeout_ms(timeout_ms);
        let mut ours = ProduceRequest { transactional_id, acks, timeout_ms, topics: Vec::new() };
        for (id, sent) in topics {
            let name = TopicName(id.to_string().into());
            let mut data = TopicProduceData::default()
                .with_name(name.clone())
                .with_topic_id(Uuid::from_u128(id))
                .with_unknown_tagged_field(0, "?".into());
            let mut partitions = Vec::new();
            for (index, records) in sent {
                let partition = PartitionProduceData::default().with_index(index);
                data.partition_data.push(partition.with_records(records.clone().map(Bytes::from)));
                partitions.push(ProducePartition {
                    index,
                    records: records.map(|bytes| bytes[..].into()),
                });
            }
            let topic = if version < 13 { TopicRef::Name(name) } else { TopicRef::Id(TopicId(id)) };
            theirs.topic_data.push(data);
            ours.topics.push(ProduceTopic { topic, partitions });
        }
        let mut body = BytesMut::new();
        theirs.encode(&mut body, version).unwrap();
        (version, body, ours)
    })
}

proptest! {
    #[test]
    fn layouts_agree_with_the_encoder_to_the_byte(bodies in any_bodies()) {
        for (api, version, body) in bodies {
            let (context, request) = decode(frame(api, version, &body)).unwrap();
            let client_id = Some("me".into());
            prop_assert_eq!(context, RequestContext { api, version, correlation_id: 77, client_id });
            prop_assert_eq!(request.encoded(version).unwrap(), &body, "{:?} v{}", api, version);
            let padded = decode(frame(api, version, &[&body[..], b"\xff\xff\xff"].concat()));
            // As bytes, since a quota may be NaN, which does not equal itself.
            prop_assert_eq!(padded.unwrap().1.encoded(version).unwrap(), &body);
        }
    }

    #[test]
    fn produce_is_read_as_encoded_and_not_copied((version, body, expected) in any_produce()) {
        let frame = frame(ApiKey::Produce, version, &body);
        let buffer = frame.as_ptr_range();
        let (_, Request::Produce(request)) = decode(frame).unwrap() else { panic!("not Produce") };
        prop_assert_eq!(&request, &expected);
        let partitions = request.topics.into_iter().flat_map(|topic| topic.partitions);
        for records in partitions.filter_map(|partition| partition.records) {
            prop_assert!(records.is_empty() || buffer.contains(&records.as_ptr()));
        }
    }

    /// A length that got past the layout would abort the test, asking for hundreds of gigabytes.
    #[test]
    fn truncated_frames_are_rejected_and_corrupt_ones_do_no_harm(
        mut bodies in any_bodies(),
        (version, body, _) in any_produce(),
        position: Index,
        corruption in prop_oneof![
            vec(any::<u8>(), 1..4),
            Just(vec![0x7f, 0xff, 0xff, 0xff]),
            Just(vec![0xff, 0xff, 0xff, 0xff, 0x0f]),
        ],
    ) {
        bodies.push((ApiKey::Produce, version, body.to_vec()));
        for (api, version, body) in bodies {
            let mut frame = frame(api, version, &body);
            let at = position.index(frame.len());
            prop_assert!(decode(frame[..at].into()).is_err(), "{:?} v{} at {}", api, version, at);
            frame[at..].iter_mut().zip(&corruption).for_each(|(byte, new)| *byte = *new);
            if let Ok((context, request)) = decode(frame.clone()) {
                prop_assert!(request.encoded(context.version).unwrap_or_default().len() < frame.len());
            }
        }
    }
}

#[test]
fn an_array_longer_than_the_frame_is_rejected() {
    let expected = ParseError::Length { stated: i32::MAX.into(), remaining_bytes: 0 };
    assert_eq!(body_error(ApiKey::Metadata, 1, b"\x7f\xff\xff\xff"), expected);
    assert_eq!(body_error(ApiKey::Produce, 3, b"\xff\xff\0\x01\0\0\0\0\x7f\xff\xff\xff"), expected);
}

#[test]
fn elements_are_capped_even_when_all_are_present() {
    let empty_names = |count| [(count as i32).to_be_bytes().to_vec(), vec![0; 2 * count]].concat();
    assert!(decode(frame(ApiKey::Metadata, 1, &empty_names(MAX_ELEMENTS))).is_ok());
    assert_eq!(
        body_error(ApiKey::Metadata, 1, &empty_names(MAX_ELEMENTS + 1)),
        ParseError::TooManyElements
    );

    let mut tagged = vec![1, 1];
    put_unsigned(&mut tagged, MAX_ELEMENTS as u64);
    tagged.put_bytes(0, 2 * MAX_ELEMENTS);
    assert_eq!(body_error(ApiKey::ApiVersions, 3, &tagged), ParseError::TooManyElements);
}

/// The frame holds one byte for each stated element, which is all that `kafka-protocol` 0.19 checks.
#[test]
fn a_false_length_is_rejected_even_when_the_frame_is_that_long() {
    let count = max_frame_bytes(ApiKey::Metadata as i16) - 100;
    let body = [(count as i32).to_be_bytes().to_vec(), vec![0; count]].concat();
    assert_eq!(body_error(ApiKey::Metadata, 1, &body), ParseError::TooManyElements);
}

#[test]
fn a_long_name_lowers_the_limit_on_the_elements_under_it() {
    let fetch = |name_bytes, count| {
        let name = TopicName("x".repeat(name_bytes).into());
        let topic = messages::offset_fetch_request::OffsetFetchRequestTopic::default()
            .with_name(name)
            .with_partition_indexes(vec![0; count]);
        let mut body = BytesMut::new();
        messages::OffsetFetchRequest::default()
            .with_topics(Some(vec![topic]))
            .encode(&mut body, 7)
            .unwrap();
        decode(frame(ApiKey::OffsetFetch, 7, &body)).is_ok()
    };
    assert!(
        fetch(1, 4 * (MAX_ELEMENTS - 1)) && !fetch(1, 4 * MAX_ELEMENTS),
        "even a short name cannot have a million partitions"
    );
    let accepted = [(249, 200_000), (32_767, 100), (32_767, 10_000), (32_768, 0)]
        .map(|(bytes, count)| fetch(bytes, count));
    assert_eq!(accepted, [true, true, false, false]);
}

#[test]
fn a_known_tagged_field_must_be_of_its_stated_size() {
    let mut body = BytesMut::new();
    let request = messages::FetchRequest::default().with_cluster_id(Some("abc".into()));
    request.encode(&mut body, 12).unwrap();
    assert!(body.ends_with(b"\x01\x00\x04\x04abc"));
    *body.iter_mut().nth_back(4).unwrap() = 1;
    assert_eq!(body_error(ApiKey::Fetch, 12, &body), ParseError::TaggedField(0));
}

#[test]
fn only_api_versions_gets_a_response_in_an_unsupported_version() {
    for api in SUPPORTED_APIS {
        for version in [api.min_version - 1, api.max_version + 1] {
            let decoded = decode(frame(api.key, version, b""));
            let expected = match api.key {
                ApiKey::ApiVersions => Ok((0, 77, Request::ApiVersionsTooNew)),
                // Served, though not advertised.
                api @ ApiKey::ListOffsets if version == 0 => {
                    Err(RequestError::Body { api, version, error: ParseError::Truncated })
                }
                api => Err(RequestError::UnsupportedVersion { api, version }),
            };
            assert_eq!(
                decoded.map(|(context, body)| (context.version, context.correlation_id, body)),
                expected
            );
        }
    }
    let unknown = decode(b"\x27\x0f\0\0\0\0\0\0"[..].into());
    assert_eq!(unknown, Err(RequestError::UnsupportedApi { key: 9999 }));
}

#[test]
fn a_client_id_may_be_null_or_any_bytes() {
    let client_id = |bytes: &[u8]| {
        decode([b"\0\x12\0\0\0\0\0\0", bytes].concat()[..].into()).unwrap().0.client_id
    };
    assert_eq!(client_id(b"\xff\xff"), None);
    assert_eq!(client_id(b"\0\x02a\xff"), Some("a\u{fffd}".into()));
}
