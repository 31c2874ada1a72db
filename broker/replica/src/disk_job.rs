//! Blocking disk work, which a replica plans and its caller runs on another thread.

use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_ids::Offset;
use millrace_log::{
    FlushDepth, FlushJob, FlushOutcome, Log, LogError, RemoteHistory, RetentionJob, SalvageRemoval,
};

/// How long a replica waits before it retries disk work that failed with a non-fatal error.
pub(crate) const RETRY_BACKOFF: Duration = Duration::from_secs(1);

/// Blocking work on one replica's log. A replica has at most one such job at a time.
#[derive(Debug)]
pub struct DiskJob(pub(crate) Box<Job>);

#[derive(Debug)]
pub(crate) enum Job {
    Flush(FlushJob),
    Retention(RetentionJob),
    SalvageRemoval(SalvageRemoval),
    /// The job owns the log, so that nothing can use the log while it is half truncated.
    Truncate(Box<Log>, Truncation),
}

/// How a follower removes the records that diverge from its leader's log.
#[derive(Clone, Debug)]
pub(crate) enum Truncation {
    /// Removes the batches that end after this offset.
    To(Offset),
    /// Removes all batches, and starts the empty log at this offset.
    FullyAndStartAt(Offset),
    /// Does the same, but keeps the segments until the leader's log has been copied.
    SalvageAndStartAt(Offset),
    /// Removes all batches, and starts the empty log after the records that the bucket has.
    FullyAndStartAfter(Box<RemoteHistory>),
}

/// The result of a [`DiskJob`], for [`Replica::handle_disk`](crate::Replica::handle_disk).
#[derive(Debug)]
pub struct DiskOutcome(pub(crate) Result<JobResult, LogError>);

#[derive(Debug)]
pub(crate) enum JobResult {
    Flushed(FlushOutcome),
    RetentionApplied,
    SalvageRemoved {
        is_any_left: bool,
    },
    /// The job failed with a non-fatal error, such as a full disk, and can be planned again.
    Postponed(LogError),
    /// The job returns the log. If a non-fatal error prevented the truncation, it returns that too.
    Truncated(Box<Log>, Option<LogError>),
    /// The truncation stopped halfway for lack of file descriptors or disk space. Reopening the log
    /// completes it.
    TruncationInterrupted(LogError),
}

impl DiskJob {
    /// Runs the job. This blocks, so the caller must hold no lock and must not be on a runtime
    /// thread.
    pub fn run(self) -> DiskOutcome {
        DiskOutcome(match *self.0 {
            Job::Flush(job) => job.run().map(JobResult::Flushed).or_else(postpone),
            Job::Retention(job) => {
                job.run().map(|()| JobResult::RetentionApplied).or_else(postpone)
            }
            Job::SalvageRemoval(job) => job
                .run()
                .map(|is_any_left| JobResult::SalvageRemoved { is_any_left })
                .or_else(postpone),
            Job::Truncate(mut log, truncation) => match truncation.apply(&mut log) {
                Err(error) if is_resource_shortage(&error) => {
                    Ok(JobResult::TruncationInterrupted(error))
                }
                Err(error) if error.is_fatal() => Err(error),
                outcome => Ok(JobResult::Truncated(log, outcome.err())),
            },
        })
    }
}

fn postpone(error: LogError) -> Result<JobResult, LogError> {
    if error.is_fatal() { Err(error) } else { Ok(JobResult::Postponed(error)) }
}

/// Whether the error leaves the files intact, although the `Log` in memory is no longer usable. An
/// fsync that runs out of space does not qualify, because it loses data.
fn is_resource_shortage(error: &LogError) -> bool {
    let LogError::Io(failed) = error else { return false };
    match error.fault() {
        Some(DiskFault::OutOfDescriptors) => true,
        Some(DiskFault::Full) => !failed.is_fsync(),
        Some(DiskFault::Failing) | None => false,
    }
}

impl Truncation {
    fn apply(self, log: &mut Log) -> Result<(), LogError> {
        match self {
            Truncation::To(offset) => log.truncate(offset)?,
            Truncation::FullyAndStartAt(offset) => log.truncate_fully_and_start_at(offset)?,
            Truncation::SalvageAndStartAt(offset) => log.salvage_and_start_at(offset)?,
            Truncation::FullyAndStartAfter(history) => {
                log.truncate_fully_and_start_at(Offset(0))?;
                log.start_after(&history)?;
            }
        }
        // Without this flush, a crash could leave a log that mixes truncated batches with the
        // batches that replaced them.
        if let Some(job) = log.plan_flush(FlushDepth::Records) {
            log.finish_flush(job.run()?);
        }
        Ok(())
    }
}
