//! Wakes a cluster and its topics when the coordinator reports a change that no watch would show.
//!
//! A replica can leave the ISR, or a disk can fill, while every pod stays ready.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use millrace_crds::StreamCluster;
use millrace_rpc::proto::DescribeResponse;

use super::{evictions, faults};
use crate::attachment::is_attached;
use crate::context::Context;
use crate::objects::disruption_budget::Evictable;

const INTERVAL: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
struct Health {
    evictable: Evictable,
    /// The counts that decide whether a topic accepts writes.
    failing_partitions: [u32; 3],
    has_expired_certificate: bool,
    /// The reasons of the bucket's problems, and whether it has a backup.
    object_storage: Option<(Vec<i32>, bool)>,
}

impl Health {
    fn of(described: &DescribeResponse) -> Health {
        Health {
            evictable: evictions::evictable(Some(described)),
            failing_partitions: [
                described.offline_partitions,
                described.under_min_isr_partitions,
                described.unwritable_partitions,
            ],
            has_expired_certificate: faults::expired_certificate(described).is_some(),
            object_storage: described.object_storage.as_ref().map(|status| {
                let reasons = status.problems.iter().map(|problem| problem.reason).collect();
                (reasons, status.last_backup_time_ms.is_some())
            }),
        }
    }
}

pub(crate) async fn run(context: &Context) {
    let mut known = BTreeMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let clusters =
            context.clusters.filter(|cluster| cluster.metadata.deletion_timestamp.is_none());
        let found = join_all(clusters.iter().map(|cluster| ask(cluster, context))).await;
        let mut before = std::mem::take(&mut known);
        for (cluster, health) in clusters.iter().zip(found) {
            let earlier: Option<Health> = before.remove(&cluster.metadata.uid).flatten();
            if earlier != health {
                context.clusters.wake(|other| other.metadata.uid == cluster.metadata.uid);
            }
            let failing =
                |health: &Health| (health.failing_partitions, health.has_expired_certificate);
            if health.is_some() && earlier.as_ref().map(failing) != health.as_ref().map(failing) {
                context.topics.wake(|topic| is_attached(topic, cluster));
            }
            known.insert(cluster.metadata.uid.clone(), health);
        }
    }
}

/// `None` if no coordinator responds in time.
async fn ask(cluster: &StreamCluster, context: &Context) -> Option<Health> {
    let coordinator = context.memory(cluster).lock().coordinator.clone()?;
    let described = tokio::time::timeout(INTERVAL, coordinator.describe()).await.ok()?.ok()?;
    context.memory(cluster).lock().expired_certificate = faults::expired_certificate(&described);
    Some(Health::of(&described))
}
