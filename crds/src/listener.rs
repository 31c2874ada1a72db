//! `spec.listeners` and `status.listeners`.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use millrace_metadata::PLAIN_LISTENER;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// With a cluster's 40 characters and `-bootstrap`, it fills a Service's name.
pub(crate) const LISTENER_NAME: &str = "^[a-z]([-a-z0-9]{0,10}[a-z0-9])?$";
pub(crate) const OBJECT_NAME: &str = "^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$";

/// The brokers' port for each other, and for the kubelet.
pub const PEER_PORT: i32 = 9093;
pub const METRICS_PORT: i32 = 9095;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.type == 'Internal' || has(self.authentication)", "message": Listener::STATED_RULE},
    {
        "rule": "has(self.tls) || !has(self.authentication) || self.authentication.type != 'MutualTls'",
        "message": Listener::TLS_RULE
    }
]))]
pub struct Listener {
    /// At most 12 lowercase letters, digits or '-'. It is part of its Services' names.
    #[schemars(regex(pattern = LISTENER_NAME))]
    pub name: String,
    /// The port of its Services. The pods listen on the same, or on 10000 more for 9093, 9095 and
    /// ports below 1024.
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// `Internal` is for pods. `NodePort` and `LoadBalancer` make a Service of that type for each
    /// broker, and one to start from.
    #[serde(default, rename = "type")]
    pub type_: ListenerType,
    /// Turns TLS on. With `{}`, the cluster's CA for clients signs the certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<ListenerTls>,
    /// How clients prove who they are. Once any listener asks that, ACLs apply on all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<ListenerAuthentication>,
    /// The host at which clients reach a broker, in which `{id}` is the broker's id. By default,
    /// that of its Service, its node or its load balancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^([-A-Za-z0-9.:]|\{id\})+$"))]
    pub advertised_host: Option<String>,
    /// The port at which clients reach a broker, such as `443`, `"3100{id}"` or `"31000+{id}"`. It
    /// changes no Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advertised_port: Option<PortTemplate>,
    /// For the Services of an external listener. In a value, `{id}` is the broker's id, or
    /// `bootstrap`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_annotations: BTreeMap<String, String>,
    /// For the Services of an external listener; by default, `Cluster`. `Local` keeps clients'
    /// addresses, for ACLs that name a host.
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
    /// A Secret with `tls.crt`, `tls.key` and perhaps `ca.crt`, as cert-manager makes them. A
    /// renewed one loads without a restart.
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
    /// `Scram` is SCRAM-SHA-256 and -512, and with TLS also PLAIN. `MutualTls` takes the
    /// certificates of StreamUsers.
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

/// A number, or text with `{id}` in it.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(transparent)]
pub struct PortTemplate(Value);

impl PortTemplate {
    /// `None` unless it comes to a port.
    pub fn for_broker(&self, id: i32) -> Option<u16> {
        let text = self.0.as_str().map_or_else(|| self.0.to_string(), |it| expand_template(it, id));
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

/// A template, for one broker or Service.
pub fn expand_template(template: &str, id: impl ToString) -> String {
    template.replace("{id}", &id.to_string())
}

impl Listener {
    const STATED_RULE: &str = "an external listener must state authentication.type, even if None";
    const TLS_RULE: &str = "MutualTls needs tls";

    /// That of a cluster which declares none.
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

    /// Whether it lets clients in without asking who they are.
    pub fn is_anonymous(&self) -> bool {
        self.authentication() == Authentication::None
    }

    /// Whether the owner states what its brokers advertise.
    pub fn has_address_template(&self) -> bool {
        self.advertised_host.is_some() || self.advertised_port.is_some()
    }

    pub fn authentication(&self) -> Authentication {
        self.authentication.map(|it| it.type_).unwrap_or_default()
    }

    /// The owner's Secret, if the certificate is not the cluster's own.
    pub fn certificate_secret(&self) -> Option<&str> {
        Some(&self.tls.as_ref()?.certificate_secret_ref.as_ref()?.name)
    }

    /// Brokers need two ports for themselves, and may not bind the low ones.
    pub fn pod_port(&self) -> i32 {
        match self.port {
            ..1024 | PEER_PORT | METRICS_PORT => self.port + 10_000,
            port => port,
        }
    }

    /// Repeats the CEL rules, and checks the templates for each of the brokers.
    pub(crate) fn check(&self, brokers: i32) -> Result<(), String> {
        if self.is_external() && self.authentication.is_none() {
            return Err(Self::STATED_RULE.to_owned());
        }
        if self.authentication() == Authentication::MutualTls && self.tls.is_none() {
            return Err(Self::TLS_RULE.to_owned());
        }
        let mut seen = BTreeSet::new();
        for id in 0..brokers {
            let host = self.advertised_host.as_ref().map(|it| expand_template(it, id));
            if let Some(host) = host.as_ref().filter(|it| !is_host(it)) {
                return Err(format!("advertisedHost gives {host:?}, which is no name or address"));
            }
            let bad_port = || format!("advertisedPort gives broker {id} no port from 1 to 65535");
            let port =
                self.advertised_port.as_ref().map(|it| it.for_broker(id).ok_or_else(bad_port));
            let port = port.transpose()?;
            // What Kubernetes assigns differs by itself.
            let is_assigned =
                host.is_none() || (port.is_none() && self.type_ == ListenerType::NodePort);
            if !is_assigned && !seen.insert((host, port)) {
                return Err("brokers would share an address: put {id} in advertisedHost or \
                            advertisedPort"
                    .to_owned());
            }
        }
        Ok(())
    }
}

fn is_host(text: &str) -> bool {
    let is_label = |it: &str| {
        (1..=63).contains(&it.len())
            && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && it.trim_matches('-') == it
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
    /// Whether it speaks TLS.
    #[serde(default)]
    pub tls: bool,
    /// How clients prove who they are.
    #[serde(default)]
    pub authentication: Authentication,
    /// Present if the certificate is the owner's: the `ca.crt` of its Secret, which is empty for a
    /// public CA. Otherwise, clients trust `status.certificates.clientsCa`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_ca: Option<String>,
}
