//! The simulated world: implementations of the traits through which production code reaches time, tasks,
//! the network, disks, the coordinator's store and the bucket.
//!
//! A run lives in one thread, and keeps its state in that thread's local storage. The handles that production
//! code holds are therefore `Send` and `Sync`, as the traits require.

pub(crate) mod bucket;
pub(crate) mod disk;
pub(crate) mod executor;
pub(crate) mod grpc;
pub(crate) mod network;
pub(crate) mod process;
pub(crate) mod socket;
pub(crate) mod store;
pub(crate) mod tcp;
