//! Changing, owning and deleting topics.

use millrace_cluster::{Change, Owner, Partition, PartitionId, Topic, TopicId};

use super::new_topics::{check_config, check_count, check_factor, create, new_partitions};
use crate::draft::{Draft, min_in_sync, replication_factor};
use crate::placement::Placer;
use crate::{MAX_TOPIC_PARTITIONS, NewTopic, Reason, Refusal, TopicOutcome, TopicResult};

const INTERNAL_TOPICS: [&str; 2] = ["__consumer_offsets", "__transaction_state"];

/// Creates or adopts the topic, and makes it what `owner` declares.
pub(super) fn apply(draft: &mut Draft, declared: NewTopic, owner: Owner) -> TopicResult {
    if INTERNAL_TOPICS.contains(&declared.name.as_str()) {
        return Err(Reason::InvalidName.because(format!(
            "{:?} is an internal topic, which no resource can own",
            declared.name
        )));
    }
    let Some(topic) = draft.topic_named(&declared.name).cloned() else {
        let mut placer = Placer::new(draft);
        return create(draft, &mut placer, declared, Some(owner), MAX_TOPIC_PARTITIONS);
    };
    if let Some(holder) = &topic.owner
        && (&holder.namespace, &holder.name) != (&owner.namespace, &owner.name)
    {
        return Err(owned(&topic, holder));
    }
    let mut warnings = check_config(&declared.config)?;
    check_replicas_stay(&topic, &declared)?;
    let (existing, factor) = (topic.partitions.len(), replication_factor(&topic));
    let mut added = Vec::new();
    if let Some(wanted) = declared.partitions.filter(|&n| i64::from(n) != existing as i64) {
        let mut placer = Placer::new(draft);
        let count = check_count(&placer, existing, wanted.into())?;
        check_factor(draft, &placer, factor as i64)?;
        added = placer.place(topic.partitions.iter().map(Partition::brokers), count, factor);
    }

    let (id, config, owner) = (topic.id, declared.config, Some(owner));
    let added = new_partitions(draft, &config, added);
    if topic.owner.is_none() {
        let dropped = topic.config.iter().filter(|(key, _)| !config.contains_key(*key));
        warnings.extend(dropped.map(|(key, value)| {
            format!("the adopted topic had {key:?} set to {value:?}, and now has the default")
        }));
    }
    if (&config, &owner) != (&topic.config, &topic.owner) {
        let minimum = min_in_sync(draft, &topic);
        draft.change(Change::ConfigureTopic { id, config, owner });
        clear_eligible(draft, id, minimum);
    }
    for (index, partition) in (existing as i32..).zip(added) {
        draft.change(Change::SetPartition(PartitionId { topic: id, index }, partition));
    }
    Ok(outcome(draft.topic(id).expect("it was not deleted"), warnings))
}

fn check_replicas_stay(topic: &Topic, declared: &NewTopic) -> Result<(), Refusal> {
    let factor = replication_factor(topic);
    match declared.replication_factor {
        _ if !declared.assignments.is_empty() => {
            Err(Reason::InvalidAssignment
                .because("the topic exists, and its replicas cannot be moved"))
        }
        Some(wanted) if i64::from(wanted) != factor as i64 => Err(Reason::InvalidReplicationFactor
            .because(format!(
                "the topic's replication factor is {factor} and cannot be changed to {wanted}: \
                 replicas cannot be added or removed"
            ))),
        _ => Ok(()),
    }
}

pub(super) fn release(draft: &mut Draft, id: TopicId, owner: &Owner, delete: bool) -> TopicResult {
    let Some(topic) = draft.topic(id).cloned() else {
        return Ok(TopicOutcome { id: Some(id), ..TopicOutcome::default() });
    };
    match &topic.owner {
        // The uid counts here: a late request of a predecessor must not delete a successor's topic.
        Some(holder) if holder != owner => return Err(owned(&topic, holder)),
        Some(_) if delete => draft.change(Change::DeleteTopic(id)),
        Some(_) => {
            draft.change(Change::ConfigureTopic { id, config: topic.config.clone(), owner: None });
        }
        // Already released. It is nobody's to delete, until a resource adopts it.
        None => {}
    }
    Ok(outcome(&topic, Vec::new()))
}

pub(super) fn delete(draft: &mut Draft, id: TopicId) -> TopicResult {
    let unknown = || Reason::UnknownTopic.because(format!("no topic has the id {id}"));
    let topic = draft.topic(id).ok_or_else(unknown)?;
    if let Some(holder) = &topic.owner {
        return Err(owned(topic, holder));
    }
    let deleted = outcome(topic, Vec::new());
    draft.change(Change::DeleteTopic(id));
    Ok(deleted)
}

/// Ends the topic's eligibilities if its minimum is no longer `previous_minimum` (KIP-966).
pub(super) fn clear_eligible(draft: &mut Draft, id: TopicId, previous_minimum: usize) {
    let topic = draft.topic(id).filter(|topic| min_in_sync(draft, topic) != previous_minimum);
    let ids = topic.into_iter().flat_map(|topic| topic.partitions_by_id().map(|(id, _)| id));
    for id in ids.collect::<Vec<_>>() {
        draft.edit(id, |edit| edit.clear_eligible());
    }
}

pub(super) fn outcome(topic: &Topic, warnings: Vec<String>) -> TopicOutcome {
    let count = |test: fn(&&Partition) -> bool| topic.partitions.iter().filter(test).count();
    TopicOutcome {
        id: Some(topic.id),
        partitions: topic.partitions.len(),
        replication_factor: replication_factor(topic),
        warnings,
        offline_partitions: count(|p| p.leader.is_none()),
        under_replicated_partitions: count(|p| p.in_sync.len() < p.replicas.len()),
    }
}

fn owned(topic: &Topic, Owner { namespace, name, .. }: &Owner) -> Refusal {
    Reason::Owned.because(format!(
        "the topic {:?} is owned by the StreamTopic {name:?} in namespace {namespace:?}",
        topic.name
    ))
}
