//! The admin APIs for topics and their partitions.
//!
//! The broker authorizes and checks each item of a request. It forwards the valid changes to the coordinator,
//! except for DeleteRecords, which a partition's leader carries out itself.

mod alter_partition_reassignments;
mod create_partitions;
mod create_topics;
mod delete_records;
mod delete_topics;
mod describe_topic_partitions;
mod elect_leaders;
mod handlers;
mod list_partition_reassignments;

pub(crate) use handlers::TopicHandlers;
