//! Replication throttles (KIP-73): which replicas catch up at a limited rate, and what that rate
//! is.

use std::num::NonZeroU64;

use millrace_ids::{BrokerId, PartitionId};

use super::catalog::{
    FOLLOWER_RATE, FOLLOWER_THROTTLED, LEADER_RATE, LEADER_THROTTLED, LOG_DIR_RATE,
};
use super::setting::{Setting, parse_replica};
use crate::{ClusterState, Partition};

const DEFAULT_THROTTLE_BYTES: NonZeroU64 =
    NonZeroU64::new(100 << 20).expect("the default is not zero");

#[derive(Clone, Copy, Debug)]
pub enum ThrottleDirection {
    Sending,
    Receiving,
}

/// Whether an admin client may set this key on a broker.
pub fn is_dynamic(key: &str) -> bool {
    [LEADER_RATE, FOLLOWER_RATE, LOG_DIR_RATE]
        .iter()
        .any(|setting| setting.cluster_key == Some(key))
}

/// Returns how many bytes per second `broker` may send or receive for all throttled replicas
/// together.
pub fn throttle_bytes_per_second(
    state: &ClusterState,
    broker: BrokerId,
    direction: ThrottleDirection,
) -> NonZeroU64 {
    let key = match direction {
        ThrottleDirection::Sending => LEADER_RATE.cluster_key,
        ThrottleDirection::Receiving => FOLLOWER_RATE.cluster_key,
    };
    let layers =
        [state.broker_config(Some(broker)), state.broker_config(None), &state.spec().config];
    let configured = layers.iter().find_map(|config| config.get(key?)?.trim().parse().ok());
    configured
        .or(state.spec().balancing.throttle_bytes_per_second)
        .unwrap_or(DEFAULT_THROTTLE_BYTES)
}

/// Whether replication to `follower` is throttled. The follower must be outside the ISR.
pub fn is_throttled(
    state: &ClusterState,
    id: PartitionId,
    partition: &Partition,
    follower: BrokerId,
) -> bool {
    let Some(topic) = state.topic(id.topic) else { return false };
    let is_listed = |setting: &Setting, broker: BrokerId| {
        let names_replica =
            |item: &str| item.trim() == "*" || parse_replica(item) == Some((id.index, broker.0));
        let list = setting.topic_key.and_then(|key| topic.config.get(key));
        list.is_some_and(|list| list.split(',').any(names_replica))
    };
    partition.is_new_replica_catching_up(follower)
        || is_listed(&FOLLOWER_THROTTLED, follower)
        || partition.leader.is_some_and(|leader| is_listed(&LEADER_THROTTLED, leader))
}
