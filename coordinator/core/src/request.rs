//! What brokers and the operator ask, and what they are told. `coordinator.proto` gives the rules.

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
    AgreedTime, BrokerRegistration, ClusterSpec, Config, DiskCondition, FormatLevel, Loss,
    MetadataPosition, OwningResource,
};

use crate::{BrokerReport, MoveProgress};

#[derive(Clone, Debug)]
pub enum Request {
    Register(RegistrationRequest),
    AlterPartition(BrokerIdentity, Vec<IsrChange>),
    ReportFailedReplicas(BrokerIdentity, Vec<PartitionId>),
    BeginShutdown(BrokerIdentity),
    /// No replica has a sound copy of the offsets from the first up to the second.
    ReportLostRecords(BrokerIdentity, PartitionId, (Offset, Offset)),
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
    /// With the delay after which an upgrade is finalized. `None` means never.
    ApplySpec(ClusterSpec, Option<Duration>),
    /// Sets only that delay.
    SetFinalizeAfter(Option<Duration>),
    ApplyTopic(NewTopic, OwningResource),
    ReleaseTopic {
        id: TopicId,
        owner: OwningResource,
        delete: bool,
    },
    /// In these two the key is random, and is used if the cluster has none yet.
    AlterAccess {
        edits: Vec<AccessEdit>,
        validate_only: bool,
        key: DecoyKey,
    },
    ApplyUser(DeclaredUser, DecoyKey),
    ReleaseUser {
        name: String,
        owner: OwningResource,
    },
    ApplyMirror(Mirror),
    RemoveMirror(String),
    /// With a fresh random id for each of its topics.
    ReportMirror(BrokerIdentity, mirror::Report, Vec<TopicId>),
    Recover(AdminOverride),
    AcknowledgeLosses(Vec<String>),
    Finalize,
    Describe,
    /// Any reply shows that the coordinator takes requests.
    Ping,
}

/// The caller's name for one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// Whatever came of the request is in the stored state at this point.
    pub sequence: MetadataSequence,
    pub response: Response,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "at most a few thousand are held at once")]
pub enum Response {
    Done,
    Registered(BrokerIdentity),
    /// In the order of the request.
    AdminResults(Vec<AdminResult>),
    /// The warnings about a spec that was taken.
    Spec(Result<Vec<String>, AdminRejection>),
    Description(ClusterDescription),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rejection {
    NotActive,
    /// Asking again may succeed.
    Retriable(String),
    /// Asking again will not, and the owner should hear why.
    Permanent(String),
}

#[derive(Clone, Debug)]
pub struct RegistrationRequest {
    /// Its `epoch` and `status` are ignored.
    pub broker: BrokerRegistration,
    pub cluster: Option<ClusterId>,
    pub image_position: Option<MetadataPosition>,
    pub clean_shutdown_epoch: Option<BrokerEpoch>,
    /// The volume is not empty, but its copy of the state was corrupt or missing.
    pub has_lost_image: bool,
}

/// A registered broker process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerIdentity {
    pub cluster: ClusterId,
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
}

#[derive(Clone, Debug)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: Vec<(BrokerId, BrokerEpoch)>,
}

#[derive(Clone, Debug)]
pub struct NewTopic {
    /// A fresh random id, used if the topic is made.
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
    /// With `replace`, the edits start from no settings at all.
    Configure { edits: Vec<(String, ConfigEdit)>, replace: bool },
    /// `partitions` counts the existing ones, and `assignments` does not.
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
    /// `None` cancels the move under way.
    pub target: Option<Vec<BrokerId>>,
    pub allow_replication_factor_change: bool,
}

#[derive(Clone, Debug)]
pub struct BrokerConfigEdit {
    /// `None` stands for all.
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
    Quota(QuotaEntity, Vec<(QuotaType, Option<NonZeroU64>)>),
}

#[derive(Clone, Debug)]
pub struct DeclaredUser {
    pub name: String,
    /// With its owner. Its `since` is ignored.
    pub user: User,
    pub rules: BTreeSet<AclRule>,
    pub quota: Quota,
}

/// What the owner gives up, to end a wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdminOverride {
    pub lost_volumes: BTreeSet<VolumeId>,
    pub accepted_losses: Vec<DataLoss>,
}

/// One spell of a partition without a leader.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DataLoss {
    pub topic: String,
    /// A topic made again under its name counts its leader epochs from the start.
    pub topic_id: Option<TopicId>,
    pub partition: i32,
    pub leader_epoch: LeaderEpoch,
}

pub type AdminResult = Result<AdminOutcome, AdminRejection>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdminOutcome {
    /// Absent when the request only validated.
    pub id: Option<TopicId>,
    pub partitions: usize,
    pub replication_factor: usize,
    pub warnings: Vec<String>,
    pub offline_partitions: usize,
    pub under_replicated_partitions: usize,
    /// Those that do not have the declared number of replicas yet.
    pub changing_partitions: usize,
    /// Those that have a leader, and reject `acks=all` because their ISR is too small.
    pub under_min_isr_partitions: usize,
    /// Those that reject all writes because their leader's disk is full or failing.
    pub unwritable_partitions: usize,
    pub omitted_settings: Vec<OmittedSetting>,
}

/// Why nothing was changed.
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
    Owned,
    AwaitingBrokers,
    ElectionNotNeeded,
    PreferredUnavailable,
    UnknownPartition,
    NoReassignmentInProgress,
    UnknownCredential,
}

impl AdminRejection {
    pub(crate) fn and(self, clause: &str) -> AdminRejection {
        self.reason.because(format!("{}, {clause}", self.message))
    }
}

impl Reason {
    pub(crate) fn because(self, message: impl ToString) -> AdminRejection {
        AdminRejection { reason: self, message: message.to_string() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterDescription {
    pub cluster: Option<ClusterId>,
    pub waiting_for: Option<String>,
    pub position: MetadataPosition,
    /// As the stored spec declares it.
    pub broker_count: u32,
    pub brokers: Vec<BrokerDescription>,
    pub partitions: usize,
    pub offline_partitions: usize,
    pub under_replicated_partitions: usize,
    pub owned_topics: Vec<(TopicId, String, OwningResource)>,
    pub owned_users: Vec<(String, OwningResource)>,
    /// Without progress until a broker has reported on it as it is now.
    pub mirrors: Vec<(Mirror, Option<mirror::Progress>)>,
    pub warnings: Vec<String>,
    /// Absent volumes that a recovery or a partition waits for.
    pub awaited_volumes: Vec<(BrokerId, VolumeId)>,
    /// Partitions that get a leader only if these are accepted.
    pub awaited_losses: Vec<DataLoss>,
    /// Partitions whose loss is accepted, and which have no leader yet.
    pub pending_losses: usize,
    pub moves: Option<MoveProgress>,
    /// Partitions that have a leader, and reject `acks=all` because their ISR is too small.
    pub under_min_isr_partitions: usize,
    /// Partitions that reject all writes because their leader's disk is full or failing.
    pub unwritable_partitions: usize,
    pub omitted_settings: Vec<OmittedSetting>,
    /// From the stored spec.
    pub exposure: String,
    pub versions: Versions,
    /// The losses that no administrator has acknowledged, the oldest first.
    pub losses: Vec<Loss>,
    /// As of the last health check.
    pub time: Option<AgreedTime>,
    /// How far this coordinator's clock is ahead of the cluster's.
    pub clock_skew_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Versions {
    pub format_level: FormatLevel,
    /// The newest level that this coordinator supports.
    pub max_format_level: FormatLevel,
    /// The releases of this coordinator and of the standbys that check it.
    pub coordinator_versions: BTreeSet<String>,
    /// Why a pending upgrade is not being finalized.
    pub finalize_blocker: Option<String>,
    /// When a pending upgrade will be finalized, unless it is blocked or waits for a command.
    pub finalize_in: Option<Duration>,
    /// Declared settings that take effect only once the upgrade is finalized.
    pub waiting_settings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerDescription {
    pub broker: BrokerRegistration,
    pub replicas: usize,
    pub lagging_replicas: usize,
    pub restart_blocker: Option<String>,
    /// Absent until the broker's process has responded to a health check in this term.
    pub report: Option<BrokerReport>,
    pub disk: DiskCondition,
}
