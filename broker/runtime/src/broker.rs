//! Builds a broker's components, starts their tasks, and shuts them down.
//!
//! This is the only place that knows all components. Each of them is given only the others that it uses.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use millrace_ids::{BrokerEpoch, Incarnation};
use millrace_kafka_client::Connector;
use millrace_log::ProducerStateMemory;
use millrace_metadata::settings::ThrottleDirection;
use millrace_metadata::{BrokerRegistration, BrokerStatus, ClusterState};
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::COORDINATOR_REACHABLE;
use millrace_rpc::proto::broker_health_server::BrokerHealthServer;
use millrace_rpc::proto::broker_server::BrokerServer;
use millrace_rpc::{ActiveCoordinatorClient, GrpcService, MAX_MESSAGE_BYTES};
use tokio::sync::mpsc;
use tokio_util::sync::DropGuard;

use crate::certificates::CertificateExpiries;
use crate::client_gate::ClientGate;
use crate::clock::BrokerClock;
use crate::config::{Config, Environment};
use crate::coordinator::{
    ContactWatcher, CoordinatorChannel, CoordinatorContact, DeletedTopics, HealthCheckService,
    LogQueries, MetadataLoader, MetadataWriter, Registration, ReplicaReporter,
};
use crate::coordinator_runtime::{
    AfterWriteHandler, CoordinatorRuntime, CoordinatorStateMachine, PartitionContext, StateBudget,
};
use crate::corruption_counts::CorruptionCounts;
use crate::error::Error;
use crate::groups::{GroupCoordinators, GroupResponder, MirroredOffsets};
use crate::lag::{LagMeter, OffsetLocator, OffsetLookup};
use crate::memory::MemoryBudgets;
use crate::metadata_cache::MetadataCache;
use crate::metrics::RuntimeMetrics;
use crate::mirror::{
    self, Destination, MirrorManager, MirrorSupervisor, PositionClient, PositionServer,
    SourceAccess,
};
use crate::peer_service::PeerService;
use crate::peers::Peers;
use crate::producer_ids::ProducerIds;
use crate::repair::{RangeClient, RangeServer, Repairer, Scrubber};
use crate::replica::{
    EffectQueues, FollowerOutboxes, LocalReplica, Recovery, ReplicaContext, Replicas, TailCache,
};
use crate::replica_manager::{self, Compactor, LogOpener, ReplicaManager};
use crate::replication::{
    DisconnectedLeader, ReplicationReceiver, ReplicationServer, ReplicationThrottle,
};
use crate::storage::{DiskFaults, DiskHealth, DiskIo, FreeSpace, OpenedVolume, Reserve, Volume};
use crate::supervisor::Supervisor;
use crate::transactions::{
    HangingTransactions, MarkerWriter, TransactionFinisher, TransactionRequests,
    TransactionVerifier,
};

/// The components that hold a broker's metadata, time and storage. All the others are built from these.
#[derive(Debug)]
pub struct Foundation {
    pub supervisor: Supervisor,
    pub memory: MemoryBudgets,
    pub clock: Arc<BrokerClock>,
    pub metadata: Arc<MetadataCache>,
    pub coordinator: Arc<CoordinatorChannel>,
    pub contact: Arc<CoordinatorContact>,
    pub volume: Arc<Volume>,
    pub disk: Arc<DiskIo>,
    pub free_space: Arc<FreeSpace>,
    pub disk_health: Arc<DiskHealth>,
    pub replicas: Arc<Replicas>,
    pub tail_cache: Arc<TailCache>,
    pub producer_state: ProducerStateMemory,
    pub producer_ids: Arc<ProducerIds>,
    pub client_gate: Arc<ClientGate>,
    pub disconnected_leader: Arc<DisconnectedLeader>,
    pub certificates: Arc<CertificateExpiries>,
    peers: Arc<Peers>,
    corruption: Arc<CorruptionCounts>,
}

/// The components that serve groups and transactions.
#[derive(Debug)]
pub struct Coordinators {
    pub groups: Arc<GroupCoordinators>,
    pub transactions: TransactionRequests,
    pub verifier: Arc<TransactionVerifier>,
    pub markers: Arc<MarkerWriter>,
}

/// A running broker without its sockets. The server takes the components that its handlers need from the
/// public fields, and serves the two gRPC services on the peer address.
#[derive(Debug)]
pub struct BrokerRuntime {
    pub foundation: Foundation,
    pub coordinators: Coordinators,
    manager: Arc<ReplicaManager>,
    registration: Arc<Registration>,
    peer_service: Arc<PeerService>,
    replication_server: ReplicationServer,
    health_check_service: Arc<HealthCheckService>,
    metrics: RuntimeMetrics,
    lag: LagMeter,
    _halt_when_dropped: DropGuard,
}

impl BrokerRuntime {
    /// Starts all background tasks, which register the broker and then open its replicas.
    pub fn start(environment: Environment, config: Config, opened: OpenedVolume) -> BrokerRuntime {
        let OpenedVolume { volume, journal, image } = opened;
        let clean_shutdown = volume.read_clean_shutdown();
        let network = environment.network.clone();
        let source_connector = environment.source_connector.clone();
        let base = Foundation::new(environment, &config, volume, image);
        let supervisor = &base.supervisor;

        let throttle = |direction| {
            Arc::new(ReplicationThrottle::new(
                supervisor.runtime().clone(),
                base.metadata.clone(),
                direction,
            ))
        };
        let (sending, receiving) =
            (throttle(ThrottleDirection::Sending), throttle(ThrottleDirection::Receiving));
        let replication_server = ReplicationServer {
            supervisor: supervisor.clone(),
            metadata: base.metadata.clone(),
            replicas: base.replicas.clone(),
            throttle: sending.clone(),
        };
        let receiver = ReplicationReceiver {
            supervisor: supervisor.clone(),
            network,
            clock: base.clock.clone(),
            metadata: base.metadata.clone(),
            replicas: base.replicas.clone(),
            disk: base.disk.clone(),
            free_space: base.free_space.clone(),
            throttle: receiving.clone(),
            disconnected_leader: base.disconnected_leader.clone(),
            memory: config.memory,
        };
        let manager = base.start_replica_manager(receiver);
        base.start_storage_tasks(&config);
        let coordinators = base.start_coordinators(&config);
        let health_check_service = base.start_coordinator_tasks(&manager);
        let registration =
            base.start_registration(&config, clean_shutdown.as_ref().map(|marker| marker.epoch));
        let peer_service = base.start_peer_service(
            &coordinators,
            &manager,
            MetadataWriter { journal, clean_shutdown },
        );
        base.start_mirrors(&config, source_connector, &peer_service);

        let metrics = RuntimeMetrics {
            metadata: base.metadata.clone(),
            replicas: base.replicas.clone(),
            traffic: manager.traffic.clone(),
            sending,
            receiving,
            disk: base.disk.clone(),
            free_space: base.free_space.clone(),
            corruption: base.corruption.clone(),
            groups: coordinators.groups.clone(),
            transactions: coordinators.transactions.coordinators.clone(),
        };
        let lag = LagMeter {
            clock: base.clock.clone(),
            metadata: base.metadata.clone(),
            groups: coordinators.groups.clone(),
            lookup: OffsetLookup::new(peer_service.offset_locator.clone(), base.peers.clone()),
        };
        BrokerRuntime {
            _halt_when_dropped: supervisor.halted().clone().drop_guard(),
            foundation: base,
            coordinators,
            manager,
            registration,
            peer_service,
            replication_server,
            health_check_service,
            metrics,
            lag,
        }
    }

    /// Returns the service for the coordinator's requests, other brokers' requests and replication streams.
    pub fn main_service(&self) -> impl GrpcService + use<> {
        let unary = BrokerServer::from_arc(self.peer_service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let replication = self.replication_server.clone();
        millrace_rpc::replication::serve(move |stream| replication.clone().serve(stream), unary)
    }

    /// Returns the service for health checks, which must be served on a thread of its own.
    pub fn health_check_service(&self) -> impl GrpcService + use<> {
        BrokerHealthServer::from_arc(self.health_check_service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Waits until the broker is registered, and in the ISR of each of its partitions that has a leader.
    /// Partitions that are being reassigned to it do not count.
    pub async fn wait_until_ready(&self) {
        let metadata = &self.foundation.metadata;
        let is_in_sync = |image: &ClusterState| {
            let partitions = image.topics().flat_map(|topic| &topic.partitions);
            let mut led = partitions.filter(|partition| partition.leader.is_some());
            led.all(|partition| {
                partition.out_of_sync_replicas().all(|broker| broker != metadata.broker_id())
            })
        };
        metadata.wait_for(|image| metadata.identity_in(image).is_some() && is_in_sync(image)).await;
    }

    pub async fn report_metrics(&self, page: &mut Page) {
        let Foundation { clock, metadata, contact, .. } = &self.foundation;
        page.gauge(
            COORDINATOR_REACHABLE,
            [&metadata.broker_id()],
            (!contact.is_lost(clock.now())).into(),
        );
        self.metrics.report(page).await;
        self.peer_service.mirror_positions.revisions.report(metadata.broker_id(), page);
        self.lag.report(page).await;
    }

    /// Serves until `stop` completes or the broker fails. After `stop`, it moves its leaderships to other
    /// brokers, halts its tasks, waits for `peers_closed`, and flushes its logs.
    ///
    /// `peers_closed` must complete once the peer address has been closed in response to the halt.
    pub async fn run(
        &self,
        stop: impl Future<Output = ()>,
        peers_closed: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let Foundation { supervisor, metadata, .. } = &self.foundation;
        let halt = supervisor.halted().clone().drop_guard();
        let serve = async {
            stop.await;
            self.registration.controlled_shutdown().await;
        };
        supervisor.halted().run_until_cancelled(serve).await;
        drop(halt);
        peers_closed.await;
        self.peer_service.metadata_loader.close().await;
        if let Some(error) = supervisor.take_failure() {
            return Err(error);
        }
        match metadata.identity() {
            Some(identity) => self.manager.shut_down(BrokerEpoch(identity.epoch)).await,
            None => Ok(()),
        }
    }
}

impl Foundation {
    fn new(
        environment: Environment,
        config: &Config,
        volume: Volume,
        image: ClusterState,
    ) -> Foundation {
        let Environment { runtime, network, log_disk, reserve_disk, spill_file, .. } = environment;
        let is_empty = image.id().is_none() && !volume.has_lost_image();
        let metadata =
            Arc::new(MetadataCache::new(config.id, Incarnation(runtime.random_u64()), image));
        let active = ActiveCoordinatorClient::new(
            config.coordinators.clone(),
            runtime.clone(),
            network.clone(),
        );
        let reserve = Reserve::new(reserve_disk, volume.path(), volume.lock());
        let faults = Arc::new(DiskFaults::new(reserve));
        let free_space = Arc::new(FreeSpace::new(
            runtime.clone(),
            log_disk.clone(),
            volume.path().into(),
            faults.clone(),
        ));
        // The logs are reviewed for checkpoints eight times while they grow by the bound.
        let growth_step_bytes = config.max_uncheckpointed_bytes / 8;
        let disk = Arc::new(DiskIo::new(
            runtime.clone(),
            log_disk,
            volume.lock(),
            faults,
            config.memory.concurrent_reads(),
            growth_step_bytes,
        ));
        let client_gate = Arc::<ClientGate>::default();
        Foundation {
            supervisor: Supervisor::new(runtime.clone()),
            memory: config.memory,
            clock: Arc::new(BrokerClock::open(runtime.clone(), &volume, is_empty)),
            coordinator: Arc::new(CoordinatorChannel {
                runtime: runtime.clone(),
                metadata: metadata.clone(),
                active,
            }),
            contact: Arc::default(),
            volume: Arc::new(volume),
            replicas: Arc::default(),
            tail_cache: Arc::new(TailCache::new(config.memory.tail_cache_bytes)),
            producer_state: ProducerStateMemory::new(
                config.memory.producer_state_bytes,
                spill_file,
            ),
            producer_ids: Arc::new(ProducerIds::new(metadata.clone())),
            disconnected_leader: Arc::default(),
            certificates: Arc::default(),
            peers: Arc::new(Peers::new(runtime.clone(), network, metadata.clone())),
            disk_health: Arc::new(DiskHealth::new(
                runtime,
                disk.clone(),
                free_space.clone(),
                client_gate.clone(),
            )),
            corruption: Arc::default(),
            metadata,
            disk,
            free_space,
            client_gate,
        }
    }

    /// Starts the replica manager, and the tasks that serve the replicas' timers, streams and recoveries.
    fn start_replica_manager(&self, receiver: ReplicationReceiver) -> Arc<ReplicaManager> {
        let runtime = self.supervisor.runtime();
        let (outbox_sender, new_outboxes) = mpsc::unbounded_channel();
        let (recovery_sender, recoveries) = mpsc::unbounded_channel();
        let queues = EffectQueues {
            tail_cache: self.tail_cache.clone(),
            timers: Arc::default(),
            high_watermarks: Arc::default(),
            follower_outboxes: FollowerOutboxes::new(outbox_sender),
            isr_changes: Arc::default(),
            failures: Arc::default(),
        };
        let logs = Arc::new(LogOpener {
            supervisor: self.supervisor.clone(),
            volume: self.volume.clone(),
            disk: self.disk.clone(),
            producer_state: self.producer_state.clone(),
        });
        let ranges = RangeClient {
            runtime: runtime.clone(),
            metadata: self.metadata.clone(),
            peers: self.peers.clone(),
        };
        let repairer = Repairer::new(
            ranges,
            self.coordinator.clone(),
            self.disk.clone(),
            self.free_space.clone(),
            self.corruption.clone(),
        );
        self.supervisor.spawn(receiver.run(new_outboxes));
        self.supervisor.spawn(start_recoveries(recoveries, logs.clone(), Arc::new(repairer)));
        self.supervisor.spawn(replica_manager::fire_timers(
            runtime.clone(),
            queues.timers.clone(),
            self.replicas.clone(),
        ));
        let context = ReplicaContext {
            runtime: runtime.clone(),
            disk: self.disk.clone(),
            queues,
            recoveries: recovery_sender,
        };
        Arc::new(ReplicaManager {
            broker_id: self.metadata.broker_id(),
            supervisor: self.supervisor.clone(),
            replicas: self.replicas.clone(),
            context: Arc::new(context),
            logs,
            traffic: Arc::default(),
            is_coordinator_lost: AtomicBool::new(false),
        })
    }

    /// Starts retention, compaction, checkpoints, the scrubber, and the watch over the volume.
    fn start_storage_tasks(&self, config: &Config) {
        let (supervisor, runtime) = (&self.supervisor, self.supervisor.runtime());
        supervisor.spawn(self.free_space.clone().keep_measured());
        supervisor.spawn(self.clock.clone().keep_saved(self.volume.clone()));
        supervisor.spawn(replica_manager::apply_retention(
            runtime.clone(),
            self.clock.clone(),
            self.replicas.clone(),
        ));
        supervisor.spawn(replica_manager::bound_recovery_time(
            self.disk.clone(),
            self.replicas.clone(),
            config.max_uncheckpointed_bytes,
        ));
        let compactor = Compactor {
            supervisor: supervisor.clone(),
            clock: self.clock.clone(),
            replicas: self.replicas.clone(),
            disk: self.disk.clone(),
            free_space: self.free_space.clone(),
            memory_bytes: config.memory.compaction_bytes,
        };
        supervisor.spawn(compactor.run());
        let scrubber = Scrubber {
            supervisor: supervisor.clone(),
            metadata: self.metadata.clone(),
            replicas: self.replicas.clone(),
            volume: self.volume.clone(),
            counts: self.corruption.clone(),
        };
        supervisor.spawn(scrubber.run());
        let (contact, health, replicas) =
            (self.contact.clone(), self.disk_health.clone(), self.replicas.clone());
        let supervisor = supervisor.clone();
        self.supervisor.spawn(async move {
            // Probes write, and a volume that the coordinator rejects must stay as it was.
            contact.wait_for_first_check().await;
            health.start_probing(&supervisor).await;
            replica_manager::report_disk_condition(supervisor.runtime().clone(), health, replicas)
                .await;
        });
    }

    fn start_coordinators(&self, config: &Config) -> Coordinators {
        let groups =
            self.start_coordinator_runtime(config.memory.group_state_bytes, GroupResponder);
        let markers = Arc::new(MarkerWriter {
            clock: self.clock.clone(),
            metadata: self.metadata.clone(),
            replicas: self.replicas.clone(),
            disk: self.disk.clone(),
            peers: self.peers.clone(),
            groups: groups.clone(),
        });
        let finisher = TransactionFinisher(markers.clone());
        let transactions = TransactionRequests {
            runtime: self.supervisor.runtime().clone(),
            coordinators: self
                .start_coordinator_runtime(config.memory.transaction_state_bytes, finisher),
        };
        let verifier = TransactionVerifier {
            metadata: self.metadata.clone(),
            peers: self.peers.clone(),
            transactions: transactions.clone(),
        };
        Coordinators { groups, transactions, verifier: Arc::new(verifier), markers }
    }

    fn start_coordinator_runtime<M: CoordinatorStateMachine>(
        &self,
        limit_bytes: usize,
        after_write: impl AfterWriteHandler<M> + 'static,
    ) -> Arc<CoordinatorRuntime<M>> {
        let context = PartitionContext {
            supervisor: self.supervisor.clone(),
            clock: self.clock.clone(),
            metadata: self.metadata.clone(),
            disk: self.disk.clone(),
            free_space: self.free_space.clone(),
            producer_ids: self.producer_ids.clone(),
            budget: StateBudget::new(M::TOPIC, limit_bytes),
            after_write: Box::new(after_write),
        };
        let runtime = CoordinatorRuntime::new(context, self.replicas.clone());
        self.supervisor.spawn(runtime.clone().load_on_election());
        runtime
    }

    /// Starts the tasks that report to the coordinator, and returns the service for its health checks.
    fn start_coordinator_tasks(&self, manager: &Arc<ReplicaManager>) -> Arc<HealthCheckService> {
        let (supervisor, runtime, queues) =
            (&self.supervisor, self.supervisor.runtime(), &manager.context.queues);
        let reporter = ReplicaReporter {
            runtime: runtime.clone(),
            metadata: self.metadata.clone(),
            coordinator: self.coordinator.clone(),
            replicas: self.replicas.clone(),
        };
        supervisor.spawn(reporter.clone().send_isr_changes(queues.isr_changes.clone()));
        supervisor.spawn(reporter.send_failures(queues.failures.clone()));
        let watcher = ContactWatcher {
            runtime: runtime.clone(),
            contact: self.contact.clone(),
            manager: manager.clone(),
            client_gate: self.client_gate.clone(),
        };
        supervisor.spawn(watcher.run());
        let deleted_topics = Arc::<DeletedTopics>::default();
        supervisor.spawn(deleted_topics.clone().keep_confirming(
            runtime.clone(),
            self.metadata.clone(),
            self.volume.clone(),
        ));
        Arc::new(HealthCheckService {
            clock: self.clock.clone(),
            metadata: self.metadata.clone(),
            contact: self.contact.clone(),
            replicas: self.replicas.clone(),
            high_watermarks: queues.high_watermarks.clone(),
            disk: self.disk.clone(),
            disk_health: self.disk_health.clone(),
            corruption: self.corruption.clone(),
            certificates: self.certificates.clone(),
            deleted_topics,
        })
    }

    fn start_registration(
        &self,
        config: &Config,
        clean_shutdown_epoch: Option<BrokerEpoch>,
    ) -> Arc<Registration> {
        let registration = Arc::new(Registration {
            supervisor: self.supervisor.clone(),
            metadata: self.metadata.clone(),
            coordinator: self.coordinator.clone(),
            contact: self.contact.clone(),
            broker: BrokerRegistration {
                id: config.id,
                epoch: BrokerEpoch(0),
                incarnation: self.metadata.incarnation(),
                volume: self.volume.id(),
                listeners: config.listeners.clone(),
                peer_address: config.peer_address,
                rack: config.rack.clone(),
                status: BrokerStatus::Live,
                max_format_level: config.max_format_level,
            },
            clean_shutdown_epoch,
            has_lost_image: self.volume.has_lost_image(),
        });
        self.supervisor.spawn(registration.clone().keep_registered());
        registration
    }

    fn start_peer_service(
        &self,
        coordinators: &Coordinators,
        manager: &Arc<ReplicaManager>,
        writer: MetadataWriter,
    ) -> Arc<PeerService> {
        let runtime = self.supervisor.runtime();
        let hanging_transactions = Arc::new(HangingTransactions {
            runtime: runtime.clone(),
            metadata: self.metadata.clone(),
            replicas: self.replicas.clone(),
            peers: self.peers.clone(),
            coordinators: coordinators.transactions.coordinators.clone(),
            markers: coordinators.markers.clone(),
        });
        self.supervisor.spawn(hanging_transactions.clone().run());
        let mirrored_offsets = Arc::new(MirroredOffsets {
            metadata: self.metadata.clone(),
            coordinator: self.coordinator.clone(),
            peers: self.peers.clone(),
            groups: coordinators.groups.clone(),
        });
        Arc::new(PeerService {
            metadata_loader: Arc::new(MetadataLoader {
                supervisor: self.supervisor.clone(),
                metadata: self.metadata.clone(),
                coordinator: self.coordinator.clone(),
                manager: manager.clone(),
                disk: self.disk.clone(),
                writer: Arc::new(Some(writer).into()),
            }),
            log_queries: LogQueries {
                runtime: runtime.clone(),
                metadata: self.metadata.clone(),
                contact: self.contact.clone(),
                replicas: self.replicas.clone(),
                volume: self.volume.clone(),
                free_space: self.free_space.clone(),
            },
            verifier: coordinators.verifier.clone(),
            markers: coordinators.markers.clone(),
            hanging_transactions,
            offset_locator: Arc::new(OffsetLocator {
                runtime: runtime.clone(),
                metadata: self.metadata.clone(),
                replicas: self.replicas.clone(),
                disk: self.disk.clone(),
            }),
            ranges: RangeServer {
                metadata: self.metadata.clone(),
                replicas: self.replicas.clone(),
                volume: self.volume.clone(),
                disk: self.disk.clone(),
            },
            mirror_positions: PositionServer {
                metadata: self.metadata.clone(),
                replicas: self.replicas.clone(),
                revisions: Arc::default(),
            },
            mirrored_offsets,
        })
    }

    fn start_mirrors(
        &self,
        config: &Config,
        connector: Arc<dyn Connector>,
        peer_service: &PeerService,
    ) {
        let runtime = self.supervisor.runtime();
        self.supervisor.spawn(mirror::abort_transactions_after_promotion(
            runtime.clone(),
            self.clock.clone(),
            self.metadata.clone(),
            self.replicas.clone(),
        ));
        let manager = MirrorManager {
            tasks: self.supervisor.child_scope(),
            metadata: self.metadata.clone(),
            revisions: peer_service.mirror_positions.revisions.clone(),
            source_access: SourceAccess {
                broker_id: config.id,
                runtime: runtime.clone(),
                connector,
                credentials_directory: config.mirror_credentials.clone(),
            },
            destination: Arc::new(Destination {
                broker_id: config.id,
                clock: self.clock.clone(),
                replicas: self.replicas.clone(),
                disk: self.disk.clone(),
                free_space: self.free_space.clone(),
            }),
            mirror_supervisor: Arc::new(MirrorSupervisor {
                runtime: runtime.clone(),
                metadata: self.metadata.clone(),
                coordinator: self.coordinator.clone(),
                positions: PositionClient { runtime: runtime.clone(), peers: self.peers.clone() },
                offsets: peer_service.mirrored_offsets.clone(),
            }),
            memory: config.memory,
        };
        self.supervisor.spawn(manager.run());
    }
}

/// Starts a task for each recovery that a replica asks for.
async fn start_recoveries(
    mut requests: mpsc::UnboundedReceiver<(Recovery, Arc<LocalReplica>)>,
    logs: Arc<LogOpener>,
    repairer: Arc<Repairer>,
) {
    while let Some((recovery, replica)) = requests.recv().await {
        match recovery {
            Recovery::Reopen => logs.supervisor.spawn(logs.clone().reopen(replica, None)),
            Recovery::Rebuild => logs.supervisor.spawn(logs.clone().rebuild(replica)),
            Recovery::Repair => logs.supervisor.spawn(repairer.clone().repair(replica)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::path::Path;
    use std::time::Duration;

    use millrace_disk::FileDisk;
    use millrace_ids::{BrokerId, VolumeId};
    use millrace_journal::LockedDirectory;
    use millrace_kafka_client::TcpConnector;
    use millrace_log::SpillFile;
    use millrace_metadata::FormatLevel;
    use millrace_rpc::{Security, TcpNetwork};
    use millrace_runtime::TokioRuntime;

    use super::*;
    use crate::memory::MemoryBudgets;
    use crate::storage::Volume;

    #[derive(Debug)]
    struct UnusedSpillFile;

    impl SpillFile for UnusedSpillFile {
        fn write(&self, _position: u64, _bytes: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn read(&self, _position: u64, _size_bytes: usize) -> io::Result<Vec<u8>> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn truncate(&self, _size_bytes: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    /// Starts a broker that knows no coordinator, and so dials nothing.
    #[expect(clippy::disallowed_methods, reason = "a test may choose its runtime")]
    fn start(data_dir: &Path, max_uncheckpointed_bytes: u64) -> BrokerRuntime {
        let disk = || Arc::new(FileDisk::new(4));
        let lock = LockedDirectory::acquire(data_dir).unwrap();
        let opened = Volume::open(disk(), disk(), data_dir, Some(lock), BrokerId(1), VolumeId(1));
        let environment = Environment {
            runtime: TokioRuntime::current(),
            network: Arc::new(TcpNetwork(Security::insecure())),
            source_connector: Arc::new(TcpConnector),
            log_disk: disk(),
            reserve_disk: disk(),
            spill_file: Box::new(UnusedSpillFile),
        };
        let config = Config {
            id: BrokerId(1),
            coordinators: Vec::new(),
            listeners: Vec::new(),
            peer_address: ([127, 0, 0, 1], 0).into(),
            rack: None,
            mirror_credentials: None,
            memory: MemoryBudgets::within(0),
            max_uncheckpointed_bytes,
            max_format_level: FormatLevel::NEWEST,
        };
        BrokerRuntime::start(environment, config, opened.unwrap())
    }

    #[tokio::test]
    async fn a_dropped_broker_halts_and_keeps_its_directory_locked_until_its_disk_is_unused() {
        let directory = tempfile::tempdir().unwrap();
        let is_locked = || LockedDirectory::acquire(directory.path()).is_err();
        let broker = start(directory.path(), 1 << 20);
        let runtime = broker.foundation.supervisor.runtime().clone();
        let volume = Arc::downgrade(&broker.foundation.volume);
        let log_disk = broker.foundation.disk.disk();
        let wait_until = async |condition: &dyn Fn() -> bool| {
            let poll = async {
                while !condition() {
                    runtime.sleep(Duration::from_millis(5)).await;
                }
            };
            runtime.timeout(Duration::from_secs(30), poll).await
        };

        drop(broker);
        wait_until(&|| volume.strong_count() == 0).await.expect("the tasks end");
        assert!(is_locked());
        drop(log_disk);
        wait_until(&|| !is_locked()).await.expect("the lock is released");
    }

    #[tokio::test]
    async fn the_smallest_bound_on_uncheckpointed_bytes_reviews_the_logs_after_each_append() {
        let directory = tempfile::tempdir().unwrap();
        let disk = start(directory.path(), 0).foundation.disk.clone();
        disk.append(1, || ());
        assert!(futures::FutureExt::now_or_never(disk.wait_for_growth()).is_some());
    }
}
