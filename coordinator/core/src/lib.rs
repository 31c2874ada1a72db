//! The decisions of the coordinator, which is Kafka's controller, as three state machines.
//!
//! - [`StandbyCoordinator`] watches the active coordinator, and decides when to take over.
//! - [`ActiveCoordinator`] holds a term, and turns requests and health reports into metadata deltas.
//! - [`HealthChecker`] checks the brokers for the active coordinator. It is separate so that it can
//!   run on its own thread.
//!
//! `handle_*` methods take input, and `poll*` methods give output. The time and random ids are
//! arguments: this crate has no clock, socket, task or random source, and knows neither gRPC nor
//! Kubernetes.
//!
//! ISR stands for a partition's in-sync replicas, and ELR for its eligible leader replicas (KIP-966).
//! A *metadata image* is the copy of the cluster state that a broker keeps on its volume.

mod active;
mod admin;
mod adoption;
mod broker_info;
mod broker_reports;
mod broker_requests;
mod clocks;
mod deleted_topics;
mod description;
mod disks;
mod draft;
mod failure_detector;
mod fencing;
mod finalization;
mod health_checker;
mod history;
mod leader_transfers;
mod limits;
mod log_election;
mod log_end;
mod losses;
mod lost_volumes;
mod moves;
mod object_storage;
mod partition_edit;
mod placement;
mod queries;
mod recovery;
mod request;
mod returned_volumes;
mod standby;
mod store_writer;

pub use active::{ActiveCoordinator, Effect, INTERNAL_TOPIC_PARTITIONS, POLL_INTERVAL, TermClaim};
pub use broker_info::BrokerInfo;
pub use broker_reports::{BrokerReport, BrokerReports, HighWatermark};
pub use clocks::{ClockReading, Clocks};
pub use description::{BrokerDescription, ClusterDescription, DataLoss, MoveProgress, Versions};
pub use failure_detector::{CheckNumber, CheckOutcome, MAX_MISSED_CHECKS};
pub use health_checker::{BrokerHealth, HealthCheck, HealthChecker, HealthReport};
pub use history::{CatchUp, MetadataHistory};
pub use limits::{
    MAX_ACLS, MAX_BROKERS, MAX_CLUSTER_PARTITIONS, MAX_MIRRORS, MAX_TOPIC_PARTITIONS, MAX_USERS,
};
pub use log_election::LogQuery;
pub use log_end::LogEnd;
pub use moves::DiskUsage;
pub use object_storage::{
    BucketEvent, BucketGoal, BucketJob, CommittedCatalog, LoadedBackup, ObjectStorageDescription,
};
pub use request::{
    AccessEdit, AdminOutcome, AdminOverride, AdminRejection, AdminResult, BrokerConfigEdit,
    BrokerIdentity, ConfigEdit, DeclaredUser, IsrChange, NewTopic, Reason, Reassignment,
    RegistrationRequest, Rejection, Reply, Request, RequestId, Response, TopicAlteration,
    TopicChange,
};
pub use standby::{CoordinatorStatus, StandbyCoordinator, StandbyEffect};
pub use store_writer::StoreWrite;
