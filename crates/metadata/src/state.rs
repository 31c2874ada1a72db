//! The cluster state: all the metadata of a cluster, as one immutable value.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use millrace_ids::{
    BrokerEpoch, BrokerId, ClusterId, Incarnation, MetadataSequence, PartitionId, Term, TopicId,
    VolumeId,
};

use crate::access::{AccessControl, Quota, QuotaEntity};
use crate::mirror::{Mirror, MirrorOrigin};
use crate::object_storage::{AttachedBucket, ObjectStorageSpec, RestoreState};
use crate::{
    Address, AdvertisedListener, Config, FormatLevel, Loss, Partition, UncleanTruncations,
};

/// Everything that the coordinator has decided, like Kafka's metadata image. It changes only
/// through [`ClusterState::apply`].
///
/// A clone shares the topics with the original, so cloning costs one pointer for each topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterState {
    pub(crate) id: Option<ClusterId>,
    pub(crate) format_level: FormatLevel,
    pub(crate) position: MetadataPosition,
    /// The start of each recent term, the oldest first.
    pub(crate) terms: Vec<TermStart>,
    pub(crate) coordinator_address: Option<SocketAddr>,
    pub(crate) spec: ClusterSpec,
    /// The highest broker epoch that has been issued. It never decreases.
    pub(crate) last_broker_epoch: BrokerEpoch,
    pub(crate) brokers: BTreeMap<BrokerId, BrokerRegistration>,
    /// The dynamic config of each broker and, under `None`, of all brokers.
    pub(crate) broker_configs: BTreeMap<Option<BrokerId>, Config>,
    pub(crate) topics: BTreeMap<TopicId, Arc<Topic>>,
    /// An index of `topics` by name. It has exactly one entry for each topic.
    pub(crate) topic_ids: BTreeMap<Arc<str>, TopicId>,
    /// The ids of deleted topics. No topic can be created with one of them.
    pub(crate) deleted_topics: Arc<BTreeSet<TopicId>>,
    pub(crate) losses: Arc<Vec<Loss>>,
    pub(crate) truncations: Arc<UncleanTruncations>,
    pub(crate) access: Arc<AccessControl>,
    pub(crate) mirrors: BTreeMap<String, Arc<Mirror>>,
    pub(crate) bucket: Option<Arc<AttachedBucket>>,
    pub(crate) restore: RestoreState,
}

impl ClusterState {
    /// Returns `None` until the cluster is bootstrapped.
    pub fn id(&self) -> Option<ClusterId> {
        self.id
    }

    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// Returns the position of the last delta that was applied.
    pub fn position(&self) -> MetadataPosition {
        self.position
    }

    /// Returns the address of the coordinator that holds the current term.
    pub fn coordinator_address(&self) -> Option<SocketAddr> {
        self.coordinator_address
    }

    pub fn spec(&self) -> &ClusterSpec {
        &self.spec
    }

    pub fn access(&self) -> &Arc<AccessControl> {
        &self.access
    }

    /// Returns the highest broker epoch that has ever been issued.
    pub fn last_broker_epoch(&self) -> BrokerEpoch {
        self.last_broker_epoch
    }

    pub fn brokers(&self) -> impl Iterator<Item = &BrokerRegistration> {
        self.brokers.values()
    }

    pub fn broker(&self, id: BrokerId) -> Option<&BrokerRegistration> {
        self.brokers.get(&id)
    }

    /// Returns the dynamic config that admin clients have set for one broker or, with `None`, for
    /// all brokers.
    pub fn broker_config(&self, id: Option<BrokerId>) -> &Config {
        static EMPTY: Config = Config::new();
        self.broker_configs.get(&id).unwrap_or(&EMPTY)
    }

    /// Returns the rack that the broker registered, or else the rack that the cluster spec declares
    /// for it.
    pub fn rack(&self, id: BrokerId) -> Option<&str> {
        let registered = self.broker(id).and_then(|broker| broker.rack.as_ref());
        registered.or_else(|| self.spec.racks.get(&id)).map(String::as_str)
    }

    /// Whether an administrator has declared the volume lost, so that no data on it is trusted.
    pub fn is_volume_lost(&self, volume: VolumeId) -> bool {
        self.spec.lost_volumes.contains(&volume)
    }

    /// Returns the topics in the order of their ids.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.values()
    }

    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn topic_by_name(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topic(*self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topic(id.topic)?.partition(id.index)
    }

    /// Whether the topic was explicitly deleted. Only this lets a broker remove a topic's data. The
    /// absence of a topic never does.
    pub fn is_topic_deleted(&self, id: TopicId) -> bool {
        self.deleted_topics.contains(&id)
    }

    /// Returns the deleted topics whose files some broker may still have, and the most recent other
    /// deleted topics.
    pub fn deleted_topics(&self) -> &Arc<BTreeSet<TopicId>> {
        &self.deleted_topics
    }

    /// Whether a broker whose metadata image is at position `image` may replace the image with this
    /// state.
    pub fn supersedes(&self, image: MetadataPosition) -> bool {
        self.position.term > image.term || (self.position != image && self.descends_from(image))
    }

    /// Whether the metadata image at position `image` is this state or one of its ancestors.
    ///
    /// A term has one holder, whose deltas form a linear history. The starts of the terms therefore
    /// decide the question without the deltas. An image that is older than every remembered term is
    /// taken to be an ancestor.
    pub fn descends_from(&self, image: MetadataPosition) -> bool {
        if image.sequence >= self.position.sequence {
            return image == self.position;
        }
        match self.terms.iter().rfind(|start| start.sequence <= image.sequence) {
            Some(start) => (start.term, start.holder) == (image.term, image.holder),
            None => self.terms.first().is_some_and(|oldest| image.term < oldest.term),
        }
    }
}

/// A position in the metadata history of a cluster. The default is the position before the first
/// delta.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MetadataPosition {
    pub term: Term,
    /// A random number that identifies the coordinator of this term. The term alone does not,
    /// because a store that is restored from a backup can repeat a term.
    pub holder: Incarnation,
    pub sequence: MetadataSequence,
    /// The hash of the delta at this position. It covers the hash of the previous delta.
    pub hash: u64,
}

/// The position of the first delta of a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TermStart {
    pub(crate) term: Term,
    pub(crate) holder: Incarnation,
    pub(crate) sequence: MetadataSequence,
}

/// The desired state of the cluster, as the administrator declared it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterSpec {
    /// The desired number of brokers.
    pub broker_count: u32,
    pub config: Config,
    /// The rack of each broker. Brokers cannot ask Kubernetes for their zone, so the operator
    /// declares it.
    pub racks: BTreeMap<BrokerId, String>,
    /// Every volume that was ever declared lost. A later spec cannot remove one.
    pub lost_volumes: BTreeSet<VolumeId>,
    pub balancing: Balancing,
    /// Whether broker ids are ordinals, as in a StatefulSet. The brokers that remain after scaling
    /// down are then those whose id is below `broker_count`.
    pub has_ordinals: bool,
    /// The users to whom ACLs do not apply.
    pub super_users: BTreeSet<String>,
    /// The declared quotas. The Kafka API cannot change them.
    pub client_quotas: BTreeMap<QuotaEntity, Quota>,
    /// The advertised addresses, by listener name and broker. A broker cannot know the address of
    /// its node or its load balancer.
    pub addresses: BTreeMap<String, BTreeMap<BrokerId, Address>>,
    /// Whether ACLs are enforced. The coordinator stores `Some(true)` once any listener
    /// authenticates. ACLs then stay enforced without such a listener, until a spec with
    /// `Some(false)` is declared.
    pub is_secured: Option<bool>,
    /// The operator's record of who can reach the cluster, which only the operator reads. A spec
    /// that is declared without one leaves the stored record as it is.
    pub exposure: String,
    /// The declared object storage. [`ClusterState::bucket`] is the one that is in use.
    pub object_storage: Option<ObjectStorageSpec>,
}

impl ClusterSpec {
    /// The format level that a cluster needs before it may store `is_secured` and `exposure`.
    pub const ACCESS_LEVEL: FormatLevel = FormatLevel::V2;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balancing {
    /// Whether automatic balancing is off. Replicas are then reassigned only where they must be, or
    /// on request.
    pub is_off: bool,
    /// How many bytes per second each broker may send, and may receive, for replicas that are being
    /// reassigned.
    pub throttle_bytes_per_second: Option<NonZeroU64>,
}

/// The latest registration under one broker id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerRegistration {
    pub id: BrokerId,
    pub epoch: BrokerEpoch,
    pub incarnation: Incarnation,
    pub volume: VolumeId,
    pub listeners: Vec<AdvertisedListener>,
    pub peer_address: SocketAddr,
    pub rack: Option<String>,
    pub status: BrokerStatus,
    /// The highest format level that the broker's build supports.
    pub max_format_level: FormatLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerStatus {
    Live,
    /// The broker is in controlled shutdown. It is not elected leader and does not join an ISR.
    Stopping,
    Dead,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The topic's overrides of the cluster's settings.
    pub config: Config,
    pub owner: Option<OwningResource>,
    pub mirror_origin: Option<Box<MirrorOrigin>>,
    pub partitions: Vec<Partition>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    /// Returns the declared replication factor, or else the target replication factor of the first
    /// partition.
    pub fn replication_factor(&self) -> usize {
        let of_first_partition =
            || self.partitions.first().map_or(0, Partition::target_replication_factor);
        self.declared_replication_factor().unwrap_or_else(of_first_partition)
    }

    pub fn declared_replication_factor(&self) -> Option<usize> {
        Some(self.owner.as_ref()?.replication_factor? as usize)
    }

    pub fn partitions_by_id(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(&self.partitions)
    }
}

/// The resource that owns a topic or a user.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwningResource {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The topic settings that the resource declares. The Kafka API may not change them.
    pub config_keys: BTreeSet<String>,
    /// Whether the resource declares the partition count. If so, the Kafka API may not change it.
    pub declares_partitions: bool,
    /// The replication factor that the resource declares, if any. The Kafka API may not change it.
    pub replication_factor: Option<u32>,
}
