//! The thread that checks the brokers' health, so that neither load nor a slow store delays a check.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{
    CheckOutcome, ClockReading, Clocks, HealthCheck, HealthChecker, HealthReport, MetadataHistory,
};
use millrace_ids::{BrokerEpoch, BrokerId, Timestamp};
use millrace_metadata::{AgreedTime, BrokerRegistration, ClusterState};
use millrace_rpc::proto::broker_health_client::BrokerHealthClient;
use millrace_rpc::proto::{self, CheckRequest, CheckResponse};
use millrace_rpc::{Channel, MAX_MESSAGE_BYTES, Network, PeerRole, TrafficClass};
use millrace_runtime::{Runtime, TaskSet};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::broker_client::request_header;
use crate::convert;
use crate::health_service::HealthService;
use crate::known_peers::KnownPeers;
use crate::peer_checks::{check_outcome, wait_for_disconnect};

/// What the health check thread shares with the rest of the coordinator.
#[derive(Clone, Debug)]
pub(crate) struct HealthCheckThread {
    pub(crate) network: Arc<dyn Network>,
    pub(crate) peers: Arc<KnownPeers>,
    pub(crate) health: HealthService,
    pub(crate) interval: Duration,
}

impl HealthCheckThread {
    /// Starts checking the brokers in `history`. The thread ends when the sender of `history` is
    /// dropped.
    pub(crate) fn spawn(
        self,
        runtime: &dyn Runtime,
        history: watch::Receiver<MetadataHistory>,
    ) -> io::Result<mpsc::Receiver<HealthReport>> {
        // While the channel is full, further results are merged into the next report.
        let (sender, reports) = mpsc::channel(1);
        let main = move |runtime| Box::pin(CheckLoop::new(runtime, self).run(history, sender)) as _;
        runtime.spawn_thread("broker-checks", Box::new(main))?;
        Ok(reports)
    }
}

struct CheckLoop {
    /// The runtime of the health check thread.
    runtime: Arc<dyn Runtime>,
    shared: HealthCheckThread,
    checker: HealthChecker,
    clocks: Clocks,
    machine_id: u64,
    state: Arc<ClusterState>,
    connections: BTreeMap<BrokerEpoch, Connection>,
    checks: TaskSet<(HealthCheck, Option<CheckOutcome<CheckResponse>>)>,
    /// Each task yields the broker whose idle connection closed, or `None` if it was cancelled.
    disconnects: TaskSet<Option<(BrokerId, BrokerEpoch)>>,
}

/// The connections to one broker process.
struct Connection {
    client: BrokerHealthClient<Channel>,
    /// Set while a task watches an idle connection to the process. Dropping it cancels the task.
    disconnect_watch: Option<DropGuard>,
}

impl CheckLoop {
    fn new(runtime: Arc<dyn Runtime>, shared: HealthCheckThread) -> CheckLoop {
        CheckLoop {
            checker: HealthChecker::new(shared.interval),
            clocks: Clocks::new(shared.interval),
            machine_id: runtime.machine_id(),
            state: Arc::default(),
            connections: BTreeMap::new(),
            checks: TaskSet::new(runtime.clone()),
            disconnects: TaskSet::new(runtime.clone()),
            runtime,
            shared,
        }
    }

    async fn run(
        mut self,
        mut history: watch::Receiver<MetadataHistory>,
        reports: mpsc::Sender<HealthReport>,
    ) {
        history.mark_changed();
        loop {
            self.send_due_checks();
            self.shared.health.set_reachable_brokers(Some(self.checker.reachable_brokers()));
            let next_poll =
                self.checker.next_poll().unwrap_or(self.runtime.now() + self.shared.interval);
            // No branch starves another: every pass sends the checks that are due, store writes
            // pace the first branch, and the check interval paces the next two.
            tokio::select! {
                biased;
                changed = history.changed() => {
                    if changed.is_err() {
                        return self.shared.health.set_reachable_brokers(None);
                    }
                    let state = history.borrow_and_update().state().clone();
                    self.handle_state(state);
                }
                Some((check, outcome)) = self.checks.join_next() => {
                    if let Some(outcome) = outcome {
                        self.handle_outcome(&check, outcome);
                    }
                }
                Some(disconnected) = self.disconnects.join_next() => {
                    if let Some((broker, epoch)) = disconnected {
                        self.handle_disconnect(broker, epoch);
                    }
                }
                Ok(permit) = reports.reserve(), if self.checker.has_report() => {
                    permit.send(self.checker.poll_report());
                }
                () = self.runtime.sleep_until(next_poll) => {}
            }
        }
    }

    fn handle_state(&mut self, state: Arc<ClusterState>) {
        let epochs: BTreeSet<_> = state.brokers().map(|broker| broker.epoch).collect();
        self.connections.retain(|epoch, _| epochs.contains(epoch));
        self.checker.handle_state(self.runtime.now(), state.clone());
        self.state = state;
    }

    fn send_due_checks(&mut self) {
        let is_known = |broker: &BrokerRegistration| {
            self.shared.peers.is_broker(broker.id, broker.incarnation, broker.peer_address)
        };
        let checks = self.checker.poll_checks(self.runtime.now(), is_known);
        if checks.is_empty() {
            return;
        }
        let agreed = self.agreed_time();
        self.checker.handle_time(agreed, skew_ms(self.runtime.local_time(), agreed));
        for check in checks {
            self.send(check, agreed);
        }
    }

    fn send(&mut self, check: HealthCheck, agreed: AgreedTime) {
        let HealthCheckThread { ref network, interval, .. } = self.shared;
        let connection = self.connections.entry(check.epoch).or_insert_with(|| {
            let channel = network.dial(check.address, PeerRole::Broker, TrafficClass::HealthCheck);
            Connection {
                client: BrokerHealthClient::new(channel)
                    .max_decoding_message_size(MAX_MESSAGE_BYTES),
                disconnect_watch: None,
            }
        });
        let request = CheckRequest {
            header: Some(request_header(&self.state, check.broker, check.incarnation)),
            interval_ms: interval.as_millis() as u32,
            report_all: check.report_all,
            time: Some(agreed.into()),
            peer_disks: check.peer_disks,
            high_watermarks: check
                .high_watermarks
                .iter()
                .map(convert::encode_high_watermark)
                .collect(),
        };
        let mut client = connection.client.clone();
        let runtime = self.runtime.clone();
        self.checks.spawn(async move {
            (check, check_outcome(&*runtime, interval, client.check(request)).await)
        });
    }

    fn handle_outcome(&mut self, check: &HealthCheck, outcome: CheckOutcome<CheckResponse>) {
        let outcome = match outcome {
            CheckOutcome::Responded(CheckResponse { high_watermarks, report }) => {
                self.handle_broker_report(check, report);
                self.watch_for_disconnect(check);
                let high_watermarks =
                    high_watermarks.into_iter().filter_map(convert::high_watermark);
                CheckOutcome::Responded(high_watermarks.collect())
            }
            CheckOutcome::Unhealthy => CheckOutcome::Unhealthy,
            CheckOutcome::Refused => CheckOutcome::Refused,
        };
        self.checker.handle_outcome(self.runtime.now(), check, outcome);
    }

    /// A broker of release 0.1 sends no report.
    fn handle_broker_report(&mut self, check: &HealthCheck, report: Option<proto::BrokerReport>) {
        let mut clock_skew_ms = None;
        if let Some(report) = &report {
            let reading =
                ClockReading { machine_id: report.machine_id, time: Timestamp(report.clock_ms) };
            self.clocks.handle_reading(self.runtime.now(), check.broker, reading);
            clock_skew_ms = Some(skew_ms(reading.time, self.agreed_time()));
        }
        self.checker.handle_broker_report(check, convert::broker_report(report, clock_skew_ms));
    }

    fn watch_for_disconnect(&mut self, check: &HealthCheck) {
        let HealthCheck { broker, epoch, address, .. } = *check;
        let Some(connection) = self.connections.get_mut(&epoch) else { return };
        if connection.disconnect_watch.is_some() {
            return;
        }
        let HealthCheckThread { ref network, interval, .. } = self.shared;
        let disconnected = wait_for_disconnect(self.runtime.clone(), &**network, address, interval);
        let cancellation = CancellationToken::new();
        connection.disconnect_watch = Some(cancellation.clone().drop_guard());
        self.disconnects.spawn(cancellation.run_until_cancelled_owned(async move {
            disconnected.await;
            (broker, epoch)
        }));
    }

    fn handle_disconnect(&mut self, broker: BrokerId, epoch: BrokerEpoch) {
        if let Some(connection) = self.connections.get_mut(&epoch) {
            connection.disconnect_watch = None;
            self.checker.handle_disconnect(self.runtime.now(), broker);
        }
    }

    fn agreed_time(&self) -> AgreedTime {
        let own = ClockReading { machine_id: self.machine_id, time: self.runtime.local_time() };
        self.clocks.agreed_time(self.runtime.now(), own, &self.state)
    }
}

/// Returns how far a clock is ahead of the agreed time. If that time is a range, the bound that is
/// further from the clock counts.
fn skew_ms(clock: Timestamp, agreed: AgreedTime) -> i64 {
    let ahead_of_earliest = clock.0.saturating_sub(agreed.time.earliest.0);
    let ahead_of_latest = clock.0.saturating_sub(agreed.time.latest.0);
    std::cmp::max_by_key(ahead_of_earliest, ahead_of_latest, |skew_ms| skew_ms.unsigned_abs())
}
