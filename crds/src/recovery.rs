//! Administrator overrides (`spec.recovery`), and the record of lost data (`status.losses`).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The pattern of an id: 128 bits in URL-safe base64, in which the last character holds two bits.
const ID: &str = "^[-A-Za-z0-9_]{21}[AQgw]$";

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct Recovery {
    /// The ids of volumes that are permanently lost. The cluster stops waiting for them and rejects
    /// them from then on, even after the entry is removed. A volume that a running broker uses
    /// cannot be listed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(regex(pattern = ID)))]
    pub lost_volumes: Vec<String>,
    /// The offline partitions that may hold an unclean leader election. Each elects the most
    /// complete replica that responds, even an empty one. `status.losses` then lists the lost
    /// offsets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub accept_data_loss: Vec<DataLoss>,
    /// The ids of acknowledged losses. `status.losses` keeps each loss until its id is listed here.
    /// An id is never reused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(max = 64)))]
    pub acknowledged_losses: Vec<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct DataLoss {
    /// The topic's name.
    #[schemars(length(max = 249))]
    pub topic: String,
    /// The topic's id, which keeps the entry from applying to a later topic of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = ID))]
    pub topic_id: Option<String>,
    /// The partition's index.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub partition: i32,
    /// The leader epoch in which the partition has no leader. The entry applies only to this epoch.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub leader_epoch: i32,
}

impl Recovery {
    pub fn is_empty(&self) -> bool {
        self.lost_volumes.is_empty()
            && self.accept_data_loss.is_empty()
            && self.acknowledged_losses.is_empty()
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct LossStatus {
    /// The id to add to `spec.recovery.acknowledgedLosses`.
    pub id: String,
    /// Whether records are known to be lost. If false, all replicas crashed, and it is unknown
    /// whether their last records survived.
    pub certain: bool,
    /// When the loss was detected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// The number of offset ranges in the loss.
    pub range_count: i64,
    /// The first 16 ranges. The coordinator's log lists all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranges: Vec<LostRangeStatus>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct LostRangeStatus {
    /// The topic's name.
    pub topic: String,
    /// The partition's index.
    pub partition: i32,
    /// The first offset that is lost or may be lost.
    pub first_offset: i64,
    /// The last offset that is known to be lost. Absent if no offset is known to be lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_offset: Option<i64>,
    /// A description of the range and of the cause of its loss.
    pub message: String,
}
