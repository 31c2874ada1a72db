//! The tasks that tell all replicas of the time, and of the volume's condition.

use std::sync::Arc;
use std::time::Duration;

use millrace_metadata::DiskCondition;
use millrace_runtime::Runtime;
use tokio::task::consume_budget;

use super::manager::ReplicaManager;
use crate::clock::BrokerClock;
use crate::replica::{Replicas, Timers};
use crate::storage::DiskHealth;

const RETENTION_INTERVAL: Duration = Duration::from_secs(5);
const DISK_ASSESSMENT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn fire_timers(
    runtime: Arc<dyn Runtime>,
    timers: Arc<Timers>,
    replicas: Arc<Replicas>,
) {
    loop {
        if let Some(replica) = replicas.get(timers.next_expired(&*runtime).await) {
            replica.with(|replica| replica.handle_timer(runtime.now()));
        }
        consume_budget().await;
    }
}

pub(crate) async fn apply_retention(
    runtime: Arc<dyn Runtime>,
    clock: Arc<BrokerClock>,
    replicas: Arc<Replicas>,
) {
    loop {
        runtime.sleep(RETENTION_INTERVAL).await;
        for replica in replicas.all() {
            replica.with(|replica| {
                let time = clock.cluster_time();
                replica.handle_cluster_time(time);
                replica.handle_retention_due(time.earliest);
            });
            consume_budget().await;
        }
    }
}

pub(crate) async fn report_disk_condition(
    runtime: Arc<dyn Runtime>,
    health: Arc<DiskHealth>,
    manager: Arc<ReplicaManager>,
) {
    let mut was_unhealthy = false;
    loop {
        _ = runtime.timeout(DISK_ASSESSMENT_INTERVAL, health.wait_for_change()).await;
        let condition = health.assess().condition();
        let is_unhealthy = condition != DiskCondition::Healthy;
        if std::mem::replace(&mut was_unhealthy, is_unhealthy) && !is_unhealthy {
            // The replicas hear of a recovery one assessment later. Until a health check has told the
            // coordinator, it would remove them from each ISR as soon as they had rejoined it.
            runtime.sleep(DISK_ASSESSMENT_INTERVAL).await;
            continue;
        }
        let previous = std::mem::replace(&mut *manager.disk_condition.lock(), condition);
        if condition != previous {
            for replica in manager.replicas.all() {
                replica.with(|replica| replica.handle_disk_condition(condition, runtime.now()));
                consume_budget().await;
            }
        }
    }
}
