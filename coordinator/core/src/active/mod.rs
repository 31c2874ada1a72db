//! The coordinator that holds a term.
//!
//! Decisions are made on a draft. One delta at a time goes to the store, holding all that was
//! decided since the one before, and nothing leaves here until the delta behind it has landed.

mod access;
mod alterations;
mod consent;
mod describe;
mod fencing;
mod mirrors;
mod new_topics;
mod reassignments;
mod recovering;
mod registration;
mod replicas;
mod requests;
mod spec;
mod topics;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fencing::Fencing;
use millrace_ids::{BrokerId, ClusterId, Incarnation, MetadataSequence, Moment, Term, Timestamp};
use millrace_metadata::{
    AgreedTime, BrokerRegistration, Change, ClusterSpec, ClusterState, Delta, FormatLevel,
    MetadataPosition,
};

use crate::deleted_topics::DeletedTopics;
use crate::disks::Disks;
use crate::draft::Draft;
use crate::ledger::{Ledger, Progress};
use crate::log_election::LogElections;
use crate::losses::Losses;
use crate::moves::Moves;
use crate::recovery::Recovery;
use crate::transfers::Transfers;
use crate::{
    AdminRejection, BrokerHealth, BrokerInfo, BrokerReports, DiskUsage, HealthReport, LogEnd,
    LogQuery, MetadataHistory, Rejection, Reply, RequestId, Response, StoreWrite,
};
pub(crate) use fencing::STANDBY_WAIT_INTERVALS;
use upgrade::Upgrade;

/// [`ActiveCoordinator::poll`] is due at least this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_WARNINGS: usize = 32;
const STORE_AWAY: &str = "the coordinator cannot reach its store";

#[derive(Debug)]
pub struct ActiveCoordinator {
    claim: TermClaim,
    /// The newest format level that this coordinator supports.
    max_format_level: FormatLevel,
    phase: Phase,
    ledger: Ledger,
    draft: Draft,
    recovery: Option<Recovery>,
    /// Brokers with empty volumes that wait for the founding, and when each last asked.
    applicants: BTreeMap<BrokerId, (BrokerRegistration, Moment)>,
    /// A broker that waits for the founding with a volume that has lost its copy, and when it last asked.
    stranded: Option<(BrokerId, Moment)>,
    /// The processes that the term inherited, and that it has not heard from. If the state is a
    /// copy, they are the original's.
    unheard: BTreeSet<Incarnation>,
    fencing: Fencing,
    broker_reports: BrokerReports,
    /// The agreed time, and this coordinator's skew in milliseconds, as of the last health check.
    time: Option<(AgreedTime, i64)>,
    disks: Disks,
    upgrade: Upgrade,
    losses: Losses,
    deleted_topics: DeletedTopics,
    log_elections: LogElections,
    transfers: Transfers,
    moves: Moves,
    mirrors: mirrors::Reports,
    held: VecDeque<(MetadataSequence, RequestId, Result<Response, Rejection>)>,
    /// Each with the delta that makes it true.
    warnings: VecDeque<(MetadataSequence, String)>,
    effects: VecDeque<Effect>,
}

/// What a coordinator brings to a term.
#[derive(Clone, Debug)]
pub struct TermClaim {
    /// Random, and new for each claim.
    pub holder: Incarnation,
    /// Random; used if this term founds the cluster.
    pub cluster: ClusterId,
    pub address: SocketAddr,
    pub check_interval: Duration,
    /// What the owner declared, if it is known.
    pub spec: Option<ClusterSpec>,
    /// How long every process must support a newer format level before the cluster moves to it.
    /// `None` means never.
    pub finalize_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Claiming,
    Holding,
    Resigned,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "each is taken as soon as it is made")]
pub enum Effect {
    /// Answer with [`ActiveCoordinator::handle_write`].
    Write(StoreWrite),
    /// Answer with [`ActiveCoordinator::handle_read`].
    Read,
    /// Check the brokers in this state, and bring their copies up to it. `None` stops both.
    Publish(Option<MetadataHistory>),
    Reply(RequestId, Result<Reply, Rejection>),
    /// Answer with [`ActiveCoordinator::handle_logs`], with no logs if it fails.
    QueryLogs(LogQuery),
    /// Answer with [`ActiveCoordinator::handle_disk_usage`].
    QueryDiskUsage(BrokerId),
    /// Ask for the broker's copy, and pass any answer to [`ActiveCoordinator::handle_broker_info`].
    Inspect(SocketAddr),
    /// The spec declared before the state was known does not fit it.
    SpecRejected(AdminRejection),
    /// The last effect: the store has moved on. Requests still unanswered may have taken effect.
    Resign,
}

impl ActiveCoordinator {
    /// Claims the term after `stored`'s, which was read after the brokers in `seen` were asked.
    pub fn claim(
        now: Moment,
        stored: Arc<ClusterState>,
        claim: TermClaim,
        seen: Vec<BrokerInfo>,
    ) -> ActiveCoordinator {
        let term = stored.position().term.next();
        let mut active = ActiveCoordinator {
            max_format_level: FormatLevel::NEWEST,
            phase: Phase::Claiming,
            draft: Draft::new(&stored),
            unheard: stored.brokers().map(|broker| broker.incarnation).collect(),
            broker_reports: BrokerReports::default(),
            time: None,
            disks: Disks::default(),
            upgrade: Upgrade::default(),
            losses: Losses::new(claim.holder),
            deleted_topics: DeletedTopics::default(),
            ledger: Ledger::new(now, stored),
            recovery: None,
            applicants: BTreeMap::new(),
            stranded: None,
            fencing: Fencing::new(claim.check_interval),
            log_elections: LogElections::default(),
            transfers: Transfers::default(),
            moves: Moves::default(),
            mirrors: mirrors::Reports::default(),
            held: VecDeque::new(),
            warnings: VecDeque::new(),
            effects: VecDeque::new(),
            claim,
        };
        seen.into_iter().for_each(|sighting| active.handle_broker_info(sighting));
        active.draft.change(Change::SetCoordinatorAddress(active.claim.address));
        if active.recovery.is_none() {
            active.apply_declared_spec();
        }
        active.seal(term);
        active
    }

    /// Limits the level at which this coordinator bootstraps a cluster, and to which it upgrades one.
    pub fn with_max_format_level(self, max_format_level: FormatLevel) -> ActiveCoordinator {
        ActiveCoordinator { max_format_level, ..self }
    }

    /// Where the state will stand once the write under way has landed.
    pub fn position(&self) -> MetadataPosition {
        self.ledger.latest().position()
    }

    pub fn is_store_reachable(&self) -> bool {
        self.ledger.is_reachable
    }

    pub fn poll(&mut self, now: Moment) -> Option<Effect> {
        if self.effects.is_empty() && self.phase != Phase::Resigned {
            // Deciding only between writes keeps an outage of the store from piling up verdicts
            // that are stale by the time it ends.
            if !self.ledger.has_pending() && self.ledger.is_reachable {
                self.decide(now);
            }
            self.effects.extend(self.ledger.poll(now));
        }
        self.effects.pop_front()
    }

    pub fn handle_report(&mut self, report: HealthReport) {
        report
            .high_watermarks
            .into_values()
            .for_each(|committed| self.draft.note_committed(committed));
        for (&id, &(epoch, verdict)) in &report.health {
            if let Some(broker) = self.draft.broker(id)
                && (broker.epoch, BrokerHealth::Alive) == (epoch, verdict)
            {
                self.unheard.remove(&broker.incarnation);
            }
        }
        self.fencing.verdicts.extend(report.health);
        self.broker_reports.0.extend(report.brokers.0);
        self.time = report.time.or(self.time);
    }

    /// A standby checked this coordinator at that moment.
    pub fn handle_standby(&mut self, seen: Moment) {
        self.fencing.standby_seen = Some(seen);
    }

    pub fn handle_logs(&mut self, now: Moment, query: &LogQuery, logs: Vec<LogEnd>) {
        self.log_elections.handle_logs(now, query, logs);
    }

    /// `None` if the broker did not answer.
    pub fn handle_disk_usage(&mut self, now: Moment, broker: BrokerId, usage: Option<DiskUsage>) {
        self.moves.handle_disk_usage(now, broker, usage);
    }

    pub fn handle_broker_info(&mut self, sighting: BrokerInfo) {
        self.unheard.remove(&sighting.incarnation);
        if !sighting.is_stranger(self.ledger.stored())
            && let Some(recovery) = self.recovery_for(sighting.image_position)
        {
            recovery.handle_broker_info(sighting);
        }
    }

    /// `landed` is false for a conflict and a timeout alike.
    pub fn handle_write(&mut self, now: Moment, landed: bool) {
        let progress = self.ledger.handle_write(now, landed);
        self.handle_progress(now, progress);
    }

    /// `None` if the store could not be read.
    pub fn handle_read(&mut self, now: Moment, found: Option<MetadataPosition>) {
        let progress = self.ledger.handle_read(now, found);
        self.handle_progress(now, progress);
    }

    fn decide(&mut self, now: Moment) {
        if self.recovery.is_some() {
            return self.recover(now);
        }
        self.stranded.take_if(|(_, asked)| now.since(*asked) >= registration::APPLICATION_LIFE);
        self.fencing.apply(now, &mut self.draft);
        self.disks.make_due(now, &self.broker_reports, &mut self.draft);
        let (lost, time) = (self.log_elections.conclude(now, &mut self.draft), self.time_of_day());
        self.losses.record(&mut self.draft, lost, time);
        self.deleted_topics.make_due(&self.broker_reports, &mut self.draft);
        self.finalize_when_due(now);
        self.store_security();
        self.transfers.make_due(now, &mut self.draft);
        self.moves.make_due(now, &mut self.draft);
        self.effects
            .extend(self.moves.poll_measurements(now).into_iter().map(Effect::QueryDiskUsage));
        let queries = self.log_elections.poll_queries(now, self.ledger.stored());
        self.effects.extend(queries.into_iter().map(Effect::QueryLogs));
        if self.draft.has_changes() {
            self.seal(self.draft.position().term);
        }
    }

    /// For display only. It is 0 before the first health check.
    fn time_of_day(&self) -> Timestamp {
        self.time.map_or(Timestamp(0), |(agreed, _)| agreed.time.latest)
    }

    fn seal(&mut self, term: Term) {
        let (position, changes) = (self.draft.position(), self.draft.take_changes());
        self.ledger.append(Delta::new(position, term, self.claim.holder, changes));
        self.draft.rebase(self.ledger.latest());
    }

    fn handle_progress(&mut self, now: Moment, progress: Progress) {
        match progress {
            Progress::None => {}
            Progress::Overtaken => {
                self.phase = Phase::Resigned;
                self.effects.push_back(Effect::Resign);
            }
            Progress::Landed => {
                self.phase = Phase::Holding;
                if self.recovery.is_none() {
                    self.publish(now);
                }
            }
        }
    }

    fn publish(&mut self, now: Moment) {
        let stored = self.ledger.stored().clone();
        self.effects.push_back(Effect::Publish(Some(self.ledger.history.clone())));
        let sequence = stored.position().sequence;
        while let Some((_, ticket, answer)) = self.held.pop_front_if(|held| held.0 <= sequence) {
            self.reply(ticket, answer);
        }
        self.log_elections.review(now, &stored);
        self.transfers.review(now, &stored);
        self.moves.review(now, &stored);
    }

    fn warn(&mut self, from: MetadataSequence, warning: String) {
        tracing::warn!("{warning}");
        if self.warnings.len() == MAX_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back((from, warning));
    }
}
