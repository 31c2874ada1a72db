//! What wakes each reconciler.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::mpsc;
use futures::future::join_all;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::utils::Backoff;
use kube::runtime::{Controller, WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::status::READY;
use millrace_crds::{
    CLUSTER_LABEL, CertificatesStatus, ListenerStatus, StreamCluster, StreamMirror, StreamTopic,
    StreamUser,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::attachment::is_attached;
use crate::cache::{Cache, ScopedCache};
use crate::clock::Clocks;
use crate::condition::TransientError;
use crate::context::Context;
use crate::metrics::{Metrics, Reconciled};
use crate::{Options, cluster, connect, mirror, objects, topic, user};

/// A pass that takes longer is stuck on a dead connection.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A pod's start causes a burst of changes, and one pass handles them all.
const DEBOUNCE: Duration = Duration::from_millis(100);
const CONCURRENT_RECONCILIATIONS: u16 = 16;
/// A page of a list is held in memory whole, including the fields that the cache drops.
const PAGE_SIZE: u32 = 100;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ControllerError {
    #[error(transparent)]
    Kubernetes(TransientError),
    #[error("no result after {RECONCILE_TIMEOUT:?}")]
    TimedOut,
}

/// The constant delay after a failed watch. The delay blocks all of a controller's watches, and
/// each of them fails once more when the API server returns. An exponential backoff would therefore
/// leave the operator blind for minutes.
struct WatchBackoff;

impl Iterator for WatchBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(Duration::from_secs(1))
    }
}

impl Backoff for WatchBackoff {
    fn reset(&mut self) {}
}

/// One namespace, or all of them.
pub(crate) struct Scope {
    client: Client,
    namespace: Option<String>,
}

impl Scope {
    pub(crate) fn all(client: &Client, options: &Options) -> Vec<Scope> {
        let mut namespaces = BTreeSet::from_iter(options.namespaces.iter().cloned().map(Some));
        if namespaces.is_empty() {
            namespaces.insert(None);
        }
        namespaces
            .into_iter()
            .map(|namespace| Scope { client: client.clone(), namespace })
            .collect()
    }

    pub(crate) fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    pub(crate) fn api_of(&self, kind: &ApiResource) -> Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, kind),
            None => Api::all_with(self.client.clone(), kind),
        }
    }
}

pub(crate) async fn run(
    client: Client,
    options: Options,
    metrics: Arc<Metrics>,
    clocks: Arc<Clocks>,
) {
    let scopes = Scope::all(&client, &options);
    let (clusters, cluster_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let (mirrors, mirror_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let (topics, topic_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let (users, user_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let (connect, connect_controllers) = connect::watch::prepare(&scopes);
    // All scopes share one context, since a resource may attach to a cluster in another scope.
    let context = Arc::new(Context {
        client,
        options,
        metrics,
        clocks,
        clusters: Cache::new(cluster_parts),
        mirrors: Cache::new(mirror_parts),
        topics: Cache::new(topic_parts),
        users: Cache::new(user_parts),
        connect,
        memories: Default::default(),
        topic_lists: Default::default(),
        rollout_turn: Default::default(),
    });
    let _active = context.metrics.mark_active(&context);
    let all = scopes.iter().zip(clusters).zip(topics).zip(users).zip(mirrors);
    let served = join_all(all.map(|((((scope, clusters), topics), users), mirrors)| {
        serve(scope, clusters, topics, users, mirrors, context.clone())
    }));
    tokio::join!(served, connect_controllers.serve(&context), cluster::poll::run(&context));
}

async fn serve(
    scope: &Scope,
    mut clusters: Controller<StreamCluster>,
    topics: Controller<StreamTopic>,
    users: Controller<StreamUser>,
    mirrors: Controller<StreamMirror>,
    context: Arc<Context>,
) {
    let everything = watcher::Config::default;
    // Secrets and roles are not watched, since that needs permission to read all of them. The
    // periodic pass repairs them.
    for kind in [
        ApiResource::erase::<Pod>(&()),
        ApiResource::erase::<StatefulSet>(&()),
        ApiResource::erase::<Deployment>(&()),
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<PodDisruptionBudget>(&()),
        ApiResource::erase::<NetworkPolicy>(&()),
    ] {
        let ours = everything().labels(&objects::managed_selector());
        clusters = clusters.watches_with(scope.api_of(&kind), kind, ours, |child| {
            Some(ObjectRef::new(child.labels().get(CLUSTER_LABEL)?).within(&child.namespace()?))
        });
    }
    let (shared, summaries) = (context.clone(), ClusterSummaries::default());
    let topics = topics.watches(scope.api::<StreamCluster>(), everything(), move |cluster| {
        if summaries.has_changed(&cluster) {
            shared.topics.wake(|topic| is_attached(topic, &cluster));
            shared.users.wake(|user| is_attached(user, &cluster));
            shared.mirrors.wake(|mirror| is_attached(mirror, &cluster));
        }
        None
    });

    let clusters = clusters.run(
        |resource, context| run_timed(cluster::reconcile, resource, context),
        retry,
        context.clone(),
    );
    let topics = topics.run(
        |resource, context| run_timed(topic::reconcile, resource, context),
        retry,
        context.clone(),
    );
    let mirrors = mirrors.run(
        |resource, context| run_timed(mirror::reconcile, resource, context),
        retry,
        context.clone(),
    );
    let users = users.run(
        |resource, context| run_timed(user::reconcile, resource, context),
        retry,
        context,
    );
    tokio::join!(
        clusters.for_each(log_watch_failure),
        topics.for_each(log_watch_failure),
        users.for_each(log_watch_failure),
        mirrors.for_each(log_watch_failure),
    );
}

/// The controller's cache drops other tools' annotations. The one from `kubectl` repeats the whole
/// resource.
pub(crate) fn controller<K>(scope: &Scope) -> (Controller<K>, (Option<String>, ScopedCache<K>))
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static,
{
    let (store, writer) = reflector::store();
    let changes = watcher(scope.api::<K>(), watcher::Config::default().page_size(PAGE_SIZE))
        .modify(|resource| {
            resource.annotations_mut().retain(|key, _| key.starts_with("millrace.dev/"))
        });
    let config =
        controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENT_RECONCILIATIONS);
    let ((wake, woken), has_listed) = (mpsc::unbounded(), Arc::<AtomicBool>::default());
    let part = ScopedCache { store: store.clone(), has_listed: has_listed.clone(), wake };
    let changes = changes.reflect(writer).inspect(move |event| {
        has_listed.fetch_or(matches!(event, Ok(watcher::Event::InitDone)), Ordering::Release);
    });
    let controller = Controller::for_stream(changes.applied_objects(), store)
        .reconcile_on(woken)
        .trigger_backoff(WatchBackoff)
        .with_config(config);
    (controller, (scope.namespace.clone(), part))
}

/// The part of each cluster's status that matters to its topics and users. The rest may change
/// every second.
#[derive(Default)]
struct ClusterSummaries(Mutex<BTreeMap<Option<String>, ClusterSummary>>);

/// The observed generation, the reason of the `Ready` condition, and what goes into users' Secrets.
type ClusterSummary = Option<(i64, String, Vec<ListenerStatus>, Option<CertificatesStatus>)>;

impl ClusterSummaries {
    fn has_changed(&self, cluster: &StreamCluster) -> bool {
        let mut summaries = self.0.lock();
        if cluster.metadata.deletion_timestamp.is_some() {
            summaries.remove(&cluster.metadata.uid);
            return true;
        }
        let summary = cluster.status.clone().and_then(|status| {
            let reason = status.progress.condition(READY)?.reason.clone();
            Some((
                status.progress.observed_generation,
                reason,
                status.listeners,
                status.certificates,
            ))
        });
        summaries.insert(cluster.uid(), summary.clone()) != Some(summary)
    }
}

pub(crate) async fn run_timed<K: Reconciled, F: Future<Output = Result<Action, TransientError>>>(
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
    resource: Arc<K>,
    context: Arc<Context>,
) -> Result<Action, ControllerError> {
    let start = Instant::now();
    let outcome =
        tokio::time::timeout(RECONCILE_TIMEOUT, reconcile(resource, context.clone())).await;
    K::reconcile_metrics(&context.metrics).durations.observe(start.elapsed());
    outcome.map_err(|_| ControllerError::TimedOut)?.map_err(ControllerError::Kubernetes)
}

pub(crate) fn retry<K: Reconciled>(
    resource: Arc<K>,
    error: &ControllerError,
    context: Arc<Context>,
) -> Action {
    // The resource changed or was deleted during the pass, and that change triggers the next pass.
    let is_stale = matches!(error, ControllerError::Kubernetes(error)
        if matches!(&**error, kube::Error::Api(status) if matches!(status.code, 404 | 409)));
    if !is_stale {
        K::reconcile_metrics(&context.metrics).errors.add(1);
        let (namespace, name) = (resource.namespace().unwrap_or_default(), resource.name_any());
        tracing::warn!(kind = %K::kind(&()), namespace, name, %error, "will try again");
    }
    Action::requeue(RETRY_AFTER)
}

pub(crate) async fn log_watch_failure<T>(
    outcome: Result<T, controller::Error<ControllerError, watcher::Error>>,
) {
    if let Err(controller::Error::QueueError(error)) = outcome {
        tracing::warn!(%error, "a watch failed; will try again");
    }
}
