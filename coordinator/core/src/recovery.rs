//! Rebuilding the store from the brokers' copies, after it was lost or restored from a backup.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::{
    Broker, BrokerEpoch, BrokerId, BrokerStatus, Change, ClusterId, ClusterState, Delta,
    Incarnation, LeaderEpoch, Moment, Partition, PartitionEpoch, PartitionId, Position, Spec, Term,
    Topic,
};

use crate::draft::{Draft, partitions};
use crate::placement::members;
use crate::{MAX_BROKERS, Sighting};

const INSPECT_INTERVAL: Duration = Duration::from_secs(1);
/// Added to the term and every epoch. Numbers may have been handed out that no surviving copy
/// shows: a broker learns its epoch, and builds producer ids on it, before it gets the delta.
const GAP: i32 = 1000;

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    /// Each with the time of its next inspection.
    addresses: BTreeMap<BrokerId, (SocketAddr, Moment)>,
    /// Brokers that have shown a copy, and so must be heard, member or not.
    claimants: BTreeSet<BrokerId>,
    /// `None` is an empty volume.
    heard: BTreeMap<BrokerId, Option<Arc<ClusterState>>>,
}

pub(crate) enum Finding {
    WaitingFor(String),
    /// The copy that started this is gone, and the store knows all that the others do.
    StoreIsSound,
    Adopt(Arc<ClusterState>),
}

pub(crate) struct Adoption {
    pub(crate) state: ClusterState,
    pub(crate) superseded: Vec<Position>,
    pub(crate) warning: String,
}

impl Recovery {
    pub(crate) fn new(stored: &ClusterState) -> Recovery {
        let mut recovery = Recovery::default();
        recovery.learn_addresses(stored);
        recovery
    }

    /// A broker has made itself known, without its copy's contents.
    pub(crate) fn note(&mut self, broker: BrokerId, address: SocketAddr, copy: Option<Position>) {
        if self.addresses.len() >= MAX_BROKERS && !self.addresses.contains_key(&broker) {
            return;
        }
        if self.addresses.get(&broker).is_none_or(|&(known, _)| known != address) {
            self.addresses.insert(broker, (address, Moment::default()));
        }
        if copy.is_some() {
            self.claimants.insert(broker);
        }
        if self.heard.get(&broker).is_some_and(|had| had.as_ref().map(|s| s.position()) != copy) {
            self.heard.remove(&broker);
        }
    }

    pub(crate) fn handle_sighting(&mut self, sighting: Sighting) {
        let Sighting { broker, address, copy, snapshot, .. } = sighting;
        self.note(broker, address, copy);
        if self.addresses.contains_key(&broker) && copy == snapshot.as_ref().map(|s| s.position()) {
            // Most copies are the same, and one of them in memory is enough.
            let twin = self.copies().find(|known| Some(known.position()) == copy).cloned();
            snapshot.iter().for_each(|state| self.learn_addresses(state));
            self.heard.insert(broker, twin.or(snapshot));
        }
    }

    pub(crate) fn poll_inspections(&mut self, now: Moment) -> Vec<SocketAddr> {
        let unheard = self.addresses.iter_mut().filter(|(id, _)| !self.heard.contains_key(id));
        let due = unheard.map(|(_, entry)| entry).filter(|(_, due)| *due <= now);
        due.map(|(address, due)| {
            *due = now + INSPECT_INTERVAL;
            *address
        })
        .collect()
    }

    /// `declared` is the owner's latest word, which the store does not take during a recovery.
    pub(crate) fn finding(&self, stored: &ClusterState, declared: Option<&Spec>) -> Finding {
        let waiting =
            |what| Finding::WaitingFor(format!("recovery from the brokers' volumes {what}"));
        let mut clusters = BTreeMap::<ClusterId, Vec<i32>>::new();
        for (broker, copy) in &self.heard {
            if let Some(id) = copy.as_ref().and_then(|copy| copy.id()) {
                clusters.entry(id).or_default().push(broker.0);
            }
        }
        if clusters.len() > 1 {
            let each = clusters.iter().map(|(id, brokers)| format!("{id} on brokers {brokers:?}"));
            let each = each.collect::<Vec<_>>().join(", ");
            return waiting(format!("found several clusters ({each}): detach the wrong volumes"));
        }
        // On one line of history a later term has a later sequence too. Where a restored store
        // has started a second line, the longer one knows more.
        let newest =
            self.copies().max_by_key(|copy| (copy.position().sequence, copy.position().term));
        let mut expected = self.claimants.clone();
        expected.extend(witnesses(newest.map_or(stored, |newest| newest)));
        let unheard = expected.iter().filter(|broker| !self.heard.contains_key(broker));
        let unheard: Vec<_> = unheard.map(|broker| broker.0).collect();
        if !unheard.is_empty() {
            return waiting(format!("needs brokers {unheard:?}; an empty volume will do"));
        }
        // One stray volume of a smaller cluster must not pass for the whole of this one.
        let (heard, size) = (self.heard.len(), declared.unwrap_or(stored.spec()).size as usize);
        if stored.id().is_none() && size == 0 {
            return waiting("needs the cluster's spec".to_owned());
        }
        if stored.id().is_none() && heard < size {
            return waiting(format!("has heard {heard} of {size} brokers"));
        }
        match newest {
            Some(newest) if self.copies().any(|copy| !stored.descends_from(copy.position())) => {
                Finding::Adopt(newest.clone())
            }
            _ => Finding::StoreIsSound,
        }
    }

    /// The state that replaces `stored`: `newest`, in a new term and with every epoch raised.
    pub(crate) fn adopt(
        &self,
        stored: &ClusterState,
        newest: &ClusterState,
        holder: Incarnation,
        address: SocketAddr,
    ) -> Adoption {
        let forks = self.copies().filter(|copy| !newest.descends_from(copy.position()));
        let forks: Vec<&ClusterState> = forks.map(Arc::as_ref).collect();
        let lines = || forks.iter().copied().chain([stored, newest]);

        let mut draft = Draft::new(newest);
        draft.change(Change::SetCoordinatorAddress(address));
        let last_epoch = lines().map(|line| line.last_broker_epoch().0).fold(0, i64::max);
        draft.change(Change::RaiseBrokerEpoch(BrokerEpoch(last_epoch + i64::from(GAP))));
        forks.iter().for_each(|fork| graft(&mut draft, fork));
        let ids: Vec<PartitionId> = partitions(&draft).map(|(_, id, _)| id).collect();
        for id in ids {
            let mut partition = draft.partition(id).expect("it was just listed").clone();
            let versions = || lines().filter_map(|line| line.partition(id));
            let leader_epoch = versions().map(|p| p.leader_epoch.0).fold(0, i32::max);
            partition.leader_epoch = LeaderEpoch(leader_epoch + GAP);
            partition.epoch = PartitionEpoch(versions().map(|p| p.epoch.0).fold(0, i32::max) + GAP);
            if !forks.is_empty() {
                distrust_all(&mut partition, forks.iter().filter_map(|fork| fork.partition(id)));
            }
            draft.change(Change::SetPartition(id, partition));
        }

        let term = Term(lines().map(|line| line.position().term.0).fold(0, u64::max) + GAP as u64);
        let delta = Delta::new(newest.position(), term, holder, draft.take_changes());
        let mut warning = format!(
            "the store had lost changes, and was rebuilt from the brokers' copy at sequence {}",
            newest.position().sequence
        );
        if !forks.is_empty() {
            warning += "; the copies had diverged, so every leader is elected by its log";
        }
        Adoption {
            state: newest.apply(&delta).expect("the draft took these changes"),
            superseded: forks.iter().map(|fork| fork.position()).collect(),
            warning,
        }
    }

    fn copies(&self) -> impl Iterator<Item = &Arc<ClusterState>> {
        self.heard.values().flatten()
    }

    fn learn_addresses(&mut self, state: &ClusterState) {
        for broker in state.brokers() {
            self.addresses.entry(broker.id).or_insert((broker.peer_address, Moment::default()));
        }
    }
}

/// The brokers that may hold a newer copy than `state`: all but those scaled away.
fn witnesses(state: &ClusterState) -> impl Iterator<Item = BrokerId> {
    let live = state.brokers().filter(|broker| broker.status == BrokerStatus::Live);
    let holders = partitions(state).flat_map(|(_, _, partition)| partition.brokers());
    members(state).chain(live.map(|broker| broker.id)).chain(holders)
}

/// Adds the brokers, topics and partitions that only `fork` knows, so that no data is orphaned.
fn graft(draft: &mut Draft, fork: &ClusterState) {
    for broker in fork.brokers() {
        if draft.broker(broker.id).is_none() {
            // The other line may have given its epoch to another broker.
            let epoch = draft.last_broker_epoch().next();
            draft.change(Change::SetBroker(Broker { epoch, ..broker.clone() }));
        }
    }
    for topic in fork.topics() {
        if let Some(known) = draft.topic(topic.id).map(|known| known.partitions.len()) {
            for (id, partition) in topic.partitions_by_id().skip(known) {
                draft.change(Change::SetPartition(id, partition.clone()));
            }
        } else if !draft.is_deleted(topic.id) && draft.topic_named(&topic.name).is_none() {
            draft.change(Change::CreateTopic(Topic::clone(topic)));
        }
    }
}

/// Two lines of history may each have committed records without the other's in-sync replicas.
fn distrust_all<'a>(partition: &mut Partition, others: impl Iterator<Item = &'a Partition>) {
    let trusted = |p: &Partition| [&p.in_sync[..], &p.eligible, &p.last_known].concat();
    let known: Vec<_> = others.flat_map(trusted).chain(trusted(partition)).collect();
    partition.last_known = partition.brokers().filter(|broker| known.contains(broker)).collect();
    (partition.leader, partition.in_sync, partition.eligible) = (None, Vec::new(), Vec::new());
    partition.is_forked = true;
}
