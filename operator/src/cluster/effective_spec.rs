//! Decides the spec that a pass applies: the declared one, plus the access controls that it omits.

use millrace_crds::{Listener, StreamCluster};

use super::observed::Observed;
use super::omissions::{self, Exposure};
use super::sharing_record;
use crate::condition::Condition;

pub(super) struct EffectiveSpec {
    /// The resource, with the omitted access controls put back.
    pub cluster: StreamCluster,
    /// Who may reach the cluster. It is absent while the earlier exposure is unknown. The volumes
    /// may then be new, or may hold a secured cluster, so clients are kept away until the
    /// coordinator has read them.
    pub exposure: Option<Exposure>,
    /// The listeners that are in effect, if they differ from the declared ones.
    pub kept_listeners: Option<Vec<Listener>>,
    /// Asks for the omissions to be confirmed, if there are any.
    pub stall: Option<Condition>,
}

pub(super) fn plan(declared: &StreamCluster, observed: &Observed) -> EffectiveSpec {
    let previous = previous_exposure(declared, observed);
    let review = omissions::review(declared, previous.as_ref());
    let listeners = &review.cluster.spec.listeners;
    EffectiveSpec {
        kept_listeners: (*listeners != declared.spec.listeners).then(|| listeners.clone()),
        exposure: previous.is_some().then_some(review.exposure),
        stall: review.stall,
        cluster: review.cluster,
    }
}

/// The exposure that an edit is compared with.
fn previous_exposure(declared: &StreamCluster, observed: &Observed) -> Option<Exposure> {
    if let Some(exposure) =
        observed.remembered_exposure.clone().or_else(|| observed.record.exposure())
    {
        return Some(exposure);
    }
    // An operator of release 0.1 recorded only listeners, and only if the spec declared any.
    declared.status.as_ref()?.cluster_id.as_ref()?;
    let spec = sharing_record::recorded(observed.brokers.as_ref()?).unwrap_or_default();
    Some(Exposure::of(&spec))
}
