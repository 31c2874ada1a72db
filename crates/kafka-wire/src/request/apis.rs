//! The APIs that a broker supports, and their versions.
//!
//! Each API has a line in `apis!`, in the order of the API keys, and a list of its field types in
//! `layouts`. A test compares that list with `kafka-protocol` in every version. `CONTRIBUTING.md`
//! has all the steps for adding an API.

use bytes::BytesMut;
use kafka_protocol::messages::{self, ApiKey};

use super::reader::{ParseError, Reader};
use super::{ProduceRequest, decode_checked, layouts};

/// One API, and the versions of it that are served.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    pub key: ApiKey,
    /// The lowest version that ApiVersions lists, which is `min_version` for all but Produce.
    pub advertised_min_version: i16,
    pub min_version: i16,
    pub max_version: i16,
    pub(super) decode: fn(Reader<BytesMut>, i16) -> Result<Request, ParseError>,
}

impl Api {
    pub fn supports(&self, version: i16) -> bool {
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
            /// The response is [`crate::response::api_versions_too_new`], after which the client
            /// retries.
            ApiVersionsTooNew,
        }

        /// Every API that is served, in order of key, with each version that Kafka 4.1 serves to
        /// clients.
        pub const SUPPORTED_APIS: &[Api] = &[PRODUCE, $(Api {
            key: ApiKey::$key,
            advertised_min_version: $min,
            min_version: $min,
            max_version: $max,
            decode: |reader, version| decode_checked(reader, version, layouts::$layout).map(Request::$key),
        }),*];

        #[cfg(test)]
        pub(super) const LAYOUTS: &[(ApiKey, &[super::lengths::Field])] =
            &[$((ApiKey::$key, layouts::$layout)),*];

        #[cfg(test)]
        impl Request {
            /// Returns the body as `kafka-protocol` encodes it, if the body is one of that crate's
            /// types.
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
    OffsetCommit(OffsetCommitRequest), 2..=9, OFFSET_COMMIT;
    OffsetFetch(OffsetFetchRequest), 1..=9, OFFSET_FETCH;
    FindCoordinator(FindCoordinatorRequest), 0..=6, FIND_COORDINATOR;
    JoinGroup(JoinGroupRequest), 0..=9, JOIN_GROUP;
    Heartbeat(HeartbeatRequest), 0..=4, HEARTBEAT;
    LeaveGroup(LeaveGroupRequest), 0..=5, LEAVE_GROUP;
    SyncGroup(SyncGroupRequest), 0..=5, SYNC_GROUP;
    DescribeGroups(DescribeGroupsRequest), 0..=6, DESCRIBE_GROUPS;
    ListGroups(ListGroupsRequest), 0..=5, LIST_GROUPS;
    SaslHandshake(SaslHandshakeRequest), 0..=1, SASL_HANDSHAKE;
    ApiVersions(ApiVersionsRequest), 0..=4, API_VERSIONS;
    CreateTopics(CreateTopicsRequest), 2..=7, CREATE_TOPICS;
    DeleteTopics(DeleteTopicsRequest), 1..=6, DELETE_TOPICS;
    DeleteRecords(DeleteRecordsRequest), 0..=2, DELETE_RECORDS;
    InitProducerId(InitProducerIdRequest), 0..=5, INIT_PRODUCER_ID;
    OffsetForLeaderEpoch(OffsetForLeaderEpochRequest), 2..=4, OFFSET_FOR_LEADER_EPOCH;
    AddPartitionsToTxn(AddPartitionsToTxnRequest), 0..=3, ADD_PARTITIONS_TO_TXN;
    AddOffsetsToTxn(AddOffsetsToTxnRequest), 0..=4, ADD_OFFSETS_TO_TXN;
    EndTxn(EndTxnRequest), 0..=5, END_TXN;
    WriteTxnMarkers(WriteTxnMarkersRequest), 1..=1, WRITE_TXN_MARKERS;
    TxnOffsetCommit(TxnOffsetCommitRequest), 0..=5, TXN_OFFSET_COMMIT;
    DescribeAcls(DescribeAclsRequest), 1..=3, ACL;
    CreateAcls(CreateAclsRequest), 1..=3, ACLS;
    DeleteAcls(DeleteAclsRequest), 1..=3, ACLS;
    DescribeConfigs(DescribeConfigsRequest), 1..=4, DESCRIBE_CONFIGS;
    AlterConfigs(AlterConfigsRequest), 0..=2, ALTER_CONFIGS;
    DescribeLogDirs(DescribeLogDirsRequest), 1..=4, DESCRIBE_LOG_DIRS;
    SaslAuthenticate(SaslAuthenticateRequest), 0..=2, SASL_AUTHENTICATE;
    CreatePartitions(CreatePartitionsRequest), 0..=3, CREATE_PARTITIONS;
    DeleteGroups(DeleteGroupsRequest), 0..=2, DELETE_GROUPS;
    ElectLeaders(ElectLeadersRequest), 0..=2, ELECT_LEADERS;
    IncrementalAlterConfigs(IncrementalAlterConfigsRequest), 0..=1, INCREMENTAL_ALTER_CONFIGS;
    AlterPartitionReassignments(AlterPartitionReassignmentsRequest), 0..=1, ALTER_PARTITION_REASSIGNMENTS;
    ListPartitionReassignments(ListPartitionReassignmentsRequest), 0..=0, LIST_PARTITION_REASSIGNMENTS;
    OffsetDelete(OffsetDeleteRequest), 0..=0, OFFSET_DELETE;
    DescribeClientQuotas(DescribeClientQuotasRequest), 0..=1, DESCRIBE_CLIENT_QUOTAS;
    AlterClientQuotas(AlterClientQuotasRequest), 0..=1, ALTER_CLIENT_QUOTAS;
    DescribeUserScramCredentials(DescribeUserScramCredentialsRequest), 0..=0, DESCRIBE_CREDENTIALS;
    AlterUserScramCredentials(AlterUserScramCredentialsRequest), 0..=0, ALTER_CREDENTIALS;
    DescribeCluster(DescribeClusterRequest), 0..=2, DESCRIBE_CLUSTER;
    DescribeProducers(DescribeProducersRequest), 0..=0, DESCRIBE_PRODUCERS;
    DescribeTransactions(DescribeTransactionsRequest), 0..=0, DESCRIBE_TRANSACTIONS;
    ListTransactions(ListTransactionsRequest), 0..=2, LIST_TRANSACTIONS;
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest), 0..=1, CONSUMER_GROUP_HEARTBEAT;
    ConsumerGroupDescribe(ConsumerGroupDescribeRequest), 0..=1, CONSUMER_GROUP_DESCRIBE;
    ListConfigResources(ListConfigResourcesRequest), 0..=1, LIST_CONFIG_RESOURCES;
    DescribeTopicPartitions(DescribeTopicPartitionsRequest), 0..=0, DESCRIBE_TOPIC_PARTITIONS;
}
