//! The tasks through which an active coordinator checks, updates and queries its brokers.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{
    BrokerInfo, DiskUsage, HealthReport, LogEnd, LogQuery, MetadataHistory,
};
use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence};
use millrace_metadata::{BrokerRegistration, BrokerStatus, MetadataPosition};
use millrace_rpc::describe_status;
use millrace_rpc::proto::CoordinatorHeader;
use millrace_runtime::{Runtime, TaskSet};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::broker_client::{BrokerConnection, BrokerDialer, request_header};
use crate::health_checks::HealthCheckThread;
use crate::metadata_pusher::MetadataPusher;

/// How long a response waits for a live broker that is slow to apply the change that it reports.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this ends all of its tasks, and the health check thread.
pub(crate) struct BrokerTasks {
    runtime: Arc<dyn Runtime>,
    dialer: BrokerDialer,
    max_push_backoff: Duration,
    history: watch::Sender<MetadataHistory>,
    health_reports: mpsc::Receiver<HealthReport>,
    /// One pusher for each registered broker process.
    pushers: BTreeMap<BrokerEpoch, PusherHandle>,
    /// The pushers and the queries. A pusher that is cancelled yields `None`.
    tasks: TaskSet<Option<BrokerEvent>>,
}

struct PusherHandle {
    acknowledged: watch::Receiver<MetadataPosition>,
    _cancel_on_drop: DropGuard,
}

pub(crate) enum BrokerEvent {
    Health(HealthReport),
    /// A broker has a metadata image that is not in the store's history.
    UnknownImage(BrokerInfo),
    /// The list is empty if the query failed.
    Logs(LogQuery, Vec<LogEnd>),
    /// The usage is `None` if the query failed.
    DiskUsage(BrokerId, Option<DiskUsage>),
}

impl BrokerTasks {
    pub(crate) fn start(
        runtime: Arc<dyn Runtime>,
        dialer: BrokerDialer,
        health_checks: HealthCheckThread,
        history: MetadataHistory,
    ) -> io::Result<BrokerTasks> {
        let history = watch::Sender::new(history);
        let mut broker_tasks = BrokerTasks {
            max_push_backoff: health_checks.interval,
            health_reports: health_checks.spawn(&*runtime, history.subscribe())?,
            history,
            pushers: BTreeMap::new(),
            tasks: TaskSet::new(runtime.clone()),
            runtime,
            dialer,
        };
        broker_tasks.update_pushers();
        Ok(broker_tasks)
    }

    /// Hands a newly stored state to the health checks and the pushers.
    pub(crate) fn publish(&mut self, history: MetadataHistory) {
        self.history.send_replace(history);
        self.update_pushers();
    }

    /// Returns a future that completes when every live broker has applied `sequence`, or after
    /// [`PROPAGATION_TIMEOUT`].
    pub(crate) fn wait_for_live_brokers(
        &self,
        sequence: MetadataSequence,
    ) -> impl Future<Output = ()> + use<> {
        let state = self.history.borrow().state().clone();
        let live = state.brokers().filter(|broker| broker.status == BrokerStatus::Live);
        let waits: Vec<_> = live.map(|broker| self.wait_for_push(broker.epoch, sequence)).collect();
        let runtime = self.runtime.clone();
        async move {
            let all_applied = async {
                for wait in waits {
                    wait.await;
                }
            };
            _ = runtime.timeout(PROPAGATION_TIMEOUT, all_applied).await;
        }
    }

    pub(crate) fn query_logs(&mut self, query: LogQuery) {
        let (mut connection, header) = self.dial(query.broker);
        // The broker's own wait for the sequence number is not enough: after a recovery, an image
        // from another history may have that number already.
        let is_pushed = self.wait_for_push(query.epoch, query.sequence);
        self.tasks.spawn(async move {
            if !is_pushed.await {
                return Some(BrokerEvent::Logs(query, Vec::new()));
            }
            let logs = connection.describe_logs(header, &query).await.unwrap_or_else(|status| {
                let cause = describe_status(&status);
                tracing::info!(broker = %query.broker, cause, "cannot fetch a broker's log end offsets");
                Vec::new()
            });
            Some(BrokerEvent::Logs(query, logs))
        });
    }

    pub(crate) fn query_disk_usage(&mut self, broker: BrokerId) {
        let (mut connection, header) = self.dial(broker);
        self.tasks.spawn(async move {
            Some(BrokerEvent::DiskUsage(broker, connection.disk_usage(header).await.ok()))
        });
    }

    /// Returns the next event. Dropping the future loses nothing.
    pub(crate) async fn next_event(&mut self) -> BrokerEvent {
        loop {
            // The tasks cannot starve the health reports: a pusher ends once, and the next query to
            // a broker needs a round trip.
            tokio::select! {
                biased;
                Some(output) = self.tasks.join_next() => {
                    if let Some(event) = output {
                        return event;
                    }
                }
                report = self.health_reports.recv() => {
                    let report = report.expect("the health check thread runs until it is stopped");
                    return BrokerEvent::Health(report);
                }
            }
        }
    }

    /// Starts a pusher for each new broker process, and cancels those of processes that are gone.
    fn update_pushers(&mut self) {
        let state = self.history.borrow().state().clone();
        let mut previous = std::mem::take(&mut self.pushers);
        for broker in state.brokers() {
            let pusher =
                previous.remove(&broker.epoch).unwrap_or_else(|| self.spawn_pusher(broker));
            self.pushers.insert(broker.epoch, pusher);
        }
    }

    fn spawn_pusher(&mut self, broker: &BrokerRegistration) -> PusherHandle {
        let (sender, acknowledged) = watch::channel(MetadataPosition::default());
        let pusher = MetadataPusher {
            runtime: self.runtime.clone(),
            connection: self.dialer.dial(broker.peer_address),
            broker: broker.clone(),
            max_backoff: self.max_push_backoff,
            history: self.history.subscribe(),
            acknowledged: sender,
        };
        let cancellation = CancellationToken::new();
        let handle =
            PusherHandle { acknowledged, _cancel_on_drop: cancellation.clone().drop_guard() };
        self.tasks.spawn(async move {
            let unknown_image = cancellation.run_until_cancelled(pusher.run()).await?;
            unknown_image.map(BrokerEvent::UnknownImage)
        });
        handle
    }

    fn dial(&self, id: BrokerId) -> (BrokerConnection, CoordinatorHeader) {
        let state = self.history.borrow().state().clone();
        let broker = state.broker(id).expect("a query names a broker of the published state");
        (self.dialer.dial(broker.peer_address), request_header(&state, id, broker.incarnation))
    }

    /// Waits until a broker process has applied `sequence`. The result is false if the process is
    /// replaced first.
    fn wait_for_push(
        &self,
        epoch: BrokerEpoch,
        sequence: MetadataSequence,
    ) -> impl Future<Output = bool> + use<> {
        let acknowledged = self.pushers.get(&epoch).map(|pusher| pusher.acknowledged.clone());
        async move {
            let Some(mut acknowledged) = acknowledged else { return false };
            acknowledged.wait_for(|position| position.sequence >= sequence).await.is_ok()
        }
    }
}
