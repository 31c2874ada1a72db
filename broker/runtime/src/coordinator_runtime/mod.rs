//! Runs the group coordinators and the transaction coordinators.
//!
//! A broker runs one coordinator for each partition of `__consumer_offsets` or `__transaction_state` that
//! it leads. The coordinator is a state machine, and the partition's log is its state. This module loads the
//! state machine from the log, appends its writes, and holds each response until its write is committed.

mod error;
mod loader;
mod memory_budget;
mod partition;
mod runtime;
mod state_machine;

pub use error::CoordinatorError;
pub(crate) use memory_budget::StateBudget;
pub use partition::{Access, CoordinatorPartition};
pub(crate) use partition::{AfterWriteHandler, PartitionContext};
pub use runtime::{CoordinatorRuntime, coordinator_for, partition_for_key};
pub use state_machine::{CoordinatorStateMachine, CoordinatorWrite};
