//! Creating topics and partitions.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::BrokerId;
use millrace_metadata::settings::{
    ClusterSettings, TopicSettings, check_topic_config, check_topic_name, is_internal_topic,
};
use millrace_metadata::{
    Change, ClusterState, Config, OwningResource, Partition, ReplicaAssignment, Topic,
};

use super::topics::outcome;
use crate::draft::{Draft, is_live};
use crate::election::new_partition;
use crate::moves::INTERNAL_FACTOR;
use crate::placement::{Placer, members};
use crate::{
    AdminOutcome, AdminRejection, AdminResult, MAX_CLUSTER_PARTITIONS, MAX_TOPIC_PARTITIONS,
    NewTopic, Reason,
};

pub(super) fn create_all(
    draft: &mut Draft,
    topics: Vec<NewTopic>,
    validate_only: bool,
) -> Vec<AdminResult> {
    // Validating on a scratch draft lets each topic see the ones before it, as it would for real.
    let mut scratch = validate_only.then(|| Draft::new(draft));
    let draft = scratch.as_mut().unwrap_or(draft);
    let mut placer = Placer::new(draft);
    let limit = placer.partitions + MAX_TOPIC_PARTITIONS;
    let mut mentions = BTreeMap::<String, usize>::new();
    topics.iter().for_each(|topic| *mentions.entry(topic.name.clone()).or_default() += 1);
    let create_one = |topic: NewTopic| {
        if mentions[&topic.name] > 1 {
            return Err(Reason::InvalidRequest.because("the request names this topic twice"));
        }
        let room = limit - placer.partitions;
        let made = create(draft, &mut placer, topic, None, room)?;
        Ok(AdminOutcome { id: made.id.filter(|_| !validate_only), ..made })
    };
    topics.into_iter().map(create_one).collect()
}

/// `room` is how many more partitions the request may make.
pub(super) fn create(
    draft: &mut Draft,
    placer: &mut Placer,
    new: NewTopic,
    owner: Option<OwningResource>,
    room: usize,
) -> AdminResult {
    check_name(draft, &new.name)?;
    let new = if is_internal_topic(&new.name) { internal_topic(draft, new) } else { new };
    let warnings = check_config(&new.config)?;
    let defaults = ClusterSettings::resolve(draft.spec());
    let count = match new.assignments.len() {
        0 => new.partitions.unwrap_or(defaults.default_partitions).into(),
        count => count as i64,
    };
    let count = check_count(placer, 0, count)?;
    if count > room {
        return Err(Reason::InvalidPartitions
            .because(format!("one request makes at most {MAX_TOPIC_PARTITIONS} partitions")));
    }
    let is_pinned = !new.assignments.is_empty();
    let replicas = if new.assignments.is_empty() {
        let factor = new.replication_factor.unwrap_or(defaults.default_replication_factor);
        let factor = check_factor(draft, placer, factor.into())?;
        placer.place(std::iter::empty::<std::iter::Empty<_>>(), count, factor)
    } else {
        if new.partitions.is_some() || new.replication_factor.is_some() {
            return Err(Reason::InvalidRequest.because(
                "replica assignments cannot be given together with a partition count or a factor",
            ));
        }
        check_assignments(draft, 0, &new.assignments, new.assignments[0].len())?;
        new.assignments.iter().for_each(|brokers| placer.count(brokers.iter().copied()));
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
    let made = outcome(&topic, warnings);
    draft.change(Change::CreateTopic(topic));
    Ok(made)
}

/// Its layout is the same whoever asks for it. Small segments keep what a new leader must load short.
fn internal_topic(state: &ClusterState, asked: NewTopic) -> NewTopic {
    let config = [
        ("cleanup.policy", "compact"),
        ("compression.type", "producer"),
        ("segment.bytes", "16777216"),
    ];
    NewTopic {
        partitions: Some(50),
        replication_factor: Some(state.spec().broker_count.min(INTERNAL_FACTOR) as i32),
        config: config.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        assignments: Vec::new(),
        ..asked
    }
}

pub(super) fn new_partitions(
    draft: &Draft,
    config: &Config,
    replicas: Vec<Vec<BrokerId>>,
    is_pinned: bool,
) -> Vec<Partition> {
    let factor = replicas.first().map_or(0, Vec::len);
    let minimum = TopicSettings::resolve(&draft.spec().config, config, factor).min_isr;
    let assign = |broker| ReplicaAssignment { broker, assigned_at: draft.next_sequence() };
    let assigned = replicas.into_iter().map(|brokers| brokers.into_iter().map(assign).collect());
    assigned
        .map(|replicas| Partition { is_pinned, ..new_partition(draft, replicas, minimum) })
        .collect()
}

fn check_name(state: &ClusterState, name: &str) -> Result<(), AdminRejection> {
    check_topic_name(name).map_err(|error| Reason::InvalidName.because(error))?;
    if state.topic_by_name(name).is_some() {
        return Err(Reason::AlreadyExists.because(format!("the topic {name:?} already exists")));
    }
    // Kafka refuses these because its metrics would give both the same name.
    let fold = |byte| if byte == b'.' { b'_' } else { byte };
    let collides = |other: &str| {
        other.len() == name.len() && other.bytes().map(fold).eq(name.bytes().map(fold))
    };
    let rival = name.contains(['.', '_']).then(|| state.topics().find(|t| collides(&t.name)));
    match rival.flatten() {
        Some(rival) => Err(Reason::InvalidName.because(format!(
            "the name {name:?} collides with the topic {:?}: they differ only in '.' and '_'",
            rival.name
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_config(config: &Config) -> Result<Vec<String>, AdminRejection> {
    check_topic_config(config).map_err(|error| Reason::InvalidConfig.because(error))
}

/// How many partitions to add to the `existing` ones.
pub(super) fn check_count(
    placer: &Placer,
    existing: usize,
    wanted: i64,
) -> Result<usize, AdminRejection> {
    let refuse = |message| Err(Reason::InvalidPartitions.because(message));
    if !(1..=MAX_TOPIC_PARTITIONS as i64).contains(&wanted) {
        return refuse(format!("a topic has 1 to {MAX_TOPIC_PARTITIONS} partitions, not {wanted}"));
    }
    match (wanted as usize).checked_sub(existing) {
        None => refuse(format!(
            "the topic has {existing} partitions and cannot go down to {wanted}: \
             that would delete records"
        )),
        Some(added) if placer.partitions + added > MAX_CLUSTER_PARTITIONS => refuse(format!(
            "a cluster has at most {MAX_CLUSTER_PARTITIONS} partitions, and this one has {}",
            placer.partitions
        )),
        Some(added) => Ok(added),
    }
}

pub(super) fn check_factor(
    state: &ClusterState,
    placer: &Placer,
    factor: i64,
) -> Result<usize, AdminRejection> {
    let (size, registered) = (state.spec().broker_count, placer.brokers());
    if !(1..=i64::from(size)).contains(&factor) {
        return Err(Reason::InvalidReplicationFactor.because(format!(
            "the replication factor must be from 1 to the number of brokers, {size}, not {factor}"
        )));
    }
    if registered < factor as usize {
        return Err(Reason::AwaitingBrokers.because(format!(
            "a replication factor of {factor} needs as many brokers, and {registered} have registered"
        )));
    }
    if !placer.has_live_broker() {
        return Err(Reason::AwaitingBrokers.because("no broker is live"));
    }
    Ok(factor as usize)
}

/// Of the partitions from the index `first` on.
pub(super) fn check_assignments(
    state: &ClusterState,
    first: usize,
    assignments: &[Vec<BrokerId>],
    factor: usize,
) -> Result<(), AdminRejection> {
    let members: BTreeSet<_> = members(state).collect();
    for (index, brokers) in (first..).zip(assignments) {
        let fault = if !brokers.is_empty() && brokers.len() != factor {
            "has another number of replicas than partition 0".to_owned()
        } else if let Some(fault) = fault_of_replicas(&members, brokers) {
            fault
        } else if !brokers.iter().any(|&broker| is_live(state, broker)) {
            "names no live broker".to_owned()
        } else {
            continue;
        };
        return Err(Reason::InvalidAssignment.because(format!("partition {index} {fault}")));
    }
    Ok(())
}

pub(super) fn fault_of_replicas(
    members: &BTreeSet<BrokerId>,
    brokers: &[BrokerId],
) -> Option<String> {
    if brokers.is_empty() {
        Some("has no replicas".to_owned())
    } else if let Some(unknown) = brokers.iter().find(|broker| !members.contains(broker)) {
        Some(format!("names broker {unknown}, which is not in the cluster"))
    } else {
        (BTreeSet::from_iter(brokers).len() < brokers.len())
            .then(|| "names a broker twice".to_owned())
    }
}
