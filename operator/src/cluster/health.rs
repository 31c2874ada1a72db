//! What keeps a cluster from being ready: small checks, the most basic cause first.

use k8s_openapi::api::core::v1::Pod;
use millrace_metadata::proto::broker_registration::Status;

use super::{Survey, pods, recovery};
use crate::verdict::Verdict;

type Check = fn(&Survey) -> Option<Verdict>;

/// What must hold before a ready broker is stopped. Offline partitions are not part of it, since a
/// new image may be what mends them.
const STEADY: [Check; 4] = [coordinators_run, coordinator_answers, brokers_run, brokers_are_live];

pub(super) fn check(survey: &Survey) -> Option<Verdict> {
    let verdict = check_steady(survey).or_else(|| partitions_have_leaders(survey))?;
    Some(survey.described.iter().fold(verdict, recovery::advise))
}

pub(super) fn check_steady(survey: &Survey) -> Option<Verdict> {
    STEADY.iter().find_map(|check| check(survey))
}

impl Survey {
    pub(super) fn is_outdated(&self, pod: &Pod) -> bool {
        pods::is_outdated(pod, &self.brokers)
    }

    pub(super) fn size(&self) -> i32 {
        self.brokers.spec.as_ref().and_then(|it| it.replicas).unwrap_or_default()
    }
}

fn coordinators_run(survey: &Survey) -> Option<Verdict> {
    let cause = pods::unfinished_rollout(&survey.coordinators, &survey.pods.coordinators)?;
    let message = format!("Waiting for the coordinators to be up to date and ready. {cause}");
    Some(Verdict::waiting("AwaitingCoordinator", message.trim_end()))
}

fn coordinator_answers(survey: &Survey) -> Option<Verdict> {
    survey.described.as_ref().err().cloned()
}

fn brokers_run(survey: &Survey) -> Option<Verdict> {
    let name = &survey.name;
    let troubles: Vec<_> = (0..survey.size())
        .filter_map(|id| match survey.pods.brokers.get(&id) {
            // Its turn in the roll may be what mends the container beside the broker.
            Some(pod) if survey.is_outdated(pod) && pods::is_serving(pod) => None,
            Some(pod) => pods::trouble(pod),
            None => Some(format!(
                "Pod {name}-{id} does not exist yet; if that lasts, see `kubectl describe \
                 statefulset {name}`."
            )),
        })
        .collect();
    let waiting_for = survey.described.as_ref().ok().map(|it| &it.waiting_for);
    let mut message = troubles.join(" ");
    if let Some(what) = waiting_for.filter(|what| !what.is_empty()) {
        message = format!("The coordinator is waiting: {what}. {message}");
    }
    if !message.is_empty() {
        return Some(Verdict::waiting("AwaitingBrokers", message.trim_end()));
    }
    let (id, _) = survey.pods.brokers.range(survey.size()..).next()?;
    Some(Verdict::waiting("AwaitingBrokers", format!("Waiting for pod {name}-{id} to go.")))
}

/// Kubernetes takes most of a minute to notice a dead node. The coordinator knows sooner.
fn brokers_are_live(survey: &Survey) -> Option<Verdict> {
    let described = survey.described.as_ref().ok()?;
    let message = (0..survey.size()).find_map(|id| {
        let live = described.brokers.iter().find(|it| {
            it.broker.as_ref().is_some_and(|it| it.id == id && it.status() == Status::Live)
        });
        live.is_none().then(|| {
            let name = &survey.name;
            format!(
                "Broker {id} does not answer the coordinator; check pod {name}-{id} and its node."
            )
        })
    })?;
    Some(Verdict::waiting("AwaitingBrokers", message))
}

fn partitions_have_leaders(survey: &Survey) -> Option<Verdict> {
    let described = survey.described.as_ref().ok().filter(|it| it.offline_partitions > 0)?;
    let message = format!(
        "{} of {} partitions have no leader; status.warnings says why.",
        described.offline_partitions, described.partitions
    );
    Some(Verdict::waiting("PartitionsOffline", message))
}
