//! The cluster's health, for the operator. It shows only what is stored.

use std::collections::{BTreeMap, BTreeSet};

use millrace_cluster::{BrokerId, ClusterState, Partition, Topic, VolumeId};

use super::topics::outcome;
use super::{Active, STORE_AWAY};
use crate::draft::{is_live, label, min_in_sync, partitions};
use crate::recovery::Finding;
use crate::{BrokerDescription, DataLoss, Description, lost};

const MAX_OFFLINE_WARNINGS: usize = 8;
/// As many as a StreamCluster's spec takes.
const MAX_AWAITED_LOSSES: usize = 1000;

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
        let doubts = self.doubts.iter().filter(|(from, ..)| *from <= state.position().sequence);
        let warnings = warnings.chain(doubts.map(|(_, first, count)| match count - 1 {
            0 => first.clone(),
            more => format!("{first}; so it was in {more} more elections"),
        }));
        let mut description = Description {
            cluster: state.id(),
            position: state.position(),
            size: state.spec().size,
            brokers: describe_brokers(state, waiting_for.as_ref()),
            warnings: (warnings.chain(offline_warnings(state)).chain(lost_warnings(state)))
                .chain(spare_warning(state))
                .collect(),
            awaited_volumes: self.awaited_volumes(),
            awaited_losses: self.awaited_losses(),
            pending_losses: self.log_elections.pending_losses(state),
            moves: self.moves.progress(state),
            mirrors: self.mirrors.describe(state),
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
        description.owned_users = (state.access().users())
            .filter_map(|(name, user)| Some((name.to_owned(), user.owner.clone()?)))
            .collect();
        description
    }

    fn awaited_volumes(&self) -> Vec<(BrokerId, VolumeId)> {
        let state = self.ledger.stored();
        if let Some(recovery) = &self.recovery {
            return recovery.volumes_awaited(state);
        }
        let offline = partitions(state).map(|(_, _, p)| p).filter(|p| p.leader.is_none());
        let awaited: BTreeSet<_> = offline.flat_map(|p| awaited_brokers(state, p)).collect();
        awaited.into_iter().filter_map(|id| Some((id, state.broker(id)?.volume))).collect()
    }

    fn awaited_losses(&self) -> Vec<DataLoss> {
        let state = self.ledger.stored();
        let stuck = partitions(state).filter(|&(_, id, partition)| {
            self.recovery.is_none() && self.log_elections.needs_consent(state, id, partition)
        });
        let losses = stuck.take(MAX_AWAITED_LOSSES).map(|(topic, id, partition)| DataLoss {
            topic: topic.name.to_string(),
            topic_id: Some(topic.id),
            partition: id.index,
            leader_epoch: partition.leader_epoch,
        });
        losses.collect()
    }
}

fn describe_brokers(state: &ClusterState, waiting_for: Option<&String>) -> Vec<BrokerDescription> {
    let mut lagging = BTreeMap::<BrokerId, usize>::new();
    let (mut held, mut blockers) = (BTreeMap::<BrokerId, usize>::new(), BTreeMap::new());
    for broker in partitions(state).flat_map(|(_, _, partition)| partition.brokers()) {
        *held.entry(broker).or_default() += 1;
    }
    for (topic, id, partition) in partitions(state).filter(|(_, _, p)| p.leader.is_some()) {
        partition.lagging().for_each(|b| *lagging.entry(b).or_default() += 1);
        // With every replica in sync there is nothing to wait for, whatever the restart costs.
        if let Some(behind) = partition.lagging().next()
            && partition.in_sync.len() <= min_in_sync(state, topic, partition)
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
        replicas: held.get(&broker.id).copied().unwrap_or(0),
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

/// Of a partition without a leader. Any eligible one would do; the last known must all return.
fn awaited_brokers(state: &ClusterState, partition: &Partition) -> Vec<BrokerId> {
    let Partition { eligible, last_known, .. } = partition;
    let candidates = if eligible.is_empty() { last_known } else { eligible };
    candidates.iter().copied().filter(|&broker| !is_live(state, broker)).collect()
}

fn why_offline(state: &ClusterState, partition: &Partition) -> String {
    let absent: Vec<_> = awaited_brokers(state, partition).iter().map(|broker| broker.0).collect();
    match absent.len() {
        1.. if partition.eligible.is_empty() => {
            format!("it waits for brokers {absent:?}, to compare logs")
        }
        1.. => format!("it waits for one of brokers {absent:?}"),
        _ if partition.last_known.is_empty() => {
            "every volume known to hold all of its committed records was replaced or lost"
                .to_owned()
        }
        _ if partition.is_forked => {
            "it waits for a log that holds all the others, which may have diverged".to_owned()
        }
        _ => "it waits for a sound log that holds what was committed".to_owned(),
    }
}

fn lost_warnings(state: &ClusterState) -> impl Iterator<Item = String> {
    let bereft = state.brokers().filter(|broker| state.is_lost(broker.volume));
    bereft.map(|broker| lost::refusal(broker.id, broker.volume))
}

fn spare_warning(state: &ClusterState) -> Option<String> {
    let has_no_spare = |topic: &Topic| {
        let thinnest = topic.partitions.iter().min_by_key(|it| it.factor());
        thinnest.is_some_and(|it| it.factor() <= min_in_sync(state, topic, it))
    };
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
