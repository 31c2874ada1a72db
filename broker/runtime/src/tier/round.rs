//! This broker's part of a backup round. `backup_round.proto` describes the four steps.

use std::sync::Arc;
use std::time::Duration;

use millrace_backup::partition_id;
use millrace_backup::proto::{CutReport, PartitionProgress, RemoteProgress};
use millrace_ids::{MetadataSequence, Offset};
use millrace_metadata::object_storage::{BucketMode, Tiering};
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use millrace_replica::{CompactionGuard, ReplicaError};
use millrace_rpc::proto::backup_step_request::Step;
use millrace_rpc::proto::backup_step_response::NotedPartition;
use millrace_rpc::proto::{BackupAttempt, BackupStepRequest, BackupStepResponse, PrepareBackup};
use millrace_tier::{CutPlan, NotedOffsets, first_backlog_bytes, plan_cut};
use parking_lot::Mutex;
use tonic::Status;

use super::backup_writer::BackupWriter;
use super::error::TierError;
use super::led_partition::{LedPartition, LedPartitions, LedState};
use super::worker::UploadContext;
use crate::replica::Replicas;
use crate::supervisor::Supervisor;
use crate::transactions::{MarkerHold, TransactionCoordinators};

const METADATA_TIMEOUT: Duration = Duration::from_secs(2);
/// A round whose last step has not arrived by this time after its hold is dropped.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// The coordinator waits for the last step twice as long as this.
const SLOW_BACKUP: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub(crate) struct BackupRounds {
    pub(crate) supervisor: Supervisor,
    pub(crate) context: Arc<UploadContext>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) partitions: Arc<LedPartitions>,
    pub(crate) hold: Arc<MarkerHold>,
    pub(crate) transaction_coordinators: Arc<TransactionCoordinators>,
    pub(crate) current: Arc<Mutex<Option<Round>>>,
}

#[derive(Debug)]
pub(crate) struct Round {
    attempt: BackupAttempt,
    url: String,
    has_source: bool,
    members: Vec<Member>,
}

/// One partition of a round.
#[derive(Debug)]
struct Member {
    led: Arc<LedPartition>,
    kind: MemberKind,
    offsets: NotedOffsets,
    /// This is `None` until all of `offsets` have been noted.
    role: Option<MemberRole>,
}

/// A round cuts the partitions in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MemberKind {
    TransactionState,
    GroupOffsets,
    Records,
}

#[derive(Debug)]
enum MemberRole {
    /// The round waits for the uploader if that has a segment's worth or more to upload.
    Included {
        has_backlog: bool,
        _compaction: Option<CompactionGuard>,
    },
    Postponed,
    /// The topic is not backed up.
    Excluded,
}

impl BackupRounds {
    pub(crate) async fn serve(
        &self,
        request: BackupStepRequest,
    ) -> Result<BackupStepResponse, Status> {
        self.context.access.metadata.check_coordinator(request.header.as_ref())?;
        let (attempt, step) = request
            .attempt
            .zip(request.step)
            .ok_or_else(|| Status::invalid_argument("the request has no step"))?;
        let take_round = || {
            let round = self.current.lock().take_if(|round| round.attempt == attempt);
            round.ok_or_else(|| Status::aborted("the broker is not part of this round"))
        };
        let (round, response) = match step {
            Step::Prepare(prepare) => self.prepare(attempt, prepare).await?,
            Step::Hold(hold) => {
                let limit = Duration::from_millis(hold.limit_ms.into());
                (self.hold(take_round()?, limit), BackupStepResponse::default())
            }
            Step::Cut(cut) if cut.is_for_groups => {
                let mut round = take_round()?;
                self.note_all(&mut round, MemberKind::GroupOffsets);
                (round, BackupStepResponse::default())
            }
            Step::Cut(_) => self.cut(take_round()?),
            Step::Finish(finish) => {
                let has_held = self.hold.release(attempt.token);
                let round = take_round()?;
                if finish.is_abandoned {
                    return Ok(BackupStepResponse::default());
                } else if !has_held {
                    return Err(Status::deadline_exceeded(
                        "its hold on transaction markers expired",
                    ));
                }
                return self
                    .finish(round)
                    .await
                    .map_err(|error| Status::unavailable(error.to_string()));
            }
        };
        *self.current.lock() = Some(round);
        Ok(response)
    }

    async fn prepare(
        &self,
        attempt: BackupAttempt,
        PrepareBackup { sequence, directives }: PrepareBackup,
    ) -> Result<(Round, BackupStepResponse), Status> {
        let (runtime, metadata) = (self.supervisor.runtime(), &self.context.access.metadata);
        _ = runtime
            .timeout(METADATA_TIMEOUT, metadata.wait_for_sequence(MetadataSequence(sequence)))
            .await;
        let image = metadata.image();
        let is_current = image.position().sequence.0 >= sequence;
        let bucket = image.bucket().filter(|bucket| {
            is_current
                && bucket.generation == attempt.generation
                && bucket.mode() == BucketMode::ReadWrite
        });
        let bucket =
            bucket.ok_or_else(|| Status::unavailable("its metadata is not the coordinator's"))?;
        let (mut members, mut progress) = (Vec::new(), Vec::new());
        for directive in directives {
            tokio::task::consume_budget().await;
            let id = partition_id(directive.partition);
            let Some(replica) = self.replicas.get(id) else { continue };
            let leading = replica.with(|replica| {
                replica
                    .serving(None)
                    .map(|serving| (serving.leader_epoch, serving.log_start_offset()))
            });
            let Ok((epoch, log_start_offset)) = leading else { continue };
            let led =
                self.partitions.handle_directive(replica, epoch, bucket, directive, runtime.now());
            progress.push(PartitionProgress {
                partition: directive.partition,
                leader_epoch: epoch.0,
                log_start_offset: log_start_offset.0,
                remote: reported_progress(&led, &led.state()),
            });
            let offsets = NotedOffsets { log_start_offset, ..NotedOffsets::default() };
            let kind = match image.topic(id.topic).map(|topic| &*topic.name) {
                Some(TRANSACTIONS_TOPIC) => MemberKind::TransactionState,
                Some(OFFSETS_TOPIC) => MemberKind::GroupOffsets,
                _ => MemberKind::Records,
            };
            members.push(Member { led, kind, offsets, role: None });
        }
        self.partitions.has_work.notify_one();
        let (url, has_source) = (bucket.url().to_owned(), bucket.source_generation.is_some());
        let wanted_uploads = std::mem::take(&mut *self.partitions.wanted_uploads.lock());
        let wanted_uploads = wanted_uploads.into_iter().map(Into::into).collect();
        let response =
            BackupStepResponse { progress, wanted_uploads, ..BackupStepResponse::default() };
        Ok((Round { attempt, url, has_source, members }, response))
    }

    fn hold(&self, mut round: Round, limit: Duration) -> Round {
        let attempt = round.attempt;
        self.hold.begin(attempt.token, limit);
        // A transaction that was completed without regard to the hold must be inside the cut.
        for coordinator in self.transaction_coordinators.all() {
            coordinator.wait_until_unlocked();
        }
        self.note_all(&mut round, MemberKind::TransactionState);
        let (current, expired) =
            (self.current.clone(), self.supervisor.runtime().sleep(limit + ABANDONED_AFTER));
        self.supervisor.spawn(async move {
            expired.await;
            current.lock().take_if(|round| round.attempt == attempt);
        });
        round
    }

    fn cut(&self, mut round: Round) -> (Round, BackupStepResponse) {
        self.note_all(&mut round, MemberKind::Records);
        let mut noted = Vec::new();
        for member in &round.members {
            noted.extend(member.role.as_ref().map(|role| NotedPartition {
                partition: Some(member.led.id().into()),
                leader_epoch: member.led.epoch.0,
                end_offset: member.offsets.end_offset.0,
                is_postponed: matches!(role, MemberRole::Postponed),
            }));
        }
        (round, BackupStepResponse { noted, ..BackupStepResponse::default() })
    }

    fn note_all(&self, round: &mut Round, kind: MemberKind) {
        for member in round.members.iter_mut().filter(|member| member.kind == kind) {
            _ = self.note(member);
        }
    }

    /// Notes where the backup of a partition ends. This fails while its high watermark is unknown.
    fn note(&self, member: &mut Member) -> Result<(), ReplicaError> {
        let (state, limits) = (member.led.state(), &self.context.limits);
        member.led.replica.with(|replica| {
            let serving = replica.serving(Some(member.led.epoch))?;
            let (log, high_watermark) = (serving.log, serving.latest_offset()?);
            // A transaction coordinator acts on its records before they are committed.
            let end_offset = if member.kind == MemberKind::TransactionState {
                log.end_offset()
            } else {
                high_watermark
            };
            member.offsets.end_offset = end_offset;
            member.offsets.last_stable_offset = log.last_stable_offset(high_watermark);
            let waiting_bytes = match state.uploaded {
                Some(_) => state.waiting_bytes,
                None => state.waiting_bytes.max(if state.confirmed.is_none() {
                    log.size_bytes()
                } else {
                    0
                }),
            };
            let is_new = state.confirmed.is_none_or(|backup| backup.cut.is_none());
            let lacks_history = log.has_remote_history() && state.uploaded.is_none();
            let is_far_behind = || {
                first_backlog_bytes(log, member.offsets, state.confirmed.as_ref(), waiting_bytes)
                    > limits.max_first_backlog_bytes()
            };
            let is_compacted = replica.view().settings.compaction.is_some();
            member.role = Some(if replica.view().tiering != Tiering::Active {
                MemberRole::Excluded
            } else if is_new && (lacks_history || is_far_behind()) {
                MemberRole::Postponed
            } else {
                MemberRole::Included {
                    has_backlog: waiting_bytes >= limits.segment_bytes,
                    _compaction: is_compacted
                        .then(|| replica.limit_compaction(member.offsets.last_stable_offset)),
                }
            });
            Ok(())
        })
    }

    async fn finish(&self, mut round: Round) -> Result<BackupStepResponse, TierError> {
        round.members.retain(|member| member.role.is_some());
        for member in
            round.members.iter().filter(|member| member.kind == MemberKind::TransactionState)
        {
            member.led.replica.wait_for_commit(member.led.epoch, member.offsets.end_offset).await?;
        }
        self.wait_for_uploads(&round).await?;
        let client = self.context.access.client_for(&round.url, round.attempt.generation)?;
        let mut writer = BackupWriter::new(&self.context, client, round.attempt);
        let mut cuts = Vec::new();
        let runtime = self.supervisor.runtime();
        let mut slow_at = Some(runtime.now() + SLOW_BACKUP);
        for (index, member) in round.members.iter().enumerate() {
            if slow_at.take_if(|slow_at| runtime.now() >= *slow_at).is_some() {
                self.require_uploads(&round.members[index..]);
            }
            let state = member.led.state();
            let mut report = CutReport {
                partition: Some(member.led.id().into()),
                log_start_offset: member.offsets.log_start_offset.0,
                remote: reported_progress(&member.led, &state),
                ..CutReport::default()
            };
            if let Some(MemberRole::Included { .. }) = member.role {
                let CutPlan { log_start_offset, cut, is_restarted, missing } =
                    member.plan(&state)?;
                writer.add(&member.led, missing).await?;
                report = CutReport {
                    log_start_offset: log_start_offset.0,
                    cut: Some(cut),
                    is_restarted,
                    ..report
                };
            }
            cuts.push(report);
            tokio::task::consume_budget().await;
        }
        Ok(BackupStepResponse {
            cuts,
            objects: writer.finish().await?,
            ..BackupStepResponse::default()
        })
    }

    /// Has the uploader take the larger tails of a round that may not end in time. The next round would
    /// start the backup objects again and fail in the same way, but remote segments stay.
    fn require_uploads(&self, members: &[Member]) {
        let min_bytes = self.context.limits.segment_bytes / 256;
        for member in members {
            let state = member.led.state();
            let cut = state.confirmed.and_then(|backup| backup.cut);
            let has_new_records =
                cut.is_none_or(|cut| Offset(cut.end_offset) < member.offsets.end_offset);
            if has_new_records && state.waiting_bytes >= min_bytes {
                member.led.require_upload(member.offsets.last_stable_offset);
            }
        }
        self.partitions.has_work.notify_one();
    }

    /// Lets the uploader take the backlogs, which backup objects would only duplicate.
    ///
    /// The first backup of a generation ends the use of its source. So every manifest must first reach
    /// as far as any follower may have evicted.
    async fn wait_for_uploads(&self, round: &Round) -> Result<(), TierError> {
        let mut awaited = Vec::new();
        for member in &round.members {
            let offset = match member.role {
                Some(MemberRole::Included { has_backlog, .. })
                    if has_backlog || round.has_source =>
                {
                    member.offsets.last_stable_offset
                }
                Some(MemberRole::Excluded) if round.has_source => Offset(0),
                _ => continue,
            };
            member.led.require_upload(offset);
            awaited.push((&member.led, offset));
        }
        let mut progress = self.partitions.progress.subscribe();
        self.partitions.has_work.notify_one();
        for (led, offset) in awaited {
            loop {
                let state = led.state();
                let (log_start_offset, has_gap) = led.replica.with(|replica| {
                    let log = replica.serving(Some(led.epoch))?.log;
                    let confirmed_start =
                        state.confirmed.map(|backup| Offset(backup.log_start_offset));
                    let next_offset = state.uploaded_offset().max(confirmed_start);
                    let has_gap =
                        !log.has_remote_history() && next_offset < Some(log.first_stored_offset());
                    Ok::<_, ReplicaError>((log.log_start_offset(), has_gap))
                })?;
                let is_done = state
                    .uploaded_offset()
                    .is_some_and(|uploaded| uploaded.max(log_start_offset) >= offset);
                let is_blocked = state.confirmed.is_none() || state.is_stalled;
                if is_blocked && round.has_source && !is_done {
                    let label = self.context.access.label(led.id());
                    return Err(TierError::Interrupted(format!("{label} is not uploaded yet")));
                }
                // An upload that follows a gap needs this round to be completed first.
                if is_done || is_blocked || has_gap {
                    break;
                }
                _ = progress.changed().await;
            }
        }
        Ok(())
    }
}

impl Member {
    fn plan(&self, state: &LedState) -> Result<CutPlan, TierError> {
        self.led.replica.with(|replica| {
            let log = replica.serving(Some(self.led.epoch))?.log;
            let plan_from = |start_offset: Offset| {
                let log_start_offset = self.offsets.log_start_offset.max(start_offset);
                let offsets = NotedOffsets { log_start_offset, ..self.offsets };
                plan_cut(log, offsets, state.confirmed.as_ref(), state.uploaded_offset())
            };
            let plan =
                plan_from(state.uploaded.map_or(Offset(0), |uploaded| uploaded.start_offset));
            let first_stored_offset = log.first_stored_offset();
            if plan.missing.is_empty() || plan.missing.start >= first_stored_offset {
                return Ok(plan);
            }
            // A group's commit after the cut may have allowed a DeleteRecords request. The restored
            // group would then lack those records. Retention depends on no commit.
            if log.has_remote_history() || log.requested_log_start_offset() >= first_stored_offset {
                return Err(TierError::Interrupted(
                    "records have left the volume since the round began".to_owned(),
                ));
            }
            Ok(plan_from(first_stored_offset))
        })
    }
}

/// Reports history that is to be discarded as gone already. It leaves the manifest only once a catalog
/// has confirmed that, so no restore expects it.
fn reported_progress(led: &LedPartition, state: &LedState) -> Option<RemoteProgress> {
    let progress = state.uploaded?.progress;
    if led.replica.with(|replica| replica.view().tiering) != Tiering::Discarding {
        return Some(progress);
    }
    Some(RemoteProgress { end_offset: 0, last_epoch: -1, size_bytes: 0, ..progress })
}
