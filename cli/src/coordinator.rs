//! `millrace coordinator`

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use millrace_coordinator::{Coordinator, DEFAULT_FINALIZE_AFTER, FileStore, Options};
use millrace_kube_store::KubeStore;
use millrace_metadata::settings::check_cluster_config;
use millrace_metadata::{Balancing, ClusterSpec};
use millrace_operator::brokers_host;
use millrace_rpc::PeerRole;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::object_storage::ObjectStorageFlags;
use crate::tls::TlsFlags;
use crate::values::{self, HostPort};

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("store").args(["data_dir", "kubernetes_cluster"]).required(true))]
pub(crate) struct Arguments {
    /// Where to listen for brokers and the operator, which connect to exactly this address
    #[arg(long, value_name = "ADDR", value_parser = values::advertised_listen_address)]
    listen: SocketAddr,
    /// Store the cluster's metadata in this directory. It is created if it is missing
    #[arg(long, value_name = "DIR", requires = "brokers")]
    data_dir: Option<PathBuf>,
    /// The desired number of brokers
    #[arg(long, value_name = "N", value_parser = values::broker_count())]
    #[arg(conflicts_with = "kubernetes_cluster")]
    brokers: Option<u32>,
    /// A cluster setting, under Kafka's name. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::setting)]
    #[arg(conflicts_with = "kubernetes_cluster")]
    set: Vec<(String, String)>,
    /// A user to whom ACLs do not apply, named without "User:". May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::super_user)]
    #[arg(conflicts_with = "kubernetes_cluster")]
    super_user: Vec<String>,
    /// Stop enforcing ACLs once the cluster's last listener with authentication has been removed
    #[arg(long, conflicts_with = "kubernetes_cluster")]
    allow_unsecured: bool,
    /// Whether to move replicas and leaders until the brokers are balanced [default: auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "off"])]
    #[arg(conflicts_with = "kubernetes_cluster")]
    balancing: Option<String>,
    /// The bytes per second that a broker may send, and may receive, to move replicas [default: 100Mi]
    #[arg(long, value_name = "BYTES", value_parser = values::throttle)]
    #[arg(conflicts_with = "kubernetes_cluster")]
    balancing_throttle: Option<NonZeroU64>,
    /// How long every process must run a new release before the upgrade is finalized, or "never" [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = finalize_after)]
    #[arg(conflicts_with = "kubernetes_cluster")]
    finalize_after: Option<FinalizeAfter>,
    #[command(flatten)]
    object_storage: ObjectStorageFlags,
    /// Store the metadata in the Kubernetes API, for this StreamCluster
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    #[arg(requires = "namespace", conflicts_with = "object_storage_flags")]
    kubernetes_cluster: Option<String>,
    /// The StreamCluster's namespace
    #[arg(long, value_name = "NS", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with = "data_dir")]
    namespace: Option<String>,
    /// Where the StreamCluster's coordinators listen. May be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_port)]
    #[arg(conflicts_with = "data_dir")]
    peer: Vec<HostPort>,
    /// The time between health checks. A broker that misses three in a row is considered dead
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = values::short_duration)]
    health_check_interval: Duration,
    /// Where to serve /metrics, /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    tls: TlsFlags,
}

#[derive(Clone, Copy, Debug)]
enum FinalizeAfter {
    Delay(Duration),
    Never,
}

fn finalize_after(text: &str) -> Result<FinalizeAfter, String> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(FinalizeAfter::Never);
    }
    values::duration(text)
        .map(FinalizeAfter::Delay)
        .map_err(|expected| format!("{expected}, or never"))
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let exposed = if !values::is_loopback(arguments.listen.ip()) {
        Some("--listen")
    } else if !arguments.peer.iter().all(HostPort::is_loopback) {
        Some("--peer")
    } else {
        None
    };
    let security = arguments.tls.security(PeerRole::Coordinator, exposed)?;
    let object_storage = match &arguments.data_dir {
        Some(directory) => arguments.object_storage.spec(directory)?,
        None => None,
    };
    let config = arguments.set.into_iter().collect();
    let warnings = check_cluster_config(&config)?;
    let balancing = Balancing {
        is_off: arguments.balancing.is_some_and(|mode| mode == "off"),
        throttle_bytes_per_second: arguments.balancing_throttle,
    };
    let super_users = arguments.super_user.into_iter().collect();
    let kubernetes = arguments.namespace.zip(arguments.kubernetes_cluster);
    let finalize_after = match arguments.finalize_after {
        Some(FinalizeAfter::Delay(delay)) => Some(delay),
        None if kubernetes.is_none() => Some(DEFAULT_FINALIZE_AFTER),
        Some(FinalizeAfter::Never) | None => None,
    };
    // The brokers' headless Service is derived from the cluster's name. It has no flag, because the
    // operator passes the same flags to pods of release 0.1.
    let brokers =
        kubernetes.iter().map(|(namespace, name)| format!("{}:0", brokers_host(name, namespace)));
    let coordinator = Coordinator::bind(Options {
        brokers: brokers.collect(),
        finalize_after,
        listen: arguments.listen,
        peers: arguments.peer.iter().map(HostPort::joined).collect(),
        spec: arguments.brokers.map(|size| ClusterSpec {
            broker_count: size,
            config,
            balancing,
            super_users,
            is_secured: arguments.allow_unsecured.then_some(false),
            object_storage,
            ..ClusterSpec::default()
        }),
        health_check_interval: arguments.health_check_interval,
        metrics_listen: arguments.metrics_listen,
        security,
        bucket_credentials: arguments.tls.tls_dir,
        confirmation: arguments.object_storage.confirmation(),
    })?;
    match (arguments.data_dir, kubernetes) {
        (Some(directory), _) => {
            let store = FileStore::open(&directory)?;
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            Ok(coordinator.run(store, stop).await?)
        }
        (None, Some((namespace, name))) => {
            Ok(coordinator.run(KubeStore::connect(&namespace, &name).await?, stop).await?)
        }
        (None, None) => unreachable!("clap requires exactly one store"),
    }
}
