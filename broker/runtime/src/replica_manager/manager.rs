//! Opens, updates, deletes and closes the local replicas as the metadata image changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::{StreamExt, stream};
use millrace_disk::DiskFault;
use millrace_ids::{BrokerEpoch, BrokerId, Offset};
use millrace_journal::Error as JournalError;
use millrace_log::{FlushDepth, LogError};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{ClusterState, DiskCondition};
use millrace_replica::{Brokers, PartitionView, Replica};
use parking_lot::Mutex;

use super::logs::{LogOpener, RETRY_PAUSE, reject_newer_format};
use crate::error::Error;
use crate::replica::{LocalReplica, ReplicaContext, Replicas, TrafficByTopic};
use crate::storage::{CleanShutdown, ReplicaDirectory};
use crate::supervisor::Supervisor;

/// Flushes overlap, because most of each is a wait for the device.
const CONCURRENT_CLOSES: usize = 32;
const CONCURRENT_OPENS: usize = 8;

#[derive(Debug)]
pub(crate) struct ReplicaManager {
    pub(crate) broker_id: BrokerId,
    pub(crate) supervisor: Supervisor,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) context: Arc<ReplicaContext>,
    pub(crate) logs: Arc<LogOpener>,
    pub(crate) traffic: Arc<TrafficByTopic>,
    /// Whether the replicas were last told that the coordinator is unreachable.
    pub(crate) is_coordinator_lost: AtomicBool,
    /// What the replicas were last told about the disk.
    pub(crate) disk_condition: Mutex<DiskCondition>,
}

/// A replica that is assigned to this broker, and whose log is not open yet.
#[derive(Debug)]
pub(crate) struct NewReplica {
    directory: ReplicaDirectory,
    view: PartitionView,
    /// The log's end offset at the last shutdown, if that was clean.
    clean_end_offset: Option<Offset>,
}

impl ReplicaManager {
    /// Prepares to act on `image`, the first that has this process's registration, and returns the
    /// replicas to open. Until now no log was touched, so a volume that the coordinator rejects stays as it was.
    pub(crate) async fn start(
        self: &Arc<Self>,
        image: &Arc<ClusterState>,
        clean_shutdown: Option<CleanShutdown>,
    ) -> Result<Vec<NewReplica>, Error> {
        let deleted = loop {
            let (this, image) = (self.clone(), image.clone());
            match self.context.runtime.run_blocking(move || this.prepare_volume(&image)).await {
                Err(error)
                    if is_out_of_descriptors(&error)
                        && !self.supervisor.halted().is_cancelled() =>
                {
                    self.context.runtime.sleep(RETRY_PAUSE).await;
                }
                outcome => break outcome?,
            }
        };
        for directory in deleted {
            self.supervisor.spawn(self.logs.clone().delete(directory));
        }
        let end_offsets = clean_shutdown.map(|marker| marker.end_offsets).unwrap_or_default();
        let mut new_replicas = self.update_views(&ClusterState::default(), image);
        for replica in &mut new_replicas {
            replica.clean_end_offset = end_offsets.get(&replica.directory).copied();
        }
        Ok(new_replicas)
    }

    /// Checks the logs' formats, removes the clean shutdown marker, and returns the directories to delete. Blocks.
    fn prepare_volume(&self, image: &ClusterState) -> Result<Vec<ReplicaDirectory>, Error> {
        self.logs.volume.discard_corrupt_image();
        let directories = self.logs.volume.replica_directories()?.into_iter();
        let (deleted, kept): (Vec<_>, Vec<_>) =
            directories.partition(|directory| directory.is_deleted(image, self.broker_id));
        kept.into_iter().try_for_each(|directory| self.logs.check_format(directory))?;
        self.logs.volume.remove_clean_shutdown()?;
        Ok(deleted)
    }

    /// Brings the open replicas from `before` to `image`, and returns the replicas to open.
    pub(crate) fn update(&self, before: &ClusterState, image: &ClusterState) -> Vec<NewReplica> {
        let is_unassigned = |replica: &LocalReplica| {
            let assignment = image
                .partition(replica.id())
                .and_then(|partition| partition.assignment(self.broker_id));
            assignment
                .is_none_or(|assignment| assignment.assigned_at != replica.directory().assigned_at)
        };
        for replica in self.replicas.remove_if(is_unassigned) {
            // The replica's role ends now, before a later assignment of the partition can take one.
            _ = replica.with(|replica| replica.poll_close(self.context.runtime.now()));
            let is_deleted = replica.directory().is_deleted(image, self.broker_id);
            let logs = self.logs.clone();
            self.supervisor.spawn(async move {
                replica.close().await;
                if is_deleted {
                    logs.delete(replica.directory()).await;
                }
            });
        }
        self.traffic.forget_deleted(image);
        self.update_views(before, image)
    }

    /// Gives each open replica whose metadata has changed its new view, and returns the replicas to open.
    fn update_views(&self, before: &ClusterState, image: &ClusterState) -> Vec<NewReplica> {
        let mut new_replicas = Vec::new();
        let brokers: Brokers =
            Arc::new(image.brokers().map(|broker| (broker.id, broker.clone())).collect());
        let affects_all = before.spec() != image.spec()
            || before.bucket() != image.bucket()
            || before.brokers().ne(image.brokers());
        for topic in image.topics() {
            let comparable = before.topic(topic.id).filter(|old| {
                !affects_all
                    && old.config == topic.config
                    && old.mirror_origin == topic.mirror_origin
            });
            if comparable.is_some_and(|old| Arc::ptr_eq(old, topic)) {
                continue;
            }
            let mut settings_by_factor = BTreeMap::new();
            let tiering = image.tiering(topic);
            for (id, partition) in topic.partitions_by_id() {
                let Some(assignment) = partition.assignment(self.broker_id) else { continue };
                if comparable.and_then(|old| old.partition(id.index)) == Some(partition) {
                    continue;
                }
                let factor = partition.replication_factor();
                let resolve =
                    || TopicSettings::resolve(&image.spec().config, &topic.config, factor);
                let view = PartitionView {
                    partition: partition.clone(),
                    settings: *settings_by_factor.entry(factor).or_insert_with(resolve),
                    brokers: brokers.clone(),
                    is_mirrored: topic.active_mirror().is_some(),
                    tiering,
                    is_read_only: image.is_read_only(),
                };
                match self.replicas.get(id) {
                    Some(replica) => replica
                        .with(|replica| replica.handle_view(view, self.context.runtime.now())),
                    None => {
                        let directory =
                            ReplicaDirectory { partition: id, assigned_at: assignment.assigned_at };
                        new_replicas.push(NewReplica { directory, view, clean_end_offset: None });
                    }
                }
            }
        }
        new_replicas
    }

    /// Opens several replicas at a time, and returns when none is being opened any more.
    pub(crate) async fn open_all(
        self: &Arc<Self>,
        new_replicas: Vec<NewReplica>,
    ) -> Result<(), Error> {
        let job_count = new_replicas.len().min(CONCURRENT_OPENS);
        let queue = Arc::new(Mutex::new(new_replicas));
        let jobs = (0..job_count).map(|_| {
            let (this, queue) = (self.clone(), queue.clone());
            self.context.runtime.run_blocking(move || {
                let next = || queue.lock().pop();
                std::iter::from_fn(next).try_for_each(|replica| this.open(replica))
            })
        });
        futures::future::join_all(jobs).await.into_iter().collect()
    }

    /// Blocks.
    fn open(
        &self,
        NewReplica { directory, view, clean_end_offset }: NewReplica,
    ) -> Result<(), Error> {
        let log = self.logs.open(directory, view.log_config(), clean_end_offset);
        reject_newer_format(&log)?;
        let must_retry = log.as_ref().is_err_and(|error| !error.is_fatal());
        let replica = Replica::new(
            directory.partition,
            self.broker_id,
            log,
            view,
            self.context.runtime.now(),
        );
        let traffic = self.traffic.counters_for(directory.partition.topic);
        let replica = LocalReplica::new(self.context.clone(), directory, replica, traffic);
        // The replica's first effects cause messages that look it up, so it is registered before them.
        self.replicas.insert(replica.clone());
        replica.with(|replica| {
            replica.handle_coordinator_lost(self.is_coordinator_lost.load(SeqCst));
            replica.handle_disk_condition(*self.disk_condition.lock(), self.context.runtime.now());
        });
        if must_retry {
            self.supervisor.spawn(self.logs.clone().reopen(replica, clean_end_offset));
        }
        Ok(())
    }

    /// Closes and flushes every replica, and writes the clean shutdown marker if none has failed.
    pub(crate) async fn shut_down(&self, epoch: BrokerEpoch) -> Result<(), Error> {
        let closes = Vec::from_iter(
            self.replicas.all().into_iter().map(|replica| self.close_and_flush(replica)),
        );
        let outcomes: Vec<_> =
            stream::iter(closes).buffer_unordered(CONCURRENT_CLOSES).collect().await;
        let end_offsets: Result<Option<BTreeMap<_, _>>, _> = outcomes.into_iter().collect();
        let Some(mut end_offsets) = end_offsets.map_err(Error::Unflushed)? else {
            tracing::warn!("a replica has failed, so this shutdown does not count as clean");
            return Ok(());
        };
        end_offsets.retain(|_, end_offset| *end_offset > Offset(0));
        let marker = CleanShutdown { epoch, end_offsets };
        let (volume, faults) = (self.logs.volume.clone(), self.context.disk.faults().clone());
        let write_marker = move || match volume.write_clean_shutdown(&marker) {
            Err(Error::Journal(error)) if error.is_out_of_space() => {
                faults.release_reserve();
                volume.write_clean_shutdown(&marker)
            }
            outcome => outcome,
        };
        self.context.disk.write(write_marker).await
    }

    /// Returns the log's end offset, or `None` if the replica has failed.
    async fn close_and_flush(
        &self,
        replica: Arc<LocalReplica>,
    ) -> Result<Option<(ReplicaDirectory, Offset)>, LogError> {
        let Some(mut log) = replica.close().await else { return Ok(None) };
        if let Some(job) = log.plan_flush(FlushDepth::Checkpoint) {
            log.finish_flush(self.context.disk.write(|| job.run()).await?);
        }
        Ok(Some((replica.directory(), log.end_offset())))
    }

    /// Tells the replicas whether the coordinator is unreachable. Returns `false` if they knew already.
    pub(crate) fn set_coordinator_lost(&self, is_lost: bool) -> bool {
        if self.is_coordinator_lost.swap(is_lost, SeqCst) == is_lost {
            return false;
        }
        for replica in self.replicas.all() {
            replica.with(|replica| replica.handle_coordinator_lost(is_lost));
        }
        true
    }
}

fn is_out_of_descriptors(error: &Error) -> bool {
    let (Error::Io { cause, .. } | Error::Journal(JournalError::Io { cause, .. })) = error else {
        return false;
    };
    DiskFault::classify(cause) == Some(DiskFault::OutOfDescriptors)
}
