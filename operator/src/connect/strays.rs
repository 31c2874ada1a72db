//! Connectors whose resources went while no worker could be told.

use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use millrace_crds::{StreamConnect, StreamConnector};

use super::rest::Rest;
use crate::connector::{belongs_to, remove};
use crate::context::Context;
use crate::report;
use crate::verdict::Interruption;

/// Connect keeps them in a topic, which outlives the StreamConnect too.
pub(super) async fn delete(
    connect: &StreamConnect,
    context: &Context,
    rest: &Rest<'_>,
) -> Result<(), Interruption> {
    let namespace = connect.namespace().unwrap_or_default();
    let api = context.api_in::<StreamConnector>(&namespace);
    for name in rest.names().await?.into_iter().filter(|it| could_name_a_resource(it)) {
        let cached = context.connect.connectors.get(&namespace, &name);
        if cached.is_some_and(|it| belongs_to(&it, connect))
            || api.get_opt(&name).await?.is_some_and(|it| belongs_to(&it, connect))
        {
            continue;
        }
        let is_removed = match remove(rest, context, connect, &name, None).await {
            // One that waits for its heir must not hold up the others.
            Err(Interruption::Verdict(_)) => false,
            outcome => outcome?,
        };
        if is_removed {
            let note = format!("Deleted the connector {name:?}, whose StreamConnector is gone.");
            let about = connect.object_ref(&());
            report::announce(context, about, EventType::Normal, "ConnectorDeleted", &note).await;
        }
    }
    Ok(())
}

fn could_name_a_resource(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9' | '.' | '-'))
}
