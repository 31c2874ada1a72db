//! One replica of one partition, as a state machine.
//!
//! Events and the time go in through `handle_*`; effects come out of [`Replica::poll_effect`]. The
//! crate owns no socket, clock, task or random source, and knows neither gRPC nor Kafka's requests.
//! Blocking work leaves as a [`DiskJob`], one at a time.

mod disk;
mod effect;
mod error;
mod follower;
mod leader;
mod message;
mod mirroring;
mod progress;
mod replica;
mod serving;
mod transactions;
mod waiters;

pub use disk::{DiskJob, DiskOutcome};
pub use effect::{Effect, IsrChange, StreamKind};
pub use error::ReplicaError;
pub use leader::{Acks, Produce};
pub use message::{
    Follow, FollowerState, FromLeader, LeaderWatermarks, Outgoing, ReplicationSession,
};
pub use mirroring::MirrorFetch;
pub use replica::{Brokers, PartitionView, Replica};
pub use serving::ServingReplica;
pub use transactions::VerificationGuard;
