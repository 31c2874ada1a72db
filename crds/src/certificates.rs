//! `spec.certificates`, and `status.certificates`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::span::parse_span;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(default)]
pub struct Certificates {
    /// The time that clients are given to load a new CA or a new certificate of their own, before
    /// the old one stops working. Up to `99d`; also in `h`, `m` or `s`.
    #[schemars(regex(pattern = "^([0-9]{1,3}[smh]|[0-9]{1,2}d)$"))]
    pub overlap: String,
}

impl Default for Certificates {
    fn default() -> Self {
        Self { overlap: "30d".to_owned() }
    }
}

impl Certificates {
    pub fn overlap(&self) -> Duration {
        parse_span(&self.overlap).unwrap_or_else(|| Self::default().overlap())
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct CertificatesStatus {
    /// What clients of a TLS listener are to trust, in PEM: one certificate, or two in a rotation.
    pub clients_ca: String,
    /// How far a rotation of that CA is. Absent at rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clients_rotation: Option<String>,
    /// The same, for the CA by which brokers, coordinators and the operator know each other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_rotation: Option<String>,
}
