//! StreamState: the coordinator's store.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Either the head of a cluster's state, or one immutable chunk of a snapshot.
#[derive(
    CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq,
)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamState",
    namespaced,
    derive = "PartialEq",
    doc = "Internal: part of a StreamCluster's state, written only by its coordinator. Do not \
           edit or delete it.",
    printcolumn(name = "Term", type_ = "integer", json_path = ".spec.term"),
    printcolumn(name = "Sequence", type_ = "integer", json_path = ".spec.sequence"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct StreamStateSpec {
    /// The version of this object's layout.
    pub format: u32,
    /// The term of the coordinator that wrote this object.
    pub term: u64,
    /// The token that identifies that coordinator as the holder of the term.
    pub holder: String,
    /// The sequence number of the last change that this object covers.
    pub sequence: u64,
    /// In the head: the names of the snapshot's chunks, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chunks: Vec<String>,
    /// In the head: the changes since the snapshot, in base64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deltas: Vec<String>,
    /// In a chunk: the chunk's part of the snapshot, in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}
