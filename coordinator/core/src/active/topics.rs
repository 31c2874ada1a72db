//! Changing, owning and deleting topics.

use millrace_ids::{BrokerId, PartitionId, TopicId};
use millrace_metadata::settings::{TopicSettings, is_internal_topic, omitted_topic_settings};
use millrace_metadata::{Change, ClusterState, Config, OwningResource, Partition, Topic};

use super::mirrors;
use super::new_topics::{check_config, check_count, check_factor, create, new_partitions};
use crate::draft::{Draft, min_in_sync};
use crate::placement::Placer;
use crate::{AdminOutcome, AdminRejection, AdminResult, MAX_TOPIC_PARTITIONS, NewTopic, Reason};

/// Creates or adopts the topic, and makes it what `owner` declares.
pub(super) fn apply(draft: &mut Draft, declared: NewTopic, owner: OwningResource) -> AdminResult {
    if is_internal_topic(&declared.name) {
        return Err(Reason::InvalidName.because(format!(
            "{:?} is an internal topic, which no resource can own",
            declared.name
        )));
    }
    let keys = declared.config.keys().cloned().collect();
    let replication_factor = declared.replication_factor.map(i32::unsigned_abs);
    let mut owner = OwningResource {
        config_keys: keys,
        declares_partitions: declared.partitions.is_some(),
        replication_factor,
        ..owner
    };
    let Some(topic) = draft.topic_by_name(&declared.name).cloned() else {
        let mut placer = Placer::new(draft);
        return create(draft, &mut placer, declared, Some(owner), MAX_TOPIC_PARTITIONS);
    };
    if let Some(holder) = &topic.owner
        && (&holder.namespace, &holder.name) != (&owner.namespace, &owner.name)
    {
        return Err(owned(&topic, holder));
    }
    mirrors::check_free(&topic, "no resource can adopt it")?;
    let warnings = check_config(&declared.config)?;
    if !declared.assignments.is_empty() {
        return Err(Reason::InvalidAssignment.because("a resource cannot name a topic's brokers"));
    }
    let (existing, mut factor) = (topic.partitions.len(), topic.replication_factor());
    if let Some(wanted) = declared.replication_factor.filter(|&n| i64::from(n) != factor as i64) {
        factor = check_factor(draft, &Placer::new(draft), wanted.into())?;
    }
    let mut added = Vec::new();
    if let Some(wanted) = declared.partitions.filter(|&n| i64::from(n) != existing as i64) {
        let mut placer = Placer::new(draft);
        let count = check_count(&placer, existing, wanted.into())?;
        check_factor(draft, &placer, factor as i64)?;
        added = placer.place(topic.partitions.iter().map(Partition::brokers), count, factor);
    }

    // What the resource has never declared is not its to reset.
    let mut config = topic.config.clone();
    config.retain(|key, _| {
        topic.owner.as_ref().is_none_or(|before| !before.config_keys.contains(key))
    });
    config.extend(declared.config);
    let omitted_settings =
        omitted_topic_settings(&draft.spec().config, &topic.config, &config, factor);
    for omission in &omitted_settings {
        // The key stays the resource's, so that the next request finds the omission again.
        owner.config_keys.insert(omission.key.clone());
        config.insert(omission.key.clone(), omission.kept.clone());
    }
    configure(draft, &topic, config, Some(owner));
    add_partitions(draft, topic.id, added, false);
    let topic = draft.topic(topic.id).expect("it was not deleted");
    let under_min_in_sync_partitions = count_under_min_in_sync(draft, topic);
    Ok(AdminOutcome {
        omitted_settings,
        under_min_isr_partitions: under_min_in_sync_partitions,
        ..outcome(topic, warnings)
    })
}

pub(super) fn configure(
    draft: &mut Draft,
    topic: &Topic,
    config: Config,
    owner: Option<OwningResource>,
) {
    if (&config, &owner) != (&topic.config, &topic.owner) {
        draft.change(Change::ConfigureTopic { id: topic.id, config, owner });
        let cluster = draft.spec().config.clone();
        clear_eligible(draft, topic, &cluster);
    }
}

pub(super) fn add_partitions(
    draft: &mut Draft,
    id: TopicId,
    replicas: Vec<Vec<BrokerId>>,
    is_pinned: bool,
) {
    let topic = draft.topic(id).expect("the caller has found it");
    let existing = topic.partitions.len() as i32;
    for (index, partition) in
        (existing..).zip(new_partitions(draft, &topic.config, replicas, is_pinned))
    {
        draft.change(Change::SetPartition(PartitionId { topic: id, index }, partition));
    }
}

pub(super) fn release(
    draft: &mut Draft,
    id: TopicId,
    owner: &OwningResource,
    delete: bool,
) -> AdminResult {
    let Some(topic) = draft.topic(id).cloned() else {
        return Ok(AdminOutcome { id: Some(id), ..AdminOutcome::default() });
    };
    match &topic.owner {
        // The uid counts here: a late request of a predecessor must not delete a successor's topic.
        Some(holder) if identity(holder) != identity(owner) => return Err(owned(&topic, holder)),
        Some(_) if delete => draft.change(Change::DeleteTopic(id)),
        Some(_) => {
            draft.change(Change::ConfigureTopic { id, config: topic.config.clone(), owner: None });
        }
        // Already released. It is nobody's to delete, until a resource adopts it.
        None => {}
    }
    Ok(outcome(&topic, Vec::new()))
}

pub(super) fn identity(owner: &OwningResource) -> [&str; 3] {
    [&owner.namespace, &owner.name, &owner.uid]
}

pub(super) fn delete(draft: &mut Draft, id: TopicId) -> AdminResult {
    let unknown = || Reason::UnknownTopic.because(format!("no topic has the id {id}"));
    let topic = draft.topic(id).ok_or_else(unknown)?;
    if let Some(holder) = &topic.owner {
        return Err(owned(topic, holder));
    }
    if is_internal_topic(&topic.name) {
        return Err(internal(topic, "be deleted"));
    }
    let deleted = outcome(topic, Vec::new());
    draft.change(Change::DeleteTopic(id));
    Ok(deleted)
}

/// Ends the eligibilities of each partition whose minimum was another `before` (KIP-966).
pub(super) fn clear_eligible(draft: &mut Draft, before: &Topic, cluster_before: &Config) {
    for (id, partition) in before.partitions_by_id() {
        if partition.elr.is_empty() && partition.last_known_elr.is_empty() {
            continue;
        }
        let previous =
            TopicSettings::resolve(cluster_before, &before.config, partition.replication_factor());
        if draft
            .topic(id.topic)
            .is_some_and(|it| min_in_sync(draft, it, partition) != previous.min_isr)
        {
            draft.edit(id, |edit| edit.clear_eligible());
        }
    }
}

pub(super) fn outcome(topic: &Topic, warnings: Vec<String>) -> AdminOutcome {
    let count = |test: fn(&&Partition) -> bool| topic.partitions.iter().filter(test).count();
    let factors = || topic.partitions.iter().map(Partition::replication_factor);
    AdminOutcome {
        id: Some(topic.id),
        partitions: topic.partitions.len(),
        replication_factor: factors().min().unwrap_or(0),
        changing_partitions: factors()
            .filter(|&it| {
                topic.declared_replication_factor().is_some_and(|declared| declared != it)
            })
            .count(),
        warnings,
        offline_partitions: count(|p| p.leader.is_none()),
        under_replicated_partitions: count(|p| p.out_of_sync_replicas().next().is_some()),
        ..AdminOutcome::default()
    }
}

/// Counts the partitions that have a leader, and reject `acks=all` because their ISR is too small.
pub(super) fn count_under_min_in_sync(state: &ClusterState, topic: &Topic) -> usize {
    let is_short = |partition: &&Partition| {
        partition.leader.is_some()
            && partition.isr.len() < partition.replication_factor()
            && partition.isr.len() < min_in_sync(state, topic, partition)
    };
    topic.partitions.iter().filter(is_short).count()
}

pub(super) fn internal(topic: &Topic, forbidden: &str) -> AdminRejection {
    Reason::Owned.because(format!("{:?} is an internal topic, and cannot {forbidden}", topic.name))
}

pub(super) fn owned(
    topic: &Topic,
    OwningResource { namespace, name, .. }: &OwningResource,
) -> AdminRejection {
    Reason::Owned.because(format!(
        "the topic {:?} is owned by the StreamTopic {name:?} in namespace {namespace:?}",
        topic.name
    ))
}
