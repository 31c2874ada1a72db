//! Replication streams. Each follower has two to each leader, with all their partitions multiplexed:
//! one for the partitions that commits wait for, and one for those that are catching up.

mod acknowledgements;
mod backoff;
mod disconnected_leader;
mod receiver;
mod sender;
mod throttle;

pub(crate) use acknowledgements::ReplicationServer;
pub use disconnected_leader::DisconnectedLeader;
pub(crate) use receiver::ReplicationReceiver;
pub(crate) use throttle::{ReplicationThrottle, TokenBucket};
