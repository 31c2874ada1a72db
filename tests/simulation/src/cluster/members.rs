//! The brokers, the coordinators and the store of one cluster.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker_runtime::TierLimits;
use millrace_coordinator_runtime::{BackupLimits, Config};
use millrace_disk::MemoryDisk;
use millrace_ids::BrokerId;
use millrace_metadata::{BrokerStatus, ClusterSpec, ClusterState, FormatLevel};
use tokio::sync::mpsc;

use super::broker::BrokerHost;
use super::coordinator;
use super::host::Host;
use super::layout::{Role, grpc_addresses};
use crate::environment::bucket::BucketServer;
use crate::environment::disk::Device;
use crate::environment::executor::Thread;
use crate::environment::network::GRPC_PORT;
use crate::environment::socket::Machine;
use crate::environment::store::{StoreServer, StoredWrite};

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const FINALIZE_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub(crate) struct ClusterPlan {
    pub(crate) spec: ClusterSpec,
    pub(crate) coordinators: usize,
    pub(crate) max_fsync_ms: u64,
    /// The newest format level that the processes support at first.
    pub(crate) format_level: FormatLevel,
    pub(crate) tier: TierLimits,
    pub(crate) backup: BackupLimits,
}

pub(crate) struct Cluster {
    pub(crate) role: Role,
    pub(crate) plan: ClusterPlan,
    /// The spec with which a coordinator starts.
    pub(crate) spec: RefCell<ClusterSpec>,
    /// A broker's id is its index here.
    pub(crate) brokers: Vec<BrokerHost>,
    pub(crate) coordinators: Vec<Host>,
    pub(crate) store: Arc<StoreServer>,
    bucket: Arc<BucketServer>,
    /// The highest format level that was ever stored. An older release can no longer run.
    pub(crate) finalized_level: Cell<FormatLevel>,
    /// Ending this thread ends the whole cluster.
    pub(crate) thread: Thread,
}

impl Cluster {
    /// Creates a cluster with empty volumes. The receiver gets each write to its store.
    pub(crate) fn new(
        role: Role,
        plan: ClusterPlan,
        bucket: Arc<BucketServer>,
        parent: Thread,
    ) -> (Rc<Cluster>, mpsc::UnboundedReceiver<StoredWrite>) {
        let host = |machine, kind, index| {
            Host::new(machine, role.process_name(kind, index), plan.format_level)
        };
        let brokers = (0..plan.spec.broker_count as usize).map(|index| {
            let device = Device::new(MemoryDisk::new(), plan.max_fsync_ms);
            BrokerHost::new(
                BrokerId(index as i32),
                host(role.broker(index), "broker", index),
                device,
            )
        });
        let coordinators =
            (0..plan.coordinators).map(|index| host(role.coordinator(index), "coordinator", index));
        let (write_sender, writes) = mpsc::unbounded_channel();
        let cluster = Cluster {
            role,
            brokers: brokers.collect(),
            coordinators: coordinators.collect(),
            store: StoreServer::new(role.store(), write_sender),
            finalized_level: Cell::new(FormatLevel::V1),
            bucket,
            thread: parent.child(),
            spec: RefCell::new(plan.spec.clone()),
            plan,
        };
        (Rc::new(cluster), writes)
    }

    pub(crate) fn start(self: &Rc<Self>) {
        for index in 0..self.brokers.len() {
            let cluster = self.clone();
            self.thread.spawn(async move {
                let main = |process| {
                    let cluster = cluster.clone();
                    async move {
                        let broker = &cluster.brokers[index];
                        cluster.upgrade_if_finalized(&broker.host);
                        let (coordinators, bucket) =
                            (cluster.coordinator_addresses(), cluster.bucket.clone());
                        broker.run(process, coordinators, bucket, cluster.plan.tier).await
                    }
                };
                cluster.brokers[index].host.supervise(cluster.thread, main).await;
            });
        }
        for index in 0..self.coordinators.len() {
            let cluster = self.clone();
            self.thread.spawn(async move {
                let host = &cluster.coordinators[index];
                let main = |process| {
                    cluster.upgrade_if_finalized(host);
                    coordinator::run(
                        process,
                        cluster.coordinator_config(host),
                        cluster.store.clone(),
                        cluster.bucket.clone(),
                    )
                };
                host.supervise(cluster.thread, main).await;
            });
        }
    }

    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.store.state()
    }

    pub(crate) fn broker(&self, id: BrokerId) -> &BrokerHost {
        &self.brokers[id.0 as usize]
    }

    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.brokers.iter().map(|broker| &broker.host).chain(&self.coordinators)
    }

    pub(crate) fn machines(&self) -> impl Iterator<Item = Machine> {
        self.hosts().map(|host| host.machine).chain([self.store.machine])
    }

    pub(crate) fn coordinator_addresses(&self) -> Vec<String> {
        grpc_addresses(self.coordinators.iter().map(|host| host.machine))
    }

    /// Succeeds if every broker is live and has the stored state, and every replica is in its ISR.
    pub(crate) fn check_in_sync(&self) -> Result<(), String> {
        let state = self.state();
        for broker in &self.brokers {
            let is_current = broker.metadata().zip(state.broker(broker.id)).is_some_and(
                |(metadata, registration)| {
                    registration.incarnation == metadata.incarnation()
                        && registration.status == BrokerStatus::Live
                        && metadata.image().position() == state.position()
                },
            );
            if !is_current {
                return Err(format!("broker {} is not live with the stored state", broker.id));
            }
        }
        for topic in state.topics() {
            for (index, partition) in topic.partitions.iter().enumerate() {
                if partition.isr.len() < partition.replicas.len()
                    || partition.reassignment.is_some()
                {
                    return Err(format!("{}-{index} is {partition:?}", topic.name));
                }
            }
        }
        Ok(())
    }

    /// An administrator who rolled back just as the upgrade was finalized has to roll forward again.
    fn upgrade_if_finalized(&self, host: &Host) {
        host.max_format_level.set(host.max_format_level.get().max(self.finalized_level.get()));
    }

    fn coordinator_config(&self, host: &Host) -> Config {
        let has_standby = self.coordinators.len() > 1;
        Config {
            listen: host.machine.address(GRPC_PORT),
            peers: if has_standby { self.coordinator_addresses() } else { Vec::new() },
            brokers: grpc_addresses(self.brokers.iter().map(|broker| broker.host.machine)),
            spec: Some(self.spec.borrow().clone()),
            confirmation: String::new(),
            backup: self.plan.backup,
            finalize_after: Some(FINALIZE_AFTER),
            health_check_interval: HEALTH_CHECK_INTERVAL,
            max_format_level: host.max_format_level.get(),
            // Production's 50 partitions would only cost time.
            internal_topic_partitions: 1,
        }
    }
}
