//! What clients ask of a group, and what they are told.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{PartitionId, Timestamp, TopicId};
use millrace_metadata::access::PrincipalAcls;

use crate::GroupError;

pub type Partitions = BTreeSet<PartitionId>;

/// Who a member is, for those who describe its group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientInfo {
    pub id: String,
    pub host: String,
}

/// Who a request says that it is from.
#[derive(Clone, Copy, Debug)]
pub struct MemberIdentity<'a> {
    pub member_id: &'a str,
    /// Of a static member (KIP-345).
    pub instance_id: Option<&'a str>,
    /// The generation, or the member's epoch.
    pub epoch: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

impl Protocol {
    pub(crate) fn size_bytes(all: &[Protocol]) -> usize {
        all.iter().map(|it| it.name.len() + it.metadata.len()).sum()
    }
}

#[derive(Clone, Debug)]
pub struct JoinRequest {
    /// Empty for a new member.
    pub member_id: String,
    /// Random text, which makes a new member's id.
    pub nonce: String,
    pub instance_id: Option<String>,
    pub client: ClientInfo,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
    /// A new member is first told its id, so that one that gives up leaves nothing behind (KIP-394).
    pub requires_known_member_id: bool,
    /// A static leader that returns can be told not to assign (KIP-814).
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JoinResponse {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    /// Empty if the broker assigns.
    pub leader: String,
    /// For the leader: each member's id, instance id and metadata.
    pub members: Vec<(String, Option<String>, Bytes)>,
    pub skip_assignment: bool,
}

#[derive(Clone, Debug)]
pub struct SyncRequest<'a> {
    pub from: MemberIdentity<'a>,
    pub protocol_type: Option<&'a str>,
    pub protocol: Option<&'a str>,
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SyncResponse {
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    pub assignment: Bytes,
}

/// For a request that may have had to wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DelayedResponse {
    /// With the member's id.
    Join(String, Result<JoinResponse, GroupError>),
    Sync(Result<SyncResponse, GroupError>),
}

/// A heartbeat of KIP-848. What is `None` is as in the one before.
#[derive(Clone, Debug, Default)]
pub struct ConsumerHeartbeatRequest {
    pub member_id: String,
    /// 0 joins, -1 leaves, and -2 is a static member that will be back.
    pub member_epoch: i32,
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client: ClientInfo,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<BTreeSet<String>>,
    pub regex: Option<String>,
    pub assignor: Option<String>,
    pub owned_partitions: Option<Partitions>,
    /// What the sender may do, unless that is everything.
    pub acls: Option<PrincipalAcls>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerHeartbeatResponse {
    pub member_epoch: i32,
    pub heartbeat_interval: Duration,
    /// `None` if it is as before.
    pub assignment: Option<Partitions>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffsetAndMetadata {
    /// Tells a topic from a later one of its name.
    pub topic_id: Option<TopicId>,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub commit_timestamp: Timestamp,
    /// Old clients may state it.
    pub expire_timestamp: Option<Timestamp>,
}

/// How offsets are committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitKind {
    /// From version 9 of OffsetCommit, a client can state a member's epoch.
    Plain { can_state_epoch: bool },
    /// By the producer with this id and epoch.
    InTransaction(i64, i16),
}

/// A partition, by its topic's name and its index.
pub type NamedPartition = (String, i32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupListing {
    pub id: String,
    pub protocol_type: String,
    /// Both as Kafka spells them.
    pub state: &'static str,
    pub group_type: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassicDescription {
    pub state: &'static str,
    pub protocol_type: String,
    /// This, and the members' metadata, are empty unless the group is stable.
    pub protocol: String,
    pub members: Vec<ClassicMemberDescription>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassicMemberDescription {
    pub id: String,
    pub instance_id: Option<String>,
    pub client: ClientInfo,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerDescription {
    pub state: &'static str,
    pub epoch: i32,
    pub assignment_epoch: i32,
    pub assignor: &'static str,
    pub members: Vec<ConsumerMemberDescription>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerMemberDescription {
    pub id: String,
    pub epoch: i32,
    pub metadata: MemberMetadata,
    pub assignment: Partitions,
    pub target_assignment: Partitions,
}

/// What a member of a KIP-848 group has said of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client: ClientInfo,
    pub topics: BTreeSet<String>,
    /// Empty if there is none.
    pub regex: String,
    pub rebalance_timeout: Duration,
    pub assignor: Option<String>,
    /// The session timeout and the protocols of one that still speaks the classic protocol.
    pub classic: Option<(Duration, Vec<Protocol>)>,
}
