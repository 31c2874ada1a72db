//! The state that a recovery ends in: the newest copy, made safe to act on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, PartitionEpoch, PartitionId, Term, VolumeId,
};
use millrace_metadata::{
    BrokerRegistration, Change, ClusterState, Delta, MetadataPosition, OngoingReassignment,
    Partition, Topic, UncleanTruncation,
};

use crate::draft::{Draft, min_in_sync, partitions};
use crate::lost;

/// Added to the term and every epoch. Numbers may have been handed out that no surviving copy
/// shows: a broker learns its epoch, and builds producer ids on it, before it gets the delta.
pub(crate) const GAP: i32 = 1000;

/// What a recovery has learned.
pub(crate) struct Evidence<'a> {
    pub(crate) stored: &'a ClusterState,
    pub(crate) newest: &'a ClusterState,
    /// Copies that `newest` does not descend from, by their brokers.
    pub(crate) forks: BTreeMap<BrokerId, &'a ClusterState>,
    pub(crate) lost_volumes: BTreeSet<VolumeId>,
    /// Brokers whose copies, which may have been newer still, went with their volumes.
    pub(crate) gone: BTreeSet<BrokerId>,
}

pub(crate) struct Adoption {
    pub(crate) state: ClusterState,
    pub(crate) superseded: Vec<MetadataPosition>,
    pub(crate) warning: String,
}

/// The state that replaces the stored one: the newest, in a new term and with every epoch raised.
pub(crate) fn adopt(evidence: Evidence, holder: Incarnation, address: SocketAddr) -> Adoption {
    let Evidence { stored, newest, forks: copies, lost_volumes, gone } = evidence;
    let forks: Vec<_> = copies.values().copied().collect();
    let lines = || forks.iter().copied().chain([stored, newest]);

    let mut draft = Draft::new(newest);
    draft.change(Change::SetCoordinatorAddress(address));
    let last_epoch = lines().map(|line| line.last_broker_epoch().0).fold(0, i64::max);
    draft.change(Change::RaiseBrokerEpoch(BrokerEpoch(last_epoch + i64::from(GAP))));
    // Brokers may have written files at the highest level of any line.
    if let Some(level) = lines().map(ClusterState::format_level).max()
        && level > newest.format_level()
    {
        draft.change(Change::RaiseFormatLevel(level));
    }
    forks.iter().for_each(|fork| graft(&mut draft, fork));
    let all = partitions(&draft).map(|(topic, id, it)| (id, min_in_sync(&draft, topic, it)));
    for (id, minimum) in all.collect::<Vec<(PartitionId, _)>>() {
        let mut partition = draft.partition(id).expect("it was just listed").clone();
        let versions = || lines().filter_map(|line| line.partition(id));
        let leader_epoch = versions().map(|p| p.leader_epoch.0).fold(0, i32::max);
        partition.leader_epoch = LeaderEpoch(leader_epoch + GAP);
        partition.partition_epoch =
            PartitionEpoch(versions().map(|p| p.partition_epoch.0).fold(0, i32::max) + GAP);
        // Two lines of history may each have committed records without the other's in-sync replicas.
        if !forks.is_empty() {
            forks
                .iter()
                .filter_map(|fork| fork.partition(id))
                .for_each(|it| keep_replicas(&mut partition, it));
            // Both lines may have moved a replica to one broker, whose own copy names its folder.
            for replica in &mut partition.replicas {
                let own = copies
                    .get(&replica.broker)
                    .and_then(|copy| copy.partition(id)?.assignment(replica.broker));
                *replica = own.unwrap_or(*replica);
            }
            distrust_all(&mut partition, forks.iter().filter_map(|fork| fork.partition(id)));
            let leadership = |it: &Partition| (it.leader, it.leader_epoch);
            let mut heard =
                forks.iter().copied().chain([newest]).filter_map(|line| line.partition(id));
            let first = heard.next().map(leadership);
            partition.has_forked_history |= heard.any(|it| Some(leadership(it)) != first);
        }
        allow_for_unseen_changes(&mut partition, &gone, minimum);
        draft.change(Change::SetPartition(id, partition));
    }
    lost::give_up(&mut draft, &lost_volumes);

    let term = Term(lines().map(|line| line.position().term.0).fold(0, u64::max) + GAP as u64);
    let delta = Delta::new(newest.position(), term, holder, draft.take_changes());
    let mut warning = format!(
        "the store had lost changes, and was rebuilt from the brokers' copy at sequence {}",
        newest.position().sequence
    );
    if !forks.is_empty() {
        warning += "; the copies had diverged, so every leader is elected by its log";
    }
    if forks.iter().any(|fork| fork.access() != newest.access()) {
        warning += "; they differed in users, ACLs or quotas, and only one line's were kept: check \
                    that what was revoked through the Kafka API still is";
    }
    if !gone.is_empty() {
        let gone: Vec<_> = gone.iter().map(|broker| broker.0).collect();
        warning += &format!("; whatever only the volumes of brokers {gone:?} knew is lost");
    }
    Adoption {
        state: newest.apply(&delta).expect("the draft took these changes"),
        superseded: forks.iter().map(|fork| fork.position()).collect(),
        warning,
    }
}

/// The brokers that are `gone` may have acted on deltas that no other copy has.
fn allow_for_unseen_changes(partition: &mut Partition, gone: &BTreeSet<BrokerId>, minimum: usize) {
    // Enough of them could have formed an in-sync set, and committed records, among themselves.
    if partition.brokers().filter(|broker| gone.contains(broker)).count() >= minimum {
        distrust_all(partition, std::iter::empty());
        partition.last_known_elr.clear();
    // Fewer needed a survivor, which follows only the leader that its own copy names. That leader
    // may have dropped any other follower, so the logs must say which one it kept.
    } else if partition.leader.is_some_and(|leader| gone.contains(&leader)) {
        distrust_all(partition, std::iter::empty());
        partition.last_known_elr.retain(|broker| !gone.contains(broker));
    }
}

/// Adds the brokers, topics, partitions, losses and truncations that only `fork` knows, so that no data is
/// orphaned and no loss is hidden.
fn graft(draft: &mut Draft, fork: &ClusterState) {
    for broker in fork.brokers() {
        if draft.broker(broker.id).is_none() {
            // The other line may have given its epoch to another broker.
            let epoch = draft.last_broker_epoch().next();
            draft.change(Change::SetBroker(BrokerRegistration { epoch, ..broker.clone() }));
        }
    }
    for topic in fork.topics() {
        if let Some(known) = draft.topic(topic.id).map(|known| known.partitions.len()) {
            // Producers may have written to it in that line, and no copy may follow their records.
            if let Some(promoted) = topic.mirror_origin.as_deref().filter(|it| it.is_promoted) {
                draft.change(Change::SetMirrorOrigin(topic.id, promoted.clone()));
            }
            for (id, partition) in topic.partitions_by_id().skip(known) {
                draft.change(Change::SetPartition(id, partition.clone()));
            }
        } else if !draft.is_topic_deleted(topic.id) && draft.topic_by_name(&topic.name).is_none() {
            draft.change(Change::CreateTopic(Topic::clone(topic)));
        }
    }
    for loss in fork.losses() {
        if !draft.losses().contains(loss) {
            draft.change(Change::RecordLoss(loss.clone()));
        }
    }
    for (&id, theirs) in fork.truncations().iter() {
        let ours = draft.truncations().get(&id).cloned().unwrap_or_default();
        if draft.partition(id).is_none() || ours == *theirs {
            continue;
        }
        // All are recorded again, since they must be recorded in the order of their epochs.
        let sequence = draft.next_sequence();
        let added = theirs.iter().filter(|truncation| !ours.contains(truncation));
        let mut all: Vec<_> = added.map(|&added| UncleanTruncation { sequence, ..added }).collect();
        all.extend(ours);
        all.sort_by_key(|truncation| truncation.leader_epoch);
        all.into_iter()
            .for_each(|truncation| draft.change(Change::RecordTruncation(id, truncation)));
    }
}

/// A replica that only `other` has moved in may hold committed records. It stays until the rest are
/// in sync again, as if it were being moved out.
fn keep_replicas(partition: &mut Partition, other: &Partition) {
    for &replica in &other.replicas {
        if other.is_election_candidate(replica.broker)
            && partition.assignment(replica.broker).is_none()
        {
            let (origin, target) = (partition.original_replicas(), partition.target_replicas());
            partition.reassignment = Some(Box::new(OngoingReassignment {
                original_replicas: origin,
                target_replicas: target,
            }));
            partition.replicas.push(replica);
        }
    }
}

/// Leaves it to an election by log, among all that this or any of the `others` trusted.
fn distrust_all<'a>(partition: &mut Partition, others: impl Iterator<Item = &'a Partition>) {
    let trusted = |p: &Partition| [&p.isr[..], &p.elr, &p.last_known_elr].concat();
    let known: Vec<_> = others.flat_map(trusted).chain(trusted(partition)).collect();
    partition.last_known_elr =
        partition.brokers().filter(|broker| known.contains(broker)).collect();
    (partition.leader, partition.isr, partition.elr) = (None, Vec::new(), Vec::new());
}
