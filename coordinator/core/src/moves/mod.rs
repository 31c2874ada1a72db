//! The reassignments that the coordinator starts by itself: those that the spec requires, and those
//! that balance the brokers. A *move* is the reassignment of one partition.
//!
//! Only a move that has begun is stored. The plan is made again from the cluster state at intervals,
//! so a new coordinator needs nothing else to resume it.

mod balance;
mod disk_usage;
mod layout;
mod planner;
mod progress;
mod required;

pub use disk_usage::DiskUsage;
pub(crate) use planner::MovePlanner;
