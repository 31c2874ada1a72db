//! `spec.networkPolicy`

use std::net::IpAddr;

use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicyPeer};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Embedded;
use crate::syntax::{check_label_key, check_label_value};

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct NetworkPolicySpec {
    /// Defaults to `Auto`, with which internal listeners without authentication, and the metrics
    /// port, admit only the cluster's namespace and the listed peers, while other listeners admit
    /// everyone. `OpenToClients` lets anyone reach all listeners, whatever other policies say.
    /// `ClosedToClients` admits only the listed peers to the listeners. `None` creates no
    /// NetworkPolicy.
    // The field has no default in the schema, so that the operator can tell when it is omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<NetworkPolicyMode>,
    /// The peers that may reach every listener, each as in `kubectl explain
    /// networkpolicy.spec.ingress.from`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub clients: Vec<Embedded<NetworkPolicyPeer>>,
    /// The peers that may scrape metrics, in addition to the cluster's namespace and the Prometheus
    /// namespace that the operator was given. With `OpenToClients`, anyone may scrape unless this
    /// list has a peer.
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

/// Parses a peer, and validates it as the API server validates the peers of a NetworkPolicy.
fn parse_peer(peer: &Embedded<NetworkPolicyPeer>) -> Result<NetworkPolicyPeer, String> {
    let peer = peer.parse().map_err(|error| error.to_string())?;
    let selectors = Vec::from_iter(peer.namespace_selector.iter().chain(&peer.pod_selector));
    if peer.ip_block.is_some() != selectors.is_empty() {
        return Err("a peer needs either an ipBlock or selectors".to_owned());
    }
    for selector in selectors {
        check_selector(selector)?;
    }
    if let Some(block) = &peer.ip_block {
        check_ip_block(block)?;
    }
    Ok(peer)
}

fn check_selector(selector: &LabelSelector) -> Result<(), String> {
    for (key, value) in selector.match_labels.iter().flatten() {
        check_label(key, std::slice::from_ref(value))?;
    }
    for requirement in selector.match_expressions.iter().flatten() {
        let values = requirement.values.as_deref().unwrap_or_default();
        check_label(&requirement.key, values)?;
        let problem = match (requirement.operator.as_str(), values.is_empty()) {
            ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => continue,
            ("In" | "NotIn", true) => "needs at least one value",
            ("Exists" | "DoesNotExist", false) => "takes no values",
            _ => "must be In, NotIn, Exists or DoesNotExist",
        };
        return Err(format!("the operator {:?} {problem}", requirement.operator));
    }
    Ok(())
}

fn check_label(key: &str, values: &[String]) -> Result<(), String> {
    check_label_key(key).map_err(|rule| format!("the label key {key:?} is invalid: {rule}"))?;
    for value in values {
        check_label_value(value).map_err(|rule| {
            format!("the value {value:?} of the label {key:?} is invalid: {rule}")
        })?;
    }
    Ok(())
}

fn check_ip_block(block: &IPBlock) -> Result<(), String> {
    let range = Cidr::parse(&block.cidr)?;
    for exception in block.except.iter().flatten() {
        if !range.strictly_contains(&Cidr::parse(exception)?) {
            let cidr = &block.cidr;
            return Err(format!(
                "the exception {exception:?} must be a smaller range within {cidr:?}"
            ));
        }
    }
    Ok(())
}

struct Cidr {
    address: IpAddr,
    prefix_length: u8,
}

impl Cidr {
    fn parse(text: &str) -> Result<Cidr, String> {
        let (address, prefix_length) = text.split_once('/').unwrap_or_default();
        match (address.parse(), prefix_length.parse()) {
            (Ok(address @ IpAddr::V4(_)), Ok(prefix_length @ ..=32))
            | (Ok(address @ IpAddr::V6(_)), Ok(prefix_length @ ..=128)) => {
                Ok(Cidr { address, prefix_length })
            }
            _ => Err(format!("{text:?} is not an address range such as 10.0.0.0/8")),
        }
    }

    fn strictly_contains(&self, other: &Cidr) -> bool {
        let common_bits = match (self.address, other.address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        self.prefix_length < other.prefix_length && common_bits >= self.prefix_length.into()
    }
}
