//! What is known of one file of batches, without opening it.

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

use crate::encoding::{get_time, put_time};
use crate::folder::SegmentId;
use crate::index::Index;
use crate::producers::StateFile;

const HAS_GAPS: u8 = 1;
const HAS_SNAPSHOT: u8 = 2;

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// Where the log ended when the segment was made, even if its first batch starts later. So each
    /// segment's name is the end of the one before, and recovery can tell a loss from a gap.
    pub(crate) base: Offset,
    pub(crate) version: u32,
    pub(crate) tail: Mark,
    pub(crate) index: Index,
    pub(crate) snapshot: Snapshot,
    /// Without gaps, each batch's offset can be checked, which its checksum does not cover.
    pub(crate) has_gaps: bool,
    /// Both are unknown after a replay, until the log next hears the time.
    pub(crate) first_append_at: Option<Timestamp>,
    pub(crate) last_append_at: Option<Timestamp>,
}

/// A boundary between batches, and what lies before it in the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) position: u64,
    pub(crate) end: Offset,
    pub(crate) max_timestamp: Timestamp,
}

/// The producers as they were at the segment's base.
#[derive(Clone, Debug)]
pub(crate) enum Snapshot {
    NoProducers,
    /// Waiting for the next checkpoint.
    Unsaved(StateFile),
    Saved,
}

impl Segment {
    pub(crate) fn new(base: Offset, snapshot: Option<StateFile>) -> Segment {
        Segment {
            base,
            version: 0,
            tail: Mark::start(base),
            index: Index::default(),
            snapshot: snapshot.map_or(Snapshot::NoProducers, Snapshot::Unsaved),
            has_gaps: false,
            first_append_at: None,
            last_append_at: None,
        }
    }

    pub(crate) fn id(&self) -> SegmentId {
        SegmentId { base: self.base, version: self.version }
    }

    /// The time of its newest record. Records without timestamps are as old as their arrival.
    pub(crate) fn newest(&self) -> Option<Timestamp> {
        Some(self.tail.max_timestamp).filter(|newest| newest.0 >= 0).or(self.last_append_at)
    }

    pub(crate) fn begun_at(&self) -> Option<Timestamp> {
        self.first_append_at.or(self.last_append_at)
    }

    pub(crate) fn end(&self) -> Offset {
        self.tail.end
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.tail.position
    }

    pub(crate) fn record(&mut self, header: &BatchHeader, now: Option<Timestamp>) {
        let after = self.tail.after(header);
        self.has_gaps |= header.base_offset != self.tail.end;
        self.index.record(self.tail, after);
        self.tail = after;
        self.first_append_at = self.first_append_at.or(now);
        self.last_append_at = now;
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.base.0);
        self.tail.encode(out);
        out.put_u64(self.index.count());
        put_time(out, self.first_append_at);
        put_time(out, self.last_append_at);
        let snapshot = if let Snapshot::NoProducers = self.snapshot { 0 } else { HAS_SNAPSHOT };
        out.put_u8(snapshot | if self.has_gaps { HAS_GAPS } else { 0 });
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Segment, TryGetError> {
        let base = Offset(bytes.try_get_i64()?);
        let tail = Mark::decode(bytes)?;
        let index = Index::saved(bytes.try_get_u64()?);
        let (first_append_at, last_append_at) = (get_time(bytes)?, get_time(bytes)?);
        let flags = bytes.try_get_u8()?;
        let has_gaps = flags & HAS_GAPS != 0;
        let snapshot =
            if flags & HAS_SNAPSHOT == 0 { Snapshot::NoProducers } else { Snapshot::Saved };
        Ok(Segment {
            base,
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

impl Mark {
    pub(crate) fn start(base: Offset) -> Mark {
        Mark { position: 0, end: base, max_timestamp: Timestamp(i64::MIN) }
    }

    pub(crate) fn after(self, header: &BatchHeader) -> Mark {
        Mark {
            position: self.position + header.size_bytes as u64,
            end: header.end_offset(),
            max_timestamp: self.max_timestamp.max(header.max_timestamp),
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64(self.position);
        out.put_i64(self.end.0);
        out.put_i64(self.max_timestamp.0);
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Mark, TryGetError> {
        Ok(Mark {
            position: bytes.try_get_u64()?,
            end: Offset(bytes.try_get_i64()?),
            max_timestamp: Timestamp(bytes.try_get_i64()?),
        })
    }
}
