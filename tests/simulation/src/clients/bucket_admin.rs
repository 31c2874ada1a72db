//! An administrator who declares the bucket, watches its status, and confirms what the manual says to.

use std::time::Duration;

use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason, RestoreMode};

use super::operator::Operator;
use crate::environment::executor::sleep;
use crate::faults::Fault;
use crate::history::{Check, Place};
use crate::plan::BucketPlan;
use crate::random;

impl Operator {
    /// Restarts the coordinators with the bucket in their spec, and keeps it declared as the operator does.
    pub(super) async fn declare_bucket(self, bucket: BucketPlan, delay: Duration) {
        sleep(delay).await;
        tracing::info!("the administrator declares the bucket");
        let cluster = &self.world.main;
        cluster.spec.borrow_mut().object_storage = Some(bucket.spec(RestoreMode::None));
        cluster.coordinators.iter().for_each(|host| host.kill());
        loop {
            sleep(random::millis(1000..5000)).await;
            // A delayed request may have brought back the earlier spec.
            let stored = cluster.state().spec().clone();
            if stored.object_storage.is_none() && stored.broker_count > 0 {
                self.apply_spec(stored.broker_count).await;
            }
        }
    }

    pub(crate) async fn keep_watching_bucket(self) {
        // An impatient administrator does not wait while a restore watches the lost cluster's owner record.
        let is_patient = random::percent(15);
        loop {
            sleep(random::millis(300..1500)).await;
            let Some(described) = self.describe().await else { continue };
            let status = described.object_storage.unwrap_or_default();
            let previous = std::mem::replace(
                &mut self.world.history.borrow_mut().bucket_status,
                status.clone(),
            );
            if previous.problems != status.problems {
                tracing::info!(problems = ?status.problems, "the status of object storage changes");
            }
            status.problems.iter().for_each(|problem| self.check_damage(problem));
            for problem in status.problems.iter().filter(|problem| !problem.confirmation.is_empty())
            {
                let should_confirm = match problem.reason() {
                    ProblemReason::WatchingOwner => !is_patient,
                    // A write of the lost cluster may have landed during the watch.
                    ProblemReason::OwnerAlive | ProblemReason::NotBucketOwner => true,
                    ProblemReason::RestoreDamaged | ProblemReason::ObjectDamaged => {
                        self.world.history.borrow().is_bucket_damaged
                    }
                    _ => false,
                };
                if should_confirm && self.confirm(&problem.confirmation).await {
                    tracing::info!(problem.confirmation, "the administrator has confirmed");
                    self.check_cause(problem);
                }
            }
        }
    }

    fn check_damage(&self, problem: &ObjectStorageProblem) {
        let is_damage = [ProblemReason::ObjectDamaged, ProblemReason::RestoreDamaged]
            .contains(&problem.reason());
        if is_damage && self.world.plan.is_within_budget() {
            let mut history = self.world.history.borrow_mut();
            history.report(Check::FalseAlarm, Place::Cluster, &problem.message);
        }
    }

    /// Within the budget, only a rollback of its store may cost a cluster its bucket.
    fn check_cause(&self, problem: &ObjectStorageProblem) {
        if problem.reason() == ProblemReason::NotBucketOwner
            && self.world.plan.is_within_budget()
            && !self.world.faults.borrow().contains(&Fault::StoreRolledBack)
        {
            let mut history = self.world.history.borrow_mut();
            history.report(Check::FalseAlarm, Place::Cluster, &problem.message);
        }
    }
}
