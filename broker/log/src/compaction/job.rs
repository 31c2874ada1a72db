//! The steps of a pass, which run outside the log's lock.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind::StorageFull;
use std::sync::Arc;

use millrace_cluster::Offset;
use millrace_wire::batch::{BatchError, Header, Records};

use super::CompactionTerms;
use super::keys::LastOffsets;
use super::sieve::Sieve;
use crate::cursor::Cursor;
use crate::disk::WriteBack;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::log::{Log, is_older_than};
use crate::read::check_epoch;
use crate::segment::{Mark, Segment};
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
    terms: CompactionTerms,
    segment_bytes: u64,
    segments: VecDeque<Segment>,
    /// Where the last pass ended; and once the keys are noted, where this one does.
    end: Offset,
    has_keys: bool,
    sieve: Sieve,
    version: u32,
}

/// The outcome of a step, for [`Log::finish_compaction`].
#[derive(Debug)]
#[must_use]
pub struct Compacted {
    pub(super) job: CompactionJob,
    /// How many segments it stands for.
    pub(super) replacement: Option<(usize, Segment)>,
}

impl CompactionJob {
    pub(super) fn new(log: &Log, segments: &[Segment], terms: CompactionTerms) -> CompactionJob {
        let state = &log.state;
        CompactionJob {
            folder: log.folder.clone(),
            generation: log.folder.generation(),
            start: state.start,
            terms,
            segment_bytes: log.config.segment_bytes,
            segments: segments.iter().cloned().collect(),
            end: state.passes.compacted().max(state.start),
            has_keys: false,
            sieve: Sieve {
                keys: LastOffsets::new(0),
                tombstones_below: terms.tombstones_below,
                epochs: state.epochs.clone(),
                remembered: state.producers.batch_ends().collect(),
                first_tombstone: None,
                aborted: state
                    .aborted
                    .iter()
                    .map(|it| ((it.producer_id, it.first), it.marker))
                    .collect(),
                markers: Default::default(),
            },
            version: state.passes.rewrites,
        }
    }

    /// Takes one step, blocking on the disk. It fails rather than write more than `room_bytes`.
    pub fn run(mut self, room_bytes: u64) -> Result<Compacted, LogError> {
        let replacement = self.step(room_bytes);
        self.check_wanted()?;
        Ok(Compacted { replacement: replacement?, job: self })
    }

    /// The offsets of the markers that the last step has dropped.
    pub(super) fn take_dropped_markers(&mut self) -> BTreeSet<Offset> {
        std::mem::take(&mut self.sieve.markers.dropped)
    }

    /// Once no step is left: where the pass ended, and the first tombstone that it kept.
    pub(super) fn conclusion(&self) -> Option<(Offset, Option<Offset>)> {
        self.segments.is_empty().then_some((self.end, self.sieve.first_tombstone))
    }

    fn step(&mut self, room_bytes: u64) -> Result<Option<(usize, Segment)>, LogError> {
        if !std::mem::replace(&mut self.has_keys, true) {
            self.note_keys()?;
            self.segments.retain(|segment| segment.base < self.end);
        }
        let group = self.take_group();
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return Ok(None) };
        let markers = self.sieve.markers.clone();
        if group.len() == 1 && self.sift(&group, |_| Ok(()), true)? {
            return Ok(None);
        }
        self.sieve.markers = markers;
        let spent = || LogError::corrupt(&self.folder.dir, "its count of rewrites cannot be right");
        self.version = self.version.checked_add(1).ok_or_else(spent)?;
        let mut segment = Segment { version: self.version, ..Segment::new(first.base, None) };
        if let Err(error) = self.write(&group, &mut segment, room_bytes) {
            _ = self.folder.remove(Name::Segment(segment.id()));
            _ = self.folder.remove(Name::Index(segment.id()));
            return Err(error);
        }
        segment.snapshot = first.snapshot.clone();
        (segment.first_append_at, segment.last_append_at) = (first.begun_at(), last.last_append_at);
        Ok(Some((group.len(), segment)))
    }

    fn note_keys(&mut self) -> Result<(), LogError> {
        let (from, to) = (self.end, self.segments.back().map_or(self.end, Segment::end));
        let mut keys = LastOffsets::new(self.terms.max_keys.min((to - from).max(0) as usize));
        let mut first_left_out = None;
        for segment in self.segments.iter().filter(|segment| segment.end() > from) {
            let mut cursor = Cursor::seek(&self.folder, segment, from)?;
            while first_left_out.is_none()
                && let Some((header, batch)) = cursor.next_batch()?
            {
                self.check_wanted()?;
                if !header.is_control() && !self.sieve.is_aborted(&header) {
                    first_left_out =
                        note(&mut keys, batch, from).map_err(|error| cursor.damage(error))?;
                }
            }
        }
        (self.sieve.keys, self.end) = (keys, first_left_out.unwrap_or(to.max(from)));
        Ok(())
    }

    /// The next segments that fit in one.
    fn take_group(&mut self) -> Vec<Segment> {
        let (mut group, mut size_bytes) = (Vec::<Segment>::new(), 0);
        while let Some(next) = self.segments.pop_front_if(|next| {
            let Some(first) = group.first() else { return true };
            let times = self.terms.retention_age.zip(first.begun_at()).zip(next.last_append_at);
            size_bytes + next.size_bytes() <= self.segment_bytes
                && !times.is_some_and(|((age, begun), ended)| is_older_than(age / 2, begun, ended))
        }) {
            size_bytes += next.size_bytes();
            group.push(next);
        }
        group
    }

    /// Hands what is kept to `take`. Returns whether that was everything, as it was.
    fn sift(
        &mut self,
        group: &[Segment],
        mut take: impl FnMut(&[u8]) -> Result<(), LogError>,
        ends_at_first_change: bool,
    ) -> Result<bool, LogError> {
        let (folder, end, mut is_unchanged) =
            (self.folder.clone(), group.last().map(Segment::end), true);
        for segment in group {
            let mut cursor = Cursor::new(&folder, segment, Mark::start(segment.base));
            while let Some(header) = cursor.peek()? {
                self.check_wanted()?;
                check_epoch(&cursor, &header, &self.sieve.epochs)?;
                let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
                let kept = match self.sieve.sift(&header, batch, Some(header.end_offset()) == end) {
                    Ok(kept) => kept,
                    Err(error) => {
                        return Err(LogError::corrupt(
                            &folder.path(Name::Segment(segment.id())),
                            error,
                        ));
                    }
                };
                is_unchanged &= matches!(kept, Some(Cow::Borrowed(_)));
                if ends_at_first_change && !is_unchanged {
                    return Ok(false);
                }
                kept.map(|kept| take(&kept)).transpose()?;
            }
        }
        Ok(is_unchanged)
    }

    fn write(
        &mut self,
        group: &[Segment],
        segment: &mut Segment,
        room_bytes: u64,
    ) -> Result<(), LogError> {
        let folder = self.folder.clone();
        let path = folder.path(Name::Segment(segment.id()));
        folder.create(&path)?;
        folder.resize(&path, 0)?;
        let (mut buffer, mut synced_bytes, mut is_watched) = (Vec::new(), 0, true);
        let end = group.last().map(Segment::end);
        let take = |batch: &[u8]| {
            let header = Header::parse(batch).expect("a sifted batch is whole");
            // The checkpoint that names this segment guards its epochs.
            buffer.extend_from_slice(&masked(batch, segment.end(), Some(header.leader_epoch)));
            segment.record(&header, None);
            let (size_bytes, is_last) = (segment.size_bytes(), Some(segment.end()) == end);
            if size_bytes > room_bytes {
                return Err(LogError::write("compact into", &path, StorageFull.into()));
            } else if is_last || buffer.len() >= WRITE_BYTES {
                folder.write(&path, size_bytes - buffer.len() as u64, &buffer)?;
                buffer.clear();
                if is_last || size_bytes - synced_bytes >= SYNC_BYTES {
                    is_watched &= folder.sync(&path)? == WriteBack::Confirmed;
                    synced_bytes = size_bytes;
                }
            }
            Ok(())
        };
        self.sift(group, take, false)?;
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

    fn check_wanted(&self) -> Result<(), LogError> {
        self.folder.still_holds(self.generation, self.start).then_some(()).ok_or(LogError::Stale)
    }
}

/// Returns the first record that there is no room for, if any.
fn note(keys: &mut LastOffsets, batch: &[u8], from: Offset) -> Result<Option<Offset>, BatchError> {
    let mut records = Records::stored(batch)?;
    while let Some(record) = records.next_record()? {
        if record.offset >= from && record.key.is_some_and(|key| !keys.insert(key, record.offset)) {
            return Ok(Some(record.offset));
        }
    }
    Ok(None)
}
