//! Takes the brokers through the four steps of a backup round, which `backup_round.proto` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_backup::coverage::{NotedPartition, RoundCut};
use millrace_backup::proto::{BackupObject, CutReport, Directive, PartitionProgress};
use millrace_coordinator_core::CommittedCatalog;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId, Timestamp};
use millrace_metadata::{BrokerStatus, ClusterState, MetadataPosition};
use millrace_rpc::describe_status;
use millrace_rpc::proto::backup_step_request::Step;
use millrace_rpc::proto::{
    BackupAttempt, BackupStepRequest, BackupStepResponse, CoordinatorHeader, CutBackup,
    FinishBackup, HoldMarkers, PrepareBackup,
};
use tonic::{Code, Status};

use super::context::JobContext;
use crate::broker_client::{BrokerConnection, request_header};

const MIN_HOLD: Duration = Duration::from_millis(100);
const MAX_HOLD: Duration = Duration::from_millis(1600);
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// The last step includes the uploads.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);
/// After this many failures in a row, a backup is made without the leaders that take no part.
const PATIENCE: u32 = 3;

pub(super) struct Rounds<'a> {
    context: &'a JobContext,
    connections: BTreeMap<BrokerEpoch, BrokerConnection>,
    hold_limit: Duration,
    /// A follower of each of these partitions has asked for an upload in the last round.
    wanted_uploads: BTreeSet<PartitionId>,
    /// The number of attempts since the last complete backup.
    pub(super) failures: u32,
}

pub(super) struct Round {
    pub(super) progress: Vec<PartitionProgress>,
    /// A position that a broker has stored, if any has responded.
    pub(super) position: Option<MetadataPosition>,
    /// The backup or the reason why it is not complete, if one was due.
    pub(super) backup: Option<Result<Backup, String>>,
}

pub(super) struct Backup {
    pub(super) time: Timestamp,
    /// The cluster state after the cut.
    pub(super) state: Arc<ClusterState>,
    pub(super) cuts: Vec<CutReport>,
    pub(super) objects: Vec<BackupObject>,
    /// Names a partition whose newest records the backup lacks.
    pub(super) omission: Option<String>,
}

struct Participant {
    broker: BrokerId,
    connection: BrokerConnection,
    header: CoordinatorHeader,
    attempt: BackupAttempt,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(context: &'a JobContext) -> Rounds<'a> {
        let (connections, wanted_uploads) = Default::default();
        Rounds { context, connections, hold_limit: MIN_HOLD, wanted_uploads, failures: 0 }
    }

    pub(super) async fn run(
        &mut self,
        committed: &CommittedCatalog,
        round: u64,
        is_backup_due: bool,
    ) -> Round {
        let state = self.context.state();
        // The first step notes the log start offsets, so the backup has no later deletion.
        let time = self.context.cluster_time();
        let token = self.context.runtime.random_u64();
        let attempt = BackupAttempt { generation: committed.reference.generation, round, token };
        let mut directives = self.directives(committed, &state);
        self.wanted_uploads.clear();
        let invited = self.invite(&state, attempt);
        let preparations = invited.iter().map(|participant| {
            let directives = directives.remove(&participant.broker).unwrap_or_default();
            participant.call(
                Step::Prepare(PrepareBackup { sequence: state.position().sequence.0, directives }),
                STEP_TIMEOUT,
            )
        });
        let responses = join_all(Vec::from_iter(preparations)).await;
        let (mut participants, mut progress) = (Vec::new(), Vec::new());
        for (participant, response) in invited.into_iter().zip(responses) {
            if let Ok(response) = response {
                progress.extend(response.progress);
                self.wanted_uploads
                    .extend(response.wanted_uploads.into_iter().map(PartitionId::from));
                participants.push(participant);
            }
        }
        let position = (!participants.is_empty()).then(|| state.position());
        if !is_backup_due {
            return Round { progress, position, backup: None };
        }
        let backup = self.back_up(committed, &state, &participants, time).await;
        self.failures = if backup.is_ok() { 0 } else { self.failures + 1 };
        if backup.is_ok() {
            self.hold_limit = MIN_HOLD.max(self.hold_limit - self.hold_limit / 64);
        }
        Round { progress, position, backup: Some(backup) }
    }

    fn directives(
        &self,
        committed: &CommittedCatalog,
        state: &ClusterState,
    ) -> BTreeMap<BrokerId, Vec<Directive>> {
        let overdue_round =
            committed.catalog.overdue_round(self.context.limits.tail, self.context.cluster_time());
        let mut directives = BTreeMap::<_, Vec<_>>::new();
        for (id, partition) in state.topics().flat_map(|topic| topic.partitions_by_id()) {
            if let Some(leader) = partition.leader {
                let mut directive = committed.catalog.directive(id, overdue_round);
                directive.must_upload |= self.wanted_uploads.contains(&id);
                directives.entry(leader).or_default().push(directive);
            }
        }
        directives
    }

    fn invite(&mut self, state: &ClusterState, attempt: BackupAttempt) -> Vec<Participant> {
        let mut previous = std::mem::take(&mut self.connections);
        let running = state.brokers().filter(|broker| broker.status != BrokerStatus::Dead);
        let participants = running.map(|broker| {
            let connection = previous
                .remove(&broker.epoch)
                .unwrap_or_else(|| self.context.dialer.dial(broker.peer_address));
            self.connections.insert(broker.epoch, connection.clone());
            let header = request_header(state, broker.id, broker.incarnation);
            Participant { broker: broker.id, connection, header, attempt }
        });
        participants.collect()
    }

    async fn back_up(
        &mut self,
        committed: &CommittedCatalog,
        prepared: &ClusterState,
        participants: &[Participant],
        time: Timestamp,
    ) -> Result<Backup, String> {
        let context = self.context;
        let noted = self.cut(participants).await;
        let (cut_at, state) = (context.runtime.now(), context.state());
        let coverage = noted.and_then(|noted| {
            let is_patient = self.failures < PATIENCE;
            RoundCut { prepared, current: &state, noted, is_patient }.check(&committed.catalog)
        });
        let is_abandoned = coverage.is_err();
        let timeout = if is_abandoned { STEP_TIMEOUT } else { FINISH_TIMEOUT };
        let finished =
            self.call_all(participants, Step::Finish(FinishBackup { is_abandoned }), timeout).await;
        let (omission, responses) = (coverage?, finished?);
        // A broker that took no part may have been elected by another coordinator.
        if participants.len() < state.brokers().count() && !context.confirm_term_after(cut_at).await
        {
            return Err(
                "a broker takes no part, and the coordinator cannot reach its store".to_owned()
            );
        }
        let mut backup = Backup { time, state, cuts: Vec::new(), objects: Vec::new(), omission };
        for response in responses {
            backup.cuts.extend(response.cuts);
            backup.objects.extend(response.objects);
        }
        Ok(backup)
    }

    async fn cut(&mut self, participants: &[Participant]) -> Result<Vec<NotedPartition>, String> {
        let hold = HoldMarkers { limit_ms: self.hold_limit.as_millis() as u32 };
        self.call_all(participants, Step::Hold(hold), STEP_TIMEOUT).await?;
        let cut = |is_for_groups| Step::Cut(CutBackup { is_for_groups });
        self.call_all(participants, cut(true), STEP_TIMEOUT).await?;
        let responses = self.call_all(participants, cut(false), STEP_TIMEOUT).await?;
        let noted = responses.into_iter().flat_map(|response| response.noted).filter_map(|noted| {
            Some(NotedPartition {
                id: noted.partition?.into(),
                leader_epoch: LeaderEpoch(noted.leader_epoch),
                end_offset: Offset(noted.end_offset),
                is_postponed: noted.is_postponed,
            })
        });
        Ok(noted.collect())
    }

    async fn call_all(
        &mut self,
        participants: &[Participant],
        step: Step,
        timeout: Duration,
    ) -> Result<Vec<BackupStepResponse>, String> {
        let calls = participants.iter().map(|participant| participant.call(step.clone(), timeout));
        let responses = participants.iter().zip(join_all(Vec::from_iter(calls)).await);
        let responses = responses.map(|(participant, response)| {
            response.map_err(|status| {
                if status.code() == Code::DeadlineExceeded {
                    self.hold_limit = MAX_HOLD.min(self.hold_limit * 2);
                }
                format!("broker {}: {}", participant.broker, describe_status(&status))
            })
        });
        responses.collect()
    }
}

impl Participant {
    async fn call(&self, step: Step, timeout: Duration) -> Result<BackupStepResponse, Status> {
        let request = BackupStepRequest {
            header: Some(self.header),
            attempt: Some(self.attempt),
            step: Some(step),
        };
        self.connection.clone().back_up(request, timeout).await
    }
}
