//! Blocking work, planned by a replica and run elsewhere.

use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_ids::Offset;
use millrace_log::{
    FlushDepth, FlushJob, FlushOutcome, Log, LogError, RetentionJob, SalvageRemoval,
};

/// The pause after disk work that failed harmlessly.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct DiskJob(pub(crate) Box<Job>);

#[derive(Debug)]
pub(crate) enum Job {
    Sync(FlushJob),
    Retention(RetentionJob),
    SalvageRemoval(SalvageRemoval),
    /// The log itself travels with this job, so nothing can touch it halfway.
    Cut(Box<Log>, Truncation),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Truncation {
    Truncate(Offset),
    RestartAt(Offset),
}

#[derive(Debug)]
pub struct DiskOutcome(pub(crate) Result<Done, LogError>);

#[derive(Debug)]
pub(crate) enum Done {
    Synced(FlushOutcome),
    Retained,
    SalvageRemoved {
        is_any_left: bool,
    },
    /// It failed harmlessly, as on a full disk, and can be planned again.
    Postponed(LogError),
    /// With the harmless error that prevented it, if one did.
    Cut(Box<Log>, Option<LogError>),
    /// A cut has stopped halfway for want of descriptors or space. Opening the log completes it.
    CutInterrupted(LogError),
}

impl DiskJob {
    /// Blocks: call it under no lock, and on no runtime thread.
    pub fn run(self) -> DiskOutcome {
        DiskOutcome(match *self.0 {
            Job::Sync(job) => job.run().map(Done::Synced).or_else(postpone),
            Job::Retention(job) => job.run().map(|()| Done::Retained).or_else(postpone),
            Job::SalvageRemoval(job) => {
                job.run().map(|is_any_left| Done::SalvageRemoved { is_any_left }).or_else(postpone)
            }
            Job::Cut(mut log, cut) => match cut.apply(&mut log) {
                Err(error) if is_shortage(&error) => Ok(Done::CutInterrupted(error)),
                Err(error) if error.is_fatal() => Err(error),
                outcome => Ok(Done::Cut(log, outcome.err())),
            },
        })
    }
}

fn postpone(error: LogError) -> Result<Done, LogError> {
    if error.is_fatal() { Err(error) } else { Ok(Done::Postponed(error)) }
}

/// Whether the error is fatal to the log in memory only. A sync that finds no space loses data.
fn is_shortage(error: &LogError) -> bool {
    let LogError::Io(failed) = error else { return false };
    match error.fault() {
        Some(DiskFault::OutOfDescriptors) => true,
        Some(DiskFault::Full) => failed.action != "sync",
        Some(DiskFault::Failing) | None => false,
    }
}

impl Truncation {
    fn apply(self, log: &mut Log) -> Result<(), LogError> {
        match self {
            Truncation::Truncate(to) => log.truncate(to)?,
            Truncation::RestartAt(start) => log.truncate_fully_and_start_at(start)?,
        }
        // Or a crash could leave dropped batches and their successors stitched into one log.
        if let Some(job) = log.plan_flush(FlushDepth::Records) {
            log.finish_flush(job.run()?);
        }
        Ok(())
    }
}
