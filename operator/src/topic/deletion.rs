//! Carries out the deletion policy of a StreamTopic that is being deleted.

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_crds::{DeletionPolicy, StreamCluster, StreamTopic};
use millrace_rpc::proto::{DescribeResponse, ReleaseTopicRequest};

use super::successors::{self, is_successor};
use crate::condition::{Condition, ReconcileError, State};
use crate::context::Context;
use crate::coordinator_client::rejection_condition;
use crate::{attachment, deletion, sharing};

/// What can keep a topic although its policy is `Delete`.
#[derive(Default)]
pub(super) struct Observed {
    pub has_successor: bool,
    pub grace_period_end: Option<Timestamp>,
    pub is_definition_deleted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// The resource gives up its ownership, and the topic keeps its records.
    Release,
    Delete,
}

/// Succeeds once the finalizer may be removed.
pub(super) async fn run(topic: &StreamTopic, context: &Context) -> Result<(), ReconcileError> {
    // The cache is bypassed: if both resources are deleted together, the cluster's policy decides.
    let Some(cluster) = attachment::fetch(topic, context).await? else { return Ok(()) };
    // A namespace that has lost the right to the name can no longer delete the topic.
    let namespace = topic.namespace().unwrap_or_default();
    if !sharing::may_keep_topic(&cluster, &namespace, &topic.topic_name()) {
        return Ok(());
    }
    let observed = observe(topic, &cluster, context).await?;
    let plan = plan(topic, &cluster, &observed)?;
    let released = release(topic, &cluster, context, plan).await;
    context.topics.wake(|other| is_successor(other, topic, &cluster));
    Ok(outcome(plan, released)?)
}

/// Asks the API server only when the topic would otherwise be deleted now.
async fn observe(
    topic: &StreamTopic,
    cluster: &StreamCluster,
    context: &Context,
) -> kube::Result<Observed> {
    if !asks_for_deletion(topic, cluster) {
        return Ok(Observed::default());
    }
    let now = context.compare_clocks(cluster).time.earliest;
    let mut observed = Observed {
        has_successor: !context
            .topics
            .filter(|other| is_successor(other, topic, cluster))
            .is_empty(),
        grace_period_end: deletion::grace_period_end(topic, context, now),
        is_definition_deleted: false,
    };
    if !observed.has_successor && observed.grace_period_end.is_none() {
        observed.is_definition_deleted =
            deletion::is_definition_deleted::<StreamTopic>(context).await?;
        observed.has_successor = !observed.is_definition_deleted
            && successors::is_listed(topic, cluster, context).await?;
    }
    Ok(observed)
}

/// A cluster that never had an id has no topic to delete.
fn asks_for_deletion(topic: &StreamTopic, cluster: &StreamCluster) -> bool {
    topic.spec.deletion_policy == DeletionPolicy::Delete
        && cluster.status.as_ref().is_some_and(|status| status.cluster_id.is_some())
}

/// Fails with the condition to report while the grace period lasts.
pub(super) fn plan(
    topic: &StreamTopic,
    cluster: &StreamCluster,
    observed: &Observed,
) -> Result<Plan, Condition> {
    if !asks_for_deletion(topic, cluster)
        || observed.has_successor
        || observed.is_definition_deleted
    {
        return Ok(Plan::Release);
    }
    let Some(end) = observed.grace_period_end else { return Ok(Plan::Delete) };
    let message = format!(
        "The topic will be deleted at {end}. To keep it, set deletionPolicy to Retain, or apply \
         a StreamTopic of another name for it. Applying this one again cancels nothing."
    );
    Err(Condition::waiting("Deleting", message))
}

async fn release(
    topic: &StreamTopic,
    cluster: &StreamCluster,
    context: &Context,
    plan: Plan,
) -> Result<(), Condition> {
    let (coordinator, described) = attachment::describe(cluster, context).await?;
    for request in requests(topic, described, plan) {
        if let Some(rejection) = coordinator.release_topic(request).await?.rejection {
            return Err(rejection_condition(rejection));
        }
    }
    Ok(())
}

/// One request for each topic that the coordinator lists as owned by this very resource.
fn requests(
    topic: &StreamTopic,
    described: DescribeResponse,
    plan: Plan,
) -> Vec<ReleaseTopicRequest> {
    let delete = plan == Plan::Delete;
    (described.owned_topics.into_iter())
        .filter(|owned| owned.owner.as_ref().map(|owner| &owner.uid) == topic.metadata.uid.as_ref())
        .map(|owned| ReleaseTopicRequest { id: owned.id, owner: owned.owner, delete })
        .collect()
}

/// Only a failed deletion holds the resource. The cluster's reconciler releases a topic whose
/// resource is gone.
pub(super) fn outcome(plan: Plan, released: Result<(), Condition>) -> Result<(), Condition> {
    let (Plan::Delete, Err(failure)) = (plan, released) else { return Ok(()) };
    let message = format!(
        "The topic is not deleted yet; to remove this resource and keep the topic, set \
         deletionPolicy to Retain. {}",
        failure.message
    );
    Err(match failure.state {
        State::Stalled => Condition::stalled("Deleting", message),
        State::Ready | State::Reconciling => Condition::waiting("Deleting", message),
    })
}
