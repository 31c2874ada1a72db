//! One coordinator for one leader epoch of its partition: its lock, its timer and its writes.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use millrace_groups::{CoordinatorRecord, GroupContext};
use millrace_ids::{LeaderEpoch, Moment, Offset};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch};
use millrace_metadata::settings::{ClusterSettings, GroupSettings};
use millrace_metadata::{ClusterState, ClusterTime, MetadataPosition};
use millrace_replica::{Acks, Produce};
use millrace_runtime::TaskScope;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::DropGuard;

use super::error::CoordinatorError;
use super::loader::{LoadError, load};
use super::memory_budget::{Charge, StateBudget};
use super::state_machine::{CoordinatorStateMachine, CoordinatorWrite};
use crate::clock::BrokerClock;
use crate::metadata_cache::MetadataCache;
use crate::producer_ids::ProducerIds;
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, FreeSpace};
use crate::supervisor::Supervisor;

/// This is Kafka's `offsets.commit.timeout.ms`. A request also waits this long for its coordinator to load.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Compaction may yet remove a record that cannot be read, so loading is tried again now and then.
const UNREADABLE_PAUSE: Duration = Duration::from_secs(60);
/// This is well within what a replication stream carries.
const MAX_BATCH_BYTES: usize = 128 << 20;

/// Carries out the work that follows a coordinator's write.
pub(crate) trait AfterWriteHandler<M: CoordinatorStateMachine>: Debug + Send + Sync {
    /// Nothing of `work` may leave the broker before `end_offset` is committed. Its tasks belong in `scope`,
    /// which ends when the state machine is unloaded.
    fn handle(
        &self,
        work: M::AfterWrite,
        partition: &Arc<CoordinatorPartition<M>>,
        scope: &TaskScope,
        end_offset: Offset,
    );
}

/// What all of a broker's coordinators of one kind share.
#[derive(Debug)]
pub(crate) struct PartitionContext<M: CoordinatorStateMachine> {
    pub(crate) supervisor: Supervisor,
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) free_space: Arc<FreeSpace>,
    pub(crate) producer_ids: Arc<ProducerIds>,
    pub(crate) budget: Arc<StateBudget>,
    pub(crate) after_write: Box<dyn AfterWriteHandler<M>>,
}

#[derive(Debug)]
pub struct CoordinatorPartition<M: CoordinatorStateMachine> {
    context: Arc<PartitionContext<M>>,
    replica: Arc<LocalReplica>,
    epoch: LeaderEpoch,
    loaded: Mutex<Option<Loaded<M>>>,
    status: watch::Sender<LoadStatus>,
    /// Notified when the timer becomes due sooner, or the state machine must be loaded again.
    changed: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LoadStatus {
    Loading,
    Unreadable,
    /// The state machine is loaded, or another broker has become the coordinator.
    Done,
}

#[derive(Debug)]
struct Loaded<M> {
    machine: M,
    charge: Charge,
    /// These tasks end with this load. The next load may find another state, and resumes what is unfinished itself.
    scope: TaskScope,
    _cancel_scope: DropGuard,
    /// The settings, and the metadata image from which they were resolved.
    settings: (MetadataPosition, GroupSettings),
    /// The log end offset when the state machine was loaded.
    loaded_end_offset: Offset,
    /// The end offset of each key's last write, while that may be uncommitted. Keys are tracked separately,
    /// so that a partition below its minimum ISR still serves the groups that need no write.
    uncommitted: BTreeMap<String, Offset>,
    timer: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The request may write, but it is served even if writes cannot be committed.
    Any,
    /// The request is rejected at once if its write could not be committed, so that it does not block its group.
    Write,
}

impl<M: CoordinatorStateMachine> CoordinatorPartition<M> {
    pub(super) fn new(
        context: Arc<PartitionContext<M>>,
        replica: Arc<LocalReplica>,
        epoch: LeaderEpoch,
    ) -> Arc<Self> {
        let (loaded, status, changed) =
            (Mutex::new(None), watch::Sender::new(LoadStatus::Loading), Notify::new());
        Arc::new(CoordinatorPartition { context, replica, epoch, loaded, status, changed })
    }

    pub fn replica(&self) -> &Arc<LocalReplica> {
        &self.replica
    }

    /// Returns the partition's leader epoch, which is also the coordinator epoch.
    pub(crate) fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    /// Blocks until the request that holds the state machine's lock, if any, has appended its records.
    pub(crate) fn wait_until_unlocked(&self) {
        drop(self.loaded.lock());
    }

    /// Calls `request` on the state machine, and returns its result once the last write for `key` is committed.
    pub async fn request<T>(
        self: &Arc<Self>,
        key: &str,
        access: Access,
        request: impl FnOnce(&mut M, GroupContext<'_>) -> T,
    ) -> Result<T, CoordinatorError> {
        self.wait_until_loaded().await?;
        let (outcome, end_offset) = self.with(key, access, request)?;
        self.wait_for_commit(end_offset).await?;
        Ok(outcome)
    }

    /// Loads the state machine, and fires its timers.
    pub(super) async fn run(self: &Arc<Self>) {
        let runtime = self.context.supervisor.runtime();
        loop {
            let timer = self.loaded.lock().as_ref().map(|loaded| loaded.timer);
            let has_succeeded = match timer {
                None => self.load().await,
                Some(deadline) if deadline > runtime.now() => {
                    _ = runtime.timeout_at(deadline, self.changed.notified()).await;
                    true
                }
                Some(_) => {
                    let producer_ids = &self.context.producer_ids;
                    self.with("", Access::Any, |machine, context| {
                        machine.handle_timer(producer_ids, context)
                    })
                    .is_ok()
                }
            };
            if !has_succeeded {
                runtime.sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Drops the state machine. The requests that are waiting fail with `NotCoordinator`.
    pub(super) fn unload(&self) {
        *self.loaded.lock() = None;
        self.status.send_replace(LoadStatus::Done);
    }

    pub(super) fn is_unreadable(&self) -> bool {
        *self.status.borrow() == LoadStatus::Unreadable
    }

    /// Returns whether the state machine was loaded.
    async fn load(&self) -> bool {
        let (loader, loaded_end_offset) = match load::<M>(
            &self.replica,
            self.epoch,
            &self.context.metadata.image(),
        )
        .await
        {
            Ok(loaded) => loaded,
            Err(LoadError::Unavailable) => return false,
            Err(LoadError::Unreadable { offset, cause }) => {
                tracing::error!(
                    topic = M::TOPIC,
                    partition = self.replica.id().index,
                    %offset,
                    "refusing to load a partition, because {cause}: run the release that wrote it"
                );
                self.status.send_replace(LoadStatus::Unreadable);
                self.context.supervisor.runtime().sleep(UNREADABLE_PAUSE).await;
                return false;
            }
        };
        let image = self.context.metadata.image();
        let settings = ClusterSettings::resolve(image.spec()).groups;
        let context = self.request_context(&image, &settings);
        let (machine, timer) = (M::finish_loading(loader, context), context.now);
        let mut charge = Charge::new(self.context.budget.clone());
        charge.set(machine.size_bytes());
        let scope = self.context.supervisor.child_scope();
        let mut loaded = self.loaded.lock();
        *loaded = Some(Loaded {
            machine,
            charge,
            _cancel_scope: scope.cancel_on_drop(),
            scope,
            settings: (image.position(), settings),
            loaded_end_offset,
            uncommitted: BTreeMap::new(),
            timer,
        });
        self.status.send_replace(LoadStatus::Done);
        true
    }

    pub(crate) async fn wait_until_loaded(&self) -> Result<(), CoordinatorError> {
        let mut status = self.status.subscribe();
        let finished = async { _ = status.wait_for(|status| *status != LoadStatus::Loading).await };
        if self.context.supervisor.runtime().timeout(COMMIT_TIMEOUT, finished).await.is_ok() {
            return if self.is_unreadable() { Err(CoordinatorError::Unreadable) } else { Ok(()) };
        }
        // A leader that is cut off never finishes loading, and must not keep its clients from the next leader.
        match self.replica.with(|replica| replica.serving(Some(self.epoch)).is_ok()) {
            true => Err(CoordinatorError::Loading),
            false => Err(CoordinatorError::NotCoordinator),
        }
    }

    /// Locks the state machine for `request`, and appends what it writes. This is the only way to reach it.
    ///
    /// Also returns the offset that must be committed before a response about `key` may be sent.
    pub(crate) fn with<T>(
        self: &Arc<Self>,
        key: &str,
        access: Access,
        request: impl FnOnce(&mut M, GroupContext<'_>) -> T,
    ) -> Result<(T, Offset), CoordinatorError> {
        let mut slot = self.loaded.lock();
        let loaded = slot.as_mut().ok_or(CoordinatorError::NotCoordinator)?;
        let (high_watermark, has_min_isr) = self.replica.with(|replica| {
            let serving =
                replica.serving(Some(self.epoch)).map_err(|_| CoordinatorError::NotCoordinator)?;
            Ok((serving.high_watermark, replica.check_min_isr().is_ok()))
        })?;
        if access == Access::Write && !(has_min_isr && self.context.free_space.writable_bytes() > 0)
        {
            return Err(CoordinatorError::Uncommitted);
        }
        loaded.uncommitted.retain(|_, end_offset| *end_offset > high_watermark);
        let image = self.context.metadata.image();
        if loaded.settings.0 != image.position() {
            loaded.settings = (image.position(), ClusterSettings::resolve(image.spec()).groups);
        }
        let context = self.request_context(&image, &loaded.settings.1);
        loaded.machine.handle_metadata(context);
        let outcome = request(&mut loaded.machine, context);
        loaded.charge.set(loaded.machine.size_bytes());

        while let Some(CoordinatorWrite { key, producer, records, after_write }) =
            loaded.machine.poll_write()
        {
            if !records.is_empty() {
                let Some(end_offset) = self.append(producer, &records) else {
                    // The state machine is now ahead of its log, so it is loaded again.
                    *slot = None;
                    self.status.send_replace(LoadStatus::Loading);
                    self.changed.notify_one();
                    return Err(CoordinatorError::Uncommitted);
                };
                loaded.uncommitted.insert(key.clone(), end_offset);
            }
            self.context.after_write.handle(
                after_write,
                self,
                &loaded.scope,
                loaded.end_offset_for(&key),
            );
        }
        let timer = loaded.machine.next_timer(context);
        if timer < std::mem::replace(&mut loaded.timer, timer) {
            self.changed.notify_one();
        }
        Ok((outcome, loaded.end_offset_for(key)))
    }

    /// Appends the records as one batch, so that all of them are stored or none. Returns the new end offset.
    fn append(
        &self,
        producer: Option<(i64, i16)>,
        records: &[CoordinatorRecord],
    ) -> Option<Offset> {
        let size_of = |record: &CoordinatorRecord| {
            record.key.len() + record.value.as_ref().map_or(0, Vec::len)
        };
        let size_bytes: usize = records.iter().map(size_of).sum();
        if size_bytes > MAX_BATCH_BYTES {
            // Only the expiry of very many offsets is this large, and that can be done in parts.
            if records.iter().all(|record| record.value.is_none()) {
                let (first, second) = records.split_at(records.len() / 2);
                self.append(producer, first)?;
                return self.append(producer, second);
            }
            tracing::warn!(size_bytes, "a change is too large to store");
            return None;
        }
        let (now, timestamp) = (self.context.clock.now(), self.context.clock.timestamp());
        let mut builder = BatchBuilder::new();
        for CoordinatorRecord { key, value } in records {
            builder.record(timestamp, Some(key), value.as_deref());
        }
        if let Some((id, epoch)) = producer {
            builder.producer(id, epoch, -1).transactional();
        }
        let batch = CheckedBatch::from_builder(&builder);
        // The space is counted, but the write is never rejected: the volume's margin is there for such writes.
        self.context.free_space.try_take(size_bytes);
        let appended = self.replica.with(|replica| {
            replica.serving(Some(self.epoch))?;
            let produce = Produce { batch, acks: Acks::None, deadline: now + COMMIT_TIMEOUT };
            self.context.disk.append(size_bytes, || replica.handle_produce(produce, now, timestamp))
        });
        Some(appended.ok()?.end_offset)
    }

    pub(crate) async fn wait_for_commit(&self, end_offset: Offset) -> Result<(), CoordinatorError> {
        let committed = self.replica.wait_for_commit(self.epoch, end_offset);
        match self.context.supervisor.runtime().timeout(COMMIT_TIMEOUT, committed).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(CoordinatorError::NotCoordinator),
            Err(_) => Err(CoordinatorError::Uncommitted),
        }
    }

    fn request_context<'a>(
        &self,
        image: &'a ClusterState,
        settings: &'a GroupSettings,
    ) -> GroupContext<'a> {
        let ClusterTime { earliest, latest } = self.context.clock.cluster_time();
        let (now, headroom) = (self.context.clock.now(), self.context.budget.headroom());
        GroupContext { now, latest, earliest, headroom, state: image, settings }
    }
}

impl<M> Loaded<M> {
    fn end_offset_for(&self, key: &str) -> Offset {
        self.uncommitted.get(key).copied().unwrap_or(self.loaded_end_offset)
    }
}
