//! Tells the user about the bucket's problems. `millrace cluster` cannot reach this coordinator, so
//! a confirmation takes a restart with `--confirm`.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use tokio::time::sleep;

use crate::admin::AdminClient;
use crate::failure::Failure;

const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(20);
const RUNNING_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until the cluster is bootstrapped and no partition is restoring, and logs each reason for
/// the wait once. Fails if the cluster cannot be bootstrapped with this process's flags.
pub(super) async fn await_restore(admin: &AdminClient) -> Result<(), Failure> {
    let mut logged = BTreeSet::new();
    loop {
        let description = admin.describe().await?;
        let is_bootstrapped = description.cluster_id.is_some();
        let status = description.object_storage.unwrap_or_default();
        if is_bootstrapped && status.restoring_partitions == 0 {
            return Ok(());
        }
        for problem in &status.problems {
            if !is_bootstrapped && problem.reason().needs_administrator() {
                return Err(Failure::Other(explain(problem)));
            }
            if logged.insert(problem.reason) {
                tracing::warn!("not ready yet: {}", explain(problem));
            }
        }
        sleep(STARTUP_POLL_INTERVAL).await;
    }
}

/// Logs how to confirm each problem that has a confirmation, for as long as there is a bucket.
pub(super) async fn offer_confirmations(admin: &AdminClient) {
    let mut offered = BTreeSet::new();
    loop {
        // The brokers keep serving while the coordinator does not respond.
        if let Ok(description) = admin.describe().await {
            let Some(status) = description.object_storage else { return };
            for problem in status.problems.iter().filter(|problem| !problem.confirmation.is_empty())
            {
                if offered.insert(problem.confirmation.clone()) {
                    tracing::warn!("{}", explain(problem));
                }
            }
        }
        sleep(RUNNING_POLL_INTERVAL).await;
    }
}

fn explain(problem: &ObjectStorageProblem) -> String {
    let summary = format!("{}: {}", problem.reason().camel_case_name(), problem.message);
    if problem.confirmation.is_empty() {
        return summary;
    }
    let purpose = match problem.reason() {
        ProblemReason::WatchingOwner => "To skip the wait",
        _ => "To confirm",
    };
    format!("{summary}. {purpose}, start again with --confirm {}", problem.confirmation)
}
