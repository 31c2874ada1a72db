//! Starts a cluster on empty volumes, either empty or from the backup in its bucket.

use millrace_ids::{BrokerId, Moment};
use millrace_metadata::{Change, Delta, FormatLevel};

use super::registration::{REQUEST_EXPIRY, admit};
use super::spec::apply_spec;
use super::{ActiveCoordinator, Effect, Phase};
use crate::draft::Draft;
use crate::object_storage::{BootstrapSource, restore};

impl ActiveCoordinator {
    /// Bootstraps the cluster once every declared broker has shown an empty volume. The brokers are
    /// admitted together, so that the first topic is spread over all of them.
    pub(super) fn bootstrap_if_ready(&mut self, now: Moment) {
        if !self.have_brokers_started(now) {
            return;
        }
        self.has_seen_empty_volumes = true;
        if !matches!(self.bucket.bootstrap_source(&self.draft), BootstrapSource::Nothing) {
            return;
        }
        let brokers = std::mem::take(&mut self.bootstrap_brokers);
        let levels = brokers.values().map(|(broker, _)| broker.max_format_level);
        let format = levels.fold(self.finalization.max_level(), FormatLevel::min);
        tracing::info!(cluster = %self.claim.cluster, "bootstrapping the cluster");
        self.draft.apply(Change::Bootstrap { id: self.claim.cluster, format });
        self.apply_declared_spec();
        for (broker, _) in brokers.into_values() {
            admit(&mut self.draft, broker, None);
        }
    }

    /// Replaces the stored state with the backup's, and returns whether it has begun to.
    pub(super) fn restore_if_ready(&mut self, now: Moment) -> bool {
        if self.draft.id().is_some() || self.draft.has_changes() || !self.have_brokers_started(now)
        {
            return false;
        }
        let stored = self.store.stored().clone();
        let BootstrapSource::Backup(backup) = self.bucket.bootstrap_source(&stored) else {
            return false;
        };
        let brokers = std::mem::take(&mut self.bootstrap_brokers).into_values();
        let (mut draft, term) =
            restore(backup, &stored, brokers.map(|(broker, _)| broker).collect());
        draft.apply(Change::SetCoordinatorAddress(self.claim.address));
        if let Err(rejection) = apply_spec(&mut draft, stored.spec()) {
            self.effects.push_back(Effect::SpecRejected(rejection));
        }
        let delta = Delta::new(draft.position(), term, self.claim.holder, draft.take_changes());
        let state = backup.snapshot.apply(&delta).expect("the draft has applied the same changes");
        tracing::info!(cluster = ?state.id(), "restoring the cluster from its backup");
        self.draft = Draft::new(&state);
        self.store.replace(state, Vec::new());
        // Until this write succeeds, the stored state and the draft have different histories.
        self.phase = Phase::Claiming;
        true
    }

    /// Says what a cluster that is not bootstrapped waits for.
    pub(super) fn bootstrap_obstacle(&self) -> String {
        if let Some((broker, _)) = self.orphaned_broker {
            return format!(
                "broker {broker} has logs, but neither its volume nor the store has the cluster \
                 state: restore the store, or start a broker with another broker's volume of that \
                 cluster. Emptying the volume would discard its records"
            );
        }
        let started = self.bootstrap_brokers.len();
        match self.draft.spec().broker_count as usize {
            0 => "the cluster is bootstrapped once its spec is known".to_owned(),
            count if count <= started && self.draft.spec().object_storage.is_some() => {
                self.bucket.bootstrap_obstacle()
            }
            count => format!(
                "the cluster is bootstrapped once {count} brokers have started; {started} have"
            ),
        }
    }

    fn have_brokers_started(&mut self, now: Moment) -> bool {
        self.bootstrap_brokers
            .retain(|_, (_, last_request)| now.since(*last_request) < REQUEST_EXPIRY);
        let spec = self.draft.spec();
        let broker_count = spec.broker_count as usize;
        // A broker that is about to be scaled away does not stand in for a declared broker, whose
        // volume may hold a cluster.
        let is_declared = |id: &&BrokerId| !spec.has_ordinals || (id.0 as usize) < broker_count;
        broker_count > 0
            && self.bootstrap_brokers.keys().filter(is_declared).count() >= broker_count
    }
}
