//! A segment's sparse index. One index serves lookups by offset and by time, because neither value
//! decreases from one entry to the next.
//!
//! The entries follow from the batches alone. Writing an entry again is therefore always safe, and
//! a corrupt index slows reads down but never changes their results.

use std::path::Path;

use bytes::BufMut;
use millrace_ids::Offset;

use crate::boundary::BatchBoundary;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};

/// The index has an entry for the end of each batch that reaches a multiple of this position.
const INTERVAL_BYTES: u64 = 32 << 10;
const ENTRY_BYTES: usize = 28;
/// Entries are written in groups of this size, which is one write for at least 4 MiB of records.
const MAX_UNWRITTEN_ENTRIES: usize = 128;

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    /// The file holds this many valid entries. Anything after them in the file is never read.
    written: u64,
    /// These entries follow the written ones, and are only in memory.
    unwritten: Vec<BatchBoundary>,
}

impl Index {
    pub(crate) fn saved(count: u64) -> Index {
        Index { written: count, unwritten: Vec::new() }
    }

    pub(crate) fn count(&self) -> u64 {
        self.written + self.unwritten.len() as u64
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.count() * ENTRY_BYTES as u64
    }

    pub(crate) fn fits(&self, segment_bytes: u64) -> bool {
        self.count() <= segment_bytes / INTERVAL_BYTES
    }

    pub(crate) fn record(&mut self, before: BatchBoundary, after: BatchBoundary) {
        if before.position / INTERVAL_BYTES != after.position / INTERVAL_BYTES {
            self.unwritten.push(after);
        }
    }

    /// Returns an index of the first `count` entries.
    pub(crate) fn first(&self, count: u64) -> Index {
        let written = self.written.min(count);
        Index { written, unwritten: self.unwritten[..(count - written) as usize].to_vec() }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.unwritten.len() >= MAX_UNWRITTEN_ENTRIES
    }

    /// Writes the entries that are held in memory.
    pub(crate) fn write(&self, directory: &LogDirectory, id: SegmentId) -> Result<(), LogError> {
        let mut bytes = Vec::with_capacity(self.unwritten.len() * ENTRY_BYTES);
        for (number, boundary) in (self.written..).zip(&self.unwritten) {
            let position = bytes.len();
            boundary.encode(&mut bytes);
            let checksum = checksum(&bytes[position..], id, number);
            bytes.put_u32(checksum);
        }
        let path = directory.path(FileName::Index(id));
        directory.create(&path)?;
        directory.write(&path, self.written * ENTRY_BYTES as u64, &bytes)
    }

    /// Frees the entries up to `end` from memory. They must have been written.
    pub(crate) fn release(&mut self, end: Offset) {
        let count = self.unwritten.partition_point(|boundary| boundary.end_offset <= end);
        self.unwritten.drain(..count);
        self.unwritten.shrink_to_fit();
        self.written += count as u64;
    }

    /// Reads every entry in the file, and schedules a rebuild of the index if one is corrupt.
    pub(crate) fn verify(&self, directory: &LogDirectory, id: SegmentId) {
        let path = directory.path(FileName::Index(id));
        if !(0..self.written).all(|number| read_entry(directory, &path, id, number).is_some()) {
            directory.corrupt_indexes.lock().insert(id.base_offset);
        }
    }

    /// Returns the last readable entry for which `is_before` holds, and the number of entries up to
    /// and including it. If there is none, it returns the start of the segment.
    ///
    /// `is_before` must hold for a prefix of the entries, and for no entry after that prefix.
    pub(crate) fn search(
        &self,
        directory: &LogDirectory,
        id: SegmentId,
        is_before: impl Fn(&BatchBoundary) -> bool,
    ) -> (BatchBoundary, u64) {
        let in_memory = self.unwritten.partition_point(&is_before);
        if let Some(boundary) = self.unwritten[..in_memory].last() {
            return (*boundary, self.written + in_memory as u64);
        }
        let path = directory.path(FileName::Index(id));
        let mut best = BatchBoundary::start(id.base_offset);
        let mut low = 0;
        let mut high = self.written;
        while low < high {
            let middle = low.midpoint(high);
            match read_entry(directory, &path, id, middle) {
                Some(boundary) if is_before(&boundary) => (best, low) = (boundary, middle + 1),
                Some(_) => high = middle,
                None => {
                    directory.corrupt_indexes.lock().insert(id.base_offset);
                    high = middle;
                }
            }
        }
        (best, low)
    }
}

/// Returns `None` if the entry is unreadable or corrupt.
fn read_entry(
    directory: &LogDirectory,
    path: &Path,
    id: SegmentId,
    number: u64,
) -> Option<BatchBoundary> {
    let entry = directory.disk.read(path, number * ENTRY_BYTES as u64, ENTRY_BYTES).ok()?;
    let (mut encoded, stored_checksum) = entry.split_last_chunk()?;
    if checksum(encoded, id, number) != u32::from_be_bytes(*stored_checksum) {
        return None;
    }
    // Every entry follows at least one batch. A truncation may make this boundary the log's end.
    BatchBoundary::decode(&mut encoded).ok().filter(|boundary| boundary.end_offset > id.base_offset)
}

/// The checksum also covers the segment's base offset and the entry's number, so an entry is valid
/// in only one place.
fn checksum(boundary: &[u8], id: SegmentId, number: u64) -> u32 {
    let mut covered = [0; 40];
    let mut out = &mut covered[..];
    out.put_i64(id.base_offset.0);
    out.put_u64(number);
    out.put_slice(boundary);
    crc_fast::crc32_iscsi(&covered)
}
