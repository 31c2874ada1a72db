//! Hands a connector's offsets to the connector that replaces it under another name.
//!
//! Connect keeps offsets by connector name, so a renamed connector would start from the beginning.
//! A new connector counts as a rename if it has the settings of a connector that a StreamConnector
//! created.

use std::collections::BTreeMap;

use kube::ResourceExt;
use millrace_crds::{ConnectorState, StreamConnect, StreamConnector};
use millrace_metadata::Config;
use serde_json::{Value, json};

use super::{belongs_to, is_marked, with_placeholders};
use crate::condition::Condition;
use crate::confirmation::{self, NOT_CONFIRMED};
use crate::connect::rest::{RestClient, StoredConnector};
use crate::context::Context;

/// This setting names the predecessor. A connector keeps it, and stays stopped, until it has the
/// offsets.
const PREDECESSOR: &str = "millrace.predecessor";

/// The connector whose offsets a new connector takes over.
pub(super) struct Predecessor {
    pub name: String,
    pub state: PredecessorState,
}

pub(super) enum PredecessorState {
    /// The new connector does not exist in Connect yet. `has_resource` says whether the
    /// predecessor's StreamConnector exists and is not being deleted.
    Found {
        has_resource: bool,
    },
    HasTasks,
    /// The predecessor has stopped. The value is the body that lists its offsets, if it has any.
    Stopped(Option<Value>),
    Deleted,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// Creates the new connector, stopped, with these settings.
    CreateStopped(Config),
    StopPredecessor,
    /// Copies the offsets, if there are any, and then removes the predecessor's name from the
    /// settings. The name goes before the connector runs, so that the offsets are copied only once.
    Finish {
        offsets: Option<Value>,
    },
}

/// Takes the next step for a new connector. Succeeds once the connector may be configured and run,
/// and fails with what it waits for until then.
pub(super) async fn run(
    connector: &StreamConnector,
    context: &Context,
    rest: &RestClient<'_>,
    config: &Config,
    stored: Option<&StoredConnector>,
) -> Result<(), Condition> {
    let predecessor = match stored {
        None => observe_candidate(connector, context, rest, config).await?,
        Some(stored) => observe_predecessor(rest, stored).await?,
    };
    let Some(Predecessor { name: predecessor, state }) = predecessor else { return Ok(()) };
    let name = connector.name_any();
    match plan(&predecessor, state, config)? {
        Plan::CreateStopped(config) => rest.create(&name, &config, ConnectorState::Stopped).await?,
        Plan::StopPredecessor => rest.set_state(&predecessor, ConnectorState::Stopped).await?,
        Plan::Finish { offsets } => {
            if let Some(offsets) = offsets {
                rest.set_offsets(&name, offsets).await?;
            }
            rest.configure(&name, config).await?;
        }
    }
    Err(awaiting_offsets(&predecessor))
}

/// Looks for a connector with the same settings as one that does not exist yet.
async fn observe_candidate(
    connector: &StreamConnector,
    context: &Context,
    rest: &RestClient<'_>,
    config: &Config,
) -> Result<Option<Predecessor>, Condition> {
    let candidate = rest.all_stored().await?.into_iter().find(|(other, stored)| {
        is_marked(stored, &connector.spec.connect_ref.name, other)
            && does_same_work(stored, config)
            && !confirmation::is_given(connector, &confirmation_value(other))
    });
    let Some((name, _)) = candidate else { return Ok(None) };
    let resource = context.api_beside::<StreamConnector>(connector).get_opt(&name).await;
    let resource = resource.map_err(|_| awaiting_offsets(&name))?;
    let has_resource =
        resource.is_some_and(|resource| resource.metadata.deletion_timestamp.is_none());
    Ok(Some(Predecessor { name, state: PredecessorState::Found { has_resource } }))
}

/// Reads the predecessor that an existing connector names.
async fn observe_predecessor(
    rest: &RestClient<'_>,
    stored: &StoredConnector,
) -> Result<Option<Predecessor>, Condition> {
    let Some(name) = predecessor_of(stored) else { return Ok(None) };
    let state = match rest.stored(name).await? {
        None => PredecessorState::Deleted,
        Some(predecessor) => {
            // A task commits its last offsets as it stops, and only then leaves the status.
            let reported = rest.reported(name).await?;
            if predecessor.tasks.is_empty() && reported.tasks.is_empty() {
                PredecessorState::Stopped(rest.offsets(name).await?)
            } else {
                PredecessorState::HasTasks
            }
        }
    };
    Ok(Some(Predecessor { name: name.to_owned(), state }))
}

pub(super) fn plan(
    predecessor: &str,
    state: PredecessorState,
    config: &Config,
) -> Result<Plan, Condition> {
    match state {
        PredecessorState::Found { has_resource: true } => Err(twin_stall(predecessor)),
        PredecessorState::Found { has_resource: false } => {
            let mut config = config.clone();
            config.insert(PREDECESSOR.to_owned(), predecessor.to_owned());
            Ok(Plan::CreateStopped(config))
        }
        PredecessorState::HasTasks => Ok(Plan::StopPredecessor),
        PredecessorState::Stopped(offsets) => Ok(Plan::Finish { offsets }),
        PredecessorState::Deleted => Ok(Plan::Finish { offsets: None }),
    }
}

fn awaiting_offsets(predecessor: &str) -> Condition {
    let message = format!("Taking over the offsets of the connector {predecessor:?}.");
    Condition::waiting("AwaitingOffsets", message)
}

/// The resource that has yet to take over the offsets of the connector `name`, if there is one.
pub(super) fn find_successor(
    name: &str,
    all: &BTreeMap<String, StoredConnector>,
    resources: &[StreamConnector],
    connect: &StreamConnect,
) -> Option<String> {
    let is_successor = |resource: &&StreamConnector| match all.get(&resource.name_any()) {
        Some(stored) => predecessor_of(stored) == Some(name),
        None => {
            let config = resource.declared().map(|config| with_placeholders(resource, config));
            config.is_ok_and(|config| {
                all.get(name).is_some_and(|stored| does_same_work(stored, &config))
            }) && !confirmation::is_given(*resource, &confirmation_value(name))
        }
    };
    let alive = resources.iter().filter(|resource| resource.metadata.deletion_timestamp.is_none());
    alive
        .filter(|resource| belongs_to(resource, connect))
        .find(is_successor)
        .map(StreamConnector::name_any)
}

/// Whether the connector still waits for its predecessor's offsets.
pub(super) fn is_pending(stored: &StoredConnector) -> bool {
    predecessor_of(stored).is_some()
}

fn predecessor_of(stored: &StoredConnector) -> Option<&str> {
    stored.config.get(PREDECESSOR).and_then(Value::as_str)
}

fn does_same_work(stored: &StoredConnector, config: &Config) -> bool {
    let is_work =
        |key: &&String| !["name", "tasks.max", StreamConnector::OWNER_SETTING].contains(&&***key);
    let mut keys = stored.config.keys().chain(config.keys()).filter(is_work);
    keys.all(|key| stored.config.get(key) == config.get(key).map(|value| json!(value)).as_ref())
}

fn confirmation_value(twin: &str) -> String {
    format!("beside-{twin}")
}

fn twin_stall(twin: &str) -> Condition {
    let message = format!(
        "The StreamConnector {twin:?} has the same settings. If this is its new name, delete it, and \
         this connector goes on from its offsets. To run both, and start this one from the \
         beginning, {}.",
        confirmation::instruction(&confirmation_value(twin))
    );
    Condition::stalled(NOT_CONFIRMED, message)
}
