//! The state of a connector and its tasks, and the step that brings them to the wanted state.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use millrace_crds::{Backoff, ConnectorState, WorkState, WorkStatus};

use crate::condition::Condition;
use crate::connect::Workers;
use crate::connect::rest::{ReportedStatus, StatusEntry};

const FIRST_RESTART_AFTER: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);
const RESET_BACKOFF_AFTER: SignedDuration = SignedDuration::from_mins(10);
/// Some connectors rightly have no task. Only time distinguishes them from one that is about to
/// start some.
const TASKS_APPEAR_WITHIN: Duration = Duration::from_secs(15);
/// The maximum of `tasksMax`. A worker may report any number.
const MAX_TASKS: usize = 1000;
/// Even if all tasks have failed, the resource must fit in the API server.
const MAX_CAUSE_BYTES: usize = 700;

#[derive(Debug)]
pub(super) struct RuntimeState {
    pub connector: WorkStatus,
    pub tasks: Vec<WorkStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Tell Connect the state that is wanted.
    SetState,
    RestartFailed,
    /// A failed connector does not show which state Connect will give it.
    SetStateAndRestart,
}

impl RuntimeState {
    pub(super) fn new(reported: &ReportedStatus, task_count: usize, workers: &Workers) -> Self {
        let task = |id| reported.tasks.iter().take(MAX_TASKS).find(|task| task.id == Some(id));
        let task_count = task_count.min(MAX_TASKS);
        let shown = |entry: Option<&StatusEntry>| entry.and_then(|entry| show(entry, workers));
        Self {
            connector: shown(reported.connector.as_ref()).unwrap_or_default(),
            tasks: (0..task_count).map(|id| shown(task(id)).unwrap_or_default()).collect(),
        }
    }

    /// Updates `backoff` to the value that applies once the step has been taken.
    pub(super) fn next_step(
        &self,
        wanted: ConnectorState,
        backoff: &mut Option<Backoff>,
        now: Timestamp,
    ) -> Option<Step> {
        let is_in_wrong_state = match self.connector.state {
            WorkState::Unassigned | WorkState::Restarting => false,
            WorkState::Failed => wanted == ConnectorState::Stopped,
            state => state != wanted.into(),
        };
        if is_in_wrong_state {
            return Some(Step::SetState);
        }
        if self.failure().is_none() {
            backoff.take_if(|backoff| now.duration_since(backoff.since.0) >= RESET_BACKOFF_AFTER);
            return None;
        }
        // The API server keeps whole seconds.
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        let Backoff { restarts, since } =
            backoff.get_or_insert(Backoff { restarts: 0, since: Time(now) });
        let wait = (FIRST_RESTART_AFTER * (1 << (*restarts).clamp(0, 10))).min(LONGEST_BACKOFF);
        if now.duration_since(since.0) < wait {
            return None;
        }
        (*restarts, *since) = (restarts.saturating_add(1), Time(now));
        let has_failed = self.connector.state == WorkState::Failed;
        Some(if has_failed { Step::SetStateAndRestart } else { Step::RestartFailed })
    }

    pub(super) fn condition(&self, wanted: ConnectorState, since_change: Duration) -> Condition {
        if let Some(condition) = self.failure() {
            return condition;
        }
        if let Some((name, work)) = self.parts().find(|(_, work)| work.state != wanted.into()) {
            let message = format!("{name} is {:?}, and should be {wanted:?}.", work.state);
            return Condition::waiting("AwaitingTasks", message);
        }
        match (wanted, self.tasks.len()) {
            (ConnectorState::Running, 0) if since_change < TASKS_APPEAR_WITHIN => {
                Condition::waiting("AwaitingTasks", "The connector has started no task yet.")
            }
            (_, 0) => Condition::ready(format!("The connector is {wanted:?}, and has no task.")),
            _ => Condition::ready(format!("The connector and its tasks are {wanted:?}.")),
        }
    }

    fn failure(&self) -> Option<Condition> {
        let (name, work) = self.parts().find(|(_, work)| work.state == WorkState::Failed)?;
        let is_own = self.connector.state == WorkState::Failed;
        let cause = work.cause.as_deref().unwrap_or("Connect gives no cause");
        let message = format!("{name} has failed, and will be restarted: {cause}");
        Some(Condition::stalled(if is_own { "ConnectorFailed" } else { "TaskFailed" }, message))
    }

    fn parts(&self) -> impl Iterator<Item = (String, &WorkStatus)> {
        let tasks = self.tasks.iter().enumerate().map(|(id, task)| (format!("Task {id}"), task));
        [("The connector".to_owned(), &self.connector)].into_iter().chain(tasks)
    }
}

/// Returns `None` if no running worker has the connector or task, whatever its last worker
/// reported.
fn show(entry: &StatusEntry, workers: &Workers) -> Option<WorkStatus> {
    let worker = workers.with_id(entry.worker_id.as_ref()?)?;
    let state = match entry.state.as_str() {
        "RUNNING" => WorkState::Running,
        "PAUSED" => WorkState::Paused,
        "STOPPED" => WorkState::Stopped,
        "RESTARTING" => WorkState::Restarting,
        "FAILED" => WorkState::Failed,
        _ => return None,
    };
    let cause =
        entry.trace.as_ref().map(|trace| summarize_trace(&workers.quote(Some(worker), trace)));
    Some(WorkStatus { state, worker: Some(worker.pod.clone()), cause })
}

/// The outermost and the innermost exception of a Java stack trace, truncated to equal shares of
/// the limit.
fn summarize_trace(trace: &str) -> String {
    let root = trace.lines().rfind(|line| line.starts_with("Caused by: "));
    let lines: Vec<_> = trace.lines().next().into_iter().chain(root).collect();
    let room = MAX_CAUSE_BYTES / lines.len().max(1);
    let fitted = lines.iter().map(|line| match line.len() > room {
        true => format!("{}...", &line[..line.floor_char_boundary(room)]),
        false => (*line).to_owned(),
    });
    fitted.collect::<Vec<_>>().join(" ")
}
