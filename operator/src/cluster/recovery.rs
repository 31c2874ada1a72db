//! Passes `spec.recovery` on, and tells the owner what to write there.

use millrace_crds::{DataLoss, Recovery};
use millrace_ids::{TopicId, VolumeId};
use millrace_rpc::proto::{self, DescribeResponse, RecoverRequest};

use crate::link::Link;
use crate::verdict::{State, Verdict};

/// Returns the coordinator's objection, if it has one. An empty word is sent too, since it
/// withdraws a loss that was accepted and has not happened yet.
pub(super) async fn submit(link: &Link, word: &Recovery) -> Option<Verdict> {
    let refusal = link.recover(request(word)).await.err()?;
    let message = format!("spec.recovery is not applied: {}. Remove the entry.", refusal.message);
    (refusal.state == State::Stalled).then(|| Verdict::stalled(refusal.reason, message))
}

/// The schema admits only ids that parse.
fn request(word: &Recovery) -> RecoverRequest {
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
        lost_volumes: word.lost_volumes.iter().filter_map(volume).collect(),
        accepted_losses: word.accept_data_loss.iter().filter_map(loss).collect(),
    }
}

/// For `status.recovery`.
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

/// Adds what the owner can do about a wait to the verdict on a cluster that is not ready.
pub(super) fn advise(verdict: Verdict, described: &DescribeResponse) -> Verdict {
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
        return Verdict::stalled("DataLossNotAccepted", message);
    }
    let volumes = awaited_volumes(described).map(|(broker, id)| format!("{id} (broker {broker})"));
    let volumes = volumes.collect::<Vec<_>>().join(", ");
    if volumes.is_empty() {
        return verdict;
    }
    let advice = "If a volume is gone for good, add it to spec.recovery.lostVolumes";
    Verdict::waiting(verdict.reason, format!("{} {advice}: {volumes}.", verdict.message))
}

fn awaited_volumes(described: &DescribeResponse) -> impl Iterator<Item = (i32, VolumeId)> {
    described.awaited_volumes.iter().filter_map(|it| Some((it.broker, it.volume?.into())))
}
