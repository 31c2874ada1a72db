//! Deltas: the atomic changes that take the cluster state from one version to the next.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::{
    BrokerEpoch, BrokerId, ClusterId, Incarnation, MetadataSequence, PartitionId, Term, TopicId,
};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::access::AccessChange;
use crate::mirror::{Mirror, MirrorOrigin};
use crate::object_storage::{AttachedBucket, OBJECT_STORAGE_LEVEL, RestoreState};
use crate::settings;
use crate::state::TermStart;
use crate::{
    BrokerRegistration, ClusterSpec, ClusterState, Config, DecodeError, FormatLevel, Loss,
    MetadataPosition, OwningResource, Partition, Topic, UncleanTruncation, proto,
};

/// The cluster state remembers the start of this many terms.
const REMEMBERED_TERMS: usize = 1024;

/// A list of changes that is applied atomically. Each delta holds the hash of the previous one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delta {
    /// The position of the cluster state after this delta.
    position: MetadataPosition,
    /// The hash of the delta that this one follows.
    previous_hash: u64,
    changes: Vec<Change>,
    /// The stored bytes. They are kept because the hash covers them, and a newer release may have
    /// written fields that this one does not decode.
    encoded: Bytes,
}

/// One change to the cluster state, like a metadata record in Kafka.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Creates the cluster.
    Bootstrap {
        id: ClusterId,
        format: FormatLevel,
    },
    SetCoordinatorAddress(SocketAddr),
    SetSpec(ClusterSpec),
    SetBroker(BrokerRegistration),
    /// Removes the registration of a broker that has no replica.
    RemoveBroker(BrokerId),
    /// Replaces the dynamic config of one broker or, with `None`, of all brokers.
    ConfigureBroker(Option<BrokerId>, Config),
    /// Marks every broker epoch up to this one as used.
    RaiseBrokerEpoch(BrokerEpoch),
    CreateTopic(Topic),
    ConfigureTopic {
        id: TopicId,
        config: Config,
        owner: Option<OwningResource>,
    },
    DeleteTopic(TopicId),
    /// Replaces a partition, or appends a partition after the topic's last one.
    SetPartition(PartitionId, Partition),
    Access(AccessChange),
    SetMirror(Box<Mirror>),
    /// Removes a mirror. Its topics stay as they are.
    RemoveMirror(String),
    SetMirrorOrigin(TopicId, MirrorOrigin),
    /// Finalizes an upgrade. Releases that do not support the level can no longer load the state.
    RaiseFormatLevel(FormatLevel),
    RecordLoss(Loss),
    /// Removes the loss with this id.
    RemoveLoss(String),
    RecordTruncation(PartitionId, UncleanTruncation),
    /// Forgets these deleted topics, because every broker has removed their files.
    ForgetDeletedTopics(Vec<TopicId>),
    /// Attaches a bucket, changes how it is used or, with `None`, detaches it.
    SetBucket(Option<AttachedBucket>),
    SetRestoreState(RestoreState),
}

impl Change {
    /// The format level that a cluster needs before it may store this change.
    pub fn min_level(&self) -> FormatLevel {
        match self {
            Change::SetSpec(spec) if spec.object_storage.is_some() => {
                OBJECT_STORAGE_LEVEL.max(settings::min_level(&spec.config))
            }
            Change::SetPartition(_, Partition { restore_point: Some(_), .. })
            | Change::SetBucket(_)
            | Change::SetRestoreState(_) => OBJECT_STORAGE_LEVEL,
            Change::SetSpec(spec) if spec.is_secured.is_some() || !spec.exposure.is_empty() => {
                ClusterSpec::ACCESS_LEVEL.max(settings::min_level(&spec.config))
            }
            Change::SetSpec(spec) => settings::min_level(&spec.config),
            Change::ConfigureBroker(_, config)
            | Change::CreateTopic(Topic { config, .. })
            | Change::ConfigureTopic { config, .. } => settings::min_level(config),
            Change::Bootstrap { .. }
            | Change::SetCoordinatorAddress(_)
            | Change::SetBroker(_)
            | Change::RemoveBroker(_)
            | Change::RaiseBrokerEpoch(_)
            | Change::DeleteTopic(_)
            | Change::SetPartition(..)
            | Change::Access(_)
            | Change::SetMirror(_)
            | Change::RemoveMirror(_)
            | Change::SetMirrorOrigin(..)
            | Change::RaiseFormatLevel(_) => FormatLevel::V1,
            Change::RecordLoss(_)
            | Change::RemoveLoss(_)
            | Change::RecordTruncation(..)
            | Change::ForgetDeletedTopics(_) => FormatLevel::V2,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApplyError {
    #[error("delta {delta} does not follow the state at {state}")]
    OutOfOrder { delta: MetadataSequence, state: MetadataSequence },
    #[error(
        "the cluster's format level is {0}, and this build supports levels up to {newest}",
        newest = FormatLevel::NEWEST
    )]
    FormatTooNew(FormatLevel),
    #[error("a change needs format level {needed}, and the cluster is at level {level}")]
    LevelTooLow { needed: FormatLevel, level: FormatLevel },
    #[error("the cluster has already been bootstrapped")]
    AlreadyBootstrapped,
    #[error("topic {0} is unknown")]
    UnknownTopic(TopicId),
    #[error("the id or the name of topic {0} is already in use")]
    TopicTaken(TopicId),
    #[error("partition {0} would leave a gap in its topic's partition indexes")]
    PartitionGap(PartitionId),
}

impl Delta {
    /// Creates the delta that follows `previous`. `holder` identifies the active coordinator's
    /// process. A new `term` or `holder` starts a term.
    pub fn new(
        previous: MetadataPosition,
        term: Term,
        holder: Incarnation,
        changes: Vec<Change>,
    ) -> Delta {
        let message = proto::Delta {
            term: term.0,
            holder: holder.0,
            sequence: previous.sequence.next().0,
            previous_hash: previous.hash,
            changes: changes.iter().map(Into::into).collect(),
        };
        Delta::from_parts(&message, changes, message.encode_to_vec().into())
    }

    pub fn decode(encoded: Bytes) -> Result<Delta, DecodeError> {
        let mut message = proto::Delta::decode(encoded.clone())?;
        let changes = message.changes.drain(..).map(Change::try_from).collect::<Result<_, _>>()?;
        Ok(Delta::from_parts(&message, changes, encoded))
    }

    fn from_parts(message: &proto::Delta, changes: Vec<Change>, encoded: Bytes) -> Delta {
        let digest = Sha256::digest(&encoded);
        let position = MetadataPosition {
            term: Term(message.term),
            holder: Incarnation(message.holder),
            sequence: MetadataSequence(message.sequence),
            hash: u64::from_be_bytes(*digest.first_chunk().expect("a digest has 32 bytes")),
        };
        Delta { position, previous_hash: message.previous_hash, changes, encoded }
    }

    /// Returns the position of the cluster state after this delta.
    pub fn position(&self) -> MetadataPosition {
        self.position
    }

    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    pub fn raises_format_level(&self) -> bool {
        self.changes.iter().any(|change| matches!(change, Change::RaiseFormatLevel(_)))
    }

    pub fn follows(&self, previous: MetadataPosition) -> bool {
        self.position.sequence == previous.sequence.next()
            && self.previous_hash == previous.hash
            && self.position.term >= previous.term
    }
}

impl ClusterState {
    /// Returns the state that results from applying `delta`.
    pub fn apply(&self, delta: &Delta) -> Result<ClusterState, ApplyError> {
        let MetadataPosition { term, holder, sequence, .. } = delta.position;
        if !delta.follows(self.position) {
            return Err(ApplyError::OutOfOrder { delta: sequence, state: self.position.sequence });
        }
        let mut next = self.clone();
        for change in &delta.changes {
            next.apply_to_draft(change)?;
        }
        if (term, holder) != (self.position.term, self.position.holder) {
            next.terms.push(TermStart { term, holder, sequence });
            next.terms.drain(..next.terms.len().saturating_sub(REMEMBERED_TERMS));
        }
        next.position = delta.position;
        Ok(next)
    }

    /// Applies one change without advancing the position. The coordinator does this to a clone of
    /// the state while it collects changes into a delta, so that each decision sees the earlier
    /// ones.
    pub fn apply_to_draft(&mut self, change: &Change) -> Result<(), ApplyError> {
        let needed = change.min_level();
        if !self.format_level.allows(needed) {
            return Err(ApplyError::LevelTooLow { needed, level: self.format_level });
        }
        match change {
            Change::Bootstrap { format: level, .. } | Change::RaiseFormatLevel(level)
                if *level > FormatLevel::NEWEST =>
            {
                return Err(ApplyError::FormatTooNew(*level));
            }
            Change::RaiseFormatLevel(level) => self.format_level = self.format_level.max(*level),
            Change::Bootstrap { .. } if self.id.is_some() => {
                return Err(ApplyError::AlreadyBootstrapped);
            }
            Change::Bootstrap { id, format } => {
                self.id = Some(*id);
                self.format_level = *format;
            }
            Change::SetCoordinatorAddress(address) => self.coordinator_address = Some(*address),
            Change::SetSpec(spec) => self.spec = spec.clone(),
            Change::SetBroker(broker) => {
                self.last_broker_epoch = self.last_broker_epoch.max(broker.epoch);
                self.brokers.insert(broker.id, broker.clone());
            }
            Change::RemoveBroker(id) => {
                self.brokers.remove(id);
                self.broker_configs.remove(&Some(*id));
            }
            Change::ConfigureBroker(id, config) if config.is_empty() => {
                _ = self.broker_configs.remove(id)
            }
            Change::ConfigureBroker(id, config) => {
                _ = self.broker_configs.insert(*id, config.clone())
            }
            Change::RaiseBrokerEpoch(epoch) => {
                self.last_broker_epoch = self.last_broker_epoch.max(*epoch);
            }
            Change::CreateTopic(topic) => self.insert_topic(topic.clone())?,
            Change::ConfigureTopic { id, config, owner } => {
                let topic = self.topic_mut(*id)?;
                topic.config = config.clone();
                topic.owner = owner.clone();
            }
            Change::DeleteTopic(id) => {
                let topic = self.topics.remove(id).ok_or(ApplyError::UnknownTopic(*id))?;
                self.topic_ids.remove(&topic.name);
                Arc::make_mut(&mut self.deleted_topics).insert(*id);
                if self.truncations.keys().any(|partition| partition.topic == *id) {
                    Arc::make_mut(&mut self.truncations)
                        .retain(|partition, _| partition.topic != *id);
                }
            }
            Change::ForgetDeletedTopics(ids) => {
                let deleted = Arc::make_mut(&mut self.deleted_topics);
                for id in ids {
                    deleted.remove(id);
                }
            }
            Change::SetBucket(bucket) => self.bucket = bucket.clone().map(Arc::new),
            Change::SetRestoreState(restore) => self.restore = *restore,
            Change::RecordLoss(loss) => Arc::make_mut(&mut self.losses).push(loss.clone()),
            Change::RemoveLoss(id) => Arc::make_mut(&mut self.losses).retain(|loss| loss.id != *id),
            Change::RecordTruncation(id, truncation) => self.add_truncation(*id, *truncation),
            Change::Access(change) => Arc::make_mut(&mut self.access).apply(change.clone()),
            Change::SetMirror(mirror) => {
                self.mirrors.insert(mirror.name.clone(), mirror.clone().into());
            }
            Change::RemoveMirror(name) => _ = self.mirrors.remove(name),
            Change::SetMirrorOrigin(id, origin) => {
                self.topic_mut(*id)?.mirror_origin = Some(Box::new(origin.clone()));
            }
            Change::SetPartition(id, partition) => {
                let partitions = &mut self.topic_mut(id.topic)?.partitions;
                match usize::try_from(id.index) {
                    Ok(index) if index < partitions.len() => partitions[index] = partition.clone(),
                    Ok(index) if index == partitions.len() => partitions.push(partition.clone()),
                    _ => return Err(ApplyError::PartitionGap(*id)),
                }
            }
        }
        Ok(())
    }

    pub(crate) fn insert_topic(&mut self, topic: Topic) -> Result<(), ApplyError> {
        if self.topics.contains_key(&topic.id)
            || self.is_topic_deleted(topic.id)
            || self.topic_ids.contains_key(&topic.name)
        {
            return Err(ApplyError::TopicTaken(topic.id));
        }
        self.topic_ids.insert(topic.name.clone(), topic.id);
        self.topics.insert(topic.id, Arc::new(topic));
        Ok(())
    }

    fn topic_mut(&mut self, id: TopicId) -> Result<&mut Topic, ApplyError> {
        self.topics.get_mut(&id).map(Arc::make_mut).ok_or(ApplyError::UnknownTopic(id))
    }
}
