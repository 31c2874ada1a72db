//! Writes a resource's status, and publishes its Events.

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

use crate::condition::{Condition, State};
use crate::context::Context;
use crate::objects::OPERATOR_NAME;

/// Bounds the Events that one pass publishes for new warnings.
const MAX_WARNING_EVENTS: usize = 48;

/// A kind whose status has the common conditions and warnings.
pub(crate) trait HasProgress: HasStatus {
    fn progress(&self) -> Option<&CommonStatus>;
    fn progress_in(status: &mut Self::Status) -> &mut CommonStatus;
}

macro_rules! has_progress {
    ($($kind:ty),*) => {
        $(impl HasProgress for $kind {
            fn progress(&self) -> Option<&CommonStatus> {
                self.status.as_ref().map(|status| &status.progress)
            }

            fn progress_in(status: &mut Self::Status) -> &mut CommonStatus {
                &mut status.progress
            }
        })*
    };
}

has_progress!(StreamCluster, StreamTopic, StreamUser, StreamMirror, StreamConnect, StreamConnector);

/// What a pass writes to its resource's status.
#[derive(Debug)]
pub(crate) struct Report<S> {
    /// The new status. Its `conditions` are still those from before the pass.
    pub status: S,
    pub condition: Condition,
}

impl<S: Clone + Default> Report<S> {
    /// Changes only the condition, and keeps the other fields of the resource's status.
    pub(crate) fn of_condition(
        resource: &impl HasStatus<Status = S>,
        condition: Condition,
    ) -> Self {
        Self { status: resource.status().cloned().unwrap_or_default(), condition }
    }
}

/// Replaces the resource's status, unless nothing has changed, and publishes Events for what is new.
pub(crate) async fn write<K>(
    context: &Context,
    resource: &K,
    Report { mut status, condition }: Report<K::Status>,
) -> kube::Result<()>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + HasProgress + DeserializeOwned,
    K::Status: Clone + PartialEq + Serialize,
{
    let needs_event = condition.needs_event(K::progress_in(&mut status));
    let known = resource.progress().map_or(&[][..], |progress| &progress.warnings);
    let mut warnings = K::progress_in(&mut status).warnings.clone();
    warnings.retain(|warning| !known.contains(warning));
    let generation = resource.meta().generation.unwrap_or_default();
    condition.record(K::progress_in(&mut status), generation, Timestamp::now());
    if resource.status() == Some(&status) {
        return Ok(());
    }
    // Because of the resource version, a pass over a stale copy writes nothing and repeats no
    // Event.
    let patch = Patch::Apply(json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": { "resourceVersion": resource.resource_version() },
        "status": status,
    }));
    let forced = PatchParams::apply(OPERATOR_NAME).force();
    context.api_beside::<K>(resource).patch_status(&resource.name_any(), &forced, &patch).await?;
    if needs_event {
        let kind = match condition.state {
            State::Stalled => EventType::Warning,
            State::Ready | State::Reconciling => EventType::Normal,
        };
        publish_event(
            context,
            resource.object_ref(&()),
            kind,
            condition.reason,
            &condition.message,
        )
        .await;
    }
    // Some warnings report a loss, and last only as long as the coordinator that found it. An Event
    // outlasts that.
    for warning in warnings.iter().take(MAX_WARNING_EVENTS) {
        publish_event(context, resource.object_ref(&()), EventType::Warning, "Warning", warning)
            .await;
    }
    Ok(())
}

/// An Event that a plan asks for.
#[derive(Debug)]
pub(crate) struct PlannedEvent {
    pub type_: EventType,
    pub reason: &'static str,
    pub note: String,
}

impl PlannedEvent {
    pub(crate) async fn publish(&self, context: &Context, about: &impl Resource<DynamicType = ()>) {
        publish_event(context, about.object_ref(&()), self.type_, self.reason, &self.note).await;
    }
}

/// Publishes an Event. A failure to do so does not fail the pass.
pub(crate) async fn publish_event(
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
    // A long-lived recorder would merge Events with the same reason, and keep only the first note.
    let recorder = Recorder::new(context.client.clone(), OPERATOR_NAME.into());
    if let Err(error) = recorder.publish(&event, &about).await {
        tracing::debug!(kind, namespace, name, %error, "cannot publish an Event");
    }
}
