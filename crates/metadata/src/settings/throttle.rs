//! Which replicas catch up at a limited rate, and at what rate (KIP-73).

use std::num::NonZeroU64;

use millrace_ids::{BrokerId, PartitionId};

use super::catalog::{
    FOLDER_RATE, FOLLOWER_RATE, FOLLOWER_THROTTLED, LEADER_RATE, LEADER_THROTTLED,
};
use super::setting::{Setting, listed_replica};
use crate::{ClusterState, Partition};

const DEFAULT_THROTTLE_BYTES: NonZeroU64 = NonZeroU64::new(100 << 20).expect("it is not zero");

#[derive(Clone, Copy, Debug)]
pub enum ThrottleDirection {
    Sending,
    Receiving,
}

/// Whether an admin client may set this key on a broker.
pub fn is_dynamic(key: &str) -> bool {
    [LEADER_RATE, FOLLOWER_RATE, FOLDER_RATE].iter().any(|it| it.cluster_key == Some(key))
}

/// The bytes a second that `broker` spends on all throttled replicas together.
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
    let stated = layers.iter().find_map(|config| config.get(key?)?.trim().parse().ok());
    stated.or(state.spec().balancing.throttle_bytes_per_second).unwrap_or(DEFAULT_THROTTLE_BYTES)
}

/// For a `follower` that is out of sync.
pub fn is_throttled(
    state: &ClusterState,
    id: PartitionId,
    partition: &Partition,
    follower: BrokerId,
) -> bool {
    let Some(topic) = state.topic(id.topic) else { return false };
    let lists = |setting: &Setting, broker: BrokerId| {
        let is_it =
            |item: &str| item.trim() == "*" || listed_replica(item) == Some((id.index, broker.0));
        setting
            .topic_key
            .and_then(|key| topic.config.get(key))
            .is_some_and(|it| it.split(',').any(is_it))
    };
    partition.is_new_replica_catching_up(follower)
        || lists(&FOLLOWER_THROTTLED, follower)
        || partition.leader.is_some_and(|leader| lists(&LEADER_THROTTLED, leader))
}
