//! A broker's dealings with the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_coordinator_core::{
    BrokerIdentity, BrokerInfo, HealthCheck, HighWatermark, IsrChange, LogEnd, LogQuery,
    MAX_MISSED_CHECKS, RegistrationRequest, Request,
};
use millrace_ids::{BrokerEpoch, ClusterId, Incarnation, PartitionId, Term};
use millrace_metadata::{
    BrokerRegistration, BrokerStatus, ClusterState, Delta, FormatLevel, MetadataPosition,
};

use super::Node;
use crate::coordinator::{self, CALL_TIMEOUT};
use crate::plan::CHECK_INTERVAL;
use crate::runtime::{Queue, dice, ms, now, sleep, timeout};

const REGISTER_AGAIN_AFTER: Duration = Duration::from_secs(2);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub(crate) cluster: Option<ClusterId>,
    pub(crate) term: Term,
    pub(crate) incarnation: Incarnation,
}

pub(crate) enum Push {
    Deltas(Vec<Bytes>),
    Snapshot(Bytes),
}

impl Node {
    pub(crate) fn inspect(&self, with_snapshot: bool) -> BrokerInfo {
        let state = self.state();
        let copy = state.id().map(|_| &state);
        BrokerInfo {
            has_lost_image: false,
            broker: self.id,
            incarnation: self.incarnation,
            address: self.caller.machine.address(),
            cluster: state.id(),
            image_position: copy.map(|it| it.position()),
            snapshot: copy.filter(|_| with_snapshot).cloned(),
            volume: Some(self.volume.id),
            coordinator_lost: self.has_lost_coordinator(),
            since_last_check: self.silence(),
        }
    }

    pub(crate) fn check(
        self: &Rc<Self>,
        envelope: Envelope,
        check: &HealthCheck,
    ) -> Option<Vec<HighWatermark>> {
        self.admit(envelope)?;
        self.last_check.set(Some(now()));
        for it in &check.high_watermarks {
            if let Some(hosted) = self.replica(it.partition) {
                hosted.with(self, |replica| {
                    replica.handle_high_watermark(it.leader_epoch, it.offset)
                });
            }
        }
        let led = self.all_replicas().into_iter().filter_map(|hosted| {
            let (leader_epoch, offset) = hosted.committed.get()?;
            Some(HighWatermark { partition: hosted.id, leader_epoch, offset })
        });
        Some(led.collect())
    }

    /// Returns where the copy stands afterwards.
    pub(crate) async fn accept(
        self: &Rc<Self>,
        envelope: Envelope,
        push: &Push,
    ) -> Option<MetadataPosition> {
        self.changed.until(|| !self.is_storing.get()).await;
        self.admit(envelope)?;
        let before = self.state();
        let Some(state) = advance(&before, push).map(Arc::new) else {
            return Some(before.position());
        };
        self.is_storing.set(true);
        self.on_disk(|| self.volume.copy.replace(state.clone())).await;
        match (self.member_in(&before), self.member_in(&state)) {
            (None, None) => {}
            (None, Some(_)) => {
                self.host(&state, &self.volume.clean_shutdown.take().unwrap_or_default().1)
            }
            (Some(_), Some(_)) => self.host(&state, &BTreeMap::new()),
            (Some(_), None) => self.process.kill(),
        }
        self.state.replace(state.clone());
        self.is_storing.set(false);
        self.changed.notify();
        self.tend_shards();
        Some(state.position())
    }

    pub(crate) async fn describe_logs(
        self: &Rc<Self>,
        envelope: Envelope,
        query: &LogQuery,
    ) -> Option<Vec<LogEnd>> {
        self.admit(envelope)?;
        self.changed.until(|| self.state().position().sequence >= query.sequence).await;
        let mut logs = Vec::new();
        for hosted in query.partitions.iter().filter_map(|&id| self.replica(id)) {
            while hosted.with(self, |it| it.log().is_none() && !it.has_failed()) {
                sleep(ms(5)).await;
            }
            logs.push(hosted.with(self, |replica| LogEnd {
                partition: hosted.id,
                last_epoch: replica.log().and_then(|log| log.last_epoch()),
                end_offset: replica.log().map(|log| log.end_offset()).unwrap_or_default(),
                epoch_ends: replica.log().into_iter().flat_map(|log| log.epoch_ends()).collect(),
                failed: replica.has_failed(),
            }));
        }
        Some(logs)
    }

    /// As on SIGTERM.
    pub(crate) async fn shut_down(self: Rc<Self>) {
        let hand_over = async {
            while self.member().is_some() && !self.report(Request::BeginShutdown).await {
                sleep(ms(100)).await;
            }
        };
        timeout(HAND_OVER_TIMEOUT, hand_over).await;
        if self.is_closing.replace(true) {
            return;
        }
        self.changed.until(|| !self.is_storing.get()).await;
        if let Some(me) = self.member()
            && let Some(ends) = self.close_all().await
        {
            self.on_disk(|| self.volume.clean_shutdown.replace(Some((me.epoch, ends)))).await;
        }
        self.process.kill();
    }

    pub(super) fn has_lost_coordinator(&self) -> bool {
        self.last_check.get().is_none() || self.silence() >= CHECK_INTERVAL * MAX_MISSED_CHECKS
    }

    pub(super) async fn keep_registered(self: Rc<Self>) {
        let clean_epoch = self.volume.clean_shutdown.borrow().as_ref().map(|(epoch, _)| *epoch);
        let broker = BrokerRegistration {
            id: self.id,
            epoch: BrokerEpoch(0),
            incarnation: self.incarnation,
            volume: self.volume.id,
            listeners: Vec::new(),
            peer_address: self.caller.machine.address(),
            rack: None,
            status: BrokerStatus::Live,
            max_format_level: FormatLevel::NEWEST,
        };
        while !self.is_closing.get() {
            let (state, is_member) = (self.state(), self.member().is_some());
            if !is_member || self.silence() >= REGISTER_AGAIN_AFTER {
                let request = Request::Register(RegistrationRequest {
                    has_lost_image: false,
                    broker: broker.clone(),
                    cluster: state.id(),
                    image_position: state.id().map(|_| state.position()),
                    clean_shutdown_epoch: clean_epoch.filter(|_| !is_member),
                });
                coordinator::ask(&self.world, self.caller, &request).await;
            }
            sleep(dice::millis(50..if is_member { 1000 } else { 500 })).await;
        }
    }

    pub(super) async fn send_proposals(self: Rc<Self>) {
        let open =
            |id| self.replica(id)?.with(&self, |replica| replica.pending_isr_change().cloned());
        loop {
            let ids = take_some(&self.proposals).await;
            let sent = Vec::from_iter(ids.into_iter().filter_map(|id| Some((id, open(id)?))));
            let proposals = Vec::from_iter(sent.iter().cloned().map(|(partition, it)| IsrChange {
                partition,
                leader_epoch: it.leader_epoch,
                partition_epoch: it.partition_epoch,
                isr: it.isr,
            }));
            if !proposals.is_empty() {
                self.report(|me| Request::AlterPartition(me, proposals)).await;
                sleep(dice::millis(0..100)).await;
            }
            let unanswered = sent.into_iter().filter(|(id, sent)| open(*id).as_ref() == Some(sent));
            unanswered.for_each(|(id, _)| self.proposals.push(id));
        }
    }

    pub(super) async fn send_failures(self: Rc<Self>) {
        loop {
            let ids = Vec::from_iter(take_some(&self.failures).await);
            let is_stored = self.report(|me| Request::ReportFailedReplicas(me, ids.clone())).await;
            sleep(dice::millis(100..1000)).await;
            for id in ids {
                match self.replica(id).filter(|_| is_stored) {
                    Some(hosted) => hosted.with(&self, |it| it.handle_failure_stored(now())),
                    None => self.failures.push(id),
                }
            }
        }
    }

    /// Whether our copy now shows what the coordinator made of it.
    async fn report(&self, request: impl FnOnce(BrokerIdentity) -> Request) -> bool {
        let Some(request) = self.member().map(request) else { return false };
        let Some(reply) = coordinator::ask(&self.world, self.caller, &request).await else {
            return false;
        };
        let shown = self.changed.until(|| self.state().position().sequence >= reply.sequence);
        timeout(CALL_TIMEOUT, shown).await.is_some()
    }

    fn silence(&self) -> Duration {
        now().since(self.last_check.get().unwrap_or(self.started))
    }

    fn admit(&self, envelope: Envelope) -> Option<()> {
        let state = self.state();
        (envelope.incarnation == self.incarnation
            && state.id().is_none_or(|ours| envelope.cluster == Some(ours))
            && envelope.term >= state.position().term
            && !self.is_closing.get())
        .then_some(())
    }
}

fn advance(copy: &ClusterState, push: &Push) -> Option<ClusterState> {
    match push {
        Push::Snapshot(bytes) => Some(ClusterState::decode(bytes).expect("it is sound"))
            .filter(|it| it.supersedes(copy.position())),
        Push::Deltas(deltas) => deltas.iter().fold(None, |state: Option<ClusterState>, bytes| {
            let delta = Delta::decode(bytes.clone()).expect("it is sound");
            let last = state.as_ref().unwrap_or(copy);
            delta
                .follows(last.position())
                .then(|| last.apply(&delta).expect("it follows"))
                .or(state)
        }),
    }
}

async fn take_some(queue: &Queue<PartitionId>) -> BTreeSet<PartitionId> {
    queue.peek(|_| ()).await;
    queue.take_all().into_iter().collect()
}
