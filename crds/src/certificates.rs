//! `spec.certificates` and `status.certificates`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::duration::parse_duration;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(default)]
pub struct Certificates {
    /// How long clients have to load a new CA or a new client certificate before the old one stops
    /// working. The unit is `d`, `h`, `m` or `s`, and the maximum is `99d`.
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
        parse_duration(&self.overlap).unwrap_or_else(|| Self::default().overlap())
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct CertificatesStatus {
    /// The CA certificates that clients of a TLS listener must trust, in PEM. There are two during
    /// a rotation, and otherwise one.
    pub clients_ca: String,
    /// The progress of a rotation of the clients CA. Absent unless a rotation is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clients_rotation: Option<String>,
    /// The progress of a rotation of the internal CA, which authenticates the brokers, the
    /// coordinators and the operator to each other. Absent unless a rotation is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_rotation: Option<String>,
}
