//! Taking what the owner declares about the cluster.

use millrace_cluster::settings::check_cluster_config;
use millrace_cluster::{Change, ClusterState, Spec};

use super::topics::clear_eligible;
use super::{Active, Effect};
use crate::draft::{Draft, label, min_in_sync, partitions};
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
    let spec = Spec { lost_volumes: draft.spec().lost_volumes.clone(), ..spec.clone() };
    if spec != *draft.spec() {
        let minimums: Vec<_> = draft.topics().map(|t| (t.id, min_in_sync(draft, t))).collect();
        draft.change(Change::SetSpec(spec));
        for (topic, minimum) in minimums {
            clear_eligible(draft, topic, minimum);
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

/// On Kubernetes a cluster of `size` keeps the brokers whose ids are below it.
fn check_shrinking(state: &ClusterState, size: u32) -> Result<(), Refusal> {
    for (topic, id, partition) in partitions(state) {
        if let Some(broker) = partition.brokers().find(|b| i64::from(b.0) >= i64::from(size)) {
            return Err(Reason::InvalidRequest.because(format!(
                "the cluster cannot shrink from {} brokers to {size}: broker {broker} holds {}, \
                 and replicas cannot be moved",
                state.spec().size,
                label(topic, id),
            )));
        }
    }
    Ok(())
}
