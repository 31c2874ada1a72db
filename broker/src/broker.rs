//! A broker's life, from binding its ports to its clean shutdown.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};

use millrace_broker_runtime::memory::MemoryBudgets;
use millrace_broker_runtime::storage::OpenedVolume;
use millrace_broker_runtime::{
    BrokerRuntime, Config, Error as RuntimeError, Foundation, MAX_UNCHECKPOINTED_BYTES,
};
use millrace_metadata::FormatLevel;
use millrace_metrics::catalog::broker::READY;
use millrace_metrics::{MetricsSource, Page};
use millrace_rpc::{GrpcListener, Security, Watchdog, bind_tcp, probe};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::environment::{self, CredentialsDirectory, DescriptorLimits, memory_limit_bytes};
use crate::error::Error;
use crate::net::{self, BoundListener, KafkaServer};
use crate::options::Options;

/// A broker that holds its ports and its data directory, and has not yet joined its cluster.
#[derive(Debug)]
pub struct Broker {
    options: Options,
    listeners: Vec<BoundListener>,
    peer_listener: GrpcListener,
    probe_listener: Option<TcpListener>,
    volume: OpenedVolume,
    ready: watch::Sender<bool>,
    running: Arc<OnceLock<Weak<RunningBroker>>>,
}

#[derive(Debug)]
struct RunningBroker {
    runtime: BrokerRuntime,
    server: Arc<KafkaServer>,
}

impl Broker {
    /// Binds the ports and locks the data directory. This blocks. A port of 0 picks a free one.
    pub fn open(options: Options) -> Result<Broker, Error> {
        let listeners = options.listeners.iter().cloned().map(BoundListener::bind);
        Ok(Broker {
            listeners: listeners.collect::<Result<_, _>>()?,
            peer_listener: GrpcListener::bind(options.peer_listen)?,
            probe_listener: options.metrics_listen.map(bind_tcp).transpose()?,
            volume: environment::open_volume(&options.data_dir, options.id)?,
            ready: watch::Sender::new(false),
            running: Arc::default(),
            options,
        })
    }

    /// Returns the address of the first listener.
    pub fn client_address(&self) -> SocketAddr {
        self.listeners[0].address
    }

    /// The value turns true, and stays true, once the broker is in the ISR of each of its partitions
    /// that has a leader. Partitions that are being reassigned to it do not count.
    pub fn readiness(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    /// The source's page is empty unless the broker is running.
    pub fn metrics(&self) -> MetricsSource {
        let (running, ready, id) = (self.running.clone(), self.readiness(), self.options.id);
        millrace_metrics::source(move || {
            let (running, is_ready) = (running.get().and_then(Weak::upgrade), *ready.borrow());
            async move {
                let mut page = Page::default();
                if let Some(running) = running {
                    page.gauge(READY, [&id], is_ready.into());
                    running.server.report_metrics(&mut page);
                    running.runtime.report_metrics(&mut page).await;
                }
                page
            }
        })
    }

    /// Serves until `stop`. The broker then moves its leaderships to other brokers, and flushes its logs.
    pub async fn run(self, stop: CancellationToken) -> Result<(), Error> {
        let (metrics, config) = (self.metrics(), self.config());
        let Broker { options, listeners, peer_listener, probe_listener, volume, ready, .. } = self;
        let descriptors = DescriptorLimits::of_process();
        let max_connections = descriptors.connections.min(config.memory.max_connections());
        let environment = environment::of_process(&options, descriptors);

        let runtime = BrokerRuntime::start(environment, config, volume);
        let supervisor = runtime.foundation.supervisor.clone();
        let _halt_when_dropped = supervisor.halted().clone().drop_guard();
        let served: Vec<_> = listeners.iter().map(|bound| bound.listener.clone()).collect();
        let server = KafkaServer::new(&runtime, &served, max_connections);
        let running = Arc::new(RunningBroker { runtime, server });
        _ = self.running.set(Arc::downgrade(&running));
        let RunningBroker { runtime, server } = &*running;

        let peers = tokio::spawn(serve_peers(runtime, peer_listener, options.security));
        net::accept_clients(server, &runtime.foundation, listeners, max_connections);
        net::track_certificate_expiry(&runtime.foundation, &served);

        // The probes outlast the halt, since the final flush can take long.
        let probing = CancellationToken::new();
        let _stop_probing_when_dropped = probing.clone().drop_guard();
        if let Some(listener) = probe_listener {
            let ready = ready.subscribe();
            let check_ready = move || match *ready.borrow() {
                true => Ok(()),
                false => Err("not yet registered and in sync".to_owned()),
            };
            let watchdog = start_watchdog(&runtime.foundation);
            tokio::spawn(probe::serve(listener, check_ready, watchdog, metrics, probing));
        }
        supervisor.spawn(announce_readiness(running.clone(), ready));

        Ok(runtime.run(stop.cancelled(), async { _ = peers.await }).await?)
    }

    fn config(&self) -> Config {
        let options = &self.options;
        let limit_bytes = options.memory_limit_bytes.unwrap_or_else(memory_limit_bytes);
        let memory = MemoryBudgets::within(limit_bytes);
        Config {
            id: options.id,
            coordinators: options.coordinators.clone(),
            listeners: self.listeners.iter().map(|bound| bound.advertised.clone()).collect(),
            peer_address: self.peer_listener.local_addr(),
            rack: options.rack.clone(),
            mirror_credentials: options
                .mirror_credentials
                .clone()
                .map(|directory| Arc::new(CredentialsDirectory(directory)) as _),
            memory,
            tier: memory.tier_limits(),
            max_uncheckpointed_bytes: MAX_UNCHECKPOINTED_BYTES,
            max_format_level: FormatLevel::NEWEST,
        }
    }
}

/// Serves the peer address until the broker halts. The listener gives health checks a thread of their own.
fn serve_peers(
    runtime: &BrokerRuntime,
    listener: GrpcListener,
    security: Security,
) -> impl Future<Output = ()> + use<> {
    let (main, health_checks) = (runtime.main_service(), runtime.health_check_service());
    let supervisor = runtime.foundation.supervisor.clone();
    async move {
        let halted = supervisor.halted().clone();
        if let Err(cause) = listener.serve(security, main, health_checks, halted).await {
            supervisor.fail(RuntimeError::io("serve peers")(cause));
        }
    }
}

/// A broker is stuck if its disk makes no progress, or if a replica's lock is never released.
fn start_watchdog(foundation: &Foundation) -> Watchdog {
    let runtime = foundation.supervisor.runtime().clone();
    let (clock, replicas, disk) =
        (foundation.clock.clone(), foundation.replicas.clone(), foundation.disk.clone());
    let makes_progress = move || {
        replicas.all().iter().for_each(|replica| replica.wait_until_unlocked());
        !disk.is_stuck(clock.now())
    };
    let watchdog = Watchdog::default();
    let watching = watchdog.clone();
    foundation.supervisor.spawn(async move {
        watching.watch(|| runtime.run_blocking(makes_progress.clone())).await;
    });
    watchdog
}

async fn announce_readiness(running: Arc<RunningBroker>, ready: watch::Sender<bool>) {
    running.runtime.wait_until_ready().await;
    let Foundation { metadata, memory, .. } = &running.runtime.foundation;
    let memory_limit_mib = memory.limit_bytes >> 20;
    tracing::info!(broker = %metadata.broker_id(), memory_limit_mib, "in sync and ready");
    ready.send_replace(true);
}
