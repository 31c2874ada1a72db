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
pub use effect::{Effect, Lane, Proposal};
pub use error::ReplicaError;
pub use leader::{Acks, Produce};
pub use message::{Follow, FromLeader, Marks, Outgoing, Standing, Subscription};
pub use mirroring::Copied;
pub use replica::{Brokers, Replica, View};
pub use serving::Serving;
pub use transactions::Pass;
