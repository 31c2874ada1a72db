//! Deriving the producer state at an offset from a snapshot and the batches after it.

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchHeader, TransactionMarker};

use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::encoding::Sections;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::producers::{Producers, SNAPSHOT_MAGIC, StateReader};
use crate::segment::{Segment, Snapshot};
use crate::state::LogState;

/// Returns the producer state after the batches that end at or before `end`. That offset must be in
/// the last of `segments`.
pub(crate) fn replay_producers(
    directory: &LogDirectory,
    segments: &[Segment],
    end: Offset,
) -> Result<Producers, LogError> {
    match replay_past_corruption(directory, segments, end)? {
        (producers, None) => Ok(producers),
        (_, Some(offset)) => Err(unknown_producers(directory, offset)),
    }
}

/// Replays the producer state like [`replay_producers`], but skips the known corrupt ranges. If it
/// skips any, it also returns the offset from which the state must be replayed after the repair.
pub(crate) fn replay_past_corruption(
    directory: &LogDirectory,
    segments: &[Segment],
    end: Offset,
) -> Result<(Producers, Option<Offset>), LogError> {
    let (mut producers, from) = last_snapshot(directory, segments, end)?;
    let mut replay_from = None;
    for segment in
        segments.iter().filter(|segment| segment.end_offset() > from && segment.base_offset < end)
    {
        let mut cursor = BatchCursor::seek(directory, segment, from).or_else(|error| {
            BatchCursor::at_corrupt_range(directory, segment, from).ok_or(error)
        })?;
        while cursor.boundary().end_offset < end {
            let before = cursor.boundary();
            cursor.skip_corrupt_ranges();
            if cursor.boundary() != before {
                replay_from.get_or_insert(producers.open.first().unwrap_or(before.end_offset));
                continue;
            }
            match cursor.next_batch()? {
                Some((header, batch)) if header.end_offset() <= end => {
                    record(&mut producers, &header, batch);
                }
                _ => break,
            }
        }
    }
    producers.check_readable()?;
    Ok((producers, replay_from))
}

pub(crate) fn unknown_producers(directory: &LogDirectory, offset: Offset) -> LogError {
    let reason = "the producer state is unknown until the range is repaired".to_owned();
    LogError::CorruptRange { path: directory.dir.clone(), offset, reason }
}

pub(crate) fn record(producers: &mut Producers, header: &BatchHeader, batch: &[u8]) {
    producers.record(header, None);
    if let Some(marker) = TransactionMarker::read(header, batch) {
        producers.set_coordinator_epoch(marker.producer_id, marker.coordinator_epoch);
    }
}

/// Returns the latest intact producer state at or before `end`, from a checkpoint or a snapshot,
/// and its offset.
fn last_snapshot(
    directory: &LogDirectory,
    segments: &[Segment],
    end: Offset,
) -> Result<(Producers, Offset), LogError> {
    let stored = directory.durable.lock().checkpoint;
    for segment in segments.iter().rev() {
        // The summaries are compared because the file may hold a later checkpoint, whose job failed
        // at its last step.
        if stored.last_segment == Some(segment.base_offset)
            && stored.end_offset <= end
            && let Ok(checkpoint) = LogState::load(directory)
            && checkpoint.summary() == stored
        {
            return Ok((checkpoint.producers, checkpoint.end_offset));
        }
        if let Some(producers) = load_snapshot(directory, segment)? {
            return Ok((producers, segment.base_offset));
        }
    }
    // Starting from an empty state forgets only the producers whose batches are all deleted or evicted.
    Ok((
        Producers::with_memory(&directory.memory),
        segments.first().map_or(end, |first| first.base_offset),
    ))
}

/// Returns `None` if the snapshot is corrupt or missing.
fn load_snapshot(
    directory: &LogDirectory,
    segment: &Segment,
) -> Result<Option<Producers>, LogError> {
    match &segment.snapshot {
        Snapshot::NoProducers => Ok(Some(Producers::with_memory(&directory.memory))),
        Snapshot::Unsaved(file) => Ok(Some(file.producers())),
        Snapshot::Saved => read_snapshot(directory, segment.base_offset),
    }
}

/// Returns `None` if the file is corrupt or missing.
pub(crate) fn read_snapshot(
    directory: &LogDirectory,
    base_offset: Offset,
) -> Result<Option<Producers>, LogError> {
    let path = directory.path(FileName::Producers(base_offset));
    let read = StateReader::open(directory, &path).and_then(|file| {
        Sections::decode(SNAPSHOT_MAGIC, &file.small_sections)
            .map_err(|error| error.into_log_error(&path))?;
        file.producers(&directory.memory)
    });
    match read {
        Ok(producers) => Ok(Some(producers)),
        Err(LogError::Corrupt { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}
