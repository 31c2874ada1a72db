//! `millrace cluster status` without `--coordinator`, which shows what any Kafka client can see.

use std::collections::BTreeSet;
use std::fmt;

use futures::future::join_all;
use millrace_kafka_client::{Client, Error, Partition};
use serde_json::{Value, json};

use super::Flags;
use crate::failure::Failure;
use crate::terminal::{cell, escape, table};

const MAX_TOPICS_SHOWN: usize = 20;

/// Counts of partitions by their health.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Health {
    pub(super) partitions: usize,
    pub(super) offline: usize,
    pub(super) under_replicated: usize,
}

impl Health {
    pub(super) fn of<'a>(partitions: impl IntoIterator<Item = &'a Partition>) -> Health {
        let mut health = Health::default();
        for partition in partitions {
            health.partitions += 1;
            health.offline += usize::from(partition.leader.is_none());
            health.under_replicated += usize::from(partition.isr.len() < partition.replicas.len());
        }
        health
    }

    fn is_healthy(&self) -> bool {
        self.offline + self.under_replicated == 0
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_healthy() {
            return f.write_str("ok");
        }
        write!(f, "{} offline, {} under-replicated", self.offline, self.under_replicated)
    }
}

struct BrokerSummary<'a> {
    id: i32,
    status: &'static str,
    address: Option<&'a String>,
    rack: Option<&'a String>,
    leaders: usize,
    replicas: usize,
    /// The number of the broker's replicas that are not in the ISR.
    lagging_replicas: usize,
}

impl BrokerSummary<'_> {
    const HEADER: [&'static str; 7] =
        ["BROKER", "STATUS", "LEADERS", "REPLICAS", "LAGGING", "RACK", "ADDRESS"];

    fn row(&self) -> [String; 7] {
        [
            self.id.to_string(),
            self.status.to_owned(),
            self.leaders.to_string(),
            self.replicas.to_string(),
            self.lagging_replicas.to_string(),
            cell(self.rack),
            cell(self.address),
        ]
    }

    fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "status": self.status,
            "address": self.address,
            "rack": self.rack,
            "leaders": self.leaders,
            "replicas": self.replicas,
            "laggingReplicas": self.lagging_replicas,
        })
    }
}

/// Returns the reason why a producer with this client's settings could not write to a live broker.
async fn write_fault(client: &Client, id: i32, address: &str) -> Option<String> {
    match client.is_disk_unwritable(address).await {
        Ok(true) => Some(format!("broker {id}: its disk is full or failing")),
        Ok(false) | Err(Error::Unsupported { .. }) => None,
        Err(error) => Some(format!("broker {id}: {error}")),
    }
}

pub(crate) async fn status(flags: &Flags) -> Result<(), Failure> {
    let client = flags.connect().await?;
    let metadata = client.metadata(None, false).await?;
    let checks =
        metadata.brokers.iter().map(|(&id, broker)| write_fault(&client, id, &broker.address));
    let faults = Vec::from_iter(join_all(checks).await.into_iter().flatten());

    let mut partitions = Vec::new();
    let mut unhealthy_topics = Vec::new();
    for (name, topic) in &metadata.topics {
        let Ok(topic) = topic else { continue };
        partitions.extend(&topic.partitions);
        let topic_health = Health::of(&topic.partitions);
        if !topic_health.is_healthy() {
            unhealthy_topics.push((name, topic_health));
        }
    }
    let health = Health::of(partitions.iter().copied());

    // Metadata lists only live brokers, so a dead broker is known only from the replica assignments.
    let assigned_ids = partitions.iter().flat_map(|partition| &partition.replicas);
    let mut brokers = Vec::new();
    for &id in BTreeSet::from_iter(metadata.brokers.keys().chain(assigned_ids)) {
        let hosted = || partitions.iter().filter(|partition| partition.replicas.contains(&id));
        let live_broker = metadata.brokers.get(&id);
        brokers.push(BrokerSummary {
            id,
            status: if live_broker.is_some() { "live" } else { "dead" },
            address: live_broker.map(|broker| &broker.address),
            rack: live_broker.and_then(|broker| broker.rack.as_ref()),
            leaders: hosted().filter(|partition| partition.leader == Some(id)).count(),
            replicas: hosted().count(),
            lagging_replicas: hosted().filter(|partition| !partition.isr.contains(&id)).count(),
        });
    }

    let document = json!({
        "clusterId": metadata.cluster_id,
        "healthy": health.is_healthy() && faults.is_empty(),
        "brokerFaults": faults,
        "partitions": health.partitions,
        "offlinePartitions": health.offline,
        "underReplicatedPartitions": health.under_replicated,
        "unhealthyTopics": Value::from_iter(unhealthy_topics.iter().map(|(name, _)| name.as_str())),
        "brokers": Value::from_iter(brokers.iter().map(BrokerSummary::to_json)),
    });
    flags.output.print(&document, || {
        let mut lines = vec![
            format!("Cluster:     {}", escape(&cell(metadata.cluster_id.as_ref()))),
            format!("Partitions:  {}", health.partitions),
        ];
        if health.is_healthy() && !faults.is_empty() {
            lines.push("Health:      some brokers take no writes".to_owned());
        } else {
            lines.push(format!("Health:      {health}"));
        }
        lines.extend(faults.iter().map(|fault| format!("  {}", escape(fault))));
        for (name, topic_health) in unhealthy_topics.iter().take(MAX_TOPICS_SHOWN) {
            lines.push(format!("  {}: {topic_health}", escape(name)));
        }
        if unhealthy_topics.len() > MAX_TOPICS_SHOWN {
            lines.push("  and more: see `millrace topic list`".to_owned());
        }
        lines.push(String::new());
        lines.extend(table(BrokerSummary::HEADER, brokers.iter().map(BrokerSummary::row)));
        lines
    })
}
