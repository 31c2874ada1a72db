//! Hands a connector's offsets to the connector that replaces it under another name.
//!
//! Connect keeps offsets by a connector's name, so a renamed one would start from the beginning. A
//! new connector counts as a rename if its settings are those of a connector that a resource made.

use std::collections::BTreeMap;

use kube::ResourceExt;
use millrace_crds::{ConnectorState, StreamConnect, StreamConnector};
use millrace_metadata::Config;
use serde_json::{Value, json};

use super::{belongs_to, is_marked, with_placeholders};
use crate::confirmation::{self, NOT_CONFIRMED};
use crate::connect::rest::{Rest, Stored};
use crate::context::Context;
use crate::verdict::Verdict;

/// A connector has this setting, and stays stopped, until it has the offsets of the one that it names.
const PREDECESSOR: &str = "millrace.predecessor";

/// Takes the next step for a connector that is new. Fails with what it waits for, and succeeds once
/// the connector may be configured and run.
pub(super) async fn inherit(
    connector: &StreamConnector,
    context: &Context,
    rest: &Rest<'_>,
    config: &Config,
    stored: Option<&Stored>,
) -> Result<(), Verdict> {
    let (name, connect) = (connector.name_any(), &connector.spec.connect_ref.name);
    let predecessor = match stored {
        Some(stored) => predecessor_of(stored).map(str::to_owned),
        None => {
            let mut all = rest.all_stored().await?;
            all.retain(|other, stored| {
                is_marked(stored, connect, other)
                    && does_same_work(stored, config)
                    && !confirmation::is_given(connector, &confirmation_value(other))
            });
            all.into_keys().next()
        }
    };
    let Some(predecessor) = predecessor else { return Ok(()) };
    let waiting = || {
        let message = format!("Taking over the offsets of the connector {predecessor:?}.");
        Verdict::waiting("AwaitingOffsets", message)
    };

    if stored.is_none() {
        let namespace = connector.namespace().unwrap_or_default();
        let resource = context.api_in::<StreamConnector>(&namespace).get_opt(&predecessor).await;
        if resource
            .map_err(|_| waiting())?
            .is_some_and(|it| it.metadata.deletion_timestamp.is_none())
        {
            return Err(twin_stall(&predecessor));
        }
        let mut config = config.clone();
        config.insert(PREDECESSOR.to_owned(), predecessor.clone());
        rest.create(&name, &config, ConnectorState::Stopped).await?;
        return Err(waiting());
    }
    if let Some(old) = rest.stored(&predecessor).await? {
        // A task commits its last offsets as it stops, and then leaves the status.
        let reported = rest.reported(&predecessor).await?;
        if !old.tasks.is_empty() || !reported.tasks.is_empty() {
            rest.steer(&predecessor, ConnectorState::Stopped).await?;
            return Err(waiting());
        }
        rest.copy_offsets(&predecessor, &name).await?;
    }
    // The setting goes before the connector runs, so that its offsets are copied only once.
    rest.configure(&name, config).await?;
    Err(waiting())
}

/// The resource that has yet to take over the offsets of the connector `name`, if there is one.
pub(super) fn find_heir(
    name: &str,
    all: &BTreeMap<String, Stored>,
    resources: &[StreamConnector],
    connect: &StreamConnect,
) -> Option<String> {
    let is_heir = |resource: &&StreamConnector| match all.get(&resource.name_any()) {
        Some(stored) => predecessor_of(stored) == Some(name),
        None => {
            let config = resource.declared().map(|config| with_placeholders(resource, config));
            config.is_ok_and(|config| all.get(name).is_some_and(|it| does_same_work(it, &config)))
                && !confirmation::is_given(*resource, &confirmation_value(name))
        }
    };
    let alive = resources.iter().filter(|it| it.metadata.deletion_timestamp.is_none());
    alive.filter(|it| belongs_to(it, connect)).find(is_heir).map(StreamConnector::name_any)
}

/// Whether the connector still waits for its predecessor's offsets.
pub(super) fn is_pending(stored: &Stored) -> bool {
    predecessor_of(stored).is_some()
}

fn predecessor_of(stored: &Stored) -> Option<&str> {
    stored.config.get(PREDECESSOR).and_then(Value::as_str)
}

fn does_same_work(stored: &Stored, config: &Config) -> bool {
    let is_work =
        |key: &&String| !["name", "tasks.max", StreamConnector::OWNER_SETTING].contains(&&***key);
    let mut keys = stored.config.keys().chain(config.keys()).filter(is_work);
    keys.all(|key| stored.config.get(key) == config.get(key).map(|value| json!(value)).as_ref())
}

fn confirmation_value(twin: &str) -> String {
    format!("beside-{twin}")
}

fn twin_stall(twin: &str) -> Verdict {
    let message = format!(
        "The StreamConnector {twin:?} has the same settings. If this is its new name, delete it, and \
         this connector goes on from its offsets. To run both, and start this one from the \
         beginning, {}.",
        confirmation::instruction(&confirmation_value(twin))
    );
    Verdict::stalled(NOT_CONFIRMED, message)
}
