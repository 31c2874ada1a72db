//! What a cluster's owner gives up, to end a wait that nothing else can, and what was lost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// 128 bits in URL-safe base64, of which the last character holds two.
const ID: &str = "^[-A-Za-z0-9_]{21}[AQgw]$";

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct Recovery {
    /// The ids of volumes that will never return. Nothing waits for them any more, and they are
    /// refused for good, even once the entry is removed. A volume that is in use cannot be named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(regex(pattern = ID)))]
    pub lost_volumes: Vec<String>,
    /// Partitions without a leader that are to elect the best log that answers, even an empty one.
    /// `status.losses` then names the offsets lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub accept_data_loss: Vec<DataLoss>,
    /// Ids from `status.losses`, which keeps each loss until it is named here. An id never recurs.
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
    /// The topic's id. It keeps the entry from applying to a later topic of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = ID))]
    pub topic_id: Option<String>,
    /// The partition's index.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub partition: i32,
    /// The leader epoch in which the partition has no leader. The entry applies to no other.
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
    /// What to add to `spec.recovery.acknowledgedLosses`.
    pub id: String,
    /// Whether records are known to be lost. Otherwise all replicas crashed, and nothing shows
    /// whether their last records survived.
    pub certain: bool,
    /// When the loss was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// How many ranges of offsets the loss has.
    pub range_count: i64,
    /// The first 16 ranges. The coordinator's log has them all.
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
    /// The first offset that is lost, or may be.
    pub first_offset: i64,
    /// The last offset that is known to be lost. Absent if none is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_offset: Option<i64>,
    /// The range and its cause.
    pub message: String,
}
