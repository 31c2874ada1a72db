//! Repairing the corrupt ranges of one segment, in offset order.
//!
//! A copy of the original batches overwrites the corrupt bytes, which needs no free space. Any
//! other patch needs a new file, which replaces the old one only once it is complete and durable.

use std::collections::VecDeque;
use std::io::ErrorKind::StorageFull;
use std::ops::Range;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, batches, verify_crc};

use super::RepairRange;
use super::patch::RepairPatch;
use super::placeholders::{Gap, TransactionOutcomes};
use super::rewrite::Rewrite;
use crate::boundary::BatchBoundary;
use crate::corruption::CorruptRange;
use crate::crc_mask::{CRC_POSITION, mask_batches};
use crate::cursor::{BatchCursor, check_epoch};
use crate::directory::LogDirectory;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::isolation::{find_corrupt_ranges, is_readable_again, log_corrupt_range};
use crate::log::Log;
use crate::replay::replay_producers;
use crate::segment::Segment;

#[derive(Debug)]
pub(super) struct SegmentRepair {
    directory: Arc<LogDirectory>,
    generation: u64,
    /// These are all of the log's segments.
    segments: Vec<Segment>,
    /// The segment under repair has this index in `segments`.
    index: usize,
    epochs: LeaderEpochs,
    outcomes: TransactionOutcomes,
    /// A new file gets this version.
    new_version: u32,
    /// A new file may use this much disk space.
    free_bytes: u64,
    /// This is set if a checkpoint has closed the segment, so that a new file may replace it.
    is_closed: bool,
    /// This is set if overwriting the corrupt bytes would not repair the segment.
    needs_new_file: bool,

    /// These ranges are not patched yet. Overwriting part of the first range moves its start.
    ranges: VecDeque<CorruptRange>,
    /// The first range is patched up to this offset.
    patched: Offset,
    /// This is the new file, once a patch has needed one.
    rewrite: Option<Rewrite>,
    /// The old file has been copied into the new one up to this boundary.
    copied: BatchBoundary,
    /// This is set if a range stays corrupt in this attempt, so that no new file can be completed.
    has_skipped: bool,
    /// This is set if a new file was needed while the segment was still active. The segment is then
    /// rolled for the next attempt.
    wants_closing: bool,
    /// These offsets were overwritten in the existing file.
    overwritten: Vec<Range<Offset>>,
    /// These offsets have been declared lost.
    losses: Vec<Range<Offset>>,
    /// The losses lie in these corrupt ranges.
    lost_ranges: Vec<CorruptRange>,
    /// This is the first offset that the new file took from another replica.
    first_copied: Option<Offset>,
    /// A patch has said that the records below this offset are deleted.
    deleted_below: Offset,
    /// These ranges were corrupt when the attempt started.
    found_ranges: Vec<CorruptRange>,
}

impl SegmentRepair {
    pub(super) fn new(log: &Log, index: usize) -> SegmentRepair {
        let state = &log.state;
        let segment = &state.segments[index];
        let aborted = state.aborted.clone();
        SegmentRepair {
            directory: log.directory.clone(),
            generation: log.directory.generation(),
            segments: state.segments.clone(),
            index,
            epochs: state.epochs.clone(),
            outcomes: TransactionOutcomes { producers: state.producers.clone(), aborted },
            new_version: state.history.highest_version.saturating_add(1),
            free_bytes: 0,
            is_closed: Some(segment.base_offset)
                < log.directory.durable.lock().checkpoint.last_segment,
            // The index lacks the batches that recovery could not read, so it must be written again
            // too.
            needs_new_file: log.replay_from.is_some_and(|offset| offset < segment.end_offset()),
            ranges: VecDeque::new(),
            patched: segment.base_offset,
            rewrite: None,
            copied: BatchBoundary::start(segment.base_offset),
            has_skipped: false,
            wants_closing: false,
            overwritten: Vec::new(),
            losses: Vec::new(),
            lost_ranges: Vec::new(),
            first_copied: None,
            deleted_below: Offset(0),
            found_ranges: Vec::new(),
        }
    }

    pub(super) fn start(&mut self, free_bytes: u64) -> Result<(), LogError> {
        let directory = self.directory.clone();
        let segment = self.segment();
        let id = segment.id();
        let known = directory.corruption.of(id).unwrap_or_default();
        let is_missing =
            directory.size_if_present(&directory.path(FileName::Segment(id)))?.is_none();
        let is_outdated = known
            .ranges
            .iter()
            .any(|range| is_readable_again(&directory, segment, &self.epochs, *range));
        let ranges = if known.is_suspect || is_outdated { self.isolate()? } else { known.ranges };
        if ranges.is_empty() && !is_outdated && segment.index.count() > 0 {
            // The batches are intact, so the read must have failed because of a wrong index entry.
            directory.corrupt_indexes.lock().insert(id.base_offset);
        }
        self.needs_new_file |= known.needs_new_file || is_missing;
        self.free_bytes = free_bytes;
        self.ranges = ranges.iter().copied().collect();
        self.found_ranges = ranges;
        if let Some(first) = self.ranges.front() {
            self.patched = first.from.end_offset;
        } else if is_missing {
            // The file was removed but is still open, so the log can copy its own batches into a
            // new file.
            directory.corruption.suspect(id);
            let result = self.begin_rewrite().and_then(|_| self.complete());
            return result.inspect_err(|_| self.abandon());
        }
        Ok(())
    }

    pub(super) fn wanted(&self) -> Option<RepairRange> {
        let range = self.ranges.front()?;
        let epoch = self.epochs.at(self.patched).unwrap_or(LeaderEpoch(-1));
        let (_, epoch_end) = self.epochs.end_of(epoch, range.to.end_offset);
        Some(RepairRange { start: self.patched, end: epoch_end.min(range.to.end_offset), epoch })
    }

    pub(super) fn losses(&self) -> &[Range<Offset>] {
        &self.losses
    }

    pub(super) fn apply(&mut self, patch: RepairPatch) -> Result<(), LogError> {
        let Some(wanted) = self.wanted() else {
            self.abandon();
            return Ok(());
        };
        let mut result = self.patch(wanted, patch);
        if result.is_ok() && self.ranges.is_empty() {
            result = self.complete();
        }
        result.inspect_err(|_| self.abandon())
    }

    pub(super) fn finish(mut self, log: &mut Log) -> Result<usize, LogError> {
        let directory = self.directory.clone();
        let id = self.segment().id();
        let index = log.state.segment_at(id.base_offset).ok_or(LogError::Stale)?;
        if self.wants_closing && index + 1 == log.state.segments.len() {
            log.roll()?;
        }
        if let Some(Rewrite { mut segment, .. }) = self.rewrite.take() {
            // Reads that were planned on the old file must not report its removal as corruption.
            directory.invalidate_jobs();
            let old = &mut log.state.segments[index];
            segment.snapshot = old.snapshot.clone();
            segment.first_append_at = old.first_append_at;
            segment.last_append_at = old.last_append_at;
            *old = segment;
            if let Some(first) = self.first_copied {
                // The copy may hold records that compaction had removed from this log. Their
                // tombstones must stay until another pass has removed those records again.
                log.state.history = log.state.history.below(first);
            }
            log.state.history.highest_version = self.new_version;
            log.advance_log_start_offset(self.deleted_below);
            directory.replaced.lock().extend([FileName::Segment(id), FileName::Index(id)]);
            directory.corrupt_indexes.lock().remove(&id.base_offset);
            directory.corruption.with(|known| known.segments.remove(&id));
        }
        let remaining = directory.corruption.ranges(id);
        let is_repaired = |found: &&CorruptRange| {
            !remaining
                .iter()
                .chain(&self.lost_ranges)
                .any(|range| found.holds(range.from.end_offset))
        };
        Ok(self.found_ranges.iter().filter(is_repaired).count())
    }

    fn segment(&self) -> &Segment {
        &self.segments[self.index]
    }

    fn check_not_stale(&self) -> Result<(), LogError> {
        if self.directory.generation() == self.generation { Ok(()) } else { Err(LogError::Stale) }
    }

    /// Finds the segment's corrupt ranges, and publishes them to readers.
    fn isolate(&self) -> Result<Vec<CorruptRange>, LogError> {
        let directory = &self.directory;
        let id = self.segment().id();
        let ranges = find_corrupt_ranges(directory, self.segment(), &self.epochs, || {
            self.check_not_stale()
        })?;
        let known = directory.corruption.ranges(id);
        let is_known =
            |range: &CorruptRange| known.iter().any(|other| other.holds(range.from.end_offset));
        for range in ranges.iter().filter(|range| !is_known(range)) {
            log_corrupt_range(directory, id, *range);
        }
        directory.corruption.change(id, |segment| {
            segment.ranges = ranges.clone();
            segment.is_suspect = false;
        });
        Ok(ranges)
    }

    fn patch(&mut self, wanted: RepairRange, patch: RepairPatch) -> Result<(), LogError> {
        let (batches, end) = match &patch {
            RepairPatch::Copied { batches, end } => (&batches[..], *end),
            RepairPatch::Lost { end } | RepairPatch::Deleted { end } => (&[][..], *end),
            RepairPatch::Undecided => {
                self.skip_range();
                return Ok(());
            }
        };
        let wanted = RepairRange { end: end.min(wanted.end), ..wanted };
        let headers = check_copy(batches, wanted)?;
        let range = self.ranges[0];
        let fits = if self.segment().has_gaps {
            self.is_same_batch(range, batches, &headers, wanted)
        } else {
            fits_without_gaps(range, &headers, wanted)
        };
        if fits && self.rewrite.is_none() && !self.needs_new_file {
            self.overwrite(batches, &headers, wanted)?;
        } else if self.begin_rewrite()? {
            self.copy_until(range.from.position)?;
            self.push_patch(batches, wanted, matches!(patch, RepairPatch::Lost { .. }))?;
            self.copied = range.to;
            match patch {
                RepairPatch::Lost { .. } => self.record_loss(range, wanted),
                RepairPatch::Deleted { .. } => self.deleted_below = wanted.end,
                _ => _ = self.first_copied.get_or_insert(wanted.start),
            }
        } else {
            self.skip_range();
            return Ok(());
        }
        self.patched = wanted.end;
        if wanted.end == range.to.end_offset {
            self.next_range();
        }
        Ok(())
    }

    fn next_range(&mut self) {
        self.ranges.pop_front();
        if let Some(next) = self.ranges.front() {
            self.patched = next.from.end_offset;
        }
    }

    fn skip_range(&mut self) {
        self.discard_rewrite();
        self.has_skipped = true;
        self.next_range();
    }

    fn record_loss(&mut self, range: CorruptRange, lost: RepairRange) {
        self.lost_ranges.push(range);
        match self.losses.last_mut() {
            Some(last) if last.end == lost.start => last.end = lost.end,
            _ => self.losses.push(lost.start..lost.end),
        }
    }

    /// Whether the copy is the single batch that the corrupt bytes used to be. In a segment with
    /// gaps, a different batch may have the same size. So either the CRC, or the offset and the
    /// contents, must still match the stored bytes.
    fn is_same_batch(
        &self,
        range: CorruptRange,
        copy: &[u8],
        headers: &[BatchHeader],
        wanted: RepairRange,
    ) -> bool {
        let is_whole = (wanted.start, wanted.end) == (range.from.end_offset, range.to.end_offset)
            && range.from.position + copy.len() as u64 == range.to.position;
        if headers.len() != 1 || !is_whole {
            return false;
        }
        let path = self.directory.path(FileName::Segment(self.segment().id()));
        let Ok(stored) = self.directory.read(&path, range.from.position, copy.len()) else {
            return false;
        };
        let checksum = CRC_POSITION..CRC_POSITION + 4;
        let content = checksum.end..copy.len();
        let agrees = |copy: &[u8], bytes: Range<usize>| stored[bytes.clone()] == copy[bytes];
        // Compaction masks a CRC only after a gap, while an append also masks it at a new epoch.
        let epochs = [Some(wanted.epoch), self.epochs.at(range.from.end_offset + -1)];
        epochs.iter().any(|&epoch| {
            agrees(&mask_batches(copy, range.from.end_offset, epoch), checksum.clone())
        }) || (agrees(copy, 0..CRC_POSITION) && agrees(copy, content))
    }

    fn overwrite(
        &mut self,
        batches: &[u8],
        headers: &[BatchHeader],
        wanted: RepairRange,
    ) -> Result<(), LogError> {
        let id = self.segment().id();
        let from = self.ranges[0].from;
        let stored = mask_batches(batches, from.end_offset, self.epochs.at(from.end_offset + -1));
        let written = self.directory.write(
            &self.directory.path(FileName::Segment(id)),
            from.position,
            &stored,
        );
        if written.is_err() {
            self.directory.corruption.change(id, |segment| segment.needs_new_file = true);
        }
        self.ranges[0].from = headers.iter().fold(from, |boundary, header| boundary.after(header));
        self.overwritten.push(wanted.start..wanted.end);
        written
    }

    /// Starts a new file if that is possible, and returns whether one is being written.
    fn begin_rewrite(&mut self) -> Result<bool, LogError> {
        self.wants_closing = !self.is_closed;
        if self.rewrite.is_some() || self.has_skipped || !self.is_closed {
            return Ok(self.rewrite.is_some());
        }
        let directory = self.directory.clone();
        let base_offset = self.segment().base_offset;
        if self.segment().size_bytes() > self.free_bytes {
            let path = directory.path(FileName::Segment(self.segment().id()));
            return Err(LogError::write("make a repaired copy of", &path, StorageFull.into()));
        }
        let producers = replay_producers(&directory, &self.segments[..=self.index], base_offset)?;
        let segment = Segment { version: self.new_version, ..Segment::new(base_offset, None) };
        self.rewrite =
            Some(Rewrite::create(directory, segment, producers, self.epochs.at(base_offset + -1))?);
        Ok(true)
    }

    /// Copies the intact batches before `position` from the old file to the new one.
    fn copy_until(&mut self, position: u64) -> Result<(), LogError> {
        let Some(rewrite) = &mut self.rewrite else { return Ok(()) };
        let segment = &self.segments[self.index];
        let mut cursor = BatchCursor::probing(&self.directory, segment, self.copied);
        while cursor.boundary().position < position
            && let Some(header) = cursor.peek()?
        {
            if self.directory.generation() != self.generation {
                return Err(LogError::Stale);
            }
            check_epoch(&cursor, &header, &self.epochs)?;
            rewrite.push(cursor.next_batch()?.expect("its header was just seen").1)?;
        }
        Ok(())
    }

    fn push_patch(
        &mut self,
        copy: &[u8],
        wanted: RepairRange,
        is_lost: bool,
    ) -> Result<(), LogError> {
        let mut end = wanted.start;
        for (header, batch) in batches(copy).flatten() {
            self.fill_gap(end..header.base_offset, wanted.epoch, false)?;
            self.rewrite.as_mut().expect("a rewrite has begun").push(batch)?;
            end = header.end_offset();
        }
        self.fill_gap(end..wanted.end, wanted.epoch, is_lost)
    }

    fn fill_gap(
        &mut self,
        offsets: Range<Offset>,
        epoch: LeaderEpoch,
        is_lost: bool,
    ) -> Result<(), LogError> {
        // A gap before the first epoch needs no placeholder.
        if offsets.is_empty() || epoch < LeaderEpoch(0) {
            return Ok(());
        }
        let range = self.ranges[0];
        let rewrite = self.rewrite.as_mut().expect("a rewrite has begun");
        let starts_epoch = self.epochs.starts_at(offsets.start);
        let ends_range = offsets.end == range.to.end_offset;
        let mut committed = Vec::new();
        if is_lost || ends_range {
            let before = &rewrite.producers;
            let later = &self.segments[self.index..];
            committed =
                self.outcomes.committed_without_marker(&self.directory, before, later, range.to)?;
        }
        let needs_end = is_lost || offsets.end == self.segments[self.index].end_offset();
        let gap = Gap { offsets, epoch, starts_epoch, needs_end };
        let placeholders = self.outcomes.placeholders(&gap, &rewrite.producers, &committed);
        self.outcomes.check_readable()?;
        placeholders.iter().try_for_each(|batch| rewrite.push(batch))
    }

    /// Makes the attempt's work durable, and verifies it.
    fn complete(&mut self) -> Result<(), LogError> {
        let directory = self.directory.clone();
        let id = self.segment().id();
        self.copy_until(self.segment().size_bytes())?;
        if let Some(rewrite) = &mut self.rewrite {
            rewrite.complete()?;
            // The disk has just worked, so read the lost ranges once more. If their read errors
            // were transient, their records are not lost.
            let is_readable = |range: &CorruptRange| {
                is_readable_again(&directory, self.segment(), &self.epochs, *range)
            };
            if self.lost_ranges.iter().any(is_readable) {
                self.abandon();
            }
        } else if !self.overwritten.is_empty() {
            let path = directory.path(FileName::Segment(id));
            directory.fsync_outside_flush(&path)?;
            for range in &self.found_ranges {
                let size_bytes = range.to.position - range.from.position;
                directory.disk.evict(&path, range.from.position, size_bytes);
            }
            let is_overwritten =
                |offset| self.overwritten.iter().any(|range| range.contains(&offset));
            if self.isolate()?.iter().any(|range| is_overwritten(range.from.end_offset)) {
                directory.corruption.change(id, |segment| segment.needs_new_file = true);
            }
        }
        Ok(())
    }

    /// Ends the attempt. The next attempt searches the segment for corruption again.
    fn abandon(&mut self) {
        self.discard_rewrite();
        self.ranges.clear();
        self.directory.corruption.suspect(self.segment().id());
    }

    /// Returns the segment whose files the repair has written, if there is one.
    pub(super) fn new_segment(&self) -> Option<SegmentId> {
        self.rewrite.as_ref().map(|rewrite| rewrite.segment.id())
    }

    pub(super) fn discard_rewrite(&mut self) {
        if let Some(rewrite) = self.rewrite.take() {
            rewrite.discard();
        }
        self.losses.clear();
    }
}

/// Whether these batches fit exactly where the corrupt range starts, in a segment without gaps.
fn fits_without_gaps(range: CorruptRange, headers: &[BatchHeader], wanted: RepairRange) -> bool {
    let mut after = range.from;
    for header in headers {
        if header.base_offset != after.end_offset
            || header.record_count - 1 != header.last_offset_delta
        {
            return false;
        }
        after = after.after(header);
    }
    let fits = if after.end_offset == range.to.end_offset {
        after.position == range.to.position
    } else {
        after.position + HEADER_BYTES as u64 <= range.to.position
    };
    fits && after.end_offset == wanted.end
}

/// Validates another replica's batches, which are trusted no more than a producer's, and returns
/// their headers.
fn check_copy(mut copy: &[u8], wanted: RepairRange) -> Result<Vec<BatchHeader>, LogError> {
    let bad = |problem: &dyn ToString| LogError::BadBatches(problem.to_string());
    if wanted.end <= wanted.start {
        return Err(bad(&"the copy of a corrupt range is empty"));
    }
    let mut headers = Vec::new();
    let mut rest = wanted;
    while !copy.is_empty() {
        let header = verify_crc(copy)
            .and_then(|()| BatchHeader::parse(copy))
            .map_err(|error| bad(&error))?;
        if !rest.holds(&header) {
            return Err(bad(&"a copied batch lies outside the corrupt range"));
        }
        rest.start = header.end_offset();
        copy = &copy[header.size_bytes..];
        headers.push(header);
    }
    Ok(headers)
}
