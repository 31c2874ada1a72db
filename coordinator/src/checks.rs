//! The thread that checks brokers, so that neither load nor a slow store can delay a check.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use millrace_coordinator_core::{
    CheckOutcome, ClockReading, Clocks, HealthCheck, HealthChecker, HealthReport, HighWatermark,
    MetadataHistory,
};
use millrace_ids::{BrokerEpoch, BrokerId, Timestamp};
use millrace_metadata::{AgreedTime, BrokerRegistration, ClusterState};
use millrace_rpc::Channel;
use millrace_rpc::proto::broker_health_client::BrokerHealthClient;
use millrace_rpc::proto::{self, CheckRequest, CheckResponse};
use millrace_rpc::{
    MAX_MESSAGE_BYTES, PeerRole, TrafficClass, describe_status, is_connection_refused, machine_id,
};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};
use tonic::{Code, Status};

use crate::brokers::envelope;
use crate::context::{Context, joined};
use crate::convert;

/// The thread ends when `history`'s sender is dropped.
pub(crate) fn spawn(
    context: Arc<Context>,
    history: watch::Receiver<MetadataHistory>,
) -> io::Result<mpsc::Receiver<HealthReport>> {
    // News that cannot be sent yet is merged into the next report.
    let (reports, receiver) = mpsc::channel(1);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let checker = Checker {
        liveness: HealthChecker::new(context.interval()),
        clocks: Clocks::new(context.interval()),
        machine: machine_id(),
        context,
        state: Arc::default(),
        links: BTreeMap::new(),
        checks: JoinSet::new(),
        tripwires: JoinSet::new(),
    };
    thread::Builder::new()
        .name("broker-checks".into())
        .spawn(move || runtime.block_on(checker.run(history, reports)))?;
    Ok(receiver)
}

struct Checker {
    context: Arc<Context>,
    liveness: HealthChecker,
    clocks: Clocks,
    machine: u64,
    state: Arc<ClusterState>,
    links: BTreeMap<BrokerEpoch, Link>,
    checks: JoinSet<(HealthCheck, Option<CheckOutcome<CheckResponse>>)>,
    tripwires: JoinSet<BrokerId>,
}

struct Link {
    client: BrokerHealthClient<Channel>,
    tripwire: Option<AbortHandle>,
}

impl Checker {
    async fn run(
        mut self,
        mut history: watch::Receiver<MetadataHistory>,
        reports: mpsc::Sender<HealthReport>,
    ) {
        let context = self.context.clone();
        history.mark_changed();
        loop {
            let is_own = |it: &BrokerRegistration| {
                context.own.is_broker(it.id, it.incarnation, it.peer_address)
            };
            let checks = self.liveness.poll_checks(context.now(), is_own);
            if !checks.is_empty() {
                let agreed = self.agreed_time();
                self.liveness.handle_time(agreed, skew_ms(context.clock.local_time(), agreed));
                checks.into_iter().for_each(|check| self.send(check, agreed));
            }
            context.health.set_reachable_brokers(Some(self.liveness.reachable_brokers()));
            let wake = self.liveness.next_poll().unwrap_or(context.now() + context.interval());
            tokio::select! {
                biased;
                changed = history.changed() => {
                    if changed.is_err() {
                        return context.health.set_reachable_brokers(None);
                    }
                    self.state = history.borrow_and_update().state().clone();
                    self.liveness.handle_state(context.now(), self.state.clone());
                    self.links.retain(|&epoch, _| self.state.brokers().any(|b| b.epoch == epoch));
                }
                Some(ended) = self.checks.join_next() => {
                    if let Some((check, Some(outcome))) = joined(ended) {
                        self.handle_outcome(&check, outcome);
                    }
                }
                Some(ended) = self.tripwires.join_next() => {
                    if let Some(broker) = joined(ended) {
                        self.liveness.handle_disconnect(context.now(), broker);
                    }
                }
                Ok(permit) = reports.reserve(), if self.liveness.has_report() => {
                    permit.send(self.liveness.poll_report());
                }
                () = context.sleep_until(wake) => {}
            }
        }
    }

    fn agreed_time(&self) -> AgreedTime {
        let own = ClockReading { machine_id: self.machine, time: self.context.clock.local_time() };
        self.clocks.agreed_time(self.context.now(), own, &self.state)
    }

    fn handle_outcome(&mut self, check: &HealthCheck, outcome: CheckOutcome<CheckResponse>) {
        let outcome = match outcome {
            CheckOutcome::Responded(CheckResponse { high_watermarks: committed, report }) => {
                self.handle_broker_report(check, report);
                CheckOutcome::Responded(
                    committed.into_iter().filter_map(convert::committed).collect(),
                )
            }
            CheckOutcome::Unhealthy => CheckOutcome::Unhealthy,
            CheckOutcome::Refused => CheckOutcome::Refused,
        };
        self.arm(check, &outcome);
        self.liveness.handle_outcome(self.context.now(), check, outcome);
    }

    fn handle_broker_report(&mut self, check: &HealthCheck, report: Option<proto::BrokerReport>) {
        let clock_skew_ms = report.as_ref().map(|report| {
            let reading =
                ClockReading { machine_id: report.machine_id, time: Timestamp(report.clock_ms) };
            self.clocks.handle_reading(self.context.now(), check.broker, reading);
            skew_ms(reading.time, self.agreed_time())
        });
        self.liveness.handle_broker_report(check, convert::broker_report(report, clock_skew_ms));
    }

    fn send(&mut self, check: HealthCheck, agreed: AgreedTime) {
        let link = self.links.entry(check.epoch).or_insert_with(|| {
            let channel =
                self.context.dial(check.address, PeerRole::Broker, TrafficClass::HealthCheck);
            let client = BrokerHealthClient::new(channel);
            Link { client: client.max_decoding_message_size(MAX_MESSAGE_BYTES), tripwire: None }
        });
        let request = CheckRequest {
            header: Some(envelope(&self.state, check.broker, check.incarnation)),
            interval_ms: self.context.interval().as_millis() as u32,
            report_all: check.report_all,
            time: Some(agreed.into()),
            peer_disks: check.peer_disks,
            high_watermarks: check.high_watermarks.iter().map(convert::committed_offset).collect(),
        };
        let (mut client, limit) = (link.client.clone(), self.context.check_timeout());
        self.checks.spawn(async move { (check, outcome(limit, client.check(request)).await) });
    }

    fn arm(&mut self, check: &HealthCheck, outcome: &CheckOutcome<Vec<HighWatermark>>) {
        if let (CheckOutcome::Responded(_), Some(link)) =
            (outcome, self.links.get_mut(&check.epoch))
            && link.tripwire.as_ref().is_none_or(AbortHandle::is_finished)
        {
            let (broker, tripped) =
                (check.broker, tripwire(check.address, self.context.interval()));
            link.tripwire = Some(self.tripwires.spawn(async move {
                tripped.await;
                broker
            }));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.tripwire.iter().for_each(AbortHandle::abort);
    }
}

/// How far a clock is ahead of the agreed time. Where that is in doubt, the further bound counts.
fn skew_ms(clock: Timestamp, agreed: AgreedTime) -> i64 {
    let ahead = |bound: Timestamp| clock.0.saturating_sub(bound.0);
    std::cmp::max_by_key(ahead(agreed.time.earliest), ahead(agreed.time.latest), |ms| {
        ms.unsigned_abs()
    })
}

/// `None` is silence.
pub(crate) async fn outcome<T>(
    limit: Duration,
    check: impl Future<Output = Result<tonic::Response<T>, Status>>,
) -> Option<CheckOutcome<T>> {
    let status = match timeout(limit, check).await.ok()? {
        Ok(answer) => return Some(CheckOutcome::Responded(answer.into_inner())),
        Err(status) => status,
    };
    tracing::debug!(cause = describe_status(&status), "a health check failed");
    match (status.source(), status.code()) {
        (Some(_), _) => is_connection_refused(&status).then_some(CheckOutcome::Refused),
        (None, Code::FailedPrecondition | Code::Unimplemented) => Some(CheckOutcome::Refused),
        (None, _) => Some(CheckOutcome::Unhealthy),
    }
}

/// Ends when the process at `address` may have: the kernel closes a dead process's connections, so
/// an idle one tells of a crash without waiting for the next check.
///
/// A listener also closes a connection that stays idle, which costs one early check. A wire that
/// cannot be laid says nothing new, and ends no sooner than `interval`.
pub(crate) async fn tripwire(address: SocketAddr, interval: Duration) {
    /// Nothing closes a connection to a machine that has lost power.
    const LIFE: Duration = Duration::from_secs(10);
    let next_check = Instant::now() + interval;
    match timeout(interval, TcpStream::connect(address)).await {
        Ok(Ok(mut stream)) => drop(timeout(LIFE, stream.read_u8()).await),
        _ => sleep_until(next_check).await,
    }
}
