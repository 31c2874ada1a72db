//! Prints a coordinator's description of its cluster.

use std::io::{self, Write};

use millrace_ids::{ClusterId, TopicId, VolumeId};
use millrace_metadata::proto::BrokerRegistration;
use millrace_rpc::proto::{DescribeResponse, describe_response};
use serde_json::{Value, json};

use super::{losses, mirror, upgrade};
use crate::failure::Failure;
use crate::terminal::{Format, cell, table};

pub(super) fn print(described: &DescribeResponse, format: Format) -> Result<(), Failure> {
    let text = match format {
        Format::Text => lines(described).join("\n"),
        Format::Json => format!("{:#}", document(described)),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(Failure::system("write the status")),
    }
}

pub(super) fn awaited_volumes(it: &DescribeResponse) -> impl Iterator<Item = (i32, VolumeId)> {
    it.awaited_volumes.iter().filter_map(|it| Some((it.broker, it.volume?.into())))
}

pub(super) fn brokers(
    it: &DescribeResponse,
) -> impl Iterator<Item = (&BrokerRegistration, VolumeId, &describe_response::Broker)> {
    it.brokers.iter().filter_map(|described| {
        let broker = described.broker.as_ref()?;
        Some((broker, broker.volume?.into(), described))
    })
}

fn lines(it: &DescribeResponse) -> Vec<String> {
    let mut lines = vec![
        format!("Cluster:     {}", cluster_id(it).as_deref().unwrap_or("not known yet")),
        format!("Coordinator: {}, term {}", it.coordinator_address, it.term),
        format!(
            "Partitions:  {}, {} without a leader, {} under-replicated",
            it.partitions, it.offline_partitions, it.under_replicated_partitions
        ),
    ];
    lines.extend(write_faults(it).into_iter().map(|fault| format!("Writes:      {fault}")));
    lines.extend(upgrade::lines(it));
    if it.time.is_some() {
        let skew = seconds(it.coordinator_clock_skew_ms);
        lines.push(format!("Clock skew:  {skew} on the coordinator"));
    }
    lines.extend(it.moves.iter().map(|moves| format!("Moves:       {}", moves.summary)));
    lines.extend(mirror::lines(it));
    if !it.waiting_for.is_empty() {
        lines.push(format!("Waiting:     {}", it.waiting_for));
    }
    lines.extend(it.warnings.iter().map(|warning| format!("Warning:     {warning}")));
    if !it.brokers.is_empty() {
        lines.push(String::new());
        lines.extend(broker_table(it));
    }
    lines.extend(losses::lines(it));
    if !it.awaited_volumes.is_empty() {
        lines.push("\nIf a volume is gone for good, pass `millrace cluster recover`:".to_owned());
    }
    lines.extend(
        awaited_volumes(it).map(|(id, volume)| format!("  --lost-volume={volume}  # broker {id}")),
    );
    if !it.awaited_losses.is_empty() {
        lines.push(
            "\nTo give up committed records for a leader, pass `millrace cluster recover`:"
                .to_owned(),
        );
    }
    lines.extend(it.awaited_losses.iter().map(|loss| {
        format!("  --accept-data-loss={}:{}:{}", loss.topic, loss.partition, loss.leader_epoch)
    }));
    lines
}

/// What makes producers fail, although their partitions have leaders.
fn write_faults(it: &DescribeResponse) -> Vec<String> {
    let mut faults = Vec::new();
    if let count @ 1.. = it.under_min_isr_partitions {
        faults.push(format!("{count} partitions reject acks=all: their ISR is too small"));
    }
    if let count @ 1.. = it.unwritable_partitions {
        faults.push(format!(
            "{count} partitions reject them: their leader's disk is full or failing"
        ));
    }
    for (broker, _, described) in brokers(it) {
        faults.extend(described.expired_listeners.iter().map(|listener| {
            format!(
                "the certificate of broker {} on the listener {listener:?} has expired",
                broker.id
            )
        }));
    }
    faults
}

fn broker_table(it: &DescribeResponse) -> Vec<String> {
    let rows = brokers(it).map(|(broker, volume, described)| {
        let report = report(described);
        [
            broker.id.to_string(),
            state(broker),
            described.lagging_replicas.to_string(),
            volume.to_string(),
            format!("{}:{}", broker.client_host, broker.client_port),
            cell(report.map(|it| &it.version)),
            cell(report.map(disk)),
            cell(report.map(|it| it.corrupt_ranges)),
            cell(described.clock_skew_ms.map(seconds)),
        ]
    });
    let head =
        ["BROKER", "STATUS", "LAGGING", "VOLUME", "ADDRESS", "VERSION", "DISK", "CORRUPT", "SKEW"];
    table(head, rows)
}

fn document(it: &DescribeResponse) -> Value {
    let brokers = brokers(it).map(|(broker, volume, described)| {
        let report = report(described);
        json!({
            "id": broker.id,
            "status": state(broker),
            "volume": volume.to_string(),
            "host": broker.client_host,
            "port": broker.client_port,
            "laggingReplicas": described.lagging_replicas,
            "version": report.map(|it| &it.version),
            "disk": report.map(disk),
            "corruptRanges": report.map(|it| it.corrupt_ranges),
            "clockSkewMs": described.clock_skew_ms,
            "expiredListeners": report.map(|it| &it.expired_listeners),
        })
    });
    let volumes = awaited_volumes(it).map(|(_, volume)| volume.to_string());
    let losses = it.awaited_losses.iter().map(|loss| {
        json!({
            "topic": loss.topic,
            "topicId": loss.topic_id.map(|id| TopicId::from(id).to_string()),
            "partition": loss.partition,
            "leaderEpoch": loss.leader_epoch,
        })
    });
    json!({
        "clusterId": cluster_id(it),
        "coordinator": it.coordinator_address,
        "term": it.term,
        "waitingFor": Some(&it.waiting_for).filter(|what| !what.is_empty()),
        "brokers": Value::from_iter(brokers),
        "partitions": it.partitions,
        "offlinePartitions": it.offline_partitions,
        "underReplicatedPartitions": it.under_replicated_partitions,
        "underMinInSyncPartitions": it.versions.as_ref().map(|_| it.under_min_isr_partitions),
        "unwritablePartitions": it.versions.as_ref().map(|_| it.unwritable_partitions),
        "versions": upgrade::document(it),
        "losses": losses::document(it),
        "coordinatorClockSkewMs": it.time.map(|_| it.coordinator_clock_skew_ms),
        "moves": it.moves.as_ref().map(|moves| json!({
            "moving": moves.moving,
            "remaining": moves.remaining,
            "remainingBytes": moves.remaining_bytes,
            "waiting": moves.is_waiting,
            "message": moves.summary,
        })),
        "mirrors": mirror::document(it),
        "warnings": it.warnings,
        "recovery": {
            "lostVolumes": Value::from_iter(volumes),
            "acceptDataLoss": Value::from_iter(losses),
        },
    })
}

fn cluster_id(it: &DescribeResponse) -> Option<String> {
    it.cluster_id.map(|id| ClusterId::from(id).to_string())
}

/// Absent if the broker is dead or has not reported yet, and from a coordinator of release 0.1.
fn report(described: &describe_response::Broker) -> Option<&describe_response::Broker> {
    (!described.version.is_empty()).then_some(described)
}

fn disk(described: &describe_response::Broker) -> String {
    described.disk().as_str_name().to_lowercase()
}

fn seconds(skew_ms: i64) -> String {
    format!("{:+.1}s", skew_ms as f64 / 1000.0)
}

fn state(broker: &BrokerRegistration) -> String {
    broker.status().as_str_name().to_lowercase()
}
