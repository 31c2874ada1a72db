//! The changes that Kafka's admin clients make to existing topics and to brokers.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::mirror::MIRRORED_CONFIG_KEYS;
use millrace_metadata::settings::{
    check_broker_config, describe_topic, is_internal_topic, is_list,
};
use millrace_metadata::{Change, Config, Topic};

use super::topics::{add_partitions, configure_topic, topic_outcome};
use super::validation::{
    check_assignments, check_can_compact, check_config, check_not_mirrored, check_partition_count,
    check_replication_factor, internal_topic_cannot, topic_is_owned, unknown_topic,
};
use crate::broker_reports::BrokerReports;
use crate::draft::Draft;
use crate::placement::ReplicaPlacer;
use crate::queries::is_live;
use crate::request::{
    AdminOutcome, AdminRejection, AdminResult, BrokerConfigEdit, ConfigEdit, Reason,
    TopicAlteration, TopicChange,
};

pub(crate) fn alter_topics(
    draft: &mut Draft,
    reports: &BrokerReports,
    alterations: Vec<TopicAlteration>,
    validate_only: bool,
) -> Vec<AdminResult> {
    let mut scratch = validate_only.then(|| Draft::new(draft));
    let draft = scratch.as_mut().unwrap_or(draft);
    let mut placer = None;
    let alter = |TopicAlteration { topic: id, change }| {
        let topic = draft.topic(id).cloned().ok_or_else(|| unknown_topic(id))?;
        match change {
            TopicChange::Configure { edits, replace } => {
                alter_topic_config(draft, reports, &topic, edits, replace)
            }
            TopicChange::AddPartitions { partitions, assignments } => {
                let placer = placer.get_or_insert_with(|| ReplicaPlacer::new(draft));
                create_partitions(draft, placer, &topic, partitions, assignments)
            }
        }
    };
    alterations.into_iter().map(alter).collect()
}

fn alter_topic_config(
    draft: &mut Draft,
    reports: &BrokerReports,
    topic: &Topic,
    edits: Vec<(String, ConfigEdit)>,
    replace: bool,
) -> AdminResult {
    let mut config = if replace { Config::new() } else { topic.config.clone() };
    for (key, edit) in edits {
        apply_edit(&draft.spec().config, &mut config, key, edit)?;
    }
    let warnings = check_config(draft, &config)?;
    let is_changed = |key: &str| config.get(key) != topic.config.get(key);
    if let Some(owner) = &topic.owner
        && let Some(key) = owner.config_keys.iter().find(|key| is_changed(key))
    {
        let clause = format!("which declares {key:?}: change it there");
        return Err(topic_is_owned(topic, owner).with_clause(&clause));
    }
    if let Some(key) = MIRRORED_CONFIG_KEYS.iter().find(|key| is_changed(key)) {
        check_not_mirrored(topic, &format!("change {key:?} at the source"))?;
    }
    if is_internal_topic(&topic.name) && is_changed("cleanup.policy") {
        return Err(internal_topic_cannot(topic, "have another cleanup.policy"));
    }
    check_can_compact(draft, reports, topic, &config)?;
    configure_topic(draft, topic, config, topic.owner.clone());
    Ok(topic_outcome(topic, warnings))
}

fn apply_edit(
    cluster_config: &Config,
    config: &mut Config,
    key: String,
    edit: ConfigEdit,
) -> Result<(), AdminRejection> {
    let value = match edit {
        ConfigEdit::Delete => {
            config.remove(&key);
            return Ok(());
        }
        ConfigEdit::Set(value) => value,
        ConfigEdit::Append(added) => {
            let mut list = effective_list(cluster_config, config, &key)?;
            list.extend(split_list(&added));
            let mut seen = BTreeSet::new();
            list.retain(|item| seen.insert(item.clone()));
            list.join(",")
        }
        ConfigEdit::Subtract(removed) => {
            let removed = split_list(&removed);
            let mut list = effective_list(cluster_config, config, &key)?;
            list.retain(|item| !removed.contains(item));
            list.join(",")
        }
    };
    config.insert(key, value);
    Ok(())
}

/// Returns the items of a list setting, which the topic may inherit from the cluster or the default.
fn effective_list(
    cluster_config: &Config,
    config: &Config,
    key: &str,
) -> Result<Vec<String>, AdminRejection> {
    let mut settings = describe_topic(cluster_config, config, 1).into_iter();
    match settings.find(|setting| setting.name == key) {
        Some(setting) if is_list(key) => Ok(split_list(&setting.value)),
        _ => Err(not_a_list(key)),
    }
}

fn split_list(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn not_a_list(key: &str) -> AdminRejection {
    Reason::InvalidConfig
        .with_message(format!("{key:?} is not a list, to append to or subtract from"))
}

pub(crate) fn alter_broker_config(
    draft: &mut Draft,
    request: BrokerConfigEdit,
    validate_only: bool,
) -> AdminResult {
    let current = draft.broker_config(request.broker);
    let mut config = if request.replace { Config::new() } else { current.clone() };
    for (key, edit) in request.edits {
        match edit {
            ConfigEdit::Set(value) => config.insert(key, value),
            ConfigEdit::Delete => config.remove(&key),
            ConfigEdit::Append(_) | ConfigEdit::Subtract(_) => return Err(not_a_list(&key)),
        };
    }
    let warnings =
        check_broker_config(&config).map_err(|error| Reason::InvalidConfig.with_message(error))?;
    if config != *current && !validate_only {
        draft.apply(Change::ConfigureBroker(request.broker, config));
    }
    Ok(AdminOutcome { warnings, ..AdminOutcome::default() })
}

/// Extends a topic to `total` partitions.
fn create_partitions(
    draft: &mut Draft,
    placer: &mut ReplicaPlacer,
    topic: &Topic,
    total: i32,
    assignments: Option<Vec<Vec<BrokerId>>>,
) -> AdminResult {
    if let Some(owner) = topic.owner.as_ref().filter(|owner| owner.declares_partitions) {
        let clause = "which declares its partitions: change them there";
        return Err(topic_is_owned(topic, owner).with_clause(clause));
    }
    if is_internal_topic(&topic.name) {
        return Err(internal_topic_cannot(topic, "have more partitions"));
    }
    check_not_mirrored(topic, "add partitions at the source")?;
    let existing = topic.partitions.len();
    let count = check_partition_count(placer, existing, total.into())?;
    if count == 0 {
        let message = format!("the topic has {existing} partitions already");
        return Err(Reason::InvalidPartitions.with_message(message));
    }
    let factor = topic.replication_factor();
    let is_pinned = assignments.is_some();
    let replicas = match assignments {
        Some(given) if given.len() != count => {
            let message = format!("{count} partitions are new, and {} are assigned", given.len());
            return Err(Reason::InvalidAssignment.with_message(message));
        }
        Some(given) => {
            check_assignments(draft, existing, &given, factor)?;
            for brokers in &given {
                placer.add_partition(brokers.iter().copied());
            }
            given
        }
        None => {
            check_replication_factor(draft, placer, factor as i64)?;
            placer.place(&topic.partitions, count, factor)
        }
    };
    add_partitions(draft, topic.id, replicas, is_pinned);
    Ok(topic_outcome(topic, Vec::new()))
}

/// Elects the preferred replica now, without the delay of an automatic transfer.
pub(crate) fn elect_preferred_leader(draft: &mut Draft, id: PartitionId) -> AdminResult {
    let unknown = || Reason::UnknownTopic.with_message(format!("there is no partition {id}"));
    let partition = draft.partition(id).ok_or_else(unknown)?;
    let preferred = partition.brokers().next().ok_or_else(unknown)?;
    if partition.leader == Some(preferred) {
        return Err(Reason::ElectionNotNeeded.with_message("the preferred replica leads already"));
    }
    if !partition.isr.contains(&preferred) || !is_live(draft, preferred) {
        let message = format!("the preferred replica, on broker {preferred}, is not in sync");
        return Err(Reason::PreferredUnavailable.with_message(message));
    }
    if draft.avoids(preferred) {
        let message =
            format!("the disk of the preferred replica, on broker {preferred}, has not recovered");
        return Err(Reason::PreferredUnavailable.with_message(message));
    }
    draft.edit_partition(id, |edit| edit.elect(preferred));
    Ok(AdminOutcome::default())
}
