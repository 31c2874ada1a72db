//! How workers reach their cluster.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::properties;
use millrace_crds::{Authentication, StreamCluster, StreamConnect, StreamUser};

use crate::attachment::{awaiting, is_attached};
use crate::context::Context;
use crate::objects::secret::Files;
use crate::verdict::{Interruption, Verdict};

/// It has no `Debug`, so that it cannot reach a log.
pub(crate) struct Access {
    /// A Java client's settings, one on a line.
    pub properties: String,
    /// The password or the private key among them.
    pub login: Option<String>,
}

pub(super) async fn find(
    connect: &StreamConnect,
    cluster: &StreamCluster,
    context: &Context,
) -> Result<Access, Interruption> {
    let Some(name) = connect.spec.user_ref.as_ref().map(|it| &it.name) else {
        return Ok(anonymous(cluster)?);
    };
    let user = context.api_beside::<StreamUser>(connect).get_opt(name).await?;
    let Some(user) = user.filter(|it| is_attached(it, cluster)) else {
        let message = format!(
            "spec.userRef: the StreamCluster {:?} has no StreamUser {name:?} in this namespace.",
            cluster.name_any()
        );
        return Err(Verdict::stalled("UserNotFound", message).into());
    };
    let secret = context.api_beside::<Secret>(connect).get_opt(name).await?;
    let message =
        format!("Waiting for the Secret of the StreamUser {name:?}; its status says why.");
    let access = secret.and_then(|it| of_user(&user, &it));
    Ok(access.ok_or_else(|| Verdict::waiting("AwaitingUser", message))?)
}

/// `None` unless the Secret is the one that the user yields.
pub(super) fn of_user(user: &StreamUser, secret: &Secret) -> Option<Access> {
    secret.owner_references().iter().find(|it| Some(&it.uid) == user.metadata.uid.as_ref())?;
    let files = Files::of(secret);
    let login = files.get("password").or(files.get("tls.key")).map(str::to_owned);
    Some(Access { properties: files.get("client.properties")?.to_owned(), login })
}

/// By the first listener that asks for no login, an internal one if there is any.
pub(super) fn anonymous(cluster: &StreamCluster) -> Result<Access, Verdict> {
    let listeners = cluster.spec.listeners();
    let open = listeners.iter().filter(|it| it.authentication() == Authentication::None);
    let Some(chosen) = open.min_by_key(|it| it.is_external()) else {
        let message = format!(
            "Every listener of the StreamCluster {:?} authenticates: set spec.userRef.",
            cluster.name_any()
        );
        return Err(Verdict::stalled("ListenerNotFound", message));
    };
    let status = cluster.status.as_ref().ok_or_else(|| awaiting(cluster))?;
    let listener = status.listeners.iter().find(|it| it.name == chosen.name);
    let listener = listener.ok_or_else(|| awaiting(cluster))?;
    let mut settings = vec![("bootstrap.servers", listener.bootstrap_servers.clone())];
    if listener.tls {
        let issued = status.certificates.as_ref().map(|it| &it.clients_ca);
        let trusted = listener.own_ca.as_ref().or(issued).ok_or_else(|| awaiting(cluster))?;
        settings.push(("security.protocol", "SSL".into()));
        // Otherwise the system's roots vouch for it.
        if !trusted.is_empty() {
            settings.push(("ssl.truststore.type", "PEM".into()));
            settings.push(("ssl.truststore.certificates", trusted.clone()));
        }
    }
    Ok(Access { properties: properties::java(settings), login: None })
}
