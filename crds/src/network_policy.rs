//! `spec.networkPolicy`

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Embedded, EmbeddedError};

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct NetworkPolicySpec {
    /// By default `Auto`: anonymous internal listeners and the metrics admit only the cluster's
    /// namespace and the named peers, and the other listeners admit everyone. `OpenToClients` lets
    /// anyone reach all listeners, whatever other policies say. `ClosedToClients` admits only the
    /// named peers to them. `None` makes no policy.
    // It has no default in the schema, so that the operator can tell when it is omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<NetworkPolicyMode>,
    /// The peers that may reach every listener, each as in `kubectl explain
    /// networkpolicy.spec.ingress.from`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub clients: Vec<Embedded<NetworkPolicyPeer>>,
    /// The peers that may scrape metrics, besides the cluster's namespace and the one that the
    /// operator was given for Prometheus. Under `OpenToClients`, anyone may unless this names a peer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub metrics: Vec<Embedded<NetworkPolicyPeer>>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NetworkPolicyMode {
    #[default]
    Auto,
    OpenToClients,
    ClosedToClients,
    None,
}

impl NetworkPolicySpec {
    pub fn mode(&self) -> NetworkPolicyMode {
        self.mode.unwrap_or_default()
    }

    pub fn client_peers(&self) -> Result<Vec<NetworkPolicyPeer>, EmbeddedError> {
        self.clients.iter().map(Embedded::parse).collect()
    }

    pub fn metrics_peers(&self) -> Result<Vec<NetworkPolicyPeer>, EmbeddedError> {
        self.metrics.iter().map(Embedded::parse).collect()
    }

    /// Whether any pod may scrape the metrics.
    pub fn are_metrics_open(&self) -> bool {
        self.mode() == NetworkPolicyMode::OpenToClients && self.metrics.is_empty()
    }
}
