//! The custom resources, their validation, and the YAML generated from them.
//!
//! This crate talks to no API server and knows nothing about pods or coordinators. Every object
//! that the API server admits must deserialize here, because one object that does not would break
//! the watch on all the others. A field that a schema cannot validate therefore stays raw
//! ([`RawConfig`], [`Embedded`]) until it is used.

#![allow(
    clippy::duplicated_attributes,
    reason = "Clippy mistakes two printer columns of one type for a duplicate"
)]

mod access;
mod balancing;
mod certificates;
mod cluster;
mod config;
mod connect;
mod connector;
mod duration;
mod embedded;
mod listener;
pub mod manifest;
mod mirror;
mod network_policy;
mod object_storage;
pub mod properties;
mod recovery;
mod size;
mod state;
pub mod status;
mod syntax;
mod topic;
mod upgrade;
mod user;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::Value;

pub use access::{AllowedNamespace, ClientQuota, Rates};
pub use balancing::{BadThrottle, Balancing, BalancingMode, MovesStatus};
pub use certificates::{Certificates, CertificatesStatus};
pub use cluster::{
    CoordinatorSpec, Rack, Storage, StreamCluster, StreamClusterSpec, StreamClusterStatus,
};
pub use config::{NotAScalar, RawConfig};
pub use connect::{
    DeclaredConnect, LogLevel, StreamConnect, StreamConnectSpec, StreamConnectStatus, UserRef,
};
pub use connector::{
    Backoff, ConnectRef, ConnectorState, SecretKeyRef, StreamConnector, StreamConnectorSpec,
    StreamConnectorStatus, WorkState, WorkStatus,
};
pub use embedded::{Embedded, EmbeddedError};
pub use listener::{
    Authentication, Listener, ListenerAuthentication, ListenerStatus, ListenerTls, ListenerType,
    METRICS_PORT, PEER_PORT, PortTemplate, SecretRef, TrafficPolicy, expand_template,
};
pub use mirror::{
    MirrorSource, MirrorState, Selection, StreamMirror, StreamMirrorSpec, StreamMirrorStatus,
    source_properties,
};
pub use network_policy::{NetworkPolicyMode, NetworkPolicySpec};
pub use object_storage::{
    ObjectStorage, ObjectStorageProblemStatus, ObjectStorageStatus, Restore, RestoreMode,
};
pub use recovery::{DataLoss, LossStatus, LostRangeStatus, Recovery};
pub use size::Size;
pub use state::{StreamState, StreamStateSpec};
pub use topic::{
    ClusterRef, DeclaredTopic, DeletionPolicy, StreamTopic, StreamTopicSpec, StreamTopicStatus,
};
pub use upgrade::{Upgrade, VersionsStatus};
pub use user::{
    AclResource, DeclaredUser, PasswordRef, StreamUser, StreamUserSpec, StreamUserStatus, UserAcl,
    UserAuthentication, UserAuthenticationType,
};

/// The label that names the StreamCluster which an object belongs to.
pub const CLUSTER_LABEL: &str = "millrace.dev/cluster";
/// The label that names the StreamConnect which an object belongs to.
pub const CONNECT_LABEL: &str = "millrace.dev/connect";

/// Confirms a change that has stalled. The resource's status gives the value to set. Separate
/// several values with commas.
pub const CONFIRM_ANNOTATION: &str = "millrace.dev/confirm";
/// While this annotation is `true` on a resource, the operator does not apply the resource's spec.
pub const PAUSED_ANNOTATION: &str = "millrace.dev/paused";
/// Each new value starts a rolling restart of a StreamCluster's brokers or a StreamConnect's
/// workers.
pub const RESTART_ANNOTATION: &str = "millrace.dev/restart";
/// Each new value on a StreamCluster rotates the internal CA, which authenticates its brokers, its
/// coordinators and the operator to each other.
pub const ROTATE_INTERNAL_CA_ANNOTATION: &str = "millrace.dev/rotate-internal-ca";
/// Each new value on a StreamCluster rotates the clients CA, which signs the certificates of its
/// listeners and users.
pub const ROTATE_CLIENTS_CA_ANNOTATION: &str = "millrace.dev/rotate-clients-ca";
/// Each new value on a StreamUser rotates the user's generated password or certificate.
pub const ROTATE_ANNOTATION: &str = "millrace.dev/rotate";

/// Returns the CustomResourceDefinitions of all kinds.
pub fn definitions() -> [CustomResourceDefinition; 7] {
    [
        StreamCluster::crd(),
        StreamTopic::crd(),
        StreamUser::crd(),
        StreamConnect::crd(),
        StreamConnector::crd(),
        StreamMirror::crd(),
        StreamState::crd(),
    ]
    .map(|definition| {
        let mut json = serde_json::to_value(definition).expect("a definition serializes to JSON");
        unwrap_descriptions(&mut json);
        serde_json::from_value(json).expect("only descriptions have changed")
    })
}

/// Joins the lines of each paragraph in the descriptions. `kubectl explain` wraps text itself, and
/// would also keep the line breaks of the doc comments.
fn unwrap_descriptions(json: &mut Value) {
    if let Some(Value::String(text)) = json.get_mut("description") {
        let paragraphs: Vec<_> = text.split("\n\n").map(|lines| lines.replace('\n', " ")).collect();
        *text = paragraphs.join("\n\n");
    }
    match json {
        Value::Object(fields) => fields.values_mut().for_each(unwrap_descriptions),
        Value::Array(items) => items.iter_mut().for_each(unwrap_descriptions),
        _ => {}
    }
}
