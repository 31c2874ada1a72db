//! The brokers' health checks, which also carry high watermarks from leaders to followers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Incarnation, Moment, PartitionId};
use millrace_metadata::{AgreedTime, BrokerRegistration, ClusterState, DiskReport, FormatLevel};

use crate::broker_reports::{BrokerReport, BrokerReports, HighWatermark};
use crate::failure_detector::{CheckNumber, CheckOutcome, FailureDetector, MAX_MISSED_CHECKS};
use crate::queries::is_live;

/// How soon a broker registers again once its health checks have stopped.
const REGISTER_DELAY: Duration = Duration::from_millis(1500);
/// The same for a broker of release 0.1, which may first wait for the previous coordinator.
const LEVEL_1_REGISTER_DELAY: Duration = Duration::from_secs(8);
/// How often to ask whether an unrecognized process has become known.
const RECOGNITION_INTERVAL: Duration = Duration::from_millis(20);

/// Checks every registered broker. That includes dead brokers, which may have been fenced wrongly.
#[derive(Debug)]
pub struct HealthChecker {
    interval: Duration,
    state: Arc<ClusterState>,
    /// One entry for each broker in `state`.
    brokers: BTreeMap<BrokerId, CheckedBroker>,
    high_watermarks: BTreeMap<PartitionId, HighWatermark>,
    /// What each live broker last reported about its disk.
    disks: BTreeMap<BrokerId, DiskReport>,
    report: HealthReport,
}

#[derive(Debug)]
struct CheckedBroker {
    epoch: BrokerEpoch,
    /// Set until the process is known to belong to this cluster. At this time it counts as gone.
    recognition_deadline: Option<Moment>,
    detector: FailureDetector,
    health: Option<BrokerHealth>,
    /// The broker responded to its last check, so neither side has missed a high watermark.
    is_up_to_date: bool,
    /// The broker's last response said that it is unhealthy, so it is reachable even if it is dead.
    is_unhealthy: bool,
    /// The partitions that the broker follows, and whose high watermarks moved since its last check.
    advanced_partitions: BTreeSet<PartitionId>,
}

/// A health check that the caller must send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    pub number: CheckNumber,
    /// Asks for all of the broker's high watermarks, and not only for those that have moved.
    pub report_all: bool,
    /// The high watermarks of partitions that the broker follows.
    pub high_watermarks: Vec<HighWatermark>,
    /// The median of what the other brokers report about their disks.
    pub peer_disks: Option<DiskReport>,
}

/// What has changed since the last report. A later value replaces an earlier one, so the size of
/// the cluster bounds the size of a report.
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
    /// The broker has missed one or two checks.
    Suspect,
    /// The broker is dead, but nothing shows that its process has ended.
    Unresponsive,
    /// The broker is dead, and its connections are refused or it belongs to another coordinator.
    Gone,
}

impl HealthChecker {
    pub fn new(interval: Duration) -> HealthChecker {
        HealthChecker {
            interval,
            state: Arc::default(),
            brokers: BTreeMap::new(),
            high_watermarks: BTreeMap::new(),
            disks: BTreeMap::new(),
            report: HealthReport::default(),
        }
    }

    /// Takes a newly stored state.
    pub fn handle_state(&mut self, now: Moment, state: Arc<ClusterState>) {
        self.brokers.retain(|&id, checked| {
            state.broker(id).is_some_and(|broker| broker.epoch == checked.epoch)
        });
        for broker in state.brokers() {
            let register_delay = match broker.max_format_level {
                FormatLevel::V1 => LEVEL_1_REGISTER_DELAY,
                _ => REGISTER_DELAY,
            };
            self.brokers.entry(broker.id).or_insert_with(|| CheckedBroker {
                epoch: broker.epoch,
                recognition_deadline: Some(
                    now + self.interval * MAX_MISSED_CHECKS + register_delay,
                ),
                detector: FailureDetector::new(now, self.interval),
                health: None,
                is_up_to_date: false,
                is_unhealthy: false,
                advanced_partitions: BTreeSet::new(),
            });
        }
        debug_assert!(
            self.brokers.keys().copied().eq(state.brokers().map(|broker| broker.id)),
            "every registered broker is checked, and no other"
        );
        self.high_watermarks.retain(|id, _| state.topic(id.topic).is_some());
        self.disks.retain(|&id, _| is_live(&state, id));
        self.state = state;
    }

    /// Returns the checks that are due.
    ///
    /// A process is checked only once `is_known` has recognized it. The cluster may be a clone,
    /// whose stored addresses lead to the original's brokers.
    pub fn poll_checks(
        &mut self,
        now: Moment,
        is_known: impl Fn(&BrokerRegistration) -> bool,
    ) -> Vec<HealthCheck> {
        let mut checks = Vec::new();
        for (broker, checked) in self.state.brokers().zip(self.brokers.values_mut()) {
            if let Some(deadline) = checked.recognition_deadline {
                if !is_known(broker) {
                    checked.detector =
                        FailureDetector::new(now + RECOGNITION_INTERVAL, self.interval);
                    if now >= deadline {
                        checked.set_health(broker.id, BrokerHealth::Gone, &mut self.report);
                    }
                    continue;
                }
                checked.recognition_deadline = None;
                checked.detector = FailureDetector::new(now, self.interval);
            }
            let Some(number) = checked.detector.poll(now) else { continue };
            let advanced = std::mem::take(&mut checked.advanced_partitions);
            let report_all = !std::mem::take(&mut checked.is_up_to_date);
            let high_watermarks = if !report_all {
                advanced.iter().filter_map(|id| self.high_watermarks.get(id)).copied().collect()
            } else if checked.detector.has_missed() {
                Vec::new()
            } else {
                let all = self.high_watermarks.values().copied();
                all.filter(|known| is_follower(&self.state, broker.id, known.partition)).collect()
            };
            checked.update_health(broker.id, false, &mut self.report);
            let peers = self.disks.iter().filter(|(id, _)| **id != broker.id);
            checks.push(HealthCheck {
                broker: broker.id,
                epoch: broker.epoch,
                incarnation: broker.incarnation,
                address: broker.peer_address,
                number,
                report_all,
                high_watermarks,
                peer_disks: median_disk(peers.map(|(_, disk)| disk)),
            });
        }
        checks
    }

    /// Returns when to call [`HealthChecker::poll_checks`] at the latest. A much later call counts
    /// as a stall of this process.
    pub fn next_poll(&self) -> Option<Moment> {
        self.brokers.values().map(|checked| checked.detector.next_poll()).min()
    }

    pub fn handle_outcome(
        &mut self,
        now: Moment,
        check: &HealthCheck,
        outcome: CheckOutcome<Vec<HighWatermark>>,
    ) {
        let checked = self.brokers.get_mut(&check.broker);
        let Some(checked) = checked.filter(|checked| checked.epoch == check.epoch) else { return };
        let has_responded = matches!(outcome, CheckOutcome::Responded(_));
        if checked.detector.is_latest(check.number) {
            // A check that follows a miss carries no high watermarks, so the next must carry all.
            checked.is_up_to_date = has_responded && !checked.detector.has_missed();
            checked.is_unhealthy = outcome == CheckOutcome::Unhealthy;
        }
        checked.detector.handle_outcome(now, check.number, &outcome);
        checked.update_health(check.broker, has_responded, &mut self.report);
        if let CheckOutcome::Responded(high_watermarks) = outcome {
            for high_watermark in high_watermarks {
                self.record_high_watermark(check.broker, high_watermark);
            }
        }
    }

    /// Takes the report that came with the broker's response to `check`.
    pub fn handle_broker_report(&mut self, check: &HealthCheck, report: BrokerReport) {
        if self.brokers.get(&check.broker).is_some_and(|checked| checked.epoch == check.epoch) {
            self.disks.insert(check.broker, report.disk);
            self.report.brokers.0.insert(check.broker, (check.epoch, report));
        }
    }

    pub fn handle_time(&mut self, agreed: AgreedTime, own_skew_ms: i64) {
        self.report.time = Some((agreed, own_skew_ms));
    }

    /// Handles a closed connection to the broker, by making its next check due at once.
    pub fn handle_disconnect(&mut self, now: Moment, broker: BrokerId) {
        if let Some(checked) = self.brokers.get_mut(&broker) {
            checked.detector.handle_disconnect(now);
        }
    }

    pub fn has_report(&self) -> bool {
        self.report != HealthReport::default()
    }

    pub fn poll_report(&mut self) -> HealthReport {
        std::mem::take(&mut self.report)
    }

    /// Returns the number that a standby compares with the number of brokers that it reaches.
    pub fn reachable_brokers(&self) -> usize {
        self.brokers.values().filter(|checked| checked.is_reachable()).count()
    }

    /// Records a high watermark, if it comes from the partition's current leader and has advanced.
    fn record_high_watermark(&mut self, sender: BrokerId, reported: HighWatermark) {
        let id = reported.partition;
        let Some(partition) = self.state.partition(id) else { return };
        if (partition.leader, partition.leader_epoch) != (Some(sender), reported.leader_epoch) {
            return;
        }
        if let Some(known) = self.high_watermarks.get(&id)
            && (known.leader_epoch, known.offset) >= (reported.leader_epoch, reported.offset)
        {
            return;
        }
        self.high_watermarks.insert(id, reported);
        self.report.high_watermarks.insert(id, reported);
        for follower in partition.brokers().filter(|&broker| broker != sender) {
            if let Some(checked) = self.brokers.get_mut(&follower) {
                checked.advanced_partitions.insert(id);
            }
        }
    }
}

impl CheckedBroker {
    fn is_reachable(&self) -> bool {
        match self.recognition_deadline {
            Some(_) => self.health.is_none(),
            None => self.is_unhealthy || !self.detector.is_dead(),
        }
    }

    fn update_health(&mut self, id: BrokerId, has_responded: bool, report: &mut HealthReport) {
        let health = if self.detector.is_dead() && self.detector.was_refused() {
            BrokerHealth::Gone
        } else if self.detector.is_dead() {
            BrokerHealth::Unresponsive
        } else if self.detector.has_missed() {
            BrokerHealth::Suspect
        } else if has_responded {
            BrokerHealth::Alive
        } else {
            return;
        };
        self.set_health(id, health, report);
    }

    fn set_health(&mut self, id: BrokerId, health: BrokerHealth, report: &mut HealthReport) {
        if self.health.replace(health) != Some(health) {
            report.health.insert(id, (self.epoch, health));
        }
    }
}

fn is_follower(state: &ClusterState, broker: BrokerId, id: PartitionId) -> bool {
    let Some(partition) = state.partition(id) else { return false };
    partition.leader != Some(broker) && partition.assignment(broker).is_some()
}

/// Returns the median of the other brokers' measurements, with which a broker compares its own.
fn median_disk<'a>(peers: impl Iterator<Item = &'a DiskReport>) -> Option<DiskReport> {
    let measured =
        peers.filter_map(|disk| Some((disk.write_latency_micros?, disk.bytes_per_second)));
    let (mut latencies, mut rates): (Vec<_>, Vec<_>) = measured.unzip();
    latencies.sort_unstable();
    rates.sort_unstable();
    // Of two peers the faster one counts, so that two slow disks among three are both noticed.
    let middle = latencies.len().checked_sub(1)? / 2;
    Some(DiskReport {
        write_latency_micros: Some(latencies[middle]),
        bytes_per_second: rates[middle],
        ..DiskReport::default()
    })
}
