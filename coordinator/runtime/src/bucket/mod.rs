//! Carries out the active coordinator's job on the bucket. `docs/internals/object-storage.md`
//! describes the protocol.

mod backup_loader;
mod backups;
mod context;
mod janitor;
mod owner;
mod restore;
mod round;

use std::sync::Arc;
use std::time::Duration;

pub use context::BackupLimits;
pub(crate) use context::ClusterView;
use context::{JobContext, Outcome};
use millrace_bucket::{BucketClient, BucketConnector, BucketMetrics};
use millrace_coordinator_core::{BucketEvent, BucketGoal, BucketJob};
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use millrace_runtime::TaskSet;
use tokio::sync::{mpsc, watch};

use crate::broker_client::BrokerDialer;
use crate::store::{SharedStore, Store};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A problem that only an administrator can end is checked less often, because requests cost money.
const BLOCKED_PAUSE: Duration = Duration::from_secs(5);
/// One failed request is no problem yet.
const TOLERATED_OUTAGE: Duration = Duration::from_secs(3);

/// What every job needs.
pub(crate) struct BucketJobs<'a, S> {
    pub(crate) connector: &'a dyn BucketConnector,
    pub(crate) metrics: &'a Arc<BucketMetrics>,
    pub(crate) dialer: &'a BrokerDialer,
    pub(crate) store: &'a SharedStore<S>,
    pub(crate) limits: BackupLimits,
}

/// Dropping this ends the job.
pub(crate) struct RunningJob {
    pub(crate) events: mpsc::Receiver<BucketEvent>,
    _task: TaskSet<()>,
}

impl<S: Store> BucketJobs<'_, S> {
    pub(crate) fn start(&self, job: BucketJob, view: watch::Receiver<ClusterView>) -> RunningJob {
        let runtime = self.dialer.runtime.clone();
        let bucket = self.connector.connect(&job.location);
        let client = BucketClient::new(runtime.clone(), bucket, self.metrics.clone());
        let (sender, events) = mpsc::channel(1);
        let context = JobContext {
            runtime: runtime.clone(),
            client,
            dialer: self.dialer.clone(),
            view,
            events: sender,
            confirmation: job.confirmation,
            limits: self.limits,
            last_success: runtime.now().into(),
        };
        let mut task = TaskSet::new(runtime);
        task.spawn(run(context, job.goal, self.store.clone()));
        RunningJob { events, _task: task }
    }
}

/// Pursues the goal until it is reached, and starts again after each problem.
async fn run<S: Store>(context: JobContext, goal: BucketGoal, store: SharedStore<S>) {
    let mut watched_owner = None;
    let mut owner_state = backups::OwnerState::new(&context);
    loop {
        let attempt = async {
            match goal {
                BucketGoal::CheckUnused => restore::check_unused(&context).await,
                BucketGoal::ReadBackup => restore::read_backup(&context).await,
                BucketGoal::TakeOver { has_seen_live_owner } => {
                    let deployment = deployment_id(&store).await?;
                    restore::take_over(
                        &context,
                        &deployment,
                        has_seen_live_owner,
                        &mut watched_owner,
                    )
                    .await
                }
                BucketGoal::Own { backup_interval, .. } => {
                    let deployment = deployment_id(&store).await?;
                    backups::own(&context, &deployment, backup_interval, &mut owner_state).await
                }
            }
        };
        let problem = match attempt.await {
            Ok(event) => {
                context.send(BucketEvent::Problem(None)).await;
                return context.send(event).await;
            }
            Err(problem) => problem,
        };
        let reason = problem.reason();
        let failing_for = context.runtime.now().since(*context.last_success.lock());
        if reason != ProblemReason::BucketUnavailable || failing_for >= TOLERATED_OUTAGE {
            context.send(BucketEvent::Problem(Some(problem))).await;
        }
        context
            .runtime
            .sleep(if reason.needs_administrator() { BLOCKED_PAUSE } else { RETRY_PAUSE })
            .await;
    }
}

async fn deployment_id<S: Store>(store: &SharedStore<S>) -> Outcome<String> {
    store.deployment_id().await.map_err(|error| {
        let message = format!("cannot identify this deployment of the cluster: {error}");
        ObjectStorageProblem::new(ProblemReason::BucketUnavailable, message)
    })
}
