//! The one value that describes a cluster.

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
use crate::{
    Address, AdvertisedListener, Config, FormatLevel, Loss, Partition, UncleanTruncations,
};

/// Everything that the coordinator has decided. It changes only through [`ClusterState::apply`].
///
/// A clone shares the topics, so it costs a pointer a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterState {
    pub(crate) id: Option<ClusterId>,
    pub(crate) format_level: FormatLevel,
    pub(crate) position: MetadataPosition,
    pub(crate) terms: Vec<TermStart>,
    pub(crate) coordinator_address: Option<SocketAddr>,
    pub(crate) spec: ClusterSpec,
    pub(crate) last_broker_epoch: BrokerEpoch,
    pub(crate) brokers: BTreeMap<BrokerId, BrokerRegistration>,
    pub(crate) broker_configs: BTreeMap<Option<BrokerId>, Config>,
    pub(crate) topics: BTreeMap<TopicId, Arc<Topic>>,
    pub(crate) topic_ids: BTreeMap<Arc<str>, TopicId>,
    pub(crate) deleted_topics: Arc<BTreeSet<TopicId>>,
    pub(crate) losses: Arc<Vec<Loss>>,
    pub(crate) truncations: Arc<UncleanTruncations>,
    pub(crate) access: Arc<AccessControl>,
    pub(crate) mirrors: BTreeMap<String, Arc<Mirror>>,
}

impl ClusterState {
    /// `None` until the cluster is founded.
    pub fn id(&self) -> Option<ClusterId> {
        self.id
    }

    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// The last delta applied.
    pub fn position(&self) -> MetadataPosition {
        self.position
    }

    /// Where the holder of the current term listens.
    pub fn coordinator_address(&self) -> Option<SocketAddr> {
        self.coordinator_address
    }

    pub fn spec(&self) -> &ClusterSpec {
        &self.spec
    }

    pub fn access(&self) -> &Arc<AccessControl> {
        &self.access
    }

    /// The highest broker epoch ever given out.
    pub fn last_broker_epoch(&self) -> BrokerEpoch {
        self.last_broker_epoch
    }

    pub fn brokers(&self) -> impl Iterator<Item = &BrokerRegistration> {
        self.brokers.values()
    }

    pub fn broker(&self, id: BrokerId) -> Option<&BrokerRegistration> {
        self.brokers.get(&id)
    }

    /// What admin clients have set for one broker or, with `None`, for all.
    pub fn broker_config(&self, id: Option<BrokerId>) -> &Config {
        static NONE: Config = Config::new();
        self.broker_configs.get(&id).unwrap_or(&NONE)
    }

    /// The rack that the broker states itself, or else the one that the owner declared for it.
    pub fn rack(&self, id: BrokerId) -> Option<&str> {
        let stated = self.broker(id).and_then(|broker| broker.rack.as_ref());
        stated.or_else(|| self.spec.racks.get(&id)).map(String::as_str)
    }

    /// Whether the owner has given the volume up, so that nothing on it is believed.
    pub fn is_volume_lost(&self, volume: VolumeId) -> bool {
        self.spec.lost_volumes.contains(&volume)
    }

    /// In the order of their ids.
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

    /// Whether the topic was explicitly deleted. Only this, never absence, lets data be removed.
    pub fn is_topic_deleted(&self, id: TopicId) -> bool {
        self.deleted_topics.contains(&id)
    }

    /// The deleted topics whose files some broker may still have, and the latest others.
    pub fn deleted_topics(&self) -> &Arc<BTreeSet<TopicId>> {
        &self.deleted_topics
    }

    /// Whether a broker may replace its copy with this state.
    pub fn supersedes(&self, copy: MetadataPosition) -> bool {
        self.position.term > copy.term || (self.position != copy && self.descends_from(copy))
    }

    /// Whether a copy at `copy` is this state or one of its ancestors.
    ///
    /// A term has one holder, whose deltas form one line, so the terms' starts decide this without
    /// the deltas. A copy older than every remembered term is taken to be an ancestor.
    pub fn descends_from(&self, copy: MetadataPosition) -> bool {
        if copy.sequence >= self.position.sequence {
            return copy == self.position;
        }
        match self.terms.iter().rfind(|start| start.sequence <= copy.sequence) {
            Some(start) => (start.term, start.holder) == (copy.term, copy.holder),
            None => self.terms.first().is_some_and(|oldest| copy.term < oldest.term),
        }
    }
}

/// A point in a cluster's history. The default is the point before the first delta.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MetadataPosition {
    pub term: Term,
    /// The coordinator's random mark for this term: a restored store can repeat a term's number.
    pub holder: Incarnation,
    pub sequence: MetadataSequence,
    /// Of the delta at this point, which includes the hash of the one before.
    pub hash: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TermStart {
    pub(crate) term: Term,
    pub(crate) holder: Incarnation,
    pub(crate) sequence: MetadataSequence,
}

/// What the owner declared about the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterSpec {
    /// How many brokers there should be.
    pub broker_count: u32,
    pub config: Config,
    /// Brokers cannot ask Kubernetes for their zone, so the operator declares it.
    pub racks: BTreeMap<BrokerId, String>,
    /// Every volume that was ever declared lost. A later spec takes none of them back.
    pub lost_volumes: BTreeSet<VolumeId>,
    pub balancing: Balancing,
    /// The brokers that stay are those with an id below the size, as in a StatefulSet.
    pub has_ordinals: bool,
    /// Users whom no ACL binds.
    pub super_users: BTreeSet<String>,
    /// The Kafka API cannot change these.
    pub client_quotas: BTreeMap<QuotaEntity, Quota>,
    /// By listener. A broker cannot know the address of its node or its load balancer.
    pub addresses: BTreeMap<String, BTreeMap<BrokerId, Address>>,
    /// The coordinator stores `Some(true)` once any listener authenticates. ACLs then go on applying
    /// without such a listener, until a spec with `Some(false)` is declared.
    pub is_secured: Option<bool>,
    /// The operator's record of who can reach the cluster, which only the operator reads. A spec
    /// that is declared without one leaves the stored record as it is.
    pub exposure: String,
}

impl ClusterSpec {
    /// The format level that a cluster needs before it may store `is_secured` and `exposure`.
    pub const ACCESS_LEVEL: FormatLevel = FormatLevel::V2;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balancing {
    /// Replicas then move only where they must, or on request.
    pub is_off: bool,
    /// What a broker may send, and what it may receive, each second for replicas that move.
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
    /// The highest format level that its build supports.
    pub max_format_level: FormatLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerStatus {
    Live,
    /// Shutting down: it takes no new leadership and joins no in-sync set.
    Stopping,
    Dead,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// Only what overrides the cluster's settings.
    pub config: Config,
    pub owner: Option<OwningResource>,
    pub mirror_origin: Option<Box<MirrorOrigin>>,
    pub partitions: Vec<Partition>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    /// As declared, or else as its first partition has it or will.
    pub fn replication_factor(&self) -> usize {
        let present = || self.partitions.first().map_or(0, Partition::target_replication_factor);
        self.declared_replication_factor().unwrap_or_else(present)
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
    /// What it declares of a topic, and so what the Kafka API may not change.
    pub config_keys: BTreeSet<String>,
    pub declares_partitions: bool,
    pub replication_factor: Option<u32>,
}
