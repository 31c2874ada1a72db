//! The coordinator process: its gRPC service, health checks, pushes and file store.
//!
//! This is the thin layer that carries out the effects of `millrace_coordinator_core`, which makes
//! every decision. It carries no records, and knows Kubernetes only as a [`Store`].

mod brokers;
mod checks;
mod context;
mod convert;
mod file_store;
mod fleet;
mod health;
mod metrics;
mod own_processes;
mod push;
mod service;
mod standby;
mod store;
mod term;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use context::Context;
pub use file_store::FileStore;
use health::Health;
use metrics::Metrics;
use millrace_coordinator_core::Request;
use millrace_metadata::ClusterSpec;
use millrace_metrics::MetricsSource;
use millrace_rpc::proto::coordinator_health_server::CoordinatorHealthServer;
use millrace_rpc::proto::coordinator_server::CoordinatorServer;
use millrace_rpc::{BindError, Clock, GrpcListener, Security, Watchdog, bind_tcp, probe};
use own_processes::OwnProcesses;
use service::Service;
use store::SharedStore;
pub use store::{Store, StoreError};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub const DEFAULT_HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
pub const DEFAULT_FINALIZE_AFTER: Duration = Duration::from_secs(3600);
const HEALTH_CHECK_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(60);
const QUEUED_REQUESTS: usize = 256;
/// Enough for a proposal that names every partition of the largest cluster.
const MAX_REQUEST_BYTES: usize = 32 << 20;

#[derive(Clone, Debug)]
pub struct Options {
    /// Brokers and other coordinators dial this very address, so it cannot be `0.0.0.0` or `::`.
    /// Port 0 picks a free port.
    pub listen: SocketAddr,
    /// `host:port` names that resolve to every coordinator, this one too. Empty if it is alone.
    pub peers: Vec<String>,
    /// `host:port` names that resolve to this cluster's brokers, and to no others. The ports are
    /// ignored. A broker that they do not list is dialled only once it has asked to register.
    pub brokers: Vec<String>,
    /// `None` leaves the spec to the operator.
    pub spec: Option<ClusterSpec>,
    /// How long every process must support a newer format level before the cluster moves to it.
    /// `None` means never, unless the operator says otherwise.
    pub finalize_after: Option<Duration>,
    pub health_check_interval: Duration,
    /// Serves `/metrics`, `/livez` and `/readyz`.
    pub metrics_listen: Option<SocketAddr>,
    pub security: Security,
}

/// Each prints as one whole line, with its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("cannot listen on {0}: brokers dial this address, so it must name one interface")]
    UnspecifiedAddress(SocketAddr),
    #[error("the health check interval must be from 10ms to 60s, not {0:?}")]
    Interval(Duration),
    /// [`Options::spec`] is invalid, or does not fit the stored state.
    #[error("{0}")]
    Spec(String),
    #[error("{0}")]
    Store(String),
    #[error("the coordinator cannot run: {0}")]
    Io(#[from] io::Error),
}

/// A coordinator that has its ports and is not yet running.
#[derive(Debug)]
pub struct Coordinator {
    options: Options,
    listener: GrpcListener,
    probes: Option<std::net::TcpListener>,
    requests: mpsc::Sender<service::Call>,
    queue: mpsc::Receiver<service::Call>,
    health: Health,
    metrics: Arc<Metrics>,
}

impl Coordinator {
    /// Needs no runtime.
    pub fn bind(mut options: Options) -> Result<Coordinator, Error> {
        if options.listen.ip().is_unspecified() {
            return Err(Error::UnspecifiedAddress(options.listen));
        }
        if !HEALTH_CHECK_INTERVALS.contains(&options.health_check_interval) {
            return Err(Error::Interval(options.health_check_interval));
        }
        let listener = GrpcListener::bind(options.listen)?;
        options.listen = listener.local_addr();
        let probes = options.metrics_listen.map(bind_tcp).transpose()?;
        let (requests, queue) = mpsc::channel(QUEUED_REQUESTS);
        let (health, metrics) = Default::default();
        Ok(Coordinator { options, listener, probes, requests, queue, health, metrics })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.options.listen
    }

    pub fn metrics(&self) -> MetricsSource {
        let parts = (self.metrics.clone(), self.requests.clone(), self.health.clone());
        millrace_metrics::source(move || {
            let (metrics, requests, health) = parts.clone();
            async move { metrics.gather(&requests, &health).await }
        })
    }

    /// Stands by or holds the term, in turn, until `stop`. It then closes its port at once, which
    /// is what tells a standby to take over.
    pub async fn run(self, store: impl Store, stop: CancellationToken) -> Result<(), Error> {
        let page = self.metrics();
        let Coordinator { options, listener, probes, requests, queue, health, metrics } = self;
        let stop = stop.child_token();
        let (own, calls) = (Arc::<OwnProcesses>::default(), requests.clone());
        let main = CoordinatorServer::new(Service::new(requests, options.listen, own.clone()))
            .max_decoding_message_size(MAX_REQUEST_BYTES);
        let check = CoordinatorHealthServer::new(health.clone());
        let serving = listener.serve(options.security.clone(), main, check, stop.clone());
        let probing = async {
            let Some(probes) = probes else { return Ok(()) };
            // A standby is as ready as the active one, and neither depends on the store.
            let watchdog = Watchdog::default();
            let takes_requests = || async {
                let (responder, reply) = oneshot::channel();
                calls.send((Request::Ping, responder)).await.is_ok() && reply.await.is_ok()
            };
            tokio::select! {
                served = probe::serve(probes, || Ok(()), watchdog.clone(), page, stop.clone()) => served,
                never = watchdog.watch(takes_requests) => match never {},
            }
        };
        let context = Arc::new(Context { options, clock: Clock::start(), own, health, metrics });
        let working = async {
            let worked = stop.run_until_cancelled(work(context, SharedStore::new(store), queue));
            let worked = worked.await.transpose();
            stop.cancel();
            Ok(worked.map(drop))
        };
        tokio::try_join!(serving, probing, working)?.2
    }
}

async fn work(
    context: Arc<Context>,
    store: SharedStore<impl Store>,
    mut requests: mpsc::Receiver<service::Call>,
) -> Result<Infallible, Error> {
    context.own.resolve(&context.options).await;
    let (mut resolving, resolver) = (JoinSet::new(), context.clone());
    resolving.spawn(async move { resolver.own.keep_resolving(&resolver.options).await });
    loop {
        let (stored, seen) = standby::stand_by(&context, &store, &mut requests).await?;
        term::hold(&context, &store, &mut requests, stored, seen).await?;
    }
}
