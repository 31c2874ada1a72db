//! Hearing the brokers' copies, after the store was lost or restored from a backup.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, Moment, VolumeId};
use millrace_metadata::{
    BrokerRegistration, BrokerStatus, ClusterSpec, ClusterState, MetadataPosition,
};

use crate::adoption::Evidence;
use crate::draft::partitions;
use crate::placement::members;
use crate::{BrokerInfo, MAX_BROKERS};

const INSPECT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    /// Each with the time of its next inspection.
    addresses: BTreeMap<BrokerId, (SocketAddr, Moment)>,
    /// The one that each broker last showed.
    volumes: BTreeMap<BrokerId, VolumeId>,
    /// Brokers that have shown a copy, and so must be heard, member or not.
    claimants: BTreeSet<BrokerId>,
    /// `None` is an empty volume.
    heard: BTreeMap<BrokerId, Option<Arc<ClusterState>>>,
    /// Brokers whose copy was corrupt or missing. It may have been newer than any that is left.
    lost_copies: BTreeSet<BrokerId>,
    /// As the store, any copy or the owner says. None of them is among the heard.
    lost_volumes: BTreeSet<VolumeId>,
}

pub(crate) enum Finding {
    WaitingFor(String),
    /// The copy that started this is gone, and the store knows all that the others do.
    StoreIsSound,
    Adopt(Arc<ClusterState>),
}

impl Recovery {
    pub(crate) fn new(stored: &ClusterState) -> Recovery {
        let mut recovery = Recovery::default();
        recovery.learn_from(stored);
        recovery
    }

    /// A broker has made itself known, without its copy's contents.
    pub(crate) fn note(
        &mut self,
        broker: BrokerId,
        address: SocketAddr,
        volume: Option<VolumeId>,
        copy: Option<MetadataPosition>,
    ) {
        if self.addresses.len() >= MAX_BROKERS && !self.addresses.contains_key(&broker) {
            return;
        }
        if self.addresses.get(&broker).is_none_or(|&(known, _)| known != address) {
            self.addresses.insert(broker, (address, Moment::default()));
        }
        self.volumes.extend(volume.map(|volume| (broker, volume)));
        if copy.is_some() {
            self.claimants.insert(broker);
        }
        if self.heard.get(&broker).is_some_and(|had| had.as_ref().map(|s| s.position()) != copy) {
            self.heard.remove(&broker);
        }
        self.forget_lost_copies();
    }

    pub(crate) fn handle_broker_info(&mut self, sighting: BrokerInfo) {
        let BrokerInfo {
            broker,
            address,
            volume,
            image_position: copy,
            snapshot,
            has_lost_image: has_lost_copy,
            ..
        } = sighting;
        // A copy names the volume that it was sent to.
        let volume = volume.or_else(|| Some(snapshot.as_ref()?.broker(broker)?.volume));
        self.note(broker, address, volume, copy);
        if self.addresses.contains_key(&broker) && copy == snapshot.as_ref().map(|s| s.position()) {
            // Most copies are the same, and one of them in memory is enough.
            let twin = self.copies().find(|known| Some(known.position()) == copy).cloned();
            snapshot.iter().for_each(|state| self.learn_from(state));
            self.heard.insert(broker, twin.or(snapshot));
            self.lost_copies.extend(has_lost_copy.then_some(broker));
            self.forget_lost_copies();
        }
    }

    /// The adoption stores them, since nothing is written before it.
    pub(crate) fn give_up(&mut self, volumes: BTreeSet<VolumeId>) {
        self.lost_volumes.extend(volumes);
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
    pub(crate) fn finding(
        &self,
        stored: &Arc<ClusterState>,
        declared: Option<&ClusterSpec>,
    ) -> Finding {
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
        let (excused, awaited): (Vec<_>, Vec<_>) =
            self.unheard(stored).partition(|&broker| self.is_excused(stored, broker));
        if !awaited.is_empty() {
            let awaited: Vec<_> = awaited.iter().map(|broker| broker.0).collect();
            return waiting(format!("needs brokers {awaited:?}; an empty volume will do"));
        }
        // One stray volume of a smaller cluster must not pass for the whole of this one.
        let heard = self.heard.len() + excused.len();
        let size = declared.unwrap_or(stored.spec()).broker_count as usize;
        if stored.id().is_none() && size == 0 {
            return waiting("needs the cluster's spec".to_owned());
        }
        if stored.id().is_none() && heard < size {
            return waiting(format!("has heard {heard} of {size} brokers"));
        }
        match self.newest() {
            Some(newest) if self.copies().any(|copy| !stored.descends_from(copy.position())) => {
                Finding::Adopt(newest.clone())
            }
            // The copy that started this may be on a lost volume, and have been acted on.
            _ if stored.id().is_some() && self.lost_volumes != stored.spec().lost_volumes => {
                Finding::Adopt(stored.clone())
            }
            _ => Finding::StoreIsSound,
        }
    }

    pub(crate) fn evidence<'a>(
        &'a self,
        stored: &'a ClusterState,
        newest: &'a ClusterState,
    ) -> Evidence<'a> {
        let copies =
            self.heard.iter().filter_map(|(&broker, copy)| Some((broker, copy.as_deref()?)));
        let forks = copies.filter(|(_, copy)| !newest.descends_from(copy.position()));
        let is_gone = |broker: &&BrokerRegistration| {
            let is_emptied = self.heard.get(&broker.id).is_some_and(Option::is_none)
                && (self.volumes.get(&broker.id) != Some(&broker.volume)
                    || self.lost_copies.contains(&broker.id));
            // One that `newest` knows to be lost has had no part in anything since.
            (is_emptied || self.lost_volumes.contains(&broker.volume))
                && !newest.is_volume_lost(broker.volume)
        };
        Evidence {
            stored,
            newest,
            forks: forks.collect(),
            lost_volumes: self.lost_volumes.clone(),
            gone: newest.brokers().filter(is_gone).map(|broker| broker.id).collect(),
        }
    }

    pub(crate) fn volumes_awaited(&self, stored: &ClusterState) -> Vec<(BrokerId, VolumeId)> {
        let awaited = self.unheard(stored).filter(|&broker| !self.is_excused(stored, broker));
        awaited.filter_map(|broker| Some((broker, self.volume_of(stored, broker)?))).collect()
    }

    pub(crate) fn volumes_heard(&self) -> Vec<(BrokerId, VolumeId)> {
        self.heard
            .keys()
            .filter_map(|&broker| Some((broker, *self.volumes.get(&broker)?)))
            .collect()
    }

    fn unheard(&self, stored: &ClusterState) -> impl Iterator<Item = BrokerId> {
        let mut expected = self.claimants.clone();
        expected.extend(witnesses(self.newest().map_or(stored, |newest| newest)));
        expected.into_iter().filter(|broker| !self.heard.contains_key(broker))
    }

    fn is_excused(&self, stored: &ClusterState, broker: BrokerId) -> bool {
        self.volume_of(stored, broker).is_some_and(|volume| self.lost_volumes.contains(&volume))
    }

    /// The volume that is missed while the broker is unheard. One that is lost and shows up does
    /// not stand for the one that has replaced it.
    fn volume_of(&self, stored: &ClusterState, broker: BrokerId) -> Option<VolumeId> {
        let registered = self.newest().map_or(stored, |newest| newest).broker(broker);
        let known = [self.volumes.get(&broker).copied(), registered.map(|it| it.volume)];
        known.into_iter().flatten().min_by_key(|volume| self.lost_volumes.contains(volume))
    }

    /// On one line of history a later term has a later sequence too. Where a restored store has
    /// started a second line, the longer one knows more.
    fn newest(&self) -> Option<&Arc<ClusterState>> {
        self.copies().max_by_key(|copy| (copy.position().sequence, copy.position().term))
    }

    fn copies(&self) -> impl Iterator<Item = &Arc<ClusterState>> {
        self.heard.values().flatten()
    }

    fn learn_from(&mut self, state: &ClusterState) {
        self.lost_volumes.extend(&state.spec().lost_volumes);
        for broker in state.brokers() {
            self.addresses.entry(broker.id).or_insert((broker.peer_address, Moment::default()));
        }
    }

    fn forget_lost_copies(&mut self) {
        let is_lost = |volume| self.lost_volumes.contains(volume);
        self.heard.retain(|broker, _| !self.volumes.get(broker).is_some_and(is_lost));
    }
}

/// The brokers that may hold a newer copy than `state`: all but those scaled away.
fn witnesses(state: &ClusterState) -> impl Iterator<Item = BrokerId> {
    let live = state.brokers().filter(|broker| broker.status == BrokerStatus::Live);
    let holders = partitions(state).flat_map(|(_, _, partition)| partition.brokers());
    members(state).chain(live.map(|broker| broker.id)).chain(holders)
}
