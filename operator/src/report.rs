//! Status and Events.

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::core::object::HasStatus;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Resource, ResourceExt};
use millrace_crds::status::CommonStatus;
use millrace_crds::{
    StreamCluster, StreamConnect, StreamConnector, StreamMirror, StreamTopic, StreamUser,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::context::Context;
use crate::objects::OPERATOR_NAME;
use crate::verdict::{State, Verdict};

/// More than a coordinator keeps of losses.
const MAX_WARNING_EVENTS: usize = 48;

/// A kind whose status has the conditions and warnings that all share.
pub(crate) trait HasProgress: HasStatus {
    fn progress(&self) -> Option<&CommonStatus>;
    fn progress_in(status: &mut Self::Status) -> &mut CommonStatus;
}

macro_rules! has_progress {
    ($($kind:ty),*) => {
        $(impl HasProgress for $kind {
            fn progress(&self) -> Option<&CommonStatus> {
                self.status.as_ref().map(|it| &it.progress)
            }

            fn progress_in(status: &mut Self::Status) -> &mut CommonStatus {
                &mut status.progress
            }
        })*
    };
}

has_progress!(StreamCluster, StreamTopic, StreamUser, StreamMirror, StreamConnect, StreamConnector);

/// Writes `status` whole, with the verdict in its `progress`, unless that is what it says already.
pub(crate) async fn conclude<K>(
    context: &Context,
    resource: &K,
    mut status: K::Status,
    verdict: &Verdict,
) -> kube::Result<()>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + HasProgress + DeserializeOwned,
    K::Status: Clone + PartialEq + Serialize,
{
    let is_news = verdict.is_news(K::progress_in(&mut status));
    let known = resource.progress().map_or(&[][..], |it| &it.warnings);
    let mut warnings = K::progress_in(&mut status).warnings.clone();
    warnings.retain(|it| !known.contains(it));
    let generation = resource.meta().generation.unwrap_or_default();
    verdict.record(K::progress_in(&mut status), generation, Timestamp::now());
    if resource.status() == Some(&status) {
        return Ok(());
    }
    // With the version, a pass over a stale copy writes nothing and repeats no Event.
    let patch = Patch::Apply(json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": { "resourceVersion": resource.resource_version() },
        "status": status,
    }));
    let forced = PatchParams::apply(OPERATOR_NAME).force();
    context.api_beside::<K>(resource).patch_status(&resource.name_any(), &forced, &patch).await?;
    if is_news {
        let kind = match verdict.state {
            State::Stalled => EventType::Warning,
            State::Ready | State::Reconciling => EventType::Normal,
        };
        announce(context, resource.object_ref(&()), kind, verdict.reason, &verdict.message).await;
    }
    // Some tell of a loss, and last only as long as the coordinator that found it.
    for warning in warnings.iter().take(MAX_WARNING_EVENTS) {
        announce(context, resource.object_ref(&()), EventType::Warning, "Warning", warning).await;
    }
    Ok(())
}

/// Publishes an Event. Losing one is no reason to fail a pass.
pub(crate) async fn announce(
    context: &Context,
    about: ObjectReference,
    type_: EventType,
    reason: &str,
    note: &str,
) {
    let (kind, namespace, name) = (&about.kind, &about.namespace, &about.name);
    tracing::info!(kind, namespace, name, reason, note);
    let (reason, note) = (reason.to_owned(), Some(note.to_owned()));
    let event = Event { type_, reason, note, action: "Reconcile".to_owned(), secondary: None };
    // A recorder that lived on would fold Events of one reason together, under the first note.
    let recorder = Recorder::new(context.client.clone(), OPERATOR_NAME.into());
    if let Err(error) = recorder.publish(&event, &about).await {
        tracing::debug!(kind, namespace, name, %error, "cannot publish an Event");
    }
}
