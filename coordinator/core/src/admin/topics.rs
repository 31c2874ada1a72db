//! Creates, configures, extends and deletes topics.

use std::collections::BTreeMap;

use millrace_ids::{BrokerId, PartitionId, TopicId};
use millrace_metadata::settings::{ClusterSettings, TopicSettings, is_internal_topic};
use millrace_metadata::{
    Change, ClusterState, Config, OwningResource, Partition, ReplicaAssignment, Topic,
};

use super::validation::{
    check_assignments, check_config, check_new_topic_name, check_partition_count,
    check_replication_factor, internal_topic_cannot, topic_is_owned, unknown_topic,
};
use crate::draft::Draft;
use crate::limits::MAX_TOPIC_PARTITIONS;
use crate::partition_edit::new_partition;
use crate::placement::{INTERNAL_REPLICATION_FACTOR, ReplicaPlacer};
use crate::queries::min_isr;
use crate::request::{AdminOutcome, AdminResult, NewTopic, Reason};

pub(crate) fn create_topics(
    draft: &mut Draft,
    topics: Vec<NewTopic>,
    validate_only: bool,
    internal_topic_partitions: i32,
) -> Vec<AdminResult> {
    // A dry run uses a scratch draft, so that each topic sees the ones before it in either case.
    let mut scratch = validate_only.then(|| Draft::new(draft));
    let draft = scratch.as_mut().unwrap_or(draft);
    let mut placer = ReplicaPlacer::new(draft);
    let partition_limit = placer.partition_count() + MAX_TOPIC_PARTITIONS;
    let mut name_counts = BTreeMap::<String, usize>::new();
    for topic in &topics {
        *name_counts.entry(topic.name.clone()).or_default() += 1;
    }
    let create = |mut topic: NewTopic| {
        if name_counts[&topic.name] > 1 {
            return Err(Reason::InvalidRequest.with_message("the request names this topic twice"));
        }
        if is_internal_topic(&topic.name) {
            topic = internal_topic(draft, topic, internal_topic_partitions);
        }
        let max_partitions = partition_limit - placer.partition_count();
        let created = create_topic(draft, &mut placer, topic, None, max_partitions)?;
        Ok(AdminOutcome { id: created.id.filter(|_| !validate_only), ..created })
    };
    topics.into_iter().map(create).collect()
}

/// `max_partitions` is the number of partitions that the request may still create.
pub(super) fn create_topic(
    draft: &mut Draft,
    placer: &mut ReplicaPlacer,
    new: NewTopic,
    owner: Option<OwningResource>,
    max_partitions: usize,
) -> AdminResult {
    check_new_topic_name(draft, &new.name)?;
    let warnings = check_config(draft, &new.config)?;
    let defaults = ClusterSettings::resolve(draft.spec());
    let requested_count = match new.assignments.len() {
        0 => new.partitions.unwrap_or(defaults.default_partitions).into(),
        count => count as i64,
    };
    let count = check_partition_count(placer, 0, requested_count)?;
    if count > max_partitions {
        let message = format!("one request creates at most {MAX_TOPIC_PARTITIONS} partitions");
        return Err(Reason::InvalidPartitions.with_message(message));
    }
    let is_pinned = !new.assignments.is_empty();
    let replicas = if new.assignments.is_empty() {
        let factor = new.replication_factor.unwrap_or(defaults.default_replication_factor);
        let factor = check_replication_factor(draft, placer, factor.into())?;
        placer.place(&[], count, factor)
    } else {
        if new.partitions.is_some() || new.replication_factor.is_some() {
            return Err(Reason::InvalidRequest.with_message(
                "replica assignments cannot be given together with a partition count or a \
                 replication factor",
            ));
        }
        check_assignments(draft, 0, &new.assignments, new.assignments[0].len())?;
        for brokers in &new.assignments {
            placer.add_partition(brokers.iter().copied());
        }
        new.assignments
    };
    let partitions = new_partitions(draft, &new.config, replicas, is_pinned);
    let topic = Topic {
        id: new.id,
        name: new.name.into(),
        config: new.config,
        owner,
        mirror_origin: None,
        partitions,
    };
    let outcome = topic_outcome(&topic, warnings);
    draft.apply(Change::CreateTopic(topic));
    Ok(outcome)
}

/// Gives an internal topic its fixed layout, whoever requests it. Small segments limit how much a
/// new leader must load.
fn internal_topic(state: &ClusterState, requested: NewTopic, partitions: i32) -> NewTopic {
    let config = [
        ("cleanup.policy", "compact"),
        ("compression.type", "producer"),
        ("segment.bytes", "16777216"),
    ];
    NewTopic {
        partitions: Some(partitions),
        replication_factor: Some(state.spec().broker_count.min(INTERNAL_REPLICATION_FACTOR) as i32),
        config: config.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        assignments: Vec::new(),
        ..requested
    }
}

/// Appends one partition for each list of replicas to a topic that exists.
pub(super) fn add_partitions(
    draft: &mut Draft,
    id: TopicId,
    replicas: Vec<Vec<BrokerId>>,
    is_pinned: bool,
) {
    let topic = draft.topic(id).expect("the caller has found the topic");
    let first_index = topic.partitions.len() as i32;
    let partitions = new_partitions(draft, &topic.config, replicas, is_pinned);
    for (index, partition) in (first_index..).zip(partitions) {
        draft.apply(Change::SetPartition(PartitionId { topic: id, index }, partition));
    }
}

fn new_partitions(
    draft: &Draft,
    config: &Config,
    replicas: Vec<Vec<BrokerId>>,
    is_pinned: bool,
) -> Vec<Partition> {
    let factor = replicas.first().map_or(0, Vec::len);
    let min_isr = TopicSettings::resolve(&draft.spec().config, config, factor).min_isr;
    let assign = |broker| ReplicaAssignment { broker, assigned_at: draft.next_sequence() };
    let partitions = replicas.into_iter().map(|brokers| {
        let assignments = brokers.into_iter().map(assign).collect();
        Partition { is_pinned, ..new_partition(draft, assignments, min_isr) }
    });
    partitions.collect()
}

/// Sets a topic's config and owner, unless it has them already.
pub(super) fn configure_topic(
    draft: &mut Draft,
    topic: &Topic,
    config: Config,
    owner: Option<OwningResource>,
) {
    if config == topic.config && owner == topic.owner {
        return;
    }
    draft.apply(Change::ConfigureTopic { id: topic.id, config, owner });
    let cluster_config = draft.spec().config.clone();
    clear_elr_if_min_isr_changed(draft, topic, &cluster_config);
}

/// Empties the ELR of each partition whose `min.insync.replicas` was different under the previous
/// topic and cluster configs (KIP-966).
pub(crate) fn clear_elr_if_min_isr_changed(
    draft: &mut Draft,
    previous_topic: &Topic,
    previous_cluster_config: &Config,
) {
    for (id, partition) in previous_topic.partitions_by_id() {
        if partition.elr.is_empty() && partition.last_known_elr.is_empty() {
            continue;
        }
        let factor = partition.replication_factor();
        let previous =
            TopicSettings::resolve(previous_cluster_config, &previous_topic.config, factor);
        let Some(topic) = draft.topic(id.topic) else { return };
        if min_isr(draft, topic, partition) != previous.min_isr {
            draft.edit_partition(id, |edit| edit.clear_elr());
        }
    }
}

/// Deletes a topic at a Kafka client's request.
pub(crate) fn delete_topic(draft: &mut Draft, id: TopicId) -> AdminResult {
    let topic = draft.topic(id).ok_or_else(|| unknown_topic(id))?;
    if let Some(owner) = &topic.owner {
        return Err(topic_is_owned(topic, owner));
    }
    if is_internal_topic(&topic.name) {
        return Err(internal_topic_cannot(topic, "be deleted"));
    }
    let outcome = topic_outcome(topic, Vec::new());
    draft.apply(Change::DeleteTopic(id));
    Ok(outcome)
}

/// Describes a topic in the result of a request.
pub(crate) fn topic_outcome(topic: &Topic, warnings: Vec<String>) -> AdminOutcome {
    let count = |matches: fn(&&Partition) -> bool| topic.partitions.iter().filter(matches).count();
    let factors = || topic.partitions.iter().map(Partition::replication_factor);
    let changing_partitions = match topic.declared_replication_factor() {
        Some(declared) => factors().filter(|&factor| factor != declared).count(),
        None => 0,
    };
    AdminOutcome {
        id: Some(topic.id),
        partitions: topic.partitions.len(),
        replication_factor: factors().min().unwrap_or(0),
        changing_partitions,
        warnings,
        offline_partitions: count(|partition| partition.leader.is_none()),
        under_replicated_partitions: count(|partition| {
            partition.out_of_sync_replicas().next().is_some()
        }),
        ..AdminOutcome::default()
    }
}

/// Counts the partitions that have a leader, and reject `acks=all` because their ISR is too small.
pub(crate) fn count_under_min_isr(state: &ClusterState, topic: &Topic) -> usize {
    let is_under_min_isr = |partition: &&Partition| {
        partition.leader.is_some()
            && partition.isr.len() < partition.replication_factor()
            && partition.isr.len() < min_isr(state, topic, partition)
    };
    topic.partitions.iter().filter(is_under_min_isr).count()
}
