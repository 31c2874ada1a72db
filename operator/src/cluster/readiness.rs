//! Combines all that a complete pass has found into the cluster's one condition.

use millrace_crds::LossStatus;

use super::workloads::ObservedWorkloads;
use super::{faults, health, images, moves};
use crate::condition::{Condition, State};
use crate::confirmation;

/// What the stages are still waiting for, or are stalled by.
#[derive(Default)]
pub(super) struct Pending {
    pub restart: Option<Condition>,
    pub resize: Option<Condition>,
    /// Whether the cluster was closed to clients so recently that some nodes may still block them.
    pub is_opening: bool,
    /// A sentence about the first address that cannot be advertised yet.
    pub address: Option<String>,
    /// Why the workloads keep their pod templates.
    pub image_hold: Option<Condition>,
}

pub(super) fn condition(
    workloads: &ObservedWorkloads,
    wanted_replicas: i32,
    losses: &[LossStatus],
    pending: Pending,
) -> Condition {
    let mut condition = (pending.restart)
        .or_else(|| health::check(workloads))
        .unwrap_or_else(|| moves::condition(workloads, wanted_replicas));
    match pending.resize {
        Some(Condition { state: State::Stalled, reason, message }) => {
            let message =
                format!("{message} The rest of the spec is applied. {}", condition.message);
            condition = Condition::stalled(reason, message);
        }
        Some(resizing) if condition.state == State::Ready => condition = resizing,
        _ => {}
    }
    if condition.state == State::Ready {
        let opening = "Waiting for the Services and NetworkPolicies to reach the nodes.";
        if let Some(message) = pending.is_opening.then(|| opening.to_owned()).or(pending.address) {
            condition = Condition::waiting("AwaitingAddresses", message);
        }
    }
    if let Ok(described) = &workloads.described {
        condition = faults::explain(condition, described, losses)
            .behind(confirmation::omitted_settings(&described.omitted_settings));
    }
    match pending.image_hold {
        Some(hold) => images::explain(hold, condition),
        None => images::find_too_old(workloads).unwrap_or(condition),
    }
}
