//! The checks and rejections that several admin requests share.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, TopicId};
use millrace_metadata::mirror::MirrorOrigin;
use millrace_metadata::settings::{
    TopicSettings, check_topic_config, check_topic_name, key_that_needs_bucket,
};
use millrace_metadata::{ClusterState, Config, OwningResource, Topic};

use crate::broker_reports::BrokerReports;
use crate::limits::{MAX_CLUSTER_PARTITIONS, MAX_TOPIC_PARTITIONS};
use crate::placement::ReplicaPlacer;
use crate::queries::{is_live, members};
use crate::request::{AdminRejection, Reason};

pub(super) fn check_new_topic_name(state: &ClusterState, name: &str) -> Result<(), AdminRejection> {
    check_topic_name(name).map_err(|error| Reason::InvalidName.with_message(error))?;
    if state.topic_by_name(name).is_some() {
        return Err(
            Reason::AlreadyExists.with_message(format!("the topic {name:?} already exists"))
        );
    }
    if !name.contains(['.', '_']) {
        return Ok(());
    }
    // Kafka rejects such a pair of names, because its metrics would give both the same name.
    let normalize = |byte| if byte == b'.' { b'_' } else { byte };
    let collides = |other: &str| {
        other.len() == name.len() && other.bytes().map(normalize).eq(name.bytes().map(normalize))
    };
    match state.topics().find(|topic| collides(&topic.name)) {
        Some(other) => Err(Reason::InvalidName.with_message(format!(
            "the name {name:?} collides with the topic {:?}: they differ only in '.' and '_'",
            other.name
        ))),
        None => Ok(()),
    }
}

/// Returns the warnings about a valid topic config.
pub(super) fn check_config(
    state: &ClusterState,
    config: &Config,
) -> Result<Vec<String>, AdminRejection> {
    if state.bucket().is_none() && state.spec().object_storage.is_none() {
        check_needs_no_bucket(config)?;
    }
    check_topic_config(config).map_err(|error| Reason::InvalidConfig.with_message(error))
}

pub(crate) fn check_needs_no_bucket(config: &Config) -> Result<(), AdminRejection> {
    let Some(key) = key_that_needs_bucket(config) else { return Ok(()) };
    Err(Reason::InvalidConfig
        .with_message(format!("{key}=true needs object storage, and the cluster declares none")))
}

/// Returns how many partitions to add to a topic that has `existing` and should have `requested`.
pub(super) fn check_partition_count(
    placer: &ReplicaPlacer,
    existing: usize,
    requested: i64,
) -> Result<usize, AdminRejection> {
    let reject = |message| Err(Reason::InvalidPartitions.with_message(message));
    if !(1..=MAX_TOPIC_PARTITIONS as i64).contains(&requested) {
        return reject(format!(
            "a topic has 1 to {MAX_TOPIC_PARTITIONS} partitions, not {requested}"
        ));
    }
    let Some(added) = (requested as usize).checked_sub(existing) else {
        return reject(format!(
            "the topic has {existing} partitions and cannot go down to {requested}: \
             that would delete records"
        ));
    };
    if placer.partition_count() + added > MAX_CLUSTER_PARTITIONS {
        return reject(format!(
            "a cluster has at most {MAX_CLUSTER_PARTITIONS} partitions, and this one has {}",
            placer.partition_count()
        ));
    }
    Ok(added)
}

/// Checks that partitions with this many replicas can be placed now.
pub(super) fn check_replication_factor(
    state: &ClusterState,
    placer: &ReplicaPlacer,
    factor: i64,
) -> Result<usize, AdminRejection> {
    let declared = state.spec().broker_count;
    if !(1..=i64::from(declared)).contains(&factor) {
        return Err(Reason::InvalidReplicationFactor.with_message(format!(
            "the replication factor must be from 1 to the number of brokers, {declared}, not {factor}"
        )));
    }
    let registered = placer.broker_count();
    if registered < factor as usize {
        return Err(Reason::AwaitingBrokers.with_message(format!(
            "a replication factor of {factor} needs as many brokers, and {registered} have registered"
        )));
    }
    if !placer.has_live_broker() {
        return Err(Reason::AwaitingBrokers.with_message("no broker is live"));
    }
    Ok(factor as usize)
}

/// Checks the replicas that a client has chosen for the partitions from `first_index` on.
pub(super) fn check_assignments(
    state: &ClusterState,
    first_index: usize,
    assignments: &[Vec<BrokerId>],
    replication_factor: usize,
) -> Result<(), AdminRejection> {
    let members: BTreeSet<_> = members(state).collect();
    for (index, brokers) in (first_index..).zip(assignments) {
        let problem = if !brokers.is_empty() && brokers.len() != replication_factor {
            "has another number of replicas than partition 0".to_owned()
        } else if let Some(problem) = replica_list_problem(&members, brokers) {
            problem
        } else if !brokers.iter().any(|&broker| is_live(state, broker)) {
            "names no live broker".to_owned()
        } else {
            continue;
        };
        return Err(Reason::InvalidAssignment.with_message(format!("partition {index} {problem}")));
    }
    Ok(())
}

/// Returns what is wrong with a list of replicas, as the predicate of a sentence.
pub(super) fn replica_list_problem(
    members: &BTreeSet<BrokerId>,
    brokers: &[BrokerId],
) -> Option<String> {
    if brokers.is_empty() {
        Some("has no replicas".to_owned())
    } else if let Some(unknown) = brokers.iter().find(|broker| !members.contains(broker)) {
        Some(format!("names broker {unknown}, which is not in the cluster"))
    } else if BTreeSet::from_iter(brokers).len() < brokers.len() {
        Some("names a broker twice".to_owned())
    } else {
        None
    }
}

/// Rejects a change to a topic that a mirror still copies. `advice` ends the message.
pub(super) fn check_not_mirrored(topic: &Topic, advice: &str) -> Result<(), AdminRejection> {
    let Some(MirrorOrigin { mirror, .. }) = topic.active_mirror() else { return Ok(()) };
    Err(Reason::Owned.with_message(format!(
        "the topic {:?} is a copy that the StreamMirror {mirror:?} makes: until that is promoted, \
         {advice}",
        topic.name
    )))
}

/// Returns whether two Kubernetes resources have the same namespace and name. One of them may have
/// been deleted and created again as the other.
pub(super) fn has_same_name(first: &OwningResource, second: &OwningResource) -> bool {
    first.namespace == second.namespace && first.name == second.name
}

/// Returns whether two references name the very same Kubernetes object.
pub(super) fn is_same_object(first: &OwningResource, second: &OwningResource) -> bool {
    has_same_name(first, second) && first.uid == second.uid
}

pub(super) fn unknown_topic(id: TopicId) -> AdminRejection {
    Reason::UnknownTopic.with_message(format!("no topic has the id {id}"))
}

pub(super) fn internal_topic_cannot(topic: &Topic, action: &str) -> AdminRejection {
    Reason::Owned
        .with_message(format!("{:?} is an internal topic, and cannot {action}", topic.name))
}

pub(super) fn topic_is_owned(topic: &Topic, owner: &OwningResource) -> AdminRejection {
    Reason::Owned.with_message(format!(
        "the topic {:?} is owned by the StreamTopic {:?} in namespace {:?}",
        topic.name, owner.name, owner.namespace
    ))
}

/// Compaction sees only the volume, so it would never remove the records that only the bucket has.
pub(super) fn check_can_compact(
    state: &ClusterState,
    reports: &BrokerReports,
    topic: &Topic,
    config: &Config,
) -> Result<(), AdminRejection> {
    let is_compacted = |config| {
        TopicSettings::resolve(&state.spec().config, config, topic.replication_factor())
            .compaction
            .is_some()
    };
    if is_compacted(config)
        && !is_compacted(&topic.config)
        && reports.has_remote_history(state, topic.id)
    {
        return Err(Reason::InvalidConfig.with_message(format!(
            "cleanup.policy cannot include compact, because some replicas of {:?} have left their \
             oldest records to the bucket, where compaction cannot remove them. Copy the records to \
             a new compacted topic, or delete the old ones first",
            topic.name
        )));
    }
    Ok(())
}
