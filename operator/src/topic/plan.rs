//! Decides what the coordinator is told about a StreamTopic, and what its status says.

use millrace_crds::{StreamTopic, StreamTopicStatus};
use millrace_ids::TopicId;
use millrace_metadata::settings::{check_topic_config, check_topic_name};
use millrace_rpc::proto::{AdminResult, ApplyTopicRequest, NewTopic};

use crate::attachment::{self, Attached, Attachment, ObservedCluster};
use crate::cluster::faults;
use crate::condition::{Condition, State};
use crate::confirmation;
use crate::coordinator_client::rejection_condition;
use crate::identity::Ids;
use crate::report::Report;
use crate::sharing::Usage;

pub(super) enum Plan {
    /// The topic is left as it is, and the status says why.
    Report(Report<StreamTopicStatus>),
    Apply(Attachment, ApplyTopicRequest),
}

pub(super) fn plan(topic: &StreamTopic, observed: Result<ObservedCluster, Condition>) -> Plan {
    if let Some(paused) = Condition::paused(topic) {
        return Plan::Report(Report::of_condition(topic, paused));
    }
    let request = match request(topic) {
        Ok(request) => request,
        Err(invalid) => return Plan::Report(Report::of_condition(topic, invalid)),
    };
    let name = topic.topic_name();
    match observed.and_then(|observed| attachment::attach(topic, observed, Usage::Topic(&name))) {
        Ok(attachment) => Plan::Apply(attachment, request),
        Err(condition) => {
            let mut status = topic.status.clone().unwrap_or_default();
            if condition.state == State::Stalled {
                ids(&mut status).detach();
                (status.partitions, status.replication_factor) = (None, None);
            }
            Plan::Report(Report { status, condition })
        }
    }
}

pub(super) fn request(topic: &StreamTopic) -> Result<ApplyTopicRequest, Condition> {
    let bad_config =
        |cause: String| Condition::stalled("InvalidConfig", format!("spec.config: {cause}"));
    let declared = topic.declared().map_err(|error| bad_config(error.to_string()))?;
    check_topic_config(&declared.config).map_err(|error| bad_config(error.to_string()))?;
    check_topic_name(&declared.name)
        .map_err(|error| Condition::stalled("InvalidName", error.to_string()))?;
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

/// Turns the coordinator's response into the topic's status.
pub(super) fn report(
    topic: &StreamTopic,
    result: AdminResult,
    expired_certificate: Option<&str>,
) -> Report<StreamTopicStatus> {
    let mut status = topic.status.clone().unwrap_or_default();
    let condition = match &result.rejection {
        Some(rejection) => rejection_condition(rejection.clone()),
        None => {
            if let Some(id) = result.id {
                ids(&mut status).observe(TopicId::from(id).to_string());
            }
            status.partitions = Some(result.partitions);
            status.replication_factor = Some(result.replication_factor);
            status.progress.warnings.clone_from(&result.warnings);
            partitions_condition(&result)
        }
    };
    let stall = ids(&mut status)
        .report_loss(topic, "topic")
        .or(confirmation::omitted_settings(&result.omitted_settings))
        .or(expired_certificate.map(faults::certificate_stall));
    Report { status, condition: condition.behind(stall) }
}

fn ids(status: &mut StreamTopicStatus) -> Ids<'_> {
    Ids { current: &mut status.topic_id, previous: &mut status.previous_topic_id }
}

fn partitions_condition(result: &AdminResult) -> Condition {
    if result.offline_partitions > 0 {
        let message = format!(
            "{} of {} partitions have no leader; the StreamCluster's status says why.",
            result.offline_partitions, result.partitions
        );
        return Condition::waiting("PartitionsOffline", message);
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
            return Condition::waiting("WritesRejected", message);
        }
    }
    if result.changing_partitions > 0 {
        let message = format!(
            "{} of {} partitions do not have the declared number of replicas yet; the \
             StreamCluster's status.moves says how far they are.",
            result.changing_partitions, result.partitions
        );
        return Condition::waiting("MovingReplicas", message);
    }
    // Only the cluster reports lagging replicas. Otherwise each restart would rewrite every topic's
    // status.
    Condition::ready("Every partition has a leader.")
}
