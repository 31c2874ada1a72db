//! The operator: reconciles resources into Kubernetes objects and coordinator requests.
//!
//! The operator never elects a leader, touches a record or writes to a spec. It may stop at any
//! point, because each pass starts from what the API server and the coordinator report.
//!
//! Each kind has a module with its reconciler, which works in three steps: `observe` only reads,
//! `plan` is a pure function of what was read, and `apply` only writes. `docs/internals/operator.md`
//! describes them.

mod attachment;
mod cache;
mod children;
mod client;
mod clock;
mod cluster;
mod condition;
mod confirmation;
mod connect;
mod connector;
mod context;
mod controllers;
mod coordinator_client;
mod deletion;
mod finalizer;
#[cfg(test)]
mod fixtures;
mod identity;
mod lease;
mod metrics;
mod mirror;
mod named_secrets;
mod objects;
mod pki;
mod quota;
mod report;
mod sharing;
mod topic;
mod user;
mod versions;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{select_ok, try_join_all};
use kube::Client;
use kube::api::ListParams;
use millrace_crds::{
    StreamCluster, StreamConnect, StreamConnector, StreamMirror, StreamTopic, StreamUser,
};
use millrace_rpc::{BindError, Watchdog, bind_tcp, probe};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use clock::Clocks;
use controllers::Scope;
use lease::LeaderElection;
use metrics::Metrics;
pub use objects::brokers_host;
pub use versions::Versions;

const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// How the operator runs.
#[derive(Clone, Debug)]
pub struct Options {
    /// The image of a cluster that names none.
    pub image: String,
    /// `Always`, `IfNotPresent` or `Never`, for every cluster's pods; `None` leaves it to Kubernetes.
    pub image_pull_policy: Option<String>,
    /// The namespaces that the operator serves. If the list is empty, it serves all of them.
    pub namespaces: Vec<String>,
    /// Whether every cluster's pods log in JSON.
    pub json_logs: bool,
    /// The namespace that may scrape the metrics of every cluster.
    pub prometheus_namespace: Option<String>,
    /// How long a deleted resource waits for a renamed successor before anything is deleted.
    pub deletion_grace_period: Duration,
    /// Where `/metrics`, `/readyz` and `/livez` are served.
    pub metrics_listen: Option<SocketAddr>,
}

/// Why the operator could not run. Each message is one whole line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find a Kubernetes cluster: {0}")]
    NoKubernetes(Box<kube::Error>),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("cannot serve /metrics, /readyz and /livez: {0}")]
    Probes(io::Error),
    #[error("cannot read what the operator needs: {0}")]
    Unreadable(Box<kube::Error>),
    #[error("no operator has renewed its Lease in {SELF_TEST_TIMEOUT:?}")]
    NoActiveOperator,
}

/// Reconciles resources whenever this operator is the leader, until `stop` is cancelled.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), Error> {
    let listener = options.metrics_listen.map(bind_tcp).transpose()?;
    let clocks = Arc::<Clocks>::default();
    let client = client::connect(clocks.clone()).await?;
    let (readiness, ready) = watch::channel(Err("starting".to_owned()));
    let metrics = Arc::<Metrics>::default();
    let probes = async {
        match listener {
            Some(listener) => {
                let metrics = metrics.clone();
                let page = millrace_metrics::source(move || std::future::ready(metrics.gather()));
                // The probes share a task with the reconcilers, so they hang when those do.
                let (ready, watchdog) = (move || ready.borrow().clone(), Watchdog::default());
                probe::serve(listener, ready, watchdog, page, stop.clone()).await
            }
            None => std::future::pending().await,
        }
    };
    let mut election = LeaderElection::new(client.clone());
    let work = async {
        await_definitions(&client, &options, &readiness).await;
        loop {
            let renewed = election.acquire().await;
            tracing::info!(image = ?options.image, "reconciling clusters, topics and users");
            let reconciling =
                controllers::run(client.clone(), options.clone(), metrics.clone(), clocks.clone());
            tokio::select! {
                biased;
                () = election.keep(renewed) => tracing::warn!("lost the Lease; standing by"),
                () = reconciling => {}
            }
        }
    };
    let outcome = tokio::select! {
        served = probes => served.map_err(Error::Probes),
        _ = stop.run_until_cancelled(work) => Ok(()),
    };
    election.release().await;
    outcome
}

/// Checks that the resources can be listed, and that an operator is active. Returns its identity.
pub async fn self_test(options: Options) -> Result<String, Error> {
    let client = client::connect(Arc::default()).await?;
    let test = async {
        try_join_all(Scope::all(&client, &options).iter().map(list_resources)).await?;
        LeaderElection::new(client.clone()).await_holder().await
    };
    let outcome = tokio::time::timeout(SELF_TEST_TIMEOUT, test).await;
    outcome.map_err(|_| Error::NoActiveOperator)?.map_err(|error| Error::Unreadable(error.into()))
}

/// On installation the definitions and the role may take effect after the pod has started.
async fn await_definitions(
    client: &Client,
    options: &Options,
    readiness: &watch::Sender<Result<(), String>>,
) {
    // One namespace that is gone must not hold up the others.
    let scopes = Scope::all(client, options);
    while let Err(error) =
        select_ok(scopes.iter().map(|scope| Box::pin(list_resources(scope)))).await
    {
        let state = Err(format!("cannot list Millrace's resources yet: {error}"));
        if readiness.send_replace(state.clone()) != state {
            tracing::warn!(%error, "cannot list Millrace's resources yet");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    readiness.send_modify(|state| *state = Ok(()));
}

async fn list_resources(scope: &Scope) -> kube::Result<()> {
    let one = ListParams::default().limit(1);
    scope.api::<StreamCluster>().list(&one).await?;
    scope.api::<StreamConnect>().list(&one).await?;
    scope.api::<StreamConnector>().list(&one).await?;
    scope.api::<StreamTopic>().list(&one).await?;
    scope.api::<StreamMirror>().list(&one).await?;
    scope.api::<StreamUser>().list(&one).await.map(drop)
}
