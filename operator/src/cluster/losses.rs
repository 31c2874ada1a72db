//! Keeps each loss of records in the status until the spec acknowledges it.

use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use kube::runtime::events::EventType;
use millrace_crds::{LossStatus, LostRangeStatus, StreamCluster};
use millrace_metadata::Loss;
use millrace_rpc::proto::DescribeResponse;

use crate::context::Context;
use crate::link::Link;
use crate::report;
use crate::verdict::Verdict;

pub(crate) const NOT_ACKNOWLEDGED: &str = "LossNotAcknowledged";
/// As many as a coordinator keeps. Past that it merges losses, and their earlier ids go.
const MAX_LOSSES: usize = 64;

/// Returns the cluster's description without the losses that `acknowledged` names.
pub(super) async fn acknowledge(
    link: &Link,
    acknowledged: &[String],
    described: DescribeResponse,
) -> Result<DescribeResponse, Verdict> {
    let ids = described.losses.iter().map(|loss| loss.id.clone());
    let ids = Vec::from_iter(ids.filter(|id| acknowledged.contains(id)));
    // A coordinator that is waiting takes no acknowledgement, and a later pass repeats it.
    if ids.is_empty() || link.acknowledge_losses(ids).await.is_err() {
        return Ok(described);
    }
    link.describe().await
}

/// The status also keeps what a coordinator has forgotten, as one does at format level 1.
pub(super) fn status(
    before: &[LossStatus],
    reported: &[Loss],
    acknowledged: &[String],
) -> Vec<LossStatus> {
    let is_forgotten = |known: &&LossStatus| reported.iter().all(|loss| loss.id != known.id);
    let forgotten = before.iter().filter(is_forgotten).filter(|it| !acknowledged.contains(&it.id));
    let mut losses = Vec::from_iter(forgotten.cloned());
    while !losses.is_empty() && losses.len() + reported.len() > MAX_LOSSES {
        // A possible loss makes room before a certain one does.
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

/// Only a certain loss stalls: every crash of all of a partition's replicas records a possible one.
pub(super) fn verdict(losses: &[LossStatus]) -> Option<Verdict> {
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
    Some(Verdict::stalled(NOT_ACKNOWLEDGED, message))
}

/// Publishes an Event for each loss that the status did not have before this pass.
pub(super) async fn announce(cluster: &StreamCluster, context: &Context, losses: &[LossStatus]) {
    let known = cluster.status.as_ref().map_or(&[][..], |status| &status.losses);
    for loss in losses.iter().filter(|loss| known.iter().all(|it| it.id != loss.id)) {
        let reason = if loss.certain { "RecordsLost" } else { "RecordsPossiblyLost" };
        let note = format!("{}: {}", loss.id, summary(loss));
        report::announce(context, cluster.object_ref(&()), EventType::Warning, reason, &note).await;
    }
}

fn summary(loss: &LossStatus) -> String {
    let first = loss.ranges.first().map_or("records were lost", |range| &range.message);
    format!("The first of {} ranges: {first}.", loss.range_count)
}
