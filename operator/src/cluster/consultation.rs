//! Puts the spec to the coordinator, which has its say before any pod changes.

use std::collections::BTreeSet;
use std::time::Instant;

use k8s_openapi::api::apps::v1::StatefulSet;
use millrace_crds::StreamCluster;
use millrace_metadata::proto::{self, broker_registration::Status};
use millrace_metadata::settings::key_min_level;
use millrace_metadata::{Config, FormatLevel};
use millrace_rpc::proto::{ApplySpecRequest, DescribeResponse, describe_response};

use super::addresses::Addresses;
use super::omissions::Exposure;
use super::pods::Pods;
use super::racks::Racks;
use super::upgrade::Finalization;
use super::{losses, recovery};
use crate::Versions;
use crate::clock::ClusterReading;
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

/// What the coordinator is to be told.
pub(super) struct Declaration<'a> {
    pub plan: Result<&'a Plan<'a>, &'a Verdict>,
    pub addresses: &'a Addresses,
    pub finalization: Finalization,
    /// Absent until it has been compared with what the coordinator has stored.
    pub exposure: Option<&'a Exposure>,
}

pub(super) async fn consult(
    cluster: &StreamCluster,
    context: &Context,
    link: &Link,
    declaration: Declaration<'_>,
    running: Option<&StatefulSet>,
    pods: &Pods,
) -> kube::Result<Consultation> {
    let mut racks = running.map(Racks::recorded).unwrap_or_default();
    let declared = match declaration.plan {
        Ok(plan) => {
            let located = racks.located(cluster, pods, context).await?;
            declare(link, plan, &located, &declaration).await.map(|()| racks = located)
        }
        Err(fault) => {
            let versions = cluster.status.as_ref().and_then(|status| status.versions.as_ref());
            if versions.is_some_and(|versions| versions.rollback_possible) {
                // Without a spec, this only stops the delay. The next pass repeats it.
                _ = link.apply_spec(ApplySpecRequest::default()).await;
            }
            Err(fault.clone())
        }
    };
    if declared.is_ok() {
        context.memory(cluster).lock().declared = Some(cluster.spec.clone());
    }
    let refusal = declared.clone().err().filter(|verdict| verdict.state == State::Stalled);
    let (objection, described) = match &declared {
        Err(verdict) if verdict.is_paused() => (None, link.describe().await),
        Err(unanswered) if refusal.is_none() => (None, Err(unanswered.clone())),
        _ => {
            let objection = recovery::submit(link, &cluster.spec.recovery).await;
            let acknowledged = &cluster.spec.recovery.acknowledged_losses;
            match link.describe().await {
                Ok(described) => {
                    (objection, losses::acknowledge(link, acknowledged, described).await)
                }
                unanswered => (objection, unanswered),
            }
        }
    };
    if let Ok(described) = &described {
        let reading = ClusterReading { agreed: described.time.map(Into::into), at: Instant::now() };
        context.memory(cluster).lock().cluster_time = Some(reading);
    }
    let replicas = replicas(cluster.spec.replicas, running, &described);
    Ok(Consultation { racks, replicas, refusal, objection, described })
}

async fn declare(
    link: &Link,
    plan: &Plan<'_>,
    racks: &Racks,
    &Declaration { addresses, finalization, exposure, .. }: &Declaration<'_>,
) -> Result<(), Verdict> {
    let spec = proto::ClusterSpec {
        broker_count: plan.cluster.spec.replicas.unsigned_abs(),
        config: known_config(link, &plan.config).await?.into_iter().collect(),
        racks: racks.known().collect(),
        lost_volumes: Vec::new(),
        has_ordinals: true,
        is_balancing_off: plan.balancing.is_off,
        throttle_bytes_per_second: plan.balancing.throttle_bytes_per_second.map_or(0, Into::into),
        super_users: plan.cluster.spec.super_users.clone(),
        client_quotas: plan.client_quotas.clone().into_iter().map(Into::into).collect(),
        addresses: addresses.declared(),
        is_secured: exposure.map(Exposure::is_secured),
        exposure: exposure.map(Exposure::encode).unwrap_or_default(),
    };
    let finalize_after_ms = finalization.delay().map(|delay| delay.as_millis() as u64);
    match link.apply_spec(ApplySpecRequest { spec: Some(spec), finalize_after_ms }).await?.rejection
    {
        Some(refusal) => Err(Verdict::stalled(
            "RefusedByCoordinator",
            format!("The cluster keeps running as it was: {}", refusal.message),
        )),
        None => Ok(()),
    }
}

/// Leaves out the keys of a later release than the coordinator's. That coordinator would reject the
/// whole spec, and with it the image that brings the release.
async fn known_config(link: &Link, config: &Config) -> Result<Config, Verdict> {
    let mut config = config.clone();
    if config.keys().any(|key| key_min_level(key) > FormatLevel::V1) {
        let supported = Versions::of(&link.describe().await?).max_format_level;
        config.retain(|key, _| supported.allows(key_min_level(key)));
    }
    Ok(config)
}

/// The listeners that every broker has, and whether all that any broker has authenticate.
pub(super) fn registered_listeners(described: &DescribeResponse) -> (BTreeSet<String>, bool) {
    let brokers = || described.brokers.iter().filter_map(|it| it.broker.as_ref());
    let is_everywhere = |name: &String| {
        let mut live = brokers().filter(|it| it.status() != Status::Dead);
        live.all(|broker| broker.listeners.iter().any(|it| it.name == *name))
    };
    let names: BTreeSet<_> = brokers().flat_map(|it| &it.listeners).map(|it| &it.name).collect();
    // A broker that lists none has the plain one.
    let is_closed = |it: &proto::BrokerRegistration| {
        !it.listeners.is_empty() && it.listeners.iter().all(|it| it.authenticates)
    };
    let do_all_authenticate = !names.is_empty() && brokers().all(is_closed);
    (names.into_iter().filter(|it| is_everywhere(it)).cloned().collect(), do_all_authenticate)
}

/// Brokers go only once the coordinator has stored the smaller size, and has emptied them. One that
/// is recovering takes any size on trust, as it does not know yet where the replicas are.
pub(super) fn replicas(
    wanted: i32,
    running: Option<&StatefulSet>,
    described: &Result<DescribeResponse, Verdict>,
) -> i32 {
    let brokers = described.iter().flat_map(|it| &it.brokers);
    let up_to = |it: &describe_response::Broker| Some(it.broker.as_ref()?.id.saturating_add(1));
    let is_stored = |it: &DescribeResponse| {
        it.waiting_for.is_empty() && it.broker_count == wanted.unsigned_abs()
    };
    let needed = if described.as_ref().is_ok_and(is_stored) {
        brokers.filter(|it| it.replicas > 0).filter_map(up_to).max()
    } else {
        running.and_then(|it| it.spec.as_ref()?.replicas).or(brokers.filter_map(up_to).max())
    };
    wanted.max(needed.unwrap_or_default())
}
