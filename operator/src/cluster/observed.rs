//! Reads the objects that all stages of a pass start from.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::cluster_record::ClusterRecord;
use super::omissions::Exposure;
use super::pods::Pods;
use super::volumes;
use crate::children::Children;
use crate::condition::ReconcileError;
use crate::context::Context;
use crate::objects::Component;

/// What exists of a cluster at the start of a pass.
#[derive(Default)]
pub(super) struct Observed {
    pub brokers: Option<StatefulSet>,
    pub coordinators: Option<Deployment>,
    pub pods: Pods,
    pub claims: Vec<PersistentVolumeClaim>,
    pub record: ClusterRecord,
    /// The exposure that this operator process last applied.
    pub remembered_exposure: Option<Exposure>,
}

pub(super) async fn observe(
    children: &Children<'_>,
    context: &Context,
) -> Result<Observed, ReconcileError> {
    let cluster = children.parent;
    Ok(Observed {
        brokers: children.get(&Component::Broker.name(cluster)).await?,
        coordinators: children.get(&Component::Coordinator.name(cluster)).await?,
        pods: Pods::list(cluster, context).await?,
        claims: volumes::list(cluster, context).await?,
        record: ClusterRecord::read(children).await?,
        remembered_exposure: children.memory.lock().exposure.clone(),
    })
}
