//! Collects the brokers' metadata images after the store was lost or restored from a backup.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, Moment, VolumeId};
use millrace_metadata::{
    BrokerRegistration, BrokerStatus, ClusterSpec, ClusterState, MetadataPosition,
};

use crate::adoption::RecoveredImages;
use crate::broker_info::BrokerInfo;
use crate::limits::MAX_BROKERS;
use crate::queries::{members, partitions};

const INSPECT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    /// Each broker's address, and the time of its next inspection.
    addresses: BTreeMap<BrokerId, (SocketAddr, Moment)>,
    /// The volume that each broker last reported.
    volumes: BTreeMap<BrokerId, VolumeId>,
    /// The brokers that have reported an image. The recovery needs it even if they are not members.
    brokers_with_image: BTreeSet<BrokerId>,
    /// The images that have been fetched. `None` stands for an empty volume.
    images: BTreeMap<BrokerId, Option<Arc<ClusterState>>>,
    /// The brokers whose image was corrupt or missing. It may have been the newest.
    lost_images: BTreeSet<BrokerId>,
    /// The volumes that the store, any image or an administrator has declared lost. Their images
    /// are ignored.
    lost_volumes: BTreeSet<VolumeId>,
}

pub(crate) enum RecoveryStatus {
    WaitingFor(String),
    /// The image that started the recovery is gone, and the store has all that the others have.
    StoreIsCurrent,
    /// The store must be rebuilt from this state.
    Adopt(Arc<ClusterState>),
}

impl Recovery {
    pub(crate) fn new(stored: &ClusterState) -> Recovery {
        let mut recovery = Recovery::default();
        recovery.learn_from(stored);
        recovery
    }

    /// Records a broker and the position of its image, whose contents are not known yet.
    pub(crate) fn add_broker(
        &mut self,
        broker: BrokerId,
        address: SocketAddr,
        volume: Option<VolumeId>,
        image_position: Option<MetadataPosition>,
    ) {
        if self.addresses.len() >= MAX_BROKERS && !self.addresses.contains_key(&broker) {
            return;
        }
        if self.addresses.get(&broker).is_none_or(|&(known, _)| known != address) {
            self.addresses.insert(broker, (address, Moment::default()));
        }
        if let Some(volume) = volume {
            self.volumes.insert(broker, volume);
        }
        if image_position.is_some() {
            self.brokers_with_image.insert(broker);
        }
        if self.images.get(&broker).is_some_and(|fetched| position_of(fetched) != image_position) {
            self.images.remove(&broker);
        }
        self.discard_images_of_lost_volumes();
    }

    pub(crate) fn handle_broker_info(&mut self, info: BrokerInfo) {
        let BrokerInfo { broker, address, volume, image_position, snapshot, .. } = info;
        // An image names the volume that it was sent to.
        let volume = volume.or_else(|| Some(snapshot.as_ref()?.broker(broker)?.volume));
        self.add_broker(broker, address, volume, image_position);
        if !self.addresses.contains_key(&broker) || position_of(&snapshot) != image_position {
            return;
        }
        if let Some(image) = &snapshot {
            self.learn_from(image);
        }
        // Most images are identical, and one of them in memory is enough.
        let identical = self.fetched().find(|image| Some(image.position()) == image_position);
        self.images.insert(broker, identical.cloned().or(snapshot));
        if info.has_lost_image {
            self.lost_images.insert(broker);
        }
        self.discard_images_of_lost_volumes();
    }

    /// Stops waiting for these volumes. Nothing is written during a recovery, so the declaration
    /// is stored with the adopted state.
    pub(crate) fn declare_lost(&mut self, volumes: BTreeSet<VolumeId>) {
        self.lost_volumes.extend(volumes);
    }

    /// Returns the addresses of the brokers whose images must be requested now.
    pub(crate) fn poll_inspections(&mut self, now: Moment) -> Vec<SocketAddr> {
        let mut due = Vec::new();
        for (broker, (address, next_inspection)) in &mut self.addresses {
            if !self.images.contains_key(broker) && *next_inspection <= now {
                *next_inspection = now + INSPECT_INTERVAL;
                due.push(*address);
            }
        }
        due
    }

    /// `declared` is the latest declared spec, which is not stored during a recovery.
    pub(crate) fn status(
        &self,
        stored: &Arc<ClusterState>,
        declared: Option<&ClusterSpec>,
    ) -> RecoveryStatus {
        if let Some(obstacle) = self.obstacle(stored, declared) {
            let message = format!("recovery from the brokers' volumes {obstacle}");
            return RecoveryStatus::WaitingFor(message);
        }
        if let Some(newest) = self.newest()
            && self.fetched().any(|image| !stored.descends_from(image.position()))
        {
            return RecoveryStatus::Adopt(newest.clone());
        }
        // The image that started the recovery may be on a lost volume, and may have been acted on.
        if stored.id().is_some() && self.lost_volumes != stored.spec().lost_volumes {
            return RecoveryStatus::Adopt(stored.clone());
        }
        RecoveryStatus::StoreIsCurrent
    }

    pub(crate) fn recovered_images<'a>(
        &'a self,
        stored: &'a ClusterState,
        newest: &'a ClusterState,
    ) -> RecoveredImages<'a> {
        let images =
            self.images.iter().filter_map(|(&broker, image)| Some((broker, image.as_deref()?)));
        let forks = images.filter(|(_, image)| !newest.descends_from(image.position()));
        let is_image_missing = |broker: &&BrokerRegistration| {
            let is_emptied = self.images.get(&broker.id).is_some_and(Option::is_none)
                && (self.volumes.get(&broker.id) != Some(&broker.volume)
                    || self.lost_images.contains(&broker.id));
            // A volume that `newest` already has as lost has taken part in nothing since.
            (is_emptied || self.lost_volumes.contains(&broker.volume))
                && !newest.is_volume_lost(broker.volume)
        };
        RecoveredImages {
            stored,
            newest,
            forks: forks.collect(),
            lost_volumes: self.lost_volumes.clone(),
            missing_images: newest
                .brokers()
                .filter(is_image_missing)
                .map(|broker| broker.id)
                .collect(),
        }
    }

    /// Returns the volumes that the recovery is waiting for.
    pub(crate) fn awaited_volumes(&self, stored: &ClusterState) -> Vec<(BrokerId, VolumeId)> {
        let awaited =
            self.unfetched(stored).filter(|&broker| !self.is_declared_lost(stored, broker));
        awaited.filter_map(|broker| Some((broker, self.awaited_volume(stored, broker)?))).collect()
    }

    /// Returns the volumes of the brokers that have responded.
    pub(crate) fn volumes_in_use(&self) -> Vec<(BrokerId, VolumeId)> {
        let brokers = self.images.keys();
        brokers.filter_map(|&broker| Some((broker, *self.volumes.get(&broker)?))).collect()
    }

    /// Returns why the recovery cannot end yet, as the predicate of a sentence.
    fn obstacle(&self, stored: &ClusterState, declared: Option<&ClusterSpec>) -> Option<String> {
        let mut clusters = BTreeMap::<ClusterId, Vec<i32>>::new();
        for (broker, image) in &self.images {
            if let Some(id) = image.as_ref().and_then(|image| image.id()) {
                clusters.entry(id).or_default().push(broker.0);
            }
        }
        if clusters.len() > 1 {
            let list = clusters.iter().map(|(id, brokers)| format!("{id} on brokers {brokers:?}"));
            let list = list.collect::<Vec<_>>().join(", ");
            return Some(format!("found several clusters ({list}): detach the wrong volumes"));
        }
        let (lost, awaited): (Vec<_>, Vec<_>) =
            self.unfetched(stored).partition(|&broker| self.is_declared_lost(stored, broker));
        if !awaited.is_empty() {
            let awaited: Vec<_> = awaited.iter().map(|broker| broker.0).collect();
            return Some(format!("needs brokers {awaited:?}; an empty volume will do"));
        }
        if stored.id().is_some() {
            return None;
        }
        // One stray volume of a smaller cluster must not be taken for the whole of this cluster.
        let broker_count = declared.unwrap_or(stored.spec()).broker_count as usize;
        if broker_count == 0 {
            return Some("needs the cluster's spec".to_owned());
        }
        let accounted_for = self.images.len() + lost.len();
        (accounted_for < broker_count)
            .then(|| format!("has heard from {accounted_for} of {broker_count} brokers"))
    }

    /// Returns the brokers whose images are needed and have not been fetched.
    fn unfetched(&self, stored: &ClusterState) -> impl Iterator<Item = BrokerId> {
        let mut needed = self.brokers_with_image.clone();
        needed.extend(brokers_with_possibly_newer_image(self.newest_or(stored)));
        needed.into_iter().filter(|broker| !self.images.contains_key(broker))
    }

    fn is_declared_lost(&self, stored: &ClusterState, broker: BrokerId) -> bool {
        self.awaited_volume(stored, broker)
            .is_some_and(|volume| self.lost_volumes.contains(&volume))
    }

    /// Returns the volume that is missing while the broker has not responded. A lost volume that
    /// reappears does not stand in for the volume that has replaced it.
    fn awaited_volume(&self, stored: &ClusterState, broker: BrokerId) -> Option<VolumeId> {
        let reported = self.volumes.get(&broker).copied();
        let registered = self.newest_or(stored).broker(broker).map(|broker| broker.volume);
        reported
            .into_iter()
            .chain(registered)
            .min_by_key(|volume| self.lost_volumes.contains(volume))
    }

    /// Returns the image with the highest sequence number. Within one history, a later term has a
    /// higher sequence number too. If a restored store has started a second history, the longer of
    /// the two has more changes.
    fn newest(&self) -> Option<&Arc<ClusterState>> {
        self.fetched().max_by_key(|image| (image.position().sequence, image.position().term))
    }

    fn newest_or<'a>(&'a self, stored: &'a ClusterState) -> &'a ClusterState {
        self.newest().map_or(stored, |newest| newest)
    }

    fn fetched(&self) -> impl Iterator<Item = &Arc<ClusterState>> {
        self.images.values().flatten()
    }

    /// Takes the brokers' addresses and the lost volumes from a state.
    fn learn_from(&mut self, state: &ClusterState) {
        self.lost_volumes.extend(&state.spec().lost_volumes);
        for broker in state.brokers() {
            self.addresses.entry(broker.id).or_insert((broker.peer_address, Moment::default()));
        }
    }

    fn discard_images_of_lost_volumes(&mut self) {
        let is_lost = |volume| self.lost_volumes.contains(volume);
        self.images.retain(|broker, _| !self.volumes.get(broker).is_some_and(is_lost));
    }
}

fn position_of(image: &Option<Arc<ClusterState>>) -> Option<MetadataPosition> {
    image.as_ref().map(|image| image.position())
}

/// Returns all brokers of `state` but those that have been scaled away.
fn brokers_with_possibly_newer_image(state: &ClusterState) -> impl Iterator<Item = BrokerId> {
    let live = state.brokers().filter(|broker| broker.status == BrokerStatus::Live);
    let with_replicas = partitions(state).flat_map(|(_, _, partition)| partition.brokers());
    members(state).chain(live.map(|broker| broker.id)).chain(with_replicas)
}
