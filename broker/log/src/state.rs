//! All that is known of a log without reading its batches. A checkpoint is this, encoded.

use bytes::{Buf, BufMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, TransactionMarker};

use crate::compaction::Passes;
use crate::encoding::{DecodeError, Encoder, Section, Sections};
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::producers::{ProducerStateMemory, Producers, SNAPSHOT_MAGIC, StateFile, StateReader};
use crate::segment::{Mark, Segment};
use crate::transactions::{AbortedIndex, AbortedTxn};

const CHECKPOINT_MAGIC: [u8; 4] = *b"MRCP";

#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub(crate) start: Offset,
    pub(crate) end: Offset,
    /// Each starts where the one before ends. Only the last may be empty, and there may be none.
    pub(crate) segments: Vec<Segment>,
    pub(crate) epochs: Epochs,
    pub(crate) producers: Producers,
    /// Records below this are deleted, though their segment may still be here.
    pub(crate) floor: Offset,
    pub(crate) passes: Passes,
    pub(crate) aborted: AbortedIndex,
}

/// Enough of a state to tell whether the log has changed since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: Offset,
    pub(crate) end: Offset,
    pub(crate) last_segment: Option<Offset>,
    pub(crate) last_segment_bytes: u64,
    pub(crate) floor: Offset,
    pub(crate) compacted: Offset,
    pub(crate) rewrites: u32,
}

impl Extent {
    /// In the last segment.
    pub(crate) fn bytes_since(self, earlier: Extent) -> u64 {
        let is_same = self.last_segment == earlier.last_segment;
        self.last_segment_bytes - if is_same { earlier.last_segment_bytes } else { 0 }
    }
}

impl State {
    pub(crate) fn empty_at(start: Offset) -> State {
        State { start, end: start, ..State::default() }
    }

    /// Puts a state that has no memory budget yet under this one.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        self.producers.attach(memory);
        self.aborted.attach(memory);
    }

    pub(crate) fn extent(&self) -> Extent {
        let last = self.segments.last();
        Extent {
            start: self.start,
            end: self.end,
            last_segment: last.map(|segment| segment.base),
            last_segment_bytes: last.map_or(0, Segment::size_bytes),
            floor: self.floor,
            compacted: self.passes.compacted(),
            rewrites: self.passes.rewrites,
        }
    }

    /// The index of the first segment that ends after `offset`.
    pub(crate) fn segment_after(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.end() <= offset)
    }

    /// Whether the file belongs to a segment that the log does not have.
    pub(crate) fn excludes(&self, name: Name) -> bool {
        match name {
            Name::Segment(id) | Name::Index(id) => {
                self.segment_at(id.base).map(|at| self.segments[at].id()) != Some(id)
            }
            Name::Producers(base) => self.segment_at(base).is_none(),
            _ => false,
        }
    }

    pub(crate) fn segment_at(&self, base: Offset) -> Option<usize> {
        self.segments.binary_search_by_key(&base, |it| it.base).ok()
    }

    pub(crate) fn start_segment(&mut self) {
        if self.segments.is_empty() {
            // Most partitions never have a second.
            self.segments.reserve_exact(1);
        }
        self.segments.push(Segment::new(self.end, self.producers.snapshot_file()));
    }

    /// Notes a batch that has been written at the end of the last segment.
    pub(crate) fn record(
        &mut self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now: Option<Timestamp>,
    ) {
        self.segments.last_mut().expect("a batch is in a segment").record(header, now);
        self.epochs.record(header.leader_epoch, header.base_offset);
        let first = marker.and_then(|it| self.producers.open.since(it.producer_id));
        self.producers.record(header, now);
        self.end = header.end_offset();
        if let Some(TransactionMarker {
            producer_id, is_commit: commits, coordinator_epoch, ..
        }) = marker
        {
            self.producers.note_coordinator(producer_id, coordinator_epoch);
            let (marker, stable) =
                (header.base_offset, self.producers.open.first().unwrap_or(self.end));
            self.aborted.extend(first.filter(|_| !commits).map(|first| AbortedTxn {
                producer_id,
                first_offset: first,
                marker,
                stable,
            }));
        }
    }

    /// Notes that the last segment goes on up to `after`, with batches that cannot be read.
    pub(crate) fn record_unknown(&mut self, after: Mark, epoch: LeaderEpoch) {
        let segment = self.segments.last_mut().expect("a batch is in a segment");
        segment.index.record(segment.tail, after);
        segment.tail = after;
        self.epochs.record(epoch, self.end);
        self.end = after.end;
    }

    pub(crate) fn encode(&self) -> StateFile {
        StateFile::new(self.encode_small_sections(), &self.producers, &self.aborted)
    }

    fn encode_small_sections(&self) -> Vec<u8> {
        let encoder = Encoder::new(CHECKPOINT_MAGIC)
            .section(Section::Offsets, |out| {
                out.put_i64(self.start.0);
                out.put_i64(self.end.0);
            })
            .section(Section::Segments, |out| self.segments.iter().for_each(|it| it.encode(out)))
            .section(Section::Epochs, |out| self.epochs.encode(out));
        if (self.floor, self.passes.compacted(), self.passes.rewrites) == Default::default() {
            return encoder.finish();
        }
        encoder
            .section(Section::Floor, |out| out.put_i64(self.floor.0))
            .section(Section::Compaction, |out| self.passes.encode(out))
            .section(Section::Versions, |out| {
                self.segments.iter().for_each(|it| out.put_u32(it.version))
            })
            .finish()
    }

    /// Reads the checkpoint.
    pub(crate) fn load(folder: &Folder) -> Result<State, LogError> {
        let path = folder.path(Name::Checkpoint);
        let file = StateReader::open(folder, &path)?;
        let mut state =
            State::decode(&file.small_sections).map_err(|error| error.of_file(&path))?;
        state.producers = file.producers(&folder.memory)?;
        state.aborted = file.aborted(&folder.memory)?;
        Ok(state)
    }

    fn decode(bytes: &[u8]) -> Result<State, DecodeError> {
        let sections = Sections::decode(CHECKPOINT_MAGIC, bytes)?;
        let mut offsets = sections.get(Section::Offsets)?;
        let mut state = State {
            start: Offset(offsets.try_get_i64()?),
            end: Offset(offsets.try_get_i64()?),
            segments: sections.items(Section::Segments, Segment::decode)?,
            epochs: Epochs::decode(&sections)?,
            ..State::default()
        };
        if sections.has(Section::Floor) {
            state.floor = Offset(sections.get(Section::Floor)?.try_get_i64()?);
            state.passes = Passes::decode(sections.get(Section::Compaction)?)?;
            let mut versions = sections.get(Section::Versions)?;
            for segment in &mut state.segments {
                segment.version = versions.try_get_u32()?;
            }
        }
        state.is_chain().then_some(state).ok_or(DecodeError::Inconsistent(Section::Segments))
    }

    /// Whether the segments lead from the start to the end, as reads and truncation take for granted.
    fn is_chain(&self) -> bool {
        let follow = |end, segment: &Segment| {
            let (base, size_bytes) = (segment.base, segment.size_bytes());
            let has_span =
                if size_bytes == 0 { segment.end() == base } else { segment.end() > base };
            (base == end && has_span && segment.index.fits(size_bytes)).then(|| segment.end())
        };
        self.start >= Offset(0)
            && self.segments.iter().try_fold(self.start, follow) == Some(self.end)
    }
}

/// Checks the checksum and the format of the checkpoint or of a producer snapshot, without loading
/// its producers. One that is missing is not sound.
pub(crate) fn is_sound_state_file(folder: &Folder, name: Name) -> Result<bool, LogError> {
    let path = folder.path(name);
    let magic = if name == Name::Checkpoint { CHECKPOINT_MAGIC } else { SNAPSHOT_MAGIC };
    let checked = StateReader::open(folder, &path).and_then(|file| {
        Sections::decode(magic, &file.small_sections)
            .map(drop)
            .map_err(|error| error.of_file(&path))
    });
    match checked {
        Ok(()) => Ok(true),
        Err(LogError::Corrupt { .. }) => Ok(false),
        Err(error) => Err(error),
    }
}
