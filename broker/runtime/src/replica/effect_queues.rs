//! The broker-wide queues that replicas' effects go to.

use std::sync::Arc;

use super::follower_outbox::FollowerOutboxes;
use super::high_watermarks::HighWatermarks;
use super::pending_partitions::PendingPartitions;
use super::tail_cache::TailCache;
use super::timers::Timers;

/// Each queue's lock is held only briefly, and no other lock is taken under it but a tail's.
#[derive(Debug)]
pub(crate) struct EffectQueues {
    pub(crate) tail_cache: Arc<TailCache>,
    pub(crate) timers: Arc<Timers>,
    pub(crate) high_watermarks: Arc<HighWatermarks>,
    pub(crate) follower_outboxes: FollowerOutboxes,
    /// The partitions whose leader wants to change the ISR.
    pub(crate) isr_changes: Arc<PendingPartitions>,
    /// The partitions whose log has failed.
    pub(crate) failures: Arc<PendingPartitions>,
}
