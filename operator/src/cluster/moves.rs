//! Tells the owner of replicas that move. The coordinator moves them.

use kube::Resource;
use kube::runtime::events::EventType;
use millrace_crds::{MovesStatus, StreamCluster};
use millrace_rpc::proto::DescribeResponse;

use super::Survey;
use crate::context::Context;
use crate::report;
use crate::verdict::Verdict;

pub(super) fn status(described: &DescribeResponse) -> Option<MovesStatus> {
    described.moves.as_ref().map(|it| MovesStatus {
        moving: it.moving.into(),
        remaining: it.remaining.into(),
        remaining_bytes: it.remaining_bytes.try_into().unwrap_or(i64::MAX),
        waiting: it.is_waiting,
        message: it.summary.clone(),
    })
}

/// Of a cluster that is otherwise well. Balancing is no reason not to be ready.
pub(super) fn verdict(survey: &Survey, wanted: i32) -> Verdict {
    let moves = survey.described.as_ref().ok().and_then(|it| it.moves.as_ref());
    let progress = moves.map_or(String::new(), |it| format!("; {}", it.summary));
    match survey.size() - wanted {
        ..=0 => Verdict::ready(format!("{0} of {0} brokers are ready{progress}.", survey.size())),
        leaving => Verdict::waiting(
            "Draining",
            format!("Emptying {leaving} of {} brokers before they go{progress}.", survey.size()),
        ),
    }
}

/// An Event marks the start, each halving, each obstacle and the end.
pub(super) async fn announce(cluster: &StreamCluster, context: &Context, now: Option<MovesStatus>) {
    let stage = |it: &MovesStatus| (it.remaining.checked_ilog2(), it.waiting);
    if cluster.status.as_ref().and_then(|it| it.moves.as_ref()).map(stage)
        == now.as_ref().map(stage)
    {
        return;
    }
    let (kind, reason, note) = match &now {
        Some(it) if it.waiting => (EventType::Warning, "MoveWaiting", it.message.as_str()),
        Some(it) => (EventType::Normal, "MovingReplicas", it.message.as_str()),
        None => (EventType::Normal, "ReplicasMoved", "no replica is left to move"),
    };
    report::announce(context, cluster.object_ref(&()), kind, reason, note).await;
}
