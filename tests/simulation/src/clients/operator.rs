//! Calls the coordinator as the operator does: to resize a cluster, declare a mirror, or override a wait.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_metadata::ClusterSpec;
use millrace_metadata::proto::mirror::Phase as MirrorPhase;
use millrace_metadata::proto::{Mirror, Patterns};
use millrace_rpc::proto::{
    ApplySpecRequest, ConfirmRequest, DescribeRequest, DescribeResponse, RecoverRequest,
};
use millrace_rpc::{ActiveCoordinatorClient, PeerRole};

use crate::cluster::Cluster;
use crate::environment::executor::{Thread, sleep};
use crate::environment::grpc::GrpcNetwork;
use crate::environment::network::KAFKA_PORT;
use crate::environment::process::{MachineClock, Process};
use crate::random;
use crate::topics::{LEDGERS, TABLE};
use crate::world::{CLIENT_MACHINES, Phase, World};

const TIMEOUT: Duration = Duration::from_secs(3);
/// How long an administrator gives a restart to end a wait, before accepting a loss.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) struct Operator {
    pub(super) world: Rc<World>,
    cluster: Rc<Cluster>,
    coordinator: ActiveCoordinatorClient,
}

impl Operator {
    pub(crate) fn new(world: &Rc<World>, cluster: &Rc<Cluster>) -> Operator {
        let process = Process::start(Thread::ROOT, "operator", MachineClock::new());
        let network = Arc::new(GrpcNetwork::new(CLIENT_MACHINES[0], PeerRole::Operator));
        let coordinator = ActiveCoordinatorClient::new(
            cluster.coordinator_addresses(),
            process.runtime(),
            network,
        );
        Operator { world: world.clone(), cluster: cluster.clone(), coordinator }
    }

    pub(crate) async fn describe(&self) -> Option<DescribeResponse> {
        let describe = |mut client: Stub| async move { client.describe(DescribeRequest {}).await };
        Some(self.coordinator.call(TIMEOUT, describe).await.ok()?.into_inner())
    }

    /// Returns whether the coordinator has accepted the confirmation.
    pub(super) async fn confirm(&self, confirmation: &str) -> bool {
        let confirm = |mut client: Stub| {
            let request = ConfirmRequest { confirmation: confirmation.into() };
            async move { client.confirm(request).await }
        };
        self.coordinator.call(TIMEOUT, confirm).await.is_ok()
    }

    /// Declares a mirror of the main cluster's permanent topics, and repeats that until it succeeds.
    pub(crate) async fn apply_mirror(&self, phase: MirrorPhase) {
        let source = self.world.main.brokers.iter();
        let only = |names: &[&str]| Patterns {
            include: names.iter().map(|&name| name.into()).collect(),
            exclude: Vec::new(),
        };
        let mirror = Mirror {
            name: "mirror".into(),
            bootstrap_servers: source
                .map(|broker| broker.host.machine.address(KAFKA_PORT).to_string())
                .collect(),
            topics: Some(only(&[LEDGERS[0].topic, TABLE.topic])),
            groups: Some(only(&[".*"])),
            phase: phase.into(),
            promotion_timeout_seconds: 60,
            ..Mirror::default()
        };
        loop {
            let apply = |mut client: Stub| {
                let mirror = mirror.clone();
                async move { client.apply_mirror(mirror).await }
            };
            if let Ok(response) = self.coordinator.call(TIMEOUT, apply).await {
                return assert_eq!(response.into_inner().rejection, None, "the mirror is valid");
            }
            sleep(random::millis(100..1000)).await;
        }
    }

    /// Changes the declared number of brokers. All brokers keep running, so only their replicas move.
    pub(super) async fn keep_resizing(self) {
        let plan = &self.world.plan;
        let min_brokers = plan.replication_factor.max(plan.internal_replicas);
        loop {
            sleep(random::millis(1000..15_000)).await;
            if self.world.phase.get() != Phase::RandomFaults {
                return;
            }
            let broker_count =
                (min_brokers + random::below(plan.brokers() - min_brokers + 1)) as u32;
            self.apply_spec(broker_count).await;
        }
    }

    /// Declares the cluster's spec once, with this number of brokers.
    pub(super) async fn apply_spec(&self, broker_count: u32) {
        let spec = ClusterSpec { broker_count, ..self.cluster.spec.borrow().clone() };
        let request =
            ApplySpecRequest { spec: Some((&spec).into()), finalize_after_ms: Some(3000) };
        let apply = |mut client: Stub| {
            let request = request.clone();
            async move { client.apply_spec(request).await }
        };
        _ = self.coordinator.call(TIMEOUT, apply).await;
    }

    /// Accepts the losses that the coordinator waits for. A patient administrator follows the manual: they wait
    /// for the faults to end, and restart the brokers first, because a failed log may be complete.
    pub(super) async fn keep_overriding(self) {
        let is_patient = random::percent(70);
        let mut has_restarted = false;
        loop {
            sleep(random::millis(2000..10_000)).await;
            if is_patient && self.world.phase.get() == Phase::RandomFaults {
                continue;
            }
            let Some(described) = self.describe().await else { continue };
            if described.cluster_id.is_none() && self.world.phase.get() > Phase::RandomFaults {
                self.restore_store_if_empty().await;
            }
            if described.awaited_losses.is_empty() {
                continue;
            }
            if is_patient && !has_restarted {
                tracing::info!("the administrator restarts all brokers");
                self.cluster.brokers.iter().for_each(|broker| broker.stop());
                has_restarted = true;
                sleep(PATIENCE).await;
                continue;
            }
            self.world.history.borrow_mut().has_accepted_loss_early |= !is_patient;
            let request = RecoverRequest {
                accepted_losses: described.awaited_losses,
                lost_volumes: Vec::new(),
            };
            let recover = |mut client: Stub| {
                let request = request.clone();
                async move { client.recover(request).await }
            };
            _ = self.coordinator.call(TIMEOUT, recover).await;
        }
    }

    /// An empty store cannot be rebuilt if the metadata image on every volume is corrupt.
    async fn restore_store_if_empty(&self) {
        sleep(PATIENCE).await;
        let store = &self.cluster.store;
        if store.state().id().is_none() {
            tracing::info!("the administrator restores the store from a backup");
            store.restore(store.oldest_backup());
        }
    }
}

type Stub = millrace_rpc::proto::coordinator_client::CoordinatorClient<millrace_rpc::Channel>;
