//! The steps of a pass, which run outside the log's lock.

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind::StorageFull;
use std::sync::Arc;

use millrace_disk::DiskFault;
use millrace_disk::FsyncOutcome;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchError, BatchHeader, Records};

use super::CompactionParameters;
use super::debt::Work;
use super::grouping::{Surveyed, take_group};
use super::keys::LastOffsets;
use super::sieve::{Kept, Markers, Sieve};
use crate::cursor::Cursor;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::log::Log;
use crate::producers::ProducerView;
use crate::read::check_epoch;
use crate::replay::replay_producers;
use crate::segment::{Mark, Segment, Snapshot};
use crate::sync::read_back;
use crate::turns::masked;

const WRITE_BYTES: usize = 256 << 10;
/// A follower's truncation may be waiting for the step, and so for its longest sync.
const SYNC_BYTES: u64 = 32 << 20;

/// The rest of a pass. Dropping it is harmless.
#[derive(Debug)]
#[must_use]
pub struct CompactionJob {
    folder: Arc<Folder>,
    pub(super) generation: u64,
    pub(super) start: Offset,
    terms: CompactionParameters,
    segment_bytes: u64,
    /// The segments of the pass, until the first step has surveyed them.
    unsurveyed: Vec<Segment>,
    segments: VecDeque<Surveyed>,
    /// Where the last pass ended; and once the keys are noted, where this one does.
    end: Offset,
    sieve: Sieve,
    version: u32,
    has_producers: bool,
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
    /// One new segment stands for this many.
    Joined { count: usize, segment: Segment },
    /// A segment keeps its file and becomes `head`, and the rest of it is in a new one.
    Split { head: Segment, tail: Segment },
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
        terms: CompactionParameters,
    ) -> CompactionJob {
        let state = &log.state;
        CompactionJob {
            folder: log.folder.clone(),
            generation: log.folder.generation(),
            start: state.start,
            terms,
            segment_bytes: log.config.segment_bytes.min(terms.space.max_segment_bytes),
            unsurveyed: segments.to_vec(),
            segments: VecDeque::new(),
            end: state.passes.compacted().max(state.start),
            sieve: Sieve {
                keys: LastOffsets::new(0),
                tombstones_below: terms.tombstones_below,
                epochs: state.epochs.clone(),
                producers: ProducerView::of(state),
                first_tombstone: None,
                markers: Default::default(),
            },
            version: state.passes.rewrites,
            has_producers: state
                .segments
                .iter()
                .any(|it| !matches!(it.snapshot, Snapshot::NoProducers)),
            work: Work::default(),
        }
    }

    /// Takes one step, blocking on the disk. It needs no more space than `room_bytes`, and fails only
    /// if not even one batch fits in that.
    pub fn run(mut self, room_bytes: u64) -> Result<CompactionOutcome, LogError> {
        let replacement = self.step(room_bytes);
        self.check_wanted()?;
        self.sieve.producers.check_readable()?;
        Ok(CompactionOutcome { replacement: replacement?, job: self })
    }

    /// The offsets of the markers that the last step has dropped.
    pub(super) fn take_dropped_markers(&mut self) -> BTreeSet<Offset> {
        std::mem::take(&mut self.sieve.markers.dropped)
    }

    /// Once no step is left: where the pass ended, and the first tombstone that it kept.
    pub(super) fn conclusion(&self) -> Option<(Offset, Option<Offset>)> {
        self.segments.is_empty().then_some((self.end, self.sieve.first_tombstone))
    }

    fn step(&mut self, mut room_bytes: u64) -> Result<Option<Replacement>, LogError> {
        let segments = std::mem::take(&mut self.unsurveyed);
        let head = self.segments.front().map(|surveyed| &surveyed.segment);
        for segment in segments.iter().chain(head) {
            room_bytes = room_bytes.saturating_add(self.trim(segment)? / 2);
        }
        if !segments.is_empty() {
            self.note_keys(&segments)?;
            self.survey(segments)?;
        }
        loop {
            let max_bytes = self.segment_bytes.min(room_bytes);
            let mut group = take_group(&mut self.segments, max_bytes, self.terms.retention_age);
            match group.as_slice() {
                [] => return Ok(None),
                [only] if !only.is_changed => continue,
                [only] if only.kept_bytes > room_bytes => {
                    return self.split(group.remove(0), room_bytes).map(Some);
                }
                _ => {}
            }
            let is_estimate = group.iter().any(|it| it.kept_bytes < it.segment.size_bytes());
            match self.join(&group, room_bytes) {
                // The estimate was too low, so try again with the most that can be kept.
                Err(error) if is_estimate && error.fault() == Some(DiskFault::Full) => {
                    for surveyed in group.into_iter().rev() {
                        let kept_bytes = surveyed.segment.size_bytes();
                        self.segments.push_front(Surveyed { kept_bytes, ..surveyed });
                    }
                }
                joined => return joined.map(Some),
            }
        }
    }

    fn note_keys(&mut self, segments: &[Segment]) -> Result<(), LogError> {
        let (from, to) = (self.end, segments.last().map_or(self.end, Segment::end));
        let mut keys = LastOffsets::new(self.terms.max_keys.min((to - from).max(0) as usize));
        let mut first_left_out = None;
        for segment in segments.iter().filter(|segment| segment.end() > from) {
            let mut cursor = Cursor::seek(&self.folder, segment, from)?;
            while first_left_out.is_none()
                && let Some((header, batch)) = cursor.next_batch()?
            {
                self.check_wanted()?;
                self.work.new_bytes += header.size_bytes as u64;
                if !header.is_control() && !self.sieve.producers.is_aborted(&header) {
                    first_left_out =
                        note(&mut keys, batch, from).map_err(|error| cursor.damage(error))?;
                }
            }
        }
        (self.sieve.keys, self.end) = (keys, first_left_out.unwrap_or(to.max(from)));
        Ok(())
    }

    /// Finds out what would be left of each segment, without writing anything.
    fn survey(&mut self, segments: Vec<Segment>) -> Result<(), LogError> {
        // A checkpoint may be rebuilt from the first snapshot. Its open transactions need their
        // markers, although retention may have removed all their batches.
        let at_start = replay_producers(&self.folder, &segments[..1], segments[0].base)?;
        self.sieve.markers.needed.extend(at_start.open.producer_ids());
        drop(at_start);
        let end = self.end;
        for segment in segments.into_iter().filter(|segment| segment.base < end) {
            let markers = self.sieve.markers.clone();
            let (mut kept_bytes, mut is_changed) = (0, false);
            self.walk(&segment, Mark::start(segment.base), |sieve, header, batch| {
                let kept = sieve.judge(header, batch, header.end_offset() == segment.end())?;
                is_changed |= kept != Kept::All;
                kept_bytes += match kept {
                    Kept::All => header.size_bytes as u64,
                    Kept::Part { size_bytes } => size_bytes,
                    Kept::Nothing => 0,
                };
                Ok(())
            })?;
            self.sieve.markers.dropped.clear();
            self.work.read_bytes += segment.size_bytes();
            self.segments.push_back(Surveyed { segment, kept_bytes, is_changed, markers });
        }
        Ok(())
    }

    fn join(&mut self, group: &[Surveyed], room_bytes: u64) -> Result<Replacement, LogError> {
        let sources = Vec::from_iter(group.iter().map(|surveyed| &surveyed.segment));
        let (first, markers) = (sources[0], group[0].markers.clone());
        let mut segment = self.rewrite(&sources, Mark::start(first.base), markers, room_bytes)?;
        segment.snapshot = first.snapshot.clone();
        Ok(Replacement::Joined { count: group.len(), segment })
    }

    /// Rewrites as much of a segment's end as fits, since only the end of a file can be freed while
    /// the rest is still needed. The head is the next step's.
    fn split(&mut self, surveyed: Surveyed, room_bytes: u64) -> Result<Replacement, LogError> {
        let whole = &surveyed.segment;
        // A batch can grow a little when it is compressed again.
        let head = self.shorten(whole, room_bytes - room_bytes / 8)?;
        let markers = Markers { keeps_all: true, ..Markers::default() };
        let mut tail = self.rewrite(&[whole], head.tail, markers, room_bytes)?;
        if self.has_producers {
            // No such file is written. A truncation that misses it replays from the one before.
            tail.snapshot = Snapshot::Saved;
        }
        let kept_bytes =
            surveyed.kept_bytes.saturating_sub(tail.size_bytes()).min(head.size_bytes());
        self.segments.push_front(Surveyed { segment: head.clone(), kept_bytes, ..surveyed });
        Ok(Replacement::Split { head, tail })
    }

    /// The segment without its last batches, as many as fit in `max_bytes`.
    fn shorten(&self, segment: &Segment, max_bytes: u64) -> Result<Segment, LogError> {
        let (folder, least) =
            (&*self.folder, segment.size_bytes().saturating_sub(max_bytes).max(1));
        let (mut mark, count) =
            segment.index.search(folder, segment.id(), |it| it.position < least);
        // The file holds these entries, which a closed segment must not have in memory.
        let mut index = segment.index.first(count);
        let mut cursor = Cursor::new(folder, segment, mark);
        while mark.position < least && cursor.next_batch()?.is_some() {
            index.record(mark, cursor.mark());
            mark = cursor.mark();
        }
        index.release(mark.end);
        if mark.position == segment.size_bytes() {
            let path = folder.path(Name::Segment(segment.id()));
            return Err(LogError::write("compact", &path, StorageFull.into()));
        }
        Ok(Segment { tail: mark, index, ..segment.clone() })
    }

    /// Cuts off what a split has left in a head's file, once the checkpoint no longer counts on it.
    /// Returns how many bytes that frees.
    fn trim(&self, segment: &Segment) -> Result<u64, LogError> {
        let path = self.folder.path(Name::Segment(segment.id()));
        // If the file cannot be measured, reading it reports that.
        let file_bytes = self.folder.size_bytes(&path).unwrap_or(0);
        let spare_bytes = file_bytes.saturating_sub(segment.size_bytes());
        if spare_bytes == 0 || self.folder.durable.lock().checkpoint.rewrites < self.version {
            return Ok(0);
        }
        self.check_wanted()?;
        // An earlier process may have died before it synced the checkpoint's name.
        self.folder.sync_dir()?;
        self.folder.resize(&path, segment.size_bytes())?;
        Ok(spare_bytes)
    }

    /// Writes what is kept of `sources` as one new segment. It starts at `from` in the first.
    fn rewrite(
        &mut self,
        sources: &[&Segment],
        from: Mark,
        markers: Markers,
        room_bytes: u64,
    ) -> Result<Segment, LogError> {
        let spent = || LogError::corrupt(&self.folder.dir, "its count of rewrites cannot be right");
        let version = self.version.checked_add(1).ok_or_else(spent)?;
        let mut segment = Segment { version, ..Segment::new(from.end, None) };
        self.sieve.markers = markers;
        if let Err(error) = self.write(sources, from, &mut segment, room_bytes) {
            _ = self.folder.remove(Name::Segment(segment.id()));
            _ = self.folder.remove(Name::Index(segment.id()));
            return Err(error);
        }
        segment.first_append_at = sources.first().and_then(|first| first.begun_at());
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
        from: Mark,
        segment: &mut Segment,
        room_bytes: u64,
    ) -> Result<(), LogError> {
        let folder = self.folder.clone();
        let path = folder.path(Name::Segment(segment.id()));
        folder.create(&path)?;
        folder.resize(&path, 0)?;
        let (mut buffer, mut synced_bytes, mut is_watched) = (Vec::new(), 0, true);
        let end = sources.last().map(|last| last.end());
        let mut take = |sieve: &mut Sieve, header: &BatchHeader, batch: &[u8]| {
            let is_last = Some(header.end_offset()) == end;
            let Some(batch) = sieve.sift(header, batch, is_last)? else { return Ok(()) };
            let header = BatchHeader::parse(&batch).expect("a sifted batch is whole");
            // The checkpoint that names this segment guards its epochs.
            buffer.extend_from_slice(&masked(&batch, segment.end(), Some(header.leader_epoch)));
            segment.record(&header, None);
            let size_bytes = segment.size_bytes();
            if size_bytes > room_bytes {
                return Err(LogError::write("compact into", &path, StorageFull.into()).into());
            } else if is_last || buffer.len() >= WRITE_BYTES {
                folder.write(&path, size_bytes - buffer.len() as u64, &buffer)?;
                buffer.clear();
                if is_last || size_bytes - synced_bytes >= SYNC_BYTES {
                    is_watched &= folder.sync(&path)? == FsyncOutcome::Confirmed;
                    synced_bytes = size_bytes;
                }
            }
            Ok(())
        };
        for (nth, source) in sources.iter().enumerate() {
            self.walk(source, if nth == 0 { from } else { Mark::start(source.base) }, &mut take)?;
        }
        if segment.index.count() > 0 {
            segment.index.write(&folder, segment.id())?;
            folder.sync(&folder.path(Name::Index(segment.id())))?;
            segment.index.release(segment.end());
        }
        if !is_watched {
            read_back(&folder, segment, segment.base)?;
        }
        folder.sync_dir()
    }

    /// Shows `visit` each batch from `from` on, with its checksum and its epoch verified.
    fn walk(
        &mut self,
        segment: &Segment,
        from: Mark,
        mut visit: impl FnMut(&mut Sieve, &BatchHeader, &[u8]) -> Result<(), VisitError>,
    ) -> Result<(), LogError> {
        let folder = self.folder.clone();
        let mut cursor = Cursor::new(&folder, segment, from);
        while let Some(header) = cursor.peek()? {
            self.check_wanted()?;
            check_epoch(&cursor, &header, &self.sieve.epochs)?;
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            match visit(&mut self.sieve, &header, batch) {
                Ok(()) => {}
                Err(VisitError::Batch(error)) => {
                    return Err(LogError::corrupt(
                        &folder.path(Name::Segment(segment.id())),
                        error,
                    ));
                }
                Err(VisitError::Log(error)) => return Err(error),
            }
        }
        Ok(())
    }

    fn check_wanted(&self) -> Result<(), LogError> {
        self.folder.still_holds(self.generation, self.start).then_some(()).ok_or(LogError::Stale)
    }
}

/// Returns the first record that there is no room for, if any.
fn note(keys: &mut LastOffsets, batch: &[u8], from: Offset) -> Result<Option<Offset>, BatchError> {
    let mut records = Records::stored(batch)?;
    while let Some(record) = records.next_record_head()? {
        if record.offset >= from && record.key.is_some_and(|key| !keys.insert(key, record.offset)) {
            return Ok(Some(record.offset));
        }
    }
    Ok(None)
}
