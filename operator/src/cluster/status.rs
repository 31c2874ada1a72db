//! Builds a cluster's status from the findings of a pass. Nothing here reads or writes anything.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_crds::{
    CertificatesStatus, ListenerStatus, LossStatus, MovesStatus, Recovery, StreamCluster,
    StreamClusterStatus, VersionsStatus,
};
use millrace_ids::ClusterId;
use millrace_rpc::proto::DescribeResponse;

use super::certificates::CLOCK_WARNING;
use super::object_storage::ObjectStorageFindings;
use super::operator_rollout::{self, Rollout};
use super::pods::{self, Pods};
use super::upgrade::{self, Finalization};
use super::{faults, losses, moves, recovery};
use crate::condition::{Condition, State};
use crate::identity::Ids;
use crate::objects::{Component, ValidatedSpec};
use crate::report::{PlannedEvent, Report};
use crate::{Options, Versions};

/// No watch reports a change in the coordinator's view, in nodes' labels, in Secrets or in roles.
pub(super) const RECHECK_AFTER: Duration = Duration::from_secs(15);
const RECHECK_MOVES_AFTER: Duration = Duration::from_secs(2);
/// A coordinator forgets the finalization delay when its term ends, so it is told again this soon.
const RECHECK_FINALIZATION_AFTER: Duration = Duration::from_secs(3);
const RECHECK_ROLLOUT_AFTER: Duration = Duration::from_secs(3);
const RECHECK_CERTIFICATES_AFTER: Duration = Duration::from_secs(1);

/// The results of the stages, in the order of a pass. If the pass ends early, the later fields are
/// absent, and the status keeps its earlier values for them.
#[derive(Default)]
pub(super) struct Findings {
    /// The id that an earlier StreamCluster of this name left in the cluster record.
    pub recorded_cluster_id: Option<String>,
    /// Asks for omitted access controls to be confirmed.
    pub omissions_stall: Option<Condition>,
    pub rollout: Option<Rollout>,
    pub do_clocks_disagree: Option<bool>,
    pub certificates: Option<CertificatesStatus>,
    pub are_certificates_changing: bool,
    pub pod_counts: Option<PodCounts>,
    pub coordinator: Option<CoordinatorFindings>,
    pub object_storage: Option<ObjectStorageFindings>,
    pub health: Option<HealthFindings>,
    pub listeners: Option<Vec<ListenerStatus>>,
}

pub(super) struct PodCounts {
    pub all: i32,
    pub ready: i32,
}

impl PodCounts {
    pub(super) fn of_brokers(pods: &Pods) -> Self {
        let ready = pods.brokers.values().filter(|pod| pods::is_ready(pod)).count();
        Self { all: pods.brokers.len() as i32, ready: ready as i32 }
    }
}

/// Every field is empty if no coordinator responds.
#[derive(Default)]
pub(super) struct CoordinatorFindings {
    pub active_pod: Option<String>,
    pub cluster_id: Option<String>,
    pub awaited_recovery: Recovery,
}

impl CoordinatorFindings {
    pub(super) fn new(described: Option<&DescribeResponse>, pods: &Pods) -> Self {
        let Some(described) = described else { return Self::default() };
        Self {
            active_pod: pods.coordinator_at(&described.coordinator_address),
            cluster_id: described_cluster_id(described),
            awaited_recovery: recovery::awaited(described),
        }
    }
}

pub(super) fn described_cluster_id(described: &DescribeResponse) -> Option<String> {
    described.cluster_id.map(|id| ClusterId::from(id).to_string())
}

/// The parts of the status that are refreshed only when a coordinator responds.
#[derive(Clone)]
pub(super) struct HealthFindings {
    pub versions: Option<VersionsStatus>,
    pub is_finalization_pending: bool,
    pub losses: Vec<LossStatus>,
    pub moves: Option<MovesStatus>,
    pub warnings: Vec<String>,
}

impl HealthFindings {
    /// `validated` is absent while the spec is paused or invalid. `other_warnings` are about racks
    /// and volumes, and the like.
    pub(super) fn new(
        cluster: &StreamCluster,
        validated: Option<&ValidatedSpec<'_>>,
        described: &DescribeResponse,
        finalization: Finalization,
        other_warnings: Vec<String>,
        now: Timestamp,
    ) -> Self {
        let before = cluster.status.clone().unwrap_or_default();
        let running = Versions::of(described);
        let is_finalization_pending =
            running.is_rollback_possible && finalization.delay().is_some();
        let config = validated.map(|validated| &validated.config);
        let versions =
            upgrade::status(running, finalization, config, before.versions.as_ref(), now)
                .or(before.versions);
        let acknowledged = match Condition::paused(cluster) {
            Some(_) => &[][..],
            None => &cluster.spec.recovery.acknowledged_losses,
        };
        let warnings = faults::warnings(described)
            .chain(validated.iter().flat_map(|validated| validated.warnings.clone()))
            .chain(described.warnings.clone())
            .chain(versions.iter().flat_map(upgrade::warnings))
            .chain(other_warnings)
            .collect();
        Self {
            versions,
            is_finalization_pending,
            losses: losses::status(&before.losses, &described.losses, acknowledged),
            // A coordinator that is still recovering does not know the moves yet.
            moves: if described.waiting_for.is_empty() {
                moves::status(described)
            } else {
                before.moves
            },
            warnings,
        }
    }
}

pub(super) struct Plan {
    pub report: Report<StreamClusterStatus>,
    pub events: Vec<PlannedEvent>,
    /// Whether the next cluster may now roll to this operator's version.
    pub ends_rollout_turn: bool,
    /// When the next pass comes, if the cluster is ready or paused.
    pub recheck_after: Duration,
}

/// `outcome` is an error if the spec could not be applied. That condition is then reported by itself.
pub(super) fn plan(
    cluster: &StreamCluster,
    options: &Options,
    mut findings: Findings,
    outcome: Result<Condition, Condition>,
) -> Plan {
    let (omissions_stall, mut recheck_after) =
        (findings.omissions_stall.take(), recheck_after(&findings));
    let before = cluster.status.clone().unwrap_or_default();
    let outcome = match (outcome, &findings.object_storage) {
        (Ok(condition), Some(object_storage)) => Ok(object_storage.explain(condition)),
        (outcome, _) => outcome,
    };
    let mut status = merge(cluster, findings);
    let condition = match outcome {
        Ok(condition) => {
            condition.behind(ids(&mut status).report_loss(cluster, "cluster").or(omissions_stall))
        }
        Err(condition) => condition,
    };
    let is_ready = condition.state == State::Ready;
    let ended_rollout = (status.operator_rollout)
        .take_if(|revision| operator_rollout::is_turn_over(cluster, options, revision, is_ready));
    if status.moves.is_some() {
        recheck_after = recheck_after.min(RECHECK_MOVES_AFTER);
    }
    let mut events = Vec::from_iter(moves::event(before.moves.as_ref(), status.moves.as_ref()));
    events.extend(losses::events(&before.losses, &status.losses));
    Plan {
        report: Report { status, condition },
        events,
        ends_rollout_turn: ended_rollout.is_some(),
        recheck_after,
    }
}

fn merge(cluster: &StreamCluster, findings: Findings) -> StreamClusterStatus {
    let mut status = cluster.status.clone().unwrap_or_default();
    if status.cluster_id.is_none() && status.previous_cluster_id.is_none() {
        status.previous_cluster_id = findings.recorded_cluster_id;
    }
    if let Some(rollout) = findings.rollout.filter(|rollout| rollout.is_rolling) {
        status.operator_rollout = Some(rollout.revision);
    }
    status.certificates = findings.certificates.or(status.certificates);
    if let Some(counts) = findings.pod_counts {
        status.selector = Some(Component::Broker.selector_text(cluster));
        (status.replicas, status.ready_replicas) = (Some(counts.all), Some(counts.ready));
    }
    if let Some(coordinator) = findings.coordinator {
        status.active_coordinator = coordinator.active_pod;
        status.recovery = coordinator.awaited_recovery;
        if let Some(id) = coordinator.cluster_id {
            ids(&mut status).observe(id);
        }
    }
    if let Some(object_storage) = findings.object_storage {
        object_storage.record(&mut status);
    }
    if let Some(health) = findings.health {
        (status.versions, status.losses, status.moves) =
            (health.versions, health.losses, health.moves);
        status.progress.warnings = health.warnings;
    }
    // A wrong clock can be the reason why no coordinator responds, so this warning needs none.
    if let Some(do_clocks_disagree) = findings.do_clocks_disagree {
        status.progress.warnings.retain(|warning| warning != CLOCK_WARNING);
        status.progress.warnings.extend(do_clocks_disagree.then(|| CLOCK_WARNING.to_owned()));
    }
    status.listeners = findings.listeners.unwrap_or(status.listeners);
    status
}

fn recheck_after(findings: &Findings) -> Duration {
    let is_held_back = findings.rollout.as_ref().is_some_and(|rollout| rollout.hold.is_some());
    let is_finalization_pending =
        findings.health.as_ref().is_some_and(|health| health.is_finalization_pending);
    let intervals = [
        (findings.are_certificates_changing, RECHECK_CERTIFICATES_AFTER),
        (is_held_back, RECHECK_ROLLOUT_AFTER),
        (is_finalization_pending, RECHECK_FINALIZATION_AFTER),
    ];
    let applicable =
        intervals.into_iter().filter_map(|(applies, interval)| applies.then_some(interval));
    applicable.fold(RECHECK_AFTER, Duration::min)
}

fn ids(status: &mut StreamClusterStatus) -> Ids<'_> {
    Ids { current: &mut status.cluster_id, previous: &mut status.previous_cluster_id }
}
