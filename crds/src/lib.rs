//! The custom resources, their validation, and the YAML generated from them.
//!
//! It talks to no API server and knows nothing of pods or coordinators. Whatever the API server
//! admits must deserialize here, since one object that does not would break the watch on all the
//! others. So what a schema cannot check stays raw ([`RawConfig`], [`Embedded`]) until it is used.

#![allow(clippy::duplicated_attributes, reason = "it takes two columns of one type for a repeat")]

mod balancing;
mod cluster;
mod config;
mod embedded;
pub mod manifest;
mod recovery;
mod size;
mod state;
pub mod status;
mod topic;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::Value;

pub use balancing::{BadThrottle, Balancing, BalancingMode, MovesStatus};
pub use cluster::{
    CoordinatorSpec, ListenerStatus, Rack, Storage, StreamCluster, StreamClusterSpec,
    StreamClusterStatus,
};
pub use config::{NotAScalar, RawConfig};
pub use embedded::{Embedded, EmbeddedError};
pub use recovery::{DataLoss, Recovery};
pub use size::Size;
pub use state::{StreamState, StreamStateSpec};
pub use topic::{
    ClusterRef, DeclaredTopic, DeletionPolicy, StreamTopic, StreamTopicSpec, StreamTopicStatus,
};

/// The label that names the StreamCluster which an object belongs to.
pub const CLUSTER_LABEL: &str = "millrace.dev/cluster";

/// While it is `true` on a resource, the operator does not apply that resource's spec.
pub const PAUSED_ANNOTATION: &str = "millrace.dev/paused";
/// Each new value on a StreamCluster restarts its brokers, one at a time.
pub const RESTART_ANNOTATION: &str = "millrace.dev/restart";

/// The definitions of all kinds.
pub fn definitions() -> [CustomResourceDefinition; 3] {
    [StreamCluster::crd(), StreamTopic::crd(), StreamState::crd()].map(|definition| {
        let mut json = serde_json::to_value(definition).expect("a definition is JSON");
        unwrap_descriptions(&mut json);
        serde_json::from_value(json).expect("only text has changed")
    })
}

/// `kubectl explain` wraps text itself, and would keep the comments' line breaks as well.
fn unwrap_descriptions(json: &mut Value) {
    if let Some(Value::String(text)) = json.get_mut("description") {
        let paragraphs: Vec<_> = text.split("\n\n").map(|it| it.replace('\n', " ")).collect();
        *text = paragraphs.join("\n\n");
    }
    match json {
        Value::Object(fields) => fields.values_mut().for_each(unwrap_descriptions),
        Value::Array(items) => items.iter_mut().for_each(unwrap_descriptions),
        _ => {}
    }
}
