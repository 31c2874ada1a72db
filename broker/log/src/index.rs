//! A segment's sparse index, by offset and by time at once: both only rise from mark to mark.
//!
//! The entries follow from the batches alone, so writing one again is always safe, and a damaged
//! index costs time but never an answer.

use std::path::Path;

use bytes::BufMut;
use millrace_ids::Offset;

use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
use crate::segment::Mark;

/// The end of each batch that reaches a multiple of this is indexed.
const INTERVAL_BYTES: u64 = 32 << 10;
const ENTRY_BYTES: usize = 28;
/// One write of the index for 4 MiB of records or more.
const MAX_UNWRITTEN_ENTRIES: usize = 128;

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    /// How many entries the file holds. Whatever follows them in it is never read.
    written: u64,
    unwritten: Vec<Mark>,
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

    pub(crate) fn record(&mut self, before: Mark, after: Mark) {
        if before.position / INTERVAL_BYTES != after.position / INTERVAL_BYTES {
            self.unwritten.push(after);
        }
    }

    /// The first `count` entries.
    pub(crate) fn first(&self, count: u64) -> Index {
        let written = self.written.min(count);
        Index { written, unwritten: self.unwritten[..(count - written) as usize].to_vec() }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.unwritten.len() >= MAX_UNWRITTEN_ENTRIES
    }

    /// Writes the entries that are held in memory.
    pub(crate) fn write(&self, folder: &Folder, id: SegmentId) -> Result<(), LogError> {
        let mut bytes = Vec::with_capacity(self.unwritten.len() * ENTRY_BYTES);
        for (number, mark) in (self.written..).zip(&self.unwritten) {
            let at = bytes.len();
            mark.encode(&mut bytes);
            let checksum = checksum(&bytes[at..], id, number);
            bytes.put_u32(checksum);
        }
        let path = folder.path(Name::Index(id));
        folder.create(&path)?;
        folder.write(&path, self.written * ENTRY_BYTES as u64, &bytes)
    }

    /// Lets go of the entries up to `end`, which have been written.
    pub(crate) fn release(&mut self, end: Offset) {
        let count = self.unwritten.partition_point(|mark| mark.end <= end);
        self.unwritten.drain(..count);
        self.unwritten.shrink_to_fit();
        self.written += count as u64;
    }

    /// Reads every entry of the file, and has the index rebuilt if one is damaged.
    pub(crate) fn verify(&self, folder: &Folder, id: SegmentId) {
        let path = folder.path(Name::Index(id));
        if !(0..self.written).all(|number| read_entry(folder, &path, id, number).is_some()) {
            folder.damaged_indexes.lock().insert(id.base);
        }
    }

    /// The last mark known to be `early`, which holds up to some mark and for none after it; and
    /// how many entries there are up to that one.
    pub(crate) fn search(
        &self,
        folder: &Folder,
        id: SegmentId,
        early: impl Fn(&Mark) -> bool,
    ) -> (Mark, u64) {
        let in_memory = self.unwritten.partition_point(&early);
        if let Some(mark) = self.unwritten[..in_memory].last() {
            return (*mark, self.written + in_memory as u64);
        }
        let path = folder.path(Name::Index(id));
        let (mut best, mut low, mut high) = (Mark::start(id.base), 0, self.written);
        while low < high {
            let middle = low.midpoint(high);
            match read_entry(folder, &path, id, middle) {
                Some(mark) if early(&mark) => (best, low) = (mark, middle + 1),
                Some(_) => high = middle,
                None => {
                    folder.damaged_indexes.lock().insert(id.base);
                    high = middle;
                }
            }
        }
        (best, low)
    }
}

fn read_entry(folder: &Folder, path: &Path, id: SegmentId, number: u64) -> Option<Mark> {
    let entry = folder.disk.read(path, number * ENTRY_BYTES as u64, ENTRY_BYTES).ok()?;
    let (mut mark, stated) = entry.split_last_chunk()?;
    let intact = checksum(mark, id, number) == u32::from_be_bytes(*stated);
    Mark::decode(&mut mark).ok().filter(|_| intact)
}

/// Covers the entry's place too, so that it is believed nowhere else.
fn checksum(mark: &[u8], id: SegmentId, number: u64) -> u32 {
    let mut covered = [0; 40];
    let mut out = &mut covered[..];
    out.put_i64(id.base.0);
    out.put_u64(number);
    out.put_slice(mark);
    crc_fast::crc32_iscsi(&covered)
}
