//! The shards of groups that this broker serves: one for each partition of `__consumer_offsets` that
//! it leads.

mod load;
mod seat;

use std::collections::HashMap;
use std::sync::Arc;

use millrace_cluster::settings::OFFSETS_TOPIC;
use millrace_cluster::{ClusterState, LeaderEpoch, PartitionId};
use millrace_groups::shard_of;
use parking_lot::Mutex;

pub(crate) use seat::{Access, Seat, Shard};

use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Shards(Mutex<HashMap<PartitionId, Arc<Seat>>>);

/// Why a group's request was not served here, or may not have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unserved {
    Elsewhere,
    Loading,
    /// What was written is not committed, or nothing can be written.
    Uncommitted,
}

/// The partition that holds a group, once there is the topic.
pub(crate) fn partition_of(state: &ClusterState, group: &str) -> Option<PartitionId> {
    let topic = state.topic_named(OFFSETS_TOPIC)?;
    Some(PartitionId { topic: topic.id, index: shard_of(group, topic.partitions.len()) })
}

pub(crate) fn seat_of(node: &Arc<Node>, group: &str) -> Result<Arc<Seat>, Unserved> {
    let state = node.state();
    partition_of(&state, group).and_then(|id| seat(node, &state, id)).ok_or(Unserved::Elsewhere)
}

pub(crate) fn all_seats(node: &Arc<Node>) -> Vec<Arc<Seat>> {
    let state = node.state();
    let partitions =
        state.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|it| it.partitions_by_id());
    partitions.filter_map(|(id, _)| seat(node, &state, id)).collect()
}

/// Loads each shard as soon as it is ours: sessions must time out even if no request comes.
pub(crate) async fn take_over_shards(node: Arc<Node>) {
    let mut states = node.state.subscribe();
    while states.changed().await.is_ok() {
        all_seats(&node);
    }
}

fn seat(node: &Arc<Node>, state: &ClusterState, id: PartitionId) -> Option<Arc<Seat>> {
    let (epoch, hosted) = (led_epoch(node, state, id)?, node.replica(id)?);
    let mut seats = node.shards.0.lock();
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
        node.shards.0.lock().retain(|_, other| !Arc::ptr_eq(other, &held));
    });
    Some(seat)
}

fn led_epoch(node: &Node, state: &ClusterState, id: PartitionId) -> Option<LeaderEpoch> {
    node.member(state)?;
    state.partition(id).filter(|it| it.leader == Some(node.id)).map(|it| it.leader_epoch)
}
