//! The steps of a compaction pass, which run outside the log's lock.

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind::StorageFull;
use std::sync::Arc;

use millrace_disk::DiskFault;
use millrace_disk::FsyncOutcome;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchError, BatchHeader, Records};

use super::grouping::{SegmentEstimate, take_group};
use super::keys::LastOffsets;
use super::parameters::CompactionParameters;
use super::record_filter::{Kept, MarkerState, RecordFilter};
use crate::boundary::BatchBoundary;
use crate::compaction_debt::Work;
use crate::crc_mask::mask_batches;
use crate::cursor::{BatchCursor, check_epoch};
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::flush::read_back;
use crate::log::Log;
use crate::producers::ProducerView;
use crate::replay::replay_producers;
use crate::segment::{Segment, Snapshot};

const WRITE_BYTES: usize = 256 << 10;
/// A step calls fsync after this many bytes. A follower's truncation may be waiting for the step,
/// and so for its longest fsync.
const FSYNC_INTERVAL_BYTES: u64 = 32 << 20;

/// The remaining steps of a compaction pass. Dropping the job is harmless.
#[derive(Debug)]
#[must_use]
pub struct CompactionJob {
    directory: Arc<LogDirectory>,
    /// The job is stale once the directory has another generation.
    pub(super) generation: u64,
    /// This was the log's first stored offset when the pass was planned. The job is stale once
    /// retention passes it.
    pub(super) start: Offset,
    parameters: CompactionParameters,
    /// A joined segment is no larger than this.
    segment_bytes: u64,
    /// These are the segments of the pass, until the first step has made their estimates.
    unestimated: Vec<Segment>,
    /// The remaining steps work through these segments, in offset order.
    segments: VecDeque<SegmentEstimate>,
    /// At first this is the offset at which the previous pass ended. Once the key map is built, it
    /// is the offset at which this pass ends.
    end: Offset,
    /// The filter decides which records the pass keeps.
    record_filter: RecordFilter,
    /// This is the highest segment version in use. Each new segment takes the next one.
    version: u32,
    /// This is set if any segment of the log has a producer snapshot.
    has_producers: bool,
    /// The work so far determines the pass's debt.
    pub(super) work: Work,
}

/// The outcome of a step, for [`Log::finish_compaction`].
#[derive(Debug)]
#[must_use]
pub struct CompactionOutcome {
    pub(super) job: CompactionJob,
    pub(super) replacement: Option<Replacement>,
}

#[derive(Debug)]
pub(super) enum Replacement {
    /// One new segment replaces `count` segments.
    Joined { count: usize, segment: Segment },
    /// A segment is shortened to `head`, which keeps its file. The compacted rest is the new
    /// segment `tail`.
    Split { head: Segment, tail: Segment },
}

impl Replacement {
    /// Returns the segment whose files the step has written.
    pub(super) fn new_segment(&self) -> SegmentId {
        let (Replacement::Joined { segment, .. } | Replacement::Split { tail: segment, .. }) = self;
        segment.id()
    }
}

#[derive(Debug, thiserror::Error)]
enum VisitError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Log(#[from] LogError),
}

impl CompactionJob {
    pub(super) fn new(
        log: &Log,
        segments: &[Segment],
        parameters: CompactionParameters,
    ) -> CompactionJob {
        let state = &log.state;
        CompactionJob {
            directory: log.directory.clone(),
            generation: log.directory.generation(),
            start: state.first_stored_offset,
            parameters,
            segment_bytes: log.config.segment_bytes.min(parameters.space.max_segment_bytes),
            unestimated: segments.to_vec(),
            segments: VecDeque::new(),
            end: state.history.compacted().max(state.first_stored_offset),
            record_filter: RecordFilter {
                keys: LastOffsets::new(0),
                tombstones_below: parameters.tombstones_below,
                epochs: state.epochs.clone(),
                producers: ProducerView::new(&state.producers, &state.aborted),
                first_tombstone: None,
                markers: Default::default(),
            },
            version: state.history.highest_version,
            has_producers: state
                .segments
                .iter()
                .any(|segment| !matches!(segment.snapshot, Snapshot::NoProducers)),
            work: Work::default(),
        }
    }

    /// Runs one step, and blocks on the disk. The step uses at most `free_bytes` of disk space. It
    /// fails for lack of space only if not even one batch fits in that.
    pub fn run(mut self, free_bytes: u64) -> Result<CompactionOutcome, LogError> {
        let replacement = self.step(free_bytes);
        let is_usable =
            self.check_not_stale().and_then(|()| self.record_filter.producers.check_readable());
        if let Err(error) = is_usable {
            if let Ok(Some(replacement)) = &replacement {
                self.directory.remove_unused_segment(replacement.new_segment());
            }
            return Err(error);
        }
        Ok(CompactionOutcome { replacement: replacement?, job: self })
    }

    /// Returns the offsets of the transaction markers that the last step removed.
    pub(super) fn take_dropped_markers(&mut self) -> BTreeSet<Offset> {
        std::mem::take(&mut self.record_filter.markers.dropped)
    }

    /// Once no step is left, returns the offset at which the pass ended and the first tombstone
    /// that it kept.
    pub(super) fn pass_result(&self) -> Option<(Offset, Option<Offset>)> {
        self.segments.is_empty().then_some((self.end, self.record_filter.first_tombstone))
    }

    fn step(&mut self, mut free_bytes: u64) -> Result<Option<Replacement>, LogError> {
        let segments = std::mem::take(&mut self.unestimated);
        let head = self.segments.front().map(|estimate| &estimate.segment);
        for segment in segments.iter().chain(head) {
            free_bytes = free_bytes.saturating_add(self.trim(segment)? / 2);
        }
        if !segments.is_empty() {
            if self.parameters.tombstones_below > Offset(0) {
                // The purged offset must be durable before any segment that lacks tombstones is.
                // Recovery adopts such a segment by itself if the checkpoint is lost.
                self.directory.fsync_dir()?;
            }
            self.build_key_map(&segments)?;
            self.estimate_segments(segments)?;
        }
        loop {
            let max_bytes = self.segment_bytes.min(free_bytes);
            let mut group =
                take_group(&mut self.segments, max_bytes, self.parameters.retention_age);
            match group.as_slice() {
                [] => return Ok(None),
                [only] if !only.is_changed => continue,
                [only] if only.kept_bytes > free_bytes => {
                    return self.split(group.remove(0), free_bytes).map(Some);
                }
                _ => {}
            }
            let may_be_too_low =
                group.iter().any(|estimate| estimate.kept_bytes < estimate.segment.size_bytes());
            match self.join(&group, free_bytes) {
                // The estimate was too low. Retry on the assumption that everything is kept.
                Err(error) if may_be_too_low && error.fault() == Some(DiskFault::Full) => {
                    for estimate in group.into_iter().rev() {
                        let kept_bytes = estimate.segment.size_bytes();
                        self.segments.push_front(SegmentEstimate { kept_bytes, ..estimate });
                    }
                }
                joined => return joined.map(Some),
            }
        }
    }

    /// Records the last offset of each key in the records that no earlier pass has covered. If the
    /// map fills up, the pass ends at the first record that does not fit.
    fn build_key_map(&mut self, segments: &[Segment]) -> Result<(), LogError> {
        let from = self.end;
        let to = segments.last().map_or(self.end, Segment::end_offset);
        let mut keys = LastOffsets::new(self.parameters.max_keys.min((to - from).max(0) as usize));
        let mut first_unmapped = None;
        for segment in segments.iter().filter(|segment| segment.end_offset() > from) {
            let mut cursor = BatchCursor::seek(&self.directory, segment, from)?;
            while first_unmapped.is_none()
                && let Some((header, batch)) = cursor.next_batch()?
            {
                self.check_not_stale()?;
                self.work.new_bytes += header.size_bytes as u64;
                if !header.is_control() && !self.record_filter.producers.is_aborted(&header) {
                    first_unmapped = insert_keys(&mut keys, batch, from)
                        .map_err(|error| cursor.corruption_error(error))?;
                }
            }
        }
        self.record_filter.keys = keys;
        self.end = first_unmapped.unwrap_or(to.max(from));
        Ok(())
    }

    /// Estimates what the pass will keep of each segment, without writing anything.
    fn estimate_segments(&mut self, segments: Vec<Segment>) -> Result<(), LogError> {
        // A lost checkpoint is rebuilt from the first producer snapshot. The transactions that are
        // open in that snapshot need their markers, even if retention has removed all their
        // batches.
        let at_start = replay_producers(&self.directory, &segments[..1], segments[0].base_offset)?;
        self.record_filter.markers.needed.extend(at_start.open.producer_ids());
        drop(at_start);
        let end = self.end;
        for segment in segments.into_iter().filter(|segment| segment.base_offset < end) {
            let markers = self.record_filter.markers.clone();
            let mut kept_bytes = 0;
            let mut is_changed = false;
            self.walk(
                &segment,
                BatchBoundary::start(segment.base_offset),
                |record_filter, header, batch| {
                    let kept = record_filter.classify(
                        header,
                        batch,
                        header.end_offset() == segment.end_offset(),
                    )?;
                    is_changed |= kept != Kept::All;
                    kept_bytes += match kept {
                        Kept::All => header.size_bytes as u64,
                        Kept::Part { size_bytes } => size_bytes,
                        Kept::Nothing => 0,
                    };
                    Ok(())
                },
            )?;
            self.record_filter.markers.dropped.clear();
            self.work.read_bytes += segment.size_bytes();
            self.segments.push_back(SegmentEstimate { segment, kept_bytes, is_changed, markers });
        }
        Ok(())
    }

    fn join(
        &mut self,
        group: &[SegmentEstimate],
        free_bytes: u64,
    ) -> Result<Replacement, LogError> {
        let sources = Vec::from_iter(group.iter().map(|estimate| &estimate.segment));
        let first = sources[0];
        let markers = group[0].markers.clone();
        let mut segment =
            self.rewrite(&sources, BatchBoundary::start(first.base_offset), markers, free_bytes)?;
        segment.snapshot = first.snapshot.clone();
        Ok(Replacement::Joined { count: group.len(), segment })
    }

    /// Rewrites as much of a segment's end as fits in the free space, and leaves the head for the
    /// next step. Only the end of a file can be freed while the rest of the file is still needed.
    fn split(
        &mut self,
        estimate: SegmentEstimate,
        free_bytes: u64,
    ) -> Result<Replacement, LogError> {
        let whole = &estimate.segment;
        // A batch can grow a little when it is compressed again.
        let head = self.shorten(whole, free_bytes - free_bytes / 8)?;
        let markers = MarkerState { keeps_all: true, ..MarkerState::default() };
        let mut tail = self.rewrite(&[whole], head.tail, markers, free_bytes)?;
        if self.has_producers {
            // No snapshot file is written. A truncation that finds it missing replays from the
            // previous snapshot.
            tail.snapshot = Snapshot::Saved;
        }
        let kept_bytes =
            estimate.kept_bytes.saturating_sub(tail.size_bytes()).min(head.size_bytes());
        self.segments.push_front(SegmentEstimate { segment: head.clone(), kept_bytes, ..estimate });
        Ok(Replacement::Split { head, tail })
    }

    /// Returns the segment without its last batches. It leaves out as many as fit in `max_bytes`.
    fn shorten(&self, segment: &Segment, max_bytes: u64) -> Result<Segment, LogError> {
        let directory = &*self.directory;
        let min_position = segment.size_bytes().saturating_sub(max_bytes).max(1);
        let (mut boundary, count) = segment
            .index
            .search(directory, segment.id(), |boundary| boundary.position < min_position);
        // The index file already holds the entries that are added here. They are released below,
        // because a closed segment must have none in memory.
        let mut index = segment.index.first(count);
        let mut cursor = BatchCursor::new(directory, segment, boundary);
        while boundary.position < min_position && cursor.next_batch()?.is_some() {
            index.record(boundary, cursor.boundary());
            boundary = cursor.boundary();
        }
        index.release(boundary.end_offset);
        if boundary.position == segment.size_bytes() {
            let path = directory.path(FileName::Segment(segment.id()));
            return Err(LogError::write("compact", &path, StorageFull.into()));
        }
        Ok(Segment { tail: boundary, index, ..segment.clone() })
    }

    /// Truncates the bytes that a split has left in the head's file, once the checkpoint no longer
    /// needs them. Returns the number of bytes that this frees.
    fn trim(&self, segment: &Segment) -> Result<u64, LogError> {
        let path = self.directory.path(FileName::Segment(segment.id()));
        // If the file's size cannot be read, the later read of the file reports the error.
        let file_bytes = self.directory.size_bytes(&path).unwrap_or(0);
        let spare_bytes = file_bytes.saturating_sub(segment.size_bytes());
        if spare_bytes == 0
            || self.directory.durable.lock().checkpoint.highest_version < self.version
        {
            return Ok(0);
        }
        self.check_not_stale()?;
        // A previous process may have died before it made the checkpoint's rename durable.
        self.directory.fsync_dir()?;
        self.directory.resize(&path, segment.size_bytes())?;
        Ok(spare_bytes)
    }

    /// Writes the kept batches of `sources` as one new segment. It starts at `from` in the first
    /// source.
    fn rewrite(
        &mut self,
        sources: &[&Segment],
        from: BatchBoundary,
        markers: MarkerState,
        free_bytes: u64,
    ) -> Result<Segment, LogError> {
        let Some(version) = self.version.checked_add(1) else {
            return Err(LogError::corrupt(
                &self.directory.dir,
                "the segment version would overflow",
            ));
        };
        let mut segment = Segment { version, ..Segment::new(from.end_offset, None) };
        self.record_filter.markers = markers;
        if let Err(error) = self.write(sources, from, &mut segment, free_bytes) {
            self.directory.remove_unused_segment(segment.id());
            return Err(error);
        }
        segment.first_append_at = sources.first().and_then(|first| first.started_at());
        segment.last_append_at = sources.last().and_then(|last| last.last_append_at);
        self.version = version;
        self.work.written_bytes += segment.size_bytes();
        self.work.replaced_bytes +=
            sources.iter().map(|source| source.size_bytes()).sum::<u64>() - from.position;
        Ok(segment)
    }

    fn write(
        &mut self,
        sources: &[&Segment],
        from: BatchBoundary,
        segment: &mut Segment,
        free_bytes: u64,
    ) -> Result<(), LogError> {
        let directory = self.directory.clone();
        let path = directory.path(FileName::Segment(segment.id()));
        directory.create(&path)?;
        directory.resize(&path, 0)?;
        let mut buffer = Vec::new();
        let mut fsynced_bytes = 0;
        let mut is_confirmed = true;
        let end = sources.last().map(|last| last.end_offset());
        let mut write_batch =
            |record_filter: &mut RecordFilter, header: &BatchHeader, batch: &[u8]| {
                let is_last = Some(header.end_offset()) == end;
                let Some(batch) = record_filter.filter_batch(header, batch, is_last)? else {
                    return Ok(());
                };
                let header = BatchHeader::parse(&batch).expect("a filtered batch is complete");
                // Only a batch after a gap is masked. The checkpoint that names this segment protects
                // the epochs.
                buffer.extend_from_slice(&mask_batches(
                    &batch,
                    segment.end_offset(),
                    Some(header.leader_epoch),
                ));
                segment.record(&header, None);
                let size_bytes = segment.size_bytes();
                if size_bytes > free_bytes {
                    return Err(LogError::write("compact into", &path, StorageFull.into()).into());
                }
                if is_last || buffer.len() >= WRITE_BYTES {
                    directory.write(&path, size_bytes - buffer.len() as u64, &buffer)?;
                    buffer.clear();
                    if is_last || size_bytes - fsynced_bytes >= FSYNC_INTERVAL_BYTES {
                        is_confirmed &= directory.fsync(&path)? == FsyncOutcome::Confirmed;
                        fsynced_bytes = size_bytes;
                    }
                }
                Ok(())
            };
        for (index, source) in sources.iter().enumerate() {
            self.walk(
                source,
                if index == 0 { from } else { BatchBoundary::start(source.base_offset) },
                &mut write_batch,
            )?;
        }
        if segment.index.count() > 0 {
            segment.index.write(&directory, segment.id())?;
            directory.fsync(&directory.path(FileName::Index(segment.id())))?;
            segment.index.release(segment.end_offset());
        }
        if !is_confirmed {
            read_back(&directory, segment, segment.base_offset)?;
        }
        directory.fsync_dir()
    }

    /// Calls `visit` for each batch from `from` on, after verifying the batch's CRC and leader
    /// epoch.
    fn walk(
        &mut self,
        segment: &Segment,
        from: BatchBoundary,
        mut visit: impl FnMut(&mut RecordFilter, &BatchHeader, &[u8]) -> Result<(), VisitError>,
    ) -> Result<(), LogError> {
        let directory = self.directory.clone();
        let mut cursor = BatchCursor::new(&directory, segment, from);
        while let Some(header) = cursor.peek()? {
            self.check_not_stale()?;
            check_epoch(&cursor, &header, &self.record_filter.epochs)?;
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            match visit(&mut self.record_filter, &header, batch) {
                Ok(()) => {}
                Err(VisitError::Batch(error)) => {
                    return Err(LogError::corrupt(
                        &directory.path(FileName::Segment(segment.id())),
                        error,
                    ));
                }
                Err(VisitError::Log(error)) => return Err(error),
            }
        }
        Ok(())
    }

    fn check_not_stale(&self) -> Result<(), LogError> {
        if self.directory.is_unchanged_since(self.generation, self.start) {
            Ok(())
        } else {
            Err(LogError::Stale)
        }
    }
}

/// Adds the batch's keys from `from` on to the map. Returns the offset of the first record that
/// does not fit, if there is one.
fn insert_keys(
    keys: &mut LastOffsets,
    batch: &[u8],
    from: Offset,
) -> Result<Option<Offset>, BatchError> {
    let mut records = Records::stored(batch)?;
    while let Some(record) = records.next_record_head()? {
        if record.offset >= from && record.key.is_some_and(|key| !keys.insert(key, record.offset)) {
            return Ok(Some(record.offset));
        }
    }
    Ok(None)
}
