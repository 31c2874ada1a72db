//! Keeps an image that is too old for the cluster's format level away from its pods.
//!
//! Before a workload gets another image, a short-lived pod runs `millrace format-level` from it.
//! Until that has succeeded, both workloads keep the pod templates that they have.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use millrace_metadata::FormatLevel;

use super::{Survey, pods};
use crate::context::Context;
use crate::objects::{Component, OPERATOR_NAME, Plan, deployment, image_check, stateful_set};
use crate::verdict::{Interruption, State, Verdict};

const TOO_OLD: &str = "ImageTooOld";
const CHECKING: &str = "CheckingImage";
/// A check that ended without a result is repeated this long after it began.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// Release 0.1 lacks the command, and a later release that is too old says so.
const REJECTIONS: [&str; 2] =
    ["unrecognized subcommand 'format-level'", "supports format levels up to"];
/// Every release exits with these words when it meets data above its level.
const NEWER_DATA: &str = "the cluster's format level is";

/// The images that the spec gives to workloads which have another one now.
pub(super) fn changes(
    plan: &Plan,
    brokers: Option<&StatefulSet>,
    coordinators: Option<&Deployment>,
) -> Vec<(Component, Container)> {
    let wanted_brokers = stateful_set::build(plan, 0, brokers);
    let wanted_coordinators = deployment::build(plan, coordinators);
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
    let unproven = changes.iter().filter(|(_, it)| level > FormatLevel::V1 && it.command.is_none());
    let mut images =
        Vec::from_iter(unproven.filter_map(|(part, it)| Some((*part, it.image.clone()?))));
    images.dedup_by(|(_, one), (_, other)| one == other);
    images
}

/// Runs the check that `changes` need, and removes the pods of all other checks. Returns why the
/// workloads must keep their templates, if they must.
pub(super) async fn check(
    plan: &Plan<'_>,
    context: &Context,
    changes: &[(Component, Container)],
    level: FormatLevel,
    existing: &[Pod],
) -> Result<Option<Verdict>, Interruption> {
    let api = context.api_beside::<Pod>(plan.cluster);
    let images = to_check(changes, level);
    let wanted = (!images.is_empty()).then(|| image_check::build(plan, &images, level));
    let memory = context.memory(plan.cluster);
    let may_retry = memory.lock().image_check_began.is_none_or(|at| at.elapsed() > RETRY_AFTER);
    let mut current = None;
    for pod in existing.iter().filter(|pod| !pods::is_stopping(pod)) {
        let is_wanted = wanted.as_ref().is_some_and(|it| image_check::is_same_check(it, pod));
        let outcome = outcome(pod, &images);
        if is_wanted && current.is_none() && !(may_retry && matches!(outcome, Outcome::Failed(_))) {
            current = Some(outcome);
        } else {
            api.delete(&pod.name_any(), &DeleteParams::default()).await?;
        }
    }
    let Some(wanted) = wanted else { return Ok(None) };
    if let Some(outcome) = current {
        return Ok(outcome.verdict(level));
    }
    let params = PostParams { dry_run: false, field_manager: Some(OPERATOR_NAME.into()) };
    match api.create(&params, &wanted).await.map_err(Interruption::from) {
        Ok(_) => {
            memory.lock().image_check_began = Some(Instant::now());
            Ok(Outcome::Pending(String::new()).verdict(level))
        }
        Err(Interruption::Verdict(Verdict { reason, message, .. })) => {
            let message = format!("The pod that checks a new image cannot be created. {message}.");
            Ok(Some(Verdict::stalled(reason, message)))
        }
        Err(error) => Err(error),
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Supported,
    /// This image does not support the level.
    TooOld(String),
    /// The pod has not ended. The text says what holds it up, if anything does.
    Pending(String),
    /// The pod has ended for the cause in the text, which says nothing about the level.
    Failed(String),
}

pub(super) fn outcome(pod: &Pod, images: &[(Component, String)]) -> Outcome {
    let mut passed = 0;
    let mut has_failed =
        pod.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Failed"));
    for (component, image) in images {
        let Some(exit) = pods::last_exit(pod, *component) else { continue };
        let last_words = exit.message.as_deref().unwrap_or_default();
        if exit.exit_code == 0 {
            passed += 1;
        } else if REJECTIONS.iter().any(|words| last_words.contains(words)) {
            return Outcome::TooOld(image.clone());
        } else {
            has_failed = true;
        }
    }
    let trouble = pods::trouble(pod).unwrap_or_default();
    if passed == images.len() {
        Outcome::Supported
    } else if has_failed {
        Outcome::Failed(trouble)
    } else {
        Outcome::Pending(trouble)
    }
}

impl Outcome {
    fn verdict(self, level: FormatLevel) -> Option<Verdict> {
        match self {
            Outcome::Supported => None,
            Outcome::TooOld(image) => Some(Verdict::stalled(
                TOO_OLD,
                format!(
                    "The image {image} is too old: it does not support the cluster's format level \
                     {level}, and a level cannot be lowered. Name an image of the release that the \
                     cluster runs, or of a later one."
                ),
            )),
            Outcome::Pending(trouble) | Outcome::Failed(trouble) => {
                let message = format!(
                    "Checking that the new image supports the cluster's format level {level}. \
                     {trouble}"
                );
                Some(Verdict::waiting(CHECKING, message.trim_end()))
            }
        }
    }
}

/// Joins why the templates are kept with how the cluster does otherwise.
pub(super) fn explain(hold: Verdict, otherwise: Verdict) -> Verdict {
    let rest = "Changes to the pods wait, and the rest of the spec is applied.";
    match (hold.state, otherwise.state) {
        (State::Stalled, _) => {
            Verdict::stalled(hold.reason, format!("{} {rest} {}", hold.message, otherwise.message))
        }
        (_, State::Stalled) => otherwise,
        _ => hold,
    }
}

/// Finds a pod that has a too old image already. Nothing tells the level of volumes that a new
/// StreamCluster takes up, until a broker reads them.
pub(super) fn find_too_old(survey: &Survey) -> Option<Verdict> {
    let brokers = survey.pods.brokers.values().map(|pod| (Component::Broker, pod));
    let coordinators = survey.pods.coordinators.iter().map(|pod| (Component::Coordinator, pod));
    brokers.chain(coordinators).find_map(|(component, pod)| {
        let image = container(pod.spec.as_ref(), component)?.image.as_ref()?;
        let is_current = match component {
            Component::Broker => !survey.is_outdated(pod),
            Component::Coordinator => {
                coordinator_container(&survey.coordinators)?.image.as_ref() == Some(image)
            }
        };
        let last_words = pods::last_exit(pod, component)?.message.as_ref()?;
        let (_, cause) = last_words.lines().last()?.split_once(NEWER_DATA)?;
        let message = format!(
            "The image {image} is too old for the cluster's data, which it leaves untouched. Name \
             an image of the release that last ran the cluster, or of a later one. Pod {} says: \
             {NEWER_DATA}{cause}",
            pod.name_any()
        );
        (is_current && !pods::is_ready(pod)).then(|| Verdict::stalled(TOO_OLD, message))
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
