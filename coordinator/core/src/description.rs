//! The description of a cluster, which the operator, the command line and the metrics show.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, LeaderEpoch, TopicId, VolumeId};
use millrace_metadata::mirror::{self, Mirror};
use millrace_metadata::settings::OmittedSetting;
use millrace_metadata::{
    AgreedTime, BrokerRegistration, DiskCondition, FormatLevel, Loss, MetadataPosition,
    OwningResource,
};

use crate::broker_reports::BrokerReport;
use crate::object_storage::ObjectStorageDescription;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterDescription {
    pub cluster: Option<ClusterId>,
    /// What must happen before the coordinator can make any decision.
    pub waiting_for: Option<String>,
    pub position: MetadataPosition,
    /// The number of brokers that the stored spec declares.
    pub broker_count: u32,
    pub brokers: Vec<BrokerDescription>,
    pub partitions: usize,
    pub offline_partitions: usize,
    pub under_replicated_partitions: usize,
    pub owned_topics: Vec<(TopicId, String, OwningResource)>,
    pub owned_users: Vec<(String, OwningResource)>,
    /// A mirror has no progress until a broker has reported on its current revision.
    pub mirrors: Vec<(Mirror, Option<mirror::Progress>)>,
    pub warnings: Vec<String>,
    /// The absent volumes that a recovery or a partition waits for.
    pub awaited_volumes: Vec<(BrokerId, VolumeId)>,
    /// The partitions that get a leader only if an administrator accepts a loss.
    pub awaited_losses: Vec<DataLoss>,
    /// The partitions whose loss is accepted, and which have no leader yet.
    pub pending_losses: usize,
    /// `None` if no reassignment is in progress or planned.
    pub moves: Option<MoveProgress>,
    /// The partitions that have a leader, and reject `acks=all` because their ISR is too small.
    pub under_min_isr_partitions: usize,
    /// The partitions that reject all writes because their leader's disk is full or failing.
    pub unwritable_partitions: usize,
    pub omitted_settings: Vec<OmittedSetting>,
    /// The `exposure` of the stored spec.
    pub exposure: String,
    /// `None` unless a bucket is declared or attached.
    pub object_storage: Option<ObjectStorageDescription>,
    pub versions: Versions,
    /// The losses that no administrator has acknowledged, oldest first.
    pub losses: Vec<Loss>,
    /// The cluster's time at the last health check.
    pub time: Option<AgreedTime>,
    /// How far this coordinator's clock is ahead of the cluster's.
    pub clock_skew_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerDescription {
    pub broker: BrokerRegistration,
    pub replicas: usize,
    /// The broker's replicas that should be in an ISR, and are not.
    pub lagging_replicas: usize,
    /// Why the broker should not be restarted now.
    pub restart_blocker: Option<String>,
    /// `None` until the broker's process has responded to a health check in this term.
    pub report: Option<BrokerReport>,
    pub disk: DiskCondition,
}

/// Names one period in which a partition has no leader. An administrator accepts a loss for that
/// period only.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DataLoss {
    pub topic: String,
    /// A topic that is created again under the same name starts its leader epochs at 0 again.
    pub topic_id: Option<TopicId>,
    pub partition: i32,
    pub leader_epoch: LeaderEpoch,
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
    /// The declared settings that take effect only once the upgrade is finalized.
    pub waiting_settings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MoveProgress {
    /// The replicas whose move has begun.
    pub moving: usize,
    /// The replicas whose move has begun or is planned.
    pub remaining: usize,
    pub remaining_bytes: u64,
    /// The first obstacle, if there is one.
    pub waiting_for: Option<String>,
}

impl fmt::Display for MoveProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MoveProgress { moving, remaining, remaining_bytes, waiting_for } = self;
        write!(f, "moving {moving} of {remaining} replicas, ")?;
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| remaining_bytes >> shift > 0) {
            Some((shift, unit)) => {
                write!(f, "{:.1} {unit} left", *remaining_bytes as f64 / (1u64 << shift) as f64)?
            }
            None => write!(f, "{remaining_bytes} B left")?,
        }
        match waiting_for {
            Some(obstacle) => write!(f, "; {obstacle}"),
            None => Ok(()),
        }
    }
}
