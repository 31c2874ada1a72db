//! Recovering a log's state from the batches that no checkpoint describes.

use std::collections::BTreeSet;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, TransactionMarker};

use crate::boundary::BatchBoundary;
use crate::corruption::CorruptRange;
use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::flipped_bit::undo_flipped_bit;
use crate::isolation::{NextBatch, SuspectFile, log_corrupt_range};
use crate::segment::Segment;
use crate::state::LogState;

const MARKER_BYTES: usize = HEADER_BYTES + 17;

#[derive(Debug)]
pub(crate) struct Scan<'a> {
    directory: &'a LogDirectory,
    /// These files exist in the directory.
    names: &'a BTreeSet<FileName>,
    /// These segment files exist in the directory.
    files: BTreeSet<SegmentId>,
    /// The scan adds each batch that it accepts to this state.
    state: &'a mut LogState,
    /// This is set if the checkpoint is lost. The scan then also covers batches that were flushed
    /// long ago.
    is_rebuilding: bool,
    /// This becomes [`Scanned::replay_from`].
    replay_from: Option<Offset>,
    /// This becomes [`Scanned::intact_rest`].
    intact_rest: Option<BatchBoundary>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scanned {
    /// This is set if a torn write follows the last batch that the log keeps.
    pub(crate) is_torn: bool,
    /// From this offset on, the producer state lacks the effects of some corrupt batches.
    pub(crate) replay_from: Option<Offset>,
    /// Intact batches resume here in the last segment, after corruption that the log cannot keep.
    pub(crate) intact_rest: Option<BatchBoundary>,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(
        directory: &'a LogDirectory,
        names: &'a BTreeSet<FileName>,
        state: &'a mut LogState,
        is_rebuilding: bool,
    ) -> Scan<'a> {
        let files = names.iter().filter_map(|name| match name {
            FileName::Segment(id) => Some(*id),
            _ => None,
        });
        let files = files.collect();
        Scan { directory, names, files, state, is_rebuilding, replay_from: None, intact_rest: None }
    }

    /// Adds the batches after the state's end offset to the state.
    pub(crate) fn run(mut self) -> Result<Scanned, LogError> {
        let is_torn = loop {
            let is_torn = self.scan_last_segment()?;
            let Some(next) = self.next_file()? else { break is_torn };
            self.intact_rest = None;
            self.state.start_segment();
            self.state.segments.last_mut().expect("one was just started").version = next.version;
        };
        if self.is_rebuilding
            && let Some(unreached) =
                self.files.last().filter(|id| id.base_offset > self.state.end_offset)
            && !self.is_rest_after_checkpoint()?
        {
            let problem = format_args!(
                "the checkpoint cannot be rebuilt, because offsets {} to {} cannot be read",
                self.state.end_offset,
                unreached.base_offset + -1
            );
            return Err(LogError::corrupt(&self.directory.path(FileName::Checkpoint), problem));
        }
        Ok(Scanned { is_torn, replay_from: self.replay_from, intact_rest: self.intact_rest })
    }

    /// Whether the lost checkpoint cannot have covered any batch of the segments that the scan has
    /// not reached. A power failure may then have torn the segment before them, and the log ends
    /// there as it would with the checkpoint.
    fn is_rest_after_checkpoint(&self) -> Result<bool, LogError> {
        // A checkpoint writes a snapshot for each segment that starts with producers.
        let needs_snapshot = !self.state.producers.is_empty();
        let is_later = |name: &&FileName| name.segment() > Some(self.state.end_offset);
        for &name in self.names.iter().filter(is_later) {
            let FileName::Segment(SegmentId { version: 0, .. }) = name else { return Ok(false) };
            if !needs_snapshot && self.directory.size_bytes(&self.directory.path(name))? > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the segment file that starts at the state's end offset.
    fn next_file(&self) -> Result<Option<SegmentId>, LogError> {
        let end = self.state.end_offset;
        if self.state.segments.last().is_some_and(|last| last.base_offset == end) {
            return Ok(None);
        }
        if !self.is_rebuilding {
            return Ok(self.files.get(&SegmentId::first(end)).copied());
        }
        // A crash during compaction leaves an unfinished new version or an outdated old version.
        let mut versions = self.versions_at(end).rev().peekable();
        while let Some(id) = versions.next() {
            if versions.peek().is_none() || self.is_finished(id)? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn versions_at(&self, base_offset: Offset) -> impl DoubleEndedIterator<Item = SegmentId> {
        self.files
            .range(SegmentId::first(base_offset)..=SegmentId { base_offset, version: u32::MAX })
            .copied()
    }

    /// Whether the file is intact, and another segment starts where it ends.
    fn is_finished(&self, id: SegmentId) -> Result<bool, LogError> {
        let path = self.directory.path(FileName::Segment(id));
        let size_bytes = self.directory.size_bytes(&path)?;
        let mut cursor = BatchCursor::unchecked(
            self.directory,
            id,
            BatchBoundary::start(id.base_offset),
            size_bytes,
        );
        loop {
            match cursor.next_batch() {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(LogError::CorruptRange { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        let end = cursor.boundary().end_offset;
        Ok(end > id.base_offset && self.versions_at(end).next().is_some())
    }

    /// Whether compaction has split the last segment, and moved the rest of it into another file.
    fn continues_elsewhere(&self) -> Result<bool, LogError> {
        let last = self.last_segment();
        match self.versions_at(self.state.end_offset).next_back() {
            Some(id) if id.base_offset > last.base_offset && id.version > last.version => {
                self.is_finished(id)
            }
            _ => Ok(false),
        }
    }

    /// Adds the last segment's remaining batches to the state, and returns whether a torn write
    /// follows them.
    fn scan_last_segment(&mut self) -> Result<bool, LogError> {
        let Some(last) = self.state.segments.last() else { return Ok(false) };
        let directory = self.directory;
        let id = last.id();
        let known_end = last.tail;
        let path = directory.path(FileName::Segment(id));
        let file = SuspectFile::whole(directory, &path, id)?;
        if file.size_bytes() > known_end.position {
            // After a failed write-back, the page cache holds data that the device does not.
            directory.disk.evict(&path, 0, file.size_bytes());
        }
        let mut cursor = BatchCursor::unchecked(directory, id, known_end, file.size_bytes());
        loop {
            let has_more = cursor.boundary().position < file.size_bytes();
            if self.is_rebuilding && has_more && self.continues_elsewhere()? {
                return Ok(false);
            }
            let error = match cursor.next_batch_after(self.expected_epoch()) {
                Ok(None) => return Ok(false),
                Ok(Some((header, batch))) if self.follows(&header) => {
                    self.state.record(&header, TransactionMarker::read(&header, batch), None);
                    continue;
                }
                Ok(Some(_)) => cursor
                    .corruption_error("the batch's leader epoch is below the previous batch's"),
                Err(error @ LogError::CorruptRange { .. }) => error,
                Err(error) => return Err(error),
            };
            let from = self.last_segment().tail;
            if !self.keep_corrupt_bytes(&file)? {
                let end = self.state.end_offset;
                tracing::warn!(%error, %end, "dropping a torn write after the checkpoint");
                return Ok(true);
            }
            let range = CorruptRange { from, to: self.last_segment().tail };
            log_corrupt_range(directory, id, range);
            directory.corruption.change(id, |segment| segment.ranges.push(range));
            cursor = BatchCursor::unchecked(directory, id, range.to, file.size_bytes());
        }
    }

    /// Keeps the invalid bytes after the last batch in the log as a corrupt range, unless they may
    /// be a torn write. Returns whether they were kept.
    fn keep_corrupt_bytes(&mut self, file: &SuspectFile<'_>) -> Result<bool, LogError> {
        let from = self.last_segment().tail;
        let next = file.next_batch(from, |header| self.follows(header))?;
        let to_position = next.map_or(file.size_bytes(), |next| next.position);
        let stored = file.read(from.position, (to_position - from.position) as usize)?;
        let mut originals =
            undo_flipped_bit(&stored.unwrap_or_default(), from.end_offset, self.expected_epoch());
        originals.retain(|(header, _)| {
            self.follows(header) && next.is_none_or(|next| next.may_follow(header))
        });
        if originals.is_empty() {
            originals = self.undo_in_first_batch(file, to_position)?;
        }
        if let [(header, batch)] = &originals[..] {
            self.state.record(header, TransactionMarker::read(header, batch), None);
            return Ok(true);
        }

        let Some(next) = next else { return Ok(false) };
        if !self.is_rebuilding && file.looks_unwritten(from.position, next.position)? {
            return Ok(false);
        }
        // Bytes that may hide the marker of an open transaction are not kept. If every replica had
        // lost that marker, nothing would tell how the transaction ended.
        let first_open = self.state.producers.open.first();
        let may_hold_marker =
            next.corrupt_header.is_none_or(|header| header.size_bytes == MARKER_BYTES);
        let may_hide_outcome = first_open.is_some() && may_hold_marker;
        let Some(epoch) = self.epoch_before(&next).filter(|_| !may_hide_outcome) else {
            self.intact_rest = Some(next.start_boundary(from));
            return Ok(false);
        };
        self.replay_from.get_or_insert(first_open.unwrap_or(from.end_offset));
        self.state.record_unknown(next.start_boundary(from), epoch);
        Ok(true)
    }

    /// Looks for a flipped bit in only the first of several corrupt batches that end at `end`.
    fn undo_in_first_batch(
        &self,
        file: &SuspectFile<'_>,
        end: u64,
    ) -> Result<Vec<(BatchHeader, Vec<u8>)>, LogError> {
        let from = self.last_segment().tail;
        let Some(stated) = file.header_at(from.position)? else { return Ok(Vec::new()) };
        if from.position + stated.size_bytes as u64 >= end {
            return Ok(Vec::new());
        }
        let stored = file.read(from.position, stated.size_bytes)?.unwrap_or_default();
        let mut originals = undo_flipped_bit(&stored, from.end_offset, self.expected_epoch());
        originals.retain(|(header, _)| self.follows(header));
        Ok(originals)
    }

    /// Returns the leader epoch of the corrupt bytes before `next`, if it is certain.
    fn epoch_before(&self, next: &NextBatch) -> Option<LeaderEpoch> {
        let before = self.state.epochs.last();
        let after = next.header.leader_epoch;
        if before.unwrap_or_default() == after {
            return Some(after);
        }
        let stated = next.corrupt_header?.leader_epoch;
        (stated == after || Some(stated) == before).then_some(stated)
    }

    fn follows(&self, header: &BatchHeader) -> bool {
        Some(header.leader_epoch) >= self.state.epochs.last().or(Some(LeaderEpoch(0)))
    }

    /// Returns the epoch that the next batch must have unless its CRC is masked. It is `None` if
    /// that is unknown, as in a segment that compaction wrote.
    fn expected_epoch(&self) -> Option<LeaderEpoch> {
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
