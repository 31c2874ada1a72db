//! What the caller decides for a corrupt range.

use bytes::Bytes;
use millrace_ids::Offset;

/// The decision for the offsets from the start of a [`RepairRange`](crate::RepairRange) up to `end`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairPatch {
    /// Another replica has this copy. After compaction it may have gaps, or no batches at all.
    Copied { batches: Bytes, end: Offset },
    /// No replica has an intact copy.
    Lost { end: Offset },
    /// The offsets are below the log start offset, so nobody needs them.
    Deleted { end: Offset },
    /// Nothing can be decided yet, so the job skips the range. A job that needs no more patches
    /// discards its work when it is given this.
    Undecided,
}
