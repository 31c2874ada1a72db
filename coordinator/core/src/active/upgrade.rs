//! Finalizes an upgrade, and describes the versions in the cluster.

use millrace_ids::Moment;
use millrace_metadata::settings::key_min_level;
use millrace_metadata::{Change, RELEASE};

use super::ActiveCoordinator;
use crate::description::Versions;
use crate::request::{Rejection, Response};

impl ActiveCoordinator {
    /// Finalizes at an administrator's request, without waiting for brokers that are down.
    pub(super) fn finalize_on_request(&mut self) -> Result<Response, Rejection> {
        if !self.finalization.is_pending(&self.draft) {
            return Ok(Response::Done);
        }
        if let Some(outdated) = self.finalization.outdated_process(&self.draft) {
            return Err(Rejection::Permanent(format!(
                "the upgrade cannot be finalized: {outdated}"
            )));
        }
        self.finalize();
        Ok(Response::Done)
    }

    pub(super) fn finalize_if_due(&mut self, now: Moment) {
        if self.finalization.poll(now, &self.draft, self.claim.finalize_after) {
            self.finalize();
        }
    }

    pub(super) fn describe_versions(&self, now: Moment) -> Versions {
        let state = self.store.stored();
        let standbys = self.finalization.standby_versions().cloned();
        let mut versions = Versions {
            format_level: state.format_level(),
            max_format_level: self.finalization.max_level(),
            coordinator_versions: standbys.chain([RELEASE.to_owned()]).collect(),
            ..Versions::default()
        };
        if self.finalization.is_pending(state) {
            let declared_keys = self.claim.spec.iter().flat_map(|spec| spec.config.keys());
            let waiting =
                declared_keys.filter(|key| !state.format_level().allows(key_min_level(key)));
            versions.waiting_settings = waiting.cloned().collect();
            versions.finalize_blocker = self.finalization.blocker(state);
            versions.finalize_in = self.finalization.remaining(now, self.claim.finalize_after);
        }
        versions
    }

    fn finalize(&mut self) {
        let level = self.finalization.max_level();
        tracing::info!(%level, "finalizing the upgrade: a rollback is no longer possible");
        self.draft.apply(Change::RaiseFormatLevel(level));
        self.losses.store_unstored(&mut self.draft);
        self.apply_declared_spec();
    }
}
