//! Owns the bucket: claims it, and then commits one round after another by replacing the owner record.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use millrace_backup::ownership::{Claimant, Decision};
use millrace_backup::proto::{CatalogReference, OwnerRecord};
use millrace_backup::{Catalog, CompletedRound, envelope, keys};
use millrace_coordinator_core::{BucketEvent, CommittedCatalog};
use millrace_ids::Moment;
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{BackupObjectId, ObjectStorageProblem, ProblemReason};

use super::context::{JobContext, Outcome};
use super::janitor::Janitor;
use super::owner::{StoredOwner, check_conditional_writes, check_has_no_backups};
use super::round::{Backup, Rounds};

/// Leaders get their directives at least this often, however rare the backups are. The owner record is
/// renewed as often.
const MAX_ROUND_INTERVAL: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A few rounds fail with every failover. This many in a row are a problem.
const REPORTED_FAILURES: u32 = 5;
/// After this many failures in a row, rounds keep to their usual pace, because requests cost money.
const QUICKLY_RETRIED_FAILURES: u32 = 60;

/// What outlasts a failed request. Otherwise a store that fails now and then would never see the
/// second of two sweeps, and nothing would be deleted.
pub(super) struct OwnerState<'a> {
    rounds: Rounds<'a>,
    janitor: Janitor<'a>,
    has_probed_store: bool,
}

impl<'a> OwnerState<'a> {
    pub(super) fn new(context: &'a JobContext) -> OwnerState<'a> {
        OwnerState {
            rounds: Rounds::new(context),
            janitor: Janitor::new(context),
            has_probed_store: false,
        }
    }
}

/// Returns once the cluster state must attach a new generation.
pub(super) async fn own(
    context: &JobContext,
    deployment: &str,
    interval: Duration,
    owner_state: &mut OwnerState<'_>,
) -> Outcome<BucketEvent> {
    let mut owner = StoredOwner::read(context).await?;
    check_not_deposed(context, &owner, deployment).await?;
    loop {
        let state = context.state();
        let claimant = Claimant { state: &state, deployment, confirmation: &context.confirmation };
        let claim = match claimant.decide(owner.record.as_ref()) {
            Decision::Blocked(problem) => return Err(problem),
            Decision::Attach { generation, source_generation } => {
                return Ok(BucketEvent::Claimed { generation, source_generation });
            }
            Decision::Claim(claim) => claim,
            Decision::Continue => {
                let Err(problem) = back_up(context, &mut owner, interval, owner_state).await;
                if problem.reason() != ProblemReason::ObjectDamaged {
                    return Err(problem);
                }
                tracing::error!(
                    "the backup is damaged, so the cluster makes a new one: {}",
                    problem.message
                );
                owner.record.as_ref().expect("the cluster is the owner").taken_over_by(deployment)
            }
        };
        if owner.record.is_none() && state.bucket().is_none() {
            check_has_no_backups(context).await?;
        }
        owner.claim(context, claim).await?;
    }
}

/// A later term in this deployment's record usually means that another coordinator has become active.
/// Only if this one still holds its term has the cluster's state gone back.
async fn check_not_deposed(
    context: &JobContext,
    owner: &StoredOwner,
    deployment: &str,
) -> Outcome<()> {
    let term = context.state().position().term.0;
    let has_later_term =
        |record: &OwnerRecord| record.deployment == deployment && record.term > term;
    if !owner.record.as_ref().is_some_and(has_later_term)
        || context.confirm_term_after(context.runtime.now()).await
    {
        return Ok(());
    }
    let message =
        "a later coordinator has written to the bucket, and this one cannot reach its store";
    Err(ObjectStorageProblem::new(ProblemReason::BucketUnavailable, message))
}

/// Runs rounds until the bucket fails or has another owner.
async fn back_up(
    context: &JobContext,
    stored: &mut StoredOwner,
    interval: Duration,
    OwnerState { rounds, janitor, has_probed_store }: &mut OwnerState<'_>,
) -> Outcome<Infallible> {
    let record = stored.record.clone().expect("the cluster is the owner");
    let empty = CatalogReference { generation: record.generation, ..CatalogReference::default() };
    let committed = context.read_catalog(record.catalog.unwrap_or(empty)).await?;
    send_restored_catalog(context, &record).await?;
    context.send(BucketEvent::Committed(committed.clone())).await;
    // The objects may have been copied to another store since the bucket was claimed.
    if !*has_probed_store {
        check_conditional_writes(context).await?;
        *has_probed_store = true;
    }
    let lease = Lease { context, stored, record, renewed_at: Moment::default() };
    let mut owner = Owner { context, lease, committed, backed_up_state: None };
    // This fences the coordinator of an earlier term before any leader acts on the catalog.
    owner.lease.renew().await?;
    context.wait_for_cluster_time().await;
    let mut next_backup = context.runtime.now();
    loop {
        let started_at = context.runtime.now();
        let is_due = started_at >= next_backup;
        if owner.run_round(rounds, is_due).await? {
            next_backup = started_at + interval;
        }
        let backed_up = owner.backed_up_state.as_deref();
        owner.lease.during(janitor.sweep_if_due(&owner.committed, backed_up)).await??;
        let min_pause =
            if rounds.failures < QUICKLY_RETRIED_FAILURES { RETRY_PAUSE } else { interval };
        let next_round =
            next_backup.max(started_at + min_pause).min(started_at + MAX_ROUND_INTERVAL);
        context.runtime.sleep_until(next_round).await;
    }
}

/// Until a restored cluster has a backup of its own, its elections fall back on the one that it restored.
async fn send_restored_catalog(context: &JobContext, record: &OwnerRecord) -> Outcome<()> {
    let restored_time_ms = context.state().restore_state().backup_time_ms;
    let Some(previous) =
        record.previous_catalog.filter(|previous| previous.backup_time_ms == restored_time_ms)
    else {
        return Ok(());
    };
    match context.read_catalog(previous).await {
        Ok(catalog) => context.send(BucketEvent::RestoredCatalog(catalog)).await,
        // The cluster's own backups must go on without it.
        Err(problem) if problem.reason() == ProblemReason::ObjectDamaged => {}
        Err(problem) => return Err(problem),
    }
    Ok(())
}

struct Owner<'a> {
    context: &'a JobContext,
    lease: Lease<'a>,
    committed: CommittedCatalog,
    /// The cluster state of the last complete backup, if this coordinator made it.
    backed_up_state: Option<Arc<ClusterState>>,
}

/// Keeps the owner record fresh, so that a restore elsewhere sees that the cluster is alive.
struct Lease<'a> {
    context: &'a JobContext,
    stored: &'a mut StoredOwner,
    /// The record that the next renewal writes.
    record: OwnerRecord,
    renewed_at: Moment,
}

impl Owner<'_> {
    /// Commits the leaders' progress, and a backup if one is due. Returns whether it committed a backup.
    async fn run_round(&mut self, rounds: &mut Rounds<'_>, is_backup_due: bool) -> Outcome<bool> {
        let context = self.context;
        let mut reference = self.committed.reference;
        let id = BackupObjectId {
            round: reference.id.map_or(1, |id| id.round + 1),
            suffix: context.runtime.random_u64(),
        };
        let round = self.lease.during(rounds.run(&self.committed, id.round, is_backup_due)).await?;
        let mut catalog = Catalog::clone(&self.committed.catalog);
        round.progress.into_iter().for_each(|progress| catalog.record_progress(progress));
        let (mut backed_up_state, mut shortfall) = (None, None);
        match round.backup {
            Some(Ok(Backup { time, state, cuts, objects, omission })) => {
                let metadata = self.store_metadata(id, &state).await?;
                catalog.record_backup(CompletedRound {
                    round: id.round,
                    state: &state,
                    metadata,
                    cuts,
                    objects,
                });
                // A partition that keeps its earlier cut may lack what was committed since then.
                let earlier_time_ms = reference.backup_time_ms.filter(|_| omission.is_some());
                reference.backup_time_ms = earlier_time_ms.or(Some(time.0));
                (backed_up_state, shortfall) = (Some(state), omission);
            }
            Some(Err(cause)) if rounds.failures >= REPORTED_FAILURES => {
                shortfall = Some(format!("no backup completes: {cause}"))
            }
            Some(Err(cause)) => tracing::debug!(cause, "a backup round is not complete"),
            None => {}
        }
        if reference.id.is_none() || catalog != *self.committed.catalog {
            catalog.changed_at_ms = reference.backup_time_ms;
            self.lease
                .during(context.write(&keys::catalog(reference.generation, id), catalog.encode()))
                .await??;
            reference.id = Some(id);
        }
        let record = &mut self.lease.record;
        record.catalog = Some(reference);
        record.position = round.position.map(Into::into).or(record.position);
        record.previous_catalog.take_if(|_| reference.backup_time_ms.is_some());
        self.lease.renew().await?;

        *context.last_success.lock() = context.runtime.now();
        self.committed = CommittedCatalog { reference, catalog: Arc::new(catalog) };
        context.send(BucketEvent::Committed(self.committed.clone())).await;
        if is_backup_due {
            let problem = shortfall
                .map(|message| ObjectStorageProblem::new(ProblemReason::BackupIncomplete, message));
            context.send(BucketEvent::Problem(problem)).await;
        }
        let is_complete = backed_up_state.is_some();
        self.backed_up_state = backed_up_state.or(self.backed_up_state.take());
        Ok(is_complete)
    }

    /// Returns the id of a snapshot of `state`, which is stored as `id` unless the last backup has it.
    async fn store_metadata(
        &mut self,
        id: BackupObjectId,
        state: &Arc<ClusterState>,
    ) -> Outcome<BackupObjectId> {
        if let Some((stored_id, _)) = self.committed.catalog.metadata()
            && self.backed_up_state.as_ref().is_some_and(|last| last.position() == state.position())
        {
            return Ok(stored_id);
        }
        let (context, state) = (self.context, state.clone());
        let bytes =
            context.runtime.run_blocking(move || envelope::METADATA.wrap(&state.encode())).await;
        self.lease
            .during(context.write(&keys::metadata(self.committed.reference.generation, id), bytes))
            .await??;
        Ok(id)
    }
}

impl Lease<'_> {
    async fn renew(&mut self) -> Outcome<()> {
        let state = self.context.state();
        self.record.term = state.position().term.0;
        self.record.format_level = state.format_level().0;
        self.record.renewals += 1;
        self.stored.replace(self.context, self.record.clone()).await?;
        self.renewed_at = self.context.runtime.now();
        Ok(())
    }

    /// Awaits `work`, and renews the record whenever that is due. A failed renewal cancels the work.
    async fn during<T>(&mut self, work: impl Future<Output = T>) -> Outcome<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = self.context.runtime.sleep_until(self.renewed_at + RENEWAL_INTERVAL) => self.renew().await?,
                output = &mut work => return Ok(output),
            }
        }
    }
}
