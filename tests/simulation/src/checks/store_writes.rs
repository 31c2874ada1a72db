//! Checks each write to a cluster's store, at the moment when it takes effect.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment, Offset, PartitionId};
use millrace_log::{Log, LogConfig};
use millrace_metadata::{BrokerStatus, Change, ClusterState, Delta, Loss, LostRange};
use tokio::sync::mpsc;

use crate::cluster::{BrokerHost, Cluster};
use crate::environment::executor::now;
use crate::environment::socket::Machine;
use crate::environment::store::StoredWrite;
use crate::history::{Check, History, Place};
use crate::records::{self, Entry};
use crate::topics::{PERMANENT, Partition, WRITTEN};
use crate::world::World;

/// A DeleteRecords may be acknowledged while the report of a loss is on its way to the store.
const LOSS_REPORT_TIME: Duration = Duration::from_secs(2);
/// A broker's restart rightly changes an ISR, so the count starts again whenever a broker registers.
const MAX_ISR_CHANGES_PER_SECOND: usize = 20;

pub(crate) async fn check_store_writes(
    world: Rc<World>,
    cluster: Rc<Cluster>,
    mut writes: mpsc::UnboundedReceiver<StoredWrite>,
) {
    let mut first_id = None;
    let mut isr_changes = IsrChanges::default();
    while let Some(StoredWrite { delta, state }) = writes.recv().await {
        let history = &mut *world.history.borrow_mut();
        first_id = first_id.or(state.id());
        history.is_erased |= state.id().is_some() && state.id() != first_id;
        history.was_store_rebuilt |= delta.is_none();
        check_format_level(history, &cluster, delta.as_ref(), &state);
        isr_changes.check(history, &state);
        for broker in state.brokers() {
            if !cluster.role.owns(Machine::at(broker.peer_address)) {
                let detail = format!("a broker at {} has registered", broker.peer_address);
                history.report(Check::TakenOverByClone, Place::Cluster, detail);
            }
        }
        for change in delta.iter().flat_map(Delta::changes) {
            match change {
                Change::RecordLoss(loss) if world.plan.is_within_budget() => {
                    check_no_alarm(history, loss)
                }
                Change::RecordLoss(loss) => {
                    for range in &loss.ranges {
                        check_loss(history, &cluster, &state, range, loss.is_certain);
                    }
                }
                _ => {}
            }
        }
    }
}

#[derive(Default)]
struct IsrChanges {
    /// The ISR of each partition, and when it changed during the last second.
    partitions: BTreeMap<PartitionId, (Vec<BrokerId>, VecDeque<Moment>)>,
    last_broker_epoch: Option<BrokerEpoch>,
}

impl IsrChanges {
    fn check(&mut self, history: &mut History, state: &ClusterState) {
        let last_broker_epoch = state.brokers().map(|broker| broker.epoch).max();
        if std::mem::replace(&mut self.last_broker_epoch, last_broker_epoch) != last_broker_epoch {
            self.partitions.clear();
        }
        for known in PERMANENT {
            let Some(id) = known.id(state) else { continue };
            let Some(partition) = state.partition(id) else { continue };
            let (isr, changed_at) = self.partitions.entry(id).or_default();
            if *isr == partition.isr {
                continue;
            }
            isr.clone_from(&partition.isr);
            changed_at.retain(|&moment| now().since(moment) < Duration::from_secs(1));
            changed_at.push_back(now());
            if changed_at.len() == MAX_ISR_CHANGES_PER_SECOND + 1 {
                let detail = "the ISR changes again and again";
                history.report(Check::IsrFlaps, Place::Partition(known), detail);
            }
        }
    }
}

fn check_format_level(
    history: &mut History,
    cluster: &Cluster,
    delta: Option<&Delta>,
    state: &ClusterState,
) {
    let level = state.format_level();
    let mut changes = delta.into_iter().flat_map(Delta::changes);
    if let Some(change) = changes.find(|change| !level.allows(change.min_level())) {
        history.report(Check::AboveFormatLevel, Place::Cluster, format!("{change:?} is stored"));
    }
    if level > cluster.finalized_level.get() {
        cluster.finalized_level.set(level);
        if let Some(broker) = state.brokers().find(|broker| broker.max_format_level < level) {
            let detail = format!("broker {} does not support level {level}", broker.id);
            history.report(Check::AboveFormatLevel, Place::Cluster, detail);
        }
    }
}

/// Within the budget nothing is lost, so the coordinator may report at most a possible loss.
fn check_no_alarm(history: &mut History, loss: &Loss) {
    for range in loss.ranges.iter().filter(|_| loss.is_certain) {
        // The replica with the intact copy may have applied a DeleteRecords that the leader lost in a crash.
        let end = range.last_offset.map_or(Offset(i64::MAX), |last| Offset(last + 1));
        match find_partition(range).map(|partition| history.of(partition)) {
            Some(known)
                if end <= known.requested_start_offset
                    && end > known.acknowledged_start_offset(LOSS_REPORT_TIME) =>
            {
                known.dispensable_offset = known.dispensable_offset.max(end);
            }
            _ => history.report(Check::FalseAlarm, Place::Cluster, &range.message),
        }
    }
}

fn find_partition(range: &LostRange) -> Option<Partition> {
    PERMANENT
        .into_iter()
        .find(|known| (known.topic, known.index) == (&range.topic, range.partition))
}

/// Records the loss, and checks that no replica's volume still has a record that the coordinator gives up.
fn check_loss(
    history: &mut History,
    cluster: &Cluster,
    state: &ClusterState,
    range: &LostRange,
    is_certain: bool,
) {
    let Some(partition) = find_partition(range) else { return };
    // An election gives up all later offsets too, whether or not the coordinator knew of them.
    let is_corruption = range.message.contains(" are corrupt ");
    let last_offset = range.last_offset.filter(|_| is_corruption);
    let offsets = Offset(range.first_offset)..Offset(last_offset.map_or(i64::MAX, |last| last + 1));
    // After a loss, the history also holds records that are rightly gone, and that a stale replica may keep.
    let is_first = history.losses.iter().all(|(other, _)| *other != partition);
    history.losses.push((partition, offsets.clone()));
    if !is_first || !WRITTEN.contains(&partition) || history.has_accepted_loss_early {
        return;
    }
    let known = history.of(partition);
    let from = offsets.start.max(known.requested_start_offset).min(offsets.end);
    let Some((&offset, &entry)) = known.entries.range(Range { start: from, ..offsets }).next()
    else {
        return;
    };
    let leader = partition.id(state).and_then(|id| state.partition(id)?.leader);
    let leader_log = leader.and_then(|leader| open_log(cluster.broker(leader), state, partition));
    let has_copy = |broker: &&BrokerHost| {
        let Some(log) = open_log(broker, state, partition) else { return false };
        // A log that has diverged may hold an earlier attempt of the same record at the same offset.
        let has_diverged = leader_log.as_ref().is_some_and(|leader_log| {
            let epochs = [leader_log, &log].map(|log| log.epoch_at(offset + -1));
            matches!(epochs, [Some(one), Some(other)] if one != other)
        });
        !has_diverged && read_entry(&log, offset) == Some(entry)
    };
    // If no record is known to be missing, a partition does not wait for a replica that is absent or has failed.
    let counts = |broker: &&BrokerHost| {
        let status = state.broker(broker.id).map(|registration| registration.status);
        is_certain || (status == Some(BrokerStatus::Live) && !broker.has_had_disk_errors())
    };
    if let Some(broker) = cluster.brokers.iter().filter(counts).find(has_copy) {
        let detail = format!("broker {} has the record, but {}", broker.id, range.message);
        history.report(Check::LostDespiteSoundCopy, Place::Offset(partition, offset), detail);
    }
}

/// Returns the log that a broker would find if it started now.
fn open_log(broker: &BrokerHost, state: &ClusterState, partition: Partition) -> Option<Log> {
    let directory = broker.log_directory(state, partition.id(state)?)?;
    let files = broker.device().files.duplicate();
    files.set_foreign_bytes(0);
    let config = LogConfig { segment_bytes: u64::MAX, segment_age: Duration::MAX };
    Log::open(Arc::new(files), directory, config).ok()
}

fn read_entry(log: &Log, offset: Offset) -> Option<Entry> {
    if !(records::first_local_offset(log)..log.end_offset()).contains(&offset) {
        return None;
    }
    let chunk = log.plan_read(offset, log.end_offset(), 1, true).run().ok()?;
    let (entries, _) = records::read(&chunk.bytes, offset, None);
    entries.first().filter(|(found, _)| *found == offset).map(|&(_, entry)| entry)
}
