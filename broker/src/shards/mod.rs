//! The shards that this broker serves: one for each partition of an internal topic that it leads.
//! Each holds a state machine, of groups or of transactions, whose state is that partition's log.

mod budget;
mod groups;
mod load;
mod markers;
mod seat;
mod transactions;

use std::collections::HashMap;
use std::fmt::{Debug, Display};
use std::sync::Arc;

use millrace_groups::{CoordinatorRecord, GroupContext, partition_for};
use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionId};
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_log::Log;
use millrace_metadata::ClusterState;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use groups::Groups;
pub(crate) use markers::write_marker;
pub(crate) use millrace_transactions::TransactionCoordinator as Transactions;
pub(crate) use seat::{Access, Seat};
pub(crate) use transactions::context_of;

use self::budget::Usage;
use crate::memory::MemoryBudgets;
use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Shards {
    groups: Mutex<Seats<Groups>>,
    transactions: Mutex<Seats<Transactions>>,
    group_usage: Arc<Usage>,
    transaction_usage: Arc<Usage>,
}

impl Shards {
    pub(crate) fn group_state_bytes(&self) -> usize {
        self.group_usage.used_bytes()
    }

    pub(crate) fn transaction_state_bytes(&self) -> usize {
        self.transaction_usage.used_bytes()
    }

    /// For each internal topic, how many of its partitions this broker refuses to load.
    pub(crate) fn unreadable_partitions(&self) -> [(&'static str, usize); 2] {
        [self.count_unreadable::<Groups>(), self.count_unreadable::<Transactions>()]
    }

    fn count_unreadable<M: Machine>(&self) -> (&'static str, usize) {
        (M::TOPIC, M::seats(self).lock().values().filter(|seat| seat.is_unreadable()).count())
    }
}

type Seats<M> = HashMap<PartitionId, Arc<Seat<M>>>;

/// What a [`Seat`] needs of its state machine.
pub(crate) trait Machine: Debug + Send + Sized + 'static {
    const TOPIC: &str;
    type Loader: Default + Send;
    /// What follows a write.
    type Sequel;

    fn seats(shards: &Shards) -> &Mutex<Seats<Self>>;
    fn usage(shards: &Shards) -> &Arc<Usage>;
    fn limit_bytes(budgets: &MemoryBudgets) -> usize;
    fn size_bytes(&self) -> usize;
    /// A record in a transaction has a `producer`.
    fn replay(
        loader: &mut Self::Loader,
        record: &Record<'_>,
        producer: Option<i64>,
    ) -> Result<(), impl Display>;
    fn replay_marker(_: &mut Self::Loader, _: TransactionMarker) {}
    /// The partition may have lost records after those that have been replayed so far.
    fn replay_truncation(_: &mut Self::Loader) {}
    /// All of `log` has been replayed.
    fn replay_end(_: &mut Self::Loader, _log: &Log) {}
    fn finish(loader: Self::Loader, around: GroupContext<'_>) -> Self;
    /// Comes before every request and every timer.
    fn handle_state(&mut self, _: GroupContext<'_>) {}
    fn next_timer(&self, around: GroupContext<'_>) -> Moment;
    fn handle_timer(&mut self, node: &Node, around: GroupContext<'_>);
    fn poll_write(&mut self) -> Option<Write<Self::Sequel>>;
    /// Nothing of it may leave the broker before `end` is committed, or outlast the `tenure`.
    fn carry_out(
        sequel: Self::Sequel,
        seat: &Arc<Seat<Self>>,
        node: &Arc<Node>,
        tenure: &CancellationToken,
        end: Offset,
    );
}

#[derive(Debug)]
pub(crate) struct Write<S> {
    /// The group or the transactional id.
    key: String,
    producer: Option<(i64, i16)>,
    entries: Vec<CoordinatorRecord>,
    sequel: S,
}

/// Why a request was not served here, or may not have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unserved {
    Elsewhere,
    Loading,
    /// What was written is not committed, or nothing can be written.
    Uncommitted,
    /// The partition holds a record that this release cannot read.
    Unreadable,
}

/// The partition that holds a group or a transactional id, once there is the topic.
pub(crate) fn partition_of(state: &ClusterState, topic: &str, key: &str) -> Option<PartitionId> {
    let topic = state.topic_by_name(topic)?;
    Some(PartitionId { topic: topic.id, index: partition_for(key, topic.partitions.len()) })
}

/// The broker that serves a group or a transactional id, if any does.
pub(crate) fn leader_of(state: &ClusterState, topic: &str, key: &str) -> Option<BrokerId> {
    state.partition(partition_of(state, topic, key)?)?.leader
}

pub(crate) fn seat_of<M: Machine>(node: &Arc<Node>, key: &str) -> Result<Arc<Seat<M>>, Unserved> {
    let state = node.state();
    partition_of(&state, M::TOPIC, key)
        .and_then(|id| seat_at(node, &state, id))
        .ok_or(Unserved::Elsewhere)
}

pub(crate) fn all_seats<M: Machine>(node: &Arc<Node>) -> Vec<Arc<Seat<M>>> {
    let state = node.state();
    let partitions = state.topic_by_name(M::TOPIC).into_iter().flat_map(|it| it.partitions_by_id());
    partitions.filter_map(|(id, _)| seat_at(node, &state, id)).collect()
}

/// Loads each shard as soon as it is ours: its timers must run even if no request comes.
pub(crate) async fn take_over(node: Arc<Node>) {
    let mut states = node.state.subscribe();
    while states.changed().await.is_ok() {
        all_seats::<Groups>(&node);
        all_seats::<Transactions>(&node);
    }
}

pub(crate) fn seat_at<M: Machine>(
    node: &Arc<Node>,
    state: &ClusterState,
    id: PartitionId,
) -> Option<Arc<Seat<M>>> {
    let (epoch, hosted) = (led_epoch(node, state, id)?, node.replica(id)?);
    let mut seats = M::seats(&node.shards).lock();
    if let Some(seat) = seats.get(&id).filter(|seat| seat.epoch >= epoch) {
        return Some(seat.clone());
    }
    let (seat, node) = (Seat::new(hosted, epoch), node.clone());
    seats.insert(id, seat.clone());
    let held = seat.clone();
    node.clone().spawn(async move {
        tokio::select! {
            () = held.run(&node) => {}
            () = node.await_state(|state| led_epoch(&node, state, id) != Some(epoch)) => {}
        }
        held.vacate();
        M::seats(&node.shards).lock().retain(|_, other| !Arc::ptr_eq(other, &held));
    });
    Some(seat)
}

fn led_epoch(node: &Node, state: &ClusterState, id: PartitionId) -> Option<LeaderEpoch> {
    node.member(state)?;
    state.partition(id).filter(|it| it.leader == Some(node.id)).map(|it| it.leader_epoch)
}
