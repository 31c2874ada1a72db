//! Reads and replaces the owner record, and checks that the store can arbitrate between writers.

use bytes::Bytes;
use millrace_backup::envelope::FormatError;
use millrace_backup::proto::OwnerRecord;
use millrace_backup::{envelope, keys};
use millrace_bucket::{BucketError, Condition, Version};
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};

use super::context::{JobContext, Outcome, cannot, unreadable};

/// The owner record as it was last read or written.
#[derive(Debug)]
pub(super) struct StoredOwner {
    /// `None` if the bucket has no owner.
    pub(super) record: Option<OwnerRecord>,
    version: Option<Version>,
}

impl StoredOwner {
    pub(super) async fn read(context: &JobContext) -> Outcome<StoredOwner> {
        let object = context.client.get(keys::OWNER).await.map_err(cannot("read the bucket"))?;
        let Some(object) = object else { return Ok(StoredOwner { record: None, version: None }) };
        let record: OwnerRecord = envelope::OWNER.decode(&object.bytes).map_err(|error| {
            let mut problem = unreadable(keys::OWNER)(error);
            if error == FormatError::Corrupt {
                problem.message += ". Put an intact version back, or else delete the object";
            }
            problem
        })?;
        record.check_format_level()?;
        Ok(StoredOwner { record: Some(record), version: Some(object.version) })
    }

    /// Replaces the record if nobody else has. After a failure it must be read again.
    pub(super) async fn replace(
        &mut self,
        context: &JobContext,
        record: OwnerRecord,
    ) -> Outcome<()> {
        let (bytes, condition) =
            (envelope::OWNER.encode(&record), Condition::replacing(self.version.clone()));
        let written = context.client.put(keys::OWNER, vec![bytes], condition).await;
        self.version = Some(written.map_err(cannot("write the owner record"))?);
        self.record = Some(record);
        Ok(())
    }

    /// Replaces the record with one that starts a generation.
    pub(super) async fn claim(&mut self, context: &JobContext, record: OwnerRecord) -> Outcome<()> {
        check_conditional_writes(context).await?;
        tracing::info!(record.generation, "claiming the bucket");
        self.replace(context, record).await
    }
}

/// Fails if a bucket without an owner record has backups, which a new owner would delete.
pub(super) async fn check_has_no_backups(context: &JobContext) -> Outcome<()> {
    let is_backup = |key: &str| keys::generation_and_round(key).is_some();
    let backups = context.client.list(keys::BACKUPS, 1, is_backup).await;
    if backups.map_err(cannot("list the bucket"))?.is_empty() {
        return Ok(());
    }
    let message = "the bucket has backups, but no owner record. Put the object \"owner\" back, or choose another URL";
    Err(ObjectStorageProblem::new(ProblemReason::BucketInUse, message))
}

pub(super) async fn check_conditional_writes(context: &JobContext) -> Outcome<()> {
    let failed = cannot("write to the bucket");
    // Some stores derive the version from the contents, so each write has its own.
    let put = |condition| {
        let contents = Bytes::from(context.runtime.random_u64().to_string());
        context.client.put(keys::PROBE, vec![contents], condition)
    };
    let first = put(Condition::None).await.map_err(&failed)?;
    put(Condition::Unchanged(first.clone())).await.map_err(&failed)?;
    let mut is_enforced = true;
    for condition in [Condition::Absent, Condition::Unchanged(first)] {
        match put(condition).await {
            Ok(_) => is_enforced = false,
            Err(BucketError::ConditionFailed) => {}
            Err(error) => return Err(failed(error)),
        }
    }
    context
        .client
        .delete(&[keys::PROBE.to_owned()])
        .await
        .map_err(cannot("delete from the bucket"))?;
    if is_enforced {
        return Ok(());
    }
    let message = "the store ignores the conditions If-Match and If-None-Match on writes, so two \
                   writers could overwrite each other. Upgrade the store, or use another one";
    Err(ObjectStorageProblem::new(ProblemReason::ConditionalWritesIgnored, message))
}
