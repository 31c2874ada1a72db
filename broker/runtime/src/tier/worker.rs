//! Carries out one partition's steps in the bucket, one at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millrace_bucket::{BucketClient, BucketError};
use millrace_ids::{Moment, Offset};
use millrace_log::PositionJob;
use millrace_metadata::object_storage::Tiering;
use millrace_replica::ReplicaError;
use millrace_tier::{
    CompactionSweep, Entry, Leadership, Manifest, ObjectId, Step, TierLimits, batches_between,
    may_rewrite, next_step,
};

use super::access::BucketAccess;
use super::error::{STALL_REMEDY, TierError};
use super::inheritance::Inheritance;
use super::led_partition::{LedPartition, LedState, Uploaded};
use super::local_reader::read_committed;
use super::manifest_writer::ManifestWriter;
use super::orphans::{MAX_ORPHANS, find_orphans};
use super::segment_writer::{NewObject, SegmentWriter};
use crate::clock::BrokerClock;
use crate::replica::LockedReplica;
use crate::storage::{DiskIo, ReadPriority};
use crate::tier_status::Activity;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// What all partitions' workers and the backup rounds share.
#[derive(Debug)]
pub(crate) struct UploadContext {
    pub(super) access: Arc<BucketAccess>,
    pub(super) clock: Arc<BrokerClock>,
    pub(super) limits: TierLimits,
    pub(super) segments: SegmentWriter,
}

#[derive(Debug)]
pub(super) struct Worker {
    context: Arc<UploadContext>,
    pub(super) led: Arc<LedPartition>,
    writer: ManifestWriter,
    sweep: Option<CompactionSweep>,
    has_inherited_for_followers: bool,
    /// How many bytes of its local segment precede an offset, while the log is compacted this far.
    position: Option<(PositionKey, u64)>,
    /// The records up to this offset were too few for a segment, although more are waiting behind an
    /// open transaction.
    short_offset: Option<Offset>,
    /// The replica was last told this compacted offset.
    announced_compacted_offset: Option<Offset>,
    search_orphans_at: Moment,
    resume_at: Moment,
    pause: Duration,
}

type PositionKey = (Offset, Offset);

#[derive(Debug)]
pub(super) enum Action {
    Load,
    Measure(PositionKey, Box<PositionJob>),
    Take(Step),
    Delete(Vec<ObjectId>),
    SearchOrphans,
}

/// The leadership has ended, or the bucket has changed.
#[derive(Debug)]
pub(super) struct Ended;

impl UploadContext {
    pub(crate) fn new(
        access: Arc<BucketAccess>,
        clock: Arc<BrokerClock>,
        disk: Arc<DiskIo>,
        limits: TierLimits,
    ) -> UploadContext {
        UploadContext {
            access,
            segments: SegmentWriter::new(clock.clone(), disk, limits),
            clock,
            limits,
        }
    }
}

impl Worker {
    pub(super) fn new(context: Arc<UploadContext>, led: Arc<LedPartition>) -> Worker {
        let now = context.clock.now();
        Worker {
            writer: ManifestWriter::new(led.id(), led.generation, led.epoch),
            search_orphans_at: now + 2 * context.limits.deletion_grace,
            context,
            led,
            sweep: None,
            has_inherited_for_followers: false,
            position: None,
            short_offset: None,
            announced_compacted_offset: None,
            resume_at: now,
            pause: FIRST_PAUSE,
        }
    }

    /// Returns what to do next, if anything. This does not wait.
    pub(super) fn plan(&mut self) -> Result<Option<Action>, Ended> {
        let (led, image) = (self.led.clone(), self.context.access.metadata.image());
        let is_same = |url: &str, generation| (url, generation) == (&*led.url, led.generation);
        let bucket = image
            .bucket()
            .filter(|bucket| is_same(bucket.url(), bucket.generation))
            .ok_or(Ended)?;
        if image.partition(led.id()).is_none_or(|partition| partition.leader_epoch > led.epoch) {
            return Err(Ended);
        }
        let has_source = bucket.source_generation.is_some();
        let (state, now) = (led.state(), self.context.clock.now());
        let planned = led.replica.with(|replica| self.plan_step(replica, state, has_source));
        let may_write = state.confirmed.is_some() && now < state.lease_ends_at;
        let Ok(action) = planned else { return Ok(None) };
        if !may_write || now < self.resume_at {
            return Ok(action.filter(|action| matches!(action, Action::Measure(..))));
        }
        // Another generation's backup may still need any object. Deletions go first, since uploads
        // never end.
        if !has_source && self.writer.manifest().is_some() && led.state().uploaded.is_some() {
            let deletable =
                Vec::from_iter(self.writer.deletable(self.context.limits.deletion_grace, now));
            if !deletable.is_empty() {
                return Ok(Some(Action::Delete(deletable)));
            }
            let is_settled = action.as_ref().is_none_or(
                |action| matches!(action, Action::Take(step) if step.finds_manifest_sound()),
            );
            if is_settled && now >= self.search_orphans_at {
                return Ok(Some(Action::SearchOrphans));
            }
        }
        Ok(action)
    }

    /// Asks the planner, and passes on what that shows about the manifest.
    fn plan_step(
        &mut self,
        replica: &mut LockedReplica,
        state: LedState,
        has_source: bool,
    ) -> Result<Option<Action>, ReplicaError> {
        let serving = replica.serving(Some(self.led.epoch))?;
        let (log, view) = (serving.log, replica.view());
        let (now, confirmed) =
            (self.context.clock.cluster_time().earliest, state.confirmed.unwrap_or_default());
        let mut leader = Leadership {
            log,
            epoch: self.led.epoch,
            epoch_start_offset: serving.epoch_start_offset,
            last_stable_offset: log.last_stable_offset(serving.high_watermark),
            settings: &view.settings,
            tiering: view.tiering,
            confirmed: &confirmed,
            has_source,
            has_inherited_for_followers: self.has_inherited_for_followers,
            waiting_bytes: 0,
            required_offset: state.required_offset.max(replica.locally_expired_offset(now)),
            compaction_horizon: replica.compaction_horizon(),
            now,
            limits: &self.context.limits,
        };
        let manifest = self.writer.manifest();
        let confirmed_offset = Offset(confirmed.remote.map_or(0, |remote| remote.end_offset));
        let from = manifest.map_or(confirmed_offset, |manifest| leader.upload_offset(manifest));
        let key = (from, log.durable_compacted_offset());
        let position = match (self.position, log.plan_position(from)) {
            (_, None) => 0,
            (Some((measured, position)), _) if measured == key => position,
            (_, Some(job)) => return Ok(Some(Action::Measure(key, Box::new(job)))),
        };
        leader.waiting_bytes = log.size_of_segments_after(from).saturating_sub(position);
        let is_active = view.tiering == Tiering::Active;
        self.led.state.lock().waiting_bytes = if is_active { leader.waiting_bytes } else { 0 };
        let Some(manifest) = manifest else { return Ok(Some(Action::Load)) };
        // A later leader has written the manifest.
        if manifest.leader_epoch > self.led.epoch {
            return Err(ReplicaError::NotLeader);
        }

        let step = next_step(&leader, manifest, &mut self.sweep);
        let uploaded_offset = self.publish(manifest, &step);
        let tiered_offset =
            uploaded_offset.filter(|_| !has_source).unwrap_or_default().min(confirmed_offset);
        let compacted_offset = uploaded_offset.map_or(Offset(0), |_| manifest.compacted_offset);
        let announced = self.announced_compacted_offset.replace(compacted_offset);
        if announced != Some(compacted_offset) || replica.tiered_offset() != tiered_offset {
            replica.handle_tiered(
                self.led.epoch,
                tiered_offset,
                compacted_offset,
                self.context.clock.now(),
            );
        }
        Ok(match step {
            Step::Idle => None,
            Step::Upload { offsets, is_required: false }
                if Some(offsets.end) == self.short_offset =>
            {
                None
            }
            step => Some(Action::Take(step)),
        })
    }

    /// Tells the backup rounds how far the manifest is known to continue the log, and returns that offset.
    fn publish(&self, manifest: &Manifest, step: &Step) -> Option<Offset> {
        let mut state = self.led.state.lock();
        if step.finds_manifest_sound() {
            let progress = manifest.progress();
            state.uploaded = Some(Uploaded { start_offset: manifest.start_offset, progress });
            state.is_stalled = false;
        } else if matches!(step, Step::Stall(_))
            || state.uploaded_offset() > Some(manifest.end_offset())
        {
            state.uploaded = None;
        }
        state.uploaded_offset()
    }

    /// Carries out an action. After a failure, the worker pauses.
    pub(super) async fn run(&mut self, action: Action) {
        let is_local = matches!(action, Action::Measure(..) | Action::Load);
        let outcome = match self.carry_out(action).await {
            Err(error) if error.is_final() => self.reload_unchanged().await.and(Err(error)),
            outcome => outcome,
        };
        let (access, now) = (&self.context.access, self.context.clock.now());
        match outcome {
            Ok(()) if is_local => {}
            Ok(()) => {
                self.pause = FIRST_PAUSE;
                access.record_outcome(self.led.id(), Activity::Upload, "upload", None);
            }
            Err(error) => {
                let error = match error {
                    TierError::Bucket(BucketError::ConditionFailed) => {
                        TierError::Interrupted(error.to_string())
                    }
                    error => error,
                };
                access.record_outcome(self.led.id(), Activity::Upload, "upload", Some(&error));
                self.led.state.lock().is_stalled |= error.is_final();
                self.resume_at = now + self.pause;
                self.pause = (self.pause * 2).min(LONGEST_PAUSE);
            }
        }
    }

    /// Fails if the stored manifest is not the one that this leader has acted on. What looked like damage
    /// may then be a later leader's deletion, or a manifest that an administrator has just put back.
    async fn reload_unchanged(&mut self) -> Result<(), TierError> {
        let client = self.context.access.client_for(&self.led.url, self.led.generation)?;
        let last_write = |manifest: &Manifest| (manifest.leader_epoch, manifest.sequence);
        let before = self.writer.manifest().map(last_write);
        self.writer.load(&client, self.context.clock.now()).await?;
        if self.writer.manifest().map(last_write) != before {
            return Err(TierError::Interrupted("the manifest has changed".to_owned()));
        }
        Ok(())
    }

    async fn carry_out(&mut self, action: Action) -> Result<(), TierError> {
        let (context, led) = (self.context.clone(), self.led.clone());
        let client = &context.access.client_for(&led.url, led.generation)?;
        match action {
            Action::Load => {
                self.sweep = None;
                self.writer.load(client, context.clock.now()).await
            }
            Action::Measure(key, job) => {
                // An unknown position only overstates what is waiting.
                let position = led.replica.run_read(ReadPriority::Normal, || job.run()).await;
                self.position = Some((key, position.unwrap_or(0)));
                Ok(())
            }
            Action::Delete(objects) => self.writer.delete(client, objects).await,
            Action::SearchOrphans => self.unlist_orphans(client).await,
            Action::Take(step) => {
                let is_for_followers = matches!(step, Step::InheritForFollowers(_));
                if let Some(draft) = self.take_step(client, step).await? {
                    self.writer.store(client, draft, context.clock.now()).await?;
                }
                self.has_inherited_for_followers |= is_for_followers;
                Ok(())
            }
        }
    }

    /// Returns the manifest that results from a step, if that must be stored.
    async fn take_step(
        &mut self,
        client: &BucketClient,
        step: Step,
    ) -> Result<Option<Manifest>, TierError> {
        let (context, led) = (self.context.clone(), self.led.clone());
        let access = &context.access;
        let inheritance = Inheritance { access, led: &led };
        let mut draft = self.manifest().clone();
        match step {
            Step::Idle => return Ok(None),
            Step::Stall(cause) => {
                return Err(TierError::damaged(format!("{cause}. {STALL_REMEDY}")));
            }
            Step::Expire(offset) => {
                let now = context.clock.now();
                led.replica.with(|replica| replica.handle_remote_expiry(led.epoch, offset, now));
                return Ok(None);
            }
            Step::Write(manifest) => draft = manifest,
            Step::Unpack(page) => draft.unpack(page, access.read_page(led.id(), page).await?),
            Step::Pack(indexes) => {
                let page = NewObject::page(
                    &led,
                    access.runtime.random_u64(),
                    &draft.entries[indexes.clone()],
                );
                draft.pack(indexes, page.upload(client, &led).await?);
            }
            Step::Inherit(offsets) => inheritance.append_evicted(&mut draft, offsets).await?,
            Step::InheritForFollowers(offsets) => {
                inheritance.append_agreeing(&mut draft, offsets).await?;
                if draft == *self.manifest() {
                    return Ok(None);
                }
            }
            Step::Upload { offsets, is_required } => {
                return self.upload(client, draft, offsets, is_required).await;
            }
            Step::Rewrite(offsets) => return self.rewrite(client, draft, offsets).await,
        }
        Ok(Some(draft))
    }

    async fn upload(
        &mut self,
        client: &BucketClient,
        mut draft: Manifest,
        offsets: Range<Offset>,
        is_required: bool,
    ) -> Result<Option<Manifest>, TierError> {
        let (context, led) = (self.context.clone(), self.led.clone());
        let (state, segment_bytes) = (led.state(), context.limits.segment_bytes);
        if draft.entries.is_empty() {
            // What is read from now on lacks the records that the log's tombstones have deleted so far.
            // Backup objects may still have some of them.
            let has_cut = state.confirmed.is_some_and(|backup| backup.cut.is_some());
            draft.compacted_offset = led.replica.with(|replica| {
                let log = replica.serving(Some(led.epoch))?.log;
                Ok::<_, ReplicaError>(if has_cut {
                    log.purged_offset()
                } else {
                    log.applied_tombstones_offset()
                })
            })?;
        }
        let _memory = context.segments.reserve(state.waiting_bytes).await;
        let max_bytes = (2 * state.waiting_bytes).clamp(segment_bytes / 16, segment_bytes).max(1);
        let read = read_committed(&led.replica, led.epoch, offsets.clone(), max_bytes).await?;
        if !is_required
            && read.end_offset == offsets.end
            && (read.size_bytes() as u64) < segment_bytes / 2
        {
            self.short_offset = Some(offsets.end);
            self.resume_at = context.clock.now() + FIRST_PAUSE;
            return Ok(None);
        }
        let random = context.access.runtime.random_u64();
        let segment = context.segments.segment(&led, random, offsets.start, read).await?;
        draft.append(segment.upload(client, &led).await?);
        Ok(Some(draft))
    }

    async fn rewrite(
        &mut self,
        client: &BucketClient,
        mut draft: Manifest,
        offsets: Range<Offset>,
    ) -> Result<Option<Manifest>, TierError> {
        let (context, led) = (self.context.clone(), self.led.clone());
        let _memory = context.segments.reserve(context.limits.segment_bytes).await;
        let mut read =
            read_committed(&led.replica, led.epoch, offsets.clone(), context.limits.segment_bytes)
                .await?;
        let confirmed = led.state().confirmed.unwrap_or_default();
        let horizon = led.replica.with(|replica| replica.compaction_horizon());
        if !may_rewrite(&confirmed, horizon) {
            return Err(TierError::Interrupted("another compaction pass has begun".to_owned()));
        }
        // Segments that keep their bounds can be recognized as unchanged.
        let end_offset =
            draft.last_boundary(offsets.start..read.end_offset).unwrap_or(read.end_offset);
        for chunk in &mut read.chunks {
            (*chunk, _) = batches_between(chunk, offsets.start..end_offset, usize::MAX);
        }
        read.end_offset = end_offset;
        let random = context.access.runtime.random_u64();
        let segment = context.segments.segment(&led, random, offsets.start, read).await?;
        let contents =
            |entry: Entry| (entry.base_offset, entry.end_offset, entry.size_bytes, entry.crc);
        if Entry::find(&draft.entries, offsets.start).map(contents) != Some(contents(segment.entry))
        {
            draft.replace(segment.upload(client, &led).await?);
            draft.compaction_horizon = draft.compaction_horizon.max(horizon);
            self.writer.store(client, draft, context.clock.now()).await?;
        }
        self.sweep = self.sweep.map(|sweep| CompactionSweep { next_offset: end_offset, ..sweep });
        Ok(None)
    }

    async fn unlist_orphans(&mut self, client: &BucketClient) -> Result<(), TierError> {
        let (context, mut draft) = (self.context.clone(), self.manifest().clone());
        // A search that keeps failing must not hold up the uploads.
        self.search_orphans_at = context.clock.now() + context.limits.deletion_grace;
        let orphans = find_orphans(&context.access, client, &self.led, &draft).await?;
        let is_last = orphans.objects.len() + orphans.manifests.len() < MAX_ORPHANS;
        if !orphans.objects.is_empty() {
            draft.unlisted.extend(orphans.objects);
            self.writer.store(client, draft, context.clock.now()).await?;
        }
        client.delete(&orphans.manifests).await?;
        if is_last {
            self.search_orphans_at = context.clock.now() + context.limits.sweep_interval;
        }
        Ok(())
    }

    fn manifest(&self) -> &Manifest {
        self.writer.manifest().expect("an action other than loading is planned on a manifest")
    }
}
