//! Learning a log's state from the batches that no checkpoint describes.

use std::collections::BTreeSet;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, TransactionMarker};

use crate::corruption::CorruptRange;
use crate::cursor::Cursor;
use crate::error::LogError;
use crate::flipped_bit::undo_flipped_bit;
use crate::folder::{Folder, Name, SegmentId};
use crate::isolation::{NextBatch, SuspectFile, log_corrupt_range};
use crate::segment::{Mark, Segment};
use crate::state::State;

const MARKER_BYTES: usize = HEADER_BYTES + 17;

#[derive(Debug)]
pub(crate) struct Scan<'a> {
    folder: &'a Folder,
    files: BTreeSet<SegmentId>,
    state: &'a mut State,
    /// The checkpoint is lost, so the scan passes batches that were synced long ago.
    is_rebuilding: bool,
    replay_from: Option<Offset>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scanned {
    /// Bytes are left after the last batch that is kept.
    pub(crate) is_torn: bool,
    /// From here on, the producers and transactions lack what some corrupt batches said.
    pub(crate) replay_from: Option<Offset>,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(
        folder: &'a Folder,
        names: &BTreeSet<Name>,
        state: &'a mut State,
        is_rebuilding: bool,
    ) -> Scan<'a> {
        let files = names.iter().filter_map(|name| match name {
            Name::Segment(id) => Some(*id),
            _ => None,
        });
        Scan { folder, files: files.collect(), state, is_rebuilding, replay_from: None }
    }

    /// Adds the batches that follow the state's end.
    pub(crate) fn run(mut self) -> Result<Scanned, LogError> {
        let is_torn = loop {
            let is_torn = self.scan_last_segment()?;
            let Some(next) = self.next_file()? else { break is_torn };
            self.state.start_segment();
            self.state.segments.last_mut().expect("one was just started").version = next.version;
        };
        if self.is_rebuilding
            && let Some(unreached) = self.files.last().filter(|id| id.base > self.state.end)
        {
            let problem = format_args!(
                "it cannot be rebuilt, since offsets {} to {} cannot be read",
                self.state.end,
                unreached.base + -1
            );
            return Err(LogError::corrupt(&self.folder.path(Name::Checkpoint), problem));
        }
        Ok(Scanned { is_torn, replay_from: self.replay_from })
    }

    /// The segment that starts at the state's end.
    fn next_file(&self) -> Result<Option<SegmentId>, LogError> {
        let end = self.state.end;
        if self.state.segments.last().is_some_and(|last| last.base == end) {
            return Ok(None);
        } else if !self.is_rebuilding {
            return Ok(self.files.get(&SegmentId::first(end)).copied());
        }
        // A crash during compaction leaves an unfinished new version, or an outdated old one.
        let mut versions = self.versions_at(end).rev().peekable();
        while let Some(id) = versions.next() {
            if versions.peek().is_none() || self.is_finished(id)? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn versions_at(&self, base: Offset) -> impl DoubleEndedIterator<Item = SegmentId> {
        self.files.range(SegmentId::first(base)..=SegmentId { base, version: u32::MAX }).copied()
    }

    /// Whether the file is sound, and leads to another.
    fn is_finished(&self, id: SegmentId) -> Result<bool, LogError> {
        let path = self.folder.path(Name::Segment(id));
        let size_bytes = self.folder.size_bytes(&path)?;
        let mut cursor = Cursor::unchecked(self.folder, id, Mark::start(id.base), size_bytes);
        loop {
            match cursor.next_batch() {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(LogError::CorruptRange { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        let end = cursor.mark().end;
        Ok(end > id.base && self.versions_at(end).next().is_some())
    }

    /// Whether compaction has moved the rest of the last segment to a file of its own.
    fn continues_elsewhere(&self) -> Result<bool, LogError> {
        let last = self.last_segment();
        match self.versions_at(self.state.end).next_back() {
            Some(id) if id.base > last.base && id.version > last.version => self.is_finished(id),
            _ => Ok(false),
        }
    }

    /// Returns whether bytes are left after the batches that it has added.
    fn scan_last_segment(&mut self) -> Result<bool, LogError> {
        let Some(last) = self.state.segments.last() else { return Ok(false) };
        let (folder, id, checked) = (self.folder, last.id(), last.tail);
        let path = folder.path(Name::Segment(id));
        let file = SuspectFile::whole(folder, &path)?;
        if file.size_bytes() > checked.position {
            // After a failed write-back, the page cache holds what the device does not.
            folder.disk.evict(&path, 0, file.size_bytes());
        }
        let mut cursor = Cursor::unchecked(folder, id, checked, file.size_bytes());
        loop {
            let has_more = cursor.mark().position < file.size_bytes();
            if self.is_rebuilding && has_more && self.continues_elsewhere()? {
                return Ok(false);
            }
            let damage = match cursor.next_batch_after(self.guarded_epoch()) {
                Ok(None) => return Ok(false),
                Ok(Some((header, batch))) if self.follows(&header) => {
                    self.state.record(&header, TransactionMarker::read(&header, batch), None);
                    continue;
                }
                Ok(Some(_)) => cursor.damage("the epoch has fallen"),
                Err(damage @ LogError::CorruptRange { .. }) => damage,
                Err(error) => return Err(error),
            };
            let from = self.last_segment().tail;
            if !self.pass_corrupt_bytes(&file)? {
                let end = self.state.end;
                tracing::warn!(%damage, %end, "dropping a torn write after the checkpoint");
                return Ok(true);
            }
            let range = CorruptRange { from, to: self.last_segment().tail };
            log_corrupt_range(folder, id, range);
            folder.corruption.change(id, |segment| segment.ranges.push(range));
            cursor = Cursor::unchecked(folder, id, range.to, file.size_bytes());
        }
    }

    /// Makes the bytes after the last batch a part of the log, unless they may be a torn write.
    fn pass_corrupt_bytes(&mut self, file: &SuspectFile<'_>) -> Result<bool, LogError> {
        let from = self.last_segment().tail;
        let next = file.next_batch(from, |header| self.follows(header))?;
        let to_position = next.map_or(file.size_bytes(), |next| next.position);
        let stored = file.read(from.position, (to_position - from.position) as usize)?;
        let mut originals =
            undo_flipped_bit(&stored.unwrap_or_default(), from.end, self.guarded_epoch());
        originals.retain(|(header, _)| {
            self.follows(header) && next.is_none_or(|next| next.may_follow(header))
        });
        if let [(header, batch)] = &originals[..] {
            self.state.record(header, TransactionMarker::read(header, batch), None);
            return Ok(true);
        }

        let Some(next) = next else { return Ok(false) };
        let Some(epoch) = self.epoch_before(&next) else { return Ok(false) };
        // If every replica had lost a marker, nothing would tell how its transaction ended.
        let first_open = self.state.producers.open.first();
        let may_hold_marker = next.corrupt_header.is_none_or(|it| it.size_bytes == MARKER_BYTES);
        if (first_open.is_some() && may_hold_marker)
            || (!self.is_rebuilding && file.looks_unwritten(from.position, next.position)?)
        {
            return Ok(false);
        }
        self.replay_from.get_or_insert(first_open.unwrap_or(from.end));
        self.state.record_unknown(next.mark_after(from), epoch);
        Ok(true)
    }

    /// The leader epoch of the corrupt bytes before `next`, if it is certain.
    fn epoch_before(&self, next: &NextBatch) -> Option<LeaderEpoch> {
        let (before, after) = (self.state.epochs.last(), next.header.leader_epoch);
        if before.unwrap_or_default() == after {
            return Some(after);
        }
        let stated = next.corrupt_header?.leader_epoch;
        (stated == after || Some(stated) == before).then_some(stated)
    }

    fn follows(&self, header: &BatchHeader) -> bool {
        Some(header.leader_epoch) >= self.state.epochs.last().or(Some(LeaderEpoch(0)))
    }

    /// The epoch that the next batch has unless its checksum is masked.
    fn guarded_epoch(&self) -> Option<LeaderEpoch> {
        let last = self.state.epochs.last();
        if !self.is_rebuilding {
            Some(last.unwrap_or_default())
        } else if self.last_segment().version == 0 {
            last
        } else {
            None
        }
    }

    fn last_segment(&self) -> &Segment {
        self.state.segments.last().expect("a segment is being scanned")
    }
}
