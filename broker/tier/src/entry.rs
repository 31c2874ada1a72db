//! The entries of a manifest, and the pages that hold the older ones.

use std::ops::Range;

use bytes::Bytes;
use millrace_backup::envelope::{Envelope, FormatError};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use crate::object_id::{ObjectId, ObjectKind};
use crate::proto;

const PAGE: Envelope = Envelope(*b"MRPG");

/// Says which object has a range of offsets. A page's entry summarizes those in the page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub object: ObjectId,
    /// Invariant: it is below `end_offset`.
    pub base_offset: Offset,
    pub end_offset: Offset,
    /// This leader epoch wrote the last offset.
    pub last_epoch: LeaderEpoch,
    pub max_timestamp: Timestamp,
    pub uploaded_at: Timestamp,
    /// This is the size of the batches. In a segment, the log's state and the index follow them.
    pub size_bytes: u64,
    pub state_bytes: u32,
    pub index_bytes: u32,
    /// This is the CRC-32C of the blocks' CRCs, which shows whether compaction has changed the batches.
    pub crc: u32,
    /// The object has batches outside these offsets, which are not part of the partition.
    pub is_clipped: bool,
}

impl Entry {
    /// Returns the entry of a page that holds `entries`, which must not be empty.
    pub fn for_page(object: ObjectId, entries: &[Entry]) -> Entry {
        let merge = |all: Entry, next: Entry| Entry {
            base_offset: all.base_offset,
            max_timestamp: all.max_timestamp.max(next.max_timestamp),
            uploaded_at: all.uploaded_at.max(next.uploaded_at),
            size_bytes: all.size_bytes + next.size_bytes,
            is_clipped: all.is_clipped || next.is_clipped,
            ..next
        };
        let merged = entries.iter().copied().reduce(merge).expect("a page is not empty");
        Entry { object, state_bytes: 0, index_bytes: 0, crc: 0, ..merged }
    }

    pub fn is_page(&self) -> bool {
        self.object.kind == ObjectKind::Page
    }

    /// Returns the entry that has `offset`, among contiguous entries.
    pub fn find(entries: &[Entry], offset: Offset) -> Option<Entry> {
        let index = entries.partition_point(|entry| entry.end_offset <= offset);
        entries.get(index).copied().filter(|entry| entry.base_offset <= offset)
    }

    pub fn state_range(&self) -> Range<u64> {
        self.size_bytes..self.size_bytes + u64::from(self.state_bytes)
    }

    pub fn index_range(&self) -> Range<u64> {
        let start = self.state_range().end;
        start..start + u64::from(self.index_bytes)
    }

    /// Limits the entry to `offsets`, which must overlap it.
    pub(crate) fn clipped_to(self, offsets: Range<Offset>) -> Entry {
        let base_offset = self.base_offset.max(offsets.start);
        let end_offset = self.end_offset.min(offsets.end);
        let is_whole = (base_offset, end_offset) == (self.base_offset, self.end_offset);
        Entry { base_offset, end_offset, is_clipped: self.is_clipped || !is_whole, ..self }
    }
}

pub fn encode_page(entries: &[Entry]) -> Bytes {
    PAGE.encode(&proto::Page { entries: entries.iter().map(|&entry| entry.into()).collect() })
}

/// Decodes the page that `entry` names.
pub fn decode_page(entry: Entry, bytes: &[u8]) -> Result<Vec<Entry>, FormatError> {
    let entries = decode_entries(PAGE.decode::<proto::Page>(bytes)?.entries)?;
    let is_named = !entries.is_empty()
        && !entries.iter().any(Entry::is_page)
        && Entry::for_page(entry.object, &entries) == entry;
    if is_named { Ok(entries) } else { Err(FormatError::Corrupt) }
}

/// Fails unless each entry starts where the previous one ends.
pub(crate) fn decode_entries(stored: Vec<proto::Entry>) -> Result<Vec<Entry>, FormatError> {
    let entries: Vec<Entry> = stored.into_iter().map(Into::into).collect();
    let is_contiguous = entries.iter().all(|entry| entry.base_offset < entry.end_offset)
        && entries.windows(2).all(|pair| pair[0].end_offset == pair[1].base_offset);
    if is_contiguous { Ok(entries) } else { Err(FormatError::Corrupt) }
}

impl From<Entry> for proto::Entry {
    fn from(entry: Entry) -> Self {
        Self {
            object: Some(entry.object.into()),
            base_offset: entry.base_offset.0,
            end_offset: entry.end_offset.0,
            last_epoch: entry.last_epoch.0,
            max_timestamp: entry.max_timestamp.0,
            uploaded_at: entry.uploaded_at.0,
            size_bytes: entry.size_bytes,
            state_bytes: entry.state_bytes,
            index_bytes: entry.index_bytes,
            crc: entry.crc,
            is_clipped: entry.is_clipped,
        }
    }
}

impl From<proto::Entry> for Entry {
    fn from(entry: proto::Entry) -> Self {
        Self {
            object: entry.object.unwrap_or_default().into(),
            base_offset: Offset(entry.base_offset),
            end_offset: Offset(entry.end_offset),
            last_epoch: LeaderEpoch(entry.last_epoch),
            max_timestamp: Timestamp(entry.max_timestamp),
            uploaded_at: Timestamp(entry.uploaded_at),
            size_bytes: entry.size_bytes,
            state_bytes: entry.state_bytes,
            index_bytes: entry.index_bytes,
            crc: entry.crc,
            is_clipped: entry.is_clipped,
        }
    }
}
