//! The replica's state, and its transitions between roles.

mod compaction;
mod disk_jobs;
mod following;
mod leading;
mod repair;
mod restore;
mod tiering;

use std::mem;
use std::sync::Weak;
use std::task::Poll;

use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionId, Timestamp};
use millrace_log::{Log, LogError};

pub use self::tiering::CompactionGuard;
use crate::follower::Follower;
use crate::leader::Leader;
use crate::shared_state::SharedState;
use crate::{Effect, PartitionView};

/// One broker's replica of one partition. `W` is the caller's handle for a waiting request.
#[derive(Debug)]
pub struct Replica<W> {
    /// This state is kept across changes of role.
    shared: SharedState<W>,
    /// The role owns the log.
    role: Role<W>,
    /// This is the highest leader epoch that a peer has reported. While it is above the view's
    /// epoch, the replica neither leads nor follows.
    highest_epoch_seen: LeaderEpoch,
    /// This is set from an [`Effect::Disk`] until its outcome arrives.
    ///
    /// Invariant: at most one disk job runs at a time.
    is_disk_job_running: bool,
    /// This compaction step or repair is running. Flushes may run beside it, but retention and
    /// truncation wait for it.
    ///
    /// Invariant: it is `None` while the log is detached or closed.
    exclusive_job: Option<ExclusiveJob>,
    /// This is set while the caller runs rounds of repairs.
    is_repair_requested: bool,
    /// This was the log end offset when the replica was first seen in the ISR after a rebuild. Once
    /// the log is flushed up to it, the salvaged segments are no longer needed.
    rejoined_isr_offset: Option<Offset>,
    /// This is set when the replica should look for salvaged segments to remove.
    is_salvage_removal_due: bool,
    /// After a non-fatal disk error, no disk job starts before this time.
    disk_jobs_resume_at: Option<Moment>,
    /// This is `Some` while a round of retention waits to run. Segments expire by this time.
    retention_due: Option<Timestamp>,
    /// The next round of retention evicts the segments below this offset, because the volume is short
    /// of space.
    eviction_due: Offset,
    /// While its guard exists, no compaction pass starts that looks beyond this offset.
    compaction_limit: Option<(Offset, Weak<()>)>,
    /// No compaction pass of this process has looked beyond this offset.
    compaction_horizon: Offset,
    /// This is set when the next flush must be a checkpoint.
    is_checkpoint_due: bool,
    /// This is set once [`Replica::poll_close`] has been called, and is never cleared.
    is_closing: bool,
}

/// Work that rewrites segments. Only one such job may run on a log at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ExclusiveJob {
    /// A pending truncation interrupts a compaction step.
    Compaction,
    /// A pending truncation waits for a repair, because it may need the corrupt ranges that the
    /// repair finds.
    Repair,
}

#[derive(Debug)]
enum Role<W> {
    /// The replica neither leads nor follows, because it knows no current leader, is closing, or
    /// waits for records from the bucket.
    Idle(Log),
    Leader(Leader<W>),
    Follower(Follower),
    /// The caller or a disk job holds the log, in order to open, truncate or rebuild it.
    LogDetached,
    /// The log has failed. `is_stored` is set once the coordinator has recorded the failure. Until
    /// then a pending ISR change may still add this replica to the ISR, on the basis of records
    /// that a rebuild would discard.
    Failed {
        is_stored: bool,
    },
    Closed,
}

impl<W> Replica<W> {
    /// Creates a replica. `log` is the result of opening its directory, and is treated as in
    /// [`Replica::handle_log_opened`].
    pub fn new(
        id: PartitionId,
        local_broker: BrokerId,
        log: Result<Log, LogError>,
        view: PartitionView,
        now: Moment,
    ) -> Replica<W> {
        let mut replica = Replica {
            shared: SharedState::new(id, local_broker, view),
            role: Role::LogDetached,
            highest_epoch_seen: LeaderEpoch(0),
            is_disk_job_running: false,
            exclusive_job: None,
            is_repair_requested: false,
            rejoined_isr_offset: None,
            is_salvage_removal_due: false,
            disk_jobs_resume_at: None,
            retention_due: None,
            eviction_due: Offset(0),
            compaction_limit: None,
            compaction_horizon: Offset(0),
            is_checkpoint_due: false,
            is_closing: false,
        };
        replica.handle_log_opened(log, now);
        replica
    }

    pub fn poll_effect(&mut self) -> Option<Effect<W>> {
        self.shared.poll_effect()
    }

    pub fn view(&self) -> &PartitionView {
        &self.shared.view
    }

    /// Returns the log, unless it is detached, has failed or is closed.
    pub fn log(&self) -> Option<&Log> {
        match &self.role {
            Role::Idle(log) => Some(log),
            Role::Leader(leader) => Some(&leader.log),
            Role::Follower(follower) => Some(&follower.log),
            Role::LogDetached | Role::Failed { .. } | Role::Closed => None,
        }
    }

    /// Whether the view names this replica as the leader, although the replica does not serve
    /// clients.
    pub fn has_stopped_leading(&self) -> bool {
        self.shared.view.partition.leader == Some(self.shared.local_broker)
            && self.shared.view.partition.restore_point.is_none()
            && self.serving(None).is_err()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.role, Role::Failed { .. })
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.role, Role::Closed)
    }

    pub fn handle_view(&mut self, view: PartitionView, now: Moment) {
        // The bucket may be emptied or replaced before tiering resumes.
        if view.tiering != self.shared.view.tiering {
            self.shared.tiered_offset = Offset(0);
        }
        self.shared.view = view;
        if let Some(log) = self.role.log_mut() {
            log.set_config(self.shared.view.log_config());
        }
        self.update_role(now);
    }

    pub fn handle_coordinator_lost(&mut self, lost: bool) {
        self.shared.is_coordinator_lost = lost;
    }

    pub fn handle_timer(&mut self, now: Moment) {
        self.shared.handle_timer(now);
        self.disk_jobs_resume_at.take_if(|deadline| *deadline <= now);
        if let Some(deadline) = self.disk_jobs_resume_at {
            self.shared.wake_by(deadline);
        }
        match &mut self.role {
            Role::Leader(leader) => leader.handle_timer(&mut self.shared, now),
            Role::Follower(follower) => follower.schedule_resume(&mut self.shared),
            _ => {}
        }
        self.update_role(now);
    }

    /// Ends the replica's role permanently. The result is ready once no disk job, compaction step
    /// or repair is running. It holds the log, unless the log has failed.
    pub fn poll_close(&mut self, now: Moment) -> Poll<Option<Log>> {
        self.is_closing = true;
        self.update_role(now);
        self.interrupt_exclusive_job();
        if self.has_running_job() {
            return Poll::Pending;
        }
        let log = self.take_log();
        self.role = Role::Closed;
        Poll::Ready(log)
    }

    /// Switches to the role that the view requires, or updates the current role.
    fn update_role(&mut self, now: Moment) {
        let shared = &self.shared;
        let partition = &shared.view.partition;
        let has_running_job = self.has_running_job();
        let is_current = partition.leader_epoch >= self.highest_epoch_seen;
        let may_have_role = is_current && !self.is_closing && partition.restore_point.is_none();
        let leader = partition.leader.filter(|_| may_have_role);
        match &mut self.role {
            Role::Leader(role)
                if leader == Some(shared.local_broker) && role.epoch == partition.leader_epoch =>
            {
                role.handle_view(&mut self.shared, now);
            }
            Role::Follower(role) if leader.is_some() && !role.is_outdated(shared, now) => {
                role.acknowledge(&mut self.shared);
            }
            // The last copy of a log is never discarded. A failed log is rebuilt only when another
            // replica leads, and this one is in neither the ISR nor the eligible leader replicas
            // (ELR).
            Role::Failed { is_stored: true } if !has_running_job => {
                let is_electable = partition.isr.contains(&shared.local_broker)
                    || partition.elr.contains(&shared.local_broker);
                if leader.is_some() && !is_electable {
                    self.role = Role::LogDetached;
                    self.rejoined_isr_offset = None;
                    self.shared.emit(Effect::Rebuild);
                }
            }
            _ => {
                let Some(log) = self.take_log() else { return };
                self.role = match leader {
                    Some(broker) if broker == self.shared.local_broker => {
                        Role::Leader(Leader::new(&mut self.shared, log, now))
                    }
                    Some(other) => Role::Follower(Follower::new(&mut self.shared, log, other)),
                    None => Role::Idle(log),
                };
            }
        }
        self.schedule_disk_job();
    }

    fn has_running_job(&self) -> bool {
        self.is_disk_job_running || self.exclusive_job.is_some()
    }

    fn begin_exclusive_job(&mut self, job: ExclusiveJob) {
        assert_eq!(self.exclusive_job, None, "{job:?} starts while another exclusive job runs");
        self.exclusive_job = Some(job);
    }

    /// Panics if the replica's own state is inconsistent. No input from a client, a peer, the
    /// coordinator or a disk can make it so.
    fn check_invariants(&self) {
        if let Some(log) = self.log() {
            assert!(
                self.shared.high_watermark <= log.end_offset(),
                "the high watermark {} of {} is above its log end offset {}",
                self.shared.high_watermark,
                self.shared.id,
                log.end_offset()
            );
        }
        match &self.role {
            Role::Leader(leader) => leader.check_invariants(&self.shared),
            Role::Follower(follower) => follower.check_invariants(&self.shared),
            Role::LogDetached => {
                assert_eq!(self.exclusive_job, None, "a job rewrites a detached log")
            }
            Role::Closed => assert!(!self.has_running_job(), "a job runs on a closed log"),
            Role::Idle(_) | Role::Failed { .. } => {}
        }
    }

    /// Ends the current role and returns its log, which leaves the role `LogDetached`. If the role has no
    /// log, nothing changes.
    fn take_log(&mut self) -> Option<Log> {
        match mem::replace(&mut self.role, Role::LogDetached) {
            Role::Idle(log) => Some(log),
            Role::Leader(leader) => Some(leader.resign(&mut self.shared)),
            Role::Follower(follower) => Some(follower.leave(&mut self.shared)),
            without_log => {
                self.role = without_log;
                None
            }
        }
    }
}

impl<W> Role<W> {
    fn log_mut(&mut self) -> Option<&mut Log> {
        match self {
            Role::Idle(log) => Some(log),
            Role::Leader(leader) => Some(&mut leader.log),
            Role::Follower(follower) => Some(&mut follower.log),
            Role::LogDetached | Role::Failed { .. } | Role::Closed => None,
        }
    }
}
