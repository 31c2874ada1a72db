//! The standby role: carries out the effects of [`StandbyCoordinator`] until it decides to take over.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_coordinator_core::{
    BrokerInfo, CheckNumber, CheckOutcome, CoordinatorStatus, Rejection, Request,
    StandbyCoordinator, StandbyEffect,
};
use millrace_metadata::{ClusterState, RELEASE};
use millrace_rpc::proto::CoordinatorCheckRequest;
use millrace_rpc::proto::coordinator_health_client::CoordinatorHealthClient;
use millrace_rpc::{Channel, Network, PeerRole, TrafficClass};
use millrace_runtime::{Runtime, TaskSet};

use crate::broker_client::BrokerDialer;
use crate::config::Config;
use crate::convert;
use crate::error::Error;
use crate::known_peers::KnownPeers;
use crate::peer_checks::{check_outcome, wait_for_disconnect};
use crate::request_queue::RequestReceiver;
use crate::store::{SharedStore, Store};

/// The components that a standby uses.
pub(crate) struct StandbyRole<'a, S> {
    pub(crate) runtime: &'a Arc<dyn Runtime>,
    pub(crate) network: &'a dyn Network,
    pub(crate) config: &'a Config,
    pub(crate) store: &'a SharedStore<S>,
    pub(crate) peers: &'a KnownPeers,
    pub(crate) dialer: &'a BrokerDialer,
}

/// The state of one period as a standby.
struct StandbyLoop<'a, S> {
    role: &'a StandbyRole<'a, S>,
    standby: StandbyCoordinator,
    /// The connection to the coordinator that holds the term.
    holder: Option<(SocketAddr, Channel)>,
    tasks: TaskSet<TaskOutput>,
    /// At most one task, which watches an idle connection to the holder.
    disconnect_watch: TaskSet<()>,
}

enum TaskOutput {
    Read(Result<Option<Arc<ClusterState>>, Error>),
    Checked(SocketAddr, CheckNumber, Option<CheckOutcome<CoordinatorStatus>>),
    Inspected(Vec<BrokerInfo>),
}

impl<S: Store> StandbyRole<'_, S> {
    /// Stands by until it is time to take over. Returns the stored state, and what the brokers
    /// reported just before that state was read.
    pub(crate) async fn run(
        &self,
        requests: &mut RequestReceiver,
    ) -> Result<(Arc<ClusterState>, Vec<BrokerInfo>), Error> {
        let Config { listen, health_check_interval, .. } = *self.config;
        let standby_loop = StandbyLoop {
            role: self,
            standby: StandbyCoordinator::new(self.runtime.now(), listen, health_check_interval),
            holder: None,
            tasks: TaskSet::new(self.runtime.clone()),
            disconnect_watch: TaskSet::new(self.runtime.clone()),
        };
        standby_loop.run(requests).await
    }
}

impl<S: Store> StandbyLoop<'_, S> {
    async fn run(
        mut self,
        requests: &mut RequestReceiver,
    ) -> Result<(Arc<ClusterState>, Vec<BrokerInfo>), Error> {
        let runtime = self.role.runtime;
        loop {
            while let Some(effect) = self.standby.poll(runtime.now()) {
                match effect {
                    StandbyEffect::TakeOver(stored, brokers) => return Ok((stored, brokers)),
                    StandbyEffect::Read => {
                        let read = self.role.store.read();
                        self.tasks.spawn(async { TaskOutput::Read(read.await) });
                    }
                    StandbyEffect::InspectBrokers(addresses) => self.inspect_brokers(addresses),
                    StandbyEffect::Check(address, number) => self.check_holder(address, number),
                }
            }
            if self.standby.wants_peers() {
                self.standby.handle_peers(&self.role.peers.coordinators());
            }
            // No branch starves another: every pass polls for what is due, and timers pace the
            // tasks of the first two branches.
            tokio::select! {
                biased;
                Some(output) = self.tasks.join_next() => self.handle_output(output)?,
                Some(()) = self.disconnect_watch.join_next() => {
                    self.standby.handle_disconnect(runtime.now());
                }
                Some((request, responder)) = requests.recv() => {
                    if let Request::Register(registration) = request {
                        let broker = registration.broker;
                        self.standby.handle_registering_broker(broker.id, broker.peer_address);
                    }
                    _ = responder.send(Err(Rejection::NotActive));
                }
                () = runtime.sleep_until(self.standby.next_poll(runtime.now())) => {}
            }
        }
    }

    fn handle_output(&mut self, output: TaskOutput) -> Result<(), Error> {
        let StandbyRole { runtime, network, config, .. } = *self.role;
        let now = runtime.now();
        match output {
            TaskOutput::Read(stored) => self.standby.handle_read(now, stored?),
            TaskOutput::Inspected(brokers) => self.standby.handle_broker_infos(now, brokers),
            TaskOutput::Checked(_, _, None) => {}
            TaskOutput::Checked(address, number, Some(outcome)) => {
                let has_responded = matches!(outcome, CheckOutcome::Responded(_));
                if has_responded && self.disconnect_watch.is_empty() {
                    let interval = config.health_check_interval;
                    let closed = wait_for_disconnect(runtime.clone(), network, address, interval);
                    self.disconnect_watch.spawn(closed);
                }
                self.standby.handle_check(now, address, number, outcome);
            }
        }
        Ok(())
    }

    fn check_holder(&mut self, address: SocketAddr, number: CheckNumber) {
        let StandbyRole { runtime, network, config, peers, .. } = *self.role;
        self.holder.take_if(|(connected, _)| *connected != address);
        // If the cluster is a clone, an address that DNS has never listed may be the original's.
        let coordinators = peers.coordinators();
        if self.holder.is_none() && !coordinators.contains(&address) {
            let is_list_current = coordinators.contains(&config.listen);
            if is_list_current {
                self.standby.handle_check(runtime.now(), address, number, CheckOutcome::Refused);
            }
            return;
        }
        let (_, channel) = self.holder.get_or_insert_with(|| {
            tracing::info!(%address, "watching the active coordinator");
            self.disconnect_watch = TaskSet::new(runtime.clone());
            (address, network.dial(address, PeerRole::Coordinator, TrafficClass::HealthCheck))
        });
        let mut client = CoordinatorHealthClient::new(channel.clone());
        let request = CoordinatorCheckRequest {
            version: RELEASE.to_owned(),
            max_format_level: config.max_format_level.0,
        };
        let check =
            async move { Ok(client.check(request).await?.map(convert::coordinator_status)) };
        let runtime = runtime.clone();
        let interval = config.health_check_interval;
        self.tasks.spawn(async move {
            TaskOutput::Checked(address, number, check_outcome(&*runtime, interval, check).await)
        });
    }

    /// Inspects all brokers at once, and leaves out those that do not respond within one interval.
    fn inspect_brokers(&mut self, addresses: Vec<SocketAddr>) {
        let StandbyRole { runtime, config, dialer, .. } = *self.role;
        let mut inspections = TaskSet::new(runtime.clone());
        for address in addresses {
            let mut connection = dialer.dial(address);
            let runtime = runtime.clone();
            let interval = config.health_check_interval;
            inspections.spawn(async move {
                runtime.timeout(interval, connection.inspect(false)).await.ok()?.ok()
            });
        }
        self.tasks.spawn(async move {
            let mut brokers = Vec::new();
            while let Some(info) = inspections.join_next().await {
                brokers.extend(info);
            }
            brokers.sort_by_key(|info| info.broker);
            TaskOutput::Inspected(brokers)
        });
    }
}
