//! Puts the spec to the coordinator, which has its say before any pod changes.

use k8s_openapi::api::apps::v1::StatefulSet;
use millrace_cluster::proto;
use millrace_crds::StreamCluster;
use millrace_rpc::proto::{ApplySpecRequest, DescribeResponse};

use super::pods::Pods;
use super::racks::Racks;
use super::recovery;
use crate::context::Context;
use crate::link::Link;
use crate::objects::Plan;
use crate::verdict::{State, Verdict};

pub(super) struct Consultation {
    /// The racks that the coordinator has been told.
    pub racks: Racks,
    /// How many brokers there may be now.
    pub replicas: i32,
    pub refusal: Option<Verdict>,
    /// To `spec.recovery`, which is put apart so that no other field can hold it up.
    pub objection: Option<Verdict>,
    pub described: Result<DescribeResponse, Verdict>,
}

pub(super) async fn consult(
    cluster: &StreamCluster,
    context: &Context,
    link: &Link,
    plan: Result<&Plan<'_>, &Verdict>,
    running: Option<&StatefulSet>,
    pods: &Pods,
) -> kube::Result<Consultation> {
    let mut racks = running.map(Racks::recorded).unwrap_or_default();
    let declared = match plan {
        Ok(plan) => {
            let located = racks.located(cluster, pods, context).await?;
            declare(link, plan, &located).await.map(|()| racks = located)
        }
        Err(fault) => Err(fault.clone()),
    };
    let refusal = declared.clone().err().filter(|verdict| verdict.state == State::Stalled);
    let (objection, described) = match &declared {
        Err(unanswered) if refusal.is_none() => (None, Err(unanswered.clone())),
        _ => (recovery::submit(link, &cluster.spec.recovery).await, link.describe().await),
    };
    let replicas = replicas(cluster.spec.replicas, running, &described);
    Ok(Consultation { racks, replicas, refusal, objection, described })
}

async fn declare(link: &Link, plan: &Plan<'_>, racks: &Racks) -> Result<(), Verdict> {
    let spec = proto::Spec {
        size: plan.cluster.spec.replicas.unsigned_abs(),
        config: plan.config.clone().into_iter().collect(),
        racks: racks.known().collect(),
        lost_volumes: Vec::new(),
    };
    match link.apply_spec(ApplySpecRequest { spec: Some(spec) }).await?.refusal {
        Some(refusal) => Err(Verdict::stalled(
            "RefusedByCoordinator",
            format!("The cluster keeps running as it was: {}", refusal.message),
        )),
        None => Ok(()),
    }
}

/// Brokers go only once the coordinator has stored the smaller size. One that is recovering takes
/// any size on trust, as it does not know yet where the replicas are.
pub(super) fn replicas(
    wanted: i32,
    running: Option<&StatefulSet>,
    described: &Result<DescribeResponse, Verdict>,
) -> i32 {
    if described
        .as_ref()
        .is_ok_and(|it| it.waiting_for.is_empty() && it.size == wanted.unsigned_abs())
    {
        return wanted;
    }
    let registered =
        described.iter().flat_map(|it| &it.brokers).filter_map(|it| it.broker.as_ref());
    let registered = registered.map(|broker| broker.id.saturating_add(1)).max();
    let present = running.and_then(|it| it.spec.as_ref()?.replicas).or(registered);
    wanted.max(present.unwrap_or_default())
}
