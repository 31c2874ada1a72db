//! Binds a coordinator's ports, and serves them while the coordinator runs.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_runtime::{self as runtime, BackupLimits, Config, RequestQueue, Store};
use millrace_metadata::{ClusterSpec, FormatLevel};
use millrace_metrics::MetricsSource;
use millrace_object_store::ObjectStoreConnector;
use millrace_rpc::{BindError, GrpcListener, Security, TcpNetwork, Watchdog, bind_tcp, probe};
use millrace_runtime::TokioRuntime;
use tokio_util::sync::CancellationToken;

pub const DEFAULT_HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
pub const DEFAULT_FINALIZE_AFTER: Duration = Duration::from_secs(3600);
const HEALTH_CHECK_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(60);

/// The settings of a coordinator process. [`Config`] describes the fields that both types have.
#[derive(Clone, Debug)]
pub struct Options {
    /// Brokers and other coordinators dial exactly this address, so it cannot be `0.0.0.0` or `::`.
    /// Port 0 picks a free port.
    pub listen: SocketAddr,
    pub peers: Vec<String>,
    pub brokers: Vec<String>,
    pub spec: Option<ClusterSpec>,
    pub finalize_after: Option<Duration>,
    pub health_check_interval: Duration,
    /// The address that serves `/metrics`, `/livez` and `/readyz`.
    pub metrics_listen: Option<SocketAddr>,
    /// The directory with the buckets' credentials. Without it, they come from the environment.
    pub bucket_credentials: Option<PathBuf>,
    pub confirmation: String,
    pub security: Security,
}

/// Each error prints as one complete line, including its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("cannot listen on {0}: brokers dial this address, so it must name one interface")]
    UnspecifiedAddress(SocketAddr),
    #[error("the health check interval must be from 10ms to 60s, not {0:?}")]
    Interval(Duration),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error("the coordinator cannot run: {0}")]
    Io(#[from] io::Error),
}

/// A coordinator that has bound its ports and is not running yet.
#[derive(Debug)]
pub struct Coordinator {
    coordinator: runtime::Coordinator,
    listener: GrpcListener,
    probe_listener: Option<TcpListener>,
    security: Security,
}

impl Coordinator {
    /// Binds the ports. The coordinator's tasks will run on the caller's tokio runtime.
    pub fn bind(options: Options) -> Result<Coordinator, Error> {
        if options.listen.ip().is_unspecified() {
            return Err(Error::UnspecifiedAddress(options.listen));
        }
        if !HEALTH_CHECK_INTERVALS.contains(&options.health_check_interval) {
            return Err(Error::Interval(options.health_check_interval));
        }
        let listener = GrpcListener::bind(options.listen)?;
        let probe_listener = options.metrics_listen.map(bind_tcp).transpose()?;
        let config = Config {
            listen: listener.local_addr(),
            peers: options.peers,
            brokers: options.brokers,
            spec: options.spec,
            finalize_after: options.finalize_after,
            health_check_interval: options.health_check_interval,
            max_format_level: FormatLevel::NEWEST,
            internal_topic_partitions: runtime::INTERNAL_TOPIC_PARTITIONS,
            confirmation: options.confirmation,
            backup: BackupLimits::DEFAULT,
        };
        let network = Arc::new(TcpNetwork(options.security.clone()));
        let buckets = Arc::new(ObjectStoreConnector::new(options.bucket_credentials));
        let coordinator =
            runtime::Coordinator::new(TokioRuntime::current(), network, buckets, config);
        Ok(Coordinator { coordinator, listener, probe_listener, security: options.security })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    pub fn metrics(&self) -> MetricsSource {
        self.coordinator.metrics()
    }

    /// Runs the coordinator until `stop` is cancelled. It then closes its port at once, which tells
    /// a standby to take over.
    pub async fn run(self, store: impl Store, stop: CancellationToken) -> Result<(), Error> {
        let Coordinator { coordinator, listener, probe_listener, security } = self;
        let stop = stop.child_token();
        let serving = listener.serve(
            security,
            coordinator.main_service(),
            coordinator.health_service(),
            stop.clone(),
        );
        let queue = coordinator.request_queue();
        let probing = serve_probes(probe_listener, coordinator.metrics(), queue, stop.clone());
        // This future does not fail, so that the ports are closed before its error is returned.
        let running = async {
            let outcome = stop.run_until_cancelled(coordinator.run(store)).await;
            stop.cancel();
            Ok(outcome)
        };
        let ((), (), outcome) = tokio::try_join!(serving, probing, running)?;
        match outcome {
            Some(Err(error)) => Err(error.into()),
            None => Ok(()),
        }
    }
}

async fn serve_probes(
    listener: Option<TcpListener>,
    metrics: MetricsSource,
    queue: RequestQueue,
    stop: CancellationToken,
) -> io::Result<()> {
    let Some(listener) = listener else { return Ok(()) };
    // A standby is as ready as the active coordinator, and neither depends on the store for that.
    let readiness = || Ok(());
    let watchdog = Watchdog::default();
    tokio::select! {
        served = probe::serve(listener, readiness, watchdog.clone(), metrics, stop) => served,
        never = watchdog.watch(|| queue.ping()) => match never {},
    }
}
