//! The coordinator's decisions, played against a store and brokers that exist only here.
#![allow(clippy::unwrap_used)]

mod access;
mod balancing;
mod clocks;
mod consent;
mod copies;
mod deleted_topics;
mod disks;
mod elections;
mod liveness;
mod losses;
mod membership;
mod mirrors;
mod moves;
mod omissions;
mod recovery;
mod standby;
mod store;
mod topics;
mod upgrades;
mod world;
