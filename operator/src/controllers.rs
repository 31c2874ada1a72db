//! What wakes each reconciler.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::utils::Backoff;
use kube::runtime::{Controller, WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::status::READY;
use millrace_crds::{CLUSTER_LABEL, StreamCluster, StreamTopic};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::{Options, cluster, objects, topic};

/// A pass that takes longer is stuck on a dead connection.
const PASS_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A pod's start is a burst of changes, and one pass serves them all.
const DEBOUNCE: Duration = Duration::from_millis(100);
const CONCURRENT_PASSES: u16 = 16;
/// A page is in memory whole, with its bookkeeping.
const PAGE_SIZE: u32 = 100;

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

    fn api_of(&self, kind: &ApiResource) -> Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, kind),
            None => Api::all_with(self.client.clone(), kind),
        }
    }
}

pub(crate) async fn run(scope: Scope, options: Options) {
    let everything = watcher::Config::default;
    let (mut clusters, topics) =
        (controller::<StreamCluster>(&scope), controller::<StreamTopic>(&scope));
    let context =
        Arc::new(Context::new(scope.client.clone(), options, clusters.store(), topics.store()));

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
        clusters = clusters.watches_with(scope.api_of(&kind), kind, ours, |child| {
            Some(ObjectRef::new(child.labels().get(CLUSTER_LABEL)?).within(&child.namespace()?))
        });
    }
    let (known_topics, gists) = (topics.store(), Gists::default());
    let topics = topics.watches(scope.api::<StreamCluster>(), everything(), move |cluster| {
        let is_news = gists.is_news(&cluster);
        let attached =
            known_topics.state_filter(|topic| is_news && topic::is_attached(topic, &cluster));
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

/// Its cache leaves out the bookkeeping of `kubectl` and the API server, which is most of a resource.
fn controller<K>(scope: &Scope) -> Controller<K>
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
        .modify(|it| {
            it.meta_mut().managed_fields = None;
            it.annotations_mut().retain(|key, _| key.starts_with("millrace.dev/"));
        });
    let config = controller::Config::default().debounce(DEBOUNCE).concurrency(CONCURRENT_PASSES);
    Controller::for_stream(changes.reflect(writer).applied_objects(), store)
        .trigger_backoff(WatchPause)
        .with_config(config)
}

/// What each cluster last meant to its topics. The rest of its status may change every second.
#[derive(Default)]
struct Gists(Mutex<BTreeMap<Option<String>, Gist>>);

/// The generation that was observed, and the reason given for it.
type Gist = Option<(i64, String)>;

impl Gists {
    fn is_news(&self, cluster: &StreamCluster) -> bool {
        let mut gists = self.0.lock();
        if cluster.metadata.deletion_timestamp.is_some() {
            gists.remove(&cluster.metadata.uid);
            return true;
        }
        let progress = cluster.status.as_ref().map(|it| &it.progress);
        let gist = progress
            .and_then(|it| Some((it.observed_generation, it.condition(READY)?.reason.clone())));
        gists.insert(cluster.uid(), gist.clone()) != Some(gist)
    }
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
