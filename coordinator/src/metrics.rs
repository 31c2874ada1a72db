//! What a coordinator counts, and what it tells of its cluster when it is scraped.

use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{ClusterDescription, Request, Response};
use millrace_metadata::mirror::{Kind, Progress};
use millrace_metadata::{BrokerStatus, ClusterState, DiskCondition, FormatLevel};
use millrace_metrics::catalog::coordinator::*;
use millrace_metrics::catalog::mirror;
use millrace_metrics::{Counter, Histogram, Page};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::health::Health;
use crate::service::Call;

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) store_writes: Histogram,
    /// The last that this coordinator has stored, or took over.
    state: Mutex<Arc<ClusterState>>,
    elections: Counter,
    shrinks: Counter,
    deaths: Counter,
}

impl Metrics {
    /// What an earlier holder of the term did is not counted.
    pub(crate) fn take_over(&self, state: Arc<ClusterState>) {
        *self.state.lock() = state;
    }

    pub(crate) fn advance(&self, state: &Arc<ClusterState>) {
        let before = std::mem::replace(&mut *self.state.lock(), state.clone());
        let died = state.brokers().filter(|it| it.status == BrokerStatus::Dead);
        let died = died.filter_map(|it| before.broker(it.id));
        self.deaths.add(died.filter(|was| was.status == BrokerStatus::Live).count() as u64);
        for topic in state.topics() {
            let old = before.topic(topic.id).filter(|old| !Arc::ptr_eq(old, topic));
            for (was, is) in old.iter().flat_map(|old| &old.partitions).zip(&topic.partitions) {
                self.elections.add((is.leader.is_some() && is.leader != was.leader).into());
                self.shrinks.add(is.out_of_sync_replicas().filter(|it| was.isr.contains(it)).count() as u64);
            }
        }
    }

    pub(crate) async fn gather(&self, calls: &mpsc::Sender<Call>, health: &Health) -> Page {
        let description = tokio::time::timeout(DESCRIBE_TIMEOUT, describe(calls)).await;
        let (description, mut page) = (description.ok().flatten(), Page::default());
        page.counter(ELECTIONS, [], self.elections.get() as f64);
        page.counter(ISR_SHRINKS, [], self.shrinks.get() as f64);
        page.counter(BROKER_DEATHS, [], self.deaths.get() as f64);
        page.histogram(STORE_WRITE_DURATION, [], &self.store_writes);
        page.gauge(ACTIVE, [], description.is_some().into());
        let Some(description) = description else { return page };
        report_faults(&description, &mut page);
        let (state, moves) = (self.state.lock().clone(), description.moves.unwrap_or_default());
        page.gauge(STORE_REACHABLE, [], health.is_store_reachable().into());
        page.gauge(WAITING, [], description.waiting_for.is_some().into());
        page.gauge(DECLARED_BROKERS, [], description.broker_count.into());
        for (name, status) in [
            ("live", BrokerStatus::Live),
            ("stopping", BrokerStatus::Stopping),
            ("dead", BrokerStatus::Dead),
        ] {
            let count = description.brokers.iter().filter(|it| it.broker.status == status).count();
            page.gauge(BROKERS, [&name], count as f64);
        }
        if description.cluster.is_some() {
            let level = description.versions.format_level;
            page.gauge(FORMAT_LEVEL, [], level.0.into());
            page.gauge(UPGRADE_PENDING, [], (level < FormatLevel::NEWEST).into());
        }
        page.gauge(TOPICS, [], state.topics().count() as f64);
        page.gauge(PARTITIONS, [], description.partitions as f64);
        page.gauge(OFFLINE, [], description.offline_partitions as f64);
        page.gauge(UNDER_REPLICATED, [], description.under_replicated_partitions as f64);
        page.gauge(UNDER_MIN_ISR, [], description.under_min_isr_partitions as f64);
        page.gauge(AWAITING_UNCLEAN_ELECTION, [], description.awaited_losses.len() as f64);
        page.gauge(MOVING, [], moves.moving as f64);
        page.gauge(MOVES_REMAINING, [], moves.remaining as f64);
        page.gauge(MOVES_REMAINING_BYTES, [], moves.remaining_bytes as f64);
        page.gauge(MOVES_BLOCKED, [], moves.waiting_for.is_some().into());
        for (it, progress) in &description.mirrors {
            progress.iter().for_each(|progress| report_mirror(&it.name, progress, &mut page));
        }
        page
    }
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

fn report_mirror(name: &str, progress: &Progress, page: &mut Page) {
    if let Some(records) = progress.lag_records {
        page.gauge(mirror::LAG_RECORDS, [&name], records as f64);
    }
    for kind in [Kind::Lasting, Kind::Passing, Kind::Remark] {
        let count = progress.problems.iter().filter(|it| it.kind() == kind).count();
        page.gauge(mirror::PROBLEMS, [&name, &kind.as_str_name().to_lowercase()], count as f64);
    }
}

/// `None` from a standby.
async fn describe(calls: &mpsc::Sender<Call>) -> Option<ClusterDescription> {
    let (responder, reply) = oneshot::channel();
    calls.send((Request::Describe, responder)).await.ok()?;
    match reply.await.ok()?.ok()?.response {
        Response::Description(description) => Some(description),
        _ => None,
    }
}
