//! The Secrets among the manifests, for the mirrors that name them.

use std::fmt;

use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::Value;

use super::{Diagnostic, Loaded, Manifests};
use crate::{StreamMirror, source_properties};

/// Most are another program's, and none of our business.
pub(super) struct Unread(pub(super) Value);

impl fmt::Debug for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Manifests {
    /// What a mirror's Secret stands for. `None` if it names none, or that is not here.
    pub fn source_properties(&self, mirror: &StreamMirror) -> Option<Result<String, Diagnostic>> {
        let wanted = &mirror.spec.source.secret_ref.as_ref()?.name;
        let Loaded { origin, resource: Unread(document) } = self.secrets.iter().find(|it| {
            let metadata = &it.resource.0["metadata"];
            metadata["name"] == **wanted
                && metadata["namespace"].as_str() == mirror.metadata.namespace.as_deref()
        })?;
        // The decoder's own message would quote the value.
        let Ok(Secret { data, string_data, .. }) = Secret::deserialize(document) else {
            return Some(Err(
                origin.diagnostic("data must hold base64, and stringData strings in quotes")
            ));
        };
        let coded = data.into_iter().flatten().map(|(key, it)| (key, it.0));
        let plain = string_data.into_iter().flatten().map(|(key, it)| (key, it.into_bytes()));
        let properties = source_properties(&mirror.spec.source, &coded.chain(plain).collect());
        Some(properties.map_err(|cause| origin.diagnostic(cause)))
    }
}
