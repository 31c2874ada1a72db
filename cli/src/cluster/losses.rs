//! `millrace cluster acknowledge-loss`, and the part of the status that lists losses.

use jiff::Timestamp;
use millrace_metadata::Loss;
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use crate::admin::AdminClient;
use crate::failure::Failure;
use crate::terminal::escape;

/// Acknowledges all of the losses, or none of them if an id is unknown.
pub(super) async fn acknowledge(ids: Vec<String>, admin: &AdminClient) -> Result<(), Failure> {
    let description = admin.describe().await?;
    let is_known = |id: &String| description.losses.iter().any(|loss| loss.id == *id);
    let problem = if description.versions.is_none() {
        "the active coordinator runs release 0.1, which does not record losses".to_owned()
    } else if let Some(id) = ids.iter().find(|id| !is_known(id)) {
        format!("no unacknowledged loss has the id {id:?}; see `millrace cluster status`")
    } else {
        return admin.acknowledge_losses(ids).await;
    };
    Err(Failure::Other(format!("nothing was acknowledged: {problem}")))
}

pub(super) fn lines(description: &DescribeResponse) -> Vec<String> {
    let mut lines = Vec::new();
    if !description.losses.is_empty() {
        let advice = "Once you have dealt with a loss, pass its id to";
        lines.push(format!("\n{advice} `millrace cluster acknowledge-loss`:"));
    }
    for loss in &description.losses {
        let kind = if loss.is_certain { "certain" } else { "possible" };
        let found = time(loss).map(|time| format!(", found at {time}")).unwrap_or_default();
        lines.push(format!("  {}  # {kind}{found}", escape(&loss.id)));
        lines.extend(loss.ranges.iter().map(|range| format!("    {}", escape(&range.message))));
        let unlisted = (loss.range_count as usize).saturating_sub(loss.ranges.len());
        if unlisted > 0 {
            lines.push(format!("    and {unlisted} more, which the coordinator's log lists"));
        }
    }
    lines
}

pub(super) fn to_json(description: &DescribeResponse) -> Value {
    let losses = description.losses.iter().map(|loss| {
        let ranges = loss.ranges.iter().map(|range| {
            json!({
                "topic": range.topic,
                "partition": range.partition,
                "firstOffset": range.first_offset,
                "lastOffset": range.last_offset,
                "message": range.message,
            })
        });
        json!({
            "id": loss.id,
            "certain": loss.is_certain,
            "time": time(loss),
            "rangeCount": loss.range_count,
            "ranges": Value::from_iter(ranges),
        })
    });
    Value::from_iter(losses)
}

fn time(loss: &Loss) -> Option<String> {
    let time = Timestamp::from_second(loss.time_ms / 1000).ok()?;
    (loss.time_ms > 0).then(|| time.to_string())
}
