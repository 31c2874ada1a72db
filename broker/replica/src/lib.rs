//! One replica of one partition, as a state machine.
//!
//! Events and the time go in through the `handle_*` methods, and effects come out of
//! [`Replica::poll_effect`]. The crate owns no socket, clock, task or source of randomness, and
//! knows neither gRPC nor Kafka's requests. The caller runs blocking work as a [`DiskJob`], one job
//! at a time.
//!
//! Two kinds of time are passed in. `now` is a monotonic time for deadlines, and `wall_time` is the
//! time of day that the log stores.

mod disk_job;
mod effect;
mod error;
mod follower;
mod leader;
mod message;
mod mirroring;
mod progress;
mod replica;
mod serving;
mod shared_state;
mod transactions;
mod view;
mod waiters;

pub use disk_job::{DiskJob, DiskOutcome};
pub use effect::{Effect, IsrChange, StreamKind};
pub use error::ReplicaError;
pub use leader::{Acks, Produce};
pub use message::{
    Follow, FollowerState, FromLeader, LeaderWatermarks, Outgoing, ReplicationSession,
};
pub use mirroring::MirrorFetch;
pub use replica::{CompactionGuard, Replica};
pub use serving::ServingReplica;
pub use transactions::VerificationGuard;
pub use view::{Brokers, PartitionView};
