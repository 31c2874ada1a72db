//! Clients that speak the Kafka protocol to the brokers, and record what they are told in the history.

mod bucket_admin;
mod client;
mod consumer;
mod group_member;
mod operator;
mod producer;
mod rereader;
mod topic_admin;
mod transactional;
mod workload;

pub(crate) use client::{Client, Failure};
pub(crate) use group_member::GROUP;
pub(crate) use operator::Operator;
pub(crate) use transactional::{is_transactional_key, table_key, transactional_id};
pub(crate) use workload::{create_topics, start};
