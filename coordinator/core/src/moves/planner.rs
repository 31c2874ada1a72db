//! Decides when to plan moves, and begins the planned moves a few at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, PartitionId};
use millrace_metadata::{BrokerStatus, Change, ClusterState};

use super::disk_usage::{DiskUsage, DiskUsages};
use super::layout::{Layout, PlannedMove};
use super::{balance, progress, required};
use crate::description::MoveProgress;
use crate::draft::Draft;
use crate::placement::desired_replication_factor;
use crate::queries::{is_live, members, partitions};

const PLAN_INTERVAL: Duration = Duration::from_secs(30);
const MIN_PLAN_INTERVAL: Duration = Duration::from_millis(500);
/// Balancing waits this long after a change to the spec or to a broker, since more tend to follow.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
/// The moves count as stalled if the new replicas do not gain on their leaders for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A broker copies only a few replicas at a time, so that each is soon complete.
const MAX_INCOMING_REPLICAS: usize = 4;
/// A broker copies more replicas at a time if they are small: up to this number and total size.
const MAX_SMALL_INCOMING_REPLICAS: usize = 256;
const MAX_SMALL_INCOMING_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(crate) struct MovePlanner {
    /// The last stored state.
    state: Arc<ClusterState>,
    usages: DiskUsages,
    /// The moves that are planned, and have not begun.
    queue: Vec<PlannedMove>,
    /// The plan was not made for the current spec or brokers.
    is_plan_stale: bool,
    last_plan: Moment,
    next_plan: Moment,
    quiet_period_end: Moment,
    is_moving: bool,
    /// The new replicas that are catching up.
    new_replicas: Vec<(PartitionId, BrokerId)>,
    /// The fewest bytes that the new replicas have lacked in total, and since when.
    lowest_lag: Option<(u64, Moment)>,
    is_stalled: bool,
    /// Something has changed that may let a planned move begin.
    may_begin_moves: bool,
    /// Something has changed that may let a broker be unregistered.
    may_unregister: bool,
}

/// The replicas that one broker is copying.
#[derive(Clone, Copy, Default)]
struct Incoming {
    replicas: usize,
    bytes: u64,
}

impl MovePlanner {
    /// Takes a newly stored state.
    pub(crate) fn handle_state(&mut self, now: Moment, stored: &Arc<ClusterState>) {
        let before = std::mem::replace(&mut self.state, stored.clone());
        let has_cluster_changed =
            before.spec() != stored.spec() || before.brokers().ne(stored.brokers());
        if has_cluster_changed {
            self.queue.clear();
            self.usages.track_live_brokers(stored);
            self.quiet_period_end = now + QUIET_PERIOD;
        }
        let mut is_moving = false;
        let mut new_replicas = Vec::new();
        for (_, id, partition) in partitions(stored) {
            if partition.reassignment.is_some() {
                is_moving = true;
                let catching_up = partition
                    .brokers()
                    .filter(|&broker| partition.is_new_replica_catching_up(broker));
                new_replicas.extend(catching_up.map(|broker| (id, broker)));
            }
        }
        if is_moving != self.is_moving {
            self.is_moving = is_moving;
            self.usages.invalidate(now);
            self.next_plan = now;
        }
        if new_replicas != self.new_replicas {
            self.new_replicas = new_replicas;
            self.lowest_lag = None;
            self.is_stalled = false;
        }
        let planned = self.queue.iter().filter(|planned| planned.is_required).count();
        self.is_plan_stale |= has_cluster_changed || required::count(stored) != planned;
        self.may_begin_moves = true;
        self.may_unregister = true;
    }

    pub(crate) fn poll_disk_usage_queries(&mut self, now: Moment) -> Vec<BrokerId> {
        self.usages.poll_queries(now, self.is_moving || !self.queue.is_empty())
    }

    pub(crate) fn handle_disk_usage(
        &mut self,
        now: Moment,
        broker: BrokerId,
        usage: Option<DiskUsage>,
    ) {
        self.usages.handle_response(now, broker, usage);
        let lag_bytes = self.total_lag_bytes();
        self.lowest_lag
            .take_if(|(lowest_bytes, _)| lag_bytes < *lowest_bytes || *lowest_bytes == 0);
        let (_, since) = *self.lowest_lag.get_or_insert((lag_bytes, now));
        self.is_stalled = now.since(since) >= STALL_TIMEOUT;
        self.may_begin_moves = true;
    }

    /// Plans if that is due, begins the moves that can begin, and unregisters drained brokers.
    pub(crate) fn apply(&mut self, now: Moment, draft: &mut Draft) {
        // Failovers and requests go first, because the decisions here rest on the stored state.
        if draft.has_changes() || draft.position() != self.state.position() {
            return;
        }
        // A replica that is catching up, or has only just done so, looks smaller than it is.
        let are_sizes_reliable = !self.is_moving && self.usages.are_current();
        let is_plan_due = if self.is_plan_stale {
            now >= self.last_plan + MIN_PLAN_INTERVAL && self.usages.have_all_responded()
        } else {
            now >= self.next_plan && are_sizes_reliable
        };
        if is_plan_due {
            self.plan(now, draft, are_sizes_reliable);
        }
        if !self.is_plan_stale
            && std::mem::take(&mut self.may_begin_moves)
            && !self.queue.is_empty()
        {
            self.begin_moves(draft);
        }
        if now >= self.quiet_period_end && std::mem::take(&mut self.may_unregister) {
            unregister_drained_brokers(draft);
        }
    }

    /// Returns `None` if no move is in progress or needed.
    pub(crate) fn progress(&self, stored: &ClusterState) -> Option<MoveProgress> {
        let lag_bytes = self.total_lag_bytes();
        progress::describe(stored, &self.usages, &self.queue, lag_bytes, self.is_stalled)
    }

    fn plan(&mut self, now: Moment, state: &ClusterState, are_sizes_reliable: bool) {
        let is_quiet = are_sizes_reliable && now >= self.quiet_period_end;
        let mut layout = Layout::new(state, &self.usages);
        required::plan(&mut layout);
        if is_quiet && !state.spec().balancing.is_off && is_healthy(state) {
            balance::plan(&mut layout);
        }
        self.queue = layout.into_moves();
        self.is_plan_stale = false;
        self.may_begin_moves = true;
        self.last_plan = now;
        self.next_plan = if is_quiet { now + PLAN_INTERVAL } else { self.quiet_period_end };
    }

    /// Returns the broker of each new replica, and the bytes that the replica still has to copy.
    fn new_replica_lags(&self) -> impl Iterator<Item = (BrokerId, u64)> {
        self.new_replicas.iter().filter_map(|&(id, broker)| {
            Some((broker, self.usages.bytes_to_copy(id, self.state.partition(id)?, broker)))
        })
    }

    fn total_lag_bytes(&self) -> u64 {
        self.new_replica_lags().map(|(_, lag_bytes)| lag_bytes).sum()
    }

    fn begin_moves(&mut self, draft: &mut Draft) {
        let mut incoming = BTreeMap::<BrokerId, Incoming>::new();
        for (broker, lag_bytes) in self.new_replica_lags() {
            incoming.entry(broker).or_default().add(lag_bytes);
        }
        let usages = &self.usages;
        let broker_count = draft.spec().broker_count;
        self.queue.retain(|planned| {
            let id = planned.id;
            let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
                return false;
            };
            let is_still_wanted = partition.target_replicas() == planned.from
                && desired_replication_factor(broker_count, topic, partition) == planned.to.len()
                && (planned.is_required || !partition.is_pinned);
            if !is_still_wanted {
                return false;
            }
            let size_bytes = usages.partition_size(id, partition);
            // Without a leader a move would copy nothing, and without a size it might not fit.
            let has_source = partition.leader.is_some_and(|leader| usages.is_known(leader));
            let can_receive = |broker| {
                let incoming = incoming.get(&broker).copied().unwrap_or_default();
                has_source
                    && incoming.can_add(size_bytes)
                    && usages.has_space(broker, incoming.bytes + size_bytes)
            };
            if !planned.added_brokers(partition).all(can_receive) {
                return true;
            }
            for broker in planned.added_brokers(partition) {
                incoming.entry(broker).or_default().add(size_bytes);
            }
            let sequence = draft.next_sequence();
            draft.edit_partition(id, |edit| edit.reassign(planned.to.clone(), sequence));
            false
        });
    }
}

impl Incoming {
    fn add(&mut self, size_bytes: u64) {
        self.replicas += 1;
        self.bytes += size_bytes;
    }

    fn can_add(self, size_bytes: u64) -> bool {
        self.replicas < MAX_INCOMING_REPLICAS
            || (self.replicas < MAX_SMALL_INCOMING_REPLICAS
                && self.bytes + size_bytes <= MAX_SMALL_INCOMING_BYTES)
    }
}

/// Returns whether all declared brokers are live and all replicas are in sync. Balancing must not
/// compete with a broker that is catching up, nor take an absent broker for an empty one.
fn is_healthy(state: &ClusterState) -> bool {
    let live_count = members(state).filter(|&broker| is_live(state, broker)).count();
    live_count == state.spec().broker_count as usize
        && partitions(state)
            .all(|(_, _, partition)| partition.out_of_sync_replicas().next().is_none())
}

/// Unregisters the brokers that were scaled away, once they hold no replica and have stopped.
fn unregister_drained_brokers(draft: &mut Draft) {
    let members: BTreeSet<_> = members(draft).collect();
    let stopped = draft
        .brokers()
        .filter(|broker| !members.contains(&broker.id) && broker.status != BrokerStatus::Live);
    let mut drained: BTreeSet<_> = stopped.map(|broker| broker.id).collect();
    if drained.is_empty() {
        return;
    }
    for broker in partitions(draft).flat_map(|(_, _, partition)| partition.brokers()) {
        drained.remove(&broker);
    }
    for broker in drained {
        tracing::info!(%broker, "a broker has left the cluster");
        draft.apply(Change::RemoveBroker(broker));
    }
}
