//! The memory that all connections share. `millrace_broker_runtime::memory` sets the size of each part.

mod budget;
mod pools;

pub(crate) use budget::{Budget, Claim, Reservation};
pub(crate) use pools::MemoryPools;
