//! The fields for sharing a cluster: `spec.clientQuotas` and `spec.allowedNamespaces`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use millrace_metadata::access::{Quota, QuotaEntity, QuotaSelector};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Listener, Size, StreamClusterSpec};

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    /// The bytes per second that clients may produce to each broker, such as `10Mi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer_byte_rate: Option<Size>,
    /// The bytes per second that clients may fetch from each broker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumer_byte_rate: Option<Size>,
}

impl Rates {
    /// Converts the rates to the coordinator's quota.
    pub fn declared(&self) -> Result<Quota, String> {
        Ok(Quota {
            produce: byte_rate("producerByteRate", self.producer_byte_rate.as_ref())?,
            fetch: byte_rate("consumerByteRate", self.consumer_byte_rate.as_ref())?,
        })
    }
}

fn byte_rate(field: &str, size: Option<&Size>) -> Result<Option<NonZeroU64>, String> {
    let Some(size) = size else { return Ok(None) };
    match size.bytes() {
        Some(bytes) if (1..1 << 63).contains(&bytes) => Ok(NonZeroU64::new(bytes as u64)),
        _ => Err(format!("{field} must be at least 1 byte per second, and below 8Ei")),
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ClientQuota {
    /// The `client.id` whose clients share these rates. An entry without one is the default quota,
    /// which applies separately to each other `client.id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub client_id: Option<String>,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct AllowedNamespace {
    /// The namespace's name.
    #[schemars(regex(pattern = "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"))]
    pub name: String,
    /// The names of the namespace's topics, users, groups and transactional ids must start with one
    /// of these prefixes. End each prefix with a separator, because `shop` also covers `shopping`.
    // The pattern's first character excludes the wildcard and the internal topics.
    #[schemars(
        length(min = 1, max = 64),
        inner(regex(pattern = "^[A-Za-z0-9][-A-Za-z0-9._]{0,199}$"))
    )]
    pub prefixes: Vec<String>,
}

impl StreamClusterSpec {
    /// Returns the declared listeners, or the default listener if none is declared.
    pub fn listeners(&self) -> Vec<Listener> {
        if self.listeners.is_empty() { vec![Listener::plain()] } else { self.listeners.clone() }
    }

    pub fn authenticates_all(&self) -> bool {
        self.listeners().iter().all(|listener| !listener.is_anonymous())
    }

    /// Checks what the schema and the CEL rules cannot check in the listeners and quotas. An error
    /// starts with the path of the field.
    pub(crate) fn check_access(&self) -> Result<(), String> {
        let mut pod_ports = BTreeSet::new();
        for listener in &self.listeners {
            let at_listener =
                |cause: String| format!("spec.listeners[{:?}]: {cause}", listener.name);
            listener.check_advertised_addresses(self.replicas).map_err(at_listener)?;
            let port = listener.pod_port();
            if !pod_ports.insert(port) {
                return Err(at_listener(format!("another listener has the pods' port {port}")));
            }
        }
        self.declared_quotas().map(drop)
    }

    /// Converts `clientQuotas` to the coordinator's quotas. An error starts with the path of the
    /// field.
    pub fn declared_quotas(&self) -> Result<BTreeMap<QuotaEntity, Quota>, String> {
        let mut quotas = BTreeMap::new();
        for (index, entry) in self.client_quotas.iter().enumerate() {
            let at_entry = |cause| format!("spec.clientQuotas[{index}]: {cause}");
            let client_id = match &entry.client_id {
                Some(client_id) => QuotaSelector::Named(client_id.clone()),
                None => QuotaSelector::Default,
            };
            let entity = QuotaEntity { user: QuotaSelector::Absent, client_id };
            let quota = entry.rates.declared().map_err(at_entry)?;
            if quotas.insert(entity, quota).is_some() {
                return Err(at_entry("an earlier entry has the same clientId".to_owned()));
            }
        }
        Ok(quotas)
    }
}
