//! Applies the spec that the StreamCluster or the command line declares.

use millrace_metadata::object_storage::{OBJECT_STORAGE_LEVEL, RestoreState};
use millrace_metadata::settings::{
    OmittedSetting, check_cluster_config, key_min_level, omitted_cluster_settings,
};
use millrace_metadata::{Change, ClusterSpec, ClusterState};

use super::{ActiveCoordinator, Effect};
use crate::admin::access::update_declared_quotas;
use crate::admin::topics::clear_elr_if_min_isr_changed;
use crate::admin::validation::check_needs_no_bucket;
use crate::draft::Draft;
use crate::limits::MAX_BROKERS;
use crate::placement::desired_replication_factor;
use crate::queries::partitions;
use crate::request::{AdminRejection, Reason};

impl ActiveCoordinator {
    /// Takes a new spec, and returns the warnings about it. During a recovery it is only validated.
    pub(super) fn declare_spec(
        &mut self,
        spec: ClusterSpec,
    ) -> Result<Vec<String>, AdminRejection> {
        let warnings = match self.recovery {
            Some(_) => validate_spec(&spec)?,
            None => apply_spec(&mut self.draft, &spec)?,
        };
        if self.claim.spec.as_ref() != Some(&spec) {
            self.log_omitted_settings(&spec);
        }
        // The spec is applied again after a recovery, which adopts whatever spec the images have.
        self.claim.spec = Some(spec);
        Ok(warnings)
    }

    pub(super) fn apply_declared_spec(&mut self) {
        let Some(spec) = &self.claim.spec else { return };
        if let Err(rejection) = apply_spec(&mut self.draft, spec) {
            self.effects.push_back(Effect::SpecRejected(rejection));
        }
        self.log_omitted_settings(spec);
    }

    /// Returns the stored settings that the declared spec omits, and that have kept their values.
    pub(super) fn omitted_settings(&self) -> Vec<OmittedSetting> {
        match &self.claim.spec {
            Some(spec) if self.recovery.is_none() => {
                omitted_cluster_settings(self.store.stored(), spec)
            }
            _ => Vec::new(),
        }
    }

    /// Stores that the cluster is secured, so that its ACLs still apply after the last listener that
    /// authenticates is gone.
    pub(super) fn update_secured_flag(&mut self) {
        let draft = &mut self.draft;
        let may_open = self.claim.spec.as_ref().is_some_and(|spec| spec.is_secured == Some(false));
        let is_secured =
            if may_open { draft.has_authenticating_listener() } else { draft.is_secured() };
        // The stored spec has either `Some(true)` or `None`.
        let is_secured = is_secured.then_some(true);
        if is_secured != draft.spec().is_secured
            && draft.format_level().allows(ClusterSpec::ACCESS_LEVEL)
        {
            draft.apply(Change::SetSpec(ClusterSpec { is_secured, ..draft.spec().clone() }));
        }
    }

    fn log_omitted_settings(&self, declared: &ClusterSpec) {
        for omitted in omitted_cluster_settings(&self.draft, declared) {
            tracing::warn!("{omitted}");
        }
    }
}

pub(super) fn apply_spec(
    draft: &mut Draft,
    declared: &ClusterSpec,
) -> Result<Vec<String>, AdminRejection> {
    let warnings = validate_spec(declared)?;
    if declared.broker_count < draft.spec().broker_count {
        check_can_shrink(draft, declared.broker_count)?;
    }
    if draft.id().is_none() {
        prepare_for_bucket(draft, declared);
    }
    let spec = spec_to_store(draft, declared);
    if spec == *draft.spec() {
        return Ok(warnings);
    }
    let before = ClusterState::clone(draft);
    draft.apply(Change::SetSpec(spec));
    update_declared_quotas(draft, before.spec());
    for topic in before.topics() {
        clear_elr_if_min_isr_changed(draft, topic, &before.spec().config);
    }
    if draft.spec().broker_count != before.spec().broker_count {
        for (_, id, _) in partitions(&before).filter(|(_, _, partition)| partition.is_pinned) {
            draft.edit_partition(id, |edit| edit.set_pinned(false));
        }
    }
    Ok(warnings)
}

/// Lets a cluster that is not bootstrapped store its bucket. The next coordinator would otherwise
/// bootstrap an empty cluster in place of a restore.
fn prepare_for_bucket(draft: &mut Draft, declared: &ClusterSpec) {
    if declared.object_storage.is_some() && !draft.format_level().allows(OBJECT_STORAGE_LEVEL) {
        draft.apply(Change::RaiseFormatLevel(OBJECT_STORAGE_LEVEL));
    }
    let [stored_url, declared_url] = [draft.spec(), declared]
        .map(|spec| spec.object_storage.as_ref().map(|storage| storage.url()));
    if draft.restore_state().has_seen_live_owner && stored_url != declared_url {
        draft.apply(Change::SetRestoreState(RestoreState::default()));
    }
}

/// Adds what a declaration cannot remove, and leaves out what the format level cannot store.
fn spec_to_store(state: &ClusterState, declared: &ClusterSpec) -> ClusterSpec {
    let stored = state.spec();
    let mut spec = ClusterSpec {
        lost_volumes: stored.lost_volumes.clone(),
        is_secured: stored.is_secured,
        ..declared.clone()
    };
    let omitted = omitted_cluster_settings(state, declared);
    spec.config.extend(omitted.into_iter().map(|setting| (setting.key, setting.kept)));
    if spec.exposure.is_empty() || !state.format_level().allows(ClusterSpec::ACCESS_LEVEL) {
        spec.exposure.clone_from(&stored.exposure);
    }
    spec.object_storage.take_if(|_| !state.format_level().allows(OBJECT_STORAGE_LEVEL));
    // The description lists these settings as waiting. The spec is applied again at finalization.
    spec.config.retain(|key, _| state.format_level().allows(key_min_level(key)));
    spec
}

/// Returns the warnings about a valid spec.
fn validate_spec(spec: &ClusterSpec) -> Result<Vec<String>, AdminRejection> {
    if !(1..=MAX_BROKERS).contains(&(spec.broker_count as usize)) {
        return Err(Reason::InvalidRequest.with_message(format!(
            "a cluster has 1 to {MAX_BROKERS} brokers, not {}",
            spec.broker_count
        )));
    }
    match &spec.object_storage {
        Some(storage) => {
            storage.check().map_err(|error| Reason::InvalidRequest.with_message(error))?
        }
        None => check_needs_no_bucket(&spec.config)?,
    }
    check_cluster_config(&spec.config).map_err(|error| Reason::InvalidConfig.with_message(error))
}

fn check_can_shrink(state: &ClusterState, broker_count: u32) -> Result<(), AdminRejection> {
    for (topic, _, partition) in partitions(state) {
        let factor = desired_replication_factor(broker_count, topic, partition);
        if factor > broker_count as usize {
            return Err(Reason::InvalidRequest.with_message(format!(
                "the cluster cannot shrink from {} brokers to {broker_count}: the topic {:?} has a \
                 replication factor of {factor}. Lower that first",
                state.spec().broker_count,
                topic.name,
            )));
        }
    }
    Ok(())
}
