//! Decides what Connect is told about a connector, and what the connector's status says.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_crds::{Backoff, SecretKeyRef, StreamConnect, StreamConnector, StreamConnectorStatus};
use millrace_metadata::Config;
use serde_json::{Value, json};

use super::runtime_state::{RuntimeState, Step};
use super::{handover, with_placeholders};
use crate::condition::Condition;
use crate::connect::Workers;
use crate::connect::rest::{ReportedStatus, StoredConnector};
use crate::report::Report;

/// Connect accepts a change before it acts on it, and reports the earlier state for up to this long.
const CHANGE_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Observed {
    pub stored: Result<Option<StoredConnector>, Condition>,
    pub reported: Result<ReportedStatus, Condition>,
    /// How long ago the operator last changed the connector.
    pub since_change: Duration,
    /// Connect's rejection of the current settings, while it is too soon to send them again.
    pub rejection: Option<Condition>,
    pub now: Timestamp,
}

pub(super) struct Plan {
    /// The status before any change is made.
    pub status: StreamConnectorStatus,
    /// An error says why nothing is changed.
    pub changes: Result<Changes, Condition>,
}

pub(super) struct Changes {
    /// The settings of a connector that may first have to take over another connector's offsets.
    pub handover_config: Option<Config>,
    /// The settings to send, if Connect has other ones. The pass ends if Connect accepts them.
    pub config: Option<Config>,
    pub exists: bool,
    /// Whether a StreamConnector has configured this connector before. Such a connector is still
    /// paused, resumed and restarted while its new settings are rejected.
    pub is_managed: bool,
    pub step: Option<Step>,
    /// The backoff once the step has been taken.
    pub backoff: Option<Backoff>,
    /// The condition once the step has been taken.
    pub condition: Condition,
}

pub(super) enum Outcome {
    /// Connect has accepted new settings.
    Configured,
    /// The settings are unchanged, and the planned step, if there was one, has been taken.
    StepTaken { backoff: Option<Backoff>, condition: Condition },
}

pub(super) fn plan(
    connector: &StreamConnector,
    connect: &StreamConnect,
    workers: &Workers,
    observed: &Observed,
) -> Plan {
    let mut status = connector.status.clone().unwrap_or_default();
    if Some(status.progress.observed_generation) != connector.metadata.generation {
        status.backoff = None;
    }
    (status.connector, status.tasks) = (None, Vec::new());
    let (paused, config) = (Condition::paused(connector), config(connector, connect));
    let (stored, reported) = match (&observed.stored, &observed.reported) {
        (Ok(stored), Ok(reported)) => (stored.as_ref(), reported),
        (Err(unavailable), _) => {
            let condition = paused.or(config.err()).unwrap_or_else(|| unavailable.clone());
            return Plan { status, changes: Err(condition) };
        }
        (_, Err(unavailable)) => return Plan { status, changes: Err(unavailable.clone()) },
    };
    let state = RuntimeState::new(reported, stored.map_or(0, |stored| stored.tasks.len()), workers);
    (status.connector, status.tasks) = (Some(state.connector.clone()), state.tasks.clone());

    let changes = if let Some(paused) = paused {
        Err(paused)
    } else if observed.since_change < CHANGE_DELAY {
        Err(config.err().or(observed.rejection.clone()).unwrap_or_else(change_in_progress))
    } else {
        Planner { connector, workers, observed, stored }.changes(
            config,
            &state,
            status.backoff.clone(),
        )
    };
    Plan { status, changes }
}

pub(super) fn report(
    status: StreamConnectorStatus,
    outcome: Result<Outcome, Condition>,
) -> Report<StreamConnectorStatus> {
    match outcome {
        Ok(Outcome::Configured) => Report { status, condition: change_in_progress() },
        Ok(Outcome::StepTaken { backoff, condition }) => {
            Report { status: StreamConnectorStatus { backoff, ..status }, condition }
        }
        Err(condition) => Report { status, condition },
    }
}

pub(super) fn connect_not_found(connector: &StreamConnector) -> Report<StreamConnectorStatus> {
    let mut status = connector.status.clone().unwrap_or_default();
    (status.connector, status.tasks) = (None, Vec::new());
    let name = &connector.spec.connect_ref.name;
    let message = format!("There is no StreamConnect {name:?} in this namespace.");
    Report { status, condition: Condition::stalled("ConnectNotFound", message) }
}

fn change_in_progress() -> Condition {
    Condition::waiting("AwaitingTasks", "Connect is carrying out a change.")
}

/// The connector's settings, with placeholders for the values that come from Secrets.
fn config(connector: &StreamConnector, connect: &StreamConnect) -> Result<Config, Condition> {
    let config = connector.declared().map_err(|cause| Condition::stalled("InvalidSpec", cause))?;
    connector
        .check_secrets(connect)
        .map_err(|cause| Condition::stalled("SecretNotAllowed", cause))?;
    Ok(with_placeholders(connector, config))
}

struct Planner<'a> {
    connector: &'a StreamConnector,
    workers: &'a Workers,
    observed: &'a Observed,
    stored: Option<&'a StoredConnector>,
}

impl Planner<'_> {
    fn changes(
        &self,
        config: Result<Config, Condition>,
        state: &RuntimeState,
        mut backoff: Option<Backoff>,
    ) -> Result<Changes, Condition> {
        let mut handover_config = None;
        if self.stored.is_none_or(handover::is_pending) {
            handover_config = Some(config.clone()?);
            self.check_can_send()?;
        }
        let is_managed = self
            .stored
            .is_some_and(|stored| stored.config.contains_key(StreamConnector::OWNER_SETTING));
        let (config, fault) = match config.and_then(|config| self.config_to_send(config)) {
            Ok(config) => (config, None),
            Err(fault) if is_managed => (None, Some(fault)),
            Err(fault) => return Err(fault),
        };
        let wanted = self.connector.spec.state;
        let step = state.next_step(wanted, &mut backoff, self.observed.now);
        let condition = match (fault, step) {
            (Some(fault), _) => fault,
            (None, Some(_)) => change_in_progress(),
            (None, None) => state.condition(wanted, self.observed.since_change),
        };
        Ok(Changes {
            handover_config,
            config,
            exists: self.stored.is_some(),
            is_managed,
            step,
            backoff,
            condition,
        })
    }

    /// Returns `None` if Connect has these settings already.
    fn config_to_send(&self, config: Config) -> Result<Option<Config>, Condition> {
        self.check_files()?;
        if self.stored.is_some_and(|stored| Value::Object(stored.config.clone()) == json!(config)) {
            return Ok(None);
        }
        self.check_can_send()?;
        Ok(Some(config))
    }

    /// A worker that lacks a file would give the connector the placeholder in place of the value.
    fn check_files(&self) -> Result<(), Condition> {
        let mut sources = self.connector.spec.secret_config.values();
        if let Some(SecretKeyRef { name, key }) = sources.find(|source| !self.workers.have(source))
        {
            let message = format!(
                "spec.secretConfig: the workers have no key {key:?} of the Secret {name:?}. A key \
                 that is added reaches them within a minute, if the StreamConnect is not stalled."
            );
            return Err(Condition::stalled("SecretKeyNotFound", message));
        }
        Ok(())
    }

    fn check_can_send(&self) -> Result<(), Condition> {
        self.check_files()?;
        if !self.workers.are_current() {
            let message = "Waiting for all workers to have the current settings and Secrets.";
            return Err(Condition::waiting("AwaitingWorkers", message));
        }
        self.observed.rejection.clone().map_or(Ok(()), Err)
    }
}
