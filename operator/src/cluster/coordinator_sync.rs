//! Sends the spec to the coordinator, which can reject it before any pod changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use k8s_openapi::api::apps::v1::StatefulSet;
use millrace_crds::StreamCluster;
use millrace_metadata::FormatLevel;
use millrace_metadata::proto::{self, broker_registration::Status};
use millrace_metadata::settings::key_min_level;
use millrace_rpc::proto::{ApplySpecRequest, DescribeResponse, describe_response};

use super::addresses::Addresses;
use super::observed::Observed;
use super::omissions::Exposure;
use super::racks::{self, NodeRack, Racks};
use super::upgrade::Finalization;
use super::{losses, recovery};
use crate::Versions;
use crate::clock::ClusterReading;
use crate::condition::{Condition, State};
use crate::context::Context;
use crate::coordinator_client::CoordinatorClient;
use crate::objects::ValidatedSpec;

/// What the earlier stages have decided to tell the coordinator.
pub(super) struct Inputs<'a> {
    /// An error says why the spec must not be sent.
    pub spec: Result<&'a ValidatedSpec<'a>, &'a Condition>,
    pub addresses: &'a Addresses,
    pub finalization: Finalization,
    /// Absent until the exposure has been compared with the one that the coordinator has stored.
    pub exposure: Option<&'a Exposure>,
}

#[derive(Default)]
pub(super) struct ObservedForSync {
    pub nodes: BTreeMap<i32, NodeRack>,
    /// The coordinator's highest format level. It is read only if a setting needs more than level 1.
    pub max_format_level: Option<Result<FormatLevel, Condition>>,
}

pub(super) enum Plan {
    ApplySpec {
        request: Box<ApplySpecRequest>,
        racks: Racks,
    },
    /// The spec is not sent. While a rollback is possible, the delay before finalization is stopped.
    Withhold {
        cause: Condition,
        stops_finalization: bool,
    },
}

/// The result of this stage.
pub(super) struct Synced {
    /// The racks that the coordinator has been told.
    pub racks: Racks,
    /// Why the spec is stalled, if it is.
    pub rejection: Option<Condition>,
    /// Why `spec.recovery` is rejected. It is sent by itself, so that no other field can block it.
    pub recovery_rejection: Option<Condition>,
    pub described: Result<DescribeResponse, Condition>,
}

pub(super) async fn run(
    cluster: &StreamCluster,
    context: &Context,
    coordinator: &CoordinatorClient,
    observed: &Observed,
    inputs: Inputs<'_>,
) -> kube::Result<Synced> {
    let found = match inputs.spec {
        Ok(validated) => observe(validated, context, coordinator, observed).await?,
        Err(_) => ObservedForSync::default(),
    };
    let recorded_racks = observed.brokers.as_ref().map(Racks::recorded).unwrap_or_default();
    let plan = plan(cluster, &inputs, &recorded_racks, &found);

    let memory = context.memory(cluster);
    if let Some(node) = found.nodes.values().next_back() {
        memory.lock().are_nodes_forbidden = *node == NodeRack::Forbidden;
    }
    let (racks, failure) = match apply(coordinator, plan).await {
        Ok(racks) => {
            memory.lock().accepted_spec = Some(cluster.spec.clone());
            (racks, None)
        }
        Err(failure) => (recorded_racks, Some(failure)),
    };
    let rejection = failure.clone().filter(|failure| failure.state == State::Stalled);
    let (recovery_rejection, described) = match failure {
        Some(failure) if failure.is_paused() => (None, coordinator.describe().await),
        Some(unavailable) if rejection.is_none() => (None, Err(unavailable)),
        _ => {
            let recovery_rejection = recovery::submit(coordinator, &cluster.spec.recovery).await;
            let acknowledged = &cluster.spec.recovery.acknowledged_losses;
            (recovery_rejection, losses::acknowledge(coordinator, acknowledged).await)
        }
    };
    if let Ok(described) = &described {
        let reading = ClusterReading { agreed: described.time.map(Into::into), at: Instant::now() };
        memory.lock().cluster_time = Some(reading);
    }
    Ok(Synced { racks, rejection, recovery_rejection, described })
}

async fn observe(
    validated: &ValidatedSpec<'_>,
    context: &Context,
    coordinator: &CoordinatorClient,
    observed: &Observed,
) -> kube::Result<ObservedForSync> {
    let nodes = racks::observe(validated.cluster, context, &observed.pods).await?;
    let mut max_format_level = None;
    if validated.config.keys().any(|key| key_min_level(key) > FormatLevel::V1) {
        let described = coordinator.describe().await;
        max_format_level =
            Some(described.map(|described| Versions::of(&described).max_format_level));
    }
    Ok(ObservedForSync { nodes, max_format_level })
}

pub(super) fn plan(
    cluster: &StreamCluster,
    inputs: &Inputs<'_>,
    recorded_racks: &Racks,
    found: &ObservedForSync,
) -> Plan {
    let validated = match inputs.spec {
        Ok(validated) => validated,
        Err(cause) => {
            let versions = cluster.status.as_ref().and_then(|status| status.versions.as_ref());
            let stops_finalization = versions.is_some_and(|versions| versions.rollback_possible);
            return Plan::Withhold { cause: cause.clone(), stops_finalization };
        }
    };
    let mut config = validated.config.clone();
    match &found.max_format_level {
        // A coordinator rejects the whole spec for a key of a later release, and with it the image
        // that brings that release.
        Some(Ok(level)) => config.retain(|key, _| level.allows(key_min_level(key))),
        Some(Err(unavailable)) => {
            return Plan::Withhold { cause: unavailable.clone(), stops_finalization: false };
        }
        None => {}
    }
    let racks = recorded_racks.updated(&found.nodes, cluster.spec.replicas);
    let spec = proto::ClusterSpec {
        broker_count: cluster.spec.replicas.unsigned_abs(),
        config: config.into_iter().collect(),
        racks: racks.known().collect(),
        lost_volumes: Vec::new(),
        has_ordinals: true,
        is_balancing_off: validated.balancing.is_off,
        throttle_bytes_per_second: validated
            .balancing
            .throttle_bytes_per_second
            .map_or(0, Into::into),
        super_users: cluster.spec.super_users.clone(),
        client_quotas: validated.client_quotas.clone().into_iter().map(Into::into).collect(),
        addresses: inputs.addresses.declared(),
        is_secured: inputs.exposure.map(Exposure::is_secured),
        exposure: inputs.exposure.map(Exposure::encode).unwrap_or_default(),
        object_storage: validated.object_storage.clone(),
    };
    let finalize_after_ms = inputs.finalization.delay().map(|delay| delay.as_millis() as u64);
    Plan::ApplySpec {
        request: Box::new(ApplySpecRequest { spec: Some(spec), finalize_after_ms }),
        racks,
    }
}

/// Returns the racks if the coordinator has accepted the spec.
async fn apply(coordinator: &CoordinatorClient, plan: Plan) -> Result<Racks, Condition> {
    match plan {
        Plan::ApplySpec { request, racks } => {
            let Some(rejection) = coordinator.apply_spec(*request).await?.rejection else {
                return Ok(racks);
            };
            let message = format!("The cluster keeps running as it was: {}", rejection.message);
            Err(Condition::stalled("RefusedByCoordinator", message))
        }
        Plan::Withhold { cause, stops_finalization } => {
            if stops_finalization {
                // A request without a spec only stops the delay. The next pass repeats it.
                _ = coordinator.apply_spec(ApplySpecRequest::default()).await;
            }
            Err(cause)
        }
    }
}

/// Returns the listeners that every live broker has, and whether every listener of every broker
/// authenticates its clients.
pub(super) fn registered_listeners(described: &DescribeResponse) -> (BTreeSet<String>, bool) {
    let brokers = || described.brokers.iter().filter_map(|entry| entry.broker.as_ref());
    let is_everywhere = |name: &String| {
        let mut live = brokers().filter(|broker| broker.status() != Status::Dead);
        live.all(|broker| broker.listeners.iter().any(|listener| listener.name == *name))
    };
    let names: BTreeSet<_> =
        brokers().flat_map(|broker| &broker.listeners).map(|listener| &listener.name).collect();
    // A broker that lists no listener has the plaintext one.
    let is_closed = |broker: &proto::BrokerRegistration| {
        !broker.listeners.is_empty()
            && broker.listeners.iter().all(|listener| listener.authenticates)
    };
    let do_all_authenticate = !names.is_empty() && brokers().all(is_closed);
    (names.into_iter().filter(|name| is_everywhere(name)).cloned().collect(), do_all_authenticate)
}

/// The size of the StatefulSet. It shrinks only once the coordinator has stored the smaller size
/// and has drained the brokers. A coordinator that is recovering does not count: it accepts any
/// size, because it does not know yet where the replicas are.
pub(super) fn replicas(
    wanted: i32,
    running: Option<&StatefulSet>,
    described: &Result<DescribeResponse, Condition>,
) -> i32 {
    let brokers = described.iter().flat_map(|described| &described.brokers);
    let up_to =
        |entry: &describe_response::Broker| Some(entry.broker.as_ref()?.id.saturating_add(1));
    let is_stored = |described: &DescribeResponse| {
        described.waiting_for.is_empty() && described.broker_count == wanted.unsigned_abs()
    };
    let needed = if described.as_ref().is_ok_and(is_stored) {
        brokers.filter(|entry| entry.replicas > 0).filter_map(up_to).max()
    } else {
        running
            .and_then(|brokers| brokers.spec.as_ref()?.replicas)
            .or(brokers.filter_map(up_to).max())
    };
    wanted.max(needed.unwrap_or_default())
}
