//! Registers broker processes.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change, ClusterState};

use super::{ActiveCoordinator, Effect};
use crate::adoption::EPOCH_GAP;
use crate::draft::Draft;
use crate::fencing::set_broker_status;
use crate::limits::MAX_BROKERS;
use crate::lost_volumes::lost_volume_message;
use crate::queries::{partitions, predates_restore};
use crate::request::{BrokerIdentity, RegistrationRequest, Rejection, Response};
use crate::returned_volumes::{may_restore_replicas, restore_replicas};

/// A waiting broker repeats its request. One that has not done so for this long has stopped, and
/// may come back on another volume.
pub(super) const REQUEST_EXPIRY: Duration = Duration::from_secs(10);
/// A producer id consists of a broker epoch and a counter, and has 63 bits.
const MAX_BROKER_EPOCH: BrokerEpoch = BrokerEpoch(i32::MAX as i64);

impl ActiveCoordinator {
    pub(super) fn register(
        &mut self,
        now: Moment,
        request: RegistrationRequest,
    ) -> Result<Response, Rejection> {
        self.validate_registration(&request).map_err(Rejection::Permanent)?;
        let broker = &request.broker;
        let id = broker.id;
        self.unconfirmed_processes.remove(&broker.incarnation);
        if let Some(recovery) = self.recovery_for(request.image_position) {
            recovery.add_broker(
                id,
                broker.peer_address,
                Some(broker.volume),
                request.image_position,
            );
        } else if self.draft.id().is_none() && request.has_lost_image {
            self.orphaned_broker = Some((id, now));
            self.has_seen_empty_volumes = false;
        } else if self.draft.id().is_none() {
            self.bootstrap_brokers.insert(id, (broker.clone(), now));
            self.bootstrap_if_ready(now);
        }
        if let Some(obstacle) = self.waiting_for() {
            return Err(Rejection::Retriable(obstacle));
        }
        let epoch = match self.draft.broker(id) {
            Some(registered) if registered.incarnation == broker.incarnation => registered.epoch,
            _ => self.register_new_process(request)?,
        };
        let cluster = self.draft.id().expect("a cluster that waits for nothing is bootstrapped");
        Ok(Response::Registered(BrokerIdentity { cluster, broker: id, epoch }))
    }

    pub(super) fn expire_orphaned_broker(&mut self, now: Moment) {
        self.orphaned_broker
            .take_if(|(_, last_request)| now.since(*last_request) >= REQUEST_EXPIRY);
    }

    fn validate_registration(&self, request: &RegistrationRequest) -> Result<(), String> {
        let BrokerRegistration { id, volume, max_format_level, .. } = request.broker;
        if id.0 < 0 {
            return Err(format!("a broker's id cannot be negative, and this is {id}"));
        }
        if let Some((ours, theirs)) = self.draft.id().zip(request.cluster)
            && ours != theirs
        {
            return Err(format!(
                "the volume of broker {id} belongs to cluster {theirs}, and this is cluster {ours}"
            ));
        }
        if self.draft.is_volume_lost(volume) {
            return Err(lost_volume_message(id, volume));
        }
        if request.image_position.is_some_and(|image| predates_restore(&self.draft, image)) {
            return Err(format!(
                "the volume of broker {id} dates from before the cluster was restored from a backup. \
                 Set it aside, and replace it with an empty volume"
            ));
        }
        let level = self.draft.format_level();
        // An empty store has a level only because of the declared spec. A recovery replaces it.
        let starts_recovery = self.draft.id().is_none() && request.image_position.is_some();
        if max_format_level < level && !starts_recovery {
            return Err(format!(
                "the cluster's format level is {level}, and broker {id} supports only \
                 {max_format_level}"
            ));
        }
        let is_known = self.draft.broker(id).is_some() || self.bootstrap_brokers.contains_key(&id);
        if !is_known && self.draft.brokers().count() + self.bootstrap_brokers.len() >= MAX_BROKERS {
            return Err(format!("a cluster has at most {MAX_BROKERS} brokers"));
        }
        Ok(())
    }

    fn register_new_process(
        &mut self,
        request: RegistrationRequest,
    ) -> Result<BrokerEpoch, Rejection> {
        let BrokerRegistration { id, volume, .. } = request.broker;
        let is_registered_volume =
            self.draft.broker(id).is_some_and(|known| known.volume == volume);
        if request.has_lost_image && !is_registered_volume {
            return Err(Rejection::Permanent(format!(
                "the volume {volume} has lost its copy of the cluster state, and this cluster does \
                 not know it as the volume of broker {id}. Attach the volume that the broker last \
                 used. If that one is gone, set this one aside and replace it with an empty volume"
            )));
        }
        if self.draft.last_broker_epoch() >= MAX_BROKER_EPOCH {
            return Err(Rejection::Permanent(
                "the cluster has run out of broker epochs".to_owned(),
            ));
        }
        self.replace_previous_process(&request.broker).map_err(Rejection::Retriable)?;
        let returned_image = self.image_of_returned_volume(&request)?;
        if request.has_lost_image && self.draft.brokers().count() == 1 {
            self.allow_for_outdated_store();
        }
        let clean_shutdown_epoch = request.clean_shutdown_epoch;
        let epoch = admit(&mut self.draft, request.broker, clean_shutdown_epoch);
        if let Some(image) = returned_image {
            for partition in restore_replicas(&mut self.draft, id, &image, clean_shutdown_epoch) {
                self.log_elections.add_returned_replica(partition, id);
            }
        }
        Ok(epoch)
    }

    /// Returns the metadata image of a volume that may bring back a partition's last good replica.
    /// The broker has to wait until the image has been fetched.
    fn image_of_returned_volume(
        &mut self,
        request: &RegistrationRequest,
    ) -> Result<Option<Arc<ClusterState>>, Rejection> {
        if !may_restore_replicas(&self.draft, request) {
            return Ok(None);
        }
        let broker = &request.broker;
        if let Some(image) = self.returned_volumes.take_image(broker) {
            return Ok(Some(image));
        }
        self.effects.push_back(Effect::Inspect(broker.peer_address));
        Err(Rejection::Retriable(format!(
            "a partition may need the volume {}, so the coordinator first reads its metadata from {}",
            broker.volume, broker.peer_address
        )))
    }

    /// Increases all epochs after the only broker has lost its metadata image. Nothing can show
    /// whether the store was restored from a backup, and the epochs must exceed any in the logs.
    fn allow_for_outdated_store(&mut self) {
        let last_epoch = self.draft.last_broker_epoch().0;
        self.draft.apply(Change::RaiseBrokerEpoch(BrokerEpoch(last_epoch + i64::from(EPOCH_GAP))));
        let before = ClusterState::clone(&self.draft);
        for (_, id, partition) in partitions(&before) {
            let mut raised = partition.clone();
            raised.leader_epoch.0 = raised.leader_epoch.0.saturating_add(EPOCH_GAP);
            raised.partition_epoch.0 = raised.partition_epoch.0.saturating_add(EPOCH_GAP);
            self.draft.apply(Change::SetPartition(id, raised));
        }
        let warning = "the only broker's copy of the cluster state was corrupt or missing, and was \
                       replaced from the store: if the store was restored from a backup, later \
                       topics are missing, although their files are kept";
        self.warn(self.draft.next_sequence(), warning.to_owned());
    }

    /// Checks that a new process may replace the registered one, or returns what it must wait for.
    ///
    /// The new process's lock on its volume proves nothing, because the volume may be a clone.
    fn replace_previous_process(&mut self, new: &BrokerRegistration) -> Result<(), String> {
        let Some(previous) = self.draft.broker(new.id) else {
            return self.check_other_brokers_confirmed(new.id);
        };
        let BrokerRegistration { id, peer_address, status, .. } = *previous;
        if previous.volume != new.volume && status == BrokerStatus::Live {
            return Err(format!("broker {id} is live at {peer_address}, on another volume"));
        }
        // Only one process can listen on an address, so the previous one has ended.
        if peer_address == new.peer_address {
            return Ok(());
        }
        if status != BrokerStatus::Dead
            && self.unconfirmed_processes.contains(&previous.incarnation)
        {
            set_broker_status(&mut self.draft, &[id], BrokerStatus::Dead);
        } else if status == BrokerStatus::Live {
            return Err(format!(
                "broker {id} is live at {peer_address}, on this volume or a copy of it"
            ));
        }
        self.check_other_brokers_confirmed(id)
    }

    /// Checks that every other broker has contacted this coordinator or is dead.
    ///
    /// A broker dials the addresses in the cluster state, and gives them to its clients. So a broker
    /// at a new address must not get a state that relies on the processes of another coordinator.
    fn check_other_brokers_confirmed(&self, new_broker: BrokerId) -> Result<(), String> {
        let is_unconfirmed = |broker: &&BrokerRegistration| {
            broker.id != new_broker
                && broker.status != BrokerStatus::Dead
                && self.unconfirmed_processes.contains(&broker.incarnation)
        };
        match self.draft.brokers().find(is_unconfirmed) {
            Some(broker) => Err(format!("the coordinator has not heard from broker {}", broker.id)),
            None => Ok(()),
        }
    }
}

/// Registers a process under a new broker epoch, and removes the broker from every ISR.
pub(super) fn admit(
    draft: &mut Draft,
    broker: BrokerRegistration,
    clean_shutdown_epoch: Option<BrokerEpoch>,
) -> BrokerEpoch {
    let id = broker.id;
    let epoch = draft.last_broker_epoch().next();
    let previous_on_volume = draft.broker(id).filter(|previous| previous.volume == broker.volume);
    // This is `None` if the previous process used another volume, or if there was none.
    let was_clean = previous_on_volume.map(|previous| Some(previous.epoch) == clean_shutdown_epoch);
    tracing::info!(broker = %id, %epoch, address = %broker.peer_address, was_clean, "a broker registers");
    draft.apply(Change::SetBroker(BrokerRegistration {
        epoch,
        status: BrokerStatus::Live,
        ..broker
    }));
    draft.edit_partitions_relying_on(&[id], |edit| match was_clean {
        Some(true) => edit.remove_from_isr(id),
        Some(false) => edit.mark_unclean(id),
        None => edit.remove_candidate(id),
    });
    epoch
}
