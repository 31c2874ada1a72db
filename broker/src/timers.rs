//! One task keeps the time for all replicas, so an idle one costs none.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::node::Node;

const RETENTION_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) struct Timers {
    due: Mutex<Due>,
    new_earliest: Notify,
}

#[derive(Debug, Default)]
struct Due {
    in_order: BTreeSet<(Moment, PartitionId)>,
    by_partition: HashMap<PartitionId, Moment>,
}

impl Timers {
    /// Replaces the partition's timer.
    pub(crate) fn set(&self, at: Moment, partition: PartitionId) {
        let mut due = self.due.lock();
        if let Some(replaced) = due.by_partition.insert(partition, at) {
            due.in_order.remove(&(replaced, partition));
        }
        due.in_order.insert((at, partition));
        if due.in_order.first() == Some(&(at, partition)) {
            self.new_earliest.notify_one();
        }
    }

    /// The earliest timer, which is taken if its time has come.
    fn earliest(&self, now: Moment) -> Option<(Moment, PartitionId)> {
        let mut due = self.due.lock();
        let (at, partition) = *due.in_order.first()?;
        if at <= now {
            due.in_order.pop_first();
            due.by_partition.remove(&partition);
        }
        Some((at, partition))
    }
}

pub(crate) async fn fire_timers(node: Arc<Node>) {
    let timers = &node.timers;
    loop {
        let now = node.clock.now();
        match timers.earliest(now) {
            Some((at, partition)) if at <= now => {
                if let Some(hosted) = node.replica(partition) {
                    hosted.with(&node, |replica| replica.handle_timer(node.clock.now()));
                }
                tokio::task::consume_budget().await;
            }
            Some((at, _)) => {
                let earlier = timers.new_earliest.notified();
                _ = tokio::time::timeout_at(node.clock.instant(at), earlier).await;
            }
            None => timers.new_earliest.notified().await,
        }
    }
}

pub(crate) async fn apply_retention(node: Arc<Node>) {
    loop {
        tokio::time::sleep(RETENTION_INTERVAL).await;
        for hosted in node.all_replicas() {
            hosted.with(&node, |replica| {
                let time = node.clock.cluster_time();
                replica.handle_cluster_time(time);
                replica.handle_retention_due(time.earliest);
            });
            tokio::task::consume_budget().await;
        }
    }
}
