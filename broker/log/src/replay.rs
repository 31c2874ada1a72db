//! Deriving the producers at an offset from a snapshot and the batches after it.

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchHeader, TransactionMarker};

use crate::cursor::Cursor;
use crate::encoding::Sections;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::producers::{Producers, SNAPSHOT_MAGIC, StateReader};
use crate::segment::{Segment, Snapshot};
use crate::state::State;

/// The producers after the batches that end at or before `end`, which is in the last of `segments`.
pub(crate) fn replay_producers(
    folder: &Folder,
    segments: &[Segment],
    end: Offset,
) -> Result<Producers, LogError> {
    match replay_past_corruption(folder, segments, end)? {
        (producers, None) => Ok(producers),
        (_, Some(offset)) => Err(unknown_producers(folder, offset)),
    }
}

/// Passes over the known corrupt ranges. If there are any, it also returns the offset from which
/// the producers must be replayed after the repair.
pub(crate) fn replay_past_corruption(
    folder: &Folder,
    segments: &[Segment],
    end: Offset,
) -> Result<(Producers, Option<Offset>), LogError> {
    let (mut producers, from) = last_snapshot(folder, segments, end)?;
    let mut replay_from = None;
    for segment in segments.iter().filter(|segment| segment.end() > from && segment.base < end) {
        let mut cursor = Cursor::seek(folder, segment, from)
            .or_else(|error| Cursor::at_corrupt_range(folder, segment, from).ok_or(error))?;
        while cursor.mark().end < end {
            let before = cursor.mark();
            cursor.skip_corrupt_ranges();
            if cursor.mark() != before {
                replay_from.get_or_insert(producers.open.first().unwrap_or(before.end));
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

pub(crate) fn unknown_producers(folder: &Folder, offset: Offset) -> LogError {
    let reason = "the producers are unknown until it is repaired".to_owned();
    LogError::CorruptRange { path: folder.dir.clone(), offset, reason }
}

pub(crate) fn record(producers: &mut Producers, header: &BatchHeader, batch: &[u8]) {
    producers.record(header, None);
    if let Some(marker) = TransactionMarker::read(header, batch) {
        producers.note_coordinator(marker.producer_id, marker.coordinator_epoch);
    }
}

/// The latest intact record of the producers at or before `end`, and its offset.
fn last_snapshot(
    folder: &Folder,
    segments: &[Segment],
    end: Offset,
) -> Result<(Producers, Offset), LogError> {
    let checked = folder.durable.lock().checkpoint;
    for segment in segments.iter().rev() {
        // The file may be a later checkpoint, which failed at its last step.
        if checked.last_segment == Some(segment.base)
            && checked.end <= end
            && let Ok(checkpoint) = State::load(folder)
            && checkpoint.extent() == checked
        {
            return Ok((checkpoint.producers, checkpoint.end));
        }
        if let Some(producers) = load_snapshot(folder, segment)? {
            return Ok((producers, segment.base));
        }
    }
    // This forgets only the producers whose batches are all deleted.
    Ok((Producers::within(&folder.memory), segments.first().map_or(end, |first| first.base)))
}

/// `None` if the snapshot is corrupt or missing.
fn load_snapshot(folder: &Folder, segment: &Segment) -> Result<Option<Producers>, LogError> {
    match &segment.snapshot {
        Snapshot::NoProducers => Ok(Some(Producers::within(&folder.memory))),
        Snapshot::Unsaved(file) => Ok(Some(file.producers())),
        Snapshot::Saved => read_snapshot(folder, segment.base),
    }
}

/// `None` if the file is corrupt or missing.
pub(crate) fn read_snapshot(folder: &Folder, base: Offset) -> Result<Option<Producers>, LogError> {
    let path = folder.path(Name::Producers(base));
    let read = StateReader::open(folder, &path).and_then(|file| {
        Sections::decode(SNAPSHOT_MAGIC, &file.small_sections).map_err(|it| it.of_file(&path))?;
        file.producers(&folder.memory)
    });
    match read {
        Ok(producers) => Ok(Some(producers)),
        Err(LogError::Corrupt { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}
