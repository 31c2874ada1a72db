//! Starts a recovery of the store, and ends it with the state that the brokers' images give.

use millrace_ids::{MetadataSequence, Moment};
use millrace_metadata::MetadataPosition;

use super::{ActiveCoordinator, Effect, Phase};
use crate::adoption::adopt;
use crate::draft::Draft;
use crate::object_storage::BucketMonitor;
use crate::recovery::{Recovery, RecoveryStatus};
use crate::request::Rejection;

impl ActiveCoordinator {
    /// Returns the recovery in progress. An image that is not in the store's history starts one.
    pub(super) fn recovery_for(
        &mut self,
        image: Option<MetadataPosition>,
    ) -> Option<&mut Recovery> {
        let is_unknown = image.is_some_and(|image| self.store.history().is_unknown(image));
        // A late response to an inspection must not undo the adoption that is being written.
        if is_unknown && self.recovery.is_none() && !self.store.is_replacing() {
            self.start_recovery();
        }
        self.recovery.as_mut()
    }

    pub(super) fn advance_recovery(&mut self, now: Moment) {
        let Some(mut recovery) = self.recovery.take() else { return };
        let stored = self.store.stored().clone();
        match recovery.status(&stored, self.claim.spec.as_ref()) {
            RecoveryStatus::WaitingFor(_) => {
                let addresses = recovery.poll_inspections(now);
                self.effects.extend(addresses.into_iter().map(Effect::Inspect));
                self.recovery = Some(recovery);
                return;
            }
            RecoveryStatus::StoreIsCurrent => self.publish(now),
            RecoveryStatus::Adopt(newest) => {
                let images = recovery.recovered_images(&stored, &newest);
                let adoption = adopt(&images, self.claim.holder, self.claim.address);
                self.warn(MetadataSequence::default(), adoption.warning);
                self.draft = Draft::new(&adoption.state);
                self.unconfirmed_processes =
                    self.draft.brokers().map(|broker| broker.incarnation).collect();
                self.store.replace(adoption.state, adoption.superseded);
                // Until this write succeeds, the stored state and the draft have different histories.
                self.phase = Phase::Claiming;
            }
        }
        self.apply_declared_spec();
    }

    /// Discards everything that was decided or planned on the basis of the outdated store.
    fn start_recovery(&mut self) {
        tracing::warn!("a broker's metadata image is not in the store's history: recovering");
        self.recovery = Some(Recovery::new(self.store.stored()));
        self.draft = Draft::new(self.store.latest());
        self.log_elections = Default::default();
        self.leader_transfers = Default::default();
        self.moves = Default::default();
        self.disks = Default::default();
        self.broker_reports = Default::default();
        self.deleted_topics = Default::default();
        self.returned_volumes = Default::default();
        self.fencing.health.clear();
        self.bootstrap_brokers.clear();
        self.has_seen_empty_volumes = false;
        if self.bucket.job().is_some() {
            self.effects.push_back(Effect::UseBucket(None));
        }
        self.bucket = BucketMonitor::new(std::mem::take(&mut self.bucket.confirmation));
        self.effects.push_back(Effect::Publish(None));
        for deferred in std::mem::take(&mut self.deferred_replies) {
            self.reply(
                deferred.request,
                Err(Rejection::Retriable("recovery has begun".to_owned())),
            );
        }
    }
}
