//! Brings one leader's log up to its partition's restore point.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, empty_batch};
use millrace_log::{Log, RemoteHistory};
use millrace_metadata::object_storage::RestorePoint;
use millrace_replica::ReplicaError;
use millrace_tier::batches_between;

use super::error::TierError;
use super::reader::{RemoteCompaction, RemoteLog, RemoteRead, RemoteReader};
use crate::clock::BrokerClock;
use crate::coordinator::CoordinatorChannel;
use crate::replica::{LocalReplica, LockedReplica};
use crate::storage::FreeSpace;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What all restored logs share.
#[derive(Debug)]
pub(crate) struct RestoreContext {
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) reader: Arc<RemoteReader>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) free_space: Arc<FreeSpace>,
}

#[derive(Debug)]
pub(super) struct RestoredLog {
    context: Arc<RestoreContext>,
    pub(super) replica: Arc<LocalReplica>,
    pub(super) epoch: LeaderEpoch,
    pub(super) point: RestorePoint,
    /// A compacted topic is loaded whole. Any other leaves its history in the bucket.
    pub(super) is_compacted: bool,
    /// The log has all that it needs below this offset. It is `None` until the log has been prepared.
    next_offset: Option<Offset>,
    /// This is above the restore point's log start offset only if an administrator has given up history.
    log_start_offset: Offset,
}

impl RestoredLog {
    /// Returns `None` unless the replica must load records before it leads.
    pub(super) fn new(
        context: Arc<RestoreContext>,
        replica: Arc<LocalReplica>,
    ) -> Option<RestoredLog> {
        let ((point, epoch), is_compacted) = replica.with(|replica| {
            Some((replica.pending_restore()?, replica.view().settings.compaction.is_some()))
        })?;
        let log_start_offset = Offset(point.log_start_offset);
        Some(RestoredLog {
            context,
            replica,
            epoch,
            point,
            is_compacted,
            next_offset: None,
            log_start_offset,
        })
    }

    pub(super) fn needs(&self, offsets: &Range<Offset>) -> bool {
        let end_offset = Offset(self.point.end_offset);
        self.next_offset.is_some_and(|next| next < offsets.end.min(end_offset))
    }

    /// Keeps or empties the log, and loads what it needs below the tail. This continues where an
    /// earlier call has failed.
    pub(super) async fn load_history(&mut self) -> Result<(), TierError> {
        if self.next_offset.is_none() {
            self.next_offset = Some(self.prepare().await?);
        }
        self.load_segments(Offset(self.point.tail_offset)).await
    }

    /// Appends the batches of a backup object's chunk.
    pub(super) async fn load_chunk(
        &mut self,
        offsets: Range<Offset>,
        batches: &Bytes,
    ) -> Result<(), TierError> {
        let end_offset = offsets.end.min(Offset(self.point.end_offset));
        self.load_segments(offsets.start.min(end_offset)).await?;
        let (batches, _) = batches_between(batches, self.next()..end_offset, usize::MAX);
        self.append_loaded(batches, end_offset).await
    }

    /// Loads what no backup object has had, and begins to flush the log.
    pub(super) async fn complete(&mut self) -> Result<(), TierError> {
        let end_offset = Offset(self.point.end_offset);
        self.load_segments(end_offset).await?;
        // The last records may have been compacted or deleted.
        let (log_end_offset, last_epoch) =
            self.with_log(|log| (log.end_offset(), log.last_epoch())).await?;
        let mut filler = Bytes::new();
        if log_end_offset < end_offset {
            let epoch = LeaderEpoch(self.point.last_epoch).max(last_epoch.unwrap_or_default());
            filler = empty_batch(end_offset + -1, epoch).freeze();
        }
        self.append(&filler, end_offset)?;
        self.replica.with(|replica| replica.handle_checkpoint_due());
        Ok(())
    }

    pub(super) async fn wait_until_flushed(&self) -> Result<(), TierError> {
        let is_flushed = |log: &Log| {
            log.flushed_offset() >= log.end_offset()
                && log.durable_log_start_offset() >= self.log_start_offset
        };
        while !self.with_log(is_flushed).await? {
            self.replica.with(|replica| replica.handle_checkpoint_due());
            self.context.reader.access.runtime.sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the offset from which the log must be continued.
    async fn prepare(&mut self) -> Result<Offset, TierError> {
        let (tail_offset, last_epoch) =
            (Offset(self.point.tail_offset), LeaderEpoch(self.point.last_epoch));
        let (log_epoch, log_end_offset) =
            self.with_log(|log| (log.last_epoch(), log.end_offset())).await?;
        let from = if self.is_compacted { self.log_start_offset } else { tail_offset };
        // Only a log that ends in the same leader epoch is known to be a prefix.
        if log_epoch == Some(last_epoch) && log_end_offset >= from {
            return Ok(log_end_offset);
        }
        let mut history = None;
        if from > self.log_start_offset {
            match self.context.reader.read_state(self.remote_log(from)).await {
                Ok(state) => {
                    history = Some(RemoteHistory {
                        log_start_offset: self.log_start_offset,
                        end_offset: from,
                        state,
                    });
                }
                // The rest of the history may be intact.
                Err(error) => {
                    self.accept_loss(error, self.log_start_offset..self.log_start_offset).await?;
                    history = Some(RemoteHistory::without_state(self.log_start_offset..from));
                }
            }
        }
        let expected_offset = history.as_ref().map_or(Offset(0), |history| history.end_offset);
        if history.is_some() || log_end_offset > Offset(0) {
            self.poll(|replica| replica.poll_restart_for_restore(self.epoch, history.as_ref()))
                .await?;
        }
        if self.with_log(Log::end_offset).await? != expected_offset {
            return Err(TierError::Interrupted("the log could not be emptied".to_owned()));
        }
        Ok(from)
    }

    /// Continues the log up to `below` from remote segments.
    async fn load_segments(&mut self, below: Offset) -> Result<(), TierError> {
        while self.next() < below {
            let offsets = self.next()..below;
            let log = self.remote_log(Offset(self.point.end_offset));
            let read = RemoteRead {
                log,
                offsets: offsets.clone(),
                max_bytes: usize::MAX,
                is_sequential: true,
            };
            let error = match self.context.reader.read(&read).await {
                Ok(read) => {
                    self.check_not_overtaken(read.compaction)?;
                    self.append_loaded(read.batches, read.end_offset).await?;
                    continue;
                }
                Err(error) => error,
            };
            let resume_offset = match error {
                TierError::Damaged { resume_offset: Some(offset), .. }
                | TierError::Deleted(offset) => offset.min(below),
                _ => below,
            };
            // The cluster beside a drill goes on applying retention.
            let is_expired = matches!(error, TierError::Deleted(_))
                && self.context.reader.access.metadata.image().is_read_only();
            if is_expired {
                self.log_start_offset = resume_offset;
                self.next_offset = Some(resume_offset);
            } else {
                self.skip(error, offsets.start..resume_offset).await?;
            }
        }
        Ok(())
    }

    /// Goes on without these offsets if an administrator has confirmed that, and otherwise returns `error`.
    ///
    /// They may have held the abort marker of any open transaction, whose producer's next commit would
    /// then include the aborted records. So abort markers take the first of the offsets.
    async fn skip(&mut self, error: TierError, offsets: Range<Offset>) -> Result<(), TierError> {
        let (open, last_epoch) = self
            .with_log(|log| {
                (Vec::from_iter(log.producers_with_open_transaction()), log.last_epoch())
            })
            .await?;
        let end_offset = Offset(self.point.end_offset);
        let resume_offset = offsets.end.max(offsets.start + open.len() as i64);
        // The aborted transactions may have been committed, so the loss starts where they do.
        let first_offsets = open.iter().filter_map(|producer| producer.transaction_first_offset);
        let first_offset = first_offsets.fold(offsets.start, Offset::min);
        self.accept_loss(error, first_offset..resume_offset.min(end_offset)).await?;
        let (mut batches, mut epoch) = (Vec::new(), last_epoch.unwrap_or_default());
        for (offset, producer) in (offsets.start.0..).map(Offset).zip(open) {
            if offset + 1 >= end_offset {
                epoch = epoch.max(LeaderEpoch(self.point.last_epoch));
            }
            // The present time would mislead lookups by timestamp, and delay retention.
            let marker = producer.abort_marker().to_batch(producer.last_timestamp);
            batches.extend(marker.assign_offsets(offset, epoch));
        }
        self.append(&batches, resume_offset)
    }

    /// Appends batches from the bucket. It skips the first if abort markers have taken some of its offsets.
    async fn append_loaded(
        &mut self,
        mut batches: Bytes,
        next_offset: Offset,
    ) -> Result<(), TierError> {
        if self.point.may_skip_damage
            && let Ok(first) = BatchHeader::parse(&batches)
            && first.base_offset < self.with_log(Log::end_offset).await?
        {
            let error = TierError::damaged("a batch follows a damaged object too closely");
            self.skip(error, self.next()..first.end_offset()).await?;
            (batches, _) = batches_between(&batches, self.next()..next_offset, usize::MAX);
        }
        self.append(&batches, next_offset)
    }

    /// The cluster beside a drill goes on compacting its segments. The drill would then lack the keys
    /// that have a newer record after its backup.
    fn check_not_overtaken(&self, compaction: RemoteCompaction) -> Result<(), TierError> {
        let is_drill = self.context.reader.access.metadata.image().is_read_only();
        let is_overtaken = compaction.horizon > Offset(self.point.tail_offset);
        if is_drill && is_overtaken && !self.point.may_skip_damage {
            let cause = "the bucket's owner has compacted it since this drill's backup was made. \
                         Delete the drill, and start it again";
            return Err(TierError::damaged(cause));
        }
        Ok(())
    }

    /// Returns `error`, unless an administrator lets the restore go on without these offsets.
    async fn accept_loss(&self, error: TierError, offsets: Range<Offset>) -> Result<(), TierError> {
        if !(error.is_final() && self.point.may_skip_damage) {
            return Err(error);
        }
        let partition = self.replica.id();
        tracing::error!(%partition, ?offsets, %error, "restoring without a damaged object, as confirmed");
        if self.context.coordinator.report_lost_records(partition, offsets.start, offsets.end).await
        {
            return Ok(());
        }
        Err(TierError::Interrupted("the coordinator has not stored the loss".to_owned()))
    }

    /// Appends batches, after which the log needs nothing more below `next_offset`.
    fn append(&mut self, batches: &[u8], next_offset: Offset) -> Result<(), TierError> {
        if !self.context.free_space.try_take(batches.len()) {
            return Err(TierError::Interrupted("the volume is full".to_owned()));
        }
        let timestamp = self.context.clock.timestamp();
        self.replica.with(|replica| {
            let append = || {
                replica.handle_restored_batches(
                    self.epoch,
                    batches,
                    self.log_start_offset,
                    timestamp,
                )
            };
            self.context.reader.disk.append(batches.len(), append)
        })?;
        self.next_offset = self.next_offset.max(Some(next_offset));
        Ok(())
    }

    fn next(&self) -> Offset {
        self.next_offset.expect("the log has been prepared")
    }

    fn remote_log(&self, end_offset: Offset) -> RemoteLog {
        let generation = Some(self.point.generation);
        RemoteLog { partition: self.replica.id(), leader_epoch: self.epoch, end_offset, generation }
    }

    async fn with_log<T>(&self, query: impl Fn(&Log) -> T) -> Result<T, TierError> {
        self.poll(|replica| replica.poll_restoring_log(self.epoch).map_ok(&query)).await
    }

    async fn poll<T>(
        &self,
        poll: impl Fn(&mut LockedReplica) -> Poll<Result<T, ReplicaError>>,
    ) -> Result<T, TierError> {
        loop {
            if let Poll::Ready(outcome) = self.replica.with(&poll) {
                return Ok(outcome?);
            }
            self.context.reader.access.runtime.sleep(POLL_INTERVAL).await;
        }
    }
}
