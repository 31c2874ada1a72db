//! The broker's dealings with the coordinator, which is Kafka's controller.

mod admin;
mod channel;
mod contact;
mod deleted_topics;
mod health_check;
mod log_queries;
mod metadata_loader;
mod registration;
mod replica_reports;

pub use admin::{AUTO_CREATE_TIMEOUT, MIN_ADMIN_TIMEOUT};
pub use channel::{CoordinatorChannel, CoordinatorClient};
pub(crate) use contact::ContactWatcher;
pub use contact::CoordinatorContact;
pub(crate) use deleted_topics::DeletedTopics;
pub(crate) use health_check::HealthCheckService;
pub(crate) use log_queries::LogQueries;
pub(crate) use metadata_loader::{MetadataLoader, MetadataWriter};
pub(crate) use registration::Registration;
pub(crate) use replica_reports::ReplicaReporter;
