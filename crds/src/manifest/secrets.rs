//! The Secrets among the manifests, from which mirrors take their credentials.

use std::fmt;

use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::Value;

use super::{Diagnostic, Loaded, Manifests};
use crate::{StreamMirror, source_properties};

/// A Secret that is parsed only if a mirror names it, because most belong to other programs.
pub(super) struct RawSecret(pub(super) Value);

impl fmt::Debug for RawSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Manifests {
    /// Converts a mirror's Secret to client properties. Returns `None` if the mirror names no Secret,
    /// or if the Secret is not among these manifests.
    pub fn source_properties(&self, mirror: &StreamMirror) -> Option<Result<String, Diagnostic>> {
        let name = &mirror.spec.source.secret_ref.as_ref()?.name;
        let Loaded { origin, resource: RawSecret(document) } =
            self.secrets.iter().find(|secret| {
                let metadata = &secret.resource.0["metadata"];
                metadata["name"] == **name
                    && metadata["namespace"].as_str() == mirror.metadata.namespace.as_deref()
            })?;
        // The deserializer's error is dropped, because it would quote the secret value.
        let Ok(Secret { data, string_data, .. }) = Secret::deserialize(document) else {
            let cause = "data must hold base64, and stringData must hold strings in quotes";
            return Some(Err(origin.diagnostic(cause)));
        };
        let decoded = data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0));
        let plain = string_data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes()));
        let properties = source_properties(&mirror.spec.source, &decoded.chain(plain).collect());
        Some(properties.map_err(|cause| origin.diagnostic(cause)))
    }
}
