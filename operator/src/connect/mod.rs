//! The StreamConnect reconciler.

mod access;
mod hidden;
pub(crate) mod rest;
mod strays;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod watch;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::controller::Action;
use millrace_crds::status::READY;
use millrace_crds::{
    CONNECT_LABEL, StreamCluster, StreamConnect, StreamConnectStatus, StreamConnector, StreamUser,
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::attachment::{CLUSTER_NOT_FOUND, awaiting};
use crate::cache::Cache;
use crate::children::{Applied, Children, Parent};
use crate::cluster::losses::NOT_ACKNOWLEDGED;
use crate::cluster::pods;
use crate::connector::{self, Attempts};
use crate::context::Context;
use crate::identity::DATA_LOST;
use crate::objects::connect::{self as objects, deployment, files};
use crate::verdict::{Interruption, Verdict};
use crate::{named_secrets, report};
pub(crate) use access::Access;
pub(crate) use hidden::Hidden;
use rest::Rest;
pub(crate) use workers::Workers;

/// For what no watch reports: the Secrets.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// So that workers which hang leave passes for the connectors of others.
const CONNECTORS_TOGETHER: usize = 4;

/// What the reconcilers of StreamConnects and StreamConnectors share.
pub(crate) struct Shared {
    pub connects: Cache<StreamConnect>,
    pub connectors: Cache<StreamConnector>,
    pub attempts: Attempts,
    /// By the StreamConnect's uid.
    memories: Mutex<BTreeMap<Option<String>, Arc<Mutex<Memory>>>>,
}

pub(crate) struct Memory {
    applied: Applied,
    turns: Arc<Semaphore>,
    /// `None` before the first pass.
    workers: Option<Arc<Workers>>,
}

impl Default for Memory {
    fn default() -> Self {
        let turns = Arc::new(Semaphore::new(CONNECTORS_TOGETHER));
        Self { applied: Applied::default(), turns, workers: None }
    }
}

impl Parent for StreamConnect {
    const LABEL: &str = CONNECT_LABEL;
    const NOUN: &str = "StreamConnect";
    type Memory = Memory;

    fn applied(memory: &mut Memory) -> &mut Applied {
        &mut memory.applied
    }
}

impl Shared {
    fn new(connects: Cache<StreamConnect>, connectors: Cache<StreamConnector>) -> Self {
        Self { connects, connectors, attempts: Attempts::default(), memories: Mutex::default() }
    }

    pub(crate) fn workers(&self, connect: &StreamConnect) -> Option<Arc<Workers>> {
        self.memories.lock().get(&connect.metadata.uid)?.lock().workers.clone()
    }

    /// Held through a connector's pass. `None` if enough of this one's are under way.
    pub(crate) fn take_turn(&self, connect: &StreamConnect) -> Option<OwnedSemaphorePermit> {
        let turns = self.memories.lock().get(&connect.metadata.uid)?.lock().turns.clone();
        turns.try_acquire_owned().ok()
    }

    /// Also forgets those that are gone, since a StreamConnect has no finalizer.
    fn memory(&self, connect: &StreamConnect) -> Arc<Mutex<Memory>> {
        let (mut memories, all) = (self.memories.lock(), self.connects.filter(|_| true));
        memories.retain(|uid, _| all.iter().any(|it| it.metadata.uid == *uid));
        memories.entry(connect.uid()).or_default().clone()
    }
}

pub(crate) fn acts_as(connect: &StreamConnect, user: &StreamUser) -> bool {
    connect.metadata.namespace == user.metadata.namespace
        && connect.spec.user_ref.as_ref().map(|it| &it.name) == user.metadata.name.as_ref()
}

/// A bad or paused spec changes nothing, but workers that run on the last good one keep serving
/// their connectors.
pub(crate) async fn reconcile(
    connect: Arc<StreamConnect>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (connect, context) = (&*connect, &*context);
    if connect.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let memory = context.connect.memory(connect);
    let children = Children { client: &context.client, parent: connect, memory: &memory };
    let applied = apply(&children, context).await;

    let selector = objects::selector_text(connect);
    let pods = context.api_beside::<Pod>(connect);
    let pods = pods.list(&ListParams::default().labels(&selector)).await?.items;
    let files = context.api_beside::<Secret>(connect).get_opt(&connect.files_secret_name()).await?;
    let workers = Arc::new(Workers::new(&pods, files.as_ref()));
    if memory.lock().workers.replace(workers.clone()).as_ref() != Some(&workers) {
        context.connect.connectors.wake(|it| connector::belongs_to(it, connect));
    }

    let verdict = applied.map(|it| judge(connect, &it, &pods));
    let verdict = Interruption::settle(verdict).map_err(|error| *error)?;
    let status = StreamConnectStatus {
        url: Some(objects::url(connect)),
        replicas: Some(pods.len() as i32),
        ready_replicas: Some(pods.iter().filter(|it| pods::is_ready(it)).count() as i32),
        selector: Some(selector),
        ..connect.status.clone().unwrap_or_default()
    };
    report::conclude(context, connect, status, &verdict).await?;
    if workers.is_any_ready()
        && let Err(cause) = strays::delete(connect, context, &Rest(&workers)).await
    {
        tracing::debug!(name = connect.name_any(), ?cause, "cannot look for stray connectors");
    }
    Ok(verdict.next_pass(RECHECK_AFTER))
}

async fn apply(
    children: &Children<'_, StreamConnect>,
    context: &Context,
) -> Result<Deployment, Interruption> {
    let connect = children.parent;
    if let Some(paused) = Verdict::paused(connect) {
        return Err(paused.into());
    }
    let declared = connect.declared().map_err(|cause| Verdict::stalled("InvalidSpec", cause))?;
    let cluster = cluster(connect, context).await?;
    // A first worker makes Connect's topics, and exits if too few brokers are there for them.
    let ready = cluster.status.as_ref().and_then(|it| it.progress.condition(READY));
    let serves = |reason: &str| matches!(reason, NOT_ACKNOWLEDGED | DATA_LOST);
    if ready.is_none_or(|it| it.status != "True" && !serves(&it.reason))
        && children.get::<Deployment>(&objects::name(connect)).await?.is_none()
    {
        return Err(awaiting(&cluster).into());
    }
    let access = access::find(connect, &cluster, context).await?;
    let listed = listed_secrets(connect, context).await?;
    let live = children.get::<Secret>(&connect.files_secret_name()).await?;
    let files = files::build(connect, &declared, &access, &listed, live.as_ref());
    let workers = deployment::build(connect, &declared, &files);
    let pod = workers.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    for name in pod.map(named_secrets::used_by).unwrap_or_default() {
        named_secrets::read(connect, context, "spec.podTemplate", &name).await?;
    }

    // Running workers would restart with files that were meant for a template which was refused.
    children.rehearse(&workers).await?;
    children.apply(&objects::policy(connect, context.client.default_namespace())).await?;
    children.apply(&objects::service(connect)).await?;
    children.apply(&objects::budget(connect)).await?;
    children.apply(&files).await?;
    children.apply(&workers).await
}

async fn cluster(
    connect: &StreamConnect,
    context: &Context,
) -> Result<StreamCluster, Interruption> {
    let name = &connect.spec.cluster_ref.name;
    let cluster = context.api_beside::<StreamCluster>(connect).get_opt(name).await?;
    cluster.filter(|it| it.metadata.deletion_timestamp.is_none()).ok_or_else(|| {
        let message = format!("There is no StreamCluster {name:?} in this namespace.");
        Verdict::stalled(CLUSTER_NOT_FOUND, message).into()
    })
}

async fn listed_secrets(
    connect: &StreamConnect,
    context: &Context,
) -> Result<Vec<Secret>, Interruption> {
    let mut found = Vec::new();
    for name in connect.spec.secrets.iter().map(|it| &it.name) {
        let message = format!("spec.secrets: there is no Secret {name:?} in this namespace.");
        let absent = || Verdict::stalled("SecretNotFound", message);
        found.push(
            named_secrets::read(connect, context, "spec.secrets", name)
                .await?
                .ok_or_else(absent)?,
        );
    }
    Ok(found)
}

/// A pod's last words come from its log, which has hidden what that pod holds.
fn judge(connect: &StreamConnect, deployment: &Deployment, pods: &[Pod]) -> Verdict {
    match pods::unfinished_rollout(deployment, pods) {
        Some(cause) => {
            let message = format!("Waiting for the workers to be up to date and ready. {cause}");
            Verdict::waiting("AwaitingWorkers", message.trim_end())
        }
        None if connect.spec.replicas == 0 => Verdict::ready("No worker runs, as the spec asks."),
        None => Verdict::ready("The workers are up to date and ready."),
    }
}
