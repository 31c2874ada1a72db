//! Reports partition reassignments. The coordinator carries them out.

use kube::runtime::events::EventType;
use millrace_crds::MovesStatus;
use millrace_rpc::proto::DescribeResponse;

use super::workloads::ObservedWorkloads;
use crate::condition::Condition;
use crate::report::PlannedEvent;

pub(super) fn status(described: &DescribeResponse) -> Option<MovesStatus> {
    described.moves.as_ref().map(|moves| MovesStatus {
        moving: moves.moving.into(),
        remaining: moves.remaining.into(),
        remaining_bytes: moves.remaining_bytes.try_into().unwrap_or(i64::MAX),
        waiting: moves.is_waiting,
        message: moves.summary.clone(),
    })
}

/// The condition of a cluster that is otherwise healthy. A cluster that is only rebalancing is
/// ready.
pub(super) fn condition(workloads: &ObservedWorkloads, wanted: i32) -> Condition {
    let moves = workloads.described.as_ref().ok().and_then(|described| described.moves.as_ref());
    let progress = moves.map_or(String::new(), |moves| format!("; {}", moves.summary));
    match workloads.size() - wanted {
        ..=0 => {
            Condition::ready(format!("{0} of {0} brokers are ready{progress}.", workloads.size()))
        }
        leaving => Condition::waiting(
            "Draining",
            format!(
                "Emptying {leaving} of {} brokers before they are removed{progress}.",
                workloads.size()
            ),
        ),
    }
}

/// An Event marks the start of the moves, each halving of what is left, each obstacle and the end.
pub(super) fn event(
    before: Option<&MovesStatus>,
    after: Option<&MovesStatus>,
) -> Option<PlannedEvent> {
    let stage = |moves: &MovesStatus| (moves.remaining.checked_ilog2(), moves.waiting);
    if before.map(stage) == after.map(stage) {
        return None;
    }
    let (type_, reason, note) = match after {
        Some(moves) if moves.waiting => (EventType::Warning, "MoveWaiting", moves.message.as_str()),
        Some(moves) => (EventType::Normal, "MovingReplicas", moves.message.as_str()),
        None => (EventType::Normal, "ReplicasMoved", "no replica is left to move"),
    };
    Some(PlannedEvent { type_, reason, note: note.to_owned() })
}
