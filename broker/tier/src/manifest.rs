//! A partition's manifest, which lists its remote segments, and the edits to it.

use std::ops::Range;

use bytes::Bytes;
use millrace_backup::envelope::{Envelope, FormatError};
use millrace_backup::proto::RemoteProgress;
use millrace_ids::{LeaderEpoch, Offset};

use crate::entry::{Entry, decode_entries};
use crate::object_id::ObjectId;
use crate::proto;

const MANIFEST: Envelope = Envelope(*b"MRMF");

/// The default stands for a manifest that has not been written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// The leader of this epoch wrote the manifest last. A leader of an earlier epoch must stop.
    pub leader_epoch: LeaderEpoch,
    /// This increases with every write.
    pub sequence: u64,
    /// The records below this offset are deleted.
    pub start_offset: Offset,
    /// The segments hold no record that a tombstone below this offset has deleted.
    pub compacted_offset: Offset,
    /// No segment has been replaced because of a record at or after this offset. A backup that ends
    /// earlier may lack both a record and its replacement.
    pub compaction_horizon: Offset,
    /// Invariant: the entries are contiguous, and the first has `start_offset`.
    pub entries: Vec<Entry>,
    /// These objects are no longer part of the partition, and await deletion.
    pub unlisted: Vec<ObjectId>,
}

impl Manifest {
    pub fn encode(&self) -> Bytes {
        MANIFEST.encode(&proto::Manifest {
            leader_epoch: self.leader_epoch.0,
            sequence: self.sequence,
            start_offset: self.start_offset.0,
            compacted_offset: self.compacted_offset.0,
            compaction_horizon: self.compaction_horizon.0,
            entries: self.entries.iter().map(|&entry| entry.into()).collect(),
            unlisted: self.unlisted.iter().map(|&object| object.into()).collect(),
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Manifest, FormatError> {
        let stored: proto::Manifest = MANIFEST.decode(bytes)?;
        Ok(Manifest {
            leader_epoch: LeaderEpoch(stored.leader_epoch),
            sequence: stored.sequence,
            start_offset: Offset(stored.start_offset),
            compacted_offset: Offset(stored.compacted_offset),
            compaction_horizon: Offset(stored.compaction_horizon),
            entries: decode_entries(stored.entries)?,
            unlisted: stored.unlisted.into_iter().map(Into::into).collect(),
        })
    }

    pub fn end_offset(&self) -> Offset {
        self.entries.last().map_or(self.start_offset, |last| last.end_offset)
    }

    pub fn progress(&self) -> RemoteProgress {
        RemoteProgress {
            manifest_sequence: self.sequence,
            end_offset: self.end_offset().0,
            last_epoch: self.entries.last().map_or(-1, |last| last.last_epoch.0),
            size_bytes: self.entries.iter().map(|entry| entry.size_bytes).sum(),
        }
    }

    /// Adds a segment or a page at the end. An empty manifest starts wherever that entry does.
    pub fn append(&mut self, entry: Entry) {
        if self.entries.is_empty() {
            self.start_offset = entry.base_offset;
        }
        assert_eq!(entry.base_offset, self.end_offset(), "a manifest has no gap");
        self.unlisted.retain(|&object| object != entry.object);
        self.entries.push(entry);
    }

    /// Appends the part of `source` that continues this manifest from `from` up to `below`. If that
    /// needs the entries in a page, it stops there and returns the page, which the caller unpacks in `source`.
    pub fn inherit(&mut self, source: &Manifest, mut from: Offset, below: Offset) -> Option<Entry> {
        while from < below
            && let Some(entry) = Entry::find(&source.entries, from)
        {
            let clipped = entry.clipped_to(from..below);
            // The segments of an unlisted page may be unlisted too, and only `append` lists them again.
            if entry.is_page() && (clipped != entry || self.unlisted.contains(&entry.object)) {
                return Some(entry);
            }
            from = clipped.end_offset;
            // No object has two entries. It could otherwise be deleted while a page still has one of them.
            match self.entries.last_mut().filter(|last| last.object == entry.object) {
                Some(last) => *last = Entry { base_offset: last.base_offset, ..clipped },
                None => self.append(clipped),
            }
        }
        None
    }

    /// Puts a page's entries in the place of the page.
    pub fn unpack(&mut self, page: Entry, entries: Vec<Entry>) {
        let index = self.entries.iter().position(|entry| *entry == page);
        let index = index.expect("the page is in the manifest");
        self.splice(index..index + 1, entries);
    }

    /// Puts a page in the place of the entries that it holds.
    pub fn pack(&mut self, indexes: Range<usize>, page: Entry) {
        self.entries.splice(indexes, [page]);
    }

    /// Returns the last end of an entry within `offsets`, not counting their start.
    pub fn last_boundary(&self, offsets: Range<Offset>) -> Option<Offset> {
        let mut ends = self.entries.iter().map(|entry| entry.end_offset);
        ends.rfind(|&end| offsets.start < end && end <= offsets.end)
    }

    /// Puts a segment in the place of those that it overlaps, none of which is a page. It must start
    /// where one of them does, or where the records before it are deleted.
    pub fn replace(&mut self, segment: Entry) {
        let first = self.entries.partition_point(|entry| entry.end_offset <= segment.base_offset);
        let end = self.entries.partition_point(|entry| entry.base_offset < segment.end_offset);
        let last = self.entries[end - 1];
        let rest = (last.end_offset > segment.end_offset)
            .then(|| last.clipped_to(segment.end_offset..last.end_offset));
        if self.entries[first].base_offset < segment.base_offset {
            assert_eq!(first, 0, "only deleted records precede a segment within an entry");
            self.start_offset = segment.base_offset;
        }
        self.splice(first..end, [segment].into_iter().chain(rest).collect());
    }

    /// Unlists the segments whose records are all below `start_offset`, up to the first page.
    pub(crate) fn trim(&mut self, start_offset: Offset) {
        let is_deleted = |entry: &&Entry| !entry.is_page() && entry.end_offset <= start_offset;
        let count = self.entries.iter().take_while(is_deleted).count();
        self.splice(0..count, Vec::new());
        let last_offset = self.entries.first().map(|first| first.end_offset + -1);
        self.start_offset =
            self.start_offset.max(start_offset.min(last_offset.unwrap_or(start_offset)));
    }

    /// Cuts the last entry, which is not a page, back to `end_offset`. `last_epoch` wrote the offset
    /// before that.
    pub fn shorten_last(&mut self, end_offset: Offset, last_epoch: Option<LeaderEpoch>) {
        let index = self.entries.len() - 1;
        let last = self.entries[index];
        let kept = (end_offset > last.base_offset.max(self.start_offset)).then(|| Entry {
            last_epoch: last_epoch.unwrap_or(last.last_epoch),
            ..last.clipped_to(last.base_offset..end_offset)
        });
        self.splice(index..index + 1, kept.into_iter().collect());
        self.compacted_offset = self.compacted_offset.min(end_offset);
        self.compaction_horizon = self.compaction_horizon.min(end_offset);
    }

    /// Replaces entries, and unlists the objects that no entry names any more.
    fn splice(&mut self, indexes: Range<usize>, new: Vec<Entry>) {
        let removed: Vec<_> = self.entries.splice(indexes, new).collect();
        for Entry { object, .. } in removed {
            if !self.entries.iter().any(|entry| entry.object == object) {
                self.unlisted.push(object);
            }
        }
    }
}
