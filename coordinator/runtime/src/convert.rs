//! Converts between the gRPC messages and the types of the state machines.

use std::net::SocketAddr;
use std::num::NonZeroU64;

use millrace_coordinator_core::{
    AccessEdit, AdminOverride, AdminRejection, AdminResult, BrokerConfigEdit, BrokerIdentity,
    BrokerReport, ClusterDescription, ConfigEdit, CoordinatorStatus, DataLoss, DeclaredUser,
    HighWatermark, IsrChange, LogEnd, NewTopic, Reason, Reassignment, TopicAlteration, TopicChange,
    Versions,
};
use millrace_credentials::ScramMechanism;
use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch,
    Term, TopicId,
};
use millrace_metadata::access::QuotaType;
use millrace_metadata::{DecodeError, FIRST_RELEASE, proto as state};
use millrace_rpc::proto;
use millrace_rpc::proto::alter_access_request::{self, edit::Kind};
use millrace_rpc::proto::alter_topics_request::{self, alteration::Change, edit::Operation};
use millrace_rpc::proto::describe_logs_response::EpochEnd;
use millrace_rpc::proto::new_topic::Replicas;
use millrace_rpc::proto::{admin_rejection, alter_partition_request, describe_response};
use tonic::Status;

/// Returns the value of a field that protobuf makes optional, but that the message must have.
pub(crate) fn required<F: Into<T>, T>(field: Option<F>, name: &str) -> Result<T, Status> {
    field.map(Into::into).ok_or_else(|| Status::invalid_argument(format!("the {name} is missing")))
}

pub(crate) fn broker_identity(identity: proto::BrokerIdentity) -> Result<BrokerIdentity, Status> {
    Ok(BrokerIdentity {
        cluster: required(identity.cluster_id, "cluster id")?,
        broker: BrokerId(identity.broker),
        epoch: BrokerEpoch(identity.epoch),
    })
}

pub(crate) fn isr_change(change: alter_partition_request::IsrChange) -> Result<IsrChange, Status> {
    let isr = change
        .isr
        .iter()
        .map(|replica| (BrokerId(replica.broker), BrokerEpoch(replica.broker_epoch)));
    Ok(IsrChange {
        partition: required(change.partition, "partition")?,
        leader_epoch: LeaderEpoch(change.leader_epoch),
        partition_epoch: PartitionEpoch(change.partition_epoch),
        isr: isr.collect(),
    })
}

pub(crate) fn new_topic(id: TopicId, topic: proto::NewTopic) -> NewTopic {
    NewTopic {
        id,
        name: topic.name,
        partitions: topic.partitions,
        replication_factor: topic.replication_factor,
        config: topic.config,
        assignments: assignments(topic.assignments),
    }
}

fn assignments(partitions: Vec<Replicas>) -> Vec<Vec<BrokerId>> {
    partitions.into_iter().map(brokers).collect()
}

fn brokers(replicas: Replicas) -> Vec<BrokerId> {
    replicas.brokers.into_iter().map(BrokerId).collect()
}

pub(crate) fn topic_alteration(
    alteration: alter_topics_request::Alteration,
) -> Result<TopicAlteration, Status> {
    let change = match required(alteration.change, "change")? {
        Change::Configure(configure) => TopicChange::Configure {
            edits: config_edits(configure.edits),
            replace: configure.replace,
        },
        Change::Grow(grow) => TopicChange::AddPartitions {
            partitions: grow.partitions,
            assignments: grow.is_assigned.then(|| assignments(grow.assignments)),
        },
    };
    Ok(TopicAlteration { topic: required(alteration.topic, "topic id")?, change })
}

pub(crate) fn broker_config_edit(edit: proto::configure_brokers_request::Edit) -> BrokerConfigEdit {
    let configure = edit.configure.unwrap_or_default();
    BrokerConfigEdit {
        broker: edit.broker.map(BrokerId),
        edits: config_edits(configure.edits),
        replace: configure.replace,
    }
}

fn config_edits(edits: Vec<alter_topics_request::Edit>) -> Vec<(String, ConfigEdit)> {
    let convert = |edit: alter_topics_request::Edit| {
        let operation = match edit.operation() {
            Operation::Set => ConfigEdit::Set(edit.value),
            Operation::Delete => ConfigEdit::Delete,
            Operation::Append => ConfigEdit::Append(edit.value),
            Operation::Subtract => ConfigEdit::Subtract(edit.value),
        };
        (edit.key, operation)
    };
    edits.into_iter().map(convert).collect()
}

pub(crate) fn reassignments(request: proto::ReassignRequest) -> Result<Vec<Reassignment>, Status> {
    let reassignments = request.reassignments.into_iter().map(|reassignment| {
        Ok(Reassignment {
            partition: required(reassignment.partition, "partition")?,
            target: reassignment.target.map(brokers),
            allow_replication_factor_change: request.allow_replication_factor_change,
        })
    });
    reassignments.collect()
}

pub(crate) fn access_edit(edit: alter_access_request::Edit) -> Result<AccessEdit, DecodeError> {
    Ok(match edit.kind.ok_or(DecodeError::Field("kind of edit"))? {
        Kind::AddAcl(acl) => AccessEdit::AddAcl(acl.try_into()?),
        Kind::RemoveAcl(acl) => AccessEdit::RemoveAcl(acl.try_into()?),
        Kind::Credentials(credentials) => {
            let mechanism =
                |code| ScramMechanism::from_code(code).ok_or(DecodeError::Field("mechanism"));
            AccessEdit::Credentials {
                user: credentials.user,
                set: credentials
                    .set
                    .into_iter()
                    .map(TryInto::try_into)
                    .collect::<Result<_, _>>()?,
                remove: credentials.remove.into_iter().map(mechanism).collect::<Result<_, _>>()?,
            }
        }
        Kind::Rates(quota) => {
            let rates =
                [(QuotaType::Produce, quota.produce_bytes), (QuotaType::Fetch, quota.fetch_bytes)];
            let given =
                rates.into_iter().filter_map(|(kind, rate)| Some((kind, NonZeroU64::new(rate?))));
            AccessEdit::Quota(
                quota.entity.ok_or(DecodeError::Field("entity"))?.into(),
                given.collect(),
            )
        }
    })
}

pub(crate) fn declared_user(request: proto::ApplyUserRequest) -> Result<DeclaredUser, DecodeError> {
    let encoded: state::User = request.user.ok_or(DecodeError::Field("user"))?;
    let (name, user) = encoded.try_into()?;
    let rules = request.rules.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
    Ok(DeclaredUser { name, user, rules, quota: request.quota.unwrap_or_default().into() })
}

/// The counts are bounded far below `i32::MAX`.
pub(crate) fn admin_result(result: AdminResult) -> proto::AdminResult {
    match result {
        Err(rejection) => {
            proto::AdminResult { rejection: Some(admin_rejection(rejection)), ..Default::default() }
        }
        Ok(outcome) => proto::AdminResult {
            rejection: None,
            id: outcome.id.map(Into::into),
            partitions: outcome.partitions as i32,
            replication_factor: outcome.replication_factor as i32,
            warnings: outcome.warnings,
            changing_partitions: outcome.changing_partitions as i32,
            under_min_isr_partitions: outcome.under_min_isr_partitions as i32,
            unwritable_partitions: outcome.unwritable_partitions as i32,
            omitted_settings: outcome.omitted_settings.iter().map(ToString::to_string).collect(),
            offline_partitions: outcome.offline_partitions as i32,
            under_replicated_partitions: outcome.under_replicated_partitions as i32,
        },
    }
}

pub(crate) fn admin_rejection(
    AdminRejection { reason, message }: AdminRejection,
) -> proto::AdminRejection {
    let reason = match reason {
        Reason::InvalidRequest => admin_rejection::Reason::InvalidRequest,
        Reason::InvalidName => admin_rejection::Reason::InvalidName,
        Reason::InvalidPartitions => admin_rejection::Reason::InvalidPartitions,
        Reason::InvalidReplicationFactor => admin_rejection::Reason::InvalidReplicationFactor,
        Reason::InvalidAssignment => admin_rejection::Reason::InvalidAssignment,
        Reason::InvalidConfig => admin_rejection::Reason::InvalidConfig,
        Reason::AlreadyExists => admin_rejection::Reason::AlreadyExists,
        Reason::UnknownTopic => admin_rejection::Reason::UnknownTopic,
        Reason::Owned => admin_rejection::Reason::Owned,
        Reason::AwaitingBrokers => admin_rejection::Reason::AwaitingBrokers,
        Reason::UnknownPartition => admin_rejection::Reason::UnknownPartition,
        Reason::UnknownCredential => admin_rejection::Reason::UnknownCredential,
        Reason::NoReassignmentInProgress => admin_rejection::Reason::NotMoving,
        Reason::ElectionNotNeeded => admin_rejection::Reason::ElectionNotNeeded,
        Reason::PreferredUnavailable => admin_rejection::Reason::PreferredUnavailable,
    };
    proto::AdminRejection { reason: reason.into(), message }
}

pub(crate) fn admin_override(request: proto::RecoverRequest) -> AdminOverride {
    let loss = |loss: proto::DataLoss| DataLoss {
        topic: loss.topic,
        topic_id: loss.topic_id.map(Into::into),
        partition: loss.partition,
        leader_epoch: LeaderEpoch(loss.leader_epoch),
    };
    AdminOverride {
        lost_volumes: request.lost_volumes.into_iter().map(Into::into).collect(),
        accepted_losses: request.accepted_losses.into_iter().map(loss).collect(),
    }
}

pub(crate) fn description(
    description: ClusterDescription,
    address: SocketAddr,
) -> proto::DescribeResponse {
    let brokers = description.brokers.into_iter().map(|described| {
        let report = described.report.unwrap_or_default();
        describe_response::Broker {
            broker: Some((&described.broker).into()),
            version: report.version,
            clock_skew_ms: report.clock_skew_ms,
            disk: described.disk.into(),
            corrupt_ranges: report.corrupt_ranges,
            expired_listeners: report.expired_listeners,
            replicas: described.replicas as u32,
            lagging_replicas: described.lagging_replicas as u32,
            restart_blocker: described.restart_blocker.unwrap_or_default(),
        }
    });
    let owned_topics = description.owned_topics.into_iter().map(|(id, name, owner)| {
        describe_response::OwnedTopic { id: Some(id.into()), name, owner: Some(owner.into()) }
    });
    let awaited_volumes = description.awaited_volumes.into_iter().map(|(broker, volume)| {
        describe_response::AwaitedVolume { broker: broker.0, volume: Some(volume.into()) }
    });
    let awaited_losses = description.awaited_losses.into_iter().map(|loss| proto::DataLoss {
        topic: loss.topic,
        topic_id: loss.topic_id.map(Into::into),
        partition: loss.partition,
        leader_epoch: loss.leader_epoch.0,
    });
    proto::DescribeResponse {
        cluster_id: description.cluster.map(Into::into),
        waiting_for: description.waiting_for.unwrap_or_default(),
        term: description.position.term.0,
        broker_count: description.broker_count,
        coordinator_address: address.to_string(),
        brokers: brokers.collect(),
        partitions: description.partitions as u32,
        offline_partitions: description.offline_partitions as u32,
        under_replicated_partitions: description.under_replicated_partitions as u32,
        owned_topics: owned_topics.collect(),
        owned_users: (description.owned_users.into_iter())
            .map(|(name, owner)| describe_response::OwnedUser { name, owner: Some(owner.into()) })
            .collect(),
        mirrors: (description.mirrors.into_iter())
            .map(|(mirror, progress)| describe_response::Mirror { mirror: Some(mirror), progress })
            .collect(),
        warnings: description.warnings,
        versions: Some(versions(description.versions)),
        losses: description.losses,
        time: description.time.map(Into::into),
        coordinator_clock_skew_ms: description.clock_skew_ms,
        under_min_isr_partitions: description.under_min_isr_partitions as u32,
        unwritable_partitions: description.unwritable_partitions as u32,
        omitted_settings: description.omitted_settings.iter().map(ToString::to_string).collect(),
        object_storage: description.object_storage.map(|described| described.status),
        exposure: description.exposure,
        awaited_volumes: awaited_volumes.collect(),
        awaited_losses: awaited_losses.collect(),
        pending_losses: description.pending_losses as u32,
        moves: description.moves.map(|moves| describe_response::Moves {
            moving: moves.moving as u32,
            remaining: moves.remaining as u32,
            remaining_bytes: moves.remaining_bytes,
            summary: moves.to_string(),
            is_waiting: moves.waiting_for.is_some(),
        }),
    }
}

fn versions(versions: Versions) -> describe_response::Versions {
    describe_response::Versions {
        format_level: versions.format_level.0,
        max_format_level: versions.max_format_level.0,
        coordinator_versions: versions.coordinator_versions.into_iter().collect(),
        finalize_blocker: versions.finalize_blocker.unwrap_or_default(),
        finalize_in_ms: versions.finalize_in.map(|delay| delay.as_millis() as u64),
        waiting_settings: versions.waiting_settings,
    }
}

/// A broker of release 0.1 sends no report.
pub(crate) fn broker_report(
    report: Option<proto::BrokerReport>,
    clock_skew_ms: Option<i64>,
) -> BrokerReport {
    let Some(report) = report else {
        return BrokerReport { version: FIRST_RELEASE.to_owned(), ..BrokerReport::default() };
    };
    BrokerReport {
        version: report.version,
        clock_skew_ms,
        doubts_agreed_time: report.doubts_agreed_time,
        disk: report.disk.unwrap_or_default(),
        corrupt_ranges: report.corrupt_ranges,
        purged_sequence: MetadataSequence(report.purged_sequence),
        expired_listeners: report.expired_listeners,
        object_storage: report.object_storage,
    }
}

pub(crate) fn encode_high_watermark(
    high_watermark: &HighWatermark,
) -> proto::PartitionHighWatermark {
    proto::PartitionHighWatermark {
        partition: Some(high_watermark.partition.into()),
        leader_epoch: high_watermark.leader_epoch.0,
        offset: high_watermark.offset.0,
    }
}

pub(crate) fn high_watermark(message: proto::PartitionHighWatermark) -> Option<HighWatermark> {
    Some(HighWatermark {
        partition: message.partition?.into(),
        leader_epoch: LeaderEpoch(message.leader_epoch),
        offset: Offset(message.offset),
    })
}

pub(crate) fn log_ends(response: proto::DescribeLogsResponse) -> Vec<LogEnd> {
    let epoch_end = |end: &EpochEnd| (LeaderEpoch(end.epoch), Offset(end.end_offset));
    let logs = response.logs.into_iter().filter_map(|log| {
        Some(LogEnd {
            partition: log.partition?.into(),
            last_epoch: log.last_epoch.map(LeaderEpoch),
            end_offset: Offset(log.end_offset),
            epoch_ends: log.epoch_ends.iter().map(epoch_end).collect(),
            failed: log.failed,
        })
    });
    logs.collect()
}

pub(crate) fn coordinator_status(response: proto::CoordinatorCheckResponse) -> CoordinatorStatus {
    CoordinatorStatus {
        term: Term(response.term),
        holder: Incarnation(response.holder),
        is_active: response.active,
        reachable_brokers: response.reachable_brokers as usize,
        store_reachable: response.store_reachable,
    }
}
