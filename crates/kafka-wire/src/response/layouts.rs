//! The fields of the responses that a mirror reads, so that its source cannot make a broker run out
//! of memory. [`crate::request::lengths`] explains why they are needed.

use kafka_protocol::messages::ApiKey;

use crate::request::ParseError;
use crate::request::lengths::{
    self, BOOL, BYTES, Field, I8, I16, I32, I64, STRING, UUID, array, fields,
};
use crate::request::reader::Reader;

/// Enough to describe a cluster five times the size of our largest.
const MAX_ELEMENTS: usize = 2_000_000;

/// Checks the lengths in a response and its header, and returns how many bytes follow the response.
/// Returns `None` for an API or a version whose layout is not known here.
pub fn check_lengths(api: ApiKey, version: i16, frame: &[u8]) -> Option<Result<usize, ParseError>> {
    let layout = layout(api, version)?;
    let is_flexible = api.response_header_version(version) >= 1;
    let mut reader = Reader::new(frame, is_flexible).with_element_limit(MAX_ELEMENTS);
    let mut check = || {
        let _correlation_id = reader.i32()?;
        reader.skip_tagged_fields()?;
        lengths::check(&mut reader, version, layout)?;
        Ok(reader.remaining_bytes())
    };
    Some(check())
}

fn layout(api: ApiKey, version: i16) -> Option<&'static [Field]> {
    Some(match (api, version) {
        (ApiKey::ApiVersions, 0) => API_VERSIONS,
        (ApiKey::SaslHandshake, 1) => SASL_HANDSHAKE,
        (ApiKey::Metadata, 4..=12) => METADATA,
        (ApiKey::Fetch, 4..=13) => FETCH,
        (ApiKey::ListOffsets, 2..=7) => LIST_OFFSETS,
        (ApiKey::OffsetFetch, 6..=7) => OFFSET_FETCH,
        (ApiKey::ListGroups, 0..=4) => LIST_GROUPS,
        (ApiKey::DescribeConfigs, 1..=4) => DESCRIBE_CONFIGS,
        _ => return None,
    })
}

const API_VERSIONS: &[Field] = &[I16, array(&fields(&[I16, I16, I16]))];

const SASL_HANDSHAKE: &[Field] = &[I16, array(&STRING)];

const METADATA: &[Field] = &[
    I32,                                         // throttle
    array(&fields(&[I32, STRING, I32, STRING])), // brokers
    STRING,                                      // cluster id
    I32,                                         // controller
    array(&fields(&[
        I16,
        STRING,
        UUID.since(10),
        BOOL, // internal
        array(&fields(METADATA_PARTITION)),
        I32.since(8), // operations
    ])),
    I32.since(8).until(10), // the cluster's operations
];

/// An error code, the index, the leader and its epoch, the replicas, the ISR and the offline
/// replicas.
const METADATA_PARTITION: &[Field] =
    &[I16, I32, I32, I32.since(7), array(&I32), array(&I32), array(&I32).since(5)];

const FETCH: &[Field] = &[
    I32,          // throttle
    I16.since(7), // error
    I32.since(7), // session
    array(&fields(&[STRING.until(12), UUID.since(13), array(&fields(FETCH_PARTITION))])),
];

const FETCH_PARTITION: &[Field] = &[
    I32,                                  // index
    I16,                                  // error
    I64,                                  // high watermark
    I64,                                  // last stable offset
    I64.since(5),                         // log start
    array(&fields(&[I64, I64])),          // aborted transactions
    I32.since(11),                        // preferred replica
    BYTES,                                // records
    fields(&[I32, I64]).tag(0).since(12), // diverging epoch
    fields(&[I32, I32]).tag(1).since(12), // current leader
    fields(&[I64, I32]).tag(2).since(12), // snapshot
];

/// Partitions have an index, an error, a timestamp, an offset and its leader epoch.
const LIST_OFFSETS: &[Field] =
    &[I32, array(&fields(&[STRING, array(&fields(&[I32, I16, I64, I64, I32.since(4)]))]))];

/// Partitions have an index, an offset, its leader epoch, metadata and an error.
const OFFSET_FETCH: &[Field] =
    &[I32, array(&fields(&[STRING, array(&fields(&[I32, I64, I32, STRING, I16]))])), I16];

const LIST_GROUPS: &[Field] =
    &[I32.since(1), I16, array(&fields(&[STRING, STRING, STRING.since(4)]))];

const DESCRIBE_CONFIGS: &[Field] =
    &[I32, array(&fields(&[I16, STRING, I8, STRING, array(&fields(CONFIG))]))];

const CONFIG: &[Field] = &[
    STRING,                                // key
    STRING,                                // value
    BOOL,                                  // read-only
    I8,                                    // source
    BOOL,                                  // sensitive
    array(&fields(&[STRING, STRING, I8])), // synonyms
    I8.since(3),                           // type
    STRING.since(3),                       // documentation
];

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::*;
    use kafka_protocol::protocol::{Encodable, HeaderVersion};

    use super::*;

    /// Pushes one default element onto `$list`, and then runs `$fill` on that element.
    macro_rules! push_one {
        ($list:expr $(, |$element:ident| $fill:expr)?) => {{
            $list.push(Default::default());
            $(let $element = &mut $list[0]; $fill;)?
        }};
    }

    fn assert_layout_matches<T: Default + Encodable + HeaderVersion>(
        api: ApiKey,
        fill: fn(&mut T),
    ) {
        let mut response = T::default();
        fill(&mut response);
        let versions = Vec::from_iter((0..20).filter(|&version| layout(api, version).is_some()));
        assert!(!versions.is_empty(), "{api:?}");
        for version in versions {
            let mut frame = Vec::new();
            ResponseHeader::default().encode(&mut frame, T::header_version(version)).unwrap();
            response.encode(&mut frame, version).unwrap();
            assert_eq!(check_lengths(api, version, &frame), Some(Ok(0)), "{api:?} {version}");
        }
    }

    #[test]
    fn each_layout_matches_the_encoder() {
        assert_layout_matches::<ApiVersionsResponse>(ApiKey::ApiVersions, |response| {
            push_one!(response.api_keys)
        });
        assert_layout_matches::<SaslHandshakeResponse>(ApiKey::SaslHandshake, |response| {
            push_one!(response.mechanisms)
        });
        assert_layout_matches::<MetadataResponse>(ApiKey::Metadata, |response| {
            push_one!(response.brokers);
            push_one!(response.topics, |topic| push_one!(topic.partitions, |partition| push_one!(
                partition.isr_nodes
            )));
        });
        assert_layout_matches::<FetchResponse>(ApiKey::Fetch, |response| {
            push_one!(response.responses, |topic| push_one!(topic.partitions, |partition| {
                push_one!(partition.aborted_transactions.get_or_insert_default());
            }));
        });
        assert_layout_matches::<ListOffsetsResponse>(ApiKey::ListOffsets, |response| {
            push_one!(response.topics, |topic| push_one!(topic.partitions));
        });
        assert_layout_matches::<OffsetFetchResponse>(ApiKey::OffsetFetch, |response| {
            push_one!(response.topics, |topic| push_one!(topic.partitions));
        });
        assert_layout_matches::<ListGroupsResponse>(ApiKey::ListGroups, |response| {
            push_one!(response.groups)
        });
        assert_layout_matches::<DescribeConfigsResponse>(ApiKey::DescribeConfigs, |response| {
            push_one!(response.results, |result| push_one!(result.configs, |config| push_one!(
                config.synonyms
            )));
        });
    }

    #[test]
    fn a_false_length_is_rejected() {
        let frame = [&[0; 8][..], &i32::MAX.to_be_bytes()].concat();
        assert!(matches!(
            check_lengths(ApiKey::Metadata, 4, &frame),
            Some(Err(ParseError::Length { .. }))
        ));
    }
}
