//! What is known about one segment without opening its file.

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

use crate::boundary::BatchBoundary;
use crate::encoding::{get_time, put_time};
use crate::file_name::SegmentId;
use crate::index::Index;
use crate::producers::StateFile;

const HAS_GAPS: u8 = 1;
const HAS_SNAPSHOT: u8 = 2;

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// This was the log end offset when the segment was created, even if its first batch starts
    /// later. Each segment's name is therefore the end of the previous segment, which lets recovery
    /// tell a missing segment from an offset gap.
    pub(crate) base_offset: Offset,
    /// This is 0 until compaction or a repair rewrites the segment under a new file name.
    pub(crate) version: u32,
    /// This is the boundary after the segment's last batch.
    ///
    /// Invariant: its offset is never below `base_offset`.
    pub(crate) tail: BatchBoundary,
    /// The index maps offsets and timestamps to positions in the file.
    pub(crate) index: Index,
    /// The snapshot holds the producer state at `base_offset`.
    pub(crate) snapshot: Snapshot,
    /// This is set if a batch starts after the end of the previous one. In a segment without gaps,
    /// a reader can verify each batch's offset, which the batch's checksum does not cover.
    pub(crate) has_gaps: bool,
    /// This is the time of the first append. It is unknown for a segment that recovery has scanned.
    pub(crate) first_append_at: Option<Timestamp>,
    /// This is the time of the last append. After recovery has scanned the segment, it is unknown
    /// until [`Log::handle_cluster_time`](crate::Log::handle_cluster_time) sets it.
    pub(crate) last_append_at: Option<Timestamp>,
}

/// The producer state at a segment's base offset.
#[derive(Clone, Debug)]
pub(crate) enum Snapshot {
    NoProducers,
    /// The next checkpoint writes this snapshot.
    Unsaved(StateFile),
    /// The snapshot is in the segment's `.producers` file.
    Saved,
}

impl Segment {
    pub(crate) fn new(base_offset: Offset, snapshot: Option<StateFile>) -> Segment {
        Segment {
            base_offset,
            version: 0,
            tail: BatchBoundary::start(base_offset),
            index: Index::default(),
            snapshot: snapshot.map_or(Snapshot::NoProducers, Snapshot::Unsaved),
            has_gaps: false,
            first_append_at: None,
            last_append_at: None,
        }
    }

    pub(crate) fn id(&self) -> SegmentId {
        SegmentId { base_offset: self.base_offset, version: self.version }
    }

    /// Returns the timestamp of the segment's newest record. If the records have no timestamps, it
    /// returns the time of the last append.
    pub(crate) fn newest_timestamp(&self) -> Option<Timestamp> {
        Some(self.tail.max_timestamp)
            .filter(|newest_timestamp| newest_timestamp.0 >= 0)
            .or(self.last_append_at)
    }

    pub(crate) fn started_at(&self) -> Option<Timestamp> {
        self.first_append_at.or(self.last_append_at)
    }

    pub(crate) fn end_offset(&self) -> Offset {
        self.tail.end_offset
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.tail.position
    }

    pub(crate) fn record(&mut self, header: &BatchHeader, now: Option<Timestamp>) {
        let after = self.tail.after(header);
        self.has_gaps |= header.base_offset != self.tail.end_offset;
        self.index.record(self.tail, after);
        self.tail = after;
        self.first_append_at = self.first_append_at.or(now);
        self.last_append_at = now;
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.base_offset.0);
        self.tail.encode(out);
        out.put_u64(self.index.count());
        put_time(out, self.first_append_at);
        put_time(out, self.last_append_at);
        let snapshot = if let Snapshot::NoProducers = self.snapshot { 0 } else { HAS_SNAPSHOT };
        out.put_u8(snapshot | if self.has_gaps { HAS_GAPS } else { 0 });
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Segment, TryGetError> {
        let base_offset = Offset(bytes.try_get_i64()?);
        let tail = BatchBoundary::decode(bytes)?;
        let index = Index::saved(bytes.try_get_u64()?);
        let first_append_at = get_time(bytes)?;
        let last_append_at = get_time(bytes)?;
        let flags = bytes.try_get_u8()?;
        let has_gaps = flags & HAS_GAPS != 0;
        let snapshot =
            if flags & HAS_SNAPSHOT == 0 { Snapshot::NoProducers } else { Snapshot::Saved };
        Ok(Segment {
            base_offset,
            version: 0,
            tail,
            index,
            snapshot,
            has_gaps,
            first_append_at,
            last_append_at,
        })
    }
}
