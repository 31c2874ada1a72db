//! Wires a production broker to the simulated environment.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_broker::{KafkaServer, Listener};
use millrace_broker_runtime::memory::MemoryBudgets;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::storage::Volume;
use millrace_broker_runtime::{BrokerRuntime, Config, Environment, MetadataCache, TierLimits};
use millrace_disk::{Disk, MemoryDisk};
use millrace_ids::{BrokerId, PartitionId, VolumeId};
use millrace_log::Log;
use millrace_metadata::{AdvertisedListener, ClusterState, PLAIN_LISTENER};
use millrace_rpc::PeerRole;
use tokio_util::sync::CancellationToken;

use super::host::Host;
use crate::environment::bucket::{BucketAccess, BucketServer};
use crate::environment::disk::{DATA_DIRECTORY, Device, MemorySpillFile, Mount};
use crate::environment::grpc::{self, GrpcNetwork};
use crate::environment::network::{self, GRPC_PORT, KAFKA_PORT, Server};
use crate::environment::process::Process;
use crate::environment::socket::{Machine, Socket};
use crate::environment::tcp::{TcpConnector, TcpStream};
use crate::random;

const MEMORY_LIMIT_BYTES: u64 = 256 << 20;
const MAX_CONNECTIONS: usize = 500;

pub(crate) struct BrokerHost {
    pub(crate) id: BrokerId,
    pub(crate) host: Host,
    device: RefCell<Arc<Device>>,
    running: RefCell<Option<Running>>,
    /// The batches that a fault has corrupted on this broker's volume.
    pub(crate) corrupt_batches: RefCell<Vec<CorruptBatch>>,
}

/// What a fault has left at a position of a segment file.
pub(crate) struct CorruptBatch {
    pub(crate) path: PathBuf,
    pub(crate) position: u64,
    pub(crate) bytes: Vec<u8>,
}

/// The parts of a broker's process that faults and checks use.
struct Running {
    process: Process,
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
    stop: CancellationToken,
}

impl BrokerHost {
    pub(super) fn new(id: BrokerId, host: Host, device: Arc<Device>) -> BrokerHost {
        let (running, corrupt_batches) = Default::default();
        BrokerHost { id, host, device: RefCell::new(device), running, corrupt_batches }
    }

    /// Returns a file that still holds a batch as a fault left it. This bypasses the broker's log, whose
    /// reads would show the broker the corruption that it must find by itself.
    pub(crate) fn find_unrepaired_file(&self) -> Option<PathBuf> {
        let files = &self.device().files;
        let remains = |batch: &&CorruptBatch| {
            let found = files.read(&batch.path, batch.position, batch.bytes.len());
            found.is_ok_and(|bytes| bytes == batch.bytes)
        };
        self.corrupt_batches.borrow().iter().find(remains).map(|batch| batch.path.clone())
    }

    /// Whether the disk has returned errors to the last process, whose replicas may have failed.
    pub(crate) fn has_had_disk_errors(&self) -> bool {
        let failing_until = self.device().behaviour.lock().failing_until;
        failing_until.is_some() && failing_until >= self.host.last_started_at()
    }

    pub(crate) fn device(&self) -> Arc<Device> {
        self.device.borrow().clone()
    }

    /// Kills the process, and attaches another volume for the next one.
    pub(crate) fn replace_device(&self, device: Arc<Device>) {
        self.host.kill();
        self.device.replace(device);
    }

    /// Begins a controlled shutdown, as SIGTERM does.
    pub(crate) fn stop(&self) {
        if self.with_running(|running| running.stop.cancel()).is_none() {
            self.host.kill();
        }
    }

    pub(crate) fn metadata(&self) -> Option<Arc<MetadataCache>> {
        self.with_running(|running| running.metadata.clone())
    }

    /// Returns `None` unless the broker is running, and has an open log of the partition.
    pub(crate) fn with_log<T>(&self, id: PartitionId, read: impl FnOnce(&Log) -> T) -> Option<T> {
        let replica = self.with_running(|running| running.replicas.get(id))??;
        replica.with(|replica| replica.log().map(read))
    }

    /// Returns the directory of the replica that `state` assigns to this broker.
    pub(crate) fn log_directory(&self, state: &ClusterState, id: PartitionId) -> Option<PathBuf> {
        let assigned_at = state.partition(id)?.assignment(self.id)?.assigned_at;
        Some(format!("{DATA_DIRECTORY}/logs/{}/{}.{assigned_at}", id.topic, id.index).into())
    }

    fn with_running<T>(&self, read: impl FnOnce(&Running) -> T) -> Option<T> {
        self.running.borrow().as_ref().filter(|running| running.process.root.is_alive()).map(read)
    }

    pub(super) async fn run(
        &self,
        process: Process,
        coordinators: Vec<String>,
        bucket: Arc<BucketServer>,
        tier: TierLimits,
    ) -> Result<(), String> {
        let machine = self.host.machine;
        let device = Arc::downgrade(&self.device());
        let disk: Arc<dyn Disk> = Arc::new(Mount { device, process: process.root });
        let new_id = VolumeId(process.runtime().random_uuid());
        let volume = Volume::open(
            disk.clone(),
            disk.clone(),
            Path::new(DATA_DIRECTORY),
            None,
            self.id,
            new_id,
        )
        .map_err(|error| error.to_string())?;
        let environment = Environment {
            runtime: process.runtime(),
            network: Arc::new(GrpcNetwork::new(machine, PeerRole::Broker)),
            source_connector: Arc::new(TcpConnector(machine)),
            buckets: Arc::new(BucketAccess { machine, server: bucket }),
            log_disk: disk.clone(),
            reserve_disk: disk,
            spill_file: Box::new(MemorySpillFile::default()),
        };
        let config = self.config(coordinators, tier);
        let broker = BrokerRuntime::start(environment, config, volume);

        let listener = Arc::new(Listener::plaintext(PLAIN_LISTENER));
        let kafka = KafkaServer::new(&broker, std::slice::from_ref(&listener), MAX_CONNECTIONS);
        let (main_thread, health_thread) = (process.thread.child(), process.root.child());
        let accept_kafka = move |client: Machine, socket: Socket| {
            let (peer, stream) = (client.address(KAFKA_PORT), TcpStream::new(socket));
            main_thread.spawn(kafka.clone().serve(listener.clone(), peer, stream));
        };
        let server = Server {
            main: grpc::service(main_thread, broker.main_service()),
            health_checks: grpc::service(health_thread, broker.health_check_service()),
            accept_kafka: Some(Box::new(accept_kafka)),
        };
        network::listen(machine, server);

        let stop = CancellationToken::new();
        self.running.replace(Some(Running {
            process,
            metadata: broker.foundation.metadata.clone(),
            replicas: broker.foundation.replicas.clone(),
            stop: stop.clone(),
        }));
        let close_ports = async {
            main_thread.end();
            health_thread.end();
        };
        let result =
            broker.run(stop.cancelled(), close_ports).await.map_err(|error| error.to_string());
        if result.as_ref().is_err_and(|message| message.contains("replace it with an empty volume"))
        {
            tracing::info!("an administrator replaces the volume, as the error advises");
            let max_fsync_ms = self.device().behaviour.lock().max_fsync_ms;
            self.device.replace(Device::new(MemoryDisk::new(), max_fsync_ms));
        }
        result
    }

    fn config(&self, coordinators: Vec<String>, tier: TierLimits) -> Config {
        let kafka_address = self.host.machine.address(KAFKA_PORT);
        let listener = AdvertisedListener {
            name: PLAIN_LISTENER.into(),
            address: Some(millrace_metadata::Address {
                host: kafka_address.ip().to_string(),
                port: kafka_address.port(),
            }),
            authenticates: false,
        };
        // The logs are tiny, so only tiny budgets make the caches evict and the producer state spill.
        let ample = MemoryBudgets::within(MEMORY_LIMIT_BYTES);
        let memory = MemoryBudgets {
            tail_cache_bytes: random::pick(&[1 << 10, 32 << 10, ample.tail_cache_bytes]),
            producer_state_bytes: random::pick(&[2 << 10, ample.producer_state_bytes]),
            compaction_bytes: random::pick(&[4 << 10, 64 << 10]),
            ..ample
        };
        Config {
            id: self.id,
            coordinators,
            listeners: vec![listener],
            peer_address: self.host.machine.address(GRPC_PORT),
            rack: None,
            mirror_credentials: None,
            memory,
            tier,
            max_uncheckpointed_bytes: random::pick(&[64 << 10, 1 << 30]),
            max_format_level: self.host.max_format_level.get(),
        }
    }
}
