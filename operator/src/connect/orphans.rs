//! Deletes the connectors whose StreamConnectors were removed while no worker was ready.

use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use millrace_crds::{StreamConnect, StreamConnector};

use super::rest::RestClient;
use crate::condition::ReconcileError;
use crate::connector::{belongs_to, deletion::remove};
use crate::context::Context;
use crate::report;

/// Connect keeps its connectors in a topic, which outlives even the StreamConnect.
pub(super) async fn delete(
    connect: &StreamConnect,
    context: &Context,
    rest: &RestClient<'_>,
) -> Result<(), ReconcileError> {
    let namespace = connect.namespace().unwrap_or_default();
    let api = context.api_in::<StreamConnector>(&namespace);
    for name in rest.names().await?.into_iter().filter(|name| could_name_a_resource(name)) {
        let cached = context.connect.connectors.get(&namespace, &name);
        if cached.is_some_and(|resource| belongs_to(&resource, connect))
            || api.get_opt(&name).await?.is_some_and(|resource| belongs_to(&resource, connect))
        {
            continue;
        }
        let is_removed = match remove(rest, context, connect, &name, None).await {
            // A connector that waits for its successor must not block the others.
            Err(ReconcileError::Condition(_)) => false,
            outcome => outcome?,
        };
        if is_removed {
            let note = format!("Deleted the connector {name:?}, whose StreamConnector is gone.");
            let about = connect.object_ref(&());
            report::publish_event(context, about, EventType::Normal, "ConnectorDeleted", &note)
                .await;
        }
    }
    Ok(())
}

fn could_name_a_resource(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|character| matches!(character, 'a'..='z' | '0'..='9' | '.' | '-'))
}
