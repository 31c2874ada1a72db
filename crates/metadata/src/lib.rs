//! The cluster state, the deltas that change it, and the settings that it holds.
//!
//! Every part of Millrace shares these types. The crate does no I/O, and knows neither Kubernetes
//! nor Kafka's wire format.

pub mod access;
mod clock;
mod delta;
mod encoding;
mod format;
mod listeners;
mod loss;
pub mod mirror;
pub mod object_storage;
mod partition;
pub mod pattern;
pub mod settings;
mod state;

/// The stored form of the state, generated from `proto/state.proto`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/millrace.state.v1.rs"));
}

pub use clock::{AgreedTime, CLOCK_TOLERANCE_MS, ClusterClock, ClusterTime, TimeBasis};
pub use delta::{ApplyError, Change, Delta};
pub use encoding::DecodeError;
pub use format::{FIRST_RELEASE, FormatLevel, RELEASE};
pub use listeners::{Address, AdvertisedListener, PLAIN_LISTENER};
pub use loss::{Loss, LostRange, UncleanTruncation, UncleanTruncations};
pub use partition::{OngoingReassignment, Partition, ReplicaAssignment};
pub use proto::{DiskCondition, DiskReport};
pub use settings::Config;
pub use state::{
    Balancing, BrokerRegistration, BrokerStatus, ClusterSpec, ClusterState, MetadataPosition,
    OwningResource, Topic,
};
