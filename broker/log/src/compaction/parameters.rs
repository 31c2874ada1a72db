//! The settings and limits that the caller gives to compaction.

use std::time::Duration;

use millrace_ids::Offset;
use millrace_metadata::settings::CompactionSettings;

/// The settings and limits of one compaction pass.
#[derive(Clone, Copy, Debug)]
pub struct CompactionParameters {
    pub settings: CompactionSettings,
    /// A joined segment never spans more than half of this. Otherwise retention might never find a
    /// segment that is old enough.
    pub retention_age: Option<Duration>,
    /// The pass reads and changes only segments that end at or before this offset, and before any
    /// open transaction.
    pub below: Offset,
    /// The pass may remove only tombstones below this offset.
    pub tombstones_below: Offset,
    /// If there are more new keys than this, the pass ends early and the next pass continues from
    /// there.
    pub max_keys: usize,
    pub space: SpaceLimits,
}

/// The limits that the volume's size and free space put on its logs.
#[derive(Clone, Copy, Debug)]
pub struct SpaceLimits {
    /// Space is freed one segment at a time, so no segment should take a large part of the volume.
    pub max_segment_bytes: u64,
    /// This is set if the volume is full or nearly full. Compaction then ignores the dirty ratio.
    pub is_low: bool,
}

impl SpaceLimits {
    pub const NONE: SpaceLimits = SpaceLimits { max_segment_bytes: u64::MAX, is_low: false };
}
