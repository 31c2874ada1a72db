//! The coordinator's counters, and the page of metrics that describes its cluster.

use std::sync::Arc;
use std::time::Duration;

use millrace_bucket::BucketMetrics;
use millrace_coordinator_core::{ClusterDescription, ObjectStorageDescription, Request, Response};
use millrace_metadata::mirror::{Kind, Progress};
use millrace_metadata::{BrokerStatus, ClusterState, DiskCondition};
use millrace_metrics::catalog::coordinator::*;
use millrace_metrics::catalog::{mirror, object_storage};
use millrace_metrics::{Counter, Histogram, Page};
use millrace_runtime::Runtime;
use parking_lot::Mutex;

use crate::health_service::HealthService;
use crate::request_queue::RequestQueue;

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) store_write_duration: Histogram,
    pub(crate) bucket: Arc<BucketMetrics>,
    /// The last state that this coordinator stored or took over.
    state: Mutex<Arc<ClusterState>>,
    leader_elections: Counter,
    isr_shrinks: Counter,
    broker_deaths: Counter,
}

impl Metrics {
    /// Starts counting from `state`, so that the changes of earlier terms are not counted.
    pub(crate) fn begin_term(&self, state: Arc<ClusterState>) {
        *self.state.lock() = state;
    }

    /// Counts the differences between a newly stored state and the one before it.
    pub(crate) fn count_changes(&self, state: &Arc<ClusterState>) {
        let previous = std::mem::replace(&mut *self.state.lock(), state.clone());
        for broker in state.brokers().filter(|broker| broker.status == BrokerStatus::Dead) {
            let before = previous.broker(broker.id);
            if before.is_some_and(|before| before.status == BrokerStatus::Live) {
                self.broker_deaths.add(1);
            }
        }
        for topic in state.topics() {
            let Some(previous_topic) = previous.topic(topic.id) else { continue };
            if Arc::ptr_eq(previous_topic, topic) {
                continue;
            }
            for (before, after) in previous_topic.partitions.iter().zip(&topic.partitions) {
                if after.leader.is_some() && after.leader != before.leader {
                    self.leader_elections.add(1);
                }
                let removed =
                    after.out_of_sync_replicas().filter(|broker| before.isr.contains(broker));
                self.isr_shrinks.add(removed.count() as u64);
            }
        }
    }
}

/// Builds the page for each scrape.
#[derive(Clone, Debug)]
pub(crate) struct MetricsReporter {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) queue: RequestQueue,
    pub(crate) health: HealthService,
}

impl MetricsReporter {
    pub(crate) async fn gather(self) -> Page {
        let description = self.describe().await;
        let metrics = &self.metrics;
        let mut page = Page::default();
        page.counter(ELECTIONS, [], metrics.leader_elections.get() as f64);
        page.counter(ISR_SHRINKS, [], metrics.isr_shrinks.get() as f64);
        page.counter(BROKER_DEATHS, [], metrics.broker_deaths.get() as f64);
        page.histogram(STORE_WRITE_DURATION, [], &metrics.store_write_duration);
        metrics.bucket.report(&"coordinator", &mut page);
        page.gauge(ACTIVE, [], description.is_some().into());
        let Some(description) = description else { return page };
        let state = metrics.state.lock().clone();
        report_faults(&description, &mut page);
        page.gauge(STORE_REACHABLE, [], self.health.is_store_reachable().into());
        page.gauge(TOPICS, [], state.topics().count() as f64);
        report_cluster(&description, &mut page);
        report_partitions(&description, &mut page);
        if let Some(described) = &description.object_storage {
            report_object_storage(described, &mut page);
        }
        for (mirror, progress) in &description.mirrors {
            if let Some(progress) = progress {
                report_mirror(&mirror.name, progress, &mut page);
            }
        }
        page
    }

    /// Returns `None` on a standby, and if the main loop does not respond in time.
    async fn describe(&self) -> Option<ClusterDescription> {
        let reply = self.runtime.timeout(DESCRIBE_TIMEOUT, self.queue.call(Request::Describe));
        match reply.await.ok()?.ok()?.response {
            Response::Description(description) => Some(description),
            _ => None,
        }
    }
}

fn report_cluster(description: &ClusterDescription, page: &mut Page) {
    page.gauge(WAITING, [], description.waiting_for.is_some().into());
    page.gauge(DECLARED_BROKERS, [], description.broker_count.into());
    for (name, status) in [
        ("live", BrokerStatus::Live),
        ("stopping", BrokerStatus::Stopping),
        ("dead", BrokerStatus::Dead),
    ] {
        let brokers =
            description.brokers.iter().filter(|described| described.broker.status == status);
        page.gauge(BROKERS, [&name], brokers.count() as f64);
    }
    if description.cluster.is_some() {
        let versions = &description.versions;
        page.gauge(FORMAT_LEVEL, [], versions.format_level.0.into());
        page.gauge(UPGRADE_PENDING, [], (versions.format_level < versions.max_format_level).into());
    }
}

fn report_partitions(description: &ClusterDescription, page: &mut Page) {
    page.gauge(PARTITIONS, [], description.partitions as f64);
    page.gauge(OFFLINE, [], description.offline_partitions as f64);
    page.gauge(UNDER_REPLICATED, [], description.under_replicated_partitions as f64);
    page.gauge(UNDER_MIN_ISR, [], description.under_min_isr_partitions as f64);
    page.gauge(AWAITING_UNCLEAN_ELECTION, [], description.awaited_losses.len() as f64);
    let moves = description.moves.clone().unwrap_or_default();
    page.gauge(MOVING, [], moves.moving as f64);
    page.gauge(MOVES_REMAINING, [], moves.remaining as f64);
    page.gauge(MOVES_REMAINING_BYTES, [], moves.remaining_bytes as f64);
    page.gauge(MOVES_BLOCKED, [], moves.waiting_for.is_some().into());
}

/// Reports losses, clock skew and the condition of the disks.
fn report_faults(description: &ClusterDescription, page: &mut Page) {
    use DiskCondition::{Failing, Full, Healthy, Slow};
    for (kind, is_certain) in [("certain", true), ("possible", false)] {
        let losses = description.losses.iter().filter(|loss| loss.is_certain == is_certain);
        page.gauge(LOSSES, [&kind], losses.count() as f64);
    }
    page.gauge(CLOCK_SKEW, [], description.clock_skew_ms as f64 / 1000.0);
    for described in &description.brokers {
        let Some(report) = &described.report else { continue };
        let id = described.broker.id;
        if let Some(skew_ms) = report.clock_skew_ms {
            page.gauge(BROKER_CLOCK_SKEW, [&id], skew_ms as f64 / 1000.0);
        }
        for condition in [Healthy, Full, Failing, Slow] {
            let name = condition.as_str_name().to_lowercase();
            page.gauge(BROKER_DISK, [&id, &name], (described.disk == condition).into());
        }
    }
}

fn report_object_storage(described: &ObjectStorageDescription, page: &mut Page) {
    let status = &described.status;
    for problem in &status.problems {
        page.gauge(object_storage::PROBLEMS, [&problem.reason().camel_case_name()], 1.0);
    }
    page.gauge(object_storage::RESTORING, [], status.restoring_partitions.into());
    let Some((interval, age)) = described.backup_interval_and_age else { return };
    page.gauge(object_storage::BACKUP_INTERVAL, [], interval.as_secs_f64());
    page.gauge(object_storage::BACKUP_AGE, [], age.as_secs_f64());
    page.gauge(object_storage::TOPICS_NOT_BACKED_UP, [], status.topics_not_backed_up_count.into());
    page.gauge(object_storage::SIZE, [&"history"], status.history_bytes as f64);
    page.gauge(object_storage::SIZE, [&"backup"], status.backup_bytes as f64);
}

fn report_mirror(name: &str, progress: &Progress, page: &mut Page) {
    if let Some(records) = progress.lag_records {
        page.gauge(mirror::LAG_RECORDS, [&name], records as f64);
    }
    for kind in [Kind::Lasting, Kind::Passing, Kind::Remark] {
        let count = progress.problems.iter().filter(|problem| problem.kind() == kind).count();
        page.gauge(mirror::PROBLEMS, [&name, &kind.as_str_name().to_lowercase()], count as f64);
    }
}
