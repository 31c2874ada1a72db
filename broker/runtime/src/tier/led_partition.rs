//! The partitions that this broker leads and has a directive for. Backup rounds and the uploader
//! meet here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_backup::proto::{Directive, PartitionBackup, RemoteProgress};
use millrace_ids::{LeaderEpoch, Moment, Offset, PartitionId};
use millrace_metadata::object_storage::AttachedBucket;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::replica::LocalReplica;

/// A directive lets its leader write to the bucket for this long.
const LEASE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct LedPartitions {
    partitions: Mutex<BTreeMap<PartitionId, Arc<LedPartition>>>,
    /// The uploader has no worker for these yet.
    new: Mutex<Vec<Arc<LedPartition>>>,
    /// The next backup round asks the leaders of these other partitions to upload them.
    pub(super) wanted_uploads: Mutex<BTreeSet<PartitionId>>,
    /// This makes the uploader look at all partitions at once.
    pub(super) has_work: Notify,
    /// This changes whenever the uploader has taken a step.
    pub(super) progress: watch::Sender<()>,
}

/// One leadership of one partition, in one generation of one bucket.
#[derive(Debug)]
pub(super) struct LedPartition {
    pub(super) replica: Arc<LocalReplica>,
    pub(super) epoch: LeaderEpoch,
    pub(super) url: Arc<str>,
    pub(super) generation: u64,
    pub(super) state: Mutex<LedState>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LedState {
    /// This is what the last stored catalog has of the partition. Nothing is written without it.
    pub(super) confirmed: Option<PartitionBackup>,
    pub(super) lease_ends_at: Moment,
    /// The records below this offset must be uploaded, however few they are.
    pub(super) required_offset: Offset,
    /// This is `Some` once the manifest is known to continue the log.
    pub(super) uploaded: Option<Uploaded>,
    /// The log has this many bytes after the manifest's end.
    pub(super) waiting_bytes: u64,
    /// The partition cannot be uploaded until an administrator acts.
    pub(super) is_stalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Uploaded {
    pub(super) start_offset: Offset,
    pub(super) progress: RemoteProgress,
}

impl LedPartitions {
    /// Applies a directive for a partition that `replica` leads in `epoch`.
    pub(super) fn handle_directive(
        &self,
        replica: Arc<LocalReplica>,
        epoch: LeaderEpoch,
        bucket: &AttachedBucket,
        directive: Directive,
        now: Moment,
    ) -> Arc<LedPartition> {
        let mut partitions = self.partitions.lock();
        let (id, generation) = (replica.id(), bucket.generation);
        let is_same = |led: &&Arc<LedPartition>| {
            (led.epoch, led.generation, &*led.url) == (epoch, generation, bucket.url())
                && Arc::ptr_eq(&led.replica, &replica)
        };
        let led = partitions.get(&id).filter(is_same).cloned().unwrap_or_else(|| {
            let (url, state) = (bucket.url().into(), Mutex::default());
            let led = Arc::new(LedPartition { replica, epoch, url, generation, state });
            partitions.insert(id, led.clone());
            self.new.lock().push(led.clone());
            led
        });
        let mut state = led.state.lock();
        state.confirmed = directive.confirmed;
        state.lease_ends_at = now + LEASE;
        if let Some(cut) =
            directive.confirmed.and_then(|backup| backup.cut).filter(|_| directive.must_upload)
        {
            state.required_offset = state.required_offset.max(Offset(cut.end_offset));
        }
        drop(state);
        led
    }

    pub(super) fn get(&self, id: PartitionId) -> Option<Arc<LedPartition>> {
        self.partitions.lock().get(&id).cloned()
    }

    pub(super) fn take_new(&self) -> Vec<Arc<LedPartition>> {
        std::mem::take(&mut *self.new.lock())
    }

    /// Forgets a leadership that has ended.
    pub(super) fn remove(&self, led: &Arc<LedPartition>) {
        let (mut partitions, id) = (self.partitions.lock(), led.replica.id());
        if partitions.get(&id).is_some_and(|current| Arc::ptr_eq(current, led)) {
            partitions.remove(&id);
        }
    }

    /// Returns the bytes that no remote segment has yet, or `None` if no partition has a directive.
    pub(crate) fn waiting_bytes(&self) -> Option<u64> {
        let partitions = self.partitions.lock();
        let sizes = partitions.values().map(|led| led.state.lock().waiting_bytes);
        sizes.reduce(|total, size_bytes| total + size_bytes)
    }
}

impl LedPartition {
    pub(super) fn id(&self) -> PartitionId {
        self.replica.id()
    }

    pub(super) fn state(&self) -> LedState {
        *self.state.lock()
    }

    pub(super) fn require_upload(&self, offset: Offset) {
        let mut state = self.state.lock();
        state.required_offset = state.required_offset.max(offset);
    }
}

impl LedState {
    pub(super) fn uploaded_offset(&self) -> Option<Offset> {
        self.uploaded.map(|uploaded| Offset(uploaded.progress.end_offset))
    }
}
