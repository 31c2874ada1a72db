//! Keeps an image that is too old for the cluster's format level away from its pods.
//!
//! Before a workload gets another image, a short-lived pod runs `millrace format-level` from it.
//! Until that has succeeded, both workloads keep the pod templates that they have.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use millrace_crds::StreamCluster;
use millrace_metadata::FormatLevel;

use super::pods;
use super::workloads::ObservedWorkloads;
use crate::condition::{Condition, ReconcileError, State, separate_transient};
use crate::context::Context;
use crate::objects::{
    Component, OPERATOR_NAME, ValidatedSpec, deployment, image_check, stateful_set,
};

const TOO_OLD: &str = "ImageTooOld";
const CHECKING: &str = "CheckingImage";
/// A check that ended without a result is repeated this long after it began.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// The errors of an image that is too old: release 0.1 lacks the command, and a later release says
/// so.
const REJECTIONS: [&str; 2] =
    ["unrecognized subcommand 'format-level'", "supports format levels up to"];
/// Every release exits with this text when it finds data above its format level.
const NEWER_DATA: &str = "the cluster's format level is";

/// The containers whose image in the spec differs from the one that their workload has now.
pub(super) fn changes(
    validated: &ValidatedSpec,
    brokers: Option<&StatefulSet>,
    coordinators: Option<&Deployment>,
) -> Vec<(Component, Container)> {
    let wanted_brokers = stateful_set::build(validated, 0, brokers);
    let wanted_coordinators = deployment::build(validated, coordinators);
    let wanted = [coordinator_container(&wanted_coordinators), broker_container(&wanted_brokers)];
    let running =
        [coordinators.and_then(coordinator_container), brokers.and_then(broker_container)];
    let components = [Component::Coordinator, Component::Broker].into_iter();
    let changes =
        components.zip(wanted).zip(running).filter_map(|((component, wanted), running)| {
            let wanted = wanted?;
            (wanted.image != running?.image).then(|| (component, wanted.clone()))
        });
    changes.collect()
}

/// The distinct images among `changes` that must prove their support of `level`.
pub(super) fn to_check(
    changes: &[(Component, Container)],
    level: FormatLevel,
) -> Vec<(Component, String)> {
    // Every release supports the first level. With a `command`, the entrypoint may not be ours.
    let unproven = changes
        .iter()
        .filter(|(_, container)| level > FormatLevel::V1 && container.command.is_none());
    let mut images = Vec::from_iter(
        unproven.filter_map(|(part, container)| Some((*part, container.image.clone()?))),
    );
    images.dedup_by(|(_, one), (_, other)| one == other);
    images
}

pub(super) struct Plan {
    /// The names of the pods whose checks are no longer needed, or are to be repeated.
    pub delete: Vec<String>,
    pub create: Option<Pod>,
    /// Why the workloads must keep their pod templates, if they must.
    pub hold: Option<Condition>,
}

/// Whether enough time has passed since the last check began for a failed check to be repeated.
pub(super) fn may_retry(cluster: &StreamCluster, context: &Context) -> bool {
    context
        .memory(cluster)
        .lock()
        .image_check_began
        .is_none_or(|began| began.elapsed() > RETRY_AFTER)
}

/// Plans the one check that `changes` need, and the deletion of all other checks' pods.
pub(super) fn plan(
    validated: &ValidatedSpec<'_>,
    changes: &[(Component, Container)],
    level: FormatLevel,
    existing: &[Pod],
    may_retry: bool,
) -> Plan {
    let images = to_check(changes, level);
    let wanted = (!images.is_empty()).then(|| image_check::build(validated, &images, level));
    let (mut current, mut delete) = (None, Vec::new());
    for pod in existing.iter().filter(|pod| !pods::is_stopping(pod)) {
        let is_wanted =
            wanted.as_ref().is_some_and(|wanted| image_check::is_same_check(wanted, pod));
        let outcome = outcome(pod, &images);
        if is_wanted && current.is_none() && !(may_retry && matches!(outcome, Outcome::Failed(_))) {
            current = Some(outcome);
        } else {
            delete.push(pod.name_any());
        }
    }
    match (current, wanted) {
        (Some(outcome), _) => Plan { delete, create: None, hold: outcome.condition(level) },
        (None, None) => Plan { delete, create: None, hold: None },
        (None, create) => {
            Plan { delete, create, hold: Outcome::Pending(String::new()).condition(level) }
        }
    }
}

/// Returns why the workloads must keep their pod templates, if they must.
pub(super) async fn apply(
    cluster: &StreamCluster,
    context: &Context,
    plan: Plan,
) -> Result<Option<Condition>, ReconcileError> {
    let api = context.api_beside::<Pod>(cluster);
    for name in &plan.delete {
        api.delete(name, &DeleteParams::default()).await?;
    }
    if let Some(pod) = &plan.create {
        let params = PostParams { dry_run: false, field_manager: Some(OPERATOR_NAME.into()) };
        let created = api.create(&params, pod).await.map_err(ReconcileError::from);
        if let Err(Condition { reason, message, .. }) = separate_transient(created)? {
            let message = format!("The pod that checks a new image cannot be created. {message}.");
            return Ok(Some(Condition::stalled(reason, message)));
        }
        context.memory(cluster).lock().image_check_began = Some(Instant::now());
    }
    Ok(plan.hold)
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Supported,
    /// This image does not support the level.
    TooOld(String),
    /// The pod has not ended. The text says what delays it, if anything does.
    Pending(String),
    /// The pod has ended for the cause in the text, which says nothing about the level.
    Failed(String),
}

pub(super) fn outcome(pod: &Pod, images: &[(Component, String)]) -> Outcome {
    let mut passed = 0;
    let mut has_failed =
        pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Failed"));
    for (component, image) in images {
        let Some(exit) = pods::last_exit(pod, *component) else { continue };
        let last_output = exit.message.as_deref().unwrap_or_default();
        if exit.exit_code == 0 {
            passed += 1;
        } else if REJECTIONS.iter().any(|words| last_output.contains(words)) {
            return Outcome::TooOld(image.clone());
        } else {
            has_failed = true;
        }
    }
    let unready_reason = pods::unready_reason(pod).unwrap_or_default();
    if passed == images.len() {
        Outcome::Supported
    } else if has_failed {
        Outcome::Failed(unready_reason)
    } else {
        Outcome::Pending(unready_reason)
    }
}

impl Outcome {
    fn condition(self, level: FormatLevel) -> Option<Condition> {
        match self {
            Outcome::Supported => None,
            Outcome::TooOld(image) => Some(Condition::stalled(
                TOO_OLD,
                format!(
                    "The image {image} is too old: it does not support the cluster's format level \
                     {level}, and a level cannot be lowered. Name an image of the release that the \
                     cluster runs, or of a later one."
                ),
            )),
            Outcome::Pending(unready_reason) | Outcome::Failed(unready_reason) => {
                let message = format!(
                    "Checking that the new image supports the cluster's format level {level}. \
                     {unready_reason}"
                );
                Some(Condition::waiting(CHECKING, message.trim_end()))
            }
        }
    }
}

/// Combines the reason for keeping the pod templates with the cluster's other condition.
pub(super) fn explain(hold: Condition, otherwise: Condition) -> Condition {
    let rest = "Changes to the pods wait, and the rest of the spec is applied.";
    match (hold.state, otherwise.state) {
        (State::Stalled, _) => Condition::stalled(
            hold.reason,
            format!("{} {rest} {}", hold.message, otherwise.message),
        ),
        (_, State::Stalled) => otherwise,
        _ => hold,
    }
}

/// Finds a pod whose image is too old already. When a new StreamCluster adopts existing volumes,
/// their format level is unknown until a broker reads them.
pub(super) fn find_too_old(workloads: &ObservedWorkloads) -> Option<Condition> {
    let brokers = workloads.pods.brokers.values().map(|pod| (Component::Broker, pod));
    let coordinators = workloads.pods.coordinators.iter().map(|pod| (Component::Coordinator, pod));
    brokers.chain(coordinators).find_map(|(component, pod)| {
        let image = container(pod.spec.as_ref(), component)?.image.as_ref()?;
        let is_current = match component {
            Component::Broker => !workloads.is_outdated(pod),
            Component::Coordinator => {
                coordinator_container(&workloads.coordinators)?.image.as_ref() == Some(image)
            }
        };
        let last_output = pods::last_exit(pod, component)?.message.as_ref()?;
        let (_, cause) = last_output.lines().last()?.split_once(NEWER_DATA)?;
        let message = format!(
            "The image {image} is too old for the cluster's data, which it leaves untouched. Name \
             an image of the release that last ran the cluster, or of a later one. Pod {} says: \
             {NEWER_DATA}{cause}",
            pod.name_any()
        );
        (is_current && !pods::is_ready(pod)).then(|| Condition::stalled(TOO_OLD, message))
    })
}

fn broker_container(brokers: &StatefulSet) -> Option<&Container> {
    container(brokers.spec.as_ref()?.template.spec.as_ref(), Component::Broker)
}

fn coordinator_container(coordinators: &Deployment) -> Option<&Container> {
    container(coordinators.spec.as_ref()?.template.spec.as_ref(), Component::Coordinator)
}

fn container(spec: Option<&PodSpec>, component: Component) -> Option<&Container> {
    spec?.containers.iter().find(|container| container.name == component.as_str())
}
