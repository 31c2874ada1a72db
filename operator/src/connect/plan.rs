//! Decides the objects that make up a StreamConnect, and what its status says.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use millrace_crds::status::READY;
use millrace_crds::{DeclaredConnect, StreamCluster, StreamConnect, StreamConnectStatus};

use super::client_settings::{self, ObservedUser};
use crate::attachment::{CLUSTER_NOT_FOUND, awaiting};
use crate::cluster::losses::NOT_ACKNOWLEDGED;
use crate::cluster::pods;
use crate::condition::Condition;
use crate::identity::DATA_LOST;
use crate::named_secrets;
use crate::objects::connect::{self as objects, deployment, files};
use crate::report::Report;

/// An error in a field says why that object may not be used. The plan reports the most basic one.
pub(super) struct Observed {
    pub cluster: Option<StreamCluster>,
    pub deployment: Result<Option<Deployment>, Condition>,
    pub user: Result<ObservedUser, Condition>,
    /// One entry for each item of `spec.secrets`, in the same order.
    pub listed_secrets: Vec<Result<Option<Secret>, Condition>>,
    /// The Secret with the workers' files.
    pub files: Result<Option<Secret>, Condition>,
}

pub(super) struct Plan {
    pub network_policy: NetworkPolicy,
    pub service: Service,
    pub disruption_budget: PodDisruptionBudget,
    pub files: Secret,
    pub deployment: Deployment,
}

impl Plan {
    /// The names of all Secrets that a worker's pod would use.
    pub(super) fn pod_secrets(&self) -> Vec<String> {
        let pod = self.deployment.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        pod.map(named_secrets::used_by).unwrap_or_default()
    }
}

/// Fails if the spec is paused or invalid.
pub(super) fn validate(connect: &StreamConnect) -> Result<DeclaredConnect, Condition> {
    if let Some(paused) = Condition::paused(connect) {
        return Err(paused);
    }
    connect.declared().map_err(|cause| Condition::stalled("InvalidSpec", cause))
}

pub(super) fn plan(
    connect: &StreamConnect,
    declared: &DeclaredConnect,
    observed: Observed,
    operator_namespace: &str,
) -> Result<Plan, Condition> {
    let Some(cluster) =
        observed.cluster.filter(|cluster| cluster.metadata.deletion_timestamp.is_none())
    else {
        let name = &connect.spec.cluster_ref.name;
        let message = format!("There is no StreamCluster {name:?} in this namespace.");
        return Err(Condition::stalled(CLUSTER_NOT_FOUND, message));
    };
    // The first worker creates Connect's topics, and exits if there are too few brokers for them.
    if !is_serving(&cluster) && observed.deployment?.is_none() {
        return Err(awaiting(&cluster));
    }
    let settings = client_settings::plan(connect, &cluster, observed.user?)?;
    let mut secrets = Vec::new();
    for (listed, secret) in connect.spec.secrets.iter().zip(observed.listed_secrets) {
        let message =
            format!("spec.secrets: there is no Secret {:?} in this namespace.", listed.name);
        secrets.push(secret?.ok_or_else(|| Condition::stalled("SecretNotFound", message))?);
    }
    let files = files::build(connect, declared, &settings, &secrets, observed.files?.as_ref());
    Ok(Plan {
        network_policy: objects::policy(connect, operator_namespace),
        service: objects::service(connect),
        disruption_budget: objects::budget(connect),
        deployment: deployment::build(connect, declared, &files),
        files,
    })
}

/// A cluster that reports lost data is not ready, but it serves.
fn is_serving(cluster: &StreamCluster) -> bool {
    let ready = cluster.status.as_ref().and_then(|status| status.progress.condition(READY));
    ready.is_some_and(|ready| {
        ready.status == "True" || matches!(&*ready.reason, NOT_ACKNOWLEDGED | DATA_LOST)
    })
}

pub(super) fn report(
    connect: &StreamConnect,
    deployment: Result<Deployment, Condition>,
    pods: &[Pod],
) -> Report<StreamConnectStatus> {
    let status = StreamConnectStatus {
        url: Some(objects::url(connect)),
        replicas: Some(pods.len() as i32),
        ready_replicas: Some(pods.iter().filter(|pod| pods::is_ready(pod)).count() as i32),
        selector: Some(objects::selector_text(connect)),
        ..connect.status.clone().unwrap_or_default()
    };
    // A pod's termination message may be quoted: it comes from the pod's log, which is redacted.
    let condition = match deployment.map(|deployment| pods::unfinished_rollout(&deployment, pods)) {
        Err(condition) => condition,
        Ok(Some(cause)) => {
            let message = format!("Waiting for the workers to be up to date and ready. {cause}");
            Condition::waiting("AwaitingWorkers", message.trim_end())
        }
        Ok(None) if connect.spec.replicas == 0 => {
            Condition::ready("No worker runs, as the spec asks.")
        }
        Ok(None) => Condition::ready("The workers are up to date and ready."),
    };
    Report { status, condition }
}
