//! The coordinator's decisions, as three state machines.
//!
//! - [`StandbyCoordinator`] watches the holder of the term, and says when to take over.
//! - [`ActiveCoordinator`] holds a term: it turns requests and reports into deltas.
//! - [`HealthChecker`] checks the brokers on its behalf. It is apart so that it can have its own thread.
//!
//! `handle_*` takes input and `poll*` gives output. Time and random ids come in as arguments: this
//! crate owns no clock, socket, task or random source, and knows neither gRPC nor Kubernetes.

mod active;
mod adoption;
mod broker_reports;
mod clocks;
mod deleted_topics;
mod disks;
mod draft;
mod election;
mod history;
mod ledger;
mod liveness;
mod log_election;
mod log_end;
mod losses;
mod lost;
mod moves;
mod placement;
mod pulse;
mod recovery;
mod request;
mod sighting;
mod standby;
mod transfers;

pub use active::{ActiveCoordinator, Effect, POLL_INTERVAL, TermClaim};
pub use broker_reports::{BrokerReport, BrokerReports};
pub use clocks::{ClockReading, Clocks};
pub use history::{CatchUp, MetadataHistory};
pub use ledger::StoreWrite;
pub use liveness::{BrokerHealth, HealthCheck, HealthChecker, HealthReport, HighWatermark};
pub use log_election::LogQuery;
pub use log_end::LogEnd;
pub use moves::{DiskUsage, MoveProgress};
pub use pulse::{CheckNumber, CheckOutcome, MAX_MISSED_CHECKS};
pub use request::{
    AccessEdit, AdminOutcome, AdminOverride, AdminRejection, AdminResult, BrokerConfigEdit,
    BrokerDescription, BrokerIdentity, ClusterDescription, ConfigEdit, DataLoss, DeclaredUser,
    IsrChange, NewTopic, Reason, Reassignment, RegistrationRequest, Rejection, Reply, Request,
    RequestId, Response, TopicAlteration, TopicChange, Versions,
};
pub use sighting::BrokerInfo;
pub use standby::{CoordinatorStatus, StandbyCoordinator, StandbyEffect};

/// Bounds every map that is keyed by broker.
pub const MAX_BROKERS: usize = 1000;
/// In one topic, and in one request.
pub const MAX_TOPIC_PARTITIONS: usize = 10_000;
pub const MAX_CLUSTER_PARTITIONS: usize = 200_000;
pub const MAX_MIRRORS: usize = 32;
/// And as many quotas.
pub const MAX_USERS: usize = 10_000;
pub const MAX_ACLS: usize = 100_000;
