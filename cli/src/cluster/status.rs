//! Prints a coordinator's description of its cluster.

use std::io::{self, Write};

use millrace_cluster::proto::Broker;
use millrace_cluster::{ClusterId, TopicId, VolumeId};
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use super::mirror;
use crate::failure::Failure;
use crate::terminal::Format;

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

pub(super) fn brokers(it: &DescribeResponse) -> impl Iterator<Item = (&Broker, VolumeId, u32)> {
    it.brokers.iter().filter_map(|described| {
        let broker = described.broker.as_ref()?;
        Some((broker, broker.volume?.into(), described.lagging_replicas))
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
    lines.extend(it.moves.iter().map(|moves| format!("Moves:       {}", moves.summary)));
    lines.extend(mirror::lines(it));
    if !it.waiting_for.is_empty() {
        lines.push(format!("Waiting:     {}", it.waiting_for));
    }
    lines.extend(it.warnings.iter().map(|warning| format!("Warning:     {warning}")));
    if !it.brokers.is_empty() {
        lines.push(format!("\nBROKER  STATUS    LAGGING  {:22}  ADDRESS", "VOLUME"));
    }
    lines.extend(brokers(it).map(|(broker, volume, lagging)| {
        let Broker { id, client_host, client_port, .. } = broker;
        format!("{id:<6}  {:8}  {lagging:<7}  {volume}  {client_host}:{client_port}", state(broker))
    }));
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

fn document(it: &DescribeResponse) -> Value {
    let brokers = brokers(it).map(|(broker, volume, lagging)| {
        json!({
            "id": broker.id,
            "status": state(broker),
            "volume": volume.to_string(),
            "host": broker.client_host,
            "port": broker.client_port,
            "laggingReplicas": lagging,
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

fn state(broker: &Broker) -> String {
    broker.status().as_str_name().to_lowercase()
}
