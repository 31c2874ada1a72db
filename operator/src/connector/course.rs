//! What a connector and its tasks do, and what is to be done about it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use millrace_crds::{Backoff, ConnectorState, WorkState, WorkStatus};

use crate::connect::Workers;
use crate::connect::rest::{Entry, Reported};
use crate::verdict::Verdict;

const FIRST_RESTART_AFTER: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);
const FORGIVEN_AFTER: SignedDuration = SignedDuration::from_mins(10);
/// Some connectors rightly have no task, and nothing tells them from one that is about to.
const TASKS_APPEAR_WITHIN: Duration = Duration::from_secs(15);
/// The most that `tasksMax` allows. A worker may claim any number.
const MAX_TASKS: usize = 1000;
/// With all of them failed, the resource must still fit in the API server.
const MAX_CAUSE_BYTES: usize = 700;

#[derive(Debug)]
pub(super) struct Course {
    pub connector: WorkStatus,
    pub tasks: Vec<WorkStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Tell Connect the state that is wanted.
    Steer,
    RestartFailed,
    /// A failed connector does not show which state Connect will give it.
    SteerAndRestart,
}

impl Course {
    pub(super) fn new(reported: &Reported, task_count: usize, workers: &Workers) -> Self {
        let task = |id| reported.tasks.iter().take(MAX_TASKS).find(|it| it.id == Some(id));
        let task_count = task_count.min(MAX_TASKS);
        let shown = |entry: Option<&Entry>| entry.and_then(|it| show(it, workers));
        Self {
            connector: shown(reported.connector.as_ref()).unwrap_or_default(),
            tasks: (0..task_count).map(|id| shown(task(id)).unwrap_or_default()).collect(),
        }
    }

    /// `backoff` is left as it is to be once the step has been taken.
    pub(super) fn next_step(
        &self,
        wanted: ConnectorState,
        backoff: &mut Option<Backoff>,
        now: Timestamp,
    ) -> Option<Step> {
        let is_astray = match self.connector.state {
            WorkState::Unassigned | WorkState::Restarting => false,
            WorkState::Failed => wanted == ConnectorState::Stopped,
            state => state != wanted.into(),
        };
        if is_astray {
            return Some(Step::Steer);
        }
        if self.failure().is_none() {
            backoff.take_if(|it| now.duration_since(it.since.0) >= FORGIVEN_AFTER);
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
        Some(if has_failed { Step::SteerAndRestart } else { Step::RestartFailed })
    }

    pub(super) fn verdict(&self, wanted: ConnectorState, since_change: Duration) -> Verdict {
        if let Some(verdict) = self.failure() {
            return verdict;
        }
        if let Some((name, work)) = self.parts().find(|(_, it)| it.state != wanted.into()) {
            let message = format!("{name} is {:?}, and is to be {wanted:?}.", work.state);
            return Verdict::waiting("AwaitingTasks", message);
        }
        match (wanted, self.tasks.len()) {
            (ConnectorState::Running, 0) if since_change < TASKS_APPEAR_WITHIN => {
                Verdict::waiting("AwaitingTasks", "The connector has made no task yet.")
            }
            (_, 0) => Verdict::ready(format!("The connector is {wanted:?}, and has no task.")),
            _ => Verdict::ready(format!("The connector and its tasks are {wanted:?}.")),
        }
    }

    fn failure(&self) -> Option<Verdict> {
        let (name, work) = self.parts().find(|(_, it)| it.state == WorkState::Failed)?;
        let is_own = self.connector.state == WorkState::Failed;
        let cause = work.cause.as_deref().unwrap_or("Connect gives no cause");
        let message = format!("{name} has failed, and will be restarted: {cause}");
        Some(Verdict::stalled(if is_own { "ConnectorFailed" } else { "TaskFailed" }, message))
    }

    fn parts(&self) -> impl Iterator<Item = (String, &WorkStatus)> {
        let tasks = self.tasks.iter().enumerate().map(|(id, it)| (format!("Task {id}"), it));
        [("The connector".to_owned(), &self.connector)].into_iter().chain(tasks)
    }
}

/// `None` if no worker has it, whatever the last one said.
fn show(entry: &Entry, workers: &Workers) -> Option<WorkStatus> {
    let worker = workers.with_id(entry.worker_id.as_ref()?)?;
    let state = match entry.state.as_str() {
        "RUNNING" => WorkState::Running,
        "PAUSED" => WorkState::Paused,
        "STOPPED" => WorkState::Stopped,
        "RESTARTING" => WorkState::Restarting,
        "FAILED" => WorkState::Failed,
        _ => return None,
    };
    let cause = entry.trace.as_ref().map(|it| gist(&workers.quote(Some(worker), it)));
    Some(WorkStatus { state, worker: Some(worker.pod.clone()), cause })
}

/// The outermost and the innermost exception of a Java stack trace, which share the room.
fn gist(trace: &str) -> String {
    let root = trace.lines().rfind(|it| it.starts_with("Caused by: "));
    let lines: Vec<_> = trace.lines().next().into_iter().chain(root).collect();
    let room = MAX_CAUSE_BYTES / lines.len().max(1);
    let fitted = lines.iter().map(|line| match line.len() > room {
        true => format!("{}...", &line[..line.floor_char_boundary(room)]),
        false => (*line).to_owned(),
    });
    fitted.collect::<Vec<_>>().join(" ")
}
