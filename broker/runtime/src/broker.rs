//! A running broker: the order in which its components start, its services, and its shutdown.

use std::sync::Arc;

use millrace_ids::BrokerEpoch;
use millrace_metadata::ClusterState;
use millrace_metadata::settings::ThrottleDirection;
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::COORDINATOR_REACHABLE;
use millrace_rpc::proto::broker_health_server::BrokerHealthServer;
use millrace_rpc::proto::broker_server::BrokerServer;
use millrace_rpc::{GrpcService, MAX_MESSAGE_BYTES};
use tokio_util::sync::DropGuard;

use crate::config::{Config, Environment};
use crate::coordinator::{HealthCheckService, MetadataWriter, Registration};
use crate::error::Error;
use crate::foundation::{Coordinators, Foundation};
use crate::lag::{LagMeter, OffsetLookup};
use crate::metrics::RuntimeMetrics;
use crate::peer_service::PeerService;
use crate::replica_manager::ReplicaManager;
use crate::replication::{ReplicationReceiver, ReplicationServer, ReplicationThrottle};
use crate::storage::OpenedVolume;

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
        base.start_storage_tasks(&config, &manager);
        let coordinators = base.start_coordinators(&config);
        let health_check_service = base.start_coordinator_tasks(&manager);
        let registration =
            base.start_registration(&config, clean_shutdown.as_ref().map(|marker| marker.epoch));
        let peer_service = base.start_peer_service(
            &coordinators,
            &manager,
            MetadataWriter { journal, clean_shutdown },
            base.start_tiering(&config, &coordinators),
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
            bucket: base.bucket.metrics.clone(),
            led_partitions: base.led_partitions.clone(),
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

#[cfg(test)]
mod tests {
    use std::io;
    use std::path::Path;
    use std::time::Duration;

    use millrace_bucket::{Bucket, BucketConnector, MemoryBucket};
    use millrace_disk::FileDisk;
    use millrace_ids::{BrokerId, VolumeId};
    use millrace_journal::LockedDirectory;
    use millrace_kafka_client::TcpConnector;
    use millrace_log::SpillFile;
    use millrace_metadata::FormatLevel;
    use millrace_metadata::object_storage::BucketLocation;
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

    #[derive(Debug)]
    struct UnusedBuckets;

    impl BucketConnector for UnusedBuckets {
        fn connect(&self, _location: &BucketLocation) -> Arc<dyn Bucket> {
            Arc::new(MemoryBucket::default())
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
            buckets: Arc::new(UnusedBuckets),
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
            tier: MemoryBudgets::within(0).tier_limits(),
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
