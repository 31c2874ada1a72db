//! Keeps each loss of records in the status until the spec acknowledges it.

use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;
use millrace_crds::{LossStatus, LostRangeStatus};
use millrace_metadata::Loss;
use millrace_rpc::proto::DescribeResponse;

use crate::condition::Condition;
use crate::coordinator_client::CoordinatorClient;
use crate::report::PlannedEvent;

pub(crate) const NOT_ACKNOWLEDGED: &str = "LossNotAcknowledged";
/// A coordinator keeps this many losses. Beyond that it merges losses, and their earlier ids
/// disappear.
const MAX_LOSSES: usize = 64;

/// Acknowledges the losses that `acknowledged` names, and returns the cluster's description afterwards.
pub(super) async fn acknowledge(
    coordinator: &CoordinatorClient,
    acknowledged: &[String],
) -> Result<DescribeResponse, Condition> {
    let described = coordinator.describe().await?;
    let ids = described.losses.iter().map(|loss| loss.id.clone());
    let ids = Vec::from_iter(ids.filter(|id| acknowledged.contains(id)));
    // A coordinator that is recovering accepts no acknowledgement. A later pass repeats it.
    if ids.is_empty() || coordinator.acknowledge_losses(ids).await.is_err() {
        return Ok(described);
    }
    coordinator.describe().await
}

/// The status also keeps the losses that a coordinator has forgotten, which happens at format level
/// 1.
pub(super) fn status(
    before: &[LossStatus],
    reported: &[Loss],
    acknowledged: &[String],
) -> Vec<LossStatus> {
    let is_forgotten = |known: &&LossStatus| reported.iter().all(|loss| loss.id != known.id);
    let forgotten =
        before.iter().filter(is_forgotten).filter(|loss| !acknowledged.contains(&loss.id));
    let mut losses = Vec::from_iter(forgotten.cloned());
    while !losses.is_empty() && losses.len() + reported.len() > MAX_LOSSES {
        // A possible loss is dropped before a certain one.
        losses.remove(losses.iter().position(|loss| !loss.certain).unwrap_or(0));
    }
    losses.extend(reported.iter().map(describe));
    losses
}

fn describe(loss: &Loss) -> LossStatus {
    let ranges = loss.ranges.iter().map(|range| LostRangeStatus {
        topic: range.topic.clone(),
        partition: range.partition,
        first_offset: range.first_offset,
        last_offset: range.last_offset,
        message: range.message.clone(),
    });
    let time = Timestamp::from_millisecond(loss.time_ms).ok().filter(|_| loss.time_ms > 0);
    LossStatus {
        id: loss.id.clone(),
        certain: loss.is_certain,
        time: time.map(|time| format!("{time:.0}")),
        range_count: loss.range_count.into(),
        ranges: ranges.collect(),
    }
}

/// Only a certain loss stalls the cluster. A possible one is recorded whenever all replicas of a
/// partition crash.
pub(super) fn condition(losses: &[LossStatus]) -> Option<Condition> {
    let mut certain = losses.iter().filter(|loss| loss.certain);
    let first = certain.next()?;
    let others = match certain.count() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    let message = format!(
        "The cluster serves, but it has lost committed records; status.losses lists them. Produce \
         them again if you can, and then add {}{others} to spec.recovery.acknowledgedLosses. {}",
        first.id,
        summary(first)
    );
    Some(Condition::stalled(NOT_ACKNOWLEDGED, message))
}

/// An Event for each loss that the status did not have before this pass.
pub(super) fn events(before: &[LossStatus], after: &[LossStatus]) -> Vec<PlannedEvent> {
    let event = |loss: &LossStatus| PlannedEvent {
        type_: EventType::Warning,
        reason: if loss.certain { "RecordsLost" } else { "RecordsPossiblyLost" },
        note: format!("{}: {}", loss.id, summary(loss)),
    };
    after.iter().filter(|loss| before.iter().all(|known| known.id != loss.id)).map(event).collect()
}

fn summary(loss: &LossStatus) -> String {
    let first = loss.ranges.first().map_or("records were lost", |range| &range.message);
    format!("The first of {} ranges: {first}.", loss.range_count)
}
