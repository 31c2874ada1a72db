//! The group coordinators, and the offsets that mirrors commit to them.

mod coordinator;
mod mirrored_offsets;

pub(crate) use coordinator::GroupResponder;
pub use coordinator::{GroupCoordinator, GroupCoordinators};
pub use mirrored_offsets::MIRRORED_LEADER_EPOCH;
pub(crate) use mirrored_offsets::MirroredOffsets;
