//! The isolation level of Fetch and ListOffsets requests.

pub(crate) const READ_COMMITTED: i8 = 1;
