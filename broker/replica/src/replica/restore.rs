//! Loading records from the bucket, which a leader does before it leads if its partition has a
//! restore point.

use std::task::Poll;

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{AppendError, Log, RemoteHistory};
use millrace_metadata::object_storage::RestorePoint;

use super::{Replica, Role};
use crate::ReplicaError;
use crate::disk_job::Truncation;

impl<W> Replica<W> {
    /// Returns the restore point that this replica must reach, and the epoch in which it will lead.
    pub fn pending_restore(&self) -> Option<(RestorePoint, LeaderEpoch)> {
        let partition = &self.shared.view.partition;
        let point = *partition.restore_point.as_deref()?;
        let is_leader = partition.leader == Some(self.shared.local_broker) && !self.is_closing;
        is_leader.then_some((point, partition.leader_epoch))
    }

    /// Returns the log that is being restored in `epoch`. The result is pending while a job has it.
    pub fn poll_restoring_log(&self, epoch: LeaderEpoch) -> Poll<Result<&Log, ReplicaError>> {
        match &self.role {
            _ if self.pending_restore().is_none_or(|(_, current)| current != epoch) => {
                Poll::Ready(Err(ReplicaError::NotLeader))
            }
            Role::Idle(log) => Poll::Ready(Ok(log)),
            Role::LogDetached => Poll::Pending,
            _ => Poll::Ready(Err(ReplicaError::NotLeader)),
        }
    }

    /// Begins to empty the log, and to start it after `history` or else at offset 0. The result is
    /// pending until that can begin. The caller must check the log's end offset afterwards.
    pub fn poll_restart_for_restore(
        &mut self,
        epoch: LeaderEpoch,
        history: Option<&RemoteHistory>,
    ) -> Poll<Result<(), ReplicaError>> {
        std::task::ready!(self.poll_restoring_log(epoch))?;
        if self.has_running_job() {
            self.interrupt_exclusive_job();
            return Poll::Pending;
        }
        self.start_truncation(match history {
            Some(history) => Truncation::FullyAndStartAfter(Box::new(history.clone())),
            None => Truncation::FullyAndStartAt(Offset(0)),
        });
        Poll::Ready(Ok(()))
    }

    /// Appends batches from the bucket, and deletes the records below `log_start_offset`.
    pub fn handle_restored_batches(
        &mut self,
        epoch: LeaderEpoch,
        batches: &[u8],
        log_start_offset: Offset,
        wall_time: Timestamp,
    ) -> Result<(), ReplicaError> {
        let is_restoring = matches!(self.poll_restoring_log(epoch), Poll::Ready(Ok(_)));
        let log = self.role.log_mut().filter(|_| is_restoring).ok_or(ReplicaError::NotLeader)?;
        let appended = log.append_replicated(batches, wall_time);
        log.advance_log_start_offset(log_start_offset);
        if let Err(error) = &appended {
            self.handle_log_error(error);
        }
        self.schedule_disk_job();
        Ok(appended.map_err(AppendError::Log)?)
    }
}
