//! What wakes the reconcilers of StreamConnects and StreamConnectors.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use kube::api::ApiResource;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::{Controller, watcher};
use millrace_crds::{CONNECT_LABEL, StreamConnect, StreamConnector};

use super::Shared;
use crate::cache::Cache;
use crate::context::Context;
use crate::controllers::{Scope, controller, log_watch_failure, retry, run_timed};
use crate::{connect, connector};

/// One pair of controllers for each scope.
pub(crate) struct Controllers(Vec<(Controller<StreamConnect>, Controller<StreamConnector>)>);

pub(crate) fn prepare(scopes: &[Scope]) -> (Shared, Controllers) {
    let (connects, connect_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let (connectors, connector_parts): (Vec<_>, Vec<_>) = scopes.iter().map(controller).unzip();
    let shared = Shared::new(Cache::new(connect_parts), Cache::new(connector_parts));
    let connects = connects
        .into_iter()
        .zip(scopes)
        .map(|(controller, scope)| with_children(controller, scope));
    (shared, Controllers(connects.zip(connectors).collect()))
}

/// The Secret and the disruption budget are not watched. The periodic pass repairs them.
fn with_children(connects: Controller<StreamConnect>, scope: &Scope) -> Controller<StreamConnect> {
    let kinds = [
        ApiResource::erase::<Deployment>(&()),
        ApiResource::erase::<NetworkPolicy>(&()),
        ApiResource::erase::<Pod>(&()),
        ApiResource::erase::<Service>(&()),
    ];
    kinds.into_iter().fold(connects, |connects, kind| {
        let labelled = watcher::Config::default().labels(CONNECT_LABEL);
        connects.watches_with(scope.api_of(&kind), kind, labelled, |child| {
            Some(ObjectRef::new(child.labels().get(CONNECT_LABEL)?).within(&child.namespace()?))
        })
    })
}

impl Controllers {
    pub(crate) async fn serve(self, context: &Arc<Context>) {
        join_all(self.0.into_iter().map(|(connects, connectors)| async {
            let connects = connects.run(
                |resource, with| run_timed(connect::reconcile, resource, with),
                retry,
                context.clone(),
            );
            let connectors = connectors.run(
                |resource, with| run_timed(connector::reconcile, resource, with),
                retry,
                context.clone(),
            );
            tokio::join!(
                connects.for_each(log_watch_failure),
                connectors.for_each(log_watch_failure)
            );
        }))
        .await;
    }
}
