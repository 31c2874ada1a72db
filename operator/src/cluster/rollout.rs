//! Moves the clusters that name no image to a new operator's version, one at a time.
//!
//! A cluster has the turn until it is ready on the new version, so one that fails stops the others.
//! A cluster that is paused or not ready is skipped until that changes.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamClusterStatus};
use millrace_metadata::RELEASE;

use crate::context::Context;
use crate::objects::pinning;
use crate::verdict::Verdict;
use crate::{Options, confirmation};

/// On the StatefulSet: the revision of the operator whose defaults the pods have, or `PINNED`.
const ANNOTATION: &str = "millrace.dev/operator-revision";
const PINNED: &str = "pinned";
/// Release 0.1 recorded no revision.
const UNRECORDED: &str = "unknown";

pub(super) struct Rollout {
    /// What the StatefulSet is to record.
    revision: String,
    /// Why the cluster keeps the pods that an earlier operator gave it, if it does.
    pub hold: Option<String>,
}

impl Rollout {
    /// Takes the turn if the cluster is due and may.
    pub(super) fn decide(
        cluster: &StreamCluster,
        context: &Context,
        running: Option<&StatefulSet>,
        status: &mut StreamClusterStatus,
    ) -> Rollout {
        let current = revision(&context.options);
        if cluster.spec.image.is_some() {
            return Rollout { revision: PINNED.to_owned(), hold: None };
        }
        let recorded = running.filter(|_| status.cluster_id.is_some()).map(recorded);
        if let Some(recorded) = recorded.filter(|it| *it != PINNED && *it != current) {
            // The next operator may be what fixes a cluster that failed on the last one.
            let has_failed = status.operator_rollout.is_some();
            if !has_failed && let Err(reason) = take_turn(cluster, context, &current) {
                let hold = format!("the cluster keeps the pods of an earlier operator {reason}");
                return Rollout { revision: recorded.to_owned(), hold: Some(hold) };
            }
            status.operator_rollout = Some(current.clone());
        }
        if *context.rollout_turn.lock() == cluster.metadata.uid {
            status.operator_rollout = Some(current.clone());
        }
        Rollout { revision: current, hold: None }
    }

    pub(super) fn record(&self, brokers: &mut StatefulSet) {
        brokers.annotations_mut().insert(ANNOTATION.to_owned(), self.revision.clone());
    }
}

/// Passes the turn on if the cluster is ready on this version, or if the owner says to go on.
pub(super) fn conclude(
    cluster: &StreamCluster,
    context: &Context,
    status: &mut StreamClusterStatus,
    is_ready: bool,
) {
    let Some(rolling_to) = &status.operator_rollout else { return };
    let is_over = match cluster.spec.image {
        None => is_ready,
        // A rollback shows that the version has failed, so the others go on waiting.
        Some(_) => *rolling_to != revision(&context.options),
    };
    if is_over || confirmation::is_given(cluster, &skip_value(rolling_to)) {
        status.operator_rollout = None;
        context.rollout_turn.lock().take_if(|uid| Some(&*uid) == cluster.metadata.uid.as_ref());
    }
}

fn take_turn(cluster: &StreamCluster, context: &Context, revision: &str) -> Result<(), String> {
    if Verdict::paused(cluster).is_some() || !context.memory(cluster).lock().was_ready {
        return Err("until it is ready; to move it now, set spec.image".to_owned());
    }
    let mut turn = context.rollout_turn.lock();
    let others = context.clusters.filter(|other| {
        let rolling_to = other.status.as_ref().and_then(|it| it.operator_rollout.as_deref());
        other.metadata.uid != cluster.metadata.uid
            && (other.metadata.uid == *turn || rolling_to == Some(revision))
    });
    if let Some(other) = others.first() {
        return Err(format!(
            "until the StreamCluster {}/{} is ready on the new version; to go on without it, {} on \
             that cluster",
            other.namespace().unwrap_or_default(),
            other.name_any(),
            confirmation::instruction(&skip_value(revision)),
        ));
    }
    *turn = cluster.uid();
    Ok(())
}

fn recorded(brokers: &StatefulSet) -> &str {
    match brokers.annotations().get(ANNOTATION) {
        Some(revision) => revision,
        None if pinning::has_records(&brokers.metadata) => PINNED,
        None => UNRECORDED,
    }
}

/// Names all that an operator gives the pods of a cluster without an image.
fn revision(Options { image, image_pull_policy, json_logs, .. }: &Options) -> String {
    let pull_policy = image_pull_policy.as_deref().unwrap_or_default();
    let digest = confirmation::digest(&format!("{image} {pull_policy} {json_logs}"));
    format!("{RELEASE}-{digest}")
}

fn skip_value(revision: &str) -> String {
    format!("skip-{revision}")
}
