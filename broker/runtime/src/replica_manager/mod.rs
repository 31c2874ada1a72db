//! Decides which replicas this broker runs, and keeps them supplied with metadata, time and logs.

mod checkpoints;
mod compaction;
mod logs;
mod manager;
mod ticks;

pub(crate) use checkpoints::bound_recovery_time;
pub(crate) use compaction::Compactor;
pub(crate) use logs::LogOpener;
pub(crate) use manager::{NewReplica, ReplicaManager};
pub(crate) use ticks::{apply_retention, fire_timers, report_disk_condition};
