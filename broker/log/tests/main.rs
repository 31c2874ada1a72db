//! Tests of the log through its public interface.

#![expect(clippy::unwrap_used, reason = "a helper's failure is its test's")]

mod compaction;
mod corruption;
mod disk_health;
mod files;
mod fixture;
mod jobs;
mod model;
mod producers;
mod remote_history;
mod retention;
mod scenarios;
mod transactions;
