//! Connects the components of one coordinator, and alternates between its two roles.

use std::convert::Infallible;
use std::sync::Arc;

use millrace_bucket::BucketConnector;
use millrace_metrics::MetricsSource;
use millrace_rpc::proto::coordinator_health_server::CoordinatorHealthServer;
use millrace_rpc::proto::coordinator_server::CoordinatorServer;
use millrace_rpc::{GrpcService, Network};
use millrace_runtime::{Runtime, TaskSet};

use crate::active::ActiveRole;
use crate::broker_client::BrokerDialer;
use crate::bucket::BucketJobs;
use crate::config::Config;
use crate::error::Error;
use crate::health_checks::HealthCheckThread;
use crate::health_service::HealthService;
use crate::known_peers::{KnownPeers, PeerResolver};
use crate::metrics::{Metrics, MetricsReporter};
use crate::request_queue::{RequestQueue, RequestReceiver};
use crate::service::CoordinatorService;
use crate::standby::StandbyRole;
use crate::store::{SharedStore, Store};

/// Enough for an AlterPartition request that names every partition of the largest cluster.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// A coordinator that is not running yet. The caller serves its two gRPC services, and awaits
/// [`Coordinator::run`].
#[derive(Debug)]
pub struct Coordinator {
    runtime: Arc<dyn Runtime>,
    network: Arc<dyn Network>,
    buckets: Arc<dyn BucketConnector>,
    config: Config,
    peers: Arc<KnownPeers>,
    health: HealthService,
    metrics: Arc<Metrics>,
    queue: RequestQueue,
    requests: RequestReceiver,
}

impl Coordinator {
    pub fn new(
        runtime: Arc<dyn Runtime>,
        network: Arc<dyn Network>,
        buckets: Arc<dyn BucketConnector>,
        config: Config,
    ) -> Self {
        let (queue, requests) = RequestQueue::new();
        Coordinator {
            runtime,
            network,
            buckets,
            config,
            peers: Arc::default(),
            health: HealthService::default(),
            metrics: Arc::default(),
            queue,
            requests,
        }
    }

    /// Returns the service for `TrafficClass::Main`, which brokers and the operator call.
    pub fn main_service(&self) -> impl GrpcService + use<> {
        let service = CoordinatorService {
            runtime: self.runtime.clone(),
            queue: self.queue.clone(),
            peers: self.peers.clone(),
            address: self.config.listen,
        };
        CoordinatorServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES)
    }

    /// Returns the service for `TrafficClass::HealthCheck`, which standbys call. It never waits
    /// for the future of [`Coordinator::run`].
    pub fn health_service(&self) -> impl GrpcService + use<> {
        CoordinatorHealthServer::new(self.health.clone())
    }

    pub fn request_queue(&self) -> RequestQueue {
        self.queue.clone()
    }

    pub fn metrics(&self) -> MetricsSource {
        let reporter = MetricsReporter {
            runtime: self.runtime.clone(),
            metrics: self.metrics.clone(),
            queue: self.queue.clone(),
            health: self.health.clone(),
        };
        millrace_metrics::source(move || reporter.clone().gather())
    }

    /// Alternates between standing by and holding a term, until an error stops the coordinator.
    /// Dropping the future ends all of the coordinator's tasks.
    pub async fn run(self, store: impl Store) -> Result<Infallible, Error> {
        let Coordinator {
            runtime,
            network,
            buckets,
            config,
            peers,
            health,
            metrics,
            mut requests,
            ..
        } = self;
        let store = SharedStore::new(store, config.max_format_level);

        let resolver = PeerResolver::new(network.clone(), peers.clone(), &config);
        resolver.resolve().await;
        let mut resolving = TaskSet::new(runtime.clone());
        resolving.spawn(resolver.run(runtime.clone()));

        let dialer = BrokerDialer {
            runtime: runtime.clone(),
            network: network.clone(),
            peers: peers.clone(),
            max_format_level: config.max_format_level,
        };
        let health_checks = HealthCheckThread {
            network: network.clone(),
            peers: peers.clone(),
            health: health.clone(),
            interval: config.health_check_interval,
        };
        let standby = StandbyRole {
            runtime: &runtime,
            network: &*network,
            config: &config,
            store: &store,
            peers: &peers,
            dialer: &dialer,
        };
        let active = ActiveRole {
            runtime: &runtime,
            config: &config,
            store: &store,
            dialer: &dialer,
            health_checks: &health_checks,
            health: &health,
            metrics: &metrics,
            bucket_jobs: BucketJobs {
                connector: &*buckets,
                metrics: &metrics.bucket,
                dialer: &dialer,
                store: &store,
                limits: config.backup,
            },
        };
        loop {
            let (stored, brokers) = standby.run(&mut requests).await?;
            active.run(&mut requests, stored, brokers).await?;
            health.end_term();
        }
    }
}
