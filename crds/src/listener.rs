//! `spec.listeners` and `status.listeners`.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use millrace_metadata::PLAIN_LISTENER;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The pattern of a listener's name. With a cluster name of 40 characters and `-bootstrap`, the
/// longest name reaches the limit for a Service's name.
pub(crate) const LISTENER_NAME: &str = "^[a-z]([-a-z0-9]{0,10}[a-z0-9])?$";
pub(crate) const OBJECT_NAME: &str = "^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$";

/// The port on which a broker serves other brokers and the kubelet.
pub const PEER_PORT: i32 = 9093;
pub const METRICS_PORT: i32 = 9095;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.type == 'Internal' || has(self.authentication)",
        "message": "an external listener must state authentication.type, even if None"
    },
    {
        "rule": "has(self.tls) || !has(self.authentication) || self.authentication.type != 'MutualTls'",
        "message": "MutualTls needs tls"
    }
]))]
pub struct Listener {
    /// The listener's name, of at most 12 lowercase letters, digits or '-'. It is part of the names
    /// of the listener's Services.
    #[schemars(regex(pattern = LISTENER_NAME))]
    pub name: String,
    /// The port of the listener's Services. The pods listen on the same port, except that 10000 is
    /// added to 9093, 9095 and ports below 1024.
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// `Internal` is for clients inside the Kubernetes cluster. `NodePort` and `LoadBalancer`
    /// create a Service of that type for each broker, and one for bootstrapping.
    #[serde(default, rename = "type")]
    pub type_: ListenerType,
    /// Enables TLS. With `{}`, the cluster's clients CA signs the certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<ListenerTls>,
    /// How clients authenticate. Once any listener requires authentication, ACLs apply on all
    /// listeners.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<ListenerAuthentication>,
    /// The host that each broker advertises, in which `{id}` is the broker's id. Defaults to the
    /// address of the broker's Service, node or load balancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^([-A-Za-z0-9.:]|\{id\})+$"))]
    pub advertised_host: Option<String>,
    /// The port that each broker advertises, such as `443`, `"3100{id}"` or `"31000+{id}"`. It does
    /// not change the port of any Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advertised_port: Option<PortTemplate>,
    /// Annotations for the Services of an external listener. In a value, `{id}` is the broker's id,
    /// or `bootstrap`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_annotations: BTreeMap<String, String>,
    /// The traffic policy of an external listener's Services. Defaults to `Cluster`. `Local`
    /// preserves the clients' IP addresses, for ACLs that name a host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_traffic_policy: Option<TrafficPolicy>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ListenerType {
    #[default]
    Internal,
    NodePort,
    LoadBalancer,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct ListenerTls {
    /// A Secret with `tls.crt`, `tls.key` and optionally `ca.crt`, as cert-manager creates it.
    /// Brokers load a renewed certificate without a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_secret_ref: Option<SecretRef>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SecretRef {
    /// The Secret's name, in this resource's namespace.
    #[schemars(regex(pattern = OBJECT_NAME))]
    pub name: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerAuthentication {
    /// `Scram` enables SCRAM-SHA-256 and SCRAM-SHA-512, and with TLS also PLAIN. `MutualTls`
    /// accepts the client certificates of StreamUsers.
    #[serde(rename = "type")]
    pub type_: Authentication,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Authentication {
    #[default]
    None,
    Scram,
    MutualTls,
}

/// A port number, or a string that contains `{id}`.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(transparent)]
pub struct PortTemplate(Value);

impl PortTemplate {
    /// Returns the port of a broker, or `None` if the result is not a valid port.
    pub fn for_broker(&self, id: i32) -> Option<u16> {
        let text = match &self.0 {
            Value::String(template) => expand_template(template, id),
            number => number.to_string(),
        };
        let add = |sum: u16, term: &str| sum.checked_add(term.parse().ok()?);
        text.split('+').try_fold(0, add).filter(|&port| port > 0)
    }
}

impl JsonSchema for PortTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PortTemplate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": r"^[0-9]{1,5}(\+\{id\}|\{id\}[0-9]{0,3})?$",
        })
    }
}

/// Replaces `{id}` in a template with the id of a broker or a Service.
pub fn expand_template(template: &str, id: impl ToString) -> String {
    template.replace("{id}", &id.to_string())
}

impl Listener {
    /// The listener of a cluster that declares none.
    pub fn plain() -> Self {
        Self {
            name: PLAIN_LISTENER.to_owned(),
            port: 9092,
            type_: ListenerType::Internal,
            tls: None,
            authentication: None,
            advertised_host: None,
            advertised_port: None,
            service_annotations: BTreeMap::new(),
            external_traffic_policy: None,
        }
    }

    pub fn is_external(&self) -> bool {
        self.type_ != ListenerType::Internal
    }

    /// Whether clients connect without authentication.
    pub fn is_anonymous(&self) -> bool {
        self.authentication() == Authentication::None
    }

    /// Whether the spec sets the host or the port that brokers advertise.
    pub fn has_address_template(&self) -> bool {
        self.advertised_host.is_some() || self.advertised_port.is_some()
    }

    pub fn authentication(&self) -> Authentication {
        self.authentication.map(|authentication| authentication.type_).unwrap_or_default()
    }

    /// The name of the Secret with a custom certificate, or `None` if the cluster issues the
    /// certificate.
    pub fn certificate_secret(&self) -> Option<&str> {
        Some(&self.tls.as_ref()?.certificate_secret_ref.as_ref()?.name)
    }

    /// The port on which the pods listen. Brokers reserve two ports, and may not bind privileged
    /// ports.
    pub fn pod_port(&self) -> i32 {
        match self.port {
            ..1024 | PEER_PORT | METRICS_PORT => self.port + 10_000,
            port => port,
        }
    }

    /// Checks that the templates give each broker a valid address of its own.
    pub(crate) fn check_advertised_addresses(&self, brokers: i32) -> Result<(), String> {
        let mut addresses = BTreeSet::new();
        for id in 0..brokers {
            let host = self.advertised_host.as_ref().map(|template| expand_template(template, id));
            if let Some(host) = host.as_ref().filter(|host| !is_host(host)) {
                return Err(format!(
                    "advertisedHost gives {host:?}, which is not a DNS name or an IP address"
                ));
            }
            let port = self.advertised_port.as_ref().and_then(|template| template.for_broker(id));
            if self.advertised_port.is_some() && port.is_none() {
                return Err(format!("advertisedPort gives broker {id} no port from 1 to 65535"));
            }
            // A host or a node port that Kubernetes assigns is already unique.
            let is_assigned =
                host.is_none() || (port.is_none() && self.type_ == ListenerType::NodePort);
            if !is_assigned && !addresses.insert((host, port)) {
                return Err("brokers would share an address: put {id} in advertisedHost or \
                            advertisedPort"
                    .to_owned());
            }
        }
        Ok(())
    }
}

fn is_host(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && label.trim_matches('-') == label
    };
    let is_numeric = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    text.parse::<IpAddr>().is_ok() || (!is_numeric && text.split('.').all(is_label))
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct ListenerStatus {
    /// The listener's name.
    pub name: String,
    /// The value for a client's `bootstrap.servers`.
    pub bootstrap_servers: String,
    /// Whether the listener uses TLS.
    #[serde(default)]
    pub tls: bool,
    /// How clients authenticate.
    #[serde(default)]
    pub authentication: Authentication,
    /// Present if the listener has a custom certificate: the `ca.crt` of its Secret, which is empty
    /// for a public CA. Otherwise, clients must trust `status.certificates.clientsCa`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_ca: Option<String>,
}
