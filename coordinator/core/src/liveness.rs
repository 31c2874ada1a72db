//! The brokers' health checks, and the committed offsets that travel with them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, Moment, Offset, PartitionId};
use millrace_metadata::{AgreedTime, BrokerRegistration, ClusterState, DiskReport, FormatLevel};

use crate::disks::typical_of;
use crate::draft::is_live;
use crate::pulse::{CheckNumber, CheckOutcome, MAX_MISSED_CHECKS, Pulse};
use crate::{BrokerReport, BrokerReports};

/// How soon a broker registers again once it has missed its health checks.
const REGISTER_DELAY: Duration = Duration::from_millis(1500);
/// The same for a broker of release 0.1, which may first wait for the previous coordinator.
const LEVEL_1_REGISTER_DELAY: Duration = Duration::from_secs(8);
const RECOGNITION_INTERVAL: Duration = Duration::from_millis(20);

/// Checks every registered broker, dead ones too, since a verdict may have been wrong.
#[derive(Debug)]
pub struct HealthChecker {
    interval: Duration,
    state: Arc<ClusterState>,
    targets: BTreeMap<BrokerId, Target>,
    committed: BTreeMap<PartitionId, HighWatermark>,
    /// What each live broker last reported of its disk.
    disks: BTreeMap<BrokerId, DiskReport>,
    report: HealthReport,
}

#[derive(Debug)]
struct Target {
    epoch: BrokerEpoch,
    /// Set until the process is known to be this coordinator's own: when it counts as gone.
    unrecognized_until: Option<Moment>,
    pulse: Pulse,
    verdict: Option<BrokerHealth>,
    /// Its last check was answered, so neither side has missed any offsets.
    is_current: bool,
    /// It can be reached, whatever the verdict.
    is_unwell: bool,
    /// Partitions that it follows, whose offsets moved since its last check.
    moved: BTreeSet<PartitionId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    pub number: CheckNumber,
    pub report_all: bool,
    pub high_watermarks: Vec<HighWatermark>,
    /// The median of what the other brokers report of their disks.
    pub peer_disks: Option<DiskReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HighWatermark {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub offset: Offset,
}

/// What changed since the last report. Later news replaces earlier, so the state bounds its size.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthReport {
    pub health: BTreeMap<BrokerId, (BrokerEpoch, BrokerHealth)>,
    pub high_watermarks: BTreeMap<PartitionId, HighWatermark>,
    pub brokers: BrokerReports,
    /// The agreed time, and how many milliseconds the coordinator's own clock is ahead of it.
    pub time: Option<(AgreedTime, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerHealth {
    Alive,
    /// One or two misses.
    Suspect,
    /// Dead, with no sign that the process has ended.
    Unresponsive,
    /// Dead, and its connections are refused, or it belongs to another coordinator.
    Gone,
}

impl HealthChecker {
    pub fn new(interval: Duration) -> HealthChecker {
        HealthChecker {
            interval,
            state: Arc::default(),
            targets: BTreeMap::new(),
            committed: BTreeMap::new(),
            disks: BTreeMap::new(),
            report: HealthReport::default(),
        }
    }

    /// Takes the stored state.
    pub fn handle_state(&mut self, now: Moment, state: Arc<ClusterState>) {
        self.targets
            .retain(|&id, target| state.broker(id).is_some_and(|b| b.epoch == target.epoch));
        for broker in state.brokers() {
            let register_delay = match broker.max_format_level {
                FormatLevel::V1 => LEVEL_1_REGISTER_DELAY,
                _ => REGISTER_DELAY,
            };
            self.targets.entry(broker.id).or_insert_with(|| Target {
                epoch: broker.epoch,
                unrecognized_until: Some(now + self.interval * MAX_MISSED_CHECKS + register_delay),
                pulse: Pulse::new(now, self.interval),
                verdict: None,
                is_current: false,
                is_unwell: false,
                moved: BTreeSet::new(),
            });
        }
        self.committed.retain(|id, _| state.topic(id.topic).is_some());
        self.disks.retain(|&id, _| is_live(&state, id));
        self.state = state;
    }

    /// A process is checked only once `is_own` has recognized it. The state may be a copy, whose
    /// addresses lead to the original's brokers.
    pub fn poll_checks(
        &mut self,
        now: Moment,
        is_own: impl Fn(&BrokerRegistration) -> bool,
    ) -> Vec<HealthCheck> {
        let mut checks = Vec::new();
        for (broker, target) in self.state.brokers().zip(self.targets.values_mut()) {
            if let Some(deadline) = target.unrecognized_until {
                if !is_own(broker) {
                    target.pulse = Pulse::new(now + RECOGNITION_INTERVAL, self.interval);
                    if now >= deadline {
                        target.pronounce(broker.id, BrokerHealth::Gone, &mut self.report);
                    }
                    continue;
                }
                (target.unrecognized_until, target.pulse) = (None, Pulse::new(now, self.interval));
            }
            let Some(number) = target.pulse.poll(now) else { continue };
            let moved = std::mem::take(&mut target.moved);
            let follows = |committed: &&HighWatermark| {
                let partition = self.state.partition(committed.partition);
                partition.is_some_and(|p| {
                    p.leader != Some(broker.id) && p.assignment(broker.id).is_some()
                })
            };
            let report_all = !std::mem::take(&mut target.is_current);
            let committed = if !report_all {
                moved.iter().filter_map(|id| self.committed.get(id)).copied().collect()
            } else if target.pulse.has_missed() {
                Vec::new()
            } else {
                self.committed.values().filter(follows).copied().collect()
            };
            target.judge(broker.id, false, &mut self.report);
            let peers = self.disks.iter().filter(|(id, _)| **id != broker.id);
            checks.push(HealthCheck {
                broker: broker.id,
                epoch: broker.epoch,
                incarnation: broker.incarnation,
                address: broker.peer_address,
                number,
                report_all,
                high_watermarks: committed,
                peer_disks: typical_of(peers.map(|(_, disk)| disk)),
            });
        }
        checks
    }

    /// When to call [`HealthChecker::poll_checks`] at the latest. Being much later counts as a stall.
    pub fn next_poll(&self) -> Option<Moment> {
        self.targets.values().map(|target| target.pulse.next_poll()).min()
    }

    pub fn handle_outcome(
        &mut self,
        now: Moment,
        check: &HealthCheck,
        outcome: CheckOutcome<Vec<HighWatermark>>,
    ) {
        let target = self.targets.get_mut(&check.broker);
        let Some(target) = target.filter(|target| target.epoch == check.epoch) else { return };
        let is_answer = matches!(outcome, CheckOutcome::Responded(_));
        if target.pulse.is_latest(check.number) {
            // A check sent after a miss carried no offsets, so the next must carry them all.
            target.is_current = is_answer && !target.pulse.has_missed();
            target.is_unwell = outcome == CheckOutcome::Unhealthy;
        }
        target.pulse.handle(now, check.number, &outcome);
        target.judge(check.broker, is_answer, &mut self.report);
        if let CheckOutcome::Responded(offsets) = outcome {
            offsets.into_iter().for_each(|committed| self.note(check.broker, committed));
        }
    }

    /// What a broker said of itself in its response to `check`.
    pub fn handle_broker_report(&mut self, check: &HealthCheck, report: BrokerReport) {
        if self.targets.get(&check.broker).is_some_and(|target| target.epoch == check.epoch) {
            self.disks.insert(check.broker, report.disk);
            self.report.brokers.0.insert(check.broker, (check.epoch, report));
        }
    }

    pub fn handle_time(&mut self, agreed: AgreedTime, own_skew_ms: i64) {
        self.report.time = Some((agreed, own_skew_ms));
    }

    /// A connection to the broker closed: its next check comes at once.
    pub fn handle_disconnect(&mut self, now: Moment, broker: BrokerId) {
        if let Some(target) = self.targets.get_mut(&broker) {
            target.pulse.hurry(now);
        }
    }

    pub fn has_report(&self) -> bool {
        self.report != HealthReport::default()
    }

    pub fn poll_report(&mut self) -> HealthReport {
        std::mem::take(&mut self.report)
    }

    /// For a standby to compare with the number that it reaches.
    pub fn reachable_brokers(&self) -> usize {
        let is_reachable = |target: &&Target| match target.unrecognized_until {
            Some(_) => target.verdict.is_none(),
            None => target.is_unwell || !target.pulse.is_dead(),
        };
        self.targets.values().filter(is_reachable).count()
    }

    fn note(&mut self, from: BrokerId, committed: HighWatermark) {
        let id = committed.partition;
        let Some(partition) = self.state.partition(id) else { return };
        let rank = |c: &HighWatermark| (c.leader_epoch, c.offset);
        if (partition.leader, partition.leader_epoch) != (Some(from), committed.leader_epoch)
            || self.committed.get(&id).is_some_and(|known| rank(known) >= rank(&committed))
        {
            return;
        }
        self.committed.insert(id, committed);
        self.report.high_watermarks.insert(id, committed);
        for follower in partition.brokers().filter(|&broker| broker != from) {
            if let Some(target) = self.targets.get_mut(&follower) {
                target.moved.insert(id);
            }
        }
    }
}

impl Target {
    fn judge(&mut self, broker: BrokerId, has_answered: bool, report: &mut HealthReport) {
        let verdict = match &self.pulse {
            pulse if pulse.is_dead() && pulse.was_refused() => BrokerHealth::Gone,
            pulse if pulse.is_dead() => BrokerHealth::Unresponsive,
            pulse if pulse.has_missed() => BrokerHealth::Suspect,
            _ if has_answered => BrokerHealth::Alive,
            _ => return,
        };
        self.pronounce(broker, verdict, report);
    }

    fn pronounce(&mut self, broker: BrokerId, verdict: BrokerHealth, report: &mut HealthReport) {
        if self.verdict.replace(verdict) != Some(verdict) {
            report.health.insert(broker, (self.epoch, verdict));
        }
    }
}
