//! The APIs that are served: their versions, and the layout of their requests.
//!
//! To add one, give it a line in `apis!` and a layout below. The tests then hold that layout to
//! `kafka-protocol` at every version.

use bytes::BytesMut;
use kafka_protocol::messages::{self, ApiKey};

use super::reader::{Fault, Reader};
use super::shape::{BOOL, Field, I8, I16, I32, I64, STRING, UUID, array, fields};
use super::{ProduceRequest, decode_checked};

/// One API, and the versions of it that are served.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    pub key: ApiKey,
    /// The lowest version that ApiVersions lists, which is `min_version` for all but Produce.
    pub advertised_min_version: i16,
    pub min_version: i16,
    pub max_version: i16,
    pub(super) decode: fn(Reader<BytesMut>, i16) -> Result<Request, Fault>,
}

impl Api {
    pub fn serves(&self, version: i16) -> bool {
        (self.min_version..=self.max_version).contains(&version)
    }
}

const PRODUCE: Api = Api {
    key: ApiKey::Produce,
    // librdkafka before 2.11.1 stops compressing unless version 0 is listed. Kafka lists it too.
    advertised_min_version: 0,
    min_version: 3,
    max_version: 13,
    decode: |reader, version| ProduceRequest::read(reader, version).map(Request::Produce),
};

macro_rules! apis {
    ($($key:ident($body:ident), $min:literal..=$max:literal, $layout:ident;)*) => {
        /// The body of a request.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Request {
            Produce(ProduceRequest),
            $($key(messages::$body),)*
            /// To be answered with [`crate::response::api_versions_too_new`], so the client asks again.
            ApiVersionsTooNew,
        }

        /// Every API that is served, in order of key, with each version that Kafka 4.1 serves.
        pub const SUPPORTED: &[Api] = &[PRODUCE, $(Api {
            key: ApiKey::$key,
            advertised_min_version: $min,
            min_version: $min,
            max_version: $max,
            decode: |reader, version| decode_checked(reader, version, $layout).map(Request::$key),
        }),*];

        #[cfg(test)]
        pub(super) const LAYOUTS: &[(ApiKey, &[Field])] = &[$((ApiKey::$key, $layout)),*];

        #[cfg(test)]
        impl Request {
            /// The body as `kafka-protocol` encodes it, if it is one of that crate's.
            pub(super) fn encoded(&self, version: i16) -> Option<BytesMut> {
                use kafka_protocol::protocol::Encodable;
                let mut out = BytesMut::new();
                match self {
                    $(Request::$key(body) => body.encode(&mut out, version).ok()?,)*
                    Request::Produce(_) | Request::ApiVersionsTooNew => return None,
                }
                Some(out)
            }
        }
    };
}

apis! {
    Fetch(FetchRequest), 4..=18, FETCH;
    ListOffsets(ListOffsetsRequest), 1..=10, LIST_OFFSETS;
    Metadata(MetadataRequest), 0..=13, METADATA;
    ApiVersions(ApiVersionsRequest), 0..=4, API_VERSIONS;
    CreateTopics(CreateTopicsRequest), 2..=7, CREATE_TOPICS;
    DeleteTopics(DeleteTopicsRequest), 1..=6, DELETE_TOPICS;
    InitProducerId(InitProducerIdRequest), 0..=5, INIT_PRODUCER_ID;
    OffsetForLeaderEpoch(OffsetForLeaderEpochRequest), 2..=4, OFFSET_FOR_LEADER_EPOCH;
}

const FETCH: &[Field] = &[
    I32.until(14), // replica id
    I32,           // max wait
    I32,           // min bytes
    I32,           // max bytes
    I8,            // isolation level
    I32.since(7),  // session id
    I32.since(7),  // session epoch
    array(&fields(&[STRING.until(12), UUID.since(13), array(&fields(FETCH_PARTITION))])),
    array(&fields(&[STRING.until(12), UUID.since(13), array(&I32)])).since(7), // forgotten topics
    STRING.since(11),                                                          // rack
    STRING.tag(0).since(12),                                                   // cluster id
    fields(&[I32, I64]).tag(1).since(15),                                      // replica state
];

const FETCH_PARTITION: &[Field] = &[
    I32,                   // index
    I32.since(9),          // current leader epoch
    I64,                   // fetch offset
    I32.since(12),         // last fetched epoch
    I64.since(5),          // log start offset
    I32,                   // max bytes
    UUID.tag(0).since(17), // replica directory
    I64.tag(1).since(18),  // high watermark
];

const LIST_OFFSETS: &[Field] = &[
    I32,         // replica id
    I8.since(2), // isolation level
    // Topics; their partitions have an index, a current leader epoch and a timestamp.
    array(&fields(&[STRING, array(&fields(&[I32, I32.since(4), I64]))])),
    I32.since(10), // timeout
];

const METADATA: &[Field] = &[
    array(&fields(&[UUID.since(10), STRING])),
    BOOL.since(4),           // allow auto-creation
    BOOL.since(8).until(10), // include the cluster's authorized operations
    BOOL.since(8),           // include each topic's
];

/// The client software's name and version.
const API_VERSIONS: &[Field] = &[STRING.since(3), STRING.since(3)];

const CREATE_TOPICS: &[Field] = &[
    array(&fields(&[
        STRING,
        I32,                                 // partitions
        I16,                                 // replication factor
        array(&fields(&[I32, array(&I32)])), // assignments
        array(&fields(&[STRING, STRING])),   // configs
    ])),
    I32,  // timeout
    BOOL, // validate only
];

const DELETE_TOPICS: &[Field] = &[
    array(&fields(&[STRING, UUID])).since(6),
    array(&STRING).until(5),
    I32, // timeout
];

const INIT_PRODUCER_ID: &[Field] = &[
    STRING,       // transactional id
    I32,          // transaction timeout
    I64.since(3), // producer id
    I16.since(3), // producer epoch
];

const OFFSET_FOR_LEADER_EPOCH: &[Field] = &[
    I32.since(3), // replica id
    // Topics; their partitions have an index, a current leader epoch and the epoch asked about.
    array(&fields(&[STRING, array(&fields(&[I32, I32, I32]))])),
];
