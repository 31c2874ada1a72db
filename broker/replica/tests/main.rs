//! Three replicas of one partition on simulated disks. Each test plays the network and the
//! coordinator by hand, and names the rule that it holds.
#![allow(clippy::unwrap_used)]

mod cleaning;
mod commit;
mod disks;
mod in_sync;
mod leadership;
mod mirroring;
mod storage;
mod transactions;
mod trio;
