//! Waits for what the bucket can delay at startup: the bootstrap, and the loading of a backup.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use tokio::time::sleep;

use crate::admin::AdminClient;
use crate::failure::Failure;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Waits until the cluster is bootstrapped and no partition is restoring, and logs each reason for
/// the wait once. Fails if the cluster cannot follow this process's flags.
pub(super) async fn await_restore(admin: &AdminClient) -> Result<(), Failure> {
    let mut logged = BTreeSet::new();
    loop {
        let description = admin.describe().await?;
        let is_bootstrapped = description.cluster_id.is_some();
        let status = description.object_storage.unwrap_or_default();
        let is_wrong_mode =
            |problem: &&ObjectStorageProblem| problem.reason() == ProblemReason::RestoreModeFixed;
        if let Some(problem) = status.problems.iter().find(is_wrong_mode) {
            return Err(Failure::Other(explain(problem)));
        }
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
        sleep(POLL_INTERVAL).await;
    }
}

/// `millrace cluster` cannot reach this coordinator, so a confirmation takes a restart.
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
