//! The replica's inputs that concern the bucket: what it has, and what may therefore be evicted.

use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Moment, Offset, Timestamp};
use millrace_metadata::object_storage::Tiering;
use millrace_metadata::settings::TopicSettings;

use super::{Replica, Role};

/// Compaction stays below an offset until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct CompactionGuard(Arc<()>);

impl<W> Replica<W> {
    /// Records, as the leader in `epoch`, how far the bucket is confirmed to reach, and how far it
    /// has been compacted.
    pub fn handle_tiered(
        &mut self,
        epoch: LeaderEpoch,
        tiered_offset: Offset,
        compacted_offset: Offset,
        now: Moment,
    ) {
        if let Role::Leader(leader) = &mut self.role
            && leader.epoch == epoch
        {
            self.shared.tiered_offset = tiered_offset;
            leader.remote_compacted_offset = compacted_offset;
            leader.advance(&mut self.shared, now);
        }
    }

    /// Deletes the records below `offset`, as the leader in `epoch`, because they have expired in
    /// the bucket.
    pub fn handle_remote_expiry(&mut self, epoch: LeaderEpoch, offset: Offset, now: Moment) {
        if let Role::Leader(leader) = &mut self.role
            && leader.epoch == epoch
        {
            leader.log.advance_log_start_offset(offset.min(self.shared.high_watermark));
            leader.advance(&mut self.shared, now);
            self.schedule_disk_job();
        }
    }

    /// Returns the offset below which this replica needs no records on its volume.
    pub fn evictable_offset(&self) -> Offset {
        self.shared.evictable_offset()
    }

    /// Returns the offset below which the bucket is confirmed to have this log's records.
    pub fn tiered_offset(&self) -> Offset {
        self.shared.tiered_offset
    }

    /// Returns the offset below which `local.retention.*` would evict segments if the bucket had them.
    pub fn locally_expired_offset(&self, earliest: Timestamp) -> Offset {
        let TopicSettings { local_retention_age: age, local_retention_bytes: bytes, .. } =
            self.shared.view.settings;
        match self.log() {
            Some(log) if self.shared.view.may_evict() && (age.is_some() || bytes.is_some()) => {
                log.expired_offset(age, bytes, self.shared.high_watermark, earliest)
            }
            _ => Offset(0),
        }
    }

    /// Evicts the segments below `offset` that the bucket has, because the volume is short of space.
    pub fn handle_eviction_due(&mut self, offset: Offset, earliest: Timestamp) {
        self.eviction_due = offset;
        self.handle_retention_due(earliest);
    }

    /// Keeps every later compaction pass from looking beyond `offset`, in place of any earlier limit.
    /// A backup that ends there must not lack a record that a later one has replaced.
    pub fn limit_compaction(&mut self, offset: Offset) -> CompactionGuard {
        let guard = CompactionGuard(Arc::default());
        self.compaction_limit = Some((offset, Arc::downgrade(&guard.0)));
        guard
    }

    /// Returns an offset such that no record at or after it has replaced an earlier one in this log.
    pub fn compaction_horizon(&self) -> Offset {
        match &self.role {
            Role::Leader(leader) => self.compaction_horizon.max(leader.epoch_start_offset),
            _ => Offset(i64::MAX),
        }
    }

    /// Drops the segments that are not wanted on the volume. A round of retention must follow at once.
    pub(super) fn evict(&mut self, earliest: Timestamp) {
        let wanted =
            std::mem::take(&mut self.eviction_due).max(self.locally_expired_offset(earliest));
        let below = wanted.min(self.shared.evictable_offset());
        let Some(log) = self.role.log_mut() else { return };
        log.evict(below);
        if self.shared.view.tiering == Tiering::Discarding && log.has_remote_history() {
            tracing::warn!(partition = %self.shared.id, "giving up the records that only the bucket has");
            log.advance_log_start_offset(log.first_stored_offset());
        }
    }
}
