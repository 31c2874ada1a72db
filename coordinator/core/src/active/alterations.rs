//! What Kafka's admin clients may change in a topic that exists, or in a broker.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::mirror::MIRRORED_CONFIG_KEYS;
use millrace_metadata::settings::{
    check_broker_config, describe_topic, is_internal_topic, is_list,
};
use millrace_metadata::{Change, Config, Partition, Topic};

use super::mirrors;
use super::new_topics::{check_assignments, check_config, check_count, check_factor};
use super::topics::{add_partitions, configure, internal, outcome, owned};
use crate::draft::{Draft, is_live};
use crate::placement::Placer;
use crate::{
    AdminOutcome, AdminRejection, AdminResult, BrokerConfigEdit, ConfigEdit, Reason,
    TopicAlteration, TopicChange,
};

pub(super) fn alter_all(
    draft: &mut Draft,
    alterations: Vec<TopicAlteration>,
    validate_only: bool,
) -> Vec<AdminResult> {
    let mut scratch = validate_only.then(|| Draft::new(draft));
    let draft = scratch.as_mut().unwrap_or(draft);
    let mut placer = None;
    let alter = |TopicAlteration { topic: id, change }| {
        let unknown = || Reason::UnknownTopic.because(format!("no topic has the id {id}"));
        let topic = draft.topic(id).cloned().ok_or_else(unknown)?;
        match change {
            TopicChange::Configure { edits, replace } => reconfigure(draft, &topic, edits, replace),
            TopicChange::AddPartitions { partitions, assignments } => {
                let placer = placer.get_or_insert_with(|| Placer::new(draft));
                grow(draft, placer, &topic, partitions, assignments)
            }
        }
    };
    alterations.into_iter().map(alter).collect()
}

fn reconfigure(
    draft: &mut Draft,
    topic: &Topic,
    edits: Vec<(String, ConfigEdit)>,
    replace: bool,
) -> AdminResult {
    let mut config = if replace { Config::new() } else { topic.config.clone() };
    for (key, edit) in edits {
        let items = |text: &str| -> Vec<String> {
            text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
        };
        let present = || {
            let mut all = describe_topic(&draft.spec().config, &config, 1).into_iter();
            let found = all.find(|setting| setting.name == key).filter(|_| is_list(&key));
            found.map(|it| items(&it.value)).ok_or_else(|| not_a_list(&key))
        };
        let value = match edit {
            ConfigEdit::Set(value) => Some(value),
            ConfigEdit::Delete => None,
            ConfigEdit::Append(more) => {
                let (mut list, mut seen) = ([present()?, items(&more)].concat(), BTreeSet::new());
                list.retain(|item| seen.insert(item.clone()));
                Some(list.join(","))
            }
            ConfigEdit::Subtract(fewer) => {
                let (mut list, fewer) = (present()?, items(&fewer));
                list.retain(|item| !fewer.contains(item));
                Some(list.join(","))
            }
        };
        match value {
            Some(value) => config.insert(key, value),
            None => config.remove(&key),
        };
    }
    let warnings = check_config(&config)?;
    let differs = |key: &str| config.get(key) != topic.config.get(key);
    if let Some(owner) = &topic.owner
        && let Some(key) = owner.config_keys.iter().find(|key| differs(key))
    {
        return Err(owned(topic, owner).and(&format!("which declares {key:?}: change it there")));
    }
    if let Some(key) = MIRRORED_CONFIG_KEYS.iter().find(|key| differs(key)) {
        mirrors::check_free(topic, &format!("change {key:?} at the source"))?;
    }
    if is_internal_topic(&topic.name) && differs("cleanup.policy") {
        return Err(internal(topic, "have another cleanup.policy"));
    }
    configure(draft, topic, config, topic.owner.clone());
    Ok(outcome(topic, warnings))
}

pub(super) fn configure_broker(
    draft: &mut Draft,
    asked: BrokerConfigEdit,
    validate_only: bool,
) -> AdminResult {
    let present = draft.broker_config(asked.broker);
    let mut config = if asked.replace { Config::new() } else { present.clone() };
    for (key, edit) in asked.edits {
        match edit {
            ConfigEdit::Set(value) => config.insert(key, value),
            ConfigEdit::Delete => config.remove(&key),
            ConfigEdit::Append(_) | ConfigEdit::Subtract(_) => return Err(not_a_list(&key)),
        };
    }
    let warnings = check_broker_config(&config).map_err(|it| Reason::InvalidConfig.because(it))?;
    if config != *present && !validate_only {
        draft.change(Change::ConfigureBroker(asked.broker, config));
    }
    Ok(AdminOutcome { warnings, ..AdminOutcome::default() })
}

fn not_a_list(key: &str) -> AdminRejection {
    Reason::InvalidConfig.because(format!("{key:?} is not a list, to append to or subtract from"))
}

fn grow(
    draft: &mut Draft,
    placer: &mut Placer,
    topic: &Topic,
    wanted: i32,
    assignments: Option<Vec<Vec<BrokerId>>>,
) -> AdminResult {
    if let Some(owner) = topic.owner.as_ref().filter(|owner| owner.declares_partitions) {
        return Err(owned(topic, owner).and("which declares its partitions: change them there"));
    } else if is_internal_topic(&topic.name) {
        return Err(internal(topic, "have more partitions"));
    }
    mirrors::check_free(topic, "add partitions at the source")?;
    let (existing, factor) = (topic.partitions.len(), topic.replication_factor());
    let is_pinned = assignments.is_some();
    let count = check_count(placer, existing, wanted.into())?;
    let added = match assignments {
        _ if count == 0 => {
            let message = format!("the topic has {existing} partitions already");
            return Err(Reason::InvalidPartitions.because(message));
        }
        Some(given) if given.len() != count => {
            let message = format!("{count} partitions are new, and {} are assigned", given.len());
            return Err(Reason::InvalidAssignment.because(message));
        }
        Some(given) => {
            check_assignments(draft, existing, &given, factor)?;
            given.iter().for_each(|brokers| placer.count(brokers.iter().copied()));
            given
        }
        None => {
            check_factor(draft, placer, factor as i64)?;
            placer.place(topic.partitions.iter().map(Partition::brokers), count, factor)
        }
    };
    add_partitions(draft, topic.id, added, is_pinned);
    Ok(outcome(topic, Vec::new()))
}

/// Moves the leadership to the preferred replica now, rather than when that is due.
pub(super) fn elect_preferred(draft: &mut Draft, id: PartitionId) -> AdminResult {
    let unknown = || Reason::UnknownTopic.because(format!("there is no partition {id}"));
    let partition = draft.partition(id).ok_or_else(unknown)?;
    let preferred = partition.brokers().next().ok_or_else(unknown)?;
    if partition.leader == Some(preferred) {
        return Err(Reason::ElectionNotNeeded.because("the preferred replica leads already"));
    } else if !partition.isr.contains(&preferred) || !is_live(draft, preferred) {
        let message = format!("the preferred replica, on broker {preferred}, is not in sync");
        return Err(Reason::PreferredUnavailable.because(message));
    } else if draft.avoids(preferred) {
        let message =
            format!("the disk of the preferred replica, on broker {preferred}, has not recovered");
        return Err(Reason::PreferredUnavailable.because(message));
    }
    draft.edit(id, |edit| edit.elect(preferred));
    Ok(AdminOutcome::default())
}
