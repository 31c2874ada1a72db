//! The operator: reconciles resources into Kubernetes objects and coordinator requests.
//!
//! It never chooses a leader, touches a record or writes to a spec. It may stop at any point, as
//! each pass starts from what the API server and the coordinator say. `objects` builds what should
//! exist, `cluster` and `topic` bring it about, and `report` tells the owner.

mod certificates;
mod children;
mod client;
mod cluster;
mod context;
mod controllers;
mod finalizer;
#[cfg(test)]
mod fixtures;
mod link;
mod objects;
mod report;
mod topic;
mod verdict;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, Client};
use millrace_crds::{StreamCluster, StreamTopic};
use millrace_rpc::{BindError, bind_tcp, probe};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// How the operator runs.
#[derive(Clone, Debug)]
pub struct Options {
    /// The image of a cluster that names none.
    pub image: String,
    /// `Always`, `IfNotPresent` or `Never`, for every cluster's pods; `None` leaves it to Kubernetes.
    pub image_pull_policy: Option<String>,
    /// Where `/readyz` and `/livez` are served.
    pub metrics_listen: Option<SocketAddr>,
}

/// Why the operator could not run. Each message is one whole line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find a Kubernetes cluster: {0}")]
    NoKubernetes(Box<kube::Error>),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("cannot serve /readyz and /livez: {0}")]
    Probes(io::Error),
}

/// Reconciles the resources of all namespaces until `stop` is cancelled.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), Error> {
    let listener = options.metrics_listen.map(bind_tcp).transpose()?;
    let client = client::connect().await.map_err(|error| Error::NoKubernetes(error.into()))?;
    let (readiness, ready) = watch::channel(Err("starting".to_owned()));
    let probes = async {
        match listener {
            Some(listener) => {
                probe::serve(listener, move || ready.borrow().clone(), stop.clone()).await
            }
            None => std::future::pending().await,
        }
    };
    let work = async {
        await_definitions(&client, &readiness).await;
        tracing::info!(image = ?options.image, "reconciling StreamClusters and StreamTopics");
        controllers::run(client, options).await;
    };
    tokio::select! {
        served = probes => served.map_err(Error::Probes),
        _ = stop.run_until_cancelled(work) => Ok(()),
    }
}

/// On installation the definitions and the role may take effect after the pod has started.
async fn await_definitions(client: &Client, readiness: &watch::Sender<Result<(), String>>) {
    let one = ListParams::default().limit(1);
    let clusters = Api::<StreamCluster>::all(client.clone());
    let topics = Api::<StreamTopic>::all(client.clone());
    while let Err(error) = tokio::try_join!(clusters.list(&one), topics.list(&one)) {
        let state = Err(format!("cannot list StreamClusters and StreamTopics yet: {error}"));
        if readiness.send_replace(state.clone()) != state {
            tracing::warn!(%error, "cannot list StreamClusters and StreamTopics yet");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    readiness.send_modify(|state| *state = Ok(()));
}
