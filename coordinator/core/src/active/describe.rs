//! The cluster's health, for the operator. It shows only what is stored.

use std::collections::BTreeMap;

use millrace_cluster::{BrokerId, ClusterState, Partition, Topic};

use super::topics::outcome;
use super::{Active, STORE_AWAY};
use crate::draft::{is_live, label, min_in_sync, partitions, replication_factor};
use crate::recovery::Finding;
use crate::{BrokerDescription, Description};

const MAX_OFFLINE_WARNINGS: usize = 8;

impl Active {
    /// What must happen before anything can be decided.
    pub(super) fn waiting_for(&self) -> Option<String> {
        if let Some(recovery) = &self.recovery {
            return Some(match recovery.finding(self.ledger.stored(), self.claim.spec.as_ref()) {
                Finding::WaitingFor(what) => what,
                Finding::StoreIsSound | Finding::Adopt(_) => "recovery is ending".to_owned(),
            });
        }
        let (size, asked) = (self.draft.spec().size, self.applicants.len());
        self.draft.id().is_none().then(|| match size {
            0 => "the cluster is founded once its spec is known".to_owned(),
            _ => format!("the cluster is founded once {size} brokers have started; {asked} have"),
        })
    }

    pub(super) fn describe(&self) -> Description {
        let state = self.ledger.stored();
        let waiting_for = match self.waiting_for() {
            _ if !self.ledger.is_reachable => Some(STORE_AWAY.to_owned()),
            None if state.id().is_none() => Some("the cluster is being founded".to_owned()),
            waiting_for => waiting_for,
        };
        let is_stored = |(from, _): &&_| *from <= state.position().sequence;
        let warnings = self.warnings.iter().filter(is_stored).map(|(_, text)| text.clone());
        let mut description = Description {
            cluster: state.id(),
            position: state.position(),
            size: state.spec().size,
            brokers: describe_brokers(state, waiting_for.as_ref()),
            warnings: warnings.chain(offline_warnings(state)).chain(spare_warning(state)).collect(),
            waiting_for,
            ..Description::default()
        };
        for topic in state.topics() {
            let counts = outcome(topic, Vec::new());
            description.partitions += counts.partitions;
            description.offline_partitions += counts.offline_partitions;
            description.under_replicated_partitions += counts.under_replicated_partitions;
            if let Some(owner) = &topic.owner {
                description.owned_topics.push((topic.id, topic.name.to_string(), owner.clone()));
            }
        }
        description
    }
}

fn describe_brokers(state: &ClusterState, waiting_for: Option<&String>) -> Vec<BrokerDescription> {
    let mut lagging = BTreeMap::<BrokerId, usize>::new();
    let mut blockers = BTreeMap::new();
    for (topic, id, partition) in partitions(state).filter(|(_, _, p)| p.leader.is_some()) {
        let is_behind = |broker: &BrokerId| !partition.in_sync.contains(broker);
        partition.brokers().filter(is_behind).for_each(|b| *lagging.entry(b).or_default() += 1);
        // With every replica in sync there is nothing to wait for, whatever the restart costs.
        if let Some(behind) = partition.brokers().find(is_behind)
            && partition.in_sync.len() <= min_in_sync(state, topic)
        {
            for &broker in &partition.in_sync {
                blockers.entry(broker).or_insert_with(|| {
                    format!("{} needs it until broker {behind} is in sync", label(topic, id))
                });
            }
        }
    }
    let describe = |broker: &millrace_cluster::Broker| BrokerDescription {
        broker: broker.clone(),
        lagging_replicas: lagging.get(&broker.id).copied().unwrap_or(0),
        restart_blocker: waiting_for.or(blockers.get(&broker.id)).cloned(),
    };
    state.brokers().map(describe).collect()
}

fn offline_warnings(state: &ClusterState) -> impl Iterator<Item = String> {
    let offline = partitions(state).filter(|(_, _, partition)| partition.leader.is_none());
    offline.take(MAX_OFFLINE_WARNINGS).map(|(topic, id, partition)| {
        format!("{} has no leader: {}", label(topic, id), why_offline(state, partition))
    })
}

fn why_offline(state: &ClusterState, partition: &Partition) -> String {
    let absent = |list: &[BrokerId]| -> Vec<i32> {
        list.iter().filter(|&&broker| !is_live(state, broker)).map(|broker| broker.0).collect()
    };
    match (absent(&partition.eligible), absent(&partition.last_known)) {
        (any, _) if !any.is_empty() => format!("it waits for one of brokers {any:?}"),
        (_, all) if !all.is_empty() => format!("it waits for brokers {all:?}, to compare logs"),
        _ if partition.last_known.is_empty() => {
            "every volume that held all of its committed records was replaced".to_owned()
        }
        _ if partition.is_forked => {
            "it waits for a log that holds all the others, which may have diverged".to_owned()
        }
        _ => "it waits for a sound log that holds what was committed".to_owned(),
    }
}

fn spare_warning(state: &ClusterState) -> Option<String> {
    let has_no_spare = |topic: &Topic| replication_factor(topic) <= min_in_sync(state, topic);
    let tight = state.topics().filter(|topic| state.spec().size > 1 && has_no_spare(topic));
    let names: Vec<&str> = tight.map(|topic| &*topic.name).collect();
    let others = match names.len() {
        0 | 1 => String::new(),
        count => format!(" (and {} more)", count - 1),
    };
    let first = names.iter().min()?;
    Some(format!(
        "the topic {first:?}{others} has no replica to spare: restarting a broker interrupts it"
    ))
}
