//! Tests of the coordinator's decisions, against a simulated store and scripted brokers.
#![allow(clippy::unwrap_used)]

mod access;
mod balancing;
mod clocks;
mod cloned_clusters;
mod deleted_topics;
mod disks;
mod elections;
mod harness;
mod health_checks;
mod losses;
mod mirrors;
mod moves;
mod object_storage;
mod omitted_settings;
mod overrides;
mod recovery;
mod registration;
mod restores;
mod returned_volumes;
mod standby;
mod store;
mod topics;
mod upgrades;
