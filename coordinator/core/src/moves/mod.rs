//! The moves that nobody asked for one by one: those that the spec requires, and those that balance.
//!
//! Only a move that has begun is stored. The plan is made again from the state every so often, and
//! so needs nothing to be resumed.

mod balance;
mod layout;
mod progress;
mod required;
mod sizes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, PartitionId};
use millrace_metadata::{BrokerStatus, Change, ClusterState, Partition};

pub use progress::MoveProgress;
pub(crate) use required::{INTERNAL_FACTOR, wanted_factor};
pub use sizes::DiskUsage;

use crate::draft::{Draft, is_live, partitions};
use crate::placement::members;
use layout::{Layout, Step};
use sizes::Sizes;

const PLAN_INTERVAL: Duration = Duration::from_secs(30);
const MIN_PLAN_INTERVAL: Duration = Duration::from_millis(500);
/// After a change to the spec or to a broker, since others tend to follow.
const SETTLE_TIME: Duration = Duration::from_secs(10);
/// For the replicas that are being filled to gain on their leaders.
const PATIENCE: Duration = Duration::from_secs(30);
/// A broker fills a few replicas at a time, so that each is soon done; more, if they are small.
const LARGE_FILLS: usize = 4;
const SMALL_FILLS: usize = 256;
const SMALL_FILLS_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(crate) struct Moves {
    reviewed: Arc<ClusterState>,
    sizes: Sizes,
    /// Planned, and not begun.
    queue: Vec<Step>,
    /// The plan is not for the present spec or brokers.
    is_stale: bool,
    last_plan: Moment,
    next_plan: Moment,
    settled_at: Moment,
    is_moving: bool,
    /// The replicas that are being filled.
    fills: Vec<(PartitionId, BrokerId)>,
    /// The least that they have lacked together, and since when.
    best: Option<(u64, Moment)>,
    is_losing: bool,
    /// Something has changed that may let a step begin, or a broker be forgotten.
    may_begin: bool,
    may_retire: bool,
}

/// What one broker is receiving.
#[derive(Clone, Copy, Default)]
struct Intake {
    replicas: usize,
    bytes: u64,
}

impl Moves {
    pub(crate) fn review(&mut self, now: Moment, stored: &Arc<ClusterState>) {
        let before = std::mem::replace(&mut self.reviewed, stored.clone());
        let is_upset = before.spec() != stored.spec() || before.brokers().ne(stored.brokers());
        if is_upset {
            self.queue.clear();
            self.sizes.review(stored);
            self.settled_at = now + SETTLE_TIME;
        }
        let is_moving = partitions(stored).any(|(_, _, it)| it.reassignment.is_some());
        if is_moving != self.is_moving {
            self.sizes.outdate(now);
            self.next_plan = now;
        }
        let moving = partitions(stored).filter(|(_, _, it)| it.reassignment.is_some());
        let fills = moving.flat_map(|(_, id, it)| {
            it.brokers()
                .filter(|&broker| it.is_new_replica_catching_up(broker))
                .map(move |broker| (id, broker))
        });
        if std::mem::replace(&mut self.fills, fills.collect()) != self.fills {
            (self.best, self.is_losing) = (None, false);
        }
        let planned = self.queue.iter().filter(|step| step.is_required).count();
        self.is_stale |= is_upset || required::count(stored) != planned;
        (self.is_moving, self.may_begin, self.may_retire) = (is_moving, true, true);
    }

    pub(crate) fn poll_measurements(&mut self, now: Moment) -> Vec<BrokerId> {
        self.sizes.poll_due(now, self.is_moving || !self.queue.is_empty())
    }

    pub(crate) fn handle_disk_usage(
        &mut self,
        now: Moment,
        broker: BrokerId,
        usage: Option<DiskUsage>,
    ) {
        self.sizes.handle_disk_usage(now, broker, usage);
        let left_bytes = self.fills_left().map(|(_, left_bytes)| left_bytes).sum();
        self.best.take_if(|(best_bytes, _)| left_bytes < *best_bytes || *best_bytes == 0);
        self.is_losing = now.since(self.best.get_or_insert((left_bytes, now)).1) >= PATIENCE;
        self.may_begin = true;
    }

    pub(crate) fn make_due(&mut self, now: Moment, draft: &mut Draft) {
        // Failovers and requests go first, and what is decided here rests on what was reviewed.
        if draft.has_changes() || draft.position() != self.reviewed.position() {
            return;
        }
        // A replica that is being filled, or has just been, looks smaller than it is.
        let is_at_rest = !self.is_moving && self.sizes.are_current();
        let is_due = match self.is_stale {
            true => now >= self.last_plan + MIN_PLAN_INTERVAL && self.sizes.has_heard_all(),
            false => now >= self.next_plan && is_at_rest,
        };
        if is_due {
            self.plan(now, draft, is_at_rest);
        }
        if !self.is_stale && std::mem::take(&mut self.may_begin) && !self.queue.is_empty() {
            self.begin(draft);
        }
        if now >= self.settled_at && std::mem::take(&mut self.may_retire) {
            retire(draft);
        }
    }

    fn plan(&mut self, now: Moment, state: &ClusterState, is_at_rest: bool) {
        let is_settled = is_at_rest && now >= self.settled_at;
        let mut layout = Layout::new(state, &self.sizes);
        required::plan(&mut layout);
        if is_settled && !state.spec().balancing.is_off && is_healthy(state) {
            balance::plan(&mut layout);
        }
        (self.queue, self.is_stale, self.may_begin) = (layout.into_steps(), false, true);
        self.last_plan = now;
        self.next_plan = if is_settled { now + PLAN_INTERVAL } else { self.settled_at };
    }

    fn fills_left(&self) -> impl Iterator<Item = (BrokerId, u64)> {
        self.fills.iter().filter_map(|&(id, broker)| {
            Some((broker, self.sizes.left_bytes(id, self.reviewed.partition(id)?, broker)))
        })
    }

    fn begin(&mut self, draft: &mut Draft) {
        let mut intakes = BTreeMap::<BrokerId, Intake>::new();
        self.fills_left()
            .for_each(|(broker, left_bytes)| intakes.entry(broker).or_default().add(left_bytes));
        let (sizes, size) = (&self.sizes, draft.spec().broker_count);
        self.queue.retain(|step| {
            let found = draft.topic(step.id.topic).zip(draft.partition(step.id));
            let Some((_, partition)) = found.filter(|(topic, it)| {
                it.target_replicas() == step.from
                    && wanted_factor(size, topic, it) == step.to.len()
                    && (step.is_required || !it.is_pinned)
            }) else {
                return false;
            };
            let size_bytes = sizes.of(step.id, partition);
            let can_take = |broker| {
                let intake = intakes.get(&broker).copied().unwrap_or_default();
                intake.admits(size_bytes) && sizes.has_room(broker, intake.bytes + size_bytes)
            };
            // Without a leader it would copy nothing, and without a size it might not fit.
            let has_source = partition.leader.is_some_and(|it| sizes.knows(it));
            if !step.added(partition).all(|it| has_source && can_take(it)) {
                return true;
            }
            step.added(partition).for_each(|it| intakes.entry(it).or_default().add(size_bytes));
            let since = draft.next_sequence();
            draft.edit(step.id, |edit| edit.move_to(step.to.clone(), since));
            false
        });
    }
}

impl Intake {
    fn add(&mut self, size_bytes: u64) {
        (self.replicas, self.bytes) = (self.replicas + 1, self.bytes + size_bytes);
    }

    fn admits(self, size_bytes: u64) -> bool {
        self.replicas < LARGE_FILLS
            || (self.replicas < SMALL_FILLS && self.bytes + size_bytes <= SMALL_FILLS_BYTES)
    }
}

/// Balancing must not compete with a broker that catches up, nor take an absent one for empty.
fn is_healthy(state: &ClusterState) -> bool {
    let is_whole = |it: &Partition| it.out_of_sync_replicas().next().is_none();
    members(state).filter(|&it| is_live(state, it)).count() == state.spec().broker_count as usize
        && partitions(state).all(|(_, _, it)| is_whole(it))
}

/// Forgets the brokers that were scaled away, once they are empty and have stopped.
fn retire(draft: &mut Draft) {
    let staying = BTreeSet::from_iter(members(draft));
    let stopped = draft
        .brokers()
        .filter(|it| !staying.contains(&it.id))
        .filter(|it| it.status != BrokerStatus::Live);
    let mut gone: BTreeSet<_> = stopped.map(|it| it.id).collect();
    if !gone.is_empty() {
        partitions(draft).flat_map(|(_, _, it)| it.brokers()).for_each(|it| _ = gone.remove(&it));
    }
    for broker in gone {
        tracing::info!(%broker, "a broker has left the cluster");
        draft.change(Change::RemoveBroker(broker));
    }
}
