//! The coordinator's decisions, as three state machines.
//!
//! - [`Standby`] watches the holder of the term, and says when to take over.
//! - [`Active`] holds a term: it turns requests and reports into deltas.
//! - [`Liveness`] checks the brokers on its behalf. It is apart so that it can have its own thread.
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

pub use active::{Active, Claim, Effect, TICK};
pub use broker_reports::{BrokerReport, BrokerReports};
pub use clocks::{ClockReading, Clocks};
pub use history::{CatchUp, History};
pub use ledger::Write;
pub use liveness::{Check, Committed, Liveness, Report, Verdict};
pub use log_election::LogQuery;
pub use log_end::LogEnd;
pub use moves::{MoveProgress, Usage};
pub use pulse::{CheckNumber, MISSES, Outcome};
pub use request::{
    AccessEdit, AdminRejection, Alteration, Answer, BrokerDescription, BrokerEdit, ConfigEdit,
    Consent, DataLoss, DeclaredUser, Description, Member, NewTopic, Proposal, Reason, Reassignment,
    Registration, Rejection, Reply, Request, Ticket, TopicChange, TopicOutcome, TopicResult,
    Versions,
};
pub use sighting::Sighting;
pub use standby::{Standby, StandbyEffect, Standing};

/// Bounds every map that is keyed by broker.
pub const MAX_BROKERS: usize = 1000;
/// In one topic, and in one request.
pub const MAX_TOPIC_PARTITIONS: usize = 10_000;
pub const MAX_CLUSTER_PARTITIONS: usize = 200_000;
pub const MAX_MIRRORS: usize = 32;
/// And as many quotas.
pub const MAX_USERS: usize = 10_000;
pub const MAX_ACLS: usize = 100_000;
