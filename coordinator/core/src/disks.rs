//! Moves leadership away from brokers whose disks are full, failing or slow.
//!
//! Each broker assesses its own disk. While the disk is unhealthy, the broker's replicas do not ask
//! to rejoin an ISR that can do without them, so the leaders do not undo what is decided here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, VolumeId};
use millrace_metadata::{
    BrokerRegistration, DiskCondition, FormatLevel, MetadataPosition, Partition,
};

use crate::broker_reports::BrokerReports;
use crate::draft::Draft;
use crate::queries::{is_live, min_isr, partitions};

/// How long a disk must stay healthy before its broker gets leadership back. Each recurrence of the
/// fault doubles this time.
const PROBATION: Duration = Duration::from_secs(5);
const MAX_PROBATION: Duration = Duration::from_secs(300);
/// The faults of a disk that has been healthy for this long are forgotten.
const FAULT_EXPIRY: Duration = Duration::from_secs(900);
/// A full disk is acted on only after this time. Volumes that hold the same replicas fill up
/// together, and all of them report it within this time.
const FULL_DISK_DELAY: Duration = Duration::from_secs(1);
/// A disk with this write latency takes over nothing, even if it reports itself healthy. Storage
/// that several brokers share stalls for all of them, and they notice at different times.
const STALLED_LATENCY_MICROS: u64 = 1_000_000;

#[derive(Debug, Default)]
pub(crate) struct DiskMonitor {
    /// The volumes that are unhealthy, or were so recently. A restart does not clear an entry.
    faults: BTreeMap<BrokerId, Fault>,
    /// The state and the disk conditions for which the partitions were last examined.
    last_examined: Option<(MetadataPosition, Conditions)>,
}

#[derive(Debug)]
struct Fault {
    volume: VolumeId,
    recurrences: u32,
    began: Moment,
    /// `None` while the fault lasts.
    healthy_since: Option<Moment>,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Conditions {
    unhealthy: BTreeMap<BrokerId, DiskCondition>,
    /// The live brokers that can take over from an unhealthy one.
    healthy: BTreeSet<BrokerId>,
}

impl DiskMonitor {
    /// Tells the draft which brokers to avoid, and moves leadership and ISR membership off them.
    pub(crate) fn apply(&mut self, now: Moment, reports: &BrokerReports, draft: &mut Draft) {
        let conditions = self.observe(now, reports, draft);
        let avoided = self.faults.iter().filter(|(_, fault)| fault.is_avoided(now));
        draft.set_avoided(avoided.map(|(&broker, _)| broker).collect());

        let examined = (draft.position(), conditions);
        let is_unchanged = !draft.has_changes() && self.last_examined.as_ref() == Some(&examined);
        let (_, conditions) = &examined;
        if !is_unchanged && !conditions.unhealthy.is_empty() {
            demote_unhealthy(conditions, draft);
        }
        self.last_examined = Some(examined);
    }

    fn observe(&mut self, now: Moment, reports: &BrokerReports, draft: &Draft) -> Conditions {
        self.faults.retain(|&id, fault| {
            draft.broker(id).is_some_and(|broker| broker.volume == fault.volume)
                && fault.healthy_since.is_none_or(|since| now.since(since) < FAULT_EXPIRY)
        });
        let mut conditions = Conditions::default();
        for broker in draft.brokers().filter(|broker| is_live(draft, broker.id)) {
            let Some(disk) = reports.get(broker).map(|report| &report.disk) else {
                // Release 0.1 sends no report. Any other broker's disk is unknown until it reports.
                if broker.max_format_level == FormatLevel::V1 {
                    conditions.healthy.insert(broker.id);
                }
                continue;
            };
            if disk.condition() != DiskCondition::Healthy {
                let began = self.record_fault(now, broker, disk.condition());
                if disk.condition() != DiskCondition::Full || now.since(began) >= FULL_DISK_DELAY {
                    conditions.unhealthy.insert(broker.id, disk.condition());
                }
                continue;
            }
            if let Some(fault) = self.faults.get_mut(&broker.id) {
                fault.healthy_since.get_or_insert(now);
            }
            if disk.write_latency_micros() < STALLED_LATENCY_MICROS {
                conditions.healthy.insert(broker.id);
            }
        }
        conditions
    }

    /// Records that the broker's disk is unhealthy, and returns when the fault began.
    fn record_fault(
        &mut self,
        now: Moment,
        broker: &BrokerRegistration,
        condition: DiskCondition,
    ) -> Moment {
        let recurrences = match self.faults.get(&broker.id) {
            Some(Fault { healthy_since: None, began, .. }) => return *began,
            Some(fault) => fault.recurrences.saturating_add(1),
            None => 0,
        };
        tracing::warn!(broker = %broker.id, ?condition, "a broker's disk is unhealthy");
        let fault = Fault { volume: broker.volume, recurrences, began: now, healthy_since: None };
        self.faults.insert(broker.id, fault);
        now
    }
}

impl Fault {
    fn is_avoided(&self, now: Moment) -> bool {
        let probation = (PROBATION * 2u32.pow(self.recurrences.min(8))).min(MAX_PROBATION);
        self.healthy_since.is_none_or(|since| now.since(since) < probation)
    }
}

/// Takes leadership and ISR membership from unhealthy brokers, wherever others can do without them.
fn demote_unhealthy(conditions: &Conditions, draft: &mut Draft) {
    let mut changes = Vec::new();
    for (topic, id, partition) in partitions(draft) {
        if !partition.isr.iter().any(|broker| conditions.unhealthy.contains_key(broker)) {
            continue;
        }
        let Some(leader) = choose_leader(conditions, draft, partition) else { continue };
        let leaving = choose_isr_removals(conditions, partition, min_isr(draft, topic, partition));
        changes.push((id, leader, leaving));
    }
    for (id, leader, leaving) in changes {
        draft.edit_partition(id, |edit| {
            edit.elect(leader);
            for broker in leaving {
                edit.remove_from_isr(broker);
            }
        });
    }
}

/// Returns a healthy member of the ISR that leads already or can take over, if there is one.
fn choose_leader(
    conditions: &Conditions,
    draft: &Draft,
    partition: &Partition,
) -> Option<BrokerId> {
    let leader = partition.leader?;
    if !conditions.unhealthy.contains_key(&leader) {
        return conditions.healthy.contains(&leader).then_some(leader);
    }
    let candidates = partition.isr.iter().filter(|broker| conditions.healthy.contains(broker));
    candidates.copied().min_by_key(|&broker| draft.avoids(broker))
}

/// Returns the unhealthy members of the ISR, as far as records can be committed without them.
fn choose_isr_removals(
    conditions: &Conditions,
    partition: &Partition,
    min_isr: usize,
) -> Vec<BrokerId> {
    let mut healthy_count = 0;
    let mut slow = Vec::new();
    let mut unwritable = Vec::new();
    for &broker in &partition.isr {
        match conditions.unhealthy.get(&broker) {
            None => healthy_count += usize::from(conditions.healthy.contains(&broker)),
            Some(DiskCondition::Slow) => slow.push(broker),
            Some(_) => unwritable.push(broker),
        }
    }
    // Slow commits are better than none, so slow members stay as far as the minimum needs them.
    let needed_slow = min_isr.saturating_sub(healthy_count);
    match slow.get(needed_slow..) {
        Some(spare) => [spare, &unwritable].concat(),
        None => Vec::new(),
    }
}
