//! Who shares a cluster, and on what terms: `spec.clientQuotas` and `spec.allowedNamespaces`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use millrace_metadata::access::{Quota, QuotaEntity, QuotaSelector};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Listener, Size, StreamClusterSpec};

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    /// The bytes a second that may be produced to each broker, such as `10Mi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer_byte_rate: Option<Size>,
    /// The bytes a second that may be fetched from each broker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumer_byte_rate: Option<Size>,
}

impl Rates {
    /// In the coordinator's terms.
    pub fn declared(&self) -> Result<Quota, String> {
        let rate = |field: &str, size: &Option<Size>| {
            let checked = size.as_ref().map(|size| {
                let bytes = size.bytes().filter(|&it| it < 1 << 63);
                let bad = || format!("{field} must be at least 1 byte a second, and below 8Ei");
                bytes.and_then(|it| NonZeroU64::new(it as u64)).ok_or_else(bad)
            });
            checked.transpose()
        };
        Ok(Quota {
            produce: rate("producerByteRate", &self.producer_byte_rate)?,
            fetch: rate("consumerByteRate", &self.consumer_byte_rate)?,
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ClientQuota {
    /// The `client.id` whose clients share the rates. Without one, each other id has them to itself.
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
    /// Each of its topics, users, groups and transactional ids must start with one of these. End
    /// them with a separator: `shop` also covers `shopping`.
    // The first character keeps out the wildcard and the internal topics.
    #[schemars(
        length(min = 1, max = 64),
        inner(regex(pattern = "^[A-Za-z0-9][-A-Za-z0-9._]{0,199}$"))
    )]
    pub prefixes: Vec<String>,
}

impl StreamClusterSpec {
    pub(crate) const SHARING_RULE: &str = "allowedNamespaces needs listeners that all authenticate";

    /// Those declared, or else the default one.
    pub fn listeners(&self) -> Vec<Listener> {
        if self.listeners.is_empty() { vec![Listener::plain()] } else { self.listeners.clone() }
    }

    pub fn authenticates_all(&self) -> bool {
        self.listeners().iter().all(|it| !it.is_anonymous())
    }

    /// Repeats the CEL rules on listeners and namespaces, and checks what they cannot. The error
    /// starts with the field.
    pub(crate) fn check_access(&self) -> Result<(), String> {
        let (mut names, mut ports) = (BTreeSet::new(), BTreeSet::new());
        for listener in &self.listeners {
            let fault = |cause: &str| format!("spec.listeners[{:?}]: {cause}", listener.name);
            listener.check(self.replicas).map_err(|cause| fault(&cause))?;
            if !names.insert(&listener.name) {
                return Err(fault("another listener has this name"));
            }
            if !ports.insert(listener.pod_port()) {
                let port = listener.pod_port();
                return Err(fault(&format!("another listener has the pods' port {port}")));
            }
        }
        if !self.allowed_namespaces.is_empty() && !self.authenticates_all() {
            return Err(format!("spec.{}", Self::SHARING_RULE));
        }
        self.declared_quotas().map(drop)
    }

    /// In the coordinator's terms. The error starts with the field.
    pub fn declared_quotas(&self) -> Result<BTreeMap<QuotaEntity, Quota>, String> {
        let mut quotas = BTreeMap::new();
        for (index, it) in self.client_quotas.iter().enumerate() {
            let fault = |cause| format!("spec.clientQuotas[{index}]: {cause}");
            let client_id =
                it.client_id.clone().map_or(QuotaSelector::Default, QuotaSelector::Named);
            let entity = QuotaEntity { user: QuotaSelector::Absent, client_id };
            if quotas.insert(entity, it.rates.declared().map_err(fault)?).is_some() {
                return Err(fault("an earlier entry has the same clientId".to_owned()));
            }
        }
        Ok(quotas)
    }
}
