//! The StreamConnect reconciler.

mod client_settings;
mod orphans;
mod plan;
mod redactor;
pub(crate) mod rest;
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
use millrace_crds::{CONNECT_LABEL, StreamCluster, StreamConnect, StreamConnector, StreamUser};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cache::Cache;
use crate::children::{Applied, Children, Parent};
use crate::condition::{ReconcileError, TransientError, separate_transient};
use crate::connector::{self, Attempts};
use crate::context::Context;
use crate::objects::connect as objects;
use crate::{named_secrets, report};
pub(crate) use client_settings::ClientSettings;
use plan::{Observed, Plan};
pub(crate) use redactor::Redactor;
use rest::RestClient;
pub(crate) use workers::Workers;

/// No watch reports a change in the Secrets.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// Limits the concurrent passes for one StreamConnect's connectors, so that workers which hang
/// cannot starve the connectors of other StreamConnects.
const CONCURRENT_CONNECTORS: usize = 4;

/// What the reconcilers of StreamConnects and StreamConnectors share.
pub(crate) struct Shared {
    pub connects: Cache<StreamConnect>,
    pub connectors: Cache<StreamConnector>,
    pub attempts: Attempts,
    /// The keys are the StreamConnects' uids.
    memories: Mutex<BTreeMap<Option<String>, Arc<Mutex<Memory>>>>,
}

pub(crate) struct Memory {
    applied: Applied,
    permits: Arc<Semaphore>,
    /// `None` before the first pass.
    workers: Option<Arc<Workers>>,
}

impl Default for Memory {
    fn default() -> Self {
        let permits = Arc::new(Semaphore::new(CONCURRENT_CONNECTORS));
        Self { applied: Applied::default(), permits, workers: None }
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

    /// A connector's pass holds the permit. Returns `None` if all of this StreamConnect's permits
    /// are taken.
    pub(crate) fn try_acquire_permit(
        &self,
        connect: &StreamConnect,
    ) -> Option<OwnedSemaphorePermit> {
        let permits = self.memories.lock().get(&connect.metadata.uid)?.lock().permits.clone();
        permits.try_acquire_owned().ok()
    }

    /// Also forgets the StreamConnects that are gone, since they have no finalizer that could do
    /// so.
    fn memory(&self, connect: &StreamConnect) -> Arc<Mutex<Memory>> {
        let (mut memories, all) = (self.memories.lock(), self.connects.filter(|_| true));
        memories.retain(|uid, _| all.iter().any(|connect| connect.metadata.uid == *uid));
        memories.entry(connect.uid()).or_default().clone()
    }
}

pub(crate) fn acts_as(connect: &StreamConnect, user: &StreamUser) -> bool {
    connect.metadata.namespace == user.metadata.namespace
        && connect.spec.user_ref.as_ref().map(|reference| &reference.name)
            == user.metadata.name.as_ref()
}

/// An invalid or paused spec changes nothing, but workers that run on the last good spec keep serving
/// their connectors.
pub(crate) async fn reconcile(
    connect: Arc<StreamConnect>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (connect, context) = (&*connect, &*context);
    if connect.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let memory = context.connect.memory(connect);
    let children = Children { client: &context.client, parent: connect, memory: &memory };
    let deployment = run(&children, context).await;

    // The connectors learn about the workers even if the spec could not be applied.
    let (pods, files) = observe_workers(connect, context).await?;
    let workers = Arc::new(Workers::new(&pods, files.as_ref()));
    if memory.lock().workers.replace(workers.clone()).as_ref() != Some(&workers) {
        context.connect.connectors.wake(|connector| connector::belongs_to(connector, connect));
    }

    let report = plan::report(connect, separate_transient(deployment)?, &pods);
    let action = report.condition.requeue(RECHECK_AFTER);
    report::write(context, connect, report).await?;
    if workers.is_any_ready()
        && let Err(cause) = orphans::delete(connect, context, &RestClient(&workers)).await
    {
        tracing::debug!(name = connect.name_any(), ?cause, "cannot look for orphaned connectors");
    }
    Ok(action)
}

/// Applies the spec, and returns the workers' Deployment as it is afterwards.
async fn run(
    children: &Children<'_, StreamConnect>,
    context: &Context,
) -> Result<Deployment, ReconcileError> {
    let connect = children.parent;
    let declared = plan::validate(connect)?;
    let observed = observe(children, context).await?;
    let plan = plan::plan(connect, &declared, observed, context.client.default_namespace())?;
    // Only the planned pod shows which Secrets the template uses. Reading a protected one fails.
    for name in plan.pod_secrets() {
        named_secrets::read(connect, context, "spec.podTemplate", &name).await?;
    }
    apply(children, &plan).await
}

async fn observe(
    children: &Children<'_, StreamConnect>,
    context: &Context,
) -> Result<Observed, ReconcileError> {
    let connect = children.parent;
    let cluster = context
        .api_beside::<StreamCluster>(connect)
        .get_opt(&connect.spec.cluster_ref.name)
        .await?;
    let mut listed_secrets = Vec::new();
    for listed in &connect.spec.secrets {
        let secret = named_secrets::read(connect, context, "spec.secrets", &listed.name).await;
        listed_secrets.push(separate_transient(secret)?);
    }
    Ok(Observed {
        cluster,
        deployment: separate_transient(children.get(&objects::name(connect)).await)?,
        user: separate_transient(client_settings::observe_user(connect, context).await)?,
        listed_secrets,
        files: separate_transient(children.get(&connect.files_secret_name()).await)?,
    })
}

async fn apply(
    children: &Children<'_, StreamConnect>,
    plan: &Plan,
) -> Result<Deployment, ReconcileError> {
    // Without the dry run, running workers could restart with the files for a rejected template.
    children.dry_run(&plan.deployment).await?;
    children.apply(&plan.network_policy).await?;
    children.apply(&plan.service).await?;
    children.apply(&plan.disruption_budget).await?;
    children.apply(&plan.files).await?;
    children.apply(&plan.deployment).await
}

/// Reads the workers' pods, and the Secret with their files.
async fn observe_workers(
    connect: &StreamConnect,
    context: &Context,
) -> kube::Result<(Vec<Pod>, Option<Secret>)> {
    let selector = ListParams::default().labels(&objects::selector_text(connect));
    let pods = context.api_beside::<Pod>(connect).list(&selector).await?.items;
    let files = context.api_beside::<Secret>(connect).get_opt(&connect.files_secret_name()).await?;
    Ok((pods, files))
}
