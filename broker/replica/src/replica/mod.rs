//! The replica, and its changes of role.

mod compaction;
mod following;
mod leading;
mod repair;
mod storage;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::Poll;

use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionId, Timestamp};
use millrace_log::{Log, LogConfig, LogError};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{BrokerRegistration, DiskCondition, Partition};

use crate::follower::Follower;
use crate::leader::Leader;
use crate::{Effect, ReplicaError, ReplicationSession};

/// One broker's copy of one partition. `W` is the caller's handle on a waiting producer.
#[derive(Debug)]
pub struct Replica<W> {
    shared: Shared<W>,
    role: Role<W>,
    /// A higher leader epoch than the view's, shown by a peer, forbids leading.
    highest_epoch_seen: LeaderEpoch,
    disk_busy: bool,
    /// A step of compaction or a repair is running. It goes on beside syncs; all other disk work
    /// waits for it.
    is_compacting: bool,
    /// That step is a repair. A truncation does not interrupt it, since it may need what it finds.
    is_repairing: bool,
    /// The caller is running rounds of repairs.
    is_repair_requested: bool,
    /// The log's end when the replica was first seen in the ISR after a rebuild. Once that much is
    /// synced, nothing of the failed log is needed.
    rejoined_at: Option<Offset>,
    salvage_removal_due: bool,
    disk_resumes: Option<Moment>,
    retention_due: Option<Timestamp>,
    checkpoint_due: bool,
    is_closing: bool,
}

/// What the cluster state says about a partition.
#[derive(Clone, Debug)]
pub struct PartitionView {
    pub partition: Partition,
    pub settings: TopicSettings,
    pub brokers: Brokers,
    /// Only [`Replica::handle_mirror_fetch`] may then add to the log.
    pub is_mirrored: bool,
}

pub type Brokers = Arc<BTreeMap<BrokerId, BrokerRegistration>>;

/// What outlives a role.
#[derive(Debug)]
pub(crate) struct Shared<W> {
    id: PartitionId,
    pub(crate) me: BrokerId,
    pub(crate) view: PartitionView,
    pub(crate) high_watermark: Offset,
    pub(crate) compacted_everywhere: Offset,
    pub(crate) coordinator_lost: bool,
    /// The condition of the volume, which all replicas of this broker share.
    pub(crate) disk_condition: DiskCondition,
    pub(crate) subscriptions: u64,
    /// The leader's high watermark when this subscription first reached it.
    pub(crate) caught_up_at: Option<Offset>,
    timer: Option<Moment>,
    effects: VecDeque<Effect<W>>,
}

#[derive(Debug)]
enum Role<W> {
    Idle(Log),
    Leader(Leader<W>),
    Follower(Follower),
    /// The log is away: being opened, cut or rebuilt.
    Lent,
    /// `stored` once the coordinator has taken the failure in. Before that a proposal may still put
    /// this replica into the in-sync set, on the strength of records that a rebuild would discard.
    Failed {
        stored: bool,
    },
    Closed,
}

impl<W> Replica<W> {
    /// `log` is the outcome of opening the replica's folder: see [`Replica::handle_rebuilt`].
    pub fn new(
        id: PartitionId,
        me: BrokerId,
        log: Result<Log, LogError>,
        view: PartitionView,
        now: Moment,
    ) -> Replica<W> {
        let subscriptions =
            view.partition.assignment(me).map_or(0, ReplicationSession::first_number);
        let shared = Shared {
            id,
            me,
            view,
            high_watermark: Offset(0),
            compacted_everywhere: Offset(0),
            coordinator_lost: false,
            disk_condition: DiskCondition::Healthy,
            subscriptions,
            caught_up_at: None,
            timer: None,
            effects: VecDeque::new(),
        };
        let mut replica = Replica {
            shared,
            role: Role::Lent,
            highest_epoch_seen: LeaderEpoch(0),
            disk_busy: false,
            is_compacting: false,
            is_repairing: false,
            is_repair_requested: false,
            rejoined_at: None,
            salvage_removal_due: false,
            disk_resumes: None,
            retention_due: None,
            checkpoint_due: false,
            is_closing: false,
        };
        replica.handle_rebuilt(log, now);
        replica
    }

    pub fn poll_effect(&mut self) -> Option<Effect<W>> {
        self.shared.effects.pop_front()
    }

    pub fn view(&self) -> &PartitionView {
        &self.shared.view
    }

    /// `None` while the log is away, failed or closed.
    pub fn log(&self) -> Option<&Log> {
        match &self.role {
            Role::Idle(log) => Some(log),
            Role::Leader(leader) => Some(&leader.log),
            Role::Follower(follower) => Some(&follower.log),
            Role::Lent | Role::Failed { .. } | Role::Closed => None,
        }
    }

    /// Whether the view names this replica as the leader, although it has stopped serving.
    pub fn has_stopped_leading(&self) -> bool {
        self.shared.view.partition.leader == Some(self.shared.me) && self.serving(None).is_err()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.role, Role::Failed { .. })
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.role, Role::Closed)
    }

    pub fn handle_view(&mut self, view: PartitionView, now: Moment) {
        self.shared.view = view;
        if let Some(log) = self.role.log_mut() {
            log.set_config(self.shared.view.log_config());
        }
        self.reconsider(now);
    }

    pub fn handle_coordinator_lost(&mut self, lost: bool) {
        self.shared.coordinator_lost = lost;
    }

    pub fn handle_timer(&mut self, now: Moment) {
        self.shared.timer.take_if(|at| *at <= now);
        self.disk_resumes.take_if(|at| *at <= now);
        if let Some(at) = self.disk_resumes {
            self.shared.wake_by(at);
        }
        match &mut self.role {
            Role::Leader(leader) => leader.handle_timer(&mut self.shared, now),
            Role::Follower(follower) => follower.arm(&mut self.shared),
            _ => {}
        }
        self.reconsider(now);
    }

    /// Gives up its role for good. Ready once no [`DiskJob`](crate::DiskJob) is running, with the
    /// log unless that has failed.
    pub fn poll_close(&mut self, now: Moment) -> Poll<Option<Log>> {
        self.is_closing = true;
        self.reconsider(now);
        self.interrupt_compaction();
        if self.disk_busy || self.is_compacting {
            return Poll::Pending;
        }
        let log = self.take_log();
        self.role = Role::Closed;
        Poll::Ready(log)
    }

    /// Takes the role that the view calls for.
    fn reconsider(&mut self, now: Moment) {
        let (shared, partition) = (&self.shared, &self.shared.view.partition);
        let is_current = partition.leader_epoch >= self.highest_epoch_seen;
        let leader = partition.leader.filter(|_| is_current && !self.is_closing);
        match &mut self.role {
            Role::Leader(role)
                if leader == Some(shared.me) && role.epoch == partition.leader_epoch =>
            {
                role.handle_view(&mut self.shared, now);
            }
            Role::Follower(role) if leader.is_some() && !role.is_outdated(shared, now) => {
                role.acknowledge(&mut self.shared);
            }
            // The last copy is never discarded: only a leader elsewhere makes ours dispensable.
            Role::Failed { stored: true } if !self.disk_busy && !self.is_compacting => {
                let me = &shared.me;
                let counted_on = partition.isr.contains(me) || partition.elr.contains(me);
                if leader.is_some() && !counted_on {
                    (self.role, self.rejoined_at) = (Role::Lent, None);
                    self.shared.emit(Effect::Rebuild);
                }
            }
            _ => {
                let Some(log) = self.take_log() else { return };
                self.role = match leader {
                    Some(me) if me == self.shared.me => {
                        Role::Leader(Leader::new(&mut self.shared, log, now))
                    }
                    Some(other) => Role::Follower(Follower::new(&mut self.shared, log, other)),
                    None => Role::Idle(log),
                };
            }
        }
        self.plan_disk();
    }

    /// Ends the role and leaves `Lent` in its place, if the log is here.
    fn take_log(&mut self) -> Option<Log> {
        match mem::replace(&mut self.role, Role::Lent) {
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
            Role::Lent | Role::Failed { .. } | Role::Closed => None,
        }
    }
}

impl PartitionView {
    pub fn log_config(&self) -> LogConfig {
        let TopicSettings { segment_bytes, segment_age, compaction, .. } = self.settings;
        // The segment being written is never compacted.
        let segment_age = compaction.map_or(segment_age, |it| segment_age.min(it.max_lag));
        LogConfig { segment_bytes, segment_age }
    }
}

impl<W> Shared<W> {
    pub(crate) fn emit(&mut self, effect: Effect<W>) {
        self.effects.push_back(effect);
    }

    /// One timer serves all deadlines: whoever is woken too early asks again.
    pub(crate) fn wake_by(&mut self, at: Moment) {
        if self.timer.is_none_or(|armed| at < armed) {
            self.timer = Some(at);
            self.emit(Effect::Timer(at));
        }
    }

    /// How much of its own log this replica vouches for.
    pub(crate) fn acknowledgeable(&self, log: &Log) -> Offset {
        // A move ends by deleting a copy that was on disk long ago, so the new one must be too.
        let owes_sync = self.view.partition.is_new_replica_catching_up(self.me)
            && self.caught_up_at.is_none_or(|at| log.flushed_offset() < at);
        if self.view.settings.flush_every_write || owes_sync {
            log.flushed_offset()
        } else {
            log.end_offset()
        }
    }

    /// A replica that is being filled syncs once, when it has caught up.
    fn wants_sync(&self, log: &Log) -> bool {
        self.acknowledgeable(log) < log.end_offset()
            && (self.view.settings.flush_every_write || self.caught_up_at.is_some())
    }

    pub(crate) fn check_enough_in_sync(&self) -> Result<(), ReplicaError> {
        let (in_sync, minimum) = (self.view.partition.isr.len(), self.view.settings.min_isr);
        if in_sync < minimum {
            return Err(ReplicaError::NotEnoughReplicas { isr_size: in_sync, min_isr: minimum });
        }
        Ok(())
    }
}
