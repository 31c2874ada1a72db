//! The active role: carries out the effects of [`ActiveCoordinator`] until it resigns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;

use millrace_coordinator_core::{
    ActiveCoordinator, BrokerInfo, Effect, MetadataHistory, POLL_INTERVAL, Rejection, Reply,
    Request, RequestId, Response, StoreWrite, TermClaim,
};
use millrace_ids::{ClusterId, Incarnation, Moment};
use millrace_metadata::{ClusterClock, ClusterState, TimeBasis};
use millrace_rpc::describe_status;
use millrace_runtime::{Runtime, TaskSet};
use tokio::sync::watch;
use tonic::Status;

use crate::broker_client::BrokerDialer;
use crate::broker_tasks::{BrokerEvent, BrokerTasks};
use crate::bucket::{BucketJobs, ClusterView, RunningJob};
use crate::config::Config;
use crate::error::Error;
use crate::health_checks::HealthCheckThread;
use crate::health_service::HealthService;
use crate::metrics::Metrics;
use crate::request_queue::{RequestReceiver, Responder};
use crate::store::{SharedStore, Store};

/// The components that an active coordinator uses.
pub(crate) struct ActiveRole<'a, S> {
    pub(crate) runtime: &'a Arc<dyn Runtime>,
    pub(crate) config: &'a Config,
    pub(crate) store: &'a SharedStore<S>,
    pub(crate) dialer: &'a BrokerDialer,
    pub(crate) health_checks: &'a HealthCheckThread,
    pub(crate) health: &'a HealthService,
    pub(crate) metrics: &'a Arc<Metrics>,
    pub(crate) bucket_jobs: BucketJobs<'a, S>,
}

/// The state of one term.
struct ActiveLoop<'a, S> {
    role: &'a ActiveRole<'a, S>,
    active: ActiveCoordinator,
    /// `None` until the term is stored, and during a recovery.
    brokers: Option<BrokerTasks>,
    bucket_job: Option<RunningJob>,
    view: watch::Sender<ClusterView>,
    /// When the last read or write of the store began.
    store_accessed_at: Moment,
    /// When the last read or write that confirmed the term began.
    confirmed_at: Moment,
    tasks: TaskSet<TaskOutput>,
    /// The requests that `active` has not replied to yet.
    responders: BTreeMap<RequestId, Responder>,
    last_request_id: RequestId,
    /// The addresses of the brokers whose metadata images are being fetched.
    inspecting: BTreeSet<SocketAddr>,
    /// Whether the last input was not a request, so that a waiting request goes next.
    is_requests_turn: bool,
}

enum TaskOutput {
    Written(Result<bool, Error>),
    Read(Result<Option<Arc<ClusterState>>, Error>),
    Inspected(SocketAddr, Result<BrokerInfo, Status>),
    Replied,
}

impl<S: Store> ActiveRole<'_, S> {
    /// Claims the term after that of `stored`, and holds it until the store shows another writer.
    pub(crate) async fn run(
        &self,
        requests: &mut RequestReceiver,
        stored: Arc<ClusterState>,
        brokers: Vec<BrokerInfo>,
    ) -> Result<(), Error> {
        let claim = TermClaim {
            holder: Incarnation(self.runtime.random_u64()),
            cluster: ClusterId(self.runtime.random_uuid()),
            address: self.config.listen,
            check_interval: self.config.health_check_interval,
            spec: self.config.spec.clone(),
            finalize_after: self.config.finalize_after,
            internal_topic_partitions: self.config.internal_topic_partitions,
            confirmation: self.config.confirmation.clone(),
        };
        self.metrics.begin_term(stored.clone());
        let active_loop = ActiveLoop {
            role: self,
            active: ActiveCoordinator::claim(self.runtime.now(), stored, claim, brokers)
                .with_max_format_level(self.config.max_format_level),
            brokers: None,
            bucket_job: None,
            view: watch::Sender::default(),
            store_accessed_at: Moment::default(),
            confirmed_at: Moment::default(),
            tasks: TaskSet::new(self.runtime.clone()),
            responders: BTreeMap::new(),
            last_request_id: RequestId(0),
            inspecting: BTreeSet::new(),
            is_requests_turn: false,
        };
        active_loop.run(requests).await
    }
}

impl<S: Store> ActiveLoop<'_, S> {
    async fn run(mut self, requests: &mut RequestReceiver) -> Result<(), Error> {
        let ActiveRole { runtime, health, .. } = *self.role;
        loop {
            // This precedes the write of the claim. A standby that reads the claim must find that
            // its holder responds as active.
            health.set_term(self.active.position(), self.active.is_store_reachable());
            for (version, level) in health.take_standbys() {
                self.active.handle_standby(runtime.now());
                self.active.handle_standby_version(runtime.now(), version, level);
            }
            while let Some(effect) = self.active.poll(runtime.now()) {
                if self.carry_out(effect)?.is_break() {
                    return Ok(());
                }
            }
            // This follows the effects, which publish the state that the store has confirmed.
            let confirmed_at = self.confirmed_at;
            self.view.send_if_modified(|view| {
                std::mem::replace(&mut view.confirmed_at, confirmed_at) != confirmed_at
            });
            self.handle_next_input(requests).await?;
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Result<ControlFlow<()>, Error> {
        match effect {
            Effect::Write(write) => self.write(write),
            Effect::Read => {
                self.store_accessed_at = self.role.runtime.now();
                let read = self.role.store.read();
                self.tasks.spawn(async { TaskOutput::Read(read.await) });
            }
            Effect::Publish(Some(history)) => self.publish(history)?,
            Effect::Publish(None) => self.brokers = None,
            Effect::Reply(id, reply) => self.reply(id, reply),
            Effect::QueryLogs(query) => self.broker_tasks().query_logs(query),
            Effect::QueryDiskUsage(broker) => self.broker_tasks().query_disk_usage(broker),
            Effect::Inspect(address) => self.inspect(address),
            Effect::UseBucket(job) => {
                self.bucket_job =
                    job.map(|job| self.role.bucket_jobs.start(job, self.view.subscribe()));
            }
            Effect::SpecRejected(rejection) if self.role.config.spec.is_some() => {
                return Err(Error::Spec(rejection.message));
            }
            // The operator applies its spec again, and gets the rejection then.
            Effect::SpecRejected(rejection) => tracing::warn!("{}", rejection.message),
            Effect::Resign => {
                tracing::info!(
                    "another writer has changed the store: this coordinator is standing by"
                );
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn write(&mut self, write: StoreWrite) {
        self.store_accessed_at = self.role.runtime.now();
        let writing = self.role.store.write(write);
        let runtime = self.role.runtime.clone();
        let metrics = self.role.metrics.clone();
        self.tasks.spawn(async move {
            let start = runtime.now();
            let result = writing.await;
            metrics.store_write_duration.observe(runtime.now().since(start));
            TaskOutput::Written(result)
        });
    }

    fn publish(&mut self, history: MetadataHistory) -> Result<(), Error> {
        let ActiveRole { runtime, dialer, health_checks, metrics, .. } = *self.role;
        metrics.count_changes(history.state());
        // A backup round must see each election before any broker does.
        self.view.send_modify(|view| view.state = history.state().clone());
        if let Some(brokers) = &mut self.brokers {
            brokers.publish(history);
            return Ok(());
        }
        tracing::info!(term = %history.state().position().term, "this coordinator is active");
        let brokers =
            BrokerTasks::start(runtime.clone(), dialer.clone(), health_checks.clone(), history);
        self.brokers = Some(brokers.map_err(Error::Thread)?);
        Ok(())
    }

    fn reply(&mut self, id: RequestId, reply: Result<Reply, Rejection>) {
        let responder = self.responders.remove(&id).expect("each request gets one reply");
        match (&reply, &self.brokers) {
            // The client's next request may go to any broker, and must find the change there.
            (Ok(Reply { sequence, response: Response::AdminResults(_) }), Some(brokers)) => {
                let propagated = brokers.wait_for_live_brokers(*sequence);
                self.tasks.spawn(async {
                    propagated.await;
                    _ = responder.send(reply);
                    TaskOutput::Replied
                });
            }
            _ => _ = responder.send(reply),
        }
    }

    fn inspect(&mut self, address: SocketAddr) {
        if !self.inspecting.insert(address) {
            return;
        }
        let mut connection = self.role.dialer.dial(address);
        self.tasks
            .spawn(async move { TaskOutput::Inspected(address, connection.inspect(true).await) });
    }

    fn broker_tasks(&mut self) -> &mut BrokerTasks {
        self.brokers.as_mut().expect("brokers are queried only while a state is published")
    }

    /// Passes one input to the state machine, or returns when the next poll is due.
    ///
    /// Results from the store and the brokers come first, so that no load of requests delays a
    /// failover. A waiting request gets every second turn, so that the health reports of a large
    /// cluster cannot starve the requests either.
    async fn handle_next_input(&mut self, requests: &mut RequestReceiver) -> Result<(), Error> {
        if self.is_requests_turn
            && let Ok((request, responder)) = requests.try_recv()
        {
            self.handle_request(request, responder);
            return Ok(());
        }
        self.is_requests_turn = true;
        let brokers = &mut self.brokers;
        let broker_event = async { Some(brokers.as_mut()?.next_event().await) };
        let bucket_job = &mut self.bucket_job;
        let bucket_event = async { bucket_job.as_mut()?.events.recv().await };
        tokio::select! {
            biased;
            Some(output) = self.tasks.join_next() => self.handle_output(output)?,
            Some(event) = bucket_event => self.active.handle_bucket_event(event),
            Some(event) = broker_event => self.handle_broker_event(event),
            Some((request, responder)) = requests.recv() => self.handle_request(request, responder),
            () = self.role.runtime.sleep(POLL_INTERVAL) => {}
        }
        Ok(())
    }

    fn handle_output(&mut self, output: TaskOutput) -> Result<(), Error> {
        let now = self.role.runtime.now();
        match output {
            TaskOutput::Written(result) => {
                let has_succeeded = result?;
                if has_succeeded {
                    self.confirmed_at = self.store_accessed_at;
                }
                self.active.handle_write(now, has_succeeded);
            }
            TaskOutput::Read(stored) => {
                let position = stored?.map(|state| state.position());
                if position == Some(self.active.position()) {
                    self.confirmed_at = self.store_accessed_at;
                }
                self.active.handle_read(now, position);
            }
            TaskOutput::Inspected(address, result) => {
                self.inspecting.remove(&address);
                match result {
                    Ok(info) => self.active.handle_broker_info(info),
                    Err(status) => {
                        let cause = describe_status(&status);
                        tracing::info!(%address, cause, "cannot fetch a broker's metadata image");
                    }
                }
            }
            // Each request can cause one of these. If they gave requests a turn, a full queue of
            // requests would keep the first branch of the select busy, and starve the second.
            TaskOutput::Replied => self.is_requests_turn = false,
        }
        Ok(())
    }

    fn handle_broker_event(&mut self, event: BrokerEvent) {
        let now = self.role.runtime.now();
        match event {
            BrokerEvent::Health(report) => {
                if let Some((agreed, _)) = report.time
                    && agreed.basis != TimeBasis::Unconfirmed
                {
                    let offset_ms = ClusterClock::offset_ms(agreed.time.earliest, now);
                    self.view.send_modify(|view| view.clock_offset_ms = Some(offset_ms));
                }
                self.active.handle_report(report);
            }
            BrokerEvent::UnknownImage(info) => self.active.handle_broker_info(info),
            BrokerEvent::Logs(query, logs) => self.active.handle_logs(now, &query, logs),
            BrokerEvent::DiskUsage(broker, usage) => {
                self.active.handle_disk_usage(now, broker, usage);
            }
        }
    }

    fn handle_request(&mut self, request: Request, responder: Responder) {
        self.is_requests_turn = false;
        // A caller that has stopped waiting may have requested the opposite since.
        if responder.is_closed() {
            return;
        }
        self.last_request_id.0 += 1;
        self.responders.insert(self.last_request_id, responder);
        self.active.handle_request(self.role.runtime.now(), self.last_request_id, request);
    }
}
