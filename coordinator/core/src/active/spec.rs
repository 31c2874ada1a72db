//! Taking what the owner declares about the cluster.

use millrace_metadata::settings::{
    OmittedSetting, check_cluster_config, key_min_level, omitted_cluster_settings,
};
use millrace_metadata::{Change, ClusterSpec, ClusterState};

use super::topics::clear_eligible;
use super::{ActiveCoordinator, Effect, access};
use crate::draft::{Draft, partitions};
use crate::moves::wanted_factor;
use crate::{AdminRejection, MAX_BROKERS, Reason};

impl ActiveCoordinator {
    pub(super) fn declare(&mut self, spec: ClusterSpec) -> Result<Vec<String>, AdminRejection> {
        let warnings = match self.recovery {
            Some(_) => check(&spec)?,
            None => apply(&mut self.draft, &spec)?,
        };
        if self.claim.spec.as_ref() != Some(&spec) {
            self.log_omissions(&spec);
        }
        // Kept, because a recovery adopts whatever spec the brokers' copy has.
        self.claim.spec = Some(spec);
        Ok(warnings)
    }

    pub(super) fn apply_declared_spec(&mut self) {
        if let Some(spec) = &self.claim.spec
            && let Err(refusal) = apply(&mut self.draft, spec)
        {
            self.effects.push_back(Effect::SpecRejected(refusal));
        }
        self.claim.spec.iter().for_each(|spec| self.log_omissions(spec));
    }

    /// The stored settings that the declared spec omits, and that have kept their values.
    pub(super) fn omitted_settings(&self) -> Vec<OmittedSetting> {
        let declared = self.claim.spec.as_ref().filter(|_| self.recovery.is_none());
        declared.map_or_else(Vec::new, |spec| omitted_cluster_settings(self.ledger.stored(), spec))
    }

    /// Stores that the cluster is secured, so that ACLs outlast the listeners that authenticate.
    pub(super) fn store_security(&mut self) {
        let draft = &mut self.draft;
        let may_open = self.claim.spec.as_ref().is_some_and(|spec| spec.is_secured == Some(false));
        let is_secured =
            if may_open { draft.has_authenticating_listener() } else { draft.is_secured() };
        let is_secured = is_secured.then_some(true);
        if is_secured != draft.spec().is_secured
            && draft.format_level().allows(ClusterSpec::ACCESS_LEVEL)
        {
            draft.change(Change::SetSpec(ClusterSpec { is_secured, ..draft.spec().clone() }));
        }
    }

    pub(super) fn security_warning(&self) -> Option<String> {
        let state = self.ledger.stored();
        let warning = "no listener authenticates any more, but ACLs still apply, so clients are \
            denied: bring such a listener back, or confirm that the cluster is open to everyone \
            with the coordinator's flag --allow-unsecured";
        (state.is_secured() && !state.has_authenticating_listener()).then(|| warning.to_owned())
    }

    fn log_omissions(&self, declared: &ClusterSpec) {
        for omission in omitted_cluster_settings(&self.draft, declared) {
            tracing::warn!("{omission}");
        }
    }
}

fn apply(draft: &mut Draft, spec: &ClusterSpec) -> Result<Vec<String>, AdminRejection> {
    let warnings = check(spec)?;
    if spec.broker_count < draft.spec().broker_count {
        check_shrinking(draft, spec.broker_count)?;
    }
    let (stored, omissions) = (draft.spec(), omitted_cluster_settings(draft, spec));
    let (lost_volumes, is_secured) = (stored.lost_volumes.clone(), stored.is_secured);
    let mut spec = ClusterSpec { lost_volumes, is_secured, ..spec.clone() };
    spec.config.extend(omissions.into_iter().map(|omission| (omission.key, omission.kept)));
    if spec.exposure.is_empty() || !draft.format_level().allows(ClusterSpec::ACCESS_LEVEL) {
        spec.exposure.clone_from(&stored.exposure);
    }
    // The description names these. The spec is applied again when the level rises.
    spec.config.retain(|key, _| draft.format_level().allows(key_min_level(key)));
    if spec != *draft.spec() {
        let before = ClusterState::clone(draft);
        draft.change(Change::SetSpec(spec));
        access::follow_spec(draft, before.spec());
        before.topics().for_each(|topic| clear_eligible(draft, topic, &before.spec().config));
        if draft.spec().broker_count != before.spec().broker_count {
            for (_, id, _) in partitions(&before).filter(|(_, _, it)| it.is_pinned) {
                draft.edit(id, |edit| edit.set_pinned(false));
            }
        }
    }
    Ok(warnings)
}

fn check(spec: &ClusterSpec) -> Result<Vec<String>, AdminRejection> {
    if !(1..=MAX_BROKERS).contains(&(spec.broker_count as usize)) {
        return Err(Reason::InvalidRequest.because(format!(
            "a cluster has 1 to {MAX_BROKERS} brokers, not {}",
            spec.broker_count
        )));
    }
    check_cluster_config(&spec.config).map_err(|error| Reason::InvalidConfig.because(error))
}

fn check_shrinking(state: &ClusterState, size: u32) -> Result<(), AdminRejection> {
    for (topic, _, partition) in partitions(state) {
        let factor = wanted_factor(size, topic, partition);
        if factor > size as usize {
            return Err(Reason::InvalidRequest.because(format!(
                "the cluster cannot shrink from {} brokers to {size}: the topic {:?} has a \
                 replication factor of {factor}. Lower that first",
                state.spec().broker_count,
                topic.name,
            )));
        }
    }
    Ok(())
}
