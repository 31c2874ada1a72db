//! Remembers a cluster's id and exposure beyond the life of its StreamCluster.
//!
//! The coordinator stores both. But after a StreamCluster is deleted and applied again, no
//! coordinator knows them until the brokers run, which is too late to keep a listener closed. So
//! they are also annotations of the internal CA's Secret, which is kept as long as the claims are.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use millrace_crds::{StreamCluster, StreamClusterStatus};
use millrace_rpc::proto::DescribeResponse;
use serde_json::json;

use super::omissions::Exposure;
use super::terms;
use crate::children::Children;
use crate::context::Context;
use crate::objects::secret::authority_name;
use crate::pki::Purpose;
use crate::verdict::Interruption;

const CLUSTER_ID: &str = "millrace.dev/cluster-id";
const EXPOSURE: &str = "millrace.dev/exposure";

/// As the Secret has it.
#[derive(Default)]
pub(super) struct Record {
    pub cluster_id: Option<String>,
    exposure: Option<String>,
}

impl Record {
    pub(super) async fn read(children: &Children<'_>) -> Result<Record, Interruption> {
        let name = authority_name(children.parent, Purpose::Internal);
        let Some(secret) = children.get::<Secret>(&name).await? else {
            return Ok(Record::default());
        };
        let annotation = |key| secret.annotations().get(key).cloned();
        Ok(Record { cluster_id: annotation(CLUSTER_ID), exposure: annotation(EXPOSURE) })
    }

    /// The exposure that an edit is compared with. Without one, the volumes may be new, or hold a
    /// secured cluster, so clients are kept away until the coordinator has read them.
    pub(super) fn baseline(
        &self,
        children: &Children<'_>,
        status: &StreamClusterStatus,
        running: Option<&StatefulSet>,
    ) -> Option<Exposure> {
        let remembered = children.memory.lock().exposure.clone();
        let recorded = || serde_json::from_str(self.exposure.as_ref()?).ok();
        // An operator of release 0.1 recorded only listeners, and only if the spec declared any.
        let released = || {
            status.cluster_id.as_ref()?;
            Some(Exposure::of(&terms::recorded(running?).unwrap_or_default()))
        };
        remembered.or_else(recorded).or_else(released)
    }

    /// Writes whichever of the two is given, if the Secret says something else.
    pub(super) async fn update(
        &self,
        cluster: &StreamCluster,
        context: &Context,
        cluster_id: Option<&String>,
        exposure: Option<&Exposure>,
    ) -> kube::Result<()> {
        let mut annotations = serde_json::Map::new();
        if let Some(id) = cluster_id.filter(|id| Some(*id) != self.cluster_id.as_ref()) {
            annotations.insert(CLUSTER_ID.into(), json!(id));
        }
        if let Some(exposure) = exposure {
            context.memory(cluster).lock().exposure = Some(exposure.clone());
            if Some(exposure.encode()) != self.exposure {
                annotations.insert(EXPOSURE.into(), json!(exposure.encode()));
            }
        }
        if !annotations.is_empty() {
            let patch = Patch::Merge(json!({ "metadata": { "annotations": annotations } }));
            let (secrets, params) = (context.api_beside::<Secret>(cluster), PatchParams::default());
            secrets.patch(&authority_name(cluster, Purpose::Internal), &params, &patch).await?;
        }
        Ok(())
    }
}

/// What a coordinator that knows its cluster has stored. If it has no record, `declared` stands.
pub(super) fn stored_exposure(
    described: &DescribeResponse,
    declared: &Exposure,
) -> Option<Exposure> {
    described.cluster_id?;
    Some(serde_json::from_str(&described.exposure).unwrap_or_else(|_| declared.clone()))
}
