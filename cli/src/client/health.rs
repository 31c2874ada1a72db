//! `millrace cluster status`, as any client can see it.

use std::collections::BTreeSet;
use std::fmt;

use futures::future::join_all;
use millrace_kafka_client::{Client, Error, Partition};
use serde_json::{Value, json};

use super::Flags;
use crate::failure::Failure;
use crate::terminal::{cell, safe, table};

const MAX_TOPICS_SHOWN: usize = 20;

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

    fn is_whole(&self) -> bool {
        self.offline + self.under_replicated == 0
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_whole() {
            true => f.write_str("ok"),
            false => {
                write!(f, "{} offline, {} under-replicated", self.offline, self.under_replicated)
            }
        }
    }
}

/// Why a producer with this client's settings could not write to a broker that is listed as live.
async fn fault(client: &Client, id: impl fmt::Display, address: &str) -> Option<String> {
    match client.is_disk_unwritable(address).await {
        Ok(true) => Some(format!("broker {id}: its disk is full or failing")),
        Ok(false) | Err(Error::Unsupported { .. }) => None,
        Err(error) => Some(format!("broker {id}: {error}")),
    }
}

pub(crate) async fn status(flags: &Flags) -> Result<(), Failure> {
    let client = flags.connect().await?;
    let metadata = client.metadata(None, false).await?;
    let checks = metadata.brokers.iter().map(|(&id, broker)| fault(&client, id, &broker.address));
    let faults = Vec::from_iter(join_all(checks).await.into_iter().flatten());
    let topics = || {
        metadata.topics.iter().filter_map(|(name, it)| Some((name, &it.as_ref().ok()?.partitions)))
    };
    let partitions = || topics().flat_map(|(_, partitions)| partitions);
    let health = Health::of(partitions());
    let ailing = Vec::from_iter(
        topics().map(|(name, it)| (name, Health::of(it))).filter(|(_, it)| !it.is_whole()),
    );
    // A dead broker shows only by the replicas that it has.
    let ids = BTreeSet::from_iter(
        metadata.brokers.keys().chain(partitions().flat_map(|it| &it.replicas)),
    );
    let brokers = ids.into_iter().map(|id| {
        let held = || partitions().filter(|it| it.replicas.contains(id));
        let counts = [
            held().filter(|it| it.leader == Some(*id)).count(),
            held().count(),
            held().filter(|it| !it.isr.contains(id)).count(),
        ];
        let found = metadata.brokers.get(id);
        (
            id,
            if found.is_some() { "live" } else { "dead" },
            found.map(|it| &it.address),
            found.and_then(|it| it.rack.as_ref()),
            counts,
        )
    });
    let brokers = Vec::from_iter(brokers);
    let described = brokers.iter().map(|(id, status, address, rack, [leaders, replicas, lagging])| {
        json!({ "id": id, "status": status, "address": address, "rack": rack, "leaders": leaders, "replicas": replicas, "laggingReplicas": lagging })
    });
    let document = json!({
        "clusterId": metadata.cluster_id,
        "healthy": health.is_whole() && faults.is_empty(),
        "brokerFaults": faults,
        "partitions": health.partitions,
        "offlinePartitions": health.offline,
        "underReplicatedPartitions": health.under_replicated,
        "unhealthyTopics": Value::from_iter(ailing.iter().map(|(name, _)| name.as_str())),
        "brokers": Value::from_iter(described),
    });
    flags.output.print(&document, || {
        let mut lines = vec![
            format!("Cluster:     {}", safe(&cell(metadata.cluster_id.as_ref()))),
            format!("Partitions:  {}", health.partitions),
            match health.is_whole() && !faults.is_empty() {
                true => "Health:      some brokers take no writes".to_owned(),
                false => format!("Health:      {health}"),
            },
        ];
        lines.extend(faults.iter().map(|fault| format!("  {}", safe(fault))));
        lines.extend(
            ailing
                .iter()
                .take(MAX_TOPICS_SHOWN)
                .map(|(name, it)| format!("  {}: {it}", safe(name))),
        );
        lines.extend(
            (ailing.len() > MAX_TOPICS_SHOWN)
                .then(|| "  and more: see `millrace topic list`".to_owned()),
        );
        lines.push(String::new());
        let rows = brokers.iter().map(|&(id, status, address, rack, counts)| {
            let [leaders, replicas, lagging] = counts.map(|it| it.to_string());
            [
                id.to_string(),
                status.to_owned(),
                leaders,
                replicas,
                lagging,
                cell(rack),
                cell(address),
            ]
        });
        [
            lines,
            table(["BROKER", "STATUS", "LEADERS", "REPLICAS", "LAGGING", "RACK", "ADDRESS"], rows),
        ]
        .concat()
    })
}
