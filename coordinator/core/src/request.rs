//! The requests of brokers and the operator, and their responses. `coordinator.proto` specifies
//! the rules of each request.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::time::Duration;

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_ids::{
    BrokerEpoch, BrokerId, ClusterId, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch,
    PartitionId, TopicId, VolumeId,
};
use millrace_metadata::access::{Acl, AclRule, DecoyKey, Quota, QuotaEntity, QuotaType, User};
use millrace_metadata::mirror::{self, Mirror};
use millrace_metadata::settings::OmittedSetting;
use millrace_metadata::{
    BrokerRegistration, ClusterSpec, Config, MetadataPosition, OwningResource,
};

use crate::description::{ClusterDescription, DataLoss};

#[derive(Clone, Debug)]
pub enum Request {
    Register(RegistrationRequest),
    AlterPartition(BrokerIdentity, Vec<IsrChange>),
    ReportFailedReplicas(BrokerIdentity, Vec<PartitionId>),
    BeginShutdown(BrokerIdentity),
    /// The records from the first offset up to the second are corrupt on every replica.
    ReportLostRecords(BrokerIdentity, PartitionId, (Offset, Offset)),
    /// The sender has loaded these partitions from the bucket, as their leader in these epochs.
    ReportRestored(BrokerIdentity, Vec<(PartitionId, LeaderEpoch)>),
    CreateTopics {
        topics: Vec<NewTopic>,
        validate_only: bool,
    },
    DeleteTopics(Vec<TopicId>),
    AlterTopics {
        alterations: Vec<TopicAlteration>,
        validate_only: bool,
    },
    ElectPreferred(Vec<PartitionId>),
    Reassign(Vec<Reassignment>),
    ConfigureBrokers {
        edits: Vec<BrokerConfigEdit>,
        validate_only: bool,
    },
    /// Declares the spec, and the delay after which an upgrade is finalized. `None` means never.
    ApplySpec(ClusterSpec, Option<Duration>),
    /// Sets only the delay after which an upgrade is finalized.
    SetFinalizeAfter(Option<Duration>),
    ApplyTopic(NewTopic, OwningResource),
    ReleaseTopic {
        id: TopicId,
        owner: OwningResource,
        delete: bool,
    },
    /// The key is random, and is used if the cluster has none yet.
    AlterAccess {
        edits: Vec<AccessEdit>,
        validate_only: bool,
        key: DecoyKey,
    },
    /// The key is random, and is used if the cluster has none yet.
    ApplyUser(DeclaredUser, DecoyKey),
    ReleaseUser {
        name: String,
        owner: OwningResource,
    },
    ApplyMirror(Mirror),
    RemoveMirror(String),
    /// The report comes with a new random id for each of its topics.
    ReportMirror(BrokerIdentity, mirror::Report, Vec<TopicId>),
    Recover(AdminOverride),
    AcknowledgeLosses(Vec<String>),
    Confirm(String),
    Finalize,
    Describe,
    /// Any reply shows that the coordinator handles requests.
    Ping,
}

/// The caller's identifier for one request, which its reply carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The stored state includes every effect of the request at this sequence number.
    pub sequence: MetadataSequence,
    pub response: Response,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "at most a few thousand are held at once")]
pub enum Response {
    Done,
    Registered(BrokerIdentity),
    /// One result for each item of the request, in the same order.
    AdminResults(Vec<AdminResult>),
    /// The warnings about a spec that was accepted, or the reason why it was rejected.
    Spec(Result<Vec<String>, AdminRejection>),
    Description(ClusterDescription),
}

/// The reason why a whole request was rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rejection {
    NotActive,
    /// A retry may succeed.
    Retriable(String),
    /// A retry will not succeed, and an administrator should see the message.
    Permanent(String),
}

#[derive(Clone, Debug)]
pub struct RegistrationRequest {
    /// The coordinator ignores the `epoch` and the `status`.
    pub broker: BrokerRegistration,
    /// The cluster that the volume's metadata image belongs to.
    pub cluster: Option<ClusterId>,
    pub image_position: Option<MetadataPosition>,
    /// The broker epoch in the volume's clean shutdown marker.
    pub clean_shutdown_epoch: Option<BrokerEpoch>,
    /// The volume is not empty, but its metadata image was corrupt or missing.
    pub has_lost_image: bool,
}

/// Identifies a registered broker process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerIdentity {
    pub cluster: ClusterId,
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
}

/// A leader's request for a new ISR. It applies only at these two epochs.
#[derive(Clone, Debug)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: Vec<(BrokerId, BrokerEpoch)>,
}

#[derive(Clone, Debug)]
pub struct NewTopic {
    /// A new random id, which is used if the topic is created.
    pub id: TopicId,
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: Config,
    pub assignments: Vec<Vec<BrokerId>>,
}

#[derive(Clone, Debug)]
pub struct TopicAlteration {
    pub topic: TopicId,
    pub change: TopicChange,
}

#[derive(Clone, Debug)]
pub enum TopicChange {
    /// With `replace`, the edits start from an empty config.
    Configure { edits: Vec<(String, ConfigEdit)>, replace: bool },
    /// `partitions` is the new total, and `assignments` covers only the new partitions.
    AddPartitions { partitions: i32, assignments: Option<Vec<Vec<BrokerId>>> },
}

#[derive(Clone, Debug)]
pub enum ConfigEdit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

#[derive(Clone, Debug)]
pub struct Reassignment {
    pub partition: PartitionId,
    /// `None` cancels the reassignment in progress.
    pub target: Option<Vec<BrokerId>>,
    pub allow_replication_factor_change: bool,
}

#[derive(Clone, Debug)]
pub struct BrokerConfigEdit {
    /// `None` edits the default for all brokers.
    pub broker: Option<BrokerId>,
    pub edits: Vec<(String, ConfigEdit)>,
    pub replace: bool,
}

#[derive(Clone, Debug)]
pub enum AccessEdit {
    AddAcl(Acl),
    RemoveAcl(Acl),
    Credentials {
        user: String,
        set: Vec<(ScramMechanism, ScramCredential)>,
        remove: Vec<ScramMechanism>,
    },
    /// Sets each listed rate, or removes it if the rate is `None`.
    Quota(QuotaEntity, Vec<(QuotaType, Option<NonZeroU64>)>),
}

#[derive(Clone, Debug)]
pub struct DeclaredUser {
    pub name: String,
    /// The user must have an owner. The coordinator ignores its `since`.
    pub user: User,
    pub rules: BTreeSet<AclRule>,
    pub quota: Quota,
}

/// The data that an administrator gives up, so that a recovery or a partition can stop waiting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdminOverride {
    pub lost_volumes: BTreeSet<VolumeId>,
    /// The partitions in which an unclean leader election is allowed.
    pub accepted_losses: Vec<DataLoss>,
}

pub type AdminResult = Result<AdminOutcome, AdminRejection>;

/// The result of one item of an admin request. The fields describe its topic, if it has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdminOutcome {
    /// `None` if the request only validated a new topic.
    pub id: Option<TopicId>,
    pub partitions: usize,
    pub replication_factor: usize,
    pub warnings: Vec<String>,
    pub offline_partitions: usize,
    pub under_replicated_partitions: usize,
    /// The partitions that do not have the declared number of replicas yet.
    pub changing_partitions: usize,
    /// The partitions that have a leader, and reject `acks=all` because their ISR is too small.
    pub under_min_isr_partitions: usize,
    /// The partitions that reject all writes because their leader's disk is full or failing.
    pub unwritable_partitions: usize,
    pub omitted_settings: Vec<OmittedSetting>,
}

/// The reason why one item of an admin request changed nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminRejection {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidRequest,
    InvalidName,
    InvalidPartitions,
    InvalidReplicationFactor,
    InvalidAssignment,
    InvalidConfig,
    AlreadyExists,
    UnknownTopic,
    /// A Kubernetes resource, a mirror or the cluster itself controls what was to be changed.
    Owned,
    /// Too few brokers have registered or are live. A retry may succeed.
    AwaitingBrokers,
    ElectionNotNeeded,
    PreferredUnavailable,
    UnknownPartition,
    NoReassignmentInProgress,
    UnknownCredential,
}

impl AdminRejection {
    /// Continues the message with another clause.
    pub(crate) fn with_clause(self, clause: &str) -> AdminRejection {
        self.reason.with_message(format!("{}, {clause}", self.message))
    }
}

impl Reason {
    pub(crate) fn with_message(self, message: impl ToString) -> AdminRejection {
        AdminRejection { reason: self, message: message.to_string() }
    }
}
