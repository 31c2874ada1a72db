//! The fields of each request that `kafka-protocol` decodes. [`super::lengths`] explains why they
//! are needed.

use super::lengths::{
    BOOL, BYTES, Field, I8, I16, I32, I64, STRING, UUID, array, fields, optional,
};

/// Topics by name, each with the indexes of some partitions.
const TOPIC_PARTITIONS: Field = array(&fields(&[STRING, array(&I32)]));

pub(super) const FETCH: &[Field] = &[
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

pub(super) const LIST_OFFSETS: &[Field] = &[
    I32,         // replica id
    I8.since(2), // isolation level
    // Topics; their partitions have an index, a current leader epoch and a timestamp.
    array(&fields(&[STRING, array(&fields(&[I32, I32.since(4), I64]))])),
    I32.since(10), // timeout
];

pub(super) const METADATA: &[Field] = &[
    array(&fields(&[UUID.since(10), STRING])),
    BOOL.since(4),           // allow auto-creation
    BOOL.since(8).until(10), // include the cluster's authorized operations
    BOOL.since(8),           // include each topic's authorized operations
];

/// The client software's name and version.
pub(super) const API_VERSIONS: &[Field] = &[STRING.since(3), STRING.since(3)];

pub(super) const CREATE_TOPICS: &[Field] = &[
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

pub(super) const DELETE_TOPICS: &[Field] = &[
    array(&fields(&[STRING, UUID])).since(6),
    array(&STRING).until(5),
    I32, // timeout
];

pub(super) const INIT_PRODUCER_ID: &[Field] = &[
    STRING,       // transactional id
    I32,          // transaction timeout
    I64.since(3), // producer id
    I16.since(3), // producer epoch
];

pub(super) const OFFSET_FOR_LEADER_EPOCH: &[Field] = &[
    I32.since(3), // replica id
    // Topics; their partitions have an index, a current leader epoch and the epoch asked about.
    array(&fields(&[STRING, array(&fields(&[I32, I32, I32]))])),
];

pub(super) const OFFSET_COMMIT: &[Field] = &[
    STRING,          // group
    I32,             // generation or member epoch
    STRING,          // member
    STRING.since(7), // instance
    I64.until(4),    // retention
    // Topics; their partitions have an index, an offset, its leader epoch and metadata.
    array(&fields(&[STRING, array(&fields(&[I32, I64, I32.since(6), STRING]))])),
];

pub(super) const OFFSET_FETCH: &[Field] = &[
    STRING.until(7), // group
    TOPIC_PARTITIONS.until(7),
    // Groups, each with a member and its epoch.
    array(&fields(&[STRING, STRING.since(9), I32.since(9), TOPIC_PARTITIONS])).since(8),
    BOOL.since(7), // require stable
];

pub(super) const OFFSET_DELETE: &[Field] =
    &[STRING, array(&fields(&[STRING, array(&fields(&[I32]))]))];

/// One key in old versions, the key type, and a list of keys in new versions.
pub(super) const FIND_COORDINATOR: &[Field] =
    &[STRING.until(3), I8.since(1), array(&STRING).since(4)];

pub(super) const JOIN_GROUP: &[Field] = &[
    STRING,                           // group
    I32,                              // session timeout
    I32.since(1),                     // rebalance timeout
    STRING,                           // member
    STRING.since(5),                  // instance
    STRING,                           // protocol type
    array(&fields(&[STRING, BYTES])), // protocols
    STRING.since(8),                  // reason
];

/// The group, generation, member and instance.
pub(super) const HEARTBEAT: &[Field] = &[STRING, I32, STRING, STRING.since(3)];

pub(super) const LEAVE_GROUP: &[Field] = &[
    STRING,                                                      // group
    STRING.until(2),                                             // member
    array(&fields(&[STRING, STRING, STRING.since(5)])).since(3), // members, instances, reasons
];

pub(super) const SYNC_GROUP: &[Field] = &[
    STRING,                           // group
    I32,                              // generation
    STRING,                           // member
    STRING.since(3),                  // instance
    STRING.since(5),                  // protocol type
    STRING.since(5),                  // protocol
    array(&fields(&[STRING, BYTES])), // assignments
];

pub(super) const DESCRIBE_GROUPS: &[Field] = &[array(&STRING), BOOL.since(3)];

/// Filters by state and by type.
pub(super) const LIST_GROUPS: &[Field] = &[array(&STRING).since(4), array(&STRING).since(5)];

pub(super) const DELETE_GROUPS: &[Field] = &[array(&STRING)];

pub(super) const CONSUMER_GROUP_HEARTBEAT: &[Field] = &[
    STRING,                               // group
    STRING,                               // member
    I32,                                  // member epoch
    STRING,                               // instance
    STRING,                               // rack
    I32,                                  // rebalance timeout
    array(&STRING),                       // topics
    STRING.since(1),                      // regular expression
    STRING,                               // assignor
    array(&fields(&[UUID, array(&I32)])), // owned partitions
];

pub(super) const CONSUMER_GROUP_DESCRIBE: &[Field] = &[array(&STRING), BOOL];

/// Topics, whose partitions have an index and an offset; and a timeout.
pub(super) const DELETE_RECORDS: &[Field] =
    &[array(&fields(&[STRING, array(&fields(&[I32, I64]))])), I32];

pub(super) const DESCRIBE_CONFIGS: &[Field] = &[
    array(&fields(&[I8, STRING, array(&STRING)])), // resources, and their keys
    BOOL,                                          // include synonyms
    BOOL.since(3),                                 // include documentation
];

/// Resources with keys and values; and whether only to validate.
pub(super) const ALTER_CONFIGS: &[Field] =
    &[array(&fields(&[I8, STRING, array(&fields(&[STRING, STRING]))])), BOOL];

/// Like [`ALTER_CONFIGS`], with an operation for each key.
pub(super) const INCREMENTAL_ALTER_CONFIGS: &[Field] =
    &[array(&fields(&[I8, STRING, array(&fields(&[STRING, I8, STRING]))])), BOOL];

pub(super) const LIST_CONFIG_RESOURCES: &[Field] = &[array(&I8).since(1)];

pub(super) const DESCRIBE_LOG_DIRS: &[Field] = &[TOPIC_PARTITIONS];

pub(super) const CREATE_PARTITIONS: &[Field] = &[
    array(&fields(&[STRING, I32, array(&fields(&[array(&I32)]))])), // counts and assignments
    I32,                                                            // timeout
    BOOL,                                                           // validate only
];

/// The kind of election, its partitions and a timeout.
pub(super) const ELECT_LEADERS: &[Field] = &[I8.since(1), TOPIC_PARTITIONS, I32];

pub(super) const ALTER_PARTITION_REASSIGNMENTS: &[Field] = &[
    I32,           // timeout
    BOOL.since(1), // allow the replication factor to change
    array(&fields(&[STRING, array(&fields(&[I32, array(&I32)]))])),
];

pub(super) const LIST_PARTITION_REASSIGNMENTS: &[Field] = &[I32, TOPIC_PARTITIONS];

/// Whether to include authorized operations, the endpoint type, and whether to include fenced
/// brokers.
pub(super) const DESCRIBE_CLUSTER: &[Field] = &[BOOL, I8.since(1), BOOL.since(2)];

/// The topics, a limit on partitions, and a cursor.
pub(super) const DESCRIBE_TOPIC_PARTITIONS: &[Field] =
    &[array(&fields(&[STRING])), I32, optional(&[STRING, I32])];

/// The transactional id, the producer's id and epoch, and the partitions.
pub(super) const ADD_PARTITIONS_TO_TXN: &[Field] = &[STRING, I64, I16, TOPIC_PARTITIONS];

/// The transactional id, the producer's id and epoch, and the group.
pub(super) const ADD_OFFSETS_TO_TXN: &[Field] = &[STRING, I64, I16, STRING];

/// The transactional id, the producer's id and epoch, and whether to commit.
pub(super) const END_TXN: &[Field] = &[STRING, I64, I16, BOOL];

/// Markers, each with a producer's id and epoch, a result, partitions and a coordinator epoch.
pub(super) const WRITE_TXN_MARKERS: &[Field] =
    &[array(&fields(&[I64, I16, BOOL, TOPIC_PARTITIONS, I32]))];

pub(super) const TXN_OFFSET_COMMIT: &[Field] = &[
    STRING,          // transactional id
    STRING,          // group
    I64,             // producer id
    I16,             // producer epoch
    I32.since(3),    // generation
    STRING.since(3), // member
    STRING.since(3), // instance
    array(&fields(&[STRING, array(&fields(&[I32, I64, I32.since(2), STRING]))])),
];

pub(super) const DESCRIBE_PRODUCERS: &[Field] = &[TOPIC_PARTITIONS];

pub(super) const DESCRIBE_TRANSACTIONS: &[Field] = &[array(&STRING)];

/// Filters by state, producer id, duration and pattern.
pub(super) const LIST_TRANSACTIONS: &[Field] =
    &[array(&STRING), array(&I64), I64.since(1), STRING.since(2)];

pub(super) const SASL_HANDSHAKE: &[Field] = &[STRING];

pub(super) const SASL_AUTHENTICATE: &[Field] = &[BYTES];

/// An ACL or an ACL filter: a resource type, name and pattern type, a principal, a host, an
/// operation and a permission type.
pub(super) const ACL: &[Field] = &[I8, STRING, I8, STRING, STRING, I8, I8];

pub(super) const ACLS: &[Field] = &[array(&fields(ACL))];

/// Entity types, each with a match type and a name, and then whether the match is strict.
pub(super) const DESCRIBE_CLIENT_QUOTAS: &[Field] = &[array(&fields(&[STRING, I8, STRING])), BOOL];

pub(super) const ALTER_CLIENT_QUOTAS: &[Field] = &[
    // Entities, each with keys, their values in floating point, and whether to remove them.
    array(&fields(&[array(&fields(&[STRING, STRING])), array(&fields(&[STRING, I64, BOOL]))])),
    BOOL, // validate only
];

pub(super) const DESCRIBE_CREDENTIALS: &[Field] = &[array(&fields(&[STRING]))];

/// Deletions, each with a user and a mechanism. Then upsertions, which also have iterations, a salt
/// and the salted password.
pub(super) const ALTER_CREDENTIALS: &[Field] =
    &[array(&fields(&[STRING, I8])), array(&fields(&[STRING, I8, I32, BYTES, BYTES]))];
