//! The topics that StreamTopic resources declare and own.

use millrace_ids::TopicId;
use millrace_metadata::settings::{is_internal_topic, omitted_topic_settings};
use millrace_metadata::{Change, OwningResource};

use super::topics::{
    add_partitions, configure_topic, count_under_min_isr, create_topic, topic_outcome,
};
use super::validation::{
    check_can_compact, check_config, check_not_mirrored, check_partition_count,
    check_replication_factor, has_same_name, is_same_object, topic_is_owned,
};
use crate::broker_reports::BrokerReports;
use crate::draft::Draft;
use crate::limits::MAX_TOPIC_PARTITIONS;
use crate::placement::ReplicaPlacer;
use crate::request::{AdminOutcome, AdminResult, NewTopic, Reason};

/// Creates or adopts the topic, and makes it match what `owner` declares.
pub(crate) fn apply_topic(
    draft: &mut Draft,
    reports: &BrokerReports,
    declared: NewTopic,
    owner: OwningResource,
) -> AdminResult {
    if is_internal_topic(&declared.name) {
        return Err(Reason::InvalidName.with_message(format!(
            "{:?} is an internal topic, which no resource can own",
            declared.name
        )));
    }
    let mut owner = OwningResource {
        config_keys: declared.config.keys().cloned().collect(),
        declares_partitions: declared.partitions.is_some(),
        replication_factor: declared.replication_factor.map(i32::unsigned_abs),
        ..owner
    };
    let Some(topic) = draft.topic_by_name(&declared.name).cloned() else {
        let mut placer = ReplicaPlacer::new(draft);
        return create_topic(draft, &mut placer, declared, Some(owner), MAX_TOPIC_PARTITIONS);
    };
    if let Some(current_owner) = &topic.owner
        && !has_same_name(current_owner, &owner)
    {
        return Err(topic_is_owned(&topic, current_owner));
    }
    check_not_mirrored(&topic, "no resource can adopt it")?;
    let warnings = check_config(draft, &declared.config)?;
    if !declared.assignments.is_empty() {
        let message = "a resource cannot name a topic's brokers";
        return Err(Reason::InvalidAssignment.with_message(message));
    }
    let mut factor = topic.replication_factor();
    if let Some(declared_factor) = declared.replication_factor.map(i64::from)
        && declared_factor != factor as i64
    {
        factor = check_replication_factor(draft, &ReplicaPlacer::new(draft), declared_factor)?;
    }
    let mut added = Vec::new();
    if let Some(declared_count) = declared.partitions.map(i64::from)
        && declared_count != topic.partitions.len() as i64
    {
        let mut placer = ReplicaPlacer::new(draft);
        let count = check_partition_count(&placer, topic.partitions.len(), declared_count)?;
        check_replication_factor(draft, &placer, factor as i64)?;
        added = placer.place(&topic.partitions, count, factor);
    }

    // The resource resets only the settings that it used to declare.
    let mut config = topic.config.clone();
    if let Some(previous_owner) = &topic.owner {
        config.retain(|key, _| !previous_owner.config_keys.contains(key));
    }
    config.extend(declared.config);
    let omitted_settings =
        omitted_topic_settings(&draft.spec().config, &topic.config, &config, factor);
    for omitted in &omitted_settings {
        // The resource keeps the key, so that the next request reports the omission again.
        owner.config_keys.insert(omitted.key.clone());
        config.insert(omitted.key.clone(), omitted.kept.clone());
    }
    check_can_compact(draft, reports, &topic, &config)?;
    configure_topic(draft, &topic, config, Some(owner));
    add_partitions(draft, topic.id, added, false);
    let topic = draft.topic(topic.id).expect("the topic has only been configured");
    let under_min_isr_partitions = count_under_min_isr(draft, topic);
    Ok(AdminOutcome {
        omitted_settings,
        under_min_isr_partitions,
        ..topic_outcome(topic, warnings)
    })
}

/// Ends a resource's ownership of a topic, and deletes the topic if the resource asks for that.
pub(crate) fn release_topic(
    draft: &mut Draft,
    id: TopicId,
    owner: &OwningResource,
    delete: bool,
) -> AdminResult {
    let Some(topic) = draft.topic(id).cloned() else {
        return Ok(AdminOutcome { id: Some(id), ..AdminOutcome::default() });
    };
    match &topic.owner {
        // The uid must match too: a late request for a deleted resource must not delete the topic
        // of a new resource with the same name.
        Some(current_owner) if !is_same_object(current_owner, owner) => {
            return Err(topic_is_owned(&topic, current_owner));
        }
        Some(_) if delete => draft.apply(Change::DeleteTopic(id)),
        Some(_) => {
            draft.apply(Change::ConfigureTopic { id, config: topic.config.clone(), owner: None });
        }
        // The topic is released already. No resource may delete it without adopting it first.
        None => {}
    }
    Ok(topic_outcome(&topic, Vec::new()))
}
