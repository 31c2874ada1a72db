//! Repairing the corrupt ranges of one segment, in order.
//!
//! A copy of the original batches is written over the corrupt bytes, which needs no free space.
//! Anything else needs a new file, which replaces the old one only once it is complete and durable.

use std::collections::VecDeque;
use std::io::ErrorKind::StorageFull;
use std::ops::Range;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, batches, verify_crc};

use super::placeholders::{Gap, Outcomes};
use super::rewrite::Rewrite;
use super::{RepairPatch, RepairRange};
use crate::corruption::CorruptRange;
use crate::cursor::Cursor;
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::isolation::{find_corrupt_ranges, is_sound_again, log_corrupt_range};
use crate::log::Log;
use crate::read::check_epoch;
use crate::replay::replay_producers;
use crate::segment::{Mark, Segment};
use crate::turns::{CHECKSUM_AT, masked};

#[derive(Debug)]
pub(super) struct SegmentRepair {
    folder: Arc<Folder>,
    generation: u64,
    /// All of the log's segments. The one under repair is at `index`.
    segments: Vec<Segment>,
    index: usize,
    epochs: Epochs,
    outcomes: Outcomes,
    new_version: u32,
    room_bytes: u64,
    /// A checkpoint has closed the segment, so a new file may replace it.
    is_closed: bool,
    needs_new_file: bool,

    /// The ranges that are not patched yet. Writing in place moves the start of the first.
    ranges: VecDeque<CorruptRange>,
    /// The first range is patched up to this offset.
    patched: Offset,
    rewrite: Option<Rewrite>,
    /// The old file is copied into the new one up to here.
    copied: Mark,
    /// A range stays corrupt in this attempt, so no new file can be completed.
    has_skipped: bool,
    /// A new file was needed while the segment was still open.
    wants_closing: bool,
    /// The offsets that were written in place.
    overwritten: Vec<Range<Offset>>,
    losses: Vec<Range<Offset>>,
    /// The ranges in which those losses lie.
    given_up: Vec<CorruptRange>,
    first_copied: Option<Offset>,
    deleted_below: Offset,
    found_ranges: Vec<CorruptRange>,
}

impl SegmentRepair {
    pub(super) fn new(log: &Log, index: usize) -> SegmentRepair {
        let (state, segment) = (&log.state, &log.state.segments[index]);
        let aborted = state.aborted.clone();
        SegmentRepair {
            folder: log.folder.clone(),
            generation: log.folder.generation(),
            segments: state.segments.clone(),
            index,
            epochs: state.epochs.clone(),
            outcomes: Outcomes { producers: state.producers.clone(), aborted },
            new_version: state.passes.rewrites.saturating_add(1),
            room_bytes: 0,
            is_closed: Some(segment.base) < log.folder.durable.lock().checkpoint.last_segment,
            // The index lacks the batches that recovery could not read.
            needs_new_file: log.replay_from.is_some_and(|it| it < segment.end()),
            ranges: VecDeque::new(),
            patched: segment.base,
            rewrite: None,
            copied: Mark::start(segment.base),
            has_skipped: false,
            wants_closing: false,
            overwritten: Vec::new(),
            losses: Vec::new(),
            given_up: Vec::new(),
            first_copied: None,
            deleted_below: Offset(0),
            found_ranges: Vec::new(),
        }
    }

    pub(super) fn start(&mut self, room_bytes: u64) -> Result<(), LogError> {
        let (folder, segment) = (self.folder.clone(), self.segment());
        let id = segment.id();
        let known = folder.corruption.of(id).unwrap_or_default();
        let is_missing = folder.size_if_present(&folder.path(Name::Segment(id)))?.is_none();
        let is_outdated =
            known.ranges.iter().any(|range| is_sound_again(&folder, segment, &self.epochs, *range));
        let ranges = if known.is_suspect || is_outdated { self.isolate()? } else { known.ranges };
        if ranges.is_empty() && !is_outdated && segment.index.count() > 0 {
            // The batches are sound, so the index has sent a read to the wrong place.
            folder.damaged_indexes.lock().insert(id.base);
        }
        self.needs_new_file |= known.needs_new_file || is_missing;
        self.room_bytes = room_bytes;
        self.ranges = ranges.iter().copied().collect();
        self.found_ranges = ranges;
        if let Some(first) = self.ranges.front() {
            self.patched = first.from.end;
        } else if is_missing {
            // It is still open, so the log can copy it from itself.
            folder.corruption.suspect(id);
            let result = self.begin_rewrite().and_then(|_| self.complete());
            return result.inspect_err(|_| self.abandon());
        }
        Ok(())
    }

    pub(super) fn wanted(&self) -> Option<RepairRange> {
        let range = self.ranges.front()?;
        let epoch = self.epochs.at(self.patched).unwrap_or(LeaderEpoch(-1));
        let (_, epoch_end) = self.epochs.end_of(epoch, range.to.end);
        Some(RepairRange { start: self.patched, end: epoch_end.min(range.to.end), epoch })
    }

    pub(super) fn losses(&self) -> &[Range<Offset>] {
        &self.losses
    }

    pub(super) fn apply(&mut self, patch: RepairPatch) -> Result<(), LogError> {
        let Some(wanted) = self.wanted() else {
            self.abandon();
            return Ok(());
        };
        let result = self.patch(wanted, patch).and_then(|()| match self.ranges.is_empty() {
            true => self.complete(),
            false => Ok(()),
        });
        result.inspect_err(|_| self.abandon())
    }

    pub(super) fn finish(mut self, log: &mut Log) -> Result<usize, LogError> {
        let (folder, id) = (self.folder.clone(), self.segment().id());
        let index = log.state.segment_at(id.base).ok_or(LogError::Stale)?;
        if self.wants_closing && index + 1 == log.state.segments.len() {
            log.roll()?;
        }
        if let Some(Rewrite { mut segment, .. }) = self.rewrite.take() {
            // Reads that were planned on the old file must not take its loss for corruption.
            folder.invalidate_jobs();
            let old = &mut log.state.segments[index];
            segment.snapshot = old.snapshot.clone();
            segment.first_append_at = old.first_append_at;
            segment.last_append_at = old.last_append_at;
            *old = segment;
            if let Some(first) = self.first_copied {
                // The copy may hold records that this log had compacted away. Their tombstones must
                // not go before another pass has removed them again.
                log.state.passes = log.state.passes.below(first);
            }
            log.state.passes.rewrites = self.new_version;
            log.advance_log_start_offset(self.deleted_below);
            folder.replaced.lock().extend([Name::Segment(id), Name::Index(id)]);
            folder.damaged_indexes.lock().remove(&id.base);
            folder.corruption.with(|findings| findings.segments.remove(&id));
        }
        let left = folder.corruption.ranges(id);
        let is_repaired = |found: &&CorruptRange| {
            !left.iter().chain(&self.given_up).any(|range| found.holds(range.from.end))
        };
        Ok(self.found_ranges.iter().filter(is_repaired).count())
    }

    fn segment(&self) -> &Segment {
        &self.segments[self.index]
    }

    fn check_wanted(&self) -> Result<(), LogError> {
        (self.folder.generation() == self.generation).then_some(()).ok_or(LogError::Stale)
    }

    /// Finds the segment's corrupt ranges, and lets readers know of them.
    fn isolate(&self) -> Result<Vec<CorruptRange>, LogError> {
        let (folder, id) = (&self.folder, self.segment().id());
        let ranges =
            find_corrupt_ranges(folder, self.segment(), &self.epochs, || self.check_wanted())?;
        let known = folder.corruption.ranges(id);
        let is_known = |range: &CorruptRange| known.iter().any(|it| it.holds(range.from.end));
        for range in ranges.iter().filter(|range| !is_known(range)) {
            log_corrupt_range(folder, id, *range);
        }
        folder.corruption.change(id, |it| (it.ranges, it.is_suspect) = (ranges.clone(), false));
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
        let fits = match self.segment().has_gaps {
            true => self.is_same_batch(range, batches, &headers, wanted),
            false => fits_without_gaps(range, &headers, wanted),
        };
        if fits && self.rewrite.is_none() && !self.needs_new_file {
            self.overwrite(batches, &headers, wanted)?;
        } else if self.begin_rewrite()? {
            self.copy_until(range.from.position)?;
            self.push_patch(batches, wanted, matches!(patch, RepairPatch::Lost { .. }))?;
            self.copied = range.to;
            match patch {
                RepairPatch::Lost { .. } => self.note_loss(range, wanted),
                RepairPatch::Deleted { .. } => self.deleted_below = wanted.end,
                _ => _ = self.first_copied.get_or_insert(wanted.start),
            }
        } else {
            self.skip_range();
            return Ok(());
        }
        self.patched = wanted.end;
        if wanted.end == range.to.end {
            self.next_range();
        }
        Ok(())
    }

    fn next_range(&mut self) {
        self.ranges.pop_front();
        if let Some(next) = self.ranges.front() {
            self.patched = next.from.end;
        }
    }

    fn skip_range(&mut self) {
        self.discard_rewrite();
        self.has_skipped = true;
        self.next_range();
    }

    fn note_loss(&mut self, range: CorruptRange, lost: RepairRange) {
        self.given_up.push(range);
        match self.losses.last_mut() {
            Some(last) if last.end == lost.start => last.end = lost.end,
            _ => self.losses.push(lost.start..lost.end),
        }
    }

    /// Whether the copy is the one batch that the corrupt bytes were. Between gaps, a batch of the
    /// same size may be another, so its checksum, or its offset and content, must still be there.
    fn is_same_batch(
        &self,
        range: CorruptRange,
        copy: &[u8],
        headers: &[BatchHeader],
        wanted: RepairRange,
    ) -> bool {
        let is_whole = (wanted.start, wanted.end) == (range.from.end, range.to.end)
            && range.from.position + copy.len() as u64 == range.to.position;
        if headers.len() != 1 || !is_whole {
            return false;
        }
        let path = self.folder.path(Name::Segment(self.segment().id()));
        let Ok(stored) = self.folder.read(&path, range.from.position, copy.len()) else {
            return false;
        };
        let (checksum, content) = (CHECKSUM_AT..CHECKSUM_AT + 4, CHECKSUM_AT + 4..copy.len());
        let agrees = |copy: &[u8], bytes: Range<usize>| stored[bytes.clone()] == copy[bytes];
        // Compaction masks the checksum after a gap only, and an append at a new epoch too.
        let epochs = [Some(wanted.epoch), self.epochs.at(range.from.end + -1)];
        epochs.iter().any(|&epoch| agrees(&masked(copy, range.from.end, epoch), checksum.clone()))
            || (agrees(copy, 0..CHECKSUM_AT) && agrees(copy, content))
    }

    fn overwrite(
        &mut self,
        batches: &[u8],
        headers: &[BatchHeader],
        wanted: RepairRange,
    ) -> Result<(), LogError> {
        let (id, from) = (self.segment().id(), self.ranges[0].from);
        let stored = masked(batches, from.end, self.epochs.at(from.end + -1));
        let written =
            self.folder.write(&self.folder.path(Name::Segment(id)), from.position, &stored);
        if written.is_err() {
            self.folder.corruption.change(id, |segment| segment.needs_new_file = true);
        }
        self.ranges[0].from = headers.iter().fold(from, |mark, header| mark.after(header));
        self.overwritten.push(wanted.start..wanted.end);
        written
    }

    /// Returns whether a new file is being written.
    fn begin_rewrite(&mut self) -> Result<bool, LogError> {
        self.wants_closing = !self.is_closed;
        if self.rewrite.is_some() || self.has_skipped || !self.is_closed {
            return Ok(self.rewrite.is_some());
        }
        let (folder, base) = (self.folder.clone(), self.segment().base);
        if self.segment().size_bytes() > self.room_bytes {
            let path = folder.path(Name::Segment(self.segment().id()));
            return Err(LogError::write("make a repaired copy of", &path, StorageFull.into()));
        }
        let producers = replay_producers(&folder, &self.segments[..=self.index], base)?;
        let segment = Segment { version: self.new_version, ..Segment::new(base, None) };
        self.rewrite =
            Some(Rewrite::create(folder, segment, producers, self.epochs.at(base + -1))?);
        Ok(true)
    }

    /// Copies sound batches from the old file to the new one.
    fn copy_until(&mut self, position: u64) -> Result<(), LogError> {
        let Some(rewrite) = &mut self.rewrite else { return Ok(()) };
        let segment = &self.segments[self.index];
        let mut cursor = Cursor::probing(&self.folder, segment, self.copied);
        while cursor.mark().position < position
            && let Some(header) = cursor.peek()?
        {
            if self.folder.generation() != self.generation {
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
        // No batch comes before the first epoch.
        if offsets.is_empty() || epoch < LeaderEpoch(0) {
            return Ok(());
        }
        let (range, rewrite) =
            (self.ranges[0], self.rewrite.as_mut().expect("a rewrite has begun"));
        let (starts_epoch, ends_range) =
            (self.epochs.starts_at(offsets.start), offsets.end == range.to.end);
        let mut committed = Vec::new();
        if is_lost || ends_range {
            let (before, later) = (&rewrite.producers, &self.segments[self.index..]);
            committed =
                self.outcomes.committed_without_marker(&self.folder, before, later, range.to)?;
        }
        let needs_end = is_lost || offsets.end == self.segments[self.index].end();
        let gap = Gap { offsets, epoch, starts_epoch, needs_end };
        let placeholders = self.outcomes.placeholders(&gap, &rewrite.producers, &committed);
        self.outcomes.check_readable()?;
        placeholders.iter().try_for_each(|batch| rewrite.push(batch))
    }

    /// Makes the attempt's work durable, and checks it.
    fn complete(&mut self) -> Result<(), LogError> {
        let (folder, id) = (self.folder.clone(), self.segment().id());
        self.copy_until(self.segment().size_bytes())?;
        if let Some(rewrite) = &mut self.rewrite {
            rewrite.complete()?;
            // The disk has just worked. If it did not when these were read, they are not lost.
            let is_sound =
                |it: &CorruptRange| is_sound_again(&folder, self.segment(), &self.epochs, *it);
            if self.given_up.iter().any(is_sound) {
                self.abandon();
            }
        } else if !self.overwritten.is_empty() {
            let path = folder.path(Name::Segment(id));
            folder.sync_beside_log(&path)?;
            for range in &self.found_ranges {
                let size_bytes = range.to.position - range.from.position;
                folder.disk.evict(&path, range.from.position, size_bytes);
            }
            let is_overwritten = |offset| self.overwritten.iter().any(|it| it.contains(&offset));
            if self.isolate()?.iter().any(|range| is_overwritten(range.from.end)) {
                folder.corruption.change(id, |segment| segment.needs_new_file = true);
            }
        }
        Ok(())
    }

    /// Ends the attempt. The next one finds out again what is corrupt.
    fn abandon(&mut self) {
        self.discard_rewrite();
        self.ranges.clear();
        self.folder.corruption.suspect(self.segment().id());
    }

    fn discard_rewrite(&mut self) {
        if let Some(rewrite) = self.rewrite.take() {
            rewrite.discard();
        }
        self.losses.clear();
    }
}

/// Whether these are the very batches that the corrupt bytes of a segment without gaps start with.
fn fits_without_gaps(range: CorruptRange, headers: &[BatchHeader], wanted: RepairRange) -> bool {
    let mut after = range.from;
    for header in headers {
        if header.base_offset != after.end || header.record_count - 1 != header.last_offset_delta {
            return false;
        }
        after = after.after(header);
    }
    let fits = match after.end == range.to.end {
        true => after.position == range.to.position,
        false => after.position + HEADER_BYTES as u64 <= range.to.position,
    };
    fits && after.end == wanted.end
}

/// Another replica's batches are believed no more than a producer's.
fn check_copy(mut copy: &[u8], wanted: RepairRange) -> Result<Vec<BatchHeader>, LogError> {
    let bad = |problem: &dyn ToString| LogError::BadBatches(problem.to_string());
    if wanted.end <= wanted.start {
        return Err(bad(&"the copy of a corrupt range is empty"));
    }
    let (mut headers, mut rest) = (Vec::new(), wanted);
    while !copy.is_empty() {
        let header =
            verify_crc(copy).and_then(|()| BatchHeader::parse(copy)).map_err(|it| bad(&it))?;
        if !rest.holds(&header) {
            return Err(bad(&"a copied batch does not belong into the corrupt range"));
        }
        (rest.start, copy) = (header.end_offset(), &copy[header.size_bytes..]);
        headers.push(header);
    }
    Ok(headers)
}
