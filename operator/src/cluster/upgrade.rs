//! Decides whether an upgrade may be finalized, and reports where it stands.

use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_crds::status::READY;
use millrace_crds::{StreamCluster, Upgrade, VersionsStatus};
use millrace_metadata::settings::key_min_level;
use millrace_metadata::{Config, FormatLevel};
use millrace_rpc::proto::DescribeResponse;

use super::pods::{self, Pods};
use crate::Versions;
use crate::attachment::is_attached;
use crate::condition::Condition;
use crate::confirmation::NOT_CONFIRMED;
use crate::context::Context;

/// `status.versions.finalizeAt` stays as it is while each new estimate is this close to it.
const ESTIMATE_TOLERANCE: Duration = Duration::from_secs(15);

/// What the coordinator is told about finalizing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finalization {
    After(Duration),
    Never,
    /// A pod runs another image than the spec names, or may be about to.
    AwaitsRoll,
    /// The spec is paused or invalid, and may contain an edit that asks for a rollback.
    AwaitsSpec,
}

impl Finalization {
    /// `upgrade` is absent while the spec is not applied.
    pub(super) fn decide(upgrade: Option<&Upgrade>, are_pods_final: bool) -> Finalization {
        match upgrade.map(Upgrade::finalize_after) {
            None => Finalization::AwaitsSpec,
            Some(None) => Finalization::Never,
            Some(Some(delay)) if are_pods_final => Finalization::After(delay),
            Some(Some(_)) => Finalization::AwaitsRoll,
        }
    }

    pub(super) fn delay(self) -> Option<Duration> {
        match self {
            Finalization::After(delay) => Some(delay),
            _ => None,
        }
    }
}

/// Whether every pod has its workload's current template. This compares revisions, since admission
/// webhooks may rewrite a pod's image.
pub(super) fn is_rolled_out(
    brokers: &StatefulSet,
    coordinators: &Deployment,
    pods: &Pods,
    now: Timestamp,
) -> bool {
    let observed = brokers.status.as_ref().and_then(|status| status.observed_generation);
    observed == brokers.metadata.generation
        && !pods.brokers.values().any(|pod| pods::is_outdated(pod, brokers))
        && pods::unfinished_replacement(coordinators, &pods.coordinators, now).is_none()
}

/// Finds a topic of the cluster whose spec omits a setting that is still in effect.
pub(super) fn observe_unconfirmed_topic(
    cluster: &StreamCluster,
    context: &Context,
) -> Option<String> {
    let topics = context.topics.filter(|topic| {
        let ready = topic.status.as_ref().and_then(|status| status.progress.condition(READY));
        is_attached(topic, cluster) && ready.is_some_and(|ready| ready.reason == NOT_CONFIRMED)
    });
    topics.first().map(|topic| topic.name_any())
}

/// This coordinator keeps settings that a spec omits, but one of release 0.1 would reset them. So while
/// a rollback is possible, the image changes only when no omitted setting awaits confirmation.
pub(super) fn hold_for_omissions(
    described: &DescribeResponse,
    unconfirmed_topic: Option<String>,
) -> Option<Condition> {
    if !Versions::of(described).is_rollback_possible {
        return None;
    }
    let cause = match (described.omitted_settings.first(), unconfirmed_topic) {
        (Some(sentence), _) => format!("In spec.config, {sentence}"),
        (None, Some(topic)) => format!("See the StreamTopic {topic:?}"),
        (None, None) => return None,
    };
    let message =
        format!("The image changes once no omitted setting awaits confirmation. {cause}.");
    Some(Condition::stalled(NOT_CONFIRMED, message))
}

/// The last known format level, or else the first level, which every image supports.
pub(super) fn known_level(versions: Option<&VersionsStatus>) -> FormatLevel {
    let level = versions.and_then(|versions| u32::try_from(versions.format_level).ok());
    level.map_or(FormatLevel::V1, FormatLevel)
}

/// Returns `None` until the cluster is bootstrapped or recovered. `before` is the current status.
pub(super) fn status(
    versions: Versions,
    finalization: Finalization,
    config: Option<&Config>,
    before: Option<&VersionsStatus>,
    now: Timestamp,
) -> Option<VersionsStatus> {
    let level = versions.format_level?;
    let waits_for = match (finalization, &versions.finalize_blocker) {
        (Finalization::Never, _) => "spec.upgrade.finalizeAfter is Never.".to_owned(),
        (Finalization::AwaitsSpec, _) => "Waiting for the spec to be applied.".to_owned(),
        (Finalization::AwaitsRoll, _) => "Waiting for every pod to be up to date.".to_owned(),
        (Finalization::After(_), Some(blocker)) => format!("Waiting, because {blocker}."),
        (Finalization::After(_), None) => {
            "Waiting for spec.upgrade.finalizeAfter to pass.".to_owned()
        }
    };
    let stated = before.and_then(|status| status.finalize_at.as_ref()?.parse::<Timestamp>().ok());
    let finalize_at =
        versions.finalize_in.and_then(|delay| now.checked_add(delay).ok()).map(|at| {
            let is_close =
                |time: &Timestamp| time.duration_since(at).unsigned_abs() <= ESTIMATE_TOLERANCE;
            format!("{:.0}", stated.filter(is_close).unwrap_or(at))
        });
    // A coordinator of an older release is not told of the keys that it would reject.
    let waiting_settings = match config {
        Some(config) => {
            config.keys().filter(|key| !level.allows(key_min_level(key))).cloned().collect()
        }
        None => versions.waiting_settings,
    };
    Some(VersionsStatus {
        coordinators: versions.coordinators.into_iter().collect(),
        brokers: versions.brokers.into_iter().collect(),
        format_level: level.0.into(),
        rollback_possible: versions.is_rollback_possible,
        finalization: versions.is_rollback_possible.then_some(waits_for),
        finalize_at,
        waiting_settings,
    })
}

pub(super) fn warnings(status: &VersionsStatus) -> impl Iterator<Item = String> {
    status.waiting_settings.iter().map(|key| {
        format!(
            "the setting {key} waits for format level {}: it takes effect once the cluster runs a \
             release that has it, and the upgrade is finalized",
            key_min_level(key)
        )
    })
}
