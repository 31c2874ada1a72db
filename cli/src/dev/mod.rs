//! `millrace dev`, which runs the production coordinator and brokers in one process.

mod bucket;
mod mirrors;
mod plan;
mod topics;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use millrace_broker::{Advertise, Broker, ListenerOptions};
use millrace_coordinator::{Coordinator, DEFAULT_HEALTH_CHECK_INTERVAL, FileStore, Store};
use millrace_crds::manifest;
use millrace_ids::BrokerId;
use millrace_journal::LockedDirectory;
use millrace_metrics::Page;
use millrace_rpc::{ActiveCoordinatorClient, Security, Watchdog, probe};
use plan::Plan;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::admin::AdminClient;
use crate::failure::Failure;
use crate::object_storage::ObjectStorageFlags;
use crate::values;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The number of brokers [default: the StreamCluster's replicas, or 3]
    #[arg(long, value_name = "N", value_parser = values::broker_count())]
    brokers: Option<u32>,
    /// The port of broker 0. The other brokers use the following ports. With 0, each picks a free
    /// port
    #[arg(long, default_value_t = 9092)]
    port: u16,
    /// The data directory, which is kept across restarts
    #[arg(long, value_name = "DIR", default_value = ".millrace")]
    data_dir: PathBuf,
    /// A cluster setting, under Kafka's name. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::setting)]
    set: Vec<(String, String)>,
    /// StreamCluster, StreamTopic and StreamMirror manifests to apply. May be repeated
    #[arg(short, long, value_name = "FILE|DIR")]
    file: Vec<PathBuf>,
    /// The HTTP address for the whole cluster's /metrics, /readyz and /livez
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    object_storage: ObjectStorageFlags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let manifests = manifest::load(&arguments.file)?;
    let object_storage = arguments.object_storage.spec(&arguments.data_dir)?;
    let set = arguments.set.into_iter().collect();
    let plan = Plan::new(arguments.brokers, set, object_storage, &manifests)?;
    let ports = client_ports(arguments.port, plan.spec.broker_count)?;

    let data_dir = LockedDirectory::acquire(&arguments.data_dir)?;
    let store = open_store(data_dir.path(), &plan).await?;
    mirrors::write_credentials(data_dir.path(), &plan.mirrors)?;
    // Each client port is reserved until its broker binds it, so that the kernel does not pick it
    // for an internal listener.
    let reserved = ports.iter().map(|&port| millrace_rpc::bind_tcp(loopback(port)));
    let reserved = reserved.collect::<Result<Vec<_>, _>>()?;
    let probes = arguments.metrics_listen.map(millrace_rpc::bind_tcp).transpose()?;
    let coordinator = Coordinator::bind(millrace_coordinator::Options {
        listen: loopback(0),
        peers: Vec::new(),
        brokers: Vec::new(),
        finalize_after: Some(millrace_coordinator::DEFAULT_FINALIZE_AFTER),
        spec: Some(plan.spec.clone()),
        health_check_interval: DEFAULT_HEALTH_CHECK_INTERVAL,
        metrics_listen: None,
        security: Security::insecure(),
        bucket_credentials: None,
        confirmation: arguments.object_storage.confirmation(),
    })?;
    let seeds = vec![coordinator.local_addr().to_string()];
    // The brokers share this process's memory limit.
    let memory_limit_bytes = millrace_broker::memory_limit_bytes() / reserved.len().max(1) as u64;
    let mut brokers = Vec::new();
    for ((id, port), reservation) in (0..).map(BrokerId).zip(ports).zip(reserved) {
        drop(reservation);
        brokers.push((id, open_broker(id, port, data_dir.path(), &seeds, memory_limit_bytes)?));
    }
    plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Some(probes) = probes {
        serve_probes(probes, &coordinator, &brokers, stop.clone());
    }

    // When the coordinator or any broker stops, for any reason, all the others are stopped.
    let (stop_brokers, stop_coordinator) = (stop.child_token(), CancellationToken::new());
    let coordinator = spawn_coordinator(coordinator, store, &stop_coordinator, &stop_brokers);
    let coordinators = ActiveCoordinatorClient::over_tcp(seeds, Security::insecure());
    let startup = finish_startup(
        &plan,
        AdminClient {
            coordinators,
            request_timeout: REQUEST_TIMEOUT,
            retry_timeout: RETRY_TIMEOUT,
        },
        brokers.iter().map(|(_, broker)| (broker.client_address(), broker.readiness())).collect(),
    );
    let mut running = JoinSet::new();
    for (id, broker) in brokers {
        let stop = stop_brokers.clone();
        running.spawn(async move {
            let _stop_the_rest = stop.clone().drop_guard();
            broker.run(stop).await.map_err(|error| Failure::DevBroker(id, error))
        });
    }
    let startup_result = stop_brokers.run_until_cancelled(startup).await.unwrap_or(Ok(()));
    if startup_result.is_err() {
        stop_brokers.cancel();
    }

    // The coordinator stops last, because the brokers need it for their controlled shutdown.
    let brokers_result: Result<(), Failure> = running.join_all().await.into_iter().collect();
    stop_coordinator.cancel();
    coordinator.await.expect("a panic ends the process").and(brokers_result).and(startup_result)
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn client_ports(first: u16, brokers: u32) -> Result<Vec<u16>, Failure> {
    let port = |index| if first == 0 { Ok(0) } else { u16::try_from(u32::from(first) + index) };
    (0..brokers).map(port).collect::<Result<_, _>>().map_err(|_| {
        Failure::Usage(format!("{brokers} brokers from --port {first} would go beyond port 65535"))
    })
}

/// Opens the coordinator's store, and rejects a plan that conflicts with the stored state.
async fn open_store(data_dir: &Path, plan: &Plan) -> Result<FileStore, Failure> {
    let mut store = FileStore::open(data_dir.join("coordinator"))?;
    let stored = store.read().await?;
    let highest_id = stored.brokers().map(|broker| broker.id.0.unsigned_abs()).max();
    let stored_count = highest_id.map_or(0, |id| id + 1);
    if stored_count > plan.spec.broker_count {
        return Err(Failure::FewerBrokers {
            path: data_dir.to_owned(),
            stored: stored_count,
            requested: plan.spec.broker_count,
        });
    }
    plan.check_against(&stored)?;
    Ok(store)
}

fn open_broker(
    id: BrokerId,
    port: u16,
    data_dir: &Path,
    seeds: &[String],
    memory_limit_bytes: u64,
) -> Result<Broker, Failure> {
    let options = millrace_broker::Options {
        id,
        coordinators: seeds.to_vec(),
        listeners: vec![ListenerOptions::plain(loopback(port), Advertise::BoundAddress)],
        peer_listen: loopback(0),
        data_dir: data_dir.join(format!("broker-{id}")),
        rack: None,
        memory_limit_bytes: Some(memory_limit_bytes),
        metrics_listen: None,
        security: Security::insecure(),
        bucket_credentials: None,
        mirror_credentials: Some(data_dir.join(mirrors::CREDENTIALS_DIR)),
    };
    Broker::open(options).map_err(|error| Failure::DevBroker(id, error))
}

/// Serves the probes and the metrics. The metrics of the coordinator and the brokers differ in
/// their names or in the label `broker`, so they can share one page.
fn serve_probes(
    listener: TcpListener,
    coordinator: &Coordinator,
    brokers: &[(BrokerId, Broker)],
    stop: CancellationToken,
) {
    let readiness: Vec<_> = brokers.iter().map(|(_, broker)| broker.readiness()).collect();
    let ready = move || {
        let is_ready = readiness.iter().all(|ready| *ready.borrow());
        if is_ready { Ok(()) } else { Err("a broker is not yet in sync".to_owned()) }
    };
    let mut sources = vec![coordinator.metrics()];
    sources.extend(brokers.iter().map(|(_, broker)| broker.metrics()));
    let metrics = millrace_metrics::source(move || {
        let parts: JoinSet<Page> = sources.iter().map(|gather| gather()).collect();
        async {
            let mut page = Page::default();
            parts.join_all().await.into_iter().for_each(|part| page.merge(part));
            page
        }
    });
    tokio::spawn(probe::serve(listener, ready, Watchdog::default(), metrics, stop));
}

/// Runs the coordinator on its own runtime, so that busy brokers cannot delay its health checks.
fn spawn_coordinator(
    coordinator: Coordinator,
    store: FileStore,
    stop: &CancellationToken,
    ended: &CancellationToken,
) -> JoinHandle<Result<(), Failure>> {
    let (stop, ended) = (stop.clone(), ended.clone().drop_guard());
    tokio::task::spawn_blocking(move || {
        let _ended = ended;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Failure::system("start the coordinator's runtime"))?;
        Ok(runtime.block_on(coordinator.run(store, stop))?)
    })
}

/// Waits for a restore and for the brokers, applies the manifests, and prints the line that starts
/// with `ready`.
async fn finish_startup(
    plan: &Plan,
    admin: AdminClient,
    mut brokers: Vec<(SocketAddr, watch::Receiver<bool>)>,
) -> Result<(), Failure> {
    bucket::await_restore(&admin).await?;
    for (_, readiness) in &mut brokers {
        if readiness.wait_for(|&ready| ready).await.is_err() {
            // The broker has stopped, and its own task reports the error.
            return Ok(());
        }
    }
    topics::apply(&admin, &plan.topics).await?;
    mirrors::apply(&admin, &plan.mirrors).await?;
    topics::await_leaders(&admin).await?;
    let addresses: Vec<_> = brokers.iter().map(|(address, _)| address.to_string()).collect();
    // The cluster keeps running even if standard output is closed.
    _ = writeln!(std::io::stdout(), "ready {}", addresses.join(","));
    Ok(())
}
