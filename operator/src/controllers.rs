//! What wakes each reconciler.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::utils::Backoff;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, StreamCluster, StreamTopic};

use crate::context::Context;
use crate::{Options, cluster, objects, topic};

/// A pass that takes longer is stuck on a dead connection.
const PASS_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A pod's start is a burst of changes, and one pass serves them all.
const DEBOUNCE: Duration = Duration::from_millis(100);
const CONCURRENT_PASSES: u16 = 16;

#[derive(Debug, thiserror::Error)]
enum PassError {
    #[error(transparent)]
    Kubernetes(Box<kube::Error>),
    #[error("no result after {PASS_TIMEOUT:?}")]
    TimedOut,
}

/// After a failed watch. It holds up all of a controller's watches, and each of them fails again
/// when the API server is back, so a pause that grew would leave the operator blind for minutes.
struct WatchPause;

impl Iterator for WatchPause {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(Duration::from_secs(1))
    }
}

impl Backoff for WatchPause {
    fn reset(&mut self) {}
}

pub(crate) async fn run(client: Client, options: Options) {
    let config = controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENT_PASSES);
    let everything = watcher::Config::default;
    let mut clusters = Controller::new(Api::<StreamCluster>::all(client.clone()), everything())
        .trigger_backoff(WatchPause)
        .with_config(config.clone());
    let topics = Controller::new(Api::<StreamTopic>::all(client.clone()), everything())
        .trigger_backoff(WatchPause)
        .with_config(config);
    let context = Arc::new(Context::new(client.clone(), options, clusters.store(), topics.store()));

    // Secrets and roles are not watched, which would take the right to read all of them. The
    // periodic pass mends those.
    for kind in [
        ApiResource::erase::<Pod>(&()),
        ApiResource::erase::<StatefulSet>(&()),
        ApiResource::erase::<Deployment>(&()),
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<PodDisruptionBudget>(&()),
    ] {
        let ours = everything().labels(&objects::managed_selector());
        let api = Api::<DynamicObject>::all_with(client.clone(), &kind);
        clusters = clusters.watches_with(api, kind, ours, |child| {
            Some(ObjectRef::new(child.labels().get(CLUSTER_LABEL)?).within(&child.namespace()?))
        });
    }
    let known_topics = topics.store();
    let topics = topics.watches(Api::<StreamCluster>::all(client), everything(), move |cluster| {
        let attached = known_topics.state_filter(|topic| topic::is_attached(topic, &cluster));
        attached.into_iter().map(|topic| ObjectRef::from_obj(&*topic))
    });

    let clusters = clusters.run(
        |it, context| bounded(cluster::reconcile(it, context)),
        retry,
        context.clone(),
    );
    let topics = topics.run(|it, context| bounded(topic::reconcile(it, context)), retry, context);
    tokio::join!(clusters.for_each(log_watch_failure), topics.for_each(log_watch_failure));
}

async fn bounded(pass: impl Future<Output = kube::Result<Action>>) -> Result<Action, PassError> {
    let outcome =
        tokio::time::timeout(PASS_TIMEOUT, pass).await.map_err(|_| PassError::TimedOut)?;
    outcome.map_err(|error| PassError::Kubernetes(error.into()))
}

fn retry<K: Resource<DynamicType = ()>>(it: Arc<K>, error: &PassError, _: Arc<Context>) -> Action {
    // The resource changed or went during the pass, and that change brings the next one.
    let overtaken = matches!(error, PassError::Kubernetes(error)
        if matches!(&**error, kube::Error::Api(status) if matches!(status.code, 404 | 409)));
    if !overtaken {
        let (namespace, name) = (it.namespace().unwrap_or_default(), it.name_any());
        tracing::warn!(kind = %K::kind(&()), namespace, name, %error, "will try again");
    }
    Action::requeue(RETRY_AFTER)
}

async fn log_watch_failure<T>(outcome: Result<T, controller::Error<PassError, watcher::Error>>) {
    if let Err(controller::Error::QueueError(error)) = outcome {
        tracing::warn!(%error, "a watch failed; will try again");
    }
}
