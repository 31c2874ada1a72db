//! Taking what the owner declares about the cluster.

use millrace_cluster::settings::{check_cluster_config, key_min_level};
use millrace_cluster::{Change, ClusterState, Spec};

use super::topics::clear_eligible;
use super::{Active, Effect, access};
use crate::draft::{Draft, partitions};
use crate::moves::wanted_factor;
use crate::{MAX_BROKERS, Reason, Refusal};

impl Active {
    pub(super) fn declare(&mut self, spec: Spec) -> Result<Vec<String>, Refusal> {
        let warnings = match self.recovery {
            Some(_) => check(&spec)?,
            None => apply(&mut self.draft, &spec)?,
        };
        // Kept, because a recovery adopts whatever spec the brokers' copy has.
        self.claim.spec = Some(spec);
        Ok(warnings)
    }

    pub(super) fn apply_declared_spec(&mut self) {
        if let Some(spec) = &self.claim.spec
            && let Err(refusal) = apply(&mut self.draft, spec)
        {
            self.effects.push_back(Effect::SpecRefused(refusal));
        }
    }
}

fn apply(draft: &mut Draft, spec: &Spec) -> Result<Vec<String>, Refusal> {
    let warnings = check(spec)?;
    if spec.size < draft.spec().size {
        check_shrinking(draft, spec.size)?;
    }
    let mut spec = Spec { lost_volumes: draft.spec().lost_volumes.clone(), ..spec.clone() };
    // The description names these. The spec is applied again when the level rises.
    spec.config.retain(|key, _| draft.format_level().allows(key_min_level(key)));
    if spec != *draft.spec() {
        let before = ClusterState::clone(draft);
        draft.change(Change::SetSpec(spec));
        access::follow_spec(draft, before.spec());
        before.topics().for_each(|topic| clear_eligible(draft, topic, &before.spec().config));
        if draft.spec().size != before.spec().size {
            for (_, id, _) in partitions(&before).filter(|(_, _, it)| it.is_pinned) {
                draft.edit(id, |edit| edit.set_pinned(false));
            }
        }
    }
    Ok(warnings)
}

fn check(spec: &Spec) -> Result<Vec<String>, Refusal> {
    if !(1..=MAX_BROKERS).contains(&(spec.size as usize)) {
        return Err(Reason::InvalidRequest
            .because(format!("a cluster has 1 to {MAX_BROKERS} brokers, not {}", spec.size)));
    }
    check_cluster_config(&spec.config).map_err(|error| Reason::InvalidConfig.because(error))
}

fn check_shrinking(state: &ClusterState, size: u32) -> Result<(), Refusal> {
    for (topic, _, partition) in partitions(state) {
        let factor = wanted_factor(size, topic, partition);
        if factor > size as usize {
            return Err(Reason::InvalidRequest.because(format!(
                "the cluster cannot shrink from {} brokers to {size}: the topic {:?} has a \
                 replication factor of {factor}. Lower that first",
                state.spec().size,
                topic.name,
            )));
        }
    }
    Ok(())
}
