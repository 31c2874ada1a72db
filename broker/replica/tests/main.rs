//! Tests of three replicas of one partition on simulated disks. Each test acts as the network and
//! the coordinator, and is named after the rule that it checks.
#![allow(clippy::unwrap_used)]

mod cleaning;
mod cluster;
mod commit;
mod disks;
mod isr;
mod leadership;
mod mirroring;
mod storage;
mod tiering;
mod transactions;
