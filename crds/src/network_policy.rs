//! `spec.networkPolicy`

use std::net::IpAddr;

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use kube::core::Selector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Embedded;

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

    pub fn client_peers(&self) -> Result<Vec<NetworkPolicyPeer>, String> {
        self.clients.iter().map(parse_peer).collect()
    }

    pub fn metrics_peers(&self) -> Result<Vec<NetworkPolicyPeer>, String> {
        self.metrics.iter().map(parse_peer).collect()
    }

    /// Whether any pod may scrape the metrics.
    pub fn are_metrics_open(&self) -> bool {
        self.mode() == NetworkPolicyMode::OpenToClients && self.metrics.is_empty()
    }
}

fn parse_peer(peer: &Embedded<NetworkPolicyPeer>) -> Result<NetworkPolicyPeer, String> {
    let peer = peer.parse().map_err(|error| error.to_string())?;
    let selectors = Vec::from_iter(peer.namespace_selector.iter().chain(&peer.pod_selector));
    if peer.ip_block.is_some() != selectors.is_empty() {
        return Err("a peer needs either an ipBlock or selectors".to_owned());
    }
    for selector in selectors {
        Selector::try_from(selector.clone()).map_err(|error| error.to_string())?;
    }
    let ranges = peer.ip_block.iter().flat_map(|it| it.except.iter().flatten().chain([&it.cidr]));
    for range in ranges {
        if !is_cidr(range) {
            return Err(format!("{range:?} is not an address range such as 10.0.0.0/8"));
        }
    }
    Ok(peer)
}

fn is_cidr(text: &str) -> bool {
    let (address, length) = text.split_once('/').unwrap_or_default();
    let longest = address.parse().map(|it: IpAddr| if it.is_ipv4() { 32 } else { 128 });
    matches!((longest, length.parse::<u8>()), (Ok(longest), Ok(length)) if length <= longest)
}
