//! Everything that is known about a log without reading its batches. A checkpoint is this state,
//! encoded.

use bytes::{Buf, BufMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, TransactionMarker};

use crate::boundary::BatchBoundary;
use crate::compaction_history::CompactionHistory;
use crate::directory::LogDirectory;
use crate::durable_state::StateSummary;
use crate::encoding::{DecodeError, Encoder, Section, Sections, get_time, put_time};
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::producer_memory::ProducerStateMemory;
use crate::producers::{
    AbortedIndex, AbortedTxn, Producers, SNAPSHOT_MAGIC, StateFile, StateReader,
};
use crate::segment::Segment;

const CHECKPOINT_MAGIC: [u8; 4] = *b"MRCP";

#[derive(Clone, Debug, Default)]
pub(crate) struct LogState {
    /// This is the base offset of the first segment, or the log end offset if there is no segment.
    ///
    /// Invariant: it is not negative, and never exceeds `end_offset`.
    pub(crate) first_stored_offset: Offset,
    /// The next batch is appended at this offset.
    pub(crate) end_offset: Offset,
    /// The segments are in offset order, and the last one is the active segment. There may be none.
    ///
    /// Invariant: each segment starts where the previous one ends, and the last ends at
    /// `end_offset`.
    pub(crate) segments: Vec<Segment>,
    /// This records where each leader epoch starts.
    pub(crate) epochs: LeaderEpochs,
    /// This is the state of the idempotent producers at `end_offset`.
    pub(crate) producers: Producers,
    /// DeleteRecords has deleted the records below this offset, although their segment may still
    /// exist.
    ///
    /// Invariant: it never exceeds `end_offset`.
    pub(crate) requested_log_start_offset: Offset,
    /// The records from `requested_log_start_offset` up to `first_stored_offset` still exist, in
    /// the bucket.
    ///
    /// Invariant: it is set only if that range is not empty.
    pub(crate) has_remote_history: bool,
    /// No record of the remote history is newer than this. It is `None` if that is unknown.
    pub(crate) remote_newest_timestamp: Option<Timestamp>,
    /// This records how far the log has been compacted, and when.
    pub(crate) history: CompactionHistory,
    /// This lists the aborted transactions whose markers are still in the log.
    pub(crate) aborted: AbortedIndex,
}

impl LogState {
    pub(crate) fn empty_at(start: Offset) -> LogState {
        LogState { first_stored_offset: start, end_offset: start, ..LogState::default() }
    }

    /// Charges this state to a memory budget, if it has none yet.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        self.producers.attach(memory);
        self.aborted.attach(memory);
    }

    pub(crate) fn summary(&self) -> StateSummary {
        let last = self.segments.last();
        StateSummary {
            first_stored_offset: self.first_stored_offset,
            end_offset: self.end_offset,
            last_segment: last.map(|segment| segment.base_offset),
            last_segment_bytes: last.map_or(0, Segment::size_bytes),
            requested_log_start_offset: self.requested_log_start_offset,
            has_remote_history: self.has_remote_history,
            compacted_offset: self.history.compacted(),
            highest_version: self.history.highest_version,
        }
    }

    pub(crate) fn log_start_offset(&self) -> Offset {
        self.summary().log_start_offset()
    }

    /// Drops the first `count` segments. Their files remain until a [`crate::RetentionJob`] has run.
    pub(crate) fn drop_segments(&mut self, count: usize, directory: &LogDirectory) {
        let Some(last) = self.segments.drain(..count).next_back() else { return };
        self.first_stored_offset = last.end_offset();
        self.aborted.forget_below(last.end_offset());
        // The epochs of the records in the bucket show whether its manifest continues this log.
        self.epochs.forget_below(self.log_start_offset().min(last.end_offset()));
        directory.set_start(last.end_offset());
    }

    /// Returns a time that no record below `offset` is newer than, if one is known.
    pub(crate) fn newest_timestamp_below(&self, offset: Offset) -> Option<Timestamp> {
        let remote = self.has_remote_history.then_some(self.remote_newest_timestamp);
        let segments = self.segments.iter().take_while(|segment| segment.base_offset < offset);
        let mut timestamps = segments.map(Segment::newest_timestamp).chain(remote);
        timestamps.try_fold(Timestamp(0), |newest, timestamp| Some(newest.max(timestamp?)))
    }

    /// Returns the index of the first segment that ends after `offset`.
    pub(crate) fn segment_after(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.end_offset() <= offset)
    }

    /// Whether the file belongs to a segment that is not part of the log.
    pub(crate) fn is_leftover(&self, name: FileName) -> bool {
        match name {
            FileName::Segment(id) | FileName::Index(id) => {
                self.segment_at(id.base_offset).map(|index| self.segments[index].id()) != Some(id)
            }
            FileName::Producers(base_offset) => self.segment_at(base_offset).is_none(),
            _ => false,
        }
    }

    pub(crate) fn segment_at(&self, base_offset: Offset) -> Option<usize> {
        self.segments.binary_search_by_key(&base_offset, |segment| segment.base_offset).ok()
    }

    pub(crate) fn start_segment(&mut self) {
        if self.segments.is_empty() {
            // Most partitions never have a second segment.
            self.segments.reserve_exact(1);
        }
        self.segments.push(Segment::new(self.end_offset, self.producers.snapshot_file()));
    }

    /// Records a batch that has been written at the end of the active segment.
    pub(crate) fn record(
        &mut self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now: Option<Timestamp>,
    ) {
        self.segments.last_mut().expect("a batch is in a segment").record(header, now);
        self.epochs.record(header.leader_epoch, header.base_offset);
        // Recording a marker closes its transaction, so look up the transaction's start first.
        let first_offset = marker.and_then(|marker| self.producers.open.since(marker.producer_id));
        self.producers.record(header, now);
        self.end_offset = header.end_offset();

        let Some(marker) = marker else { return };
        self.producers.set_coordinator_epoch(marker.producer_id, marker.coordinator_epoch);
        if let Some(first_offset) = first_offset
            && !marker.is_commit
        {
            self.aborted.extend([AbortedTxn {
                producer_id: marker.producer_id,
                first_offset,
                marker_offset: header.base_offset,
                last_stable_offset: self.producers.open.first().unwrap_or(self.end_offset),
            }]);
        }
    }

    /// Records that the active segment continues up to `after` with batches that cannot be read.
    pub(crate) fn record_unknown(&mut self, after: BatchBoundary, epoch: LeaderEpoch) {
        let segment = self.segments.last_mut().expect("a batch is in a segment");
        segment.index.record(segment.tail, after);
        segment.tail = after;
        self.epochs.record(epoch, self.end_offset);
        self.end_offset = after.end_offset;
    }

    pub(crate) fn encode(&self) -> StateFile {
        StateFile::new(self.encode_small_sections(), &self.producers, &self.aborted)
    }

    fn encode_small_sections(&self) -> Vec<u8> {
        let mut encoder = Encoder::new(CHECKPOINT_MAGIC)
            .section(Section::Offsets, |out| {
                out.put_i64(self.first_stored_offset.0);
                out.put_i64(self.end_offset.0);
            })
            .section(Section::Segments, |out| {
                self.segments.iter().for_each(|segment| segment.encode(out))
            })
            .section(Section::LeaderEpochs, |out| self.epochs.encode(out));
        if self.has_remote_history {
            encoder = encoder
                .section(Section::RemoteHistory, |out| put_time(out, self.remote_newest_timestamp));
        }
        if (self.requested_log_start_offset, self.history.compacted(), self.history.highest_version)
            == Default::default()
        {
            return encoder.finish();
        }
        encoder
            .section(Section::LogStartOffset, |out| out.put_i64(self.requested_log_start_offset.0))
            .section(Section::Compaction, |out| self.history.encode(out))
            .section(Section::Versions, |out| {
                self.segments.iter().for_each(|segment| out.put_u32(segment.version))
            })
            .finish()
    }

    /// Reads the log's checkpoint.
    pub(crate) fn load(directory: &LogDirectory) -> Result<LogState, LogError> {
        let path = directory.path(FileName::Checkpoint);
        let file = StateReader::open(directory, &path)?;
        let mut state =
            LogState::decode(&file.small_sections).map_err(|error| error.into_log_error(&path))?;
        state.producers = file.producers(&directory.memory)?;
        state.aborted = file.aborted(&directory.memory)?;
        Ok(state)
    }

    fn decode(bytes: &[u8]) -> Result<LogState, DecodeError> {
        let sections = Sections::decode(CHECKPOINT_MAGIC, bytes)?;
        let mut offsets = sections.get(Section::Offsets)?;
        let mut state = LogState {
            first_stored_offset: Offset(offsets.try_get_i64()?),
            end_offset: Offset(offsets.try_get_i64()?),
            segments: sections.items(Section::Segments, Segment::decode)?,
            epochs: LeaderEpochs::decode(&sections)?,
            has_remote_history: sections.has(Section::RemoteHistory),
            ..LogState::default()
        };
        if state.has_remote_history {
            state.remote_newest_timestamp = get_time(&mut sections.get(Section::RemoteHistory)?)?;
        }
        if sections.has(Section::LogStartOffset) {
            state.requested_log_start_offset =
                Offset(sections.get(Section::LogStartOffset)?.try_get_i64()?);
            state.history = CompactionHistory::decode(sections.get(Section::Compaction)?)?;
            let mut versions = sections.get(Section::Versions)?;
            for segment in &mut state.segments {
                segment.version = versions.try_get_u32()?;
            }
        }
        let has_valid_segments = state.segments.iter().all(|segment| {
            let is_empty = segment.size_bytes() == 0;
            is_empty == (segment.end_offset() == segment.base_offset)
                && segment.index.fits(segment.size_bytes())
        });
        if !has_valid_segments || !state.are_segments_contiguous() {
            return Err(DecodeError::Inconsistent(Section::Segments));
        }
        if state.requested_log_start_offset > state.end_offset {
            return Err(DecodeError::Inconsistent(Section::LogStartOffset));
        }
        if state.has_remote_history && state.requested_log_start_offset >= state.first_stored_offset
        {
            return Err(DecodeError::Inconsistent(Section::RemoteHistory));
        }
        Ok(state)
    }

    /// Whether the segments lead from the first stored offset to the log end offset, in order and
    /// without a hole. Reads and truncation rely on that.
    pub(crate) fn are_segments_contiguous(&self) -> bool {
        let mut expected_offset = self.first_stored_offset;
        for segment in &self.segments {
            if segment.base_offset != expected_offset || segment.end_offset() < segment.base_offset
            {
                return false;
            }
            expected_offset = segment.end_offset();
        }
        self.first_stored_offset >= Offset(0) && expected_offset == self.end_offset
    }
}

/// Verifies the checksum and the format of a checkpoint or a producer snapshot, without loading its
/// producers. A missing file is not intact.
pub(crate) fn is_state_file_intact(
    directory: &LogDirectory,
    name: FileName,
) -> Result<bool, LogError> {
    let path = directory.path(name);
    let magic = if name == FileName::Checkpoint { CHECKPOINT_MAGIC } else { SNAPSHOT_MAGIC };
    let checked = StateReader::open(directory, &path).and_then(|file| {
        Sections::decode(magic, &file.small_sections)
            .map(drop)
            .map_err(|error| error.into_log_error(&path))
    });
    match checked {
        Ok(()) => Ok(true),
        Err(LogError::Corrupt { .. }) => Ok(false),
        Err(error) => Err(error),
    }
}
