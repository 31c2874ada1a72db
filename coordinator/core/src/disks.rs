//! Moving leadership away from brokers whose disks are full, failing or slow.
//!
//! Each broker judges its own disk. While that is unhealthy, the broker's replicas do not ask to
//! rejoin an ISR that can do without them, so the leaders do not undo what is decided here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, VolumeId};
use millrace_metadata::{
    BrokerRegistration, DiskCondition, DiskReport, FormatLevel, MetadataPosition, Partition,
};

use crate::BrokerReports;
use crate::draft::{Draft, is_live, min_in_sync, partitions};

/// How long a disk must stay healthy before it gets leadership back. Each relapse doubles it.
const PROBATION: Duration = Duration::from_secs(5);
const MAX_PROBATION: Duration = Duration::from_secs(300);
/// A disk that has been healthy for this long has its relapses forgotten.
const MEMORY: Duration = Duration::from_secs(900);
/// Volumes that hold the same replicas fill up together, and report it within this time.
const FULL_SETTLE: Duration = Duration::from_secs(1);
/// A disk that is this slow is no improvement, even if it calls itself healthy. Storage that
/// several brokers share stalls for all of them, and they notice at different times.
const STALLING_MICROS: u64 = 1_000_000;

#[derive(Debug, Default)]
pub(crate) struct Disks {
    /// The volumes that are unhealthy, or were so recently. A restart does not clear an entry.
    faults: BTreeMap<BrokerId, Fault>,
    /// What the partitions were last reviewed against.
    reviewed: Option<(MetadataPosition, Health)>,
}

#[derive(Debug)]
struct Fault {
    volume: VolumeId,
    relapses: u32,
    began: Moment,
    /// `None` while the fault lasts.
    healthy_since: Option<Moment>,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Health {
    unhealthy: BTreeMap<BrokerId, DiskCondition>,
    /// The live brokers that can take over from an unhealthy one.
    healthy: BTreeSet<BrokerId>,
}

impl Disks {
    /// Called before each round of decisions.
    pub(crate) fn make_due(&mut self, now: Moment, reports: &BrokerReports, draft: &mut Draft) {
        let health = self.observe(now, reports, draft);
        let avoided = self.faults.iter().filter(|(_, fault)| fault.is_avoided(now));
        draft.set_avoided(avoided.map(|(&broker, _)| broker).collect());

        let review = (draft.position(), health);
        let is_reviewed = !draft.has_changes() && self.reviewed.as_ref() == Some(&review);
        if !is_reviewed && !review.1.unhealthy.is_empty() {
            relieve(&review.1, draft);
        }
        self.reviewed = Some(review);
    }

    /// The condition that status and metrics show.
    pub(crate) fn condition(
        &self,
        reports: &BrokerReports,
        broker: &BrokerRegistration,
    ) -> DiskCondition {
        reports.of(broker).map_or(DiskCondition::Healthy, |report| report.disk.condition())
    }

    fn observe(&mut self, now: Moment, reports: &BrokerReports, draft: &Draft) -> Health {
        self.faults.retain(|&id, fault| {
            draft.broker(id).is_some_and(|broker| broker.volume == fault.volume)
                && fault.healthy_since.is_none_or(|since| now.since(since) < MEMORY)
        });
        let mut health = Health::default();
        for broker in draft.brokers().filter(|broker| is_live(draft, broker.id)) {
            let Some(disk) = reports.of(broker).map(|report| &report.disk) else {
                // Release 0.1 reports nothing. Any other broker's disk is unknown until it does.
                if broker.max_format_level == FormatLevel::V1 {
                    health.healthy.insert(broker.id);
                }
                continue;
            };
            if disk.condition() != DiskCondition::Healthy {
                let lasted = now.since(self.note_unhealthy(now, broker, disk.condition()));
                if disk.condition() != DiskCondition::Full || lasted >= FULL_SETTLE {
                    health.unhealthy.insert(broker.id, disk.condition());
                }
                continue;
            }
            if let Some(fault) = self.faults.get_mut(&broker.id) {
                fault.healthy_since.get_or_insert(now);
            }
            if disk.write_latency_micros() < STALLING_MICROS {
                health.healthy.insert(broker.id);
            }
        }
        health
    }

    /// Returns when the fault began.
    fn note_unhealthy(
        &mut self,
        now: Moment,
        broker: &BrokerRegistration,
        condition: DiskCondition,
    ) -> Moment {
        let relapses = match self.faults.get(&broker.id) {
            Some(Fault { healthy_since: None, began, .. }) => return *began,
            Some(fault) => fault.relapses.saturating_add(1),
            None => 0,
        };
        tracing::warn!(broker = %broker.id, ?condition, "a broker's disk is unhealthy");
        let fault = Fault { volume: broker.volume, relapses, began: now, healthy_since: None };
        self.faults.insert(broker.id, fault);
        now
    }
}

impl Fault {
    fn is_avoided(&self, now: Moment) -> bool {
        let probation = (PROBATION * 2u32.pow(self.relapses.min(8))).min(MAX_PROBATION);
        self.healthy_since.is_none_or(|since| now.since(since) < probation)
    }
}

/// Takes leadership and ISR membership from unhealthy brokers, wherever others can do without them.
fn relieve(health: &Health, draft: &mut Draft) {
    let mut changes = Vec::new();
    for (topic, id, partition) in partitions(draft) {
        if !partition.isr.iter().any(|broker| health.unhealthy.contains_key(broker)) {
            continue;
        }
        let Some(leader) = choose_leader(health, draft, partition) else { continue };
        let leaving = choose_leaving(health, partition, min_in_sync(draft, topic, partition));
        changes.push((id, leader, leaving));
    }
    for (id, leader, leaving) in changes {
        draft.edit(id, |edit| {
            edit.elect(leader);
            leaving.into_iter().for_each(|broker| edit.leave(broker));
        });
    }
}

/// `None` unless a healthy member of the ISR leads already, or can take over.
fn choose_leader(health: &Health, draft: &Draft, partition: &Partition) -> Option<BrokerId> {
    let leader = partition.leader?;
    if !health.unhealthy.contains_key(&leader) {
        return Some(leader).filter(|leader| health.healthy.contains(leader));
    }
    let candidates = partition.isr.iter().filter(|broker| health.healthy.contains(broker));
    candidates.copied().min_by_key(|&broker| draft.avoids(broker))
}

/// The unhealthy members without which commits go on at once.
fn choose_leaving(health: &Health, partition: &Partition, min_in_sync: usize) -> Vec<BrokerId> {
    let (mut healthy_count, mut slow, mut unwritable) = (0, Vec::new(), Vec::new());
    for &broker in &partition.isr {
        match health.unhealthy.get(&broker) {
            None => healthy_count += usize::from(health.healthy.contains(&broker)),
            Some(DiskCondition::Slow) => slow.push(broker),
            Some(_) => unwritable.push(broker),
        }
    }
    // Slow commits are better than none, so slow members stay as far as the minimum needs them.
    match slow.get(min_in_sync.saturating_sub(healthy_count)..) {
        Some(spare) => [spare, &unwritable].concat(),
        None => Vec::new(),
    }
}

/// The median of the other brokers' measurements, with which a broker compares its own.
pub(crate) fn typical_of<'a>(peers: impl Iterator<Item = &'a DiskReport>) -> Option<DiskReport> {
    let measured = peers.filter_map(|it| Some((it.write_latency_micros?, it.bytes_per_second)));
    let (mut latencies, mut rates): (Vec<_>, Vec<_>) = measured.unzip();
    latencies.sort_unstable();
    rates.sort_unstable();
    // Of two peers the faster counts, so that two slow disks among three are both noticed.
    let middle = latencies.len().checked_sub(1)? / 2;
    Some(DiskReport {
        write_latency_micros: Some(latencies[middle]),
        bytes_per_second: rates[middle],
        ..DiskReport::default()
    })
}
