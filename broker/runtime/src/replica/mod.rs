//! The replicas on this broker: each one's lock, and the queues that its effects go to.
//!
//! Nothing here waits or spawns long-running work. The layers above take work from the queues.

mod effect_queues;
mod follower_outbox;
mod high_watermarks;
mod local_replica;
mod pending_partitions;
mod registry;
mod send_queue;
mod tail_cache;
mod timers;
mod traffic;
mod wire;

pub(crate) use effect_queues::EffectQueues;
pub(crate) use follower_outbox::{
    FollowerOutbox, FollowerOutboxes, MIN_THROTTLED_CREDIT_BYTES, NewOutbox,
};
pub(crate) use high_watermarks::HighWatermarks;
pub use local_replica::{LocalReplica, LockedReplica, PlannedRead, Waiter};
pub(crate) use local_replica::{LogTask, PendingSend, ReplicaContext, ReplicaSendQueue};
pub(crate) use pending_partitions::PendingPartitions;
pub use registry::Replicas;
pub(crate) use send_queue::NextSend;
pub use tail_cache::{Batches, TailCache};
pub(crate) use timers::Timers;
pub use traffic::Traffic;
pub(crate) use traffic::TrafficByTopic;
pub(crate) use wire::{
    decode_follow, decode_follower_state, decode_item, decode_session, encode_item,
};
