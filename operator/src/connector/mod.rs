//! The StreamConnector reconciler.

mod attempts;
mod course;
mod handover;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::{
    ConnectorState, SecretKeyRef, StreamConnect, StreamConnector, StreamConnectorStatus,
};
use millrace_metadata::Config;
use serde_json::{Value, json};

use crate::connect::Workers;
use crate::connect::rest::{Rest, Stored};
use crate::context::Context;
use crate::objects::connect::files;
use crate::verdict::{Interruption, Verdict};
use crate::{deletion, finalizer, report};
pub(crate) use attempts::Attempts;
use course::{Course, Step};

/// Connect cannot be watched.
const RECHECK_AFTER: Duration = Duration::from_secs(10);
/// Connect accepts a change before it acts on it, and until then reports what came before.
const SETTLES_WITHIN: Duration = Duration::from_secs(2);

pub(crate) async fn reconcile(
    connector: Arc<StreamConnector>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (connector, context) = (&*connector, &*context);
    let api = context.api_beside(connector);
    let is_deleted = connector.metadata.deletion_timestamp.is_some();
    if !finalizer::is_held(connector) {
        if !is_deleted {
            finalizer::set(&api, connector, true).await?;
        }
        return Ok(Action::await_change());
    }
    let host = match find_connect(connector, context).await? {
        Some(connect) => match context.connect.workers(&connect) {
            Some(workers) => Some((connect, workers)),
            // The operator has only just started, and what the status says may well be so.
            None => return Ok(Action::requeue(Duration::from_secs(1))),
        },
        None => None,
    };
    let turn = host.as_ref().map(|(connect, _)| context.connect.take_turn(connect));
    if let Some(None) = turn {
        return Ok(Action::requeue(Duration::from_secs(1)));
    }
    let mut status = connector.status.clone().unwrap_or_default();
    let verdict = match host {
        _ if is_deleted => match delete(connector, context, host.as_ref()).await {
            Ok(()) => {
                finalizer::set(&api, connector, false).await?;
                return Ok(Action::await_change());
            }
            Err(Interruption::Kubernetes(error)) => return Err(*error),
            Err(Interruption::Verdict(Verdict { message, .. })) => {
                Verdict::waiting("Deleting", format!("The connector is not deleted yet. {message}"))
            }
        },
        Some((connect, workers)) => {
            let attempts = &context.connect.attempts;
            let pass = Pass { connector, connect: &connect, workers: &workers, attempts };
            pass.converge(context, &mut status).await.unwrap_or_else(|verdict| verdict)
        }
        None => {
            (status.connector, status.tasks) = (None, Vec::new());
            let name = &connector.spec.connect_ref.name;
            let message = format!("There is no StreamConnect {name:?} in this namespace.");
            Verdict::stalled("ConnectNotFound", message)
        }
    };
    report::conclude(context, connector, status, &verdict).await?;
    Ok(verdict.next_pass(RECHECK_AFTER))
}

pub(crate) fn belongs_to(connector: &StreamConnector, connect: &StreamConnect) -> bool {
    connector.metadata.namespace == connect.metadata.namespace
        && Some(&connector.spec.connect_ref.name) == connect.metadata.name.as_ref()
}

/// `None` if it is gone or going.
async fn find_connect(
    connector: &StreamConnector,
    context: &Context,
) -> kube::Result<Option<Arc<StreamConnect>>> {
    let (namespace, name) =
        (connector.namespace().unwrap_or_default(), &connector.spec.connect_ref.name);
    let connect = match context.connect.connects.get(&namespace, name) {
        Some(connect) => Some(connect),
        None => context.api_in(&namespace).get_opt(name).await?.map(Arc::new),
    };
    Ok(connect.filter(|it| it.metadata.deletion_timestamp.is_none()))
}

/// With no worker to tell, the resource goes at once, and the next workers' reconciler tells them.
async fn delete(
    connector: &StreamConnector,
    context: &Context,
    host: Option<&(Arc<StreamConnect>, Arc<Workers>)>,
) -> Result<(), Interruption> {
    let Some((connect, workers)) = host.filter(|(_, workers)| workers.is_any_ready()) else {
        return Ok(());
    };
    let grace_end = deletion::grace_period_end(connector, context, Timestamp::now());
    remove(&Rest(workers), context, connect, &connector.name_any(), grace_end).await.map(drop)
}

/// Deletes the connector if a resource made or adopted it, and says whether it did. Until `grace_end`,
/// and while a renamed successor needs its offsets, the connector is only stopped.
pub(crate) async fn remove(
    rest: &Rest<'_>,
    context: &Context,
    connect: &StreamConnect,
    name: &str,
    grace_end: Option<Timestamp>,
) -> Result<bool, Interruption> {
    let stored = rest.stored(name).await?;
    let Some(stored) = stored.filter(|it| is_marked(it, &connect.name_any(), name)) else {
        return Ok(false);
    };
    let cause = match grace_end {
        Some(end) => format!("It is stopped until {end}, in case it is being renamed."),
        None => {
            let api = context.api_beside::<StreamConnector>(connect);
            let resources = api.list(&Default::default()).await?.items;
            let all = rest.all_stored().await?;
            let Some(heir) = handover::find_heir(name, &all, &resources, connect) else {
                rest.delete(name).await?;
                return Ok(true);
            };
            format!("It is stopped until the StreamConnector {heir:?} has taken over its offsets.")
        }
    };
    if !stored.tasks.is_empty() {
        rest.steer(name, ConnectorState::Stopped).await?;
    }
    Err(Verdict::waiting("Deleting", cause).into())
}

fn is_marked(stored: &Stored, connect: &str, name: &str) -> bool {
    stored.config.get(StreamConnector::OWNER_SETTING)
        == Some(&json!(StreamConnector::owner_value(connect, name)))
}

/// Adds a placeholder for each setting that comes from a Secret.
fn with_placeholders(connector: &StreamConnector, mut config: Config) -> Config {
    let sources = &connector.spec.secret_config;
    config.extend(sources.iter().map(|(key, it)| (key.clone(), files::placeholder(it))));
    config
}

struct Pass<'a> {
    connector: &'a StreamConnector,
    connect: &'a StreamConnect,
    workers: &'a Workers,
    attempts: &'a Attempts,
}

impl Pass<'_> {
    /// Settings that are refused change nothing. The connector is still steered and restarted.
    async fn converge(
        &self,
        context: &Context,
        status: &mut StreamConnectorStatus,
    ) -> Result<Verdict, Verdict> {
        let (connector, rest) = (self.connector, Rest(self.workers));
        let (name, wanted) = (connector.name_any(), connector.spec.state);
        if Some(status.progress.observed_generation) != connector.metadata.generation {
            status.backoff = None;
        }
        (status.connector, status.tasks) = (None, Vec::new());
        let (paused, config) = (Verdict::paused(connector), self.config());
        let hindrance = paused.clone().or(config.clone().err());
        let stored = rest.stored(&name).await.map_err(|it| hindrance.unwrap_or(it))?;
        let reported = rest.reported(&name).await?;
        let task_count = stored.as_ref().map_or(0, |it| it.tasks.len());
        let course = Course::new(&reported, task_count, self.workers);
        (status.connector, status.tasks) = (Some(course.connector.clone()), course.tasks.clone());
        if let Some(paused) = paused {
            return Ok(paused);
        }

        let settling = Verdict::waiting("AwaitingTasks", "Connect is carrying out a change.");
        let since_change = self.attempts.since_change(connector);
        if since_change < SETTLES_WITHIN {
            return Ok(config.err().or(self.attempts.refusal(connector)).unwrap_or(settling));
        }
        if stored.as_ref().is_none_or(handover::is_pending) {
            let config = config.clone()?;
            self.check_can_send()?;
            handover::inherit(connector, context, &rest, &config, stored.as_ref()).await?;
        }
        let fault = match self.configure(config, stored.as_ref()).await {
            Ok(true) => return Ok(settling),
            Ok(false) => None,
            Err(fault)
                if stored
                    .is_some_and(|it| it.config.contains_key(StreamConnector::OWNER_SETTING)) =>
            {
                Some(fault)
            }
            Err(fault) => return Err(fault),
        };
        let mut backoff = status.backoff.clone();
        let step = course.next_step(wanted, &mut backoff, Timestamp::now());
        if matches!(step, Some(Step::Steer | Step::SteerAndRestart)) {
            rest.steer(&name, wanted).await?;
        }
        if matches!(step, Some(Step::RestartFailed | Step::SteerAndRestart)) {
            rest.restart_failed(&name).await?;
        }
        status.backoff = backoff;
        if step.is_some() {
            self.attempts.note_change(connector);
            return Ok(fault.unwrap_or(settling));
        }
        Ok(fault.unwrap_or_else(|| course.verdict(wanted, since_change)))
    }

    /// With placeholders for what comes from Secrets.
    fn config(&self) -> Result<Config, Verdict> {
        let invalid = |cause| Verdict::stalled("InvalidSpec", cause);
        let config = self.connector.declared().map_err(invalid)?;
        let unlisted = |cause| Verdict::stalled("SecretNotAllowed", cause);
        self.connector.check_secrets(self.connect).map_err(unlisted)?;
        Ok(with_placeholders(self.connector, config))
    }

    /// A worker would hand the connector the placeholder itself for a file that it lacks.
    fn check_files(&self) -> Result<(), Verdict> {
        let mut sources = self.connector.spec.secret_config.values();
        if let Some(SecretKeyRef { name, key }) = sources.find(|it| !self.workers.have(it)) {
            let message = format!(
                "spec.secretConfig: the workers have no key {key:?} of the Secret {name:?}. A key \
                 that is added reaches them within a minute, if the StreamConnect is not stalled."
            );
            return Err(Verdict::stalled("SecretKeyNotFound", message));
        }
        Ok(())
    }

    fn check_can_send(&self) -> Result<(), Verdict> {
        self.check_files()?;
        if !self.workers.are_current() {
            let message = "Waiting for all workers to have the present settings and Secrets.";
            return Err(Verdict::waiting("AwaitingWorkers", message));
        }
        self.attempts.refusal(self.connector).map_or(Ok(()), Err)
    }

    /// Whether it changed anything.
    async fn configure(
        &self,
        config: Result<Config, Verdict>,
        stored: Option<&Stored>,
    ) -> Result<bool, Verdict> {
        let (connector, rest, config) = (self.connector, Rest(self.workers), config?);
        self.check_files()?;
        if stored.is_some_and(|it| Value::Object(it.config.clone()) == json!(config)) {
            return Ok(false);
        }
        self.check_can_send()?;
        let name = connector.name_any();
        let sent = match stored {
            Some(_) => rest.configure(&name, &config).await,
            None => rest.create(&name, &config, connector.spec.state).await,
        };
        sent.inspect_err(|refusal| self.attempts.note_refusal(connector, refusal.clone()))?;
        self.attempts.note_change(connector);
        Ok(true)
    }
}
