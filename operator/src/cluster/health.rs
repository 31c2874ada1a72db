//! Finds what keeps a cluster from being ready. The checks run in order, the most basic cause
//! first.

use millrace_metadata::proto::broker_registration::Status;

use super::workloads::ObservedWorkloads;
use super::{pods, recovery};
use crate::condition::Condition;

type Check = fn(&ObservedWorkloads) -> Option<Condition>;

/// What must hold before a ready broker is stopped. Offline partitions are not checked, since a new
/// image may be what fixes them.
const STEADY: [Check; 4] = [coordinators_run, coordinator_responds, brokers_run, brokers_are_live];

pub(super) fn check(workloads: &ObservedWorkloads) -> Option<Condition> {
    let condition = check_steady(workloads).or_else(|| partitions_have_leaders(workloads))?;
    Some(workloads.described.iter().fold(condition, recovery::advise))
}

pub(super) fn check_steady(workloads: &ObservedWorkloads) -> Option<Condition> {
    STEADY.iter().find_map(|check| check(workloads))
}

fn coordinators_run(workloads: &ObservedWorkloads) -> Option<Condition> {
    let cause = pods::unfinished_rollout(&workloads.coordinators, &workloads.pods.coordinators)?;
    let message = format!("Waiting for the coordinators to be up to date and ready. {cause}");
    Some(Condition::waiting("AwaitingCoordinator", message.trim_end()))
}

fn coordinator_responds(workloads: &ObservedWorkloads) -> Option<Condition> {
    workloads.described.as_ref().err().cloned()
}

fn brokers_run(workloads: &ObservedWorkloads) -> Option<Condition> {
    let name = &workloads.name;
    let unready_reasons: Vec<_> = (0..workloads.size())
        .filter_map(|id| match workloads.pods.brokers.get(&id) {
            // The broker serves, and its restart may be what fixes the failing sidecar.
            Some(pod) if workloads.is_outdated(pod) && pods::is_serving(pod) => None,
            Some(pod) => pods::unready_reason(pod),
            None => Some(format!(
                "Pod {name}-{id} does not exist yet; if that lasts, see `kubectl describe \
                 statefulset {name}`."
            )),
        })
        .collect();
    let waiting_for = workloads.described.as_ref().ok().map(|described| &described.waiting_for);
    let mut message = unready_reasons.join(" ");
    if let Some(what) = waiting_for.filter(|what| !what.is_empty()) {
        message = format!("The coordinator is waiting: {what}. {message}");
    }
    if !message.is_empty() {
        return Some(Condition::waiting("AwaitingBrokers", message.trim_end()));
    }
    let (id, _) = workloads.pods.brokers.range(workloads.size()..).next()?;
    Some(Condition::waiting(
        "AwaitingBrokers",
        format!("Waiting for pod {name}-{id} to be deleted."),
    ))
}

/// Kubernetes takes most of a minute to notice a dead node. The coordinator knows sooner.
fn brokers_are_live(workloads: &ObservedWorkloads) -> Option<Condition> {
    let described = workloads.described.as_ref().ok()?;
    let message = (0..workloads.size()).find_map(|id| {
        let live = described.brokers.iter().find(|entry| {
            entry
                .broker
                .as_ref()
                .is_some_and(|broker| broker.id == id && broker.status() == Status::Live)
        });
        live.is_none().then(|| {
            let name = &workloads.name;
            format!(
                "Broker {id} does not respond to the coordinator; check pod {name}-{id} and its node."
            )
        })
    })?;
    Some(Condition::waiting("AwaitingBrokers", message))
}

fn partitions_have_leaders(workloads: &ObservedWorkloads) -> Option<Condition> {
    let described =
        workloads.described.as_ref().ok().filter(|described| described.offline_partitions > 0)?;
    let message = format!(
        "{} of {} partitions have no leader; status.warnings says why.",
        described.offline_partitions, described.partitions
    );
    Some(Condition::waiting("PartitionsOffline", message))
}
