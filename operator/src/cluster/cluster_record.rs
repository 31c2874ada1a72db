//! Remembers a cluster's id and exposure beyond the life of its StreamCluster.
//!
//! The coordinator stores both. But after a StreamCluster is deleted and applied again, no
//! coordinator knows them until the brokers run, which is too late to keep a listener closed. So
//! they are also annotations of the internal CA's Secret, which is kept as long as the claims are.
//! A third annotation lists the restored mirrors that have no resource yet.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use millrace_crds::StreamCluster;
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use super::omissions::Exposure;
use super::restored_mirrors::RestoredMirrors;
use crate::children::Children;
use crate::condition::ReconcileError;
use crate::context::Context;
use crate::objects::secret::authority_name;
use crate::pki::CaPurpose;

const CLUSTER_ID: &str = "millrace.dev/cluster-id";
const EXPOSURE: &str = "millrace.dev/exposure";
const RESTORED_MIRRORS: &str = "millrace.dev/restored-mirrors";

/// The annotations of the Secret.
#[derive(Default)]
pub(super) struct ClusterRecord {
    pub cluster_id: Option<String>,
    pub encoded_exposure: Option<String>,
    pub restored_mirrors: Option<RestoredMirrors>,
}

#[derive(Default)]
pub(super) struct RecordUpdate {
    /// The exposure to remember for the next pass.
    pub exposure: Option<Exposure>,
    /// The annotations that the Secret lacks.
    pub annotations: serde_json::Map<String, Value>,
}

impl ClusterRecord {
    pub(super) async fn read(children: &Children<'_>) -> Result<Self, ReconcileError> {
        let name = authority_name(children.parent, CaPurpose::Internal);
        let Some(secret) = children.get::<Secret>(&name).await? else {
            return Ok(Self::default());
        };
        let annotation = |key| secret.annotations().get(key).cloned();
        let restored_mirrors =
            annotation(RESTORED_MIRRORS).and_then(|text| serde_json::from_str(&text).ok());
        Ok(Self {
            cluster_id: annotation(CLUSTER_ID),
            encoded_exposure: annotation(EXPOSURE),
            restored_mirrors,
        })
    }

    pub(super) fn exposure(&self) -> Option<Exposure> {
        serde_json::from_str(self.encoded_exposure.as_ref()?).ok()
    }

    /// Plans to record whichever of the two values is given.
    pub(super) fn plan(
        &self,
        cluster_id: Option<&str>,
        exposure: Option<Exposure>,
    ) -> RecordUpdate {
        let mut annotations = serde_json::Map::new();
        if let Some(id) = cluster_id.filter(|id| Some(*id) != self.cluster_id.as_deref()) {
            annotations.insert(CLUSTER_ID.into(), json!(id));
        }
        let encoded = exposure.as_ref().map(Exposure::encode);
        if encoded.is_some() && encoded != self.encoded_exposure {
            annotations.insert(EXPOSURE.into(), json!(encoded));
        }
        RecordUpdate { exposure, annotations }
    }

    pub(super) fn plan_restored_mirrors(&self, mirrors: Option<&RestoredMirrors>) -> RecordUpdate {
        let mut update = RecordUpdate::default();
        if mirrors.is_some() && mirrors != self.restored_mirrors.as_ref() {
            update.annotations.insert(RESTORED_MIRRORS.into(), json!(mirrors).to_string().into());
        }
        update
    }
}

pub(super) async fn apply(
    cluster: &StreamCluster,
    context: &Context,
    update: RecordUpdate,
) -> kube::Result<()> {
    if update.exposure.is_some() {
        context.memory(cluster).lock().exposure = update.exposure;
    }
    if !update.annotations.is_empty() {
        let patch = Patch::Merge(json!({ "metadata": { "annotations": update.annotations } }));
        let (secrets, params) = (context.api_beside::<Secret>(cluster), PatchParams::default());
        secrets.patch(&authority_name(cluster, CaPurpose::Internal), &params, &patch).await?;
    }
    Ok(())
}

/// The exposure that the coordinator has stored, or the declared one if it has stored none. Returns
/// `None` until the coordinator knows its cluster.
pub(super) fn stored_exposure(
    cluster: &StreamCluster,
    described: &DescribeResponse,
) -> Option<Exposure> {
    described.cluster_id?;
    Some(serde_json::from_str(&described.exposure).unwrap_or_else(|_| Exposure::of(&cluster.spec)))
}
