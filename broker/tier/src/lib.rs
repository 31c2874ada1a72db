//! One partition's objects in the bucket, and the decisions about them.
//! `docs/internals/object-storage.md` describes the protocol.
//!
//! A leader calls [`next_step`] with its log and its [`Manifest`], and carries out the result. The
//! crate does no I/O, and has no clock or source of randomness.

mod agreement;
mod backup_object;
mod cut;
mod entry;
mod limits;
mod manifest;
mod object_id;
mod planner;
mod segment;

#[allow(unreachable_pub, reason = "the code is generated")]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/millrace.tier.v1.rs"));
}

pub use agreement::{end_of_same_outcomes, end_of_same_records};
pub use backup_object::{BackupObjectBuilder, Chunk, decode_backup_index};
pub use cut::{CutPlan, NotedOffsets, first_backlog_bytes, plan_cut};
pub use entry::{Entry, decode_page, encode_page};
pub use limits::TierLimits;
pub use manifest::Manifest;
pub use object_id::{ObjectId, ObjectKind, manifest_generation, manifest_key};
pub use planner::{CompactionSweep, Leadership, Step, may_rewrite, next_step};
pub use segment::{Block, NewSegment, SegmentIndex, batches_between, decode_state};
