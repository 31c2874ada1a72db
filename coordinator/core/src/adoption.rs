//! Builds the state that ends a recovery: the newest metadata image, made safe to act on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, PartitionEpoch, PartitionId, Term, VolumeId,
};
use millrace_metadata::{
    BrokerRegistration, Change, ClusterState, Delta, MetadataPosition, OngoingReassignment,
    Partition, Topic, UncleanTruncation,
};

use crate::draft::Draft;
use crate::lost_volumes::declare_lost;
use crate::queries::{min_isr, partitions};

/// This is added to the term and to every epoch. Numbers may have been handed out that no surviving
/// image shows: a broker learns its epoch, and builds producer ids on it, before it gets the delta.
pub(crate) const EPOCH_GAP: i32 = 1000;

/// What a recovery has learned from the brokers.
pub(crate) struct RecoveredImages<'a> {
    pub(crate) stored: &'a ClusterState,
    pub(crate) newest: &'a ClusterState,
    /// The images that `newest` does not descend from, by their brokers.
    pub(crate) forks: BTreeMap<BrokerId, &'a ClusterState>,
    pub(crate) lost_volumes: BTreeSet<VolumeId>,
    /// The brokers whose images are gone. Those images may have been newer than `newest`.
    pub(crate) missing_images: BTreeSet<BrokerId>,
}

pub(crate) struct Adoption {
    pub(crate) state: ClusterState,
    /// The positions of the forks, which `state` has merged and may now overwrite.
    pub(crate) superseded: Vec<MetadataPosition>,
    pub(crate) warning: String,
}

/// Returns the state that replaces the stored one: the newest image merged with any forks, in a new
/// term and with every epoch increased.
pub(crate) fn adopt(
    images: &RecoveredImages,
    holder: Incarnation,
    address: SocketAddr,
) -> Adoption {
    let newest = images.newest;
    let mut draft = Draft::new(newest);
    draft.apply(Change::SetCoordinatorAddress(address));
    let last_epoch = images.all().map(|image| image.last_broker_epoch().0).fold(0, i64::max);
    draft.apply(Change::RaiseBrokerEpoch(BrokerEpoch(last_epoch.saturating_add(EPOCH_GAP.into()))));
    // Brokers may have written files at the highest format level of any history.
    if let Some(level) =
        images.all().filter(|image| image.id().is_some()).map(ClusterState::format_level).max()
        && level > newest.format_level()
    {
        draft.apply(Change::RaiseFormatLevel(level));
    }
    for fork in images.forks.values() {
        merge_fork(&mut draft, fork);
    }
    let adopted = partitions(&draft).map(|(topic, id, partition)| {
        (id, adopt_partition(images, id, partition.clone(), min_isr(&draft, topic, partition)))
    });
    for (id, partition) in adopted.collect::<Vec<_>>() {
        draft.apply(Change::SetPartition(id, partition));
    }
    declare_lost(&mut draft, &images.lost_volumes);

    let last_term = images.all().map(|image| image.position().term.0).fold(0, u64::max);
    let term = Term(last_term.saturating_add(EPOCH_GAP as u64));
    let delta = Delta::new(newest.position(), term, holder, draft.take_changes());
    Adoption {
        state: newest.apply(&delta).expect("the draft has applied the same changes"),
        superseded: images.forks.values().map(|fork| fork.position()).collect(),
        warning: images.warning(),
    }
}

impl RecoveredImages<'_> {
    /// Returns the latest state of every known history.
    fn all(&self) -> impl Iterator<Item = &ClusterState> {
        self.forks.values().copied().chain([self.stored, self.newest])
    }

    /// Returns the partition as each fork has it.
    fn forked_versions(&self, id: PartitionId) -> impl Iterator<Item = &Partition> {
        self.forks.values().filter_map(move |fork| fork.partition(id))
    }

    fn warning(&self) -> String {
        let mut warning = format!(
            "the store had lost changes, and was rebuilt from the brokers' metadata at sequence {}",
            self.newest.position().sequence
        );
        if !self.forks.is_empty() {
            warning += "; the brokers' metadata had diverged, so every leader is elected by \
                        comparing logs";
        }
        if self.forks.values().any(|fork| fork.access() != self.newest.access()) {
            warning += "; the brokers differed in users, ACLs or quotas, and only one version was \
                        kept: check that what was revoked through the Kafka API is still revoked";
        }
        if !self.missing_images.is_empty() {
            let brokers: Vec<_> = self.missing_images.iter().map(|broker| broker.0).collect();
            warning +=
                &format!("; any metadata that only the volumes of brokers {brokers:?} had is lost");
        }
        warning
    }
}

/// Increases a partition's epochs, and removes every replica that cannot be trusted from its ISR.
fn adopt_partition(
    images: &RecoveredImages,
    id: PartitionId,
    mut partition: Partition,
    min_isr: usize,
) -> Partition {
    let versions = || images.all().filter_map(|image| image.partition(id));
    let leader_epoch = versions().map(|version| version.leader_epoch.0).fold(0, i32::max);
    let partition_epoch = versions().map(|version| version.partition_epoch.0).fold(0, i32::max);
    partition.leader_epoch = LeaderEpoch(leader_epoch.saturating_add(EPOCH_GAP));
    partition.partition_epoch = PartitionEpoch(partition_epoch.saturating_add(EPOCH_GAP));
    if !images.forks.is_empty() {
        merge_forked_partition(images, id, &mut partition);
    }
    allow_for_missing_images(&mut partition, &images.missing_images, min_isr);
    partition
}

/// Prepares an election by log, since each history may have committed records without the ISR of
/// the other.
fn merge_forked_partition(images: &RecoveredImages, id: PartitionId, partition: &mut Partition) {
    for forked in images.forked_versions(id) {
        keep_replicas(partition, forked);
    }
    // Both histories may have moved a replica to the same broker. That broker's own image has the
    // assignment that names its directory.
    for replica in &mut partition.replicas {
        let own_image = images.forks.get(&replica.broker);
        if let Some(own) =
            own_image.and_then(|image| image.partition(id)?.assignment(replica.broker))
        {
            *replica = own;
        }
    }
    require_log_election(partition, images.forked_versions(id));
    let versions = images.forked_versions(id).chain(images.newest.partition(id));
    let leaderships: BTreeSet<_> =
        versions.map(|version| (version.leader, version.leader_epoch)).collect();
    partition.has_forked_history |= leaderships.len() > 1;
}

/// Allows for deltas that only the brokers in `missing` had, and may have acted on.
fn allow_for_missing_images(
    partition: &mut Partition,
    missing: &BTreeSet<BrokerId>,
    min_isr: usize,
) {
    let missing_count = partition.brokers().filter(|broker| missing.contains(broker)).count();
    if missing_count >= min_isr {
        // That many brokers could have formed an ISR, and committed records among themselves.
        require_log_election(partition, std::iter::empty());
        partition.last_known_elr.clear();
    } else if partition.leader.is_some_and(|leader| missing.contains(&leader)) {
        // Fewer brokers needed a survivor, which follows only the leader that its own image names.
        // That leader may have removed any other follower, so the logs must show which one it kept.
        require_log_election(partition, std::iter::empty());
        partition.last_known_elr.retain(|broker| !missing.contains(broker));
    }
}

/// Adds the brokers, topics, partitions, losses and truncations that only `fork` has, so that no
/// data is orphaned and no loss is hidden.
fn merge_fork(draft: &mut Draft, fork: &ClusterState) {
    for broker in fork.brokers() {
        if draft.broker(broker.id).is_none() {
            // The other history may have given this broker's epoch to another broker.
            let epoch = draft.last_broker_epoch().next();
            draft.apply(Change::SetBroker(BrokerRegistration { epoch, ..broker.clone() }));
        }
    }
    for topic in fork.topics() {
        merge_topic(draft, topic);
    }
    for loss in fork.losses() {
        if !draft.losses().contains(loss) {
            draft.apply(Change::RecordLoss(loss.clone()));
        }
    }
    for (&id, truncations) in fork.truncations().iter() {
        merge_truncations(draft, id, truncations);
    }
}

fn merge_topic(draft: &mut Draft, topic: &Topic) {
    let Some(known_count) = draft.topic(topic.id).map(|known| known.partitions.len()) else {
        if !draft.is_topic_deleted(topic.id) && draft.topic_by_name(&topic.name).is_none() {
            draft.apply(Change::CreateTopic(topic.clone()));
        }
        return;
    };
    // Producers may have written to a promoted topic, and no mirrored record may follow theirs.
    if let Some(origin) = topic.mirror_origin.as_deref().filter(|origin| origin.is_promoted) {
        draft.apply(Change::SetMirrorOrigin(topic.id, origin.clone()));
    }
    for (id, partition) in topic.partitions_by_id().skip(known_count) {
        draft.apply(Change::SetPartition(id, partition.clone()));
    }
}

fn merge_truncations(draft: &mut Draft, id: PartitionId, forked: &[UncleanTruncation]) {
    let known = draft.truncations().get(&id).cloned().unwrap_or_default();
    if draft.partition(id).is_none() || known == forked {
        return;
    }
    // All of them are recorded again, because they must be recorded in the order of their epochs.
    let sequence = draft.next_sequence();
    let added = forked.iter().filter(|truncation| !known.contains(truncation));
    let mut merged: Vec<_> = added.map(|&added| UncleanTruncation { sequence, ..added }).collect();
    merged.extend(known);
    merged.sort_by_key(|truncation| (truncation.leader_epoch, truncation.offset));
    for truncation in merged {
        draft.apply(Change::RecordTruncation(id, truncation));
    }
}

/// Keeps the replicas that only `forked` has, since they may hold committed records. They stay as
/// the leaving replicas of a reassignment, until the other replicas are in the ISR again.
fn keep_replicas(partition: &mut Partition, forked: &Partition) {
    for &replica in &forked.replicas {
        if forked.is_election_candidate(replica.broker)
            && partition.assignment(replica.broker).is_none()
        {
            partition.reassignment = Some(Box::new(OngoingReassignment {
                original_replicas: partition.original_replicas(),
                target_replicas: partition.target_replicas(),
            }));
            partition.replicas.push(replica);
        }
    }
}

/// Removes the leader, and moves every election candidate of this partition or of its `others`
/// versions to the last known ELR.
fn require_log_election<'a>(
    partition: &mut Partition,
    others: impl Iterator<Item = &'a Partition>,
) {
    let others: Vec<_> = others.collect();
    let candidates = partition.brokers().filter(|&broker| {
        partition.is_election_candidate(broker)
            || others.iter().any(|other| other.is_election_candidate(broker))
    });
    partition.last_known_elr = candidates.collect();
    partition.leader = None;
    partition.isr.clear();
    partition.elr.clear();
}
