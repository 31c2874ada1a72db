//! The StreamTopic reconciler.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::{DeletionPolicy, StreamCluster, StreamTopic, StreamTopicStatus};
use millrace_ids::TopicId;
use millrace_metadata::settings::{check_topic_config, check_topic_name};
use millrace_rpc::proto::{AdminResult, ApplyTopicRequest, NewTopic, ReleaseTopicRequest};

use crate::attachment::{self, Attached, still_stands};
use crate::cluster::faults;
use crate::context::Context;
use crate::identity::Ids;
use crate::link::refused;
use crate::sharing::{self, Claim};
use crate::successors::{self, is_successor};
use crate::verdict::{Interruption, State, Verdict};
use crate::{confirmation, deletion, finalizer, report};

/// A change in the cluster's status also brings a pass, so this only catches the rest.
const RECHECK_AFTER: Duration = Duration::from_secs(60);

pub(crate) async fn reconcile(
    topic: Arc<StreamTopic>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (topic, context) = (&*topic, &*context);
    let mut status = topic.status.clone().unwrap_or_default();
    let converging = converge(topic, context, &mut status);
    let releasing = release(topic, context);
    let Some(verdict) = finalizer::around(topic, context, converging, releasing).await? else {
        return Ok(Action::await_change());
    };
    if !still_stands(topic, &verdict) {
        report::conclude(context, topic, status, &verdict).await?;
    }
    if verdict.reason == "NameTaken" {
        let is_deleted = |other: &StreamTopic| other.metadata.deletion_timestamp.is_some();
        context.topics.wake(|other| is_deleted(other) && successors::share_name(other, topic));
    }
    // During the grace period, whatever could change the outcome brings a pass by itself.
    let now = Timestamp::now();
    Ok(match deletion::grace_period_end(topic, context, now) {
        Some(end) => Action::requeue(end.duration_since(now).unsigned_abs().min(RECHECK_AFTER)),
        None => verdict.next_pass(RECHECK_AFTER),
    })
}

async fn converge(
    topic: &StreamTopic,
    context: &Context,
    status: &mut StreamTopicStatus,
) -> Result<Verdict, Interruption> {
    if let Some(paused) = Verdict::paused(topic) {
        return Ok(paused);
    }
    let request = request(topic)?;
    let attached = attachment::attach(topic, context, Claim::Topic(&topic.topic_name())).await;
    if matches!(&attached, Err(Interruption::Verdict(it)) if it.state == State::Stalled) {
        ids(status).detach();
        (status.partitions, status.replication_factor) = (None, None);
    }
    let (cluster, link) = attached?;
    let result = link.apply_topic(request).await?;
    let omitted = confirmation::omitted_settings(&result.omitted_settings);
    let verdict = judge(result, status);
    let expired = context.memory(&cluster).lock().expired_certificate.clone();
    let stall = ids(status).report_loss(topic, "topic").or(omitted);
    Ok(match stall.or(expired.as_deref().map(faults::certificate_stall)) {
        Some(stall) => stall.over(verdict),
        None => verdict,
    })
}

fn ids(status: &mut StreamTopicStatus) -> Ids<'_> {
    Ids { current: &mut status.topic_id, previous: &mut status.previous_topic_id }
}

fn request(topic: &StreamTopic) -> Result<ApplyTopicRequest, Verdict> {
    let bad_config =
        |cause: String| Verdict::stalled("InvalidConfig", format!("spec.config: {cause}"));
    let declared = topic.declared().map_err(|error| bad_config(error.to_string()))?;
    check_topic_config(&declared.config).map_err(|error| bad_config(error.to_string()))?;
    check_topic_name(&declared.name)
        .map_err(|it| Verdict::stalled("InvalidName", it.to_string()))?;
    let owner = Some(topic.as_owner());
    let topic = NewTopic {
        name: declared.name,
        partitions: declared.partitions,
        replication_factor: declared.replication_factor,
        config: declared.config.into_iter().collect(),
        assignments: Vec::new(),
    };
    Ok(ApplyTopicRequest { topic: Some(topic), owner })
}

fn judge(result: AdminResult, status: &mut StreamTopicStatus) -> Verdict {
    if let Some(refusal) = result.rejection {
        return refused(refusal);
    }
    if let Some(id) = result.id {
        ids(status).observe(TopicId::from(id).to_string());
    }
    status.partitions = Some(result.partitions);
    status.replication_factor = Some(result.replication_factor);
    status.progress.warnings = result.warnings;
    if result.offline_partitions > 0 {
        let message = format!(
            "{} of {} partitions have no leader; the StreamCluster's status says why.",
            result.offline_partitions, result.partitions
        );
        return Verdict::waiting("PartitionsOffline", message);
    }
    for (count, cause) in [
        (
            result.unwritable_partitions,
            "all writes, because their leader's disk is full or failing",
        ),
        (result.under_min_isr_partitions, "writes with acks=all, because their ISR is too small"),
    ] {
        if count > 0 {
            let message = format!(
                "{count} of {} partitions reject {cause}; the StreamCluster's status says more.",
                result.partitions
            );
            return Verdict::waiting("WritesRejected", message);
        }
    }
    if result.changing_partitions > 0 {
        let message = format!(
            "{} of {} partitions do not have the declared number of replicas yet; the \
             StreamCluster's status.moves says how far they are.",
            result.changing_partitions, result.partitions
        );
        return Verdict::waiting("MovingReplicas", message);
    }
    // Replicas that lag are the cluster's news: each restart would otherwise rewrite every topic.
    Verdict::ready("Every partition has a leader.")
}

/// Carries out the deletion policy.
async fn release(topic: &StreamTopic, context: &Context) -> Result<(), Interruption> {
    // Not from the cache: when both are deleted together, the cluster's policy decides.
    let (cluster, namespace) = (attachment::fetch(topic, context).await?, topic.namespace());
    // A namespace that has lost the name can no longer delete the topic.
    let Some(cluster) = cluster.filter(|it| {
        sharing::may_keep_topic(it, &namespace.unwrap_or_default(), &topic.topic_name())
    }) else {
        return Ok(());
    };
    let was_founded = cluster.status.as_ref().is_some_and(|it| it.cluster_id.is_some());
    let delete = was_founded && must_delete(topic, &cluster, context).await?;
    let ended = end_ownership(topic, &cluster, context, delete).await;
    context.topics.wake(|other| is_successor(other, topic, &cluster));
    match ended {
        Err(Verdict { state, message, .. }) if delete => {
            let message = format!(
                "The topic is not deleted yet; to let this resource go without it, set \
                 deletionPolicy to Retain. {message}"
            );
            let verdict = if state == State::Stalled { Verdict::stalled } else { Verdict::waiting };
            Err(verdict("Deleting", message).into())
        }
        // The cluster's reconciler releases a topic whose resource has gone.
        Ok(()) | Err(_) => Ok(()),
    }
}

/// Fails with the wait for the grace period.
async fn must_delete(
    topic: &StreamTopic,
    cluster: &StreamCluster,
    context: &Context,
) -> Result<bool, Interruption> {
    if topic.spec.deletion_policy == DeletionPolicy::Retain
        || !context.topics.filter(|other| is_successor(other, topic, cluster)).is_empty()
    {
        return Ok(false);
    }
    let now = context.compare_clocks(cluster).time.earliest;
    if let Some(end) = deletion::grace_period_end(topic, context, now) {
        let message = format!(
            "The topic will be deleted at {end}. To keep it, set deletionPolicy to Retain, or apply \
             a StreamTopic of another name for it. Applying this one again cancels nothing."
        );
        return Err(Verdict::waiting("Deleting", message).into());
    }
    if deletion::is_definition_deleted::<StreamTopic>(context).await? {
        return Ok(false);
    }
    Ok(!successors::is_listed(topic, cluster, context).await?)
}

async fn end_ownership(
    topic: &StreamTopic,
    cluster: &StreamCluster,
    context: &Context,
    delete: bool,
) -> Result<(), Verdict> {
    let (link, described) = attachment::describe(cluster, context).await?;
    for owned in described.owned_topics {
        if owned.owner.as_ref().map(|owner| &owner.uid) == topic.metadata.uid.as_ref() {
            let request = ReleaseTopicRequest { id: owned.id, owner: owned.owner, delete };
            if let Some(refusal) = link.release_topic(request).await?.rejection {
                return Err(refused(refusal));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use millrace_rpc::proto::AdminRejection;
    use millrace_rpc::proto::admin_rejection::Reason;
    use serde_json::{Value, json};

    use super::*;
    use crate::attachment::{CLUSTER_NOT_FOUND, is_attached};
    use crate::fixtures::{cluster, parse};
    use crate::link::unanswered;

    fn topic(mut spec: Value) -> StreamTopic {
        spec["clusterRef"]["name"] = json!("events");
        let metadata =
            json!({ "name": "orders", "namespace": "shop", "uid": "u", "generation": 2 });
        parse(json!({ "metadata": metadata, "spec": spec }))
    }

    #[test]
    fn a_bad_spec_stalls_before_the_coordinator_hears_of_it() {
        for (spec, reason, cause) in [
            (json!({ "config": { "retention.mss": 1 } }), "InvalidConfig", "\"retention.ms\""),
            (json!({ "config": { "retention.ms": [1] } }), "InvalidConfig", "must be a string"),
            (json!({ "topicName": ".." }), "InvalidName", ".."),
        ] {
            let verdict = request(&topic(spec)).unwrap_err();
            assert_eq!((verdict.state, verdict.reason), (State::Stalled, reason));
            assert!(verdict.message.contains(cause), "{verdict:?}");
        }
    }

    #[test]
    fn a_reference_to_another_namespace_does_not_attach_to_a_namesake() {
        let cluster = cluster(json!({}));
        assert!(is_attached(&topic(json!({ "clusterRef": { "namespace": "shop" } })), &cluster));
        assert!(!is_attached(&topic(json!({ "clusterRef": { "namespace": "bank" } })), &cluster));
    }

    #[test]
    fn a_refusal_leaves_the_facts_in_status() {
        let mut status = StreamTopicStatus::default();
        let made = AdminResult { partitions: 12, ..Default::default() };
        assert_eq!(judge(made.clone(), &mut status).state, State::Ready);
        let changing = AdminResult { changing_partitions: 1, ..made.clone() };
        assert_eq!(judge(changing, &mut status).reason, "MovingReplicas");
        for rejecting in [
            AdminResult { under_min_isr_partitions: 1, ..made.clone() },
            AdminResult { unwritable_partitions: 1, ..made.clone() },
        ] {
            assert_eq!(judge(rejecting, &mut status).reason, "WritesRejected");
        }
        let offline = AdminResult { offline_partitions: 1, ..made };
        assert_eq!(judge(offline, &mut status).state, State::Reconciling);
        for (reason, state) in [
            (Reason::InvalidReplicationFactor, State::Stalled),
            (Reason::AwaitingBrokers, State::Reconciling),
        ] {
            let refusal = Some(AdminRejection { reason: reason.into(), message: "why".into() });
            let verdict =
                judge(AdminResult { rejection: refusal, ..Default::default() }, &mut status);
            assert_eq!(
                (verdict.state, &*verdict.message, status.partitions),
                (state, "why", Some(12))
            );
        }
    }

    #[test]
    fn an_absent_coordinator_does_not_unsettle_a_settled_topic() {
        for (before, generation, stands) in [
            (Verdict::ready(""), 2, true),
            (Verdict::ready(""), 1, false),
            (Verdict::stalled("InvalidReplicationFactor", ""), 2, true),
            (Verdict::stalled(CLUSTER_NOT_FOUND, ""), 2, false),
        ] {
            let mut topic = topic(json!({}));
            let progress = &mut topic.status.get_or_insert_default().progress;
            before.record(progress, generation, Timestamp::UNIX_EPOCH);
            assert_eq!(still_stands(&topic, &unanswered("")), stands, "{before:?}");
            assert!(!still_stands(&topic, &Verdict::stalled(CLUSTER_NOT_FOUND, "")));
        }
    }
}
