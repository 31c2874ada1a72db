//! Opens, rebuilds and deletes the replicas' logs, and repeats what fails for a passing reason.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Offset;
use millrace_log::{Log, LogConfig, LogError, ProducerStateMemory};

use crate::error::Error;
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, ReplicaDirectory, Volume};
use crate::supervisor::Supervisor;

/// The pause after work that found no file descriptor or no space.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_DELETION_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct LogOpener {
    pub(crate) supervisor: Supervisor,
    pub(crate) volume: Arc<Volume>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) producer_state: ProducerStateMemory,
}

impl LogOpener {
    /// Opens a log, which must reach `clean_end_offset` if the last shutdown was clean. Blocks.
    pub(super) fn open(
        &self,
        directory: ReplicaDirectory,
        config: LogConfig,
        clean_end_offset: Option<Offset>,
    ) -> Result<Log, LogError> {
        let path = self.volume.path_of(directory);
        let log = Log::open_with_memory(
            self.disk.disk(),
            path.clone(),
            config,
            self.producer_state.clone(),
        )?;
        // Because of the clean shutdown, the coordinator believes that this replica still has all
        // that it acknowledged.
        match clean_end_offset {
            Some(expected) if expected > log.end_offset() => {
                let reason =
                    format!("it ends at {}, and ended at {expected} at shutdown", log.end_offset());
                Err(LogError::Corrupt { path, reason })
            }
            _ => Ok(log),
        }
    }

    /// Fails if a later release wrote the log. Any other error recurs when the log is opened. Blocks.
    pub(super) fn check_format(&self, directory: ReplicaDirectory) -> Result<(), Error> {
        reject_newer_format(&Log::check_format(self.disk.disk(), self.volume.path_of(directory)))
    }

    /// Opens a sound log that could not be opened or changed for lack of file descriptors or space.
    pub(crate) async fn reopen(
        self: Arc<Self>,
        replica: Arc<LocalReplica>,
        clean_end_offset: Option<Offset>,
    ) {
        self.supervisor.runtime().sleep(RETRY_PAUSE).await;
        let open =
            move |this: &Self, directory, config| this.open(directory, config, clean_end_offset);
        self.provide_log(&replica, open).await;
    }

    /// Replaces a failed log with an empty one, which then copies the leader's. The failed log's
    /// segments are kept until the copy is complete, in case the leader's log is corrupt too.
    pub(crate) async fn rebuild(self: Arc<Self>, replica: Arc<LocalReplica>) {
        tracing::warn!(partition = %replica.id(), "setting the failed replica aside to copy the leader's");
        let move_aside = |this: &Self, directory, config| {
            let path = this.volume.path_of(directory);
            Log::move_to_salvage(this.disk.disk(), path, config, this.producer_state.clone())
        };
        self.provide_log(&replica, move_aside).await;
    }

    /// Gives a replica the log that it waits for, and tries again after each error that is not fatal.
    async fn provide_log(
        self: &Arc<Self>,
        replica: &Arc<LocalReplica>,
        open: impl Fn(&Self, ReplicaDirectory, LogConfig) -> Result<Log, LogError>
        + Copy
        + Send
        + 'static,
    ) {
        let runtime = self.supervisor.runtime();
        loop {
            let config =
                replica.with(|replica| (!replica.is_closed()).then(|| replica.view().log_config()));
            let Some(config) = config else { return };
            let (this, directory) = (self.clone(), replica.directory());
            let log = self.disk.write(move || open(&this, directory, config)).await;
            if let Err(error) = reject_newer_format(&log) {
                return self.supervisor.fail(error);
            }
            let is_final = log.as_ref().err().is_none_or(LogError::is_fatal);
            replica.with(|replica| replica.handle_log_opened(log, runtime.now()));
            if is_final {
                return;
            }
            runtime.sleep(RETRY_PAUSE).await;
        }
    }

    /// Removes a replica's files, and tries again for as long as that fails.
    pub(super) async fn delete(self: Arc<Self>, directory: ReplicaDirectory) {
        let mut pause = RETRY_PAUSE;
        loop {
            let (disk, path) = (self.disk.disk(), self.volume.path_of(directory));
            let delete = move || {
                Log::destroy(&*disk, &path)?;
                // The topic's directory is removed with its last replica.
                _ = path.parent().map(|topic| disk.remove_empty_dir(topic));
                Ok(())
            };
            match self.disk.write(delete).await {
                Ok(()) => return,
                Err(LogError::OutOfDescriptors(_)) => {}
                Err(error) => {
                    if pause == RETRY_PAUSE {
                        tracing::warn!(%error, "cannot remove a deleted replica's files yet");
                    }
                    pause = (pause * 2).min(MAX_DELETION_PAUSE);
                }
            }
            self.supervisor.runtime().sleep(pause).await;
        }
    }
}

/// Data that a later release wrote stops the broker. It is never treated as corruption.
pub(super) fn reject_newer_format<T>(outcome: &Result<T, LogError>) -> Result<(), Error> {
    match outcome {
        Err(error @ LogError::NewerFormat { .. }) => Err(Error::NewerFormat(error.to_string())),
        _ => Ok(()),
    }
}
