//! Moves the clusters that name no image to a new operator's version, one at a time.
//!
//! A cluster has the turn until it is ready on the new version, so a cluster that fails stops the
//! others. A cluster that is paused or not ready is skipped until that changes.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::ResourceExt;
use millrace_crds::StreamCluster;
use millrace_metadata::RELEASE;

use crate::condition::Condition;
use crate::context::Context;
use crate::objects::pinning;
use crate::{Options, confirmation};

/// On the StatefulSet: the revision of the operator whose defaults the pods have, or `PINNED`.
const ANNOTATION: &str = "millrace.dev/operator-revision";
const PINNED: &str = "pinned";
/// Release 0.1 recorded no revision.
const UNRECORDED: &str = "unknown";

#[derive(Default)]
pub(super) struct Observed {
    /// Whether the last pass found this cluster ready.
    pub was_ready: bool,
    pub has_turn: bool,
    /// Another cluster that has the turn.
    pub rolling_cluster: Option<Arc<StreamCluster>>,
}

#[derive(Clone, Default)]
pub(super) struct Rollout {
    /// The revision that the StatefulSet is to record.
    pub revision: String,
    /// Why the cluster keeps the pods that an earlier operator gave it, if it does.
    pub hold: Option<String>,
    /// Whether the status is to say that the cluster rolls to `revision`.
    pub is_rolling: bool,
    pub takes_turn: bool,
}

impl Rollout {
    pub(super) fn record(&self, brokers: &mut StatefulSet) {
        brokers.annotations_mut().insert(ANNOTATION.to_owned(), self.revision.clone());
    }
}

/// The turn stays locked through all three steps, so that two clusters cannot both take it.
pub(super) fn run(
    cluster: &StreamCluster,
    context: &Context,
    brokers: Option<&StatefulSet>,
) -> Rollout {
    let was_ready = context.memory(cluster).lock().was_ready;
    let mut turn = context.rollout_turn.lock();
    let current = revision(&context.options);
    let rolling_clusters = context.clusters.filter(|other| {
        let rolling_to = other.status.as_ref().and_then(|status| status.operator_rollout.as_ref());
        other.metadata.uid != cluster.metadata.uid
            && (other.metadata.uid == *turn || rolling_to == Some(&current))
    });
    let has_turn = *turn == cluster.metadata.uid;
    let observed =
        Observed { was_ready, has_turn, rolling_cluster: rolling_clusters.into_iter().next() };
    let rollout = plan(cluster, current, brokers, &observed);
    if rollout.takes_turn {
        *turn = cluster.uid();
    }
    rollout
}

/// `current` is this operator's revision.
pub(super) fn plan(
    cluster: &StreamCluster,
    current: String,
    brokers: Option<&StatefulSet>,
    observed: &Observed,
) -> Rollout {
    if cluster.spec.image.is_some() {
        return Rollout { revision: PINNED.to_owned(), ..Rollout::default() };
    }
    let has_run = cluster.status.as_ref().is_some_and(|status| status.cluster_id.is_some());
    let recorded = brokers.filter(|_| has_run).map(recorded);
    let Some(outdated) = recorded.filter(|revision| *revision != PINNED && *revision != current)
    else {
        return Rollout { revision: current, is_rolling: observed.has_turn, ..Rollout::default() };
    };
    // A cluster that failed on the last operator needs no turn: this operator may be the fix.
    let has_failed =
        cluster.status.as_ref().is_some_and(|status| status.operator_rollout.is_some());
    if !has_failed && let Some(obstacle) = obstacle(cluster, observed, &current) {
        let hold = Some(format!("the cluster keeps the pods of an earlier operator {obstacle}"));
        return Rollout { revision: outdated.to_owned(), hold, ..Rollout::default() };
    }
    Rollout { revision: current, hold: None, is_rolling: true, takes_turn: !has_failed }
}

/// Says until when the cluster cannot take the turn.
fn obstacle(cluster: &StreamCluster, observed: &Observed, revision: &str) -> Option<String> {
    if Condition::paused(cluster).is_some() || !observed.was_ready {
        return Some("until it is ready; to move it now, set spec.image".to_owned());
    }
    let other = observed.rolling_cluster.as_ref()?;
    Some(format!(
        "until the StreamCluster {}/{} is ready on the new version; to go on without it, {} on \
         that cluster",
        other.namespace().unwrap_or_default(),
        other.name_any(),
        confirmation::instruction(&skip_value(revision)),
    ))
}

/// The turn ends when the cluster is ready on the new revision, or when the annotation skips it.
pub(super) fn is_turn_over(
    cluster: &StreamCluster,
    options: &Options,
    rolling_to: &str,
    is_ready: bool,
) -> bool {
    let is_over = match cluster.spec.image {
        None => is_ready,
        // A rollback shows that the version has failed, so the other clusters keep waiting.
        Some(_) => rolling_to != revision(options),
    };
    is_over || confirmation::is_given(cluster, &skip_value(rolling_to))
}

pub(super) fn end_turn(cluster: &StreamCluster, context: &Context) {
    context.rollout_turn.lock().take_if(|uid| Some(&*uid) == cluster.metadata.uid.as_ref());
}

fn recorded(brokers: &StatefulSet) -> &str {
    match brokers.annotations().get(ANNOTATION) {
        Some(revision) => revision,
        None if pinning::has_records(&brokers.metadata) => PINNED,
        None => UNRECORDED,
    }
}

/// Identifies everything that this operator puts into the pods of a cluster that names no image.
fn revision(Options { image, image_pull_policy, json_logs, .. }: &Options) -> String {
    let pull_policy = image_pull_policy.as_deref().unwrap_or_default();
    let digest = confirmation::digest(&format!("{image} {pull_policy} {json_logs}"));
    format!("{RELEASE}-{digest}")
}

fn skip_value(revision: &str) -> String {
    format!("skip-{revision}")
}
