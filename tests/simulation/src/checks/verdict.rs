//! Decides whether a run has passed.

use crate::history::{Check, History, Place, Violation};
use crate::plan::Plan;
use crate::topics::TRANSACTIONS;

#[derive(Debug)]
pub(crate) enum Verdict {
    NothingLost,
    /// The faults went beyond the budget, and the coordinator reported all that was lost.
    LossReported,
    /// The faults went beyond the budget, and destroyed both the store and data on the volumes.
    StoreAndDataLost,
    /// The faults damaged the bucket, and the coordinator reported that.
    DamageReported,
    Failed(Vec<Violation>),
}

pub(crate) fn judge(plan: &Plan, history: &History, was_store_rolled_back: bool) -> Verdict {
    let mut violations = history.violations.clone();
    if violations.is_empty() && !history.is_erased {
        return if history.has_reported_damage {
            Verdict::DamageReported
        } else {
            Verdict::NothingLost
        };
    }
    if plan.is_within_budget() {
        return Verdict::Failed(violations);
    }
    if history.is_erased {
        return Verdict::StoreAndDataLost;
    }
    violations.retain(|violation| !is_explained_by_loss(history, violation));
    if violations.is_empty() {
        return Verdict::LossReported;
    }
    // A coordinator that has lost its store cannot know the extent of a loss, but it warns of the rebuild.
    if was_store_rolled_back && (history.was_store_rebuilt || !history.losses.is_empty()) {
        violations.retain(|violation| violation.check == Check::NotRecovered);
    }
    if violations.is_empty() { Verdict::StoreAndDataLost } else { Verdict::Failed(violations) }
}

/// A record may be missing or replaced only at an offset that a reported loss covers.
fn is_explained_by_loss(history: &History, violation: &Violation) -> bool {
    violation.check <= Check::Stuck
        && history.losses.iter().any(|(lost, offsets)| match violation.place {
            Place::Offset(partition, offset) => partition == *lost && offsets.contains(&offset),
            // A transaction's records and offsets also depend on its state.
            Place::Partition(partition) => [partition, TRANSACTIONS].contains(lost),
            Place::Cluster => true,
        })
}
