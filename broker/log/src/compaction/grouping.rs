//! Choosing the segments that one compaction step rewrites into one segment.

use std::collections::VecDeque;
use std::time::Duration;

use super::record_filter::MarkerState;
use crate::age::is_older_than;
use crate::segment::Segment;

/// Segments up to this size are always joined.
const SMALL_BYTES: u64 = 64 << 10;
/// Larger segments are joined only if their sizes are within this ratio. Otherwise every new small
/// segment would cause a large one to be rewritten.
const MAX_SIZE_RATIO: u64 = 4;

/// A segment, and an estimate of what the pass will keep of it.
#[derive(Debug)]
pub(super) struct SegmentEstimate {
    pub(super) segment: Segment,
    /// The pass will keep about this many bytes.
    pub(super) kept_bytes: u64,
    /// This is set if the pass will remove anything from the segment.
    pub(super) is_changed: bool,
    /// This is the marker state at the segment's base offset.
    pub(super) markers: MarkerState,
}

/// Takes the next segments that are worth joining. A group of several segments always fits in
/// `max_bytes`.
pub(super) fn take_group(
    segments: &mut VecDeque<SegmentEstimate>,
    max_bytes: u64,
    retention_age: Option<Duration>,
) -> Vec<SegmentEstimate> {
    let mut group = Vec::<SegmentEstimate>::new();
    let mut size_bytes = 0;
    while let Some(next) = segments.pop_front_if(|next| {
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return true };
        let spans_too_long =
            match (retention_age, first.segment.started_at(), next.segment.last_append_at) {
                (Some(age), Some(started_at), Some(ended_at)) => {
                    is_older_than(age / 2, started_at, ended_at)
                }
                _ => false,
            };
        let smaller = next.kept_bytes.min(size_bytes);
        let larger = next.kept_bytes.max(size_bytes);
        last.segment.end_offset() == next.segment.base_offset
            && smaller + larger <= max_bytes
            && larger <= SMALL_BYTES.max(smaller * MAX_SIZE_RATIO)
            && !spans_too_long
    }) {
        size_bytes += next.kept_bytes;
        group.push(next);
    }
    group
}
