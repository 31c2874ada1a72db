//! Sends `spec.recovery` to the coordinator, and tells the administrator what to write there.

use millrace_crds::{DataLoss, Recovery};
use millrace_ids::{TopicId, VolumeId};
use millrace_rpc::proto::{self, DescribeResponse, RecoverRequest};

use crate::condition::{Condition, State};
use crate::coordinator_client::CoordinatorClient;

/// Returns the coordinator's rejection, if there is one. An empty `spec.recovery` is sent too,
/// since it withdraws a loss that was accepted and has not happened yet.
pub(super) async fn submit(
    coordinator: &CoordinatorClient,
    recovery: &Recovery,
) -> Option<Condition> {
    let rejection = coordinator.recover(request(recovery)).await.err()?;
    let message = format!("spec.recovery is not applied: {}. Remove the entry.", rejection.message);
    (rejection.state == State::Stalled).then(|| Condition::stalled(rejection.reason, message))
}

/// The schema admits only ids that parse.
fn request(recovery: &Recovery) -> RecoverRequest {
    let volume = |id: &String| Some(id.parse::<VolumeId>().ok()?.into());
    let loss = |loss: &DataLoss| {
        let topic_id = loss.topic_id.as_deref().map(str::parse::<TopicId>).transpose().ok()?;
        Some(proto::DataLoss {
            topic: loss.topic.clone(),
            topic_id: topic_id.map(Into::into),
            partition: loss.partition,
            leader_epoch: loss.leader_epoch,
        })
    };
    RecoverRequest {
        lost_volumes: recovery.lost_volumes.iter().filter_map(volume).collect(),
        accepted_losses: recovery.accept_data_loss.iter().filter_map(loss).collect(),
    }
}

/// The overrides that the coordinator is waiting for, which go into `status.recovery`.
pub(super) fn awaited(described: &DescribeResponse) -> Recovery {
    let loss = |loss: &proto::DataLoss| DataLoss {
        topic: loss.topic.clone(),
        topic_id: loss.topic_id.map(|id| TopicId::from(id).to_string()),
        partition: loss.partition,
        leader_epoch: loss.leader_epoch,
    };
    Recovery {
        lost_volumes: awaited_volumes(described).map(|(_, id)| id.to_string()).collect(),
        accept_data_loss: described.awaited_losses.iter().map(loss).collect(),
        acknowledged_losses: Vec::new(),
    }
}

/// Adds what the administrator can do about the wait to the condition of a cluster that is not
/// ready.
pub(super) fn advise(condition: Condition, described: &DescribeResponse) -> Condition {
    if let Some(first) = described.awaited_losses.first() {
        let (index, topic) = (first.partition, &first.topic);
        let others = match described.awaited_losses.len() - 1 {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        let message = format!(
            "Partition {index} of {topic:?}{others} can get a leader only at the risk of losing \
             committed records; status.warnings says why. To accept that, copy \
             status.recovery.acceptDataLoss to spec.recovery."
        );
        return Condition::stalled("DataLossNotAccepted", message);
    }
    let volumes = awaited_volumes(described).map(|(broker, id)| format!("{id} (broker {broker})"));
    let volumes = volumes.collect::<Vec<_>>().join(", ");
    if volumes.is_empty() {
        return condition;
    }
    let advice = "If a volume is gone for good, add it to spec.recovery.lostVolumes";
    Condition::waiting(condition.reason, format!("{} {advice}: {volumes}.", condition.message))
}

fn awaited_volumes(described: &DescribeResponse) -> impl Iterator<Item = (i32, VolumeId)> {
    described
        .awaited_volumes
        .iter()
        .filter_map(|awaited| Some((awaited.broker, awaited.volume?.into())))
}
