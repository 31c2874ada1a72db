//! Which segments one step rewrites as one.

use std::collections::VecDeque;
use std::time::Duration;

use super::sieve::Markers;
use crate::log::is_older_than;
use crate::segment::Segment;

/// Segments up to this size are always joined.
const SMALL_BYTES: u64 = 64 << 10;
/// Larger ones are joined only with their like, or each small one would have a large one rewritten.
const MAX_SIZE_RATIO: u64 = 4;

/// A segment, and what the pass will make of it.
#[derive(Debug)]
pub(super) struct Surveyed {
    pub(super) segment: Segment,
    /// An estimate.
    pub(super) kept_bytes: u64,
    pub(super) is_changed: bool,
    /// As they are at the segment's base.
    pub(super) markers: Markers,
}

/// Takes the next segments that are worth joining, and that fit in `max_bytes` if there are several.
pub(super) fn take_group(
    segments: &mut VecDeque<Surveyed>,
    max_bytes: u64,
    retention_age: Option<Duration>,
) -> Vec<Surveyed> {
    let (mut group, mut size_bytes) = (Vec::<Surveyed>::new(), 0);
    while let Some(next) = segments.pop_front_if(|next| {
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return true };
        let times = retention_age.zip(first.segment.begun_at()).zip(next.segment.last_append_at);
        let (smaller, larger) = (next.kept_bytes.min(size_bytes), next.kept_bytes.max(size_bytes));
        last.segment.end() == next.segment.base
            && smaller + larger <= max_bytes
            && larger <= SMALL_BYTES.max(smaller * MAX_SIZE_RATIO)
            && !times.is_some_and(|((age, begun), ended)| is_older_than(age / 2, begun, ended))
    }) {
        size_bytes += next.kept_bytes;
        group.push(next);
    }
    group
}
