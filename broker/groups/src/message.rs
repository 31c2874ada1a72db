//! The requests that a group coordinator handles, and its responses.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{PartitionId, Timestamp, TopicId};
use millrace_metadata::access::PrincipalAcls;

use crate::GroupError;

pub type Partitions = BTreeSet<PartitionId>;

/// The client id and host of a member, which the descriptions of its group show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientInfo {
    pub id: String,
    pub host: String,
}

/// The member that a request claims to come from.
#[derive(Clone, Copy, Debug)]
pub struct MemberIdentity<'a> {
    pub member_id: &'a str,
    /// The `group.instance.id` of a static member (KIP-345).
    pub instance_id: Option<&'a str>,
    /// The generation under the classic protocol, or the member epoch under the consumer protocol.
    /// It is negative if the sender is not a member.
    pub epoch: i32,
}

/// A protocol that a member of a classic group supports. For a consumer, `name` is an assignor and
/// `metadata` is the subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

impl Protocol {
    pub(crate) fn size_bytes(protocols: &[Protocol]) -> usize {
        protocols.iter().map(|protocol| protocol.name.len() + protocol.metadata.len()).sum()
    }
}

/// A JoinGroup request.
#[derive(Clone, Debug)]
pub struct JoinRequest {
    /// The member id, which is empty for a new member.
    pub member_id: String,
    /// Random text from which the id of a new member is built.
    pub nonce: String,
    pub instance_id: Option<String>,
    pub client: ClientInfo,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    /// The protocols that the member supports, in order of preference.
    pub protocols: Vec<Protocol>,
    /// Whether a new member is first given its id and must then join again. A client that gives up
    /// then leaves no member behind (KIP-394).
    pub requires_known_member_id: bool,
    /// Whether a static leader that restarts can be told to skip the assignment (KIP-814).
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JoinResponse {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    /// The member id of the group's leader. It is empty if the group coordinator computes the
    /// assignment.
    pub leader: String,
    /// The member id, instance id and metadata of each member. Only the leader receives them.
    pub members: Vec<(String, Option<String>, Bytes)>,
    pub skip_assignment: bool,
}

/// A SyncGroup request.
#[derive(Clone, Debug)]
pub struct SyncRequest<'a> {
    pub from: MemberIdentity<'a>,
    pub protocol_type: Option<&'a str>,
    pub protocol: Option<&'a str>,
    /// The assignment of each member id. Only those of the leader are used.
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SyncResponse {
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    pub assignment: Bytes,
}

/// The response to a request that may have to wait for other members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DelayedResponse {
    /// The response to JoinGroup, with the member id to return.
    Join(String, Result<JoinResponse, GroupError>),
    Sync(Result<SyncResponse, GroupError>),
}

/// A ConsumerGroupHeartbeat request (KIP-848). A field that is `None` is unchanged since the
/// member's previous heartbeat.
#[derive(Clone, Debug, Default)]
pub struct ConsumerHeartbeatRequest {
    pub member_id: String,
    /// The member epoch. 0 joins the group, -1 leaves it, and -2 means that a static member leaves
    /// temporarily.
    pub member_epoch: i32,
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client: ClientInfo,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<BTreeSet<String>>,
    pub regex: Option<String>,
    pub assignor: Option<String>,
    pub owned_partitions: Option<Partitions>,
    /// The ACLs of the sender, or `None` if the sender is allowed everything.
    pub acls: Option<PrincipalAcls>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerHeartbeatResponse {
    pub member_epoch: i32,
    pub heartbeat_interval: Duration,
    /// The member's assignment, or `None` if the member already knows it.
    pub assignment: Option<Partitions>,
    /// The response must not be sent until this long after the request arrived.
    pub delay: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffsetAndMetadata {
    /// The id of the topic, which distinguishes it from a later topic of the same name.
    pub topic_id: Option<TopicId>,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub commit_timestamp: Timestamp,
    /// An explicit expiry time, which only old versions of OffsetCommit can set.
    pub expire_timestamp: Option<Timestamp>,
}

/// The way in which offsets are committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitKind {
    /// OffsetCommit. From version 9 on, the request can carry a member epoch.
    Plain { can_state_epoch: bool },
    /// TxnOffsetCommit, by the producer with this id and epoch.
    InTransaction(i64, i16),
}

/// A topic name and a partition index.
pub type NamedPartition = (String, i32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupListing {
    pub id: String,
    pub protocol_type: String,
    /// Kafka's name for the group's state.
    pub state: &'static str,
    /// Kafka's name for the group's protocol: `classic` or `consumer`.
    pub group_type: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassicDescription {
    pub state: &'static str,
    pub protocol_type: String,
    /// The selected protocol. It is empty unless the group is stable, and so is each member's
    /// metadata.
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

/// What a member of a consumer group (KIP-848) has reported about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client: ClientInfo,
    pub topics: BTreeSet<String>,
    /// The regular expression that the member subscribes to. It is empty if there is none.
    pub regex: String,
    pub rebalance_timeout: Duration,
    pub assignor: Option<String>,
    /// The session timeout and the protocols of a member that still uses the classic protocol.
    pub classic: Option<(Duration, Vec<Protocol>)>,
}
