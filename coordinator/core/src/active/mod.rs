//! The coordinator that holds a term.
//!
//! It makes its decisions on a draft of the cluster state. One delta at a time goes to the store,
//! with every decision since the previous delta. No broker or client hears of a decision before its
//! delta is stored.
//!
//! The submodules add methods to [`ActiveCoordinator`], each for one job.

mod bootstrap;
mod describe;
mod overrides;
mod recovering;
mod registration;
mod requests;
mod spec;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, Incarnation, MetadataSequence, Moment, Term, Timestamp};
use millrace_metadata::{
    AgreedTime, BrokerRegistration, Change, ClusterSpec, ClusterState, Delta, FormatLevel,
    MetadataPosition,
};

use crate::admin::mirrors::MirrorReports;
use crate::broker_info::BrokerInfo;
use crate::broker_reports::BrokerReports;
use crate::deleted_topics::DeletedTopics;
use crate::disks::DiskMonitor;
use crate::draft::Draft;
use crate::fencing::Fencing;
use crate::finalization::Finalization;
use crate::health_checker::{BrokerHealth, HealthReport};
use crate::history::MetadataHistory;
use crate::leader_transfers::LeaderTransfers;
use crate::log_election::{LogElections, LogQuery};
use crate::log_end::LogEnd;
use crate::losses::Losses;
use crate::moves::{DiskUsage, MovePlanner};
use crate::object_storage::{BucketEvent, BucketJob, BucketMonitor};
use crate::recovery::Recovery;
use crate::request::{AdminRejection, Rejection, Reply, RequestId, Response};
use crate::returned_volumes::ReturnedVolumes;
use crate::store_writer::{StoreOperation, StoreOutcome, StoreWrite, StoreWriter};

/// The caller must call [`ActiveCoordinator::poll`] at least this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Kafka's default for both `offsets.topic.num.partitions` and `transaction.state.log.num.partitions`.
pub const INTERNAL_TOPIC_PARTITIONS: i32 = 50;
const MAX_WARNINGS: usize = 32;
const STORE_UNREACHABLE: &str = "the coordinator cannot reach its store";

#[derive(Debug)]
pub struct ActiveCoordinator {
    claim: TermClaim,
    phase: Phase,
    store: StoreWriter,
    draft: Draft,
    /// Set while the store is being rebuilt from the brokers. Nothing else is decided meanwhile.
    recovery: Option<Recovery>,
    /// The brokers with empty volumes that wait for the cluster to be bootstrapped, each with the
    /// time of its last request.
    bootstrap_brokers: BTreeMap<BrokerId, (BrokerRegistration, Moment)>,
    /// All declared brokers have waited for the bootstrap together.
    has_seen_empty_volumes: bool,
    /// A broker that has logs but no metadata image while the store is empty too, and the time of
    /// its last request.
    orphaned_broker: Option<(BrokerId, Moment)>,
    /// The registered processes that this term has not heard from yet. If the cluster is a clone,
    /// they are the original's.
    unconfirmed_processes: BTreeSet<Incarnation>,
    returned_volumes: ReturnedVolumes,
    fencing: Fencing,
    broker_reports: BrokerReports,
    /// The agreed time, and this coordinator's skew in milliseconds, at the last health check.
    time: Option<(AgreedTime, i64)>,
    disks: DiskMonitor,
    finalization: Finalization,
    losses: Losses,
    deleted_topics: DeletedTopics,
    log_elections: LogElections,
    leader_transfers: LeaderTransfers,
    moves: MovePlanner,
    mirror_reports: MirrorReports,
    bucket: BucketMonitor,
    /// The replies that wait for a delta to be stored, in the order of their sequence numbers.
    deferred_replies: VecDeque<DeferredReply>,
    /// Each warning is shown once the delta with its sequence number is stored.
    warnings: VecDeque<(MetadataSequence, String)>,
    effects: VecDeque<Effect>,
}

/// The parameters with which a coordinator claims a term.
#[derive(Clone, Debug)]
pub struct TermClaim {
    /// A random id, which is new for each claim.
    pub holder: Incarnation,
    /// A random id, which is used if this term bootstraps the cluster.
    pub cluster: ClusterId,
    pub address: SocketAddr,
    pub check_interval: Duration,
    /// The declared spec, if it is known yet.
    pub spec: Option<ClusterSpec>,
    /// How long every process must support a newer format level before the cluster moves to it.
    /// `None` means never.
    pub finalize_after: Option<Duration>,
    /// The number of partitions with which an internal topic is created. A topic that exists keeps
    /// its number, and brokers read the number from the topic.
    pub internal_topic_partitions: i32,
    /// What an administrator has confirmed about object storage. It is empty if nothing.
    pub confirmation: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The write that starts the term is not stored yet.
    Claiming,
    Holding,
    Resigned,
}

#[derive(Debug)]
struct DeferredReply {
    sequence: MetadataSequence,
    request: RequestId,
    result: Result<Response, Rejection>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "each effect is taken as soon as it is made")]
pub enum Effect {
    /// Write to the store, and pass the result to [`ActiveCoordinator::handle_write`].
    Write(StoreWrite),
    /// Read the store, and pass the result to [`ActiveCoordinator::handle_read`].
    Read,
    /// Check the brokers of this state, and push the state to them. `None` stops both.
    Publish(Option<MetadataHistory>),
    Reply(RequestId, Result<Reply, Rejection>),
    /// Query a broker, and pass its logs to [`ActiveCoordinator::handle_logs`], or none on an error.
    QueryLogs(LogQuery),
    /// Query a broker, and pass the result to [`ActiveCoordinator::handle_disk_usage`].
    QueryDiskUsage(BrokerId),
    /// Fetch a broker's metadata image, and pass any response to
    /// [`ActiveCoordinator::handle_broker_info`].
    Inspect(SocketAddr),
    /// End the previous job on the bucket and discard its events. Start this one, if any, and pass
    /// its events to [`ActiveCoordinator::handle_bucket_event`].
    UseBucket(Option<BucketJob>),
    /// The spec was declared before the cluster state was known, and does not fit that state.
    SpecRejected(AdminRejection),
    /// Another writer has changed the store. This is the last effect. A request that has no reply
    /// yet may still have taken effect.
    Resign,
}

impl ActiveCoordinator {
    /// Claims the term after that of `stored`, which was read after `brokers` were inspected.
    pub fn claim(
        now: Moment,
        stored: Arc<ClusterState>,
        claim: TermClaim,
        brokers: Vec<BrokerInfo>,
    ) -> ActiveCoordinator {
        let term = stored.position().term.next();
        let mut active = ActiveCoordinator {
            phase: Phase::Claiming,
            draft: Draft::new(&stored),
            recovery: None,
            bootstrap_brokers: BTreeMap::new(),
            has_seen_empty_volumes: false,
            orphaned_broker: None,
            unconfirmed_processes: stored.brokers().map(|broker| broker.incarnation).collect(),
            returned_volumes: ReturnedVolumes::default(),
            fencing: Fencing::new(claim.check_interval),
            broker_reports: BrokerReports::default(),
            time: None,
            disks: DiskMonitor::default(),
            finalization: Finalization::new(FormatLevel::NEWEST),
            losses: Losses::new(claim.holder),
            deleted_topics: DeletedTopics::default(),
            log_elections: LogElections::default(),
            leader_transfers: LeaderTransfers::default(),
            moves: MovePlanner::default(),
            mirror_reports: MirrorReports::default(),
            bucket: BucketMonitor::new(claim.confirmation.clone()),
            deferred_replies: VecDeque::new(),
            warnings: VecDeque::new(),
            effects: VecDeque::new(),
            store: StoreWriter::new(now, stored),
            claim,
        };
        for info in brokers {
            active.handle_broker_info(info);
        }
        active.draft.apply(Change::SetCoordinatorAddress(active.claim.address));
        if active.recovery.is_none() {
            active.apply_declared_spec();
        }
        active.write_delta(term);
        active
    }

    /// Limits the level at which this coordinator bootstraps a cluster, and to which it upgrades one.
    pub fn with_max_format_level(self, level: FormatLevel) -> ActiveCoordinator {
        ActiveCoordinator { finalization: Finalization::new(level), ..self }
    }

    /// Returns the position that the state will have once the pending write has succeeded.
    pub fn position(&self) -> MetadataPosition {
        self.store.latest().position()
    }

    pub fn is_store_reachable(&self) -> bool {
        self.store.is_reachable()
    }

    pub fn poll(&mut self, now: Moment) -> Option<Effect> {
        if self.effects.is_empty() && self.phase != Phase::Resigned {
            self.update_bucket_job(now);
            // Decisions are made only between writes. Otherwise an outage of the store would queue
            // up fencing decisions that are out of date by the time it ends.
            if !self.store.has_pending_write() && self.store.is_reachable() {
                self.decide(now);
            }
            match self.store.poll(now) {
                Some(StoreOperation::Read) => self.effects.push_back(Effect::Read),
                Some(StoreOperation::Write(write)) => self.effects.push_back(Effect::Write(write)),
                None => {}
            }
        }
        self.effects.pop_front()
    }

    pub fn handle_report(&mut self, report: HealthReport) {
        for high_watermark in report.high_watermarks.into_values() {
            self.draft.record_high_watermark(high_watermark);
        }
        for (&id, &(epoch, health)) in &report.health {
            if let Some(broker) = self.draft.broker(id)
                && broker.epoch == epoch
                && health == BrokerHealth::Alive
            {
                self.unconfirmed_processes.remove(&broker.incarnation);
            }
        }
        self.fencing.health.extend(report.health);
        self.broker_reports.0.extend(report.brokers.0);
        self.time = report.time.or(self.time);
    }

    /// Records that a standby has checked this coordinator.
    pub fn handle_standby(&mut self, now: Moment) {
        self.fencing.last_standby_check = Some(now);
    }

    /// Records the release of a standby that has checked this coordinator.
    pub fn handle_standby_version(&mut self, now: Moment, version: String, level: FormatLevel) {
        self.finalization.handle_standby(now, self.claim.check_interval, version, level);
    }

    pub fn handle_logs(&mut self, now: Moment, query: &LogQuery, logs: Vec<LogEnd>) {
        self.log_elections.handle_logs(now, query, logs);
    }

    /// `usage` is `None` if the broker did not respond.
    pub fn handle_disk_usage(&mut self, now: Moment, broker: BrokerId, usage: Option<DiskUsage>) {
        self.moves.handle_disk_usage(now, broker, usage);
    }

    pub fn handle_broker_info(&mut self, info: BrokerInfo) {
        self.unconfirmed_processes.remove(&info.incarnation);
        if info.has_unusable_volume(self.store.stored()) {
            return;
        }
        match self.recovery_for(info.image_position) {
            Some(recovery) => recovery.handle_broker_info(info),
            None => self.returned_volumes.handle_broker_info(&info),
        }
    }

    pub fn handle_bucket_event(&mut self, event: BucketEvent) {
        self.bucket.handle_event(event);
    }

    /// `has_succeeded` is false both for a conflict and for a timeout.
    pub fn handle_write(&mut self, now: Moment, has_succeeded: bool) {
        let outcome = self.store.handle_write(now, has_succeeded);
        self.handle_store_outcome(now, outcome);
    }

    /// `position` is `None` if the store could not be read.
    pub fn handle_read(&mut self, now: Moment, position: Option<MetadataPosition>) {
        let outcome = self.store.handle_read(now, position);
        self.handle_store_outcome(now, outcome);
    }

    /// Makes the decisions that follow from health reports and from the passing of time.
    fn decide(&mut self, now: Moment) {
        if self.recovery.is_some() {
            return self.advance_recovery(now);
        }
        assert_eq!(
            self.draft.position(),
            self.store.stored().position(),
            "with no write pending, the draft is based on the stored state"
        );
        self.expire_orphaned_broker(now);
        if self.restore_if_ready(now) {
            return;
        }
        self.fencing.apply(now, &mut self.draft);
        self.disks.apply(now, &self.broker_reports, &mut self.draft);
        self.bucket.apply(now, &self.broker_reports, &mut self.draft);
        let lost = self.log_elections.elect_leaders(now, self.bucket.records(), &mut self.draft);
        let time = self.time_of_day();
        self.losses.record(&mut self.draft, lost, time);
        self.deleted_topics.forget_purged(&self.broker_reports, &self.bucket, &mut self.draft);
        self.finalize_if_due(now);
        self.update_secured_flag();
        self.leader_transfers.apply(now, &mut self.draft);
        self.moves.apply(now, &mut self.draft);
        let usage_queries = self.moves.poll_disk_usage_queries(now);
        self.effects.extend(usage_queries.into_iter().map(Effect::QueryDiskUsage));
        let log_queries = self.log_elections.poll_queries(now, self.store.stored());
        self.effects.extend(log_queries.into_iter().map(Effect::QueryLogs));
        if self.draft.has_changes() {
            self.write_delta(self.draft.position().term);
        }
    }

    fn update_bucket_job(&mut self, now: Moment) {
        let is_published = self.phase == Phase::Holding && self.recovery.is_none();
        if is_published
            && self.bucket.update_job(now, self.store.stored(), self.has_seen_empty_volumes)
        {
            self.effects.push_back(Effect::UseBucket(self.bucket.job().cloned()));
        }
    }

    /// Returns the cluster's time, for display only. It is 0 before the first health check.
    fn time_of_day(&self) -> Timestamp {
        self.time.map_or(Timestamp(0), |(agreed, _)| agreed.time.latest)
    }

    /// Turns the draft's changes into the store's pending write.
    fn write_delta(&mut self, term: Term) {
        let changes = self.draft.take_changes();
        self.store.append(Delta::new(self.draft.position(), term, self.claim.holder, changes));
        self.draft.rebase(self.store.latest());
    }

    fn handle_store_outcome(&mut self, now: Moment, outcome: StoreOutcome) {
        match outcome {
            StoreOutcome::Unchanged => {}
            StoreOutcome::ChangedByOther => {
                self.phase = Phase::Resigned;
                self.effects.push_back(Effect::Resign);
            }
            StoreOutcome::Written => {
                self.phase = Phase::Holding;
                if self.recovery.is_none() {
                    self.publish(now);
                }
            }
        }
    }

    /// Hands the stored state to the brokers, to the callers that wait for it, and to the planners.
    fn publish(&mut self, now: Moment) {
        let stored = self.store.stored().clone();
        assert_eq!(
            stored.position().holder,
            self.claim.holder,
            "only a state of this coordinator's own term is published"
        );
        self.effects.push_back(Effect::Publish(Some(self.store.history().clone())));
        let sequence = stored.position().sequence;
        while let Some(deferred) =
            self.deferred_replies.pop_front_if(|deferred| deferred.sequence <= sequence)
        {
            self.reply(deferred.request, deferred.result);
        }
        self.log_elections.handle_state(now, &stored);
        self.leader_transfers.handle_state(now, &stored);
        self.moves.handle_state(now, &stored);
        self.bucket.handle_state(&stored);
    }

    fn reply(&mut self, request: RequestId, result: Result<Response, Rejection>) {
        let sequence = self.store.stored().position().sequence;
        let reply = result.map(|response| Reply { sequence, response });
        self.effects.push_back(Effect::Reply(request, reply));
    }

    /// Logs a warning, and adds it to the description once the delta `sequence` is stored.
    fn warn(&mut self, sequence: MetadataSequence, warning: String) {
        tracing::warn!("{warning}");
        if self.warnings.len() == MAX_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back((sequence, warning));
    }
}
