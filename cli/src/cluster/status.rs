//! Prints a coordinator's description of its cluster.

use std::io::{self, Write};

use millrace_ids::{ClusterId, TopicId, VolumeId};
use millrace_metadata::proto::BrokerRegistration;
use millrace_rpc::proto::{DescribeResponse, describe_response};
use serde_json::{Value, json};

use super::{losses, mirror, object_storage, upgrade};
use crate::failure::Failure;
use crate::terminal::{Format, cell, table};

pub(super) fn print(description: &DescribeResponse, format: Format) -> Result<(), Failure> {
    let text = match format {
        Format::Text => lines(description).join("\n"),
        Format::Json => format!("{:#}", to_json(description)),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(Failure::system("write the status")),
    }
}

pub(super) fn awaited_volumes(
    description: &DescribeResponse,
) -> impl Iterator<Item = (i32, VolumeId)> {
    description
        .awaited_volumes
        .iter()
        .filter_map(|awaited| Some((awaited.broker, awaited.volume?.into())))
}

pub(super) fn brokers(
    description: &DescribeResponse,
) -> impl Iterator<Item = (&BrokerRegistration, VolumeId, &describe_response::Broker)> {
    description.brokers.iter().filter_map(|described| {
        let broker = described.broker.as_ref()?;
        Some((broker, broker.volume?.into(), described))
    })
}

fn lines(description: &DescribeResponse) -> Vec<String> {
    let mut lines = vec![
        format!("Cluster:     {}", cluster_id(description).as_deref().unwrap_or("not known yet")),
        format!("Coordinator: {}, term {}", description.coordinator_address, description.term),
        format!(
            "Partitions:  {}, {} without a leader, {} under-replicated",
            description.partitions,
            description.offline_partitions,
            description.under_replicated_partitions
        ),
    ];
    lines
        .extend(write_faults(description).into_iter().map(|fault| format!("Writes:      {fault}")));
    lines.extend(upgrade::lines(description));
    if description.time.is_some() {
        let skew = seconds(description.coordinator_clock_skew_ms);
        lines.push(format!("Clock skew:  {skew} on the coordinator"));
    }
    lines.extend(description.moves.iter().map(|moves| format!("Moves:       {}", moves.summary)));
    lines.extend(mirror::lines(description));
    lines.extend(object_storage::lines(description));
    if !description.waiting_for.is_empty() {
        lines.push(format!("Waiting:     {}", description.waiting_for));
    }
    lines.extend(description.warnings.iter().map(|warning| format!("Warning:     {warning}")));
    if !description.brokers.is_empty() {
        lines.push(String::new());
        lines.extend(broker_table(description));
    }
    lines.extend(losses::lines(description));
    if !description.awaited_volumes.is_empty() {
        lines.push("\nIf a volume is gone for good, pass `millrace cluster recover`:".to_owned());
    }
    lines.extend(
        awaited_volumes(description)
            .map(|(id, volume)| format!("  --lost-volume={volume}  # broker {id}")),
    );
    if !description.awaited_losses.is_empty() {
        lines.extend(has_backup(description).then(|| format!("\n{BACKUP_LIMITS_LOSS}")));
        lines.push(
            "\nTo give up committed records for a leader, pass `millrace cluster recover`:"
                .to_owned(),
        );
    }
    lines.extend(description.awaited_losses.iter().map(|loss| {
        format!("  --accept-data-loss={}:{}:{}", loss.topic, loss.partition, loss.leader_epoch)
    }));
    lines
}

pub(super) const BACKUP_LIMITS_LOSS: &str =
    "A partition whose loss is accepted gets back the records that the bucket has.";

pub(super) fn has_backup(description: &DescribeResponse) -> bool {
    description.object_storage.as_ref().is_some_and(|status| status.last_backup_time_ms.is_some())
}

/// Lists the faults that make producers fail although their partitions have leaders.
fn write_faults(description: &DescribeResponse) -> Vec<String> {
    let mut faults = Vec::new();
    if let count @ 1.. = description.under_min_isr_partitions {
        faults.push(format!("{count} partitions reject acks=all: their ISR is too small"));
    }
    if let count @ 1.. = description.unwritable_partitions {
        faults.push(format!(
            "{count} partitions reject writes: their leader's disk is full or failing"
        ));
    }
    for (broker, _, described) in brokers(description) {
        faults.extend(described.expired_listeners.iter().map(|listener| {
            format!(
                "the certificate of broker {} on the listener {listener:?} has expired",
                broker.id
            )
        }));
    }
    faults
}

fn broker_table(description: &DescribeResponse) -> Vec<String> {
    let rows = brokers(description).map(|(broker, volume, described)| {
        let report = report(described);
        [
            broker.id.to_string(),
            broker_status(broker),
            described.lagging_replicas.to_string(),
            volume.to_string(),
            format!("{}:{}", broker.client_host, broker.client_port),
            cell(report.map(|report| &report.version)),
            cell(report.map(disk)),
            cell(report.map(|report| report.corrupt_ranges)),
            cell(described.clock_skew_ms.map(seconds)),
        ]
    });
    let header =
        ["BROKER", "STATUS", "LAGGING", "VOLUME", "ADDRESS", "VERSION", "DISK", "CORRUPT", "SKEW"];
    table(header, rows)
}

fn to_json(description: &DescribeResponse) -> Value {
    let brokers = brokers(description).map(|(broker, volume, described)| {
        let report = report(described);
        json!({
            "id": broker.id,
            "status": broker_status(broker),
            "volume": volume.to_string(),
            "host": broker.client_host,
            "port": broker.client_port,
            "laggingReplicas": described.lagging_replicas,
            "version": report.map(|report| &report.version),
            "disk": report.map(disk),
            "corruptRanges": report.map(|report| report.corrupt_ranges),
            "clockSkewMs": described.clock_skew_ms,
            "expiredListeners": report.map(|report| &report.expired_listeners),
        })
    });
    let volumes = awaited_volumes(description).map(|(_, volume)| volume.to_string());
    let losses = description.awaited_losses.iter().map(|loss| {
        json!({
            "topic": loss.topic,
            "topicId": loss.topic_id.map(|id| TopicId::from(id).to_string()),
            "partition": loss.partition,
            "leaderEpoch": loss.leader_epoch,
        })
    });
    json!({
        "clusterId": cluster_id(description),
        "coordinator": description.coordinator_address,
        "term": description.term,
        "waitingFor": Some(&description.waiting_for).filter(|what| !what.is_empty()),
        "brokers": Value::from_iter(brokers),
        "partitions": description.partitions,
        "offlinePartitions": description.offline_partitions,
        "underReplicatedPartitions": description.under_replicated_partitions,
        "underMinInSyncPartitions": description.versions.as_ref().map(|_| description.under_min_isr_partitions),
        "unwritablePartitions": description.versions.as_ref().map(|_| description.unwritable_partitions),
        "versions": upgrade::to_json(description),
        "losses": losses::to_json(description),
        "coordinatorClockSkewMs": description.time.map(|_| description.coordinator_clock_skew_ms),
        "moves": description.moves.as_ref().map(|moves| json!({
            "moving": moves.moving,
            "remaining": moves.remaining,
            "remainingBytes": moves.remaining_bytes,
            "waiting": moves.is_waiting,
            "message": moves.summary,
        })),
        "mirrors": mirror::to_json(description),
        "objectStorage": object_storage::to_json(description),
        "warnings": description.warnings,
        "recovery": {
            "lostVolumes": Value::from_iter(volumes),
            "acceptDataLoss": Value::from_iter(losses),
        },
    })
}

fn cluster_id(description: &DescribeResponse) -> Option<String> {
    description.cluster_id.map(|id| ClusterId::from(id).to_string())
}

/// Returns the broker if its version, disk and other reported fields are known. They are unknown if
/// the broker is dead or has not reported yet, and if the coordinator runs release 0.1.
fn report(described: &describe_response::Broker) -> Option<&describe_response::Broker> {
    (!described.version.is_empty()).then_some(described)
}

fn disk(described: &describe_response::Broker) -> String {
    described.disk().as_str_name().to_lowercase()
}

fn seconds(skew_ms: i64) -> String {
    format!("{:+.1}s", skew_ms as f64 / 1000.0)
}

fn broker_status(broker: &BrokerRegistration) -> String {
    broker.status().as_str_name().to_lowercase()
}
