//! Builds a broker's components, and starts their tasks.
//!
//! Only this module and `broker` know all components. Each component is given only the others that it uses.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use millrace_ids::{BrokerEpoch, Incarnation};
use millrace_kafka_client::Connector;
use millrace_log::ProducerStateMemory;
use millrace_metadata::{BrokerRegistration, BrokerStatus, ClusterState, DiskCondition};
use millrace_rpc::ActiveCoordinatorClient;
use tokio::sync::mpsc;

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
use crate::groups::{GroupCoordinators, GroupResponder, MirroredOffsets};
use crate::lag::OffsetLocator;
use crate::memory::MemoryBudgets;
use crate::metadata_cache::MetadataCache;
use crate::mirror::{
    self, Destination, MirrorManager, MirrorSupervisor, PositionClient, PositionServer,
    SourceAccess,
};
use crate::peer_service::PeerService;
use crate::peers::Peers;
use crate::producer_ids::ProducerIds;
use crate::repair::{RangeClient, RangeServer, Repairer, SalvageReader, Scrubber};
use crate::replica::{
    EffectQueues, FollowerOutboxes, LocalReplica, LogTask, ReplicaContext, Replicas, TailCache,
};
use crate::replica_manager::{self, Compactor, LogOpener, ReplicaManager};
use crate::replication::{DisconnectedLeader, ReplicationReceiver};
use crate::storage::{DiskFaults, DiskHealth, DiskIo, FreeSpace, Reserve, Volume};
use crate::supervisor::Supervisor;
use crate::tier::{
    BackupRounds, BucketAccess, Evictor, LedPartitions, RemoteReader, RestoreContext, Restorer,
    UploadContext, Uploader,
};
use crate::transactions::{
    HangingTransactions, MarkerHold, MarkerWriter, TransactionFinisher, TransactionRequests,
    TransactionVerifier,
};

/// A broker's shared components, which hold its metadata, time and storage. Handlers and all other
/// components take what they need from here.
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
    pub remote_reader: Arc<RemoteReader>,
    pub(crate) bucket: Arc<BucketAccess>,
    pub(crate) led_partitions: Arc<LedPartitions>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) corruption: Arc<CorruptionCounts>,
}

/// The components that serve groups and transactions.
#[derive(Debug)]
pub struct Coordinators {
    pub groups: Arc<GroupCoordinators>,
    pub transactions: TransactionRequests,
    pub verifier: Arc<TransactionVerifier>,
    pub markers: Arc<MarkerWriter>,
    pub(crate) marker_hold: Arc<MarkerHold>,
}

impl Foundation {
    pub(crate) fn new(
        environment: Environment,
        config: &Config,
        volume: Volume,
        image: ClusterState,
    ) -> Foundation {
        let Environment { runtime, network, buckets, log_disk, reserve_disk, spill_file, .. } =
            environment;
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
        let supervisor = Supervisor::new(runtime.clone());
        let bucket = Arc::new(BucketAccess::new(runtime.clone(), metadata.clone(), buckets));
        let remote_reader = RemoteReader::new(
            &supervisor,
            bucket.clone(),
            disk.clone(),
            config.memory.download_bytes,
        );
        Foundation {
            supervisor,
            remote_reader: Arc::new(remote_reader),
            bucket,
            led_partitions: Arc::default(),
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

    /// Starts the replica manager, and the tasks that serve the replicas' timers, streams and logs.
    pub(crate) fn start_replica_manager(
        &self,
        receiver: ReplicationReceiver,
    ) -> Arc<ReplicaManager> {
        let runtime = self.supervisor.runtime();
        let (outbox_sender, new_outboxes) = mpsc::unbounded_channel();
        let (recovery_sender, log_tasks) = mpsc::unbounded_channel();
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
            SalvageReader::new(self.volume.clone(), self.disk.clone()),
            self.remote_reader.clone(),
            self.coordinator.clone(),
            self.disk.clone(),
            self.free_space.clone(),
            self.corruption.clone(),
        );
        self.supervisor.spawn(receiver.run(new_outboxes));
        self.supervisor.spawn(start_log_tasks(log_tasks, logs.clone(), Arc::new(repairer)));
        self.supervisor.spawn(replica_manager::fire_timers(
            runtime.clone(),
            queues.timers.clone(),
            self.replicas.clone(),
        ));
        let context = ReplicaContext {
            runtime: runtime.clone(),
            disk: self.disk.clone(),
            queues,
            log_tasks: recovery_sender,
        };
        Arc::new(ReplicaManager {
            broker_id: self.metadata.broker_id(),
            supervisor: self.supervisor.clone(),
            replicas: self.replicas.clone(),
            context: Arc::new(context),
            logs,
            traffic: Arc::default(),
            is_coordinator_lost: AtomicBool::new(false),
            disk_condition: DiskCondition::Healthy.into(),
        })
    }

    /// Starts retention, compaction, checkpoints, the scrubber, and the watch over the volume.
    pub(crate) fn start_storage_tasks(&self, config: &Config, manager: &Arc<ReplicaManager>) {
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
        let (contact, health, manager) =
            (self.contact.clone(), self.disk_health.clone(), manager.clone());
        let supervisor = supervisor.clone();
        self.supervisor.spawn(async move {
            // Probes write, and a volume that the coordinator rejects must stay as it was.
            contact.wait_for_first_check().await;
            health.start_probing(&supervisor).await;
            replica_manager::report_disk_condition(supervisor.runtime().clone(), health, manager)
                .await;
        });
    }

    pub(crate) fn start_coordinators(&self, config: &Config) -> Coordinators {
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
        let marker_hold = Arc::new(MarkerHold::new(self.supervisor.runtime().clone()));
        let finisher = TransactionFinisher { writer: markers.clone(), hold: marker_hold.clone() };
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
        Coordinators { groups, transactions, verifier: Arc::new(verifier), markers, marker_hold }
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
    pub(crate) fn start_coordinator_tasks(
        &self,
        manager: &Arc<ReplicaManager>,
    ) -> Arc<HealthCheckService> {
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
            tier_status: self.bucket.status.clone(),
            deleted_topics,
        })
    }

    pub(crate) fn start_registration(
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

    /// Starts the uploads, eviction and restores, and returns the service for backup rounds. All of
    /// them are idle while the cluster has no bucket.
    pub(crate) fn start_tiering(
        &self,
        config: &Config,
        coordinators: &Coordinators,
    ) -> BackupRounds {
        let context = Arc::new(UploadContext::new(
            self.bucket.clone(),
            self.clock.clone(),
            self.disk.clone(),
            config.tier,
        ));
        let partitions = &self.led_partitions;
        self.supervisor
            .spawn(Uploader { context: context.clone(), partitions: partitions.clone() }.run());
        let evictor = Evictor {
            context: context.clone(),
            reader: self.remote_reader.clone(),
            replicas: self.replicas.clone(),
            partitions: partitions.clone(),
            free_space: self.free_space.clone(),
        };
        self.supervisor.spawn(evictor.run());
        let restore_context = Arc::new(RestoreContext {
            clock: self.clock.clone(),
            reader: self.remote_reader.clone(),
            coordinator: self.coordinator.clone(),
            free_space: self.free_space.clone(),
        });
        self.supervisor
            .spawn(Restorer { context: restore_context, replicas: self.replicas.clone() }.run());
        BackupRounds {
            supervisor: self.supervisor.clone(),
            context,
            replicas: self.replicas.clone(),
            partitions: partitions.clone(),
            hold: coordinators.marker_hold.clone(),
            transaction_coordinators: coordinators.transactions.coordinators.clone(),
            current: Arc::default(),
        }
    }

    pub(crate) fn start_peer_service(
        &self,
        coordinators: &Coordinators,
        manager: &Arc<ReplicaManager>,
        writer: MetadataWriter,
        backup_rounds: BackupRounds,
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
                remote_reader: self.remote_reader.clone(),
            }),
            ranges: RangeServer {
                metadata: self.metadata.clone(),
                replicas: self.replicas.clone(),
                salvage: SalvageReader::new(self.volume.clone(), self.disk.clone()),
            },
            mirror_positions: PositionServer {
                metadata: self.metadata.clone(),
                replicas: self.replicas.clone(),
                revisions: Arc::default(),
            },
            mirrored_offsets,
            backup_rounds,
        })
    }

    pub(crate) fn start_mirrors(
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
                credentials: config.mirror_credentials.clone(),
            },
            destination: Arc::new(Destination {
                broker_id: config.id,
                clock: self.clock.clone(),
                replicas: self.replicas.clone(),
                disk: self.disk.clone(),
                free_space: self.free_space.clone(),
            }),
            remote_reader: self.remote_reader.clone(),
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

/// Starts each task that a replica asks for.
async fn start_log_tasks(
    mut requests: mpsc::UnboundedReceiver<(LogTask, Arc<LocalReplica>)>,
    logs: Arc<LogOpener>,
    repairer: Arc<Repairer>,
) {
    while let Some((task, replica)) = requests.recv().await {
        match task {
            LogTask::Reopen => logs.supervisor.spawn(logs.clone().reopen(replica, None)),
            LogTask::Rebuild => logs.supervisor.spawn(logs.clone().rebuild(replica)),
            LogTask::Repair => logs.supervisor.spawn(repairer.clone().repair(replica)),
        }
    }
}
