//! The client settings with which workers reach their cluster.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::properties;
use millrace_crds::{Authentication, StreamCluster, StreamConnect, StreamUser};

use crate::attachment::{awaiting, is_attached};
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::secret::Files;

/// This type has no `Debug`, so that its secrets cannot reach a log.
pub(crate) struct ClientSettings {
    /// A Java client's settings, one on each line.
    pub properties: String,
    /// The password or the private key that the settings contain.
    pub credentials: Option<String>,
}

/// The StreamUser that `spec.userRef` names, and the Secret of the same name.
#[derive(Default)]
pub(super) struct ObservedUser {
    pub user: Option<StreamUser>,
    pub secret: Option<Secret>,
}

pub(super) async fn observe_user(
    connect: &StreamConnect,
    context: &Context,
) -> Result<ObservedUser, ReconcileError> {
    let Some(reference) = &connect.spec.user_ref else { return Ok(ObservedUser::default()) };
    Ok(ObservedUser {
        user: context.api_beside(connect).get_opt(&reference.name).await?,
        secret: context.api_beside(connect).get_opt(&reference.name).await?,
    })
}

pub(super) fn plan(
    connect: &StreamConnect,
    cluster: &StreamCluster,
    observed: ObservedUser,
) -> Result<ClientSettings, Condition> {
    let Some(name) = connect.spec.user_ref.as_ref().map(|reference| &reference.name) else {
        return anonymous(cluster);
    };
    let Some(user) = observed.user.filter(|user| is_attached(user, cluster)) else {
        let message = format!(
            "spec.userRef: the StreamCluster {:?} has no StreamUser {name:?} in this namespace.",
            cluster.name_any()
        );
        return Err(Condition::stalled("UserNotFound", message));
    };
    let message =
        format!("Waiting for the Secret of the StreamUser {name:?}; its status says why.");
    let settings = observed.secret.and_then(|secret| of_user(&user, &secret));
    settings.ok_or_else(|| Condition::waiting("AwaitingUser", message))
}

/// Returns `None` unless the Secret belongs to this StreamUser.
pub(super) fn of_user(user: &StreamUser, secret: &Secret) -> Option<ClientSettings> {
    secret
        .owner_references()
        .iter()
        .find(|owner| Some(&owner.uid) == user.metadata.uid.as_ref())?;
    let files = Files::of(secret);
    let credentials = files.get("password").or(files.get("tls.key")).map(str::to_owned);
    Some(ClientSettings { properties: files.get("client.properties")?.to_owned(), credentials })
}

/// Uses the first listener without authentication, and prefers an internal one.
pub(super) fn anonymous(cluster: &StreamCluster) -> Result<ClientSettings, Condition> {
    let listeners = cluster.spec.listeners();
    let open =
        listeners.iter().filter(|listener| listener.authentication() == Authentication::None);
    let Some(chosen) = open.min_by_key(|listener| listener.is_external()) else {
        let message = format!(
            "Every listener of the StreamCluster {:?} authenticates: set spec.userRef.",
            cluster.name_any()
        );
        return Err(Condition::stalled("ListenerNotFound", message));
    };
    let status = cluster.status.as_ref().ok_or_else(|| awaiting(cluster))?;
    let listener = status.listeners.iter().find(|listener| listener.name == chosen.name);
    let listener = listener.ok_or_else(|| awaiting(cluster))?;
    let mut settings = vec![("bootstrap.servers", listener.bootstrap_servers.clone())];
    if listener.tls {
        let issued = status.certificates.as_ref().map(|certificates| &certificates.clients_ca);
        let trusted = listener.own_ca.as_ref().or(issued).ok_or_else(|| awaiting(cluster))?;
        settings.push(("security.protocol", "SSL".into()));
        // An empty CA means that the system's root certificates apply.
        if !trusted.is_empty() {
            settings.push(("ssl.truststore.type", "PEM".into()));
            settings.push(("ssl.truststore.certificates", trusted.clone()));
        }
    }
    Ok(ClientSettings { properties: properties::java(settings), credentials: None })
}
