//! One task keeps the time for all replicas, so an idle one costs none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::{Moment, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::node::Node;

const RETENTION_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) struct Timers {
    due: Mutex<BTreeSet<(Moment, PartitionId)>>,
    new_earliest: Notify,
}

impl Timers {
    pub(crate) fn set(&self, at: Moment, partition: PartitionId) {
        let mut due = self.due.lock();
        due.insert((at, partition));
        if due.first() == Some(&(at, partition)) {
            self.new_earliest.notify_one();
        }
    }
}

pub(crate) async fn fire_timers(node: Arc<Node>) {
    let timers = &node.timers;
    loop {
        let earliest = timers.due.lock().first().copied();
        match earliest {
            Some((at, partition)) if at <= node.clock.now() => {
                timers.due.lock().remove(&(at, partition));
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
        let wall = node.clock.wall();
        for hosted in node.all_replicas() {
            hosted.with(&node, |replica| replica.handle_retention_due(wall));
            tokio::task::consume_budget().await;
        }
    }
}
