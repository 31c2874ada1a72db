//! Admitting broker processes, and founding the cluster with the first ones.

use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change, ClusterState, FormatLevel};

use super::ActiveCoordinator;
use super::fencing::set_status;
use crate::adoption::GAP;
use crate::draft::{Draft, partitions};
use crate::{BrokerIdentity, MAX_BROKERS, RegistrationRequest, Rejection, Response, lost};

/// A broker keeps asking. One that has stopped may since have been given another volume.
pub(super) const APPLICATION_LIFE: Duration = Duration::from_secs(10);
/// A producer id is a broker epoch and a counter, in 63 bits.
const MAX_BROKER_EPOCH: BrokerEpoch = BrokerEpoch(i32::MAX as i64);

impl ActiveCoordinator {
    pub(super) fn register(
        &mut self,
        now: Moment,
        request: RegistrationRequest,
    ) -> Result<Response, Rejection> {
        self.vet(&request).map_err(Rejection::Permanent)?;
        let RegistrationRequest {
            broker,
            image_position: copy,
            clean_shutdown_epoch: clean_epoch,
            has_lost_image: has_lost_copy,
            ..
        } = request;
        self.unheard.remove(&broker.incarnation);
        if let Some(recovery) = self.recovery_for(copy) {
            recovery.note(broker.id, broker.peer_address, Some(broker.volume), copy);
        } else if self.draft.id().is_none() && has_lost_copy {
            self.stranded = Some((broker.id, now));
        } else if self.draft.id().is_none() {
            self.applicants.insert(broker.id, (broker.clone(), now));
            self.found(now);
        }
        if let Some(what) = self.waiting_for() {
            return Err(Rejection::Retriable(what));
        }
        let id = broker.id;
        let epoch = match self.draft.broker(id) {
            Some(known) if known.incarnation == broker.incarnation => known.epoch,
            known if has_lost_copy && known.is_none_or(|known| known.volume != broker.volume) => {
                return Err(Rejection::Permanent(format!(
                    "the volume {} has lost its copy of the cluster state, and this cluster does \
                     not know it as the volume of broker {id}",
                    broker.volume
                )));
            }
            _ if self.draft.last_broker_epoch() >= MAX_BROKER_EPOCH => {
                return Err(Rejection::Permanent(
                    "the cluster has run out of broker epochs".to_owned(),
                ));
            }
            _ => {
                self.clear_the_way(&broker).map_err(Rejection::Retriable)?;
                if has_lost_copy && self.draft.brokers().count() == 1 {
                    self.allow_for_outdated_store();
                }
                admit(&mut self.draft, broker, clean_epoch)
            }
        };
        let cluster = self.draft.id().expect("the cluster waits for nothing, so it is founded");
        Ok(Response::Registered(BrokerIdentity { cluster, broker: id, epoch }))
    }

    /// The only broker has lost its copy, so nothing can show whether the store was restored from a
    /// backup. Raising the epochs keeps them above any that the logs hold.
    fn allow_for_outdated_store(&mut self) {
        let last_epoch = self.draft.last_broker_epoch().0;
        self.draft.change(Change::RaiseBrokerEpoch(BrokerEpoch(last_epoch + i64::from(GAP))));
        let before = ClusterState::clone(&self.draft);
        for (_, id, partition) in partitions(&before) {
            let mut raised = partition.clone();
            raised.leader_epoch.0 += GAP;
            raised.partition_epoch.0 += GAP;
            self.draft.change(Change::SetPartition(id, raised));
        }
        let warning = "the only broker's copy of the cluster state was corrupt or missing, and was \
                       replaced from the store: if the store was restored from a backup, later \
                       topics are missing, although their files are kept";
        self.warn(self.draft.next_sequence(), warning.to_owned());
    }

    /// Says what a new process has to wait for. Its volume may be a copy, so a lock on that proves
    /// nothing about the process that is registered.
    fn clear_the_way(&mut self, new: &BrokerRegistration) -> Result<(), String> {
        let Some(known) = self.draft.broker(new.id) else { return self.check_heard(new.id) };
        let (id, address) = (known.id, known.peer_address);
        let is_live = known.status == BrokerStatus::Live;
        if known.volume != new.volume && is_live {
            return Err(format!("broker {id} is live at {address}, on another volume"));
        }
        // Only one process can listen on an address.
        if address == new.peer_address {
            return Ok(());
        }
        if known.status != BrokerStatus::Dead && self.unheard.contains(&known.incarnation) {
            set_status(&mut self.draft, &[id], BrokerStatus::Dead);
        } else if is_live {
            return Err(format!(
                "broker {id} is live at {address}, on this volume or a copy of it"
            ));
        }
        self.check_heard(id)
    }

    /// A broker dials the addresses in the state, and gives them to its clients. So a broker at a
    /// new address gets no state that still counts on a process of some other coordinator's.
    fn check_heard(&self, applicant: BrokerId) -> Result<(), String> {
        let is_unheard = |broker: &&BrokerRegistration| {
            broker.id != applicant
                && broker.status != BrokerStatus::Dead
                && self.unheard.contains(&broker.incarnation)
        };
        match self.draft.brokers().find(is_unheard) {
            Some(broker) => Err(format!("the coordinator has not heard from broker {}", broker.id)),
            None => Ok(()),
        }
    }

    fn vet(&self, request: &RegistrationRequest) -> Result<(), String> {
        let BrokerRegistration { id, volume, max_format_level: max_format, .. } = request.broker;
        let format = self.draft.format_level();
        let is_known = self.draft.broker(id).is_some() || self.applicants.contains_key(&id);
        match self.draft.id().zip(request.cluster) {
            _ if id.0 < 0 => Err(format!("a broker's id cannot be negative, and this is {id}")),
            Some((ours, theirs)) if ours != theirs => Err(format!(
                "the volume of broker {id} belongs to cluster {theirs}, and this is cluster {ours}"
            )),
            _ if self.draft.is_volume_lost(volume) => Err(lost::refusal(id, volume)),
            _ if max_format < format => Err(format!(
                "the cluster's format level is {format}, and broker {id} supports only {max_format}"
            )),
            _ if !is_known
                && self.draft.brokers().count() + self.applicants.len() >= MAX_BROKERS =>
            {
                Err(format!("a cluster has at most {MAX_BROKERS} brokers"))
            }
            _ => Ok(()),
        }
    }

    /// Founds the cluster once every declared broker has shown an empty volume. They are admitted
    /// together, so that the first topic is spread over all of them.
    fn found(&mut self, now: Moment) {
        self.applicants.retain(|_, (_, asked)| now.since(*asked) < APPLICATION_LIFE);
        let size = self.draft.spec().broker_count as usize;
        // One that is about to be scaled away does not stand in for one that may hold a cluster.
        let counted = self
            .applicants
            .keys()
            .filter(|id| !self.draft.spec().has_ordinals || (id.0 as usize) < size);
        if size == 0 || counted.count() < size {
            return;
        }
        let applicants = std::mem::take(&mut self.applicants).into_values();
        let brokers: Vec<BrokerRegistration> = applicants.map(|(broker, _)| broker).collect();
        let format = brokers
            .iter()
            .map(|broker| broker.max_format_level)
            .fold(self.max_format_level, FormatLevel::min);
        tracing::info!(cluster = %self.claim.cluster, "founding the cluster");
        self.draft.change(Change::Bootstrap { id: self.claim.cluster, format });
        self.apply_declared_spec();
        for broker in brokers {
            admit(&mut self.draft, broker, None);
        }
    }
}

fn admit(
    draft: &mut Draft,
    broker: BrokerRegistration,
    clean_epoch: Option<BrokerEpoch>,
) -> BrokerEpoch {
    let (id, epoch) = (broker.id, draft.last_broker_epoch().next());
    let same_volume = draft.broker(id).filter(|previous| previous.volume == broker.volume);
    let was_clean = same_volume.map(|previous| Some(previous.epoch) == clean_epoch);
    tracing::info!(broker = %id, %epoch, address = %broker.peer_address, was_clean, "a broker registers");
    draft.change(Change::SetBroker(BrokerRegistration {
        epoch,
        status: BrokerStatus::Live,
        ..broker
    }));
    draft.edit_involving(&[id], |edit| match was_clean {
        Some(true) => edit.leave(id),
        Some(false) => edit.distrust(id),
        None => edit.forget(id),
    });
    epoch
}
